"""Selection by a weight that is constant between cuts in the effect."""

from abc import abstractmethod

import numpy as np
from scipy import special

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Tensor, Values
from bayes_sens._engine.blocks import standard_errors
from bayes_sens._engine.newton import covariance_root, maximise
from bayes_sens._engine.terms import POSITIVE, Parameter
from bayes_sens.meta._copas_fit import profile_limits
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

    fit_cost = 21  # Three starts, and seven points for the derivatives.

    def __init__(self, usual: Pooled, cuts: Array) -> None:
        """Take ``cuts`` (study, cut), falling, on the scale of ``sign`` times the effect."""
        super().__init__(usual)
        self.cuts, self.cost = cuts, cuts.size

    @abstractmethod
    def _cell_log_weights(self, values: Values) -> Tensor:
        """Return the log weights between the cuts: (..., study or 1, cell), at most zero."""

    @abstractmethod
    def _log_weight(self, effect: Tensor, se: Array, values: Values) -> Tensor:
        """Return the log weights of given results."""

    def _cell_weights(self, values: Values) -> Tensor:
        return xp.exp(xp.maximum(self._cell_log_weights(values), LEAST_LOG_WEIGHT))

    def _distances(self, values: Values) -> Tensor:
        mean = xp.column(xp.column(self.sign * values["pooled"]))
        return (mean - self.cuts) / xp.column(self.total_sd(values))

    def log_densities(self, effect: Tensor, values: Values) -> Tensor:
        own = xp.maximum(self._log_weight(effect, self.studies.se, values), LEAST_LOG_WEIGHT)
        mean = expected_weight(self._distances(values), self._cell_weights(values))
        return super().log_densities(effect, values) + own - xp.log(mean)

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

        def height(x: Array, searches: Array) -> Array:
            values = {k: v[searches // len(TAU_STEPS), None] for k, v in peak.items()}
            values["pooled"] = values["pooled"] + self.unit * x[..., 0]
            return self.log_likelihood(values | {"tau": taus.reshape(-1, 1)[searches]})

        x, heights, hessians = maximise(height, np.zeros((taus.size, 1)), tolerance=1e-4)
        pooled = peak["pooled"][:, None] + self.unit * x.reshape(taus.shape)
        se = self.unit * np.abs(covariance_root(-hessians)).reshape(taus.shape)
        lost = np.maximum(peak_height[:, None] - heights.reshape(taus.shape), 0)
        return np.stack([pooled, se, np.sqrt(2 * lost)], axis=1)

    def _fit(self, eta: Values) -> Values:
        count, origin = len(eta[self.depends_on[0]]), self.likeliest.estimate
        tau = max(np.sqrt(self.likeliest.tau2) / self.unit, 0.25)
        starts = np.array([[0, tau], [-0.5, 0.05], [-2, tau + 1]])

        def named(x: Array) -> Values:
            pooled = origin + self.sign * self.unit * x[..., 0]
            return {"pooled": pooled, "tau": self.unit * np.abs(x[..., 1])}

        def height(x: Array, searches: Array) -> Array:
            values = named(x) | {k: v[searches // len(starts), None] for k, v in eta.items()}
            return self.log_likelihood(values)

        x, heights, hessians = maximise(height, np.tile(starts, (count, 1)), radius=1.0)
        best = len(starts) * np.arange(count) + heights.reshape(count, -1).argmax(1)
        values = named(x[best]) | eta
        z, weights, sd = self._distances(values), self._cell_weights(values), self.total_sd(values)
        chance = expected_weight(z, weights)
        bias = (expected_shift(z, weights) / chance / sd).sum(1) / (sd**-2).sum(1)
        return {
            "_pooled": values["pooled"],
            "_se": self.unit * standard_errors(covariance_root(-hessians[best]))[:, 0],
            "_loglik": heights[best],
            "_profile": self._profile(values, heights[best]),
            "tau": values["tau"],
            "unpublished": self.unpublished(values),
            "selection_bias": self.sign * bias,
        }
