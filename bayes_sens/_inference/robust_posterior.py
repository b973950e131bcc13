"""The interval that is credible under every prior on the sensitivity parameters."""

import numpy as np

from bayes_sens._core.arrays import Array, Values
from bayes_sens._inference.bounds import SIGNS, Region
from bayes_sens._numerics.search import design, rows_in

MOST_WORK = 1000  # Parameters times estimands times the cost of a draw.
FEWEST_DRAWS = 1000


def extremes_by_draw(region: Region, values: Values) -> Array:
    """Return each draw's own interval of ignorance, with shape (2, draw, estimand).

    A few draws are searched over the whole box, and every draw is then tried at the null and at a
    few points that between them reach all of those extremes.
    """
    family = region.family
    box = region.box
    size = len(box.free)
    finite = SIGNS[:2] * region.ignorance < np.inf
    if not finite.any():
        return np.repeat(region.ignorance[:, None], len(next(iter(values.values()))), axis=1)

    costly = size * len(family.estimands) * family.cost > MOST_WORK

    def evaluate(draws: slice, unit: Array) -> Array:
        eta = {name: v[None] for name, v in box.at(unit).items()}
        chosen = {name: v[draws, None] for name, v in values.items()}
        return family.estimand_values(chosen | family.confined(chosen, eta))

    known = region.extremes[finite]
    points = np.unique(np.vstack([known, design(size, coarse=True)[0], box.null]), axis=0)
    pilot = evaluate(slice(24), points)
    scores = np.stack([-pilot, pilot], axis=2)[..., finite]
    # Few points come within a small part of the draws' spread of every pilot draw's extremes.
    # That spread is taken at the null, since a draw near a pole would swell any other.
    chosen = list(rows_in(box.null[None], points))
    tolerance = (3e-2 if costly else 1e-2) * scores[:, chosen[0]].std(0)
    close = scores >= scores.max(1, keepdims=True) - tolerance
    close = close.swapaxes(0, 1).reshape(len(points), -1)
    while (close := close[:, ~close[chosen[-1]]]).any():
        chosen.append(close.sum(1).argmax())
    count = len(next(iter(values.values())))
    some = slice(None, None, max(count // FEWEST_DRAWS, 1) if costly else 1)
    draws = evaluate(some, points[chosen])
    ends = np.array([draws.min(1), draws.max(1)])
    if len(draws) < count:
        ends = _borrowed(evaluate(slice(None), box.null[None])[:, 0], draws[:, 0], ends)
        ends = ends.clip(*np.transpose([e.support for e in family.estimands.values()]))
    ends = np.where(finite[:, None], ends, region.ignorance[:, None])
    return family.opened_draws(values, ends)


def _borrowed(at_null: Array, known: Array, ends: Array) -> Array:
    """Give every draw the margins of a draw whose ends are known, and that is alike at the null."""
    order = known.argsort(0)
    ranks = at_null.argsort(0).argsort(0) * len(known) // len(at_null)
    partners = np.take_along_axis(order, ranks, axis=0)
    margins = np.take_along_axis(ends - known, partners[None], axis=1)
    return at_null + margins


def robust_interval(extremes: Array, level: float) -> Array:
    """Return the equal-tailed interval that holds a share ``level`` of the draws' intervals."""
    least = np.sort(extremes[0], axis=0)
    greatest = np.sort(extremes[1], axis=0)[::-1]
    bounded = np.isfinite(extremes).any(1)
    depth = np.minimum(
        np.where(bounded[0], extremes[0].argsort(0).argsort(0), len(least) - 1),
        np.where(bounded[1], (-extremes[1]).argsort(0).argsort(0), len(least) - 1),
    )
    # Stepping out once on each side keeps the level for a further draw, however few there are.
    cut = np.sort(depth, axis=0)[max(int((1 - level) * (len(depth) + 1)) - 2, 0)]
    columns = np.arange(len(cut))
    return np.array([least[cut, columns], greatest[cut, columns]])
