"""The saturated likelihood of an incomplete table: a Dirichlet and a multinomial."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform
from scipy import special

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.errors import InputError, check_size
from bayes_sens._estimation.blocks import Block, Solution, Variable
from bayes_sens._families.tables.counts import Counts
from bayes_sens._priors.distribution import show_numbers
from bayes_sens._priors.priors import Prior, Stated

OBSERVED = "observed_probability"
FLOOR = 1e-13  # Stands in for an empty cell, so that people can still be shared over it.
EMPTY = 1e-9  # A fitted probability below this is zero, and has no sampling error.


class LogRatios(Transform):
    """Log ratios to the fullest cell, so that nearly empty cells do not disturb the others."""

    name = "logratio"  # PyMC takes a transform's name to hold no underscore.
    ndim_supp = 1

    def __init__(self, reference: int, size: int) -> None:
        self.reference = reference
        self.size = size
        self.others = np.delete(np.arange(size), reference)

    def _logits(self, value: Tensor) -> Tensor:
        zeros = pt.zeros((*value.shape[:-1], self.size), dtype=value.dtype)
        return pt.set_subtensor(zeros[..., self.others], value)

    def forward(self, value: Tensor, *inputs: Any) -> Tensor:
        return xp.log(value[..., self.others] / value[..., self.reference, None])

    def backward(self, value: Tensor, *inputs: Any) -> Tensor:
        return xp.softmax(self._logits(value), axis=-1)

    def log_jac_det(self, value: Tensor, *inputs: Any) -> Tensor:
        return pt.special.log_softmax(self._logits(value), axis=-1).sum(-1)  # pyright: ignore


def draw_dirichlet(rng: np.random.Generator, concentration: Array, count: int) -> Array:
    """Draw in logs, since gamma variates with a tiny shape underflow."""
    size = (count, len(concentration))
    tiny = concentration < 1
    logs = np.log(rng.standard_gamma(concentration + tiny, size))
    logs[:, tiny] -= rng.standard_exponential((count, tiny.sum())) / concentration[tiny]
    return xp.softmax(logs, axis=-1)


class DefaultDirichlet(Prior):
    """A Dirichlet prior on the observed cells, from prior counts in the complete table.

    The complete pattern takes those counts, and the incomplete patterns share as many again.
    No cell has less than an even share of one person (Perks 1947).
    """

    def __init__(self, table: Counts, prior_counts: Array) -> None:
        self.counts = table.counts
        self.shape = table.counts.shape
        self.low = np.zeros(self.shape)
        self.high = np.ones(self.shape)
        sharing = np.where((table.answers < 0).any(1), table.patterns.any(1).sum(), 1)
        self.concentration = np.maximum(table.gather @ prior_counts / sharing, 1 / len(self.counts))

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        return draw_dirichlet(rng, self.concentration, count)

    def log_density(self, x: Array) -> Array:
        return special.xlogy(self.concentration - 1, x).sum(1)

    def declare(self, name: str, **options: Any) -> Tensor:
        transform = LogRatios(int(self.counts.argmax()), len(self.counts))
        return pm.Dirichlet(name, self.concentration, default_transform=transform, **options)

    def __str__(self) -> str:
        return f"Dirichlet({show_numbers(self.concentration)})"


class Multinomial(Block):
    """The likelihood of the observed counts, given a formula for their probabilities."""

    def __init__(self, table: Counts, variables: tuple[Variable, ...], coords: dict) -> None:
        self.table = table
        self.variables = variables
        self.coords = coords | {"observed_cell": table.labels(table.answers)}
        self.saturated_loglik = float(special.xlogy(table.counts, table.shares).sum())

    def probabilities(self, values: Values) -> Tensor:
        """Return the observed cells' probabilities."""
        return values[OBSERVED]

    def log_likelihood(self, values: Values) -> Tensor:
        return self.loglik_of(self.probabilities(values))

    def loglik_of(self, probabilities: Array) -> Array:
        """Return the log likelihood of the observed cells' probabilities."""
        filled = self.table.counts > 0
        return np.log(probabilities[..., filled]) @ self.table.counts[filled]

    def observed(self) -> dict[str, tuple[tuple[str, ...], Array]]:
        return {"observed_count": (("observed_cell",), self.table.counts.astype(np.int64))}

    def observe(self, values: Values) -> None:
        ((name, (dims, counts)),) = self.observed().items()
        pm.Multinomial(name, counts.sum(), self.probabilities(values), observed=counts, dims=dims)

    def pointwise(self, values: Values) -> dict[str, Array] | None:
        probabilities = self.probabilities(values)
        size = len(probabilities) * self.table.total
        check_size(
            "log likelihoods, one per draw and person", size, 200_000_000, "Take fewer draws."
        )
        people = np.repeat(np.arange(len(self.table.counts)), self.table.counts.astype(int))
        return {"observed_count": np.log(probabilities[:, people])}


class Cells(Multinomial):
    """Every observed cell has its own probability.

    ``prior_counts`` are the people whom the default prior puts in each complete cell. A family
    that works out its own standard errors passes ``with_root=False``, which saves a matrix of the
    size of the table squared.
    """

    def __init__(self, table: Counts, prior_counts: Array, with_root: bool = True) -> None:
        variable = Variable(OBSERVED, DefaultDirichlet(table, prior_counts), "observed_cell")
        super().__init__(table, (variable,), {})
        shares = table.shares
        root = np.zeros((len(shares), 0))
        if with_root:
            root = (np.diag(np.sqrt(shares)) - np.outer(shares, np.sqrt(shares))) / table.total**0.5
        self._solution = Solution(shares[None], root[None], np.array([self.saturated_loglik]))

    def solve(self, eta: Values) -> Solution:
        return self._solution

    def _concentration(self, prior: Prior) -> Array:
        if isinstance(prior, DefaultDirichlet):
            return prior.concentration
        if isinstance(prior, Stated) and isinstance(prior.distribution.op, pm.Dirichlet):
            return prior.distribution.arguments[0]
        raise InputError(
            f"The prior on {OBSERVED} must be a pm.Dirichlet.dist over the "
            f"{len(self.table.counts)} observed cells."
        )

    def draw_exact(self, rng: np.random.Generator, count: int, priors: dict) -> Values | None:
        concentration = self._concentration(priors[OBSERVED]) + self.table.counts
        return {OBSERVED: draw_dirichlet(rng, concentration, count)}
