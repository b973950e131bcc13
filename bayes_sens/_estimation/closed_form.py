"""Estimands that are formulas in a few statistics.

Each estimand is ``formula(its own statistics, eta)``. The statistics' covariance comes once from
their influence functions, so a standard error costs a few evaluations of the formula, however many
rows and coefficients there are.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.terms import Point
from bayes_sens._estimation.blocks import Block
from bayes_sens._estimation.estimator import STEP, Estimator, differenced, stepped, total_loglik

type Formula = Callable[[Values, Values], Tensor]
"""Maps statistics and sensitivity parameters to the estimands, element by element."""


class ClosedForm(Estimator):
    """An estimator that solves no equations once its statistics are known.

    Parameters
    ----------
    blocks : sequence of Block
        None may depend on a sensitivity parameter.
    statistics : callable
        Maps the blocks' variables to named arrays. The last axis of each runs over the estimands,
        or has length one if they share it.
    formula : callable
        Gives the estimands. The parameters that it receives have a last axis of length one.
    parameters : sequence of str
        The names of the parameters.
    gradient : callable, optional
        For a formula that is linear in the statistics, maps a batch of parameters to its weights
        (batch, statistic).
    """

    def __init__(
        self,
        blocks: Sequence[Block],
        statistics: Callable[[Values], Values],
        formula: Formula,
        parameters: Sequence[str],
        gradient: Callable[[Values], Array] | None = None,
    ) -> None:
        self._blocks = tuple(blocks)
        self.statistics = statistics
        self.formula = formula
        self._parameters = parameters
        self._gradient = gradient
        self._solutions = [block.solve({}) for block in blocks]
        self.estimates: Values = {}
        self.roots: Values = {}
        for name, results in statistics(stepped(blocks, self._solutions)).items():
            estimate, root = differenced(results)
            self.estimates[name] = estimate[0]
            self.roots[name] = root[0]
        self.cost = sum(len(estimate) for estimate in self.estimates.values())
        self.point_cost = 4 * len(self.estimates)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self._blocks

    def __call__(self, values: Values) -> Tensor:
        eta = {name: xp.column(values[name]) for name in self._parameters}
        return self.formula(self.statistics(values), eta)

    def point(self, eta: Values, formula: Formula | None = None) -> Point:
        """Estimate the estimands, or another formula in the same statistics."""
        estimate, gradient = self._linearise(eta, formula)
        # One product for each estimand: (estimand, batch, statistic).
        variance = np.vecdot(gradient @ self._covariance, gradient).T[:, : estimate.shape[1]]
        loglik = total_loglik(self._solutions, len(estimate))
        return Point(estimate, np.sqrt(np.maximum(variance, 0)), loglik)

    def root(self, eta: Values, columns: Sequence[int]) -> Array:
        gradient = self._linearise(eta, None)[1]
        whole = np.broadcast_to(gradient, (len(self._root), *gradient.shape[1:]))
        return (whole[columns] @ self._root[columns]).swapaxes(0, 1)

    def _linearise(self, eta: Values, formula: Formula | None) -> tuple[Array, Array]:
        """Return the estimates, and their gradient (estimand, batch, statistic)."""
        if self._gradient is not None and formula is None:
            given = {name: v[:, None] for name, v in eta.items()}
            return self.formula(self.estimates, given), self._gradient(eta)[None]
        given = {name: v[:, None, None] for name, v in eta.items()}
        with np.errstate(all="ignore"):
            estimate, slopes = differenced((formula or self.formula)(self._stepped, given))
        return estimate, (slopes / self._steps).swapaxes(0, 1)

    @cached_property
    def _root(self) -> Array:
        """Each estimand's statistics' errors: (estimand, statistic, axis)."""
        return np.stack(np.broadcast_arrays(*self.roots.values()), axis=1)

    @cached_property
    def _covariance(self) -> Array:
        return self._root @ self._root.swapaxes(1, 2)

    @cached_property
    def _steps(self) -> Array:
        sd = np.sqrt(np.einsum("ess->es", self._covariance))
        return np.where(sd > 0, sd, 1.0)

    @cached_property
    def _stepped(self) -> Values:
        """The statistics (step, estimand), with each moved either way in turn."""
        count = len(self.estimates)
        signs = np.vstack([np.zeros(count), np.eye(count), -np.eye(count)])
        return {
            name: estimate + STEP * np.outer(signs[:, k], self._steps[: len(estimate), k])
            for k, (name, estimate) in enumerate(self.estimates.items())
        }
