"""The comparison: every method's interval on one scale."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError, check_choice
from bayes_sens._core.terms import Estimand
from bayes_sens._figures.common import (
    COLOURS,
    axes,
    estimand_label,
    ratio_axis,
    view,
    whole_ticks,
    wrapped,
)
from bayes_sens._results import comparison
from bayes_sens._results.reader import Reader, ranked
from bayes_sens._results.wording import Scale, is_ratio, level_text, shown

if TYPE_CHECKING:
    from bayes_sens._api.fit import Fit
    from bayes_sens._api.problem import Problem

# Each method's label and colour. Those in RANGES leave out sampling error, and are drawn thick.
METHODS = {
    "ignorable": ("Usual analysis", "ignorable"),
    "working_model": ("Working model", "ignorable"),
    "double_variance": ("Double variance", "ignorable"),
    "worst_case": ("Worst case", "bounds"),
    "ignorance": ("Ignorance", "bounds"),
    "uncertainty": ("Uncertainty", "bounds"),
    "uncertainty_pointwise": ("Uncertainty, pointwise", "bounds"),
    "robust_posterior": ("Posterior under any prior", "bounds"),
    "ignorance_over_prior": ("Ignorance over the prior", "prior"),
    "uncertainty_over_prior": ("Uncertainty over the prior", "prior"),
    "posterior": ("Posterior", "posterior"),
}
RANGES = ("worst_case", "ignorance", "ignorance_over_prior")


def compare(
    source: Fit | Problem | Mapping[str, Fit] | pd.DataFrame,
    estimand: str | None = None,
    *,
    value: float | None = None,
    methods: Sequence[str] | None = None,
    level: float = 0.95,
    interval: str = "auto",
    ax: Axes | None = None,
) -> Axes:
    """Draw the usual interval, the bounds and the posterior on one scale.

    Thick bars are ranges of the estimate, thin ones include sampling error, and an arrow marks
    an end with no bound.

    Parameters
    ----------
    source : Fit, Problem, mapping of fits, or DataFrame
        A table may come from ``bounds``, `Fit.compare` or `bayes_sens.compare`.
    estimand : str, optional
        The estimand to draw, if not the main one.
    value : float, optional
        Where to draw a dotted line, on the log scale for a ratio. "No effect" by default.
    methods : sequence of str, optional
        The rows to draw. With several fits, the bounds over each prior are left out by default.
    level, interval
        The level and the kind of the intervals. A table has its own.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    table, chosen = _table(source, estimand, level, interval)
    rows = _rows(table.loc[chosen.name], methods)
    value = Reader.threshold(chosen, value)
    ax = axes(ax, (7.6, 1.5 + 0.32 * len(rows)))
    numbers = rows[["estimate", "lower", "upper"]].to_numpy(dtype=float)
    drawn = shown(numbers, chosen.ratio)
    is_open = np.isinf(drawn[:, 1:]) | (is_ratio(chosen) & (drawn[:, 1:] <= 0))
    room = np.where(is_open.any(0), 0.15, 0.02)
    seen = np.append(numbers, np.nan if value is None else value)
    ends = view(seen, chosen, *room)
    for y, method in enumerate(rows.index):
        _draw_row(ax, y, method.partition("[")[0], drawn[y], ends)
    if value is not None:
        ax.axvline(float(shown(value, chosen.ratio)), color="0.4", ls=":", lw=1, zorder=0)
    ax.set_xlim(*view(seen, chosen, *(room + 0.02)))
    if is_ratio(chosen):
        ratio_axis(ax, "x")
    ax.set_ylim(len(rows) - 0.4, -0.6)
    ax.set_yticks(range(len(rows)), [_label(method) for method in rows.index])
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    ax.set_xlabel(estimand_label(chosen, 55))
    lower, upper = table.loc[chosen.name].iloc[0, 1:3]
    _write_numbers(ax, numbers, Scale.of(chosen, lower, upper, value))
    stated = table.attrs.get("level")
    thin = f"{level_text(stated)} intervals" if stated else "intervals with sampling error"
    # A stated height spares measuring the axes again at every pass.
    ax.set_title(f"Thin: {thin}. Thick: ranges of the estimate.", size="small", color="0.3", y=1)
    whole_ticks(ax)
    return ax


def _table(source: Any, name: str | None, level: float, interval: str) -> tuple[Any, Estimand]:
    if isinstance(source, pd.DataFrame):
        if source.index.names != ["estimand", "method"]:
            raise InputError("Give a table from bounds() or compare(), with its estimand level.")
        names = list(source.index.unique("estimand"))
        known = {k: Estimand(k, "") for k in names}
        known |= {k: Estimand(**v) for k, v in source.attrs.get("estimands", {}).items()}
        if name is None:
            return source, ranked([known[k] for k in names])[0]
        check_choice("estimand", name, names)
        return source, known[name]
    if isinstance(source, Mapping):
        table = comparison.compare(source, level, interval=interval)
        return table, Reader(next(iter(source.values()))).estimand(name)
    reader = Reader(source, level, interval)
    table = (source.compare if reader.fitted else source.bounds)(**reader.options)
    table.attrs["level"] = level
    return table, reader.estimand(name)


def _rows(rows: pd.DataFrame, methods: Sequence[str] | None) -> pd.DataFrame:
    if methods is not None:
        for method in methods:
            check_choice("method", method, rows.index)
        return rows.loc[list(methods)]
    order = {method: i for i, method in enumerate(METHODS)}
    kept = [method for method in rows.index if "_over_prior[" not in method]
    return rows.loc[sorted(kept, key=lambda m: order.get(m.partition("[")[0], len(order)))]


def _draw_row(ax: Axes, y: int, method: str, row: Array, ends: Array) -> None:
    colour = COLOURS[METHODS.get(method, ("", "ignorable"))[1]]
    thick = method in RANGES
    estimate, *limits = np.clip(row, *ends)
    ax.plot(limits, [y, y], color=colour, lw=6 if thick else 1.8, solid_capstyle="butt")
    for end, x in zip(row[1:], limits, strict=True):
        marker = "<" if end < x else ">" if end > x else "|"
        size = 6 if marker == "|" else 10 if thick else 7
        ax.plot(x, y, marker=marker, ms=size, color=colour, clip_on=False)
    if estimate == row[0]:
        ax.plot(estimate, y, "D" if method == "posterior" else "o", color=colour, ms=6)


def _label(method: str) -> str:
    kind, _, label = method.partition("[")
    text = METHODS.get(kind, (kind,))[0]
    return wrapped(f"{text}: {label[:-1]}" if label else text, 40)


def _write_numbers(ax: Axes, numbers: Array, scale: Scale) -> None:
    for y, (estimate, lower, upper) in enumerate(numbers):
        text = scale.between(lower, upper)
        text = "undefined" if np.isnan([lower, upper]).all() else text
        text = text if np.isnan(estimate) else f"{scale(estimate)} ({text})"
        place = ("axes fraction", "data")
        ax.annotate(text, (1, y), (8, 0), place, "offset points", va="center", size="small")
