"""Costly estimands at every draw, from their values at a few draws.

Across draws, an estimand at one value of the parameters is nearly a linear function of the same
estimand at some other values. That function is fitted on some draws and tested on others. Where it
fails the test, every draw is evaluated, and the result becomes one more anchor.
"""

from collections.abc import Callable

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Values
from bayes_sens._families.own.graph import NOISE, PILOT

MOST_ANCHORS = 16
TOLERANCE = 0.005  # The root mean square error in one draw, in posterior SDs.


class Anchors:
    """Maps held values to the estimands (estimand, draw), as ``exact(draws, held)`` does."""

    def __init__(self, exact: Callable[[Values, Values], Array], draws: Values) -> None:
        self._exact = exact
        self._draws = draws
        self._anchors: list[Array] = []

    def __call__(self, held: Values) -> Array:
        if self._anchors and len(self._draws[NOISE]) > 2 * PILOT:
            pilot = self._exact(xp.take(self._draws, slice(PILOT)), held)
            if np.isfinite(pilot).all() and (found := self._predicted(pilot)) is not None:
                return found
        results = self._exact(self._draws, held)
        if np.abs(results).max() < 1e100 and len(self._anchors) < MOST_ANCHORS:
            centred = results - results.mean(1, keepdims=True)
            self._anchors.append(centred / (centred.std(1, keepdims=True) + 1e-300))
        return results

    def _predicted(self, pilot: Array) -> Array | None:
        basis = np.stack([np.ones_like(self._anchors[0]), *self._anchors], -1)
        fitted = slice(PILOT // 2)
        tested = slice(PILOT // 2, PILOT)
        centre = pilot.mean(1, keepdims=True)
        slopes = np.linalg.pinv(basis[:, fitted], 1e-7) @ (pilot - centre)[:, fitted, None]
        found = centre + (basis @ slopes)[..., 0]
        errors = np.sqrt(np.mean((found[:, tested] - pilot[:, tested]) ** 2, axis=1))
        return found if (errors < TOLERANCE * pilot.std(1)).all() else None
