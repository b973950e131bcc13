"""Columns that weigh the rows or sort them into arms, clusters and categories."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError
from bayes_sens._data.columns import Column
from bayes_sens._data.frames import Frame

MOST_ANSWERS = 50  # A column with more levels holds names or identifiers.


@dataclass(frozen=True)
class Groups:
    """The levels of a ``by`` column, in the user's order, and each row's place among them."""

    column: str
    levels: list[Any]
    codes: Array


def read_weights(frame: Frame, weights: str | None) -> Array:
    """Return how many people each row stands for."""
    if weights is None:
        return np.ones(len(frame))
    counts = frame.counts(frame.find(weights, "weights"))
    if not counts.any():
        raise InputError(f"The weights in {weights!r} are all zero, so no rows are left.")
    return counts


def read_clusters(frame: Frame, cluster: str | None, weights: Array) -> Array | None:
    """Return each row's cluster as a number from zero, counting only clusters with people."""
    if cluster is None:
        return None
    name = frame.find(cluster, "cluster")
    frame.require(~frame.column(name).blank, name, "must not be missing")
    codes, kept = occupied_levels(distinct_levels(frame.column(name))[0], weights)
    if len(kept) < 2:
        raise InputError(f"The cluster column {name!r} has one value. It needs several.")
    return codes


def read_groups(frame: Frame, by: Mapping[str, Sequence[Any]] | None) -> Groups | None:
    """Read ``by={column: [levels]}``."""
    if by is None:
        return None
    if not isinstance(by, Mapping) or len(by) != 1:
        raise InputError(
            f"by is {by!r}. Give one column and its levels in order, such as "
            'by={"arm": ["placebo", "drug"]}.'
        )
    [(column, levels)] = by.items()
    if isinstance(levels, str) or not np.iterable(levels) or len(levels := list(levels)) < 2:
        raise InputError(f"by needs a list of at least two levels of {column!r}, not {levels!r}.")
    name = frame.find(column, "by")
    codes = frame.codes(name, levels)
    frame.require(codes >= 0, name, "must not be missing")
    return Groups(name, levels, codes)


def distinct_levels(column: Column) -> tuple[Array, list[Any]]:
    """Return codes and levels, keeping apart identifiers that mix their capitals differently."""
    codes, levels = column.categories
    raw, spellings, _ = column.distinct
    if len(levels) <= MOST_ANSWERS or len(spellings) == len(levels):
        return codes, levels
    merged = np.full(len(spellings) + 1, -1)
    merged[raw] = codes
    tidy = [" ".join(str(spelling).split()) for spelling in spellings]
    levels = list(levels)
    mixed: dict[int, dict[str, int]] = {}
    for i in np.argsort(tidy):
        if tidy[i] not in _cases(tidy[i]):
            code = int(merged[i])
            own = mixed.setdefault(code, {})
            if not own:
                own[tidy[i] if levels[code] in _cases(tidy[i]) else levels[code]] = code
            if tidy[i] not in own:
                own[tidy[i]] = len(levels)
                levels.append(tidy[i])
            merged[i] = own[tidy[i]]
    return merged[raw], levels


def _cases(text: str) -> tuple[str, str]:
    return text.lower(), text.upper()


def occupied_levels(codes: Array, weights: Array) -> tuple[Array, Array]:
    """Renumber the levels that hold people; rows of weight zero elsewhere join a neighbour."""
    kept = np.flatnonzero(np.bincount(codes[codes >= 0], weights[codes >= 0]))
    return np.minimum(np.searchsorted(kept, codes), len(kept) - 1), kept
