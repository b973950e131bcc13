"""The logistic regression on the completed data, when missing outcomes' log odds are shifted.

It solves ``sum(w x (expit(x theta) - expit(x beta + delta))) = 0``, with delta on the shifted
rows only. An observed outcome enters through its fitted probability, which has the same totals.
"""

from itertools import product
from typing import Any

import numpy as np

from bayes_sens._engine import arrays as xp
from bayes_sens._engine import newton
from bayes_sens._engine.arrays import Array, Tensor
from bayes_sens._errors import InputError, check_size
from bayes_sens._input.formulas import check_rank, triangular
from bayes_sens._regression.clusters import cluster_totals
from bayes_sens._regression.companions import NEGLECTED, Companions, covariance_of
from bayes_sens._regression.completion import Completion
from bayes_sens._regression.compression import compress_in_pieces
from bayes_sens._regression.dropouts import Dropouts
from bayes_sens._regression.glm import BinaryRegression
from bayes_sens._regression.outcomes import OBSERVED_ROWS

ROWS_PER_TERM, LEAST_ROWS = 2, 250  # How many rows stand in for a larger sample.
SHARE_KEPT, MOST_FOR_SHARE = 0.01, 5000  # More of them as standard errors shrink.
FINER_ABOVE = 3000  # Rows beyond which small standard errors call for more typical deltas.
FAR_DELTAS = np.array([6, 8, 10.5, 13.5, 17, 21, 25])
SETTLED = 0.02  # A step this small in every log odds leaves only the last, undamped one.
MOST_CELLS = 50_000_000


class BinaryCompletion(Completion):
    """Solves the completed data's score equations on a few rows that stand in for all."""

    def __init__(self, data: Dropouts) -> None:
        rows, seen, size = data.rows, data.rows.seen, len(data.rows.names)
        fewest = max(LEAST_ROWS, 9 * ROWS_PER_TERM * size)  # There are at least nine deltas.
        _check_cells(min(fewest, len(seen)) * size**2)
        if np.ptp(rows.y[seen]) == 0:
            raise InputError(
                f"Every observed value of {rows.label!r} is {rows.y[seen][0]:g}. A logistic "
                "regression needs both events and non-events."
            )
        observed, counts = rows.matrix[seen], rows.weights[seen]
        check_rank(observed, rows.names, counts, OBSERVED_ROWS)
        super().__init__(data, BinaryRegression("beta", observed, rows.names, rows.y[seen], counts))
        self._grid = _typical_deltas(data, self.beta)
        self._width = len(self._grid) * (size + 1 + len(data.levels))
        most = max(LEAST_ROWS, ROWS_PER_TERM * self._width)
        most = max(most, min(int(SHARE_KEPT * len(seen)), MOST_FOR_SHARE))
        _check_cells(max(min(most, len(seen)) * size**2, self._width**2))
        totals = self._total(lambda some: self._filled(some).T @ self._whitened(some, True))
        self._solutions = self._fit_all_rows(
            totals, np.tile(self.factor @ self.beta, (len(totals), 1))
        )
        self._means = self._total(lambda some: rows.weights[some] @ self._terms(some) / rows.total)
        covariance = self._covariance(self._influence)
        self.noise = Companions(covariance, self.clustered, NEGLECTED)
        kept, loadings = self._stand_ins(most, covariance)
        self._shares, self._loadings = loadings[:, 0], loadings[:, 1:]
        self._design, self._flags = self._whitened(kept), data.flags(kept)
        self._under = [design @ self.basis for design in data.designs(kept)]
        products = self._design[:, :, None] * self._design[:, None]
        self._products = self._shares[:, None] * products.reshape(len(kept), -1)
        self.cost = 2 * len(kept) + size**2

    # On the stand-in rows.

    def _information(self, chances: Tensor) -> Tensor:
        size = len(self.beta)
        flat = xp.dot(chances * (1 - chances), self._products)
        # The prior's wilder draws put every chance at 0 or 1, which leaves no information.
        return xp.split_last(flat, (size, size)) + 1e-11 * np.eye(size)

    def _step(self, theta: Tensor, totals: Tensor) -> tuple[Tensor, Tensor]:
        fitted = xp.expit(xp.dot(theta, self._design.T))
        score = totals - xp.dot(fitted * self._shares, self._design)
        step = xp.solve(self._information(fitted), score)
        # This damping cannot overshoot a logistic likelihood, and vanishes near its maximum.
        move = abs(xp.dot(step, self._design.T)).max(-1) + 1e-300
        return theta + step * xp.column(xp.log1p(move) / move), ~(move > SETTLED)

    def _solved(self, beta: Tensor, deltas: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return a whitened point one step from the solution, and each row's two chances."""
        start = xp.dot(beta, self.factor.T)
        filled = xp.expit(xp.dot(start, self._design.T) + xp.dot(deltas, self._flags.T))
        theta = xp.iterate(self._step, start, [xp.dot(filled * self._shares, self._design)], 60)
        return theta, filled, xp.expit(xp.dot(theta, self._design.T))

    def complete(self, beta: Tensor, deltas: Tensor, scores: Tensor) -> tuple[Tensor, list[Tensor]]:
        theta, filled, fitted = self._solved(beta, deltas)
        errors = xp.dot(scores, self._loadings.T)  # In each row's share of the population.
        score = xp.dot((filled - fitted) * (self._shares + errors), self._design)
        theta = theta + xp.solve(self._information(fitted), score)
        means = []
        for chances in [filled, *(xp.expit(xp.dot(theta, design.T)) for design in self._under)]:
            mean = xp.clip(chances @ self._shares, 1e-12, 1 - 1e-12)
            error = (chances * errors).sum(-1)
            means.append(xp.expit(xp.logit(mean) + error / (mean * (1 - mean))))
        return xp.dot(theta, self.basis.T), means

    def linearise(self, deltas: Array, root: Array) -> tuple[Array, Array]:
        """Return `complete` at the estimates, and its slopes in the errors, from a single solve.

        The coefficients and the means lie along the second axis. ``root`` is that of ``block``.
        """
        theta, filled, fitted = self._solved(self.beta, deltas)
        theta = self._step(theta, (filled * self._shares) @ self._design)[0]
        fitted = xp.expit(theta @ self._design.T)
        size, steps = len(self.beta), self.factor @ root

        def joined(by_beta: Array, by_scores: Array) -> Array:
            shared = self.noise.shared
            by_root = by_beta @ steps + (by_scores[..., :shared] if shared else 0)
            return np.concatenate([by_root, by_scores[..., shared:]], axis=-1)

        by_scores = (self._design.T * (filled - fitted)[:, None]) @ self._loadings
        slopes = np.linalg.solve(
            self._information(fitted), joined(self._information(filled), by_scores)
        )
        values = np.empty((len(deltas), size + 1 + len(self._under)))
        roots = np.empty((*values.shape, slopes.shape[2]))
        values[:, :size], roots[:, :size] = theta @ self.basis.T, self.basis @ slopes
        values[:, size] = filled @ self._shares
        by_beta = (filled * (1 - filled) * self._shares) @ self._design
        roots[:, size] = joined(by_beta, filled @ self._loadings)
        for place, design in enumerate(self._under, size + 1):
            chances = xp.expit(theta @ design.T)
            by_theta = (chances * (1 - chances) * self._shares) @ design
            values[:, place] = chances @ self._shares
            direct = joined(0 * by_theta, chances @ self._loadings)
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
        picks = np.vstack([-picks, picks])
        theta = np.tile(self.factor @ self.beta, (len(picks), 1))
        best, active = np.full(len(picks), -np.inf), np.arange(len(picks))
        gradients = self._watched(theta, picks)[1]
        for _ in range(30):
            information = -self._derivatives(theta[active], 0 * theta[active])[2]
            directions = np.linalg.solve(information, gradients[..., None])[..., 0]

            def totals(some: slice, directions: Array = directions) -> Array:
                raises = directions @ self._whitened(some).T > 0
                return np.where(rows.seen[some], rows.y[some], raises) @ self._whitened(some, True)

            theta[active] = self._fit_all_rows(self._total(totals), theta[active])
            values, gradients = self._watched(theta[active], picks[active])
            gaining = values - best[active] > 1e-5 * np.linalg.norm(gradients, axis=1)
            best[active] = np.maximum(best[active], values)
            active, gradients = active[gaining], gradients[gaining]
            if not len(active):
                break
        return best.reshape(2, -1) * np.array([[-1], [1]])

    def _watched(self, theta: Array, picks: Array) -> tuple[Array, Array]:
        """Return a combination of the coefficients and means for each theta, and its gradient."""
        rows, size = self.rows, len(self.beta)
        gradients = picks[:, :size] @ self.basis
        values, using = (gradients * theta).sum(1), np.flatnonzero(picks[:, size:].any(1))
        for some in xp.chunks(len(rows.y), size + len(using)):
            shares = rows.weights[some] / rows.total
            for place, design in enumerate([rows.matrix[some], *self.data.designs(some)], size):
                whitened, pick = design @ self.basis, picks[using, place]
                chances = xp.expit(theta[using] @ whitened.T)
                values[using] += pick * (chances @ shares)
                gradients[using] += pick[:, None] * ((chances * (1 - chances) * shares) @ whitened)
        return values, gradients

    def _total(self, part: Any) -> Array:
        return np.asarray(sum(part(some) for some in xp.chunks(len(self.rows.y), 1, 2000)))

    def _whitened(self, some: Any, weighted: bool = False) -> Array:
        design = self.rows.matrix[some] @ self.basis
        return design * (self.rows.weights[some, None] / self.rows.total) if weighted else design

    def _derivatives(self, theta: Array, totals: Array) -> tuple[Array, Array, Array]:
        """Return the log likelihood per person of outcomes with given totals, and its slopes."""
        size = len(self.beta)
        value, gradient = (theta * totals).sum(1), totals.copy()
        hessian = np.zeros((len(theta), size * size))
        for some in xp.chunks(len(self.rows.y), max(len(theta), size * size / 8), 3e4):
            design, shares = self._whitened(some), self.rows.weights[some] / self.rows.total
            index = theta @ design.T
            chances = xp.expit(index)
            value -= xp.softplus(index) @ shares
            gradient -= (chances * shares) @ design
            products = (design[:, :, None] * design[:, None]).reshape(len(design), -1)
            hessian -= (chances * (1 - chances) * shares) @ products
        return value, gradient, hessian.reshape(-1, size, size)

    def _fit_all_rows(self, totals: Array, start: Array) -> Array:
        def height(theta: Array, problems: Array) -> Array:
            def part(some: slice) -> Array:
                return xp.softplus(theta[:, 0] @ self._whitened(some).T) @ self.rows.weights[some]

            linear = (theta[:, 0] * totals[problems]).sum(1)
            return (linear - self._total(part) / self.rows.total)[:, None]

        def derivatives(theta: Array, problems: Array) -> tuple[Array, Array, Array]:
            return self._derivatives(theta, totals[problems])

        return newton.maximise(height, start, derivatives, tolerance=1e-9)[0]

    def _filled(self, some: Any) -> Array:
        """Return each row's chance of the outcome at each typical delta: (row, point)."""
        index = self.rows.matrix[some] @ self.beta
        return xp.expit(index[:, None] + self.data.flags(some) @ self._grid.T)

    def _terms(self, some: Any) -> Array:
        """Return, at each typical delta, every row's part in the score and in the means."""
        design, filled = self._whitened(some), self._filled(some)
        residuals = filled - xp.expit(design @ self._solutions.T)
        scores = (residuals[:, :, None] * design[:, None]).reshape(len(design), -1)
        coefficients = self.basis @ self._solutions.T
        under = [xp.expit(x @ coefficients) for x in self.data.designs(some)]
        # Later levels enter as differences, whose small errors would otherwise be neglected.
        return np.hstack([scores, filled, *under[:1], *(u - under[0] for u in under[1:])])

    def _influence(self, some: Any) -> Array:
        return (self._terms(some) - self._means) / self.rows.total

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

        keys = np.column_stack([rows.matrix, data.flags(), *data.under])
        return compress_in_pieces(keys, read, moments, rows.weights, most)


def _check_cells(cells: int) -> None:
    check_size("cells for a binary outcome", cells, MOST_CELLS, "Use fewer terms or levels.")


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
