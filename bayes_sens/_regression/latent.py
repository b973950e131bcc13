"""Logistic regression with a normal term integrated out of its log odds."""

from functools import cache

import numpy as np
from scipy import special

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Tensor

NODES, BINS = 9, 48


@cache
def _logistic_scales() -> tuple[Array, Array]:
    """Return the variances and weights of normals whose mixture is the logistic distribution.

    It is a normal times twice a Kolmogorov variable (Stefanski 1991).
    """
    edges = np.geomspace(0.25, 4.0, 17)
    scales, k = np.sqrt(edges[1:] * edges[:-1]), np.arange(1, 40)[:, None]
    density = (8 * (-1.0) ** (k - 1) * k**2 * scales * np.exp(-2 * (k * scales) ** 2)).sum(0)
    return 4 * scales**2, density * scales / (density @ scales)


class Attenuation:
    """How an omitted normal term flattens a fitted logistic regression.

    Let the term take a ``share`` of the variance of the outcome's latent error. The log odds given
    the term are then ``(offset + slope * fitted) / sqrt(1 - share)``, where the offset and the
    slope solve the score equations for the intercept and the fitted log odds. Both are smooth in
    the share, so they are solved at a few nodes and interpolated.
    """

    def __init__(self, fitted: Array, weights: Array) -> None:
        place = ((fitted - fitted.min()) * (BINS / max(np.ptp(fitted), 1e-9))).astype(int)
        mass = np.bincount(place, weights)
        index, mass = (
            np.bincount(place, weights * fitted)[mass > 0] / mass[mass > 0],
            mass[mass > 0],
        )
        nodes = (1 - np.cos(np.linspace(0, np.pi, NODES))) / 2
        offset, slope = _matched(index, mass / mass.sum(), nodes)
        self._offset, self._slope = (np.polyfit(nodes, y, NODES - 1) for y in (offset, slope))

    def offset(self, share: Tensor) -> Tensor:
        """Return the shift in the latent intercept."""
        return _polynomial(self._offset, share)

    def slope(self, share: Tensor) -> Tensor:
        """Return the factor on the latent coefficients."""
        return _polynomial(self._slope, share)


def _polynomial(coefficients: Array, x: Tensor) -> Tensor:
    value = coefficients[0]
    for coefficient in coefficients[1:]:
        value = value * x + coefficient
    return value


def _matched(index: Array, mass: Array, shares: Array) -> tuple[Array, Array]:
    """Solve for the offset and the slope at each share, the first of which is zero."""
    variances, mixture = _logistic_scales()
    sd = np.sqrt(np.outer(1 - shares, variances) + shares[:, None] * np.pi**2 / 3)[:, None]
    centre = mass @ index
    # Two close points stand in for each bin, so that a flat regression still has a slope.
    design = np.column_stack([np.ones(2 * len(index)), np.add.outer(index, [-1e-3, 1e-3]).ravel()])
    design[:, 1] -= centre
    weighted = design.T * np.repeat(mass, 2)
    line = np.full((len(shares), 2), [centre, 1.0])
    for _ in range(50):
        z = (line @ design.T)[..., None] / sd
        chance, density = special.ndtr(z) @ mixture, (np.exp(xp.log_normal(z)) / sd) @ mixture
        step = xp.solve(weighted @ (density[..., None] * design), (chance[0] - chance) @ weighted.T)
        line += step / np.maximum(1, 4 * np.abs(step[:, 1:]))
        if np.abs(step).max() < 1e-8:
            break
    return line[:, 0] - centre * line[:, 1], line[:, 1]
