"""Least squares on the completed data, which is linear in the deltas.

    theta = E[x x']^-1 E[x z'] beta + sum over arms of delta * E[x x']^-1 E[x shifted]

Each term is the regression on x of something known for everyone.
"""

from typing import Any

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._estimation.closed_form import ClosedForm
from bayes_sens._estimation.contrasts import Contrasts
from bayes_sens._estimation.evidence import Evidence
from bayes_sens._estimation.family import Limits
from bayes_sens._estimation.moments import Moments
from bayes_sens._families.missing_outcome.dropouts import Dropouts
from bayes_sens._numerics.rank import triangular

AT_NULL = "at the null"


class LinearCompletion:
    """Each estimand's value at the null, and its change for a unit of each delta."""

    def __init__(self, data: Dropouts, evidence: Evidence, contrasts: Contrasts) -> None:
        self.data = data
        self.fit = fit = evidence.fit
        self._contrasts = contrasts
        sample = data.analysis
        shares = sample.sampling.shares
        self._basis = np.linalg.inv(triangular(sample.matrix, shares))
        self._projection = None
        at_null = fit.beta
        if data.enriched:
            self._projection = self._basis @ (self._whitened() * shares @ data.completion.matrix)
            at_null = self._projection @ fit.beta
        pulls = (data.flags * shares) @ sample.matrix @ self._basis @ self._basis.T
        self._terms = np.vstack([at_null, pulls])
        self._centres = np.tile(sample.centre, (1 + len(data.levels), 1))
        for centre, columns in zip(self._centres[1:], data.under, strict=True):
            centre[data.changing] = columns[0] if len(columns) == 1 else shares @ columns
        self._offset = shares @ sample.offset
        # Without interactions, every arm's mean has the same error from the covariates.
        alike = all(len(columns) == 1 for columns in data.under)
        self._kinds = np.minimum(np.arange(len(self._centres)), 1 if alike else len(self._centres))
        self._units = np.append(fit.sigma, np.ones(len(pulls)))
        self._of_gaps = self._influence_of_gaps()
        self._moments = Moments(evidence, self._influence)
        blocks = [evidence, self._moments]
        self.estimator = ClosedForm(
            blocks, self._statistics, self._formula, data.deltas, self._weights
        )

    def _whitened(self, rows: Any = slice(None)) -> Array:
        return self._basis.T @ self.data.analysis.matrix[rows].T

    def _influence_of_gaps(self) -> Array | None:
        """Return what predicting the completion's gaps adds to the influence at the null."""
        if self.data.gaps is None:
            return None
        fit = self.fit
        # A filled value moves its row's prediction and, if the outcome is observed, beta too.
        by_beta = np.linalg.solve(self._basis, self._projection @ fit.unit_root) @ fit.columns
        weights = self._whitened() * fit.sampling.shares - by_beta * fit.weights
        return self.data.gaps.influence(weights, fit.beta)

    def _influence(self, rows: Any) -> Array:
        """Return the influence on each term's whitened coefficients, then on its means."""
        data = self.data
        sample = data.analysis
        design = sample.matrix[rows].T
        fitted = self._terms @ design
        known = np.vstack([self.fit.index[rows] - sample.offset[rows], data.flags[:, rows]])
        residuals = (known - fitted) * (
            sample.sampling.inflation(len(design)) / self._units[:, None]
        )
        on_coefficients = residuals[0 if data.enriched else 1 :, None] * self._whitened(rows)
        if self._of_gaps is not None:
            on_coefficients[0] += self._of_gaps[:, rows] / self._units[0]
        fitted[0] += sample.offset[rows] - self._offset
        on_means = [fitted - (self._terms @ self._centres[0])[:, None]]
        for arm in range(self._kinds[-1]):
            columns = data.under[arm]
            change = (columns if len(columns) == 1 else columns[rows]).T - design[data.changing]
            centre = self._terms @ self._centres[1 + arm]
            on_means.append(fitted + self._terms[:, data.changing] @ change - centre[:, None])
        parts = [on_coefficients, np.array(on_means) / self._units[:, None]]
        return np.vstack([p.reshape(-1, design.shape[1]) for p in parts]) / sample.sampling.people

    def _statistics(self, values: Values) -> Values:
        errors = self._moments.errors(values)
        count, size = self._terms.shape
        skipped = 0 if self.data.enriched else 1
        beta = values["beta"]
        statistics = {}
        for k, name in enumerate([AT_NULL, *self.data.deltas]):
            coef = self._terms[k] if k else beta if skipped else xp.dot(beta, self._projection.T)  # pyright: ignore
            if k >= skipped:
                own = errors[..., (k - skipped) * size : (k - skipped + 1) * size]
                coef = coef + xp.dot(own, self._units[k] * self._basis.T)
            places = (count - skipped) * size + self._kinds * count + k
            means = xp.dot(coef, self._centres.T) + self._units[k] * errors[..., places]
            means = means if k else means + self._offset
            statistics[name] = xp.concatenate([coef, self._contrasts(means)], axis=-1)
        return statistics

    def _formula(self, statistics: Values, eta: Values) -> Tensor:
        return statistics[AT_NULL] + sum(eta[name] * statistics[name] for name in self.data.deltas)

    def _weights(self, eta: Values) -> Array:
        return xp.stack([1.0, *(eta[name] for name in self.data.deltas)])

    def worst_case(self, low: float, high: float) -> Array:
        """Bound the estimands, each a weighted total of the outcomes, over a range of those."""
        sample = self.data.analysis
        size = len(self._basis)
        of_means = self._contrasts(self._centres.T).T
        targets = np.vstack([np.eye(size), of_means]) @ self._basis
        middle = np.append(
            np.zeros(size), self._contrasts(np.full(len(self._centres), self._offset))
        )
        reach = np.zeros(len(targets))
        for rows in xp.chunks(len(sample.y), len(targets)):
            weights = targets @ self._whitened(rows) * sample.sampling.shares[rows]
            middle += weights @ (
                np.nan_to_num(sample.y[rows], nan=(low + high) / 2) - sample.offset[rows]
            )
            reach += np.abs(weights) @ ~sample.seen[rows] * (high - low) / 2
        return np.array([middle - reach, middle + reach])


class Room:
    """How far each delta can go when the outcome is bounded."""

    def __init__(self, completion: LinearCompletion, low: float, high: float) -> None:
        data = completion.data
        sample = data.completion
        self._ends = (low, high)
        self._share = 1.0
        self._centres = {
            name: (own @ sample.matrix / own.sum(), own @ sample.offset / own.sum())
            for name, own in zip(data.deltas, data.flags * sample.sampling.weights, strict=True)
            if own.any()
        }
        # A common shift that takes the mean to an end takes some rows past it, so stop earlier.
        estimates = completion.estimator.estimates
        reached = np.zeros((2, len(estimates[AT_NULL])))
        for name, ends in self.at(completion.fit.beta).items():
            reached += np.sort(np.outer(ends, estimates[name]), axis=0)
        room = completion.worst_case(low, high) - estimates[AT_NULL]
        binding = (room * reached > 0) & (abs(reached) > abs(room) + 1e-9 * (high - low))
        self._share = float(np.min(room[binding] / reached[binding], initial=1.0))

    def at(self, beta: Tensor) -> Limits:
        """Return the least and greatest delta of each arm that has shifted rows."""
        limits = {}
        for name, (centre, offset) in self._centres.items():
            low, high = (self._share * (end - offset - beta @ centre) for end in self._ends)
            limits[name] = xp.minimum(low, 0.0), xp.maximum(high, 0.0)
        return limits
