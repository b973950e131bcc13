"""The columns of `Problem.estimate` and `Problem.sweep`."""

import numpy as np
from scipy import special

from bayes_sens._core.arrays import Array, Values
from bayes_sens._core.terms import POSITIVE, Point
from bayes_sens._estimation.family import Family
from bayes_sens._inference.arguments import check_interval
from bayes_sens._inference.bounds import still_growing, vanishing

FARTHEST = 7.0  # The normal score of the highest confidence level that can be told from one.


def result_columns(family: Family, eta: Values, level: float, interval: str) -> dict[str, Array]:
    """Return each column as an array (batch, estimand), with limits for infinite parameters."""
    check_interval(level, interval)

    def columns(further: bool) -> tuple[Point, dict[str, Array]]:
        values = {k: family.parameters[k].stand_in(v, further) for k, v in eta.items()}
        point = family.point(values, exact=True)
        lower, upper = family.limits(point, level, interval)
        return point, {"estimate": point.estimate, "se": point.se, "lower": lower, "upper": upper}

    point, near = columns(further=False)
    extras = ({} if point.loglik is None else {"loglik": point.loglik}) | point.extras
    if family.has_p_values:
        extras = {"p_value": p_values(family, point, interval)} | extras
    if any((np.isinf(v) | np.isin(v, family.parameters[k].poles)).any() for k, v in eta.items()):
        far = columns(further=True)[1]
        supports = [estimand.support for estimand in family.estimands.values()]
        endless = np.isinf(supports).any(1)
        positive = [support == POSITIVE for support in supports]
        for name, own in near.items():
            grows = still_growing(np.abs(own), np.abs(far[name]), family.ignorable().usual.se)
            own = np.where(vanishing(own, far[name]) & positive, 0.0, own)
            near[name] = np.where(grows & endless, np.copysign(np.inf, far[name]), own)
    shown = {k: v.reshape(len(v), -1) for k, v in extras.items() if not k.startswith("_")}
    return near | {k: np.broadcast_to(v, point.se.shape).copy() for k, v in shown.items()}


def p_values(family: Family, point: Point, interval: str) -> Array:
    """Return one less the level at which each interval just reaches the value of no effect.

    An intercept is tested against zero. Other estimands without such a value give NaN.
    """
    estimands = family.estimands.values()
    nulls = np.array([e.reference or 0.0 for e in estimands])
    nulls[[e.reference is None and e.term is None for e in estimands]] = np.nan
    dof = np.inf if interval == "wald" else family.dof if point.dof is None else point.dof
    centre = point.estimate if point.centre is None else point.centre
    centre = np.where(np.isinf(point.estimate), centre, point.estimate)
    with np.errstate(all="ignore"):
        # The search is over normal scores, in which a limit moves nearly in a line.
        logs = nulls == 1
        distance = np.where(logs, np.abs(np.log(centre)), np.abs(centre - nulls))
        z = distance / np.where(logs, point.se / centre, point.se)
        plain = 2 * special.stdtr(dof, -z)
        score = np.nan_to_num(-special.ndtri(plain / 2), nan=2.0).clip(1e-6, FARTHEST)
        active = ~np.isnan(distance) & (distance > 0) & np.isfinite(point.se)
        low = np.zeros_like(score)
        high = np.full_like(score, np.inf)
        earlier = (low, low)
        for _ in range(40):
            if not active.any():
                break
            lower, upper = family.limits(point, 2 * special.ndtr(score) - 1, interval)
            limit = np.where(centre > nulls, lower, upper)
            gap = np.where(logs, np.log(limit), limit - nulls) * np.sign(centre - nulls)
            reached = 1 - gap / np.where(np.isinf(distance), 1, distance)
            low = np.where(reached < 1, score, low)
            high = np.where(reached < 1, high, score)
            active &= ~(np.abs(reached - 1) < 1e-6) & (high - low > 1e-6) & (low < FARTHEST)
            secant = score + (1 - reached) * (score - earlier[0]) / (reached - earlier[1])
            middle = np.where(np.isinf(high), 2 * score, (low + high) / 2)
            earlier = (score, reached)
            trial = np.where((secant > low) & (secant < high), secant, middle)
            score = np.where(active, trial.clip(max=FARTHEST), score)
        found = 2 * special.ndtr(-score)
        found = np.where(score >= FARTHEST, np.fmin(plain, found), found)
        found = np.where((distance == 0) | np.isinf(point.se), 1.0, found)
    return np.where(np.isnan(distance) | np.isnan(nulls), np.nan, found)
