"""Colours and conventions that all plots share."""

from typing import Any

import matplotlib.pyplot as plt
import xarray as xr
from matplotlib.axes import Axes

from bayes_sens._errors import InputError
from bayes_sens._results import findings
from bayes_sens._results.fit import Fit

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
COLOURS = {
    "ignorable": "#222222",
    "bounds": PALETTE[0],
    "posterior": PALETTE[1],
    "prior": PALETTE[2],
    "tipping": PALETTE[3],
}


def axes(ax: Axes | None, size: tuple[float, float] = (6.4, 4.2)) -> Axes:
    """Return the user's axes, or new ones of the given size."""
    if ax is None:
        ax = plt.subplots(figsize=size, layout="constrained")[1]
        ax.spines[["top", "right"]].set_visible(False)
    return ax


def plain(text: Any) -> str:
    """Stop matplotlib from reading a user's text as mathematics."""
    return str(text).replace("$", r"\$")


def figure_data(source: Any) -> xr.Dataset:
    """Return the numbers behind a family's own plots, from a problem or a fit."""
    is_fit = isinstance(source, Fit)
    data = source._finding(findings.figure_data) if is_fit else source._figure_data()
    if data is None:
        raise InputError("This plot belongs to another family of problems.")
    return data
