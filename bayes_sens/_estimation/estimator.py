"""The two things that the engine asks of any way of estimating, and the simplest such way."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.terms import Point
from bayes_sens._estimation.blocks import Block, Solution

STEP = 1e-3  # Of central differences, in standard errors.


class Estimator(ABC):
    """Gives the estimands at a posterior draw, and their estimates at parameter values."""

    cost: int = 1
    """Array elements in one evaluation."""
    point_cost: int = 1
    """Array elements for each estimand in one `point`."""
    informed: Sequence[str] = ()
    """The sensitivity parameters on which the likelihood depends."""

    @property
    @abstractmethod
    def blocks(self) -> tuple[Block, ...]:
        """The factors of the likelihood."""

    @abstractmethod
    def __call__(self, values: Values) -> Tensor:
        """Map identified variables and sensitivity parameters to the estimands, on a last axis."""

    @abstractmethod
    def point(self, eta: Values) -> Point:
        """Estimate at a batch of sensitivity parameter values."""

    @abstractmethod
    def root(self, eta: Values, columns: Sequence[int]) -> Array:
        """Return a root (batch, column, axis) of the covariance of some of those estimates."""


def stepped(blocks: Sequence[Block], solutions: Sequence[Solution]) -> Values:
    """Lay out (batch, step) each block's estimate, and a step either way along each error."""
    rank = sum(solution.root.shape[2] for solution in solutions)
    values: Values = {}
    start = 1
    for block, solution in zip(blocks, solutions, strict=True):
        flat = np.repeat(solution.centre[:, None], 1 + 2 * rank, axis=1)
        steps = STEP * solution.root.swapaxes(1, 2)
        flat[:, start : start + steps.shape[1]] += steps
        flat[:, rank + start : rank + start + steps.shape[1]] -= steps
        values |= block.unpack(flat)
        start += steps.shape[1]
    return values


def differenced(results: Array) -> tuple[Array, Array]:
    """Turn results (batch, step, result) at `stepped` values into estimates and their root."""
    ahead, behind = np.split(results[:, 1:], 2, axis=1)
    return results[:, 0], (ahead - behind).swapaxes(1, 2) / (2 * STEP)


def total_loglik(solutions: Sequence[Solution], count: int) -> Array | None:
    """Add up the blocks' maximised log likelihoods, if any has one."""
    logliks = [solution.loglik for solution in solutions if solution.loglik is not None]
    return np.zeros(count) + sum(logliks) if logliks else None


class DeltaMethod(Estimator):
    """Maximum likelihood for a few identified variables, and any smooth function of them."""

    def __init__(
        self, blocks: Sequence[Block], function: Callable[[Values], Tensor], cost: int = 1
    ) -> None:
        self._blocks = tuple(blocks)
        self._function = function
        self.cost = cost
        self.point_cost = sum(variable.size for block in blocks for variable in block.variables)
        self.informed = [name for block in blocks for name in block.depends_on]

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self._blocks

    def __call__(self, values: Values) -> Tensor:
        return self._function(values)

    def linearise(self, eta: Values, solutions: Sequence[Solution]) -> tuple[Array, Array]:
        """Return the estimates, and a root (batch, estimand, axis) of their covariance."""
        values = stepped(self.blocks, solutions) | {name: v[:, None] for name, v in eta.items()}
        return differenced(self(values))

    def point(self, eta: Values) -> Point:
        solutions = tuple(block.solve(eta) for block in self.blocks)
        estimate, root = self.linearise(eta, solutions)
        loglik = total_loglik(solutions, len(estimate))
        return Point(estimate, np.sqrt(np.vecdot(root, root)), loglik, solutions=solutions)

    def root(self, eta: Values, columns: Sequence[int]) -> Array:
        return self.linearise(eta, [block.solve(eta) for block in self.blocks])[1][:, columns]
