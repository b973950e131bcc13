"""Classical error in a covariate of a logistic regression (Stefanski and Carroll 1987).

With normal error of variance v and a true slope b, the outcome is exactly logistic in the record
plus ``(y - 1/2) v b``, whatever the true covariate's distribution. Those score equations are solved
once along v, and draws read the correction and its sampling error from that path.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Tensor, Values
from bayes_sens._engine.averages.companions import covariance_of
from bayes_sens._engine.blocks import Noise
from bayes_sens._errors import InputError, check_size
from bayes_sens._regression.curve import Curve
from bayes_sens._regression.error_models import ROUNDING, ClassicalError
from bayes_sens._regression.usual import UsualRegression

type Solved = tuple[Array, float, Array, Array]
"""Coefficients and a share that solve the equations, and the equations' derivatives in each."""

MOST_COEFFICIENTS = 300
# The usual slope over the true one, at each point of the path.
ATTENUATIONS = np.array([98, 92, 85, 77, 68, 59, 50, 42, 34, 27, 20, 14, 9, 5, 2]) / 100
LEAST_SLOPE = 1e-5  # The correction is a ratio of slopes, so one of exactly zero is nudged.
MOST_LOG_ERROR = 5.0  # Of a draw's correction, which is barely determined near the path's end.


@dataclass(frozen=True)
class Scores:
    """The score equations on a whitened ``design``, whose last column is the mismeasured one.

    ``share`` is the error's variance in that column's units.
    """

    usual: UsualRegression
    design: Array
    squares: Array
    """The record's squared deviations over their mean, less one."""
    nudge: float = 0.0

    def _rows(self, theta: Array, share: float, rows: slice) -> tuple[Array, Array, Array]:
        """Return the shifted design, the residuals, and each outcome less a half."""
        design, half = self.design[rows].copy(), self.usual.outcome[rows] - 0.5
        design[:, -1] += half * (share * theta[-1])
        return design, half + 0.5 - xp.expit(design @ theta), half

    def slopes(self, theta: Array, share: float) -> tuple[Array, Array, Array]:
        """Return the mean score, and its derivatives in ``theta`` and in ``share``."""
        size = len(theta)
        score, jacobian, pull, both = np.zeros(size), np.zeros((size, size)), np.zeros(size), 0.0
        for rows in xp.chunks(len(self.design), size):
            design, residuals, half = self._rows(theta, share, rows)
            weights = self.usual.weights[rows] / self.usual.count
            weighted = design.T * (weights * abs(residuals) * (1 - abs(residuals)))
            score += (weights * residuals) @ design
            jacobian -= weighted @ design
            pull -= weighted @ half
            both += (weights * residuals) @ half
        by_shift = pull * theta[-1] + both * np.eye(size)[-1]
        score[-1] += self.nudge
        jacobian[:, -1] += share * by_shift
        return score, jacobian, theta[-1] * by_shift

    def solve(self, start: Array, slope: float) -> Solved | None:
        """Find the other coefficients, and the share, at which the last has a given value."""
        x = start.copy()
        for _ in range(20):
            theta = np.append(x[:-1], slope)
            score, jacobian, by_share = self.slopes(theta, x[-1])
            step = np.linalg.lstsq(np.column_stack([jacobian[:, :-1], by_share]), -score)[0]
            if (length := abs(step).max()) < 1e-9:
                return theta, float(x[-1]), jacobian, by_share
            x += step / max(length, 1)
        return None

    def path(self, usual: Array) -> Iterator[Solved]:
        """Follow the solution to ever steeper slopes, for as long as the share keeps rising."""
        known = [(1.0, np.append(usual[:-1], 0))]
        for attenuation in ATTENUATIONS:
            (before, earlier), (last, latest) = known[-2:][0], known[-1]
            ahead = (attenuation - last) / (last - before or 1)
            found = self.solve(latest + ahead * (latest - earlier), usual[-1] / attenuation)
            if found is None or not latest[-1] < found[1]:
                return
            known.append((attenuation, np.append(found[0][:-1], found[1])))
            yield found

    def influence(self, solved: Solved, rows: slice) -> Array:
        """Return each row's part in the error of ``theta``, also through the record's variance."""
        theta, share, jacobian, by_share = solved
        design, residuals, _ = self._rows(theta, share, rows)
        scores = design * residuals[:, None] + np.outer(self.squares[rows], share * by_share)
        return scores @ np.linalg.inv(jacobian).T / -self.usual.count


class LogisticClassicalError(ClassicalError):
    """The true coefficients are the usual ones plus a correction times the usual slope.

    The standard normal ``covariate_noise`` carries the part of the correction's sampling error
    that the usual coefficients' own does not explain.
    """

    def __init__(self, usual: UsualRegression, column: int) -> None:
        size = len(usual.names)
        check_size("coefficients", size, MOST_COEFFICIENTS, "Use fewer covariates.")
        super().__init__(usual, column)
        self.cost, partial = size**2, self._partial
        direction = (self.own - partial.slopes) / np.sqrt(self._spread)
        self._basis = np.column_stack([partial.unit_root * np.sqrt(usual.count), direction])
        self._whiten = np.linalg.inv(self._basis)
        squares = (usual.matrix[:, column] - self._centre[-1]) ** 2
        variance = self._mean(squares)
        self._unexplained = self._spread / variance
        scores = Scores(usual, usual.matrix @ self._basis, squares / variance - 1)
        shares, rows = _tabulate(scores, self._whiten @ usual.beta)
        if not rows:
            raise InputError(
                f"These data cannot determine how error in {self.name!r} would change its "
                "coefficient. The model needs more rows, or fewer terms."
            )
        # The first point lies so near to no error that its shape of the correction serves there.
        at_null = np.append(1.0, rows[0][1:])
        self._curve = Curve(np.array([0, *shares]), [at_null, *rows], monotone=True)
        self._most = min(shares[-1], 1 - 1e-6)

    @property
    def blocks(self) -> tuple[Noise]:
        return (Noise("covariate_noise", len(self.own)),)

    def _moments(self, values: Values) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self._centre[:-3], *np.exp(self._centre[-3:-1]), self._centre[-1]

    def _true_sigma(self, values: Values) -> float:
        return 1.0

    def _least_reliability(self, values: Values) -> Tensor:
        return 0 * values["beta"][..., 0] + min(1 - self._most * self._unexplained, 1 - ROUNDING)

    def coefficients(self, values: Values) -> Tensor:
        """Read the correction from the path, and add its error."""
        size, beta = len(self.own), values["beta"]
        share = xp.clip((1 - values["reliability"]) / self._unexplained, 0.0, self._most)
        table = self._curve(share)
        attenuation, shape = table[..., :1], table[..., 1 : 1 + size]
        by_usual, by_noise = (
            xp.split_last(table[..., 1 + size + i * size**2 :][..., : size**2], (size, size))
            for i in (0, 1)
        )
        departure = xp.dot(beta - self.usual.beta, self._whiten.T)
        error = (by_usual * departure[..., None, :]).sum(-1)
        error = error + (by_noise * values["covariate_noise"][..., None, :]).sum(-1)
        # The slope's own error acts on the log scale, so that its correction keeps its sign.
        growth = xp.exp(xp.clip(error[..., -1:], -MOST_LOG_ERROR, MOST_LOG_ERROR))
        correction = (shape + error - shape * error[..., -1:]) * growth * (1 / attenuation - 1)
        return beta + xp.dot(xp.dot(beta, self._whiten[-1:].T) * correction, self._basis.T)


def _tabulate(scores: Scores, usual: Array) -> tuple[list[float], list[Array]]:
    """Return rising shares, and at each the attenuation and the correction with its errors.

    The correction and its errors are relative to the change in the slope.
    """
    size, own = len(usual), np.eye(len(usual))[-1]
    if abs(usual[-1]) < LEAST_SLOPE:
        nudge = -LEAST_SLOPE * scores.slopes(usual, 0)[1][-1, -1]
        scores = Scores(scores.usual, scores.design, scores.squares, nudge)
    for _ in range(3):
        score, jacobian, _ = scores.slopes(usual, 0)
        usual = usual - np.linalg.solve(jacobian, score)
    start = (usual, 0.0, *scores.slopes(usual, 0)[1:])
    shares, rows = [], []
    for found in scores.path(usual):
        theta, change = found[0], found[0] - usual
        carried = np.eye(size) + np.outer(own, change) / usual[-1]

        def influence(some: slice, found: Solved = found, carried: Array = carried) -> Array:
            first = scores.influence(start, some)
            return np.hstack([first, scores.influence(found, some) - first @ carried])

        covariance = covariance_of(influence, scores.usual.weights, scores.usual.clusters)
        mixed = covariance[:size, size:] / change[-1]
        by_usual = np.linalg.lstsq(covariance[:size, :size], mixed)[0].T
        variance, axes = np.linalg.eigh(
            covariance[size:, size:] / change[-1] ** 2 - by_usual @ mixed
        )
        by_noise = axes * np.sqrt(variance.clip(0)) @ axes.T
        shares.append(found[1])
        parts = [[usual[-1] / theta[-1]], change / change[-1], by_usual.ravel(), by_noise.ravel()]
        rows.append(np.concatenate(parts))
    return shares, rows
