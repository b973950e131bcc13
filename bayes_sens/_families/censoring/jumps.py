"""A baseline hazard that jumps at the observed event times, in NumPy and PyTensor alike."""

from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor
from bayes_sens._families.censoring.completion import CERTAIN
from bayes_sens._families.censoring.cox import Cox
from bayes_sens._families.censoring.followup import CENSORED, COMPETING, EVENT, FollowUp
from bayes_sens._families.censoring.partial import CoxFit
from bayes_sens._families.censoring.risk_sets import RiskSets

GREATEST = 1e6  # A greater jump would swamp the rest of a running total.


class Jumps:
    """The steps of one cause in a Cox fit, by stratum and then by time.

    Attributes
    ----------
    start, stop : array (row,)
        A row is at risk from the step ``start`` up to, but not at, ``stop``.
    sizes : array (step,)
        The jumps of the cumulative hazard that give the product-limit estimate.
    """

    def __init__(self, fit: CoxFit, strata: Array) -> None:
        self.fit = fit
        sets = fit.sets
        own = sets.ending == fit.cause
        before = np.append(0, np.cumsum(own))
        self._end = np.searchsorted(sets.stratum[own], strata, "right")
        self.start = np.where(sets.first < 0, self._end, before[sets.first])
        self.stop = np.where(sets.following < 0, self._end, before[sets.following])
        self._time = np.append(sets.time[own], np.inf)
        self._had = fit.data.ending == fit.cause
        # Each step is given the mean risk of those whose events were last counted by then.
        weights = fit.data.weights * self._had
        totals = [np.bincount(self.stop, weights * r, len(self._time)) for r in (fit.risk, 1)]
        last = np.flatnonzero(totals[1])
        ties = last[np.searchsorted(last, np.arange(own.sum()), "right")]
        risk = totals[0][ties] / totals[1][ties]
        chances = np.minimum(fit.hazard[own] * risk, CERTAIN)
        self.sizes = np.minimum(-np.log1p(-chances) / risk, GREATEST)

    def log_density(self, rows: Array, sizes: Tensor, risk: Tensor) -> Tensor:
        """Return the log chance of what was seen of this cause in some rows."""
        had = self._had[rows]
        total = _running(sizes)
        survived = total[self.stop[rows] - had] - total[self.start[rows]]
        at_event = xp.log(-xp.expm1(-risk * sizes[self.stop[rows] - 1]))
        return had * at_event - risk * survived

    def next_event(self, first: Array, rows: Array, sizes: Tensor, needed: Tensor) -> Tensor:
        """Return when the baseline, from some steps on, adds up to ``needed``; if never, inf."""
        total = _running(sizes)
        step = total.searchsorted(total[first] + needed, side="right") - 1
        times: Tensor = pt.as_tensor(self._time) if xp.is_symbolic(step) else self._time
        return xp.where(step < self._end[rows], times[step], np.inf)


def _running(sizes: Tensor) -> Tensor:
    return xp.concatenate([np.zeros(1), sizes.cumsum(-1)])


def fitted_jumps(model: Cox, data: FollowUp, prior_sd: float | None = None) -> list[Jumps]:
    """Fit each cause with a baseline for each arm and stratum.

    With a normal prior on the whitened coefficients, there is one step for each distinct time.
    """
    covariates = model._within_arms or model._covariates
    sets = RiskSets(data, model._cells, 1e-9 if prior_sd else 2 * len(data.time))
    penalty = np.eye(len(covariates.kept)) / prior_sd**2 if prior_sd else None
    causes = [cause for cause in (EVENT, COMPETING) if (data.ending == cause).any()]
    fits = (CoxFit(data, sets, covariates, penalty=penalty, cause=cause) for cause in causes)
    return [Jumps(fit, model._cells) for fit in fits]


def first_ending(times: Sequence[Tensor], horizon: float) -> tuple[Tensor, Tensor]:
    """Return when and how follow-up to the horizon ends, given the time of each cause."""
    first = xp.minimum(times[0], times[-1])
    ending = xp.where(first > horizon, CENSORED, xp.where(times[0] > first, COMPETING, EVENT))
    return xp.minimum(first, horizon), ending
