"""The estimate over two sensitivity parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from scipy.interpolate import PchipInterpolator

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError
from bayes_sens._figures.common import (
    COLOURS,
    axes,
    cautions,
    legend,
    parameter_label,
    whole_ticks,
    wrapped,
)
from bayes_sens._numerics.tipping import origin
from bayes_sens._results.reader import Reader, Span, is_flat
from bayes_sens._results.wording import brief, level_text, settings, shown

if TYPE_CHECKING:
    from bayes_sens._api.fit import Fit
    from bayes_sens._api.problem import Problem

COARSE = 20  # Points along an axis.


def tipping_map(
    source: Fit | Problem,
    estimand: str | None = None,
    parameters: Sequence[str] | None = None,
    ranges: Mapping[str, Span] | None = None,
    value: float | None = None,
    ax: Axes | None = None,
    *,
    at: Mapping[str, float] | None = None,
    level: float = 0.95,
    interval: str = "auto",
) -> Axes:
    """Draw contours of the estimate over two parameters, where it tips, and a fit's prior.

    Parameters
    ----------
    source : Fit or Problem
    estimand : str, optional
        The estimand to draw, if not the main one.
    parameters : pair of str, optional
        The parameters on the horizontal and the vertical axis, if not the two that move the
        estimand most.
    ranges : mapping, optional
        ``(low, high)`` by name. By default each axis covers the null and the prior.
    value : float, optional
        The value at which the conclusion tips, on the log scale for a ratio.
    ax : matplotlib.axes.Axes, optional
    at : mapping, optional
        Values for any other parameters.
    level, interval
        The level and the kind of the confidence interval.

    Returns
    -------
    matplotlib.axes.Axes
    """
    reader = Reader(source, level, interval)
    chosen = reader.estimand(estimand)
    value = reader.threshold(chosen, value)
    names, held, table = reader.surface(chosen, parameters, ranges, at)
    values = table["values"].sel(estimand=chosen.name).values
    if np.isnan(values).all():
        raise InputError("The data allow no point of this map. Give other ranges.")
    idle = [
        name for name, v in zip(names, (values.swapaxes(1, 2), values), strict=True) if is_flat(v)
    ]
    x, y, values = _smoothed(table["x"].values, table["y"].values, values)
    estimate = np.ma.masked_invalid(values[0].T)
    lower, upper = values[1:].swapaxes(1, 2)

    ax = axes(ax, (6.4, 5.8))
    if estimate.count():
        heights = shown(estimate.filled(np.nan), chosen.ratio)
        skipped = None if value is None else float(shown(value, chosen.ratio))
        _draw_contours(ax, x, y, heights, skipped)
    others = f", with {settings(held, reader.parameters)}" if held else ""
    title = f"Estimate of {chosen.name}{', as a ratio' * chosen.ratio}{others}"
    title += "" if estimate.count() else ": nowhere finite"
    handles: list[Any] = [Line2D([], [], color="0.45", lw=0.8, label=wrapped(title, 40))]
    if value is not None:
        target = brief(float(shown(value, chosen.ratio)), 6)
        colour = COLOURS["tipping"]
        if estimate.count() and estimate.min() < value < estimate.max():
            ax.contour(x, y, estimate, [value], colors=colour, linewidths=2.4, linestyles="-")
            handles.append(Line2D([], [], color=colour, lw=2.4, label=f"Estimate is {target}"))
        depth = np.ma.masked_invalid(np.clip(np.minimum(value - lower, upper - value), -1e30, 1e30))
        if depth.count() and depth.max() > 0:
            ax.contourf(x, y, depth, [0, np.inf], colors=colour, alpha=0.2)
            label = f"{level_text(level)} interval includes {target}"
            handles.append(Patch(color=colour, alpha=0.2, lw=0, label=label))
    if set(names) <= set(reader.varying):
        draws = reader.summary["draws"].sel(parameter=names).values[:, :600]
        style = {"color": COLOURS["prior"], "ms": 2.5, "alpha": 0.5, "mew": 0, "zorder": 1}
        ax.plot(*draws, "o", **style)
        handles.append(Line2D([], [], ls="", marker="o", ms=4, color=style["color"], label="Prior"))
    null = [origin(reader.parameters[name]) for name in names]
    if x[0] <= null[0] <= x[-1] and y[0] <= null[1] <= y[-1]:
        label = "Null values"
        handles += ax.plot(*null, "o", color=COLOURS["ignorable"], label=label, clip_on=False)
    ax.set(xlim=(x[0], x[-1]), ylim=(y[0], y[-1]))
    moved = [reader.parameters[name] for name in names]
    ax.set_xlabel(parameter_label(moved[0], 62) + cautions(chosen, moved, idle, 62))
    ax.set_ylabel(parameter_label(moved[1], 52))
    legend(ax, 2, handles)
    whole_ticks(ax)
    return ax


def _smoothed(x: Array, y: Array, values: Array) -> tuple[Array, Array, Array]:
    """Interpolate a coarse grid, whose contours would otherwise have corners."""
    if len(x) > COARSE or not np.isfinite(values).all():
        return x, y, values
    fine_x, fine_y = (np.linspace(axis[0], axis[-1], 4 * len(axis) - 3) for axis in (x, y))
    values = PchipInterpolator(x, values, axis=1)(fine_x)
    return fine_x, fine_y, PchipInterpolator(y, values, axis=2)(fine_y)


def _draw_contours(ax: Axes, x: Array, y: Array, heights: Array, skipped: float | None) -> None:
    """Draw labelled contours at round values over the bulk of the heights."""
    heights = np.ma.masked_invalid(heights)
    low, high = np.quantile(heights.compressed(), [0.02, 0.98])
    levels = np.asarray(MaxNLocator(9, steps=[1, 2, 5, 10]).tick_values(low, high))
    levels = levels[(levels > heights.min()) & (levels < heights.max())]
    if skipped is not None:
        levels = levels[np.abs(levels - skipped) > 1e-6 * (high - low)]
    if len(levels) and high - low > 1e-9 * abs(high):
        lines = ax.contour(x, y, heights, levels, colors="0.45", linewidths=0.8, linestyles="-")
        for text in ax.clabel(lines, fmt=lambda z: brief(z, 6), fontsize="small", colors="0.15"):
            place = (np.array(text.get_position()) - [x[0], y[0]]) / [np.ptp(x), np.ptp(y)]
            text.set_visible(bool(np.abs(place - 0.5).max() < 0.48))  # The frame would cut it.
