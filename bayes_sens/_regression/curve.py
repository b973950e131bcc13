"""A smooth interpolant that runs on NumPy arrays and on PyTensor variables."""

from math import factorial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from scipy import interpolate

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Tensor

DEGREE = 5


class Curve:
    """A quintic spline through a row of values at each point of a rising grid."""

    def __init__(self, grid: Array, values: Any) -> None:
        spline = interpolate.make_interp_spline(grid, np.reshape(values, (len(grid), -1)), DEGREE)
        self._starts = grid[:-1]
        self._taylor = [spline(grid[:-1], k) / factorial(k) for k in range(DEGREE, -1, -1)]

    def __call__(self, point: Tensor) -> Tensor:
        """Return the values at a point, along a new last axis."""
        piece = (xp.column(point) >= self._starts[1:]).sum(-1)

        def at_piece(table: Array) -> Tensor:
            return (pt.as_tensor(table) if xp.is_symbolic(point) else table)[piece]

        offset, result = xp.column(point - at_piece(self._starts)), 0.0
        for coefficients in self._taylor:
            result = result * offset + at_piece(coefficients)
        return result
