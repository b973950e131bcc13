"""Each person's follow-up."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from bayes_sens._core.arrays import Array
from bayes_sens._estimation.sampling import Sampling

EVENT = 0
COMPETING = 1
CENSORED = 2
"""The ways in which follow-up ends, in the order in which they happen at a tied time."""


@dataclass(frozen=True)
class FollowUp:
    """The time for which each person was watched, and how it ended."""

    label: str
    time: Array
    entry: Array
    """Minus infinity for those watched from the start."""
    ending: Array
    dropout: Array
    arm: Array
    strata: Array
    covariates: Array
    """Those of the hazard model, the arms among them: (term, row)."""
    names: list[str]
    contrasts: Array
    """Maps their coefficients to each later arm's log hazard ratio against the first."""
    by: str
    levels: list[Any]
    """The arms' names; empty without ``by``."""
    horizon: float
    sampling: Sampling
    has_competing: bool

    @property
    def weights(self) -> Array:
        """Each row's weight in a total."""
        return self.sampling.weights

    @cached_property
    def event(self) -> Array:
        """Marks those who had the event of interest."""
        return self.ending == EVENT

    @cached_property
    def unfinished(self) -> Array:
        """Marks those censored before the horizon, whose outcome there is unknown."""
        return (self.ending == CENSORED) & (self.time < self.horizon) & (self.weights > 0)

    @cached_property
    def members(self) -> list[Array]:
        """The rows of each arm that carry any weight."""
        arms = range(max(1, len(self.levels)))
        return [np.flatnonzero((self.arm == arm) & (self.weights > 0)) for arm in arms]

    @cached_property
    def ranks(self) -> tuple[Array, Array]:
        """The distinct times, and each row's place among them."""
        return np.unique(self.time, return_inverse=True)

    def count(self, marked: Array) -> Array:
        """Count some people in each arm."""
        counts = self.sampling.counts * (marked & (self.weights > 0))
        return np.bincount(self.arm, counts, len(self.members))

    def rounded(self, most: int) -> Self:
        """Gather the events at about ``most`` times, evenly spaced in the cumulative hazard."""
        ended = self.ending != CENSORED
        if np.count_nonzero(ended) <= most:
            return self
        times, rank = self.ranks
        events = np.bincount(rank, self.weights * ended)
        entered = np.bincount(np.searchsorted(times, self.entry, "right"), self.weights, len(times))
        leaving = np.bincount(rank, self.weights)
        at_risk = np.cumsum(entered[: len(times)] - leaving) + leaving
        hazard = np.cumsum(events / np.maximum(at_risk, 1e-9))
        bins = np.ceil(hazard * most / hazard[-1]).astype(int) + (times > self.horizon)
        first = times[np.searchsorted(bins, bins)]
        delay = np.bincount(bins, events * (times - first)) / (np.bincount(bins, events) + 1e-300)
        last = times[np.searchsorted(bins, bins, "right") - 1]
        time = np.where(ended, np.minimum(first + delay[bins], last)[rank], self.time)
        return replace(self, time=time, entry=np.minimum(self.entry, np.nextafter(time, -1)))

    def with_lifetimes(self, lifetimes: Array) -> Self:
        """Return what would have been seen of other event times."""
        end, ending, dropout = self._without_events
        event = lifetimes <= end
        time = np.minimum(lifetimes, end)
        ending = np.where(event, EVENT, ending)
        return replace(self, time=time, ending=ending, dropout=dropout & ~event)

    @cached_property
    def _without_events(self) -> tuple[Array, Array, Array]:
        """When and how each person's follow-up would have ended without the event.

        One who had it takes after someone who left later in the same arm, in the proportions of
        the reverse Kaplan-Meier estimate.
        """
        donors = np.arange(len(self.time))
        for rows in self.members:
            rows = rows[np.lexsort((self.dropout[rows], self.ending[rows], self.time[rows]))]
            event = self.event[rows]
            weights = self.weights[rows]
            watched = np.cumprod(1 - ~event * weights / np.cumsum(weights[::-1])[::-1])
            evenly = (0.5 + np.arange(event.sum()) * (np.sqrt(5) - 1) / 2) % 1
            later = np.searchsorted(-watched, -watched[event] * evenly)
            donors[rows[event]] = np.append(rows, -1)[later]
        return (
            np.append(self.time, self.time.max())[donors],
            np.append(self.ending, CENSORED)[donors],
            np.append(self.dropout, False)[donors],
        )


def drawn_from(copies: list[FollowUp], rng: np.random.Generator, count: int) -> FollowUp:
    """Return independent people drawn, with replacement, from some versions of the same rows."""
    first = copies[0]
    shares = np.tile(first.sampling.shares, len(copies)) / len(copies)
    rows = rng.choice(len(shares), size=count, p=shares)
    columns: dict[str, Any] = {
        name: np.concatenate([getattr(own, name) for own in copies], axis=-1)[..., rows]
        for name in ("time", "entry", "ending", "dropout", "arm", "strata", "covariates")
    }
    sampling = Sampling(np.ones(count), classical=first.sampling.classical)
    return replace(first, sampling=sampling, **columns)
