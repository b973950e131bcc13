"""A misclassified exposure or outcome, corrected through the score equations.

For an exposure, each person is split into an unexposed and an exposed copy, with weights whose
expectations are the truth. One weight is negative. For an outcome, the recorded cases are replaced
by their unbiased estimate. Neither needs a model for the true variable; without covariates, both
are the matrix method for a 2 x 2 table.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.errors import check_size
from bayes_sens._core.terms import Parameter, Point
from bayes_sens._estimation.correction import Correction
from bayes_sens._estimation.estimator import Estimator
from bayes_sens._estimation.evidence import Evidence
from bayes_sens._estimation.family import Limits
from bayes_sens._estimation.refit import Refit
from bayes_sens._estimation.regression import Regression
from bayes_sens._estimation.responses import Binomial
from bayes_sens._estimation.sample import Sample
from bayes_sens._families.measurement import complete
from bayes_sens._families.measurement.model import (
    Mismeasured,
    classification,
    corrected,
    misclassified,
    outcome_slope,
)

MOST_COEFFICIENTS = 60
LEAST_CELL = 1e-7  # The share of a group below which a corrected cell counts as empty.


class Misclassification(Correction):
    """A binary variable whose share is corrected in each of two groups."""

    may_fail = True
    groups: Sequence[str]
    alone: Sequence[float]
    """How far each rate goes towards its limit at the typical points."""
    together: Sequence[float]

    def __init__(self, fit: Regression, column: int, differential: bool) -> None:
        check_size("coefficients", len(fit.beta), MOST_COEFFICIENTS, "Use fewer covariates.")
        self.fit = fit
        self.uses_residuals = differential
        self._column = column
        self._own = np.eye(len(fit.beta))[column]
        self.names = [
            [rate + f"_{group}" * differential for rate in ("sensitivity", "specificity")]
            for group in self.groups
        ]
        self.least = self.lowest(fit.weights, fit.weights * fit.outcome, self.data)
        count = len(self.least)
        singly = np.kron(np.array(self.alone)[:, None], np.eye(count))
        ways = np.vstack([np.zeros(count), singly, np.outer(self.together, np.ones(count))])
        self.typical = {
            k: 1 - way * (1 - v) for (k, v), way in zip(self.least.items(), ways.T, strict=True)
        }

    @abstractmethod
    def recorded(self, people: Tensor, cases: Tensor, data: Array) -> list[Tensor]:
        """Return the share recorded as one in each group."""

    def rates(self, eta: Values, group: int) -> list[Tensor]:
        """Return a group's sensitivity and specificity."""
        return [eta[name] for name in self.names[group]]

    def lowest(self, people: Tensor, cases: Tensor, data: Array) -> Values:
        """Return the least value of each rate that keeps every corrected cell positive."""
        least: Values = {}
        for names, share in zip(self.names, self.recorded(people, cases, data), strict=True):
            share = xp.clip(share, LEAST_CELL, 1 - LEAST_CELL)
            for name, limit in zip(names, (share, 1 - share), strict=True):
                least[name] = xp.maximum(least.get(name, 0.0), limit)
        return least

    def possible(self, eta: Values, people: Tensor, cases: Tensor, data: Array) -> Tensor:
        possible = np.array(True)
        for name, limit in self.lowest(people, cases, data).items():
            possible = (eta[name] > limit + LEAST_CELL / 2) & possible
        return possible

    def true_shares(self, eta: Values, people: Tensor, cases: Tensor, data: Array) -> list[Tensor]:
        """Return the corrected share in each group."""
        recorded = self.recorded(people, cases, data)
        return [corrected(share, *self.rates(eta, group)) for group, share in enumerate(recorded)]

    def _moved(self, beta: Tensor, unexposed: Tensor, exposed: Tensor) -> Tensor:
        """Add a change in each group's index to the coefficients."""
        intercept = np.eye(len(self._own))[0] * (self.fit.sample.names[0] == "Intercept")
        return beta + xp.column(unexposed) * intercept + xp.column(exposed - unexposed) * self._own


class ExposureCopies(Misclassification):
    """The groups are the controls, or in a Poisson model the time at risk, and the cases."""

    least_rows = 64
    share_kept = 0.002
    alone = (0.5, 0.93)
    together = (0.35, 0.7)

    def __init__(self, fit: Regression, column: int, differential: bool) -> None:
        sample = fit.sample
        self._binary = isinstance(sample.response, Binomial)
        self.groups = ("controls" if self._binary else "everyone", "cases")
        self.data = np.array([sample.matrix[:, column], np.exp(sample.offset)])
        own = np.eye(len(fit.beta))[column]
        self.designs = [sample.matrix * (1 - own) + exposure * own for exposure in (0, 1)]
        super().__init__(fit, column, differential)

    def recorded(self, people: Tensor, cases: Tensor, data: Array) -> list[Tensor]:
        others = people - cases if self._binary else people * data[1]
        return [xp.dot(counts, data[0]) / counts.sum(-1) for counts in (others, cases)]

    def rewrite(
        self, eta: Values, people: Tensor, cases: Tensor, data: Array
    ) -> tuple[Tensor, Tensor]:
        def split(counts: Tensor, group: int) -> Tensor:
            exposed = counts * corrected(data[0], *map(xp.column, self.rates(eta, group)))
            return xp.concatenate([counts - exposed, exposed], axis=-1)

        events = split(cases, 1)
        exposure = split(people - cases, 0) + events if self.uses_residuals else split(people, 0)
        return exposure, events

    def start(self, values: Values, people: Tensor, cases: Tensor, data: Array) -> Tensor:
        """Correct the table's margin, which is the whole answer without covariates."""
        recorded = self.recorded(people, cases, data)
        true = self.true_shares(values, people, cases, data)
        unexposed = xp.log((1 - true[1]) / (1 - recorded[1]) * (1 - recorded[0]) / (1 - true[0]))
        exposed = xp.log(true[1] / recorded[1] * recorded[0] / true[0])
        return self._moved(values["beta"], unexposed, exposed)


class TrueCases(Misclassification):
    """The groups are the levels of a binary treatment; without one, both are everyone."""

    groups = ("unexposed", "exposed")
    # The slopes grow severalfold before the solution is lost, so the points lie closer.
    alone = (0.1, 0.2, 0.3, 0.4, 0.45, 0.5, 0.55, 0.6, 0.7, 0.8)
    together = (0.1, 0.2, 0.3, 0.4, 0.45, 0.5, 0.55, 0.6)

    def __init__(self, fit: Regression, column: int, differential: bool) -> None:
        treatment = fit.sample.matrix[:, column]
        self.grouped = bool(np.ptp(treatment) and np.isin(treatment, (0, 1)).all())
        self.data = (
            np.array([1 - treatment, treatment]) if self.grouped else np.ones((2, len(treatment)))
        )
        self.designs = [fit.sample.matrix]
        super().__init__(fit, column, differential)

    def recorded(self, people: Tensor, cases: Tensor, data: Array) -> list[Tensor]:
        return [xp.dot(cases, members) / xp.dot(people, members) for members in data]

    def rewrite(
        self, eta: Values, people: Tensor, cases: Tensor, data: Array
    ) -> tuple[Tensor, Tensor]:
        sensitivity, specificity = map(xp.column, self.rates(eta, 0))
        if self.uses_residuals:
            exposed = [xp.column(rate) for rate in self.rates(eta, 1)]
            sensitivity = sensitivity * data[0] + exposed[0] * data[1]
            specificity = specificity * data[0] + exposed[1] * data[1]
        return people, (cases - people * (1 - specificity)) / (sensitivity + specificity - 1)

    def start(self, values: Values, people: Tensor, cases: Tensor, data: Array) -> Tensor:
        pairs = zip(
            self.true_shares(values, people, cases, data),
            self.recorded(people, cases, data),
            strict=True,
        )
        return self._moved(
            values["beta"], *(xp.logit(true) - xp.logit(share) for true, share in pairs)
        )


class Misclassified(Mismeasured):
    """What a misclassified exposure and a misclassified outcome share."""

    may_not_exist = True
    diverges = True
    estimator: Refit
    correction: Misclassification
    label: str

    def allowed(self, values: Values) -> Limits:
        counts = self.estimator.counts(values)
        lowest = self.correction.lowest(*counts, self.estimator.population.rows.data)
        return {name: (limit, 1.0) for name, limit in lowest.items()}

    def implied(self, eta: Values) -> tuple[str, dict[str, Array]] | None:
        fit = self.fit
        correction = self.correction
        shares = correction.true_shares(
            eta, fit.weights, fit.weights * fit.outcome, correction.data
        )
        return self.label, dict(zip(correction.groups, shares, strict=True))

    def _both_rates(self, values: Values) -> list[list[Tensor]]:
        return [self.correction.rates(values, group) for group in (0, 1)]

    def _rates_by(self, values: Values, group: Array) -> Array:
        return np.array(self._both_rates(values))[group.astype(int)].T


class MisclassifiedExposure(Misclassified):
    """A 0/1 covariate of a logistic or Poisson regression."""

    label = "Share truly exposed"

    def _correct(
        self, usual: Evidence, differential: bool = False
    ) -> tuple[str, Sequence[Parameter], Estimator]:
        self.keeps_sign = not differential
        self.correction = ExposureCopies(self.fit, self.column, differential)
        parameters = classification(self.name, self.correction.least)
        return f"{self.name} is recorded without error.", parameters, Refit(self.correction, usual)

    def complete(self, values: Values) -> Values:
        return complete.misclassified_covariate(self.fit, self.column, self._both_rates(values))

    def _observe(self, rng: np.random.Generator, values: Values, true: Sample) -> Sample:
        rates = self._rates_by(values, np.arange(2)).mean(1)
        chance = corrected(true.matrix @ self.fit.partial(self.column).slopes, *rates)
        true.matrix[:, self.column] = exposed = rng.random(len(chance)) < chance
        y = self._respond(rng, values, true)
        true.matrix[:, self.column] = misclassified(rng, exposed, *self._rates_by(values, y > 0))
        return replace(true, y=y)


class MisclassifiedOutcome(Misclassified):
    """The outcome of a logistic regression. With a treatment, ``gamma`` is on offer too."""

    label = "Share truly with the outcome"

    def _correct(
        self, usual: Evidence, differential: bool = False
    ) -> tuple[str, Sequence[Parameter], Estimator]:
        self.correction = TrueCases(self.fit, self.column, differential)
        parameters = classification(self.sample.label, self.correction.least)
        assumption = f"{self.sample.label} is recorded without error."
        if self._arguments[1] is None:
            return assumption, parameters, Refit(self.correction, usual)
        parameters = [replace(p, source="misclassification", elective=True) for p in parameters]
        slope = replace(outcome_slope(self.fit, self.column), source="gamma", elective=True)
        return assumption, [*parameters, slope], LessSlope(self.correction, usual, self.own)

    def complete(self, values: Values) -> Values:
        return complete.misclassified_outcome(
            self.fit, self.column, self._both_rates(values), values.get("gamma")
        )

    def _observe(self, rng: np.random.Generator, values: Values, true: Sample) -> Sample:
        y = self._respond(rng, values | {"gamma": np.zeros(())}, true)
        group = true.matrix[:, self.column] == 1
        return replace(true, y=misclassified(rng, y, *self._rates_by(values, group)))


class LessSlope(Refit):
    """Takes ``gamma`` from one corrected coefficient."""

    def __init__(self, correction: Correction, usual: Evidence, own: Array) -> None:
        super().__init__(correction, usual)
        self._own = own

    def __call__(self, values: Values) -> Tensor:
        return super().__call__(values) - xp.column(values["gamma"]) * self._own

    def point(self, eta: Values) -> Point:
        point = super().point(eta)
        return replace(point, estimate=point.estimate - np.outer(eta["gamma"], self._own))
