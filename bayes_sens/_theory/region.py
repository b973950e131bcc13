"""The joint confidence region that allows for undetectable misspecification (73)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import chdtri

from bayes_sens._core.errors import InputError, check_count, check_number
from bayes_sens._theory.checks import (
    Array,
    check_labels,
    covariances,
    numbers,
    spectrum,
    weights_of,
)
from bayes_sens._theory.widening import k_min


@dataclass(frozen=True, eq=False)
class ConfidenceRegion:
    """The sum of two ellipsoids: the undetectable biases, and the complete-data error.

    Attributes
    ----------
    estimate : ndarray
        The centre.
    complete, observed : ndarray
        The estimate's covariance with complete data, and as observed.
    level : float
        The confidence level, which is also one minus the size of the complete-data test.
    """

    estimate: Array
    complete: Array
    observed: Array
    level: float

    def __post_init__(self) -> None:
        check_number("level", self.level, 0, 1)
        if len(spectrum(self.complete, self.observed)[0]) < len(self.estimate):
            raise InputError("These estimates determine one another. Leave one out of the region.")

    @property
    def radius(self) -> float:
        """The radius of the usual confidence ellipsoid, in standard errors."""
        return float(np.sqrt(chdtri(len(self.estimate), 1 - self.level)))

    @property
    def k_min(self) -> float:
        """The least factor by which the usual ellipsoid must grow to hold the region."""
        return k_min(np.clip(spectrum(self.complete, self.observed)[0], 0, 1))

    def limits(self, contrast: ArrayLike | None = None) -> tuple[float, float]:
        """Return the least and greatest value of a contrast over the region."""
        d = weights_of(contrast, len(self.estimate))
        reach = d @ self._offsets(d[None])[0]
        return float(d @ self.estimate - reach), float(d @ self.estimate + reach)

    def contains(self, points: ArrayLike) -> Array:
        """Say which points, with the parameters on the last axis, lie in the region."""
        points = np.atleast_1d(numbers("points", points))
        if points.shape[-1] != len(self.estimate):
            raise InputError(f"Each point needs {len(self.estimate)} coordinates.")
        lam, contrasts = spectrum(self.complete, self.observed)
        squares = ((points - self.estimate) @ contrasts) ** 2
        lam = np.clip(lam, 0, 1)
        # The sum is the intersection over t of ellipsoids with axes² (1 − λ)/t + λ/(1 − t), and
        # a point's squared distance in those is concave in t.
        t = np.full((*squares.shape[:-1], 1), 0.5)
        for halving in range(2, 42):
            growth = lam / (1 - t) ** 2 - (1 - lam) / t**2
            slope = -(squares * growth / ((1 - lam) / t + lam / (1 - t)) ** 2).sum(-1)
            t = t + np.sign(slope)[..., None] / 2**halving
        return (squares / ((1 - lam) / t + lam / (1 - t))).sum(-1) <= self.radius**2

    def boundary(self, count: int = 361) -> Array:
        """Return points round the edge of a two-parameter region, with shape (count, 2)."""
        if len(self.estimate) != 2:
            raise InputError("Only a region of two parameters has a curve for its boundary.")
        angles = np.linspace(0, 2 * np.pi, check_count("count", count, 3))
        circle = np.column_stack([np.cos(angles), np.sin(angles)])
        return self.estimate + self._offsets(circle @ spectrum(self.complete, self.observed)[1].T)

    def _offsets(self, contrasts: Array) -> Array:
        """Return the offset from the centre at which each contrast is greatest."""
        total = np.zeros(contrasts.shape)
        negligible = 1e-12 * (contrasts @ self.observed * contrasts).sum(1, keepdims=True)
        for shape in (self.complete, self.observed - self.complete):
            pull = contrasts @ shape
            total += pull / np.sqrt(np.maximum((pull * contrasts).sum(1)[:, None], negligible))
        return self.radius * total


def confidence_region(
    estimate: ArrayLike, complete: ArrayLike, incomplete: ArrayLike, n: float, level: float = 0.95
) -> ConfidenceRegion:
    """Return the region that holds the usual one under every undetectable bias (73).

    Parameters
    ----------
    estimate : array_like
        The usual estimates.
    complete, incomplete : array_like
        The informations I_Z and I_Y in one observation.
    n : float
        The sample size.
    level : float
        The confidence level.

    Returns
    -------
    ConfidenceRegion
    """
    check_labels(estimate=estimate, complete=complete, incomplete=incomplete)
    centre = np.atleast_1d(numbers("estimate", estimate))
    n = check_number("n", n, 0)
    full, seen = covariances(complete, incomplete)
    if centre.shape != (len(full),):
        raise InputError(f"estimate has shape {centre.shape}; give {len(full)} numbers.")
    return ConfidenceRegion(centre, full / n, seen / n, level)
