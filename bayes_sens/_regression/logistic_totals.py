"""Many logistic regressions on one design, each known only by its totals of x times y."""

import numpy as np

from bayes_sens._engine import arrays as xp
from bayes_sens._engine import newton
from bayes_sens._engine.arrays import Array, Tensor

NEAR = 1e-4  # Within this distance of a visited point, its quadratic is as good as the rows.


class Pairs:
    """Holds symmetric matrices as their distinct entries, which halves the work of adding them."""

    def __init__(self, size: int) -> None:
        self._first, self._second = np.triu_indices(size)
        places = np.zeros((size, size), dtype=int)
        places[self._first, self._second] = np.arange(len(self._first))
        self._places = np.maximum(places, places.T)
        self.identity = 1.0 * (self._first == self._second)

    def of(self, columns: Array) -> Array:
        """Multiply each pair of a design's columns, given as (column, row)."""
        products = columns[self._first]
        products *= columns[self._second]
        return products

    def matrix(self, entries: Tensor) -> Tensor:
        """Return whole matrices from entries on the last axis."""
        return entries[..., self._places]


class LogisticTotals:
    """Fits a batch of regressions with one pass over the rows for each step that they take.

    Parameters
    ----------
    matrix, basis : array
        The design, and the map that whitens it. Coefficients and totals are whitened ones.
    shares : array (row,)
        Each row's share of the people.
    starts : array (start, term)
        Where the regressions begin.
    count : int
        The number of regressions from each start.

    Attributes
    ----------
    theta, information : array (regression, ...)
        Each one's latest coefficients, and its information per person there.
    """

    def __init__(
        self, matrix: Array, basis: Array, shares: Array, starts: Array, count: int
    ) -> None:
        self._matrix, self._basis, self._shares = matrix, basis, shares
        self._pairs = Pairs(len(basis))
        self.theta = np.repeat(starts, count, axis=0)
        self._visited = self.theta.copy()
        self._cumulant, self._fitted, self.information = (
            np.repeat(part, count, axis=0) for part in self._visit(starts)
        )

    def fit(self, totals: Array, chosen: Array) -> Array:
        """Refit some of the regressions to new totals, and return their coefficients."""

        def derivatives(theta: Array, problems: Array) -> tuple[Array, Array, Array]:
            cumulant, fitted, information = self._at(theta, chosen[problems])
            own = totals[problems]
            return np.vecdot(theta, own) - cumulant, own - fitted, -information

        def height(theta: Array, problems: Array) -> Array:
            return derivatives(theta[:, 0], problems)[0][:, None]

        solved = newton.maximise(height, self.theta[chosen], derivatives, tolerance=1e-9)[0]
        self.theta[chosen] = solved
        return solved

    def _at(self, theta: Array, chosen: Array) -> tuple[Array, Array, Array]:
        far = np.abs(theta - self._visited[chosen]).max(1) > NEAR
        if far.any():
            moved = chosen[far]
            self._visited[moved] = theta[far]
            visit = self._visit(theta[far])
            self._cumulant[moved], self._fitted[moved], self.information[moved] = visit
        step, information = theta - self._visited[chosen], self.information[chosen]
        change, fitted = np.vecdot(information, step[:, None]), self._fitted[chosen]
        cumulant = self._cumulant[chosen] + np.vecdot(step, fitted + change / 2)
        return cumulant, fitted + change, information

    def _visit(self, theta: Array) -> tuple[Array, Array, Array]:
        """Return the mean of log(1 + odds), and its first two derivatives."""
        cumulant, fitted = np.zeros(len(theta)), np.zeros(theta.shape)
        entries = np.zeros((len(theta), len(self._pairs.identity)))
        for some in xp.chunks(len(self._shares), max(len(theta), entries.shape[1] / 4), 3e4):
            columns, shares = self._basis.T @ self._matrix[some].T, self._shares[some]
            half_index = theta / 2 @ columns
            leans = np.tanh(half_index)
            cumulant += (half_index + abs(half_index) - np.log((1 + abs(leans)) / 2)) @ shares
            weighted = columns * (shares / 2)
            fitted += leans @ weighted.T + weighted.sum(1)
            # The information only steers, so single precision will do.
            products = self._pairs.of((columns * np.sqrt(shares / 4)).astype(np.float32))
            entries += (1 - leans * leans).astype(np.float32) @ products.T
        return cumulant, fitted, self._pairs.matrix(entries)
