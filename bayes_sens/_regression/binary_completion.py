"""The logistic regression on the completed data, when missing outcomes' log odds are shifted.

It solves ``sum(w x (expit(x theta) - expit(x beta + delta))) = 0``, with delta on the shifted
rows only. An observed outcome enters through its fitted probability, which has the same totals.
"""

from itertools import product
from typing import Any

import numpy as np
from scipy import linalg

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Tensor
from bayes_sens._engine.averages.clusters import cluster_totals
from bayes_sens._engine.averages.companions import NEGLECTED, Companions, covariance_of
from bayes_sens._engine.averages.compression import compress_in_pieces
from bayes_sens._errors import InputError, check_size
from bayes_sens._input.formulas import MOST_COEFFICIENTS
from bayes_sens._input.rank import check_rank, triangular
from bayes_sens._regression.completion import Completion
from bayes_sens._regression.dropouts import Dropouts
from bayes_sens._regression.glm import BinaryRegression
from bayes_sens._regression.logistic_totals import LogisticTotals, Pairs
from bayes_sens._regression.outcomes import OBSERVED_ROWS

ROWS_PER_TERM, LEAST_ROWS = 2, 250  # How many rows stand in for a larger sample.
SHARE_KEPT, MOST_FOR_SHARE = 0.01, 5000  # More of them as standard errors shrink.
FINER_ABOVE = 3000  # Rows beyond which small standard errors call for more typical deltas.
FEW_ROWS = 1000
FAR_DELTAS = np.array([6, 8, 10.5, 13.5, 17, 21, 25])
SETTLED = 0.15  # A step this small in every log odds leaves only the last one to take.
TAIL = 6.0  # Log odds beyond which a row's chance is as good as 0 or 1.
RIDGE = 1e-3  # Keeps a first guess near Newton's where the typical deltas say little.
REDUNDANT = 3e-4  # Residuals that others explain to within this share of their size.
MOST_CELLS = 50_000_000


class BinaryCompletion(Completion):
    """Solves the completed data's score equations on a few rows that stand in for all."""

    def __init__(self, data: Dropouts) -> None:
        rows, seen, size = data.rows, data.rows.seen, len(data.rows.names)
        if np.ptp(rows.y[seen]) == 0:
            raise InputError(
                f"Every observed value of {rows.label!r} is {rows.y[seen][0]:g}. A logistic "
                "regression needs both events and non-events."
            )
        observed, counts = rows.matrix[seen], rows.weights[seen]
        check_rank(observed, rows.names, counts, OBSERVED_ROWS)
        super().__init__(data, BinaryRegression("beta", observed, rows.names, rows.y[seen], counts))
        self._grid = _typical_deltas(data, self.beta)
        width = len(self._grid) * (size + 1 + len(data.levels))
        most = max(LEAST_ROWS, ROWS_PER_TERM * width)
        most = max(most, min(int(SHARE_KEPT * len(seen)), MOST_FOR_SHARE))
        cells = max(min(most, len(seen)) * size**2, width**2)
        check_size("cells for a binary outcome", cells, MOST_CELLS, "Use fewer terms or levels.")
        totals = self._total(lambda some: self._filled(some).T @ self._whitened(some, True))
        fits = self._regressions(self.beta[None] @ self.factor.T, len(totals))
        self._solutions = fits.fit(totals, np.arange(len(totals)))
        self._pairs = Pairs(size)
        self._distinct, self._means = self._survey()
        covariance = self._covariance(self._influence)
        self.noise = Companions(covariance, self.clustered, NEGLECTED)
        kept, loadings = self._stand_ins(most, covariance)
        self._shares, self._loadings = loadings[:, 0], loadings[:, 1:]
        self._design = self._whitened(kept)
        self._half_under = [self.basis.T @ design.T / 2 for design in data.designs(kept)]
        self._half_design = np.ascontiguousarray(self._design.T) / 2
        self._half_flags = data.flags(kept).T / 2
        self._weighted = self._shares[:, None] * self._design / 2
        self._products = (self._pairs.of(self._half_design) * self._shares).T
        self._calibrated = self._calibrate(kept)
        self._secant = self._fit_secant()
        # Capped, since a product with a large matrix is quick only for a long batch.
        self.cost = min(len(kept), 1500) + size**2

    # On the stand-in rows. A row's lean, 2 chance - 1, is a single tanh of half its log odds.

    def _leans(self, theta: Tensor) -> Tensor:
        return xp.tanh(xp.dot(theta, self._half_design))

    def _information(self, leans: Tensor, products: Array) -> Tensor:
        # The prior's wilder draws put every chance at 0 or 1, which leaves no information.
        entries = xp.dot(1 - leans * leans, products) + 1e-11 * self._pairs.identity
        return self._pairs.matrix(entries)

    def _step(self, theta: Tensor, totals: Tensor) -> tuple[Tensor, Tensor]:
        half_index = xp.dot(theta, self._half_design)
        fitted = xp.tanh(half_index)
        score = totals - xp.dot(fitted, self._weighted)
        step = xp.solve(self._information(fitted, self._products), score)
        # A row far out in a tail is judged by its relative move, or it would stall the rest.
        slack = xp.maximum(abs(half_index), TAIL / 2)
        move = TAIL * (abs(xp.dot(step, self._half_design)) / slack).max(-1)
        # This damping keeps a logistic likelihood rising. Moves up to 1.6 are taken whole.
        share = xp.log1p(2.5 * xp.maximum(move, 1.0)) / xp.maximum(move, 1.0)
        return theta + step * xp.column(xp.minimum(share, 1.0)), ~(move > SETTLED)

    def _solved(self, beta: Tensor, deltas: Tensor) -> tuple[Tensor, Tensor]:
        """Return a whitened point one step from the solution, and the completed outcomes' leans."""
        start = xp.dot(beta, self.factor.T)
        half_index = xp.dot(start, self._half_design)
        filled = xp.tanh(half_index + xp.dot(deltas, self._half_flags))
        totals = xp.dot(filled, self._weighted)
        guess = start + xp.dot(totals - xp.dot(xp.tanh(half_index), self._weighted), self._secant)
        return xp.iterate(self._step, guess, [totals], 60), filled

    def _fit_secant(self) -> Array:
        """Map a change in the totals to about that in theta, following the typical deltas."""
        start = self.factor @ self.beta
        usual = self._leans(start)
        filled = np.tanh(start @ self._half_design + self._grid @ self._half_flags)
        changes = (filled - usual) @ self._weighted
        tangent = np.linalg.inv(self._information(usual, self._products))
        gram = changes.T @ changes
        ridge = (RIDGE * np.trace(gram) + 1e-30) * np.eye(len(start))
        left = self._solutions - start - changes @ tangent
        return tangent + np.linalg.solve(gram + ridge, changes.T @ left)

    def complete(self, beta: Tensor, deltas: Tensor, scores: Tensor) -> tuple[Tensor, list[Tensor]]:
        theta, filled = self._solved(beta, deltas)
        fitted = self._leans(theta)
        errors = xp.dot(scores, self._loadings.T)  # In each row's share of the population.
        score = xp.dot((filled - fitted) * (self._shares + errors), self._half_design.T)
        theta = theta + xp.solve(self._information(fitted, self._products), score)
        means = []
        for leans in [filled, *(xp.tanh(xp.dot(theta, half)) for half in self._half_under)]:
            mean = xp.clip((1 + xp.dot(leans, self._shares)) / 2, 1e-12, 1 - 1e-12)
            error = _row_dots(leans, errors) / 2
            means.append(xp.expit(xp.logit(mean) + error / (mean * (1 - mean))))
        return xp.dot(theta, self.basis.T), means

    def linearise(self, deltas: Array, root: Array) -> tuple[Array, Array]:
        """Return `complete` at the estimates, and its slopes in the errors, from a single solve.

        The coefficients and the means lie along the second axis. ``root`` is that of ``block``.
        """
        theta, filled = self._solved(self.beta, deltas)
        theta = self._step(theta, filled @ self._weighted)[0]
        fitted = self._leans(theta)
        size, steps = len(self.beta), self.factor @ root

        def joined(by_beta: Array, by_scores: Array) -> Array:
            shared = self.noise.shared
            by_root = by_beta @ steps + (by_scores[..., :shared] if shared else 0)
            return np.concatenate([by_root, by_scores[..., shared:]], axis=-1)

        residuals = (filled - fitted)[:, None]
        by_scores = np.concatenate(
            [
                xp.dot(residuals[piece] * self._half_design, self._loadings)
                for piece in xp.chunks(len(deltas), self._design.size, 3e5)
            ]
        )
        by_beta = self._information(filled, self._calibrated)
        inverse = np.linalg.inv(self._information(fitted, self._calibrated))
        slopes = inverse @ joined(by_beta, by_scores)
        values = np.empty((len(deltas), size + 1 + len(self._half_under)))
        roots = np.empty((*values.shape, slopes.shape[2]))
        values[:, :size], roots[:, :size] = theta @ self.basis.T, self.basis @ slopes
        values[:, size] = (1 + filled @ self._shares) / 2
        by_beta = (1 - filled * filled) @ self._weighted / 2
        roots[:, size] = joined(by_beta, filled @ self._loadings / 2)
        for place, half in enumerate(self._half_under, size + 1):
            leans = np.tanh(theta @ half)
            by_theta = ((1 - leans * leans) * self._shares) @ half.T / 2
            values[:, place] = (1 + leans @ self._shares) / 2
            direct = joined(0 * by_theta, leans @ self._loadings / 2)
            roots[:, place] = np.einsum("bi,bir->br", by_theta, slopes) + direct
        return values, roots

    # On every row.

    def variances(self) -> Array:
        chances = xp.expit(self.rows.matrix @ self.beta)
        return chances * (1 - chances)

    def complete_root(self) -> Array:
        return np.linalg.inv(triangular(self.rows.matrix, self.rows.weights * self.variances()))

    def worst_case(self, contrasts: Array, low: float, high: float) -> Array:
        """Give each missing outcome the value that moves an estimand most, until none changes."""
        rows, size = self.rows, len(self.beta)
        picks = np.block(
            [
                [np.eye(size), np.zeros((size, contrasts.shape[1]))],
                [np.zeros((len(contrasts), size)), contrasts],
            ]
        )
        # Among few rows one can hold the search at a local extreme, so it starts at corners too.
        corners = (abs(self._grid) > FAR_DELTAS[-1]).all(1) & (len(rows.y) <= FEW_ROWS)
        starts = np.vstack([self.factor @ self.beta, self._solutions[corners]])
        fits = self._regressions(starts, 2 * len(picks))
        picks = np.tile(np.vstack([-picks, picks]), (len(starts), 1))
        latest, active = np.full(len(picks), -np.inf), np.arange(len(picks))
        best, gradients = self._watched(fits.theta, picks)
        observed = np.nan_to_num(rows.y) * rows.weights @ rows.matrix @ self.basis / rows.total
        missing = np.flatnonzero(~rows.seen)
        for _ in range(30):
            directions = xp.solve(fits.information[active], gradients)
            totals = np.tile(observed, (len(active), 1))
            for piece in xp.chunks(len(missing), size + len(active)):
                design = self._whitened(missing[piece], weighted=True)
                totals += (directions @ design.T > 0) @ design
            values, gradients = self._watched(fits.fit(totals, active), picks[active])
            gaining = values - latest[active] > 1e-5 * np.linalg.norm(gradients, axis=1)
            latest[active] = values
            best[active] = np.maximum(best[active], values)
            active, gradients = active[gaining], gradients[gaining]
            if not len(active):
                break
        return best.reshape(len(starts), 2, -1).max(0) * np.array([[-1], [1]])

    def _watched(self, theta: Array, picks: Array) -> tuple[Array, Array]:
        """Return a combination of the coefficients and means for each theta, and its gradient."""
        rows, size = self.rows, len(self.beta)
        gradients = picks[:, :size] @ self.basis
        values, using = (gradients * theta).sum(1), np.flatnonzero(picks[:, size:].any(1))
        for some in xp.chunks(len(rows.y), size + len(using)) if len(using) else ():
            shares = rows.weights[some] / rows.total
            for place, design in enumerate([rows.matrix[some], *self.data.designs(some)], size):
                pick, chances = (
                    picks[using, place],
                    xp.expit(theta[using] @ self.basis.T @ design.T),
                )
                values[using] += pick * (chances @ shares)
                slopes = (chances * (1 - chances) * shares) @ design @ self.basis
                gradients[using] += pick[:, None] * slopes
        return values, gradients

    def _total(self, part: Any) -> Array:
        return np.asarray(sum(part(some) for some in xp.chunks(len(self.rows.y), 1, 1000)))

    def _whitened(self, some: Any, weighted: bool = False) -> Array:
        design = self.rows.matrix[some] @ self.basis
        return design * (self.rows.weights[some, None] / self.rows.total) if weighted else design

    def _regressions(self, starts: Array, count: int) -> LogisticTotals:
        rows = self.rows
        return LogisticTotals(rows.matrix, self.basis, rows.weights / rows.total, starts, count)

    def _filled(self, some: Any) -> Array:
        """Return each row's chance of the outcome at each typical delta: (row, point)."""
        index = self.rows.matrix[some] @ self.beta
        return xp.expit(index[:, None] + self.data.flags(some) @ self._grid.T)

    def _parts(self, some: Any) -> tuple[Array, Array, Array]:
        """Return the whitened rows and, at each typical delta, their residuals and their means."""
        design, filled = self._whitened(some), self._filled(some)
        coefficients = self.basis @ self._solutions.T
        under = [xp.expit(x @ coefficients) for x in self.data.designs(some)]
        # Later levels enter as differences, whose small errors would otherwise be neglected.
        means = np.hstack([filled, *under[:1], *(u - under[0] for u in under[1:])])
        return design, filled - xp.expit(design @ self._solutions.T), means

    def _survey(self) -> tuple[Array, Array]:
        """Return the typical deltas whose residuals span the rest, and the mean of `_terms`."""
        rows, count = self.rows, len(self._grid)
        gram, scores, means = np.zeros((count, count)), np.zeros(self._solutions.shape), 0.0
        for some in xp.chunks(len(rows.y), count, 5e4):
            (design, residuals, own), shares = self._parts(some), rows.weights[some] / rows.total
            weighted = residuals.T * shares
            gram += weighted * np.vecdot(design, design) @ residuals
            scores, means = scores + weighted @ design, means + shares @ own
        # The ramp breaks ties, which rounding would otherwise decide.
        scale = np.maximum(np.sqrt(np.diag(gram)), 1e-3) * np.linspace(1, 1.01, count)
        pivoted_cholesky: Any = linalg.get_lapack_funcs("pstrf")
        _, order, rank, _ = pivoted_cholesky(gram / scale / scale[:, None], REDUNDANT**2)
        distinct = np.sort(order[: max(rank, 1)] - 1)
        return distinct, np.append(scores[distinct], means)

    def _calibrate(self, kept: Array) -> Array:
        """Adjust the stand-ins' products to give the exact information at the typical deltas."""

        def spreads(some: Any) -> Array:
            fitted = xp.expit(self._whitened(some) @ self._solutions[self._distinct].T)
            chances = np.hstack([fitted, self._filled(some)[:, self._distinct]]).T
            return 4 * chances * (1 - chances)

        def information(some: slice) -> Array:
            shares = self.rows.weights[some] / self.rows.total
            return spreads(some) * shares @ self._pairs.of(self._whitened(some).T.copy() / 2).T

        own, root = spreads(kept), np.sqrt(abs(self._shares))
        missed = self._total(information) - own @ self._products
        return self._products + root[:, None] * np.linalg.lstsq(own * root, missed, 1e-3)[0]

    def _terms(self, some: Any) -> Array:
        """Return every row's part in the distinct scores and in the means."""
        design, residuals, means = self._parts(some)
        count, split = len(design), len(self._distinct) * len(self.beta)
        terms = np.empty((count, split + means.shape[1]))
        scores = terms[:, :split].reshape(count, len(self._distinct), -1)
        np.einsum("rp,rt->rpt", residuals[:, self._distinct], design, out=scores)
        terms[:, split:] = means
        return terms

    def _influence(self, some: Any) -> Array:
        influence = self._terms(some)
        influence -= self._means
        influence /= self.rows.total
        return influence

    def _stand_ins(self, most: int, covariance: Array) -> tuple[Array, Array]:
        """Return rows, with each one's share of the population and its loading on each score."""
        rows, data, axes = self.rows, self.data, self.noise.axes

        def own_scores(some: Any) -> Array:
            return self._with_coefficients(self._influence, some) @ axes

        by_cluster = None
        if rows.clusters is not None:
            by_cluster = cluster_totals(own_scores, rows.weights, rows.clusters, axes.shape[1])
            by_cluster *= len(by_cluster) / (len(by_cluster) - 1)
            by_cluster -= np.bincount(rows.clusters, rows.weights) @ by_cluster / rows.total

        def read(some: Any) -> tuple[Array, Array]:
            shares, terms = rows.weights[some] / rows.total, self._terms(some)
            if by_cluster is None or rows.clusters is None:
                scores = (terms @ axes - self._means @ axes) / rows.total
            else:
                scores = by_cluster[rows.clusters[some]]
            return terms, shares[:, None] * np.column_stack([np.ones(len(terms)), scores])

        def moments() -> tuple[Array, Array]:
            if rows.clusters is None:
                return self._means, rows.total * covariance
            return self._means, rows.total * covariance_of(self._influence, rows.weights, None)

        varying = [columns[:, np.ptp(columns, axis=0) > 0] for columns in data.under]
        keys = np.column_stack([rows.matrix, data.flags(), *varying])
        return compress_in_pieces(keys, read, moments, rows.weights, most)


def _row_dots(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).sum(-1) if xp.is_symbolic(x, y) else np.vecdot(x, y)


def most_terms(rows: int) -> int:
    """Return the most coefficients that could fit in `MOST_CELLS`, before a design is built."""
    fewest_deltas = 9
    in_any_sample = np.cbrt(MOST_CELLS / (fewest_deltas * ROWS_PER_TERM))
    return int(np.clip(np.sqrt(MOST_CELLS / rows), in_any_sample, MOST_COEFFICIENTS))


def _typical_deltas(data: Dropouts, beta: Array) -> Array:
    """Return points that span what the deltas can do: alone, together and opposed."""
    arms, fine = data.arms, len(data.shifted) > FINER_ABOVE
    if arms == 1:
        one_way = np.array([0.4, 1, 1.8, 2.8, 4, 6, 30] if fine else [0.7, 2, 4, 30])[:, None]
    else:
        mixes = np.array([np.ones(arms), (-1.0) ** np.arange(arms)])
        one_way = np.vstack([*(size * np.eye(arms) for size in (1, 3, 30)), 2 * mixes, 30 * mixes])
    near = np.vstack([np.zeros(arms), one_way, -one_way])
    if not fine:
        return near
    if arms == 2:
        near = np.array(list(product([-30, -3.5, -1.2, 0, 1.2, 3.5, 30], repeat=2)))
    # A large delta still matters to rows whose own log odds are as large the other way.
    index = (data.rows.matrix @ beta)[data.shifted]
    down, up = (FAR_DELTAS[(sign * index).max(initial=0) + 4 > FAR_DELTAS] for sign in (1, -1))
    far = np.concatenate([-down, up])[:, None, None]
    directions = np.ones((1, 1)) if arms == 1 else np.vstack([np.eye(arms), np.ones(arms)])
    points = np.vstack([near, (far * directions).reshape(-1, arms)])
    return np.unique(points, axis=0)
