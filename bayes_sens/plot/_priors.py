"""What the prior says, and how much of the answer it supplies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from bayes_sens._api.fit import Fit
from bayes_sens._core.errors import InputError, check_choice
from bayes_sens._figures.common import (
    COLOURS,
    axes,
    density,
    estimand_label,
    legend,
    parameter_label,
    ratio_axis,
    view,
    whole_ticks,
    wrapped,
)
from bayes_sens._inference.prior_set import Priors
from bayes_sens._numerics.tipping import origin
from bayes_sens._results import profiles
from bayes_sens._results.reader import Reader, bulk, ranked
from bayes_sens._results.wording import brief, is_ratio, level_text, shown

if TYPE_CHECKING:
    from bayes_sens._api.problem import Problem

MOST_ROWS = 20
MOST_SCALES = 200


def _fitted(fit: Fit, level: float = 0.95) -> Reader:
    if not isinstance(fit, Fit):
        raise InputError("This plot needs a fit: call problem.fit(priors) first.")
    return Reader(fit, level)


def prior_posterior(fit: Fit, parameter: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw a sensitivity parameter's prior against its posterior.

    The two coincide where the data say nothing about the parameter.

    Parameters
    ----------
    fit : Fit
    parameter : str, optional
        The parameter to draw, if not the first that has a distribution.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    reader = _fitted(fit)
    if not reader.varying:
        raise InputError("This fit gives no sensitivity parameter a distribution.")
    parameter = reader.varying[0] if parameter is None else parameter
    check_choice("parameter", parameter, reader.varying)
    draws = fit.draws(parameter).values
    ends = [*bulk(reader.quantiles(parameter)), *bulk(draws)]
    ax = axes(ax, (6.4, 3.8))
    prior = density(reader.quantiles(parameter), min(ends), max(ends))
    ax.fill_between(*prior, color=COLOURS["prior"], alpha=0.35, lw=0, label="Prior")
    posterior = density(draws, min(ends), max(ends))
    ax.plot(*posterior, color=COLOURS["posterior"], lw=2, label="Posterior")
    if not (described := reader.parameters[parameter]).optional:
        ax.axvline(origin(described), color="0.3", ls=":", lw=1, label="Null value")
    ax.set(xlabel=parameter_label(described), ylabel="Density", ylim=(0, None))
    legend(ax, 3)
    whole_ticks(ax)
    return ax


def ignorance(fit: Fit, estimands: Sequence[str] | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw the split of each estimand's posterior variance into imprecision and ignorance.

    Parameters
    ----------
    fit : Fit
    estimands : sequence of str, optional
        The estimands to draw, if not the first twenty.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    reader = _fitted(fit)
    if estimands is None:
        estimands = [e.name for e in ranked(reader.outline.estimands.values())[:MOST_ROWS]]
    chosen = [
        reader.estimand(k) for k in ([estimands] if isinstance(estimands, str) else estimands)
    ]
    table = fit.ignorance().loc[[estimand.name for estimand in chosen]]
    ax = axes(ax, (7.0, 1.4 + 0.36 * len(table)))
    y = np.arange(len(table))
    share = table["ignorance_share"].to_numpy()
    label = "Ignorance: the sensitivity parameters"
    ax.barh(y, share, 0.62, color=COLOURS["posterior"], label=label)
    ax.barh(y, 1 - share, 0.62, left=share, color="0.8", label="Imprecision: sampling error")
    for i, (estimand, row) in enumerate(zip(chosen, table.to_numpy(), strict=True)):
        text = f"SD {brief(row[1], 2)} and {brief(row[0], 2)}" + " (log)" * estimand.ratio
        place = ("axes fraction", "data")
        ax.annotate(text, (1, i), (8, 0), place, "offset points", va="center", size="small")
    ax.set_yticks(y, [wrapped(name, 30) for name in table.index])
    ax.set(xlim=(0, 1), ylim=(len(y) - 0.5, -0.5), xlabel="Share of the posterior variance")
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    legend(ax)
    return ax


def prior_scale(
    fit: Fit,
    estimand: str | None = None,
    *,
    scales: Sequence[float] | None = None,
    value: float | None = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Draw the posterior interval as the prior's scale grows from zero.

    Every distribution on a sensitivity parameter is stretched about the parameter's null: at 0
    the assumption holds, and at 1 the prior is as stated. Fixed parameters keep their values. The
    curve has a gap where the data rule the stretched prior out, or it cannot be sampled directly.

    Parameters
    ----------
    fit : Fit
    estimand : str, optional
        The estimand to draw, if not the main one.
    scales : sequence of float, optional
        The multiples of the stated scale. From 0 to 2 by default.
    value : float, optional
        Where to draw a dotted line, on the log scale for a ratio. "No effect" by default.
    level : float
        The level of the credible interval.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    reader = _fitted(fit, level)
    chosen = reader.estimand(estimand)
    value = reader.threshold(chosen, value)
    table = reader.by_prior_scale(_multiples(scales))["values"].sel(estimand=chosen.name)
    x = table["scale"].values
    (mean, lower, upper) = shown(table.values, chosen.ratio)
    ax = axes(ax, (6.4, 4.4))
    colour = COLOURS["posterior"]
    centre = "geometric mean" if chosen.ratio else "mean"
    ax.plot(x, mean, "o-", color=colour, lw=2, ms=3, label=f"Posterior {centre}")
    limits = view(np.append(table.values, np.nan if value is None else value), chosen, 0.05, 0.05)
    lower, upper = np.clip([lower, upper], *limits)
    band = f"{level_text(level)} credible interval"
    ax.fill_between(x, lower, upper, color=colour, alpha=0.2, lw=0, label=band)
    if x[0] <= 1 <= x[-1]:
        ax.axvline(1, color=COLOURS["prior"], ls="--", lw=1.2, label="Stated prior")
    if value is not None:
        ax.axhline(float(shown(value, chosen.ratio)), color="0.4", ls=":", lw=1)
    ax.set_ylim(*limits)
    if is_ratio(chosen):
        ratio_axis(ax, "y")
    ax.set(xlim=(x[0], x[-1]), ylabel=estimand_label(chosen, 42))
    ax.set_xlabel("Scale of the prior, as a multiple of the stated one")
    legend(ax, 3)
    whole_ticks(ax)
    return ax


def _multiples(scales: Sequence[float] | None) -> list[float] | None:
    if scales is None:
        return None
    given = np.unique(scales)
    numeric = given.dtype.kind in "iuf" and 2 <= len(given) <= MOST_SCALES
    if not (numeric and given[0] >= 0 and np.isfinite(given).all()):
        raise InputError(f"scales must be 2 to {MOST_SCALES} finite numbers, none negative.")
    return given.astype(float).tolist()


def implied(
    source: Problem | Fit,
    priors: Priors | None = None,
    *,
    estimand: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw what a prior implies for the unobserved data, before fitting.

    The observed-data model is held at its estimate, so all the spread comes from the prior. A
    family with no unobserved quantity to show gives the implied estimate instead.

    Parameters
    ----------
    source : Problem or Fit
    priors : mapping, optional
        As for ``fit``. A fit shows its own unless given others.
    estimand : str, optional
        The estimand to show where the family has no unobserved quantity.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    reader = Reader(source)
    if not reader.movable:
        raise InputError("This problem has no sensitivity parameter to put a prior on.")
    if reader.fitted and priors is None:
        table = reader.find(profiles.implied)
    else:
        problem = source.problem if isinstance(source, Fit) else source
        table = profiles.implied_by(
            problem._family, problem._prior_set(priors), np.random.default_rng(0)
        )
    label = wrapped(table.attrs["label"], 70)
    ratio = False
    if not label:
        chosen = reader.estimand(estimand)
        table = table.sel(row=[chosen.name])
        label = estimand_label(chosen)
        ratio = chosen.ratio
    table = table.isel(row=np.flatnonzero(np.isfinite(table["draws"].values).any(1))[:MOST_ROWS])
    if not (count := table.sizes["row"]):
        raise InputError("Nothing is unobserved, or the data rule out all of this prior.")
    ax = axes(ax, (6.6, 1.9 + 0.75 * count))
    colour = COLOURS["prior"]
    for y, row in enumerate(table["draws"].values):
        draws = row[np.isfinite(row)]
        lower, median, upper = np.quantile(draws, [0.025, 0.5, 0.975])
        x, heights = density(draws, *bulk(draws))
        top = y - 0.7 * heights / heights.max(initial=1e-300)
        ax.fill_between(shown(x, ratio), y, top, color=colour, alpha=0.35, lw=0)
        text = None if y else "Under the prior: median and central 95%"
        points = shown([lower, median, upper], ratio)
        ax.plot(points, [y] * 3, "|-", color=colour, lw=2, ms=9, mew=2, label=text)
    assumed = shown(table["assumed"].values, ratio)
    ax.plot(assumed, range(count), "o", color=COLOURS["ignorable"], label="At the null values")
    if ratio:
        ratio_axis(ax, "x")
    ax.set_yticks(range(count), [wrapped(name, 28) for name in table["row"].values.tolist()])
    ax.set(xlabel=label, ylim=(count - 0.75, -0.85))
    whole_ticks(ax)
    legend(ax)
    return ax
