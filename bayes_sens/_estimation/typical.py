"""A correction solved on every row at typical parameter values, to calibrate a few rows on."""

from typing import Any

import numpy as np
from scipy import linalg

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Values
from bayes_sens._estimation.correction import Correction
from bayes_sens._estimation.rows import Rows

REDUNDANT = 3e-4  # Residuals that others explain to within this share of their size.
MOST_REMEMBERED = 30_000_000  # Terms of all rows, beyond which each pass computes them anew.


class Typical:
    """The solutions, and each row's terms in the totals that they need.

    Attributes
    ----------
    eta : mapping
        The typical values that have a solution, less any that add nothing. The null is first.
    solutions : array (point, coefficient)
    derivatives : list of arrays
        As from `Rows.derivatives`.
    means : array (term,)
        The population's mean of `terms`.
    """

    def __init__(self, correction: Correction, basis: Array, eta: Values) -> None:
        self._correction = correction
        self._basis = basis
        self._fit = fit = correction.fit
        self._weights = fit.sampling.weights
        self._residuals = self._weights * fit.residuals * correction.uses_residuals
        self._pieces = xp.chunks(len(self._weights), 1, 2048)
        self.eta = eta
        self._keep(*self._solve())
        self._keep(self.solutions, self._distinct())
        *self.derivatives, slopes = (
            sum(parts) for parts in zip(*map(self._slopes, self._pieces), strict=True)
        )
        # Each term is scaled so that its total's error is in standard errors of an estimate.
        self._inverses = np.linalg.inv(self.derivatives[0])
        self._lengths = np.linalg.norm(slopes, axis=-1, keepdims=True) + 1e-100
        self._remembered = None
        if len(self.terms(slice(1))) * len(self._weights) <= MOST_REMEMBERED:
            self._remembered = np.hstack([self.terms(piece) for piece in self._pieces])
        self.means = np.sum([self.terms(p) @ fit.sampling.shares[p] for p in self._pieces], axis=0)

    def _solve(self) -> tuple[Array, Array]:
        rows = Rows(self._correction, self._basis, slice(None))
        parts = []
        for piece in xp.chunks(len(next(iter(self.eta.values()))), len(self._weights), 1e6):
            eta = xp.take(self.eta, piece)
            cases = self._weights * rows.expected(self._fit.beta, eta) + self._residuals
            with np.errstate(all="ignore"):
                root, exists = rows.solve(eta | {"beta": self._fit.beta}, self._weights, cases, 0.3)
            parts.append((root.theta, exists))
        solutions, exist = (np.concatenate(part) for part in zip(*parts, strict=True))
        return solutions, exist

    def _keep(self, solutions: Array, chosen: Array) -> None:
        self.solutions = solutions[chosen]
        self.eta = {name: v[chosen] for name, v in self.eta.items()}

    def _distinct(self) -> Array:
        """Return the null, and points whose residuals span those of the rest."""
        gram = np.zeros((len(self.solutions),) * 2)
        for piece in self._pieces:
            rows = Rows(self._correction, self._basis, piece)
            columns = rows.equations.columns
            residuals = self._unit_residuals(rows, 1.0)
            weights = np.resize(self._weights[piece], columns.shape[1]) * (columns**2).sum(0)
            gram += residuals * weights @ residuals.T
        # The ramp breaks ties, which rounding would otherwise decide.
        scale = np.maximum(np.sqrt(gram.diagonal()), 1e-3) * np.linspace(1, 1.01, len(gram))
        pivoted_cholesky: Any = linalg.get_lapack_funcs("pstrf")
        _, order, rank, _ = pivoted_cholesky(gram / scale / scale[:, None], REDUNDANT**2)
        return np.union1d(0, order[:rank] - 1)

    def _unit_residuals(self, rows: Rows, people: float) -> Array:
        """Return the residuals of one person as expected or, for no people, of one case."""
        ones = np.ones(rows.predictors.shape[1])
        cases = rows.expected(self._fit.beta, self.eta) if people else ones
        mean = rows.equations.fitted(self.solutions)[0]
        return rows.residuals(mean, people * ones, cases, self.eta)

    def _slopes(self, some: slice) -> list[Array]:
        rows = Rows(self._correction, self._basis, some)
        weights = self._weights[some]
        curvatures = self.curvatures(rows, weights, self._residuals[some])
        return [*rows.derivatives(curvatures), rows.slopes(rows.averages(self.solutions), weights)]

    def curvatures(self, rows: Rows, people: Array, residuals: Array) -> list[Array]:
        """Return `Rows.curvatures` at these points."""
        expected = rows.expected(self._fit.beta, self.eta)
        return rows.curvatures(self.solutions, people, residuals, expected, self.eta)

    def terms(self, some: Any) -> Array:
        """Return the terms (term, row) whose totals are needed."""
        if self._remembered is not None:
            return self._remembered[:, some]
        fit = self._fit
        rows = Rows(self._correction, self._basis, some)
        parts = [self._inverses @ rows.scores(self._unit_residuals(rows, 1.0))]
        fitted = rows.averages(self.solutions)
        parts += [own / length for own, length in zip(fitted, self._lengths, strict=False)]
        if self._correction.may_fail:
            # The margins that decide whether there is a solution.
            parts += [fit.columns[:, some], fit.columns[:, some] * rows.expected(fit.beta)]
        if self._correction.uses_residuals:
            by_case = rows.scores(self._unit_residuals(rows, 0.0))
            parts.append(self._inverses @ (by_case - by_case[0]))
        return np.vstack([part.reshape(-1, rows.predictors.shape[1]) for part in parts])

    def deviations(self, some: Any) -> Array:
        """Return the terms less their means."""
        return self.terms(some) - self.means[:, None]

    def influence(self, some: Any) -> Array:
        """Return the influence on the totals. Those by case are totals of the residuals."""
        influence = self.deviations(some)
        if self._correction.uses_residuals:
            by_case = slice(-self.solutions.size, None)
            influence[by_case] += self.means[by_case, None]
            influence[by_case] *= self._fit.restored[some]
        return influence

    def forget(self) -> None:
        """Free the memory that holds every row's terms."""
        self._remembered = None
