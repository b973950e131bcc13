"""The arms of a table, and the risks and contrasts of a binary outcome between them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor
from bayes_sens._core.errors import InputError, listing
from bayes_sens._core.terms import POSITIVE, UNIT, Estimand
from bayes_sens._data.columns import places
from bayes_sens._families.tables.counts import Counts, read_levels
from bayes_sens._families.tables.estimands import DIFFERENCE, Summary

# In terms of the events (a, c) and the others (b, d) in an arm and in the first arm.
FORMULAS: dict[str, Callable[..., Tensor]] = {
    "risk": lambda a, b, c, d: a / (a + b),
    "risk_difference": lambda a, b, c, d: a / (a + b) - c / (c + d),
    "risk_ratio": lambda a, b, c, d: (a / (a + b)) / (c / (c + d)),
    "odds_ratio": lambda a, b, c, d: (a * d) / (b * c),
}
COMPLEX_STEP = 1e-60


class ArmSummary(Summary):
    """One of the ``FORMULAS``, for one arm. The event is the outcome's second level."""

    def __init__(
        self, estimand: Estimand, formula: str, arm: int, variables: list, levels: dict[Any, list]
    ) -> None:
        self.estimand = estimand
        self.variables = variables
        self.diverges = estimand.support == POSITIVE
        self._formula = formula
        self._arm = arm
        answers = np.indices([len(own) for own in levels.values()])
        arms, events = (answers[list(levels).index(name)].ravel() for name in variables)
        cells = [(arms == own) & (events == event) for own in (arm, 0) for event in (1, 0)]
        self._margin = np.column_stack(cells).astype(float)
        self.size = len(self._margin)

    def on(self, levels: dict[Any, list]) -> Summary:
        return ArmSummary(self.estimand, self._formula, self._arm, self.variables, levels)

    def _apply(self, cells: Tensor) -> Tensor:
        with np.errstate(all="ignore"):
            return FORMULAS[self._formula](*(cells[..., i] for i in range(4)))

    def __call__(self, table: Tensor) -> Tensor:
        return self._apply(xp.dot(table, self._margin))

    def gradient(self, table: Array) -> Array:
        # A complex step is exact to rounding error for a rational function.
        stepped = xp.dot(table, self._margin)[..., None, :] + 1j * COMPLEX_STEP * np.eye(4)
        return xp.dot(self._apply(stepped).imag / COMPLEX_STEP, self._margin.T)


def read_by(
    by: Mapping[Any, Sequence] | None, variables: Mapping[Any, Sequence]
) -> tuple[Any, dict[Any, list]]:
    """Return the ``by`` column, and the variables with it first unless it is among them."""
    levels = read_levels(variables)
    if by is None:
        return None, levels
    if not isinstance(by, Mapping) or len(by) != 1:
        raise InputError(
            f"by is {by!r}. Give one column and its levels in order, such as "
            'by={"arm": ["placebo", "drug"]}.'
        )
    [(column, arms)] = read_levels(by).items()
    if (axis := places([column], list(levels))[0]) is None:
        return column, {column: arms} | levels
    column, listed = list(levels.items())[axis]
    if places(arms, listed) != list(range(len(listed))):
        raise InputError(
            f"by gives {column!r} the levels {listing(arms)}, but variables gives it "
            f"{listing(listed)}. List the same levels in the same order."
        )
    if len(levels) == 1:
        raise InputError(f"variables has only {column!r}, the by column. Add the outcome.")
    return column, levels


def check_arms(table: Counts, by: Any) -> None:
    """Refuse a ``by`` column that somebody withheld, or that has a level with nobody in it."""
    arms = table.answers[:, list(table.levels).index(by)]
    if unknown := table.counts[arms < 0].sum():
        raise InputError(
            f"by needs {by!r} for everyone, but it is missing for {unknown:,.0f}. Fill it in, or "
            "list it in variables without by, where it gets a delta of its own."
        )
    people = np.bincount(arms, table.counts)
    if absent := [level for level, n in zip(table.levels[by], people, strict=True) if not n]:
        raise InputError(f"Nobody has {listing(absent)} in {by!r}. List the levels that occur.")


def arm_summaries(table: Counts, by: Any) -> dict[str, Summary]:
    """Return each arm's risk of the last variable's second level, and contrasts with the first."""
    outcome = [name for name in table.levels if name != by][-1]
    if by is None or len(table.levels[outcome]) != 2:
        raise InputError(
            'Give estimands, such as {"share": {"vote": "yes"}}. They can be left out only with '
            "by, when the last of the other variables has two levels."
        )
    arms = table.levels[by]
    event = f"that {outcome} is {table.levels[outcome][1]}"
    found = [
        (Estimand(f"risk[{level}]", f"the probability {event} under {level}", UNIT), "risk", arm)
        for arm, level in enumerate(arms)
    ]
    for formula, measure, link, support, reference in (
        ("risk_difference", "probability", "minus", DIFFERENCE, 0.0),
        ("risk_ratio", "probability", "over", POSITIVE, 1.0),
        ("odds_ratio", "odds", "over", POSITIVE, 1.0),
    ):
        for arm, level in enumerate(arms[1:], 1):
            name = formula if len(arms) == 2 else f"{formula}[{level}]"
            meaning = f"the {measure} {event} under {level} {link} that under {arms[0]}"
            found.append((Estimand(name, meaning, support, reference), formula, arm))
    return {
        estimand.name: ArmSummary(estimand, formula, arm, [by, outcome], table.levels)
        for estimand, formula, arm in found
    }
