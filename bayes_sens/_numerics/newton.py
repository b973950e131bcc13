"""Newton's method, run on a batch of small problems at once."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import ConvergenceError

type Objective = Callable[[Array, Array], Array]
"""Maps points (problem, trial, coordinate) and the problems' numbers to (problem, trial)."""
type Derivatives = Callable[[Array, Array], tuple[Array, Array, Array]]
"""Maps points (problem, coordinate) and the problems' numbers to value, gradient and Hessian."""


class Stencil:
    """Central differences: the ``offsets`` at which to evaluate, and the derivatives that follow.

    Without ``mixed``, the Hessian is only its diagonal, and the cost is linear in the size.
    """

    def __init__(self, size: int, step: float, mixed: bool = True) -> None:
        self._size = size
        self._step = step
        self._pairs = np.triu_indices(size if mixed else 0, 1)
        axes = step * np.eye(size)
        forward = np.vstack([axes, axes[self._pairs[0]] + axes[self._pairs[1]]])
        self.offsets = np.vstack([np.zeros(size), forward, -forward])

    def gradient(self, values: Array) -> Array:
        """Return the gradient on the first axis, from values with the offsets on the first axis."""
        ahead, behind = np.split(values[1:], 2)
        return (ahead[: self._size] - behind[: self._size]) / (2 * self._step)

    def hessian(self, values: Array) -> Array:
        """Return the Hessian on the first two axes."""
        (i, j) = self._pairs
        size = self._size
        second = np.add(*np.split(values[1:] - values[0], 2)) / self._step**2
        hessian = np.zeros((size, size, *values.shape[1:]))
        hessian[range(size), range(size)] = second[:size]
        hessian[i, j] = hessian[j, i] = (second[size:] - second[i] - second[j]) / 2
        return hessian


stencil = lru_cache(maxsize=16)(Stencil)


def differentiate(objective: Objective, step: float = 1e-4, mixed: bool = True) -> Derivatives:
    """Differentiate an objective whose coordinates are of about unit scale."""

    def derivatives(x: Array, problems: Array) -> tuple[Array, Array, Array]:
        around = stencil(x.shape[1], step, mixed)
        values = objective(x[:, None] + around.offsets, problems).T
        return values[0], around.gradient(values).T, around.hessian(values).T

    return derivatives


def differentiate_finely(objective: Objective, step: float = 4e-4) -> Derivatives:
    """Cancel the leading error of `differentiate`, at twice its cost (Richardson)."""
    fine = differentiate(objective, step)
    coarse = differentiate(objective, 2 * step)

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
    what: str | None = None,
) -> tuple[Array, Array, Array]:
    """Climb from each row of ``start``; return the points, their values and their Hessians.

    Curvature of the wrong sign is flipped, so saddles repel. A problem stops when the gain that
    Newton's step predicts is under ``tolerance``, or when no step gains. If the
    objective has a name, ``what``, one that is still climbing after ``most`` steps is an error.
    """
    derivatives = derivatives or differentiate(objective)
    x = np.array(start, dtype=float)
    active = np.arange(len(start))
    values = np.empty(len(x))
    hessians = np.empty((*x.shape, x.shape[1]))
    radii = np.full(len(x), radius)
    with np.errstate(all="ignore"):
        for _ in range(most):
            value, gradient, hessian = derivatives(x[active], active)
            gradient, hessian = (np.where(np.isfinite(a), a, 0) for a in (gradient, hessian))
            values[active] = np.where(np.isnan(value), -np.inf, value)
            hessians[active] = hessian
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
    if what and len(active):
        raise ConvergenceError(f"{what} did not reach its maximum in {most} steps.")
    return x, values, hessians


def _backtrack(
    objective: Objective, x: Array, values: Array, radii: Array, active: Array, step: Array
) -> Array:
    """Shorten each step until it gains, updating in place. Return the problems that moved."""
    waiting = np.ones(len(active), dtype=bool)
    for _ in range(12 * bool(len(active))):
        rows = active[waiting]
        trial = x[rows] + step[waiting]
        value = objective(trial[:, None], rows)[:, 0]
        gains = value > values[rows]
        x[rows[gains]] = trial[gains]
        values[rows[gains]] = value[gains]
        waiting[waiting] = ~gains
        if gains.all():
            break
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
