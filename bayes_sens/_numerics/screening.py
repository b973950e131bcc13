"""The values of sensitivity parameters that the bounds cover where the likelihood depends on them.

With s the parameters that have a stated range and v those left out, the bounds cover the points
whose log likelihood ℓ(s, v) is at least

    min over s of min(max over v of ℓ(s, v) − χ² / 2, ℓ(s, null), ℓ(null, null)).

So they hold every v that a likelihood-ratio test accepts at any s, the null, and every v that fits
as well as the null. The cut-off can only fall as the stated ranges widen.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import special

from bayes_sens._core.arrays import Array
from bayes_sens._numerics.search import Box, crossed, design, refine

ROUNDING = 1e-6  # In a maximised log likelihood.


def likelihood_cutoff(
    loglik: Callable[[Array], Array],
    usual: float,
    box: Box,
    informed: Sequence[str],
    screened: list[str],
    level: float,
) -> tuple[float, Array]:
    """Return the least log likelihood covered, and points of the cube that reach it, a peak first.

    ``loglik`` takes points of the cube, and is NaN at impossible ones. ``usual`` is its value
    with every parameter at its null.
    """
    stated = np.isin(box.free, informed) & ~np.isin(box.free, screened)
    left_out = np.isin(box.free, screened)
    ignored = ~(stated | left_out)

    def placed(outer: Array, inner: Array) -> Array:
        points = np.tile(box.null, (len(outer), len(inner), 1))
        points[..., stated] = outer[:, None]
        points[..., left_out] = inner
        return points

    outer = design(int(stated.sum()), coarse=True)[0]
    inner, gap = design(int(left_out.sum()), coarse=True)
    nulls = placed(outer, box.null[None, left_out])[:, 0]
    at_null = np.fmin.reduce(loglik(nulls), initial=usual)
    # A profile likelihood with one peak is least at a corner.
    grid = placed(np.unique(outer.round(), axis=0), inner)
    heights = loglik(grid.reshape(-1, len(box.free))).reshape(grid.shape[:2])
    tops = np.fmax.reduce(heights, axis=1)
    worst = np.nanargmin(tops)
    peak = grid[worst, [np.nanargmax(heights[worst])]]
    top = tops[[worst]]
    allowance = special.chdtri(len(screened), 1 - level) / 2

    def along_left_out(unit: Array) -> Array:
        points = crossed(left_out, unit, peak[:, ~left_out])
        return np.nan_to_num(loglik(points), nan=-np.inf)[:, None]

    # The exact peak matters only if it, and not the null, decides what is left out.
    if at_null > max(np.nanmin(heights) + ROUNDING, top[0] - allowance):
        peak[:, left_out], top = refine(along_left_out, peak[:, left_out], top, gap, 1e-3, 1e-4)
    cutoff = min(top[0] - allowance, at_null) - ROUNDING
    # The parameters that the likelihood ignores may take any value beside these.
    covered = np.vstack([peak, nulls])
    others = design(int(ignored.sum()), coarse=True)[0]
    beside = crossed(ignored, others, covered[:2, ~ignored])
    return float(cutoff), np.vstack([covered, beside])


def drawing_in(
    loglik: Callable[[Array], Array], peak: Array, axes: Array, cutoff: float
) -> Callable[[Array], Array]:
    """Return a function that moves rejected points towards the ``peak``, onto the cut-off.

    A search can then slide along that curved edge. On a ray from the peak, the root of the fall in
    the log likelihood is nearly linear, so two secant steps suffice.
    """
    top = loglik(peak[None])[0]
    target = np.sqrt(top - cutoff) * (1 - 1e-3)

    def draw_in(points: Array) -> Array:
        heights = loglik(points)
        if not len(rows := np.flatnonzero(heights < cutoff)):
            return points
        rays = (points[rows] - peak) * axes
        root = np.sqrt(top - heights[rows])
        back = 1 - target / root
        nearer = np.sqrt(np.maximum(top - loglik(points[rows] - back[:, None] * rays), 0))
        with np.errstate(all="ignore"):
            back = np.nan_to_num(back * (root - target) / (root - nearer)).clip(0, 1)
        points = points.copy()
        points[rows] -= back[:, None] * rays
        return points.clip(0, 1)

    return draw_in
