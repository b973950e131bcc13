"""What all models of an incomplete table share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from bayes_sens._engine import arguments
from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Tensor, Values
from bayes_sens._engine.blocks import Solution
from bayes_sens._engine.problem import Problem
from bayes_sens._engine.terms import Parameter, Point, stored_name
from bayes_sens._tables.cells import Multinomial
from bayes_sens._tables.counts import Counts
from bayes_sens._tables.estimands import Summary, worst_case

if TYPE_CHECKING:
    from bayes_sens._tables.incomplete import IncompleteTable

SPARSE_COUNT = 10
MOST_PADDING, TOTAL_PADDING = 0.5, 4.0  # People added to a sparse cell, and to all of them.


class TableProblem(Problem):
    """A model that fills in an incomplete table."""

    def __init__(
        self,
        table: Counts,
        summaries: dict[str, Summary],
        likelihood: Multinomial,
        parameters: Sequence[Parameter],
        title: str,
        assumption: str,
        prepared: tuple[str, ...] = (),
    ) -> None:
        self._table, self._summaries, self._likelihood = table, summaries, likelihood
        self._axes = {
            stored_name(f"{name}_level"): [str(level) for level in levels]
            for name, levels in table.levels.items()
        }
        super().__init__(
            title=title,
            assumption=assumption,
            facts=table.facts,
            blocks=[likelihood],
            parameters=parameters,
            estimands=[summary.estimand for summary in summaries.values()],
            rows=table.total,
            dims={"complete_table": tuple(self._axes)} | dict.fromkeys(prepared, ("cell",)),
            coords=self._axes | {"cell": table.labels(table.complete_answers)},
            cost=len(table.counts) + table.size,
        )

    @abstractmethod
    def _complete(self, values: Values) -> Tensor:
        """Return the complete table's probabilities, flat."""

    @abstractmethod
    def _by_pattern(self, values: Values) -> Array:
        """Return the probability of each complete cell with each pattern: (pattern, cell)."""

    @abstractmethod
    def _like(self, table: Counts) -> TableProblem:
        """Return the same model of other counts."""

    def predicted(self, at: Mapping[str, float] | None = None) -> xr.DataArray:
        """Predict the full answers of the people in each pattern of nonresponse.

        Parameters
        ----------
        at : mapping, optional
            Values of the sensitivity parameters. One left out takes its null value.

        Returns
        -------
        xarray.DataArray
            Expected counts, by what is ``missing`` and by each variable's level. Their sum over
            ``missing`` is the complete table.
        """
        held = arguments.held_values(self.parameters, at or {})
        eta = {name: self.parameters[name].stand_in(value) for name, value in held.items()}
        names = np.array([str(name) for name in self._table.levels])
        patterns = [" and ".join(names[pattern]) or "nothing" for pattern in self._table.patterns]
        counts = self._rows * self._by_pattern(self._prepare(self._fitted) | eta)
        coords: dict[str, Any] = {"missing": patterns} | self._axes
        return xr.DataArray(counts.reshape(-1, *self._table.shape), coords, list(coords))

    def _quantities(self, values: Values) -> Values:
        complete = self._complete(values)
        quantities = {name: summary(complete) for name, summary in self._summaries.items()}
        return quantities | {"complete_table": xp.split_last(complete, self._table.shape)}

    @cached_property
    def _at_random(self) -> IncompleteTable:
        from bayes_sens._tables.incomplete import IncompleteTable

        return IncompleteTable(self._table, self._table.levels, self._summaries)

    def _ignorable(self) -> IncompleteTable:
        return self._at_random

    def _worst_case(self) -> Array:
        anchor = self._ignorable()._mar.probabilities
        return np.transpose([worst_case(s, self._table, anchor) for s in self._summaries.values()])

    @cached_property
    def _padded(self) -> TableProblem | None:
        """The same model with a little added to each sparse complete cell, if there are any."""
        table = self._table
        sparse = (table.counts < SPARSE_COUNT) & (table.answers >= 0).all(1)
        if not sparse.any():
            return None
        padding = min(MOST_PADDING, TOTAL_PADDING / sparse.sum())
        padded = self._like(table.with_counts(table.counts + padding * sparse))
        padded._padded = None
        return padded

    def _extras(self, eta: Values, solutions: list[Solution], point: Point) -> dict[str, Array]:
        if self._padded is None:
            return {}
        padded = self._padded._point(eta)
        return {"_padded_estimate": padded.estimate, "_padded_se": padded.se}

    def _limits(self, point: Point, level: Any, interval: str) -> tuple[Array, Array]:
        lower, upper = super()._limits(point, level, interval)
        if interval == "wald" or "_padded_se" not in point.extras:
            return lower, upper
        # Nobody is shared into an empty cell, so its standard error misses what one more person
        # there would do. The interval is extended to hold that of the padded table.
        padded = Point(point.extras["_padded_estimate"], point.extras["_padded_se"])
        other = super()._limits(padded, level, interval)
        return np.where(other[0] < lower, other[0], lower), np.where(
            other[1] > upper, other[1], upper
        )

    def _implied(self, eta: Values) -> tuple[str, dict[str, Array]]:
        table, fitted = self._table, self._prepare(self._fitted)
        values = fitted | self._confined(fitted, eta)
        rows = {}
        for axis, (name, levels) in enumerate(table.levels.items()):
            if table.patterns[:, axis].any():
                withheld = self._among(values, table.patterns[:, axis])
                for i, level in enumerate(levels[:1] if len(levels) == 2 else levels):
                    share = withheld @ (table.complete_answers[:, axis] == i)
                    rows[f"{name}: {level}"] = share / withheld.sum(-1)
        return "Share giving the answer, among those who withheld it", rows

    def _among(self, values: Values, patterns: Array) -> Array:
        """Return the part of the complete table that comes from some patterns."""
        return self._by_pattern(values)[..., patterns, :].sum(-2)

    def _simulate(
        self, rng: np.random.Generator, values: Values, rows: int
    ) -> tuple[Problem, Array]:
        joint = np.maximum(self._by_pattern(self._prepare(values)), 0)
        joint /= joint.sum()
        people = rng.multinomial(rows, joint.ravel())
        seen = np.bincount(self._table.seen_as.ravel(), people)
        truth = np.array([summary(joint.sum(0)) for summary in self._summaries.values()])
        return self._like(self._table.with_counts(seen)), truth
