"""A few weighted rows that stand in for many, so that a total costs the same at any size."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import linalg, sparse

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array

ROWS_PER_FEATURE = 3  # The least number of rows kept for each independent feature.
LEAST_SPREAD = 1e-3  # Of a feature among the kept rows, relative to that among all.
SKETCH = 64  # Directions from which the leverage among many features is judged.


def sum_by(labels: Array, count: int, values: Array) -> Array:
    """Add up the rows of a matrix that share a label."""
    size = len(labels)
    return sparse.csc_array((np.ones(size), labels, np.arange(size + 1)), (count, size)) @ values


def distinct_rows(keys: Array) -> tuple[Array, Array]:
    """Return one row of each kind, and each row's kind, whatever the order of the rows."""
    # Sorting one irrational mix of the columns is many times faster than sorting whole rows.
    mix = np.zeros(len(keys))
    for position, column in enumerate(keys.T):
        if (width := np.ptp(column)) > 0:
            mix += (column - column.min()) * (np.exp(np.sin(position + 1)) / width)
    distinct, kinds = np.unique(mix, return_inverse=True)
    first = np.empty(len(distinct), dtype=int)
    first[kinds] = np.arange(len(keys))
    if len(first) < len(keys) and not np.array_equal(keys[first][kinds], keys):
        _, first, kinds = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    return first, kinds


def compress(
    keys: Array, features: Array, weights: Array, loadings: Array, most: int
) -> tuple[Array, Array]:
    """Choose rows, and loadings for them, that reproduce ``loadings.T @ f`` for functions of a row.

    With at most ``most`` distinct rows the result is exact for every function. Otherwise it is
    exact for constants and for combinations of the features, and close for functions near them.

    Parameters
    ----------
    keys : array (row, key)
        Everything about a row that the functions depend on.
    features : array (row, feature)
        Typical functions, evaluated on every row.
    weights : array (row,)
        How much each row counts.
    loadings : array (row, total)
        One column for each weighted total that is wanted.
    most : int
        The number of rows to aim for.

    Returns
    -------
    rows : array (kept,)
    loadings : array (kept, total)
    """
    if not len(keys):
        return np.zeros(0, dtype=int), loadings
    return compress_in_pieces(
        keys,
        lambda rows: (features[rows], loadings[rows]),
        lambda: _moments(features, weights / weights.sum()),
        weights,
        most,
    )


def compress_in_pieces(
    keys: Array,
    read: Callable[[Any], tuple[Array, Array]],
    moments: Callable[[], tuple[Array, Array]],
    weights: Array,
    most: int,
) -> tuple[Array, Array]:
    """Do as `compress` does, in one pass over features and loadings too large to hold.

    ``read(rows)`` gives both for some rows, and ``moments()`` the features' mean and covariance.
    """
    first, kinds = distinct_rows(keys)
    pieces = xp.chunks(len(keys), read(slice(1))[0].shape[1], 1e6)

    def every_kind() -> tuple[Array, Array]:
        return first, np.asarray(sum(sum_by(kinds[p], len(first), read(p)[1]) for p in pieces))

    if len(first) <= most:
        return every_kind()
    centre, covariance = moments()
    axes = _whitening(centre, covariance)
    size = axes.shape[1] + 1
    count = max(most, ROWS_PER_FEATURE * size)
    if len(first) <= count:
        return every_kind()

    # Leverage only guides the sample, so with many axes a random sketch of them will do.
    sketch = axes
    if size > 2 * SKETCH:
        mixes = np.random.default_rng(0).standard_normal((size - 1, SKETCH))
        sketch = np.column_stack([axes @ mixes / np.sqrt(SKETCH), axes[:, -1]])
    leverage = np.ones(len(keys))
    order = np.zeros(len(keys))
    totals = np.zeros((1 + len(centre), 1))
    for piece in pieces:
        features, loadings = read(piece)
        centred = features - centre
        scores = centred @ sketch
        leverage[piece] += np.einsum("ij,ij->i", scores, scores)
        order[piece] = scores[:, -1:].sum(1)
        totals = totals + np.vstack([loadings.sum(0), centred.T @ loadings])
    wanted = np.vstack([totals[0], axes.T @ totals[1:]])

    # A systematic sample along the main axis. Favouring leverage keeps rare kinds of row in it.
    appeal = 1 + leverage[first] / size
    ranked = np.argsort(order[first])
    reach = np.cumsum((np.bincount(kinds, weights) * appeal)[ranked])
    while count < len(first):
        stops = (np.arange(count) + np.sqrt(0.2)) / count * reach[-1]
        chosen, hits = np.unique(ranked[np.searchsorted(reach, stops)], return_counts=True)
        share = hits / appeal[chosen]
        sample = np.column_stack([np.ones(len(share)), (read(first[chosen])[0] - centre) @ axes])
        if (loadings := _calibrated(sample, share / share.sum(), wanted)) is not None:
            return first[chosen], loadings
        count += count // 2
    return every_kind()


def _calibrated(features: Array, shares: Array, wanted: Array) -> Array | None:
    """Return loadings near ``shares`` with the wanted totals (Deville and Särndal 1992).

    The first column is kept from going negative, which could give equations a second root. If that
    cannot be done, there is no result.
    """
    loadings = None
    used = np.ones(len(shares), dtype=bool)
    for _ in range(15):
        scaled = features[used] * np.sqrt(shares[used, None])
        try:
            factor = linalg.cho_factor(scaled.T @ scaled)
        except np.linalg.LinAlgError:
            return None
        if factor[0].diagonal().min() < LEAST_SPREAD:
            return None
        solved = linalg.cho_solve(factor, wanted if loadings is None else wanted[:, :1])
        found = shares[:, None] * (features @ solved)
        loadings = found if loadings is None else loadings
        if ((found[:, 0] > 0) == used).all():
            loadings[:, 0] = found[:, 0] * used
            return loadings
        used = found[:, 0] > 0
    return None


def _moments(features: Array, weights: Array) -> tuple[Array, Array]:
    centre = weights @ features
    covariance = np.zeros((len(centre), len(centre)))
    for piece in xp.chunks(len(features), len(centre)):
        part = (features[piece] - centre) * np.sqrt(weights[piece, None])
        covariance += part.T @ part
    return centre, covariance


def _whitening(centre: Array, covariance: Array) -> Array:
    """Return the map to uncorrelated scores, with the main axis last."""
    sd = np.sqrt(np.diag(covariance))
    scale = np.where(sd > 1e-11 * np.abs(centre) + 1e-150, sd, np.inf)
    variance, axes = np.linalg.eigh(covariance / scale / scale[:, None])
    kept = variance > 1e-10
    return (oriented(axes) / scale[:, None])[:, kept] / np.sqrt(variance[kept])


def oriented(axes: Array) -> Array:
    """Fix the sign of each eigenvector, which rounding noise would otherwise decide."""
    return axes * np.where(np.sqrt(np.arange(1, len(axes) + 1)) @ axes < 0, -1.0, 1.0)
