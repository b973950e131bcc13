"""The one solver for a generalised linear model's score equations.

    sum over rows of x * exposure * mean(x theta + offset) = totals.

The usual regression has the weights as ``exposure`` and ``sum(weight * x * y)`` as ``totals``. A
bias changes those two, the design or the mean function. It runs on a batch of NumPy problems, or
on PyTensor variables.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor

type Curve = Callable[[Tensor, Any], tuple[Tensor, Tensor]]
"""Maps the indices and the outcomes of some rows to their means, and the slopes of those."""

EXACT = 1e-10  # A tolerance on the squared length of Newton's step, in standard errors.
STILL = 1e-6  # A step that moves no index further than this ends the search too.
FULL_STEP = 1.6  # The furthest that an undamped step may move an index.
TAIL = 6.0  # An index beyond this is judged by its relative move, or it would stall the rest.
LOST = 100.0  # A step that would move an index this far has no maximum to reach.
ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Root:
    """Where Newton's method stopped, and why."""

    theta: Tensor
    step: Tensor
    """The last step. A long one, at convergence, points to a coefficient that is infinite."""
    converged: Tensor


class ScoreEquations:
    """Score equations on a design (coefficient, row) whose information is well conditioned."""

    def __init__(
        self, columns: Array, curve: Curve, offset: Array, outcome: Array | None = None
    ) -> None:
        self.columns = columns
        self.curve = curve
        self.offset = offset
        self._outcome = outcome
        self._shifted = bool(offset.any())

    def index(self, theta: Tensor, rows: slice = slice(None)) -> Tensor:
        """Return the linear predictor."""
        index = xp.dot(theta, self.columns[:, rows])
        return index + self.offset[rows] if self._shifted else index

    def fitted(self, theta: Tensor, rows: slice = slice(None)) -> tuple[Tensor, Tensor]:
        """Return the means, and their slopes in the index."""
        outcome = None if self._outcome is None else self._outcome[rows]
        return self.curve(self.index(theta, rows), outcome)

    def information(self, weights: Tensor, rows: slice = slice(None)) -> Tensor:
        """Return ``sum(weights * x x')``, with a trace of a ridge so that it can be inverted."""
        columns = self.columns[:, rows]
        size, count = columns.shape
        if xp.is_symbolic(weights) or not _suits_pairs(weights, size**2):
            matrix = (weights[..., None, :] * columns) @ columns.T
        else:
            pairs = self._pairs if count == len(self.offset) else _pairs(columns)
            matrix = xp.dot(weights, pairs.T)[..., _places(size)]
        return matrix * (1 + 1e-13 * np.eye(size)) + 1e-100 * np.eye(size)

    def totals(self, theta: Tensor, exposure: Tensor) -> tuple[Tensor, Tensor]:
        """Return the equations' left side, and its derivative."""
        totals = information = 0.0
        for rows in self._pieces(theta, exposure):
            mean, slope = self.fitted(theta, rows)
            totals = totals + xp.dot(mean * exposure[..., rows], self.columns[:, rows].T)
            information = information + self.information(slope * exposure[..., rows], rows)
        return totals, information

    def solve(
        self,
        start: Tensor,
        exposure: Tensor,
        totals: Tensor,
        tolerance: float = EXACT,
        most: int = 100,
        signed: bool = False,
    ) -> Root:
        """Take damped Newton steps until each problem converges.

        If the exposures are ``signed``, only a maximum counts, and there may be none.
        """
        size = len(self.columns)
        shared = not xp.is_symbolic(exposure) and exposure.ndim == 1

        def advance(state: Tensor, totals: Tensor, own: Tensor = exposure) -> tuple[Tensor, Tensor]:
            theta = state[..., :size]
            fitted, information = self.totals(theta, own)
            step = xp.solve(information, totals - fitted)
            decrement = (step * (totals - fitted)).sum(-1)
            move = self._move(theta, step)
            converged = (abs(decrement) < tolerance) | (move < STILL)
            lost = ~(decrement > 0)
            if signed:
                concave = xp.determinant(information) > 0
                converged = converged & concave
                lost = lost | ~concave | (move > LOST)
            # This damping keeps the likelihood rising, and is about right for a log link.
            long = xp.maximum(move, 1.0)
            share = xp.minimum(xp.log1p(2.5 * long) / long, 1.0)
            parts = [theta + xp.column(share) * step, step, xp.column(1.0 * converged)]
            return xp.concatenate(parts, axis=-1), converged | lost

        state = xp.concatenate([start, 0 * start, 0 * start[..., :1]], axis=-1)
        state = xp.iterate(advance, state, [totals] if shared else [totals, exposure], most)
        return Root(state[..., :size], state[..., size:-1], state[..., -1] > 0.5)

    def _move(self, theta: Tensor, step: Tensor) -> Tensor:
        """Return how far a step moves any index or, where that is little, a quick bound on it."""
        bound = abs(step) @ self._extent
        if xp.is_symbolic(bound):
            return xp.where(bound > FULL_STEP, self._furthest(theta, step), bound)
        if (far := bound > FULL_STEP).any():
            bound[far] = self._furthest(theta[far], step[far])
        return bound

    def _furthest(self, theta: Tensor, step: Tensor) -> Tensor:
        furthest = 0.0
        for rows in self._pieces(theta, step):
            slack = xp.maximum(abs(self.index(theta, rows)), TAIL)
            moves = abs(xp.dot(step, self.columns[:, rows])) / slack
            furthest = xp.maximum(furthest, TAIL * moves.max(-1))
        return furthest

    def _pieces(self, *batches: Tensor) -> list[slice]:
        if xp.is_symbolic(*batches):
            return [slice(None)]
        few = batches[0].size <= 2 * len(self.columns)
        return xp.chunks(len(self.offset), 1, 4 * ROWS_AT_ONCE if few else ROWS_AT_ONCE)

    @cached_property
    def _extent(self) -> Array:
        return np.maximum(self.columns.max(1), -self.columns.min(1))

    @cached_property
    def _pairs(self) -> Array:
        return _pairs(self.columns)


def cross_products(weights: Array, left: Array, right: Array) -> Array:
    """Return ``sum(weights * a b')`` over the rows of two designs (column, row), for a batch."""
    if not _suits_pairs(weights, len(left) * len(right)):
        return (weights[..., None, :] * left) @ right.T
    pairs = (left[:, None] * right).reshape(-1, left.shape[1])
    return xp.split_last(xp.dot(weights, pairs.T), (len(left), len(right)))


def _suits_pairs(weights: Array, entries: int) -> bool:
    """Say whether a batch repays multiplying each pair of columns once, beforehand."""
    count = weights.shape[-1]
    return weights.size > 2 * count and entries * count <= 4e7


def _pairs(columns: Array) -> Array:
    first, second = np.nonzero(np.tri(len(columns)))
    return columns[first] * columns[second]


def _places(size: int) -> Array:
    """Return where each entry of a symmetric matrix stands among `_pairs`."""
    order = np.arange(size)
    row = np.maximum.outer(order, order)
    return row * (row + 1) // 2 + np.minimum.outer(order, order)
