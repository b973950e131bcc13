"""Gaps in the completion model's own predictors, such as visits after someone has left.

The predictors are taken in order of how often they are missing. Each is regressed on those before,
and a gap gets its prediction:

    E[z_k | z_1, ..., z_(k-1)] = (z_1, ..., z_(k-1)) gamma_k.

With monotone dropout this is Anderson's (1957) factored likelihood, and so gives MMRM's means.
"""

from dataclasses import dataclass

import numpy as np

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import listing
from bayes_sens._estimation.sample import Sample
from bayes_sens._numerics.rank import check_rank


@dataclass(frozen=True)
class Stage:
    """The regression of some columns, which are missing together, on the earlier ones."""

    columns: Array
    earlier: Array
    gaps: Array
    basis: Array
    """Whitens the earlier columns, among the rows with no gap."""
    gamma: Array
    inflation: float


class Gaps:
    """A design with NaN in it, and ``matrix``, the same with each replaced by its prediction."""

    def __init__(self, sample: Sample) -> None:
        self._sampling = sample.sampling
        self._shares = sample.sampling.shares
        self.matrix = sample.matrix.copy()
        self.stages: list[Stage] = []
        blank = np.isnan(sample.matrix)
        done = ~blank.any(0)
        while not done.all():
            gaps = blank[:, np.where(done, np.inf, self._shares @ blank).argmin()]
            columns = np.flatnonzero((blank == gaps[:, None]).all(0))
            self.stages.append(self._fill(sample, columns, np.flatnonzero(done), gaps))
            done[columns] = True

    def _fill(self, sample: Sample, columns: Array, earlier: Array, gaps: Array) -> Stage:
        label = listing(sample.names[j] for j in columns)
        people = float(sample.sampling.counts @ (~gaps & (self._shares > 0)))
        known = self.matrix[:, earlier]
        weights = self._shares * ~gaps
        names = [sample.names[j] for j in earlier]
        scale = people / weights.sum() if people else 1.0
        root = check_rank(known, names, scale * weights, f"rows with {label} for completion")
        basis = np.linalg.inv(root) * np.sqrt(scale)
        observed = np.nan_to_num(self.matrix[:, columns])
        gamma = basis @ ((known @ basis).T * weights @ observed)
        self.matrix[np.ix_(gaps, columns)] = known[gaps] @ gamma
        inflation = 1.0 if sample.sampling.survey else (people / (people - len(earlier))) ** 0.5
        return Stage(columns, earlier, gaps, basis, gamma, inflation)

    def drawn(self, rng: np.random.Generator, rows: Array, arm: Array) -> Array:
        """Return the design of some rows with each gap drawn, where ``matrix`` has its mean.

        The regressions are a Bayesian bootstrap's, and the residuals those of people in that arm.
        """
        matrix = self.matrix[rows]
        shares = self._sampling.bootstrapped(rng).shares
        for stage in self.stages:
            known = self.matrix[:, stage.earlier]
            residuals = stage.inflation * (self.matrix[:, stage.columns] - known @ stage.gamma)
            weights = shares * ~stage.gaps
            whitened = known @ stage.basis
            change = np.linalg.solve(whitened.T * weights @ whitened, whitened.T * weights)
            gamma = stage.gamma + stage.basis @ change @ residuals
            for level in np.unique(arm):
                own = np.flatnonzero(stage.gaps[rows] & (arm[rows] == level))
                alike = weights * (arm == level) if weights[arm == level].any() else weights
                donors = rng.choice(len(arm), len(own), p=alike / alike.sum())
                errors = residuals[donors] - whitened[donors] @ change @ residuals
                matrix[np.ix_(own, stage.columns)] = matrix[own][:, stage.earlier] @ gamma + errors
        return matrix

    def influence(self, weights: Array, beta: Array) -> Array:
        """Return the influence (total, row), through ``gamma``, on ``weights @ matrix @ beta``.

        The chain rule runs backwards, carrying each total's derivative in each filled value.
        """
        slopes = {j: beta[j] * weights for stage in self.stages for j in stage.columns}
        influence = np.zeros_like(weights)
        for stage in reversed(self.stages):
            known = self.matrix[:, stage.earlier]
            whitened = known @ stage.basis
            for column, gamma in zip(stage.columns, stage.gamma.T, strict=True):
                in_gaps = slopes.pop(column) * stage.gaps
                leverage = in_gaps @ whitened @ whitened.T * ~stage.gaps
                influence += stage.inflation * leverage * (self.matrix[:, column] - known @ gamma)
                for j, slope in zip(stage.earlier, gamma, strict=True):
                    if j in slopes:
                        slopes[j] = slopes[j] + slope * (in_gaps - leverage * self._shares)
        return influence
