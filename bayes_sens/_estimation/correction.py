"""How a bias changes a regression's score equations.

The usual regression's are ``sum(x * (cases - people * mean(x theta))) = 0``, where a row's expected
cases are ``people * mean(z beta)``. A correction shifts that index, or moves people and cases
between copies of the row with other covariates, or does both.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._estimation.regression import Regression


class Correction(ABC):
    """A bias that is undone by refitting the regression.

    Attributes
    ----------
    fit : Regression
        The regression of what was observed, with design ``z``.
    designs : list of arrays (row, coefficient)
        The design ``x`` of each copy of the rows.
    data : array (column, row)
        Whatever else `shift` and `rewrite` need to know of a row.
    typical : mapping
        A batch of parameter values that spans what they can do. The first is the null.
    """

    fit: Regression
    designs: list[Array]
    data: Array
    typical: Values
    uses_residuals = False
    """Whether it needs more of the outcomes than ``beta`` says."""
    may_fail = False
    """Whether its equations can lack a solution, which means that no true data fit."""
    least_rows = 250
    """How many rows should stand for a larger sample."""
    share_kept = 0.01
    """The share of the rows to keep if that is more, since standard errors shrink."""

    @abstractmethod
    def start(self, values: Values, people: Tensor, cases: Tensor, data: Array) -> Tensor:
        """Guess the solution from the rows as they were observed."""

    def shift(self, eta: Values, data: Array) -> Tensor | None:
        """Return what to add to each row's index."""
        return None

    def rewrite(
        self, eta: Values, people: Tensor, cases: Tensor, data: Array
    ) -> tuple[Tensor, Tensor]:
        """Return the people and the cases of the copies, end to end. It must be linear in both."""
        return people, cases

    def possible(self, eta: Values, people: Tensor, cases: Tensor, data: Array) -> Tensor:
        """Rule out, before any solving, what plainly has no solution."""
        return np.array(True)

    def averaged(self, rows: Any) -> list[Array]:
        """Return designs over which to average the refitted mean."""
        return []
