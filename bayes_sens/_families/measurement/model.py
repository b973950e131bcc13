"""A regression's coefficients ``theta``, had one variable been measured without error.

The usual regression gives ``beta``. With w the record of a true covariate x:

outcome error      y gains gamma * treatment              theta = beta - gamma
classical error    w = x + noise, of variance v           `classical`, `conditional_score`
                   v = (1 - reliability) * var(w)
misclassification  P(w = 1 | x = 1) = sensitivity         `classical`, `misclassification`
                   P(w = 0 | x = 0) = specificity

A misclassified variable, covariate or outcome, is replaced in the score equations by

    (w + specificity - 1) / (sensitivity + specificity - 1),

whose expectation is the truth.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.errors import InputError
from bayes_sens._core.terms import REAL, UNIT, Parameter, Point
from bayes_sens._estimation.closed_form import ClosedForm
from bayes_sens._estimation.estimator import Estimator
from bayes_sens._estimation.evidence import Evidence, evidence
from bayes_sens._estimation.regression import Regression
from bayes_sens._estimation.sample import Sample
from bayes_sens._families.measurement import complete
from bayes_sens._families.measurement.edges import Edged
from bayes_sens._numerics.intervals import proportional_limits


class Mismeasured(Edged):
    """What the kinds of error share.

    ``column`` is the coefficient that the error acts on, and ``watched`` the one to report first.
    """

    keeps_sign = False
    """Whether the column's true coefficient is zero exactly when its usual one is."""

    def __init__(self, sample: Sample, column: int, watched: int | None, **options: Any) -> None:
        self.sample = sample
        self.column = column
        self.name = sample.names[column]
        self.own = np.eye(len(sample.names))[column]
        self._arguments = (column, watched)
        self._options = options
        self.fit = Regression(sample)
        self.fit.require_finite([column])
        self.fit.require_replication(self.own[None], repr(self.name))
        assumption, parameters, estimator = self._correct(evidence(self.fit, watched), **options)
        super().__init__(
            title="Measurement error",
            assumption=assumption,
            facts=sample.description,
            parameters=parameters,
            estimands=sample.coefficients(headline=watched),
            rows=self.fit.people,
            estimator=estimator,
        )

    def _correct(self, usual: Evidence) -> tuple[str, Sequence[Parameter], Estimator]:
        """Return the assumption, the sensitivity parameters, and the estimator of ``theta``."""
        raise NotImplementedError

    def _observe(self, rng: np.random.Generator, values: Values, true: Sample) -> Sample:
        """Simulate true values with the coefficients at ``values``; return what is recorded."""
        raise NotImplementedError

    @cached_property
    def dof(self) -> Array:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.fit.dof(np.eye(len(self.own)))

    def estimates(self, eta: Values) -> Point:
        point = self.estimator.point(eta)
        if (separation := self.fit.separation) is None:
            return point
        infinite = (separation.signs != 0) & ~np.isnan(point.estimate)
        estimate = np.where(infinite, np.copysign(np.inf, separation.signs), point.estimate)
        return replace(point, estimate=estimate, centre=point.estimate)

    def limits(self, point: Point, level: Any, interval: str) -> tuple[Array, Array]:
        limits = np.array(super().limits(point, level, interval))
        if interval != "wald" and self.keeps_sign:
            at = (..., self.column)
            z = abs(self.usual.estimate[at] / self.usual.se[at])
            limits[at] = proportional_limits(point.estimate[at], point.se[at], z, limits[at])
            limits = self._on_usual_side(limits, level)
        return limits[0], limits[1]

    def _on_usual_side(self, limits: Array, level: Any) -> Array:
        """Keep the column's limits from crossing zero if the usual ones exclude it."""
        usual = np.array(super().limits(self.usual, level, "auto"))
        lower, upper = usual if limits.ndim == 3 else usual[:, 0]
        least = np.where((self.own > 0) & (lower > 0), 0, -np.inf)
        return limits.clip(least, np.where((self.own > 0) & (upper < 0), 0, np.inf))

    def reviewed(self, region: Any, level: float, interval: str) -> Any:
        region = super().reviewed(region, level, interval)
        if interval == "wald" or not self.keeps_sign:
            return region
        uncertainty = self._on_usual_side(region.uncertainty, level)
        pointwise = self._on_usual_side(region.pointwise, level)
        return replace(region, uncertainty=uncertainty, pointwise=pointwise)

    def simulate(self, rng: np.random.Generator, values: Values, rows: int) -> tuple[Self, Array]:
        values = {name: np.asarray(v) for name, v in values.items()}
        with np.errstate(all="ignore"):
            if not np.all(self.is_allowed(xp.batched(values))):
                raise InputError("No error-free data fit these values, so none can be simulated.")
            recorded = self._observe(
                rng, values, self.sample.redrawn(self.sample.choose(rng, rows))
            )
            return type(self)(recorded, *self._arguments, **self._options), self.theta(values)

    def theta(self, values: Values) -> Array:
        """Return the true coefficients at one draw."""
        return self.estimator(xp.batched(values))[0]

    def _respond(
        self, rng: np.random.Generator, values: Values, true: Sample, sigma: Any = 1.0
    ) -> Array:
        return true.response.draw(rng, true.matrix @ self.theta(values) + true.offset, sigma)


class OutcomeError(Mismeasured):
    """An error in the outcome whose mean moves with the treatment."""

    def _correct(self, usual: Evidence) -> tuple[str, Sequence[Parameter], Estimator]:
        estimator = ClosedForm([usual], self._statistics, self._coefficients, ["gamma"])
        assumption = "The error in the outcome is unrelated to the treatment."
        return assumption, [outcome_slope(self.fit, self.column)], estimator

    def complete(self, values: Values) -> Values:
        return complete.shifted_outcome(self.fit, self.column, values["gamma"])

    def _statistics(self, values: Values) -> Values:
        return {"beta": values["beta"]}

    def _coefficients(self, statistics: Values, eta: Values) -> Tensor:
        return statistics["beta"] - eta["gamma"] * self.own

    def _observe(self, rng: np.random.Generator, values: Values, true: Sample) -> Sample:
        index = true.matrix @ values["beta"] + true.offset
        return replace(true, y=true.response.draw(rng, index, np.exp(values.get("log_sigma", 0))))


def outcome_slope(fit: Regression, column: int) -> Parameter:
    """Describe ``gamma``."""
    sample = fit.sample
    sd = fit.sigma if fit.linear else sample.response.latent_sd
    scale = float(0.1 * sd * np.sqrt(fit.residual_dof / fit.partial(column).squares))
    unit = "in outcome units" if fit.linear else f"as a log {sample.response.ratio}"
    meaning = (
        f"how much the error in {sample.label} rises per unit of {sample.names[column]}, {unit}"
    )
    suggestion = f"pm.Normal.dist(0, {scale:.2g})"
    return Parameter("gamma", meaning, 0.0, REAL, suggestion, scale=scale, log_ratio=not fit.linear)


def accuracy(name: str, meaning: str, suggestion: str, least: float) -> Parameter:
    """Describe a parameter that is one when there is no error."""
    return Parameter(name, meaning, 1.0, (float(least), 1.0), suggestion, support=UNIT, scale=0.2)


def classification(variable: str, least: dict[str, Any]) -> list[Parameter]:
    """Describe sensitivities and specificities, given the least that the data allow of each."""
    parameters = []
    for name, limit in least.items():
        rate, _, group = name.partition("_")
        value = int(rate == "sensitivity")
        meaning = f"the chance that {variable} is recorded as {value} when it truly is"
        meaning += f", among {'the ' * group.endswith('exposed')}{group}" * bool(group)
        parameters.append(accuracy(name, meaning, "pm.Beta.dist(38, 2)", limit))
    return parameters


def corrected(recorded: Tensor, sensitivity: Tensor, specificity: Tensor) -> Tensor:
    """Return the unbiased estimate of a true value, or prevalence, from a recorded one."""
    return (recorded + specificity - 1) / (sensitivity + specificity - 1)


def misclassified(
    rng: np.random.Generator, true: Array, sensitivity: Tensor, specificity: Tensor
) -> Array:
    """Draw what is recorded of true zeros and ones."""
    return 1.0 * (rng.random(len(true)) < np.where(true, sensitivity, 1 - specificity))
