"""Who is missing, in which arm, and which of them are shifted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bayes_sens._engine.arrays import Array
from bayes_sens._errors import InputError, check_size, listing
from bayes_sens._input.frames import Frame
from bayes_sens._input.grouping import read_groups
from bayes_sens._regression.outcomes import Outcomes, read_outcomes

MOST_LEVELS = 20


@dataclass(frozen=True)
class Dropouts:
    """A regression's rows, each with its arm and whether that arm's delta applies to it."""

    rows: Outcomes
    shifted: Array
    arm: Array
    levels: list[Any]
    """The arms' names; empty without ``by``."""
    uses: dict[str, list[int]]
    """The design's columns that depend on each covariate."""
    changing: list[int]
    """The design's columns that depend on the arm."""
    under: list[Array]
    """Those columns with everyone put in each arm."""

    @property
    def arms(self) -> int:
        """The number of deltas."""
        return max(1, len(self.levels))

    def flags(self, rows: Any = slice(None)) -> Array:
        """Return 1 where a delta applies to a row: (row, delta)."""
        return 1.0 * (self.shifted[rows, None] & (self.arm[rows, None] == np.arange(self.arms)))

    def designs(self, rows: Any = slice(None)) -> list[Array]:
        """Return the design of some rows with everyone put in each arm."""
        designs = [self.rows.matrix[rows].copy() for _ in self.levels]
        for design, columns in zip(designs, self.under, strict=True):
            design[:, self.changing] = columns[rows]
        return designs

    def redrawn(self, rows: Array, y: Array) -> Self:
        """Return independent people like some rows, with new outcomes."""
        return replace(
            self,
            rows=self.rows.redrawn(rows, y),
            shifted=self.shifted[rows],
            arm=self.arm[rows],
            under=[_lean(columns[rows]) for columns in self.under],
        )


def read_dropouts(
    frame: Frame,
    formula: str,
    binary: bool,
    by: Mapping[str, Sequence[Any]] | None,
    nonignorable: str | None,
    weights: str | None,
    cluster: str | None,
    most: int,
) -> Dropouts:
    """Read and check the data of a `MissingOutcome`, with at ``most`` so many coefficients."""
    groups = read_groups(frame, by)
    check_size("levels of by", len(groups.levels) if groups else 0, MOST_LEVELS, "Merge some.")
    rows, design, kept = read_outcomes(
        frame, formula, weights, cluster, binary=binary, groups=groups, most=most
    )
    shifted = ~rows.seen
    if nonignorable is not None:
        name = frame.find(nonignorable, "nonignorable")
        marks, needed = frame.flags(name, allow_missing=True), np.zeros(len(frame), dtype=bool)
        needed[kept] = shifted
        frame.require(
            ~(needed & np.isnan(marks)), name, "must be given where the outcome is missing"
        )
        shifted = shifted & (marks[kept] == 1)
    if groups is None:
        return Dropouts(rows, shifted, np.zeros(len(shifted), dtype=int), [], design.uses, [], [])
    if groups.column not in design.uses:
        raise InputError(
            f"by names {groups.column!r}, which is not in the formula, so its levels could not "
            "differ. Add it to the formula."
        )
    arm, changing = groups.codes[kept], design.uses[groups.column]
    if empty := [level for k, level in enumerate(groups.levels) if not rows.seen[arm == k].any()]:
        raise InputError(
            f"No outcome is observed where {groups.column!r} is {listing(empty)}, so there is "
            "nothing to compare the missing ones with. Remove that level from by and the data."
        )
    under = [_lean(design.at(groups.column, level)[:, changing][kept]) for level in groups.levels]
    return Dropouts(rows, shifted, arm, groups.levels, design.uses, changing, under)


def _lean(columns: Array) -> Array:
    """Store once a row that is the same for everyone, as when the arm is in no interaction."""
    same = (columns == columns[0]).all()
    return np.broadcast_to(columns[0].copy(), columns.shape) if same else columns
