"""The estimands of completed follow-up, as PyTensor functions of each person's share."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor
from bayes_sens._families.censoring.cox import Cox
from bayes_sens._families.censoring.followup import CENSORED, EVENT
from bayes_sens._families.censoring.parametric import Parametric

NEWTON_STEPS = 4
LONGEST_STEP = 1.0  # In log hazard ratios for one SD of a covariate.

type Derivatives = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Maps whitened coefficients to the score and the information."""


@dataclass(frozen=True)
class Population:
    """People with their shares, none of whom is now censored before the horizon."""

    model: Cox | Parametric
    rows: Array
    shares: Tensor
    time: Tensor
    ending: Tensor

    def results(self, cumulative: Callable[[Tensor], Tensor] | None) -> list[Tensor]:
        """Return each arm's measures, the arms' amounts, and the log hazard ratios.

        ``cumulative`` is a parametric model's baseline.
        """
        data = self.model.data
        arms = [np.flatnonzero(data.arm[self.rows] == arm) for arm in range(len(data.members))]
        sizes = [self.shares[people].sum() for people in arms]
        lives = [self.shares[people] @ self.time[people] / data.horizon for people in arms]
        # The lifetimes already have eta in them, so nothing is left for it to scale.
        parts = [part for life, size in zip(lives, sizes, strict=True) for part in (life / size, 0)]
        ratios = self._log_ratios(cumulative) if len(data.contrasts) else np.zeros(0)
        return [*map(self._measures, arms), xp.stack([*sizes, *parts]), ratios]

    def _measures(self, people: Array) -> Tensor:
        data = self.model.data
        time = self.time[people]
        ended = (self.ending[people] < CENSORED) & (time <= data.horizon)
        shares = self.shares[people]
        if np.isfinite(entry := data.entry[self.rows[people]]).any():
            chances = _product_limit(xp.where(ended, time, np.inf), entry, shares) * ended
        else:
            chances = shares * ended / shares.sum()
        measures = [
            1 - chances.sum(),
            1 - chances @ (1 - xp.minimum(time / data.horizon, 1)),
            chances @ pt.eq(self.ending[people], EVENT),
        ]
        return xp.stack(measures[: len(self.model.measures)])

    def _log_ratios(self, cumulative: Callable[[Tensor], Tensor] | None) -> Tensor:
        """Fit the user's model again, with the dropouts alone followed to the horizon."""
        model = self.model
        data = model.data
        rows = self.rows
        followed = (data.dropout & data.unfinished)[rows]
        time = xp.where(followed, xp.minimum(self.time, data.horizon), data.time[rows])
        ending = xp.where(followed, self.ending, data.ending[rows])
        weights = self.shares * len(rows)
        x = model._covariates.white[:, rows].T
        if isinstance(model, Cox):
            start = model._fit.beta
            times = (time, data.entry[rows], ending, data.strata[rows])
            derivatives = _partial_likelihood(x, weights, *times, data.time.max())
            penalty = model._fit.penalty
        else:
            assert cumulative is not None
            start = np.append(0, model._point[model._split :])
            x = np.column_stack([np.ones(len(rows)), x])
            derivatives = _poisson(x, weights * pt.eq(ending, EVENT), weights * cumulative(time))
            penalty = np.zeros((len(start), len(start)))
        beta: Tensor = pt.as_tensor(start)
        for _ in range(NEWTON_STEPS):
            score, information = derivatives(beta)
            information = information + penalty + 1e-6 * np.eye(len(start))
            step = xp.solve(information, score - penalty @ beta)
            beta = beta + step / xp.maximum(abs(step).max() / LONGEST_STEP, 1)
        return model.contrasts @ beta[-model.contrasts.shape[1] :]


def _totals(values: Tensor) -> Tensor:
    """Return the totals of the first none, one, two and so on, along the first axis."""
    return xp.concatenate([0 * values[:1], values.cumsum(0)])


def _product_limit(time: Tensor, entry: Array, shares: Tensor) -> Tensor:
    """Return the share of the population that each person stands for, given delayed entry."""
    order = time.argsort()
    arrivals = np.argsort(entry)
    entered = _totals(shares[arrivals])[pt.searchsorted(entry[arrivals], time[order])]
    own = shares[order]
    hazard = xp.minimum(own / (entered - _totals(own)[:-1]), 1 - 1e-12)
    return (hazard * xp.exp(_totals(xp.log1p(-hazard))[:-1]))[order.argsort()]


def _poisson(x: Array, events: Tensor, exposure: Tensor) -> Derivatives:
    def derivatives(beta: Tensor) -> tuple[Tensor, Tensor]:
        expected = exposure * xp.exp(x @ beta)
        return (events - expected) @ x, x.T * expected @ x

    return derivatives


def _partial_likelihood(
    x: Tensor,
    weights: Tensor,
    time: Tensor,
    entry: Array,
    ending: Tensor,
    strata: Array,
    longest: float,
) -> Derivatives:
    """Return Cox's derivatives with Efron's ties, from running totals over the sorted people."""
    # Each stratum has its own stretch of one axis. At a tied time the events come first.
    is_event: Tensor = pt.eq(ending, EVENT)
    keys = 3 * strata + time / longest + 1e-9 * ~is_event
    order = keys.argsort()
    keys = keys[order]
    entry = 3 * strata + np.maximum(entry / longest, -0.5) + 1e-9
    arrivals = np.argsort(entry)
    low, high = (keys.searchsorted(keys, side=side) for side in ("left", "right"))
    first = keys.searchsorted(entry)[order]
    end = np.searchsorted(np.sort(strata), np.sort(strata), "right")
    absent = pt.searchsorted(entry[arrivals], keys)
    gone = (np.arange(len(strata)) - low) / (high - low)
    events = (weights * is_event)[order]
    # Tied events share their weight evenly between their steps.
    at_step = (_totals(events)[high] - _totals(events)[low]) / (high - low)
    terms: Tensor = pt.as_tensor(np.column_stack([np.ones(len(x)), x]))
    x = terms[order, 1:]

    def derivatives(beta: Tensor) -> tuple[Tensor, Tensor]:
        risk = weights * xp.exp(terms[:, 1:] @ beta)
        weighted = terms * xp.column(risk)
        left = _totals(weighted[order])
        sums = left[end] - left[low] - xp.column(gone) * (left[high] - left[low])
        if (entry % 3 < 2).any():
            entered = _totals(weighted[arrivals])
            sums = sums - (entered[end] - entered[absent])
        size = xp.maximum(sums[:, 0], 1e-12)
        means = sums[:, 1:] / xp.column(size)
        hazard = _totals(at_step / size)
        missed = _totals(gone * at_step / size)
        expected = risk[order] * (hazard[high] - hazard[first] - missed[high] + missed[low])
        return (events - expected) @ x, x.T * expected @ x - means.T * at_step @ means

    return derivatives
