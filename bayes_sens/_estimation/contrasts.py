"""Comparisons of arms: differences of their means, and ratios of their means or odds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor


@dataclass(frozen=True)
class Contrasts:
    """The means themselves, then each of some ``kinds`` of comparison for each pair of them.

    A kind is ``"difference"``, ``"odds_ratio"``, or any other name for a ratio of the means.
    """

    kinds: Sequence[str]
    compared: Sequence[int]
    """The places of the means that are compared with the ``reference``."""
    reference: int = 0

    def __call__(self, means: Tensor) -> Tensor:
        """Extend means on a last axis."""
        own = means[..., list(self.compared)]
        base = means[..., self.reference : self.reference + 1]
        parts = [means]
        with np.errstate(divide="ignore", invalid="ignore"):
            for kind in self.kinds:
                if kind == "difference":
                    parts.append(own - base)
                elif kind == "odds_ratio":
                    parts.append(own * (1 - base) / (base * (1 - own)))
                else:
                    parts.append(own / base)
        return xp.concatenate(parts, axis=-1)

    def jacobian(self, means: Array) -> Array:
        """Return the derivatives (batch, result, mean) at a batch of means."""
        identity = np.eye(means.shape[1])
        signs = identity[list(self.compared)] - (np.arange(len(identity)) == self.reference)
        results = np.split(self(means)[:, len(identity) :], max(len(self.kinds), 1), axis=1)
        parts = [np.broadcast_to(identity, (len(means), *identity.shape))]
        for kind, result in zip(self.kinds, results, strict=False):
            if kind == "difference":
                parts.append(np.broadcast_to(signs, (len(means), *signs.shape)))
            else:
                spread = means * (1 - means) if kind == "odds_ratio" else means
                parts.append(result[..., None] * signs / spread[:, None])
        return np.concatenate(parts, axis=1)
