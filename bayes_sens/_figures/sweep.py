"""The estimate against one sensitivity parameter."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError, check_choice
from bayes_sens._core.terms import Estimand, Parameter
from bayes_sens._figures.common import (
    COLOURS,
    axes,
    cautions,
    density,
    estimand_label,
    legend,
    parameter_label,
    plain,
    ratio_axis,
    view,
    whole_ticks,
    wrapped,
)
from bayes_sens._numerics.tipping import nearest, origin
from bayes_sens._results.reader import Reader, Span, is_flat
from bayes_sens._results.wording import brief, is_ratio, level_text, place, settings, shown

if TYPE_CHECKING:
    from bayes_sens._api.fit import Fit
    from bayes_sens._api.problem import Problem

STRIP = 0.16  # The share of the height that the prior's density takes.


def sweep(
    source: Fit | Problem,
    parameter: str | None = None,
    estimand: str | None = None,
    *,
    span: Span | None = None,
    at: Mapping[str, float] | None = None,
    value: float | None = None,
    level: float = 0.95,
    interval: str = "auto",
    ax: Axes | None = None,
) -> Axes:
    """Draw the estimate and its interval against one parameter, with bounds and tipping points.

    A fit adds the prior along the foot, and the posterior too where the data inform it.

    Parameters
    ----------
    source : Fit or Problem
    parameter, estimand : str, optional
        What to vary and what to watch, if not the main estimand and the first parameter that
        moves it.
    span : (float, float), optional
        The parameter's range. By default it covers the prior and any tipping point nearby.
    at : mapping, optional
        Values for the other parameters. By default they are held as in `Fit.explain`. The axis
        label states any that are not at their nulls.
    value : float, optional
        The value at which the conclusion tips, on the log scale for a ratio.
    level, interval
        The level and the kind of the confidence interval.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    reader = Reader(source, level, interval)
    chosen = reader.estimand(estimand)
    if parameter is None:
        names = [*reader.leading(chosen), *reader.movers(chosen), *reader.movable]
        parameter = next((name for name in names if name not in (at or {})), None)
        if parameter is None:
            raise InputError("This problem has no sensitivity parameter left to sweep.")
    check_choice("parameter", parameter, reader.parameters)
    moved = reader.parameters[parameter]
    held = reader.held_along(parameter, at)
    value = reader.threshold(chosen, value)
    curves = reader.curves(chosen, parameter, held)
    centre = origin(moved)
    tips = np.full(2, np.nan)
    if value is not None:
        tips = nearest(reader.tipping(curves, parameter, value), centre)
        tips[np.abs(tips - centre) <= 1e-12 * moved.scale] = np.nan
    x = np.linspace(
        *(reader.span(parameter, span) if span else _reach(reader, parameter, tips)), 301
    )
    values = curves(x)
    if np.isnan(values).all():
        raise InputError(f"The data allow no value of {parameter} in this range.")

    ax = axes(ax, (6.8, 4.9))
    bounds = _near_bounds(reader, chosen, values)
    seen = np.concatenate([values.ravel(), bounds, [] if value is None else [value]])
    foot = 0.05 + 1.4 * STRIP * (parameter in reader.varying)
    limits = view(seen, chosen, foot, 0.05)
    estimate, lower, upper = shown(values, chosen.ratio)
    colour = COLOURS["bounds"]
    ax.plot(x, estimate, color=colour, lw=2, label="Estimate")
    band = f"{level_text(level)} {reader.outline.interval}"
    lower, upper = np.clip([lower, upper], *limits)  # An open end reaches the frame.
    ax.fill_between(x, lower, upper, color=colour, alpha=0.18, lw=0, label=band)
    usual = shown(curves(np.array([centre]))[0], chosen.ratio)
    if x[0] <= centre <= x[-1] and limits[0] <= usual[0] <= limits[1]:
        label = plain(f"{parameter} = {brief(centre)}")
        ax.plot(centre, usual, "o", color=COLOURS["ignorable"], label=label, clip_on=False)
    label = "Bounds over all parameters" if len(reader.movable) > 1 else "Bounds on the estimate"
    for i, end in enumerate(shown(bounds, chosen.ratio)):
        ax.axhline(end, color=colour, ls="--", lw=1, label=None if i else label)
    if value is not None:
        tips = np.where((tips >= x[0]) & (tips <= x[-1]), tips, np.nan)
        _draw_tips(ax, moved, tips, float(shown(value, chosen.ratio)))
    ax.set_xlim(x[0], x[-1])
    ax.set_ylim(*limits)
    if is_ratio(chosen):
        ratio_axis(ax, "y")
    if parameter in reader.varying:
        _draw_prior(ax, reader, parameter, x)
    others = f"\n{wrapped(f'(with {settings(held, reader.parameters)})', 70)}" if held else ""
    notes = cautions(chosen, [moved], [parameter] * is_flat(values), 70)
    ax.set_xlabel(parameter_label(moved) + others + notes)
    ax.set_ylabel(estimand_label(chosen, 42))
    legend(ax, 3)
    whole_ticks(ax)
    return ax


def _reach(reader: Reader, parameter: str, tips: Array) -> Span:
    """Widen the default span to take in tipping points that are not far beyond it."""
    low, high = reader.span(parameter)
    width = high - low
    allowed = reader.parameters[parameter].range
    for tip in tips[(tips > low - 1.5 * width) & (tips < high + 1.5 * width)]:
        low = min(low, max(tip - 0.06 * width, (tip + allowed[0]) / 2))
        high = max(high, min(tip + 0.06 * width, (tip + allowed[1]) / 2))
    return low, high


def _near_bounds(reader: Reader, estimand: Estimand, values: Array) -> Array:
    """Return the ends of the interval of ignorance that are near enough to show."""
    table = (reader.source.compare if reader.fitted else reader.source.bounds)(**reader.options)
    ends = table.loc[(estimand.name, "ignorance"), ["lower", "upper"]].to_numpy(dtype=float)
    low, high = view(values, estimand, 2, 2)
    drawn = shown(ends, estimand.ratio)
    return ends[(low < drawn) & (drawn < high)]


def _draw_tips(ax: Axes, parameter: Parameter, tips: Array, height: float) -> None:
    ax.axhline(height, color="0.4", ls=":", lw=1)
    for tip, what, marker in zip(tips, ("Estimate", "Interval"), "Ds", strict=True):
        if not np.isnan(tip):
            label = f"{what} reaches {brief(height, 6)} at {place(parameter, tip)}"
            ax.plot(
                tip, height, marker, color=COLOURS["tipping"], mec="black", mew=0.6, label=label
            )


def _draw_prior(ax: Axes, reader: Reader, parameter: str, x: Array) -> None:
    grid, prior = density(reader.quantiles(parameter), x[0], x[-1])
    after = np.empty(0), np.empty(0)
    if parameter in reader.summary.attrs["informed"]:
        after = density(reader.source.draws(parameter).values, x[0], x[-1])
    unit = STRIP / max(prior.max(initial=1e-300), after[1].max(initial=0))
    foot = ax.get_xaxis_transform()
    colour = COLOURS["prior"]
    ax.fill_between(
        grid, unit * prior, transform=foot, color=colour, alpha=0.4, lw=0, label="Prior"
    )
    if len(after[0]):
        colour = COLOURS["posterior"]
        ax.plot(after[0], unit * after[1], transform=foot, color=colour, label="Posterior")
