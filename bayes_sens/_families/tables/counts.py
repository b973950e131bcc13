"""An incomplete table: who gave which answers, and which complete cells each could be in."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import compress
from math import prod
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError, check_size, listing
from bayes_sens._data.columns import places, token
from bayes_sens._data.frames import Frame

MOST_CELLS = 10_000
MOST_LINKS = 2_000_000  # Complete cells times patterns of nonresponse.
_FOR_SURVEYS = (
    "A table takes no survey weights: give them, unrounded, to MissingOutcome(..., "
    'family="binomial", design=bs.SurveyDesign(weights=...)).'
)
_SMALLER = "Use fewer variables or merge levels."


class Counts:
    """Counts over every cell of each pattern of nonresponse that occurs.

    Attributes
    ----------
    levels : dict
        Each variable's levels.
    patterns : array
        Which variables each pattern lacks: (pattern, variable), the fullest pattern first.
    answers : array
        Each observed cell's level numbers, -1 where withheld: (observed cell, variable).
    counts : array
        The people in each observed cell.
    reading : dict, optional
        What displays should say about how the rows were read.
    """

    source: tuple[Frame, Any, list]
    """The user's frame, its column of counts and its codes for no answer, if it was read."""

    def __init__(
        self,
        levels: dict[Any, list],
        answers: Array,
        counts: Array,
        reading: dict[str, str] | None = None,
    ) -> None:
        self.levels = levels
        self._reading = reading or {}
        self.shape = tuple(len(v) for v in levels.values())
        self.size = prod(self.shape)
        padded = tuple(size + 1 for size in self.shape)
        keys, inverse = np.unique(np.ravel_multi_index(tuple(answers.T + 1), padded), False, True)
        totals = np.bincount(inverse, counts)
        keys = keys[totals > 0]
        totals = totals[totals > 0]
        self.patterns = np.unique(np.transpose(np.unravel_index(keys, padded)) == 0, axis=0)
        links = len(self.patterns) * self.size
        check_size("pairs of a cell and a pattern of nonresponse", links, MOST_LINKS, _SMALLER)
        grids = [np.where(p, -1, self.complete_answers) for p in self.patterns]
        seen = [np.ravel_multi_index(tuple(grid.T + 1), padded) for grid in grids]
        cells = [np.unique(keys_seen, return_inverse=True) for keys_seen in seen]
        offsets = np.cumsum([0, *(len(own) for own, _ in cells)])
        self.seen_as = np.array([at + i for at, (_, i) in zip(offsets, cells, strict=False)])
        """The observed cell of each complete cell under each pattern: (pattern, cell)."""
        every = np.concatenate([own for own, _ in cells])
        self.answers = np.transpose(np.unravel_index(every, padded)) - 1
        found = np.minimum(np.searchsorted(keys, every), len(keys) - 1)
        self.counts = np.where(keys[found] == every, totals[found], 0.0)
        self.total = float(self.counts.sum())
        self.shares = self.counts / self.total

    @cached_property
    def complete_answers(self) -> Array:
        """Each complete cell's level numbers: (cell, variable)."""
        return np.indices(self.shape).reshape(len(self.shape), -1).T

    @cached_property
    def gather(self) -> Any:
        """The sparse matrix that sums complete cells into observed ones."""
        columns = np.tile(np.arange(self.size), len(self.patterns))
        return sparse.csr_array((np.ones(len(columns)), (self.seen_as.ravel(), columns)))

    @cached_property
    def scatter(self) -> Any:
        """The transpose of ``gather``."""
        return self.gather.T.tocsr()

    @cached_property
    def collapse(self) -> Any:
        """The sparse matrix that sums a flat (pattern, cell) table into observed cells."""
        size = self.seen_as.size
        return sparse.csr_array((np.ones(size), (self.seen_as.ravel(), np.arange(size))))

    @property
    def pattern_labels(self) -> list[str]:
        """What each pattern lacks, in words."""
        names = np.array([str(name) for name in self.levels])
        return [" and ".join(names[pattern]) or "nothing" for pattern in self.patterns]

    @property
    def has_complete_cases(self) -> bool:
        """Whether anyone answered everything. If so, their cells come first."""
        return not self.patterns[0].any()

    @cached_property
    def complete_counts(self) -> Array:
        """The people who answered everything, by complete cell."""
        return self.counts[: self.size] if self.has_complete_cases else np.zeros(self.size)

    @cached_property
    def fully_observed(self) -> list[Any]:
        """The variables that nobody withheld."""
        return list(compress(self.levels, ~self.patterns.any(0)))

    def labels(self, answers: Array) -> list[str]:
        """Name cells by their answers, with * for one that is withheld."""
        names = [np.array([*map(str, levels), "*"]) for levels in self.levels.values()]
        columns = (own[column] for own, column in zip(names, answers.T, strict=True))
        return [", ".join(cell) for cell in zip(*columns, strict=True)]

    def with_counts(self, counts: Array) -> Counts:
        """Return the table of other people in the same observed cells."""
        return Counts(self.levels, self.answers, counts)

    def with_complete_cases(self, added: Array) -> Counts:
        """Return the table with more people in each complete cell."""
        answers = np.vstack([self.answers, self.complete_answers])
        return Counts(self.levels, answers, np.concatenate([self.counts, added]))

    def margin(self, variables: Sequence[Any]) -> Counts:
        """Collapse onto some of the variables."""
        axes = [list(self.levels).index(name) for name in variables]
        return Counts({v: self.levels[v] for v in variables}, self.answers[:, axes], self.counts)

    @property
    def facts(self) -> dict[str, str]:
        """A summary for displays."""
        complete = self.complete_counts.sum()
        facts = {"People": f"{self.total:,.0f}, of whom {complete:,.0f} gave every answer"}
        for (name, levels), column in zip(self.levels.items(), self.answers.T, strict=True):
            absent = self.counts[column < 0].sum()
            facts[f"Variable {name}"] = f"{', '.join(map(str, levels))}; missing for {absent:,.0f}"
        return facts | self._reading


def read_counts(
    data: Any, variables: Mapping[Any, Sequence], counts: Any, missing: Iterable[Any]
) -> Counts:
    """Read one row per person, or rows with a column of counts."""
    levels = read_levels(variables)
    check_size("cells", prod(len(v) for v in levels.values()), MOST_CELLS, _SMALLER)
    frame = Frame(data)
    # Without counts, a blank row is a person who answered nothing.
    frame = frame if counts is None else frame.without_empty_rows()
    missing = (
        list(missing) if pd.api.types.is_list_like(missing) else [missing] * (missing is not None)
    )
    columns = [frame.find(name, "The variable") for name in levels]
    if len(set(columns)) < len(columns):
        raise InputError(f"variables names one column twice: {listing(levels)}.")
    answers, weights = read_answers(frame, levels, counts, missing)
    silent = [name for name, a in zip(levels, answers.T, strict=True) if not weights[a >= 0].sum()]
    if silent:
        raise InputError(
            f"Nothing is observed on {listing(silent)}: nobody answered. Leave it out of variables."
        )
    table = Counts(levels, answers, weights, frame.facts)
    table.source = (frame.snapshot(), counts, missing)
    return table


def read_answers(frame: Frame, levels: dict, counts: Any, missing: list) -> tuple[Array, Array]:
    """Return each row's level numbers, -1 where withheld, and how many people it stands for."""
    weights = np.ones(len(frame))
    if counts is not None:
        weights = frame.counts(frame.find(counts, "counts"), _FOR_SURVEYS)
    answers = np.column_stack([frame.codes(name, own, missing) for name, own in levels.items()])
    return answers, weights


def read_levels(variables: Mapping[Any, Sequence]) -> dict[Any, list]:
    """Check a mapping from columns to their levels."""
    if not isinstance(variables, Mapping) or not variables:
        raise InputError('variables must map columns to their levels: {"vote": ["yes", "no"]}.')
    result = {}
    for name, given in variables.items():
        levels = [] if isinstance(given, str | set) or not np.iterable(given) else list(given)
        usable = all(not pd.isna(level) and token(level) != "" for level in levels)
        if len(levels) < 2 or not usable or None in places(levels, levels):
            raise InputError(
                f"The levels of {name!r} are {given!r}. List two or more distinct answers, in "
                "order, and leave out those that mean no answer."
            )
        result[name] = levels
    return result
