"""Draws from the prior where the identified variables rule part of it out."""

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Values
from bayes_sens._estimation.family import Family
from bayes_sens._inference.direct import draw_identified
from bayes_sens._inference.prior_set import PriorSet
from bayes_sens._priors.priors import LEAST_MASS
from bayes_sens._priors.variables import central

SPARE = 20  # Further draws, in case the estimating equations have no solution at some.
STARTS = 1000  # Draws among which to find a starting point.


def _draw_within_limits(
    family: Family, priors: PriorSet, given: Values, rng: np.random.Generator, count: int
) -> Values:
    """Complete one set of values with draws from the prior, kept where the limits hold.

    If they hold for next to none, the parameters move to the nearest values allowed.
    """
    names = [name for name in priors.entries if name not in given]
    size = 2 * count
    while True:
        values = given | priors.draw(names, rng, size)
        rows = np.flatnonzero(np.broadcast_to(family.within_limits(values), size))
        if len(rows) >= count or size >= count / LEAST_MASS:
            return _kept(family, values, rows, count)
        size = int(min(1.5 * size * count / max(len(rows), 1), count / LEAST_MASS))


def _kept(family: Family, values: Values, rows: Array, count: int) -> Values:
    """Return ``count`` of the allowed rows or, with none, confine the first ones."""
    if len(rows):
        return xp.take(values, np.resize(rows, count))
    values = xp.take(values, slice(count))
    eta = {name: values[name] for name in family.parameters}
    return values | family.confined(family.prepare(values), eta)


def draw_allowed(
    family: Family, priors: PriorSet, given: Values, rng: np.random.Generator, count: int
) -> Values:
    """Complete one set of values with draws from the prior, kept where complete data fit."""
    with np.errstate(all="ignore"):
        values = _draw_within_limits(family, priors, given, rng, count + SPARE)
        allowed = np.broadcast_to(family.is_allowed(family.prepare(values)), count + SPARE)
        return _kept(family, values, np.flatnonzero(allowed), count)


def draw_from_prior(
    family: Family, priors: PriorSet, pool: Values, rng: np.random.Generator, count: int
) -> Values:
    """Draw the parameters, and pair each with one of a ``pool`` of prepared prior draws.

    The parameters follow their prior within the allowable range. Each partner allows its draw.
    """
    size = len(next(iter(pool.values())))
    if not family.restricted:
        return xp.take(pool, np.arange(count) % size) | priors.draw(family.parameters, rng, count)
    estimates = xp.batched(family.fitted)
    drawn = _draw_within_limits(family, priors, estimates, rng, count)
    eta = {name: np.broadcast_to(drawn[name], count) for name in family.parameters}
    pairs = {k: v[None] for k, v in pool.items()} | {k: v[:, None] for k, v in eta.items()}
    allowed = np.broadcast_to(family.within_limits(pairs), (count, size))
    # Weak default priors also reach impossible observed data, such as a mean beyond the outcome's
    # range. These leave a parameter no room on a side of its null where the estimates leave some.
    limits = family.allowed(pool)
    for name, (low, high) in family.allowed(estimates).items():
        null = family.parameters[name].null
        if np.all((low < null) & (null < high)):
            allowed = allowed & (limits[name][0] < null) & (null < limits[name][1])
    # Each takes the first partner that allows it, going round the pool from a place of its own.
    later = allowed & (np.arange(size) >= np.arange(count)[:, None] % size)
    partners = np.where(later.any(1), later.argmax(1), allowed.argmax(1))
    paired = allowed.any(1)
    return xp.take(pool, partners[paired]) | {name: v[paired] for name, v in eta.items()}


def starting_point(family: Family, priors: PriorSet) -> Values:
    """Return central values of the variables' posterior and the parameters that they allow."""
    rng = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        values = draw_identified(family, priors, STARTS, rng)
        values |= priors.draw(
            [name for name in family.parameters if name not in values], rng, STARTS
        )
        allowed = np.broadcast_to(family.is_allowed(values), STARTS)
    # With none allowed, each parameter will start in the middle of its limits.
    kept = {name: values[name][allowed | ~allowed.any()] for name in priors.entries}
    row = central(list(kept.values()))
    return {name: v[row] for name, v in kept.items()}
