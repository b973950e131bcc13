"""Survival curves under informative censoring."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from scipy import special

from bayes_sens._api.fit import Fit
from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError, check_choice, check_number
from bayes_sens._figures.common import PALETTE, axes, figure_data, plain, wrapped
from bayes_sens._numerics.shares import moved_share, share_error

MOST_DRAWS = 2000
ARM_COLOURS = (*PALETTE, "#222222", "#888888")
KEY = "#555555"
MARKS = {"Dropout": "|", "Other censoring": "."}
LINE = 12  # The height of a row of the numbers at risk, in points.


def survival(
    source: Any,
    ranges: Mapping[str, tuple[float, float] | float] | None = None,
    *,
    arm: Any = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Plot the Kaplan-Meier curve with the band of ignorance and, for a fit, the posterior.

    Censoring is marked on the curve, and the numbers at risk stand below it. With competing risks
    the curve is Aalen and Johansen's cumulative incidence. Arms whose bands would overlap get a
    panel each.

    Parameters
    ----------
    source : Censoring or Fit
    ranges : mapping, optional
        ``(low, high)`` by sensitivity parameter, for the band. One left out spans every value.
    arm : optional
        One level of ``by``, to draw alone.
    level : float
        That of the pointwise posterior limits.
    ax : matplotlib.axes.Axes, optional
        Axes on which to draw all arms together.

    Returns
    -------
    matplotlib.axes.Axes
        The first panel. Its ``figure`` holds the rest.
    """
    curves = figure_data(source)
    if "kaplan_meier" not in curves:
        raise InputError("This plot needs a Censoring problem, or its fit.")
    level = check_number("level", level, 0, 1)
    spans = {name: _span(name, span, curves) for name, span in (ranges or {}).items()}
    labels = curves["arm"].values.tolist()
    if arm is not None:
        check_choice("arm", str(arm), labels)
    lines = {}
    for label in labels if arm is None else [str(arm)]:
        own = curves.sel(arm=label)
        band = _at(own["completed"], spans.get(own["parameter"].item(), np.array([-1, 1]) * np.inf))
        limits = _posterior(source, own, level) if isinstance(source, Fit) else []
        lines[label] = np.array([*band, *limits])

    late = curves["time"].values > curves["time"].values[-1] / 2
    apart = ax is None and _overlap([own[:, late] for own in lines.values()])
    size = (6.8, 4.6 + 0.17 * len(lines))
    panels: list[Any] = _panels(len(lines)) if apart else [axes(ax, size)]
    incidence = curves.attrs.get("measure") == "cumulative_incidence"
    top = min(1.15 * max(map(np.max, lines.values())) + 0.01, 1.01) if incidence else 1.01
    handles = []
    for place, (label, own) in enumerate(lines.items()):
        panel = panels[place * apart]
        colour = ARM_COLOURS[labels.index(label)]
        name = wrapped(f"{curves.attrs['by']} = {label}", 26)
        _draw(panel, curves.sel(arm=label), own, colour)
        if "at_risk" in curves:  # The first saved fits have neither these nor the marks.
            row = 0 if apart else place
            _follow_up(panel, curves.sel(arm=label), colour, row, "" if apart else label)
        if apart:
            panel.set_title(name, fontsize="medium")
        elif label:
            handles.append(Patch(color=colour, label=name))
        panel.set(ylim=(0, top), xlabel=plain(curves.attrs["time_label"]))
        if not apart or panel.get_subplotspec().is_first_col():
            panel.set_ylabel("Cumulative incidence" if incidence else "Survival")

    usual = "Aalen–Johansen" if incidence else "Kaplan–Meier"
    handles.append(Line2D([], [], color=KEY, label=usual))
    handles.append(Patch(color=KEY, alpha=0.22, lw=0, label="Ignorance"))
    for kind, marker in MARKS.items():
        if "censored" in curves and curves["censored"].sel(kind=kind).notnull().any():
            handles.append(Line2D([], [], color=KEY, ls="", marker=marker, label=kind))
    if isinstance(source, Fit):
        for dash, words in (("--", "Posterior mean"), (":", f"{100 * level:g}% posterior limits")):
            handles.append(Line2D([], [], color=KEY, ls=dash, label=words))
    style: dict[str, Any] = {"handles": handles, "ncols": 3, "frameon": False, "fontsize": "small"}
    if apart:
        panels[0].figure.legend(loc="outside upper center", **style)
    else:
        panels[0].legend(loc="lower left", bbox_to_anchor=(0, 1), **style)
    return panels[0]


def _overlap(arms: list[Array]) -> bool:
    """Say whether the space between two arms' outer lines is shared at a tenth of some times."""
    return any(
        np.mean(np.minimum(a.max(0), b.max(0)) > np.maximum(a.min(0), b.min(0))) > 0.1
        for a, b in combinations(arms, 2)
    )


def _panels(count: int) -> list[Any]:
    columns = 2 if count in (2, 4) else 3
    rows = -(-count // columns)
    figure = plt.figure(figsize=(3.7 * columns + 0.4, 3.7 * rows + 0.7), layout="constrained")
    panels = [figure.add_subplot(rows, columns, 1 + place) for place in range(count)]
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(axis="y", color="#EEEEEE")
        panel.set_axisbelow(True)
    return panels


def _draw(ax: Axes, curves: xr.Dataset, lines: Array, colour: str) -> None:
    """Draw one arm: its band, then any posterior ``lines``."""
    time = curves["time"].values
    usual = curves["kaplan_meier"].values
    ax.fill_between(time, *lines[:2], step="post", color=colour, alpha=0.22, lw=0)
    ax.step(time, usual, where="post", color=colour, lw=1.5)
    for line, style in zip(lines[2:], (":", "--", ":"), strict=False):
        ax.step(time, line, where="post", color=colour, ls=style, lw=1.1)
    ax.set_xlim(-0.02 * time[-1], 1.02 * time[-1])


def _follow_up(ax: Axes, curves: xr.Dataset, colour: str, row: int, label: str) -> None:
    """Mark one arm's censoring, and write its row of the numbers at risk."""
    time = curves["time"].values
    usual = curves["kaplan_meier"].values
    for kind, marker in MARKS.items():
        marks = curves["censored"].sel(kind=kind).dropna("mark").values
        heights = usual[np.searchsorted(time, marks, "right") - 1]
        ax.scatter(marks, heights, s=30, marker=marker, color=colour, lw=0.8, zorder=3)
    ax.set_xticks(curves["tick"].values)

    def write(text: str, x: float, line: int, **style: Any) -> None:
        ax.annotate(
            text,
            (x, 0),
            (0, -42 - LINE * line),
            xycoords=ax.get_xaxis_transform(),
            textcoords="offset points",
            fontsize="small",
            **style,
        )

    if not row:
        write("Number at risk", -0.02 * time[-1], 0)
    if label:
        write(plain(label[:24]), -0.06 * time[-1], 1 + row, ha="right", color=colour)
    for tick, count in zip(curves["tick"].values, curves["at_risk"].values, strict=True):
        write(f"{count:,.0f}", tick, 1 + row, ha="center", color=colour)


def _span(name: str, span: Any, curves: xr.Dataset) -> Array:
    check_choice("A name in ranges", name, curves["parameter"].values.tolist())
    ends = np.ravel(span)
    if ends.dtype.kind not in "if" or len(ends) not in (1, 2) or not ends[0] <= ends[-1]:
        raise InputError(f"The range of {name} is {span!r}; give (low, high) or one number.")
    return ends[[0, -1]].astype(float)


def _at(table: xr.DataArray, eta: Array) -> Array:
    """Interpolate along the leading axis, ``eta``, on the scale where its grid is even."""
    grid = special.expit(table["eta"].values / 2)
    place = np.interp(special.expit(eta / 2), grid, np.arange(len(grid)))
    below = np.minimum(place.astype(int), len(grid) - 2)
    weight = (place - below).reshape(-1, *[1] * (table.ndim - 1))
    return (1 - weight) * table.values[below] + weight * table.values[below + 1]


def _posterior(fit: Fit, curves: xr.Dataset, level: float) -> Array:
    """Return the lower limit, the mean and the upper limit of one arm's curve.

    Each draw lies as many standard errors from the estimate at every time as at the horizon.
    """
    label = curves["arm"].item()
    estimand = curves.attrs.get("measure", "survival") + f"[{label}]" * bool(label)
    draws = [fit.draws(name).values.ravel() for name in (curves["parameter"].item(), estimand)]
    eta, last = (own[:: -(-len(own) // MOST_DRAWS)] for own in draws)
    se = curves["spread"]
    if "slope" in curves:  # The first saved fits hold the hazard model's part separately.
        se = (se**2 + (curves["slope"] ** 2).sum("axis")) ** 0.5
    centre = _at(curves["completed"], eta)
    se = _at(se, eta)
    scores = np.random.default_rng(0).standard_normal(len(eta))
    np.divide(share_error(centre[:, -1], last), se[:, -1], scores, where=se[:, -1] > 1e-4)
    paths = moved_share(centre, se * scores[:, None])
    lower, upper = np.quantile(paths, [(1 - level) / 2, (1 + level) / 2], axis=0)
    return np.array([lower, paths.mean(0), upper])
