"""The small-sample rule of Bell and McCaffrey (2002): HC2 for people, CR2 for clusters.

A fit passes close to a unit with much leverage ``H``, so the plain sandwich is too small.
Multiplying the unit's residuals by ``(I - H)^(-1/2)`` restores it. Where few units hold an
estimate's variance, that variance is itself noisy, and Satterthwaite's degrees of freedom say how
noisy (Imbens and Kolesar 2016).
"""

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array
from bayes_sens._numerics.compression import sum_by

LEAST_LEVERAGE = 0.002  # Less changes a standard error by under a thousandth.
LEAST_DOF = 2.0
ALONE = 1 - 1e-8  # A unit with more leverage determines a coefficient, and leaves no residual.


class Leverage:
    """How unevenly the sampling units bear on a regression.

    Parameters
    ----------
    columns : array (coefficient, row)
        The design, whitened so that the information is the identity.
    variances, residuals : array (row,)
        The working variances, zero for a row with no outcome, and the residuals.
    counts, clusters : array (row,)
        As in `Sampling`.

    Attributes
    ----------
    residuals : array (row,)
        With what the fit took from them restored.
    unseen : array (coefficient, direction)
        The directions in which a single unit determines the fit.
    greatest : array (unit,)
        Each unit's greatest leverage, short of those.
    """

    def __init__(
        self,
        columns: Array,
        variances: Array,
        residuals: Array,
        counts: Array,
        clusters: Array | None,
    ) -> None:
        self._columns = columns
        self._variances = variances
        self._counts = counts
        self._clusters = clusters
        leverages = variances * np.einsum("ij,ij->j", columns, columns)
        if clusters is None:
            alone = leverages > ALONE
            self.unseen = columns[:, alone] * np.sqrt(variances[alone])
            self.greatest = np.where(alone, 0, leverages)
            self.residuals = residuals / np.sqrt(1 - self.greatest)
        else:
            self._correlation = _intraclass(residuals, variances, counts, clusters)
            self._restore(residuals, np.bincount(clusters, counts * leverages), clusters)

    def _restore(self, residuals: Array, traces: Array, clusters: Array) -> None:
        self.residuals = residuals.copy()
        self.greatest = np.zeros(len(traces))
        unseen = [np.zeros((0, len(self._columns)))]
        members = np.split(np.argsort(clusters, kind="stable"), np.bincount(clusters).cumsum())
        for cluster in np.flatnonzero(traces > LEAST_LEVERAGE):
            rows = members[cluster]
            own = self._columns[:, rows]
            scaled = own * np.sqrt(self._counts[rows] * self._variances[rows])
            _, sizes, axes = np.linalg.svd(scaled.T, full_matrices=False)
            unseen.append(axes[sizes**2 > ALONE])
            left = np.sqrt(np.where(sizes**2 > ALONE, 1, 1 - sizes**2))
            self.greatest[cluster] = 1 - left.min() ** 2
            # The gain is ((1 - h)^(-1/2) - 1) / h along an axis with leverage h.
            score = axes @ own @ (self._counts[rows] * residuals[rows])
            gain = score / (left * (1 + left))
            self.residuals[rows] += self._variances[rows] * (gain @ axes @ own)
        self.unseen = np.vstack(unseen).T
        # The sandwich's factor G / (G - 1) does the same job less well, so it is undone.
        self.residuals *= np.sqrt(1 - 1 / len(traces))

    def dof(self, contrasts: Array) -> Array:
        """Return the degrees of freedom of each contrast of the whitened coefficients."""
        if self._clusters is None:
            total = squares = 1e-300
            for rows in xp.chunks(len(self._counts), len(contrasts)):
                parts = (contrasts @ self._columns[:, rows]) ** 2 * self._variances[rows]
                total += parts @ self._counts[rows]
                squares += (parts * parts) @ (self._counts[rows] / (1 - self.greatest[rows]))
            return np.maximum(total**2 / squares, LEAST_DOF)
        count = len(self.greatest)
        sums = squares = 0.0
        for rows in xp.chunks(len(self._counts), len(contrasts), 1e6):
            parts = (contrasts @ self._columns[:, rows] * np.sqrt(self._variances[rows])).T
            weighted = parts * self._counts[rows, None]
            sums += sum_by(self._clusters[rows], count, weighted)
            squares += sum_by(self._clusters[rows], count, weighted * parts)
        parts = (1 - self._correlation) * squares + self._correlation * sums**2 + 1e-300
        shares = parts / np.sum(parts, axis=0)
        return np.maximum(1 / ((1 / (1 - self.greatest)) @ shares**2), LEAST_DOF)


def _intraclass(residuals: Array, variances: Array, counts: Array, clusters: Array) -> float:
    """Estimate the correlation of two residuals in one cluster."""
    pearson = residuals / np.sqrt(np.maximum(variances, 1e-12))
    people = np.bincount(clusters, counts * (variances > 0))
    squares = counts @ pearson**2 + 1e-300
    products = (np.bincount(clusters, counts * pearson) ** 2).sum() - squares
    pairs = max(people @ (people - 1), 1)
    return float(np.clip(products * people.sum() / (squares * pairs), 0, 1))
