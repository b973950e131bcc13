"""Baseline hazards. A person's hazard is the baseline's times their ``risk``."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor
from bayes_sens._core.errors import InputError, check_size
from bayes_sens._families.censoring.followup import FollowUp

MOST_PIECES = 30
NEGLIGIBLE = 14.0  # The cumulative hazard past which nobody is left: a share under one in 1e6.
_ROOTS, _WEIGHTS = np.polynomial.legendre.leggauss(8)
NODES = ((_ROOTS + 1) / 2).tolist()
LOG_WEIGHTS = np.log(_WEIGHTS / 2).tolist()


class Baseline(ABC):
    """A family of hazard functions, whose parameters ``theta`` lie on a last axis."""

    variables: dict[str, list[str] | None]
    """Each variable's name, with the labels of its elements if it is a vector."""
    start: Array
    description: str
    earliest = 0.0
    """The time given to an event at zero, if the hazard there is zero or infinite."""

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
    def onward(self, theta: Array, risk: Array, start: Array, stop: Array) -> tuple[Array, Array]:
        """Return the chance of lasting from ``start`` to ``stop``, and the mean time lived."""

    @abstractmethod
    def derivatives(
        self, theta: Array, risk: Array, time: Array, event: Array
    ) -> tuple[Array, Array, Array]:
        """Differentiate in ``theta``: by row, the log and cumulative hazards; then twice in all.

        For that total, ``risk`` and ``event`` carry the rows' weights.
        """


class Piecewise(Baseline):
    """A hazard that is constant between cuts. With no cuts it is the exponential."""

    def __init__(self, cuts: Array, data: FollowUp) -> None:
        self.cuts = cuts
        self.edges = np.concatenate([[0], cuts, [np.inf]])
        labels = [f"{low:.10g} to {high:.10g}" for low, high in pairwise(self.edges)]
        self.variables = {"log_baseline": labels if len(cuts) else None}
        shown = ", ".join(f"{cut:g}" for cut in cuts)
        self.description = f"piecewise constant, cut at {shown}" if shown else "exponential"
        events = np.bincount(
            np.searchsorted(cuts, data.time), data.weights * data.event, len(labels)
        )
        if not events.all():
            raise InputError(
                f"There are no events from {labels[events.argmin()]}, so the hazard there cannot "
                "be fitted. Give fewer cuts."
            )
        self.start = np.log(events / (self.exposure(data.time) @ data.weights))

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

    def onward(self, theta: Array, risk: Array, start: Array, stop: Array) -> tuple[Array, Array]:
        spans = self.exposure(stop) - self.exposure(start)
        survival: Tensor = 1.0
        lived: Tensor = 0.0
        for piece in np.flatnonzero(spans.any(1)) if spans.any() else [0]:
            hazard = risk * xp.column(xp.exp(theta[..., piece]))
            lost = -survival * xp.expm1(hazard * -spans[piece])
            survival = survival - lost
            lived = lived + lost / hazard
        return survival, lived

    def derivatives(
        self, theta: Array, risk: Array, time: Array, event: Array
    ) -> tuple[Array, Array, Array]:
        cumulative = np.exp(theta)[:, None] * self.exposure(time)
        own_piece = np.arange(len(theta))[:, None] == np.searchsorted(self.cuts, time)
        return own_piece, cumulative, -np.diag(cumulative @ risk)


class Weibull(Baseline):
    """The cumulative hazard ``exp(log_baseline) * (time / reference) ** exp(log_shape)``."""

    description = "Weibull"

    def __init__(self, data: FollowUp) -> None:
        self.variables = {"log_baseline": None, "log_shape": None}
        self.earliest = data.time[data.time > 0].min() / 2
        time = np.maximum(data.time, self.earliest * data.event)
        events = data.weights[data.event]
        seen = np.log(time[data.event])
        mean = np.average(seen, weights=events)
        spread = np.sqrt(np.average((seen - mean) ** 2, weights=events))
        shape = np.clip(np.pi / np.sqrt(6) / max(spread, 1e-9), 0.2, 5.0)
        # Measured from here, the two parameters' estimates are nearly uncorrelated.
        self.reference = float(np.exp(mean + 1 / shape))
        total = data.weights @ (time / self.reference) ** shape
        self.start = np.log([events.sum() / total, shape])

    def log_time(self, time: Array) -> Array:
        """Return the log of each time over the reference."""
        return np.log(np.maximum(time / self.reference, 1e-300))

    def _log_cumulative(self, theta: Tensor, time: Array) -> Tensor:
        return xp.column(theta[..., 0]) + xp.column(xp.exp(theta[..., 1])) * self.log_time(time)

    def log_hazard(self, theta: Tensor, time: Array) -> Tensor:
        log_time = self.log_time(time) + np.log(self.reference)
        return self._log_cumulative(theta, time) + xp.column(theta[..., 1]) - log_time

    def cumulative(self, theta: Tensor, time: Array) -> Tensor:
        return xp.exp(self._log_cumulative(theta, time))

    def time_at(self, theta: Array, cumulative: Array) -> Array:
        return self.reference * (cumulative * np.exp(-theta[0])) ** np.exp(-theta[1])

    def onward(self, theta: Array, risk: Array, start: Array, stop: Array) -> tuple[Array, Array]:
        # The closed form, a difference of incomplete gamma functions, is slow and overflows.
        # Gauss-Legendre in the root of time, stopped where nobody is left, does neither.
        start = np.maximum(start, 1e-12 * stop)
        power = xp.column(2 * xp.exp(theta[..., 1]))
        span = np.log(stop / start) / 2
        spent = xp.maximum(risk * self.cumulative(theta, start), 1e-290)
        gathered = spent * xp.expm1(xp.minimum(power * span, 600.0))

        def stopped(spent: Tensor, power: Tensor, span: Tensor) -> Tensor:
            return _area(spent, power, xp.minimum(span, xp.log1p(NEGLIGIBLE / spent) / power))

        usual = _area(spent, power, span)
        rare = (gathered > NEGLIGIBLE) | (spent < 1e-30) | (spent > 1e30)
        area = xp.patched(usual, rare, stopped, spent, power, span)
        return xp.exp(-gathered), area * (2 * start)

    def derivatives(
        self, theta: Array, risk: Array, time: Array, event: Array
    ) -> tuple[Array, Array, Array]:
        stretch = np.exp(theta[1]) * self.log_time(time)
        cumulative = np.exp(theta[0] + stretch)
        expected = risk * cumulative
        mixed = expected @ stretch
        shape = (expected * stretch) @ stretch + mixed - event @ stretch
        hessian = -np.array([[expected.sum(), mixed], [mixed, shape]])
        of_log_hazard = np.array([np.ones(len(time)), 1 + stretch])
        return of_log_hazard, np.array([cumulative, cumulative * stretch]), hessian


def _area(spent: Tensor, power: Tensor, span: Tensor) -> Tensor:
    """Integrate ``u * exp(spent * (1 - u ** power))`` from one to ``exp(span)``."""
    width = xp.expm1(span)
    area = 0.0
    for node, log_weight in zip(NODES, LOG_WEIGHTS, strict=True):
        log_u = xp.log1p(width * node)
        area = area + xp.exp(log_u + log_weight - spent * xp.expm1(log_u * power))
    return area * width


def choose_baseline(family: str, cuts: Sequence[float] | None, data: FollowUp) -> Baseline:
    """Return the baseline that the user's arguments name."""
    if family == "piecewise":
        return Piecewise(_default_cuts(data) if cuts is None else _read_cuts(cuts), data)
    return Weibull(data) if family == "weibull" else Piecewise(np.zeros(0), data)


def _default_cuts(data: FollowUp) -> Array:
    """Share the events evenly among pieces whose number grows as their cube root."""
    order = np.argsort(data.time[data.event])
    times = data.time[data.event][order]
    counted = np.cumsum(data.sampling.counts[data.event][order])
    pieces = int(np.clip(np.round(np.cbrt(counted[-1])), 2, 6))
    places = np.floor((counted[-1] - 1) * (np.arange(1, pieces) / pieces))
    cuts = np.unique(times[np.searchsorted(counted, places, "right")])
    return cuts[(cuts > 0) & (cuts < times[-1])]


def _read_cuts(cuts: Any) -> Array:
    try:
        values = np.array(cuts, dtype=float, ndmin=1)
    except TypeError, ValueError:
        values = np.array([np.nan])
    if values.ndim > 1 or not (np.isfinite(values) & (np.diff(values, prepend=0) > 0)).all():
        raise InputError(f"cuts is {cuts!r}. Give increasing times above zero, such as [90, 180].")
    check_size("pieces", len(values) + 1, MOST_PIECES, "Give fewer cuts.")
    return values
