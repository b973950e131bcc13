"""The Copas likelihood, its derivatives, and the search for its highest mode.

The search moves in (mean, tau, angle), with correlation ``MOST_RHO * sin(angle)``. Both
boundaries, no heterogeneity and perfect correlation, are then ordinary stationary points.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._families.meta.profile import profile_limits
from bayes_sens._numerics.newton import covariance_root, maximise

MOST_RHO = 0.9999
BOUNDARY = 0.99  # Beyond this correlation the curvature says little about the error.
# The correlations at which the likelihood is profiled. Each end is also tried with tau near zero.
ANGLES = np.arcsin([-1, -1, -0.85, -0.45, 0, 0.45, 0.75, 0.93, 1, 1])
LOW_TAU = np.isin(np.arange(len(ANGLES)), [0, len(ANGLES) - 1])
# Each of those ends may hold a mode of its own; the correlations between them hold one.
BASINS = np.array([0, 1, 2, 2, 2, 2, 2, 2, 3, 4]) == np.arange(5)[:, None]
HOPELESS = 15.0  # A shortfall in the log likelihood.
CACHED = 8000  # Array elements in one piece of an evaluation.


@dataclass(frozen=True)
class Propensity:
    """A standard normal variable that must exceed ``-probit`` for a study to be published."""

    probit: Tensor
    log_chance: Tensor
    mean: Tensor
    """Its mean among published studies."""
    shrinkage: Tensor
    """The share of its variance that publication removes."""

    @classmethod
    def at(cls, probit: Tensor) -> Self:
        """Work out the moments."""
        log_chance = xp.log(xp.ndtr(probit))
        mean = xp.exp(xp.log_normal(probit) - log_chance)
        return cls(probit, log_chance, mean, mean * (probit + mean))


def moments(se: Tensor, shrinkage: Tensor, tau: Tensor, rho: Tensor) -> tuple[Tensor, Tensor]:
    """Return an effect's covariance with the propensity and its variance, before selection.

    A reported standard error is that of a published study, so the one before selection is larger.
    """
    within = se * se / (1 - shrinkage * (rho * rho))
    return rho * xp.sqrt(within), within + tau * tau


def given_result(error: Tensor, probit: Tensor, covariance: Tensor, variance: Tensor) -> Tensor:
    """Return the probit of publication for a study whose error is known."""
    spread = xp.sqrt(variance * (variance - covariance * covariance))
    return (probit * variance + covariance * error) / spread


def log_joint(error: Tensor, probit: Tensor, covariance: Tensor, variance: Tensor) -> Tensor:
    """Return the log density of having this error and being published."""
    published = xp.log_ndtr(given_result(error, probit, covariance, variance))
    return published - 0.5 * (error * error / variance + xp.log(variance)) - xp.LOG_ROOT_TWO_PI


@dataclass(frozen=True)
class Surface:
    """The likelihoods of a batch of searches, less the terms that no search changes."""

    effect: Array
    se: Array
    propensity: Propensity
    point: Array
    """The row of ``propensity`` that each search uses."""
    free: Array
    """Whether each search moves the correlation."""

    def _terms(self, x: Array, searches: Array) -> tuple[Array, ...]:
        rows = self.point[searches]
        shrinkage = self.propensity.shrinkage[rows]
        rho = MOST_RHO * np.sin(x[:, 2:])
        covariance, variance = moments(self.se, shrinkage, x[:, 1:2], rho)
        error = self.effect - x[:, :1]
        return error, self.propensity.probit[rows], covariance, variance, shrinkage, rho

    def height(self, x: Array, searches: Array) -> Array:
        """Return the log likelihood at one trial point for each search."""
        pieces = xp.chunks(len(x), len(self.se), CACHED)
        sums = [log_joint(*self._terms(x[p, 0], searches[p])[:4]).sum(1) for p in pieces]
        return np.concatenate(sums)[:, None]

    def derivatives(self, x: Array, searches: Array) -> tuple[Array, Array, Array]:
        """Return the log likelihood with its gradient and Hessian."""
        value = np.empty(len(x))
        gradient = np.zeros((len(x), 3))
        hessian = np.zeros((len(x), 3, 3))
        for p in xp.chunks(len(x), len(self.se), CACHED):
            value[p] = self._differentiate(x[p], searches[p], gradient[p], hessian[p])
        # From the variance and the correlation to tau and the angle.
        free = self.free[searches]
        first = np.column_stack([np.ones(len(x)), 2 * x[:, 1], free * MOST_RHO * np.cos(x[:, 2])])
        hessian = (hessian + np.triu(hessian, 1).swapaxes(1, 2)) * first[:, None] * first[..., None]
        hessian[:, 1, 1] += 2 * gradient[:, 1]
        hessian[:, 2, 2] -= np.where(free, MOST_RHO * np.sin(x[:, 2]) * gradient[:, 2], 1)
        return value, gradient * first, hessian

    def _differentiate(self, x: Array, searches: Array, gradient: Array, hessian: Array) -> Array:
        """Fill in derivatives by the mean (m), tau squared (t) and the correlation.

        Those by the correlation go through each study's covariance (g). The probit given the
        result is ``v = n exp(h)``, with ``n`` its numerator and ``exp(-h)`` its denominator.
        """
        e, u, g, variance, c, rho = self._terms(x, searches)
        total = 1 / variance
        rest = 1 / (variance - g * g)
        w = np.sqrt(total * rest)
        v = (u * variance + g * e) * w
        log_chance = xp.log_ndtr(v)
        slope = np.exp(xp.log_normal(v) - log_chance)
        bend = -slope * (v + slope)
        pull = e * total
        square = e * pull
        normal_t = 0.5 * (square - 1) * total
        normal_tt = (0.5 - square) * total * total
        h_t = -0.5 * (total + rest)
        h_tt = 0.5 * (total * total + rest * rest)
        v_m = -g * w
        wu = u * w
        v_t = wu + v * h_t
        gradient[:, 0] = (pull + slope * v_m).sum(1)
        gradient[:, 1] = (normal_t + slope * v_t).sum(1)
        hessian[:, 0, 0] = (bend * v_m * v_m - total).sum(1)
        hessian[:, 0, 1] = (v_m * (bend * v_t + slope * h_t) - pull * total).sum(1)
        v_tt = (wu + v_t) * h_t + v * h_tt
        hessian[:, 1, 1] = (normal_tt + bend * v_t * v_t + slope * v_tt).sum(1)
        if self.free[searches].any():
            variance_g = 2 * c * g
            total_g = variance_g * total
            rest_g = (variance_g - 2 * g) * rest
            h_g = -0.5 * (total_g + rest_g)
            h_tg = 0.5 * (total_g * total + rest_g * rest)
            h_gg = 0.5 * (total_g * total_g + rest_g * rest_g) + rest + 2 * c * h_t
            wn_g = w * (u * variance_g + e)
            v_g = wn_g + v * h_g
            by_g = normal_t * variance_g + slope * v_g
            by_mg = bend * v_m * v_g + slope * (v_m * h_g - w) - pull * total_g
            by_tg = bend * v_t * v_g + slope * (wu * h_g + v_g * h_t + v * h_tg)
            by_tg += normal_tt * variance_g
            by_gg = bend * v_g * v_g + slope * (2 * c * wu + (wn_g + v_g) * h_g + v * h_gg)
            by_gg += normal_tt * variance_g * variance_g + 2 * c * normal_t
            inflation = 1 / (1 - c * rho * rho)
            g_r = self.se * inflation * np.sqrt(inflation)
            gradient[:, 2] = (by_g * g_r).sum(1)
            hessian[:, 0, 2] = (by_mg * g_r).sum(1)
            hessian[:, 1, 2] = (by_tg * g_r).sum(1)
            hessian[:, 2, 2] = ((by_gg * g_r + 3 * by_g * c * rho * inflation) * g_r).sum(1)
        return (log_chance + 0.5 * (np.log(total) - square) - xp.LOG_ROOT_TWO_PI).sum(1)

    def climb(self, start: Array, tolerance: float) -> tuple[Array, Array, Array]:
        """Return the peaks, their heights and their Hessians."""
        return maximise(self.height, start, self.derivatives, tolerance=tolerance, radius=0.5)


def fit(effect: Array, se: Array, propensity: Propensity, rho: Array, tau: float) -> Values:
    """Maximise the likelihood at each row of ``propensity``, over ``rho`` unless it is given.

    The effects are standardised and oriented, and ``tau`` comes from the usual fit. ``peaks``
    holds the best point found near each of `ANGLES`, and ``heights`` their log likelihoods.
    """
    count = len(rho)
    free = np.isnan(rho)
    point = np.repeat(np.arange(count), len(ANGLES)).reshape(count, -1)
    x = np.zeros((*point.shape, 3))
    x[..., 1] = np.where(LOW_TAU, 0.02, max(tau, 0.25))
    x[..., 2] = np.where(free[:, None], ANGLES, np.arcsin(np.clip(rho / MOST_RHO, -1, 1))[:, None])
    tried = free[:, None] | (np.arange(len(ANGLES)) < 2)
    height = np.full(point.shape, -np.inf)

    def held() -> Surface:
        return Surface(effect, se, propensity, point[tried], np.zeros(tried.sum(), dtype=bool))

    x[tried, 0] = _starting_means(effect, se, propensity, point[tried], x[tried])
    height[tried] = held().height(x[tried, None], np.arange(tried.sum()))[:, 0]
    # A start with little heterogeneity that fits very badly would only crawl to another's peak.
    tried &= ~(LOW_TAU & (height < height.max(1, keepdims=True) - HOPELESS))
    x[tried], height[tried], _ = held().climb(x[tried], 1e-2)

    # Every peak of the profile that could turn out highest is followed to its top.
    inner = np.pad(height[:, 2:-2], ((0, 0), (1, 1)), constant_values=-np.inf)
    peak = np.ones(height.shape, dtype=bool)
    peak[:, 2:-2] = (inner[:, 1:-1] >= inner[:, :-2]) & (inner[:, 1:-1] >= inner[:, 2:])
    peak &= height > height.max(1, keepdims=True) - 1
    hessian = np.zeros((*point.shape, 3, 3))
    surface = Surface(effect, se, propensity, point[peak], free[point[peak]])
    # A start on a boundary would never leave it.
    start = x[peak]
    start[:, 1] = np.maximum(np.abs(start[:, 1]), 0.005)
    start[surface.free, 2] = np.clip(start[surface.free, 2], -1.55, 1.55)
    x[peak], height[peak], hessian[peak] = surface.climb(start, 1e-10)

    best = (np.arange(count), np.where(peak, height, -np.inf).argmax(1))
    fitted = MOST_RHO * np.sin(x[best][:, 2])
    return {
        "pooled": x[best][:, 0],
        "se": np.linalg.norm(covariance_root(-hessian[best])[:, 0], axis=-1),
        "loglik": height[best] - propensity.log_chance.sum(1),
        "peaks": x,
        "heights": height,
        "tau": np.abs(x[best][:, 1]),
        "rho_fitted": fitted,
        "boundary": np.abs(fitted) > BOUNDARY,
    }


def limits(
    effect: Array, se: Array, propensity: Propensity, rho: Array, found: Values, critical: Array
) -> Array:
    """Return the profile-likelihood limits of the mean, from what `fit` found."""
    peaks = found["peaks"]
    cutoff = found["heights"].max(1) - critical**2 / 2
    surface = Surface(effect, se, propensity, np.arange(len(rho)), np.isnan(rho))
    rough_se = (1 / (se**2 + peaks[..., 1:2] ** 2)).sum(-1) ** -0.5
    room = found["heights"] - cutoff[:, None]
    return profile_limits(surface.derivatives, peaks, room, rough_se, cutoff, BASINS)


def _starting_means(
    effect: Array, se: Array, propensity: Propensity, rows: Array, x: Array
) -> Array:
    """Take from each effect the shift that publication is expected to add, and average."""
    tau = x[:, 1:2]
    rho = MOST_RHO * np.sin(x[:, 2:])
    covariance, variance = moments(se, propensity.shrinkage[rows], tau, rho)
    shifted = effect - covariance * propensity.mean[rows]
    mean = np.average(shifted, axis=1, weights=1 / variance)
    # Near a perfect correlation a study is impossible beyond a wall, where its probit is zero.
    sign = np.sign(rho)
    spread = np.sqrt(variance * (variance - covariance**2))
    walls = sign * effect + (propensity.probit[rows] * variance - spread) / np.abs(covariance)
    within = sign[:, 0] * np.minimum(sign[:, 0] * mean, walls.min(1))
    return np.where((np.abs(rho[:, 0]) > BOUNDARY) & (tau[:, 0] < 0.1), within, mean)
