"""Priors in every form that users give, behind one interface for both samplers."""

from abc import ABC, abstractmethod
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pymc.distributions.transforms import Interval
from pymc.logprob.abstract import MeasurableOp
from pymc.pytensorf import rvs_in_graph
from pytensor.tensor.random.op import RandomVariable

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Tensor
from bayes_sens._engine.distribution import Distribution, show_numbers, untruncated
from bayes_sens._engine.terms import POSITIVE, REAL
from bayes_sens._errors import InputError
from bayes_sens._input.ratios import on_own_scale

LEAST_MASS = 1e-3  # A prior with less than this in the allowable range is refused.
MOST_PEAKS = 6


class Prior(ABC):
    """The prior of one scalar or vector. ``low`` and ``high`` bound each element."""

    shape: tuple[int, ...] = ()
    low: Array
    high: Array

    def require_density(self, user: str) -> None:  # noqa: B027
        """Refuse a prior that puts mass on single values, which ``user`` would never visit."""

    @abstractmethod
    def draw(self, rng: np.random.Generator, count: int) -> Array:
        """Return draws of shape ``(count, *shape)``."""

    @abstractmethod
    def log_density(self, x: Array) -> Array:
        """Return the log density of each row, up to a constant."""

    @abstractmethod
    def declare(self, name: str, **options: Any) -> Tensor:
        """Add the variable to the PyMC model in context."""

    @cached_property
    def sample(self) -> Array:
        """A large sample that is the same every time, for summaries without a closed form."""
        return self.draw(np.random.default_rng(0), 40_000)

    def quantiles(self, probabilities: Array) -> Array:
        """Return each element's quantiles, with shape ``(len(probabilities), *shape)``."""
        return np.quantile(self.sample, probabilities, axis=0)

    def peaks(self, rng: np.random.Generator) -> list[Array]:
        """Return a point near each mode: the densest of some draws that valleys set apart."""
        draws, peaks = self.draw(rng, 200), []
        heights = self.log_density(draws)
        while len(draws) and len(peaks) < MOST_PEAKS:
            peaks.append(draws[heights.argmax()])
            ways = np.concatenate([draws + t * (peaks[-1] - draws) for t in (0.25, 0.5, 0.75)])
            apart = self.log_density(ways).reshape(3, -1).min(0) < heights - 1
            draws, heights = draws[apart], heights[apart]
        return peaks

    @property
    def lost_mass(self) -> float:
        """The probability that truncation to the allowable range removed."""
        return 0.0


class Fixed(Prior):
    """A known value, which may stand in for a ``stated`` limit."""

    def __init__(self, value: Array, stated: Array | None = None) -> None:
        self.low = self.high = self.value = value
        self.shape, self.stated = value.shape, value if stated is None else stated

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        return np.full((count, *self.shape), self.value)

    def log_density(self, x: Array) -> Array:
        return np.zeros(len(x))

    def declare(self, name: str, **options: Any) -> Tensor:
        return pm.Deterministic(name, pt.as_tensor(self.value), dims=options.get("dims"))

    def __str__(self) -> str:
        return f"fixed at {show_numbers(self.stated)}"


class WeakNormal(Prior):
    """A default prior: independent normals, on the log scale if ``positive``."""

    def __init__(self, centre: Any, sd: Any, positive: bool = False) -> None:
        self.centre, self.sd = np.broadcast_arrays(np.asarray(centre, dtype=float), sd)
        self.positive, self.shape = positive, self.centre.shape
        self.low, self.high = (np.full(self.shape, end) for end in (POSITIVE if positive else REAL))

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        normal = self.centre + self.sd * rng.standard_normal((count, *self.shape))
        return np.exp(normal) if self.positive else normal

    def log_density(self, x: Array) -> Array:
        normal = np.log(x) if self.positive else x
        density = -0.5 * ((normal - self.centre) / self.sd) ** 2 - self.positive * normal
        return density.reshape(len(x), -1).sum(1)

    def declare(self, name: str, **options: Any) -> Tensor:
        family: Any = pm.LogNormal if self.positive else pm.Normal
        return family(name, self.centre, self.sd, **options)

    def __str__(self) -> str:
        family = "LogNormal" if self.positive else "Normal"
        return f"{family}({show_numbers(self.centre)}, {show_numbers(self.sd)})"


class WeakCauchy(Prior):
    """A default prior: a multivariate Cauchy, whose scale matrix is the inverse of ``R'R``."""

    def __init__(self, centre: Array, factor: Array) -> None:
        self.centre, self.factor, self.root = centre, factor, np.linalg.inv(factor)
        self.shape = centre.shape
        self.low, self.high = (np.full(self.shape, end) for end in REAL)

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        normal = rng.standard_normal((count, 1 + len(self.centre)))
        return self.centre + normal[:, 1:] / normal[:, :1] @ self.root.T

    def log_density(self, x: Array) -> Array:
        distance = (((x - self.centre) @ self.factor.T) ** 2).sum(1)
        return -(1 + len(self.centre)) / 2 * np.log1p(distance)

    def declare(self, name: str, **options: Any) -> Tensor:
        lower = np.linalg.qr(self.root.T, mode="r").T
        return pm.MvStudentT(
            name, 1, mu=self.centre, chol=lower * np.sign(lower.diagonal()), **options
        )

    def __str__(self) -> str:
        scales = np.linalg.norm(self.root, axis=1)
        return f"MvCauchy({show_numbers(self.centre)}, scales {show_numbers(scales)})"


class _JointInterval(Interval):
    """Limits on each element of a multivariate distribution."""

    ndim_supp = 1

    def log_jac_det(self, value: Tensor, *inputs: Any) -> Tensor:
        return pt.sum(super().log_jac_det(value, *inputs), axis=-1)


class Stated(Prior):
    """A PyMC distribution, truncated to the allowable range."""

    def __init__(self, label: str, dist: Tensor, shape: tuple[int, ...], allowed: tuple) -> None:
        self.label, self.dist, self.shape = label, dist, shape
        self.distribution = Distribution(dist, shape)
        if (own_shape := self.distribution.own_shape) not in {(), shape}:
            raise InputError(f"The prior on {label} has shape {own_shape}; it needs {shape}.")
        trial = self._untruncated(np.random.default_rng(0), 20)
        if (trial == trial[0]).all() and not self.distribution.has_atoms:
            raise self._invalid("it has no spread; a plain number fixes a parameter")
        own_low, own_high = self.distribution.support()
        self.low, self.high = np.maximum(own_low, allowed[0]), np.minimum(own_high, allowed[1])
        self.truncated = bool((self.low > own_low).any() or (self.high < own_high).any())
        if self.lost_mass > 1 - LEAST_MASS:
            raise InputError(
                f"The prior on {label} has almost no mass in the allowable range, "
                f"{show_numbers(allowed[0])} to {show_numbers(allowed[1])}. Give one inside it."
            )

    def _untruncated(self, rng: np.random.Generator, count: int) -> Array:
        try:
            draws = self.distribution.draw(rng, count)
        except (ValueError, NotImplementedError) as error:
            raise self._invalid(str(error).splitlines()[0]) from None
        if np.isnan(draws).any():
            raise self._invalid("its draws are not numbers")
        return draws

    def _invalid(self, reason: str) -> InputError:
        return InputError(
            f"The prior on {self.label}, {self.distribution}, is not a proper distribution "
            f"({reason}). Check its arguments."
        )

    def require_density(self, user: str) -> None:
        if self.distribution.has_atoms:
            raise InputError(
                f"The prior on {self.label}, {self.distribution}, puts mass on single values, but "
                f"{user} needs a density. Put a narrow distribution in place of each point mass."
            )

    def _inside(self, x: Array) -> Array:
        return ((x >= self.low) & (x <= self.high)).reshape(len(x), -1).all(1)

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        batch = int(count * 1.05 / (1 - self.lost_mass)) + 50 if self.truncated else count
        kept = np.empty((0, *self.shape))
        while len(kept) < count:
            draws = self._untruncated(rng, min(batch, 1_000_000))
            kept = np.concatenate([kept, draws[self._inside(draws)] if self.truncated else draws])
        return kept[:count]

    @cached_property
    def lost_mass(self) -> float:  # pyright: ignore[reportIncompatibleMethodOverride]
        if not self.truncated:
            return 0.0
        if self.distribution.has_cdf:
            return float(1 - np.diff(self.distribution.cdf(np.array([self.low, self.high])))[0])
        return 1 - float(self._inside(self._untruncated(np.random.default_rng(0), 40_000)).mean())

    def log_density(self, x: Array) -> Array:
        return self.distribution.log_density(x)

    def quantiles(self, probabilities: Array) -> Array:
        """Invert the distribution function where PyMC has one, so that the ends are exact."""
        if not self.distribution.has_cdf:
            return super().quantiles(probabilities)
        p = np.asarray(probabilities)
        margin = 6 * np.sqrt(p * (1 - p) / len(self.sample))
        brackets = super().quantiles(np.clip([p - margin, p + margin], 0, 1))
        grid = np.unique(np.linspace(brackets[0], brackets[1], 400))
        *cdf, first, last = self.distribution.cdf(np.append(grid, [self.low, self.high]))
        return np.interp(first + p * (last - first), cdf, grid)

    def declare(self, name: str, **options: Any) -> Tensor:
        dist = change_dist_size(self.dist, self.distribution.repeats, expand=True)
        if self.truncated and self.distribution.is_truncatable:
            lower, upper = (end if np.isfinite(end) else None for end in (self.low, self.high))
            return pm.Truncated(name, dist, lower=lower, upper=upper)
        if self.truncated:
            kind = _JointInterval if self.distribution.op.ndim_supp else Interval
            within = kind(bounds_fn=lambda *_: (pt.constant(self.low), pt.constant(self.high)))
            options |= {"default_transform": within, "initval": np.median(self.sample, axis=0)}
        model: Any = pm.modelcontext(None)
        return model.register_rv(dist, name, **options)

    def declare_within(self, name: str, low: Tensor, high: Tensor) -> Tensor:
        """Declare a scalar whose density is zero outside limits that other variables set."""
        low, high = pt.maximum(low, self.low), pt.minimum(high, self.high)
        # Sampling between the limits spares NUTS a wall; the potential undoes the rescaling.
        mass: Tensor = pm.math.logdiffexp(pm.logcdf(self.dist, high), pm.logcdf(self.dist, low))
        pm.Potential(f"{name}_allowed", mass)
        return pm.Truncated(name, change_dist_size(self.dist, ()), lower=low, upper=high)

    def __str__(self) -> str:
        text = str(self.distribution)
        if self.lost_mass < 5e-4:
            return text
        return (
            f"{text}, truncated to {show_numbers(self.low)} to {show_numbers(self.high)} "
            f"({self.lost_mass:.1%} of its mass lost)"
        )


def as_prior(label: str, given: Any, shape: tuple[int, ...], allowed: tuple) -> Prior:
    """Turn a number, a PyMC ``.dist()`` or anything with ``to_pymc()`` into a prior."""
    if isinstance(given, Real | list | tuple | np.ndarray):
        value = np.asarray(given)
        if value.dtype.kind in "iuf" and value.shape in {(), shape}:
            if ((value >= allowed[0]) & (value <= allowed[1])).all():
                return Fixed(np.full(shape, value, dtype=float))
            raise InputError(
                f"{label} is fixed at {given!r}, outside its allowable range, "
                f"{show_numbers(allowed[0])} to {show_numbers(allowed[1])}."
            )
    dist: Any = _converted(label, given) if hasattr(given, "to_pymc") else given
    if not (
        xp.is_symbolic(dist)
        and isinstance(getattr(getattr(dist, "owner", None), "op", None), MeasurableOp)
        and dist.dtype.startswith("float")
    ):
        raise InputError(
            f"The prior on {label} is {given!r}. Give a continuous PyMC distribution such as "
            "pm.Normal.dist(0, 1), a PreliZ distribution, or a number."
        )
    if isinstance(dist.owner.op, RandomVariable | pm.Truncated) and rvs_in_graph(dist.owner.inputs):
        raise InputError(
            f"The prior on {label} has random arguments. Give its marginal distribution, "
            "such as pm.StudentT.dist or pm.Mixture.dist."
        )
    dist = on_own_scale(label, dist, allowed)
    if isinstance(dist.owner.op, pm.Truncated):  # PyMC could not truncate it a second time.
        dist, (lower, upper) = untruncated(dist)
        allowed = np.maximum(allowed[0], lower), np.minimum(allowed[1], upper)
    return Stated(label, dist, shape, allowed)


def _converted(label: str, given: Any) -> Tensor:
    try:
        return given.to_pymc()
    except (AttributeError, TypeError) as error:
        raise InputError(
            f"The prior on {label}, {type(given).__name__}, has no PyMC form ({error}). Give a "
            "PyMC distribution; pm.Truncated.dist and bs.prior.between keep one within limits."
        ) from None
