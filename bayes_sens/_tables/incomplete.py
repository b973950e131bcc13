"""Any incomplete table, with departures from missing at random."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Tensor, Values
from bayes_sens._engine.blocks import Solution
from bayes_sens._engine.terms import REAL, Parameter
from bayes_sens._errors import InputError, listing
from bayes_sens._results.table import Table
from bayes_sens._tables.base import TableProblem
from bayes_sens._tables.cells import OBSERVED, Cells
from bayes_sens._tables.counts import Counts, read_counts
from bayes_sens._tables.estimands import Probability, read_estimands
from bayes_sens._tables.identified import OwnAnswerTable
from bayes_sens._tables.mar import MarFit, fit_mar, share_out

AT_RANDOM = "mar_probability"
LOG_RANGE = 1250.0  # The widest span of log weights that double precision can share by.


class IncompleteTable(TableProblem):
    """A contingency table in which some people withheld some answers.

    Each sensitivity parameter is the log odds ratio of an answer among those who withheld it,
    against missing at random. It is ``delta_<variable>`` for a binary or ordered variable, and
    otherwise ``delta_<variable>_<level>`` for each level after the first.

    Parameters
    ----------
    data : pandas or polars DataFrame
        One row per person, or per combination of answers if ``counts`` is given.
    variables : mapping
        Each column's levels, in order. A blank is a missing answer.
    estimands : mapping
        From a name to conditions, such as ``{"vote": "yes"}`` or ``{"vote": ["yes", "maybe"]}``,
        whose probability is wanted; or to a function of the complete table of probabilities,
        whose axes follow ``variables``.
    counts : str, optional
        The column of frequencies.
    missing : iterable
        Further values that mean no answer, such as ``"Don't know"`` or ``-9``.
    ordered : iterable of str
        Variables that take one parameter: the log odds ratio for each step up their levels.

    Examples
    --------
    >>> problem = IncompleteTable(
    ...     survey,
    ...     variables={"smokes": ["no", "yes"], "ill": ["no", "yes"]},
    ...     estimands={"risk": lambda p: p[1, 1] / p[1].sum()},
    ... )  # doctest: +SKIP
    """

    def __init__(
        self,
        data: Any,
        variables: Mapping[Any, Sequence],
        estimands: Mapping[str, Mapping | Callable],
        counts: Any = None,
        missing: Iterable[Any] = (),
        ordered: Iterable[Any] = (),
    ) -> None:
        table = read_counts(data, variables, counts, missing)
        self._ordered = [ordered] if isinstance(ordered, str) else list(ordered)
        if unknown := [name for name in self._ordered if name not in table.levels]:
            raise InputError(
                f"ordered has {listing(unknown)}, not among the variables {listing(table.levels)}."
            )
        parameters, self._scores = _tilts(table, self._ordered)
        super().__init__(
            table,
            read_estimands(estimands, table.levels),
            Cells(table, with_root=False),
            parameters,
            "Incomplete table",
            "Answers are missing at random: given what they did say, people who withheld an "
            "answer are like those who gave it.",
            prepared=(AT_RANDOM,),
        )

    def own_answer_model(self) -> OwnAnswerTable:
        """Return the identified model in which withholding an answer depends on that answer.

        This is the non-ignorable model of Rubin, Stern and Vehovar (1995). The answers are
        saturated, and the indicators of nonresponse are associated in pairs.

        Returns
        -------
        Problem
            A problem with no sensitivity parameters.
        """
        return OwnAnswerTable(self._table, self._summaries)

    def simple_estimates(self) -> Table:
        """Tabulate the estimates that each rest on one assumption (the paper's Table 2).

        Returns
        -------
        pandas.DataFrame
            A column per estimand, and the rows ``least`` and ``greatest`` (the pessimistic and
            optimistic bounds), ``complete_cases``, ``available_cases`` (those who answered every
            variable that an estimand uses), ``mar_used_variables`` (missing at random on those
            variables alone, if there are others), ``mar`` and ``own_answer``.
        """
        table, summaries = self._table, self._summaries
        used = [v for v in table.levels if any(v in s.variables for s in summaries.values())]
        least, greatest = self._worst_case()
        rows = {"least": least, "greatest": greatest, "complete_cases": self._complete_cases()}
        rows["available_cases"] = rows["complete_cases"]
        if len(used) < len(table.levels):
            conditions = {
                k: s.conditions for k, s in summaries.items() if isinstance(s, Probability)
            }
            margin = table.margin(used)
            reduced = IncompleteTable(margin, margin.levels, conditions)
            rows["available_cases"] = reduced._complete_cases()
            rows["mar_used_variables"] = reduced.estimate()["estimate"].to_numpy()
        rows["mar"] = self.estimate()["estimate"].to_numpy()
        if OwnAnswerTable.suits(table):
            own = self.own_answer_model()
            rows["own_answer"] = own._point({}).estimate[0]
        index = pd.Index(list(rows), name="method")
        return Table(list(rows.values()), index=index, columns=list(summaries))

    def _complete_cases(self) -> Array:
        if not self._table.has_complete_cases:
            return np.full(len(self._summaries), np.nan)
        counts = self._table.counts[: self._table.size]
        return np.array([summary(counts / counts.sum()) for summary in self._summaries.values()])

    @cached_property
    def _mar(self) -> MarFit:
        return MarFit(self._table)

    def _prepare(self, values: Values) -> Values:
        observed = values[OBSERVED]
        at_estimate = not xp.is_symbolic(observed) and np.array_equal(observed, self._table.shares)
        fitted = self._mar.probabilities if at_estimate else fit_mar(self._table, observed)
        return values | {AT_RANDOM: fitted}

    def _weights(self, values: Values) -> Tensor:
        limits = 1.5 * np.array([parameter.reach for parameter in self._parameters.values()])
        deltas = xp.clip(xp.stack([values[name] for name in self._parameters]), -limits, limits)
        tilt = xp.dot(deltas, self._scores)
        middle = (tilt.max(-1, keepdims=True) + tilt.min(-1, keepdims=True)) / 2
        return values[AT_RANDOM] * xp.exp(tilt - middle)

    def _complete(self, values: Values) -> Tensor:
        return share_out(self._table, values[OBSERVED], self._weights(values))

    def _by_pattern(self, values: Values) -> Array:
        weights = self._weights(values)
        return weights * (values[OBSERVED] / (self._table.gather @ weights))[self._table.seen_as]

    def _among(self, values: Values, patterns: Array) -> Array:
        chosen = np.isin(np.arange(len(self._table.counts)), self._table.seen_as[patterns])
        return share_out(self._table, values[OBSERVED] * chosen, self._weights(values))

    def _linearise(self, eta: Values, solutions: list[Solution]) -> tuple[Array, Array]:
        weights = self._weights(self._prepare(self._fitted) | eta)
        complete, summaries = share_out(self._table, self._table.shares, weights), self._summaries
        # An empty cell is left at a tiny value: dividing by it then gives a huge number, not NaN.
        gradients = np.stack([summary.gradient(complete) for summary in summaries.values()], 1)
        with np.errstate(all="ignore"):
            root = self._mar.error_root(weights[:, None], complete[:, None], gradients)
        return np.stack([summary(complete) for summary in summaries.values()], 1), root

    def _ignorable(self) -> IncompleteTable:
        return self

    def _local_covariances(self) -> tuple[Array, Array]:
        p = self._mar.probabilities
        gradients = np.array([summary.gradient(p) for summary in self._summaries.values()])
        root = (gradients - (gradients @ p)[:, None]) * np.sqrt(p / self._rows)
        return root @ root.T, self._null_covariance()

    def _like(self, table: Counts) -> IncompleteTable:
        return IncompleteTable(table, table.levels, self._summaries, ordered=self._ordered)


def _tilts(table: Counts, ordered: list) -> tuple[list[Parameter], Array]:
    """Return the sensitivity parameters, and each one's multiplier in every complete cell."""
    found = []
    for axis, (name, levels) in enumerate(table.levels.items()):
        answers, inert = table.complete_answers[:, axis], not table.patterns[:, axis].any()
        among = f"among those who withheld {name}, relative to missing at random"
        if name in ordered and len(levels) > 2:
            meaning = f"the log odds ratio of each level against the one before it {among}"
            found.append((f"delta_{name}", meaning, answers, inert))
            continue
        for i, level in enumerate(levels[1:], 1):
            label = f"delta_{name}" if len(levels) == 2 else f"delta_{name}_{level}"
            meaning = f"the log odds ratio of '{level}' against '{levels[0]}' {among}"
            found.append((label, meaning, answers == i, inert))
    scores = np.array([score * (not inert) for _, _, score, inert in found], dtype=float)
    # A variable's log weights span at most two reaches, or one for each step of an ordered one.
    spans = (
        size - 1 if name in ordered else min(size - 1, 2)
        for name, size in zip(table.levels, table.shape, strict=True)
    )
    reach = min(50.0, LOG_RANGE / (1.5 * sum(spans)))
    parameters = [
        Parameter(
            label,
            meaning,
            0.0,
            REAL,
            "pm.Normal.dist(0, 1)",
            reach=reach,
            inert=inert,
            log_ratio=True,
        )
        for label, meaning, _, inert in found
    ]
    return parameters, scores
