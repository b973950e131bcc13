"""What all models of an incomplete table share."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import xarray as xr

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.terms import REAL, UNIT, Parameter, Point, stored_name
from bayes_sens._estimation.blocks import Solution, standard_errors
from bayes_sens._estimation.estimator import DeltaMethod
from bayes_sens._estimation.family import Family
from bayes_sens._families.tables.cells import EMPTY, FLOOR, Cells, Multinomial
from bayes_sens._families.tables.counts import Counts
from bayes_sens._families.tables.estimands import Summary, prior_counts
from bayes_sens._families.tables.limits import SLOPES, table_limits, variance_slopes

SPARSE_COUNT = 10
MOST_PADDING = 0.5  # People added to a sparse cell.
TOTAL_PADDING = 4.0  # People added to all of them.
NOBODY = 1e-4  # Fewer people than this in a cell are what is left of the floor.
PADDED = "_padded"


class TableModel(Family):
    """A model that fills in an incomplete table.

    An empty cell has the probability ``FLOOR``, so that people can be shared over it. Estimates
    are the limits as that goes to zero: a ratio that divides by an empty cell is infinite.
    """

    estimator: DeltaMethod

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
        self.table = table
        self.summaries = summaries
        self._likelihood = likelihood
        # With complete cases no draw has an empty cell, so an infinite estimate has a posterior.
        self.diverges_at_limits = not table.has_complete_cases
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
    def _like(self, table: Counts) -> Self:
        """Return the same model of other counts."""

    def _at_estimate(self, eta: Values, empty: Array) -> Values:
        """Return the fitted variables and ``eta``, such that nobody is shared into some cells."""
        return self.prepare(self.fitted) | eta

    def predicted(self, eta: Values) -> xr.DataArray:
        """Return the expected counts by pattern and by complete cell."""
        empty = self._empty_cells(eta)
        counts = self.rows * np.where(empty, 0.0, self._by_pattern(self._at_estimate(eta, empty)))
        coords: dict[str, Any] = {"missing": self.table.pattern_labels} | self._axes
        return xr.DataArray(counts.reshape(-1, *self.table.shape), coords, list(coords))

    def _linearise(self, eta: Values, solutions: list[Solution]) -> tuple[Array, Array]:
        """Return the estimates, and a root (batch, estimand, rank) of their covariance."""
        return self.estimator.linearise(eta, solutions)

    def _extras(self, eta: Values, solutions: list[Solution], point: Point) -> dict[str, Array]:
        return {}

    def root(self, eta: Values, columns: Sequence[int]) -> Array:
        return self._linearise(eta, [self._likelihood.solve(eta)])[1][:, columns]

    def quantities(self, values: Values) -> Values:
        complete = self._complete(values)
        quantities = {name: summary(complete) for name, summary in self.summaries.items()}
        return quantities | {"complete_table": xp.split_last(complete, self.table.shape)}

    def _with_zeros(self, eta: Values) -> Array:
        """Return the complete table, zero where it has no complete case and next to nobody else."""
        fitted = self.prepare(self.fitted)
        with np.errstate(all="ignore"):
            complete = self._complete(fitted | self.confined(fitted, eta))
        unseen = self.table.complete_counts == 0
        return np.where(unseen & (complete < max(EMPTY, NOBODY / self.rows)), 0.0, complete)

    @cached_property
    def _null_table(self) -> Array:
        return self._with_zeros(dict.fromkeys(self.parameters, np.float64(0)))

    @cached_property
    def _empty_at_null(self) -> Array:
        unseen = self.table.complete_counts == 0
        return self._null_table == 0 if unseen.any() else unseen

    def _empty_cells(self, eta: Values) -> Array:
        """Say which complete cells hold nobody. No finite unrestricted parameter changes that."""
        if self.table.complete_counts.all():
            return self._empty_at_null
        deciding = dict(eta)
        for name, p in self.parameters.items():
            if p.range == REAL:
                deciding[name] = (np.abs(eta[name]) >= p.reach) * np.sign(eta[name]) * 1.5 * p.reach
        if not any(values.any() for values in deciding.values()):
            return self._empty_at_null
        return self._with_zeros(deciding) == 0

    def _estimate_and_root(self, eta: Values, empty: Array) -> tuple[Array, Array]:
        """Return the complete tables, and a root (batch, estimand, rank) of the covariance."""
        root = self._linearise(eta, [self._likelihood.solve(eta)])[1]
        complete = self._complete(self._at_estimate(eta, empty))
        return np.broadcast_to(complete, (len(root), self.table.size)), root

    def _unpadded_point(self, eta: Values) -> Point:
        """Estimate from the counts as they are."""
        solutions = [self._likelihood.solve(eta)]
        summaries = self.summaries.values()
        empty = self._empty_cells(eta)
        if empty.any():
            complete, root = self._estimate_and_root(eta, empty)
            complete = np.where(empty, 0.0, complete)
            found = [summary.limit(complete) for summary in summaries]
            estimate, indeterminate = (np.column_stack(part) for part in zip(*found, strict=True))
            se = standard_errors(root)
            se[se < 10 * FLOOR] = 0.0
            se[np.isinf(estimate) | indeterminate & [s.diverges for s in summaries]] = np.inf
        else:
            estimate, root = self._linearise(eta, solutions)
            se = standard_errors(root)
        loglik = np.zeros(len(estimate)) + np.sum(solutions[0].loglik or 0)
        point = Point(estimate, se, loglik)
        extras = self._extras(eta, solutions, point)
        if isinstance(self._likelihood, Cells):
            skewed = [summary.estimand.support != UNIT for summary in summaries]
            extras[SLOPES] = variance_slopes(root, skewed, self.table)
        return replace(point, extras=extras)

    @cached_property
    def _padded(self) -> TableModel | None:
        """The same model with a little added to each sparse complete cell, if there are any."""
        sparse = self.table.complete_counts < SPARSE_COUNT
        if not sparse.any():
            return None
        even = min(MOST_PADDING, TOTAL_PADDING / sparse.sum())
        padding = np.maximum(even, prior_counts(self.summaries.values()))
        return self._like(self.table.with_complete_cases(padding * sparse))

    def estimates(self, eta: Values) -> Point:
        point = self._unpadded_point(eta)
        if self._padded is None or not isinstance(self._likelihood, Cells):
            return point
        padded = self._padded._unpadded_point(self._padded.confined(self._padded.fitted, eta))
        packed = np.stack([padded.estimate, padded.se, *padded.extras[SLOPES].swapaxes(0, 1)], 1)
        return replace(point, extras=point.extras | {PADDED: packed})

    def limits(self, point: Point, level: Any, interval: str) -> tuple[Array, Array]:
        summaries = list(self.summaries.values())
        lower, upper = table_limits(summaries, point, level, interval, self.rows)
        if interval == "wald" or PADDED not in point.extras:
            return lower, upper
        # Nobody is shared into an empty cell, so its standard error misses what one more person
        # there would do. The interval is extended to hold that of the padded table.
        packed = point.extras[PADDED]
        padded = Point(packed[:, 0], packed[:, 1], extras={SLOPES: packed[:, 2:]})
        other = np.array(table_limits(summaries, padded, level, interval, self.rows))
        supports = np.transpose([summary.estimand.support for summary in summaries])
        other = np.where(np.isnan(other), supports[:, None], other)
        return np.minimum(lower, other[0]), np.maximum(upper, other[1])

    def remarks(self) -> list[str]:
        return [
            f"Empty cells make {name} 0/0. Its estimate is only a convention, and its interval is "
            "unbounded."
            for name, summary in self.summaries.items()
            if summary.diverges and self._empty_at_null.any()
            if summary.limit(self._null_table[None])[1][0]
        ]

    def _groups(self) -> dict[str, Array]:
        """Return the complete cells of each group that has its own parameters, by its label."""
        return {"": np.ones(self.table.size, dtype=bool)}

    def implied(self, eta: Values) -> tuple[str, dict[str, Array]]:
        table = self.table
        fitted = self.prepare(self.fitted)
        values = fitted | self.confined(fitted, eta)
        rows = {}
        for axis, (name, levels) in enumerate(table.levels.items()):
            if name in table.fully_observed:
                continue
            withheld = self._among(values, table.patterns[:, axis])
            for label, cells in self._groups().items():
                if not (total := withheld @ cells).any():
                    continue
                for i, level in enumerate(levels[:1] if len(levels) == 2 else levels):
                    giving = cells & (table.complete_answers[:, axis] == i)
                    rows[f"{name}: {level}{label}"] = withheld @ giving / total
        return "Share giving the answer, among those who withheld it", rows

    def _among(self, values: Values, patterns: Array) -> Array:
        """Return the part of the complete table that comes from some patterns."""
        return self._by_pattern(values)[..., patterns, :].sum(-2)

    def simulate(self, rng: np.random.Generator, values: Values, rows: int) -> tuple[Self, Array]:
        joint = np.maximum(self._by_pattern(self.prepare(values)), 0)
        joint /= joint.sum()
        people = rng.multinomial(rows, joint.ravel())
        seen = np.bincount(self.table.seen_as.ravel(), people)
        truth = np.array([summary(joint.sum(0)) for summary in self.summaries.values()])
        return self._like(self.table.with_counts(seen)), truth
