"""A misclassified exposure in logistic regression, corrected through its score equations.

Each person is split into an exposed and an unexposed copy, with weights whose expectation is the
true exposure. One weight is negative. The weighted score is then unbiased for the error-free one,
with no model for the exposure; without covariates this is the matrix method for a 2 x 2 table.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from pytensor.tensor import linalg

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Tensor, Values
from bayes_sens._engine.averages.compression import compress, oriented
from bayes_sens._engine.blocks import Noise
from bayes_sens._engine.family import STEP
from bayes_sens._engine.terms import Parameter
from bayes_sens._errors import check_size
from bayes_sens._regression.error_models import (
    ErrorModel,
    Limits,
    classification,
    corrected,
    misclassified,
)
from bayes_sens._regression.logistic_totals import Pairs
from bayes_sens._regression.usual import UsualRegression

MOST_COEFFICIENTS = 60
KEPT_ROWS = 32  # For each recorded exposure, unless the covariates need more.
ROWS_AT_ONCE = 50_000
LEAST_CELL = 1e-7  # The share of the people below which a corrected cell counts as empty.
GROUPS = ("controls", "cases")


class LogisticMisclassification(ErrorModel):
    """The corrected score, summed over a few rows that stand in for all.

    A row holds a number of people and of cases. The cases are those that the usual regression
    expects plus a residual, so that with no misclassification the solution is exactly ``beta``.
    The standard normal ``covariate_noise`` carries the sampling error of people and residuals.
    """

    def __init__(self, usual: UsualRegression, column: int, differential: bool) -> None:
        super().__init__(usual, column)
        size = len(usual.names)
        check_size("coefficients", size, MOST_COEFFICIENTS, "Use fewer covariates.")
        self.assumption, self.differential = f"{self.name} is recorded without error.", differential
        self.keeps_sign = not differential
        self._slopes = usual.partial(column).slopes
        self._whiten = usual.factor / np.sqrt(usual.count)
        self._basis = np.linalg.inv(self._whiten)
        rows, self._people, self._residuals = _stand_ins(self)
        self._design, self._recorded = usual.matrix[rows], usual.matrix[rows, column]
        copies = [self._design * (1 - self.own) + x * self.own for x in (0, 1)]
        self._copies = np.vstack(copies) @ self._basis
        self._pairs = Pairs(size)
        self._products = self._pairs.of(self._copies.T).T
        self.cost = len(self._copies)

    @property
    def blocks(self) -> tuple[Noise]:
        return (Noise("covariate_noise", len(self._people) - 1),)

    def parameters(self) -> list[Parameter]:
        """Describe ``sensitivity`` and ``specificity``, for controls and cases if they differ."""
        groups = GROUPS if self.differential else ("",)
        return [parameter for group in groups for parameter in classification(self.name, group)]

    def _names(self, outcome: int) -> tuple[str, str]:
        suffix = f"_{GROUPS[outcome]}" if self.differential else ""
        return f"sensitivity{suffix}", f"specificity{suffix}"

    def _rates(self, values: Values, outcome: int) -> list[Tensor]:
        return [values[name] for name in self._names(outcome)]

    def _counts(self, values: Values) -> tuple[Tensor, Tensor]:
        """Return each row's controls and cases, as shares of all people."""
        noise = values["covariate_noise"]
        people = self._people[0] + xp.dot(noise, self._people[1:])
        residuals = self._residuals[0] + xp.dot(noise, self._residuals[1:])
        cases = people * xp.expit(xp.dot(values["beta"], self._design.T)) + residuals
        return people - cases, cases

    def _prevalence(self, counts: Tensor) -> Tensor:
        return xp.dot(counts, self._recorded) / counts.sum(-1)

    def allowed(self, values: Values) -> Limits:
        """Keep every cell of the corrected table of outcome by exposure positive."""
        least: Values = {}
        for outcome, counts in enumerate(self._counts(values)):
            share = xp.clip(self._prevalence(counts), LEAST_CELL, 1 - LEAST_CELL)
            for name, limit in zip(self._names(outcome), (share, 1 - share), strict=True):
                least[name] = xp.maximum(least.get(name, 0.0), limit)
        return {name: (limit, 1.0) for name, limit in least.items()}

    def _shares(self, values: Values, outcome: int) -> Tensor:
        """Return the weights of each row's unexposed and exposed copies."""
        exposed = corrected(self._recorded, *map(xp.column, self._rates(values, outcome)))
        return xp.concatenate([1 - exposed, exposed], axis=-1)

    def _step(self, z: Tensor, people: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return Newton's step in whitened coefficients, and the information."""
        reciprocal = 1 + xp.exp(xp.dot(-z, self._copies.T))
        cases = people / reciprocal
        products = xp.dot(cases - cases / reciprocal, self._products)
        curvature = self._pairs.matrix(products + 1e-14 * self._pairs.identity)
        return xp.solve(curvature, target - xp.dot(cases, self._copies)), curvature

    def _solve(self, values: Values) -> tuple[Tensor, Tensor, Tensor]:
        """Return the whitened solution, its information, and whether it exists."""
        counts, possible, shifts, copies = self._counts(values), np.array(True), [], []
        for outcome, own in enumerate(counts):
            recorded, (sensitivity, specificity) = (
                self._prevalence(own),
                self._rates(values, outcome),
            )
            room = xp.minimum(sensitivity - recorded, recorded + specificity - 1)
            possible = (room * own.sum(-1) > LEAST_CELL) & (room > 0) & possible
            true = corrected(recorded, sensitivity, specificity)
            shifts.append([xp.log((1 - true) / (1 - recorded)), xp.log(true / recorded)])
            copies.append(xp.concatenate([own, own], axis=-1) * self._shares(values, outcome))
        # The start corrects the table's margin, which is the whole answer without covariates.
        unexposed, exposed = (xp.column(shifts[1][x] - shifts[0][x]) for x in (0, 1))
        start = (
            values["beta"] + unexposed * np.eye(len(self.own))[0] + (exposed - unexposed) * self.own
        )
        parts = (
            xp.dot(start, self._whiten.T),
            copies[0] + copies[1],
            xp.dot(copies[1], self._copies),
        )
        start, people, target = (xp.where(xp.column(possible), part, 0.0) for part in parts)

        def climb(z: Tensor, people: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
            step = self._step(z, people, target)[0]
            length = abs(step).max(-1)
            return z + step / xp.column(xp.maximum(length, 1.0)), (length < 0.04) | (length > 30)

        z = xp.iterate(climb, start, [people, target], 12)
        step, curvature = self._step(z, people, target)
        settled = (abs(step).max(-1) < 4e-3) & _positive_definite(curvature)
        return z + step, curvature, possible & settled

    def coefficients(self, values: Values) -> Tensor:
        """Solve the corrected score equations; NaN where they have no maximum."""
        z, _, exists = self._solve(values)
        return xp.where(xp.column(exists), xp.dot(z, self._basis.T), np.nan)

    def count_errors(self, stepped: Values) -> Array:
        """Differentiate the controls, then the cases, from a step each way along every error."""
        ahead, behind = np.split(np.hstack(self._counts(stepped)), 2)
        return (ahead - behind).T / (2 * STEP)

    def linearise(self, values: Values, count_errors: Array) -> tuple[Array, Array]:
        """Return a batch of estimates, and a root of their covariance."""
        z, curvature, exists = self._solve(values)
        chance, size = xp.expit(z @ self._copies.T), len(self.own)
        residuals = np.stack([self._shares(values, y) * (y - chance) for y in (0, 1)], axis=1)
        unexposed, exposed = np.split(residuals[:, None], 2, axis=-1)
        first, second = np.split(self._copies.T[:, None], 2, axis=-1)
        root, found = np.full((len(z), size, count_errors.shape[1]), np.nan), np.flatnonzero(exists)
        for piece in xp.chunks(len(found), self._copies.size, 3e5):
            at = found[piece]
            scores = (unexposed[at] * first + exposed[at] * second).reshape(len(at), size, -1)
            root[at] = self._basis @ np.linalg.solve(curvature[at], xp.dot(scores, count_errors))
        return np.where(exists[:, None], z @ self._basis.T, np.nan), root

    def implied(self, values: Values) -> tuple[str, dict[str, Array]]:
        """Return the true prevalence among controls and among cases."""
        return "Share truly exposed", {
            GROUPS[outcome]: corrected(self._prevalence(counts), *self._rates(values, outcome))
            for outcome, counts in enumerate(self._counts(values))
        }

    def simulate(self, rng: np.random.Generator, values: Values, rows: int) -> UsualRegression:
        """Draw the true exposure and the outcome, then misclassify."""
        sample, rates = self.usual.resampled(rng, rows), [self._rates(values, y) for y in (0, 1)]
        chance = corrected(sample.matrix @ self._slopes, *np.mean(rates, axis=0))
        sample.matrix[:, self.column] = exposed = rng.random(rows) < chance
        outcome = self.respond(rng, sample.matrix @ self.coefficients(values), 1.0)
        own = np.array(rates)[outcome.astype(int)].T
        sample.matrix[:, self.column] = misclassified(rng, exposed, *own)
        return replace(sample, outcome=outcome)


def _positive_definite(matrix: Tensor) -> Tensor:
    eigh: Any = linalg.eigh
    values = eigh(matrix)[0] if xp.is_symbolic(matrix) else np.linalg.eigvalsh(matrix)
    return values[..., 0] > 1e-13


def _stand_ins(model: LogisticMisclassification) -> tuple[Array, Array, Array]:
    """Choose rows; give their people and residuals, each followed by its axes of sampling error."""
    usual, column = model.usual, model.column
    shares, recorded = usual.weights / usual.count, usual.matrix[:, column]
    others = np.delete(usual.factor, column, axis=1) / np.sqrt(usual.count)
    whiten = np.insert(np.linalg.inv(np.linalg.qr(others, mode="r")), column, 0, axis=0)
    index = usual.matrix @ usual.beta
    middle = index + (0.5 - recorded) * usual.beta[column]
    fitted, central = xp.expit(index), xp.expit(middle)
    variance, propensity = fitted * (1 - fitted), usual.matrix @ model._slopes

    def times_covariates(rows: Array | slice, *factors: Array) -> Array:
        covariates = usual.matrix[rows] @ whiten
        return np.hstack([covariates, *(covariates * factor[:, None] for factor in factors)])

    def patterns(rows: Array | slice) -> Array:
        """Return functions that span nearly all of a row's corrected score."""
        return times_covariates(rows, recorded[rows], central[rows], propensity[rows])

    pieces = xp.chunks(len(shares), 1, ROWS_AT_ONCE)

    def orthonormal(weights: Array, known: Array) -> Array:
        """Map the patterns to orthonormal ones, orthogonal to the ``known`` combinations."""
        gram = sum((part := patterns(rows)).T @ (part * weights[rows, None]) for rows in pieces)
        rest = np.eye(len(known)) - known @ np.linalg.solve(known.T @ gram @ known, known.T @ gram)
        size, axes = np.linalg.eigh(rest.T @ gram @ rest)
        kept = size > 1e-9 * weights.sum()
        return rest @ oriented(axes[:, kept]) / np.sqrt(size[kept])

    width = whiten.shape[1]
    among_people = orthonormal(shares, np.eye(4 * width, 1))
    # Residuals matter only where the weights of a row's copies depend on its outcome.
    in_residuals = np.zeros((4 * width, 0))
    if model.differential:
        in_residuals = orthonormal(shares * variance, np.eye(4 * width, width + 1))
    split, size = among_people.shape[1], among_people.shape[1] + in_residuals.shape[1]
    residual = usual.outcome - fitted

    def scores(rows: Array | slice, scale: Array) -> Array:
        own = patterns(rows)
        return np.hstack([own @ among_people, own @ in_residuals * scale[rows, None]])

    def reduced(rows: Array, weights: Array, loadings: Array) -> tuple[Array, Array]:
        curves = [xp.expit(middle[rows] + shift) for shift in (-1.0, 0.0, 1.0)]
        features = times_covariates(rows, *curves, curves[1] * (1 - curves[1]) * propensity[rows])
        kept, loadings = compress(usual.matrix[rows], features, weights, loadings, KEPT_ROWS)
        return rows[kept], loadings

    chosen = []
    for exposure in (0, 1):
        members, parts = np.flatnonzero((recorded == exposure) & (shares > 0)), []
        for rows in (members[piece] for piece in xp.chunks(len(members), 1, ROWS_AT_ONCE)):
            own = np.column_stack([np.ones(len(rows)), residual[rows], scores(rows, variance)])
            parts.append(reduced(rows, shares[rows], shares[rows, None] * own))
        rows, loadings = (np.concatenate(part) for part in zip(*parts, strict=True))
        chosen.append(reduced(rows, abs(loadings[:, 0]), loadings) if parts[1:] else parts[0])
    rows, loadings = (np.concatenate(part) for part in zip(*chosen, strict=True))

    errors = np.eye(size) / np.sqrt(usual.count)
    if usual.clusters is not None:
        totals = usual.unit_errors(lambda rows: scores(rows, residual) / usual.count, size)
        errors = np.linalg.qr(totals, mode="r")
    people = np.vstack([loadings[:, 0], errors[:, :split] @ loadings[:, 2 : 2 + split].T])
    residuals = np.vstack([loadings[:, 1], errors[:, split:] @ loadings[:, 2 + split :].T])
    return rows, people, residuals
