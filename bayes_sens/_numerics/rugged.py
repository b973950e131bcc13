"""Further points to try where estimates jump across two axes of a search.

With few rows, the likelihood's highest mode often changes as its parameters move. The estimates
then jump, and have ridges too narrow for a grid. Most rise towards the rim of the allowed values.
"""

from collections.abc import Callable
from itertools import product

import numpy as np

from bayes_sens._core.arrays import Array

FEW_ROWS = 150
SPACING = 1 / 16
SIDE = np.union1d(np.arange(17) * SPACING, [0.01, 0.03, 0.97, 0.99])  # Finest in the corners.
FINE = np.union1d(SIDE, np.arange(65) / 64)
LEADERS = 4
JUMP = 4  # A rise between neighbours, as a multiple of the typical one.


def rim(allowed: Callable[[Array], Array]) -> Array:
    """Return points on the unit square's sides, and more finely beside what is not allowed."""
    sides = _border(allowed, SIDE, beyond=False)
    return np.vstack([sides[(sides % 1 == 0).any(1)], _border(allowed, FINE, beyond=True)])


def _border(allowed: Callable[[Array], Array], side: Array, beyond: bool) -> Array:
    """Return a grid's allowed points beside any that is not. ``beyond`` allows those off it."""
    grid = np.stack(np.meshgrid(side, side), axis=-1)
    inside = np.broadcast_to(allowed(grid.reshape(-1, 2)), len(side) ** 2).reshape(grid.shape[:2])
    padded = np.pad(inside, 1, constant_values=beyond)
    surrounded = padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
    return grid[inside & ~surrounded]


def closer_look(points: Array, values: Array, axes: Array) -> Array:
    """Return points at which a function with jumps may beat its ``values``; none if it is smooth.

    They lie around its best points, and across the jumps that promise most. A jump promises its
    higher value plus its rise, as in Lipschitz optimisation. Only the marked ``axes`` move.
    """
    ranked = np.argsort(-values)[: np.isfinite(values).sum()]
    rows = ranked[_first_of_each(points[ranked][:, axes])]
    points = points[rows]
    values = values[rows]
    if not len(rows):
        return points
    offsets = (points - points[:, None]) * axes
    near = np.abs(offsets).max(-1) <= SPACING
    lowest = np.where(near, values, np.inf).argmin(1)
    rise = values - values[lowest]
    jumps = np.flatnonzero(rise > JUMP * np.median(rise))
    if not len(jumps):
        return points[:0]
    jumps = jumps[values[jumps] + rise[jumps] > values[0]]
    jumps = jumps[np.argsort(-(values + rise)[jumps])[:LEADERS]]
    shares = np.linspace(0, 1, 9)[1:-1, None, None]
    across = points[jumps] + shares * offsets[jumps, lowest[jumps]]

    best = points[_first_of_each((points[:, axes] / SPACING).round())[:LEADERS]]
    directions = np.array(list(product(*([-1, 0, 1] if moved else [0] for moved in axes))))
    around = np.clip(best[:, None] + directions * SPACING / 3, 0, 1)
    return np.vstack([*across, *around])


def _first_of_each(table: Array) -> Array:
    """Return the place at which each distinct row first appears, in order."""
    return np.sort(np.unique(table, axis=0, return_index=True)[1])
