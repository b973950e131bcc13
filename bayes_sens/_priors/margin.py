"""The mass and the quantiles of a scalar distribution between two limits."""

from collections.abc import Callable
from functools import cached_property
from math import ceil, log

import numpy as np

from bayes_sens._core.arrays import Array

type Curve = Callable[[Array], Array]

NODES, WEIGHTS = np.polynomial.legendre.leggauss(8)
LADDER = 2.0 ** np.arange(-40, 50, 0.5)  # Distances that reach into a tail, or up to a limit.
SHRINKAGE = 1e4  # Of a bracket, after which the distribution function is as good as straight.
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
        probabilities = probabilities - 1e-11  # At a gap in the support, take its lower end.
        after = np.searchsorted(np.maximum.accumulate(self._cdf(knots)), probabilities)
        start = knots[np.maximum(after - 1, 0)]
        stop = knots[np.minimum(after, len(knots) - 1)]
        return _roots(self._cdf, probabilities, start, stop)


def _roots(cdf: Curve, probabilities: Array, start: Array, stop: Array) -> Array:
    """Shrink brackets by cutting them into sections, and then interpolate.

    For the two ends of an interval this takes two evaluations, where SciPy's solver takes ten.
    """
    sections = max(3, 300 // len(probabilities))
    rows = np.arange(len(probabilities))[:, None]
    ends = np.column_stack([start, stop])
    values = ends
    for _ in range(ceil(log(SHRINKAGE, sections))):
        grid = np.linspace(ends[:, 0], ends[:, 1], sections + 1, axis=1)
        heights = cdf(grid.ravel()).reshape(grid.shape)
        first = (heights[:, 1:-1] < probabilities[:, None]).sum(1, keepdims=True)
        ends = grid[rows, first + np.arange(2)]
        values = heights[rows, first + np.arange(2)]
    rise = values[:, 1] - values[:, 0]
    share = np.clip((probabilities - values[:, 0]) / np.maximum(rise, 1e-300), 0, 1)
    point_mass = rise > 1 / SHRINKAGE  # It lies on the knot, which is one of the draws.
    return np.where(point_mass, ends[:, 1], ends[:, 0] + share * (ends[:, 1] - ends[:, 0]))
