"""The full likelihood of the Heckman model, with its profile over ``rho``.

observed:  phi(e) / sigma * Phi((z psi + rho e) / sqrt(1 - rho^2)),   e = (y - x beta) / sigma
missing:   Phi(-z psi)
"""

from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
from scipy import interpolate, optimize, special

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.errors import InputError
from bayes_sens._estimation.blocks import Solution
from bayes_sens._estimation.row_likelihood import Contribution, RowLikelihood, Slopes, Unknown
from bayes_sens._families.heckman.steps import Steps
from bayes_sens._numerics.curve import Curve

MOST_RHO = 0.9999  # Beyond it the likelihood is a set of hard constraints.
FARTHEST = float(np.arctanh(MOST_RHO))
PATH = np.array([0.25, 0.5, 0.75, 1.0, 1.3, 1.6, 2.0, 2.4, 2.9, 3.5, 4.2, FARTHEST])  # atanh(rho)
LATTICE = np.sinh(np.linspace(-1, 1, 61) * np.arcsinh(FARTHEST))
SMOOTH_ABOVE = 5000  # Rows beyond which a long sweep is read off the lattice.


def stretched(rho: Tensor) -> Tensor:
    """Return atanh(rho), the scale on which the profile is smooth."""
    rho = xp.clip(rho, -MOST_RHO, MOST_RHO)
    return (xp.log1p(rho) - xp.log1p(-rho)) / 2


def observed_density(
    mean: Tensor, log_sigma: Tensor, index: Tensor, y: Array, rho: Tensor
) -> Tensor:
    """Return the log density of an outcome and of its being observed."""
    error = (y - mean) * xp.exp(-log_sigma)
    secant = 1 / xp.sqrt(1 - rho**2)
    selected = xp.log_ndtr(index * secant + error * (rho * secant))
    return selected - 0.5 * error * error - (log_sigma + xp.LOG_ROOT_TWO_PI)


def observed_slopes(mean: Array, log_sigma: Array, index: Array, y: Array, rho: Array) -> Slopes:
    """Return `observed_density` and its derivatives in the mean, log sigma and the index."""
    precision = np.exp(-log_sigma)
    secant = 1 / np.sqrt(1 - rho**2)
    error = (y - mean) * precision
    tangent = rho * secant
    selected, ratio, bend = _log_ndtr_slopes(index * secant + error * tangent)
    slope = ratio * tangent - error
    curve = bend * tangent**2 - 1
    mixed = bend * (tangent * secant)
    scaled = curve * error + slope
    first = [-slope * precision, -slope * error - 1, ratio * secant]
    second = [
        [curve * precision**2],
        [scaled * precision, scaled * error],
        [-mixed * precision, -mixed * error, bend * secant**2],
    ]
    return selected + xp.log_normal(error) - log_sigma, first, second


def _log_ndtr_slopes(index: Array) -> tuple[Array, Array, Array]:
    value = xp.log_ndtr(index)
    ratio = np.exp(xp.log_normal(index) - value)
    return value, ratio, -ratio * (index + ratio)


def draw_observed(
    rng: np.random.Generator, mean: Array, log_sigma: Array, index: Array, rho: Array
) -> Array:
    """Draw outcomes, given that they are observed."""
    selecting = -special.ndtri_exp(xp.log_ndtr(index) - rng.exponential(size=index.shape))
    errors = rho * selecting + np.sqrt(1 - rho**2) * rng.standard_normal(index.shape)
    return mean + np.exp(log_sigma) * errors


def unobserved_density(index: Tensor, rho: Tensor) -> Tensor:
    """Return the log probability that an outcome is missing."""
    return xp.log_ndtr(-index)


def unobserved_slopes(index: Array, rho: Array) -> Slopes:
    """Return `unobserved_density` and its derivatives."""
    value, ratio, bend = _log_ndtr_slopes(-index)
    return value, [-ratio], [[bend]]


class Selection(RowLikelihood):
    """The likelihood of a normal outcome that is observed by a correlated probit.

    At a fixed ``rho`` it has one maximum, being concave in beta/sigma, 1/sigma and psi. Every
    mode of the whole likelihood therefore shows in the profile over ``rho``.
    """

    def __init__(self, steps: Steps) -> None:
        linear = steps.linear
        sample = steps.outcome
        seen = sample.seen
        if steps.probit is None or steps.probit.separation is not None:
            raise InputError(
                "Some group is always or never observed, so the likelihood has no maximum. Use "
                'method="moments", which allows that.'
            )
        log_sigma = np.log(linear.sigma * np.sqrt(linear.residual_dof / linear.people))
        spread = Unknown("log_sigma", start=log_sigma)
        if steps.spread is not None:
            constant = np.linalg.lstsq(steps.spread.matrix[seen], np.ones(seen.sum()))[0]
            spread = Unknown("log_sigma", steps.spread.names, log_sigma * constant)
        unknowns = [
            Unknown("beta", sample.names, linear.beta, linear.sigma),
            spread,
            Unknown("psi", steps.selection.names, steps.probit.beta),
        ]
        indices = [
            ("beta", sample.matrix[seen]),
            ("log_sigma", steps.spread and steps.spread.matrix[seen]),
            ("psi", steps.selection.matrix[seen]),
        ]
        missing = [("psi", steps.selection.matrix[~seen])]
        weights = sample.sampling.weights
        parts = [
            Contribution(
                "outcome",
                observed_density,
                indices,
                [sample.y[seen]],
                weights[seen],
                observed_slopes,
            ),
            Contribution(
                "missing", unobserved_density, missing, [], weights[~seen], unobserved_slopes
            ),
        ]
        super().__init__(unknowns, parts, {"rho": 0.0})

    def observed(self) -> dict[str, tuple[tuple[str, ...], Array]]:
        """Return the outcomes that are not missing."""
        return {"outcome": (("outcome_dim_0",), self.parts[0].data[0])}

    def observe(self, values: Values) -> None:
        """Observe the outcomes, and add the probability of the rest being missing."""
        seen, missing = self.parts

        def log_density(
            y: Tensor, mean: Tensor, log_sigma: Tensor, index: Tensor, rho: Tensor
        ) -> Tensor:
            return seen.weights * observed_density(mean, log_sigma, index, y, rho)

        def random(*arguments: Array, rng: np.random.Generator, size: Any) -> Array:
            return draw_observed(rng, *arguments)

        arguments = (*seen.at(values), values["rho"])
        pm.CustomDist("outcome", *arguments, logp=log_density, random=random, observed=seen.data[0])
        pm.Potential(
            "missing", missing.log_likelihoods(values, ["rho"], slice(None)) @ missing.weights
        )

    def replicate(self, rng: np.random.Generator, values: Values) -> dict[str, Array]:
        """Draw outcomes for the observed rows, given that they are selected."""
        mean, log_sigma, index = self.parts[0].at(values)
        return {"outcome": draw_observed(rng, mean, log_sigma, index, xp.column(values["rho"]))}

    @cached_property
    def _path(self) -> tuple[interpolate.CubicSpline, interpolate.CubicSpline]:
        """The estimates and the profile along atanh(rho), followed outwards from zero."""
        points = [0.0]
        centres = [np.repeat(self.fitted.centre, 2, axis=0)]
        heights = []
        for point in PATH:
            known = points[-3:]  # Extrapolate the polynomial through the last few solutions.
            shares = [np.prod([(point - b) / (a - b) for b in known if b != a]) for a in known]
            start = np.tensordot(shares, centres[-3:], 1)
            found = self.climb({"rho": np.tanh([-point, point])}, start, tolerance=1e-7)
            points.append(point)
            centres.append(found.centre)
            heights.append(found.loglik)
        grid = np.r_[-PATH[::-1], 0, PATH]
        sides = np.array(centres)
        profile = np.array(heights)
        return (
            interpolate.CubicSpline(grid, np.vstack([sides[:0:-1, 0], sides[:, 1]])),
            interpolate.CubicSpline(
                grid, np.r_[profile[::-1, 0], self.fitted.loglik, profile[:, 1]]
            ),
        )

    def starts(self, eta: Values) -> Array:
        return self._path[0](stretched(eta["rho"]))

    def solve_exactly(self, rho: Array) -> Solution:
        """Maximise at each value."""
        if not rho.any():
            parts = (self.fitted.centre, self.fitted.root, np.array(self.fitted.loglik))
            return Solution(*(np.repeat(part, len(rho), 0) for part in parts))
        return super().solve({"rho": np.clip(rho, -MOST_RHO, MOST_RHO)})

    def solve(self, eta: Values) -> Solution:
        smooth = self.cost > SMOOTH_ABOVE and len(eta["rho"]) > 3
        return self.table.solve(eta["rho"]) if smooth else self.solve_exactly(eta["rho"])

    @cached_property
    def table(self) -> Interpolated:
        """The solutions, interpolated between those at `LATTICE`."""
        return Interpolated(self.solve_exactly(np.tanh(LATTICE)))

    def rough_profile(self, rho: Array) -> Array:
        """Interpolate the profile log likelihood, well enough to draw it."""
        return self._path[1](stretched(rho))

    @cached_property
    def _summits(self) -> Array:
        """Roughly where the profile has its maxima, in atanh(rho), highest first.

        An end of the range counts only if it is the highest point of all.
        """
        grid = np.linspace(-FARTHEST, FARTHEST, 1001)
        heights = self._path[1](grid)
        if np.ptp(heights) < 1e-6:
            return np.zeros(1)
        padded = np.r_[-np.inf, heights, -np.inf]
        tops = np.flatnonzero((heights > padded[:-2]) & (heights >= padded[2:]))
        summits = grid[tops[np.argsort(-heights[tops])]]
        return summits[(np.abs(summits) < FARTHEST) | (summits == summits[0])]

    def peaks(self) -> list[dict[str, float]]:
        return [{"rho": float(rho)} for rho in np.tanh(self._summits)]

    @cached_property
    def modes(self) -> Array:
        """The values of ``rho`` at which the likelihood has its maxima, highest first."""

        def depth(point: float) -> float:
            return -np.array(self.solve_exactly(np.tanh([point])).loglik)[0]

        found: dict[float, float] = {}
        for summit in self._summits:
            span = np.clip([summit - 0.3, summit + 0.3], -FARTHEST, FARTHEST)
            best = optimize.minimize_scalar(depth, bounds=span, options={"xatol": 1e-6})
            point = float(best.x)  # pyright: ignore
            # A ripple of the interpolation leads to the end of the span, or to another's mode.
            inside = abs(point - summit) < 0.299 or not found
            if inside and all(abs(point - other) > 0.01 for other in found):
                found[point] = float(best.fun)  # pyright: ignore
        return np.tanh(sorted(found, key=found.__getitem__))


class Interpolated:
    """Solutions at `LATTICE`, interpolated to any ``rho``."""

    def __init__(self, solution: Solution) -> None:
        roots = np.linalg.qr(solution.root.swapaxes(1, 2), mode="r").swapaxes(1, 2)
        # The triangular root with a positive diagonal is the one that varies smoothly.
        roots = roots * np.sign(np.einsum("bii->bi", roots))[:, None]
        self.size = roots.shape[1]
        self.centre = Curve(LATTICE, solution.centre)
        self.loglik = Curve(LATTICE, solution.loglik)
        self.root = Curve(LATTICE, roots.reshape(len(roots), -1))

    def parts(self, rho: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the estimates, a triangular root of their covariance, and the profile."""
        point = stretched(rho)
        root = xp.split_last(self.root(point), (self.size, self.size))
        return self.centre(point), root, self.loglik(point)[..., 0]

    def solve(self, rho: Array) -> Solution:
        """Return `parts` as a solution."""
        return Solution(*self.parts(rho))
