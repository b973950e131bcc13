"""A small-sample rule for ``reliability``, which is a share of a variance that must be estimated.

Most samples understate the variance of a long-tailed record, and its standard error with it. So
limits allow for one more observation like the most extreme (Fay and Feuer 1997), and count the
variance's own degrees of freedom (Satterthwaite 1946). The posterior gives that observation a
Bayesian-bootstrap weight, ``unseen_tail``. Both vanish with the error.
"""

from dataclasses import replace

import numpy as np

from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.terms import Point
from bayes_sens._estimation.blocks import Block, Solution, Variable
from bayes_sens._estimation.closed_form import Formula
from bayes_sens._estimation.sampling import Sampling
from bayes_sens._estimation.unit_priors import UnitExponential

STEP = 1e-4


class LongTail(Block):
    """The weight of an unseen observation, which estimates take as zero."""

    name = "unseen_tail"

    def __init__(self, squares: Array, sampling: Sampling) -> None:
        self.variables = (Variable(self.name, UnitExponential(), auxiliary=True),)
        self.coords = {}
        # Each person's part in the relative error of the variance.
        parts = (squares / (sampling.shares @ squares) - 1) * sampling.shares / sampling.counts
        self._largest = max(float(parts.max()), 1e-12)
        parts *= parts
        self._variance = float(sampling.counts @ parts)
        self._dof = 2 * self._variance**2 / (sampling.counts @ parts**2 + 1e-300)

    def solve(self, eta: Values) -> Solution:
        return Solution(np.zeros((1, 1)), np.zeros((1, 1, 0)))

    def log_likelihood(self, values: Values) -> Tensor:
        return 0 * values[self.name]

    def observe(self, values: Values) -> None:
        """Add nothing: the prior is the whole distribution."""

    def draw_exact(self, rng: np.random.Generator, count: int, priors: dict) -> Values | None:
        return {self.name: priors[self.name].draw(rng, count)}

    def excess(self, values: Values) -> Tensor:
        """Return the share by which the unseen observation raises the variance."""
        return self._largest * values[self.name][..., None]

    def widened(
        self, point: Point, formula: Formula, statistics: Values, eta: Values, dof: Array
    ) -> Point:
        """Add the allowance and the degrees of freedom. The statistic is called ``excess``."""
        given = {name: v[:, None] for name, v in eta.items()}
        with np.errstate(all="ignore"):
            raised = formula(statistics | {"excess": np.array([STEP])}, given)
            slope = (raised - formula(statistics, given)) / STEP
            share = np.fmin(slope**2 * self._variance / point.se**2, 1)
        dof = 1 / (1 / dof + share**2 / self._dof)
        return replace(point, dof=dof, allowance=slope * self._largest)
