"""What all models of an incomplete table share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import xarray as xr

from bayes_sens._engine import arguments
from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Tensor, Values
from bayes_sens._engine.blocks import standard_errors
from bayes_sens._engine.bounds import Region
from bayes_sens._engine.prior_set import Priors, PriorSet
from bayes_sens._engine.problem import Problem
from bayes_sens._engine.search import Spans
from bayes_sens._engine.terms import REAL, UNIT, Parameter, Point, stored_name
from bayes_sens._errors import InputError, listing
from bayes_sens._local.family import LocalMisspecification
from bayes_sens._results.table import Table
from bayes_sens._tables.cells import EMPTY, FLOOR, Cells, Multinomial
from bayes_sens._tables.counts import Counts
from bayes_sens._tables.estimands import Summary, prior_counts
from bayes_sens._tables.limits import SLOPES, table_limits, variance_slopes

SPARSE_COUNT = 10
MOST_PADDING = 0.5  # People added to a sparse cell.
TOTAL_PADDING = 4.0  # People added to all of them.
NOBODY = 1e-4  # Fewer people than this in a cell are what is left of the floor.
PADDED = "_padded"


class TableProblem(Problem):
    """A model that fills in an incomplete table.

    An empty cell has the probability ``FLOOR``, so that people can be shared over it. Estimates
    are the limits as that goes to zero: a ratio that divides by an empty cell is infinite.
    """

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
        self._table = table
        self._summaries = summaries
        self._likelihood = likelihood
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

    def _at_estimate(self, eta: Values, empty: Array) -> Values:
        """Return the fitted variables and ``eta``, such that nobody is shared into some cells."""
        return self._prepare(self._fitted) | eta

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
        empty = self._empty_cells(eta)
        counts = self._rows * np.where(empty, 0.0, self._by_pattern(self._at_estimate(eta, empty)))
        coords: dict[str, Any] = {"missing": patterns} | self._axes
        return xr.DataArray(counts.reshape(-1, *self._table.shape), coords, list(coords))

    def local(self) -> LocalMisspecification:
        """Restate the problem as a local misspecification of the fit under missing at random."""
        usual = self._ignorable()
        se = usual._point(usual._nulls(1)).se[0]
        if unbounded := list(compress(self._estimands, np.isinf(se))):
            raise InputError(
                f"An empty cell leaves {listing(unbounded)} without a standard error, which a "
                "local analysis needs. Use bounds() or fit(), or a difference of risks."
            )
        return super().local()

    def _quantities(self, values: Values) -> Values:
        complete = self._complete(values)
        quantities = {name: summary(complete) for name, summary in self._summaries.items()}
        return quantities | {"complete_table": xp.split_last(complete, self._table.shape)}

    def _with_zeros(self, eta: Values) -> Array:
        """Return the complete table, zero where it has no complete case and next to nobody else."""
        fitted = self._prepare(self._fitted)
        with np.errstate(all="ignore"):
            complete = self._complete(fitted | self._confined(fitted, eta))
        unseen = self._table.complete_counts == 0
        return np.where(unseen & (complete < max(EMPTY, NOBODY / self._rows)), 0.0, complete)

    @cached_property
    def _null_table(self) -> Array:
        return self._with_zeros(dict.fromkeys(self._parameters, np.float64(0)))

    @cached_property
    def _empty_at_null(self) -> Array:
        unseen = self._table.complete_counts == 0
        return self._null_table == 0 if unseen.any() else unseen

    def _empty_cells(self, eta: Values) -> Array:
        """Say which complete cells hold nobody. No finite unrestricted parameter changes that."""
        if self._table.complete_counts.all():
            return self._empty_at_null
        deciding = dict(eta)
        for name, p in self._parameters.items():
            if p.range == REAL:
                deciding[name] = (np.abs(eta[name]) >= p.reach) * np.sign(eta[name]) * 1.5 * p.reach
        if not any(values.any() for values in deciding.values()):
            return self._empty_at_null
        return self._with_zeros(deciding) == 0

    def _estimate_and_root(self, eta: Values, empty: Array) -> tuple[Array, Array]:
        """Return the complete tables, and a root (batch, estimand, rank) of the covariance."""
        root = self._linearise(eta, [self._likelihood.solve(eta)])[1]
        complete = self._complete(self._at_estimate(eta, empty))
        return np.broadcast_to(complete, (len(root), self._table.size)), root

    def _unpadded_point(self, eta: Values) -> Point:
        """Estimate from the counts as they are."""
        solutions = [self._likelihood.solve(eta)]
        summaries = self._summaries.values()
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
        for name, parameter in self._parameters.items():
            outside = (eta[name] < parameter.range[0]) | (eta[name] > parameter.range[1])
            for result in (estimate, se, loglik):
                result[outside] = np.nan
        point = Point(estimate, se, loglik)
        extras = self._extras(eta, solutions, point)
        if isinstance(self._likelihood, Cells):
            skewed = [summary.estimand.support != UNIT for summary in summaries]
            extras[SLOPES] = variance_slopes(root, skewed, self._table)
        return replace(point, extras=extras)

    @cached_property
    def _padded(self) -> TableProblem | None:
        """The same model with a little added to each sparse complete cell, if there are any."""
        sparse = self._table.complete_counts < SPARSE_COUNT
        if not sparse.any():
            return None
        even = min(MOST_PADDING, TOTAL_PADDING / sparse.sum())
        padding = np.maximum(even, prior_counts(self._summaries.values()))
        return self._like(self._table.with_complete_cases(padding * sparse))

    def _point_batch(self, eta: Values) -> Point:
        point = self._unpadded_point(eta)
        if self._padded is None or not isinstance(self._likelihood, Cells):
            return point
        padded = self._padded._unpadded_point(self._padded._confined(self._padded._fitted, eta))
        packed = np.stack([padded.estimate, padded.se, *padded.extras[SLOPES].swapaxes(0, 1)], 1)
        return replace(point, extras=point.extras | {PADDED: packed})

    def _limits(self, point: Point, level: Any, interval: str) -> tuple[Array, Array]:
        summaries = list(self._summaries.values())
        lower, upper = table_limits(summaries, point, level, interval, self._rows)
        if interval == "wald" or PADDED not in point.extras:
            return lower, upper
        # Nobody is shared into an empty cell, so its standard error misses what one more person
        # there would do. The interval is extended to hold that of the padded table.
        packed = point.extras[PADDED]
        padded = Point(packed[:, 0], packed[:, 1], extras={SLOPES: packed[:, 2:]})
        other = np.array(table_limits(summaries, padded, level, interval, self._rows))
        supports = np.transpose([summary.estimand.support for summary in summaries])
        other = np.where(np.isnan(other), supports[:, None], other)
        return np.minimum(lower, other[0]), np.maximum(upper, other[1])

    def _region(self, stated: Spans, level: float, interval: str) -> Region:
        region = super()._region(stated, level, interval)
        # The search finds no least value of an estimate that is infinite everywhere.
        ends = region.ignorance
        always = np.isnan(ends) & np.isinf(ends[::-1])
        return replace(
            region,
            ignorance=np.where(always, ends[::-1], ends),
            pointwise=np.where(always, region.uncertainty, region.pointwise),
        )

    def _bounds(self, ranges: Mapping, level: float, interval: str, worst: Array | None) -> Table:
        with np.errstate(invalid="ignore"):
            table = super()._bounds(ranges, level, interval, worst)
        # An infinite estimate has no variance to widen.
        widened = table.index.isin(["working_model", "double_variance"], level="method")
        return table.loc[~(widened & np.isinf(table["estimate"]))]

    def _prior_set(self, priors: Priors | None) -> PriorSet:
        if not self._table.has_complete_cases:
            return super()._prior_set(priors)
        # No draw has an empty cell, so an infinite estimate still has a posterior.
        return PriorSet({} if priors is None else priors, self.parameters, self._variables)

    def _remarks(self) -> list[str]:
        return [
            f"Empty cells make {name} 0/0. Its estimate is only a convention, and its interval is "
            "unbounded."
            for name, summary in self._summaries.items()
            if summary.diverges and self._empty_at_null.any()
            if summary.limit(self._null_table[None])[1][0]
        ]

    def _groups(self) -> dict[str, Array]:
        """Return the complete cells of each group that has its own parameters, by its label."""
        return {"": np.ones(self._table.size, dtype=bool)}

    def _implied(self, eta: Values) -> tuple[str, dict[str, Array]]:
        table = self._table
        fitted = self._prepare(self._fitted)
        values = fitted | self._confined(fitted, eta)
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

    def _simulate(
        self, rng: np.random.Generator, values: Values, rows: int
    ) -> tuple[Problem, Array]:
        joint = np.maximum(self._by_pattern(self._prepare(values)), 0)
        joint /= joint.sum()
        people = rng.multinomial(rows, joint.ravel())
        seen = np.bincount(self._table.seen_as.ravel(), people)
        truth = np.array([summary(joint.sum(0)) for summary in self._summaries.values()])
        return self._like(self._table.with_counts(seen)), truth
