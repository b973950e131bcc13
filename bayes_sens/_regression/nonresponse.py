"""A shift in the missing outcomes, restated as a model for who is missing."""

import numpy as np
from scipy import linalg

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array
from bayes_sens._regression.completion import Completion
from bayes_sens._regression.glm import BinaryRegression


class Nonresponse:
    """The logistic regression of being missing and shifted on the covariates.

    Attributes
    ----------
    outcome_sd, s_mar_per_slope : array (delta,)
        In each arm: the outcome's SD given the covariates, and Copas and Eguchi's s_MAR when a
        unit of outcome adds one to the log odds of nonresponse.
    """

    def __init__(self, completion: Completion) -> None:
        self._completion, data, rows = completion, completion.data, completion.rows
        self._model = self._fit(data.shifted)
        shifted = xp.expit(rows.matrix @ self._model.coefficients)
        others = ~rows.seen & ~data.shifted
        ignorable = xp.expit(rows.matrix @ self._fit(others).coefficients) if others.any() else 0.0
        # Each way of being missing: its chance, times the squared slope of that chance's log.
        exposure = shifted * (1 - shifted) ** 2 + ignorable * shifted**2
        variances, people = completion.variances(), np.bincount(data.arm, rows.weights)
        self.pooled_sd = float(np.sqrt(rows.weights @ variances / rows.total))
        self.pooled_s_mar = float(np.sqrt(rows.weights @ (exposure * variances) / rows.total))
        self.outcome_sd = np.sqrt(np.bincount(data.arm, rows.weights * variances) / people)
        totals = np.bincount(data.arm, rows.weights * exposure * variances)
        self.s_mar_per_slope = np.sqrt(totals / people)

    def _fit(self, flags: Array) -> BinaryRegression:
        rows = self._completion.rows
        return BinaryRegression(
            "response", rows.matrix, rows.names, 1.0 * flags, rows.weights, what=None
        )

    def strength(self, columns: list[int]) -> float:
        """Return the SD, given the other columns, of what some columns add to the log odds."""
        names = self._completion.rows.names
        if any(names[j] in self._model.runaway for j in columns):
            return np.inf
        root = np.linalg.qr(self._completion.basis[columns].T, mode="r").T
        whitened = linalg.solve_triangular(root, self._model.coefficients[columns], lower=True)
        return float(np.linalg.norm(whitened))
