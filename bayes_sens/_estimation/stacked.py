"""Stacked estimating equations in several linear indices (Stefanski and Boos 2002).

Block ``k`` has a design ``x_k``, an index ``x_k theta_k``, and the equations

    sum(weight * x_k * residual_k(every index)) = 0.

Only the residuals are written by hand. They are differentiated in the few indices, not in the many
coefficients.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import ConvergenceError

type Residuals = Callable[..., Sequence[Array]]
"""Maps each block's index to each block's residual, for all rows."""

STEP = 1e-7


class Stacked:
    """Equations on designs (coefficient, row) whose indices are of about unit size."""

    def __init__(self, designs: Sequence[Array], weights: Array, residuals: Residuals) -> None:
        self._designs = designs
        self._weights = weights
        self._residuals = residuals
        self._cuts = np.cumsum([len(design) for design in designs])[:-1]

    def solve(self, start: Sequence[Array], what: str) -> list[Array]:
        """Return each block's coefficients, by Newton's method."""
        theta = list(start)
        for _ in range(60):
            residuals, slopes = self._linearise(theta)
            pairs = zip(self._designs, residuals, strict=True)
            score = np.concatenate([design @ (self._weights * own) for design, own in pairs])
            steps = np.split(np.linalg.solve(slopes, -score), self._cuts)
            move = max(np.abs(index).max() for index in self._indices(steps))
            theta = [own + step / max(move, 1) for own, step in zip(theta, steps, strict=True)]
            if move < 1e-4:
                return theta
        raise ConvergenceError(f"{what} did not converge. Give it fewer terms.")

    def influence(self, theta: Sequence[Array], blocks: int) -> Callable[[Any], Array]:
        """Return the influence on the coefficients of the first few blocks."""
        residuals, slopes = self._linearise(theta)
        wanted = sum(len(design) for design in self._designs[:blocks])
        maps = np.split(-np.linalg.inv(slopes)[:wanted], self._cuts, axis=1)
        return partial(_influence, list(zip(maps, self._designs, residuals, strict=True)))

    def _indices(self, theta: Sequence[Array]) -> list[Array]:
        return [own @ design for own, design in zip(theta, self._designs, strict=True)]

    def _linearise(self, theta: Sequence[Array]) -> tuple[Sequence[Array], Array]:
        indices = self._indices(theta)
        residuals = self._residuals(*indices)
        columns = []
        for k, right in enumerate(self._designs):
            moved = self._residuals(*indices[:k], indices[k] + STEP, *indices[k + 1 :])
            changes = [
                (new - old) * self._weights for new, old in zip(moved, residuals, strict=True)
            ]
            columns.append(
                np.vstack(
                    [
                        left * change @ right.T
                        if change.any()
                        else np.zeros((len(left), len(right)))
                        for left, change in zip(self._designs, changes, strict=True)
                    ]
                )
            )
        return residuals, np.hstack(columns) / STEP


def _influence(parts: list[tuple[Array, Array, Array]], rows: Any) -> Array:
    return np.sum([inverse @ (x[:, rows] * own[rows]) for inverse, x, own in parts], axis=0)
