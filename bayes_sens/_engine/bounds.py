"""Intervals of ignorance and of uncertainty."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from bayes_sens._engine.arrays import Array, Values
from bayes_sens._engine.intervals import critical_value, pointwise_level
from bayes_sens._engine.search import Box, Spans, design, refine
from bayes_sens._engine.terms import Point

if TYPE_CHECKING:
    from bayes_sens._engine.problem import Problem

MANY_ESTIMANDS = 12
SIGNS = np.array([-1.0, 1.0, -1.0, 1.0])[:, None]  # Least and greatest estimate, then limit.


@dataclass(frozen=True)
class Region:
    """The extremes over a box of sensitivity parameters, each of shape (2, estimand)."""

    ignorance: Array
    uncertainty: Array
    pointwise: Array
    se: Array
    """The standard errors at the two ends of ``ignorance``."""
    problem: Problem
    box: Box
    extremes: Array
    """Where in the unit cube the estimates are least and greatest: (2, estimand, axis)."""
    least_loglik: float
    notes: tuple[str, ...]


def still_growing(near: Array, far: Array, yardstick: Array) -> Array:
    """Say which values keep rising between the two stand-ins for an open end.

    The stand-ins lie where every finite limit has been reached to rounding error, so anything
    that still moves there has no limit, unless it is vanishing.
    """
    with np.errstate(invalid="ignore"):
        vanishing = np.abs(far) < 1e-6 * np.abs(near)
        return (far - near > 1e-3 * np.abs(near) + 1e-2 * yardstick + 1e-200) & ~vanishing


def find_region(
    problem: Problem, spans: Spans, screened: list[str], level: float, interval: str
) -> Region:
    """Optimise estimates and confidence limits over a box.

    ``screened`` names the parameters that are confined to what the likelihood does not reject.
    """
    box, count = Box(problem._parameters, spans), len(problem.estimands)
    costly = problem._may_not_exist or bool(set(problem._informed) & set(box.free))
    points, gap = design(len(box.free), coarse=costly)
    precision = 1e-5 if screened and len(box.free) == 1 else 2e-3 if costly else 1e-4
    least_loglik, notes = -np.inf, ()
    first = problem._point(box.at(points))

    def score(point: Point) -> Array:
        limits = problem._limits(point, level, interval)
        scores = SIGNS * np.stack([point.estimate, point.estimate, *limits], axis=1)
        if screened and point.loglik is not None:
            scores[point.loglik < least_loglik] = np.nan
        return np.where(np.isnan(scores), -np.inf, scores).reshape(len(scores), -1)

    def scores(unit: Array, further: bool = False) -> Array:
        return score(problem._point(box.at(unit, further)))

    if screened and first.loglik is not None:
        peak, top = _likelihood_peak(problem, box, points, first.loglik, gap, precision)
        least_loglik = top - special.chdtri(len(screened), 1 - level) / 2
        values, points = np.vstack([score(first), scores(peak)]), np.vstack([points, peak])
        notes = (
            f"The likelihood depends on {', '.join(screened)}: the bounds cover only the values "
            f"that a likelihood-ratio test does not reject at the {100 * (1 - level):g}% level.",
        )
    else:
        values = score(first)

    supports = np.transpose([e.support for e in problem.estimands.values()])
    endless = np.isinf(np.tile(supports, (2, 1))).ravel()
    yardstick = np.tile(np.where(np.isnan(first.se), np.inf, first.se).min(0), 4)
    mark = _divergence_marker(box, scores, endless, yardstick)
    where, best = points[values.argmax(0)], values.max(0)
    # Each estimand adds four searches and raises the cost of every point, so many get less polish.
    negligible = np.nan_to_num(yardstick, posinf=0) * (1e-3 if count > MANY_ESTIMANDS else 1e-7)
    where, best = refine(scores, where, mark(where, best), gap, precision, negligible)
    best = mark(where, best)
    ends = np.where(np.isneginf(best), np.nan, best).reshape(4, count) * SIGNS
    ends[2:] = np.where(np.isinf(ends[:2]), ends[:2], ends[2:])

    pointwise, se = _pointwise(problem, box, where, ends, level, interval)
    extremes = where[: 2 * count].reshape(2, count, len(box.free))
    return Region(ends[:2], ends[2:], pointwise, se, problem, box, extremes, least_loglik, notes)


def _pointwise(
    problem: Problem, box: Box, where: Array, ends: Array, level: float, interval: str
) -> tuple[Array, Array]:
    """Return the interval that covers the true value, and the errors at the ends of ignorance.

    The papers take limits at those two ends alone, and their distance as known. Both fail where
    the standard error changes over the range, as when a bias multiplies an effect near zero. So
    the default also looks where the confidence limits are extreme, and discounts the distance.
    """
    distinct, places = np.unique(where, axis=0, return_inverse=True)
    point, own = problem._point(box.at(distinct)), (places.reshape(4, -1), range(ends.shape[1]))
    se = point.se[own][:2]
    width = ends[1] - ends[0]
    if interval != "wald":
        with np.errstate(invalid="ignore"):
            doubt = critical_value(level) * np.abs(se[1] - se[0])
            width = np.where(np.isinf(width), width, np.fmax(width - doubt, 0))
    levels = pointwise_level(width, se.max(0), level)
    lower, upper = (limit[own] for limit in problem._limits(point, levels, interval))
    reach = np.array([-lower, upper])
    at_ends = reach[[0, 1], [0, 1]]
    furthest = at_ends if interval == "wald" else np.fmax.reduce(reach, axis=1)
    furthest = np.where(np.isinf(ends[2:]) & (furthest > at_ends), np.inf, furthest)
    return np.where(np.isfinite(ends[:2]), SIGNS[:2] * furthest, ends[:2]), se


def _divergence_marker(
    box: Box, scores: Callable[..., Array], endless: Array, yardstick: Array
) -> Callable[[Array, Array], Array]:
    """Return a function that sets to +inf the scores that grow without limit at an open end."""

    def mark(where: Array, best: Array) -> Array:
        near, far = box.at(where), box.at(where, further=True)
        at_open_end = np.zeros(len(best), dtype=bool)
        for name in near:
            at_open_end |= (near[name] != far[name]) & ~np.isnan(near[name])
        probed = np.flatnonzero(at_open_end & endless & np.isfinite(best))
        best = best.copy()
        if len(probed):
            further = scores(where[probed], further=True)[np.arange(len(probed)), probed]
            best[probed[still_growing(best[probed], further, yardstick[probed])]] = np.inf
        return best

    return mark


def _likelihood_peak(
    problem: Problem, box: Box, points: Array, loglik: Array, gap: float, precision: float
) -> tuple[Array, float]:
    """Find the point of the cube with the highest likelihood."""

    def heights(unit: Array) -> Array:
        return np.nan_to_num(np.array(problem._point(box.at(unit)).loglik), nan=-np.inf)[:, None]

    best = np.nanargmax(loglik)
    peak, top = refine(heights, points[[best]], loglik[[best]], gap, 10 * precision)
    return peak, float(top[0])


def extremes_by_draw(region: Region, values: Values) -> Array:
    """Return each draw's own interval of ignorance, with shape (2, draw, estimand).

    A few draws are searched over the whole box, and every draw is then tried at a few points that
    between them reach all of those extremes.
    """
    problem, box = region.problem, region.box
    size = len(box.free)
    finite = np.isfinite(region.ignorance)
    if not finite.any():
        return np.repeat(region.ignorance[:, None], len(next(iter(values.values()))), axis=1)

    def evaluate(draws: slice, unit: Array) -> Array:
        eta = {name: v[None] for name, v in box.at(unit).items()}
        chosen = {name: v[draws, None] for name, v in values.items()}
        return problem._estimand_values(chosen | problem._confined(chosen, eta))

    known = region.extremes[finite]
    points = np.unique(np.vstack([known, design(size, coarse=True)[0]]), axis=0)
    pilot = evaluate(slice(24), points)
    scores = np.stack([-pilot, pilot], axis=2)[..., finite]
    # Few points come within a hundredth of a standard deviation of every pilot draw's extremes.
    close = scores >= scores.max(1, keepdims=True) - 1e-2 * scores.max(1).std(0)
    close, chosen = close.swapaxes(0, 1).reshape(len(points), -1), []
    while close.any():
        chosen.append(close.sum(1).argmax())
        close = close[:, ~close[chosen[-1]]]
    draws = evaluate(slice(None), points[chosen or [0]])
    ends = np.where(finite[:, None], [draws.min(1), draws.max(1)], region.ignorance[:, None])
    return problem._opened(values, ends)


def robust_interval(extremes: Array, level: float) -> Array:
    """Return the equal-tailed interval that holds a share ``level`` of the draws' intervals."""
    least, greatest = np.sort(extremes[0], axis=0), np.sort(extremes[1], axis=0)[::-1]
    bounded = np.isfinite(extremes).any(1)
    depth = np.minimum(
        np.where(bounded[0], extremes[0].argsort(0).argsort(0), len(least) - 1),
        np.where(bounded[1], (-extremes[1]).argsort(0).argsort(0), len(least) - 1),
    )
    # Stepping out once on each side keeps the level for a further draw, however few there are.
    cut = np.sort(depth, axis=0)[max(int((1 - level) * (len(depth) + 1)) - 2, 0)]
    columns = np.arange(len(cut))
    return np.array([least[cut, columns], greatest[cut, columns]])
