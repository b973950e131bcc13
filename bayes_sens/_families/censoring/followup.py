"""Each person's follow-up, read from the user's frame."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError, check_number, check_size, listing
from bayes_sens._data.formulas import read_design, read_outcome
from bayes_sens._data.frames import Frame
from bayes_sens._data.grouping import Groups, read_groups

MOST_COVARIATES = 100
MOST_ARMS = 8
COARSE = 0.08  # The share of pairs of events that tie: as at a dozen equally likely times.


@dataclass(frozen=True)
class FollowUp:
    """The time for which each person was watched, and how it ended."""

    label: str
    time: Array
    event: Array
    dropout: Array
    arm: Array
    by: str
    levels: list[Any]
    """The arms' names; empty without ``by``."""
    covariates: Array
    names: list[str]
    horizon: float

    @property
    def members(self) -> list[Array]:
        """The rows of each arm."""
        return [np.flatnonzero(self.arm == arm) for arm in range(max(1, len(self.levels)))]

    @property
    def unfinished(self) -> Array:
        """Marks those censored before the horizon, whose outcome there is unknown."""
        return ~self.event & (self.time < self.horizon)

    @cached_property
    def is_coarse(self) -> bool:
        """Whether two events share a time so often that the times must be rounded."""
        counts = np.unique_counts(self.time[self.event]).counts
        return bool(counts @ (counts - 1.0) > COARSE * counts.sum() ** 2 + 10)

    @cached_property
    def censoring(self) -> tuple[Array, Array]:
        """When each person's follow-up would have ended without an event, and if by dropout.

        One who had the event takes after someone censored later in the same arm, in the
        proportions of the reverse Kaplan-Meier estimate.
        """
        end, dropout = self.time.copy(), self.dropout.copy()
        for rows in self.members:
            rows = rows[np.lexsort((self.dropout[rows], ~self.event[rows], self.time[rows]))]
            event = self.event[rows]
            watched = np.cumprod(1 - ~event / np.arange(len(rows), 0, -1))
            evenly = (0.5 + np.arange(event.sum()) * (np.sqrt(5) - 1) / 2) % 1
            donor = np.searchsorted(-watched, -watched[event] * evenly)
            end[rows[event]] = np.append(self.time[rows], self.time.max())[donor]
            dropout[rows[event]] = np.append(self.dropout[rows], False)[donor]
        return end, dropout


def read_follow_up(
    frame: Frame,
    formula: str,
    event: str,
    horizon: float,
    dropout: str | None,
    by: Mapping[str, Sequence[Any]] | None,
) -> FollowUp:
    """Read and check the columns of a survival analysis."""
    label, time = read_outcome(frame, formula)
    if label in frame.columns:
        frame.require(time > 0, label, "must hold times above zero")
    elif (time <= 0).any():
        raise InputError(
            f"{label!r} must be above zero, but is not in rows "
            f"{listing(np.flatnonzero(time <= 0))} (counting from 0)."
        )
    event = frame.find(event, "event")
    had_event = frame.flags(event) == 1
    horizon = check_number("horizon", horizon, low=0)
    if horizon > time.max():
        raise InputError(
            f"horizon is {horizon:g}, past all follow-up: the longest {label} is {time.max():g}. "
            "Give a horizon no later than that, in the same units."
        )
    if dropout is None:
        dropped = ~had_event & (time < horizon)
    else:
        dropout = frame.find(dropout, "dropout")
        flags = frame.flags(dropout, allow_missing=True)
        frame.require(had_event | ~np.isnan(flags), dropout, "must be filled in for the censored")
        dropped = flags == 1
        frame.require(~(dropped & had_event), dropout, "cannot mark someone whose event was seen")
    if not had_event.any():
        raise InputError(f"There are no events: {event!r} is never 1, so no hazard can be fitted.")
    groups = read_groups(frame, by)
    design = read_design(frame, formula, groups=groups, most=MOST_COVARIATES + 1)
    if design.names[0] != "Intercept":
        raise InputError(f"formula is {formula!r}. Keep its intercept: it is the baseline hazard.")
    matrix, names = design.matrix, design.names
    arm, column, levels = np.zeros(len(time), dtype=int), "", []
    if groups is not None:
        _check_arms(groups, had_event)
        arm, column, levels = groups.codes, str(groups.column), groups.levels
        if groups.column not in design.uses:
            matrix, names = _with_arms(matrix, names, groups)
    return FollowUp(
        label, time, had_event, dropped, arm, column, levels, matrix[:, 1:], names[1:], horizon
    )


def _check_arms(groups: Groups, event: Array) -> None:
    check_size("levels of by", len(groups.levels), MOST_ARMS, "Merge some of them.")
    events = np.bincount(groups.codes[event], minlength=len(groups.levels))
    if barren := [level for level, count in zip(groups.levels, events, strict=True) if not count]:
        raise InputError(
            f"There are no events where {groups.column!r} is {listing(barren)}, so the hazard "
            "there cannot be fitted. Leave that level out of by and of the data, or merge it."
        )


def _with_arms(matrix: Array, names: list[str], groups: Groups) -> tuple[Array, list[str]]:
    """Give each arm its own hazard: a shared one would pull their difference towards zero."""
    for code, level in enumerate(groups.levels[1:], 1):
        member = (groups.codes == code).astype(float)
        columns = np.column_stack([matrix[:, 1:], member])
        columns = (columns - columns.mean(0)) / np.maximum(columns.std(0), 1e-300)
        explained = columns[:, :-1] @ np.linalg.lstsq(columns[:, :-1], columns[:, -1])[0]
        if np.abs(columns[:, -1] - explained).max() > 1e-6:
            matrix = np.column_stack([matrix, member])
            names = [*names, f"{groups.column}[T.{level}]"]
    return matrix, names


def kaplan_meier(time: Array, event: Array, at: Array) -> Array:
    """Return the product-limit estimate of survival at some times; NaN past all follow-up."""
    order = np.lexsort((~event, time))
    survival = np.cumprod(np.append(1.0, 1 - event[order] / np.arange(len(time), 0, -1)))
    curve = survival[np.searchsorted(time[order], at, side="right")]
    return np.where((at > time.max()) & (curve > 0), np.nan, curve)
