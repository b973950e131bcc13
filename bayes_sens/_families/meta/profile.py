"""Profile-likelihood limits of a mean, by Newton's method (Venzon and Moolgavkar 1988)."""

import numpy as np

from bayes_sens._core.arrays import Array
from bayes_sens._numerics.newton import Derivatives

SIDES = np.array([-1.0, 1.0])
MOST_STEPS = 60
HOPE = 1.0  # How many standard errors behind the best guess a start is still followed.
SETTLED = 0.1  # The gain left in the nuisance parameters, under which the mean may move.
TOLERANCE = 3e-3  # In the log likelihood, before a last step that squares the error.


def profile_limits(
    derivatives: Derivatives, peaks: Array, room: Array, se: Array, cutoff: Array, basins: Array
) -> Array:
    """Return the least and greatest mean whose profile log likelihood reaches ``cutoff``.

    Parameters
    ----------
    derivatives
        Of the log likelihood, given points and the numbers of their fits.
    peaks : (fit, peak, parameter)
        Points at which the mean, which comes first, is at its best given the rest.
    room, se : (fit, peak)
        How far each lies above the cut-off, and the mean's rough standard error there.
    cutoff : (fit,)
        The highest log likelihood, less half the squared critical value.
    basins : (basin, peak)
        Marks peaks that lead to the same limit, of which only the most promising is followed.
    """
    # A parabola falls by room at a distance of se √(2 room).
    margin = se * np.sqrt(2 * np.maximum(room, 0))
    reach = np.where(room > 0, SIDES[:, None, None] * peaks[..., 0] + margin, -np.inf)
    by_basin = np.where(basins, reach[:, :, None], -np.inf)
    hopeful = by_basin.max(-1) > (reach.max(-1) - HOPE * se.max(-1))[..., None]
    side, fit, _ = np.nonzero(hopeful)
    chosen = (fit, by_basin.argmax(-1)[hopeful])
    found = _furthest_means(
        lambda x, searches: derivatives(x, fit[searches]),
        peaks[chosen],
        SIDES[side],
        margin[chosen],
        cutoff[fit],
    )
    furthest = np.full(reach.shape[:2], np.nan)
    np.fmax.at(furthest, (side, fit), SIDES[side] * found)
    return SIDES[:, None] * furthest


def _furthest_means(
    derivatives: Derivatives, peaks: Array, side: Array, margin: Array, cutoff: Array
) -> Array:
    """Move each mean to one ``side`` until the profile log likelihood falls to ``cutoff``.

    Each search starts ``margin`` away from one of ``peaks`` (search, parameter), which lie above
    the cut-off and have the mean first. Distances are measured outward from that peak.
    """
    count = len(peaks)
    nuisance = peaks[:, 1:].copy()
    distance = margin.copy()
    inside = np.zeros(count)
    outside = np.full(count, np.inf)
    step = np.zeros_like(nuisance)
    to_beat = np.full(count, -np.inf)
    radius = np.full(count, 0.5)
    active = np.arange(count)
    for _ in range(MOST_STEPS):
        mean = peaks[active, 0] + side[active] * distance[active]
        height, gradient, hessian = derivatives(np.column_stack([mean, nuisance[active]]), active)

        # A step that moved only the nuisance parameters, and lost, is shortened.
        gained = height > to_beat[active]
        lost = active[~gained]
        nuisance[lost] -= step[lost] * 2 / 3
        step[lost] /= 3
        radius[lost] = 2 * np.abs(step[lost]).max(1)
        rows = active[gained]
        height = height[gained]
        gain, slope, curvature, newton, drift = _quadratic_profile(
            gradient[gained], hessian[gained], radius[rows]
        )
        excess = height + gain - cutoff[rows]
        settled = gain < np.maximum(SETTLED * np.abs(excess), TOLERANCE)
        here = distance[rows]
        inside[rows] = np.where(height >= cutoff[rows], here, inside[rows])
        outside[rows] = np.where(settled & (excess < -SETTLED), here, outside[rows])

        # The outer root of excess + slope t + curvature t² / 2, kept within what is known.
        slope = side[rows] * slope
        curvature = np.minimum(curvature, -1e-9)
        move = (slope + np.sqrt(np.maximum(slope**2 - 2 * curvature * excess, 0))) / -curvature
        there = np.minimum(here + move, 2 * here + margin[rows])
        between = (inside[rows] + np.minimum(outside[rows], here)) / 2
        there = np.where(there >= outside[rows], (here + outside[rows]) / 2, there)
        there = np.where(there < inside[rows], between, there)
        moving = settled | (gain < SETTLED) | (height >= cutoff[rows])
        distance[rows] = np.where(moving, there, here)
        to_beat[rows] = np.where(moving, -np.inf, height)
        followed = newton + drift * (side[rows] * (distance[rows] - here))[:, None]
        step[rows] = np.clip(followed, -radius[rows, None], radius[rows, None])
        nuisance[rows] += step[rows]
        radius[rows] *= np.where(moving, 2, 1.5)

        done = (gain < TOLERANCE) & (np.abs(excess) < 5 * TOLERANCE)
        inside[rows[done]] = distance[rows[done]]
        done |= outside[rows] - inside[rows] < 1e-3 * margin[rows]
        active = np.concatenate([lost, rows[~done]])
        if not len(active):
            break
    return peaks[:, 0] + side * inside


def _quadratic_profile(gradient: Array, hessian: Array, radius: Array) -> tuple[Array, ...]:
    """Maximise a quadratic over all parameters but the first, within a radius.

    Return the gain, the profile's slope and curvature, the step, and its change with the first.
    """
    bend, axes = np.linalg.eigh(-hessian[:, 1:, 1:])
    score = np.einsum("bi,bij->bj", gradient[:, 1:], axes)
    cross = np.einsum("bi,bij->bj", hessian[:, 0, 1:], axes)
    limit = radius[:, None]
    interior = np.abs(score) < bend * limit
    inverse = np.divide(1, bend, out=np.zeros_like(bend), where=interior)
    step = np.where(interior, score * inverse, np.copysign(limit, score))
    drift = cross * inverse
    return (
        np.vecdot(score - bend * step / 2, step),
        gradient[:, 0] + np.vecdot(cross, step),
        hessian[:, 0, 0] + np.vecdot(cross, drift),
        np.einsum("bij,bj->bi", axes, step),
        np.einsum("bij,bj->bi", axes, drift),
    )
