"""Copas and Eguchi's figures 3, 4 and 5."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from bayes_sens import local
from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError, listing
from bayes_sens._core.terms import Estimand
from bayes_sens._families.local.geometry import Geometry
from bayes_sens._figures.common import COLOURS, PALETTE, axes, figure_data, plain, ratio_axis
from bayes_sens._numerics.newton import matrix_root
from bayes_sens._results.reader import Reader
from bayes_sens._results.wording import shown

EFFICIENCY = "Efficiency λ: the share of the information that is observed"


def pseudovariance(*, ax: Axes | None = None) -> Axes:
    """Plot the variance that allows for undetectable bias, and its two parts (figure 3).

    Parameters
    ----------
    ax : matplotlib.axes.Axes, optional
        Where to draw.

    Returns
    -------
    matplotlib.axes.Axes
    """
    ax = axes(ax)
    lam = _efficiencies()[1:]
    total = local.pseudovariance(lam)
    ax.plot(lam, total, color=COLOURS["ignorable"], label="Pseudovariance")
    ax.plot(lam, 1 / lam, ":", color=PALETTE[0], label="Usual variance, 1/λ")
    ax.plot(lam, total - 1 / lam, "--", color=PALETTE[1], label="Allowance for bias")
    ax.set(
        xlim=(0, 1), ylim=(0, 16), xlabel=EFFICIENCY, ylabel="Multiple of complete-data variance"
    )
    ax.legend(frameon=False)
    return ax


def widening_factors(levels: Sequence[float] = (0.95, 0.99), *, ax: Axes | None = None) -> Axes:
    """Plot the factors k* and k_λ by which a confidence interval should widen (figure 4).

    Parameters
    ----------
    levels : list of float
        The confidence levels at which to draw k*.
    ax : matplotlib.axes.Axes, optional
        Where to draw.

    Returns
    -------
    matplotlib.axes.Axes
    """
    lam = _efficiencies()
    curves = {level: local.k_star(lam, level) for level in np.atleast_1d(levels)}
    ax = axes(ax)
    ax.axhline(np.sqrt(2), color="0.6", linewidth=1, label="√2: double the variance")
    ax.plot(lam, local.k_lambda(lam), "-.", color=COLOURS["ignorable"], label="$k_λ$")
    styles = zip(curves.items(), cycle(PALETTE), cycle(["-", ":", "--"]))
    for (level, k), colour, style in styles:
        ax.plot(lam, k, style, color=colour, label=f"k* at {100 * level:g}%")
    ax.set(xlim=(0, 1), xlabel=EFFICIENCY, ylabel="Widening factor")
    ax.legend(frameon=False, loc="lower center")
    return ax


def working_region(
    source: Any,
    estimands: Sequence[str] | None = None,
    *,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Plot two estimands' confidence region under every undetectable bias (figure 5).

    A complete-data ellipse is centred on each bias that a complete-data test would just pass.
    Their envelope lies between the usual ellipse and the one with doubled variance.

    Parameters
    ----------
    source : LocalMisspecification or Fit
        The problem, or a fit of it.
    estimands : pair of str, optional
        The axes. By default, the first two estimands.
    level : float
        The confidence level.
    ax : matplotlib.axes.Axes, optional
        Where to draw.

    Returns
    -------
    matplotlib.axes.Axes
    """
    data = figure_data(source)
    if not {"estimate", "complete", "observed"} <= set(data):
        raise InputError("This plot takes a LocalMisspecification, such as problem.local().")
    names = [str(name) for name in data["estimand"].values]
    pair = names[:2] if estimands is None else estimands
    if isinstance(pair, str) or len(pair) != 2:
        raise InputError(f"This plot needs two estimands; the problem has {listing(names)}.")
    arrays = [data[name].values for name in ("estimate", "complete", "observed")]
    region = Geometry(tuple(Estimand(n, n) for n in names), *arrays, n=1).region(pair, level)

    ratios = [k for k, estimand in Reader(source).outline.estimands.items() if estimand.ratio]

    def placed(points: Array) -> Array:
        return np.column_stack([shown(v, k in ratios) for k, v in zip(pair, points.T, strict=True)])

    def ellipse(covariance: Array, count: int = 181) -> Array:
        root = matrix_root(covariance)
        angles = np.linspace(0, 2 * np.pi, count)
        return region.radius * (root @ [np.cos(angles), np.sin(angles)][: root.shape[1]]).T

    ax = axes(ax, (6.8, 4.6))
    centre = region.estimate
    lost = region.observed - region.complete
    lost = lost + 1e-12 * region.observed  # Keeps an ellipse to draw when nothing is lost.
    small = [placed(centre + bias + ellipse(region.complete)) for bias in ellipse(lost, 33)]
    ax.add_collection(LineCollection(small, colors="0.8", linewidths=0.6, label="Given each bias"))
    for offsets, style, colour, label in [
        (ellipse(lost), ":", PALETTE[2], "Undetectable biases"),
        (ellipse(region.observed), "-", COLOURS["ignorable"], "Usual region"),
        (region.boundary() - centre, "-", COLOURS["bounds"], "Working-model region"),
        (ellipse(2 * region.observed), "--", PALETTE[1], "Doubled variance"),
    ]:
        ax.plot(*placed(centre + offsets).T, style, color=colour, label=label)
    for which, name in zip("xy", pair, strict=True):
        ax.set(**{f"{which}label": plain(name) + ", shown as a ratio" * (name in ratios)})
        if name in ratios:
            ratio_axis(ax, which)
    ax.set_title(f"{100 * level:g}% regions; $k_{{min}}$ = {region.k_min:.3f}", loc="left")
    ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def _efficiencies() -> Array:
    """Return values of λ, closest together at the ends, where the curves are steep."""
    return np.sin(np.linspace(0, np.pi / 2, 301)) ** 2
