"""The user's rows, with the answers that were withheld drawn from the posterior."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import check_size
from bayes_sens._data.completing import MOST_ROWS, completed, spelt_as_in
from bayes_sens._families.tables.counts import Counts, read_answers


def imputed(table: Counts, joints: Iterator[Array], rng: np.random.Generator) -> Iterator[Any]:
    """Share each row's people over their possible answers, by each full table (pattern, cell)."""
    frame, counts, missing = table.source
    answers, people = read_answers(frame, table.levels, counts, missing)
    check_size("people", people.sum(), MOST_ROWS, "Use the posterior's own estimands.")
    names = [frame.find(name) for name in table.levels]
    spellings = [
        spelt_as_in(frame, name, codes, levels)
        for name, codes, levels in zip(names, answers.T, table.levels.values(), strict=True)
    ]
    rows = np.repeat(np.arange(len(frame)), people.astype(int))
    places = {tuple(cell): place for place, cell in enumerate(table.answers.tolist())}
    distinct, inverse = np.unique(answers, axis=0, return_inverse=True)
    observed = np.array([places.get(tuple(cell), -1) for cell in distinct.tolist()])
    observed = observed[inverse.ravel()][rows]
    # Laid out by observed cell, each one's possible answers span a stretch of the cumulative sum.
    order = np.argsort(table.seen_as.ravel(), kind="stable")
    seen_as = table.seen_as.ravel()[order]
    last = np.searchsorted(seen_as, observed, side="right") - 1
    for joint in joints:
        chances = np.maximum(joint.ravel()[order], 1e-300)
        cumulative = np.cumsum(chances / np.bincount(seen_as, chances)[seen_as])
        chosen = np.searchsorted(cumulative, observed + rng.uniform(1e-9, 1, len(rows)))
        cells = order[np.minimum(chosen, last)] % table.size
        pairs, sizes = np.unique(rows * table.size + cells, return_counts=True)
        full = table.complete_answers[pairs % table.size].T
        columns = {
            name: own[codes] for name, own, codes in zip(names, spellings, full, strict=True)
        }
        columns |= {} if counts is None else {frame.find(counts): sizes}
        yield completed(frame, pairs // table.size, columns)
