"""Two binary questions: the models of Baker, Rosenberger and DerSimonian, and three beyond."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Tensor, Values
from bayes_sens._engine.search import Spans
from bayes_sens._engine.terms import LOG_REACH, REAL, Parameter
from bayes_sens._errors import InputError, check_choice, listing
from bayes_sens._results.table import Table
from bayes_sens._tables.cells import FLOOR, OBSERVED, Cells
from bayes_sens._tables.counts import Counts, read_counts
from bayes_sens._tables.estimands import read_estimands
from bayes_sens._tables.identified import ModelledTable
from bayes_sens._tables.loglinear import LogLinear

# Each log odds ratio: the variable that goes missing, and the answer on which that depends.
AXES = {"alpha_j": (0, 0), "alpha_k": (0, 1), "beta_j": (1, 0), "beta_k": (1, 1)}
OWN, CROSS = ("alpha_j", "beta_k"), ("alpha_k", "beta_j")  # By the variable that goes missing.
TERMS = {
    1: (),
    2: ("beta_j",),
    3: ("alpha_k",),
    4: ("beta_k",),
    5: ("alpha_j",),
    6: ("alpha_j", "beta_j"),
    7: ("alpha_k", "beta_k"),
    8: ("alpha_j", "beta_k"),
    9: ("alpha_k", "beta_j"),
    10: ("alpha_k", "beta_j", "beta_k"),
    11: ("alpha_j", "alpha_k", "beta_j"),
    12: ("alpha_j", "alpha_k", "beta_j", "beta_k"),
}
PAPER_PARTITION = {10: ("beta_k",), 11: ("alpha_k",), 12: ("alpha_k", "beta_k")}
SECOND = np.array([0.0, 1.0])


class BRDTable(ModelledTable):
    """Two binary questions under a model of Molenberghs, Kenward and Goetghebeur (2001).

    ``alpha`` governs nonresponse on the first variable and ``beta`` on the second. The suffix
    ``_j`` marks dependence on the first variable's answer and ``_k`` on the second's. Each is the
    log odds ratio of nonresponse for the second level against the first.

    Parameters
    ----------
    data, variables, estimands, counts, missing
        As for `IncompleteTable`, with two variables of two levels.
    model : int
        1 to 9 are identified. 10 and 11 have one sensitivity parameter, and 12 has two.
    sensitivity : sequence of str, optional
        The sensitivity parameters, if not the paper's: ``beta_k`` (model 10), ``alpha_k`` (11) or
        both (12). ``alpha_j`` can replace ``alpha_k``, and ``beta_j`` can replace ``beta_k``.
    """

    def __init__(
        self,
        data: Any,
        variables: Mapping[Any, Sequence],
        estimands: Mapping[str, Mapping | Callable],
        counts: Any = None,
        missing: Iterable[Any] = (),
        *,
        model: int = 12,
        sensitivity: Sequence[str] | None = None,
    ) -> None:
        check_choice("model", model, TERMS)
        table = read_counts(data, variables, counts, missing)
        if table.shape != (2, 2):
            raise InputError(
                f"BRDTable needs two variables of two levels, not {listing(table.shape)} levels. "
                "Use IncompleteTable."
            )
        if not table.has_complete_cases:
            raise InputError(
                "Nobody answered both questions, as BRDTable needs. Use IncompleteTable."
            )
        self._table, self._model = table, int(model)
        self._held = _partition(self._model, sensitivity)
        drivers = {name: AXES[name] for name in TERMS[model]}
        super().__init__(
            table,
            read_estimands(estimands, table.levels),
            Cells(table) if self._held else LogLinear(table, drivers),
            [self._parameter(name) for name in self._held],
            f"Incomplete 2 × 2 table, model {model}",
            self._in_words(),
        )

    def with_model(self, model: int, sensitivity: Sequence[str] | None = None) -> BRDTable:
        """Return the same data and estimands under another model."""
        table = self._table
        return BRDTable(table, table.levels, self._summaries, model=model, sensitivity=sensitivity)

    def identified_models(self, *, level: float = 0.95, interval: str = "auto") -> Table:
        """Fit models 1 to 9 (the paper's Table 3).

        Parameters
        ----------
        level, interval
            The confidence level, and ``"auto"`` or ``"wald"``.

        Returns
        -------
        pandas.DataFrame
            A row per model: its terms, its `fit_statistics`, and each estimand with its limits.
        """
        rows = {}
        for model in range(1, 10):
            problem = self.with_model(model)
            row = {"terms": ", ".join(TERMS[model]) or "none"} | problem.fit_statistics().to_dict()
            for name, result in problem.estimate(level=level, interval=interval).iterrows():
                label = f"{name} estimate" if name in row else name
                row |= {label: result["estimate"]}
                row |= {f"{name}_{end}": result[end] for end in ("lower", "upper")}
            rows[model] = row
        return Table(list(rows.values()), index=pd.Index(list(rows), name="model"))

    @property
    def _null_model(self) -> int:
        """The identified model that remains when every sensitivity parameter is zero."""
        left = tuple(name for name in TERMS[self._model] if name not in self._held)
        return next(model for model, terms in TERMS.items() if terms == left)

    def _in_words(self) -> str:
        names, clauses = list(self._table.levels), []
        for side, name in enumerate(names):
            drivers = [names[AXES[t][1]] for t in TERMS[self._null_model] if AXES[t][0] == side]
            answer = f"the answer on {drivers[0]} only" if drivers else "neither answer"
            clauses.append(f"withholding {name} depends on {answer}")
        where = f"with {' and '.join(self._held)} at zero" if self._held else "instead"
        return (
            f"Answers are missing at random. In model {self._model} {where}, "
            f"{', and '.join(clauses)}."
        )

    def _remarks(self) -> list[str]:
        remark = (
            f"With {' and '.join(self._held)} at zero this is model BRD{self._null_model}, not "
            "missing at random. The ignorable row is the missing-at-random fit."
        )
        remarks = [remark] if self._held else super()._remarks()
        for name in self._held:
            side = AXES[name][0]
            alone = (self._table.patterns == [side == 0, side == 1]).all(1).any()
            if not alone and self._table.patterns[:, side].any():
                other = CROSS[side] if name in OWN else OWN[side]
                remarks.append(
                    f"Nobody withheld only {list(self._table.levels)[side]}, so nothing determines "
                    f"{other}, and it is held at zero. worst_case does not rest on that."
                )
        return remarks

    def _parameter(self, name: str) -> Parameter:
        variables = list(self._table.levels.items())
        (withheld, _), (driver, levels) = (variables[axis] for axis in AXES[name])
        meaning = (
            f"the log odds ratio of withholding {withheld}, for '{levels[1]}' against "
            f"'{levels[0]}' on {driver} (with {' and '.join(self._held)} at zero the model is "
            f"BRD{self._null_model}, not missing at random)"
        )
        low, high = self._allowed({OBSERVED: self._table.shares}).get(name, REAL)
        return Parameter(
            name,
            meaning,
            0.0,
            (float(low), float(high)),
            "pm.Normal.dist(0, 2)",
            reach=LOG_REACH,
            log_ratio=True,
        )

    def _pattern(self, values: Values, *missing: bool) -> Tensor | None:
        """Return the observed probabilities of one pattern, if anyone has it."""
        cells = np.flatnonzero(((self._table.answers < 0) == missing).all(1))
        return xp.maximum(values[OBSERVED][..., cells], FLOOR) if len(cells) else None

    def _side(self, values: Values, side: int) -> tuple[Tensor, Tensor | None]:
        """Return the complete cases as (withheld, given), and those who withheld that one only."""
        complete = xp.split_last(self._pattern(values, False, False), (2, 2))
        partial = self._pattern(values, side == 0, side == 1)
        return complete.swapaxes(-1, -2) if side else complete, partial

    def _allowed(self, values: Values) -> dict[str, tuple[Tensor, Tensor]]:
        limits = {}
        for side, name in enumerate(CROSS):
            if name not in self._held:
                continue
            complete, partial = self._side(values, side)
            if partial is not None:
                odds = complete[..., 1] / complete[..., 0]
                ends = xp.log(xp.column(partial[..., 1] / partial[..., 0]) / odds)
                limits[name] = (ends.min(-1), ends.max(-1))
        return limits

    def _odds(self, values: Values, side: int) -> Tensor:
        """Return each complete cell's odds of withholding one answer, as (j, k)."""
        complete, partial = self._side(values, side)
        own, cross = (
            xp.exp(xp.column(values[name] if name in self._held else 0.0) * SECOND)
            for name in (OWN[side], CROSS[side])
        )
        # The partial answers determine whichever factor is not held.
        if partial is not None and CROSS[side] in self._held:
            target = partial / cross
            (a, b), (c, d) = ((complete[..., i, 0], complete[..., i, 1]) for i in (0, 1))
            solved = [
                d * target[..., 0] - c * target[..., 1],
                a * target[..., 1] - b * target[..., 0],
            ]
            own = xp.stack(solved) / xp.column(a * d - b * c)
        elif partial is not None:
            cross = partial / (complete * own[..., None]).sum(-2)
        odds = own[..., :, None] * cross[..., None, :]
        return odds.swapaxes(-1, -2) if side else odds

    def _by_pattern(self, values: Values) -> Tensor:
        if not self._held:
            return super()._by_pattern(values)
        complete = self._side(values, 0)[0]
        odds = [self._odds(values, side) for side in (0, 1)]
        parts = []
        for pattern in self._table.patterns:
            part = complete
            for side in np.flatnonzero(pattern):
                part = part * odds[side]
            if pattern.all():
                neither = values[OBSERVED][..., -1, None, None]
                part = neither * part / part.sum((-2, -1), keepdims=True)
            parts.append(xp.concatenate([part[..., 0, :], part[..., 1, :]], axis=-1))
        return xp.stack(parts).swapaxes(-1, -2)

    @cached_property
    def _partitions(self) -> dict[tuple[str, ...], BRDTable]:
        return {self._held: self}

    def _bounding(self, spans: Spans) -> tuple[BRDTable, Spans]:
        # Over its whole range a restricted parameter gives limits that depend on the grid and
        # can leave the unit interval, so its unrestricted partner is held instead.
        limited = self._allowed({OBSERVED: self._table.shares})
        whole = [k for k in limited if k not in spans or spans[k] == self._parameters[k].range]
        spans = {name: span for name, span in spans.items() if name not in whole}
        held = tuple(OWN[AXES[name][0]] if name in whole else name for name in self._held)
        if held not in self._partitions:
            self._partitions[held] = self.with_model(self._model, held)
        return self._partitions[held], spans

    def _like(self, table: Counts) -> BRDTable:
        return BRDTable(
            table, table.levels, self._summaries, model=self._model, sensitivity=self._held or None
        )


def _partition(model: int, sensitivity: Sequence[str] | None) -> tuple[str, ...]:
    """Return the sensitivity parameters: one for each variable whose model has two terms."""
    default = PAPER_PARTITION.get(model, ())
    if sensitivity is None:
        return default
    names = [sensitivity] if isinstance(sensitivity, str) else list(sensitivity)
    sides = [AXES[name][0] for name in default]
    if any(name not in AXES for name in names) or sorted(AXES[n][0] for n in names) != sides:
        choices = " and ".join(f"one of {OWN[side]} or {CROSS[side]}" for side in sides)
        raise InputError(
            f"sensitivity is {sensitivity!r}; model {model} takes {choices or 'none'}."
        )
    return tuple(sorted(names))
