"""A smooth interpolant that runs on NumPy arrays and on PyTensor variables."""

from math import factorial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from scipy import interpolate

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor


class Curve:
    """A spline through a row of values at each point of a rising grid.

    It is quintic or, if ``monotone``, a cubic that never overshoots the values.
    """

    def __init__(self, grid: Array, values: Any, monotone: bool = False) -> None:
        rows = np.reshape(values, (len(grid), -1))
        degree = 3 if monotone else 5
        if monotone:
            spline = interpolate.PchipInterpolator(grid, rows)
        else:
            spline = interpolate.make_interp_spline(grid, rows, degree)
        self._starts = grid[:-1]
        self._taylor = [spline(grid[:-1], k) / factorial(k) for k in range(degree, -1, -1)]

    def __call__(self, point: Tensor) -> Tensor:
        """Return the values at a point, along a new last axis."""
        piece = (xp.column(point) >= self._starts[1:]).sum(-1)

        def at_piece(table: Array) -> Tensor:
            return (pt.as_tensor(table) if xp.is_symbolic(point) else table)[piece]

        offset = xp.column(point - at_piece(self._starts))
        result = 0.0
        for coefficients in self._taylor:
            result = result * offset + at_piece(coefficients)
        return result
