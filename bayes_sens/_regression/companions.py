"""The sampling error of statistics that are estimated beside a model's coefficients."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import linalg

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Tensor, Values
from bayes_sens._engine.blocks import Noise, NormalEstimates
from bayes_sens._regression.compression import oriented
from bayes_sens._regression.linear import cluster_totals

type Influence = Callable[[Any], Array]
"""Maps rows to what one person in each adds to the error of some estimates: (row, estimate)."""


def covariance_of(influence: Influence, weights: Array, clusters: Array | None) -> Array:
    """Return the sandwich covariance of estimates, over independent people or clusters."""
    size = influence(slice(1)).shape[1]
    if clusters is not None:
        totals = cluster_totals(influence, weights, clusters, size)
        return totals.T @ totals * len(totals) / (len(totals) - 1)
    covariance = np.zeros((size, size))
    for rows in xp.chunks(len(weights), size, 3e5):
        scaled = influence(rows) * np.sqrt(weights[rows, None])
        covariance += scaled.T @ scaled
    return covariance


class Companions(Noise):
    """Standard normal scores that span the error of statistics with a covariance of any rank.

    Parameters
    ----------
    covariance : array
        That of ``block``'s whitened errors, followed by statistics in comparable units.
    block : NormalEstimates, optional
        Estimates with which the statistics are correlated. Its errors are the first scores.
    neglected : float
        The share of any statistic's variance that the scores may leave out.

    Attributes
    ----------
    axes : array (estimate, score)
        Maps errors, laid out as in ``covariance``, to the scores.
    root : array (statistic, score)
        Maps the scores to the statistics' errors.
    """

    def __init__(
        self, covariance: Array, block: NormalEstimates | None = None, neglected: float = 1e-9
    ) -> None:
        self.block, self.shared = block, 0 if block is None else len(block.centre)
        first, rest = slice(self.shared), slice(self.shared, None)
        variance, axes = np.linalg.eigh(covariance[first, first])
        whiten = axes / np.sqrt(variance) @ axes.T
        explained = whiten @ covariance[first, rest]
        sd = np.sqrt(np.diag(covariance)[rest])
        scale = np.where(sd > 1e-7 * sd.max() + 1e-13, sd, np.inf)  # The rest is rounding error.
        left = (covariance[rest, rest] - explained.T @ explained) / scale / scale[:, None]
        variance, axes = np.linalg.eigh(left)
        variance, axes = np.maximum(variance[::-1], 0), oriented(axes[:, ::-1])
        left_out = np.cumsum((axes**2 * variance)[:, ::-1], axis=1)[:, ::-1].max(0)
        count = max(1, int((left_out > neglected).sum()))
        length = np.where(left_out[:count] > neglected, np.sqrt(variance[:count]), np.inf)
        components = axes[:, :count] / length / scale[:, None]
        self.axes = np.asarray(linalg.block_diag(whiten, components))
        self.axes[first, rest] = -whiten @ explained @ components
        own = axes[:, :count] * (variance[:count] / length) * (sd * np.isfinite(scale))[:, None]
        self.root = np.hstack([explained.T, own])
        super().__init__("sampling_noise", count)

    def scores(self, values: Values) -> Tensor:
        """Return the scores at given values of this block's variables and the other's."""
        if self.block is None:
            return values[self.name]
        errors = xp.dot(self.block.pack(values) - self.block.centre, self.block.whitener.T)
        return xp.concatenate([errors, values[self.name]], axis=-1)
