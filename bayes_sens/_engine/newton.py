"""Newton's method, run on a batch of small problems at once."""

from collections.abc import Callable
from functools import cache
from itertools import combinations

import numpy as np

from bayes_sens._engine.arrays import Array

type Objective = Callable[[Array, Array], Array]
"""Maps points (problem, trial, coordinate) and the problems' numbers to (problem, trial)."""
type Derivatives = Callable[[Array, Array], tuple[Array, Array, Array]]
"""Maps points (problem, coordinate) and the problems' numbers to value, gradient and Hessian."""


@cache
def stencil(size: int, step: float) -> tuple[Array, Array, Array]:
    """Return central-difference offsets, and the weights that give gradient and Hessian."""
    axes, pairs = np.eye(size), list(combinations(range(size), 2))
    forward = np.array([*axes, *(axes[i] + axes[j] for i, j in pairs)])
    count = len(forward)
    offsets = np.vstack([np.zeros(size), forward, -forward])
    plus, minus = np.eye(count, len(offsets), 1), np.eye(count, len(offsets), 1 + count)
    second = plus + minus - 2 * np.eye(1, len(offsets))
    hessian = np.zeros((size, size, len(offsets)))
    hessian[range(size), range(size)] = second[:size]
    for row, (i, j) in enumerate(pairs, size):
        hessian[i, j] = hessian[j, i] = (second[row] - second[i] - second[j]) / 2
    return step * offsets, (plus - minus)[:size] / (2 * step), hessian / step**2


def differentiate(objective: Objective, step: float = 1e-4) -> Derivatives:
    """Differentiate an objective whose coordinates are of about unit scale."""

    def derivatives(x: Array, problems: Array) -> tuple[Array, Array, Array]:
        offsets, gradient, hessian = stencil(x.shape[1], step)
        values = objective(x[:, None] + offsets, problems)
        change = values - values[:, :1]
        return values[:, 0], change @ gradient.T, np.tensordot(change, hessian, (1, 2))

    return derivatives


def differentiate_finely(objective: Objective, step: float = 4e-4) -> Derivatives:
    """Cancel the leading error of `differentiate`, at twice its cost (Richardson)."""
    fine, coarse = differentiate(objective, step), differentiate(objective, 2 * step)

    def derivatives(x: Array, problems: Array) -> tuple[Array, Array, Array]:
        value, gradient, hessian = fine(x, problems)
        _, rough_gradient, rough_hessian = coarse(x, problems)
        return value, (4 * gradient - rough_gradient) / 3, (4 * hessian - rough_hessian) / 3

    return derivatives


def maximise(
    objective: Objective,
    start: Array,
    derivatives: Derivatives | None = None,
    *,
    tolerance: float = 1e-10,
    radius: float = 2.0,
    most: int = 200,
) -> tuple[Array, Array, Array]:
    """Climb from each row of ``start``; return the points, their values and their Hessians.

    Curvature of the wrong sign is flipped, so saddles repel. A problem stops when the gain that
    Newton's step predicts is under ``tolerance``, or when no step gains.
    """
    derivatives = derivatives or differentiate(objective)
    x, active = np.array(start, dtype=float), np.arange(len(start))
    values, hessians = np.empty(len(x)), np.empty((*x.shape, x.shape[1]))
    radii = np.full(len(x), radius)
    with np.errstate(all="ignore"):
        for _ in range(most):
            value, gradient, hessian = derivatives(x[active], active)
            gradient, hessian = (np.nan_to_num(a, posinf=0, neginf=0) for a in (gradient, hessian))
            values[active], hessians[active] = np.where(np.isnan(value), -np.inf, value), hessian
            curvature, axes = np.linalg.eigh(-hessian)
            slope = np.einsum("bij,bi->bj", axes, gradient)
            limit = radii[active, None]
            move = np.clip(slope / np.maximum(np.abs(curvature), 1e-12), -limit, limit)
            step = np.einsum("bij,bj->bi", axes, move)
            climbing = (move * slope).sum(1) > tolerance
            # The last, tiny step is taken unchecked: rounding would hide its gain.
            polish = ~climbing & (np.abs(step).max(1) < 1e-3)
            x[active[polish]] += step[polish]
            radii[active] *= np.where(np.abs(move).max(1) >= limit[:, 0], 1.5, 1.0)
            active = _backtrack(objective, x, values, radii, active[climbing], step[climbing])
            if not len(active):
                break
    return x, values, hessians


def _backtrack(
    objective: Objective, x: Array, values: Array, radii: Array, active: Array, step: Array
) -> Array:
    """Shorten each step until it gains, updating in place. Return the problems that moved."""
    waiting = np.ones(len(active), dtype=bool)
    for _ in range(12):
        if not waiting.any():
            break
        rows = active[waiting]
        trial = x[rows] + step[waiting]
        value = objective(trial[:, None], rows)[:, 0]
        gains = value > values[rows]
        x[rows[gains]], values[rows[gains]] = trial[gains], value[gains]
        waiting[waiting] = ~gains
        step[waiting] /= 3
        radii[active[waiting]] = 2 * np.abs(step[waiting]).max(1, initial=0)
    return active[~waiting]


def covariance_root(information: Array, floor: float = 1e-10) -> Array:
    """Return a root of the inverse information. A flat direction gets variance ``1 / floor``."""
    curvature, axes = np.linalg.eigh(information)
    return axes / np.sqrt(np.maximum(np.abs(curvature), floor))[..., None, :]


def matrix_root(covariance: Array, tolerance: float = 1e-12) -> Array:
    """Return ``L`` with ``L @ L.T`` equal to a covariance of any rank and any mix of scales."""
    sd = np.sqrt(np.maximum(np.diag(covariance), 0))
    unit = np.where(sd > 0, sd, 1.0)
    variance, axes = np.linalg.eigh(covariance / np.outer(unit, unit))
    kept = variance > tolerance * variance.max(initial=0)
    # Fixing each axis's sign keeps seeded draws the same under rounding noise.
    signs = np.where(np.sqrt(np.arange(1, len(sd) + 1)) @ axes < 0, -1.0, 1.0)
    return sd[:, None] * (signs * axes)[:, kept] * np.sqrt(variance[kept])
