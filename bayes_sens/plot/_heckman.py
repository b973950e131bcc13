"""The profile likelihood of the Heckman model."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy import special

from bayes_sens._core.errors import InputError, check_number
from bayes_sens._figures.common import COLOURS, axes, figure_data, legend

TICKS = (-0.999, -0.99, -0.9, -0.5, 0, 0.5, 0.9, 0.99, 0.999)


def heckman_profile(source: Any, *, level: float = 0.95, ax: Axes | None = None) -> Axes:
    """Draw the profile log likelihood over ``rho``, on an axis that opens up the ends.

    Parameters
    ----------
    source : Heckman or Fit
        A problem with ``method="likelihood"``, or its fit.
    level : float
        The values of ``rho`` above the dashed line are not rejected at this level.
    ax : matplotlib.axes.Axes, optional
        Where to draw.

    Returns
    -------
    matplotlib.axes.Axes
    """
    cut = -special.chdtri(1, 1 - check_number("level", level, 0, 1)) / 2
    try:
        profile = figure_data(source)["profile_loglik"]
    except InputError, KeyError:
        raise InputError(
            'This plot needs a Heckman problem with method="likelihood" and missing outcomes.'
        ) from None
    rho = profile["rho"].to_numpy()
    heights = profile.to_numpy() - float(profile.max())
    padded = np.r_[np.inf, heights, np.inf]
    modes = (heights > padded[:-2]) & (heights >= padded[2:])
    modes[heights.argmax()] = True
    depth = 1.4 * min(heights[modes].min(), np.interp(0, rho, heights), 8 * cut)
    ax = axes(ax)
    ax.plot(rho, heights, color=COLOURS["bounds"], label="profile")
    ax.plot(rho[modes], heights[modes], "o", color=COLOURS["posterior"], label="mode")
    ax.axhline(cut, color=COLOURS["ignorable"], ls="--", lw=1, label=f"{100 * level:g}% cut-off")
    ax.set_xscale("function", functions=(lambda r: np.arctanh(np.clip(r, *rho[[0, -1]])), np.tanh))
    ax.set_xticks(TICKS, [f"{tick:g}".replace("-", "\N{MINUS SIGN}") for tick in TICKS])
    ax.set(xlim=rho[[0, -1]], ylim=(depth, -0.05 * depth))
    ax.set(xlabel="rho: the correlation of the errors", ylabel="Log likelihood, from its maximum")
    legend(ax, columns=3)
    return ax
