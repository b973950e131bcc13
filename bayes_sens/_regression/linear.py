"""The normal linear model, reduced to its sufficient statistics."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
from scipy import linalg

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Tensor, Values
from bayes_sens._engine.averages.clusters import ClusteredEstimates, Leverage, cluster_totals
from bayes_sens._engine.blocks import (
    Block,
    Solution,
    standard_errors,
    weak_variable,
)
from bayes_sens._errors import InputError, check_size
from bayes_sens._input.rank import check_rank

MOST_OBSERVED_CELLS = 50_000  # A larger design enters the PyMC model as sufficient statistics.
MOST_POINTWISE_VALUES = 100_000_000

type Observed = dict[str, tuple[tuple[str, ...], Array]]


class LinearSummary(Block):
    """The likelihood of least-squares estimates, whose reference posterior is conjugate.

    Its variables are ``<prefix>beta`` and ``<prefix>log_sigma``. ``factor`` is the triangular root
    of X'WX, and ``sigma`` the residual standard deviation on ``dof`` degrees of freedom.
    """

    conjugate = True

    def __init__(
        self,
        names: Sequence[str],
        beta: Array,
        factor: Array,
        sigma: float,
        dof: float,
        prefix: str = "",
        loglik: Array | None = None,
    ) -> None:
        self.names, self.prefix, self.loglik = list(names), prefix, loglik
        self.beta, self.factor, self.sigma, self.dof = beta, factor, sigma, dof
        self.count = dof + len(beta)
        self.unit_root = linalg.solve_triangular(factor, np.eye(len(beta)))
        """A root of the inverse of X'WX."""
        self.centre = np.append(beta, np.log(sigma))
        self.root = np.asarray(linalg.block_diag(sigma * self.unit_root, (2 * dof) ** -0.5))
        se, dimension = standard_errors(self.root), f"{prefix}beta_term"
        self.variables = (
            weak_variable(f"{prefix}beta", beta, se[:-1], self.count, dimension),
            weak_variable(f"{prefix}log_sigma", self.centre[-1], 1.0, 1.0),
        )
        self.coords, self.cost = {dimension: self.names}, len(self.centre)

    def _parts(self, values: Values) -> tuple[Tensor, Tensor]:
        return values[f"{self.prefix}beta"], values[f"{self.prefix}log_sigma"]

    def marginal(self, j: int) -> "LinearSummary":
        """Return the likelihood of one coefficient, with the others integrated out."""
        factor = 1 / standard_errors(self.unit_root[[j]])[None]
        parts = (self.beta[[j]], factor, self.sigma, self.dof, self.prefix, self.loglik)
        return LinearSummary([self.names[j]], *parts)

    def solve(self, eta: Values) -> Solution:
        """Return least squares, the unbiased variance, and the maximised likelihood."""
        return Solution(self.centre[None], self.root[None], self.loglik)

    def log_likelihood(self, values: Values) -> Tensor:
        """Evaluate the likelihood, at a cost that does not depend on the number of rows."""
        beta, log_sigma = self._parts(values)
        squares = (xp.dot(beta - self.beta, self.factor.T) ** 2).sum(-1) + self.dof * self.sigma**2
        return -self.count * (log_sigma + xp.LOG_ROOT_TWO_PI) - squares * xp.exp(-2 * log_sigma) / 2

    def observed(self) -> Observed:
        """Return the sufficient statistics."""
        name = f"{self.prefix}outcome"
        return {
            f"{name}_error": ((f"{name}_error_dim_0",), np.zeros(len(self.beta))),
            f"{name}_variance": ((), np.array(self.sigma**2)),
        }

    def observe(self, values: Values) -> None:
        """Observe the sufficient statistics."""
        beta, log_sigma = self._parts(values)
        sigma, name, half = xp.exp(log_sigma), f"{self.prefix}outcome", self.dof / 2
        errors = xp.dot(beta - self.beta, self.factor.T)
        pm.Normal(f"{name}_error", errors, sigma, observed=np.zeros(len(self.beta)))
        pm.Gamma(f"{name}_variance", half, half / sigma**2, observed=self.sigma**2)

    def pointwise(self, values: Values) -> dict[str, Array] | None:
        """Return nothing: statistics cannot be left out one at a time."""
        return {}

    def draw_reference(self, rng: np.random.Generator, count: int) -> tuple[Values, Array]:
        """Draw the posterior under a prior that is flat in both variables."""
        sigma = self.sigma * np.sqrt(self.dof / rng.chisquare(self.dof, count))
        errors = rng.standard_normal((count, len(self.beta))) @ self.unit_root.T
        flat = np.column_stack([self.beta + sigma[:, None] * errors, np.log(sigma)])
        return self.unpack(flat), np.zeros(count)


class Linear(LinearSummary):
    """Least squares on fully observed rows with frequency weights."""

    def __init__(
        self,
        matrix: Array,
        outcome: Array,
        names: Sequence[str],
        weights: Array | None = None,
        *,
        prefix: str = "",
        rows: str = "rows",
    ) -> None:
        self.matrix, self.outcome = matrix, outcome
        self.weights = np.ones(len(outcome)) if weights is None else weights
        size, count = len(names), float(self.weights.sum())
        joint = check_rank(matrix, names, self.weights, rows, last=outcome)
        factor, last = joint[:size, :size], joint[:, size]
        if last[-1] <= 1e-10 * np.linalg.norm(last[1:]) + 1e-14 * abs(last[0]):
            raise InputError(
                f"The outcome is constant among the {rows}, or the terms predict it exactly. "
                "Check the formula for a term that is a copy of the outcome."
            )
        beta, dof = linalg.solve_triangular(factor, last[:-1]), count - size
        loglik = -count / 2 * (np.log(2 * np.pi * last[-1:] ** 2 / count) + 1)
        super().__init__(names, beta, factor, float(last[-1] / np.sqrt(dof)), dof, prefix, loglik)
        self._observes_rows = matrix.size <= MOST_OBSERVED_CELLS and (self.weights == 1).all()

    def observed(self) -> Observed:
        """Return the outcomes if they are few, and otherwise the sufficient statistics."""
        name = f"{self.prefix}outcome"
        by_row: Observed = {name: ((f"{name}_dim_0",), self.outcome)}
        return by_row if self._observes_rows else super().observed()

    def observe(self, values: Values) -> None:
        """Observe the outcomes if they are few, and otherwise the sufficient statistics."""
        if self._observes_rows:
            beta, log_sigma = self._parts(values)
            mean = xp.dot(beta, self.matrix.T)
            pm.Normal(f"{self.prefix}outcome", mean, xp.exp(log_sigma), observed=self.outcome)
        else:
            super().observe(values)

    def pointwise(self, values: Values) -> dict[str, Array] | None:
        """Return each person's log likelihood where the model holds only sufficient statistics."""
        if self._observes_rows:
            return None
        beta, log_sigma = self._parts(values)
        size = log_sigma.size * self.count
        check_size("log likelihood values", size, MOST_POINTWISE_VALUES, "Use fewer draws.")
        z = (self.outcome - xp.dot(beta, self.matrix.T)) * np.exp(-log_sigma[..., None])
        by_row = xp.log_normal(z) - log_sigma[..., None]
        return {f"{self.prefix}outcome": np.repeat(by_row, self.weights.astype(int), axis=-1)}

    def residuals(self, rows: Any = slice(None)) -> Array:
        """Return the outcome minus its fitted value."""
        return self.outcome[rows] - self.matrix[rows] @ self.beta

    def influence(self, rows: Any = slice(None)) -> Array:
        """Return what one person in each row adds to the error of the variables: (row, size)."""
        residuals = self.residuals(rows)
        pull = self.matrix[rows] @ self.unit_root @ self.unit_root.T
        spread = (residuals**2 / (self.dof * self.sigma**2) - 1 / self.count) / 2
        return np.column_stack([pull * residuals[:, None], spread])

    def leverage(self, clusters: Array) -> Leverage:
        """Describe how clusters of the rows bear on the fit."""
        return Leverage(self.matrix, self.residuals(), self.unit_root, self.weights, clusters)

    def clustered(self, clusters: Array, main: Array | None = None) -> ClusteredEstimates:
        """Return the same variables with a cluster-robust covariance."""
        totals = cluster_totals(self.influence, self.weights, clusters, len(self.centre))
        return ClusteredEstimates(self, totals, self.leverage(clusters), main)

    @property
    def inflation(self) -> float:
        """The usual small-sample factor for a sandwich variance built from the residuals."""
        return (self.count - 1) / self.dof


class ResidualSpread(Block):
    """The log of a normal standard deviation that is estimated on ``dof`` degrees of freedom."""

    conjugate = True

    def __init__(self, name: str, sd: float, dof: float) -> None:
        self.name, self.sd, self.dof, self.coords = name, sd, dof, {}
        self.variables = (weak_variable(name, np.log(sd), 1.0, 1.0),)

    def solve(self, eta: Values) -> Solution:
        """Return the estimate and its large-sample standard error."""
        return Solution(np.log([[self.sd]]), np.full((1, 1, 1), (2 * self.dof) ** -0.5))

    def log_likelihood(self, values: Values) -> Tensor:
        """Evaluate the chi-squared likelihood."""
        return -self.dof * (values[self.name] + (self.sd * xp.exp(-values[self.name])) ** 2 / 2)

    def observed(self) -> Observed:
        """Return the estimated variance."""
        return {f"{self.name}_variance": ((), np.array(self.sd**2))}

    def observe(self, values: Values) -> None:
        """Observe the estimated variance."""
        rate = self.dof / 2 * xp.exp(-2 * values[self.name])
        pm.Gamma(f"{self.name}_variance", self.dof / 2, rate, observed=self.sd**2)

    def pointwise(self, values: Values) -> dict[str, Array] | None:
        """Return nothing: a statistic cannot be left out one row at a time."""
        return {}

    def draw_reference(self, rng: np.random.Generator, count: int) -> tuple[Values, Array]:
        """Draw the posterior under a flat prior."""
        log_sd = np.log(self.sd) + np.log(self.dof / rng.chisquare(self.dof, count)) / 2
        return {self.name: log_sd}, np.zeros(count)
