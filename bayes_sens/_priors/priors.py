"""Priors in every form that users give, behind one interface for both samplers."""

from abc import ABC, abstractmethod
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pymc.exceptions import TruncationError
from pymc.logprob.abstract import MeasurableOp

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor
from bayes_sens._core.errors import InputError
from bayes_sens._core.terms import POSITIVE, REAL
from bayes_sens._priors import pymc_internals as internals
from bayes_sens._priors.distribution import Distribution, show_numbers
from bayes_sens._priors.hierarchy import hyperparameters, shape_of
from bayes_sens._priors.interpreter import evaluate, using_pytensor
from bayes_sens._priors.margin import Margin
from bayes_sens._priors.preliz import as_pymc
from bayes_sens._priors.ratios import on_own_scale
from bayes_sens._priors.variables import central, declare_between

LEAST_MASS = 1e-3  # A prior with less than this in the allowable range is refused.
NEGLIGIBLE_MASS = 1e-4  # Losing this much moves a quantile less than a large sample's error does.
TRIAL_DRAWS = 300
MOST_PEAKS = 6
# What PyMC and NumPy raise on a distribution that cannot be drawn or evaluated.
REFUSALS = (ValueError, IndexError, OverflowError, NotImplementedError, TruncationError)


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
        draws = self.draw(rng, 200)
        peaks = []
        heights = self.log_density(draws)
        while len(draws) and len(peaks) < MOST_PEAKS:
            peaks.append(draws[heights.argmax()])
            ways = np.concatenate([draws + t * (peaks[-1] - draws) for t in (0.25, 0.5, 0.75)])
            apart = self.log_density(ways).reshape(3, -1).min(0) < heights - 1
            draws = draws[apart]
            heights = heights[apart]
        return peaks

    @property
    def lost_mass(self) -> float:
        """The probability that truncation to the allowable range removed."""
        return 0.0


class Fixed(Prior):
    """A known value, which may stand in for a ``stated`` limit."""

    def __init__(self, value: Array, stated: Array | None = None) -> None:
        self.low = self.high = self.value = value
        self.shape = value.shape
        self.stated = value if stated is None else stated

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
        self.positive = positive
        self.shape = self.centre.shape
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
        return family(name, self.centre, self.sd, shape=self.shape, **options)

    def __str__(self) -> str:
        family = "LogNormal" if self.positive else "Normal"
        return f"{family}({show_numbers(self.centre)}, {show_numbers(self.sd)})"


class WeakCauchy(Prior):
    """A default prior: a multivariate Cauchy, whose scale matrix is the inverse of ``R'R``."""

    def __init__(self, centre: Array, factor: Array) -> None:
        self.centre = centre
        self.factor = factor
        self.root = np.linalg.inv(factor)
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
        chol = lower * np.sign(lower.diagonal())
        return pm.MvStudentT(name, 1, mu=self.centre, chol=chol, shape=self.shape, **options)

    def __str__(self) -> str:
        scales = np.linalg.norm(self.root, axis=1)
        return f"MvCauchy({show_numbers(self.centre)}, scales {show_numbers(scales)})"


class Stated(Prior):
    """A PyMC distribution, truncated to its own ``limits`` and to the ``allowed`` range."""

    def __init__(
        self, label: str, distribution: Distribution, limits: tuple, allowed: tuple
    ) -> None:
        self.label = label
        self.distribution = distribution
        self.shape = distribution.shape
        self._trial = self._checked_draws()
        self._stated = np.array([np.clip(end, *limits) for end in distribution.support])
        self.low = np.maximum(self._stated[0], allowed[0])
        self.high = np.minimum(self._stated[1], allowed[1])
        self._log_mass = self._log_mass_between(self.low, self.high)
        stated = (
            self._log_mass if self._spans(*self._stated) else self._log_mass_between(*self._stated)
        )
        if np.isneginf(stated):
            raise _improper(label, distribution, "it has no mass between its limits")
        self._lost_mass = max(0.0, float(-np.expm1(self._log_mass - stated)))
        if self._lost_mass > 1 - LEAST_MASS:
            raise InputError(
                f"The prior on {label} has almost no mass in the allowable range, "
                f"{show_numbers(allowed[0])} to {show_numbers(allowed[1])}. Give one inside it."
            )

    def _checked_draws(self) -> Array:
        """Draw a little, and let PyMC's density judge the arguments."""
        distribution = self.distribution
        try:
            draws = distribution.draw(np.random.default_rng(0), TRIAL_DRAWS)
            if np.isnan(draws).any() or np.isinf(draws).mean() > 0.5:
                raise ValueError("its draws are not finite numbers")
            if (draws == draws[0]).all() and not distribution.has_atoms:
                raise ValueError("it has no spread; a plain number fixes a parameter")
            if distribution.has_density:
                distribution.log_densities(draws[:1])
        except REFUSALS as error:
            raise _improper(self.label, distribution, error) from None
        return draws

    def _spans(self, low: Array, high: Array) -> bool:
        """Say whether its own ends are these."""
        return bool((self.low == low).all() and (self.high == high).all())

    @property
    def _has_margins(self) -> bool:
        margins = self.distribution.margins
        if margins is None:
            return False
        return margins.has_cdf or (margins.has_density and not margins.has_atoms)

    def _margins(self, low: Array, high: Array) -> list[Margin]:
        """Return each element's marginal distribution, truncated to that element's limits."""
        margins: Any = self.distribution.margins

        def margin(at: tuple[int, ...]) -> Margin:
            def of_element(function: Any) -> Any:
                return lambda x: function(np.multiply.outer(x, np.ones(self.shape)))[:, *at]

            cdf = of_element(margins.cdf) if margins.has_cdf else None
            log_density = of_element(margins.log_densities)
            return Margin(log_density, cdf, self._trial[:, *at], low[at], high[at])

        return [margin(at) for at in np.ndindex(self.shape)]

    def _log_mass_between(self, low: Array, high: Array) -> float:
        if np.array_equal([low, high], self.distribution.support):
            return 0.0
        if (low > high).any():
            return -np.inf
        if self._has_margins:
            total = sum(margin.log_mass for margin in self._margins(low, high))
            if self.distribution.is_independent or total > -NEGLIGIBLE_MASS:
                return total
        draws = self.distribution.draw(np.random.default_rng(0), 40_000)
        share = _inside(draws, low, high).mean()
        return float(np.log(share)) if share else -np.inf

    @property
    def lost_mass(self) -> float:
        return self._lost_mass

    def require_density(self, user: str) -> None:
        if self.distribution.has_atoms:
            raise InputError(
                f"The prior on {self.label}, {self.distribution}, puts mass on single values, but "
                f"{user} needs a density. Put a narrow distribution in place of each point mass."
            )
        if not self.distribution.has_density:
            raise InputError(
                f"The prior on {self.label}, {self.distribution}, has no logp, but {user} needs a "
                "density. Give it one."
            )

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        accepted = np.exp(self._log_mass)
        # Far in a tail, nearly every draw would be rejected.
        if accepted < LEAST_MASS and self.distribution.is_independent and self._has_margins:
            columns = [m.quantiles(rng.random(count)) for m in self._margins(self.low, self.high)]
            return np.transpose(columns).reshape(count, *self.shape)
        if self._spans(*self.distribution.support):
            return self.distribution.draw(rng, count)
        kept = np.empty((0, *self.shape))
        while len(kept) < count:
            draws = self.distribution.draw(rng, min(int(count * 1.05 / accepted) + 50, 1_000_000))
            kept = np.concatenate([kept, draws[_inside(draws, self.low, self.high)]])
        return kept[:count]

    def log_density(self, x: Array) -> Array:
        return self.distribution.log_densities(x).reshape(len(x), -1).sum(1)

    def quantiles(self, probabilities: Array) -> Array:
        """Invert each element's distribution function, unless only a sample can give it."""
        separable = self.distribution.is_independent or self._log_mass > -NEGLIGIBLE_MASS
        if not (separable and self._has_margins):
            return super().quantiles(probabilities)
        p = np.asarray(probabilities, dtype=float)
        columns = [margin.quantiles(p) for margin in self._margins(self.low, self.high)]
        return np.transpose(columns).reshape(len(p), *self.shape)

    def declare(self, name: str, **options: Any) -> Tensor:
        distribution = self.distribution
        whole = self._spans(*distribution.support)
        if distribution.is_plain and whole and distribution.dist.dtype == "float64":
            model: Any = pm.modelcontext(None)
            return model.register_rv(distribution.filled(), name, **options)
        normal = isinstance(distribution.op, pm.Normal | pm.TruncatedNormal)
        if normal and distribution.is_plain and not whole and not self.shape:
            mean, sd, *_ = distribution.arguments
            return pm.TruncatedNormal(name, mean, sd, lower=self.low, upper=self.high, **options)
        # pm.Truncated takes no mixture or joint distribution, and may start outside its limits.
        return declare_between(
            name,
            internals.family_name(distribution.dist, truncated=not whole),
            (self.low, self.high),
            logp=lambda value: distribution.logp(value) - self._log_mass,
            logcdf=self._logcdf if distribution.is_independent and not self.shape else None,
            draw=self.draw,
            start=self._start,
            **options,
        )

    def _logcdf(self, value: Tensor, low: Tensor, high: Tensor) -> Tensor:
        below, through = (
            pm.logcdf(self.distribution.dist, x) for x in (low, xp.clip(value, low, high))
        )
        between: Any = pm.math.logdiffexp(through, below)
        return between - self._log_mass

    def _start(self) -> Array:
        """Return a central draw. A mixture's mean, where PyMC would start, may lie in a gap."""
        draws = self.draw(np.random.default_rng(0), TRIAL_DRAWS)
        return draws[central([draws])]

    def __str__(self) -> str:
        text = str(self.distribution)
        if self.lost_mass < 5e-4 and np.array_equal(self._stated, self.distribution.support):
            return text
        text += f", truncated to {show_numbers(self.low)} to {show_numbers(self.high)}"
        return text if self.lost_mass < 5e-4 else f"{text} ({self.lost_mass:.1%} of its mass lost)"


def _inside(x: Array, low: Array, high: Array) -> Array:
    return ((x >= low) & (x <= high)).reshape(len(x), -1).all(1)


def _improper(label: str, distribution: Distribution, reason: Any) -> InputError:
    return InputError(
        f"The prior on {label}, {distribution}, is not a proper distribution "
        f"({str(reason).splitlines()[0]}). Check its arguments."
    )


@using_pytensor()
def as_prior(
    label: str, given: Any, shape: tuple[int, ...], allowed: tuple, log_ratio: Any = True
) -> Prior:
    """Turn a number, a PyMC ``.dist()`` or a PreliZ distribution into a prior.

    ``log_ratio`` says which elements may be given a prior on the log of a ratio.
    """
    if isinstance(given, Real | list | tuple | np.ndarray):
        value = np.asarray(given)
        if value.dtype.kind in "iuf" and value.shape in {(), shape}:
            if ((value >= allowed[0]) & (value <= allowed[1])).all():
                return Fixed(np.full(shape, value, dtype=float))
            raise InputError(
                f"{label} is fixed at {given!r}, outside its allowable range, "
                f"{show_numbers(allowed[0])} to {show_numbers(allowed[1])}."
            )
    dist = as_pymc(label, given)
    if not (
        xp.is_symbolic(dist)
        and isinstance(getattr(getattr(dist, "owner", None), "op", None), MeasurableOp)
        and dist.dtype.startswith("float")
    ):
        raise InputError(
            f"The prior on {label} is {given!r}. Give a continuous PyMC distribution such as "
            "pm.Normal.dist(0, 1), a PreliZ distribution, or a number."
        )
    try:
        own_shape = shape_of(dist)
    except REFUSALS as error:
        raise _improper(label, Distribution(dist, shape), error) from None
    if own_shape not in {(), shape}:
        raise InputError(f"The prior on {label} has shape {own_shape}; it needs {shape}.")
    dist = on_own_scale(label, dist, allowed, log_ratio)
    limits = REAL
    if isinstance(dist.owner.op, pm.Truncated) and not hyperparameters(dist):
        base, *ends = internals.arguments(dist)
        limits = tuple(evaluate(end).astype(float) for end in ends)
        dist = change_dist_size(base, own_shape) if own_shape else base
    distribution: Any = Distribution(dist, shape)
    if isinstance(distribution.op, pm.MvNormal) and distribution.is_plain:
        covariance = distribution.arguments[1]
        if np.array_equal(covariance, np.diag(covariance.diagonal().clip(min=0))):
            distribution = distribution.margins  # Uncorrelated normals are independent.
    return Stated(label, distribution, limits, allowed)
