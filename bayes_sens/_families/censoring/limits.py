"""Small-sample confidence limits for survival in each arm, and for the difference of two arms."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bayes_sens._core.arrays import Array
from bayes_sens._core.terms import Estimand, Point
from bayes_sens._numerics.intervals import confidence_limits, critical_value


def least_dof(sizes: Array) -> int:
    """Return the degrees of freedom of the smallest arm."""
    return max(sizes.min() - 1, 1)


def survival_limits(
    estimands: Mapping[str, Estimand], levels: Sequence[Any], sizes: Array, point: Point, level: Any
) -> tuple[Array, Array]:
    """Return the default limits of every estimand, given the arms' names and sizes."""
    estimate, se, names = point.estimate, point.se.copy(), list(estimands)
    measures = [name for name in ("survival", "rmst", "rate") if name in names]
    places = {m: [names.index(f"{m}[{name}]") for name in levels] for m in measures}
    people, level = np.full(len(names), sizes.sum()), np.broadcast_to(level, estimate.shape)
    for arms in places.values():
        people[arms] = sizes[: len(arms)]
    # Modelling the censored can never be worth more than having seen them.
    shares = [names.index("survival"), *places["survival"]]
    p = estimate[..., shares]
    se[..., shares] = np.maximum(se[..., shares], np.sqrt((p - p * p).clip(0) / people[shares]))
    lower, upper = confidence_limits(
        [*estimands.values()], Point(estimate, se), level, "auto", least_dof(sizes), people
    )
    for measure in measures[:2] if levels else ():
        at, pair = names.index(f"{measure}_difference"), places[measure][:2]
        top, arms = estimands[measure].support[1], point.se[..., pair]
        squares = (arms**2).sum(-1)
        correlation = (squares - se[..., at] ** 2) / (2 * arms.prod(-1) + 1e-9 * squares + 1e-300)
        scaled = estimate[..., pair] / top, se[..., pair] / top, correlation.clip(-1, 1)
        limits = difference_limits(*scaled, level[..., at], people[pair])
        lower[..., at], upper[..., at] = top * limits
    return lower, upper


def difference_limits(
    share: Array, se: Array, correlation: Array, level: Array, sizes: Array
) -> Array:
    """Return Newcombe's limits for the second share less the first.

    They combine each share's Wilson limits, at its effective sample size, so they keep a width
    where a share is zero or one. The two shares lie on the last axis.
    """
    share = share.clip(0, 1)
    variance = share * (1 - share)
    degenerate = (variance < 1e-9) | (se <= 0)
    inverse_size = np.where(degenerate, 1 / sizes, se**2 / np.maximum(variance, 1e-9))
    pull = critical_value(level, max(sizes.sum() - 2, 1))[..., None] ** 2 * inverse_size
    shift = pull * (0.5 - share) / (1 + pull)
    margin = np.sqrt(pull * variance + pull**2 / 4) / (1 + pull)
    margin += 0.25 * inverse_size  # Without it, one tail runs over in samples of 50.
    down, up = np.minimum(margin - shift, share), np.minimum(margin + shift, 1 - share)

    def combined(first: Array, second: Array) -> Array:
        return np.sqrt((first**2 + second**2 - 2 * correlation * first * second).clip(0))

    difference = share[..., 1] - share[..., 0]
    lower = difference - combined(up[..., 0], down[..., 1])
    return np.clip([lower, difference + combined(down[..., 0], up[..., 1])], -1, 1)
