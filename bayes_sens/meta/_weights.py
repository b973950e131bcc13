"""Selection by a weight that is constant between cuts in the effect."""

from abc import abstractmethod
from typing import Any

import numpy as np
from scipy import special

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Tensor, Values
from bayes_sens._engine.blocks import standard_errors
from bayes_sens._engine.newton import covariance_root, maximise
from bayes_sens._engine.terms import LOG_REACH, POSITIVE, Parameter
from bayes_sens.meta._copas_fit import CACHED, profile_limits
from bayes_sens.meta._likelihood import PUBLICATION, RandomEffects
from bayes_sens.meta._pooling import Pooled

LEAST_LOG_WEIGHT = -25.0  # Sums of weights further apart than this are lost to rounding.
TAU_STEPS = np.array([-1.5, -1, -0.5, 0, 0.3, 0.6, 1, 1.5, 2.2])  # In standard errors of tau.

STRENGTH = Parameter(
    "selection_strength",
    "the power to which the stated weights are raised: 0 is no selection, 1 is as stated",
    0.0,
    POSITIVE,
    "pm.Uniform.dist(0, 1.5)",
    POSITIVE,
    reach=LOG_REACH,
    source=PUBLICATION,
)


def expected_weight(z: Tensor, weights: Tensor) -> Tensor:
    """Return the mean weight, given how far the mean lies above each falling cut, in SDs."""
    return weights[..., -1] + ((weights[..., :-1] - weights[..., 1:]) * xp.ndtr(z)).sum(-1)


def expected_shift(z: Array, weights: Array) -> Array:
    """Return the mean of the weight times the standardised error."""
    return (-np.diff(weights) * np.exp(xp.log_normal(z))).sum(-1)


class WeightedLikelihood(RandomEffects):
    """Effects that are published with a chance proportional to a weight."""

    fit_cost = len(TAU_STEPS)

    def __init__(self, usual: Pooled, cuts: Array) -> None:
        """Take ``cuts`` (study, cut), falling, on the scale of ``sign`` times the effect."""
        super().__init__(usual)
        self.cuts, self.cost = cuts, cuts.size

    @abstractmethod
    def _cell_log_weights(self, values: Values) -> Tensor:
        """Return the log weights between the cuts: (..., study or 1, cell)."""

    @abstractmethod
    def _log_weight(self, effect: Tensor, se: Array, values: Values) -> Tensor:
        """Return the log weights of given results."""

    def _cell_weights(self, values: Values) -> Tensor:
        return xp.exp(xp.maximum(self._cell_log_weights(values), LEAST_LOG_WEIGHT))

    def _distances(self, values: Values) -> Tensor:
        mean = xp.column(xp.column(self.sign * values["pooled"]))
        return (mean - self.cuts) / xp.column(self.total_sd(values))

    def log_densities(self, effect: Tensor, values: Values) -> Tensor:
        mean = expected_weight(self._distances(values), self._cell_weights(values))
        return self._log_joint(effect, values) - xp.log(mean)

    def _log_joint(self, effect: Tensor, values: Values) -> Tensor:
        own = xp.maximum(self._log_weight(effect, self.studies.se, values), LEAST_LOG_WEIGHT)
        return super().log_densities(effect, values) + own

    def _derivatives(self, values: Values) -> tuple[Array, Array, Array]:
        """Return the log likelihood, and its gradient and Hessian in the favoured mean and tau.

        A normal density and an expected weight both obey the heat equation, so a derivative in
        the variance is half of two in the mean. Those are Hermite polynomials.
        """
        z, weights, sd = self._distances(values), self._cell_weights(values), self.total_sd(values)
        chance, density = expected_weight(z, weights), -np.diff(weights) * np.exp(xp.log_normal(z))
        square = z * z
        m0, m1, m2, m3 = (
            moment / chance
            for moment in (
                density.sum(-1),
                np.vecdot(density, z),
                np.vecdot(density, square),
                np.vecdot(density * z, square),
            )
        )
        e = self.sign * (self.studies.effect - values["pooled"][:, None]) / sd
        normal = (e, e * e - 1, e * (e * e - 3), e * e * (e * e - 6) + 3)
        own, selected = (
            np.array([r1, r2 / 2, r2 - r1 * r1, (r3 - r1 * r2) / 2, (r4 - r2 * r2) / 4])
            for r1, r2, r3, r4 in (normal, (m0, -m1, m2 - m0, 3 * m1 - m3))
        )
        unit, tau = 1 / (sd * sd), values["tau"]
        scales = np.array([1 / sd, unit, unit, unit / sd, unit * unit])
        by_m, by_v, by_mm, by_mv, by_vv = np.vecdot(own - selected, scales)
        hessian = [[by_mm, 2 * tau * by_mv], [2 * tau * by_mv, 4 * tau**2 * by_vv + 2 * by_v]]
        height = (self._log_joint(self.studies.effect, values) - np.log(chance)).sum(-1)
        return height, np.column_stack([by_m, 2 * tau * by_v]), np.transpose(hessian, (2, 0, 1))

    def _climb(self, start: Values, free: int, **options: Any) -> tuple[Values, Array, Array]:
        """Maximise over the mean, and tau too if two are ``free``; return the mean's error last."""

        def named(x: Array, searches: Array) -> Values:
            values = {name: v[searches] for name, v in start.items()}
            values["pooled"] = values["pooled"] + self.sign * self.unit * x[:, 0]
            return values | {"tau": values["tau"] + self.unit * x[:, 1:].sum(1)}

        def height(x: Array, searches: Array) -> Array:
            pieces = xp.chunks(len(x), self.cost, 3 * CACHED)
            sums = [self.log_likelihood(named(x[p, 0], searches[p])) for p in pieces]
            return np.concatenate(sums)[:, None]

        def derivatives(x: Array, searches: Array) -> tuple[Array, Array, Array]:
            pieces = xp.chunks(len(x), self.cost, 3 * CACHED)
            parts = [self._derivatives(named(x[p], searches[p])) for p in pieces]
            value, gradient, hessian = map(np.concatenate, zip(*parts, strict=True))
            return value, self.unit * gradient[:, :free], self.unit**2 * hessian[:, :free, :free]

        count = len(start["tau"])
        x, heights, hessians = maximise(height, np.zeros((count, free)), derivatives, **options)
        peak = named(x, np.arange(count))
        se = self.unit * standard_errors(covariance_root(-hessians))[:, 0]
        return peak | {"tau": np.abs(peak["tau"])}, heights, se

    def draw(self, rng: np.random.Generator, values: Values, rows: Array) -> Array:
        above = np.pad(special.ndtr(self._distances(values)), [(0, 0), (1, 1)])
        above[:, -1] = 1
        mass = np.cumsum(np.diff(above) * self._cell_weights(values), axis=1)[rows]
        cell = (mass < mass[:, -1:] * rng.random((len(rows), 1))).sum(1)
        error = -special.ndtri(rng.uniform(above[rows, cell], above[rows, cell + 1]))
        return values["pooled"] + self.sign * error * self.total_sd(values)[rows]

    def chance(self, effect: Array, se: Array, values: Values) -> Array:
        return np.exp(self._log_weight(effect, se, values))

    def unpublished(self, values: Values) -> Tensor:
        return (1 / expected_weight(self._distances(values), self._cell_weights(values)) - 1).sum(
            -1
        )

    def _selective(self, eta: Values) -> Array:
        return np.any([eta[p.name] != p.null for p in self.parameters], axis=0)

    def _unselected(self) -> Values:
        profile = np.outer([self.usual.estimate, self.usual.se, 0], np.ones(len(TAU_STEPS)))
        own = {"unpublished": 0.0, "selection_bias": 0.0, "_profile": profile}
        return super()._unselected() | own

    def limits(self, found: Values, critical: Array) -> tuple[Array, Array]:
        """Return the limits of the likelihood's profile over tau.

        The curvature at the peak is no guide: the standard error soars as tau nears zero, and
        collapses once it is there.
        """
        return profile_limits(found["_profile"], critical)

    def _profile(self, peak: Values, peak_height: Array) -> Array:
        """Refit ``pooled`` along tau, giving the rows that `profile_limits` takes."""
        taus = np.maximum(peak["tau"][:, None] + np.outer(self.tau_se(peak["tau"]), TAU_STEPS), 0)
        start = {name: np.repeat(v, len(TAU_STEPS)) for name, v in peak.items()}
        found, heights, se = self._climb(start | {"tau": taus.ravel()}, 1, tolerance=1e-4)
        lost = np.maximum(np.repeat(peak_height, len(TAU_STEPS)) - heights, 0)
        rows = [part.reshape(taus.shape) for part in (found["pooled"], se, np.sqrt(2 * lost))]
        return np.stack(rows, axis=1)

    def _fit(self, eta: Values) -> Values:
        count = len(eta[self.depends_on[0]])
        tau = max(np.sqrt(self.likeliest.tau2) / self.unit, 0.25)
        shifts, taus = self.unit * np.tile([[0, -0.5, -2], [tau, 0.05, tau + 1]], count)
        start = {name: np.repeat(v, 3) for name, v in eta.items()}
        start |= {"pooled": self.likeliest.estimate + self.sign * shifts, "tau": taus}
        peaks, heights, se = self._climb(start, 2, radius=1.0)
        best = 3 * np.arange(count) + heights.reshape(count, -1).argmax(1)
        values = {name: v[best] for name, v in peaks.items()}
        z, weights, sd = self._distances(values), self._cell_weights(values), self.total_sd(values)
        chance = expected_weight(z, weights)
        bias = (expected_shift(z, weights) / chance / sd).sum(1) / (sd**-2).sum(1)
        return {
            "_pooled": values["pooled"],
            "_se": se[best],
            "_loglik": heights[best],
            "_profile": self._profile(values, heights[best]),
            "tau": values["tau"],
            "unpublished": self.unpublished(values),
            "selection_bias": self.sign * bias,
        }
