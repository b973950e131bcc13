"""Who is missing, in which arm, and which of them are shifted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any, Self

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError, check_size, listing
from bayes_sens._data.grouping import read_groups
from bayes_sens._data.samples import SampleReader
from bayes_sens._estimation.sample import Sample
from bayes_sens._families.missing_outcome.gaps import Gaps

MOST_LEVELS = 20


@dataclass(frozen=True)
class Dropouts:
    """A regression's rows, each with its arm and whether that arm's delta applies to it."""

    analysis: Sample
    completion: Sample
    """The same rows, with the design that predicts missing outcomes. It spans the analysis's."""
    shifted: Array
    arm: Array
    by: str = ""
    levels: Sequence[Any] = ()
    under: Sequence[Array] = ()
    """The `changing` columns with everyone put in each arm, or one row if it suits everyone."""
    gaps: Gaps | None = None
    """How any gaps in ``completion`` were filled."""

    @property
    def changing(self) -> list[int]:
        """The design's columns that depend on the arm."""
        return self.analysis.uses.get(self.by, [])

    @property
    def deltas(self) -> list[str]:
        """The names of the sensitivity parameters."""
        return [f"delta_{level}" for level in self.levels] or ["delta"]

    @property
    def enriched(self) -> bool:
        """Whether the completion model has terms that the analysis lacks."""
        return self.completion is not self.analysis

    @cached_property
    def flags(self) -> Array:
        """True where a delta applies to a row: (delta, row)."""
        return self.shifted & (self.arm == np.arange(len(self.deltas))[:, None])

    def designs(self, rows: Any) -> list[Array]:
        """Return the design of some rows as it is, and with everyone put in each arm."""
        designs = [self.analysis.matrix[rows]]
        for columns in self.under:
            designs.append(designs[0].copy())
            designs[-1][:, self.changing] = columns if len(columns) == 1 else columns[rows]
        return designs

    def fitted_means(self, theta: Array) -> tuple[Array, Array]:
        """Return the mean fitted value under each of the `designs`, and its slope in ``theta``."""
        sample = self.analysis
        totals = 0.0
        for rows in xp.chunks(len(self.arm), len(theta) * (1 + len(self.levels)), 1e6):
            shares = sample.sampling.shares[rows]
            parts = []
            for design in self.designs(rows):
                mean, slope = sample.response.curve(design @ theta + sample.offset[rows])
                parts.append(np.append(mean @ shares, slope * shares @ design))
            totals = totals + np.array(parts)
        return np.array(totals)[:, 0], np.array(totals)[:, 1:]

    def redrawn(self, rows: Array, y: Array) -> Self:
        """Return independent people like some rows, with new outcomes."""
        analysis = self.analysis.redrawn(rows, y)
        return replace(
            self,
            analysis=analysis,
            completion=self.completion.redrawn(rows, y) if self.enriched else analysis,
            shifted=self.shifted[rows],
            arm=self.arm[rows],
            gaps=None,
            under=[columns if len(columns) == 1 else columns[rows] for columns in self.under],
        )


def read_dropouts(
    reader: SampleReader,
    formula: str,
    by: Mapping[str, Sequence[Any]] | None,
    nonignorable: str | None,
    completion: str | None,
    most: int,
) -> Dropouts:
    """Read the designs, with at ``most`` so many coefficients, and who is in which arm."""
    groups = read_groups(reader.frame, by)
    check_size("levels of by", len(groups.levels) if groups else 0, MOST_LEVELS, "Merge some.")
    design = reader.design(groups=groups, most=most)
    analysis = predictors = reader.sample(design)
    gaps = None
    if completion is not None:
        if not isinstance(completion, str) or "~" not in completion:
            raise InputError(f"completion is {completion!r}. Give terms, as in '~ arm * baseline'.")
        joined = f"{formula} + ({completion.partition('~')[2]})"
        options = {"groups": groups, "argument": "completion", "most": most}
        richer = reader.design(joined, allow_missing=True, **options)
        if len(richer.names) > len(design.names):
            predictors, gaps = _filled(reader.sample(richer))
        analysis.facts["Completion"] = completion
    shifted = _read_shifted(reader, nonignorable)
    if groups is None:
        return Dropouts(analysis, predictors, shifted, np.zeros(len(shifted), int), gaps=gaps)
    if groups.column not in design.uses:
        raise InputError(
            f"by names {groups.column!r}, which is not in the formula, so its levels could not "
            "differ. Add it to the formula."
        )
    arm = groups.codes[reader.kept]
    observed = np.bincount(arm, analysis.sampling.weights * analysis.seen, len(groups.levels))
    if not observed.all():
        empty = [groups.levels[k] for k in np.flatnonzero(observed == 0)]
        raise InputError(
            f"No outcome is observed where {groups.column!r} is {listing(empty)}, so there is "
            "nothing to compare the missing ones with. Check the level's spelling; if it is right, "
            "the data say nothing about that arm."
        )
    changing = design.uses[groups.column]
    under = [design.at(groups.column, level)[:, changing][reader.kept] for level in groups.levels]
    under = [columns[:1].copy() if (columns == columns[0]).all() else columns for columns in under]
    return Dropouts(analysis, predictors, shifted, arm, groups.column, groups.levels, under, gaps)


def _filled(sample: Sample) -> tuple[Sample, Gaps | None]:
    blank = np.isnan(sample.matrix).any(0)
    if not blank.any():
        return sample, None
    if sample.response.name != "gaussian":
        raise InputError(
            f"completion has missing values in {listing(compress(sample.names, blank))}. They are "
            "predicted for a gaussian outcome only. Name only the visits that everyone has."
        )
    gaps = Gaps(sample)
    return replace(sample, matrix=gaps.matrix), gaps


def _read_shifted(reader: SampleReader, nonignorable: str | None) -> Array:
    missing = np.isnan(reader.y)
    if nonignorable is None:
        return missing
    frame = reader.frame
    name = frame.find(nonignorable, "nonignorable")
    marks = frame.flags(name, allow_missing=True)
    needed = np.zeros(len(frame), dtype=bool)
    needed[reader.kept] = missing
    frame.require(~(needed & np.isnan(marks)), name, "must be given where the outcome is missing")
    return missing & (marks[reader.kept] == 1)
