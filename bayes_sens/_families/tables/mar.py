"""The missing-at-random fit of an incomplete table, and how tilting it fills in the table."""

from functools import cached_property

import numpy as np
from scipy import linalg, sparse

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor
from bayes_sens._families.tables.cells import EMPTY, FLOOR
from bayes_sens._families.tables.counts import Counts

MOST_NEWTON_CELLS = 32


def share_out(table: Counts, observed: Tensor, weights: Tensor) -> Tensor:
    """Share each observed cell over the complete cells it could be, in proportion to weights."""
    return weights * xp.sparse_dot(table.scatter, observed / xp.sparse_dot(table.gather, weights))


def fit_mar(table: Counts, observed: Tensor, tolerance: float = 1e-9, most: int = 200) -> Tensor:
    """Return the fixed point of EM for given probabilities of the observed cells.

    Each step tries a leap, and keeps it only if it beats plain EM. Where the data leave a split
    between empty cells undetermined, it stays as it starts: even at the estimate, and as uneven as
    the prior makes it in a posterior draw.
    """

    def em(p: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
        totals = xp.sparse_dot(table.gather, p)
        new = xp.maximum(p * xp.sparse_dot(table.scatter, q / totals), FLOOR)
        return new, (q * xp.log(totals)).sum(-1)

    def step(p: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
        first = em(p, q)[0]
        second, loglik = em(first, q)
        if table.size <= MOST_NEWTON_CELLS:
            leap = _newton_leap(table, q, first, second)
        else:
            leap = _extrapolated_leap(p, first, second)
        landed, leap_loglik = em(leap / leap.sum(-1, keepdims=True), q)
        moved = xp.maximum(second - first, first - second).max(-1)
        settled = (moved < tolerance) & ((second / first).max(-1) < 1.001)
        return xp.where(xp.column(leap_loglik >= loglik - 1e-14), landed, second), settled

    start = observed[..., : table.size] if table.has_complete_cases else np.zeros(table.size)
    start = start + 100 * FLOOR
    return xp.iterate(step, start / start.sum(-1, keepdims=True), [observed], most)


def _newton_leap(table: Counts, observed: Tensor, p: Tensor, after_em: Tensor) -> Tensor:
    """Take Newton's step, with cells that EM is emptying held back from passing zero."""
    links = table.gather.toarray()
    pairs = (links[:, :, None] * links[:, None, :]).reshape(len(links), -1)
    curvature = xp.dot(observed / xp.dot(p, links.T) ** 2, pairs)
    root = xp.sqrt(p)
    scaled = xp.split_last(curvature, (table.size,) * 2) * root[..., None] * root[..., None, :]
    brake = xp.maximum(1 - after_em / p, 1e-9)[..., None] * np.eye(table.size)
    change = xp.solve(scaled + brake, (after_em - p) / root) / root
    return p * (1 + change / xp.maximum(-1.001 * change.min(-1, keepdims=True), 1))


def _extrapolated_leap(p: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Extrapolate two EM steps on the log scale (Varadhan and Roland 2008)."""
    change = xp.log(first / p)
    bend = xp.log(second / first) - change
    ratio = (first * change**2).sum(-1) / ((first * bend**2).sum(-1) + 1e-300)
    length = xp.column(xp.clip(xp.sqrt(ratio), 1, 1e4))
    move = 2 * length * change + length**2 * bend
    # A nearly empty cell weighs nothing in the step length, so it is hurried along.
    move = xp.where((p < 1e-7) & (second < 1e-7), 50 * (change + bend), move)
    return p * xp.exp(xp.clip(move, -3, 3))


class MarFit:
    """The fit to the data themselves, with the derivatives that give standard errors."""

    def __init__(self, table: Counts) -> None:
        self.table = table
        self.probabilities: Array = fit_mar(table, table.shares, tolerance=1e-13, most=5_000)

    @cached_property
    def _information(self) -> tuple:
        """Factor the observed information about the log probabilities of the cells not empty."""
        table = self.table
        p = self.probabilities
        active = p > EMPTY
        # Dividing by each cell's root puts the eigenvalues between 0 and 1.
        scaled = sparse.diags_array(1 / (table.gather @ p)) @ table.gather[:, active]
        scaled = (scaled @ sparse.diags_array(np.sqrt(p[active]))).tocsr()
        information = (scaled.T @ sparse.diags_array(table.shares) @ scaled).toarray()
        information[np.diag_indices_from(information)] += 1e-10
        return active, scaled, linalg.cho_factor(information, overwrite_a=True)

    def error_root(self, weights: Array, complete: Array, gradient: Array) -> Array:
        """Return a root (..., observed cell) of the covariance of functions of the filled table.

        ``complete`` is the table shared out by ``weights``, a tilt of the fit, and ``gradient``
        is a function's. The counts act directly, and through the fit by implicit differentiation.
        """
        table = self.table
        active, scaled, factor = self._information
        totals = xp.sparse_dot(table.gather, weights)
        direct = xp.sparse_dot(table.gather, weights * gradient) / totals
        pull = complete * gradient - weights * xp.sparse_dot(
            table.scatter, table.shares * direct / totals
        )
        pull = pull[..., active] / np.sqrt(self.probabilities[active])
        solved = linalg.cho_solve(factor, pull.reshape(-1, pull.shape[-1]).T, check_finite=False)
        influence = direct + xp.sparse_dot(scaled, solved.T.reshape(pull.shape))
        influence -= (influence @ table.shares)[..., None]
        return influence * np.sqrt(table.shares / table.total)
