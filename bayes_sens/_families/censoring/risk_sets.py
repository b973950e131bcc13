"""Sums over risk sets, in time linear in the rows.

Efron's method for ties is Breslow's on sub-steps. The ``d`` events at one time become steps
``l = 0, ..., d - 1``, in which each of them has ``1 / d`` of an event and ``1 - l / d`` of a place
in the risk set. Steps are ordered by stratum, then by time.
"""

from typing import Any

import numpy as np
from scipy import linalg

from bayes_sens._core.arrays import Array
from bayes_sens._families.censoring.followup import CENSORED, FollowUp


class Recurrence:
    """Solves ``x[s + 1] = b[s + 1] + carry[s] x[s]``, a bidiagonal system, for many ``b``."""

    def __init__(self, carry: Array) -> None:
        self._band = np.ones((2, carry.size), order="F")
        self._band[1] = -carry.ravel()

    def __call__(self, b: Array, backward: bool = False) -> Array:
        """Solve it or, going ``backward``, ``x[s] = b[s] + carry[s] x[s + 1]``."""
        if not b.size:
            return b
        columns = b.reshape(-1, self._band.shape[1]).T
        solve: Any = linalg.get_lapack_funcs("tbtrs")
        solved = solve(self._band, columns, "L", "T" if backward else "N", "U")[0]
        return solved.T.reshape(b.shape)


def totals_by(labels: Array, values: Array, count: int) -> Array:
    """Add up, in each row of a matrix, the entries that share a label."""
    return np.array([np.bincount(labels, row, count) for row in values], dtype=float)


class RiskSets:
    """Linear maps between arrays over the rows and arrays over the steps, on the last axis.

    Ties are split less finely than Efron's method asks if that would take over ``most`` steps.

    Attributes
    ----------
    time, ending, stratum, events : array (step,)
        ``events`` is the weight of the events at each step.
    first, following : array (row,)
        The first step after each row's entry, and after its follow-up; -1 if there is none.
    """

    def __init__(self, data: FollowUp, strata: Array, most: float) -> None:
        times, rank = data.ranks
        span = 3 * len(times)
        keys, key = np.unique(strata * span + 3 * rank + data.ending, return_inverse=True)
        tied = keys % 3 != CENSORED
        counts = np.bincount(key, data.sampling.counts)[tied]
        self._parts = np.ceil(counts * min(1, most / counts.sum())).astype(int)
        self._tie = np.repeat(np.arange(len(counts)), self._parts)
        self._tie_starts = np.cumsum(self._parts) - self._parts
        steps = keys[tied][self._tie]
        self.time = times[steps % span // 3]
        self.ending = steps % 3
        self.stratum = steps // span
        self._running = Recurrence(1.0 * (np.diff(self.stratum, append=-1) == 0))
        self._width = len(counts) + len(steps) + 1
        padded = np.append(self.stratum, -1)

        def neighbours(passed: Array) -> tuple[Array, Array]:
            """Return the slot of the last step passed, and the next step, within the stratum."""
            slot = np.where(padded[passed - 1] == strata, len(counts) + passed - 1, self._width - 1)
            return slot, np.where(padded[passed] == strata, passed, -1)

        # Each row has one slot: its tie, or else its last step at risk, or else a spare one.
        last, self.following = neighbours(np.searchsorted(steps, keys, "right")[key])
        self._slot = np.where(tied[key], np.cumsum(tied)[key] - 1, last)
        entry = strata * span + 3 * np.searchsorted(times, data.entry, "right")
        missed, self.first = neighbours(np.searchsorted(steps, entry))
        self._missed = missed if np.isfinite(data.entry).any() else None
        self.events = (np.bincount(key, data.weights)[tied] / self._parts)[self._tie]

    def at_risk(self, values: Array) -> Array:
        """Return ``sum over rows of Y[row, step] * values[row]``, where Y marks those at risk."""
        totals = totals_by(self._slot, values, self._width)
        if self._missed is not None:
            totals -= totals_by(self._missed, values, self._width)
        ties = len(self._parts)
        leaving = (totals[:, :ties] / self._parts).take(self._tie, axis=1) + totals[:, ties:-1]
        return self._running(leaving, backward=True)

    def while_at_risk(self, values: Array) -> Array:
        """Return ``sum over steps of Y[row, step] * values[step]``."""
        running = self._running(values)
        slots = np.concatenate([self._tie_means(running), running, 0 * values[:, :1]], axis=1)
        totals = slots.take(self._slot, axis=1)
        return totals if self._missed is None else totals - slots.take(self._missed, axis=1)

    def at_event(self, values: Array) -> Array:
        """Return the mean of the values at each row's own event, or zero if it has none."""
        slots = np.zeros((len(values), self._width))
        slots[:, : len(self._parts)] = self._tie_means(values)
        return slots.take(self._slot, axis=1)

    def _tie_means(self, values: Array) -> Array:
        return np.add.reduceat(values, self._tie_starts, axis=1) / self._parts


class ProductLimit:
    """Aalen and Johansen's estimator, for people who are all followed to the last of some times."""

    def __init__(self, time: Array, entry: Array, weights: Array) -> None:
        self._order = np.argsort(time, kind="stable")
        self._first = np.searchsorted(time[self._order], entry, "right")
        self._entered = np.cumsum(np.bincount(self._first, weights, len(time) + 1))[:-1]

    def _steps(self, events: Array) -> tuple[Array, Array]:
        """Return in order of time the hazard, and the share of the population in one event."""
        events = events[self._order]
        at_risk = np.maximum(self._entered - np.cumsum(events) + events, 1e-9)
        hazard = np.minimum(events / at_risk, 1)
        return hazard, np.cumprod(np.append(1, 1 - hazard))[:-1] / at_risk

    def chances(self, events: Array) -> Array:
        """Return the chance of an event at each step, from the weight of events there."""
        worth = np.empty(len(events))
        worth[self._order] = self._steps(events)[1]
        return worth * events

    def slopes(self, events: Array, payoffs: Array) -> tuple[Array, Array]:
        """Differentiate ``payoffs @ chances`` in each step's events, and in each row's entry."""
        hazard, worth = self._steps(events)
        payoffs = payoffs[:, self._order]
        spare = np.zeros((len(payoffs), 1))
        onward = np.hstack([Recurrence(1 - hazard)(payoffs * hazard, backward=True), spare])
        gain = worth * (payoffs - onward[:, 1:])
        diluted = np.cumsum(np.hstack([gain * hazard, spare])[:, ::-1], axis=1)[:, ::-1]
        by_step = np.empty(payoffs.shape)
        by_step[:, self._order] = gain + diluted[:, 1:]
        return by_step, -diluted.take(self._first, axis=1)
