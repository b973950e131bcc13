"""Statistics and formula transforms of rows that have counts, as if each row were repeated.

Every function takes the values and their counts, and then the arguments of the one that it mirrors.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from formulaic import FactorValues
from formulaic.transforms import TRANSFORMS
from numpy.polynomial import legendre

from bayes_sens._core.arrays import Array

type Learnt = tuple[str, dict[str, Any]]
"""The name of a transform, and the arguments with which it needs no counts."""


def _mean(x: Array, counts: Array) -> Any:
    return counts @ x / counts.sum()


def _variance(x: Array, counts: Array, *, ddof: float = 0) -> Any:
    return counts @ (x - _mean(x, counts)) ** 2 / (counts.sum() - ddof)


def _quantile(x: Array, counts: Array, q: Any = 0.5) -> Any:
    """Interpolate between the order statistics on either side of q (n - 1)."""
    order = np.argsort(x)
    ends = np.cumsum(counts[order])
    rank = np.asarray(q) * (ends[-1] - 1)
    below, above = x[order][np.searchsorted(ends, [np.floor(rank), np.ceil(rank)], side="right")]
    return below + rank % 1 * (above - below)


STATISTICS: dict[str, Callable[..., Any]] = {
    "mean": _mean,
    "var": _variance,
    "std": lambda x, counts, *, ddof=0: np.sqrt(_variance(x, counts, ddof=ddof)),
    "sum": lambda x, counts: counts @ x,
    "min": lambda x, _: x.min(),
    "max": lambda x, _: x.max(),
    "median": lambda x, counts: _quantile(x, counts),
    "quantile": _quantile,
    "percentile": lambda x, counts, q: _quantile(x, counts, np.divide(q, 100)),
}


def _scale(
    x: Array, counts: Array, center: Any = True, scale: Any = True, ddof: float = 1
) -> Learnt:
    if center is True:
        center = _mean(x, counts)
    if scale is True:
        scale = np.sqrt(counts @ (x - center) ** 2 / (counts.sum() - ddof))
    return "scale", {"center": center, "scale": scale}


def _standardize(
    x: Array, counts: Array, center: Any = True, rescale: Any = True, ddof: float = 0
) -> Learnt:
    return _scale(x, counts, center, rescale, ddof)


def _b_spline(x: Array, counts: Array, df: int | None = None, **options: Any) -> Learnt:
    """Put the inner knots at equally spaced quantiles of the people."""
    ends = {"lower_bound": x.min(), "upper_bound": x.max()}
    options = ends | {name: value for name, value in options.items() if value is not None}
    inner = (df or 0) - options.get("degree", 3) - options.get("include_intercept", False)
    if inner <= 0 or "knots" in options:
        return "bs", options | {"df": df}
    if options.get("extrapolation") != "extend":
        counts = counts * ((options["lower_bound"] <= x) & (x <= options["upper_bound"]))
    return "bs", options | {"knots": _quantile(x, counts, np.linspace(0, 1, inner + 2)[1:-1])}


def _cubic_spline(
    name: str, x: Array, counts: Array, df: int | None = None, **options: Any
) -> Learnt:
    """Centre the basis over the people. Its knots depend on the distinct values alone."""
    if isinstance(options.get("constraints"), str) and options["constraints"] == "center":
        free = options | {"constraints": None, "df": df and df + 1}
        if options.get("extrapolation") == "zero":
            free["extrapolation"] = "extend"
        basis = TRANSFORMS[name](x, **free)
        options["constraints"] = _mean(np.column_stack(list(basis.values())), counts)
    return name, options | {"df": df}


def _polynomial(x: Array, counts: Array, degree: int = 1, raw: bool = False) -> Learnt:
    """Make the polynomials orthonormal over the people: with P'WP = R'R, they are P R⁻¹."""
    if raw:
        return "poly", {"degree": degree, "raw": True}
    span = (x.min(), x.max())
    factor = np.linalg.qr(np.sqrt(counts[:, None]) * _legendre(x, span, degree), mode="r")
    mixing = np.linalg.inv(factor) * np.sign(np.diag(factor))
    return "mixed_polynomials", {"span": span, "mixing": mixing[:, 1:]}


def _legendre(x: Any, span: tuple[float, float], degree: int) -> Array:
    return legendre.legvander(2 * (np.asarray(x) - span[0]) / (span[1] - span[0]) - 1, degree)


def _mixed_polynomials(x: Any, span: tuple[float, float], mixing: Array) -> Any:
    names = tuple(str(power) for power in range(1, len(mixing)))
    return FactorValues(_legendre(x, span, len(names)) @ mixing, column_names=names)


LEARNERS: dict[str, Callable[..., Learnt]] = {
    "center": partial(_scale, scale=False),
    "scale": _scale,
    "standardize": _standardize,
    "bs": _b_spline,
    "poly": _polynomial,
    **{name: partial(_cubic_spline, name) for name in ("cc", "cr", "cs")},
}
FUNCTIONS = TRANSFORMS | {"mixed_polynomials": _mixed_polynomials}
