"""Confidence limits from an estimate and its standard error."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from bayes_sens._engine.arrays import Array
from bayes_sens._engine.terms import POSITIVE, REAL, UNIT, Estimand, Point

INTERVALS = ("auto", "wald")


def critical_value(level: Any, dof: Any = np.inf) -> Any:
    """Return the two-sided normal or Student critical value."""
    tail = (1 + np.asarray(level)) / 2
    return special.ndtri(tail) if np.isinf(dof).all() else special.stdtrit(dof, tail)


def wald_limits(estimate: Array, se: Array, level: Any, dof: Any = np.inf) -> tuple[Array, Array]:
    """Return symmetric limits."""
    margin = critical_value(level, dof) * se
    return estimate - margin, estimate + margin


def binomial_limits(estimate: Array, se: Array, level: Any, rows: Any) -> tuple[Array, Array]:
    """Return Clopper-Pearson limits at the effective sample size (Korn and Graubard 1998)."""
    p, tail = np.clip(estimate, 0, 1), (1 - np.asarray(level)) / 2
    variance = p * (1 - p)
    degenerate = (variance < 1e-9) | (se <= 0)
    size = np.where(degenerate, rows, variance / np.where(degenerate, 1, se) ** 2)
    size = np.minimum(size, 1e13)
    successes, failures = p * size, (1 - p) * size
    lower = special.betaincinv(np.maximum(successes, 1e-3), failures + 1, tail)
    upper = special.betaincinv(successes + 1, np.maximum(failures, 1e-3), 1 - tail)
    return np.minimum(lower, estimate), np.maximum(upper, estimate)


def default_limits(
    estimands: Sequence[Estimand], estimate: Array, se: Array, level: Any, dof: Any, rows: Any
) -> tuple[Array, Array]:
    """Return limits that respect each estimand's support and the size of the sample."""
    lower, upper = wald_limits(estimate, se, level, dof)
    level, rows = (np.broadcast_to(x, estimate.shape) for x in (level, rows))
    for i, estimand in enumerate(estimands):
        at = (..., i)
        if estimand.support == POSITIVE:
            centre = np.maximum(estimate[at], 1e-300)
            factor = np.exp(np.minimum((upper[at] - estimate[at]) / centre, 50))
            lower[at], upper[at] = estimate[at] / factor, estimate[at] * factor
        elif estimand.support[0] == UNIT[0]:
            top = estimand.support[1]
            limits = binomial_limits(estimate[at] / top, se[at] / top, level[at], rows[at])
            lower[at], upper[at] = top * limits[0], top * limits[1]
        else:
            lower[at], upper[at] = np.clip([lower[at], upper[at]], *estimand.support)
    return lower, upper


def recentred(
    estimands: Sequence[Estimand], point: Point, limits: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Move limits against the bias, which a bounded average of fitted values does not share."""
    shift = np.array(point.bias) * [estimand.support == REAL for estimand in estimands]
    lower, upper = (limit - shift for limit in limits)
    return np.minimum(lower, point.estimate), np.maximum(upper, point.estimate)


def proportional_limits(estimate: Array, se: Array, z: Array, limits: Sequence[Array]) -> Array:
    """Reshape the limits of an estimate whose test against zero has the known statistic ``z``.

    Each limit is judged by its own standard error, which runs in a line from ``estimate / z`` at
    zero to ``se`` at the estimate. As in Fieller's interval, the far limit may be infinite.
    """
    with np.errstate(all="ignore"):
        size, margins = np.abs(estimate), np.array(limits) - estimate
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
    low, high = np.zeros_like(gap), np.full_like(gap, critical_value(level))
    for _ in range(45):
        middle = (low + high) / 2
        covers = special.ndtr(middle + gap) - special.ndtr(-middle) >= level
        low, high = np.where(covers, low, middle), np.where(covers, middle, high)
    return 2 * special.ndtr(high) - 1
