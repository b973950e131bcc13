"""The map from the real line onto a prior's support, for the direct sampler."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array

FARTHEST_BETWEEN = 7.3  # Normal scores, with two limits and with one.
FARTHEST_BEYOND = 20.0


@dataclass(frozen=True)
class Supports:
    """Coordinates in which a density that stays positive up to a limit has a normal tail.

    A log or a logit would give it an exponential tail, which a proposal fits far less well. Between
    two limits, the coordinate is the probit of the share of the way. Beyond one, it is the probit
    of the chance whose odds are the distance over ``scale``.
    """

    low: Array
    high: Array
    scale: Array

    def centred(self, typical: Array) -> Self:
        """Put the origin of each coordinate with one limit at a typical value."""
        distance = np.minimum(typical - self.low, self.high - typical)
        return replace(self, scale=np.maximum(distance, 1e-100))

    def constrain(self, x: Array) -> tuple[Array, Array]:
        """Return the natural values of rows of coordinates, and each log derivative."""
        natural = x.copy()
        log_slope = np.zeros_like(x)
        for i, (low, high) in enumerate(zip(self.low, self.high, strict=True)):
            u = x[:, i]
            if np.isfinite(low) and np.isfinite(high):
                share = special.ndtr(np.clip(u, -FARTHEST_BETWEEN, FARTHEST_BETWEEN))
                natural[:, i] = low + (high - low) * share
                log_slope[:, i] = np.log(high - low) + xp.log_normal(u)
            elif np.isfinite(low) or np.isfinite(high):
                tail = special.ndtr(-np.minimum(np.abs(u), FARTHEST_BEYOND))
                chance, rest = np.where(u < 0, [tail, 1 - tail], [1 - tail, tail])
                distance = self.scale[i] * chance / rest
                natural[:, i] = low + distance if np.isfinite(low) else high - distance
                log_slope[:, i] = np.log(self.scale[i]) - 2 * np.log(rest) + xp.log_normal(u)
        return natural, log_slope

    def unconstrain(self, natural: Array, margin: Array) -> Array:
        """Invert `constrain`, first moving each value at least ``margin`` from its limits."""
        has_low = np.isfinite(self.low)
        has_high = np.isfinite(self.high)
        margin = np.minimum(margin, (self.high - self.low) / 200)
        inside = np.clip(natural, self.low + margin, self.high - margin)
        above = np.where(has_low, inside - self.low, np.where(has_high, self.high - inside, 1))
        below = np.where(has_low & has_high, self.high - inside, self.scale)
        with np.errstate(invalid="ignore"):
            tail = special.ndtri(np.minimum(above, below) / (above + below))
        return np.where(has_low | has_high, np.copysign(tail, above - below), natural)
