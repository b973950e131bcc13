"""Tipping points: how far one sensitivity parameter must go to change a conclusion."""

from collections.abc import Callable

import numpy as np

from bayes_sens._core.arrays import Array
from bayes_sens._core.terms import LOG_REACH, Parameter

type Curves = Callable[[Array], Array]
"""Maps parameter values to the estimate and its two limits, less the target: (3, values)."""


def origin(parameter: Parameter) -> float:
    """Return the value from which a parameter's departures are measured."""
    return float(np.clip(np.nan_to_num(parameter.null), *parameter.range))


def crossings(curves: Curves, parameter: Parameter, origin: float) -> Array:
    """Find where the estimate and the interval first reach the target on each side of the origin.

    The result has a row for the estimate and one for the interval, a column for below the origin
    and one for above, and NaN where the target is never reached.
    """
    low, high = parameter.range
    unit = np.linspace(0, 1, 65)
    paths = [
        parameter.stand_in(parameter.along(unit, (low, origin)))[::-1],
        parameter.stand_in(parameter.along(unit, (origin, high))),
    ]
    found = np.full((2, 2), np.nan)
    for side, path in enumerate(paths):
        scanned = curves(path)
        allowed = ~np.isnan(scanned[0])
        if not allowed.any():
            continue
        path = path[allowed]
        scanned = scanned[:, allowed]
        estimate, lower, upper = scanned[:, 0]
        found[0, side] = path[0] if estimate == 0 else _first_root(curves, 0, path, scanned[0])
        if lower <= 0 <= upper:
            found[1, side] = path[0]
        else:
            nearer = 2 if upper < 0 else 1
            found[1, side] = _first_root(curves, nearer, path, scanned[nearer])
    # A crossing at the stand-in for an open end is a jump at infinity.
    far = min(0.9 * parameter.reach, LOG_REACH if parameter.log_ratio else np.inf)
    endless = np.isinf(parameter.range) & (np.abs(found - origin) > far)
    return np.where(endless, np.copysign(np.inf, found), found)


def nearest(found: Array, origin: float) -> Array:
    """Choose from each row of crossings the one nearer to the origin."""
    distance = np.nan_to_num(np.abs(found - origin), nan=np.inf)
    return np.where(distance[:, 0] < distance[:, 1] * (1 - 1e-9), found[:, 0], found[:, 1])


def _first_root(curves: Curves, row: int, path: Array, values: Array) -> float:
    """Zoom in on the first change of sign. A curve that only tends to zero never gets there."""
    path = path[~np.isnan(values)]
    values = values[~np.isnan(values)]
    sign = np.sign(values[:1])
    if not (sign * values < 0).any():
        return np.nan
    for zoom in range(5):
        if zoom:
            inner = np.linspace(path[0], path[1], 13)
            values = np.concatenate([values[:1], curves(inner[1:-1])[row], values[1:]])
            path = inner[~np.isnan(values)]
            values = values[~np.isnan(values)]
        after = int(np.argmax(sign * values <= 0))
        path = path[after - 1 : after + 1]
        values = values[after - 1 : after + 1]
    share = values[0] / (values[0] - values[1]) if np.isfinite(values).all() else 0.5
    return float(path[0] + (path[1] - path[0]) * share)
