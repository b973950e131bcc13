"""A user's weight function as a table of steps, over which a normal is quick to average."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor
from bayes_sens._core.errors import InputError, check_size
from bayes_sens._families.meta.weights import LEAST_LOG_WEIGHT, expected_weight

type Weight = Callable[[Array, Array], Any]

SMOOTH_CUTS = (32, 48, 72)
CUTS = 128
MOST_STUDIES = 5000
AGREEMENT = 5e-4  # Between two smooth tables' mean weights, relatively.
MOST_CORRECTION = 0.2  # In a log weight. Where more is called for, the expansion has failed.


@dataclass(frozen=True)
class WeightTable:
    """Falling ``cuts`` (study, cut), and the logs of the weights between and beyond them.

    For a smooth function, ``bend`` and ``steepness`` hold a 24th of the log's second difference and
    of its squared first difference. They cancel the leading error of replacing a curve by steps.
    """

    cuts: Array
    logs: Array
    bend: Array | None = None
    steepness: Array | None = None

    def log_weights(self, power: Tensor) -> Tensor:
        """Return each cell's log weight when the function is raised to a power."""
        power = xp.column(xp.column(power))
        if self.bend is None:
            return power * self.logs
        correction = power * (self.bend + power * self.steepness)
        return power * self.logs - xp.clip(correction, -MOST_CORRECTION, MOST_CORRECTION)

    def mirrored(self) -> WeightTable:
        """Return the table for the negated effects."""
        corrections = (p if p is None else p[:, ::-1] for p in (self.bend, self.steepness))
        return WeightTable(-self.cuts[:, ::-1], self.logs[:, ::-1], *corrections)


def evaluate(weight: Weight, effect: Array, se: Array) -> Array:
    """Call a user's weight function, and check what it returns."""
    effect, se = (np.array(a, dtype=float) for a in np.broadcast_arrays(effect, se))
    try:
        with np.errstate(all="ignore"):
            values = np.broadcast_to(np.asarray(weight(effect, se), dtype=float), effect.shape)
    except (TypeError, ValueError) as error:
        raise InputError(
            "weight(t, x) must take two NumPy arrays and return one of the same shape; use "
            f"np.where in place of if. It failed with: {error}"
        ) from error
    if (bad := ~(np.isfinite(values) & (values >= 0))).any():
        raise InputError(
            f"weight(t, x) is {values[bad][0]:g} at t = {effect[bad][0]:g}, x = {se[bad][0]:g}. "
            "It must be finite and not negative."
        )
    return values


def relative_log(weights: Array, top: float) -> Array:
    """Return the logs of weights as shares of the largest."""
    return np.log(np.maximum(weights / top, np.exp(LEAST_LOG_WEIGHT)))


def _places(
    weight: Weight, se: Array, centre: float, sd: Array, count: int, evenness: float
) -> Array:
    """Return falling effects for each study, gathered where the weight changes.

    They close in on any jump. ``evenness`` is how many lie evenly for each one that is gathered.
    """
    check_size("studies under a weight function", len(se), MOST_STUDIES, "Use StepSelection.")
    reach = np.arcsinh(30.0)
    parts = np.arange(8) / 8
    places = np.tile(np.linspace(reach, -reach, count), (len(se), 1))
    for rows, _ in product(xp.chunks(len(se), count * len(parts)), range(5)):
        coarse = places[rows]
        fine = (coarse[:, :-1, None] + np.diff(coarse)[..., None] * parts).reshape(len(coarse), -1)
        fine = np.column_stack([fine, coarse[:, -1]])
        values = evaluate(weight, centre + sd[rows, None] * np.sinh(fine), se[rows, None])
        # Changes count for most near the centre, where the results are likely to fall.
        change = np.abs(np.diff(np.sqrt(values))) / np.cosh(fine[:, 1:])
        change /= np.maximum(change.sum(1, keepdims=True), 1e-300)
        lengths = np.pad(change - evenness * np.diff(fine) / (2 * reach), [(0, 0), (1, 0)])
        for own, travelled, points in zip(coarse, lengths.cumsum(1), fine, strict=True):
            own[:] = np.interp(np.linspace(0, travelled[-1], count), travelled, points)
    return centre + sd[:, None] * np.sinh(places)


def plain_steps(
    weight: Weight, se: Array, centre: float, sd: Array, count: int
) -> tuple[Array, Array]:
    """Return at most ``count`` falling cuts for each study, and the weights between and beyond."""
    cuts = _places(weight, se, centre, sd, count, evenness=0.5)
    middles = np.column_stack([cuts[:, 0], (cuts[:, 1:] + cuts[:, :-1]) / 2, cuts[:, -1]])
    weights = evaluate(weight, middles, se[:, None])
    # Cuts at which nothing changes are kept only to fill out the rows.
    idle = np.diff(weights) == 0
    kept = np.sort(np.argsort(idle, kind="stable")[:, : max((~idle).sum(1).max(), 1)])
    after = np.take_along_axis(weights, kept + 1, 1)
    return np.take_along_axis(cuts, kept, 1), np.column_stack([weights[:, 0], after])


def tabulate(
    weight: Weight, se: Array, centre: float, sd: Array, least_top: float
) -> tuple[WeightTable, float]:
    """Return the smallest accurate table, and the largest weight, which is at least as given."""
    cuts, weights = plain_steps(weight, se, centre, sd, CUTS)
    top = max(weights.max(), least_top)

    def smooth(count: int) -> tuple[WeightTable, Array]:
        places = _places(weight, se, centre, sd, 2 * count + 1, evenness=2.0)
        logs = relative_log(evaluate(weight, places[:, ::2], se[:, None]), top)
        changes = np.pad(np.diff(logs), [(0, 0), (1, 1)])
        steepness = (changes[:, 1:] ** 2 + changes[:, :-1] ** 2) / 48
        table = WeightTable(places[:, 1::2], logs, np.diff(changes) / 24, steepness)
        z = (centre + np.outer([-1, 0, 1], sd)[..., None] - table.cuts) / sd[:, None]
        return table, expected_weight(z, np.exp(table.log_weights(np.array([[1.0], [2.0]]))))

    if cuts.shape[1] > SMOOTH_CUTS[0]:
        for (table, means), (_, finer) in pairwise(map(smooth, SMOOTH_CUTS)):
            if np.abs(means / finer - 1).max() < AGREEMENT:
                return table, top
    return WeightTable(cuts, relative_log(weights, top)), top
