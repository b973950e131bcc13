"""Proportional hazards with a baseline of a stated shape, which the arms share."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import linalg, special

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor
from bayes_sens._core.errors import InputError, listing
from bayes_sens._estimation.blocks import standard_errors
from bayes_sens._families.censoring.baselines import Weibull, choose_baseline
from bayes_sens._families.censoring.followup import FollowUp
from bayes_sens._families.censoring.guesses import Totals
from bayes_sens._families.censoring.hazard import (
    FAR_INDEX,
    FLAT,
    Covariates,
    HazardEstimates,
    HazardLikelihood,
    HazardModel,
    Height,
    Result,
    summit,
)
from bayes_sens._numerics.newton import covariance_root

STEP = 1e-5  # Of central differences, in variables that are logs.
COARSE = 0.08  # The share of pairs of events that tie: as at a dozen equally likely times.
USE_COX = 'Use the default, family="cox".'

type Terms = Callable[[Array, Array], Array]
"""Maps the baseline's variables and some rows' risks to their terms: (term, row)."""


class Parametric(HazardModel):
    """The baseline is the hazard at the mean covariates of those who had the event."""

    def __init__(self, data: FollowUp, family: str, cuts: Sequence[float] | None) -> None:
        self.data = data
        self._choice = (family, cuts)
        if not (events := data.count(data.event)).all():
            raise InputError(
                f"There are no events where {data.by!r} is {data.levels[events.argmin()]!r}, so a "
                f"parametric hazard cannot be fitted there. {USE_COX}"
            )
        self.baseline = baseline = choose_baseline(family, cuts, data)
        self._time = np.maximum(data.time, baseline.earliest * data.event)
        if family == "weibull" and np.ptp(np.log(self._time[data.event])) < 1e-3:
            raise InputError(
                f"The event times hardly vary, so they give no Weibull shape. {USE_COX}"
            )
        self._covariates = covariates = Covariates(data, data.strata)
        names = [data.names[j] for j in covariates.kept]
        self._split = split = len(baseline.start)
        point, top = summit(self._height, np.append(baseline.start, np.zeros(len(names))))
        root = covariance_root(top.information)
        basis = np.asarray(linalg.block_diag(np.eye(split), covariates.basis))
        if standard_errors(root).max() > FLAT**-0.5:
            sizes = standard_errors(basis @ root)[split:] * np.abs(covariates.centred).max(1)
            culprits = np.array(names)[sizes > FLAT**-0.5].tolist() or ["The baseline"]
            raise InputError(
                f"{listing(culprits)} separates the events from the rest, as when a group has no "
                f"events, so a parametric hazard has no finite estimate. {USE_COX}"
            )
        scores = root.T @ top.details
        labels = baseline.variables | {"beta": names}
        classical = data.sampling.classical
        super().__init__(data, labels, basis @ point, basis @ root, scores, top.value, classical)
        self._jackknife = basis @ root @ scores
        self.contrasts = data.contrasts[:, covariates.kept] @ covariates.basis
        self._point = point
        self._lost = np.flatnonzero(data.dropout & data.unfinished)
        self._risk = np.exp(covariates.index(point[split:])[0])
        self.description = baseline.description
        self.measures = ["survival", "rmst"]

    def refitted(self, data: FollowUp) -> Self:
        return type(self)(data, *self._choice)

    @cached_property
    def block(self) -> HazardEstimates:
        return (HazardLikelihood if self.data.sampling.classical else HazardEstimates)(self)

    def _log_densities(self, own: Tensor, index: Tensor) -> Tensor:
        log_hazard = self.baseline.log_hazard(own, self._time) + index
        cumulative = self.baseline.cumulative(own, self._time)
        return self.data.event * log_hazard - xp.exp(index) * cumulative

    def _index(self, theta: Tensor) -> Tensor:
        if not self._covariates.kept:
            return np.zeros(len(self._time))
        index = xp.dot(theta[..., self._split :], self._covariates.centred)
        return xp.clip(index, -FAR_INDEX, FAR_INDEX)

    def by_row(self, theta: Tensor) -> Tensor:
        return self._log_densities(theta[..., : self._split], self._index(theta))

    def _height(self, point: Array) -> Height:
        weights = self.data.weights
        event = self.data.event
        own = point[: self._split]
        index, x = self._covariates.index(point[self._split :])
        risk = np.exp(index)
        found = self.baseline.derivatives(own, risk * weights, self._time, event * weights)
        of_log_hazard, of_cumulative, hessian = found
        expected = risk * self.baseline.cumulative(own, self._time)
        scores = np.vstack([event * of_log_hazard - risk * of_cumulative, x * (event - expected)])
        mixed = of_cumulative * (risk * weights) @ x.T
        information = np.block([[-hessian, mixed], [mixed.T, x * (expected * weights) @ x.T]])
        value = self._log_densities(own, index) @ weights
        return Height(value, scores @ weights, information, scores)

    def _slopes(self, terms: Terms, rows: Any) -> Array:
        """Differentiate the weighted total of some rows' terms in ``theta``."""
        own = self.theta[: self._split]
        risk = self._risk[rows]
        weights = self.data.weights[rows] / (2 * STEP)
        steps = STEP * np.eye(self._split)
        by_own = [(terms(own + h, risk) - terms(own - h, risk)) @ weights for h in steps]
        by_risk = terms(own, risk * np.exp(STEP)) - terms(own, risk * np.exp(-STEP))
        return np.column_stack([*by_own, by_risk * weights @ self._covariates.centred[:, rows].T])

    def _mean(self, arm: int, seen: Array, rows: Array, added: Terms, errors: bool) -> Result:
        """Average over an arm what was ``seen`` (term, member), plus what some rows add to it."""
        members = self.data.members[arm]
        weights = self.data.weights[members]
        seen[:, np.searchsorted(members, rows)] += added(
            self.theta[: self._split], self._risk[rows]
        )
        mean = seen @ weights / weights.sum()
        if not errors:
            return mean, None
        influence = self._slopes(added, rows) @ self.influence
        influence[:, members] += seen - mean[:, None]
        return mean, influence / weights.sum()

    def _unfinished(self, arm: int, eta: float) -> tuple[Array, Array, Array]:
        """Return an arm's rows, those of them to complete, and the factor on their hazards."""
        members = self.data.members[arm]
        rows = members[self.data.unfinished[members]]
        return members, rows, np.exp(eta * self.data.dropout[rows])

    def arm(self, arm: int, eta: float, errors: bool) -> Result:
        data = self.data
        members, rows, factor = self._unfinished(arm, eta)
        time = data.time[members] / data.horizon
        alive = (time > 1) | (time == 1) & ~data.event[members]
        stop = np.full(len(rows), data.horizon)

        def added(own: Array, risk: Array) -> Array:
            survival, lived = self.baseline.onward(own, risk * factor, data.time[rows], stop)
            return np.array([survival, lived / data.horizon])

        return self._mean(arm, np.array([alive, np.minimum(time, 1)]), rows, added, errors)

    def curve(self, arm: int, eta: float, times: Array, errors: bool) -> Result:
        data = self.data
        members, rows, factor = self._unfinished(arm, eta)

        def added(own: Array, risk: Array) -> Array:
            reached, left = (self.baseline.cumulative(own, t) for t in (times, data.time[rows]))
            return -np.expm1(np.minimum(left - reached[:, None], 0) * (risk * factor))

        seen = data.event[members] & (data.time[members] <= times[:, None])
        return self._mean(arm, 1.0 * seen, rows, added, errors)

    def mean_lifetimes(self) -> Result:
        if self._choice[0] != "exponential":
            return super().mean_lifetimes()
        found = []
        for arm, rows in enumerate(self.data.members):
            kinds = np.array([~self.data.dropout[rows], self.data.dropout[rows]])

            # Dropping out, at whatever time, swaps one exponential lifetime for another.
            def added(own: Array, risk: Array, kinds: Array = kinds) -> Array:
                return kinds * np.exp(-own) / (risk * self.data.horizon)

            found.append(self._mean(arm, np.zeros(kinds.shape), rows, added, True))
        return np.concatenate([mean for mean, _ in found]), np.vstack([own for _, own in found])

    def _further(self, own: Array, risk: Array, eta: Array) -> Array:
        """Return the dropouts' expected events and cumulative baseline hazard, after leaving."""
        times = np.append(self._time[self._lost], self.data.horizon)
        spent = self.baseline.cumulative(own, times)
        left = spent[-1] - spent[:-1]
        rate = np.exp(eta)[self.data.arm[self._lost]] * risk
        exposure = left * special.exprel(-rate * left)
        return np.array([rate * exposure, exposure])

    @cached_property
    def _exposures(self) -> tuple[Array, Array]:
        """Each row's cumulative baseline hazard, and its slopes in the baseline's variables."""
        own = self.theta[: self._split]
        steps = STEP * np.eye(self._split)
        at = partial(self.baseline.cumulative, time=self._time)
        return at(own), np.array([at(own + h) - at(own - h) for h in steps]) / (2 * STEP)

    def ratios(self, eta: Array, guess: Array | None = None) -> Result:
        """Fit again with the baseline's shape held, which is a Poisson regression."""
        data = self.data
        lost = self._lost
        events = 1.0 * data.event
        exposure = self._exposures[0].copy()
        further = self._further(self.theta[: self._split], self._risk[lost], eta)
        events[lost] += further[0]
        exposure[lost] += further[1]
        total = data.weights @ events

        def height(point: Array) -> Height:
            index, x = self._covariates.index(point)
            rate = np.exp(index)
            level = total / (data.weights * exposure @ rate)
            expected = level * data.weights * rate * exposure
            x = x - (x @ expected / total)[:, None]
            value = float(data.weights * events @ index + total * np.log(level))
            return Height(value, x @ (data.weights * events), x * expected @ x.T, (x, level * rate))

        start = self._point[self._split :] + (0 if guess is None else guess)
        point, top = summit(height, start, guess is not None)
        x, rate = top.details
        x = np.linalg.solve(top.information, self.contrasts.T).T @ x

        def scores(own: Array, risk: Array) -> Array:
            events, exposure = self._further(own, risk, eta)
            return x[:, lost] * (events - rate[lost] * exposure)

        slopes = self._slopes(scores, lost)
        slopes[:, : self._split] -= x * (rate * data.weights) @ self._exposures[1].T
        influence = x * (events - rate * exposure) + slopes @ self._jackknife
        contrasts = data.contrasts[:, self._covariates.kept]
        usual = contrasts @ (self.influence - self._jackknife)[self._split :]
        return self.contrasts @ point, influence + usual

    def totals(self, eta: Array) -> tuple[Totals, Array, Totals]:
        data = self.data
        lost = self._lost
        arms = np.arange(len(data.members))
        x = self._covariates.index(self._point[self._split :])[1]
        terms = np.vstack([np.ones(len(data.time)), x])
        member = data.weights * (data.arm == arms[:, None])
        expected = self._risk * self._exposures[0]
        seen = terms @ (data.weights * data.event)
        observed = Totals(seen[:1], seen[1:], (member * expected @ terms.T)[..., None])
        centred = x - seen[1:, None] / seen[0]
        own = self.theta[: self._split]
        risk = self._risk[lost]
        member = member[:, lost]
        terms = terms[:, lost]
        further = (self._further(own, risk, np.full(len(arms), value)) for value in eta)
        sums = np.array([np.array([e, risk * h])[:, None] * member @ terms.T for e, h in further])
        added = Totals(sums[:, 0, :, :1], sums[:, 0, :, 1:], sums[:, 1, ..., None])
        return observed, centred * (data.weights * expected) @ centred.T, added

    def lifetimes(self, rng: np.random.Generator, theta: Array) -> Array:
        needed = rng.exponential(size=len(self._time)) / np.exp(self._index(theta))
        with np.errstate(over="ignore"):
            return self.baseline.time_at(theta[: self._split], needed)

    def coefficients(self, scale: str) -> pd.DataFrame:
        """Measure the covariates from zero, and the times in the user's units."""
        pieces = [f"Intercept[{label}]" for label in self.labels["log_baseline"] or ()]
        if scale == "time" and pieces:
            raise InputError('A piecewise hazard has no log-time form. Use scale="hazard".')
        # A complex step differentiates the change of parameters exactly.
        theta = self.theta + 1e-20j * self.root.T
        beta = theta[:, self._split :]
        levels = theta[:, : self._split] - (beta @ self._covariates.origin)[:, None]
        log_shape = np.zeros((len(theta), 1))
        extra = {}
        if isinstance(self.baseline, Weibull):
            log_shape = theta[:, 1:2]
            levels = levels[:, :1] - np.exp(log_shape) * np.log(self.baseline.reference)
            extra = {"log_shape": log_shape} if scale == "hazard" else {"log_scale": -log_shape}
        columns = np.hstack([levels, beta])
        columns = columns if scale == "hazard" else -columns * np.exp(-log_shape)
        columns = np.hstack([columns, *extra.values()])
        names = [*(pieces or ["Intercept"]), *self.labels.get("beta", ()), *extra]
        index = pd.Index(names, name="term")
        if index.has_duplicates:
            raise InputError(f"Rename the column {listing(extra)}: the baseline has that name.")
        se = standard_errors(1e20 * columns.imag.T)
        return pd.DataFrame({"estimate": columns[0].real, "se": se}, index=index)

    def remarks(self) -> list[str]:
        data = self.data
        remarks = []
        ties = np.bincount(data.ranks[1], data.sampling.counts * data.event)
        if data.unfinished.any() and ties @ (ties - 1) > COARSE * ties.sum() ** 2 + 10:
            remarks.append(
                "The events fall at only a few times, but a parametric hazard takes times as "
                'exact. If they are visits, use the default, family="cox".'
            )
        if (self._time > data.time).any():
            remarks.append(
                f"A Weibull has no density at zero, so its fit puts events at time zero at "
                f"{self.baseline.earliest:g}, half of the earliest other time."
            )
        return remarks
