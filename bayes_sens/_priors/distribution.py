"""A user's PyMC distribution as plain NumPy functions, with nothing compiled."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pytensor.graph.replace import graph_replace, vectorize_graph
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor
from bayes_sens._core.terms import POSITIVE, REAL, UNIT
from bayes_sens._priors import pymc_internals as internals
from bayes_sens._priors.hierarchy import hyperparameters, random_inputs, replicates, shape_of
from bayes_sens._priors.interpreter import evaluate, interpret, using_pytensor

HYPER_POINTS = 2000  # Values of the hyperparameters over which a marginal density is averaged.
HYPER_THINNING = 20
# The support that each of PyMC's transforms maps the real line onto.
SUPPORTS = {"log": POSITIVE, "logodds": UNIT, "simplex": UNIT, "circular": (-np.pi, np.pi)}


class _Graphs:
    """Functions of a distribution, each taking its arguments and built when first needed."""

    def __init__(self, dist: Tensor, inputs: list[Tensor], shape: tuple[int, ...]) -> None:
        self.dist = dist
        self.inputs = inputs
        self.shape = shape

    @using_pytensor()
    def interpret(self, formula: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Any] | None:
        """Return a formula of the distribution at rows of values, unless PyMC has none."""
        x = pt.tensor(shape=(None, *self.shape))
        try:
            return interpret([x, *self.inputs], formula(self.dist, x))
        except NotImplementedError:
            return None

    @cached_property
    def logp(self) -> Callable[..., Any] | None:
        return self.interpret(pm.logp)

    @cached_property
    def logcdf(self) -> Callable[..., Any] | None:
        return self.interpret(pm.logcdf)

    @cached_property
    @using_pytensor()
    def transform(self) -> Any:
        """The transform that PyMC would sample with."""
        model = pm.Model(model=None)
        copy = self.dist.owner.clone().outputs[self.dist.index]
        return model.rvs_to_transforms[model.register_rv(copy, "x")]


@lru_cache(maxsize=64)
@using_pytensor()
def _shared_graphs(op: Any, arguments: tuple[tuple[int, ...], ...], shape: tuple) -> _Graphs:
    """Build a family's graphs once, so that trying other arguments costs nothing."""
    inputs = [pt.tensor(shape=own) for own in arguments]
    return _Graphs(internals.apply(op, inputs, None), inputs, shape)


class Distribution:
    """A ``.dist()``, repeated if need be to fill a variable's shape.

    With random arguments, it is the marginal distribution.
    """

    @using_pytensor()
    def __init__(self, dist: Tensor, shape: tuple[int, ...] | None = None) -> None:
        self.dist = dist
        self.op = dist.owner.op
        self.shape = shape_of(dist) if shape is None else shape
        self.hyperparameters = hyperparameters(dist)
        self._inputs = internals.arguments(dist)
        # Truncations and mixtures are graphs of their own rather than one operation.
        self._simple = isinstance(self.op, RandomVariable) and not self.hyperparameters
        # An interpolated density is built from its arguments' values.
        self._shares_graphs = self._simple and not isinstance(self.op, pm.Interpolated)

    def __reduce__(self) -> tuple:
        # Interpreted functions do not pickle; they are rebuilt when needed.
        return Distribution, (self.dist, self.shape)

    @cached_property
    @using_pytensor()
    def _components(self) -> list[Distribution]:
        return [Distribution(self._inputs[i]) for i in internals.component_places(self.dist)]

    @cached_property
    def arguments(self) -> list[Tensor]:
        """Its arguments, as arrays unless they are random."""
        return [a if random_inputs(a) else evaluate(a).astype(float) for a in self._inputs]

    @property
    def is_plain(self) -> bool:
        """Whether it is one of PyMC's families with numbers for arguments."""
        return not self._components and not self.hyperparameters

    @property
    def is_independent(self) -> bool:
        """Whether its elements are independent."""
        return not self.op.ndim_supp and not self.hyperparameters

    @cached_property
    def has_atoms(self) -> bool:
        """Whether some single value has a probability of its own, which no density describes."""
        own = isinstance(self.op, pm.DiracDelta | pm.Censored)
        return own or any(component.has_atoms for component in self._components)

    @property
    def _batch(self) -> tuple[int, ...]:
        return self.shape[: len(self.shape) - self.op.ndim_supp]

    @using_pytensor()
    def filled(self) -> Tensor:
        """Return a new PyMC distribution with the variable's shape."""
        return change_dist_size(self.dist, self._batch)

    @cached_property
    def _sized(self) -> Tensor:
        return self.dist if self.dist.type.shape == self.shape else self.filled()

    @cached_property
    def _graphs(self) -> _Graphs:
        if self._shares_graphs:
            return _shared_graphs(self.op, tuple(a.shape for a in self.arguments), self.shape)
        return _Graphs(self._sized, [], self.shape)

    def _call(self, function: Any, x: Array) -> Array:
        return function(np.ascontiguousarray(x), *(self.arguments if self._shares_graphs else ()))

    @cached_property
    @using_pytensor()
    def _sampler(self) -> Callable[[np.random.Generator, int], list[Array]]:
        """A function that draws the distribution, followed by its hyperparameters."""
        count = pt.lscalar()
        made: dict[Tensor, Tensor] = {}
        try:
            wide = replicates(self._sized, count, made)
        except NotImplementedError:  # A custom distribution cannot be given other arguments.
            one = _seeded([], [self._sized, *self.hyperparameters])
            return lambda rng, n: [*map(np.array, zip(*(one(rng) for _ in range(n)), strict=True))]
        return _seeded([count], [wide, *(made[x] for x in self.hyperparameters)])

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        """Return draws of shape ``(count, *shape)``."""
        if (
            internals.is_mixture(self.dist)
            and not self.hyperparameters
            and self._sized is self.dist
        ):
            return self._draw_mixture(rng, count)
        if not self._simple:
            return np.asarray(self._sampler(rng, count)[0], dtype=float)
        with np.errstate(all="ignore"):
            draws = self.op.rng_fn(rng, *self.arguments, (count, *self._batch))
        return np.asarray(draws, dtype=float)

    def _stacked(self, parts: list[Array]) -> Array:
        """Lay arrays from a mixture's components along a last axis."""
        if len(parts) > 1:
            return np.stack(parts, axis=-1)
        return np.moveaxis(parts[0], -1 - self.op.ndim_supp, -1)  # One distribution holds them all.

    def _draw_mixture(self, rng: np.random.Generator, count: int) -> Array:
        draws = self._stacked([component.draw(rng, count) for component in self._components])
        totals = np.cumsum(self.arguments[0], axis=-1)[..., :-1]
        chosen = (rng.random((count, *self._batch, 1)) >= totals).sum(-1)
        chosen = np.expand_dims(chosen, tuple(range(chosen.ndim, draws.ndim)))
        return np.take_along_axis(draws, chosen, axis=-1)[..., 0]

    @cached_property
    def _hyper_points(self) -> list[Array]:
        """Draws of the hyperparameters, stratified on the first of them."""
        _, *draws = self._sampler(np.random.default_rng(0), HYPER_POINTS * HYPER_THINNING)
        order = np.argsort(draws[0].reshape(len(draws[0]), -1)[:, 0])
        return [x[order[HYPER_THINNING // 2 :: HYPER_THINNING]] for x in draws]

    @using_pytensor()
    def logp(self, value: Tensor) -> Tensor:
        """Return the log density of a symbolic value, or of each of its rows."""
        symbols: Any = {x: x.type() for x in self.hyperparameters}
        conditional: Any = graph_replace(self._sized, symbols) if symbols else self._sized
        total: Any = pt.sum(pm.logp(conditional, value), axis=tuple(range(-len(self._batch), 0)))
        if not symbols:
            return total
        # p(x) = E p(x | h), averaged over draws of the hyperparameters h.
        points = map(pt.constant, self._hyper_points)
        given = vectorize_graph(total, dict(zip(symbols.values(), points, strict=True)))
        return pt.logsumexp(given, axis=0) - np.log(HYPER_POINTS)

    @cached_property
    def _logp(self) -> Callable[..., Any] | None:
        if self.hyperparameters:
            return self._graphs.interpret(lambda _, x: self.logp(x))
        return self._graphs.logp

    @property
    def has_density(self) -> bool:
        """Whether PyMC knows its density."""
        return self._logp is not None

    def log_densities(self, x: Array) -> Array:
        """Return the log density of each element if they are independent, or else of each row."""
        if not self.hyperparameters:
            return self._call(self._logp, x)
        pieces = xp.chunks(len(x), HYPER_POINTS)
        return np.concatenate([self._call(self._logp, x[piece]) for piece in pieces])

    @property
    def has_cdf(self) -> bool:
        """Whether PyMC knows each element's distribution function."""
        return self.is_independent and self._graphs.logcdf is not None

    def cdf(self, x: Array) -> Array:
        """Return each element's distribution function."""
        low, high = self.support
        found = np.exp(self._call(self._graphs.logcdf, np.where(np.isfinite(x), x, 0)))
        return np.where(x >= high, 1, np.where((x < low) | np.isinf(x), 0, np.nan_to_num(found)))

    @cached_property
    def support(self) -> Array:
        """The lowest and the highest value of each element."""
        if internals.is_mixture(self.dist):
            ends = self._mixture_support()
        elif self._components:
            limits = _known(self._inputs[1:])
            ends = [np.clip(end, *limits) for end in self._components[0].support]
        elif isinstance(self.op, pm.DiracDelta):
            ends = _known(self._inputs * 2)
        elif internals.family_name(self.dist) == "LogitNormal":  # PyMC gives it no transform.
            ends = UNIT
        elif hasattr(transform := self._graphs.transform, "args_fn"):
            ends = _known(transform.args_fn(*self.dist.owner.inputs))
        else:
            ends = SUPPORTS.get(getattr(transform, "name", ""), REAL)
        return np.array([np.broadcast_to(end, self.shape) for end in ends], dtype=float)

    def _mixture_support(self) -> list[Array]:
        low, high = self._stacked([component.support for component in self._components])
        weights = self.arguments[0]
        unused = not xp.is_symbolic(weights) and weights == 0
        return [np.where(unused, np.inf, low).min(-1), np.where(unused, -np.inf, high).max(-1)]

    @cached_property
    @using_pytensor()
    def margins(self) -> Distribution | None:
        """Independent elements with the same marginal distributions, if those are known."""
        if self.is_independent:
            return self
        dist = None if self.hyperparameters else self._marginal_dist()
        return None if dist is None else Distribution(dist, self.shape)

    def _marginal_dist(self, transposed: bool = False) -> Tensor | None:
        def laid(x: Array) -> Tensor:
            x = np.broadcast_to(x, self.shape)
            return x.T if transposed else x

        def scale(matrix: Array) -> Tensor:
            return laid(np.sqrt(matrix.diagonal(axis1=-2, axis2=-1)))

        if isinstance(self.op, pm.MvNormal):
            mean, covariance = self.arguments
            return pm.Normal.dist(laid(mean), scale(covariance))
        if isinstance(self.op, pm.MvStudentT):
            dof, centre, matrix = self.arguments
            return pm.StudentT.dist(laid(dof[..., None]), mu=laid(centre), sigma=scale(matrix))
        if isinstance(self.op, pm.Dirichlet):
            (counts,) = self.arguments
            return pm.Beta.dist(laid(counts), laid(counts.sum(-1, keepdims=True) - counts))
        if isinstance(self.op, pm.Mixture) and not transposed:
            stacked = len(self._components) == 1
            parts = [component._marginal_dist(stacked) for component in self._components]
            if all(part is not None for part in parts):
                return pm.Mixture.dist(self.arguments[0], parts[0] if stacked else parts)
        return None

    @using_pytensor()
    def __str__(self) -> str:
        shown = map(_show_argument, internals.as_written(self.dist, self.arguments))
        return f"{internals.family_name(self.dist)}({', '.join(shown)})"


def _seeded(inputs: list[Tensor], outputs: list[Tensor]) -> Callable[..., list[Array]]:
    """Return a random graph as a function of a generator and the inputs."""
    generators = {x: x.type() for x in graph_inputs(outputs) if isinstance(x.type, RandomType)}
    function = interpret([*inputs, *generators.values()], graph_replace(outputs, generators))

    def call(rng: np.random.Generator, *arguments: Any) -> list[Array]:
        seeds = rng.integers(2**63, size=len(generators))
        return function(*arguments, *map(np.random.default_rng, seeds))

    return call


def _known(limits: Any) -> list[Any]:
    """Evaluate a lower and an upper limit. One that is absent or random is infinite."""
    return [
        end
        if limit is None or random_inputs(pt.as_tensor(limit))
        else evaluate(pt.as_tensor(limit))
        for limit, end in zip(limits, REAL, strict=True)
    ]


def _show_argument(argument: Tensor) -> str:
    if not xp.is_symbolic(argument):
        return show_numbers(argument)
    while isinstance(argument.owner.op, DimShuffle):
        argument = argument.owner.inputs[0]
    inputs = random_inputs(argument)
    shown = ", ".join(str(Distribution(x, ())) for x in inputs)
    return shown if argument in inputs else f"f({shown})"


def show_numbers(values: Any) -> str:
    """Write a number or an array briefly."""
    values = np.squeeze(values)
    if not values.ndim:
        return f"{float(values):.4g}"
    if values.ndim == 1 and len(values) > 3 and (values == values[0]).all():
        return f"{show_numbers(values[0])} each"
    more = ", ..." if len(values) > 6 else ""
    return "[" + ", ".join(show_numbers(v) for v in values[:6]) + more + "]"
