"""Selection by a weight that is constant between cuts in the effect."""

from abc import abstractmethod
from collections.abc import Iterator

import numpy as np
from scipy import special

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.terms import LOG_REACH, POSITIVE, Parameter
from bayes_sens._estimation.blocks import standard_errors
from bayes_sens._families.meta.copas_fit import CACHED
from bayes_sens._families.meta.likelihood import PUBLICATION, RandomEffects
from bayes_sens._families.meta.pooling import Pooled
from bayes_sens._families.meta.profile import profile_limits
from bayes_sens._numerics.newton import Derivatives, Objective, covariance_root, maximise

LEAST_LOG_WEIGHT = -25.0  # Sums of weights further apart than this are lost to rounding.
STARTS = 3  # Of the search for the highest mode.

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

    fit_cost = 2 * STARTS
    columns = ("tau", "unpublished", "selection_bias")

    def __init__(self, usual: Pooled, cuts: Array) -> None:
        """Take ``cuts`` (study, cut), falling, on the scale of ``sign`` times the effect."""
        super().__init__(usual)
        self.cuts = cuts
        self.cost = cuts.size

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
        z = self._distances(values)
        weights = self._cell_weights(values)
        sd = self.total_sd(values)
        chance = expected_weight(z, weights)
        density = -np.diff(weights) * np.exp(xp.log_normal(z))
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
        unit = 1 / (sd * sd)
        tau = values["tau"]
        scales = np.array([1 / sd, unit, unit, unit / sd, unit * unit])
        by_m, by_v, by_mm, by_mv, by_vv = np.vecdot(own - selected, scales)
        hessian = [[by_mm, 2 * tau * by_mv], [2 * tau * by_mv, 4 * tau**2 * by_vv + 2 * by_v]]
        height = (self._log_joint(self.studies.effect, values) - np.log(chance)).sum(-1)
        return height, np.column_stack([by_m, 2 * tau * by_v]), np.transpose(hessian, (2, 0, 1))

    def _named(self, x: Array, eta: Values) -> Values:
        """Name points of a search: the favoured mean and tau, in a typical study's SD."""
        pooled = self.likeliest.estimate + self.sign * self.unit * x[:, 0]
        return eta | {"pooled": pooled, "tau": self.unit * x[:, 1]}

    def _surface(self, eta: Values) -> tuple[Objective, Derivatives]:
        """Return the log likelihood and its derivatives, with a search for each row of ``eta``."""

        def pieces(x: Array, searches: Array) -> Iterator[Values]:
            for piece in xp.chunks(len(x), self.cost, 3 * CACHED):
                yield self._named(x[piece], {k: eta[k][searches[piece]] for k in self.depends_on})

        def height(x: Array, searches: Array) -> Array:
            return np.concatenate([*map(self.log_likelihood, pieces(x[:, 0], searches))])[:, None]

        def derivatives(x: Array, searches: Array) -> tuple[Array, Array, Array]:
            parts = map(self._derivatives, pieces(x, searches))
            value, gradient, hessian = map(np.concatenate, zip(*parts, strict=True))
            return value, self.unit * gradient, self.unit**2 * hessian

        return height, derivatives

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
        own = {"unpublished": 0.0, "selection_bias": 0.0}
        peaks = {"peaks": np.zeros((STARTS, 2)), "heights": np.zeros(STARTS)}
        return super()._unselected() | own | peaks

    def _fit(self, eta: Values) -> Values:
        count = len(eta[self.depends_on[0]])
        tau = max(np.sqrt(self.likeliest.tau2) / self.unit, 0.25)
        start = np.tile([[0, tau], [-0.5, 0.05], [-2, tau + 1]], (count, 1))
        height, derivatives = self._surface({k: np.repeat(v, STARTS) for k, v in eta.items()})
        peaks, heights, hessians = maximise(
            height, start, derivatives, radius=1.0, what="The selection model"
        )
        peaks[:, 1] = np.abs(peaks[:, 1])
        best = STARTS * np.arange(count) + heights.reshape(count, -1).argmax(1)
        values = self._named(peaks[best], eta)
        z = self._distances(values)
        weights = self._cell_weights(values)
        sd = self.total_sd(values)
        chance = expected_weight(z, weights)
        bias = (expected_shift(z, weights) / chance / sd).sum(1) / (sd**-2).sum(1)
        return {
            "pooled": values["pooled"],
            "se": self.unit * standard_errors(covariance_root(-hessians[best]))[:, 0],
            "loglik": heights[best],
            "peaks": peaks.reshape(count, STARTS, 2),
            "heights": heights.reshape(count, STARTS),
            "tau": values["tau"],
            "unpublished": self.unpublished(values),
            "selection_bias": self.sign * bias,
        }

    def _profile_limits(self, eta: Values, found: Values, critical: Array) -> Array:
        peaks = found["peaks"]
        cutoff = found["loglik"] - critical**2 / 2
        room = found["heights"] - cutoff[:, None]
        # Starts that led to the same mode need following only once.
        same = np.abs(peaks[:, :, None] - peaks[:, None]).max(-1) < 1e-3
        room[np.tril(same, -1).any(-1)] = -np.inf
        se = (1 / (self.studies.variance / self.unit**2 + peaks[..., 1:] ** 2)).sum(-1) ** -0.5
        basins = np.eye(STARTS, dtype=bool)
        ends = profile_limits(self._surface(eta)[1], peaks, room, se, cutoff, basins)
        return np.sort(self.likeliest.estimate + self.sign * self.unit * ends, axis=0)
