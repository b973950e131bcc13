"""The probit and the observed-case regression, from which every Heckman estimate is built."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array
from bayes_sens._estimation.regression import Regression
from bayes_sens._estimation.responses import Probit
from bayes_sens._estimation.sample import Sample
from bayes_sens._numerics.rank import check_rank


class Steps:
    """The two fits that assume nothing about ``rho``.

    Parameters
    ----------
    outcome, selection : Sample
        The same rows, with the design of each regression.
    spread : Sample, optional
        With the design of the errors' log SD, if that varies.
    covers_all : bool
        Whether the outcome's covariates are known for those who are not selected.

    Attributes
    ----------
    probit : Regression or None
        The model for being observed; None if everyone is.
    index, mills : array (row,)
        The probit index, and the Mills ratio there.
    kappa : float
        The misspecification ε that a unit of ``rho`` amounts to, Copas and Eguchi's (45).
    """

    def __init__(
        self, outcome: Sample, selection: Sample, spread: Sample | None, covers_all: bool
    ) -> None:
        self.outcome = outcome
        self.selection = selection
        self.spread = spread
        self.covers_all = covers_all
        self.linear = Regression(outcome)
        self.probit = None
        self.kappa = 0.0
        self.index = self.mills = np.zeros(len(outcome.y))
        if outcome.seen.all():
            return
        changes = {"label": "whether the outcome is observed", "y": 1.0 * outcome.seen}
        self.probit = Regression(
            replace(selection, response=Probit(), offset=self.index, **changes)
        )
        self.probit.require_finite([])
        self.index = self.probit.index
        self.mills = xp.mills(self.index)
        self.kappa = float(np.sqrt(outcome.sampling.shares @ (self.mills * xp.mills(-self.index))))

    # For stacked equations, each design is whitened so that its index is of about unit size.

    @cached_property
    def columns(self) -> Array:
        """The outcome's design (coefficient, row), with a mean square of one where observed."""
        return self.linear.columns * np.sqrt(self.linear.weights.sum())

    @property
    def basis(self) -> Array:
        """Maps coefficients of those columns to the natural ones."""
        return self.linear.unit_root * np.sqrt(self.linear.weights.sum())

    @cached_property
    def spread_columns(self) -> Array:
        """The design of the log SD, likewise."""
        if self.spread is None:
            return np.ones((1, len(self.index)))
        weights = self.linear.weights
        factor = check_rank(self.spread.matrix, self.spread.names, weights, "observed rows, in sd")
        return np.linalg.solve(factor.T, self.spread.matrix.T) * np.sqrt(weights.sum())

    def probit_columns(self) -> Array:
        """Return the design of a change in the probit index."""
        return np.zeros((0, len(self.index))) if self.probit is None else self.probit.columns

    def selected(self, change: Array) -> tuple[Array, Array, Array]:
        """Return the index, the Mills ratio and the probit's residuals, after a change."""
        if self.probit is None:
            return self.index, self.mills, self.mills
        if not change.any():
            return self.index, self.mills, self.probit.residuals
        index = self.index + change
        return index, xp.mills(index), -Probit().curve(index, self.probit.outcome)[0]

    def projected(self, values: Array) -> Array:
        """Return the whitened coefficients of something, regressed on the observed design."""
        return self.columns @ (self.linear.weights * values) / self.linear.weights.sum()
