"""The model of `BRDTable`: Baker, Rosenberger and DerSimonian's, and three beyond.

Let m_jk be the probability of giving both answers, j and k. The same answers have probability

    m_jk α_jk  with the first withheld,    log α_jk = a + alpha_j [j = 2] + alpha_k [k = 2],
    m_jk β_jk  with the second withheld,   log β_jk = b + beta_j [j = 2] + beta_k [k = 2],
    m_jk α_jk β_jk γ  with both withheld.

Models 1 to 9 keep at most one term of α and one of β, and are fitted as log-linear models. Models
10 to 12 keep both terms of one or both. Holding one term of such a pair, the other follows in
closed form from the margin of those who withheld that answer alone.
"""

from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.terms import LOG_REACH, REAL, Parameter, Point
from bayes_sens._estimation.blocks import Solution
from bayes_sens._families.tables.cells import FLOOR, OBSERVED, Cells
from bayes_sens._families.tables.counts import Counts
from bayes_sens._families.tables.estimands import Summary, prior_counts
from bayes_sens._families.tables.identified import ModelledTable
from bayes_sens._families.tables.loglinear import LogLinear
from bayes_sens._numerics.search import Spans

# Each log odds ratio: the variable that goes missing, and the answer on which that depends.
AXES = {"alpha_j": (0, 0), "alpha_k": (0, 1), "beta_j": (1, 0), "beta_k": (1, 1)}
# By the variable that goes missing: dependence on its own answer, and on the other one.
OWN = ("alpha_j", "beta_k")
CROSS = ("alpha_k", "beta_j")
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
SECOND = np.array([0.0, 1.0])
SAFE = 16.0  # A log odds ratio that moves all who can be moved, but nobody onto the floor.
PARTNER_VALUES = np.array([-LOG_REACH, -1.5, 1.5, LOG_REACH])


class BRDModel(ModelledTable):
    """One of the twelve models of a 2 × 2 table, with the terms in ``held`` as its parameters."""

    def __init__(
        self, table: Counts, summaries: dict[str, Summary], model: int, held: tuple[str, ...]
    ) -> None:
        self.table = table
        self._model = model
        self._held = held
        if held:
            likelihood = Cells(table, prior_counts(summaries.values()))
        else:
            likelihood = LogLinear(table, {name: AXES[name] for name in TERMS[model]})
        super().__init__(
            table,
            summaries,
            likelihood,
            [self._parameter(name) for name in held],
            f"Incomplete 2 × 2 table, model {model}",
            self._in_words(),
        )

    @property
    def _null_model(self) -> int:
        """The identified model that remains when every sensitivity parameter is zero."""
        left = tuple(name for name in TERMS[self._model] if name not in self._held)
        return next(model for model, terms in TERMS.items() if terms == left)

    def _in_words(self) -> str:
        names = list(self.table.levels)
        clauses = []
        for side, name in enumerate(names):
            drivers = [names[AXES[t][1]] for t in TERMS[self._null_model] if AXES[t][0] == side]
            answer = f"the answer on {drivers[0]} only" if drivers else "neither answer"
            clauses.append(f"withholding {name} depends on {answer}")
        where = f"with {' and '.join(self._held)} at zero" if self._held else "instead"
        return (
            f"Answers are missing at random. In model {self._model} {where}, "
            f"{', and '.join(clauses)}."
        )

    def remarks(self) -> list[str]:
        remark = (
            f"With {' and '.join(self._held)} at zero this is model BRD{self._null_model}, not "
            "missing at random. The ignorable row is the missing-at-random fit."
        )
        remarks = [remark] * bool(self._held) + super().remarks()
        for name in self._held:
            side = AXES[name][0]
            alone = (self.table.patterns == [side == 0, side == 1]).all(1).any()
            if not alone and self.table.patterns[:, side].any():
                other = CROSS[side] if name in OWN else OWN[side]
                remarks.append(
                    f"Nobody withheld only {list(self.table.levels)[side]}, so nothing determines "
                    f"{other}, and it is held at zero. worst_case does not rest on that."
                )
        return remarks

    def _parameter(self, name: str) -> Parameter:
        variables = list(self.table.levels.items())
        (withheld, _), (driver, levels) = (variables[axis] for axis in AXES[name])
        meaning = (
            f"the log odds ratio of withholding {withheld}, for '{levels[1]}' against "
            f"'{levels[0]}' on {driver} (with {' and '.join(self._held)} at zero the model is "
            f"BRD{self._null_model}, not missing at random)"
        )
        low, high = self.allowed({OBSERVED: self.table.shares}).get(name, REAL)
        observed = self.table.fully_observed
        return Parameter(
            name,
            meaning,
            0.0,
            (float(low), float(high)),
            "pm.Normal.dist(0, 2)",
            reach=LOG_REACH,
            inert=withheld in observed,
            log_ratio=True,
            shared_by=tuple(map(str, observed)) if name in OWN and withheld not in observed else (),
        )

    def _pattern(self, values: Values, *missing: bool) -> Tensor | None:
        """Return the observed probabilities of one pattern, if anyone has it."""
        cells = np.flatnonzero(((self.table.answers < 0) == missing).all(1))
        return xp.maximum(values[OBSERVED][..., cells], FLOOR) if len(cells) else None

    def _at_estimate(self, eta: Values, empty: Array) -> Values:
        values = super()._at_estimate(eta, empty)
        for name in (name for name in OWN if name in eta and empty.any()):
            finite = (np.abs(eta[name]) < LOG_REACH) & self._empty_at_null.any()
            values[name] = np.where(finite, np.clip(eta[name], -SAFE, SAFE), eta[name])
        return values

    def _side(self, values: Values, side: int) -> tuple[Tensor, Tensor | None]:
        """Return the complete cases as (withheld, given), and those who withheld that one only."""
        complete = xp.split_last(self._pattern(values, False, False), (2, 2))
        partial = self._pattern(values, side == 0, side == 1)
        return complete.swapaxes(-1, -2) if side else complete, partial

    def allowed(self, values: Values) -> dict[str, tuple[Tensor, Tensor]]:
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
            with np.errstate(all="ignore"):  # With independent answers, the range is one point.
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
        for pattern in self.table.patterns:
            part = complete
            for side in np.flatnonzero(pattern):
                part = part * odds[side]
            if pattern.all():
                neither = values[OBSERVED][..., -1, None, None]
                part = neither * part / part.sum((-2, -1), keepdims=True)
            parts.append(xp.concatenate([part[..., 0, :], part[..., 1, :]], axis=-1))
        return xp.stack(parts).swapaxes(-1, -2)

    @cached_property
    def _partitions(self) -> dict[tuple[str, ...], BRDModel]:
        return {self._held: self}

    def _partner(self, restricted: Collection[str]) -> BRDModel:
        """Return the partition that holds the unrestricted term in place of some others."""
        held = tuple(OWN[AXES[name][0]] if name in restricted else name for name in self._held)
        if held not in self._partitions:
            self._partitions[held] = BRDModel(self.table, self.summaries, self._model, held)
        return self._partitions[held]

    @cached_property
    def _limited(self) -> list[str]:
        """The parameters whose range the data restrict."""
        return list(self.allowed({OBSERVED: self.table.shares}))

    def bounding(self, spans: Spans) -> tuple[BRDModel, Spans]:
        # Over its whole range a restricted parameter gives limits that depend on the grid and
        # can leave the unit interval, so its unrestricted partner is held instead.
        whole = [k for k in self._limited if k not in spans or spans[k] == self.parameters[k].range]
        return self._partner(whole), {k: span for k, span in spans.items() if k not in whole}

    def _extras(self, eta: Values, solutions: list[Solution], point: Point) -> dict[str, Array]:
        return super()._extras(eta, solutions, point) | {f"_{name}": eta[name] for name in eta}

    def limits(self, point: Point, level: Any, interval: str) -> tuple[Array, Array]:
        lower, upper = super().limits(point, level, interval)
        # Near the ends of its range, a restricted parameter leaves the estimate very uncertain.
        # But knowing it cannot give wider limits than those that hold whatever its value.
        held = {name: point.extras[f"_{name}"][:, None] for name in self._held}
        for name in self._limited if interval != "wald" else ():
            side = AXES[name][0]
            with np.errstate(all="ignore"):
                odds = np.log(self._odds(self.fitted | held, side))
            implied = np.nan_to_num(odds[..., 1 - side, side] - odds[..., 0, 0])
            tried = np.hstack([implied, np.tile(PARTNER_VALUES, (len(implied), 1))])
            eta = {other: values for other, values in held.items() if other != name}
            eta[OWN[side]] = np.clip(tried, -LOG_REACH, LOG_REACH)
            least, greatest = self._partner([name])._envelope(eta, level)
            lower = np.maximum(lower, np.fmin(least, point.estimate))
            upper = np.minimum(upper, np.fmax(greatest, point.estimate))
        return lower, upper

    def _envelope(self, eta: Values, level: Any) -> tuple[Array, Array]:
        """Return the furthest limits over each row of a grid of parameter values."""
        grid = np.broadcast_arrays(*eta.values())
        point = self.point({name: v.ravel() for name, v in zip(eta, grid, strict=True)})
        if np.ndim(level) == 2:
            level = np.repeat(level, grid[0].shape[1], axis=0)
        lower, upper = np.reshape(self.limits(point, level, "auto"), (2, *grid[0].shape, -1))
        return lower.min(1), upper.max(1)

    def _like(self, table: Counts) -> BRDModel:
        return BRDModel(table, self.summaries, self._model, self._held)
