"""Regions of ignorance and of uncertainty for two estimands."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import cycle, product
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from bayes_sens._api.fit import Fit
from bayes_sens._core.arrays import Array
from bayes_sens._figures.common import (
    COLOURS,
    axes,
    estimand_label,
    legend,
    plain,
    ratio_axis,
    whole_ticks,
)
from bayes_sens._results.reader import Reader
from bayes_sens._results.wording import level_text, shown

if TYPE_CHECKING:
    from bayes_sens._api.problem import Problem

LIGHT = "#D3E6F1"  # Tints of the bounds' colour: the pieces must be opaque.
DARK = "#6FAFD4"


def joint_region(
    source: Fit | Problem,
    estimands: Sequence[str] | None = None,
    *,
    ranges: Mapping[str, tuple[float, float] | float] | None = None,
    marks: Mapping[str, tuple[float, float]] | None = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Draw the joint regions of ignorance and of uncertainty, with a fit's draws over them.

    The region of ignorance is the set of estimates as the sensitivity parameters vary: a curve
    for one parameter, an area for more. The region of uncertainty is the union of their Wald
    confidence ellipses. With more than four parameters, both are drawn as convex hulls.

    Parameters
    ----------
    source : Fit or Problem
    estimands : pair of str, optional
        The estimands on the horizontal and the vertical axis, if not the two main ones.
    ranges : mapping, optional
        As for ``bounds``. Where the whole range leaves the region unbounded, a fit defaults to
        each prior's central interval.
    marks : mapping, optional
        Further points ``(x, y)`` to show, by label. A ratio is given as its log.
    level : float
        The confidence level of the ellipses.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    reader = Reader(source, level)
    table, narrowed = reader.joint(estimands, ranges)
    pair = [reader.estimand(name) for name in table["estimand"].values.tolist()]
    supports = np.transpose([estimand.support for estimand in pair])

    def placed(points: Any) -> Array:
        points = np.asarray(points, dtype=float)
        return np.stack([shown(points[..., i], e.ratio) for i, e in enumerate(pair)], axis=-1)

    ax = axes(ax, (6.4, 5.6))
    suffix = " over the prior" * narrowed + " (convex hull)" * (not table.attrs["grid"])
    regions = [
        (np.sqrt(-2 * np.log1p(-level)), LIGHT, 0.6, f"{level_text(level)} region of uncertainty"),
        (0.0, DARK, 3 if len(table.attrs["grid"]) == 1 else 1, "Region of ignorance"),
    ]
    handles: list[Any] = []
    for radius, colour, width, label in regions:
        pieces = placed(np.clip(_pieces(table, radius), *supports))
        ax.add_collection(PolyCollection(list(pieces), color=colour, lw=width, joinstyle="round"))
        handles.append(Patch(color=colour, label=label + suffix))
    if table.sizes["point"] == 1:
        ax.plot(*placed(table["centre"].values).T, "o", color=COLOURS["bounds"], zorder=3)
    if reader.fitted:
        draws = np.column_stack([reader.source.draws(e.name).values.ravel() for e in pair])
        colour = COLOURS["posterior"]
        thinned = draws[:: max(1, len(draws) // 1000)]
        ax.plot(*placed(thinned).T, "o", color=colour, ms=2, alpha=0.5, mew=0)
        handles.append(
            Line2D([], [], ls="", marker="o", ms=4, color=colour, label="Posterior draws")
        )
    for (label, point), marker in zip((marks or {}).items(), cycle("*s^Dv<>PXph")):
        style = {"mfc": "white", "mec": "black", "ms": 11 if marker == "*" else 6, "zorder": 4}
        handles += ax.plot(*placed(point), ls="", marker=marker, label=plain(label), **style)
    ax.autoscale_view()
    for which, estimand in zip("xy", pair, strict=True):
        if estimand.ratio:
            ratio_axis(ax, which)
    ax.set(xlabel=estimand_label(pair[0], 62), ylabel=estimand_label(pair[1], 50))
    legend(ax, 2, handles)
    whole_ticks(ax)
    return ax


def _pieces(table: xr.Dataset, radius: float) -> Array:
    """Return polygons (piece, vertex, 2) whose union is that of the ellipses over the grid.

    Each is the convex hull of the ellipses at one cell's corners, so no gap opens between
    neighbouring points. A radius of zero gives the region of ignorance.
    """
    centre = table["centre"].values
    covariance = table["covariance"].values
    known = np.isfinite(centre).all(1) & np.isfinite(covariance).all((1, 2))
    spread = np.ptp(centre[known], axis=0) + 4 * np.sqrt(np.diag(np.median(covariance[known], 0)))
    unit = np.where(spread > 0, spread, 1)
    angles = np.linspace(0, 2 * np.pi, 72, endpoint=False)
    directions = np.column_stack([np.cos(angles), np.sin(angles)]) / unit
    # With V = RR', an ellipse's farthest point along u is r RR'u / |R'u| from its centre.
    variances, vectors = np.linalg.eigh(np.nan_to_num(covariance) / np.outer(unit, unit))
    root = unit[:, None] * vectors * np.sqrt(np.maximum(variances, 0))[:, None]
    turned = directions @ root
    turned /= np.maximum(np.linalg.norm(turned, axis=-1, keepdims=True), 1e-150)
    outline = centre[:, None] + radius * turned @ root.swapaxes(1, 2)
    extent = np.where(known[:, None], (outline * directions).sum(-1), -np.inf)
    cells = _cells(table.attrs["grid"], len(centre))
    cells = cells[known[cells].any(1)]
    farthest = np.take_along_axis(cells, extent[cells].argmax(1), axis=1)
    return outline[farthest, np.arange(len(angles))]


def _cells(grid: list[int], count: int) -> Array:
    """Return the points at the corners of each cell. Scattered points make one cell."""
    if count == 1 or not grid:
        return np.arange(count)[None]
    index = np.arange(count).reshape(grid)
    corners = product((slice(None, -1), slice(1, None)), repeat=len(grid))
    return np.column_stack([index[corner].ravel() for corner in corners])
