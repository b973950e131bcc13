"""A few weighted rows that stand for the population, with the sampling error of their weights.

The rows are calibrated: at typical values of the sensitivity parameters, every total that a
`Correction` needs is exact. Drawing another sample moves their weights by ``scores @ loadings``.
"""

from typing import Any

import numpy as np
from scipy import linalg

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._estimation.correction import Correction
from bayes_sens._estimation.evidence import Evidence
from bayes_sens._estimation.moments import Moments
from bayes_sens._estimation.rows import Rows
from bayes_sens._estimation.sampling import Sampling
from bayes_sens._estimation.typical import Typical
from bayes_sens._numerics.compression import compress_in_pieces
from bayes_sens._numerics.rank import triangular

NEGLECTED = 2e-3  # The share of a sampling variance that a posterior may leave out.
MOST_FOR_SHARE = 5000  # The most rows kept on account of `Correction.share_kept`.
ROWS_PER_TERM = 18  # About what calibration needs.
MOST_CELLS = 50_000_000
MOST_UNCOMPRESSED = 2_000_000


def most_terms(rows: int) -> int:
    """Return the most coefficients that a population could hold, before a design is built."""
    return int(max(np.sqrt(MOST_CELLS / rows), np.cbrt(MOST_CELLS / ROWS_PER_TERM)))


class Population:
    """The rows that stand for a sample, calibrated at some parameter values ``eta``.

    Attributes
    ----------
    basis : array
        Maps whitened coefficients, whose usual errors are of unit size, to the natural ones.
    rows : Rows
    moments : Moments
        The block that holds the noise.
    people, residuals : array (1 + score, row)
        Each row's people, and its cases less those that ``beta`` expects; then their loadings.
    """

    def __init__(self, correction: Correction, evidence: Evidence, eta: Values) -> None:
        fit = correction.fit
        self._correction = correction
        self.size = fit.sampling.people
        # Rows in a tail count for little, however far out they lie.
        variances = fit.sample.response.curve(fit.index)[1] * fit.sampling.weights
        factor = np.vstack([triangular(design, variances) for design in correction.designs])
        self.basis = np.linalg.inv(np.linalg.qr(factor, mode="r"))
        self._errors_of_beta = np.linalg.solve(fit.unit_root, evidence.root)

        typical = Typical(correction, self.basis, eta)
        self.solutions = typical.solutions
        exogenous = not correction.uses_residuals
        self.moments = Moments(evidence, typical.influence, exogenous, NEGLECTED, yardstick=1.0)
        kept, loadings = self._compress(typical, once=all(len(v) == 1 for v in eta.values()))
        typical.forget()
        self.rows = Rows(correction, self.basis, kept)
        people, residuals = np.split(loadings.T, [1 + self.moments.root.shape[1]])
        people[1:] -= np.outer(people[1:].sum(1), people[0] / self.size)
        self.people = np.ascontiguousarray(people)
        self.residuals = np.zeros((1, 1)) if exogenous else self._orthogonal(residuals)

        # What the rows miss of each derivative is interpolated between the typical points.
        curvatures = typical.curvatures(self.rows, self.people[0], self.residuals[0])
        pairs = zip(typical.derivatives, self.rows.derivatives(curvatures), strict=True)
        self._missed = [exact - own for exact, own in pairs]
        sizes = np.abs(self.people[0])
        scale = np.resize(sizes + 1e-3 * sizes.mean(), curvatures[0].shape[1]) ** -0.5
        self._interpolators = [scale[:, None] * _resolver(own * scale) for own in curvatures]

    def at(self, values: Values) -> tuple[Tensor, Tensor]:
        """Return ``people`` and ``residuals`` at a posterior draw."""
        scores = self.moments.scores(values)
        used = slice(1, 1 + self.moments.shared + self.moments.size)
        people = self.people[0] + xp.dot(scores, self.people[used])
        if not self._correction.uses_residuals:
            return people, 0.0
        return people, self.residuals[0] + xp.dot(scores, self.residuals[used])

    def errors(self, theta: Array, expected: Array, eta: Values) -> Array:
        """Return a root (batch, coefficient, score) of the whitened solution's covariance."""
        rows = self.rows
        curvatures = rows.curvatures(theta, self.people[0], self.residuals[0], expected, eta)
        parts = zip(
            rows.derivatives(curvatures), curvatures, self._interpolators, self._missed, strict=True
        )
        information, by_beta = (
            own + np.tensordot(c @ map_, missed, 1) for own, c, map_, missed in parts
        )
        ones = np.ones(expected.shape[-1])
        mean = rows.equations.fitted(theta)[0]
        sources = [(rows.residuals(mean, ones, expected, eta), self.people)]
        if self._correction.uses_residuals:
            sources.append((rows.residuals(mean, 0 * ones, ones, eta), self.residuals))
        errors = np.zeros((*theta.shape, len(self.people) - 1))
        for piece in xp.chunks(len(theta), rows.equations.columns.size, 3e5):
            for residuals, loadings in sources:
                errors[piece] += xp.dot(rows.scores(residuals[piece]), loadings[1:].T)
        errors[..., : self.moments.shared] += by_beta @ self._errors_of_beta
        return np.linalg.inv(information) @ errors

    def _compress(self, typical: Typical, once: bool) -> tuple[Any, Array]:
        correction = self._correction
        fit = correction.fit
        sampling = fit.sampling
        multipliers = sampling.multipliers(self.moments.influence)

        def read(some: Any) -> tuple[Array, Array]:
            weights = sampling.weights[some]
            scores = multipliers(some)
            loadings = [weights, weights * scores]
            if correction.uses_residuals:
                loadings += [weights * fit.residuals[some], weights * fit.restored[some] * scores]
            return typical.terms(some).T, np.vstack(loadings).T

        def moments() -> tuple[Array, Array]:
            covariance = self.moments.covariance
            if correction.uses_residuals or not sampling.independent:
                covariance = Sampling(sampling.weights).covariance(typical.deviations)
            return typical.means, covariance / self.size

        # One solution costs less on every row than choosing among them does.
        if once and fit.sample.matrix.size <= MOST_UNCOMPRESSED:
            return slice(None), read(slice(None))[1]
        keys = np.column_stack([fit.sample.matrix, correction.data.T, fit.sample.offset])
        most = max(
            correction.least_rows, min(int(correction.share_kept * len(keys)), MOST_FOR_SHARE)
        )
        return compress_in_pieces(keys, read, moments, sampling.weights, most)

    def _orthogonal(self, residuals: Array) -> Array:
        """Take from the residuals what ``beta`` already accounts for."""
        fit = self._correction.fit
        predictors = fit.unit_root.T @ self.rows.predictors
        growth = self.people[0] * fit.sample.response.variance(self.rows.expected(fit.beta))
        weighted = predictors * growth
        explained = np.linalg.solve(weighted @ predictors.T, weighted)
        return residuals - residuals @ predictors.T @ explained


def _resolver(typical: Array) -> Array:
    """Return the map from a vector to its least-squares weights on some rows, the first exactly."""
    lengths = np.linalg.norm(typical, axis=1) + 1e-300
    units = typical / lengths[:, None]
    overlaps = units[1:] @ units[0]
    rest = linalg.pinv(units[1:] - np.outer(overlaps, units[0]), atol=1e-4)
    return np.column_stack([units[0] - rest @ overlaps, rest]) / lengths
