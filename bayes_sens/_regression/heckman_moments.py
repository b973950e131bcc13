"""The Heckman model by moments: ``rho`` shifts the observed-case regression by a known bias."""

from typing import Any

import numpy as np
from scipy import linalg

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Tensor, Values
from bayes_sens._engine.averages.companions import Companions, covariance_of
from bayes_sens._engine.blocks import Block, NormalEstimates
from bayes_sens._errors import InputError
from bayes_sens._regression.heckman_steps import Steps

MOST_TRUNCATION = 0.99  # The population's k is below 1; a tiny sample's may not be.


class Moments:
    """Copas and Eguchi's (40) to (42), with the sandwich covariance over all three steps.

    Beside the observed-case regression it estimates the regression of the Mills ratio on the
    design, the share k of the variance that selection removes at ``rho`` = 1, and the mean design.
    """

    def __init__(self, steps: Steps) -> None:
        self._steps, linear, rows = steps, steps.linear, steps.rows
        size, count = len(linear.beta), linear.count
        self._basis = linear.unit_root * np.sqrt(count)  # Gives columns of unit mean square.
        self._pull = (linear.weights * steps.mills) @ linear.matrix @ self._basis / count
        self._projected = linear.matrix @ (self._basis @ self._pull)
        self._removed = linear.weights @ (steps.index * steps.mills + self._projected**2) / count
        self._truncation = self._removed * count / linear.dof
        self._jacobian = steps.by_probit(self._slopes)

        covariance = covariance_of(self._influence, rows.weights, rows.clusters)
        first = slice(size + 1)
        spread = np.linalg.eigvalsh(covariance[first, first])
        if spread[0] < 1e-11 * spread[-1]:
            units = "observed rows" if rows.clusters is None else "clusters"
            raise InputError(
                f"The {units} cannot determine the covariance of {size + 1} parameters. Use more "
                f"{units} than parameters, and no term that singles out one of them."
            )
        root = np.linalg.cholesky(covariance[first, first])
        whiten = linalg.block_diag(np.linalg.inv(root), np.eye(size + 3))
        natural = linalg.block_diag(linear.sigma * self._basis, 1.0) @ root
        if rows.clusters is None:
            self.dof = self._degrees_of_freedom()
        else:
            natural, self.dof = steps.clustered.stretch @ natural, steps.cluster_dof
        dof = float(np.median(self.dof))
        block = NormalEstimates(linear.variables, linear.coords, linear.centre, natural, dof)
        self._noise = Companions(whiten @ covariance @ whiten.T, block)
        self.blocks: list[Block] = [block, self._noise]

    def structural(self, values: Values) -> tuple[Tensor, Tensor, Tensor]:
        """Return the coefficients, the mean and the errors' SD in the whole population."""
        errors, rho = xp.dot(self._noise.scores(values), self._noise.root.T), values["rho"]
        truncation = xp.minimum(self._truncation + errors[..., -3], MOST_TRUNCATION)
        sigma = xp.exp(values["log_sigma"]) / xp.sqrt(1 - rho**2 * truncation)
        pull = xp.dot(self._pull + errors[..., :-3], self._basis.T)
        coef = values["beta"] - xp.column(rho * sigma) * pull
        error = self._steps.linear.sigma * errors[..., -2] - rho * sigma * errors[..., -1]
        return coef, coef @ self._steps.rows.centre + error, sigma

    def _slopes(self, some: slice) -> Array:
        """Differentiate, in the probit index, each row's part in the pull and in k."""
        steps, linear = self._steps, self._steps.linear
        slope = steps.mills_slope[some]
        on_pull = slope[:, None] * (linear.matrix[some] @ self._basis) / linear.count
        on_k = steps.mills[some] + slope * (steps.index[some] + 2 * self._projected[some])
        return np.column_stack([on_pull, on_k / linear.dof])

    def _observed_influence(self, some: Any) -> Array:
        steps, linear = self._steps, self._steps.linear
        design, residuals = linear.matrix[some] @ self._basis, linear.residuals(some) / linear.sigma
        on_sigma = (residuals**2 / linear.dof - 1 / linear.count) / 2
        if steps.rows.clusters is None:
            # HC2: restore what fitting took from each residual. A lone row has none to restore.
            left = 1 - np.einsum("ij,ij->i", design, design) / linear.count
            residuals = np.where(left > 1e-8, residuals / np.sqrt(np.maximum(left, 1e-8)), 1.0)
        mills, projected = steps.mills[some], self._projected[some]
        on_k = mills * (steps.index[some] + 2 * projected) - projected**2 - self._removed
        on_beta, on_pull = (
            design * (r[:, None] / linear.count) for r in (residuals, mills - projected)
        )
        return np.column_stack([on_beta, on_sigma, on_pull, on_k / linear.dof])

    def _influence(self, some: slice) -> Array:
        """Return the influence on beta, log sigma, the pull, k, and the mean design's products."""
        steps, rows = self._steps, self._steps.rows
        whole = rows.from_observed(self._observed_influence, some)
        whole[:, len(self._pull) + 1 :] += steps.probit_influence(some, self._jacobian)
        directions = np.column_stack(
            [steps.linear.beta / steps.linear.sigma, self._basis @ self._pull]
        )
        return np.hstack([whole, (rows.matrix[some] - rows.centre) @ directions / rows.total])

    def _degrees_of_freedom(self) -> Array:
        """Return Satterthwaite's for each estimand: few if a few rows make up its variance."""
        linear, rows = self._steps.linear, self._steps.rows
        targets = np.vstack([self._basis, rows.centre @ self._basis])
        dof = np.empty(len(targets))
        for k, target in enumerate(targets):
            parts = (linear.matrix @ (self._basis @ target)) ** 2
            dof[k] = (linear.weights @ parts) ** 2 / (linear.weights @ parts**2)
        return np.minimum(dof, linear.dof)
