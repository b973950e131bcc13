"""Baseline hazards. A person's hazard is the baseline's times their ``risk``."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor
from bayes_sens._core.errors import InputError, check_choice, check_size

FAMILIES = ("exponential", "weibull", "piecewise")
MOST_PIECES = 30
NEGLIGIBLE = 14.0  # The cumulative hazard past which nobody is left: a share under one in 1e6.
_ROOTS, _WEIGHTS = np.polynomial.legendre.leggauss(8)
NODES, LOG_WEIGHTS = ((_ROOTS + 1) / 2).tolist(), np.log(_WEIGHTS / 2).tolist()


class Baseline(ABC):
    """A family of hazard functions, whose parameters ``theta`` lie on a last axis."""

    variables: dict[str, list[str] | None]
    """Each variable's name, with the labels of its elements if it is a vector."""
    start: Array
    description: str
    cost: int
    """The weight of one row when draws are cut into chunks, as timing found best."""

    @abstractmethod
    def log_hazard(self, theta: Tensor, time: Array) -> Tensor:
        """Return the log hazard at each time."""

    @abstractmethod
    def cumulative(self, theta: Tensor, time: Array) -> Tensor:
        """Return the cumulative hazard at each time."""

    @abstractmethod
    def time_at(self, theta: Array, cumulative: Array) -> Array:
        """Invert ``cumulative``, for one set of parameters."""

    @abstractmethod
    def onward(
        self, theta: Tensor, risk: Tensor, start: Array, stop: Array, rough: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Return the chance of lasting from ``start`` to ``stop``, and the mean time lived.

        If ``rough``, six digits of the time lived will do.
        """

    @abstractmethod
    def derivatives(
        self, theta: Array, risk: Array, time: Array, event: Array
    ) -> tuple[Array, Array, Array]:
        """Differentiate in ``theta``: by row, the log and cumulative hazards; then twice in all."""


class Piecewise(Baseline):
    """A hazard that is constant between cuts. With no cuts it is the exponential."""

    def __init__(self, cuts: Array, time: Array, event: Array) -> None:
        self.cuts, self.edges = cuts, np.concatenate([[0], cuts, [np.inf]])
        labels = [f"{low:.10g} to {high:.10g}" for low, high in pairwise(self.edges)]
        self.variables = {"log_baseline": labels if len(cuts) else None}
        self.cost = 3
        shown = ", ".join(f"{cut:g}" for cut in cuts)
        self.description = f"piecewise constant, cut at {shown}" if shown else "exponential"
        self._labels = labels
        self.start = np.log(self.events(time[event]) / self.exposure(time).sum(1))

    def events(self, times: Array) -> Array:
        """Count the events in each piece, which must have some."""
        events = np.bincount(np.searchsorted(self.cuts, times), minlength=len(self._labels))
        if not events.all():
            raise InputError(
                f"There are no events from {self._labels[events.argmin()]}, so the hazard there "
                "cannot be fitted. Give fewer cuts."
            )
        return events

    def exposure(self, time: Array) -> Array:
        """Return the time spent in each piece, as (piece, person)."""
        return np.clip(time - self.edges[:-1, None], 0, np.diff(self.edges)[:, None])

    def log_hazard(self, theta: Tensor, time: Array) -> Tensor:
        return theta[..., np.searchsorted(self.cuts, time)]

    def cumulative(self, theta: Tensor, time: Array) -> Tensor:
        return xp.dot(xp.exp(theta), self.exposure(time))

    def time_at(self, theta: Array, cumulative: Array) -> Array:
        reached = self.cumulative(theta, self.edges[:-1])
        piece = np.searchsorted(reached, cumulative, side="right") - 1
        return self.edges[piece] + (cumulative - reached[piece]) * np.exp(-theta[piece])

    def onward(
        self, theta: Tensor, risk: Tensor, start: Array, stop: Array, rough: bool = False
    ) -> tuple[Tensor, Tensor]:
        spans = self.exposure(stop) - self.exposure(start)
        survival: Tensor = 1.0
        lived: Tensor = 0.0
        for piece in np.flatnonzero(spans.any(1)) if spans.any() else [0]:
            hazard = risk * xp.column(xp.exp(theta[..., piece]))
            lost = -survival * xp.expm1(hazard * -spans[piece])
            survival, lived = survival - lost, lived + lost / hazard
        return survival, lived

    def derivatives(
        self, theta: Array, risk: Array, time: Array, event: Array
    ) -> tuple[Array, Array, Array]:
        cumulative = (np.exp(theta)[:, None] * self.exposure(time)).T
        own_piece = np.eye(len(theta))[np.searchsorted(self.cuts, time)]
        return own_piece, cumulative, -np.diag(risk @ cumulative)


class Weibull(Baseline):
    """The cumulative hazard ``exp(log_baseline) * (time / reference) ** exp(log_shape)``."""

    description = "Weibull"
    cost = 1

    def __init__(self, time: Array, event: Array) -> None:
        self.variables = {"log_baseline": None, "log_shape": None}
        seen = np.log(time[event])
        shape = np.clip(np.pi / np.sqrt(6) / max(seen.std(), 1e-9), 0.2, 5.0)
        # Measured from here, the two parameters' estimates are nearly uncorrelated.
        self.reference = float(np.exp(seen.mean() + 1 / shape))
        total = ((time / self.reference) ** shape).sum()
        self.start = np.log([len(seen) / total, shape])

    def log_time(self, time: Array) -> Array:
        """Return the log of each time over the reference."""
        return np.log(np.maximum(time / self.reference, 1e-300))

    def _log_cumulative(self, theta: Tensor, time: Array) -> Tensor:
        return xp.column(theta[..., 0]) + xp.column(xp.exp(theta[..., 1])) * self.log_time(time)

    def log_hazard(self, theta: Tensor, time: Array) -> Tensor:
        return self._log_cumulative(theta, time) + xp.column(theta[..., 1]) - np.log(time)

    def cumulative(self, theta: Tensor, time: Array) -> Tensor:
        return xp.exp(self._log_cumulative(theta, time))

    def time_at(self, theta: Array, cumulative: Array) -> Array:
        return self.reference * (cumulative * np.exp(-theta[0])) ** np.exp(-theta[1])

    def onward(
        self, theta: Tensor, risk: Tensor, start: Array, stop: Array, rough: bool = False
    ) -> tuple[Tensor, Tensor]:
        # The closed form, a difference of incomplete gamma functions, is slow and overflows.
        # Gauss-Legendre in the root of time, stopped where nobody is left, does neither.
        power, span = xp.column(2 * xp.exp(theta[..., 1])), np.log(stop / start) / 2
        spent = xp.maximum(risk * self.cumulative(theta, start), 1e-290)
        gathered = spent * xp.expm1(xp.minimum(power * span, 600.0))

        def stopped(spent: Tensor, power: Tensor, span: Tensor) -> Tensor:
            return _area(spent, power, xp.minimum(span, xp.log1p(NEGLIGIBLE / spent) / power))

        usual = _area(*(xp.single(x) if rough else x for x in (spent, power, span)))
        rare = (gathered > NEGLIGIBLE) | (spent < 1e-30) | (spent > 1e30)
        area = xp.patched(usual, rare, stopped, spent, power, span)
        return xp.exp(-gathered), area * (2 * start)

    def derivatives(
        self, theta: Array, risk: Array, time: Array, event: Array
    ) -> tuple[Array, Array, Array]:
        stretch = np.exp(theta[1]) * self.log_time(time)
        cumulative, ones = np.exp(theta[0] + stretch), np.ones(len(time))
        expected = risk * cumulative
        mixed = expected @ stretch
        shape = (expected * stretch) @ stretch + mixed - event @ stretch
        hessian = -np.array([[expected.sum(), mixed], [mixed, shape]])
        return (
            np.array([ones, 1 + stretch]).T,
            np.array([cumulative, cumulative * stretch]).T,
            hessian,
        )


def _area(spent: Tensor, power: Tensor, span: Tensor) -> Tensor:
    """Integrate ``u * exp(spent * (1 - u ** power))`` from one to ``exp(span)``."""
    width, area = xp.expm1(span), 0.0
    for node, log_weight in zip(NODES, LOG_WEIGHTS, strict=True):
        log_u = xp.log1p(width * node)
        area = area + xp.exp(log_u + log_weight - spent * xp.expm1(log_u * power))
    return area * width


def choose_baseline(
    family: str, cuts: Sequence[float] | None, time: Array, event: Array
) -> Baseline:
    """Return the baseline that the user's arguments name."""
    check_choice("family", family, FAMILIES)
    if family == "piecewise":
        chosen = _default_cuts(time[event]) if cuts is None else _read_cuts(cuts)
        return Piecewise(chosen, time, event)
    if cuts is not None:
        raise InputError(f'cuts applies to family="piecewise", not to {family!r}.')
    return Weibull(time, event) if family == "weibull" else Piecewise(np.zeros(0), time, event)


def _default_cuts(times: Array) -> Array:
    """Share the events evenly among pieces whose number grows as their cube root."""
    pieces = int(np.clip(np.round(np.cbrt(len(times))), 2, 6))
    cuts = np.unique(np.quantile(times, np.arange(1, pieces) / pieces, method="lower"))
    return cuts[cuts < times.max()]


def _read_cuts(cuts: Any) -> Array:
    try:
        values = np.array(cuts, dtype=float, ndmin=1)
    except (TypeError, ValueError):
        values = np.array([np.nan])
    if values.ndim > 1 or not (np.isfinite(values) & (np.diff(values, prepend=0) > 0)).all():
        raise InputError(f"cuts is {cuts!r}. Give increasing times above zero, such as [90, 180].")
    check_size("pieces", len(values) + 1, MOST_PIECES, "Give fewer cuts.")
    return values
