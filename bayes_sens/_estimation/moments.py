"""The sampling error of averages over rows, which are estimated beside a regression.

Such an average misses the population's by an error that is correlated with the regression's. It is
written as ``root @ (u, noise)``: ``u`` is the regression's own whitened error, and ``noise`` holds
the principal components of what ``u`` leaves unexplained.
"""

from typing import Any

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._estimation.blocks import Noise
from bayes_sens._estimation.evidence import Evidence
from bayes_sens._estimation.sampling import Influence
from bayes_sens._numerics.compression import oriented

SPARE_COMPONENTS = 24  # Beyond those that a posterior needs, to make standard errors exact.


class Moments(Noise):
    """The variable ``sampling_noise``, and the errors of some averages that follow from it.

    Parameters
    ----------
    evidence : Evidence
        The regression beside which they are estimated.
    influence : Influence
        Theirs, in comparable units.
    exogenous : bool
        Whether they use no outcome. Classical errors then take them as independent of it.
    neglected : float
        The share of any average's variance that ``sampling_noise`` may leave out.
    yardstick : float, optional
        A standard error against which to judge that share instead.

    Attributes
    ----------
    root : array (average, score)
        Maps `scores`, and then the components that are neglected, to the errors.
    """

    def __init__(
        self,
        evidence: Evidence,
        influence: Influence,
        exogenous: bool = True,
        neglected: float = 1e-9,
        yardstick: float | None = None,
    ) -> None:
        sampling = evidence.fit.sampling
        self._evidence = evidence
        self._own = influence
        self._apart = exogenous and sampling.classical
        self.shared = len(evidence.centre)
        joint = sampling.covariance(self._joint)
        self.covariance = joint[self.shared :, self.shared :]
        explained = joint[self.shared :, : self.shared]
        sd = np.sqrt(np.maximum(self.covariance.diagonal(), 0))
        scale = np.where(sd > 1e-7 * sd.max() + 1e-13, yardstick or sd, np.inf)
        left = (self.covariance - explained @ explained.T) / scale / scale[:, None]
        variances, axes = np.linalg.eigh(left)
        variances = np.maximum(variances, 0)
        # The most that any average would lose without each component and those smaller.
        lost = np.cumsum(axes**2 * variances, axis=1).max(0)
        needed = int((lost > neglected).sum())
        count = max(min(int((lost > 1e-9).sum()), needed + SPARE_COMPONENTS), 1)
        axes = oriented(axes[:, ::-1][:, :count])
        lengths = np.sqrt(variances[::-1][:count]) * (lost[-1] > 1e-9)
        components = axes.T / scale / np.where(lengths > 0, lengths, np.inf)[:, None]
        self._to_noise = np.hstack([-components @ explained, components])
        self.root = np.hstack([explained, np.nan_to_num(scale, posinf=0)[:, None] * axes * lengths])
        dof = np.inf if sampling.clusters is None else max(sampling.dof(), 1)
        super().__init__("sampling_noise", max(needed, 1), dof)

    def _joint(self, rows: Any) -> Array:
        own = self._own(rows)
        if self._apart:
            return np.vstack([np.zeros((self.shared, own.shape[1])), own])
        return np.vstack([self._evidence.influence(rows), own])

    def influence(self, rows: Any) -> Array:
        """Return the influence on every column of ``root``."""
        joint = self._joint(rows)
        return np.vstack([joint[: self.shared], self._to_noise @ joint])

    def scores(self, values: Values) -> Tensor:
        """Return the regression's whitened error, followed by the noise."""
        return xp.concatenate([self._evidence.errors(values), values[self.name]], axis=-1)

    def errors(self, values: Values) -> Tensor:
        """Return how far the population's averages lie from the sample's."""
        return xp.dot(self.scores(values), self.root[:, : self.shared + self.size].T)
