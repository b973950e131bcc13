"""The default model, which gives the hazard no shape.

The hazard ratio is that of the user's Cox model, fitted again once its own estimates have
completed the dropouts (Jackson et al. 2014). Survival comes from a second Cox model, with a
baseline for each arm, which completes everyone censored before the horizon.
"""

from copy import copy
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import linalg

from bayes_sens._core.arrays import Array, Tensor
from bayes_sens._core.errors import InputError, listing
from bayes_sens._estimation.blocks import standard_errors
from bayes_sens._families.censoring.completion import Completion, Futures
from bayes_sens._families.censoring.followup import COMPETING, EVENT, FollowUp
from bayes_sens._families.censoring.guesses import Totals
from bayes_sens._families.censoring.hazard import FAR_INDEX, FLAT, Covariates, HazardModel, Result
from bayes_sens._families.censoring.partial import CoxFit
from bayes_sens._families.censoring.risk_sets import ProductLimit, RiskSets

MOST_STEPS = 2_000_000  # Beyond the rows' own number, which only counts can reach.
PENALTY_SD = 2.5  # Of the normal penalty that gives an infinite log hazard ratio its limits.


class Cox(HazardModel):
    """``theta`` is ``beta`` after ``log_baseline``, the log of a factor on the fitted baseline."""

    def __init__(self, data: FollowUp) -> None:
        self._covariates = covariates = Covariates(data, data.strata)
        names = [data.names[j] for j in covariates.kept]
        if np.delete(data.contrasts, covariates.kept, axis=1).any():
            raise InputError(
                f"The strata determine {data.by!r}, so no stratum compares its levels. Stratify "
                "by something else, or name that column in cluster= instead."
            )
        self.contrasts = data.contrasts[:, covariates.kept] @ covariates.basis
        sets = RiskSets(data, data.strata, len(data.time) + MOST_STEPS)
        fit = CoxFit(data, sets, covariates)
        if (endless := standard_errors(self.contrasts @ fit.root) > FLAT**-0.5).any():
            logs = self.contrasts @ fit.beta
            self.infinite = np.sign(logs) * (endless & (np.abs(logs) > FAR_INDEX / 3))
            penalty = self.contrasts[endless].T @ self.contrasts[endless] / PENALTY_SD**2
            fit = CoxFit(data, sets, covariates, penalty=penalty)
        self._fit = fit
        self._cumulative = sets.while_at_risk(fit.hazard[None])[0]
        level = (data.weights @ data.event) ** -0.5
        residuals = level * (data.event - fit.risk * self._cumulative)
        super().__init__(
            data,
            {"log_baseline": None, "beta": names},
            np.append(0, covariates.basis @ fit.beta),
            np.asarray(linalg.block_diag(level, covariates.basis @ fit.root)),
            np.vstack([residuals, np.linalg.solve(fit.root, fit.influence)]),
            fit.loglik,
            data.sampling.classical or endless.any(),
        )
        self.description = "Cox, with Efron's ties"
        self.measures = ["survival", "rmst", "cumulative_incidence"][: 2 + data.has_competing]
        self._cells = data.arm * (data.strata.max() + 1) + data.strata
        self._pooled = data.strata.any() and not _reach_the_horizon(data, self._cells)
        self._cells = data.arm if self._pooled else self._cells
        self._within_arms = Covariates(data, self._cells) if data.levels or self._pooled else None
        # Rounding to so many times costs a share of a standard error that is the same at any size.
        self._resolution = int(4 * min(data.sampling.people, max(len(data.time), 1e6)) ** 0.5)
        self._most = max(4000, 3 * self._resolution)
        self._exact_curves = not (self._within_arms or covariates).kept

    def refitted(self, data: FollowUp) -> Self:
        return type(self)(data)

    def coarse(self) -> Self:
        most = max(200, self._resolution)
        if len(self._fit.hazard) <= most:
            return self
        model = copy(self)
        model._most = most
        model._exact_curves = False
        for name in ("_rounded", "_arms", "_dropouts"):
            vars(model).pop(name, None)
        return model

    @cached_property
    def _rounded(self) -> FollowUp:
        return self.data.rounded(self._most)

    def _fits(self, data: FollowUp, strata: Array, most: int, *model: Any) -> list[CoxFit]:
        sets = RiskSets(data, strata, most)
        fits = [CoxFit(data, sets, *model)]
        if (sets.ending == COMPETING).any():
            fits.append(CoxFit(data, sets, model[0], cause=COMPETING))
        return fits

    @cached_property
    def _arms(self) -> list[tuple[Completion, ProductLimit]]:
        data = self.data if self._exact_curves else self._rounded
        most = max(self._most, len(data.time) * self._exact_curves)
        covariates = self._within_arms or self._covariates
        usual = np.zeros(len(data.names))
        usual[self._covariates.kept] = self.theta[1:]
        start = np.linalg.solve(covariates.basis, usual[covariates.kept])
        fits = self._fits(data, self._cells, most, covariates, start * (np.abs(start) < 3).all())
        sets = fits[0].sets
        arm_of_cell = np.zeros(self._cells.max() + 1, dtype=int)
        arm_of_cell[self._cells] = data.arm
        arms = []
        for arm, rows in enumerate(data.members):
            steps = np.flatnonzero((arm_of_cell[sets.stratum] == arm) & (sets.time <= data.horizon))
            marked = data.unfinished & (data.arm == arm)
            limit = ProductLimit(sets.time[steps], data.entry[rows], data.weights[rows])
            arms.append((Completion(fits, marked, 1 * data.dropout, steps), limit))
        return arms

    @cached_property
    def _dropouts(self) -> Completion:
        data = self._rounded
        usual = self._fit
        fits = self._fits(
            data, data.strata, self._most, self._covariates, usual.beta, usual.penalty
        )
        steps = np.flatnonzero(fits[0].sets.time <= data.horizon)
        return Completion(fits, data.unfinished & data.dropout, data.arm, steps)

    def _events(self, arm: int, eta: float) -> tuple[Futures, Array, Array]:
        """Return an arm's futures, the times of its steps, and the completed events at each."""
        completion = self._arms[arm][0]
        sets = completion.fits[0].sets
        futures = Futures(completion, np.array([0, eta]))
        return futures, sets.time[completion.steps], sets.events[completion.steps] + futures.events

    def _expected(self, arm: int, futures: Futures, events: Array, payoffs: Array) -> Array:
        """Return the influence on the expected payoffs (payoff, step) from a person's event."""
        completion, limit = self._arms[arm]
        sets = completion.fits[0].sets
        by_step, by_entry = limit.slopes(events, payoffs)
        influence = futures.influence(np.ones((1, 1, len(completion.rows))), by_step[None], None)
        slopes = np.zeros((len(payoffs), len(sets.time)))
        slopes[:, completion.steps] = by_step
        influence += sets.at_event(slopes)
        influence[:, self.data.members[arm]] += by_entry
        return influence

    def _payoffs(self, time: Array, ending: Array) -> tuple[Array, Array]:
        """Return the measures of someone with no event, and how each event changes them."""
        changes = np.array([-np.ones(len(time)), time / self.data.horizon - 1, ending == EVENT])
        return np.array([1.0, 1.0, 0.0])[: len(self.measures)], changes[: len(self.measures)]

    def arm(self, arm: int, eta: float, errors: bool) -> Result:
        futures, time, events = self._events(arm, eta)
        start, payoffs = self._payoffs(time, futures.completion.ending)
        influence = self._expected(arm, futures, events, payoffs) if errors else None
        return (start + payoffs @ self._arms[arm][1].chances(events)).clip(0, 1), influence

    def curve(self, arm: int, eta: float, times: Array, errors: bool) -> Result:
        futures, time, events = self._events(arm, eta)
        own = futures.completion.ending == EVENT
        chances = own * self._arms[arm][1].chances(events)
        curve = np.bincount(np.searchsorted(times, time), chances, len(times) + 1).cumsum()[:-1]
        if not errors:
            return curve, None
        return curve, self._expected(arm, futures, events, 1.0 * own * (time <= times[:, None]))

    def extremes(self, arm: int) -> Array:
        # However great eta is, a dropout waits for the next step. In the worst case they do not.
        data = self.data
        rows = data.members[arm]
        lost = rows[(data.dropout & data.unfinished)[rows]]
        completion = self._arms[arm][0]
        sets = completion.fits[0].sets
        steps = completion.steps
        others = data.unfinished & ~data.dropout & (data.arm == arm)
        futures = Futures(Completion(completion.fits, others, 0 * data.arm, steps), np.zeros(1))
        time = np.append(sets.time[steps], data.time[lost])
        events = np.append(sets.events[steps] + futures.events, data.weights[lost])
        start, payoffs = self._payoffs(time, np.append(completion.ending, [EVENT] * len(lost)))
        chances = ProductLimit(time, data.entry[rows], data.weights[rows]).chances(events)
        return np.array([self.arm(arm, -100, False)[0], start + payoffs @ chances])

    def ratios(self, eta: Array, guess: Array | None = None) -> Result:
        contrasts = self.data.contrasts[:, self._covariates.kept]
        logs = contrasts @ self.theta[1:]
        influence = contrasts @ self.influence[1:]
        if not eta.any():
            return logs, influence
        # The change is added to the usual fit, whose times are never rounded.
        usual = self._dropouts.fits[0]
        start = usual.beta if guess is None else usual.beta + guess
        model = (usual.data, usual.sets, usual.covariates, start, usual.penalty)
        fit = CoxFit(*model, futures=Futures(self._dropouts, eta), rough=guess is not None)
        influence += fit.influence_on(self.contrasts) - self.contrasts @ usual.influence
        return logs + self.contrasts @ (fit.beta - usual.beta), influence

    def totals(self, eta: Array) -> tuple[Totals, Array, Totals]:
        completion = self._dropouts
        usual = completion.fits[0]
        data = usual.data
        arms = np.arange(len(data.members))
        terms = np.vstack([np.ones(len(data.time)), usual.covariates.index(usual.beta)[1]])
        risks = usual.risk * data.weights * (data.arm == arms[:, None])
        observed = Totals(
            usual.sets.events * (usual.sets.ending == EVENT),
            terms[1:] @ (data.weights * data.event),
            np.array([usual.sets.at_risk(terms * own) for own in risks]),
        )
        arrivals = completion.arrivals(terms[:, completion.rows])
        member = 1.0 * (completion.groups == arms[:, None])
        events = np.zeros((len(eta), len(arms), len(observed.events)))
        score = np.zeros((*events.shape[:2], len(observed.score)))
        at_risk = np.zeros((len(eta), *observed.at_risk.shape))
        for place, value in enumerate(eta):
            futures = Futures(completion, np.full(len(arms), value))
            present = futures.carry(arrivals)
            failing = member @ (present * futures.lost) * (completion.ending == EVENT)
            events[place][:, completion.steps] = failing[0]
            score[place] = failing[1:].sum(2).T
            exposed = member @ (present * completion.exposure)
            at_risk[place][..., completion.steps] = exposed.swapaxes(0, 1)
        return observed, usual.information, Totals(events, score, at_risk)

    def _index(self, theta: Array) -> Array:
        index = theta[..., :1] + theta[..., 1:] @ self._covariates.centred
        return index.clip(-FAR_INDEX, FAR_INDEX)

    def by_row(self, theta: Tensor) -> Tensor:
        """Hold the baseline's shape at its estimate. There these add up to Cox's likelihood."""
        sets = self._fit.sets
        own = sets.ending == EVENT
        logs = np.log(np.where(own, self._fit.hazard / sets.events, 1))
        index = self._index(theta)
        at_event = self.data.event * (index + 1) + sets.at_event(logs[None])[0]
        return at_event - np.exp(index) * self._cumulative

    def lifetimes(self, rng: np.random.Generator, theta: Array) -> Array:
        sets = self._fit.sets
        gathered = np.append(0, np.cumsum(np.minimum(self._fit.hazard, 1e6)))
        needed = rng.exponential(size=len(sets.first)) / np.exp(self._index(theta))
        step = np.searchsorted(gathered, gathered[sets.first] + needed, "right") - 1
        reached = np.append(sets.stratum, -1)[step] == self.data.strata
        return np.where(reached, np.append(sets.time, np.inf)[step], np.inf)

    def coefficients(self, scale: str) -> pd.DataFrame:
        if scale == "time":
            raise InputError('A Cox model has no log-time form. For one, pass family="weibull".')
        index = pd.Index(self.labels.get("beta", []), name="term")
        columns = {"estimate": self.theta[1:], "se": standard_errors(self.root)[1:]}
        return pd.DataFrame(columns, index=index)

    def remarks(self) -> list[str]:
        remarks = []
        spreads = standard_errors(self._covariates.basis @ self._fit.root)
        sizes = np.abs(self._covariates.centred).max(1, initial=0)
        flat = standard_errors(self._fit.root).max(initial=0) > FLAT**-0.5
        if flat:
            names = np.array(self.labels["beta"])[spreads * sizes > FLAT**-0.5].tolist()
            remarks.append(
                f"The coefficient of {listing(names)} is infinite, as when a group has no events. "
                "The results are the limits that the rest of the model reaches."
            )
        if np.any(self.infinite):
            remarks.append(
                "A hazard ratio is zero or infinite, as when an arm has no events. Its limits, its "
                f"posterior and the effect of eta rest on a Normal(0, {PENALTY_SD}) penalty on its "
                "log, with the model's own errors."
            )
        if self._pooled:
            remarks.append(
                "Some strata are not followed to the horizon in every arm, so the strata enter "
                "the hazard ratio alone."
            )
        return remarks


def _reach_the_horizon(data: FollowUp, cells: Array) -> bool:
    """Say whether, in each cell, nobody is censored before the horizon with no one left at risk."""
    known = np.full(cells.max() + 1, -1.0)
    seen = ~data.unfinished & (data.weights > 0)
    np.maximum.at(known, cells[seen], data.time[seen])
    return bool((known[cells] > data.time)[data.unfinished].all())
