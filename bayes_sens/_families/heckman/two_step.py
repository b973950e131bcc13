"""Heckman's (1979) estimate, with the Mills ratio as a further covariate.

With b its coefficient, s^2 the residual variance and k the mean of M (M + a), ``rho`` solves

    b = rho * s / sqrt(1 - rho^2 k).

Without a covariate that acts on selection alone, b is barely determined and ``rho`` is far from
normal. So its limits are the values in -1 to 1 at which a test of that equation does not reject.
"""

from dataclasses import replace

import numpy as np

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError
from bayes_sens._estimation.regression import Regression
from bayes_sens._estimation.stacked import Stacked
from bayes_sens._families.heckman.steps import Steps
from bayes_sens._numerics.intervals import critical_value, wald_limits


class TwoStep:
    """Copas and Eguchi's (58) to (60), with the sandwich over both steps.

    Attributes
    ----------
    estimate, se : array
        Of the coefficients and then ``rho``, which is cut off at -1 and 1.
    coefficient, null_se : float
        b, and its standard error when ``rho`` is zero.
    """

    def __init__(self, steps: Steps, fit: Regression) -> None:
        sampling = fit.sampling
        seen = fit.variances
        self.coefficient = float(fit.beta[-1])
        own = np.eye(len(fit.beta))[-1:]
        self.dof = float(fit.dof(own)[0])
        self._s = fit.sigma * np.sqrt(fit.residual_dof / fit.people)
        self._k = fit.weights @ (steps.mills * (steps.mills + steps.index)) / fit.weights.sum()
        self.sigma = float(np.sqrt(self._s**2 + self.coefficient**2 * self._k))
        rho = self.coefficient / self.sigma
        self.estimate = np.append(fit.beta[:-1], np.clip(rho, -1, 1))
        usual = fit.residuals / self._s
        b = self.coefficient / self._s

        def residuals(mean: Array, slope: Array, log_s: Array, change: Array) -> list[Array]:
            _, mills, selection = steps.selected(change)
            errors = seen * (usual - mean - slope * mills - b * (mills - steps.mills))
            return [errors, errors * mills, errors**2 - seen * np.exp(2 * log_s), selection]

        ones = np.ones((1, len(seen)))
        designs = [steps.columns, ones, ones, steps.probit_columns()]
        equations = Stacked(designs, sampling.weights, residuals)
        influence = equations.influence([np.zeros(len(design)) for design in designs], 3)
        covariance = sampling.covariance(influence) * sampling.inflation(len(fit.beta)) ** 2
        self._covariance = covariance[-2:, -2:]
        natural = self._s * steps.basis
        on_rho = np.array([1, -b]) * (self._s / self.sigma) ** 3
        variances = np.vecdot(natural @ covariance[:-2, :-2], natural)
        self.se = np.sqrt(np.append(variances, on_rho @ self._covariance @ on_rho))
        self.null_se = float(fit.sigma * fit.unit_root[-1, -1])
        if not sampling.classical:
            scores = sampling.covariance(lambda rows: fit.unit_root[-1:] @ fit.scores(rows))
            self.null_se = float(np.sqrt(scores.item()))

    def limits(self, level: float) -> Array:
        """Return the confidence limits of ``estimate``."""
        limits = np.array(wald_limits(self.estimate, self.se, level, self.dof))
        rho = np.union1d(np.linspace(-1, 1, 4001), self.estimate[-1:])
        implied = rho / np.sqrt(1 - rho**2 * self._k)
        gradient = np.stack([np.ones(len(rho)), -implied], axis=1)
        se = np.sqrt(np.vecdot(gradient @ self._covariance, gradient))
        z = np.abs(self.coefficient / self._s - implied) / se
        # If every value is rejected, those that fit nearly as well as the best are kept.
        kept = rho[z**2 <= z.min() ** 2 + critical_value(level, self.dof) ** 2]
        limits[:, -1] = kept[0], kept[-1]
        return limits


def two_step(steps: Steps) -> TwoStep | None:
    """Return Heckman's estimate, or None if the Mills ratio adds nothing to the design."""
    sample = steps.outcome
    matrix = np.column_stack([sample.matrix, steps.mills])
    try:
        fit = Regression(replace(sample, matrix=matrix, names=[*sample.names, "Mills ratio"]))
    except InputError:
        return None
    return TwoStep(steps, fit)
