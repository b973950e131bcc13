"""Likelihoods that are a weighted sum, over rows, of a function of a few linear indices."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
from scipy import linalg

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._estimation.blocks import (
    Block,
    Solution,
    standard_errors,
    weak_variable,
)
from bayes_sens._numerics import newton
from bayes_sens._numerics.rank import triangular

ROWS_AT_ONCE = 8192

type Slopes = tuple[Array, Sequence[Array], Sequence[Sequence[Array]]]
"""Each row's log likelihood, and its first and second derivatives in the indices."""


@dataclass(frozen=True)
class Unknown:
    """A variable to estimate: a scalar, or a vector with one coefficient per label."""

    name: str
    labels: Sequence[str] | None = None
    start: Any = 0.0
    scale: float = 1.0
    """The size of a large change in the index that it makes."""

    @property
    def dimension(self) -> str | None:
        """The name of its axis."""
        return None if self.labels is None else f"{self.name}_term"

    @property
    def names(self) -> list[str]:
        """A name for each element."""
        return [self.name] if self.labels is None else list(self.labels)


@dataclass(frozen=True)
class Contribution:
    """Rows that share one formula for their log likelihood.

    ``density(*indices, *data, *parameters)`` gives it elementwise, written with ``xp``. Its
    arguments broadcast against each other, with the rows on the last axis.
    """

    name: str
    density: Callable[..., Tensor]
    indices: Sequence[tuple[str, Array | None]]
    """For each index, an unknown's name and its design (row, label); None for a scalar."""
    data: Sequence[Array]
    weights: Array
    slopes: Callable[..., Slopes]
    """The density with its derivatives, from the same arguments."""

    def pieces(self) -> list[slice]:
        """Cut the rows into runs short enough to stay in the cache."""
        return xp.chunks(len(self.weights), 1, ROWS_AT_ONCE)

    def at(self, values: Values, rows: slice = slice(None)) -> list[Tensor]:
        """Return the indices of some rows at given values of the unknowns."""
        return [
            xp.column(values[name]) if design is None else xp.dot(values[name], design[rows].T)
            for name, design in self.indices
        ]

    def log_likelihoods(self, values: Values, parameters: Sequence[str], rows: slice) -> Tensor:
        """Return the unweighted log likelihood of each of some rows."""
        given = [xp.column(values[name]) for name in parameters]
        return self.density(*self.at(values, rows), *(column[rows] for column in self.data), *given)


class RowLikelihood(Block):
    """A likelihood over one or more sets of rows, maximised by Newton's method.

    It is fitted once on construction, with the sensitivity parameters in ``nulls`` at those
    values. Newton's steps are taken in coordinates in which each design is orthonormal, so they
    do not depend on the covariates' units or origins.

    Attributes
    ----------
    fitted : Solution
        The fit at ``nulls``.
    """

    def __init__(
        self,
        unknowns: Sequence[Unknown],
        parts: Sequence[Contribution],
        nulls: dict[str, float] | None = None,
    ) -> None:
        self.parts = tuple(part for part in parts if len(part.weights))
        self.nulls = {name: np.array([value]) for name, value in (nulls or {}).items()}
        self.depends_on = tuple(self.nulls)
        self.total = float(sum(part.weights.sum() for part in self.parts))
        self.cost = sum(len(part.weights) for part in self.parts)
        ends = np.cumsum([0, *(len(u.names) for u in unknowns)])
        self._places = {u.name: slice(ends[i], ends[i + 1]) for i, u in enumerate(unknowns)}
        self._scales = {u.name: u.scale for u in unknowns}
        self._basis = np.asarray(linalg.block_diag(*(self._whitener(u) for u in unknowns)))
        self._origin = np.concatenate([np.broadcast_to(u.start, len(u.names)) for u in unknowns])
        self.fitted = self.climb(self.nulls, self._origin[None])
        centre = self.fitted.centre[0]
        se = standard_errors(self.fitted.root[0])
        self.coords = {u.dimension: u.names for u in unknowns if u.dimension}
        spots = [
            ends[i] if u.labels is None else self._places[u.name] for i, u in enumerate(unknowns)
        ]
        self.variables = tuple(
            weak_variable(u.name, centre[spot], se[spot], self.total, u.dimension)
            for u, spot in zip(unknowns, spots, strict=True)
        )

    def solve(self, eta: Values) -> Solution:
        if not self.depends_on:
            return self.fitted
        asked = np.column_stack(np.broadcast_arrays(*(eta[name] for name in self.depends_on)))
        distinct, inverse = np.unique(asked, axis=0, return_inverse=True)
        eta = dict(zip(self.depends_on, distinct.T, strict=True))
        found = self.climb(eta, self.starts(eta))
        at = inverse.ravel()
        return Solution(found.centre[at], found.root[at], np.array(found.loglik)[at])

    def starts(self, eta: Values) -> Array:
        """Return a point (batch, size) from which to climb at each sensitivity parameter value."""
        return np.repeat(self.fitted.centre, len(eta[self.depends_on[0]]), axis=0)

    def climb(self, eta: Values, starts: Array, tolerance: float = 1e-12) -> Solution:
        """Maximise from each start, until the gain in log likelihood per row is negligible."""

        def given(problems: Array) -> Values:
            return {name: eta[name][problems] for name in self.depends_on}

        z, heights, hessians = newton.maximise(
            lambda z, problems: self._height(z[:, 0], given(problems))[:, None],
            np.linalg.solve(self._basis, (starts - self._origin).T).T,
            lambda z, problems: self._derivatives(z, given(problems)),
            tolerance=tolerance,
            what="The likelihood",
        )
        root = self._basis @ newton.covariance_root(-hessians * self.total)
        return Solution(self._natural(z), root, heights * self.total)

    def log_likelihood(self, values: Values) -> Tensor:
        whole = xp.is_symbolic(*values.values())
        return sum(
            part.log_likelihoods(values, self.depends_on, rows) @ part.weights[rows]
            for part in self.parts
            for rows in ([slice(None)] if whole else part.pieces())
        )

    def observe(self, values: Values) -> None:
        for part in self.parts:
            terms = part.log_likelihoods(values, self.depends_on, slice(None))
            pm.Potential(part.name, terms @ part.weights)

    def pointwise(self, values: Values) -> dict[str, Array] | None:
        terms = [
            part.weights * part.log_likelihoods(values, self.depends_on, slice(None))
            for part in self.parts
        ]
        return {self.parts[0].name: np.concatenate(terms, axis=-1)}

    def scores(self, part: int, rows: Any, values: Values) -> Array:
        """Return some rows' scores (unknown, row) at one point, in the natural coordinates."""
        chosen = self.parts[part]
        given = [values[name] for name in self.depends_on]
        indices = chosen.at(values, rows)
        first = chosen.slopes(*indices, *(column[rows] for column in chosen.data), *given)[1]
        scores = np.zeros((len(self._origin), len(first[0])))
        for (name, design), slope in zip(chosen.indices, first, strict=True):
            scores[self._places[name]] += slope if design is None else design[rows].T * slope
        return scores

    def _natural(self, z: Array) -> Array:
        return self._origin + z @ self._basis.T

    def _whitener(self, unknown: Unknown) -> Array:
        """Return the matrix that gives an unknown's design orthogonal columns of its scale."""
        designs = [
            (design, part.weights)
            for part in self.parts
            for name, design in part.indices
            if name == unknown.name and design is not None
        ]
        if not designs:
            return np.full((1, 1), unknown.scale)
        triangle = np.linalg.qr(np.vstack([triangular(*pair) for pair in designs]), mode="r")
        total = sum(weights.sum() for _, weights in designs)
        return np.linalg.inv(triangle) * np.sqrt(total) * unknown.scale

    def _whitened(self, part: Contribution, rows: slice) -> list[Array]:
        ones = np.ones((len(part.weights[rows]), 1))
        return [
            (ones if design is None else design[rows])
            @ self._basis[self._places[name], self._places[name]]
            for name, design in part.indices
        ]

    def _arguments(
        self, part: Contribution, rows: slice, designs: list[Array], z: Array, eta: Values
    ) -> list[Array]:
        """Return the density's arguments at whitened points (batch, size)."""
        indices = []
        for (name, raw), design in zip(part.indices, designs, strict=True):
            place = self._places[name]
            if raw is None:
                indices.append(self._origin[place] + z[:, place] * self._scales[name])
            else:
                indices.append(raw[rows] @ self._origin[place] + z[:, place] @ design.T)
        given = [eta[name][:, None] for name in self.depends_on]
        return [*indices, *(column[rows] for column in part.data), *given]

    def _batches(self, count: int) -> Iterator[tuple[Contribution, slice, list[Array], slice]]:
        """Yield sets of rows, runs of them with their whitened designs, and runs of problems."""
        for part in self.parts:
            for rows in part.pieces():
                designs = self._whitened(part, rows)
                for batch in xp.chunks(count, len(designs[0]), 2 * ROWS_AT_ONCE):
                    yield part, rows, designs, batch

    def _height(self, z: Array, eta: Values) -> Array:
        """Return the log likelihood per row."""
        heights = np.zeros(len(z))
        for part, rows, designs, batch in self._batches(len(z)):
            arguments = self._arguments(part, rows, designs, z[batch], xp.take(eta, batch))
            heights[batch] += part.density(*arguments) @ part.weights[rows]
        return heights / self.total

    def _derivatives(self, z: Array, eta: Values) -> tuple[Array, Array, Array]:
        """Return the log likelihood per row, with its gradient and Hessian."""
        heights = np.zeros(len(z))
        gradient = np.zeros(z.shape)
        hessian = np.zeros((*z.shape, z.shape[1]))
        for part, rows, designs, batch in self._batches(len(z)):
            arguments = self._arguments(part, rows, designs, z[batch], xp.take(eta, batch))
            value, first, second = part.slopes(*arguments)
            weights = part.weights[rows]
            places = [self._places[name] for name, _ in part.indices]
            heights[batch] += value @ weights
            for i, left in enumerate(designs):
                gradient[batch, places[i]] += (first[i] * weights) @ left
                for j, right in enumerate(designs[: i + 1]):
                    corner = left.T @ ((second[i][j] * weights)[..., None] * right)
                    hessian[batch, places[i], places[j]] += corner
                    if j < i:
                        hessian[batch, places[j], places[i]] += corner.swapaxes(-1, -2)
        return heights / self.total, gradient / self.total, hessian / self.total
