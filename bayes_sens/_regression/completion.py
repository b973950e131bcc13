"""The regression on the completed data, when a missing outcome is shifted by delta."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Tensor
from bayes_sens._engine.averages.clusters import ClusteredEstimates
from bayes_sens._engine.averages.companions import Companions, Influence, covariance_of
from bayes_sens._engine.blocks import Block
from bayes_sens._input.rank import triangular
from bayes_sens._regression.dropouts import Dropouts


class Completion(ABC):
    """Maps the observed cases' coefficients and the deltas to the completed data's.

    The map averages over the covariates and over who is missing. The error of those averages is
    carried by ``noise``; it is uncorrelated with the coefficients' unless rows are clustered.
    """

    noise: Companions
    cost: int = 1

    def __init__(self, data: Dropouts, model: Any) -> None:
        self.data, self.rows, self.model = data, data.rows, model
        rows = data.rows
        self.centres = np.tile(rows.centre, (1 + len(data.levels), 1))
        """The mean row of the design: as it is, and with everyone put in each arm."""
        for centre, columns in zip(self.centres[1:], data.under, strict=True):
            centre[data.changing] = rows.weights @ columns / rows.total
        self.clustered: ClusteredEstimates | None = None
        if rows.clusters is not None:
            arms = self.centres[1:] if data.levels else None
            self.clustered = model.clustered(rows.clusters[rows.seen], arms)
        self.block: Block = self.clustered or model
        self.beta: Array = model.solve({}).centre[0, : len(rows.names)]
        self.factor = triangular(rows.matrix, rows.weights) / np.sqrt(rows.total)
        self.basis = np.linalg.inv(self.factor)
        """Times the design, gives orthogonal columns of unit mean square."""

    @abstractmethod
    def complete(self, beta: Tensor, deltas: Tensor, scores: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the coefficients, and the mean followed by each level's standardised mean."""

    @abstractmethod
    def variances(self) -> Array:
        """Return the variance of each row's outcome given its covariates."""

    @abstractmethod
    def complete_root(self) -> Array:
        """Return a root of the covariance that ``block`` would have with no outcome missing."""

    @abstractmethod
    def worst_case(self, contrasts: Array, low: float, high: float) -> Array:
        """Bound the coefficients, then ``contrasts`` of the means, over all outcomes in a range."""

    def _with_coefficients(self, statistics: Influence, rows: Any) -> Array:
        """Put the clustered coefficients' whitened influence before that of some statistics."""
        if self.clustered is None:
            return statistics(rows)
        own = self.rows.from_observed(self.model.influence, rows) @ self.clustered.whitener.T
        return np.hstack([own, statistics(rows)])

    def _covariance(self, statistics: Influence) -> Array:
        rows = self.rows
        return covariance_of(
            lambda some: self._with_coefficients(statistics, some), rows.weights, rows.clusters
        )


class LinearCompletion(Completion):
    """Least squares, which moves by delta times the regression of being shifted on the design."""

    def __init__(self, data: Dropouts) -> None:
        super().__init__(data, data.rows.least_squares())
        rows, size = self.rows, len(self.beta)
        self.sigma: float = self.model.sigma
        self._pulls = np.zeros((data.arms, size))  # In the coordinates of ``basis``.
        for some in xp.chunks(len(rows.y), size):
            shares = data.flags(some) * (rows.weights[some, None] / rows.total)
            self._pulls += shares.T @ (rows.matrix[some] @ self.basis)
        self.noise = Companions(self._covariance(self._influence), self.clustered)
        self.cost = len(self.noise.root)

    def _influence(self, some: Any) -> Array:
        """Return the influence on each delta's pull, then on each mean design row's products."""
        rows = self.rows
        whitened = rows.matrix[some] @ self.basis
        residuals = self.data.flags(some) - whitened @ self._pulls.T
        on_pulls = (residuals[:, :, None] * whitened[:, None]).reshape(len(whitened), -1)
        on_pulls *= np.sqrt(rows.total / (rows.total - len(self.beta)))
        directions = np.column_stack([self.beta / self.sigma, self.basis @ self._pulls.T])
        designs = zip([rows.matrix[some], *self.data.designs(some)], self.centres, strict=True)
        return (
            np.hstack([on_pulls, *((x - centre) @ directions for x, centre in designs)])
            / rows.total
        )

    def complete(self, beta: Tensor, deltas: Tensor, scores: Tensor) -> tuple[Tensor, list[Tensor]]:
        errors = xp.dot(scores, self.noise.root.T)
        (arms, size), split = self._pulls.shape, self._pulls.size
        coef = beta
        for k, pull in enumerate(self._pulls):
            noisy = xp.dot(pull + errors[..., k * size : (k + 1) * size], self.basis.T)
            coef = coef + deltas[..., k : k + 1] * noisy
        means = []
        for k, centre in enumerate(self.centres):
            own = errors[..., split + k * (1 + arms) : split + (k + 1) * (1 + arms)]
            means.append(coef @ centre + self.sigma * own[..., 0] + (deltas * own[..., 1:]).sum(-1))
        return coef, means

    def variances(self) -> Array:
        return np.full(len(self.rows.y), self.sigma**2)

    def complete_root(self) -> Array:
        root = self.model.root.copy()
        root[:-1, :-1] = self.sigma * self.basis / np.sqrt(self.rows.total)
        return root

    def worst_case(self, contrasts: Array, low: float, high: float) -> Array:
        rows = self.rows
        targets = np.vstack([np.eye(len(self.beta)), contrasts @ self.centres]) @ self.basis
        middle, reach = np.zeros((2, len(targets)))
        for some in xp.chunks(len(rows.y), len(targets)):
            # Each estimand is a weighted total of the outcomes.
            pull = (
                rows.matrix[some] @ self.basis @ targets.T * rows.weights[some, None] / rows.total
            )
            middle += np.nan_to_num(rows.y[some], nan=(low + high) / 2) @ pull
            reach += ~rows.seen[some] @ np.abs(pull) * (high - low) / 2
        return np.array([middle - reach, middle + reach])


class Room:
    """How far each delta can go when the outcome is bounded."""

    def __init__(self, completion: Completion, contrasts: Array, low: float, high: float) -> None:
        data, rows, self._ends, self._share = completion.data, completion.rows, (low, high), 1.0
        shares = data.flags().T * rows.weights
        self.centres = {k: s @ rows.matrix / s.sum() for k, s in enumerate(shares) if s.any()}
        # A common shift that takes the mean to an end takes some rows past it, so stop earlier.
        deltas = np.zeros((2, 1 + data.arms, data.arms))
        for arm, ends in self.at(completion.beta).items():
            deltas[:, 1 + arm, arm] = ends
        coef, means = completion.complete(completion.beta, deltas, 0 * completion.noise.root[0])
        estimates = np.concatenate([coef, np.stack(means, -1) @ contrasts.T], axis=-1)
        moves = estimates[:, 1:] - estimates[0, 0]
        reached = np.array([moves.min(0).sum(0), moves.max(0).sum(0)])
        room = completion.worst_case(contrasts, low, high) - estimates[0, 0]
        binding = (room * reached > 0) & (abs(reached) > abs(room) + 1e-9 * (high - low))
        self._share = float(np.min(room[binding] / reached[binding], initial=1.0))

    def at(self, beta: Tensor) -> dict[int, tuple[Tensor, Tensor]]:
        """Return the least and greatest delta of each arm that has shifted rows."""
        limits = {}
        for arm, centre in self.centres.items():
            low, high = (self._share * (end - beta @ centre) for end in self._ends)
            limits[arm] = xp.minimum(low, 0.0), xp.maximum(high, 0.0)
        return limits
