"""A shift in the missing outcomes, restated as a model for who is missing."""

from dataclasses import replace

import numpy as np
from scipy import linalg

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array
from bayes_sens._estimation.regression import Regression
from bayes_sens._estimation.responses import Binomial
from bayes_sens._families.missing_outcome.model import PatternMixture


class Nonresponse:
    """The logistic regression of being missing and shifted on the covariates.

    Attributes
    ----------
    outcome_sd, s_mar_per_slope : array (delta,)
        In each arm: the outcome's SD given the covariates, and Copas and Eguchi's s_MAR when a
        unit of outcome adds one to the log odds of nonresponse.
    """

    def __init__(self, model: PatternMixture) -> None:
        data = model.data
        self._sample = sample = data.completion
        self._fit, shifted = self._regress(data.shifted)
        others = ~sample.seen & ~data.shifted
        ignorable = self._regress(others)[1] if others.any() else 0.0
        # Each way of being missing: its chance, times the squared slope of that chance's log.
        exposure = shifted * (1 - shifted) ** 2 + ignorable * shifted**2
        variances = sample.sampling.shares * model.variances * model.fit.sigma**2
        people = np.bincount(data.arm, sample.sampling.shares)
        self.pooled_sd = float(np.sqrt(variances.sum()))
        self.pooled_s_mar = float(np.sqrt(exposure @ variances))
        self.outcome_sd = np.sqrt(np.bincount(data.arm, variances) / people)
        self.s_mar_per_slope = np.sqrt(np.bincount(data.arm, exposure * variances) / people)

    def _regress(self, flags: Array) -> tuple[Regression, Array]:
        changes = {"label": "nonresponse", "y": 1.0 * flags, "offset": np.zeros(len(flags))}
        fit = Regression(replace(self._sample, response=Binomial(), **changes))
        beta = fit.beta if fit.separation is None else fit.separation.limit
        return fit, xp.expit(self._sample.matrix @ beta)

    def strength(self, columns: list[int]) -> float:
        """Return the SD, given the other columns, of what some columns add to the log odds."""
        fit = self._fit
        if fit.separation is not None and fit.separation.signs[columns].any():
            return np.inf
        basis = np.linalg.inv(fit.factor) * np.sqrt(fit.sampling.people)
        root = np.linalg.qr(basis[columns].T, mode="r").T
        return float(np.linalg.norm(linalg.solve_triangular(root, fit.beta[columns], lower=True)))
