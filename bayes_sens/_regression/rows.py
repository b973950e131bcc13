"""Likelihoods that are a weighted sum, over rows, of a function of a few linear indices."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
from scipy import linalg

from bayes_sens._engine import arrays as xp
from bayes_sens._engine import newton
from bayes_sens._engine.arrays import Array, Tensor, Values
from bayes_sens._engine.blocks import (
    Block,
    Solution,
    standard_errors,
    weak_variable,
)
from bayes_sens._input.rank import triangular

ROWS_AT_ONCE = 8192
RUNAWAY = 0.01  # A Newton step that still moves an index this far has no maximum to reach.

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
class Rows:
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
    runaway : list of str
        Labels of the coefficients that have no finite estimate, as under perfect separation.
    """

    def __init__(
        self,
        unknowns: Sequence[Unknown],
        parts: Sequence[Rows],
        nulls: dict[str, float] | None = None,
    ) -> None:
        self.unknowns, self.parts = tuple(unknowns), tuple(p for p in parts if len(p.weights))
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
        centre, se = self.fitted.centre[0], standard_errors(self.fitted.root[0])
        self.runaway = self._runaway()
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

    def influence(
        self,
        rows: slice = slice(None),
        part: int = 0,
        eta: Values | None = None,
        solution: Solution | None = None,
    ) -> Array:
        """Return how far one unit of each row's weight moves the estimates: (row, size).

        It is taken at the nulls, unless ``eta`` and its ``solution`` (a batch of one) are given.
        """
        chosen, solution = self.parts[part], solution or self.fitted
        designs = self._whitened(chosen, rows)
        z = np.linalg.solve(self._basis, (solution.centre - self._origin).T).T
        first = self._slopes(chosen, rows, designs, z, eta or self.nulls)[1]
        scores = np.zeros((len(designs[0]), len(self._origin)))
        for (name, _), design, slope in zip(chosen.indices, designs, first, strict=True):
            scores[:, self._places[name]] += slope[0, :, None] * design
        root = solution.root[0]
        return scores @ (np.linalg.solve(self._basis, root) @ root.T)

    def cluster_influence(
        self, clusters: Sequence[Array], eta: Values | None = None, solution: Solution | None = None
    ) -> Array:
        """Return the total `influence` of each cluster that has rows."""
        present = np.unique(np.concatenate(clusters))
        totals = np.zeros((present[-1] + 1, len(self._origin)))
        for k, (part, codes) in enumerate(zip(self.parts, clusters, strict=True)):
            for rows in part.pieces():
                own = self.influence(rows, k, eta, solution)
                np.add.at(totals, codes[rows], part.weights[rows, None] * own)
        return totals[present]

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

    def _whitened(self, part: Rows, rows: slice) -> list[Array]:
        ones = np.ones((len(part.weights[rows]), 1))
        return [
            (ones if design is None else design[rows])
            @ self._basis[self._places[name], self._places[name]]
            for name, design in part.indices
        ]

    def _arguments(
        self, part: Rows, rows: slice, designs: list[Array], z: Array, eta: Values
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

    def _slopes(
        self, part: Rows, rows: slice, designs: list[Array], z: Array, eta: Values
    ) -> Slopes:
        return part.slopes(*self._arguments(part, rows, designs, z, eta))

    def _batches(self, count: int) -> Iterator[tuple[Rows, slice, list[Array], slice]]:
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
        heights, gradient = np.zeros(len(z)), np.zeros(z.shape)
        hessian = np.zeros((*z.shape, z.shape[1]))
        for part, rows, designs, batch in self._batches(len(z)):
            value, first, second = self._slopes(part, rows, designs, z[batch], xp.take(eta, batch))
            weights, places = part.weights[rows], [self._places[name] for name, _ in part.indices]
            heights[batch] += value @ weights
            for i, left in enumerate(designs):
                gradient[batch, places[i]] += (first[i] * weights) @ left
                for j, right in enumerate(designs[: i + 1]):
                    corner = left.T @ ((second[i][j] * weights)[..., None] * right)
                    hessian[batch, places[i], places[j]] += corner
                    if j < i:
                        hessian[batch, places[j], places[i]] += corner.swapaxes(-1, -2)
        return heights / self.total, gradient / self.total, hessian / self.total

    def _runaway(self) -> list[str]:
        """Name the coefficients that one more Newton step would still move far."""
        z = np.linalg.solve(self._basis, (self.fitted.centre - self._origin).T).T
        with np.errstate(all="ignore"):
            _, gradient, hessian = (np.nan_to_num(a[0]) for a in self._derivatives(z, self.nulls))
        root = newton.covariance_root(-hessian, floor=1e-18)
        step = self._basis @ root @ (root.T @ gradient)
        names = []
        for unknown in self.unknowns:
            own = step[self._places[unknown.name]] / unknown.scale
            designs = [d for p in self.parts for name, d in p.indices if name == unknown.name]
            moves = [np.abs(own if d is None else d @ own).max() for d in designs]
            if max(moves) > RUNAWAY:
                spans = np.max([np.ones(1) if d is None else np.ptp(d, axis=0) for d in designs], 0)
                shares = np.abs(own) * spans
                moving = (
                    shares >= 0.05 * shares.max() if shares.max() > 1e-3 * RUNAWAY else own != 0
                )
                names += [unknown.names[i] for i in np.flatnonzero(moving)]
        return names
