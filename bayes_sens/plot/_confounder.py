"""The effect over a confounder's two partial R²."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from bayes_sens._api.fit import Fit
from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError, check_choice, check_number
from bayes_sens._figures.common import COLOURS, axes, figure_data, legend, plain

if TYPE_CHECKING:
    from bayes_sens._api.problem import Problem

SURFACES = {"estimate": "Estimate", "lower": "Lower 95% limit", "upper": "Upper 95% limit"}
PRIOR_POINTS = 600


def confounder_contours(
    source: Fit | Problem,
    benchmark: pd.DataFrame | None = None,
    *,
    show: str = "estimate",
    limit: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the effect adjusted for a confounder that works against the finding.

    Parameters
    ----------
    source : Fit or HiddenConfounder
        A fit adds the draws of its prior whose bias has that direction.
    benchmark : pandas.DataFrame, optional
        A result of ``HiddenConfounder.benchmark``, whose rows are marked.
    show : {"estimate", "lower", "upper"}
        What the contours give: the estimate, or a 95% confidence limit.
    limit : float, optional
        The largest partial R² on each axis.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    check_choice("show", show, SURFACES)
    data = figure_data(source)
    if "r2_treatment" not in data.dims:
        raise InputError("This plot belongs to HiddenConfounder.")
    grid = data["r2_treatment"].values
    sign = np.copysign(1, data["estimate"].values[0, 0])
    marks = np.zeros((2, 0))
    if benchmark is not None:
        marks = benchmark[["r2_treatment", "r2_outcome"]].to_numpy().T
    prior, against = _adverse_prior(source, sign)
    if limit is None:
        standing = sign * np.diag(data["estimate"].values) > 0
        wanted = [2 * grid[standing.sum() - 1], 0.05, *(1.2 * marks.ravel())]
        limit = max([*wanted, *(np.quantile(prior, 0.97, axis=1) if prior.size else ())])
    else:
        check_number("limit", limit, 0, 1)
    limit = float(min(limit, grid[-1]))
    grid = grid[: max(np.searchsorted(grid, limit) + 1, 2)]
    surfaces = {name: data[name].values[: len(grid), : len(grid)].T for name in SURFACES}

    ax = axes(ax, (6.0, 5.8))
    colour = COLOURS["tipping"]
    ax.set(xlim=(0, limit), ylim=(0, limit))
    _label_contours(ax, grid, surfaces[show], limit, skip_zero=show == "estimate")
    label = f"{SURFACES[show]} of the {data['scale'].item()}"
    handles: list[Any] = [Line2D([], [], color="0.45", lw=0.8, label=label)]
    if surfaces["estimate"].min() < 0 < surfaces["estimate"].max():
        ax.contour(grid, grid, surfaces["estimate"], [0], colors=colour, linewidths=2.4)
        handles.append(Line2D([], [], color=colour, lw=2.4, label="Estimate is 0"))
    if (depth := np.minimum(-surfaces["lower"], surfaces["upper"])).max() > 0:
        ax.contourf(grid, grid, depth, [0, np.inf], colors=colour, alpha=0.2)
        handles.append(Patch(color=colour, alpha=0.2, lw=0, label="95% interval includes 0"))
    if prior.size:
        ax.plot(*prior, "o", color=COLOURS["prior"], ms=2.5, alpha=0.5, mew=0, zorder=1)
        label = "Prior" if against == 1 else f"Prior: the {against:.0%} against the finding"
        handles.append(Line2D([], [], ls="", marker="o", ms=4, color=COLOURS["prior"], label=label))
    for i, name in enumerate(() if benchmark is None else benchmark.index):
        style = {"marker": "Ds^vP<>X"[i % 8], "color": COLOURS["bounds"], "mec": "white", "ms": 8}
        inside = bool(marks[:, i].max() <= limit)
        handles += ax.plot(*marks[:, i], ls="", label=plain(name), clip_on=not inside, **style)
    ax.set_xlabel("Partial R² of the confounder with the treatment (rho²)")
    ax.set_ylabel("Partial R² with the outcome (rho_outcome²)")
    legend(ax, 2, handles)
    return ax


def _label_contours(ax: Axes, grid: Array, heights: Array, limit: float, skip_zero: bool) -> None:
    """Draw contours and label them near the top edge, away from the prior and the benchmarks."""
    edge = np.array([np.interp(0.88 * limit, grid, column) for column in heights.T])
    levels = np.asarray(MaxNLocator(15, steps=[1, 2, 5, 10]).tick_values(edge.min(), edge.max()))
    levels = levels[(levels > edge.min()) & (levels < edge.max())]
    if skip_zero:
        levels = levels[np.abs(levels) > 1e-9 * np.ptp(edge)]
    if not len(levels):
        return
    lines = ax.contour(grid, grid, heights, levels, colors="0.45", linewidths=0.8, linestyles="-")
    across = np.interp(levels, np.sort(edge), grid[edge.argsort()])
    spots = [(x, 0.88 * limit) for x in across if 0.03 * limit < x < 0.95 * limit]
    if spots:
        ax.clabel(lines, manual=spots, fmt="%g", fontsize="small", colors="0.15")


def _adverse_prior(source: Fit | Problem, sign: float) -> tuple[Array, float]:
    """Return both partial R² of the prior draws that shrink the effect, and their share."""
    if not isinstance(source, Fit):
        return np.zeros((2, 0)), 0.0
    draws = np.array([source.draws(name).values.ravel() for name in ("rho", "rho_outcome")])
    adverse = sign * draws.prod(0) >= 0
    return draws[:, adverse][:, :PRIOR_POINTS] ** 2, float(adverse.mean())
