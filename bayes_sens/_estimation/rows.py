"""A correction's equations on some of its rows."""

from functools import cached_property
from typing import Any

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._estimation.correction import Correction
from bayes_sens._estimation.scores import Root, ScoreEquations, cross_products


class Rows:
    """Some of a correction's rows, with their designs whitened by ``basis``."""

    def __init__(self, correction: Correction, basis: Array, rows: Any) -> None:
        fit = correction.fit
        self._correction = correction
        self._response = fit.sample.response
        self._rows = rows
        self._offset = fit.sample.offset[rows]
        self._copies = len(correction.designs)
        self.basis = basis
        self.predictors = np.ascontiguousarray(fit.sample.matrix[rows].T)
        self.data = correction.data[:, rows]
        columns = np.hstack([basis.T @ design[rows].T for design in correction.designs])
        offset = np.tile(self._offset, self._copies)
        self.equations = ScoreEquations(columns, self._response.curve, offset)

    def expected(self, beta: Tensor, eta: Values | None = None) -> Tensor:
        """Return each row's mean under the observed data's regression, shifted by any ``eta``."""
        index = xp.dot(beta, self.predictors)
        shift = None if eta is None else self._correction.shift(eta, self.data)
        return self._mean(index if shift is None else index + shift)

    def _mean(self, index: Tensor) -> Tensor:
        return self._response.mean(index + self._offset if self._offset.any() else index)

    def solve(
        self, values: Values, people: Tensor, cases: Tensor, tolerance: float
    ) -> tuple[Root, Tensor]:
        """Solve the corrected equations, and say where they have a solution."""
        correction = self._correction
        exposure, events = correction.rewrite(values, people, cases, self.data)
        guess = correction.start(values, people, cases, self.data)
        start = xp.dot(guess, np.linalg.inv(self.basis).T)
        totals = xp.dot(events, self.equations.columns.T)
        if not correction.may_fail:
            root = self.equations.solve(start, exposure, totals, tolerance)
            return root, root.converged
        possible = correction.possible(values, people, cases, self.data)
        possible = possible & (abs(start).sum(-1) < np.inf)
        start, exposure, totals = (
            xp.where(xp.column(possible), part, 0.0) for part in (start, exposure, totals)
        )
        root = self.equations.solve(start, exposure, totals, tolerance, most=20, signed=True)
        return root, possible & root.converged

    def residuals(self, mean: Array, people: Array, cases: Array, eta: Values) -> Array:
        """Return each copy's corrected residual, given its fitted mean."""
        exposure, events = self._correction.rewrite(eta, people, cases, self.data)
        return events - exposure * mean

    def scores(self, residuals: Array) -> Array:
        """Return each row's part (batch, coefficient, row) in the score."""
        terms = residuals[:, None] * self.equations.columns
        return terms if self._copies == 1 else np.add(*np.split(terms, 2, axis=-1))

    def curvatures(
        self, theta: Array, people: Array, residuals: Array, expected: Array, eta: Values
    ) -> list[Array]:
        """Return each copy's weight in the score's derivatives in ``theta`` and in ``beta``."""
        cases = people * expected + residuals
        exposure = self._correction.rewrite(eta, people, cases, self.data)[0]
        mean, slope = self.equations.fitted(theta)
        growth = people * self._response.variance(expected)
        return [slope * exposure, self.residuals(mean, 0 * people, growth, eta)]

    def derivatives(self, curvatures: list[Array]) -> list[Array]:
        """Return the information, and the derivative in the usual whitened coefficients."""
        by_beta = cross_products(curvatures[1], self.equations.columns, self._whitened_predictors)
        return [self.equations.information(curvatures[0]), by_beta]

    @cached_property
    def _whitened_predictors(self) -> Array:
        return np.tile(self._correction.fit.columns[:, self._rows], self._copies)

    @cached_property
    def _averaged(self) -> list[Array]:
        return [self.basis.T @ design.T for design in self._correction.averaged(self._rows)]

    def averages(self, theta: Tensor) -> list[Tensor]:
        """Return each row's fitted mean under each design that the correction averages over."""
        return [self._mean(xp.dot(theta, columns)) for columns in self._averaged]

    def slopes(self, averages: list[Array], people: Array) -> Array:
        """Return the derivatives (average, batch, coefficient) of the totals of those means."""
        pairs = zip(averages, self._averaged, strict=True)
        return np.array([self._response.variance(own) * people @ x.T for own, x in pairs])
