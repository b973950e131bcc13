"""Plots of a meta-analysis."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, Locator, LogLocator, MaxNLocator
from numpy.typing import ArrayLike

from bayes_sens._engine import arguments
from bayes_sens._engine.arrays import Array
from bayes_sens._engine.intervals import critical_value
from bayes_sens._errors import InputError
from bayes_sens._results.fit import Fit
from bayes_sens.meta._analysis import MetaAnalysis
from bayes_sens.meta._storage import as_arguments, funnel_grid
from bayes_sens.plot._common import COLOURS, PALETTE, axes, figure_data, plain

type Source = MetaAnalysis | Fit

MOST_LABELS, MOST_DOTS = 80, 600
SHADES = LinearSegmentedColormap.from_list("shades", ["#FFFFFF", PALETTE[5]])


def forest(source: Source, *, level: float = 0.95, ax: Axes | None = None) -> Axes:
    """Draw each study, the usual pooled estimate and, for a fit, the posterior.

    Parameters
    ----------
    source : MetaAnalysis or Fit
        More than 80 studies are drawn without labels, the most precise at the top.
    level : float
        The level of every interval.
    ax : matplotlib.axes.Axes, optional
        Where to draw.

    Returns
    -------
    matplotlib.axes.Axes
    """
    problem = _problem(source)
    studies, weights = problem._usual.studies, problem._usual.weights
    summaries = {"Usual analysis": (_usual(problem, level), COLOURS["ignorable"])}
    if isinstance(source, Fit):
        summaries["Posterior"] = (_posterior(source, level), COLOURS["posterior"])
    labelled, lines = len(studies) <= MOST_LABELS, min(len(studies), MOST_LABELS)
    ax = axes(ax, (6.4, 1.5 + (0.17 if labelled else 0.07) * lines))
    rank = np.arange(len(studies)) if labelled else studies.variance.argsort().argsort()
    rows, gap = -rank * lines / len(studies), 1.3 if labelled else 3
    margin, colour = critical_value(level) * studies.se, COLOURS["bounds"]
    ax.hlines(
        rows, studies.effect - margin, studies.effect + margin, colour, lw=0.3 + 0.7 * labelled
    )
    sizes = 6 + 50 * weights / weights.max() if labelled else 2
    ax.scatter(
        studies.effect, rows, sizes, colour if labelled else "black", marker="s", zorder=3, lw=0
    )
    below = -lines - gap * (0.5 + np.arange(len(summaries)))
    for row, ((centre, lower, upper), shade) in zip(below, summaries.values(), strict=True):
        ax.fill([lower, centre, upper, centre], row + gap * np.array([0, 0.35, 0, -0.35]), shade)
    ax.axvline(0, color="0.5", lw=0.8, zorder=0)
    shown = slice(None) if labelled else slice(0)
    names = [plain(label) for label in [*problem._labels[shown], *summaries]]
    ax.set_yticks([*rows[shown], *below], names, fontsize=8)
    ax.tick_params(axis="y", length=0)
    ax.set_ylim(below[-1] - gap, 1)
    _effect_axis(ax.xaxis, problem)
    return ax


def funnel(
    source: Source, at: Mapping[str, float] | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draw the studies by precision, over the chance that each possible result is published.

    Parameters
    ----------
    source : MetaAnalysis or Fit
        The studies and their model of publication.
    at : mapping, optional
        The selection to draw. A parameter left out takes its posterior median in a fit, and its
        null value in a problem.
    ax : matplotlib.axes.Axes, optional
        Where to draw.

    Returns
    -------
    matplotlib.axes.Axes
    """
    problem = _problem(source)
    usual, likelihood = problem._usual, problem._likelihood
    given = dict(at or {})
    if isinstance(source, Fit):
        given = {name: float(source.draws(name).median()) for name in problem._informed} | given
    row = problem.estimate(given).iloc[0]
    held = arguments.held_values(problem.parameters, given)
    eta = {name: problem.parameters[name].stand_in([value]) for name, value in held.items()}
    effect, se = funnel_grid(usual)
    ax = axes(ax, (6.8, 4.8))
    if row.get("unpublished", 0) > 0:
        pooled, tau = likelihood.solve(eta).centre[0]
        values = {name: v[0] for name, v in eta.items()} | {"pooled": pooled, "tau": tau}
        values["rho_selection"] = row.get("rho_fitted")
        # The Copas model says nothing of studies more precise than any that was seen.
        within = np.clip(se, usual.studies.se.min(), None) if "boundary" in row else se
        chance = likelihood.chance(*np.meshgrid(effect, within), values)
        shading = ax.pcolormesh(effect, se, chance, cmap=SHADES, vmin=0, vmax=1, rasterized=True)
        kind = "Chance" if "boundary" in row else "Relative chance"
        ax.figure.colorbar(shading, ax=ax, label=f"{kind} of publication")
        ax.axvline(pooled, color=COLOURS["posterior"], label="Corrected for selection")
    ax.axvline(usual.estimate, color=COLOURS["ignorable"], ls="--", lw=1, label="Usual estimate")
    margin = critical_value(0.95) * np.sqrt(se**2 + usual.tau2)
    edges = ax.plot(usual.estimate + np.outer(margin, [-1, 1]), se, ":", color="0.3", lw=1)
    edges[0].set_label("95% of studies, if unselected")
    size = np.clip(2000 / len(usual.studies), 3, 22)
    ax.scatter(usual.studies.effect, usual.studies.se, size, "black", zorder=3, lw=0)
    ax.set(xlim=(effect[0], effect[-1]), ylim=(se[-1], 0), ylabel="Standard error")
    _effect_axis(ax.xaxis, problem)
    _legend(ax, ax.get_legend_handles_labels()[0])
    return ax


def copas_contour(
    source: Source, *, value: float = 0, level: float = 0.95, ax: Axes | None = None
) -> Axes:
    """Map the estimate over the chances that the least and the most precise study is published.

    Parameters
    ----------
    source : MetaAnalysis or Fit
        A problem with `bs.meta.Copas`; any other bias is held at its null. A fit adds its draws.
    value : float
        The region where the interval includes this value, a log for a ratio, is shaded.
    level : float
        The level of that interval.
    ax : matplotlib.axes.Axes, optional
        Where to draw.

    Returns
    -------
    matplotlib.axes.Axes
    """
    problem, names = _problem(source), ("p_most_precise", "p_least_precise")
    if names[0] not in problem.parameters:
        raise InputError("This plot needs bs.meta.Copas among the biases.")
    chances = np.linspace(0.05, 0.995, 36)
    grid = problem.sweep(dict.fromkeys(names, chances), level=level).isel(estimand=0)
    ax, handles = axes(ax, (6.4, 5.4)), []

    def contours(z: Any, levels: Any, label: str, **style: Any) -> None:
        lines = ax.contour(
            chances, chances, z, levels, colors=style["color"], linewidths=style["lw"]
        )
        lines.set_linestyle(style["ls"])
        # The two sets of labels keep to different parts of their lines.
        spots = [path.vertices for path in lines.get_paths() if len(path.vertices) > 8]
        depth = 0.45 if style["ls"] == "-" else 0.15
        gaps = [np.abs((1 - v[:, 1]) / (1 - v[:, 0]).clip(0.01) - depth) for v in spots]
        if spots:
            places = [tuple(v[gap.argmin()]) for v, gap in zip(spots, gaps, strict=True)]
            ax.clabel(lines, fmt="%g", fontsize=8, manual=places)
        handles.append(Line2D([], [], label=label, **style))

    shown = np.exp(grid["estimate"]) if problem._ratio else grid["estimate"]
    contours(shown, 7, _effect_name(problem), color=COLOURS["ignorable"], ls="-", lw=1.2)
    counts = [float(f"{share * len(problem._labels):.1g}") for share in (0.2, 0.6, 2, 6)]
    contours(grid["unpublished"], counts, "Unpublished studies", color=PALETTE[0], ls="--", lw=0.8)
    room = np.minimum(value - grid["lower"], grid["upper"] - value)
    if (room > 0).any():
        shade = {"alpha": 0.2, "zorder": 0}
        ax.contourf(chances, chances, room, [0, np.inf], colors=COLOURS["tipping"], **shade)
        label = f"Interval includes {np.exp(value) if problem._ratio else value:g}"
        handles.append(Patch(color=COLOURS["tipping"], alpha=0.2, lw=0, label=label))
    if grid["boundary"].any():
        flags = (1.0 * grid["boundary"]).where(grid["estimate"].notnull())
        ax.contourf(chances, chances, flags, [0.5, 1.5], colors="0.85", zorder=-1)
        handles.append(Patch(color="0.85", lw=0, label="Correlation at ±1"))
    if isinstance(source, Fit):
        handles.append(_dots(ax, source, names[1], names[0]))
    ax.plot([0, 1], [0, 1], color="0.7", lw=0.8)
    ax.set(xlim=(0.05, 1), ylim=(0.05, 1))
    ax.set_xlabel("Chance that the least precise study is published")
    ax.set_ylabel("Chance that the most precise study is published")
    ax.legend(handles=handles, loc="lower right", frameon=False, fontsize=9)
    return ax


def confounding_intervals(
    source: Source,
    rho: ArrayLike | None = None,
    efficiency: float | None = None,
    *,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Draw C1, C2 and C* against the correlation: Fig. 6 of Copas and Eguchi (2005).

    Parameters
    ----------
    source : MetaAnalysis or Fit
        A problem with `bs.meta.Confounding`. A fit adds its draws and its credible interval,
        which include any other biases.
    rho : array_like, optional
        The correlations to draw.
    efficiency : float, optional
        The paper's λ. By default a fit's median, or else the allowable value nearest to one half.
    level : float
        The level of every interval.
    ax : matplotlib.axes.Axes, optional
        Where to draw.

    Returns
    -------
    matplotlib.axes.Axes
    """
    problem, is_fit = _problem(source), isinstance(source, Fit)
    if "rho" not in problem.parameters:
        raise InputError("This plot needs bs.meta.Confounding among the biases.")
    if efficiency is None:
        typical = float(source.draws("efficiency").median()) if is_fit else 0.5
        efficiency = max(typical, problem.parameters["efficiency"].range[0])
    if rho is None:
        reach = min(6 * problem.parameters["rho"].scale, 0.9)
        drawn = np.quantile(source.draws("rho"), [0.005, 0.995]) if is_fit else [0]
        rho = np.linspace(min(-reach, drawn[0]), max(reach, drawn[-1]), 101)
    table, ax = problem.confounding_intervals(rho, efficiency, level=level), axes(ax, (6.8, 4.8))
    styles = {
        "C1": ("C1: correlation known", COLOURS["bounds"], "-"),
        "C2": ("C2: if a balance test passed", PALETTE[2], "-."),
        "C*": ("C*: doubled variance", COLOURS["ignorable"], "--"),
    }
    handles: list[Any] = []
    for name, (label, colour, style) in styles.items():
        limits = table.loc[name, ["lower", "upper"]]
        handles.append(ax.plot(limits.index, limits.values, style, color=colour, label=label)[0])
    for limit in _usual(problem, level, "wald")[1:]:
        usual = ax.axhline(limit, color=COLOURS["ignorable"], ls=":", lw=1, label="Usual interval")
        handles[3:] = [usual]
    ax.axhline(0, color="0.5", lw=0.8, zorder=0)
    ax.margins(x=0)
    if is_fit:
        span, shade = ax.get_xlim(), {"color": COLOURS["posterior"], "alpha": 0.12, "lw": 0}
        handles.append(
            ax.axhspan(*_posterior(source, level)[1:], label="Credible interval", **shade)
        )
        handles.append(_dots(ax, source, "rho", "effect"))
        ax.set_xlim(span)
    ax.set_xlabel(f"Correlation of exposure and confounder, at efficiency {efficiency:.2g}")
    _effect_axis(ax.yaxis, problem)
    _legend(ax, handles)
    return ax


def _problem(source: Source) -> MetaAnalysis:
    data = figure_data(source)
    if "meta_analysis" not in data:
        raise InputError("This plot needs a MetaAnalysis, or a fit of one.")
    return source if isinstance(source, MetaAnalysis) else MetaAnalysis(**as_arguments(data))


def _usual(problem: MetaAnalysis, level: float, interval: str = "auto") -> Array:
    return problem._usual.estimate + problem._margin(level, interval) * np.array([0, -1, 1])


def _posterior(fit: Fit, level: float) -> Array:
    draws = fit.draws("effect").values
    return np.append(draws.mean(), np.quantile(draws, [(1 - level) / 2, (1 + level) / 2]))


def _dots(ax: Axes, fit: Fit, x: str, y: str) -> Any:
    draws = np.array([fit.draws(name).values.ravel() for name in (x, y)])
    shown = draws[:, :: max(1, draws.shape[1] // MOST_DOTS)]
    style = {"color": COLOURS["posterior"], "alpha": 0.4, "ms": 4, "mew": 0, "zorder": 1}
    return ax.plot(*shown, ".", label="Posterior draws", **style)[0]


def _legend(ax: Axes, handles: list[Any]) -> None:
    place = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "ncols": 3}
    ax.legend(handles=handles, frameon=False, fontsize=8, columnspacing=1.2, **place)


def _effect_name(problem: MetaAnalysis) -> str:
    return "Ratio" if problem._ratio else "Effect"


def _effect_axis(axis: Axis, problem: MetaAnalysis) -> None:
    axis.set_label_text(_effect_name(problem))
    if problem._ratio:
        axis.set_major_locator(_RoundRatios())
        axis.set_major_formatter(FuncFormatter(lambda log, _: f"{np.exp(log):.4g}"))


class _RoundRatios(Locator):
    """Puts ticks at round ratios, on an axis that holds their logs."""

    def __call__(self) -> Any:
        low, high = np.sort(self.axis.get_view_interval()).clip(-300, 300)  # pyright: ignore
        wide = LogLocator(subs=(1, 2, 5) if high - low < 8 else (1,), numticks=12)
        narrow = MaxNLocator(9, steps=[1, 2, 5, 10])
        ticks = (narrow if high - low < 1.7 else wide).tick_values(np.exp(low), np.exp(high))
        return np.log([tick for tick in ticks if tick > 0])
