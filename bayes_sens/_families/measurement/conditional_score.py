"""Classical error in a covariate of a logistic or Poisson regression.

With normal error of variance v, put ``c = v * theta[x]``. Whatever the true covariate's
distribution, the equations

    sum(weight * (y * (w + t c) - (w + s c) * mean((w + s c) theta))) = 0

are unbiased, where c is added to the mismeasured column alone. Logistic regression has
``s = t = y - 1/2`` (the conditional score of Stefanski and Carroll 1987), and Poisson regression
``-s = t = 1/2`` (the corrected score of Nakamura 1990). At a given c they are an ordinary
regression's, so they are solved once along c, and draws read the correction from that path.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.errors import InputError, check_size
from bayes_sens._core.terms import Parameter, Point
from bayes_sens._estimation.closed_form import ClosedForm
from bayes_sens._estimation.estimator import Estimator
from bayes_sens._estimation.evidence import Evidence
from bayes_sens._estimation.family import Limits
from bayes_sens._estimation.moments import Moments
from bayes_sens._estimation.regression import Regression
from bayes_sens._estimation.responses import Binomial
from bayes_sens._estimation.sample import Sample
from bayes_sens._estimation.scores import ScoreEquations
from bayes_sens._families.measurement import complete
from bayes_sens._families.measurement.classical import ROUNDING, Record, reliability
from bayes_sens._families.measurement.long_tail import LongTail
from bayes_sens._families.measurement.model import Mismeasured
from bayes_sens._numerics.curve import Curve

MOST_COEFFICIENTS = 300
# About the usual slope over the true one, at each point of the path.
ATTENUATIONS = np.array([98, 92, 85, 77, 68, 59, 50, 42, 34, 27, 20, 14, 9, 5, 2]) / 100
LEAST_SLOPE = (
    1e-3  # In standard errors. The correction is relative to the slope, so zero is nudged.
)
MOST_LOG_ERROR = 5.0  # Of a draw's correction, which is barely determined near the path's end.
MOST_ERRORS = 600  # Coefficients times the points at which their sampling error is found.


@dataclass(frozen=True)
class Node:
    """A solution in whitened coefficients, and how it responds to the scores and to log v."""

    c: float
    theta: Array
    inverse: Array
    by_variance: Array


class Path:
    """The solutions for ever larger errors, for as long as v keeps rising."""

    def __init__(self, fit: Regression, column: int, record: Record) -> None:
        self._fit = fit
        self._record = record
        self.axis = fit.unit_root[column]
        logistic = isinstance(fit.sample.response, Binomial)
        self._in_mean = fit.sample.y - 0.5 if logistic else np.full(len(fit.outcome), -0.5)
        self._in_events = self._in_mean if logistic else -self._in_mean
        self.start = np.linalg.solve(fit.unit_root, fit.beta)
        self._outcome = fit.outcome
        unit = self.axis / np.linalg.norm(self.axis)
        if abs(unit @ self.start) < LEAST_SLOPE:
            self.start = self.start + 2 * LEAST_SLOPE * unit
            nudged = fit.sample.response.mean(self.start @ fit.columns + fit.sample.offset)
            self._outcome = nudged + fit.residuals
        self.slope = float(self.axis @ self.start)
        self.nodes = list(self._follow())

    def _equations(self, c: float, rows: Any = slice(None)) -> ScoreEquations:
        fit = self._fit
        columns = fit.columns[:, rows] + np.outer(c * self.axis, self._in_mean[rows])
        return ScoreEquations(columns, fit.sample.response.curve, fit.sample.offset[rows])

    def _follow(self) -> Iterator[Node]:
        fit = self._fit
        events = fit.weights * self._outcome
        totals = fit.columns @ events
        # The record's variance given the others, as the information weighs it.
        spread = 1 / (self.axis @ self.axis) / (fit.weights @ fit.variances)
        theta = self.start
        tangent = None
        last = variance = 0.0
        for c in spread * self.slope * (1 / ATTENUATIONS - 1):
            equations = self._equations(c)
            start = theta if tangent is None else theta + (c - last) * tangent
            target = totals + c * (events @ self._in_events) * self.axis
            with np.errstate(all="ignore"):
                root = equations.solve(
                    start,
                    fit.weights,
                    target,
                    1e-4 * min(self.start @ self.start, 1) * 1e-2,
                    most=12,
                )
            theta = root.theta
            if not (root.converged and c / (self.axis @ theta) > variance):
                return
            variance = c / (self.axis @ theta)
            mean, slope = equations.fitted(theta)
            information = equations.information(fit.weights * slope)
            by_c = (events @ self._in_events - fit.weights * mean @ self._in_mean) * self.axis
            by_c -= equations.columns @ (fit.weights * slope * self._in_mean) * (self.axis @ theta)
            tangent = np.linalg.solve(information, by_c)
            if variance * (self.axis @ tangent) >= 1:
                return
            inverse = np.linalg.inv(information - variance * np.outer(by_c, self.axis))
            last = c
            yield Node(c, theta, inverse, c * inverse @ by_c)

    def influence(self, node: Node, rows: Any) -> Array:
        """Return the influence on the coefficients' change, relative to the slope's change."""
        fit = self._fit
        equations = self._equations(node.c, rows)
        outcome = self._outcome[rows]
        restored = fit.restored[rows] - fit.residuals[rows]
        scores = equations.columns * (outcome + restored - equations.fitted(node.theta)[0])
        scores += np.outer(
            node.c * self.axis, (self._in_events[rows] - self._in_mean[rows]) * outcome
        )
        squares = (self._record.deviations[rows] ** 2 / self._record.variance - 1) / fit.people
        change = node.theta - self.start
        carried = np.eye(len(change)) + np.outer(change, self.axis) / self.slope
        moved = (
            node.inverse @ scores + np.outer(node.by_variance, squares) - carried @ fit.scores(rows)
        )
        return moved * (np.linalg.norm(self.axis) / (self.axis @ change))


class ConditionalScore(Mismeasured):
    """The true coefficients are the usual ones plus a correction times the usual slope."""

    keeps_sign = True
    diverges = True
    estimator: ClosedForm

    def _correct(self, usual: Evidence) -> tuple[str, Sequence[Parameter], Estimator]:
        fit = self.fit
        check_size("coefficients", len(fit.beta), MOST_COEFFICIENTS, "Use fewer covariates.")
        self.record = Record(fit, self.column)
        self._path = path = Path(fit, self.column, self.record)
        if not path.nodes:
            raise InputError(
                f"These data cannot determine how error in {self.name!r} would change its "
                "coefficient. The model needs more rows, or fewer terms."
            )
        changes = np.array([node.theta - path.start for node in path.nodes]) @ fit.unit_root.T
        slopes = path.slope + changes[:, self.column]
        # The share of the record's variance that is error, at each node.
        shares = [node.c for node in path.nodes] / slopes / self.record.variance
        table = np.column_stack([path.slope / slopes, changes / changes[:, [self.column]]])
        # The first node lies so near to no error that its shape of the correction serves there.
        at_null = np.append(1.0, table[0, 1:])
        self._curve = Curve(np.append(0, shares), np.vstack([at_null, table]), monotone=True)
        self._most = min(shares[-1], self.record.share - 1e-6)
        count = int(np.clip(MOST_ERRORS / len(fit.beta), 4, len(shares)))
        self._chosen = np.unique(np.linspace(0, len(shares) - 1, count).round().astype(int))
        self._knots = np.concatenate([[-1e9], shares[self._chosen], [1e9]])
        self._moments = Moments(usual, self._influence, exogenous=False, neglected=2e-3)
        self._tail = (
            None if fit.sampling.classical else LongTail(self.record.deviations**2, fit.sampling)
        )
        blocks = [usual, self._moments, *([self._tail] if self._tail else [])]
        estimator = ClosedForm(blocks, self._statistics, self._coefficients, ["reliability"])
        parameter = reliability(self.name, min(1 - self._most, 1 - ROUNDING))
        return f"{self.name} is measured without error.", [parameter], estimator

    def _influence(self, rows: Any) -> Array:
        return np.vstack([self._path.influence(self._path.nodes[k], rows) for k in self._chosen])

    def _statistics(self, values: Values) -> Values:
        size = len(self.own)
        natural = self.fit.unit_root.T / np.linalg.norm(self._path.axis)
        errors = self._moments.errors(values)
        statistics = {
            "beta": values["beta"],
            "slope": values["beta"][..., self.column : self.column + 1],
        }
        for k in range(len(self._chosen)):
            statistics[f"error {k}"] = xp.dot(errors[..., k * size : (k + 1) * size], natural)
        return statistics | ({"excess": self._tail.excess(values)} if self._tail else {})

    def _coefficients(self, statistics: Values, eta: Values) -> Tensor:
        """Read the correction from the path, and add its error."""
        share = (1 - eta["reliability"]) * (1 + statistics.get("excess", 0.0))
        share = xp.clip(share[..., :1], 0.0, self._most)
        table = self._curve(share[..., 0])
        gaps = np.diff(self._knots)
        rising = (share - self._knots[:-2]) / gaps[:-1]
        weights = xp.clip(xp.minimum(rising, (self._knots[2:] - share) / gaps[1:]), 0.0, 1.0)
        error = sum(
            weights[..., k : k + 1] * statistics[f"error {k}"] for k in range(len(gaps) - 1)
        )
        # The slope's own error acts on the log scale, so that its correction keeps its sign.
        growth = xp.exp(xp.clip(error, -MOST_LOG_ERROR, MOST_LOG_ERROR))
        shape = self.own * growth + (1 - self.own) * (table[..., 1:] + error)
        return statistics["beta"] + statistics["slope"] * (1 / table[..., :1] - 1) * shape

    def allowed(self, values: Values) -> Limits:
        least = self.parameters["reliability"].range[0]
        return {"reliability": (0 * values["beta"][..., 0] + least, 1.0)}

    def estimates(self, eta: Values) -> Point:
        point = super().estimates(eta)
        if self._tail:
            statistics = self.estimator.estimates
            point = self._tail.widened(point, self._coefficients, statistics, eta, self.dof)
        # The path's end can only be approached.
        return point.blanked(
            eta["reliability"] < self.parameters["reliability"].range[0] + ROUNDING / 2
        )

    def implied(self, eta: Values) -> tuple[str, dict[str, Array]] | None:
        variance = (1 - eta["reliability"]) * self.record.variance
        return "Standard deviation of the error", {self.name: np.sqrt(variance)}

    def complete(self, values: Values) -> Values:
        return complete.noisy_covariate(self.fit, self.column, values["reliability"])

    def _observe(self, rng: np.random.Generator, values: Values, true: Sample) -> Sample:
        at = self.record.at(np.zeros(len(self.own) + 2))
        errors = self.record.redraw(rng, true, at, values["reliability"])
        y = self._respond(rng, values, true)
        true.matrix[:, self.column] += errors
        return replace(true, y=y)
