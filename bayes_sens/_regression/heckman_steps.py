"""The probit and the observed-case regression, from which the Heckman estimates are built."""

from functools import cached_property
from typing import Any

import numpy as np

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array
from bayes_sens._engine.averages.clusters import ClusteredEstimates
from bayes_sens._engine.averages.companions import covariance_of
from bayes_sens._errors import InputError
from bayes_sens._input.rank import check_rank
from bayes_sens._regression.glm import BinaryRegression
from bayes_sens._regression.linear import Linear
from bayes_sens._regression.outcomes import OBSERVED_ROWS, Outcomes


class Steps:
    """The two fits that assume nothing about ``rho``.

    Attributes
    ----------
    probit : BinaryRegression or None
        The model for being observed; None if everyone is.
    index, mills, mills_slope : array (observed row,)
        The probit index, the Mills ratio there, and that ratio's derivative.
    kappa : float
        The misspecification ε that a unit of ``rho`` amounts to, Copas and Eguchi's (45).
    """

    def __init__(self, rows: Outcomes, selection: Array, names: list[str]) -> None:
        self.rows, self.selection, self.names = rows, selection, names
        self.linear = rows.least_squares()
        self.probit, self.kappa = None, 0.0
        self.index = self.mills = self.mills_slope = np.zeros(len(self.linear.outcome))
        if rows.seen.all():
            return
        check_rank(selection, names, rows.weights, "rows of the selection model")
        what = "whether the outcome is observed"
        self.probit = BinaryRegression(
            "psi", selection, names, 1.0 * rows.seen, rows.weights, "probit", what
        )
        index = selection @ self.probit.coefficients
        mills = xp.mills(index)
        self.kappa = float(np.sqrt(rows.weights @ (mills * xp.mills(-index)) / rows.total))
        self.index, self.mills = index[rows.seen], mills[rows.seen]
        self.mills_slope = -self.mills * (self.index + self.mills)

    @cached_property
    def clustered(self) -> ClusteredEstimates:
        """The observed-case regression of clustered rows."""
        return self.linear.clustered(np.asarray(self.rows.clusters)[self.rows.seen])

    @property
    def cluster_dof(self) -> Array:
        """Its degrees of freedom for each coefficient, and then for the mean."""
        centre = self.rows.centre
        return self.clustered.leverage.dof(np.vstack([np.eye(len(centre)), centre]))

    def by_probit(self, slopes: Any) -> Array:
        """Return d(total)/d(probit coefficients) from ``slopes(rows)``, the terms' in the index."""
        places, weights = np.flatnonzero(self.rows.seen), self.linear.weights
        pieces = xp.chunks(len(places), len(self.names))
        return np.asarray(
            sum((self.selection[places[p]].T * weights[p]) @ slopes(p) for p in pieces)
        )

    def probit_influence(self, rows: slice, jacobian: Array) -> Array:
        """Return the influence that reaches some totals through the probit."""
        return np.zeros((1, 1)) if self.probit is None else self.probit.influence(rows) @ jacobian

    @cached_property
    def two_step(self) -> "TwoStep | None":
        """Heckman's estimate, or None if the Mills ratio adds nothing to the design."""
        linear = self.linear
        matrix = np.column_stack([linear.matrix, self.mills])
        try:
            fit = Linear(
                matrix,
                linear.outcome,
                [*linear.names, "Mills ratio"],
                linear.weights,
                rows=OBSERVED_ROWS,
            )
        except InputError:
            return None
        return TwoStep(self, fit)


class TwoStep:
    """Least squares with the Mills ratio as a further covariate: Copas and Eguchi's (58) to (60).

    Attributes
    ----------
    estimate, se : array
        Of the coefficients and then ``rho``, with the sandwich over both steps.
    null_se : float
        The standard error of ``coefficient``, that of the Mills ratio, when ``rho`` is zero.
    """

    def __init__(self, steps: Steps, fit: Linear) -> None:
        rows, weights = steps.rows, fit.weights
        self.coefficient, self.dof = float(fit.beta[-1]), fit.dof
        residuals, variance = fit.residuals(), fit.sigma**2 * fit.dof / fit.count
        truncation = -weights @ steps.mills_slope / fit.count
        self.sigma = float(np.sqrt(variance + self.coefficient**2 * truncation))
        self.estimate = np.append(fit.beta[:-1], self.coefficient / self.sigma)

        def slopes(some: slice) -> Array:
            """Differentiate, in the index, the normal equations and then sigma squared."""
            a, m, slope = steps.index[some], steps.mills[some], steps.mills_slope[some]
            normal = -self.coefficient * fit.matrix[some]
            normal[:, -1] += residuals[some]
            by_truncation = self.coefficient**2 * (slope * (a + 2 * m) + m)
            by_variance = by_truncation - 2 * self.coefficient * residuals[some] * slope
            on_beta = slope[:, None] * normal @ fit.unit_root @ fit.unit_root.T
            return np.column_stack([on_beta, by_variance / fit.count])

        def direct(some: Array) -> Array:
            squares = residuals[some] ** 2 - self.coefficient**2 * steps.mills_slope[some]
            return np.column_stack(
                [fit.influence(some)[:, :-1], (squares - self.sigma**2) / fit.count]
            )

        def influence(some: slice) -> Array:
            whole = rows.from_observed(direct, some) + steps.probit_influence(some, jacobian)
            on_rho = whole[:, -2] * variance - whole[:, -1] * self.coefficient / 2
            return np.column_stack([whole[:, :-2], on_rho / self.sigma**3, whole[:, -2]])

        jacobian = steps.by_probit(slopes)
        se = np.sqrt(np.diag(covariance_of(influence, rows.weights, rows.clusters)) * fit.inflation)
        self.se, self.null_se = se[:-1], float(fit.sigma * fit.unit_root[-1, -1])
        if rows.clusters is not None:
            self.null_se, self.dof = float(se[-1]), int(rows.clusters.max())
