"""PyTensor graphs as NumPy functions, with nothing compiled, for any number of threads."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import RLock
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.rewriting import inline_ofg_node
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.tensor.rewriting.basic import local_second_to_alloc

from bayes_sens._core.arrays import INTERPRETED, Array, Tensor

_LOCK = RLock()


@contextmanager
def using_pytensor() -> Iterator[None]:
    """Use PyTensor in double precision with no other thread, as a ``with`` block or a decorator.

    PyTensor changes its global settings while it builds a function and restores them afterwards,
    so two threads at once leave them changed. A function also keeps its inputs between steps.
    """
    with _LOCK, pytensor.config.change_flags(floatX="float64"):
        yield


@node_rewriter([OpFromGraph])
def _inline(_: Any, node: Any) -> list[Tensor]:
    return inline_ofg_node(node)


@using_pytensor()
def interpret(inputs: Sequence[Tensor], outputs: Any) -> Callable[..., Any]:
    """Return a function that evaluates a graph with NumPy."""
    # PyTensor would compile an inner graph, and would broadcast by filling element by element.
    rewrites = in2out(_inline, local_second_to_alloc, ignore_newtrees=False)
    outputs = rewrite_graph(outputs, include=(), custom_rewrite=rewrites, clone=True)
    function = pytensor.function(inputs, outputs, mode=INTERPRETED, on_unused_input="ignore")

    def call(*arguments: Any) -> Any:
        with _LOCK, np.errstate(all="ignore"):
            return function(*arguments)

    return call


def evaluate(x: Tensor) -> Array:
    """Return the value of a graph that has no inputs."""
    return np.asarray(x.data if isinstance(x, pt.TensorConstant) else interpret([], x)())
