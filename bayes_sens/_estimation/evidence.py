"""What a fitted regression says about ``beta`` in the PyMC model.

By default the estimates have Student's distribution about the truth, with their sandwich
covariance (Müller 2013). Under classical errors the model has the regression's own likelihood.
"""

from abc import abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
from scipy import linalg

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.errors import check_size
from bayes_sens._estimation.blocks import Block, Solution, Variable, standard_errors, weak_variable
from bayes_sens._estimation.normal_theory import LeastSquares
from bayes_sens._estimation.regression import Regression
from bayes_sens._estimation.responses import Binomial
from bayes_sens._priors.priors import WeakCauchy

MOST_OBSERVED_CELLS = 50_000  # A larger linear model enters PyMC as sufficient statistics.
MOST_POINTWISE_VALUES = 100_000_000
PRIOR_ROWS = 1.5  # The information in a logistic model's default prior, in average rows.

type Observed = dict[str, tuple[tuple[str, ...], Array]]


class Evidence(Block):
    """The variables ``beta`` and, in a linear model, ``log_sigma``.

    ``only`` keeps one coefficient and integrates the others out.

    Attributes
    ----------
    centre, root, whitener : array
        The estimates laid end to end, a root of their covariance, and its inverse.
    """

    root: Array
    whitener: Array

    def __init__(self, fit: Regression, only: int | None) -> None:
        self.fit = fit
        self.only = only
        self._kept = slice(None) if only is None else slice(only, only + 1)
        self.coords = {"beta_term": fit.sample.names[self._kept]}
        self.centre = np.append(fit.beta[self._kept], [np.log(fit.sigma)] * fit.linear)
        self.cost = len(self.centre)
        self._name = "outcome" if fit.linear else "beta_data"
        # Maps the errors of `_scores` to those of the variables.
        self._scale = np.eye(len(self.centre))
        size = len(self.coords["beta_term"])
        self._scale[:size, :size] = fit.unit_root if only is None else self._length

    @abstractmethod
    def influence(self, rows: Any) -> Array:
        """Return the influence on `errors`."""

    def errors(self, values: Values) -> Tensor:
        """Return the variables' distances from their estimates, as uncorrelated unit errors."""
        return xp.dot(self.pack(values) - self.centre, self.whitener.T)

    def solve(self, eta: Values) -> Solution:
        return Solution(self.centre[None], self.root[None], self._loglik)

    def observed(self) -> Observed:
        if not self._by_row:
            return {}
        outcome = self._outcome if self.fit.linear else (self._counts * self._outcome).astype(int)
        return {self._name: ((f"{self._name}_dim_0",), outcome)}

    def pointwise(self, values: Values) -> dict[str, Array] | None:
        """Return the regression's own log likelihood, if its rows can be left out singly."""
        if not self._by_row:
            return {}
        index = self._index(values)
        log_sigma = xp.column(values.get("log_sigma", 0.0))
        by_row = self.fit.sample.response.log_density(self._outcome, index, log_sigma)
        if not self.fit.linear:
            return {self._name: by_row * self._counts}
        size = log_sigma.size * self.fit.people
        check_size("log likelihood values", size, MOST_POINTWISE_VALUES, "Use fewer draws.")
        return {self._name: np.repeat(by_row, self._counts.astype(int), axis=-1)}

    def replicate(self, rng: np.random.Generator, values: Values) -> dict[str, Array] | None:
        response = self.fit.sample.response
        index = self._index(values)
        if isinstance(response, Binomial):
            return {self._name: rng.binomial(self._counts.astype(int), response.mean(index))}
        if self.fit.linear:
            return {self._name: response.draw(rng, index, xp.column(np.exp(values["log_sigma"])))}
        return {self._name: response.draw(rng, index + np.log(self._counts))}

    @property
    def _by_row(self) -> bool:
        return self.fit.sampling.independent and self.only is None

    @cached_property
    def _rows(self) -> Any:
        seen = self.fit.sample.seen
        return slice(None) if seen.all() else np.flatnonzero(seen)

    @property
    def _outcome(self) -> Array:
        return self.fit.sample.y[self._rows]

    @property
    def _counts(self) -> Array:
        return self.fit.sampling.counts[self._rows]

    @cached_property
    def _design(self) -> Array:
        return np.ascontiguousarray(self.fit.sample.matrix[self._rows].T)

    def _index(self, values: Values, part: slice = slice(None)) -> Tensor:
        index = xp.dot(values["beta"], self._design[:, part])
        offset = self.fit.sample.offset[self._rows][part]
        return index + offset if offset.any() else index

    @cached_property
    def _loglik(self) -> Array | None:
        fit = self.fit
        if not fit.sampling.independent:
            return None
        if fit.linear:
            variance = fit.sigma**2 * fit.residual_dof / fit.people
            return np.array([-fit.people / 2 * (np.log(2 * np.pi * variance) + 1)])
        beta = fit.beta if fit.separation is None else fit.separation.limit
        index = self._index({"beta": beta[None]})
        return fit.sample.response.log_density(self._outcome, index) @ self._counts

    @property
    def _length(self) -> float:
        return float(np.linalg.norm(self.fit.unit_root[self._kept]))

    def _reduced(self, whitened: Array) -> Array:
        """Keep of whitened coefficients (first axis) the direction of ``only``."""
        if self.only is None:
            return whitened
        return self.fit.unit_root[self._kept] / self._length @ whitened

    def _scores(self, rows: Any) -> Array:
        scores = self._reduced(self.fit.scores(rows))
        return np.vstack([scores, self.fit.sigma_influence(rows)]) if self.fit.linear else scores

    @cached_property
    def _sandwich_root(self) -> Array:
        """The lower triangular root of the covariance of `_scores`."""
        covariance = self.fit.sampling.covariance(self._scores)
        unseen = self._reduced(self._reduced(self.fit.unseen).T)
        covariance[: len(unseen), : len(unseen)] += unseen
        if self.fit.linear:
            covariance[-1, -1] += 1e-8 / self.fit.people
        return np.linalg.cholesky(covariance * (1 + 1e-12 * np.eye(len(covariance))))

    def _weak_variables(self) -> tuple[Variable, ...]:
        size = len(self.coords["beta_term"])
        se = standard_errors(self.root[:size])
        beta = weak_variable("beta", self.centre[:size], se, self.fit.people, "beta_term")
        if not self.fit.linear:
            return (beta,)
        return beta, weak_variable("log_sigma", self.centre[-1], 1.0, 1.0)


class Sandwich(Evidence):
    """Independent Student errors along the axes of a triangular root of the covariance.

    The first axis is the ``main`` coefficient, whose posterior is then its confidence distribution.
    Each later one is a coefficient given those before, with its own degrees of freedom.
    """

    conjugate = True

    def __init__(self, fit: Regression, main: int | None = None, only: int | None = None) -> None:
        super().__init__(fit, only)
        size = len(self.coords["beta_term"])
        whitened = np.eye(size) if fit.sampling.classical else self._sandwich_root
        root = self._scale @ whitened
        # The intercept comes last, so that the covariates' origins do not matter.
        order = sorted(range(size), key=lambda j: (j != main, -j))
        rotation, triangle = np.linalg.qr(root[[*order, *range(size, len(root))]].T)
        rotation *= np.sign(triangle.diagonal())
        self.root = root @ rotation
        self._standardise = np.linalg.solve(whitened.T, rotation).T
        self.whitener = linalg.solve_triangular(self._scale, self._standardise.T, trans=1).T
        self.variables = self._weak_variables()

    @cached_property
    def dof(self) -> Array:
        """The degrees of freedom along each axis."""
        fit = self.fit
        size = len(self.coords["beta_term"])
        dof = np.full(len(self.centre), max(min(fit.sampling.dof(), fit.residual_dof), 1))
        if not fit.evenly_spread:
            contrasts = np.zeros((size, len(fit.beta)))
            contrasts[:, self._kept] = self.whitener[:size, :size]
            dof[:size] = fit.dof(contrasts)
        return dof

    def influence(self, rows: Any) -> Array:
        return self._standardise @ self._scores(rows)

    def log_likelihood(self, values: Values) -> Tensor:
        return xp.log1p(self.errors(values) ** 2 / self.dof) @ (-(self.dof + 1) / 2)

    def observed(self) -> Observed:
        return super().observed() or {"beta_error": (("beta_error_dim_0",), 0 * self.centre)}

    def observe(self, values: Values) -> None:
        pm.StudentT("beta_error", self.dof, mu=self.errors(values), observed=0 * self.centre)

    def draw_reference(self, rng: np.random.Generator, count: int) -> tuple[Values, Array]:
        errors = rng.standard_t(self.dof, (count, len(self.dof)))
        return self.unpack(self.centre + errors @ self.root.T), np.zeros(count)


class ModelBased(Evidence):
    """The regression's own likelihood."""

    def __init__(self, fit: Regression, only: int | None = None) -> None:
        super().__init__(fit, only)
        spreads = np.full(len(self.centre), fit.sigma)
        if fit.linear:
            spreads[-1] = (2 * fit.residual_dof) ** -0.5
        self.root = self._scale * spreads
        self.whitener = linalg.solve_triangular(self.root, np.eye(len(spreads)))
        self.variables = self._weak_variables()

    def influence(self, rows: Any) -> Array:
        return self._standardise @ self._scores(rows)

    @cached_property
    def _standardise(self) -> Array:
        """The symmetric root, which pairs each score with its own whitened coefficient."""
        axes, sizes, _ = np.linalg.svd(self._sandwich_root)
        return axes / sizes @ axes.T


class NormalErrors(ModelBased):
    """A linear model's likelihood, at a cost that does not depend on the number of rows."""

    conjugate = True

    def __init__(self, fit: Regression, only: int | None = None) -> None:
        super().__init__(fit, only)
        factor = self.whitener[:-1, :-1] * fit.sigma
        names = self.coords["beta_term"]
        self._summary = LeastSquares(names, self.centre[:-1], factor, fit.sigma, fit.residual_dof)
        small = fit.sample.matrix.size <= MOST_OBSERVED_CELLS
        self._observes_rows = self._by_row and small and (self._counts == 1).all()

    def log_likelihood(self, values: Values) -> Tensor:
        return self._summary.log_likelihood(values)

    def draw_reference(self, rng: np.random.Generator, count: int) -> tuple[Values, Array]:
        return self._summary.draw_reference(rng, count)

    def observed(self) -> Observed:
        return super().observed() | ({} if self._observes_rows else self._summary.observed())

    def observe(self, values: Values) -> None:
        if self._observes_rows:
            sigma = xp.exp(values["log_sigma"])
            pm.Normal(self._name, self._index(values), sigma, observed=self._outcome)
        else:
            self._summary.observe(values)


class DiscreteOutcomes(ModelBased):
    """A logistic or Poisson model's likelihood."""

    def __init__(self, fit: Regression) -> None:
        super().__init__(fit)
        self.cost = len(self._outcome)
        if isinstance(fit.sample.response, Binomial):
            self.variables = (Variable("beta", self._shrinking_prior(), "beta_term"),)

    def _shrinking_prior(self) -> WeakCauchy:
        """Return a prior like Zellner and Siow's, centred on a regression with no slopes.

        A flat prior would double the estimates' bias away from zero, and this one about cancels
        it. Its shape is that of the information, which a row far out in a tail does not enter.
        """
        fit = self.fit
        share = (fit.weights @ fit.outcome + 0.5) / (fit.people + 1)
        information = fit.weights @ fit.variances
        level = fit.columns @ (fit.weights * fit.variances) / np.sqrt(information)
        constant = fit.unit_root @ level * np.sqrt(information)
        constant[np.abs(constant) * np.abs(fit.sample.matrix).max(0) < 1e-7] = 0
        # The centre comes from the data, so the prior must add no information about the level.
        factor = (np.eye(len(level)) - 0.9 * np.outer(level, level)) @ self.whitener
        centre = (xp.logit(share) - fit.sampling.shares @ fit.sample.offset) * constant
        return WeakCauchy(centre, np.sqrt(PRIOR_ROWS * share * (1 - share) / information) * factor)

    def solve(self, eta: Values) -> Solution:
        return Solution(self.centre[None], self.root[None], self._loglik, drift=self._drift)

    @cached_property
    def _drift(self) -> Array | None:
        """Half the first-order bias (Cordeiro and McCullagh 1991), which the prior takes back."""
        fit = self.fit
        if not isinstance(fit.sample.response, Binomial):
            return None
        skew = fit.weights * fit.variances * (0.5 - xp.expit(fit.index))
        return (fit.columns @ (skew * (fit.columns**2).sum(0)))[None] / 2

    def log_likelihood(self, values: Values) -> Tensor:
        density = self.fit.sample.response.log_density
        whole = xp.is_symbolic(values["beta"])
        outcome = self._outcome
        counts = self._counts
        return sum(
            density(outcome[part], self._index(values, part)) @ counts[part]
            for part in ([slice(None)] if whole else xp.chunks(self.cost, 1, 8192))
        )

    def observe(self, values: Values) -> None:
        index = self._index(values)
        events = self.observed()[self._name][1]
        if isinstance(self.fit.sample.response, Binomial):
            pm.Binomial(self._name, self._counts.astype(int), logit_p=index, observed=events)
        else:
            pm.Poisson(self._name, self._counts * xp.exp(index), observed=events)


def evidence(fit: Regression, main: int | None = None, only: int | None = None) -> Evidence:
    """Return the block that the sample's kind of errors asks for."""
    if not fit.sampling.classical or fit.separation is not None:
        return Sandwich(fit, main, only)
    return NormalErrors(fit, only) if fit.linear else DiscreteOutcomes(fit)
