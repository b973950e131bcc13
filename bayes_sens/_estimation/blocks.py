"""Blocks: the independent factors of the likelihood of what was observed."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pymc as pm

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._estimation.unit_priors import UnitStudent
from bayes_sens._priors.priors import Prior, WeakNormal

PRIOR_WIDTH = 2.5  # A default prior's SD, in standard errors from a single observation.


@dataclass(frozen=True)
class Variable:
    """An identified parameter: a scalar, or a vector with a labelled dimension."""

    name: str
    prior: Prior
    dimension: str | None = None
    auxiliary: bool = False
    """Whether it only carries sampling error, and means nothing to a reader."""

    @property
    def size(self) -> int:
        """The number of its elements."""
        return int(np.prod(self.prior.shape))


@dataclass(frozen=True)
class Solution:
    """A block's estimates, with a leading axis of length one or one entry per parameter value."""

    centre: Array
    """The variables laid end to end: (batch, size)."""
    root: Array
    """A square root of their covariance: (batch, size, rank)."""
    loglik: Array | None = None
    drift: Array | None = field(default=None, kw_only=True)
    """How far default priors put the posterior below the estimates, along ``root``."""


class Block(ABC):
    """One factor of the likelihood, with the variables that it identifies."""

    variables: tuple[Variable, ...]
    coords: dict[str, Any]
    depends_on: tuple[str, ...] = ()
    """The sensitivity parameters that appear in this likelihood."""
    cost: int = 1
    """Array elements in one evaluation of the likelihood."""
    conjugate: bool = False
    """Whether ``draw_reference`` is implemented."""

    @abstractmethod
    def solve(self, eta: Values) -> Solution:
        """Estimate the variables at a batch of sensitivity parameter values."""

    @abstractmethod
    def log_likelihood(self, values: Values) -> Tensor:
        """Evaluate the likelihood at named variables and sensitivity parameters."""

    @abstractmethod
    def observe(self, values: Values) -> None:
        """Add the observed data to the PyMC model in context."""

    def observed(self) -> dict[str, tuple[tuple[str, ...], Array]]:
        """Return the dimensions and the data of each variable that ``observe`` adds."""
        return {}

    def draw_reference(self, rng: np.random.Generator, count: int) -> tuple[Values, Array]:
        """Draw the posterior under a reference prior; also return that prior's log density."""
        raise NotImplementedError

    def draw_exact(self, rng: np.random.Generator, count: int, priors: dict) -> Values | None:
        """Draw the posterior under the given priors, if it has a closed form."""
        return None

    def peaks(self) -> list[dict[str, float]]:
        """Return values of ``depends_on`` near which the likelihood has modes."""
        return []

    def pointwise(self, values: Values) -> dict[str, Array] | None:
        """Return each observation's log likelihood where PyMC's own would lump them together."""
        return None

    def replicate(self, rng: np.random.Generator, values: Values) -> dict[str, Array] | None:
        """Simulate ``observed`` for each draw, where PyMC's observed variables cannot."""
        return None

    def unpack(self, flat: Tensor) -> Values:
        """Name the parts of vectors that hold the variables end to end."""
        values = {}
        start = 0
        for variable in self.variables:
            part = slice(start, start + variable.size) if variable.prior.shape else start
            values[variable.name] = flat[..., part]
            start += variable.size
        return values

    def pack(self, values: Values) -> Tensor:
        """Lay the variables end to end."""
        parts = [
            values[v.name] if v.prior.shape else xp.column(values[v.name]) for v in self.variables
        ]
        return xp.concatenate(parts, axis=-1)


def weak_variable(
    name: str, centre: Any, se: Any, rows: float, dimension: str | None = None
) -> Variable:
    """Describe a variable whose default prior holds a fraction of one observation's worth."""
    return Variable(name, WeakNormal(centre, PRIOR_WIDTH * np.sqrt(rows) * se), dimension)


def standard_errors(root: Array) -> Array:
    """Return the standard errors that a covariance root implies."""
    return np.sqrt((root**2).sum(-1))


class NormalEstimates(Block):
    """Estimates that are normal about the truth with a known, invertible covariance.

    With finite ``dof`` the covariance is itself an estimate, and the likelihood is Student's.
    """

    conjugate = True

    def __init__(
        self,
        variables: tuple[Variable, ...],
        coords: dict[str, Any],
        centre: Array,
        root: Array,
        dof: float = np.inf,
    ) -> None:
        self.variables = variables
        self.coords = coords
        self.dof = dof
        self.centre = centre
        self.root = root
        se = standard_errors(root)
        self.whitener = np.linalg.inv(root / se[:, None]) / se
        self.cost = len(centre)

    def solve(self, eta: Values) -> Solution:
        return Solution(self.centre[None], self.root[None])

    def _errors(self, values: Values) -> Tensor:
        return xp.dot(self.pack(values) - self.centre, self.whitener.T)

    def log_likelihood(self, values: Values) -> Tensor:
        distance = (self._errors(values) ** 2).sum(-1)
        if np.isinf(self.dof):
            return -distance / 2
        return -(self.dof + len(self.centre)) / 2 * xp.log1p(distance / self.dof)

    def observed(self) -> dict[str, tuple[tuple[str, ...], Array]]:
        name = f"{self.variables[0].name}_error"
        return {name: ((f"{name}_dim_0",), np.zeros(len(self.centre)))}

    def observe(self, values: Values) -> None:
        ((name, (_, zeros)),) = self.observed().items()
        if np.isinf(self.dof):
            pm.Normal(name, self._errors(values), 1, observed=zeros)
        else:
            scale = np.eye(len(zeros))
            pm.MvStudentT(name, self.dof, mu=self._errors(values), scale=scale, observed=zeros)

    def draw_reference(self, rng: np.random.Generator, count: int) -> tuple[Values, Array]:
        errors = rng.standard_normal((count, len(self.centre)))
        if np.isfinite(self.dof):
            errors /= np.sqrt(rng.chisquare(self.dof, (count, 1)) / self.dof)
        return self.unpack(self.centre + errors @ self.root.T), np.zeros(count)

    def pointwise(self, values: Values) -> dict[str, Array] | None:
        return {}  # Estimates are not observations that could be left out one at a time.


class Noise(Block):
    """Independent normal or Student variables, which carry the sampling error of averages."""

    def __init__(self, name: str, size: int, dof: float = np.inf) -> None:
        self.name = name
        self.size = size
        prior = WeakNormal(np.zeros(size), 1.0) if np.isinf(dof) else UnitStudent(size, dof)
        self.variables = (Variable(name, prior, f"{name}_axis", auxiliary=True),)
        self.coords = {f"{name}_axis": range(size)}

    def solve(self, eta: Values) -> Solution:
        return Solution(np.zeros((1, self.size)), np.eye(self.size)[None])

    def log_likelihood(self, values: Values) -> Tensor:
        return 0 * values[self.name].sum(-1)

    def observe(self, values: Values) -> None:
        """Add nothing: the prior is the whole distribution."""

    def draw_exact(self, rng: np.random.Generator, count: int, priors: dict) -> Values | None:
        return {self.name: priors[self.name].draw(rng, count)}
