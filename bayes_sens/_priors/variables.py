"""Free variables that keep between limits, and start and draw where all of PyMC's tools need."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor


class Whitening(Transform):
    """Lets NUTS move in standard errors from the estimate, whatever the data's units."""

    name = "whitened"

    def __init__(self, centre: Array, root: Array) -> None:
        self.centre = centre
        self.scalar = centre.ndim == 0
        self.root = np.linalg.qr(root.T, mode="r").T
        self.ndim_supp = centre.ndim

    def forward(self, value: Tensor, *inputs: Any) -> Tensor:
        if self.scalar:
            return (value - self.centre) / self.root.item()
        return (value - self.centre) @ np.linalg.inv(self.root).T

    def backward(self, value: Tensor, *inputs: Any) -> Tensor:
        return self.centre + (value * self.root.item() if self.scalar else value @ self.root.T)

    def log_jac_det(self, value: Tensor, *inputs: Any) -> Tensor:
        zero = pt.zeros_like(value if self.scalar else value[..., 0])
        return zero + np.log(np.abs(np.diag(self.root))).sum()


class Between(Transform):
    """The logit of the share of the way between two limits, or the log of the distance from one.

    The limits are the variable's last two arguments. Where only some are infinite, PyMC's own
    interval transform has a gradient of 0 × ∞ unless a rewrite happens to remove it.
    """

    name = "interval"

    def __init__(self, ndim_supp: int) -> None:
        self.ndim_supp = ndim_supp

    def forward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        low, high, has_low, has_high = _finite(*inputs[-2:])
        above = xp.log(xp.where(has_low, value - low, 1))
        below = xp.log(xp.where(has_high, high - value, 1))
        return xp.where(has_low | has_high, above - below, value)

    def backward(self, value: Tensor, *inputs: Tensor) -> Tensor:
        low, high, has_low, has_high = _finite(*inputs[-2:])
        between = xp.clip(low + (high - low) * xp.expit(value), low, high)
        distance = xp.exp(value * _direction(has_low, has_high))
        beyond = xp.where(has_low, low + distance, xp.where(has_high, high - distance, value))
        return xp.where(has_low & has_high, between, beyond)

    def log_jac_det(self, value: Tensor, *inputs: Tensor) -> Tensor:
        low, high, has_low, has_high = _finite(*inputs[-2:])
        width = xp.where(has_low & has_high, xp.maximum(high - low, 0), 1)
        between = xp.log(width) - xp.softplus(value) - xp.softplus(-value)
        each = xp.where(has_low & has_high, between, value * _direction(has_low, has_high))
        return each.sum(-1) if self.ndim_supp else each


def _finite(low: Tensor, high: Tensor) -> tuple[Tensor, ...]:
    """Return two limits with zero for an infinite one, and which of them are finite."""
    has_low = ~xp.as_array(pt.isinf(low))
    has_high = ~xp.as_array(pt.isinf(high))
    return xp.where(has_low, low, 0), xp.where(has_high, high, 0), has_low, has_high


def _direction(has_low: Tensor, has_high: Tensor) -> Tensor:
    """Return 1 with a lower limit only, -1 with an upper limit only, and otherwise 0."""
    return has_low.astype("int8") - has_high.astype("int8")


def central(draws: Sequence[Array]) -> int:
    """Find the row whose ranks in all the columns lie nearest the middle."""
    columns = np.hstack([x.reshape(len(x), -1) for x in draws])
    ranks = columns.argsort(0).argsort(0)
    return int(((ranks - len(ranks) / 2) ** 2).sum(1).argmin())


def declare_between(
    name: str,
    family: str,
    limits: tuple[Tensor, Tensor],
    *,
    logp: Callable[[Tensor], Tensor],
    draw: Callable[..., Array],
    start: Callable[[], Array],
    parents: Sequence[Tensor] = (),
    **options: Any,
) -> Tensor:
    """Add a scalar or a vector to the model in context, with no density outside its limits.

    ``draw(rng, count, *parents)`` makes prior draws. ``start()`` is where samplers begin: an
    ``initval`` would stop ``pm.do``, ``pm.observe`` and ``compute_log_prior``.
    """
    low, high = (pt.as_tensor(end) for end in limits)
    ndim = low.ndim

    def log_density(value: Tensor, *arguments: Tensor) -> Tensor:
        inside = (value >= arguments[-2]) & (value <= arguments[-1])
        return xp.where(inside.all(-1) if ndim else inside, logp(value), -np.inf)

    def random(*arguments: Array, rng: np.random.Generator, size: Any) -> Array:
        size = () if size is None else tuple(size)
        given = [np.reshape(x, np.shape(x)[len(size) :]) for x in arguments[:-2]]
        draws = draw(rng, prod(size), *given)
        return draws.reshape((*size, *draws.shape[1:]))

    def support_point(rv: Tensor, size: Any, *arguments: Tensor) -> Tensor:
        # The limits move with the jitter in the variables that set them.
        point = start()
        inside = (arguments[-2] < point) & (point < arguments[-1])
        return xp.where(inside, point, Between(ndim).backward(pt.zeros(point.shape), *arguments))

    unlimited = not xp.is_symbolic(limits) and np.isinf(limits).all()
    options.setdefault("default_transform", None if unlimited else Between(ndim))
    own = "(n)" if ndim else "()"
    axes = [f"(p{i})" if parent.ndim else "()" for i, parent in enumerate(parents)]
    return pm.CustomDist(
        name,
        *parents,
        low,
        high,
        logp=log_density,
        random=random,
        support_point=support_point,
        signature=f"{','.join([*axes, own, own])}->{own}",
        class_name=family,
        **options,
    )
