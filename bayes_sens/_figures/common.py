"""Colours and conventions that all plots share."""

import re
from textwrap import fill
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import (
    FuncFormatter,
    LogLocator,
    MaxNLocator,
    NullLocator,
    ScalarFormatter,
    StrMethodFormatter,
)

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError
from bayes_sens._core.terms import Estimand, Parameter
from bayes_sens._results import findings
from bayes_sens._results.reader import is_fit
from bayes_sens._results.wording import brief, is_ratio, no_effect, sharing, shown

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
COLOURS = {
    "ignorable": "#222222",
    "bounds": PALETTE[0],
    "posterior": PALETTE[1],
    "prior": PALETTE[2],
    "tipping": PALETTE[3],
}
LEGEND_WIDTH = 108  # Characters.
LOG_VIEW = 100  # A log axis stops here, short of overflow.


def axes(ax: Axes | None, size: tuple[float, float] = (6.4, 4.2)) -> Axes:
    """Return the user's axes, or new ones of the given size."""
    if ax is None:
        ax = plt.subplots(figsize=size, layout="constrained")[1]
        ax.spines[["top", "right"]].set_visible(False)
    return ax


def plain(text: Any) -> str:
    """Stop matplotlib from reading a user's text as mathematics."""
    return str(text).replace("$", r"\$")


def figure_data(source: Any) -> xr.Dataset:
    """Return the numbers behind a family's own plots, from a problem or a fit."""
    data = source._finding(findings.figure_data) if is_fit(source) else source._family.figure_data()
    if data is None:
        raise InputError("This plot belongs to another family of problems.")
    return data


def estimand_label(estimand: Estimand, width: int = 70) -> str:
    """Name an estimand on an axis."""
    meaning = estimand.meaning.rstrip(".") + ", shown as a ratio" * estimand.ratio
    return wrapped(f"{estimand.name}: {meaning}" if meaning else estimand.name, width)


def parameter_label(parameter: Parameter, width: int = 70) -> str:
    """Name a sensitivity parameter on an axis."""
    return wrapped(f"{parameter.name}: {_without_aside(parameter.meaning)}", width)


def _without_aside(meaning: str) -> str:
    return re.sub(r" \([^()]{30,}\)$", "", meaning.rstrip("."))


def wrapped(text: str, width: int) -> str:
    """Break a user's text into at most three lines."""
    return plain(fill(text, width, max_lines=3, placeholder=" …"))


def cautions(estimand: Estimand, moved: list[Parameter], idle: list[str], width: int) -> str:
    """Return lines for an axis label that keep a flat picture from reading as robust."""
    shared = sharing([parameter for parameter in moved if parameter.name not in idle], estimand)
    notes = [f"{no_effect(idle, estimand)}." if idle else "", shared]
    return "".join(f"\n{wrapped(note, width)}" for note in notes if note)


def _linear(values: Any, estimand: Estimand) -> Array:
    """Put values on the scale on which their axis is linear: the log, for any ratio."""
    values = np.asarray(values, dtype=float)
    with np.errstate(divide="ignore"):
        is_logged = is_ratio(estimand) and not estimand.ratio
        return np.log(np.maximum(values, 0)) if is_logged else values


def view(values: Any, estimand: Estimand, below: float, above: float) -> Array:
    """Return axis limits around the values that can be drawn, with shares of room at each end."""
    heights = _linear(values, estimand)
    heights = heights[np.isfinite(heights)]
    if is_ratio(estimand):
        heights = np.clip(heights, -LOG_VIEW, LOG_VIEW)
    low, high = (heights.min(), heights.max()) if heights.size else (0.0, 0.0)
    room = high - low if high - low > 1e-9 * abs(high) else max(abs(high), 1.0)
    return shown([low - below * room, high + above * room], is_ratio(estimand))


def ratio_axis(ax: Axes, which: str) -> None:
    """Make ``"x"`` or ``"y"`` a log axis labelled with plain numbers. Call it after drawing."""
    ax.set(**{f"{which}scale": "log"})
    axis = ax.xaxis if which == "x" else ax.yaxis
    low, high = axis.get_view_interval()
    if high < 6 * low:
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    else:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    axis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axis.set_minor_locator(NullLocator())


def whole_ticks(ax: Axes) -> None:
    """Write each tick in full: a shared multiplier would collide with the labels and the legend."""
    for axis in (ax.xaxis, ax.yaxis):
        if type(axis.get_major_formatter()) is ScalarFormatter:
            if 1e-4 < np.abs(axis.get_view_interval()).max() < 1e5:
                axis.set_major_formatter(ScalarFormatter(useOffset=False))
            else:
                axis.set_major_locator(MaxNLocator(4))
                axis.set_major_formatter(FuncFormatter(lambda x, _: brief(x, 10)))


def legend(ax: Axes, columns: int = 2, handles: list[Any] | None = None) -> None:
    """Put the legend above the axes, where it can hide nothing."""
    handles = handles or ax.get_legend_handles_labels()[0]
    longest = max((len(line) for h in handles for line in h.get_label().splitlines()), default=0)
    ax.legend(
        handles=handles,
        loc="lower center",
        bbox_to_anchor=(0.5, 1.0),
        ncols=max(1, min(columns, LEGEND_WIDTH // (longest + 6))),
        frameon=False,
        fontsize="small",
    )


def density(draws: Any, low: float, high: float) -> tuple[Array, Array]:
    """Return a smooth density between two limits, which stops at the draws' own extremes."""
    from scipy.ndimage import gaussian_filter1d

    draws = np.ravel(draws)
    low = max(low, draws.min())
    high = min(high, draws.max())
    if not low < high:
        return np.empty(0), np.empty(0)
    counts, edges = np.histogram(draws, 300, (low, high))
    step = edges[1] - edges[0]
    spread = np.subtract(*np.quantile(draws, [0.75, 0.25])) / 1.35
    bandwidth = np.clip(min(spread, draws.std()) * len(draws) ** -0.2 / step, 1, 60)
    heights = gaussian_filter1d(counts / (len(draws) * step), bandwidth, mode="reflect")
    return np.linspace(low, high, 300), heights
