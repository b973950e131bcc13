"""Intervals of ignorance and of uncertainty."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array
from bayes_sens._core.terms import POSITIVE, Point, left_at_null
from bayes_sens._estimation.family import Family
from bayes_sens._numerics.intervals import critical_value, pointwise_level
from bayes_sens._numerics.rugged import FEW_ROWS, closer_look, rim
from bayes_sens._numerics.screening import drawing_in, likelihood_cutoff
from bayes_sens._numerics.search import Box, Spans, crossed, design, refine, rows_in

MANY_ESTIMANDS = 12
ENDLESS = 1e300
SIGNS = np.array([-1.0, 1.0, -1.0, 1.0])[:, None]  # Least and greatest estimate, then limit.


@dataclass(frozen=True)
class Region:
    """The extremes over a box of sensitivity parameters, each of shape (2, estimand)."""

    ignorance: Array
    uncertainty: Array
    pointwise: Array
    se: Array
    """The standard errors at the two ends of ``ignorance``."""
    family: Family
    box: Box
    extremes: Array
    """Where in the unit cube the estimates are least and greatest: (2, estimand, axis)."""
    attained: Array
    """Those points, then the two at which the limits are, for each estimand: (point, axis)."""
    extras: dict[str, Array]
    """The family's further results at each of ``attained``."""
    least_loglik: float
    notes: tuple[str, ...]


def still_growing(near: Array, far: Array, yardstick: Array) -> Array:
    """Say which values keep rising between the two stand-ins for an open end.

    The stand-ins lie where every finite limit has been reached to rounding error, so anything
    that still moves there has no limit, unless it is vanishing.
    """
    with np.errstate(invalid="ignore"):
        return (far - near > 1e-3 * np.abs(near) + 1e-2 * yardstick + 1e-200) & ~vanishing(
            near, far
        )


def vanishing(near: Array, far: Array) -> Array:
    """Say which values are on their way to zero."""
    return np.abs(far) < 1e-2 * np.abs(near)


def region_over(family: Family, stated: Spans, level: float, interval: str) -> Region:
    """Bound over the stated spans and the whole range of the rest, once for each request."""

    def region(*_: object) -> Region:
        idle = left_at_null(family.parameters, stated)
        nulls = {name: family.parameters[name].null for name in idle}
        held = {name: (null, null) for name, null in nulls.items()}
        bounded, spans = family.bounding(stated | held)
        left_out = [p for p in bounded.parameters.values() if p.name not in spans]
        spans = spans | {p.name: (np.nan, np.nan) if p.optional else p.range for p in left_out}
        screened = [p.name for p in left_out if p.name in bounded.informed and not p.optional]
        found = find_region(bounded, spans, screened, level, interval)
        return bounded.reviewed(found, level, interval)

    return family.remembered(region, sorted(stated.items()), level, interval)


def find_region(
    family: Family, spans: Spans, screened: list[str], level: float, interval: str
) -> Region:
    """Optimise estimates and confidence limits over a box.

    ``screened`` names the parameters that are confined by the likelihood: see `screening`.
    """
    box = Box(family.parameters, spans)
    count = len(family.estimands)
    costly = family.may_not_exist or bool(set(family.informed) & set(box.free))
    grid, gap = _starting_points(family, box, coarse=costly)
    precision = 1e-5 if screened and len(box.free) == 1 else 2e-3 if costly else 1e-4
    precision = max(precision, 1e-2) if len(box.free) > 5 else precision
    first = family.point(box.at(grid))
    points = grid
    least_loglik = -np.inf
    notes = ()

    def score(point: Point) -> Array:
        limits = family.limits(point, level, interval)
        scores = SIGNS * np.stack([point.estimate, point.estimate, *limits], axis=1)
        if screened and point.loglik is not None:
            scores[point.loglik < least_loglik] = np.nan
        # An estimate that is infinite the other way still beats a point that is not allowed.
        scores = np.nan_to_num(scores, nan=-np.inf, posinf=np.inf, neginf=-ENDLESS)
        return scores.reshape(len(scores), -1)

    def scores(unit: Array, further: bool = False) -> Array:
        return score(family.point(box.at(unit, further)))

    def loglik(unit: Array) -> Array:
        heights = np.array(first.loglik)[rows := rows_in(unit, grid)]
        if (new := rows < 0).any():
            heights[new] = family.point(box.at(unit[new])).loglik
        return heights

    more = [points[:0]]
    adjust = None
    if screened:
        usual = np.array(family.point(family.nulls(1)).loglik).item()
        least_loglik, covered = likelihood_cutoff(
            loglik, usual, box, family.informed, screened, level
        )
        more.append(covered)
        informed = np.isin(box.free, family.informed)
        if informed.sum() in (2, 3) and (np.array(first.loglik) < least_loglik).any():
            adjust = drawing_in(loglik, covered[0], informed, least_loglik)
        notes = (
            f"The likelihood depends on {', '.join(screened)}: the bounds cover the values that a "
            f"likelihood-ratio test does not reject at the {100 * (1 - level):g}% level, and any "
            "that fit as well as the null.",
        )
    values = score(first)
    if (rugged := _rugged_axes(family, box)).any():
        more += [closer_look(points, column, rugged) for column in values.T[: 2 * count]]
        precision = min(precision, 5e-4)  # An extreme may lie at the brink of a jump.
        if rugged.all() and adjust is None:
            gap *= 0.4  # The rim has tried the longer steps.
    more = np.unique(np.vstack(more), axis=0)
    if len(more) and len(more := more[rows_in(more, points) < 0]):
        points = np.vstack([points, more])
        values = np.vstack([values, scores(more)])

    supports = np.transpose([e.support for e in family.estimands.values()])
    endless = np.isinf(np.tile(supports, (2, 1))).ravel()
    yardstick = np.tile(np.where(np.isnan(first.se), np.inf, first.se).min(0), 4)
    floored = np.outer([1, 0, 1, 0], [e.support == POSITIVE for e in family.estimands.values()])
    mark = _divergence_marker(box, scores, endless, floored.ravel() > 0, yardstick)
    where = points[values.argmax(0)]
    best = values.max(0)
    # Each estimand adds four searches and raises the cost of every point, so many get less polish.
    negligible = np.nan_to_num(yardstick, posinf=0) * (1e-3 if count > MANY_ESTIMANDS else 1e-7)
    start = mark(where, best)
    where, best = refine(scores, where, start, gap, precision, negligible, adjust)
    best = np.fmax(start, mark(where, np.where(best > start, best, -np.inf)))
    if family.interpolates:
        # Most extremes lie at corners, where exact values are worth their cost.
        corners = np.unique(np.vstack([where.round(), box.null]), axis=0)
        exact = score(family.point(box.at(corners), exact=True))
        inside = best > scores(corners).max(0) + 1e-4 * yardstick
        settled = np.isfinite(best) & (best != 0) & (~inside | (exact.max(0) > best))
        where = np.where(settled[:, None], corners[exact.argmax(0)], where)
        best = np.where(settled, exact.max(0), best)
    best = np.select([np.isneginf(best), best == -ENDLESS], [np.nan, -np.inf], best)
    ends = best.reshape(4, count) * SIGNS
    ends[2:] = np.where(ends[:2] * SIGNS[:2] == np.inf, ends[:2], ends[2:])

    distinct, places = np.unique(where, axis=0, return_inverse=True)
    at_ends = family.point(box.at(distinct), exact=True)
    pointwise, se = _pointwise(family, at_ends, places.reshape(4, -1), ends, level, interval)
    extras = {name: v[places.ravel()] for name, v in at_ends.extras.items()}
    extremes = where[: 2 * count].reshape(2, count, len(box.free))
    return Region(
        ends[:2],
        ends[2:],
        pointwise,
        se,
        family,
        box,
        extremes,
        where,
        extras,
        least_loglik,
        notes,
    )


def _starting_points(family: Family, box: Box, coarse: bool) -> tuple[Array, float]:
    """Return a grid over the cube with the null added, and the gap between its points."""
    grid, gap = design(len(box.free), coarse)
    null = box.null
    informed = np.isin(box.free, family.informed)
    if not informed.any():
        return np.vstack([grid, null]), gap
    # A likelihood may be maximised in another way at the null than just beside it.
    points = [grid, null, null + 1e-7 * (0.5 - null)]

    def allowed(unit: Array) -> Array:
        eta = box.at(crossed(informed, unit, null[None, ~informed]))
        return family.feasible(xp.batched(family.fitted) | eta)

    if _rugged_axes(family, box).any():
        corners = np.unique(grid[:, ~informed].round(), axis=0)
        points.append(crossed(informed, rim(allowed), corners))
    return np.unique(np.vstack(points), axis=0), gap


def _rugged_axes(family: Family, box: Box) -> Array:
    """Mark a pair of axes across which the likelihood's highest mode may change: see `rugged`."""
    informed = np.isin(box.free, family.informed)
    return informed & (informed.sum() == 2 and family.rows <= FEW_ROWS)


def _pointwise(
    family: Family, point: Point, places: Array, ends: Array, level: float, interval: str
) -> tuple[Array, Array]:
    """Return the interval that covers the true value, and the errors at the ends of ignorance.

    The papers take limits at those two ends alone, and their distance as known. Both fail where
    the standard error changes over the range, as when a bias multiplies an effect near zero. So
    the default also looks where the confidence limits are extreme, and discounts the distance.
    ``places`` (4, estimand) holds the row of ``point`` at which each of ``ends`` is reached.
    """
    own = (places, range(ends.shape[1]))
    se = point.se[own][:2]
    with np.errstate(invalid="ignore"):
        width = ends[1] - ends[0]
        if interval != "wald":
            doubt = critical_value(level) * np.abs(se[1] - se[0])
            width = np.where(np.isinf(width), width, np.fmax(width - doubt, 0))
    levels = pointwise_level(width, se.max(0), level)
    lower, upper = (limit[own] for limit in family.limits(point, levels, interval))
    reach = np.array([-lower, upper])
    at_ends = reach[[0, 1], [0, 1]]
    furthest = at_ends if interval == "wald" else np.fmax.reduce(reach, axis=1)
    furthest = np.where(np.isinf(ends[2:]) & (furthest > at_ends), np.inf, furthest)
    return np.where(ends[:2] * SIGNS[:2] < np.inf, SIGNS[:2] * furthest, ends[:2]), se


def _divergence_marker(
    box: Box, scores: Callable[..., Array], endless: Array, floored: Array, yardstick: Array
) -> Callable[[Array, Array], Array]:
    """Return a function that sets to +inf the scores that grow without limit at an open end.

    It sets to zero those ``floored`` ones, the lower ends of positive estimands, that vanish there.
    """

    def mark(where: Array, best: Array) -> Array:
        near = box.at(where)
        far = box.at(where, further=True)
        at_open_end = np.zeros(len(best), dtype=bool)
        for name in near:
            at_open_end |= (near[name] != far[name]) & ~np.isnan(near[name])
        probed = np.flatnonzero(at_open_end & (endless | floored) & (np.abs(best) < ENDLESS))
        best = best.copy()
        if len(probed):
            further = scores(where[probed], further=True)[np.arange(len(probed)), probed]
            grows = still_growing(best[probed], further, yardstick[probed]) & endless[probed]
            best[probed[vanishing(best[probed], further) & floored[probed]]] = -0.0
            best[probed[grows]] = np.inf
        return best

    return mark
