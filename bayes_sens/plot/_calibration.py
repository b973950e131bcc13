"""Plots of a calibration."""

import numpy as np
from matplotlib.axes import Axes
from scipy import special

from bayes_sens._calibration.result import Calibration
from bayes_sens._core.errors import InputError, check_choice
from bayes_sens._figures.common import PALETTE, axes, plain


def _check(calibration: Calibration) -> None:
    if not isinstance(calibration, Calibration):
        raise InputError(f"Give the result of bs.calibrate, not a {type(calibration).__name__}.")


def _chosen(names: list[str], estimand: str | None) -> str:
    estimand = names[0] if estimand is None else estimand
    check_choice("estimand", estimand, names)
    return estimand


def coverage(calibration: Calibration, estimand: str | None = None, ax: Axes | None = None) -> Axes:
    """Show each method's coverage, with two Monte Carlo errors, against the nominal level.

    Parameters
    ----------
    calibration : Calibration
        From `bayes_sens.calibrate`.
    estimand : str, optional
        By default, the first.
    ax : matplotlib.axes.Axes, optional
        Where to draw.

    Returns
    -------
    matplotlib.axes.Axes
    """
    _check(calibration)
    table = calibration.coverage.reset_index()
    estimand = _chosen(list(table["estimand"].unique()), estimand)
    table = table[table["estimand"] == estimand]
    labels = [f"{n:,} rows, truth {t}" for n, t in zip(table["rows"], table["truth"], strict=True)]
    rows = list(dict.fromkeys(labels))
    table = table.assign(row=[rows.index(label) for label in labels])
    ax = axes(ax, (6.8, 1.6 + 0.36 * len(rows)))
    ax.axvline(calibration.level, color="0.3", ls="--", lw=1)
    for i, (method, part) in enumerate(table.groupby("method", sort=False)):
        height = part["row"] + (0 if method == "posterior" else 0.22 * (i - 1))
        style = {"fmt": "osD^"[i], "ms": 4.5, "color": PALETTE[i], "label": method}
        ax.errorbar(part["coverage"], height, xerr=2 * part["mcse"], **style)
    ax.set_yticks(range(len(rows)), rows)
    ax.set_ylim(len(rows) - 0.4, -0.6)
    ax.set_xlabel(f"Coverage of {plain(estimand)}")
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False, fontsize="small")
    return ax


def ranks(calibration: Calibration, estimand: str | None = None, ax: Axes | None = None) -> Axes:
    """Show how far the truth's posterior ranks are from uniform.

    Each line is the ranks' distribution function minus the uniform one. A calibrated posterior
    keeps the whole line within the band 95% of the time.

    Parameters
    ----------
    calibration : Calibration
        From `bayes_sens.calibrate`, with priors.
    estimand : str, optional
        By default, the first.
    ax : matplotlib.axes.Axes, optional
        Where to draw.

    Returns
    -------
    matplotlib.axes.Axes
    """
    _check(calibration)
    if calibration.ranks.empty:
        raise InputError("This calibration has no ranks. Pass priors to bs.calibrate.")
    estimand = _chosen(list(calibration.ranks.columns), estimand)
    groups = calibration.ranks[estimand].groupby(level="rows")
    ax = axes(ax)
    grid = np.linspace(0, 1, 201)
    limit = special.kolmogi(0.05) / np.sqrt(min(len(part) for _, part in groups))
    ax.axhspan(-limit, limit, color="0.92", label="95% band")
    for i, (rows, part) in enumerate(groups):
        excess = np.searchsorted(np.sort(part), grid, side="right") / len(part) - grid
        colour = PALETTE[i % len(PALETTE)]
        dashes = ("-", "--", "-.", ":")[i % 4]
        ax.plot(grid, excess, color=colour, ls=dashes, label=f"{rows:,} rows")
    ax.set_xlabel(f"Posterior probability below the true {plain(estimand)}")
    ax.set_ylabel("Excess over the uniform distribution")
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False, fontsize="small")
    return ax
