"""A PyMC model with some variables held at given values, evaluated at many draws at once.

The free variables on which the data depend are *sampled*. The others, such as missing outcomes,
are *simulated* from their own distributions given those.
"""

import zlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from math import prod
from typing import Any

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.custom import CustomDistRV
from pymc.initial_point import make_initial_point_fn
from pymc.logprob.utils import local_check_parameter_to_ninf_switch
from pytensor.graph.replace import graph_replace, vectorize_graph
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.scalar.math import Sigmoid, Softplus
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.rewriting.blockwise import local_blockwise_reshape
from pytensor.tensor.rewriting.subtensor import (
    local_blockwise_inc_subtensor,
    local_blockwise_of_subtensor,
)
from pytensor.tensor.shape import Shape, Shape_i

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._inference.graphs import Densities, is_continuous, plain
from bayes_sens._priors.interpreter import evaluate, interpret, using_pytensor
from bayes_sens._priors.pymc_internals import is_constrained

NOISE = "noise key"
"""An integer for each draw. Equal keys give equal random numbers, wherever variables are held."""
SMOOTH = (pm.Normal, pm.LogNormal, pm.Logistic, pm.Uniform, pm.Exponential)
"""Distributions whose draws move smoothly with their arguments, given the random numbers."""
CHUNK = 2**18  # Array elements.
CHEAP = 16  # Array elements for each draw, up to which every result is computed in full.
PILOT = 256  # So many first draws of a costly graph get the same random numbers when taken alone.

type Batched = Callable[[Values, int], list[Array]]


@node_rewriter([Elemwise])
def _fast_logistic(_: Any, node: Any) -> list[Tensor] | None:
    """NumPy has neither of these functions, and PyTensor's stand-ins are slow."""
    x = node.inputs[0]
    if isinstance(node.op.scalar_op, Softplus):
        return [(xp.maximum(x, 0) + xp.log1p(xp.exp(-abs(x)))).astype(node.outputs[0].dtype)]
    if isinstance(node.op.scalar_op, Sigmoid):
        return [(1 / (1 + xp.exp(-1.0 * x))).astype(node.outputs[0].dtype)]
    return None


@using_pytensor()
def batched(inputs: Mapping[str, Tensor], outputs: Sequence[Tensor]) -> Batched:
    """Return a function of named arrays with a leading axis, and of the length of that axis."""
    rewrites = in2out(local_check_parameter_to_ninf_switch, _fast_logistic)
    used = set(ancestors(outputs))
    symbols = {name: x.type() for name, x in inputs.items() if x in used}
    graph: Any = graph_replace(list(outputs), {inputs[name]: x for name, x in symbols.items()})
    graph = rewrite_graph(graph, include=(), custom_rewrite=rewrites, clone=True)
    wide = {k: pt.tensor(dtype=x.dtype, shape=(None, *x.type.shape)) for k, x in symbols.items()}
    graph = vectorize_graph(graph, {symbols[name]: x for name, x in wide.items()})
    # Without these, indexing would loop over the draws in Python.
    loops = (local_blockwise_of_subtensor, local_blockwise_inc_subtensor, local_blockwise_reshape)
    graph = rewrite_graph(graph, include=(), custom_rewrite=in2out(*loops), clone=True)
    function = interpret(list(wide.values()), graph)

    def call(values: Values, count: int) -> list[Array]:
        given = [np.asarray(values[name], x.dtype) for name, x in wide.items()]
        results = function(*(np.broadcast_to(x, (count, *x.shape[1:])) for x in given))
        return [
            np.broadcast_to(x, (count, *x.shape[x.ndim - output.ndim :]))
            for x, output in zip(results, outputs, strict=True)
        ]

    return call


def _can_be_simulated(model: pm.Model, rv: Tensor) -> bool:
    op = rv.owner.op
    has_draws = isinstance(op, RandomVariable)
    has_draws &= not isinstance(op, CustomDistRV | pm.Flat | pm.HalfFlat)
    return has_draws and not is_constrained(model, rv)


class Graph:
    """A model after an intervention.

    Attributes
    ----------
    original, model : pymc.Model
        As given, and with each held variable as data.
    sampled, simulated : list of str
        The free variables of each kind.
    """

    @using_pytensor()
    def __init__(self, model: pm.Model, held: Values, starts: dict[str, Any]) -> None:
        self._arguments = (model, held, starts)
        self.original = model
        self.held = held
        self.model = pm.do(model, dict[Any, Any](held)) if held else model
        free = self.model.free_RVs
        self.starts = {rv.name: starts[rv.name] for rv in free if rv.name in starts}
        self._evidence = [*self.model.observed_RVs, *self.model.potentials]
        by_density = [rv for rv in free if not _can_be_simulated(self.model, rv)]
        needed = set(ancestors([*self._evidence, *by_density]))
        self.sampled: list[str] = [rv.name for rv in free if rv in needed]
        self.simulated: list[str] = [rv.name for rv in free if rv not in needed]
        self.terms = [*self.sampled, *(x.name for x in self._evidence)]
        """The names of the sampled variables, and of all the evidence."""
        observed = self.model.observed_RVs
        aside = {rv.name for rv in observed if set(free).isdisjoint(ancestors([rv]))}
        self.posterior_terms = [name for name in self.terms if name not in aside]
        """Those, less data on the held variables alone: a validation study may reject the null."""
        self._functions: dict[tuple, Batched] = {}
        self._plans: dict[tuple, tuple[list[str], int]] = {}

    def __reduce__(self) -> tuple:
        # A model may hold functions that pickle cannot name.
        return _unpickled, (cloudpickle.dumps(self._arguments),)

    @cached_property
    def _densities(self) -> Densities:
        return Densities(self.model)

    @cached_property
    def _inputs(self) -> Values:
        return self._densities.values | {name: self.model[name] for name in self.held}

    @cached_property
    def is_continuous(self) -> bool:
        """Whether NUTS can sample it."""
        return all(is_continuous(self.model[name]) for name in self.sampled)

    @cached_property
    def cost(self) -> int:
        """About the most array elements in one step of evaluating one draw."""
        return self.cost_of(self.model.named_vars)

    def cost_of(self, names: Iterable[str]) -> int:
        """Return `cost` for some variables, given the sampled ones."""
        given = [self.model[name] for name in self.sampled]
        steps = ancestors([self.model[name] for name in names], blockers=given)
        shapes = [getattr(x.type, "shape", ()) for x in steps]
        return max(prod(size or 1 for size in shape) for shape in shapes)

    def is_cheap(self, names: Collection[str]) -> bool:
        """Say whether `evaluate` takes little time for some variables."""
        drawn = self.parents(names) & set(self.simulated)
        return (self.cost if drawn else self.cost_of(names)) <= CHEAP

    def jumps(self, names: Collection[str]) -> bool:
        """Say whether simulated values make some variables jump as the held ones move."""
        if not self.parents(names) & set(self.simulated):
            return False
        moved = {self.model[name] for name in self.held}
        for node in toposort([self.model[name] for name in names]):
            if moved.isdisjoint(node.inputs) or isinstance(node.op, Shape | Shape_i):
                continue
            if isinstance(node.op, RandomVariable):
                if not isinstance(node.op, SMOOTH):
                    return True
            elif not all(getattr(x, "dtype", "float").startswith("float") for x in node.outputs):
                return True
            moved.update(node.outputs)
        return False

    def parents(self, names: Iterable[str]) -> set[str]:
        """Name the variables, held ones included, on which some others depend."""
        used = set(ancestors([self.model[name] for name in names]))
        return {name for name, x in self.model.named_vars.items() if x in used}

    @using_pytensor()
    def typical(self, count: int) -> Values:
        """Return a batch of points like those from which a sampler would start."""
        jittered = set(filter(is_continuous, self.model.free_RVs))
        options: dict[str, Any] = {"overrides": self.starts, "jitter_rvs": jittered}
        start = make_initial_point_fn(model=self.model, return_transformed=False, **options)
        points = [start(seed) for seed in range(count)]
        values = {name: np.array([point[name] for point in points]) for name in self.sampled}
        return values | {NOISE: np.arange(count)}

    def _function(self, key: tuple, outputs: Callable[[], Sequence[Tensor]]) -> Batched:
        if key not in self._functions:
            self._functions[key] = batched(self._inputs, outputs())
        return self._functions[key]

    def _in_pieces(self, function: Batched, values: Values, cost: int) -> list[Array]:
        count = len(values[NOISE])
        parts = []
        for piece in xp.chunks(count, cost, CHUNK):
            some = xp.take(values, piece)
            parts.append(function(some, len(some[NOISE])))
        return [np.concatenate(part) for part in zip(*parts, strict=True)]

    def log_density(self, terms: Sequence[str], values: Values) -> Array:
        """Return the sum of some terms at each draw."""
        total = self._function(
            ("density", *terms), lambda: [pt.add(*(self._densities.terms[k].sum() for k in terms))]
        )
        return self._in_pieces(total, values, self.cost)[0]

    def evaluate(self, names: Sequence[str], values: Values) -> Values:
        """Return some variables at each draw of the sampled and held ones."""
        key = (tuple(names), tuple(values))
        if key not in self._plans:
            self._plans[key] = self._plan(names, values)
        drawn, cost = self._plans[key]
        results = self._function(
            ("values", *names), lambda: self._densities.of_values([self.model[k] for k in names])
        )

        def function(some: Values, count: int) -> list[Array]:
            some = dict(some)
            for name in drawn:
                some[name] = self._simulate(name, some, count)
            return results(some, count)

        return dict(zip(names, self._in_pieces(function, values, cost), strict=True))

    def _plan(self, names: Sequence[str], given: Collection[str]) -> tuple[list[str], int]:
        """Return what must be simulated to evaluate some variables, and the cost of a draw."""
        blocked = [self.model[name] for name in given if name in self.model.named_vars]
        used = set(ancestors([self.model[name] for name in names], blockers=blocked))
        drawn = [k for k in self.simulated if self.model[k] in used and k not in given]
        # Random numbers are the same only in the same pieces.
        cost = self.cost if drawn else self.cost_of(names)
        if cost > CHEAP:
            cost = max(2 ** (cost - 1).bit_length(), CHUNK // PILOT)
        return drawn, cost

    def _simulate(self, name: str, values: Values, count: int) -> Array:
        rv = self.model[name]
        op = rv.owner.op
        arguments = self._function(
            ("arguments", name), lambda: self._densities.of_values(op.dist_params(rv.owner))
        )(values, count)
        shape = self.shapes[name]
        size = (count, *shape[: len(shape) - op.ndim_supp])
        seed = [zlib.crc32(values[NOISE].tobytes()), zlib.crc32(name.encode())]
        try:
            with np.errstate(all="ignore"):
                return op.rng_fn(np.random.default_rng(seed), *arguments, size)
        except (ValueError, OverflowError) as error:
            raise Impossible from error

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each free variable."""
        return {rv.name: shape_of(rv) for rv in self.model.free_RVs}


class Impossible(Exception):
    """The model has no distribution at the held values."""


@using_pytensor()
def shape_of(variable: Tensor) -> tuple[int, ...]:
    """Return a variable's shape, without evaluating the variable."""
    (variable,) = plain([variable])
    if None not in variable.type.shape:
        return variable.type.shape
    shape: Any = rewrite_graph(variable.shape, include=("ShapeOpt", "canonicalize"), clone=True)
    return tuple(evaluate(shape).tolist())


def _unpickled(arguments: bytes) -> Graph:
    return Graph(*cloudpickle.loads(arguments))
