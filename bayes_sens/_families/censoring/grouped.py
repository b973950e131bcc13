"""Population averages of row terms, with their own sampling error.

An average over the rows misses the population's by an error that is correlated with the error of
the coefficients. It is written as a combination of the whitened coefficient error and a few
further standard normals, the principal components of what the coefficients leave unexplained.
Each of these has a loading on every row, so the error of any term is one more weighted total.
"""

from typing import Any

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._estimation.blocks import Block, Noise
from bayes_sens._families.censoring.companions import NEGLECTED, principal_scores
from bayes_sens._numerics.compression import compress

MOST_COMPONENTS = 8  # For each group.


class Averages(Noise):
    """A block that turns terms on a few rows into population averages.

    Parameters
    ----------
    terms : array (row, term)
        Every row's terms at the estimates, for a grid of the sensitivity parameters. Averages of
        their combinations are exact.
    slopes : array (row, slope)
        The terms' derivatives in the model's variables, on which the kept rows are also calibrated.
    keys : array (row, key)
        Everything about a row that its terms depend on.
    groups : integer array (row,)
        Codes, from zero, of the sets of rows that are averaged separately.
    modelled : boolean array (row,)
        The rows whose terms vary with the parameters. Only these are ever kept.
    model : Block
        The model that is fitted to the same rows.
    influence : array (row, variable)
        Each row's share of the error in the model's estimates.
    drift : array (variable,)
        The model's posterior mean less its estimate.
    most : int
        The number of rows to keep in each group; with no more distinct rows, all are kept.

    Attributes
    ----------
    rows : list of integer arrays
        For each group, the rows on which to evaluate the terms.
    """

    def __init__(
        self,
        terms: Array,
        slopes: Array,
        keys: Array,
        groups: Array,
        modelled: Array,
        model: Block,
        influence: Array,
        drift: Array,
        most: int,
    ) -> None:
        solution, self._model, self._sizes = model.solve({}), model, np.bincount(groups)
        self._centre, self._whitener = solution.centre[0], np.linalg.inv(solution.root[0]).T
        self._drift = drift @ self._whitener
        scores = _row_scores(terms, influence @ self._whitener, groups)
        super().__init__("noise", scores.shape[1] - 1 - len(drift))

        self.rows: list[Array] = []
        self._loadings: list[Array] = []
        self._known: list[Array] = []
        for group, size in enumerate(self._sizes):
            members = np.flatnonzero(groups == group)
            own, varies = scores[members], modelled[members]
            own[:, 1:] -= own[:, 1:].mean(0)
            own /= size
            rows = members[varies]
            features = np.hstack([terms[rows], slopes[rows]])
            kept, kept_loadings = compress(
                keys[rows], features, np.ones(len(rows)), own[varies], most
            )
            self.rows.append(rows[kept])
            self._loadings.append(kept_loadings)
            own[varies] = 0
            self._known.append(terms[members].T @ own)

    def departure(self, values: Values) -> tuple[Tensor, Tensor]:
        """Return the model's whitened error, and a switch for corrections to the posterior.

        The switch is zero and flat at the estimate, and averages one over the posterior.
        """
        whitened = xp.dot(self._model.pack(values) - self._centre, self._whitener)
        return whitened, -xp.expm1(-(whitened**2).sum(-1)) / (1 - 3 ** (-len(self._drift) / 2))

    def scores(self, values: Values) -> list[Tensor]:
        """Return, for each group, the sources of error on which its rows load.

        Two small-sample corrections leave estimates and standard errors alone: over the posterior
        the error keeps a mean of zero, and it widens as Student's distribution would.
        """
        whitened, away = self.departure(values)
        centred = whitened - xp.column(away) * self._drift
        scores = xp.concatenate([centred, values[self.name]], axis=-1)
        return [scores * xp.column(1 + away * (1.5 / size)) for size in self._sizes]

    def mean(
        self,
        terms: Tensor,
        group: int,
        scores: Tensor | None = None,
        known: int | None = None,
        top: float = np.inf,
    ) -> Tensor:
        """Return the population average of a term that lies between zero and ``top``.

        Parameters
        ----------
        terms : tensor (..., kept row)
            The term on ``rows[group]``.
        group : int
            The group over which to average.
        scores : tensor, optional
            The group's `scores`. Without them, the average is over the sample's own rows.
        known : int, optional
            The column of the constructor's ``terms`` that the rows not ``modelled`` contribute.
        top : float
            The error acts on the logit scale, or on the log scale if this is infinite.
        """
        loadings = self._loadings[group]
        if len(loadings):
            totals = xp.dot(terms, loadings)
        else:
            totals = xp.column(terms.sum(-1)) + np.zeros(loadings.shape[1])
        if known is not None:
            totals = totals + self._known[group][known]
        mean = totals[..., 0]
        if scores is None:
            return mean
        error = (totals[..., 1:] * scores).sum(-1)
        if np.isinf(top):
            return mean * xp.exp(error / mean)
        share = xp.minimum(xp.maximum(mean / top, 1e-12), 1 - 1e-12)
        moved = xp.expit(xp.logit(share) + error / (top * share * (1 - share)))
        return xp.minimum(xp.maximum(mean + top * (moved - share), 0.0), top)


def _row_scores(terms: Array, influence: Array, groups: Array) -> Array:
    """Return a constant, then orthonormal scores that span the errors, the model's first."""
    sizes, width = np.bincount(groups), terms.shape[1]
    count = len(sizes)
    means = (groups == np.arange(count)[:, None]) @ terms / sizes[:, None]
    floor = (1e-11 * np.abs(means) / np.sqrt(sizes[:, None])).ravel() + 1e-150

    def errors(rows: slice) -> Array:
        own = groups[rows]
        deviations = np.zeros((len(own), count, width))
        deviations[np.arange(len(own)), own] = (terms[rows] - means[own]) / sizes[own, None]
        return np.hstack([influence[rows], deviations.reshape(len(own), -1)])

    def components(variance: Array, left_out: Array) -> int:
        # Components are free up to two a group, so that simple problems lose nothing at all.
        needed = max((left_out > NEGLECTED).sum(), min((variance > 1e-9).sum(), 2 * count))
        return int(min(needed, MOST_COMPONENTS * count))

    pieces = xp.chunks(len(terms), influence.shape[1] + count * width)
    gram: Any = sum((part := errors(piece)).T @ part for piece in pieces)
    axes = principal_scores(gram, influence.shape[1], floor, components)[0]
    scores = np.ones((len(terms), 1 + axes.shape[1]))
    for piece in pieces:
        scores[piece, 1:] = errors(piece) @ axes
    return scores
