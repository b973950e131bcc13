"""The estimate over two sensitivity parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from bayes_sens._engine.arrays import Array
from bayes_sens._errors import InputError
from bayes_sens._results.fit import Fit
from bayes_sens._results.reader import Reader, Span, origin
from bayes_sens._results.wording import brief, level_text, settings, shown
from bayes_sens.plot._common import COLOURS, axes, legend, parameter_label, whole_ticks, wrapped

if TYPE_CHECKING:
    from bayes_sens._engine.problem import Problem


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
        The parameters on the horizontal and the vertical axis, if not the first two.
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
    names, held, table = reader.surface(parameters, ranges, at)
    x, y = table["x"].values, table["y"].values
    values = table["values"].sel(estimand=chosen.name).values.swapaxes(1, 2)
    estimate, lower, upper = np.ma.masked_invalid(values)
    if not estimate.count():
        raise InputError("The data allow no point of this map. Give other ranges.")

    ax = axes(ax, (6.4, 5.8))
    heights = shown(estimate, chosen.ratio)
    _draw_contours(ax, x, y, heights, None if value is None else float(shown(value, chosen.ratio)))
    others = f", with {settings(held, reader.parameters)}" if held else ""
    title = f"Estimate of {chosen.name}{others}"
    handles: list[Any] = [Line2D([], [], color="0.45", lw=0.8, label=wrapped(title, 40))]
    if value is not None:
        target, colour = brief(float(shown(value, chosen.ratio)), 6), COLOURS["tipping"]
        if estimate.min() < value < estimate.max():
            ax.contour(x, y, estimate, [value], colors=colour, linewidths=2.4, linestyles="-")
            handles.append(Line2D([], [], color=colour, lw=2.4, label=f"Estimate is {target}"))
        if (depth := np.ma.minimum(value - lower, upper - value)).max() > 0:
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
    ax.set_xlabel(parameter_label(reader.parameters[names[0]], 62))
    ax.set_ylabel(parameter_label(reader.parameters[names[1]], 52))
    legend(ax, 2, handles)
    whole_ticks(ax)
    return ax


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
