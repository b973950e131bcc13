"""A prior stated as limits on a ratio, put on the scale of the parameter that it is given to."""

from typing import Any

import numpy as np
import pymc as pm

from bayes_sens._engine.arrays import Tensor
from bayes_sens._errors import InputError


def as_log_ratio(normal: Tensor) -> Tensor:
    """Mark a normal distribution as that of a ratio's log."""
    normal.tag.log_ratio = True
    return normal


def is_log_ratio(prior: Any) -> bool:
    """Say whether a prior is that of a ratio's log."""
    return hasattr(getattr(prior, "tag", None), "log_ratio")


def on_own_scale(label: str, dist: Tensor, allowed: tuple) -> Tensor:
    """Return a prior as it is, unless it is on a log ratio and the parameter is not."""
    low, high = allowed
    if not is_log_ratio(dist) or np.isinf([low, high]).all():
        return dist
    if not dist.ndim and np.all(low == 1) and np.isinf(high).all():
        return pm.LogNormal.dist(*dist.owner.op.dist_params(dist.owner))
    raise InputError(
        f"The prior on {label} comes from bs.prior.ratio, but this is not a log ratio. Use "
        "bs.prior.between, with the allowable range as within=."
    )
