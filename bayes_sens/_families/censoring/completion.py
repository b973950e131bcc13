"""The expected futures of the censored under a Cox model, with no imputations.

Someone of relative hazard ``r`` gets through a step whose baseline hazard is ``h`` with chance

    keep = (1 - min(r h, 1)) ** exp(eta).

If they are still there, the step adds ``1 - keep`` events and ``min(1, 1 / (r h))`` of exposure. At
eta = 0 that is an event rate of ``r h``, so Cox's and Kaplan and Meier's estimates do not move.

People of one risk share one recurrence over the steps. Where risks are many, each person is
spread over a few nodes of a lattice in ``log r``, so that the cost stays linear in the rows.
"""

from collections.abc import Sequence
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from bayes_sens._core.arrays import Array
from bayes_sens._families.censoring.followup import EVENT
from bayes_sens._families.censoring.risk_sets import Recurrence, totals_by

if TYPE_CHECKING:
    from bayes_sens._families.censoring.partial import CoxFit

CERTAIN = 1 - 1e-9  # The greatest chance of an event in one step.
FEW_RISKS = 24  # So many are followed one by one.
SPACING = 0.4  # Of the lattice. One person's chances are then interpolated to within 1e-4.
STENCIL = np.arange(-2, 4)
LAGRANGE = np.linalg.inv(np.vander(STENCIL)).T


def _nodes(logs: Array, groups: Array) -> tuple[Array, Array, Array, Array]:
    """Return the nodes' log risks (cause, node) and groups, and each row's nodes and loadings."""
    keys = groups + np.exp(-np.arange(len(logs))) @ logs * (1 / 256)
    _, first, own = np.unique(keys, return_index=True, return_inverse=True)
    if len(first) <= FEW_RISKS:
        return logs[:, first], groups[first], own[None], np.ones((1, len(own)))
    below = np.floor(logs / SPACING)
    origin = below.min(1, keepdims=True).astype(int) + STENCIL[0]
    shape = (groups.max() + 1, *(np.ptp(below, axis=1).astype(int) + len(STENCIL)))
    cells = groups[None]
    loadings = np.ones(cells.shape)
    for cause, place in enumerate(below.astype(int) - origin):
        shares = LAGRANGE @ np.vander(logs[cause] / SPACING - below[cause], len(STENCIL)).T
        cells = cells[:, None] * shape[1 + cause] + place + STENCIL[:, None]
        cells = cells.reshape(-1, len(groups))
        loadings = (loadings[:, None] * shares).reshape(cells.shape)
    used = np.bincount(cells.ravel()) > 0
    group, *places = np.unravel_index(np.flatnonzero(used), shape)
    return (places + origin) * SPACING, group, (np.cumsum(used) - 1)[cells], loadings


class Completion:
    """Some censored rows, to be followed over some steps under a fit for each kind of event.

    Each row's group says which element of eta applies to it.
    """

    def __init__(self, fits: Sequence[CoxFit], marked: Array, groups: Array, steps: Array) -> None:
        self.fits = fits
        self.steps = steps
        sets = fits[0].sets
        places = np.full(len(sets.time) + 1, -1)
        places[steps] = np.arange(len(steps))
        rows = np.flatnonzero(marked)
        self.rows = rows = rows[places[sets.following[rows]] >= 0]
        self.weights = fits[0].data.weights[rows]
        logs = np.log([fit.risk[rows] for fit in fits])
        logs, self.groups, nodes, self._loadings = _nodes(logs, groups[rows])
        self._cells = nodes * len(steps) + places[sets.following[rows]]
        self.ending = sets.ending[steps]
        self.continues = np.diff(sets.stratum[steps], append=-1) == 0
        risks = np.exp(logs).T.take(self.ending, axis=1)
        chances = risks * sum(fit.hazard[steps] for fit in fits)
        self.sure = chances >= CERTAIN
        self.log_keep = np.log1p(-np.minimum(chances, CERTAIN))
        self.odds = np.where(self.sure, 0, np.expm1(-self.log_keep))
        self.exposure = risks / np.maximum(chances, 1)
        """Times the relative hazard."""

    def arrivals(self, values: Array) -> Array:
        """Spread the rows' weighted values over (node, step), at the step after censoring."""
        spread = (values * self.weights)[..., None, :] * self._loadings
        flat = spread.reshape(prod(values.shape[:-1]), self._cells.size)
        totals = totals_by(self._cells.ravel(), flat, self.odds.size)
        return totals.reshape(*values.shape[:-1], *self.odds.shape)

    def by_row(self, values: Array) -> Array:
        """Read values over (node, step) at each row's step after censoring."""
        flat = values.reshape(*values.shape[:-2], self.odds.size)
        return np.einsum("...ki,ki->...i", flat.take(self._cells, axis=-1), self._loadings)


class Futures:
    """A `Completion` at one value of eta, which acts on the event of interest alone."""

    def __init__(self, completion: Completion, eta: Array) -> None:
        self.completion = completion
        self._power = np.exp(eta[completion.groups, None]) ** (completion.ending == EVENT)
        self.lost = -np.expm1(self._power * completion.log_keep)
        self.carry = Recurrence((1 - self.lost) * completion.continues)

    def present(self, values: Array) -> Array:
        """Return the total of the rows' values among those still there: (..., node, step)."""
        return self.carry(self.completion.arrivals(values))

    def expected(self, payoffs: Array) -> Array:
        """Return each row's expected total of payoffs (..., node, step) for being there."""
        return self.completion.by_row(self.carry(payoffs, backward=True))

    @cached_property
    def events(self) -> Array:
        """The expected weight of events at each step."""
        return (self.present(np.ones(len(self.completion.rows))) * self.lost).sum(0)

    @cached_property
    def event_chances(self) -> Array:
        """Each row's chance of the event of interest."""
        return self.expected(self.lost * (self.completion.ending == EVENT))

    def influence(self, values: Array, per_event: Array, per_exposure: Array | None) -> Array:
        """Return every row's influence, in person and through the fits, on some expected totals.

        Each adds up terms of the form ``values[row] * (per_event[step] * events + per_exposure
        [step] * exposure)``. All three have the axes (term, total, row or step).
        """
        completion = self.completion
        per_event = per_event[..., None, :]
        exposed = 0 if per_exposure is None else per_exposure[..., None, :] * completion.exposure
        onward = self.carry(per_event * self.lost + exposed, backward=True)
        # The slope in the log hazard at one step, for someone who is there.
        slopes = per_event - np.roll(onward, -1, axis=-1) * completion.continues
        slopes *= self._power * completion.odds * (1 - self.lost)
        if completion.sure.any():
            slopes -= exposed * completion.sure
        by_step = (self.present(values) * slopes).sum((0, 2))
        influence = 0
        for fit in completion.fits:
            own = completion.ending == fit.cause
            by_risk = (values * self.expected(slopes * own)).sum(0) * completion.weights
            influence += fit.through(completion.steps, by_step * own, completion.rows, by_risk)
        influence = np.asarray(influence)
        influence[:, completion.rows] += (values * completion.by_row(onward)).sum(0)
        return influence
