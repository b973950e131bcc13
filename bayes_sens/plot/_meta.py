"""Plots of a meta-analysis."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, cast

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from numpy.typing import ArrayLike

from bayes_sens._api.fit import Fit
from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError
from bayes_sens._core.thresholds import check_threshold
from bayes_sens._families.meta.likelihood import PUBLICATION
from bayes_sens._families.meta.problem import MetaAnalysis
from bayes_sens._families.meta.storage import as_arguments, funnel_grid
from bayes_sens._families.meta.studies import Studies
from bayes_sens._figures.common import (
    COLOURS,
    PALETTE,
    axes,
    figure_data,
    legend,
    plain,
    ratio_axis,
)
from bayes_sens._numerics.intervals import critical_value
from bayes_sens._results.centres import centres

type Source = MetaAnalysis | Fit

MOST_LABELS = 80
MOST_DOTS = 600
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
    problem, data = _read(source)
    studies = Studies(data["effect"].values, data["variance"].values)
    weights = 1 / (studies.variance + problem.heterogeneity()["tau2"])
    summaries = {"Usual analysis": (_usual(problem, level), COLOURS["ignorable"])}
    if isinstance(source, Fit):
        summaries["Posterior"] = (_posterior(problem, source, level), COLOURS["posterior"])
    labelled = len(studies) <= MOST_LABELS
    lines = min(len(studies), MOST_LABELS)
    ax = axes(ax, (6.4, 1.5 + (0.17 if labelled else 0.07) * lines))
    rank = np.arange(len(studies)) if labelled else studies.variance.argsort().argsort()
    rows = -rank * lines / len(studies)
    gap = 1.3 if labelled else 3
    margin = critical_value(level) * studies.se
    colour = COLOURS["bounds"]
    effect, lower, upper = _shown(problem, studies.effect + np.outer([0, -1, 1], margin))
    ax.hlines(rows, lower, upper, colour, lw=1 if labelled else 0.3)
    sizes = 6 + 50 * weights / weights.max() if labelled else 2
    ax.scatter(effect, rows, sizes, colour if labelled else "black", marker="s", zorder=3, lw=0)
    below = -lines - gap * (0.5 + np.arange(len(summaries)))
    for row, (summary, shade) in zip(below, summaries.values(), strict=True):
        ax.fill(
            _shown(problem, summary[[1, 0, 2, 0]]), row + gap * np.array([0, 0.35, 0, -0.35]), shade
        )
    ax.axvline(_shown(problem, 0), color="0.5", lw=0.8, zorder=0)
    shown = slice(None) if labelled else slice(0)
    names = [plain(label) for label in [*data["label"].values[shown], *summaries]]
    ax.set_yticks([*rows[shown], *below], names, fontsize=8)
    ax.tick_params(axis="y", length=0)
    ax.set_ylim(below[-1] - gap, 1)
    _effect_axis(ax, "x", problem)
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
    problem, data = _read(source)
    studies = Studies(data["effect"].values, data["variance"].values)
    usual = float(problem.estimate()["estimate"].iloc[0])
    selection = [name for name, p in problem.parameters.items() if p.source == PUBLICATION]
    given = dict(at or {})
    if isinstance(source, Fit):
        given = {name: float(source.draws(name).median()) for name in selection} | given
    # The studies scatter about a mean that still holds any other biases.
    given = {k: v for k, v in given.items() if k in selection or k not in problem.parameters}
    row = problem.estimate(given).iloc[0]
    effect, se = funnel_grid(studies.effect, studies.variance, usual)
    ax = axes(ax, (6.8, 4.8))
    across = _shown(problem, effect)
    if row.get("unpublished", 0) > 0:
        chance = problem.publication_chance(effect, se[:, None], given)
        shading = ax.pcolormesh(across, se, chance, cmap=SHADES, vmin=0, vmax=1, rasterized=True)
        kind = "Chance" if "p_least_precise" in selection else "Relative chance"
        ax.figure.colorbar(shading, ax=ax, label=f"{kind} of publication")
        corrected = _shown(problem, row["estimate"])
        ax.axvline(corrected, color=COLOURS["posterior"], label="Corrected for selection")
    ax.axvline(
        _shown(problem, usual), color=COLOURS["ignorable"], ls="--", lw=1, label="Usual estimate"
    )
    margin = critical_value(0.95) * np.sqrt(se**2 + problem.heterogeneity()["tau2"])
    edges = ax.plot(_shown(problem, usual + np.outer(margin, [-1, 1])), se, ":", color="0.3", lw=1)
    edges[0].set_label("95% of studies, if unselected")
    size = np.clip(2000 / len(studies), 3, 22)
    ax.scatter(_shown(problem, studies.effect), studies.se, size, "black", zorder=3, lw=0)
    ax.set(xlim=(across[0], across[-1]), ylim=(se[-1], 0), ylabel="Standard error")
    _effect_axis(ax, "x", problem)
    legend(ax)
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
    problem, data = _read(source)
    value = check_threshold(problem.estimands["effect"], value)
    names = ("p_most_precise", "p_least_precise")
    if names[0] not in problem.parameters:
        raise InputError("This plot needs bs.meta.Copas among the biases.")
    chances = np.linspace(0.05, 0.995, 36)
    grid = problem.sweep(dict.fromkeys(names, chances), level=level).isel(estimand=0)
    ax = axes(ax, (6.4, 5.4))
    handles = []

    def contours(z: Any, levels: Any, label: str, **style: Any) -> None:
        lines = ax.contour(
            chances, chances, z, levels, colors=style["color"], linewidths=style["lw"]
        )
        lines.set_linestyle(style["ls"])
        # The two sets of labels keep to different parts of their lines.
        paths = (np.asarray(path.vertices) for path in lines.get_paths())
        spots = [vertices for vertices in paths if len(vertices) > 8]
        depth = 0.45 if style["ls"] == "-" else 0.15
        gaps = [np.abs((1 - v[:, 1]) / (1 - v[:, 0]).clip(0.01) - depth) for v in spots]
        if spots:
            places = [tuple(v[gap.argmin()]) for v, gap in zip(spots, gaps, strict=True)]
            ax.clabel(lines, fmt="%g", fontsize=8, manual=places)
        handles.append(Line2D([], [], label=label, **style))

    shown = _shown(problem, grid["estimate"])
    contours(shown, 7, _effect_name(problem), color=COLOURS["ignorable"], ls="-", lw=1.2)
    counts = [float(f"{share * data.sizes['study']:.1g}") for share in (0.2, 0.6, 2, 6)]
    contours(grid["unpublished"], counts, "Unpublished studies", color=PALETTE[0], ls="--", lw=0.8)
    room = np.minimum(value - grid["lower"], grid["upper"] - value)
    if (room > 0).any():
        shade = {"alpha": 0.2, "zorder": 0}
        ax.contourf(chances, chances, room, [0, np.inf], colors=COLOURS["tipping"], **shade)
        label = f"Interval includes {_shown(problem, value):g}"
        handles.append(Patch(color=COLOURS["tipping"], alpha=0.2, lw=0, label=label))
    if grid["boundary"].any():
        flags = (1.0 * grid["boundary"]).where(grid["estimate"].notnull())
        ax.contourf(chances, chances, flags, [0.5, 1.5], colors="0.85", zorder=-1)
        handles.append(Patch(color="0.85", lw=0, label="Correlation at ±1"))
    if isinstance(source, Fit):
        handles.append(_dots(ax, source.draws(names[1]), source.draws(names[0])))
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
    problem = _read(source)[0]
    is_fit = isinstance(source, Fit)
    if "rho" not in problem.parameters:
        raise InputError("This plot needs bs.meta.Confounding among the biases.")
    if efficiency is None:
        typical = float(source.draws("efficiency").median()) if is_fit else 0.5
        efficiency = max(typical, problem.parameters["efficiency"].range[0])
    if rho is None:
        reach = min(6 * problem.parameters["rho"].scale, 0.9)
        drawn = np.quantile(source.draws("rho"), [0.005, 0.995]) if is_fit else [0]
        rho = np.linspace(min(-reach, drawn[0]), max(reach, drawn[-1]), 101)
    table = problem.confounding_intervals(rho, efficiency, level=level)
    ax = axes(ax, (6.8, 4.8))
    styles = {
        "C1": ("C1: correlation known", COLOURS["bounds"], "-"),
        "C2": ("C2: if a balance test passed", PALETTE[2], "-."),
        "C*": ("C*: doubled variance", COLOURS["ignorable"], "--"),
    }
    handles: list[Any] = []
    for name, (label, colour, style) in styles.items():
        limits = _shown(problem, table.loc[name, ["lower", "upper"]])
        handles.append(ax.plot(limits.index, limits.values, style, color=colour, label=label)[0])
    for limit in _shown(problem, _usual(problem, level, "wald")[1:]):
        usual = ax.axhline(limit, color=COLOURS["ignorable"], ls=":", lw=1, label="Usual interval")
        handles[3:] = [usual]
    ax.axhline(_shown(problem, 0), color="0.5", lw=0.8, zorder=0)
    ax.margins(x=0)
    if is_fit:
        span = ax.get_xlim()
        shade = {"color": COLOURS["posterior"], "alpha": 0.12, "lw": 0}
        handles.append(
            ax.axhspan(
                *_shown(problem, _posterior(problem, source, level)[1:]),
                label="Credible interval",
                **shade,
            )
        )
        handles.append(_dots(ax, source.draws("rho"), _shown(problem, source.draws("effect"))))
        ax.set_xlim(span)
    ax.set_xlabel(f"Correlation of exposure and confounder, at efficiency {efficiency:.2g}")
    _effect_axis(ax, "y", problem)
    legend(ax, 3, handles)
    return ax


def _read(source: Source) -> tuple[MetaAnalysis, xr.Dataset]:
    """Return the problem and its studies. A loaded fit has only the studies, to refit."""
    data = figure_data(source)
    if "meta_analysis" not in data:
        raise InputError("This plot needs a MetaAnalysis, or a fit of one.")
    with suppress(InputError):
        return cast(MetaAnalysis, source.problem if isinstance(source, Fit) else source), data
    return MetaAnalysis(**as_arguments(data)), data


def _usual(problem: MetaAnalysis, level: float, interval: str = "auto") -> Array:
    table = problem.estimate(level=level, interval=interval)
    return table[["estimate", "lower", "upper"]].to_numpy()[0]


def _posterior(problem: MetaAnalysis, fit: Fit, level: float) -> Array:
    draws = fit.draws("effect").values.reshape(-1, 1)
    centre = centres(draws, problem.estimands.values())[0]
    return np.append(centre, np.quantile(draws, [(1 - level) / 2, (1 + level) / 2]))


def _dots(ax: Axes, x: Any, y: Any) -> Any:
    draws = np.array([x.values.ravel(), y.values.ravel()])
    shown = draws[:, :: max(1, draws.shape[1] // MOST_DOTS)]
    style = {"color": COLOURS["posterior"], "alpha": 0.4, "ms": 4, "mew": 0, "zorder": 1}
    return ax.plot(*shown, ".", label="Posterior draws", **style)[0]


def _effect_name(problem: MetaAnalysis) -> str:
    return "Ratio" if problem.estimands["effect"].ratio else "Effect"


def _shown(problem: MetaAnalysis, effect: Any) -> Any:
    return np.exp(effect) if problem.estimands["effect"].ratio else effect


def _effect_axis(ax: Axes, which: str, problem: MetaAnalysis) -> None:
    ax.set(**{f"{which}label": _effect_name(problem)})
    if problem.estimands["effect"].ratio:
        ratio_axis(ax, which)
