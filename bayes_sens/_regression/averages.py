"""Population averages of row terms, with their own sampling error.

An average over the rows misses the population's by an error that is correlated with the error of
the coefficients. It is written as a combination of the whitened coefficient error and a few
further standard normals, the principal components of what the coefficients leave unexplained.
Each of these has a loading on every row, so the error of any term is one more weighted total.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Tensor, Values
from bayes_sens._engine.blocks import Block, Noise
from bayes_sens._regression.companions import NEGLECTED, principal_scores
from bayes_sens._regression.compression import compress, sum_by

MOST_COMPONENTS = 8  # For each group.


class Averages(Noise):
    """A block that turns terms on a few rows into population averages.

    Parameters
    ----------
    name : str
        The name of the block's standard normal variables.
    terms : array (row, term)
        Every row's terms at the estimates, for a grid of the sensitivity parameters. Averages of
        their combinations are exact; include any difference of terms that is itself an estimand.
    keys : array (row, key)
        Everything about a row that its terms depend on.
    blocks : sequence of Block
        The blocks whose estimates come from the same rows. None may depend on a sensitivity
        parameter.
    influence : array (row, variable)
        For the blocks' variables laid end to end: estimate minus truth is ``weights @ influence``.
    slopes : array (row, slope), optional
        The terms' derivatives in those variables, on which the kept rows are also calibrated.
    weights : array (row,), optional
        Counts of identical rows or, if ``frequency`` is false, sampling weights.
    cluster, groups : integer array (row,), optional
        Codes from zero: of the independent units, and of the sets of rows averaged separately.
    modelled : boolean array (row,), optional
        The rows whose terms vary with the parameters. Only these are ever kept.
    most : int
        The number of rows to keep in each group; with no more distinct rows, all are kept.
    inflation : float
        A small-sample factor for the variance.
    drift : array (variable,), optional
        The variables' posterior mean less their estimate. Giving it turns on two small-sample
        corrections to the posterior, which leave estimates and standard errors alone: the error
        keeps a mean of zero, and it widens as Student's distribution would.

    Attributes
    ----------
    rows : list of integer arrays
        For each group, the rows on which to evaluate the terms.
    """

    def __init__(
        self,
        name: str,
        terms: Array,
        keys: Array,
        blocks: Sequence[Block],
        influence: Array,
        *,
        slopes: Array | None = None,
        weights: Array | None = None,
        frequency: bool = True,
        cluster: Array | None = None,
        groups: Array | None = None,
        modelled: Array | None = None,
        most: int = 128,
        inflation: float = 1.0,
        drift: Array | None = None,
    ) -> None:
        count = len(terms)
        weights = np.ones(count) if weights is None else weights
        groups = np.zeros(count, dtype=int) if groups is None else groups
        modelled = np.ones(count, dtype=bool) if modelled is None else modelled
        self._blocks = tuple(blocks)
        self._centre, self._whitener = _whitened_errors(blocks)
        self._drift = None if drift is None else drift @ self._whitener
        self._sizes = np.bincount(groups, weights if frequency else None)
        scores = np.sqrt(inflation) * _unit_scores(
            terms, influence @ self._whitener, weights, frequency, cluster, groups
        )
        super().__init__(name, scores.shape[1] - self._whitener.shape[1])

        self.rows: list[Array] = []
        self._loadings: list[Array] = []
        self._known: list[Array] = []
        for group in range(groups.max() + 1):
            members = np.flatnonzero((groups == group) & (weights > 0))
            share = weights[members] / weights[members].sum()
            own = scores[members]
            loadings = share[:, None] * np.column_stack([np.ones(len(own)), own - share @ own])
            varies = modelled[members]
            rows = members[varies]
            features = terms[rows] if slopes is None else np.hstack([terms[rows], slopes[rows]])
            kept, kept_loadings = compress(
                keys[rows], features, share[varies], loadings[varies], most
            )
            self.rows.append(rows[kept])
            self._loadings.append(kept_loadings)
            self._known.append(terms[members[~varies]].T @ loadings[~varies])

    def mean(
        self,
        terms: Tensor,
        values: Values,
        group: int = 0,
        *,
        known: int | None = None,
        top: float | None = None,
        noisy: bool = True,
    ) -> Tensor:
        """Return the population average of a term.

        Parameters
        ----------
        terms : tensor (..., kept row)
            The term on ``rows[group]``.
        values : mapping
            The variables of this block and of those that it was given.
        group : int
            The group over which to average.
        known : int, optional
            The column of the constructor's ``terms`` that the rows not ``modelled`` contribute.
        top : float, optional
            For a term between zero and ``top``: the error then acts on the logit scale, or on the
            log scale if ``top`` is infinite.
        noisy : bool
            If false, return the average over the sample's own rows instead.
        """
        loadings = self._loadings[group]
        totals = xp.dot(terms, loadings) if len(loadings) else np.zeros(loadings.shape[1])
        if known is not None:
            totals = totals + self._known[group][known]
        mean, split = totals[..., 0], 1 + self._whitener.shape[1]
        if not noisy:
            return mean
        whitened: Tensor = np.zeros(split - 1)
        start = 0
        for block in self._blocks:
            part = slice(start, start := start + sum(v.size for v in block.variables))
            offset = block.pack(values) - self._centre[part]
            whitened = whitened + xp.dot(offset, self._whitener[part])
        widening: Tensor = 1.0
        if self._drift is not None:
            # This is zero and flat at the estimate, and averages one over the posterior.
            away = -xp.expm1(-(whitened**2).sum(-1)) / (1 - 3 ** (-len(self._drift) / 2))
            whitened = whitened - xp.column(away) * self._drift
            widening = 1 + away * (1.5 / self._sizes[group])
        error = (totals[..., 1:split] * whitened).sum(-1)
        error = widening * (error + (totals[..., split:] * values[self.name]).sum(-1))
        if top is None:
            return mean + error
        if np.isinf(top):
            return mean * xp.exp(error / mean)
        share = xp.clip(mean / top, 1e-12, 1 - 1e-12)
        moved = xp.expit(xp.logit(share) + error / (top * share * (1 - share)))
        return xp.clip(mean + top * (moved - share), 0.0, top)


def _whitened_errors(blocks: Sequence[Block]) -> tuple[Array, Array]:
    """Return the blocks' estimates, and the matrix that gives their errors unit covariance."""
    solutions = [block.solve({}) for block in blocks]
    centre = np.concatenate([[], *(solution.centre[0] for solution in solutions)])
    whitener = np.zeros((len(centre), sum(solution.root.shape[2] for solution in solutions)))
    row = column = 0
    for root in (solution.root[0] for solution in solutions):
        se = np.maximum(np.sqrt((root**2).sum(1)), 1e-300)
        inverse = np.linalg.pinv(root / se[:, None]) / se
        whitener[row : row + root.shape[0], column : column + root.shape[1]] = inverse.T
        row, column = row + root.shape[0], column + root.shape[1]
    return centre, whitener


def _unit_scores(
    terms: Array,
    influence: Array,
    weights: Array,
    frequency: bool,
    cluster: Array | None,
    groups: Array,
) -> Array:
    """Return, for each row's independent unit, orthonormal scores that span the errors."""
    count, (size, width) = groups.max() + 1, (influence.shape[1], terms.shape[1])
    members = (groups == np.arange(count)[:, None]) * weights
    totals = members.sum(1)
    means = members @ terms / totals[:, None]
    floor = (1e-11 * np.abs(means) / np.sqrt(totals[:, None])).ravel() + 1e-150

    def per_weight(rows: slice) -> Array:
        own = groups[rows]
        deviations = np.zeros((len(own), count, width))
        deviations[np.arange(len(own)), own] = (terms[rows] - means[own]) / totals[own, None]
        return np.hstack([influence[rows], deviations.reshape(len(own), -1)])

    pieces = xp.chunks(len(terms), size + count * width)
    if cluster is not None:
        units = np.zeros((cluster.max() + 1, size + count * width))
        for piece in pieces:
            present, labels = np.unique(cluster[piece], return_inverse=True)
            units[present] += sum_by(labels, len(present), weights[piece, None] * per_weight(piece))
        return (units @ _orthonormal(units.T @ units, size, floor, count))[cluster]
    # A count stands for that many units; a sampling weight enlarges a single one.
    spread = np.sqrt(weights) if frequency else weights
    gram: Any = sum(_gram(spread[piece, None] * per_weight(piece)) for piece in pieces)
    axes = _orthonormal(gram, size, floor, count)
    scores = np.vstack([per_weight(piece) @ axes for piece in pieces])
    return scores if frequency else weights[:, None] * scores


def _gram(matrix: Array) -> Array:
    return matrix.T @ matrix


def _orthonormal(gram: Array, size: int, floor: Array, groups: int) -> Array:
    """Map errors, of the coefficients first, to the whitened ones and the leading components."""

    def count(variance: Array, left_out: Array) -> int:
        # Components are free up to two a group, so that simple problems lose nothing at all.
        needed = max((left_out > NEGLECTED).sum(), min((variance > 1e-9).sum(), 2 * groups))
        return int(min(needed, MOST_COMPONENTS * groups))

    return principal_scores(gram, size, floor, count)[0]
