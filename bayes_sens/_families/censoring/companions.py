"""The sampling error of statistics that are estimated beside a model's coefficients."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import linalg

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._estimation.blocks import Noise, NormalEstimates
from bayes_sens._families.censoring.clusters import cluster_totals
from bayes_sens._numerics.compression import oriented

NEGLECTED = 4e-3  # The share of an average's sampling variance that the noise may leave out.

type Influence = Callable[[Any], Array]
"""Maps rows to what one person in each adds to the error of some estimates: (row, estimate)."""


def covariance_of(influence: Influence, weights: Array, clusters: Array | None) -> Array:
    """Return the sandwich covariance of estimates, over independent people or clusters."""
    size = influence(slice(1)).shape[1]
    if clusters is not None:
        totals = cluster_totals(influence, weights, clusters, size)
        return totals.T @ totals * len(totals) / (len(totals) - 1)
    covariance = np.zeros((size, size))
    for rows in xp.chunks(len(weights), size, max(3e5, 2 * size**2)):
        scaled = influence(rows) * np.sqrt(weights[rows, None])
        covariance += scaled.T @ scaled
    return covariance


def principal_scores(
    covariance: Array, shared: int, floor: Array | float, count: Callable[[Array, Array], int]
) -> tuple[Array, Array]:
    """Return maps from errors to uncorrelated scores, and from those to the statistics' errors.

    The first ``shared`` errors are whitened coefficients, and give the first scores. The rest are
    statistics, whose unexplained part gives principal components; an SD below ``floor`` is rounding
    error. ``count`` says how many components to keep, from their variances and the largest share of
    a statistic's variance that stopping before each would leave out. If none, one idle score stays.
    """
    first, rest = slice(shared), slice(shared, None)
    # The symmetric root keeps each score paired with its own whitened coefficient.
    variance, axes = np.linalg.eigh(covariance[first, first])
    present = variance > 1e-10
    whiten = axes[:, present] / np.sqrt(variance[present]) @ axes[:, present].T
    explained = whiten @ covariance[first, rest]
    sd = np.sqrt(np.diag(covariance)[rest])
    scale = np.where(sd > floor, sd, np.inf)
    left = (covariance[rest, rest] - explained.T @ explained) / scale / scale[:, None]
    variance, axes = np.linalg.eigh(left)
    variance, axes = np.maximum(variance[::-1], 0), oriented(axes[:, ::-1])
    left_out = np.cumsum((axes**2 * variance)[:, ::-1], axis=1)[:, ::-1].max(0)
    wanted = count(variance, left_out)
    variance, axes = variance[: max(wanted, 1)], axes[:, : max(wanted, 1)]
    length = np.sqrt(variance) if wanted else np.inf
    components = axes / length / scale[:, None]
    to_scores = np.asarray(linalg.block_diag(whiten, components))
    to_scores[first, rest] = -whiten @ explained @ components
    own = axes * (variance / length) * (sd * np.isfinite(scale))[:, None]
    return to_scores, np.hstack([explained.T, own])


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
        sd = np.sqrt(np.diag(covariance)[self.shared :])
        floor = 1e-7 * sd.max() + 1e-13

        def count(variance: Array, left_out: Array) -> int:
            return int((left_out > neglected).sum())

        self.axes, self.root = principal_scores(covariance, self.shared, floor, count)
        super().__init__("sampling_noise", self.axes.shape[1] - self.shared)

    def scores(self, values: Values) -> Tensor:
        """Return the scores at given values of this block's variables and the other's."""
        if self.block is None:
            return values[self.name]
        errors = xp.dot(self.block.pack(values) - self.block.centre, self.block.whitener.T)
        return xp.concatenate([errors, values[self.name]], axis=-1)
