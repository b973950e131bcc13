"""A costly function at many points, from polynomials that are checked against it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np

from bayes_sens._core.arrays import Array

# In warped units. A patch near the origin is kept narrow, or its nodes could miss a bump.
NEAR = 4.0
WIDEST = 8.0

type Coordinates = Callable[[Array], Array]


@dataclass(frozen=True)
class Patch:
    """A polynomial over a box, in the axes along which that box has a width."""

    low: Array
    high: Array
    coordinates: Coordinates
    coefficients: Array

    def holds(self, points: Array) -> Array:
        """Say which points lie in the box."""
        return ((points >= self.low) & (points <= self.high)).all(1)

    def basis(self, points: Array) -> Array:
        """Return the monomials at some points."""
        axes = self.high > self.low
        low, high = self.coordinates(np.array([self.low, self.high]))[:, axes]
        unit = (2 * self.coordinates(points)[:, axes] - low - high) / (high - low)
        return np.column_stack([np.ones(len(points)), unit])[:, _powers(int(axes.sum()))].prod(2)


def _powers(size: int) -> Array:
    return np.array(list(combinations_with_replacement(range(size + 1), 3 if size < 3 else 2)))


class Patches:
    """Evaluates a function exactly at a few points of a batch, and interpolates the rest.

    A box is halved until a polynomial predicts each exact value from the others. Every answer is
    kept, so that later calls agree with earlier ones.

    Parameters
    ----------
    exact : callable
        Maps a point to some values, and the error that is tolerated in each.
    warp : callable
        Maps points to coordinates that are logarithmic far from the origin. A function may be
        smooth in these or in the points themselves, so both are tried.
    """

    def __init__(self, exact: Callable[[Array], tuple[Array, Array]], warp: Coordinates) -> None:
        self._function = exact
        self._warp = warp
        self._exact: dict[tuple, tuple[Array, Array]] = {}
        self._answers: dict[tuple, Array] = {}
        self._patches: list[Patch] = []

    def __call__(self, points: Array) -> Array:
        """Return the values (point, value) at points (point, axis)."""
        keys = [*map(tuple, points.tolist())]
        new = [key for key in dict.fromkeys(keys) if key not in self._answers]
        left = np.reshape(new, (-1, points.shape[1]))
        for patch in self._patches:
            inside = patch.holds(left)
            self._read(patch, left[inside])
            left = left[~inside]
        self._fill(left)
        return np.array([self._answers[key] for key in keys])

    def _at(self, key: tuple) -> tuple[Array, Array]:
        if key not in self._exact:
            self._exact[key] = self._function(np.array(key))
        return self._exact[key]

    def _read(self, patch: Patch, points: Array) -> None:
        values = patch.basis(points) @ patch.coefficients
        for key, value in zip(map(tuple, points.tolist()), values, strict=True):
            self._answers.setdefault(key, value)

    def _fill(self, points: Array) -> None:
        size = int((points != points[:1]).any(0).sum())
        needed = len(_powers(size)) + size * (size + 1)
        if len(points) <= needed:
            for key in map(tuple, points.tolist()):
                self._answers.setdefault(key, self._at(key)[0])
            return
        warped = self._warp(points)
        if ((np.ptp(warped, axis=0) <= WIDEST) | (np.abs(warped).min(0) > NEAR)).all():
            box = Patch(points.min(0), points.max(0), self._warp, np.zeros(0))
            if patch := self._fitted(box, self._nodes(box, points, needed)):
                self._patches.append(patch)
                self._read(patch, points)
                return
        along = warped[:, np.ptp(warped, axis=0).argmax()]
        distinct = np.unique(along)
        # The halves share their edge, so that no gap is left between their patches.
        self._fill(points[along <= distinct[(len(distinct) - 1) // 2]])
        self._fill(points[along >= distinct[max((len(distinct) - 1) // 2, 1)]])

    def _nodes(self, box: Patch, points: Array, count: int) -> Sequence[tuple]:
        """Spread some nodes over a box, preferring those already known; add all the others."""
        known = np.reshape(list(self._exact), (-1, points.shape[1]))
        known = known[box.holds(known)]
        candidates = np.vstack([known, points])
        unit = self._warp(candidates)
        unit = (unit - unit.min(0)) / np.maximum(np.ptp(unit, axis=0), 1e-300)
        unit -= unit.mean(0)
        bonus = np.where(np.arange(len(unit)) < len(known), 2.0, 1.0)
        chosen = [np.linalg.norm(unit, axis=1).argmax()]
        distance = np.full(len(unit), np.inf)
        for step in range(1, count):
            distance = np.minimum(distance, np.linalg.norm(unit - unit[chosen[-1]], axis=1))
            chosen.append((distance * bonus ** (step > 1)).argmax())
        return list(dict.fromkeys(map(tuple, np.vstack([known, candidates[chosen]]).tolist())))

    def _fitted(self, box: Patch, nodes: Sequence[tuple]) -> Patch | None:
        values, tolerances = map(np.array, zip(*map(self._at, nodes), strict=True))
        if not np.isfinite(values).all():
            return None
        for coordinates in (np.asarray, self._warp):
            basis = Patch(box.low, box.high, coordinates, values).basis(np.array(nodes))
            inverse = np.linalg.pinv(basis, rcond=1e-6)
            freedom = 1 - np.vecdot(basis, inverse.T)
            if freedom.sum() > len(nodes) - basis.shape[1] + 0.5 or freedom.min() < 1e-4:
                continue  # The nodes do not determine the polynomial, or one of them goes untested.
            coefficients = inverse @ values
            errors = np.abs(values - basis @ coefficients) / np.sqrt(freedom)[:, None]
            if (errors <= tolerances).all():
                return Patch(box.low, box.high, coordinates, coefficients)
        return None
