"""The complete data as a grid of cells, and the level sets into which h merges them."""

from collections.abc import Callable, Mapping
from math import prod
from typing import Any

import numpy as np

from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.errors import InputError, check_size
from bayes_sens._data.frames import Frame
from bayes_sens._inference.graphs import is_continuous, plain
from bayes_sens._priors.distribution import Distribution
from bayes_sens._theory.checks import numbers

MOST_CELLS = 1_000_000


class Cells:
    """Every combination of the grid's points.

    Attributes
    ----------
    points : dict
        Each variable's value in each cell.
    log_volume : ndarray
        The log of each cell's size, which turns a density into a probability.
    observed : dict
        Each column of h, at each level set.
    level : ndarray
        The level set of each cell.
    """

    def __init__(self, variables: list[Tensor], grid: Mapping[str, Any], h: Callable) -> None:
        axes = {v.name: _axes(v, grid[v.name]) for v in variables}
        shape = [len(points) for each in axes.values() for points, _ in each]
        check_size("grid cells", prod(shape), MOST_CELLS, "Use fewer points or fewer variables.")
        index = np.indices(shape).reshape(len(shape), -1)
        self.points: Values = {}
        self.log_volume = np.zeros(prod(shape))
        places = iter(index)
        continuous = []
        for variable in variables:
            columns = []
            for (points, widths), place in zip(axes[variable.name], places, strict=False):
                columns.append(points[place])
                self.log_volume += np.log(widths)[place]
                continuous.append(is_continuous(variable))
            values = np.stack(columns, axis=1).reshape(-1, *variable.type.shape)
            self.points[variable.name] = values.astype(variable.dtype)
        columns = self._evaluate(h)
        keys = np.column_stack([_ranks(column) for column in columns.values()])
        _, first, self.level = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        self.observed = {name: column[first] for name, column in columns.items()}
        self.levels = len(first)
        self._check_merging(index[continuous])

    def _evaluate(self, h: Callable) -> Values:
        columns = h(**{name: values.copy() for name, values in self.points.items()})
        if isinstance(columns, Mapping) and columns:
            columns = {name: np.asarray(column) for name, column in columns.items()}
            shape = self.log_volume.shape
            if all(c.shape == shape and c.dtype.kind in "biuf" for c in columns.values()):
                return columns
        raise InputError(
            "h must return a mapping from each observed column's name to one number a cell, as "
            'in lambda t, r: {"y": np.where(r, t, np.nan)}.'
        )

    def _check_merging(self, index: Array) -> None:
        """Refuse grids that a slanting level set slips through, which would understate the loss."""
        order = np.argsort(self.level, kind="stable")
        gaps = np.abs(np.diff(index[:, order]))[:, np.diff(self.level[order]) == 0]
        skipping = (np.count_nonzero(gaps, axis=0) > 1) & (gaps.max(0, initial=0) > 4)
        if not len(skipping) or skipping.mean() > 0.75:
            raise InputError(
                "h merges no neighbouring cells of this grid, so no information would seem to be "
                "lost. If h adds two variables, give their grids the same step."
            )

    def totals(self, values: Array) -> Array:
        """Sum over the cells of each level set."""
        if values.ndim > 1:
            return np.column_stack([self.totals(column) for column in values.T])
        return np.bincount(self.level, values, self.levels)

    def count(self, data: Any) -> Array:
        """Count the rows nearest each level set. Blanks and whole-number columns match exactly."""
        from scipy.spatial import KDTree

        frame = Frame(data)
        rows = np.column_stack([_column(frame, k, v) for k, v in self.observed.items()])
        levels = np.column_stack(list(self.observed.values())).astype(float)
        real = np.array([column.dtype.kind == "f" for column in self.observed.values()])
        both = np.vstack([levels, rows])
        patterns = np.where(np.isnan(both), np.inf, np.where(real, 0, both))
        kind = np.unique(patterns, axis=0, return_inverse=True)[1]
        found = np.full(len(rows), -1)
        for each in np.intersect1d(kind[: len(levels)], kind[len(levels) :]):
            options, given = (np.flatnonzero(k == each) for k in np.split(kind, [len(levels)]))
            known = np.nan_to_num(levels[options])
            asked = np.nan_to_num(rows[given])
            steps = np.diff(np.sort(known, axis=0), axis=0).max(0, initial=0)
            steps = np.where(steps > 0, steps, 1e-9 * (1 + np.abs(known[0])))
            nearest = np.asarray(KDTree(known / steps).query(asked / steps)[1])
            close = (np.abs(known[nearest] - asked) <= steps).all(1)
            found[given[close]] = options[nearest[close]]
        rule = "must, with the other observed columns, be a value that h takes on the grid"
        frame.require(found >= 0, frame.find(next(iter(self.observed))), rule)
        return np.bincount(found, minlength=self.levels)


def _column(frame: Frame, name: str, like: Array) -> Array:
    read = frame.flags if like.dtype.kind != "f" and np.isin(like, (0, 1)).all() else frame.numbers
    return read(frame.find(name), allow_missing=bool(np.isnan(like).any()))


def _axes(variable: Tensor, given: Any) -> list[tuple[Array, Array]]:
    """Return the points and the cell widths for each element of a variable."""
    name = variable.name
    shape = variable.type.shape
    if len(shape) > 1 or None in shape:
        raise InputError(f"{name!r} must be a scalar or a vector of fixed length: one observation.")
    nested = np.iterable(given) and all(np.iterable(points) for points in given)
    lists = list(given) if nested else [given] * prod(shape)
    if len(lists) != prod(shape):
        raise InputError(f"The grid of {name!r} needs one list of points, or {prod(shape)} lists.")
    axes = []
    for i, each in enumerate(lists):
        points = np.unique(numbers(f"The grid of {name!r}", each))
        if len(points) < 2 or not (is_continuous(variable) or (points % 1 == 0).all()):
            raise InputError(f"The grid of {name!r} needs two or more values that it can take.")
        widths = np.ones(len(points))
        if is_continuous(variable):
            padded = np.pad(points, 1, mode="reflect", reflect_type="odd")
            ends = [np.ravel(end)[i] for end in Distribution(plain([variable])[0], shape).support]
            numbers(f"The grid of {name!r}", points, *ends)
            widths = np.diff(np.clip((padded[1:] + padded[:-1]) / 2, *ends))
        axes.append((points, widths))
    return axes


def _ranks(column: Array) -> Array:
    """Rank a column's distinct values, treating as equal those that differ by rounding."""
    distinct, place = np.unique(column.astype(float), return_inverse=True)
    finite = distinct[np.isfinite(distinct)]
    tolerance = 1e-10 * np.ptp(finite) + 1e-14 * np.abs(finite).max() if len(finite) else 0
    return np.append(0, np.cumsum(~(np.diff(distinct) <= tolerance)))[place]
