"""A prior stated as limits on a ratio, put on the scale of the parameter that it is given to."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.graph.traversal import graph_inputs

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor
from bayes_sens._core.errors import InputError
from bayes_sens._priors.pymc_internals import arguments


def marked(mean: ArrayLike, log_ratio: ArrayLike) -> Tensor:
    """Return a normal prior's mean, marked with the elements that are logs of ratios.

    A mark on the mean, unlike one on the distribution, survives truncating and mixing.
    """
    constant = pt.constant(mean)
    constant.tag.log_ratio = log_ratio
    return constant


def log_ratios(prior: Any) -> Array:
    """Say which elements of a prior are logs of ratios."""
    found = np.array(False)
    for x in graph_inputs([prior] if xp.is_symbolic(prior) else []):
        found = found | getattr(x.tag, "log_ratio", False)
    return found


def on_own_scale(label: str, dist: Tensor, allowed: tuple, log_ratio: ArrayLike = True) -> Tensor:
    """Return a prior as it is, unless it is on a log ratio and the parameter is not."""
    low, high = allowed
    suits = np.logical_and(log_ratio, np.isinf(low) & np.isinf(high))
    if not (log_ratios(dist) & ~suits).any():
        return dist
    if isinstance(dist.owner.op, pm.Normal) and np.all(low == 1) and np.isinf(high).all():
        return pm.LogNormal.dist(*arguments(dist))
    raise InputError(
        f"The prior on {label} comes from bs.prior.ratio, but this is not a log ratio. Give limits "
        "in its own units with bs.prior.between, and any allowable range as within=. For an odds "
        'ratio on a 0/1 outcome, build the problem with family="binomial".'
    )
