"""From the user's frame to each person's follow-up."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError, check_number, check_size, listing
from bayes_sens._data.formulas import read_design, read_outcome
from bayes_sens._data.frames import Frame
from bayes_sens._data.grouping import Groups, distinct_levels, read_groups
from bayes_sens._estimation.sampling import Sampling
from bayes_sens._families.censoring.followup import CENSORED, COMPETING, EVENT, FollowUp
from bayes_sens._numerics.rank import check_rank

MOST_COVARIATES = 100
MOST_ARMS = 8


def read_follow_up(
    frame: Frame,
    formula: str,
    horizon: float,
    by: Mapping[str, Sequence[Any]] | None,
    sampling: Sampling,
    *,
    event: str,
    dropout: str | None,
    strata: str | None,
    entry: str | None,
    competing: str | None,
) -> tuple[FollowUp, dict[str, list[int]]]:
    """Read and check the columns. Also return the covariates that each data column enters."""
    label, time = read_outcome(frame, formula, weights=sampling.counts)
    if label in frame.columns:
        frame.require(time >= 0, label, "must hold times of zero or more")
    elif (time < 0).any():
        raise InputError(
            f"{label!r} must be zero or more, but is not in rows "
            f"{listing(np.flatnonzero(time < 0))} (counting from 0)."
        )
    horizon = check_number("horizon", horizon, low=0)
    if horizon > time.max():
        raise InputError(
            f"horizon is {horizon:g}, past all follow-up: the longest {label} is {time.max():g}. "
            "Give a horizon no later than that, in the same units."
        )
    ending = np.where(frame.flags(frame.find(event, "event")) == 1, EVENT, CENSORED)
    if competing is not None:
        ending[_read_ending(frame, competing, "competing", ending)] = COMPETING
    if dropout is None:
        dropped = (ending == CENSORED) & (time < horizon)
    else:
        dropped = _read_ending(frame, dropout, "dropout", ending)
    ending[sampling.weights == 0] = CENSORED  # They lie outside a survey's subpopulation.

    groups = read_groups(frame, by)
    if groups is not None:
        check_size("levels of by", len(groups.levels), MOST_ARMS, "Merge some of them.")
    most = MOST_COVARIATES + 1
    design = read_design(frame, formula, weights=sampling.counts, groups=groups, most=most)
    if design.names[0] != "Intercept":
        raise InputError(f"formula is {formula!r}. Keep its intercept: it is the baseline hazard.")
    matrix = design.matrix
    names = design.names
    if groups is not None and groups.column not in design.uses:
        matrix, names = _with_arms(matrix, names, groups)
    arm = np.zeros(len(time), dtype=int) if groups is None else groups.codes
    if groups and not (sizes := np.bincount(arm, sampling.weights, len(groups.levels))).all():
        raise InputError(
            f"Nobody has {groups.levels[sizes.argmin()]!r} in {groups.column!r}. Check the "
            "spelling of the levels in by."
        )
    if groups and sampling.clusters is not None:
        _check_replication(groups, sampling.clusters)
    check_rank(matrix, names, sampling.weights)
    covariates = np.ascontiguousarray(matrix[:, 1:].T)
    people = FollowUp(
        label,
        time,
        _read_entry(frame, entry, time, ending),
        ending,
        dropped,
        arm,
        _read_strata(frame, strata),
        covariates,
        names[1:],
        _contrasts(covariates, arm),
        str(groups.column) if groups else "",
        groups.levels if groups else [],
        horizon,
        sampling,
        competing is not None,
    )
    return people, {name: [j - 1 for j in own] for name, own in design.uses.items()}


def _check_replication(groups: Groups, clusters: Array) -> None:
    for code, level in enumerate(groups.levels):
        if not np.ptp(clusters[groups.codes == code]):
            raise InputError(
                f"Everyone with {groups.column} = {level} is in one cluster, so that arm's effect "
                "cannot be told from the cluster's. Each arm needs at least two clusters."
            )


def _read_ending(frame: Frame, column: str, argument: str, ending: Array) -> Array:
    """Read a further way of ending, which need not be filled in for those who had an event."""
    name = frame.find(column, argument)
    flags = frame.flags(name, allow_missing=True)
    censored = ending == CENSORED
    frame.require(~censored | ~np.isnan(flags), name, "must be filled in for the censored")
    frame.require(censored | (flags != 1), name, "cannot mark someone whose event was seen")
    return flags == 1


def _read_entry(frame: Frame, column: str | None, time: Array, ending: Array) -> Array:
    if column is None:
        return np.full(len(time), -np.inf)
    name = frame.find(column, "entry")
    entry = frame.numbers(name)
    frame.require(entry >= 0, name, "must hold times of zero or more")
    entry[entry == 0] = -np.inf
    remedy = "Put both on one clock. For an event on the day of entry, enter half a day earlier."
    in_order = np.where(ending == CENSORED, entry <= time, entry < time)
    frame.require(in_order, name, "must come before the end of follow-up", remedy)
    return entry


def _read_strata(frame: Frame, column: str | None) -> Array:
    if column is None:
        return np.zeros(len(frame), dtype=int)
    name = frame.find(column, "strata")
    frame.require(~frame.column(name).blank, name, "must not be missing")
    return distinct_levels(frame.column(name))[0]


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


def _contrasts(covariates: Array, arm: Array) -> Array:
    """Compare the arms on the terms that depend on the arm alone; not at all if none does."""
    typical = covariates[:, [np.argmax(arm == code) for code in range(arm.max() + 1)]]
    own = (covariates == typical.take(arm, axis=1)).all(1)
    contrasts = (typical[:, 1:] - typical[:, :1]).T * own
    return contrasts if contrasts.any(1).all() else contrasts[:0]
