"""The Copas likelihood, its derivatives, and the search for its highest mode.

The search moves in (mean, tau, angle), with correlation ``MOST_RHO * sin(angle)``. Both
boundaries, no heterogeneity and perfect correlation, are then ordinary stationary points.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Tensor, Values
from bayes_sens._engine.intervals import critical_value
from bayes_sens._engine.newton import covariance_root, maximise

MOST_RHO = 0.9999
BOUNDARY = 0.99  # Beyond this correlation the curvature says little about the error.
# The correlations at which the likelihood is profiled. Each end is also tried with tau near zero.
ANGLES = np.arcsin([-1, -1, -0.85, -0.45, 0, 0.45, 0.75, 0.93, 1, 1])
LOW_TAU = np.isin(np.arange(len(ANGLES)), [0, len(ANGLES) - 1])
TRUSTED_ANGLE = 0.3  # How far from its peak the likelihood is taken to be quadratic.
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
    free: bool
    """Whether the searches move the correlation."""

    def _terms(self, x: Array, searches: Array) -> tuple[Array, ...]:
        rows = self.point[searches]
        shrinkage, rho = self.propensity.shrinkage[rows], MOST_RHO * np.sin(x[:, 2:])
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
        value, gradient, hessian = np.empty(len(x)), np.zeros((len(x), 3)), np.zeros((len(x), 3, 3))
        for p in xp.chunks(len(x), len(self.se), CACHED):
            value[p] = self._differentiate(x[p], searches[p], gradient[p], hessian[p])
        # From the variance and the correlation to tau and the angle.
        first = np.column_stack([np.ones(len(x)), 2 * x[:, 1], MOST_RHO * np.cos(x[:, 2])])
        hessian = (hessian + np.triu(hessian, 1).swapaxes(1, 2)) * first[:, None] * first[..., None]
        hessian[:, 1, 1] += 2 * gradient[:, 1]
        hessian[:, 2, 2] -= MOST_RHO * np.sin(x[:, 2]) * gradient[:, 2] if self.free else 1
        return value, gradient * first, hessian

    def _differentiate(self, x: Array, searches: Array, gradient: Array, hessian: Array) -> Array:
        """Fill in derivatives by the mean (m), tau squared (t) and the correlation.

        Those by the correlation go through each study's covariance (g). The probit given the
        result is ``v = n exp(h)``, with ``n`` its numerator and ``exp(-h)`` its denominator.
        """
        e, u, g, variance, c, rho = self._terms(x, searches)
        total, rest = 1 / variance, 1 / (variance - g * g)
        w = np.sqrt(total * rest)
        v = (u * variance + g * e) * w
        log_chance = xp.log_ndtr(v)
        slope = np.exp(xp.log_normal(v) - log_chance)
        bend = -slope * (v + slope)
        pull = e * total
        square = e * pull
        normal_t, normal_tt = 0.5 * (square - 1) * total, (0.5 - square) * total * total
        h_t, h_tt = -0.5 * (total + rest), 0.5 * (total * total + rest * rest)
        v_m, wu = -g * w, u * w
        v_t = wu + v * h_t
        gradient[:, 0] = (pull + slope * v_m).sum(1)
        gradient[:, 1] = (normal_t + slope * v_t).sum(1)
        hessian[:, 0, 0] = (bend * v_m * v_m - total).sum(1)
        hessian[:, 0, 1] = (v_m * (bend * v_t + slope * h_t) - pull * total).sum(1)
        v_tt = (wu + v_t) * h_t + v * h_tt
        hessian[:, 1, 1] = (normal_tt + bend * v_t * v_t + slope * v_tt).sum(1)
        if self.free:
            variance_g = 2 * c * g
            total_g, rest_g = variance_g * total, (variance_g - 2 * g) * rest
            h_g, h_tg = -0.5 * (total_g + rest_g), 0.5 * (total_g * total + rest_g * rest)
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
        """Return the peaks, their heights and the covariances of the mean and the angle."""
        x, height, hessian = maximise(
            self.height, start, self.derivatives, tolerance=tolerance, radius=0.5
        )
        root = covariance_root(-hessian)[:, [0, 2]]
        return x, height, root @ root.swapaxes(1, 2)


def fit(
    effect: Array, se: Array, propensity: Propensity, rho: Array, tau: float, usual_se: float
) -> Values:
    """Maximise the likelihood at each row of ``propensity``, over ``rho`` too where it is NaN.

    The effects are standardised and oriented; ``tau`` and ``usual_se`` come from the usual fit.
    """
    count, free = len(rho), np.isnan(rho)
    point = np.repeat(np.arange(count), len(ANGLES)).reshape(count, -1)
    held = np.arcsin(np.clip(rho / MOST_RHO, -1, 1))
    angles = np.where(free[:, None], ANGLES, held[:, None])
    taus = np.broadcast_to(np.where(LOW_TAU, 0.02, max(tau, 0.25)), angles.shape)
    tried = free[:, None] | (np.arange(len(ANGLES)) < 2)
    x = np.stack([np.zeros(angles.shape), taus, angles], axis=-1)
    height, spread = np.full(angles.shape, -np.inf), np.zeros((*angles.shape, 2, 2))

    def climb(start: Array, rows: Array, move: bool, tolerance: float) -> tuple[Array, ...]:
        return Surface(effect, se, propensity, rows, move).climb(start, tolerance)

    x[tried, 0] = _starting_means(effect, se, propensity, point[tried], x[tried])
    x[tried], height[tried], spread[tried] = climb(x[tried], point[tried], False, 1e-4)

    # Every peak of the profile that could turn out highest is followed to its top.
    inner = np.pad(height[:, 2:-2], ((0, 0), (1, 1)), constant_values=-np.inf)
    peak = np.ones(height.shape, dtype=bool)
    peak[:, 2:-2] = (inner[:, 1:-1] >= inner[:, :-2]) & (inner[:, 1:-1] >= inner[:, 2:])
    peak &= height > height.max(1, keepdims=True) - 1
    tops, top_height, top_spread = x.copy(), np.full(angles.shape, -np.inf), spread.copy()
    for move in (True, False):
        chosen = peak & (free == move)[:, None]
        if chosen.any():
            start = x[chosen]
            # A start on a boundary would never leave it.
            start[:, 1] = np.maximum(np.abs(start[:, 1]), 0.005)
            start[:, 2] = np.clip(start[:, 2], -1.55, 1.55) if move else start[:, 2]
            result = climb(start, point[chosen], move, 1e-10)
            tops[chosen], top_height[chosen], top_spread[chosen] = result
    best = (np.arange(count), top_height.argmax(1))
    top, loglik, covariance = tops[best], top_height[best], top_spread[best]
    error, angle_se = np.sqrt(covariance[:, 0, 0]), np.sqrt(covariance[:, 1, 1])
    shift = np.abs(covariance[:, 0, 1]) / angle_se
    at_angle = np.column_stack([spread[..., 0, 0], np.maximum(error**2 - shift**2, 0)])

    points = np.concatenate([np.where(tried[..., None], x, top[:, None]), top[:, None]], axis=1)
    deficit = 2 * np.maximum(loglik[:, None] - np.column_stack([height, loglik]), 0)
    # A sharp edge in the density makes the curvature far exceed the real information.
    floor = (1 / (se**2 + points[..., 1:2] ** 2)).sum(-1) ** -0.5
    errors = np.maximum(np.sqrt(at_angle), floor)
    profile = np.stack([points[..., 0], errors, np.sqrt(np.minimum(deficit, 1e12))], axis=1)
    order = np.sin(points[..., 2]).argsort(axis=1, kind="stable")
    profile = np.take_along_axis(profile, order[:, None], axis=2)
    fitted = MOST_RHO * np.sin(top[:, 2])
    boundary = np.abs(fitted) > BOUNDARY
    critical = critical_value(0.95)
    lower, upper = profile_limits(profile, np.array(critical))
    error = np.where(boundary, np.maximum((upper - lower) / (2 * critical), usual_se), error)
    held_error = np.where(free, errors[:, -1], error)
    return {
        "_pooled": top[:, 0],
        "_se": error,
        "_loglik": loglik - propensity.log_chance.sum(1),
        "_profile": profile,
        "_peak": np.column_stack([held_error, shift, TRUSTED_ANGLE / angle_se]),
        "tau": np.abs(top[:, 1]),
        "rho_fitted": fitted,
        "boundary": boundary,
    }


def _starting_means(
    effect: Array, se: Array, propensity: Propensity, rows: Array, x: Array
) -> Array:
    """Take from each effect the shift that publication is expected to add, and average."""
    tau, rho = x[:, 1:2], MOST_RHO * np.sin(x[:, 2:])
    shift = moments(se, propensity.shrinkage[rows], tau, rho)[0] * propensity.mean[rows]
    return np.average(effect - shift, axis=1, weights=1 / (se**2 + tau**2))


def profile_limits(profile: Array, critical: Array) -> tuple[Array, Array]:
    """Return the ends of the means that a likelihood-ratio test accepts at some correlation.

    ``profile`` holds, for each point and rising correlation, the mean, its standard error, and the
    root of the likelihood-ratio statistic. All three are close to linear between correlations.
    Any other nuisance parameter can take the correlation's place.
    """
    between = profile[..., :-1, None] + np.diff(profile)[..., None] * np.linspace(0, 1, 9)
    mean, se, root = between.reshape(len(profile), 3, -1).swapaxes(0, 1)
    room = critical[..., None] ** 2 - root**2
    reach = np.where(room >= 0, se * np.sqrt(np.maximum(room, 0)), -np.inf)
    return (mean - reach).min(-1), (mean + reach).max(-1)


def local_margin(peak: Array, critical: Array) -> Array:
    """Return how far the quadratic about the peak carries the mean, within the angle it serves.

    ``peak`` holds the mean's standard error at a fixed angle, its shift for one standard error of
    the angle, and how many of those are trusted. A sharp peak gives Wald's margin.
    """
    se, shift, trusted = peak.T
    moved = np.minimum(critical * shift / np.hypot(shift, se), trusted)
    return shift * moved + se * np.sqrt(np.maximum(critical**2 - moved**2, 0))
