"""Distributions of the variables that carry sampling error."""

from typing import Any

import numpy as np
import pymc as pm

from bayes_sens._core.arrays import Array, Tensor
from bayes_sens._priors.priors import Prior


class UnitStudent(Prior):
    """Independent Student variables of unit scale."""

    def __init__(self, size: int, dof: float) -> None:
        self.dof = dof
        self.shape = (size,)
        self.high = np.full(size, np.inf)
        self.low = -self.high

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        return rng.standard_t(self.dof, (count, *self.shape))

    def log_density(self, x: Array) -> Array:
        return -(self.dof + 1) / 2 * np.log1p(x**2 / self.dof).sum(1)

    def declare(self, name: str, **options: Any) -> Tensor:
        return pm.StudentT(name, self.dof, **options)

    def __str__(self) -> str:
        return f"StudentT({self.dof:g}, 0, 1) each"


class UnitExponential(Prior):
    """The weight that the Bayesian bootstrap gives one observation."""

    low = np.array(0.0)
    high = np.array(np.inf)

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        return rng.standard_exponential(count)

    def log_density(self, x: Array) -> Array:
        return -x

    def declare(self, name: str, **options: Any) -> Tensor:
        return pm.Exponential(name, 1, **options)

    def __str__(self) -> str:
        return "Exponential(1)"
