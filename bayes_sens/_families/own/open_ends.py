"""Ends of the bounds that are still moving, and so are not bounds."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from bayes_sens._core.arrays import Array, Values
from bayes_sens._inference.bounds import SIGNS, Region, still_growing
from bayes_sens._numerics.search import refine

STEP_BACK = 1 / 3  # From the edge of a search towards the null.

type Scores = Callable[[Values], tuple[Array, Array]]
"""Maps parameter values to each end's signed score (point, 4, estimand), and its noise."""


def at_cut_edges(
    region: Region,
    scores: Scores,
    drift: Callable[[Values, Values], Array],
    cuts: Mapping[str, tuple[float, ...]],
) -> tuple[Array, list[str]]:
    """Mark the ends (4, estimand) that move outwards where a search stopped short of a range.

    ``drift`` gives any sure change in the means (point, estimand) from some points to others.
    """
    box = region.box
    starts = box.at(np.unique(np.vstack([region.attained, box.null]), axis=0))
    count = len(starts[box.free[0]]) if box.free else 0
    moving = np.zeros((4, region.ignorance.shape[1]), dtype=bool)
    places = []
    for name in box.free:
        for edge in set(box.spans[name]) & set(cuts.get(name, ())):
            origin = np.clip(box.parameters[name].null, *box.spans[name])
            pair = [
                starts | {name: np.full(count, edge + k * (origin - edge))} for k in (0, STEP_BACK)
            ]
            (outer, noise), (inner, more) = map(scores, pair)
            with np.errstate(invalid="ignore"):
                own = (outer - inner > 3 * np.hypot(noise, more) + 1e-12 * np.abs(outer)).any(0)
            if not own[:2].any(0).all():
                own |= (SIGNS * drift(*pair)[:, None] > 0).any(0)
            moving |= own
            places.append(f"{name} = {edge:.4g}")
    return moving, sorted(places)


def at_poles(region: Region, scores: Scores) -> Array:
    """Mark the ends that keep growing as a search closes in on a point inside the box."""
    ends = (np.vstack([region.ignorance, region.uncertainty]) * SIGNS).ravel()
    inside = ((region.attained > 0) & (region.attained < 1)).any(1) & np.isfinite(ends)

    def flat(unit: Array) -> Array:
        found = scores(region.box.at(unit))[0].reshape(len(unit), -1)[:, inside]
        return np.nan_to_num(found, nan=-np.inf, posinf=np.inf)

    moving = np.zeros(len(ends), dtype=bool)
    # A smooth maximum is level at this range, which ends its search at once.
    yardstick = np.tile(np.nan_to_num(region.se, posinf=0).min(0), 4)[inside]
    if inside.any():
        best = refine(flat, region.attained[inside], ends[inside], 3e-4, 1e-8, yardstick)[1]
        moving[inside] = still_growing(2 * np.abs(ends[inside]), np.abs(best), yardstick)
    return moving.reshape(4, -1)


def opened(region: Region, moving: Array, supports: Array) -> Region:
    """Put the marked ends, and the limits beyond them, at the ends of the estimands' supports."""
    limits = moving[:2] | moving[2:]
    return replace(
        region,
        ignorance=np.where(moving[:2], supports, region.ignorance),
        uncertainty=np.where(limits, supports, region.uncertainty),
        pointwise=np.where(limits, supports, region.pointwise),
    )
