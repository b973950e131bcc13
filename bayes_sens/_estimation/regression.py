"""The usual analysis: a generalised linear model on the rows that have an outcome.

It solves ``sum(weight * x * (y - mean(x beta + offset))) = 0``. A row's influence on ``beta`` is
the inverse information times ``x`` times its residual.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import linalg, special

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError, listing
from bayes_sens._estimation.leverage import LEAST_DOF, Leverage
from bayes_sens._estimation.responses import Gaussian
from bayes_sens._estimation.sample import Sample
from bayes_sens._estimation.separation import Separation, maximum_likelihood
from bayes_sens._numerics.rank import check_rank, triangular

# With fewer units than coefficients the sandwich is singular. So much of the model's own
# covariance makes it invertible, and changes no standard error.
FLOOR = 1e-10


@dataclass(frozen=True)
class Partial:
    """The least-squares regression of one column of a design on the others."""

    slopes: Array
    """With a zero in the column's own place."""
    squares: float
    """The residual sum of squares."""
    unit_root: Array
    """A root of the other columns' inverse X'WX, with a row of zeros in the column's place."""


class Regression:
    """A fitted regression, with the sampling error that its `Sampling` asks for.

    Attributes
    ----------
    beta : array
        The estimates or, under ``separation``, the finite centre that stands in for them.
    sigma : float
        The residual SD of a linear model, and otherwise one.
    factor : array
        The triangular root of X'WX over the rows with an outcome.
    unit_root : array
        A root of the inverse information, less its factor ``sigma**2``.
    weights : array (row,)
        Zero where the outcome is missing.
    outcome : array (row,)
        The outcomes of which ``beta`` is the exact fit, and zero where they are missing.
    """

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self.sampling = sample.sampling
        self.linear = isinstance(sample.response, Gaussian)
        complete = sample.seen.all()
        self.weights = self.sampling.weights if complete else self.sampling.weights * sample.seen
        self.outcome = sample.y if complete else np.where(sample.seen, sample.y, 0.0)
        self.people = float(self.sampling.counts @ (self.weights > 0))
        self.residual_dof = self.people - len(sample.names)
        self.separation: Separation | None = None
        rows = "rows" if complete else "rows with an observed outcome"
        if self.residual_dof <= 0:
            raise InputError(
                f"There are {self.people:g} {rows} for {len(sample.names)} coefficients. The model "
                "needs more rows than coefficients: add data or remove terms."
            )
        if self.linear:
            self._least_squares(rows)
        else:
            self._maximum_likelihood(rows)

    def _least_squares(self, rows: str) -> None:
        sample = self.sample
        response = self.outcome - sample.offset
        joint = check_rank(sample.matrix, sample.names, self.weights, rows, last=response)
        last = joint[:, -1]
        if last[-1] <= 1e-10 * np.linalg.norm(last[1:]) + 1e-14 * abs(last[0]):
            raise InputError(
                f"The outcome is constant among the {rows}, or the terms predict it exactly. "
                "Check the formula for a term that is a copy of the outcome."
            )
        self.factor = joint[:-1, :-1]
        self.unit_root = linalg.solve_triangular(self.factor, np.eye(len(self.factor)))
        self.beta = self.unit_root @ last[:-1]
        mean_square = last[-1] ** 2 / self.weights.sum()
        self.sigma = float(np.sqrt(mean_square * self.people / self.residual_dof))
        self.index = sample.matrix @ self.beta + sample.offset
        self.variances = 1.0 * (self.weights > 0)
        self.residuals = (self.outcome - self.index) * self.variances

    def _maximum_likelihood(self, rows: str) -> None:
        sample = self.sample
        response = sample.response
        self.factor = check_rank(sample.matrix, sample.names, self.weights, rows)
        self.beta, self.separation = maximum_likelihood(sample, self.weights, self.factor)
        self.sigma = 1.0
        self.index = sample.matrix @ self.beta + sample.offset
        if self.separation is not None:
            self.outcome = np.where(self.separation.rows, response.mean(self.index), self.outcome)
        fitted, slope = response.curve(self.index, self.outcome)
        used = self.weights > 0
        self.residuals = (response.events(self.outcome) - fitted) * used
        self.variances = slope * used
        parts = []
        if self.separation is not None:
            # Separated rows tell only where their own groups lie.
            root = triangular(sample.matrix, self.weights * self.variances * self.separation.rows)
            parts.append(np.linalg.qr(root @ self.separation.directions)[0].T @ root)
            self.variances = self.variances * ~self.separation.rows
        if self.variances.any():
            parts.append(triangular(sample.matrix, self.weights * self.variances))
        root = np.linalg.qr(np.vstack(parts), mode="r")
        self.unit_root = linalg.solve_triangular(root, np.diag(np.sign(root.diagonal())))

    def require_finite(self, columns: list[int]) -> None:
        """Refuse separation that makes one of some coefficients infinite, or fits every row."""
        if (found := self.separation) is None:
            return
        if found.directions[columns].any() or not self.variances.any():
            label = self.sample.label
            if not np.ptp(self.sample.y[self.weights > 0]):
                raise InputError(f"The outcome {label!r} has one value, so nothing predicts it.")
            names = [self.sample.names[j] for j in np.flatnonzero(found.signs)]
            raise InputError(
                f"Perfect separation: {label} is predicted without error by "
                f"{listing([name for name in names if name != 'Intercept'])}, so a coefficient is "
                "infinite. Check for a term that is a copy of the outcome. To compare the risks of "
                "arms, use MissingOutcome with by=, or IncompleteTable."
            )

    def require_replication(self, contrasts: Array, name: str) -> None:
        """Refuse a comparison that rests on a single cluster, whose error nothing can show."""
        if self.sampling.clusters is None or self._leverage is None:
            return
        whitened = contrasts @ self.unit_root
        if (((whitened @ self._leverage.unseen) ** 2).sum(1) > 0.2 * (whitened**2).sum(1)).any():
            raise InputError(
                f"The {self.sampling.clusters.max() + 1} clusters cannot determine a standard "
                f"error for {name}. It must vary within a few of them, or have at least two "
                "clusters at each level."
            )

    @cached_property
    def columns(self) -> Array:
        """The design (coefficient, row), whitened so that the information is the identity."""
        return self.unit_root.T @ self.sample.matrix.T

    @cached_property
    def _leverage(self) -> Leverage | None:
        if self.sampling.survey is not None or self.sampling.classical:
            return None
        sampling = self.sampling
        parts = (self.columns, self.variances, self.residuals)
        return Leverage(*parts, sampling.counts, sampling.clusters)

    @property
    def restored(self) -> Array:
        """The residuals that go into a sandwich."""
        return self.residuals if self._leverage is None else self._leverage.residuals

    @property
    def evenly_spread(self) -> bool:
        """Whether so many people share every estimate that Student's t is as good as normal."""
        leverage = self._leverage
        return self.sampling.independent and (
            leverage is None or bool(leverage.greatest.max() < 2e-3)
        )

    def scores(self, rows: Any) -> Array:
        """Return the influence on the whitened coefficients. ``unit_root`` gives it on ``beta``."""
        return self.columns[:, rows] * self.restored[rows]

    def sigma_influence(self, rows: Any) -> Array:
        """Return the influence on log ``sigma``."""
        squares = (self.residuals[rows] / self.sigma) ** 2 * (self.people / self.residual_dof)
        return (squares - self.variances[rows])[None] / (2 * self._total)

    @cached_property
    def _total(self) -> float:
        return float(self.weights.sum())

    @cached_property
    def unseen(self) -> Array:
        """The whitened covariance that residuals cannot show, taken from the model instead."""
        axes = np.zeros((len(self.beta), 0)) if self._leverage is None else self._leverage.unseen
        if self.separation is not None:
            own = np.linalg.solve(self.unit_root, self.separation.directions)
            axes = np.hstack([axes, np.linalg.qr(own)[0]])
        return self.sigma**2 * (axes @ axes.T + FLOOR * np.eye(len(axes)))

    def dof(self, contrasts: Array) -> Array:
        """Return the degrees of freedom of each row of contrasts of the coefficients.

        A survey's are those of R's ``svyglm``, unless it has too few units for them.
        """
        if self.sampling.classical:
            return np.full(len(contrasts), self.residual_dof if self.linear else np.inf)
        units = self.sampling.dof(self.weights > 0)
        if self._leverage is None:
            left = units + 1 - len(self.beta)
            return np.full(len(contrasts), max(left if left >= LEAST_DOF else units, 1))
        most = self.residual_dof if self.sampling.independent else max(units, 1)
        whitened = contrasts @ self.unit_root
        whitened /= np.linalg.norm(whitened, axis=1, keepdims=True) + 1e-300
        # What comes from the model has all of its degrees of freedom.
        unseen = np.einsum(
            "ci,ij,cj->c", whitened, self.unseen, whitened, optimize=len(self.beta) > 20
        )
        seen = np.maximum(1 - unseen / self.sigma**2, 1e-6)
        return np.minimum(self._leverage.dof(whitened) / seen**2, most)

    def score_test(self, added: Array) -> float:
        """Return the robust p-value for some further columns (column, row) of the design."""
        projected = added * (self.weights * self.variances) @ self.columns.T
        left = added - projected @ self.columns
        score = left @ (self.weights * self.residuals)
        covariance = self.sampling.covariance(lambda rows: left[:, rows] * self.restored[rows])
        scale = np.sqrt(added**2 @ (self.weights * self.restored**2)) + 1e-100
        variance, axes = np.linalg.eigh(covariance / np.outer(scale, scale))
        if not (kept := variance > 1e-9).any():
            return 1.0
        statistic = ((score / scale @ axes[:, kept]) ** 2 / variance[kept]).sum()
        return float(special.chdtrc(kept.sum(), statistic))

    def partial(self, column: int) -> Partial:
        """Regress one column of the design on the others."""
        size = len(self.beta)
        order = [*(j for j in range(size) if j != column), column]
        factor = np.linalg.qr(self.factor[:, order], mode="r")
        inverse = linalg.solve_triangular(factor[:-1, :-1], np.eye(size - 1))
        inverse = np.insert(inverse, column, 0, axis=0)
        return Partial(inverse @ factor[:-1, -1], float(factor[-1, -1] ** 2), inverse)
