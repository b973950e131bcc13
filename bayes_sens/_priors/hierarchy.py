"""Distributions whose arguments are random, such as ``Normal.dist(0, HalfNormal.dist(1))``."""

import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pymc.logprob.abstract import MeasurableOp
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import walk

from bayes_sens._core.arrays import Tensor
from bayes_sens._priors import pymc_internals as internals
from bayes_sens._priors.interpreter import evaluate


def _is_random(x: Tensor) -> bool:
    return x.owner is not None and isinstance(x.owner.op, MeasurableOp)


def random_inputs(expression: Tensor) -> list[Tensor]:
    """Return the random variables of which an expression is a plain function."""
    found = walk([expression], lambda x: x.owner.inputs if x.owner and not _is_random(x) else ())
    return [x for x in found if _is_random(x)]


def hyperparameters(dist: Tensor) -> list[Tensor]:
    """Return the random variables in a distribution's arguments, and in its components'."""
    components = internals.component_places(dist)
    found: list[Tensor] = []
    for i, argument in enumerate(internals.arguments(dist)):
        found += hyperparameters(argument) if i in components else random_inputs(argument)
    return list(dict.fromkeys(found))


def shape_of(dist: Tensor) -> tuple[int, ...]:
    """Return the shape of one draw."""
    static = dist.type.shape
    return tuple(evaluate(dist.shape).tolist()) if None in static else static


def replicates(dist: Tensor, count: Tensor, made: dict[Tensor, Tensor]) -> Tensor:
    """Lay independent draws along a new first axis, each with hyperparameters of its own.

    ``made`` collects the hyperparameters' replicates, so that one used twice is drawn once.
    """
    if not hyperparameters(dist):
        return change_dist_size(dist, (count,), expand=True)
    batch = shape_of(dist)[: dist.ndim - dist.owner.op.ndim_supp]
    components = internals.component_places(dist)
    arguments = internals.arguments(dist)
    for i, (argument, core) in enumerate(zip(arguments, internals.core_ndims(dist), strict=True)):
        if i in components:
            arguments[i] = replicates(argument, count, made)
        elif inputs := random_inputs(argument):
            for x in inputs:
                made[x] = made[x] if x in made else replicates(x, count, made)
            wide = vectorize_graph(argument, {x: made[x] for x in inputs})
            arguments[i] = pt.expand_dims(
                wide, tuple(range(1, 1 + len(batch) + core - argument.ndim))
            )
    return internals.rebuild(dist, arguments, (count, *batch))
