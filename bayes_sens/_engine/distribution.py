"""A user's PyMC distribution as plain NumPy functions, with nothing compiled."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pymc.distributions.transforms import _default_transform
from pymc.logprob.transforms import SimplexTransform
from pymc.pytensorf import rvs_in_graph
from pytensor.graph.rewriting.basic import in2out
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.rewriting.basic import local_second_to_alloc

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Tensor
from bayes_sens._engine.terms import REAL, UNIT


def _without_compiler() -> Any:
    """Interpret inner graphs too, which PyTensor would otherwise compile."""
    return pytensor.config.change_flags(cxx="", linker="py")


def _without_fills(graph: Tensor) -> Tensor:
    """Broadcast in one step where the interpreter would fill an array element by element."""
    return rewrite_graph(
        graph, include=(), custom_rewrite=in2out(local_second_to_alloc), clone=True
    )


class _Graphs:
    """Functions of a distribution, each taking its arguments and built when first needed."""

    def __init__(self, dist: Tensor, inputs: list[Tensor], shape: tuple[int, ...]) -> None:
        self.dist, self.inputs, self.shape = dist, inputs, shape

    def _interpret(self, formula: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Any]:
        x = pt.tensor(shape=(None, *self.shape))
        with _without_compiler():
            return pytensor.function(
                [x, *self.inputs],
                _without_fills(formula(self.dist, x)),
                mode=xp.INTERPRETED,
                on_unused_input="ignore",
            )

    @cached_property
    def logp(self) -> Callable[..., Any]:
        return self._interpret(pm.logp)

    @cached_property
    def logcdf(self) -> Callable[..., Any] | None:
        try:
            return None if self.shape else self._interpret(pm.logcdf)
        except NotImplementedError:
            return None

    @cached_property
    def onto_support(self) -> Callable[..., Any]:
        """Map -inf and inf to the support's ends, by the transform that PyMC samples with."""
        transform: Any = _default_transform(self.dist.owner.op, self.dist)
        if isinstance(transform, SimplexTransform):
            return lambda x, *_: np.clip(x, *UNIT)
        if transform is None or transform.ndim_supp:
            return lambda x, *_: x
        return self._interpret(lambda dist, x: transform.backward(x, *dist.owner.inputs))


@lru_cache(maxsize=64)
def _shared_graphs(op: Any, arguments: tuple[tuple[int, ...], ...], shape: tuple) -> _Graphs:
    """Build a family's graphs once, so that trying other arguments costs nothing."""
    inputs = [pt.tensor(shape=own) for own in arguments]
    return _Graphs(
        op.make_node(pt.random.shared_rng(seed=0), None, *inputs).outputs[1], inputs, shape
    )


class Distribution:
    """A ``.dist()``, repeated if need be to fill a variable's shape."""

    def __init__(self, dist: Tensor, shape: tuple[int, ...]) -> None:
        self.dist, self.shape, self.op = dist, shape, dist.owner.op
        # Truncations and mixtures are graphs of their own rather than one operation.
        self._simple = isinstance(self.op, RandomVariable) and not rvs_in_graph(dist.owner.inputs)
        # An interpolated density is built from its arguments' values.
        self._shares_graphs = self._simple and not isinstance(self.op, pm.Interpolated)

    def __reduce__(self) -> tuple:
        # Interpreted functions do not pickle; they are rebuilt when needed.
        return Distribution, (self.dist, self.shape)

    @cached_property
    def own_shape(self) -> tuple[int, ...]:
        """The shape of one draw of the distribution as it was given."""
        static = self.dist.type.shape
        return tuple(_evaluate(self.dist.shape)) if None in static else static

    @property
    def repeats(self) -> tuple[int, ...]:
        """The axes over which it is repeated."""
        return () if self.own_shape == self.shape else self.shape

    @cached_property
    def arguments(self) -> list[Tensor]:
        """Its arguments, as arrays unless they are distributions themselves."""
        if isinstance(self.op, pm.Truncated):
            base, limits = untruncated(self.dist)
            return [base, *limits]
        given = [a for a in self.op.dist_params(self.dist.owner) if hasattr(a, "ndim")]
        return [a if rvs_in_graph([a]) else _evaluate(a).astype(float) for a in given]

    @cached_property
    def has_atoms(self) -> bool:
        """Whether some single value has a probability of its own, which no density describes."""
        return isinstance(self.op, pm.DiracDelta | pm.Censored) or any(
            Distribution(a, ()).has_atoms for a in self.arguments if xp.is_symbolic(a)
        )

    @property
    def is_truncatable(self) -> bool:
        """Whether ``pm.Truncated`` takes it."""
        sized = self._simple or "[size]" in (self.op.extended_signature or "")
        return sized and self.has_cdf

    @cached_property
    def _graphs(self) -> _Graphs:
        if self._shares_graphs:
            return _shared_graphs(self.op, tuple(a.shape for a in self.arguments), self.shape)
        return _Graphs(self.dist, [], self.shape)

    def _call(self, function: Callable[..., Any], x: Array) -> Array:
        with np.errstate(all="ignore"):
            arguments = self.arguments if self._shares_graphs else ()
            return function(np.ascontiguousarray(x), *arguments)

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        """Return draws of shape ``(count, *shape)``."""
        with np.errstate(all="ignore"):
            if self._simple:
                size = (count, *self.shape[: len(self.shape) - self.op.ndim_supp])
                return np.asarray(self.op.rng_fn(rng, *self.arguments, size), dtype=float)
            wide = change_dist_size(self.dist, (count, *self.repeats), expand=True)
            with _without_compiler():
                return np.asarray(pm.draw(wide, random_seed=rng, mode=xp.INTERPRETED), dtype=float)

    def log_density(self, x: Array) -> Array:
        """Return the log density of each row."""
        return self._call(self._graphs.logp, x).reshape(len(x), -1).sum(1)

    @property
    def has_cdf(self) -> bool:
        """Whether it has a continuous distribution function that PyMC knows."""
        return not self.has_atoms and self._graphs.logcdf is not None

    def cdf(self, x: Array) -> Array:
        """Return the distribution function of a scalar."""
        logcdf: Any = self._graphs.logcdf
        finite = np.isfinite(x)
        return np.where(finite, np.exp(self._call(logcdf, np.where(finite, x, 0))), x > 0)

    def support(self) -> Array:
        """Return the lowest and the highest value of each element."""
        ends = np.multiply.outer(REAL, np.ones(self.shape))
        mapped = self._call(self._graphs.onto_support, ends)
        return np.sort(np.where(np.isnan(mapped), ends, mapped), axis=0)

    def __str__(self) -> str:
        family, arguments = type(self.op).__name__.removesuffix("RV"), list(self.arguments)
        # PyTensor stores a few distributions with a location or a scale that PyMC does not ask for.
        if family == "WeibullBeta":
            family = "Weibull"
        elif family == "Interpolated":
            arguments = arguments[:2]
        elif family == "HalfNormal":
            arguments = arguments[1:]
        elif family in {"Exponential", "Gamma"}:
            arguments[-1] = 1 / arguments[-1]
        shown = (
            str(Distribution(a, ())) if xp.is_symbolic(a) else show_numbers(a) for a in arguments
        )
        return f"{family}({', '.join(shown)})"


def untruncated(dist: Tensor) -> tuple[Tensor, tuple[Array, Array]]:
    """Return the distribution inside a ``pm.Truncated``, and its limits."""
    *inputs, lower, upper = dist.owner.inputs
    base = dist.owner.op.base_rv_op.make_node(*inputs).default_output()
    return base, (_evaluate(lower).astype(float), _evaluate(upper).astype(float))


def show_numbers(values: Any) -> str:
    """Write a number or an array briefly."""
    values = np.squeeze(values)
    if not values.ndim:
        return f"{float(values):.4g}"
    if values.ndim == 1 and len(values) > 3 and (values == values[0]).all():
        return f"{show_numbers(values[0])} each"
    more = ", ..." if len(values) > 6 else ""
    return "[" + ", ".join(show_numbers(v) for v in values[:6]) + more + "]"


def _evaluate(x: Tensor) -> Array:
    if isinstance(x, pt.TensorConstant):
        return np.asarray(x.data)
    return np.asarray(pytensor.function([], x, mode=xp.INTERPRETED)())
