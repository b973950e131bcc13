"""Confidence limits for functions of a table, which keep their level when counts are small.

A probability has Clopper-Pearson limits. A difference has score limits: for two risks they are
close to those of Mee and of Newcombe. A ratio has Wald limits on the log scale, moved out for the
skewness of small counts, and none nearer than its score limits, which bind at risks near one.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bayes_sens._core.arrays import Array
from bayes_sens._core.terms import POSITIVE, UNIT, Point
from bayes_sens._families.tables.counts import Counts
from bayes_sens._families.tables.estimands import Summary
from bayes_sens._numerics.intervals import binomial_limits, critical_value, effective_size

SLOPES = "_variance_slopes"
SIDES = np.array([-1.0, 1.0])[:, None]
WIDEST_LOG_MARGIN = np.log(1e6)  # The data do not bound a ratio whose limit is further off.


def variance_slopes(root: Array, chosen: Sequence[bool], table: Counts) -> Array:
    """Return how fast each estimate's variance grows towards each limit: (batch, 2, estimand).

    Let s be the shares of the n people, and g the cells' influence on an estimate. The likeliest
    table that moves it by d has shares in proportion to s / (c - g). Pearson's statistic for that
    table is z² where

        Σ s g² / (c - g) = k c,  with k = z² / n,  and then  d = k c / (1 + k).

    The slope w puts the variance se² + w d - d² / n through that 95% score limit. For one
    proportion this is the binomial variance, whatever the level.
    """
    slopes = np.zeros((len(root), 2, len(chosen)))
    if not any(chosen):
        return slopes
    filled = table.counts > 0
    shares = table.shares[filled]
    k = critical_value(0.95) ** 2 / table.total
    own = root[:, None, np.array(chosen)][..., filled]
    with np.errstate(all="ignore"):
        g = SIDES[..., None] * own * np.sqrt(table.total / shares)
        terms = table.total * own**2
        c = (g / 2 + np.sqrt(g**2 / 4 + terms / k)).max(-1) * (1 + 1e-9)
        for _ in range(3):
            # Match the sum by a / (c - b), and solve the quadratic (Bunch et al. 1978).
            inverse = 1 / (c[..., None] - g)
            total = np.einsum("...i,...i", terms, inverse)
            gap = total / np.einsum("...i,...i,...i", terms, inverse, inverse)
            b = c - gap
            c = b / 2 + np.sqrt(b**2 / 4 + total * gap / k)
        w = (c - (1 + k) * terms.sum(-1) / (k * c)) / table.total
    slopes[..., np.array(chosen)] = np.where(np.isfinite(w), w, 0.0)
    return slopes


def table_limits(
    summaries: Sequence[Summary], point: Point, level: Any, interval: str, people: float
) -> tuple[Array, Array]:
    """Return the lower and upper limits, each (batch, estimand)."""
    sides = SIDES[..., None]
    if interval == "wald":
        with np.errstate(invalid="ignore"):
            limits = point.estimate + sides * critical_value(level) * point.se
        return tuple(np.where(np.isinf(point.se), sides * np.inf, limits))
    levels = np.broadcast_to(level, point.estimate.shape)
    limits = np.empty((2, *point.estimate.shape))
    unit = np.array([summary.estimand.support == UNIT for summary in summaries])
    if unit.any():
        shares = point.estimate[:, unit]
        sizes = effective_size(shares, point.se[:, unit], people)
        limits[..., unit] = binomial_limits(shares, sizes, levels[:, unit])
    for i in np.flatnonzero(~unit).tolist():
        with np.errstate(all="ignore"):
            limits[..., i] = _function_limits(
                summaries[i],
                point.estimate[:, i],
                point.se[:, i],
                point.extras[SLOPES][..., i].T,
                critical_value(levels[:, i]),
                people,
            )
    return limits[0], limits[1]


def _function_limits(
    summary: Summary, estimate: Array, se: Array, slopes: Array, z: Array, people: float
) -> Array:
    """Return one estimand's limits (2, batch), on the scale that suits it."""
    low, high = summary.estimand.support
    # The score margin solves d² = z² (se² + w d - d² / n).
    shrink = 1 + z**2 / people
    middle = z**2 * slopes / (2 * shrink)
    score = middle + np.sqrt(middle**2 + (z * se) ** 2 / shrink)
    # The log of a small count has a long lower tail: this is its Cornish-Fisher term.
    wald = z * se + np.maximum(z**2 - 1, 0) / 6 * np.maximum(slopes[::-1] - slopes, 0) / 2
    if (low, high) == POSITIVE:
        margins = np.maximum(wald / estimate, np.log1p(score / estimate))
        limits = estimate * np.exp(SIDES * np.where(margins > WIDEST_LOG_MARGIN, np.inf, margins))
    elif summary.diverges:
        limits = estimate + SIDES * np.maximum(wald, np.log1p(score))
    else:
        limits = np.clip(estimate + SIDES * score, low, high)
    # An estimate at the end of its range leaves its other limit to the padded table.
    limits = np.where(np.isinf(estimate) | (estimate == low), estimate, limits)
    return np.where(np.isinf(se) & np.isfinite(estimate), [[low], [high]], limits)
