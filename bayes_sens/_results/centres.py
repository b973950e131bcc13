"""The centre of a posterior: its mean, unless the tails are too heavy to have one."""

from collections.abc import Iterable

import numpy as np

from bayes_sens._core.arrays import Array
from bayes_sens._core.terms import Estimand

MOST_SD_OVER_IQR = 10


def centres(draws: Array, estimands: Iterable[Estimand]) -> tuple[Array, Array]:
    """Return the centre of each column of draws, and whether it is the median.

    From n draws, the Monte Carlo error of the mean is SD / √n, and that of the median about
    IQR / √n. The mean gives way where it would need a hundred times the draws. Unlike a Pareto
    tail index, this also sees a tail that rounding has cut short.
    """
    lower, median, upper = np.quantile(draws, [0.25, 0.5, 0.75], axis=0)
    spread = upper - lower + 1e-12 * np.abs(median)  # A constant varies by rounding.
    unbounded = np.isinf([estimand.support for estimand in estimands]).any(1)
    with np.errstate(invalid="ignore", over="ignore"):
        heavy = unbounded & ~(draws.std(0) <= MOST_SD_OVER_IQR * spread)
        return np.where(heavy, median, draws.mean(0)), heavy
