"""Cox's partial likelihood, of the data as observed or as completed.

With ``r = exp(x'beta)``, the baseline hazard at a step is its events over the risk set's total
``r``, and ``mean`` is that set's average ``x`` weighted by ``r``. The score is the sum of

    (x - mean) (events - at risk * r * hazard)

over rows and steps. One row's share of it gives the infinitesimal jackknife (Lin and Wei 1989).
"""

from functools import cached_property

import numpy as np

from bayes_sens._core.arrays import Array
from bayes_sens._families.censoring.completion import Futures
from bayes_sens._families.censoring.followup import EVENT, FollowUp
from bayes_sens._families.censoring.hazard import Covariates, Height, summit
from bayes_sens._families.censoring.risk_sets import RiskSets
from bayes_sens._numerics.newton import covariance_root


class CoxFit:
    """The fit for one kind of event, in whitened covariates.

    ``penalty`` is added to the information, and ``futures`` to what was observed.

    Attributes
    ----------
    risk : array (row,)
    hazard : array (step,)
        Zero at the steps of other kinds of event.
    """

    def __init__(
        self,
        data: FollowUp,
        sets: RiskSets,
        covariates: Covariates,
        start: Array | None = None,
        penalty: Array | None = None,
        cause: int = EVENT,
        futures: Futures | None = None,
        rough: bool = False,
    ) -> None:
        self.data = data
        self.sets = sets
        self.covariates = covariates
        self.cause = cause
        size = len(covariates.white)
        self.penalty = np.zeros((size, size)) if penalty is None else penalty
        self._futures = futures
        self._own = sets.ending == cause
        self._step_events = sets.events * self._own
        self._row_events = data.weights * (data.ending == cause)
        if futures is not None:
            completion = futures.completion
            self._step_events[completion.steps] += futures.events * self._own[completion.steps]
            self._row_events[completion.rows] += futures.event_chances * completion.weights
        self.beta, top = summit(self._height, np.zeros(size) if start is None else start, rough)
        self.loglik = top.value
        self.information = top.information
        self.root = covariance_root(top.information)
        self.risk, self.hazard, self._totals, self._means, self._x = top.details

    def _height(self, beta: Array) -> Height:
        index, x = self.covariates.index(beta)
        risk = np.exp(index)
        weighted = risk * self.data.weights
        terms = np.concatenate([weighted[None], x * weighted])
        sums = self.sets.at_risk(terms)
        if futures := self._futures:
            completion = futures.completion
            rows = completion.rows
            unit = completion.fits[0].risk[rows]
            present = futures.present(terms[:, rows] / (completion.weights * unit))
            sums[:, completion.steps] += np.einsum("cms,ms->cs", present, completion.exposure)
        totals = np.maximum(sums[0], 1e-100)
        means = sums[1:] / totals
        hazard = self._step_events / totals
        cumulative = self.sets.while_at_risk(hazard[None])[0]
        if futures:
            exposure = futures.completion.exposure * hazard[futures.completion.steps]
            rows = futures.completion.rows
            cumulative[rows] += futures.expected(exposure) / futures.completion.fits[0].risk[rows]
        expected = weighted * cumulative
        pull = self.penalty @ beta
        return Height(
            self._row_events @ index - self._step_events @ np.log(totals) - pull @ beta / 2,
            x @ (self._row_events - expected) - pull,
            x * expected @ x.T - means * self._step_events @ means.T + self.penalty,
            (risk, hazard, totals, means, x),
        )

    def influence_on(self, contrasts: Array) -> Array:
        """Return each row's influence on some combinations of the coefficients."""
        directions = contrasts @ self.root @ self.root.T
        x = directions @ self._x
        means = directions @ self._means * self._own
        exposed = self.sets.while_at_risk(np.vstack([self.hazard, means * self.hazard])) * self.risk
        residuals = (self.data.ending == self.cause) - exposed[0]
        influence = x * residuals - self.sets.at_event(means) + exposed[1:]
        if self._futures is None:
            return influence
        completion = self._futures.completion
        x = x[:, completion.rows]
        means = means[:, completion.steps]
        moved = (self.risk / completion.fits[0].risk)[completion.rows] + 0 * x
        hazard = self.hazard[completion.steps]
        none = 0 * means
        return influence + self._futures.influence(
            np.array([x, np.ones(x.shape), x * moved, moved]),
            np.array([none + self._own[completion.steps], -means, none, none]),
            np.array([none, none, none - hazard, means * hazard]),
        )

    @cached_property
    def influence(self) -> Array:
        """Each row's influence on the coefficients."""
        return self.influence_on(np.eye(len(self.beta)))

    def through(self, steps: Array, by_step: Array, rows: Array, by_risk: Array) -> Array:
        """Return the influence on results with given slopes in some log hazards and log risks."""
        slopes = np.zeros((len(by_step), len(self.hazard)))
        slopes[:, steps] = by_step
        influence = self.sets.at_event(slopes / self.sets.events)
        influence -= self.risk * self.sets.while_at_risk(slopes / self._totals)
        return influence + (by_risk @ self._x[:, rows].T - slopes @ self._means.T) @ self.influence
