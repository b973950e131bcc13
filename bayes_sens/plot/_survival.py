"""Survival curves under informative censoring."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from scipy import special

from bayes_sens._api.fit import Fit
from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError, check_choice, check_number
from bayes_sens._figures.common import COLOURS, PALETTE, axes, figure_data, plain, wrapped

MOST_DRAWS = 2000


def survival(
    source: Any,
    ranges: Mapping[str, tuple[float, float] | float] | None = None,
    *,
    arm: Any = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Plot the Kaplan-Meier curve with the band of ignorance and, for a fit, the posterior.

    Parameters
    ----------
    source : Censoring or Fit
    ranges : mapping, optional
        ``(low, high)`` by sensitivity parameter, for the band. One left out spans every value.
    arm : optional
        One level of ``by``, to draw alone.
    level : float
        That of the pointwise posterior limits. They come from the fit's draws, with each curve's
        logit taken as linear in the hazard model.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    curves = figure_data(source)
    if "kaplan_meier" not in curves:
        raise InputError("This plot needs a Censoring problem, or its fit.")
    level, ranges = check_number("level", level, 0, 1), ranges or {}
    spans = {name: _span(name, span, curves) for name, span in ranges.items()}
    labels = curves["arm"].values.tolist()
    if arm is not None:
        check_choice("arm", str(arm), labels)
    shown = labels if arm is None else [str(arm)]
    ax, time, handles = axes(ax, (6.8, 4.6)), curves["time"].values, []
    colours = {role: COLOURS[role] for role in ("ignorable", "bounds", "posterior")}
    for label in shown:
        own = curves.sel(arm=label)
        if len(shown) > 1:
            colour = (*PALETTE, "#222222", "#888888")[labels.index(label)]
            colours = dict.fromkeys(colours, colour)
            handles.append(
                Patch(color=colour, label=wrapped(f"{curves.attrs['by']} = {label}", 26))
            )
        span = spans.get(own["parameter"].item(), np.array([-np.inf, np.inf]))
        band = _at(own["completed"], span)
        ax.fill_between(time, *band, step="post", color=colours["bounds"], alpha=0.22, lw=0)
        ax.step(time, own["kaplan_meier"], where="post", color=colours["ignorable"], lw=1.5)
        if isinstance(source, Fit):
            for curve, style in zip(_posterior(source, own, level), (":", "--", ":"), strict=True):
                ax.step(time, curve, where="post", color=colours["posterior"], ls=style, lw=1.2)
    if len(shown) > 1:
        colours = dict.fromkeys(colours, "#555555")
    handles.append(Line2D([], [], color=colours["ignorable"], label="Kaplan–Meier"))
    handles.append(Patch(color=colours["bounds"], alpha=0.22, lw=0, label="Ignorance"))
    if isinstance(source, Fit):
        for style, words in (("--", "Posterior mean"), (":", f"{100 * level:g}% posterior limits")):
            handles.append(Line2D([], [], color=colours["posterior"], ls=style, label=words))
    ax.legend(
        handles=handles,
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=3,
        frameon=False,
        fontsize="small",
    )
    within = "" if arm is None else plain(f", {curves.attrs['by']} = {arm}")
    ax.set(xlim=(0, 1.01 * time[-1]), ylim=(0, 1.01))
    ax.set(xlabel=plain(curves.attrs["time_label"]), ylabel=f"Survival{within}")
    return ax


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
    """Return the lower limit, the mean and the upper limit of one arm's curve."""
    eta, posterior = fit.draws(curves["parameter"].item()).values.ravel(), fit.idata["posterior"]
    parts = [
        np.asarray(posterior[str(v)]).reshape(len(eta), -1)
        for v in curves["hazard_variable"].values
    ]
    kept = slice(None, None, -(-len(eta) // MOST_DRAWS))
    eta, theta = eta[kept], np.hstack(parts)[kept]
    errors = (theta - curves["centre"].values) @ curves["whitener"].values.T
    shift = _at(curves["spread"], eta) * np.random.default_rng(0).standard_normal((len(eta), 1))
    for axis, error in enumerate(errors.T):
        shift += _at(curves["slope"].isel(axis=axis), eta) * error[:, None]
    centre = _at(curves["completed"], eta).clip(1e-9, 1 - 1e-9)
    draws = special.expit(special.logit(centre) + shift / (centre * (1 - centre)))
    lower, upper = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0)
    return np.array([lower, draws.mean(0), upper])
