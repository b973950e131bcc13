"""A few weighted rows that stand in for many, so that a total costs the same at any size."""

import numpy as np
from scipy import sparse

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array

ROWS_PER_FEATURE = 3  # The least number of rows kept for each independent feature.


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
    _, first, kinds = np.unique(mix, return_index=True, return_inverse=True)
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
    first, kinds = distinct_rows(keys)
    if len(first) <= most:
        return first, sum_by(kinds, len(first), loadings)
    weights = weights / weights.sum()
    centre, axes = _whitening(features, weights)

    def basis(rows: Array | slice) -> Array:
        scores = (features[rows] - centre) @ axes
        return np.column_stack([np.ones(len(scores)), scores])

    size = axes.shape[1] + 1
    leverage, order = np.empty(len(keys)), np.zeros(len(keys))
    wanted = np.zeros((size, loadings.shape[1]))
    for piece in xp.chunks(len(keys), features.shape[1]):
        part = basis(piece)
        leverage[piece], order[piece] = np.einsum("ij,ij->i", part, part), part[:, -1]
        wanted += part.T @ loadings[piece]

    # A systematic sample along the main axis. Favouring leverage keeps rare kinds of row in it.
    mass = np.bincount(kinds, weights)
    appeal = 1 + leverage[first] / size
    ranked = np.argsort(order[first], kind="stable")
    reach = np.cumsum((mass * appeal)[ranked])
    count = max(most, ROWS_PER_FEATURE * size)
    stops = (np.arange(count) + np.sqrt(0.2)) / count * reach[-1]
    chosen, hits = np.unique(ranked[np.searchsorted(reach, stops)], return_counts=True)
    share = hits / appeal[chosen]
    root = np.sqrt(share / share.sum())[:, None]
    calibrated = root * np.linalg.lstsq((root * basis(first[chosen])).T, wanted, rcond=1e-7)[0]
    return first[chosen], calibrated


def _whitening(features: Array, weights: Array) -> tuple[Array, Array]:
    """Return the centre, and the map to uncorrelated scores, with the main axis last."""
    centre = weights @ features
    covariance = np.zeros((len(centre), len(centre)))
    for piece in xp.chunks(len(features), len(centre)):
        part = (features[piece] - centre) * np.sqrt(weights[piece, None])
        covariance += part.T @ part
    sd = np.sqrt(np.diag(covariance))
    scale = np.where(sd > 1e-11 * np.abs(centre) + 1e-150, sd, np.inf)
    variance, axes = np.linalg.eigh(covariance / scale / scale[:, None])
    kept = variance > 1e-10
    return centre, (oriented(axes) / scale[:, None])[:, kept] / np.sqrt(variance[kept])


def oriented(axes: Array) -> Array:
    """Fix the sign of each eigenvector, which rounding noise would otherwise decide."""
    return axes * np.where(np.sqrt(np.arange(1, len(axes) + 1)) @ axes < 0, -1.0, 1.0)
