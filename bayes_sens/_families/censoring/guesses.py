"""Close guesses at the completed data's coefficients, for many values of eta at once.

What an arm adds to a risk set depends on its own eta alone. Let ``S`` be that total of relative
hazards at the usual coefficients, and ``m`` its mean covariates. When the coefficients move by
``d``, the total becomes about ``S exp(m'd + d'Vd / 2)``, with ``V`` the covariance within arms.
That is exact for the arms' own coefficients, and the others move little. The partial likelihood is

    score'd - sum over steps of events * (log(sum over arms of S exp(m'd)) + d'Vd / 2),

whose cost does not depend on the rows.
"""

from typing import NamedTuple

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array
from bayes_sens._numerics.newton import maximise


class Totals(NamedTuple):
    """Totals at the usual coefficients, in whitened covariates. Each may have leading axes."""

    events: Array
    """(step,)"""
    score: Array
    """The covariates of those events: (covariate,)."""
    at_risk: Array
    """The relative hazards, alone and then times each covariate: (1 + covariate, step)."""


def guessed_moves(observed: Totals, information: Array, added: Totals, places: Array) -> Array:
    """Return how far the coefficients move at some points, the first of which is the null.

    ``observed.at_risk`` has an axis for the arms. What the dropouts have ``added`` has the axes
    (eta, arm), and ``places`` (point, arm) indexes the first of them.
    """
    arms = np.arange(places.shape[1])
    zero = np.zeros((1, len(information)))
    _, gradient, hessian = _heights(Totals(*(own[None] for own in observed)), zero)
    within = (information + hessian[0]) / observed.events.sum()
    moves = []
    for piece in xp.chunks(len(places), observed.at_risk.size, 1e6):
        events, score, at_risk = (own[places[piece], arms] for own in added)
        totals = Totals(
            observed.events + events.sum(1),
            observed.score - gradient + score.sum(1),  # A penalty's pull stays as it was.
            observed.at_risk + at_risk,
        )
        moves.append(_summits(totals, within))
    return np.concatenate(moves) - moves[0][0]


def _heights(totals: Totals, moves: Array) -> tuple[Array, Array, Array]:
    """Return the value, gradient and Hessian at each point, less the term in ``V``."""
    sizes = np.maximum(totals.at_risk[:, :, 0], 0) + 1e-100
    means = totals.at_risk[:, :, 1:] * ((sizes > 1e-9) / sizes)[:, :, None]
    risks = sizes * np.exp(np.einsum("bacs,bc->bas", means, moves).clip(-60, 60))
    whole = risks.sum(1)
    weighted = means * (risks / whole[:, None])[:, :, None]
    mean = weighted.sum(1)
    events = totals.events[:, None]
    second = (weighted * events[:, None] @ means.swapaxes(2, 3)).sum(1)
    return (
        np.vecdot(totals.score, moves) - np.vecdot(totals.events, np.log(whole)),
        totals.score - np.vecdot(mean, events),
        mean * events @ mean.swapaxes(1, 2) - second,
    )


def _summits(totals: Totals, within: Array) -> Array:
    ridges = totals.events.sum(1)[:, None, None] * within
    last: list = [None, None]  # A step that is accepted is at once differentiated.

    def derivatives(moves: Array, points: Array) -> tuple[Array, Array, Array]:
        if not np.array_equal(last[0], moves):
            value, gradient, hessian = _heights(Totals(*(own[points] for own in totals)), moves)
            pull = np.vecdot(ridges[points], moves[:, None])
            value -= np.vecdot(pull, moves) / 2
            last[:] = moves, (value, gradient - pull, hessian - ridges[points])
        return last[1]

    def objective(moves: Array, points: Array) -> Array:
        return derivatives(moves[:, 0], points)[0][:, None]

    return maximise(objective, 0 * totals.score, derivatives, tolerance=1e-6, most=20)[0]
