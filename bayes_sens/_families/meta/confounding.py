"""A confounder that every study missed: section 7 of Copas and Eguchi (2005)."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.errors import InputError, check_number
from bayes_sens._core.terms import CORRELATION, UNIT, Parameter
from bayes_sens._data.frames import Frame
from bayes_sens._families.meta.pooling import Pooled
from bayes_sens._numerics.intervals import critical_value


@dataclass(frozen=True)
class Confounding:
    """An unmeasured confounder, common to all the studies.

    The sensitivity parameters are ``rho``, its correlation with the exposure, and ``efficiency``,
    the share of the pooled estimate's variance that would remain if it were measured. The
    confounder is signed so that it raises the outcome: a positive ``rho`` inflates the estimate.

    Parameters
    ----------
    kappa : str
        The column that holds 1 / exposed + 1 / unexposed for each study. Zero marks a study so
        large that chance imbalance in the confounder is negligible.
    sigma_x : float
        The SD of the exposure: 0.5 if half of the subjects are exposed.
    """

    kappa: str
    sigma_x: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "sigma_x", check_number("sigma_x", self.sigma_x, 0))

    def _read(self, frame: Frame) -> Array:
        name = frame.find(self.kappa, "kappa")
        kappa = frame.numbers(name)
        frame.require(kappa >= 0, name, "must not be negative")
        if not kappa.any():
            raise InputError(f"kappa, column {name!r}, is zero for every study. Give it a value.")
        return kappa


class Confounded:
    """The bias that a confounder adds to the pooled estimate."""

    def __init__(self, usual: Pooled, kappa: Array, sigma_x: float) -> None:
        weights = usual.weights
        self.se = usual.se
        self.sigma_x = sigma_x
        self.imbalance_sd = np.sqrt(weights**2 @ kappa) / weights.sum()  # (75)
        # Chance imbalance cannot explain more than the whole of any study's variance (74).
        least = max(1 - (self.imbalance_sd / self.se) ** 2 / (weights * kappa).max(), 0.0)
        self.least_efficiency = float(least)
        self.parameters = (
            Parameter(
                "rho",
                "the correlation between the exposure and a confounder that raises the outcome",
                0.0,
                CORRELATION,
                "pm.Normal.dist(0, 0.02)",
                CORRELATION,
                scale=float(min(self.imbalance_sd * sigma_x, 1)),
                poles=CORRELATION,
                needs=("efficiency",),
                source="confounding",
            ),
            Parameter(
                "efficiency",
                "the share of the estimate's variance left if the confounder were measured",
                1.0,
                (self.least_efficiency, 1.0),
                f"pm.Uniform.dist({np.ceil(100 * least) / 100:g}, 1)",
                UNIT,
                needs=("rho",),
                source="confounding",
            ),
        )

    def imbalance(self, rho: Tensor) -> Tensor:
        """Return the mean of the statistic that would test the confounder's balance (78, 79)."""
        return rho / xp.sqrt(1 - rho * rho) / (self.sigma_x * self.imbalance_sd)

    def remove(self, effect: Tensor, values: Values) -> Tensor:
        """Return the effect without the confounder's share."""
        return effect - self.se * xp.sqrt(1 - values["efficiency"]) * self.imbalance(values["rho"])


def balanced_quantiles(imbalance: Array, efficiency: float, level: float) -> Array:
    """Return the pivot's two quantiles, given that a test of balance would have passed.

    The result has shape (2, imbalance), the lower quantile first.
    """
    critical = critical_value(level)
    size = np.abs(imbalance)[:, None]
    nodes, weights = special.roots_legendre(200)
    # Under a large imbalance, a statistic that passes lies just inside the critical value.
    width = np.minimum(2 * critical, 40 / np.maximum(size - critical, 1e-9))
    inside = width * (nodes + 1) / 2
    weights = weights * np.exp(-inside * (size - critical + inside / 2))
    weights /= weights.sum(1, keepdims=True)
    means = np.sqrt(1 - efficiency) * np.where(imbalance < 0, -1, 1)[:, None] * (critical - inside)
    targets = np.array([[1 - level], [1 + level]]) / 2
    quantiles = np.zeros((2, len(imbalance)))
    step = critical
    for _ in range(40):
        z = (quantiles[..., None] - means) / np.sqrt(max(efficiency, 1e-12))
        quantiles += np.where((weights * special.ndtr(z)).sum(-1) < targets, step, -step)
        step /= 2
    return quantiles
