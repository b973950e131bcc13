"""Global maxima of several functions at once, over a box of sensitivity parameters."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np

from bayes_sens._core.arrays import Array, Values
from bayes_sens._core.terms import Parameter

type Spans = dict[str, tuple[float, float]]

GRID_POINTS = {1: 65, 2: 17, 3: 7, 4: 5, 5: 3}


@dataclass(frozen=True)
class Box:
    """A span for each sensitivity parameter, with the unit cube laid over those that vary."""

    parameters: Mapping[str, Parameter]
    spans: Spans

    @property
    def free(self) -> list[str]:
        """The parameters whose span is more than a point."""
        return [name for name, (low, high) in self.spans.items() if low < high]

    @property
    def null(self) -> Array:
        """The point of the cube nearest to the null values, by inverting `Parameter.along`."""
        place = np.empty(len(self.free))
        for axis, name in enumerate(self.free):
            parameter = self.parameters[name]
            distances = parameter.stand_in(self.spans[name]) - np.nan_to_num(parameter.null)
            low, high = np.arcsinh(distances / parameter.scale)
            place[axis] = low / (low - high) if low < high else 0
        return place.clip(0, 1)

    def at(self, unit: Array, further: bool = False) -> Values:
        """Return the parameter values at points of the cube, with stand-ins for open ends."""
        values = {name: np.full(len(unit), span[0]) for name, span in self.spans.items()}
        for axis, name in enumerate(self.free):
            values[name] = self.parameters[name].along(unit[:, axis], self.spans[name])
        return {name: self.parameters[name].stand_in(v, further) for name, v in values.items()}


@cache
def design(size: int, coarse: bool = False) -> tuple[Array, float]:
    """Return points that cover the unit cube, corners included, and the gap between them."""
    if size == 0:
        return np.zeros((1, 0)), 0.0
    if size in GRID_POINTS:
        count = max(3, GRID_POINTS[size] // 2 + 1) if coarse else GRID_POINTS[size]
        return np.array(list(product(np.linspace(0, 1, count), repeat=size))), 1 / (count - 1)
    rng = np.random.default_rng(0)
    edges = rng.integers(3, size=(120, size)) / 2
    diagonal = np.outer([0, 0.5, 1], np.ones(size))
    return np.vstack([diagonal, edges, rng.random((60, size))]), 0.5


def crossed(axes: Array, inner: Array, outer: Array) -> Array:
    """Return every combination of points on the marked ``axes`` with points on the others."""
    points = np.empty((len(outer), len(inner), len(axes)))
    points[..., axes] = inner
    points[..., ~axes] = outer[:, None]
    return points.reshape(-1, len(axes))


def rows_in(points: Array, known: Array) -> Array:
    """Return each point's row among the known ones, or -1."""
    rows = {tuple(point): row for row, point in enumerate(known.tolist())}
    return np.array([rows.get(tuple(point), -1) for point in points.tolist()])


@cache
def _moves(size: int) -> Array:
    """Return steps around a point: a full grid in few dimensions, along the axes in many."""
    if size > 3:
        return np.vstack([length * np.eye(size) for length in (-1, -0.5, 0.5, 1)])
    steps = np.array(list(product(np.linspace(-1, 1, {1: 9, 2: 5, 3: 3}[size]), repeat=size)))
    return steps[steps.any(1)]


def refine(
    scores: Callable[[Array], Array],
    where: Array,
    best: Array,
    gap: float,
    precision: float,
    negligible: Array | float = 0.0,
    adjust: Callable[[Array], Array] | None = None,
) -> tuple[Array, Array]:
    """Improve each function's best point by pattern search; return the points and the values.

    ``scores`` maps points (count, size) to (count, functions), with -inf where a point is not
    allowed. Every point tried for one function is also offered to the others. A search ends when
    its step is under ``precision``, or when no step changes its function by over ``negligible``.
    ``adjust`` may move the points before they are tried.
    """
    where = where.copy()
    best = best.copy()
    size = where.shape[1]
    if size == 0:
        return where, best
    moves = _moves(size)
    steps = np.where(np.isfinite(best), gap, 0.0)
    for _ in range(80):
        active = np.flatnonzero(steps > precision)
        if not len(active):
            break
        trials = np.clip(where[active, None] + steps[active, None, None] * moves, 0, 1)
        points, inverse = np.unique(trials.reshape(-1, size), axis=0, return_inverse=True)
        points = adjust(points) if adjust else points
        values = scores(points)
        own = values[inverse.reshape(len(active), -1), active[:, None]]
        if size > 3:
            joint = _combined_moves(where[active], best[active], trials, own)
            points = np.vstack([points, joint])
            values = np.vstack([values, scores(joint)])
        winner = points[values.argmax(0)]
        top = values.max(0)
        open_ended = np.isposinf(best)
        with np.errstate(invalid="ignore"):
            gained = (top > best) & ~open_ended
            noise = 1e-11 * np.abs(best)
            worthwhile = gained & (top - best > noise)
            # Far out on a plateau, or in a corner that beats all around it, nothing is left.
            level = np.abs(own - best[active, None]).max(1) <= (noise + negligible)[active]
            stalled = ~(top - best > noise + negligible)
            level &= stalled[active]
        travelled = np.abs(winner - where).max(1)
        cornered = ~gained & (where % 1 == 0).all(1)
        where[gained] = winner[gained]
        best[gained] = top[gained]
        keep_going = worthwhile & (travelled > 0.99 * steps)
        shrink = np.where(cornered, 16, np.where(stalled & (size > 5), 8, 3))
        steps = np.where(
            keep_going & ~(stalled & (size > 5)), np.minimum(travelled, gap), steps / shrink
        )
        steps[active[level]] = 0
    return where, best


def _combined_moves(where: Array, best: Array, trials: Array, values: Array) -> Array:
    """Take the best step along every axis at once."""
    count, size = where.shape
    values = values.reshape(count, -1, size)
    coordinates = np.diagonal(trials.reshape(count, -1, size, size), axis1=2, axis2=3)
    chosen = np.take_along_axis(coordinates, values.argmax(1)[:, None], 1)[:, 0]
    return np.where(values.max(1) > best[:, None], chosen, where)
