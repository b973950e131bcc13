"""The mass and the quantiles of a scalar distribution between two limits."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy.optimize.elementwise import find_root

from bayes_sens._engine.arrays import Array

type Curve = Callable[[Array], Array]

NODES, WEIGHTS = np.polynomial.legendre.leggauss(8)
LADDER = 2.0 ** np.arange(-40, 50, 0.5)  # Distances that reach into a tail, or up to a limit.
LEAST_DIFFERENCE = 1e-6  # A smaller difference of two probabilities has lost too many digits.


class Margin:
    """A scalar distribution, truncated to ``low`` and ``high``.

    It uses the distribution function where there is one, and otherwise integrates the density.
    Some ``draws`` from before the truncation show where the mass lies.
    """

    def __init__(
        self, log_density: Curve, cdf: Curve | None, draws: Array, low: float, high: float
    ) -> None:
        self._log_density = log_density
        self._draws = draws
        self._low = low
        self._high = high
        if cdf is not None:
            below, through = cdf(np.array([np.nextafter(low, -np.inf), high]))
            if through - below > LEAST_DIFFERENCE:
                self.log_mass = float(np.log(through - below))
                self._cdf: Curve = lambda x: (cdf(x) - below) / (through - below)
                return
        self._integrate()

    @cached_property
    def _knots(self) -> Array:
        """Points between the limits, so close that the density is smooth from one to the next."""
        ends = np.array([self._low, self._high])
        draws = self._draws[np.isfinite(self._draws)]
        spread = np.median(np.abs(draws - np.median(draws))) or np.ptp(draws)
        anchors = np.append(ends[np.isfinite(ends)], [draws.min(), draws.max()])
        rungs = np.add.outer(anchors, spread * np.append(-LADDER, LADDER))
        knots = np.unique(np.concatenate([anchors, draws, rungs.ravel()]))
        return knots[(knots >= self._low) & (knots <= self._high)]

    def _integrate(self) -> None:
        """Find the distribution function by Gauss–Legendre quadrature between the knots."""
        knots = self._knots
        heights = self._log_density((knots[1:] + knots[:-1]) / 2)
        top = heights[np.isfinite(heights)].max(initial=-np.inf)
        if np.isinf(top):
            self.log_mass = -np.inf
            return

        def area(start: Array, stop: Array) -> Array:
            half = (stop - start) / 2
            x = start[..., None] + half[..., None] * (1 + NODES)
            density = np.exp(self._log_density(x.ravel()) - top).reshape(x.shape)
            return half * (np.nan_to_num(density, posinf=0) @ WEIGHTS)

        totals = np.append(0, np.cumsum(area(knots[:-1], knots[1:])))

        def cdf(x: Array) -> Array:
            last = np.searchsorted(knots, x, side="right") - 1
            return (totals[last] + area(knots[last], x)) / totals[-1]

        self.log_mass = float(top + np.log(totals[-1]))
        self._cdf = cdf

    def quantiles(self, probabilities: Array) -> Array:
        """Return the least values at which the distribution function reaches some probabilities."""
        knots = self._knots
        probabilities = probabilities - 1e-11  # Across a gap in the support, take its lower end.
        after = np.searchsorted(np.maximum.accumulate(self._cdf(knots)), probabilities)
        start = knots[np.maximum(after - 1, 0)]
        stop = knots[np.minimum(after, len(knots) - 1)]
        # The root is at the knot itself if that has a point mass, or is the first or the last.
        found = stop.copy()
        inner = (start < stop) & (self._cdf(np.nextafter(stop, start)) > probabilities)
        if inner.any():
            found[inner] = find_root(
                lambda x, p: self._cdf(x) - p,
                (start[inner], stop[inner]),
                args=(probabilities[inner],),
                tolerances={"fatol": 1e-13},
            ).x
        return found
