"""Logistic regression with a normal term integrated out of its log odds.

Let the term hold a ``share`` of the variance of the latent error, whose SD stays pi / sqrt(3). The
chance of the outcome is then ``h(x theta)``, with h the distribution function of that error, and
``theta`` solves

    sum(weight * x * (expit(x beta) - h(x theta))) = 0.

It is smooth in the share, so it is solved at a few nodes and interpolated.
"""

from functools import cache, partial
from typing import Any

import numpy as np
from scipy import special

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor
from bayes_sens._core.errors import ConvergenceError
from bayes_sens._estimation.regression import Regression
from bayes_sens._estimation.scores import ScoreEquations

NODES = (1 - np.cos(np.linspace(0, np.pi, 6))) / 2
# Maps values at the nodes after zero to the coefficients of share, share**2, and so on.
TO_POWERS = np.linalg.inv(np.vander(NODES, increasing=True))[1:, 1:]
WIDTH = 25.0
GAP = 0.025


@cache
def _table(share: float) -> Array:
    """Tabulate h. A logistic variable is a normal times twice a Kolmogorov (Stefanski 1991)."""
    scales = np.geomspace(0.25, 5.0, 20)
    k = np.arange(1, 40)[:, None]
    mixture = (8 * (-1.0) ** (k - 1) * k**2 * scales**2 * np.exp(-2 * (k * scales) ** 2)).sum(0)
    sd = np.sqrt((1 - share) * 4 * scales**2 + share * np.pi**2 / 3)
    grid = np.linspace(-WIDTH, WIDTH, round(2 * WIDTH / GAP) + 1)
    return special.ndtr(grid[:, None] / sd) @ mixture / mixture.sum()


def _curve(share: float, index: Array, _: Any = None) -> tuple[Array, Array]:
    table = _table(share)
    place = (index.clip(-WIDTH, WIDTH - 1e-9) + WIDTH) / GAP
    below = place.astype(int)
    rise = np.diff(table)[below]
    return table[below] + (place - below) * rise, rise / GAP


class Flattening:
    """One coefficient of ``theta``, as a polynomial in the share."""

    def __init__(self, fit: Regression, column: int) -> None:
        self._fit = fit
        self._fitted = xp.expit(fit.index)
        columns = fit.columns
        totals = columns @ (fit.weights * self._fitted)
        usual = (columns * fit.weights * self._fitted * (1 - self._fitted)) @ columns.T
        whiten = np.linalg.inv(fit.unit_root)
        points = [whiten @ fit.beta]
        self._equations = []
        sensitivities = []
        for k, share in enumerate(NODES[1:], 1):
            equations = ScoreEquations(columns, partial(_curve, share), fit.sample.offset)
            ahead = (share - NODES[k - 1]) / (NODES[k - 1] - NODES[k - 2])
            start = points[-1] + ahead * (points[-1] - points[-2:][0])
            root = equations.solve(start, fit.weights, totals, 1e-3)
            if not root.converged:
                raise ConvergenceError("The regression with the confounder did not converge.")
            points.append(root.theta)
            information = equations.totals(root.theta, fit.weights)[1]
            sensitivities.append(np.linalg.solve(information, fit.unit_root[column]))
            self._equations.append(equations)
        self._solutions = np.array(points[1:])
        self._sensitivities = np.array(sensitivities)
        self._changes = TO_POWERS @ (self._solutions - points[0]) @ fit.unit_root.T
        self._column = column
        self._slopes = TO_POWERS @ (
            self._sensitivities @ usual @ whiten - np.eye(len(usual))[column]
        )
        self._unit = np.linalg.norm(fit.unit_root[column])

    def influence(self, rows: Any) -> Array:
        """Return the covariates' influence on the coefficient at each node, in standard errors."""
        pairs = zip(self._equations, self._solutions, strict=True)
        residuals = self._fitted[rows] - [
            equations.fitted(theta, rows)[0] for equations, theta in pairs
        ]
        return self._sensitivities @ self._fit.columns[:, rows] * residuals / self._unit

    def powers(self, beta: Tensor, errors: Tensor) -> Tensor:
        """Return the polynomial's coefficients after the constant, at a draw."""
        by_beta = xp.dot(beta - self._fit.beta, self._slopes.T)
        return self._changes[:, self._column] + by_beta + xp.dot(errors, self._unit * TO_POWERS.T)

    def change(self, share: float) -> Array:
        """Return ``theta - beta`` at the estimates."""
        return share * xp.polynomial(self._changes, share)
