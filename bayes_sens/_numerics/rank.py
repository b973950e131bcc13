"""Factorising a design, and refusing one whose coefficients cannot be told apart."""

from collections.abc import Sequence

import numpy as np
from scipy import linalg

from bayes_sens._core.arrays import Array, chunks
from bayes_sens._core.errors import InputError, listing

COLLINEAR = 1e-8  # The share of a column's spread that the columns before it must leave.


def triangular(matrix: Array, weights: Array, last: Array | None = None) -> Array:
    """Return upper triangular ``R`` with ``R'R = X'WX``, where ``last`` is a further column.

    Columns are centred while they are factorised, so a large offset costs no accuracy.
    """
    parts = [matrix] if last is None else [matrix, last[:, None]]
    shift = np.concatenate([weights @ part for part in parts]) / weights.sum()
    shift *= _has_intercept(matrix)
    shift[0] = 0
    factor = np.zeros((len(shift), len(shift)))
    for rows in chunks(len(matrix), len(shift), max(5e4, 8 * len(shift) ** 2)):
        block = (np.hstack([part[rows] for part in parts]) - shift) * np.sqrt(weights[rows, None])
        factor = np.linalg.qr(np.vstack([factor, block]), mode="r")
    factor[0] += factor[0, 0] * shift
    return factor * np.where(np.diag(factor) < 0, -1.0, 1.0)[:, None]


def check_rank(
    matrix: Array,
    names: Sequence[str],
    weights: Array,
    rows: str = "rows",
    last: Array | None = None,
) -> Array:
    """Refuse too few rows, and constant or collinear columns. Return `triangular`."""
    count = weights.sum()
    size = len(names)
    if count <= size:
        raise InputError(
            f"There are {count:g} {rows} for {size} coefficients. The model needs more rows than "
            "coefficients: add data or remove terms."
        )
    whole = triangular(matrix, weights, last)
    factor = whole[:size, :size]
    first = int(_has_intercept(matrix))
    length = np.linalg.norm(factor, axis=0)
    spread = np.linalg.norm(factor[first:], axis=0)
    if constant := [names[j] for j in range(first, size) if spread[j] <= 1e-13 * length[j]]:
        raise InputError(
            f"{listing(constant)} is constant among the {rows}, so it has no coefficient. "
            "Remove it from the formula."
        )
    for j in np.flatnonzero(np.diag(factor) <= COLLINEAR * spread).tolist():
        shares = np.abs(linalg.solve_triangular(factor[:j, :j], factor[:j, j])) * spread[:j]
        others = [names[int(i)] for i in np.flatnonzero(shares > 1e-6 * spread[j])]
        raise InputError(
            f"{names[j]!r} is collinear with {listing(others)} among the {rows}. Remove one of "
            "them from the formula."
        )
    return whole


def _has_intercept(matrix: Array) -> bool:
    return bool((matrix[:, 0] == 1).all())
