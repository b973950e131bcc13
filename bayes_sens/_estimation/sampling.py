"""How the rows were sampled, and the variance that this gives an estimate.

An estimate's error is the total of its influence ``z`` over the people sampled. With ``t`` the
total of ``weight * z`` in each of the ``n`` sampling units of a stratum, and ``f`` the share of
that stratum's units that was sampled (Binder 1983),

    variance = sum over strata of (1 - f) n / (n - 1) sum (t - mean t)(t - mean t)'.

People who are sampled independently are their own units, and need only ``sum z z'``.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array
from bayes_sens._numerics.compression import sum_by

type Influence = Callable[[Any], Array]
"""Maps some rows to what a unit of weight on each adds to some estimates: (estimate, row)."""


@dataclass(frozen=True)
class Survey:
    """A survey's design, as arrays."""

    weights: Array
    strata: Array
    """Each row's stratum, numbered from zero."""
    sampled: Array
    """The share of each stratum's units that was sampled."""


@dataclass(frozen=True)
class Sampling:
    """Counts of identical rows, clusters numbered from zero, and any survey design.

    ``classical`` asks for model-based errors, as `lm` and `glm` give.
    """

    counts: Array
    clusters: Array | None = None
    survey: Survey | None = None
    classical: bool = False

    @property
    def independent(self) -> bool:
        """Whether the rows are independent people of equal weight."""
        return self.clusters is None and self.survey is None

    @cached_property
    def people(self) -> float:
        """The number of people who carry any weight."""
        counted = self.counts if self.survey is None else self.counts[self.survey.weights > 0]
        return float(counted.sum())

    @cached_property
    def weights(self) -> Array:
        """Each row's weight in a total, scaled to add up to `people`."""
        if self.survey is None:
            return self.counts
        weights = self.counts * self.survey.weights
        return weights * (self.people / weights.sum())

    @cached_property
    def shares(self) -> Array:
        """Each row's share of the population."""
        return self.weights / self.people

    @property
    def facts(self) -> dict[str, str]:
        """The design and the kind of standard errors, for display."""
        facts = {"Rows": f"{self.people:,.0f}"}
        if self.clusters is not None:
            facts["Clusters"] = f"{self.clusters.max() + 1:,}"
        if self.survey is not None:
            strata = {"Strata": f"{len(self._sizes):,}"} if len(self._sizes) > 1 else {}
            return facts | strata | {"Errors": "from the survey design"}
        robust = "robust (HC2)" if self.clusters is None else "cluster-robust (CR2)"
        return facts | {"Errors": "classical" if self.classical else robust}

    def dof(self, used: Array | None = None) -> float:
        """Return the number of units less that of strata, among the rows that are ``used``."""
        used = self.weights > 0 if used is None else used & (self.weights > 0)
        strata = np.count_nonzero(np.bincount(self._strata[used]))
        if self.clusters is None:
            return float(self.counts[used].sum() - strata)
        return float(np.count_nonzero(np.bincount(self.clusters[used])) - strata)

    def bootstrapped(self, rng: np.random.Generator) -> Self:
        """Give each row a random count, as Rubin's Bayesian bootstrap of its people would."""
        return replace(self, counts=rng.gamma(self.counts))

    def inflation(self, size: int) -> float:
        """Return the HC1 factor on the residuals from ``size`` coefficients; a survey has none."""
        return 1.0 if self.survey else float(np.sqrt(self.people / (self.people - size)))

    def covariance(self, influence: Influence) -> Array:
        """Return the sandwich covariance of estimates with a given influence."""
        if self.clusters is not None:
            totals = self._cluster_totals(influence)
            return totals.T * self._factors[self._cluster_strata] @ totals
        size = len(influence(slice(1)))
        covariance = np.zeros((size, size))
        totals = np.zeros((len(self._sizes), size))
        for rows in self._pieces(size):
            own = influence(rows)
            scaled = own * self._row_scales[rows]
            covariance += scaled @ scaled.T
            if self.survey is not None:
                totals += sum_by(self._strata[rows], len(totals), (own * self.weights[rows]).T)
        return covariance - totals.T * (self._factors / self._sizes) @ totals

    def multipliers(self, influence: Influence) -> Influence:
        """Return ``s`` such that ``sum(weight * f * s)`` is the covariance with any other ``f``.

        Multiplying the weights by ``1 + s * noise`` therefore imitates drawing a new sample.
        """
        if self.clusters is not None:
            clusters = self.clusters
            totals = self._cluster_totals(influence).T * self._factors[self._cluster_strata]
            return lambda rows: totals[:, clusters[rows]]
        if self.survey is None:
            return influence
        means = self._totals(influence, self._strata).T / self._sizes

        def centred(rows: Any) -> Array:
            own = influence(rows) * (self.weights[rows] / self.counts[rows])
            return (own - means[:, self._strata[rows]]) * self._factors[self._strata[rows]]

        return centred

    def _pieces(self, size: int) -> list[slice]:
        return xp.chunks(len(self.counts), size, max(1e5, 2 * size**2))

    def _totals(self, influence: Influence, labels: Array) -> Array:
        count = labels.max() + 1
        size = len(influence(slice(1)))
        totals = np.zeros((count, size))
        for rows in xp.chunks(len(labels), size, max(3e5, count * size)):
            totals += sum_by(labels[rows], count, (influence(rows) * self.weights[rows]).T)
        return totals

    def _cluster_totals(self, influence: Influence) -> Array:
        """Return each cluster's total and, in a survey, take away its stratum's mean."""
        totals = self._totals(influence, np.asarray(self.clusters))
        if self.survey is None:
            return totals
        means = sum_by(self._cluster_strata, len(self._sizes), totals) / self._sizes[:, None]
        return totals - means[self._cluster_strata]

    @cached_property
    def _strata(self) -> Array:
        return np.zeros(len(self.counts), dtype=int) if self.survey is None else self.survey.strata

    @cached_property
    def _cluster_strata(self) -> Array:
        clusters = np.asarray(self.clusters)
        strata = np.zeros(clusters.max() + 1, dtype=int)
        strata[clusters] = self._strata
        return strata

    @cached_property
    def _sizes(self) -> Array:
        """The number of units in each stratum."""
        if self.clusters is not None:
            return np.bincount(self._cluster_strata)
        if self.survey is None:
            return np.array([self.people])
        return np.bincount(self._strata, self.counts)

    @cached_property
    def _factors(self) -> Array:
        unsampled = 1.0 if self.survey is None else 1 - self.survey.sampled
        return unsampled * self._sizes / np.maximum(self._sizes - 1, 1)

    @cached_property
    def _row_scales(self) -> Array:
        if self.survey is None:
            return np.sqrt(self.counts)
        return self.weights * np.sqrt(self._factors[self._strata] / self.counts)
