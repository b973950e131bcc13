"""Sampling error when the independent units are clusters of rows."""

from typing import Any

import numpy as np
from scipy import linalg

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError
from bayes_sens._estimation.blocks import Block, NormalEstimates

LEAST_LEVERAGE = 0.005  # Less changes a standard error by under a quarter of a percent.
LEAST_DOF = 2.0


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


class Leverage:
    """How unevenly the clusters bear on a regression (Bell and McCaffrey 2002).

    A fit passes close to a cluster with much leverage, so the plain sandwich understates the
    error; and where few clusters hold an estimate's variance, its own estimate is noisy.

    Parameters
    ----------
    design, residuals : array
        Scaled by row as in weighted least squares, so that the residuals have equal variances.
    root : array
        A root of the inverse of that design's weighted cross product.
    weights, clusters : array (row,)
        Frequencies, and cluster numbers.
    """

    def __init__(
        self, design: Array, residuals: Array, root: Array, weights: Array, clusters: Array
    ) -> None:
        self._design, self._root, self._weights, self._clusters = design, root, weights, clusters
        people = np.bincount(clusters, weights)
        present, pairs = np.flatnonzero(people), people @ (people - 1)
        squares = weights @ residuals**2
        products = (np.bincount(clusters, weights * residuals) ** 2).sum() - squares
        self._correlation = np.clip(products * people.sum() / (squares * max(pairs, 1)), 0, 1)
        traces = self._totals(lambda rows: ((design[rows] @ root) ** 2).sum(1, keepdims=True), 1)
        order = np.argsort(clusters, kind="stable")
        starts, stops = (np.searchsorted(clusters[order], present, s) for s in ("left", "right"))
        self._axes: dict[int, tuple[Array, Array]] = {}
        self._greatest = np.zeros(len(present))
        for place in np.flatnonzero(traces > LEAST_LEVERAGE):
            rows = order[starts[place] : stops[place]]
            whitened = np.sqrt(weights[rows, None]) * design[rows] @ root
            _, sizes, axes = np.linalg.svd(whitened, full_matrices=False)
            # A term that belongs to this cluster alone leaves no residual to restore.
            leverages = np.where(sizes**2 < 1 - 1e-8, sizes**2, 0)
            self._axes[int(place)], self._greatest[place] = (leverages, axes), leverages.max()

    def _totals(self, terms: Any, size: int) -> Array:
        return cluster_totals(terms, self._weights, self._clusters, size)

    def restored(self, totals: Array) -> Array:
        """Give back to each cluster's influence what the fit took, in place of G / (G - 1).

        ``totals`` is as from `cluster_totals`, with the coefficients in the first columns.
        """
        size, totals = len(self._root), totals.copy()
        scores = np.linalg.solve(self._root, totals[:, :size].T).T
        for place, (leverages, axes) in self._axes.items():
            scores[place] += ((1 - leverages) ** -0.5 - 1) * (axes @ scores[place]) @ axes
        totals[:, :size] = scores @ self._root.T * np.sqrt(1 - 1 / max(len(totals), 2))
        return totals

    def dof(self, contrasts: Array) -> Array:
        """Return Satterthwaite's degrees of freedom for each row of ``contrasts``."""
        pulls = self._root @ (contrasts @ self._root).T
        squares, sums = (
            self._totals(lambda rows, k=k: (self._design[rows] @ pulls) ** k, len(contrasts))
            for k in (2, 1)
        )
        parts = (1 - self._correlation) * squares + self._correlation * sums**2 + 1e-300
        shares = parts / parts.sum(0)
        dof = 1 / ((1 / (1 - self._greatest)) @ shares**2)
        return np.minimum(np.maximum(dof, LEAST_DOF), len(parts) - 1)


class ClusteredEstimates(NormalEstimates):
    """A regression's estimates, with their cluster-robust covariance and Student's likelihood.

    That has the least degrees of freedom of the ``main`` contrasts or, without any, the median of
    the coefficients'.

    Attributes
    ----------
    stretch : array
        Maps errors with the plain sandwich's covariance to errors with this one.
    """

    def __init__(self, model: Block, totals: Array, leverage: Leverage, main: Array | None) -> None:
        self.leverage, plain = leverage, cluster_root(totals)
        root = cluster_root(leverage.restored(totals))
        # The symmetric root, in whitened errors, does not depend on how the terms are coded.
        axes, factors, _ = np.linalg.svd(linalg.solve_triangular(plain, root, lower=True))
        self.stretch = linalg.solve_triangular(plain.T, (plain @ (axes * factors) @ axes.T).T).T
        each = np.eye(model.variables[0].size)
        dof = np.median(leverage.dof(each)) if main is None else leverage.dof(main).min()
        super().__init__(model.variables, model.coords, model.solve({}).centre[0], root, float(dof))
