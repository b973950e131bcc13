"""Sampling error when the independent units are clusters of rows."""

from typing import Any

import numpy as np

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array
from bayes_sens._errors import InputError


def cluster_totals(influence: Any, weights: Array, clusters: Array, size: int) -> Array:
    """Sum ``influence(rows)`` over the people of each cluster that has any."""
    totals = np.zeros((clusters.max() + 1, size))
    for rows in xp.chunks(len(weights), size, 1e6):
        np.add.at(totals, clusters[rows], influence(rows) * weights[rows, None])
    return totals[np.bincount(clusters, weights) > 0]


def cluster_root(totals: Array) -> Array:
    """Return a root of the sandwich covariance, from the total influence of each cluster."""
    count, size = totals.shape
    factor = np.linalg.qr(totals, mode="r") * np.sqrt(count / max(count - 1, 1))
    length = np.linalg.norm(factor, axis=0)
    if count <= size or (np.abs(np.diag(factor)) <= 1e-9 * length).any():
        raise InputError(
            f"The {count} clusters cannot determine the covariance of {size} parameters. Use "
            "more clusters than parameters, and no term that singles out one cluster."
        )
    return factor.T * np.sign(np.diag(factor))
