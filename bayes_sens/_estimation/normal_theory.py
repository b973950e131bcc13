"""Likelihoods of the statistics of a normal linear model, whose posteriors are conjugate."""

from collections.abc import Sequence

import numpy as np
import pymc as pm
from scipy import linalg

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._estimation.blocks import Block, Solution, standard_errors, weak_variable


class Statistic(Block):
    """A likelihood of statistics, which cannot be left out one row at a time."""

    conjugate = True

    def pointwise(self, values: Values) -> dict[str, Array] | None:
        return {}


class LeastSquares(Statistic):
    """The variables ``beta`` and ``log_sigma``, given their estimates.

    ``factor`` is the triangular root of X'WX, and ``sigma`` has ``dof`` degrees of freedom.
    """

    def __init__(
        self, names: Sequence[str], beta: Array, factor: Array, sigma: float, dof: float
    ) -> None:
        self._beta = beta
        self._factor = factor
        self._sigma = sigma
        self._dof = dof
        self._unit_root = linalg.solve_triangular(factor, np.eye(len(beta)))
        se = sigma * standard_errors(self._unit_root)
        self.variables = (
            weak_variable("beta", beta, se, dof + len(beta), "beta_term"),
            weak_variable("log_sigma", np.log(sigma), 1.0, 1.0),
        )
        self.coords = {"beta_term": list(names)}
        self.cost = len(beta) + 1

    def solve(self, eta: Values) -> Solution:
        centre = np.append(self._beta, np.log(self._sigma))
        root = linalg.block_diag(self._sigma * self._unit_root, (2 * self._dof) ** -0.5)
        return Solution(centre[None], np.asarray(root)[None])

    def _errors(self, values: Values) -> Tensor:
        return xp.dot(values["beta"] - self._beta, self._factor.T)

    def log_likelihood(self, values: Values) -> Tensor:
        log_sigma = values["log_sigma"]
        squares = (self._errors(values) ** 2).sum(-1) + self._dof * self._sigma**2
        rows = self._dof + len(self._beta)
        return -rows * (log_sigma + xp.LOG_ROOT_TWO_PI) - squares * xp.exp(-2 * log_sigma) / 2

    def observed(self) -> dict[str, tuple[tuple[str, ...], Array]]:
        return {
            "outcome_error": (("outcome_error_dim_0",), 0 * self._beta),
            "outcome_variance": ((), np.array(self._sigma**2)),
        }

    def observe(self, values: Values) -> None:
        sigma = xp.exp(values["log_sigma"])
        half = self._dof / 2
        pm.Normal("outcome_error", self._errors(values), sigma, observed=0 * self._beta)
        pm.Gamma("outcome_variance", half, half / sigma**2, observed=self._sigma**2)

    def draw_reference(self, rng: np.random.Generator, count: int) -> tuple[Values, Array]:
        sigma = self._sigma * np.sqrt(self._dof / rng.chisquare(self._dof, count))
        errors = rng.standard_normal((count, len(self._beta))) @ self._unit_root.T
        draws = {"beta": self._beta + sigma[:, None] * errors, "log_sigma": np.log(sigma)}
        return draws, np.zeros(count)


class ResidualSpread(Statistic):
    """The log of a normal standard deviation that is estimated on ``dof`` degrees of freedom."""

    def __init__(self, name: str, sd: float, dof: float) -> None:
        self._name = name
        self._sd = sd
        self._dof = dof
        self.variables = (weak_variable(name, np.log(sd), 1.0, 1.0),)
        self.coords = {}

    def solve(self, eta: Values) -> Solution:
        return Solution(np.log([[self._sd]]), np.full((1, 1, 1), (2 * self._dof) ** -0.5))

    def log_likelihood(self, values: Values) -> Tensor:
        log_sd = values[self._name]
        return -self._dof * (log_sd + (self._sd * xp.exp(-log_sd)) ** 2 / 2)

    def observed(self) -> dict[str, tuple[tuple[str, ...], Array]]:
        return {f"{self._name}_variance": ((), np.array(self._sd**2))}

    def observe(self, values: Values) -> None:
        rate = self._dof / 2 * xp.exp(-2 * values[self._name])
        pm.Gamma(f"{self._name}_variance", self._dof / 2, rate, observed=self._sd**2)

    def draw_reference(self, rng: np.random.Generator, count: int) -> tuple[Values, Array]:
        log_sd = np.log(self._sd) + np.log(self._dof / rng.chisquare(self._dof, count)) / 2
        return {self._name: log_sd}, np.zeros(count)
