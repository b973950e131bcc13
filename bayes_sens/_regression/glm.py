"""Logistic and probit regression."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pymc as pm

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Tensor, Values
from bayes_sens._engine.averages.clusters import ClusteredEstimates, Leverage, cluster_totals
from bayes_sens._engine.blocks import Solution
from bayes_sens._engine.priors import WeakCauchy
from bayes_sens._errors import InputError, listing
from bayes_sens._regression.rows import RowLikelihood, Rows, Slopes, Unknown

PRIOR_ROWS = 1.5  # The information in the default prior's scale matrix, in average rows.


def logit_density(index: Tensor, outcome: Tensor) -> Tensor:
    """Return the log likelihood of a 0 or 1 at given log odds."""
    return -xp.softplus((1 - 2 * outcome) * index)


def logit_slopes(index: Array, outcome: Array) -> Slopes:
    """Return `logit_density` and its derivatives."""
    sign = 2 * outcome - 1
    other = xp.expit(-sign * index)
    return logit_density(index, outcome), [sign * other], [[-other * (1 - other)]]


def probit_density(index: Tensor, outcome: Tensor) -> Tensor:
    """Return the log likelihood of a 0 or 1 at a given probit."""
    return xp.log_ndtr((2 * outcome - 1) * index)


def probit_slopes(index: Array, outcome: Array) -> Slopes:
    """Return `probit_density` and its derivatives."""
    sign = 2 * outcome - 1
    signed = sign * index
    value = xp.log_ndtr(signed)
    ratio = np.exp(xp.log_normal(signed) - value)
    return value, [sign * ratio], [[-ratio * (signed + ratio)]]


LINKS = {"logit": (logit_density, logit_slopes), "probit": (probit_density, probit_slopes)}


class BinaryRegression(RowLikelihood):
    """The regression of a 0/1 outcome on a design of full rank, with frequency weights.

    Its one variable is ``name``, along the dimension ``<name>_term``. Perfect separation is an
    error that mentions ``what``; with ``what=None`` it is only recorded in ``runaway``.
    """

    def __init__(
        self,
        name: str,
        design: Array,
        labels: Sequence[str],
        outcome: Array,
        weights: Array,
        link: str = "logit",
        what: str | None = "the outcome",
    ) -> None:
        self.name, self.link = name, link
        self.design, self.outcome, self.weights = design, outcome, weights
        density, slopes = LINKS[link]
        rows = Rows(f"{name}_data", density, [(name, design)], [outcome], weights, slopes)
        super().__init__([Unknown(name, labels)], [rows])
        if self.runaway and what is not None:
            raise InputError(
                f"Perfect separation: {what} is predicted without error by "
                f"{listing(self.runaway)}, so a coefficient is infinite. Drop or merge such terms."
            )
        if link == "logit" and not self.runaway:
            self.variables = (replace(self.variables[0], prior=self._shrinking_prior()),)

    def _shrinking_prior(self) -> WeakCauchy:
        """Return a prior like Zellner and Siow's, centred on a regression with no slopes.

        A flat prior would double the estimates' bias away from zero. This one about cancels it.
        """
        share = (self.weights @ self.outcome + 0.5) / (self.total + 1)
        level = self._basis.T @ (self.weights @ self.design) / self.total  # A whitened constant.
        constant = self._basis @ level
        constant[np.abs(constant) * np.abs(self.design).max(0) < 1e-7] = 0
        # The centre comes from the data, so the prior must add no information about the level.
        factor = (np.eye(len(level)) - 0.9 * np.outer(level, level)) @ np.linalg.inv(self._basis)
        information = PRIOR_ROWS * share * (1 - share)
        return WeakCauchy(xp.logit(share) * constant, np.sqrt(information) * factor)

    def solve(self, eta: Values) -> Solution:
        """Return the fit. A standard error grows with its estimate, which absorbs half the bias."""
        return replace(self.fitted, bias=self.bias[None] / 2)

    @cached_property
    def bias(self) -> Array:
        """The first-order bias along the covariance's root (Cordeiro and McCullagh 1991)."""
        bias = np.zeros(self.design.shape[1])
        for rows in self.parts[0].pieces():
            whitened = self.design[rows] @ self.fitted.root[0]
            index = self.design[rows] @ self.coefficients
            if self.link == "logit":
                chance = xp.expit(index)
                pull = chance * (1 - chance) * (chance - 0.5)
            else:
                pull = xp.mills(index) * xp.mills(-index) * index / 2
            bias += (self.weights[rows] * pull * np.vecdot(whitened, whitened)) @ whitened
        return bias

    def leverage(self, clusters: Array) -> Leverage:
        """Describe how clusters of the rows bear on a logistic fit."""
        chance = xp.expit(self.design @ self.coefficients).clip(1e-12, 1 - 1e-12)
        sd = np.sqrt(chance * (1 - chance))
        scaled = self.design * sd[:, None], (self.outcome - chance) / sd
        return Leverage(*scaled, self.fitted.root[0], self.weights, clusters)

    def clustered(self, clusters: Array, main: Array | None = None) -> ClusteredEstimates:
        """Return the same variables with a cluster-robust covariance."""
        totals = cluster_totals(self.influence, self.weights, clusters, self.design.shape[1])
        return ClusteredEstimates(self, totals, self.leverage(clusters), main)

    @property
    def coefficients(self) -> Array:
        """The maximum-likelihood estimates."""
        return self.fitted.centre[0]

    def observed(self) -> dict[str, tuple[tuple[str, ...], Array]]:
        """Return each row's number of events."""
        name = self.parts[0].name
        return {name: ((f"{name}_dim_0",), (self.weights * self.outcome).astype(int))}

    def observe(self, values: Values) -> None:
        """Observe each row's number of events."""
        index = xp.dot(values[self.name], self.design.T)
        if self.link == "probit":
            index = xp.log_ndtr(index) - xp.log_ndtr(-index)
        ((name, (_, events)),) = self.observed().items()
        pm.Binomial(name, self.weights.astype(int), logit_p=index, observed=events)
