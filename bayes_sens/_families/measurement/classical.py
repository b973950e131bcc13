"""Error in a covariate of a linear model, corrected by the method of moments.

Let the other covariates leave a ``share`` of the record's variance, with slopes ``b``. Then

    k = 1 - (1 - reliability) / share          the reliability given the others
    theta[x] = beta[x] / k
    theta[others] = beta[others] - b * (theta[x] - beta[x]).

The true covariates cannot explain more than all of the outcome, so k is at least the record's
partial R². There ``theta`` is the reverse regression.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.terms import Parameter, Point
from bayes_sens._estimation.closed_form import ClosedForm
from bayes_sens._estimation.estimator import Estimator
from bayes_sens._estimation.evidence import Evidence
from bayes_sens._estimation.family import Limits
from bayes_sens._estimation.moments import Moments
from bayes_sens._estimation.regression import Regression
from bayes_sens._estimation.sample import Sample
from bayes_sens._families.measurement import complete
from bayes_sens._families.measurement.long_tail import LongTail
from bayes_sens._families.measurement.model import (
    Mismeasured,
    accuracy,
    classification,
    corrected,
    misclassified,
)
from bayes_sens._numerics.intervals import critical_value

ROUNDING = 1e-9
LEAST_K = 1e-8  # As good as zero.
TEST_LEVEL = 0.95  # A reliability is refused when it lies below this interval for its limit.


class Record:
    """The mismeasured column: its mean and variance, and its regression on the others."""

    def __init__(self, fit: Regression, column: int) -> None:
        self._fit = fit
        self._column = column
        self.partial = fit.partial(column)
        values = fit.sample.matrix[:, column]
        self.mean = float(fit.sampling.shares @ values)
        self.deviations = values - self.mean
        self.variance = float(fit.sampling.shares @ self.deviations**2)
        self.share = self.partial.squares / fit.people / self.variance
        self.direction = np.eye(len(fit.beta))[column] - self.partial.slopes

    def influence(self, rows: Any) -> Array:
        """Return that on the whitened slopes, the log share, the log variance and the mean."""
        fit = self._fit
        design = fit.sample.matrix[rows].T
        residuals = self.direction @ design / np.sqrt(self.partial.squares)
        deviations = self.deviations[rows] / np.sqrt(self.variance)
        total = deviations**2 / fit.people
        on_slopes = (
            self.partial.unit_root.T @ design * (residuals * fit.sampling.inflation(len(design)))
        )
        return np.vstack(
            [on_slopes, residuals**2 - total, total - 1 / fit.people, deviations / fit.people]
        )

    def at(self, errors: Tensor) -> Values:
        """Return the population's values, given their errors."""
        moved = xp.dot(errors[..., :-3], np.sqrt(self.partial.squares) * self.partial.unit_root.T)
        return {
            "direction": self.direction - moved,
            "share": self.share * xp.exp(errors[..., -3:-2]),
            "variance": self.variance * xp.exp(errors[..., -2:-1]),
            "mean": self.mean + np.sqrt(self.variance) * errors[..., -1:],
        }

    def redraw(
        self, rng: np.random.Generator, true: Sample, at: Values, reliability: float
    ) -> Array:
        """Put a normal covariate, about its regression on the others, in a sample's design.

        Return its errors. The other covariates are scaled to explain just the share ``at`` says.
        """
        fit = self._fit
        share, variance, mean = (float(np.squeeze(at[k])) for k in ("share", "variance", "mean"))
        slopes = np.eye(len(fit.beta))[self._column] - at["direction"]
        root = fit.factor @ slopes / np.sqrt(fit.people)
        explained = max(1 - share, 0) * variance if root[1:].any() else 0.0
        stretch = np.sqrt(explained / (root[1:] @ root[1:])) if explained else 0.0
        error = (1 - reliability) * (share * variance + explained)
        expected = mean + stretch * (true.matrix @ slopes - root[0])
        true.matrix[:, self._column] = rng.normal(expected, np.sqrt(share * variance - error))
        return rng.normal(0, np.sqrt(error), len(expected))


def reliability(name: str, least: float) -> Parameter:
    """Describe ``reliability``."""
    meaning = f"the share of the variance of {name} that is not error"
    return accuracy("reliability", meaning, "pm.Beta.dist(16, 4)", least)


class ClassicalError(Mismeasured):
    """Noise added to a continuous covariate."""

    keeps_sign = True
    estimator: ClosedForm
    _names: Sequence[str] = ("reliability",)

    def _correct(self, usual: Evidence) -> tuple[str, Sequence[Parameter], Estimator]:
        self.record = Record(self.fit, self.column)
        self._moments = Moments(usual, self.record.influence)
        self._tail = None
        if "reliability" in self._names and not self.fit.sampling.classical:
            self._tail = LongTail(self.record.deviations**2, self.fit.sampling)
        blocks = [usual, self._moments, *([self._tail] if self._tail else [])]
        estimator = ClosedForm(blocks, self._statistics, self._coefficients, self._names)
        # The partial R² is itself an estimate, so only what a test rejects is ruled out.
        signal = abs(estimator.estimates["signal"])
        margin = critical_value(TEST_LEVEL, self.dof[self.column]) * np.linalg.norm(
            estimator.roots["signal"]
        )
        self._estimated_limit = _partial_r2(signal)
        self._least = _partial_r2(np.maximum(signal - margin, 0))
        least = self._lowest(estimator.estimates, self._least)
        parameters = self._describe({name: v.item() for name, v in least.items()})
        return f"{self.name} is measured without error.", parameters, estimator

    def _describe(self, least: dict[str, float]) -> list[Parameter]:
        return [reliability(self.name, least["reliability"])]

    def _statistics(self, values: Values) -> Values:
        record = self.record.at(self._moments.errors(values))
        slope = values["beta"][..., self.column : self.column + 1]
        spread = xp.sqrt(
            record["share"] * record["variance"] * self.fit.people / self.fit.residual_dof
        )
        return {
            "beta": values["beta"],
            "slope": slope,
            "direction": record["direction"],
            "share": record["share"],
            "signal": slope * spread * xp.exp(-xp.column(values["log_sigma"])),
        } | self._further(values, record)

    def _further(self, values: Values, record: Values) -> Values:
        return {"excess": self._tail.excess(values)} if self._tail else {}

    def _reliability(self, statistics: Values, eta: Values) -> Tensor:
        return eta["reliability"]

    def _conditional(self, statistics: Values, eta: Values) -> Tensor:
        """Return k."""
        return 1 - (1 - self._reliability(statistics, eta)) / statistics["share"]

    def _lowest(self, statistics: Values, k: Tensor) -> Values:
        """Return the value at which each parameter alone gives a conditional reliability."""
        return {"reliability": xp.clip(1 - (1 - k) * statistics["share"], 0.0, 1 - ROUNDING)}

    def _coefficients(self, statistics: Values, eta: Values, least: Any = LEAST_K) -> Tensor:
        growth = 1 / self._bounded(statistics, eta, least) - 1
        return statistics["beta"] + statistics["slope"] * growth * statistics["direction"]

    def _bounded(self, statistics: Values, eta: Values, least: Any) -> Tensor:
        """Return k, no lower than ``least``, and after any excess in the record's variance."""
        k = xp.maximum(self._conditional(statistics, eta), least)
        if "excess" not in statistics:
            return k
        lowest = xp.minimum(k, _partial_r2(statistics["signal"]))
        return xp.maximum(k - (1 - k) * statistics["excess"], lowest)

    def allowed(self, values: Values) -> Limits:
        statistics = self._statistics(values)
        lowest = self._lowest(statistics, _partial_r2(statistics["signal"]))
        return {name: (limit[..., 0], 1.0) for name, limit in lowest.items()}

    def estimates(self, eta: Values) -> Point:
        """Between the limit and its test, the estimate stays at the reverse regression."""
        formula = partial(self._coefficients, least=np.maximum(self._estimated_limit, LEAST_K))
        point = self.estimator.point(eta, formula)
        if self._tail:
            point = self._tail.widened(point, formula, self.estimator.estimates, eta, self.dof)
        k = self._conditional(self.estimator.estimates, eta)
        point.se[np.ix_(np.maximum(k, self._estimated_limit) < LEAST_K, self._moves)] = np.inf
        return point.blanked(k < self._least - ROUNDING)

    @property
    def _moves(self) -> Array:
        """Which coefficients the error acts on."""
        scales = np.linalg.norm(self.fit.unit_root, axis=1)
        return np.abs(self.record.direction) > ROUNDING * scales / scales[self.column]

    def reviewed(self, region: Any, level: float, interval: str) -> Any:
        """If the association could be zero, so could k, and the limits have no bound."""
        corner = {name: np.array([span[0]]) for name, span in region.box.spans.items()}
        if not self._least.any() and self._conditional(self.estimator.estimates, corner) < LEAST_K:
            endless = np.array([[-np.inf], [np.inf]])
            uncertainty = np.where(self._moves, endless, region.uncertainty)
            pointwise = np.where(self._moves, endless, region.pointwise)
            region = replace(region, uncertainty=uncertainty, pointwise=pointwise)
        return super().reviewed(region, level, interval)

    def implied(self, eta: Values) -> tuple[str, dict[str, Array]] | None:
        variance = (1 - eta["reliability"]) * self.record.variance
        return "Standard deviation of the error", {self.name: np.sqrt(variance)}

    def complete(self, values: Values) -> Values:
        return complete.noisy_covariate(self.fit, self.column, values["reliability"])

    def _true_sigma(self, values: Values) -> float:
        statistics = self._statistics(values)
        hidden = statistics["signal"] ** 2 * (1 / self._conditional(statistics, values) - 1)
        return float(np.exp(values["log_sigma"]) * np.sqrt(max(1 - hidden.item(), 0)))

    def _observe(self, rng: np.random.Generator, values: Values, true: Sample) -> Sample:
        at = self.record.at(self._moments.errors(values))
        errors = self.record.redraw(rng, true, at, values["reliability"])
        y = self._respond(rng, values, true, self._true_sigma(values))
        true.matrix[:, self.column] += errors
        return replace(true, y=y)


class LinearMisclassification(ClassicalError):
    """A misclassified 0/1 covariate.

    The record is ``1 - specificity + (sensitivity + specificity - 1) * truth`` plus an error that
    is uncorrelated with the truth and the other covariates, so the classical correction applies.
    """

    _names = ("sensitivity", "specificity")

    def _describe(self, least: dict[str, float]) -> list[Parameter]:
        return classification(self.name, least)

    def _further(self, values: Values, record: Values) -> Values:
        recorded = self.record.mean
        change = (record["mean"] - recorded) / (recorded * (1 - recorded))
        return {"prevalence": xp.expit(xp.logit(recorded) + change)}

    def _reliability(self, statistics: Values, eta: Values) -> Tensor:
        recorded = statistics["prevalence"]
        above = xp.maximum(eta["sensitivity"] - recorded, 0.0)
        return above * (recorded - 1 + eta["specificity"]) / (recorded * (1 - recorded))

    def _lowest(self, statistics: Values, k: Tensor) -> Values:
        room = 1 - super()._lowest(statistics, k)["reliability"]
        recorded = statistics["prevalence"]
        return {"sensitivity": 1 - room * (1 - recorded), "specificity": 1 - room * recorded}

    def _coefficients(self, statistics: Values, eta: Values, least: Any = LEAST_K) -> Tensor:
        """Correct on the record's scale, then move to that of the truth."""
        slope = statistics["slope"] / self._bounded(statistics, eta, least)
        false = 1 - eta["specificity"]
        shift = false * np.eye(len(self.own))[0] - (1 - eta["sensitivity"] + false) * self.own
        return super()._coefficients(statistics, eta, least) + slope * shift

    def feasible(self, values: Values) -> Tensor:
        statistics = self._statistics(values)
        k = self._conditional(statistics, {name: xp.column(values[name]) for name in self._names})
        return (k >= _partial_r2(statistics["signal"]) - ROUNDING)[..., 0]

    def implied(self, eta: Values) -> tuple[str, dict[str, Array]] | None:
        rates = (eta[name] for name in self._names)
        return "Share truly exposed", {self.name: corrected(self.record.mean, *rates)}

    def complete(self, values: Values) -> Values:
        return complete.misclassified_covariate(
            self.fit, self.column, [[values[name] for name in self._names]] * 2
        )

    def _observe(self, rng: np.random.Generator, values: Values, true: Sample) -> Sample:
        rates = [values[name] for name in self._names]
        slopes = self.own - self._statistics(values)["direction"]
        exposed = rng.random(len(true.y)) < corrected(true.matrix @ slopes, *rates)
        true.matrix[:, self.column] = exposed
        y = self._respond(rng, values, true, self._true_sigma(values))
        true.matrix[:, self.column] = misclassified(rng, exposed, *rates)
        return replace(true, y=y)


def _partial_r2(signal: Tensor) -> Tensor:
    """Convert Cohen's f."""
    return signal**2 / (1 + signal**2)
