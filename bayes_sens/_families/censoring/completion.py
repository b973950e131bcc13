"""Each arm's averages over the completed data: what was seen counts, and the rest is modelled."""

from functools import cached_property
from itertools import pairwise

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._estimation.blocks import Noise
from bayes_sens._families.censoring.grouped import Averages
from bayes_sens._families.censoring.hazard import Hazard

# The values of eta at which averages over many rows are exact, starting from the null.
GRID = np.array([0.0, -50.0, -1.3, 1.0, 2.2, 3.5, 5.0, 7.0, 50.0])
QUANTILES = 400  # Of the time after censoring, from which its variance is found.


class Completion:
    """Survival and restricted mean at the horizon and, if ``lifetime``, the unrestricted mean."""

    def __init__(self, hazard: Hazard, lifetime: bool) -> None:
        data = hazard.data
        self.hazard, self.lifetime = hazard, lifetime
        self.start = np.minimum(data.time, data.horizon)
        self.stop = np.where(data.event, self.start, data.horizon)
        self.alive = (~data.event | (data.time > data.horizon)).astype(float)
        self._shifted = data.dropout & (data.arm == np.arange(data.arm.max() + 1)[:, None])
        self._null = np.zeros(len(self._shifted))
        terms, slopes = self._features()
        self.averages = Averages(
            terms,
            slopes,
            np.column_stack([hazard.covariates, self.start, self.alive, data.dropout]),
            data.arm,
            data.unfinished | lifetime,
            hazard,
            hazard.influence(),
            hazard.drift(),
            most=256 if lifetime else int(np.clip(np.sqrt(len(terms)), 64, 256)),
        )
        self._sizes = np.bincount(data.arm)
        seen = [~data.unfinished & (self.alive == outcome) for outcome in (0, 1)]
        self._unseen = np.transpose([np.bincount(data.arm, rows) == 0 for rows in seen])
        self.blocks: list[Noise] = [self.averages]
        if self._unseen.any():
            self.blocks.append(Noise("unseen_noise", self._unseen.size))
        self._kept = np.concatenate(self.averages.rows)
        self._edges = np.cumsum([0, *map(len, self.averages.rows)]).tolist()
        self.cost = len(self._kept) * hazard.baseline.cost

    def terms(self, theta: Tensor, eta: Tensor, rows: Array, rough: bool = False) -> list[Tensor]:
        """Return what some people are expected to add to each average, given each arm's eta."""
        hazard, start = self.hazard, self.start[rows]
        shift = xp.dot(eta, self._shifted[:, rows] * 1.0)
        own, risk = theta[..., : hazard.split], hazard.risk(theta, rows, shift)
        survival, lived = hazard.baseline.onward(own, risk, start, self.stop[rows], rough)
        if not self.lifetime:
            return [survival * self.alive[rows], start + lived]
        # Dropping out, at whatever time, swaps one exponential lifetime for another.
        return [survival * self.alive[rows], start + lived, xp.exp(-own) / risk]

    def _features(self) -> tuple[Array, Array]:
        """Return every row's terms over the grid, and their slopes in the hazard's variables."""
        hazard, data = self.hazard, self.hazard.data
        theta, count = hazard.estimate, len(data.time)
        terms = np.empty((count, 2, len(GRID)))
        terms[:, 0], terms[:, 1] = self.alive[:, None], self.start[:, None]
        slopes = np.zeros((count, 2, len(theta)))
        grid, steps = GRID[:, None] + self._null, theta + 1e-3 * hazard.root.T
        unfinished = np.flatnonzero(data.unfinished)
        for piece in xp.chunks(len(unfinished), len(GRID) * hazard.baseline.cost):
            rows = unfinished[piece]
            terms[rows] = np.transpose(self.terms(theta, grid, rows)[:2], (2, 0, 1))
            slopes[rows] = np.transpose(self.terms(steps, self._null, rows)[:2], (2, 0, 1))
            slopes[rows] -= terms[rows, :, :1]
        terms, slopes = terms.reshape(count, -1), slopes.reshape(count, -1)
        if not self.lifetime:
            return terms, slopes
        # Mean lifetimes are the first of these plus a multiple of the second.
        means = np.column_stack([np.ones(count), data.dropout]) / hazard.risk(theta)[:, None]
        moved = (means[:, :, None] * hazard.covariates[:, None]).reshape(count, -1)
        return np.hstack([terms, means]), np.hstack([slopes, moved])

    def means(self, values: Values, eta: Tensor, noisy: bool = True) -> list[list[Tensor]]:
        """Return each arm's population averages; if not ``noisy``, those of its own rows."""
        terms = self.terms(self.hazard.pack(values), eta, self._kept, rough=noisy)
        scores = self.averages.scores(values) if noisy else [None] * len(self._sizes)
        return [
            self._averaged([term[..., start:stop] for term in terms], values, arm, scores[arm])
            for arm, (start, stop) in enumerate(pairwise(self._edges))
        ]

    def arm_means(self, values: Values, eta: Array, arm: int) -> list[Array]:
        """Return one arm's population averages, given its own eta."""
        rows = self.averages.rows[arm]
        terms = self.terms(self.hazard.pack(values), eta[..., None] + self._null, rows)
        return self._averaged(terms, values, arm, self.averages.scores(values)[arm])

    def _averaged(
        self, terms: list[Tensor], values: Values, arm: int, scores: Tensor | None
    ) -> list[Tensor]:
        horizon = self.hazard.data.horizon
        known, tops = (0, len(GRID), None), (1.0, horizon, np.inf)
        means = [self.averages.mean(t, arm, scores, known[i], tops[i]) for i, t in enumerate(terms)]
        if scores is None:
            return means
        if self.lifetime:
            means[2] = means[2] * xp.exp(-self.averages.departure(values)[1] * self._convexity[arm])
        # An outcome that nobody was seen to have gets Jeffreys's half of a person. Its weight is
        # zero and flat at the estimate, so only the posterior changes.
        for alive in np.flatnonzero(self._unseen[arm]):
            weight = values["unseen_noise"][..., 2 * arm + alive] ** 2 / (2 * self._sizes[arm])
            for i, own in enumerate((alive, horizon * (1 + alive) / 2)):
                means[i] = (means[i] + weight * own) / (1 + weight)
        return means

    @cached_property
    def _convexity(self) -> list[float]:
        """How far error in the hazard ratios raises each arm's posterior log mean lifetime."""
        hazard, found = self.hazard, []
        for rows in hazard.data.members:
            shares = 1 / hazard.risk(hazard.estimate, rows)
            shares, errors = shares / shares.sum(), hazard.covariates[rows] @ hazard.root[1:]
            found.append(float(shares @ ((errors - shares @ errors) ** 2).sum(1)))
        return found

    def unseen_variance(self, arm: int) -> Array:
        """Return the mean variance, given what was observed, of one person's first two terms."""
        hazard, rows = self.hazard, self.averages.rows[arm]
        own, risk = hazard.estimate[: hazard.split], hazard.risk(hazard.estimate, rows)
        further = -np.log((np.arange(QUANTILES)[:, None] + 0.5) / QUANTILES) / risk
        spent = hazard.baseline.cumulative(own, self.start[rows])
        lived = np.minimum(hazard.baseline.time_at(own, spent + further), self.stop[rows])
        survival = self.terms(hazard.estimate, self._null, rows)[0]
        variances = np.array([survival * (1 - survival), lived.var(0)])
        return np.maximum(self.averages.mean(variances, arm), 0)

    def population_means(self, theta: Array, eta: Array) -> list[Array]:
        """Return each person's expected complete-data terms, before anything is observed."""
        hazard, horizon = self.hazard, self.hazard.data.horizon
        own, baseline, risk = theta[: hazard.split], hazard.baseline, hazard.risk(theta)
        end, dropout = hazard.data.censoring
        factor, switch = np.exp(eta * dropout), np.minimum(end, horizon)
        entry = 1e-9 * np.minimum(switch, baseline.time_at(own, 1 / risk))
        before = baseline.onward(own, risk, entry, switch)[1]
        reached = np.exp(-risk * baseline.cumulative(own, switch))
        survival, after = baseline.onward(own, risk * factor, switch, np.full(len(end), horizon))
        terms = [reached * survival, before + reached * after]
        if self.lifetime:
            rate = risk * np.exp(own)
            terms.append((1 + np.exp(-rate * end) * (1 / factor - 1)) / rate)
        return terms
