"""Maximum likelihood in a generalised linear model, also where a coefficient is infinite.

When a group has no events, or nothing else, the likelihood rises for ever along some directions
(Albert and Anderson 1984). The other directions keep their usual estimates. Along these, the
estimate is infinite, and errors and limits are taken about a finite centre that gives each such
group half an event and half a non-event (Haldane 1956; Firth 1993).
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import ConvergenceError
from bayes_sens._estimation.sample import Sample
from bayes_sens._estimation.scores import ScoreEquations
from bayes_sens._numerics.rank import triangular

CERTAIN = 1e-7  # A row's residual and its information when the fit has made it certain.
RUNNING = 0.05  # A last Newton step that still moves an index this far is on its way to infinity.
FAR_INDEX = 100.0  # Stands for an infinite linear predictor.


@dataclass(frozen=True)
class Separation:
    """The rows that a regression fits without error, and the directions that do so."""

    rows: Array
    directions: Array
    """A basis (coefficient, direction) for the changes that move no other row."""
    limit: Array
    """Coefficients at which the separated rows' means are as good as exact."""
    signs: Array
    """The sign of each coefficient that is infinite, and zero for the rest."""


def infinite_signs(step: Array, matrix: Array) -> Array:
    """Return the sign of each coefficient that a last Newton step still moved, or else zero."""
    spans = np.ptp(matrix, axis=0)
    moves = step * np.where(spans > 0, spans, np.abs(matrix[0]))
    return np.sign(moves) * (np.abs(moves) > RUNNING)


def maximum_likelihood(
    sample: Sample, weights: Array, factor: Array
) -> tuple[Array, Separation | None]:
    """Return finite coefficients, and any separation. ``factor`` is the root of X'WX."""
    response = sample.response
    y = np.nan_to_num(sample.y)
    mean = (weights @ y + 0.5) / (weights.sum() + 1)
    level = response.link(mean) - weights @ sample.offset / weights.sum()
    basis = linalg.solve_triangular(factor, np.eye(len(factor)))
    constant = basis @ (weights @ sample.matrix @ basis)
    beta, step = _climb(sample, y, weights, level * constant, basis)
    if np.abs(sample.matrix @ step)[weights > 0].max() < RUNNING:
        return beta, None

    fitted, slope = response.curve(sample.matrix @ beta + sample.offset, y)
    certain = weights * np.maximum(np.abs(response.events(y) - fitted), slope) < CERTAIN
    # One far covariate value also holds Newton's method back, but leaves the rest of full rank.
    finite, directions = _row_and_null_space(sample.matrix, weights * ~certain)
    size = np.abs(sample.matrix) @ np.abs(directions).sum(1)
    separated = (np.abs(sample.matrix @ directions).sum(1) > 1e-7 * size) & (weights > 0)
    centre = level * constant
    if finite.size:
        for left_out in (certain, separated):
            centre = _climb(sample, y, weights * ~left_out, centre, finite)[0]
    if not directions.size:
        return centre, None

    own = weights * separated
    coordinates = sample.matrix @ directions
    whiten = np.linalg.inv(triangular(coordinates, own))
    leverage = ((coordinates @ whiten) ** 2).sum(1)
    padded = y + (0.5 - y) * leverage / (1 + leverage)
    centre = _climb(sample, padded, own, centre, directions @ whiten)[0]
    towards = own * (sample.matrix @ (beta - centre))
    away = directions @ whiten @ (towards @ coordinates @ whiten)
    limit = centre + away * FAR_INDEX / np.abs(sample.matrix[separated] @ away).min()
    signs = infinite_signs(step, sample.matrix) * directions.any(1)
    return centre, Separation(separated, directions, limit, signs)


def _climb(
    sample: Sample, y: Array, weights: Array, start: Array, directions: Array
) -> tuple[Array, Array]:
    """Maximise from a start along some directions. Return the coefficients and the last step."""
    columns = directions.T @ sample.matrix.T
    columns[:, weights == 0] = 0
    offset = sample.offset + sample.matrix @ start
    equations = ScoreEquations(columns, sample.response.curve, offset, y)
    totals = columns @ (weights * sample.response.events(y))
    with np.errstate(all="ignore"):
        root = equations.solve(np.zeros(len(columns)), weights, totals, most=200)
    if not root.converged:
        raise ConvergenceError(
            f"The {sample.response.model} regression of {sample.label} did not converge. Look "
            "for a covariate with extreme values, or terms that nearly predict the outcome."
        )
    return start + directions @ root.theta, directions @ root.step


def _row_and_null_space(matrix: Array, weights: Array) -> tuple[Array, Array]:
    """Return directions that whiten the weighted rows, and those that leave them all at zero."""
    size = matrix.shape[1]
    if not weights.any():
        return np.zeros((size, 0)), np.eye(size)
    factor = triangular(matrix, weights)
    lengths = np.linalg.norm(factor, axis=0)
    lengths = np.where(lengths > 1e-11 * np.abs(matrix).max(0), lengths, np.inf)
    _, values, axes = np.linalg.svd(factor / lengths)
    null = values < 1e-11
    directions = np.where(np.abs(axes[null]) > 1e-7, axes[null], 0)
    lengths = np.where(np.isinf(lengths), 1, lengths)
    return (axes[~null] / lengths).T / values[~null], (directions / lengths).T
