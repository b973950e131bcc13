"""Confidence limits from an estimate and its standard error."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from bayes_sens._core.arrays import Array
from bayes_sens._core.terms import POSITIVE, REAL, UNIT, Estimand, Point

INTERVALS = ("auto", "wald")


def critical_value(level: Any, dof: Any = np.inf) -> Any:
    """Return the two-sided normal or Student critical value."""
    tail = (1 + np.asarray(level)) / 2
    return special.ndtri(tail) if np.isinf(dof).all() else special.stdtrit(dof, tail)


def wald_limits(estimate: Array, se: Array, level: Any, dof: Any = np.inf) -> tuple[Array, Array]:
    """Return symmetric limits."""
    margin = critical_value(level, dof) * se
    return estimate - margin, estimate + margin


def effective_size(share: Array, se: Array, rows: Any) -> Array:
    """Return the size of a simple sample that would estimate a share as precisely."""
    variance = share.clip(0, 1) * (1 - share.clip(0, 1))
    degenerate = (variance < 1e-9) | (se <= 0)
    return np.where(degenerate, rows, variance / np.where(degenerate, 1, se) ** 2).clip(max=1e13)


def binomial_limits(share: Array, size: Array, level: Any) -> tuple[Array, Array]:
    """Return Clopper-Pearson limits at an effective sample size (Korn and Graubard 1998)."""
    tail = (1 - np.asarray(level)) / 2
    successes = share.clip(0, 1) * size
    failures = size - successes
    lower = special.betaincinv(np.maximum(successes, 1e-3), failures + 1, tail)
    upper = special.betaincinv(successes + 1, np.maximum(failures, 1e-3), 1 - tail)
    return np.minimum(lower, share), np.maximum(upper, share)


def difference_limits(
    shares: Array, sizes: Array, correlation: Array, critical: Array
) -> tuple[Array, Array]:
    """Return Newcombe's (1998) limits for the first share less the second, on the last axis.

    They combine each share's Wilson limits, so they keep a width where a share is zero or one.
    """
    shares = shares.clip(0, 1)
    weight = critical[..., None] ** 2 / sizes
    shift = weight * (0.5 - shares) / (1 + weight)
    margin = np.sqrt(weight * shares * (1 - shares) + weight**2 / 4) / (1 + weight)
    down = margin - shift
    up = margin + shift

    def combined(first: Array, second: Array) -> Array:
        return np.sqrt((first**2 + second**2 - 2 * correlation * first * second).clip(0))

    difference = shares[..., 0] - shares[..., 1]
    lower = difference - combined(down[..., 0], up[..., 1])
    upper = difference + combined(up[..., 0], down[..., 1])
    return lower.clip(-1, 1), upper.clip(-1, 1)


def confidence_limits(
    estimands: Sequence[Estimand], point: Point, level: Any, interval: str, dof: Any, rows: Any
) -> tuple[Array, Array]:
    """Return Wald's limits, or those that respect each estimand's support and the sample's size."""
    estimate = point.estimate
    centre = estimate if point.centre is None else point.centre
    with np.errstate(all="ignore"):
        if interval == "wald":
            lower, upper = wald_limits(centre, point.se, level)
        else:
            dof = dof if point.dof is None else point.dof
            lower, upper = _small_sample_limits(estimands, point, centre, level, dof, rows)
    if point.centre is None:
        return lower, upper
    return np.minimum(lower, estimate), np.maximum(upper, estimate)


def _small_sample_limits(
    estimands: Sequence[Estimand], point: Point, centre: Array, level: Any, dof: Any, rows: Any
) -> tuple[Array, Array]:
    se = point.se
    critical = critical_value(level, dof)
    lower = centre - critical * se
    upper = centre + critical * se
    if (allowance := point.allowance) is not None:
        # Fay and Feuer (1997): on its long-tailed side, a total counts its largest term again.
        further = np.abs(allowance) + critical * np.hypot(se, allowance)
        lower = np.where(allowance < 0, centre - further, lower)
        upper = np.where(allowance > 0, centre + further, upper)
    kinds: dict[str, list[int]] = {}
    for i, estimand in enumerate(estimands):
        if estimand.support != REAL:
            kinds.setdefault(_kind(estimand), []).append(i)
    if not kinds:
        return lower, upper
    simple = critical_value(level, np.maximum(np.asarray(rows) - 1.0, 1))
    level, rows, critical, simple = np.broadcast_arrays(level, rows, critical, simple, se)[:4]
    bottoms, tops = np.transpose([estimand.support for estimand in estimands])
    sizes = effective_size(centre / tops, se / tops, rows)
    shares = point.estimate / tops
    names = [estimand.name for estimand in estimands]
    for kind, own in kinds.items():
        at = (..., own)
        if kind == "positive":
            factor = np.exp(critical[at] * se[at] / np.maximum(centre[at], 1e-300))
            lower[at] = centre[at] / factor
            upper[at] = np.where(np.isinf(factor), np.inf, centre[at] * factor)
        elif kind == "share":
            size = sizes[at] * np.fmin(simple[at] / critical[at], 1) ** 2
            lower[at], upper[at] = tops[own] * binomial_limits(shares[at], size, level[at])
        elif kind == "difference":
            pair = (..., [[names.index(name) for name in estimands[i].compares or ()] for i in own])
            squares = (se[pair] ** 2).sum(-1)
            products = 2 * se[pair].prod(-1) + 1e-9 * squares + 1e-300
            correlation = ((squares - se[at] ** 2) / products).clip(-1, 1)
            limits = difference_limits(shares[pair], sizes[pair], correlation, critical[at])
            lower[at], upper[at] = tops[own] * limits
        else:
            lower[at], upper[at] = np.clip([lower[at], upper[at]], bottoms[own], tops[own])
    return lower, upper


def _kind(estimand: Estimand) -> str:
    if estimand.support == POSITIVE:
        return "positive"
    if estimand.support[0] == UNIT[0]:
        return "share"
    return "difference" if estimand.compares else "other"


def proportional_limits(estimate: Array, se: Array, z: Array, limits: Array) -> Array:
    """Reshape the limits of an estimate whose test against zero has the known statistic ``z``.

    Each limit is judged by its own standard error, which runs in a line from ``estimate / z`` at
    zero to ``se`` at the estimate. As in Fieller's interval, the far limit may be infinite.
    """
    with np.errstate(all="ignore"):
        size = np.abs(estimate)
        margins = limits - estimate
        # An estimate within a standard error of zero says little about that line's slope.
        growth = (z / size - 1 / se) * np.sign(estimate) * np.minimum(z, 1 / z)
        shrink = 1 - margins * np.nan_to_num(growth, posinf=0, neginf=0)
        reshaped = np.where(shrink > 0, margins / shrink, np.copysign(np.inf, margins))
        return np.where(np.isfinite(margins), estimate + reshaped, limits)


def pointwise_level(width: Array, se: Array, level: float) -> Array:
    """Return the level for each end of an interval that covers a point (Imbens and Manski 2004).

    ``width`` is that of the interval of ignorance, and ``se`` the larger error of its ends.
    """
    with np.errstate(all="ignore"):
        gap = np.nan_to_num(width / se, nan=0.0, posinf=40.0)
    low = np.zeros_like(gap)
    high = np.full_like(gap, critical_value(level))
    for _ in range(45):
        middle = (low + high) / 2
        covers = special.ndtr(middle + gap) - special.ndtr(-middle) >= level
        low = np.where(covers, low, middle)
        high = np.where(covers, middle, high)
    return 2 * special.ndtr(high) - 1
