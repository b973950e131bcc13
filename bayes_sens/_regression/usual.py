"""The usual linear or logistic regression, for families in which every row is complete."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import linalg

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array
from bayes_sens._engine.averages.clusters import cluster_totals
from bayes_sens._errors import InputError, check_choice, listing
from bayes_sens._input import formulas
from bayes_sens._input.frames import Frame
from bayes_sens._input.grouping import read_clusters, read_weights
from bayes_sens._input.rank import check_rank
from bayes_sens._regression.glm import BinaryRegression
from bayes_sens._regression.linear import Linear

FAMILIES = ("gaussian", "binomial")
LOGISTIC_SD = np.pi / np.sqrt(3)


@dataclass(frozen=True)
class Partial:
    """The least-squares regression of one column of a design on the others."""

    slopes: Array
    """With a zero in the column's own place."""
    squares: float
    """The residual sum of squares."""
    unit_root: Array
    """A root of the other columns' inverse X'WX, with a row of zeros in the column's place."""


@dataclass(frozen=True)
class UsualRegression:
    """Complete rows, and their regression as if nothing were wrong with them."""

    matrix: Array
    names: list[str]
    outcome: Array
    outcome_name: str
    binary: bool
    weights: Array
    clusters: Array | None
    terms: dict[str, list[int]]
    uses: dict[str, list[int]]
    outcome_labels: tuple[str, ...] = ()
    """The outcome's name in the formula, and the columns behind it."""

    @classmethod
    def read(
        cls, formula: str, frame: Frame, family: str, weights: str | None, cluster: str | None
    ) -> Self:
        """Read and check the user's arguments."""
        check_choice("family", family, FAMILIES)
        binary, counts = family == "binomial", read_weights(frame, weights)
        name, outcome = formulas.read_outcome(frame, formula, binary=binary)
        design = formulas.read_design(frame, formula, weights=counts)
        clusters = read_clusters(frame, cluster, counts)
        columns = (design.matrix, design.names, outcome, name)
        labels = (name, *formulas.outcome_columns(frame, formula))
        usual = cls(*columns, binary, counts, clusters, design.terms, design.uses, labels)
        usual.factor  # noqa: B018  Its rank is the last check of the design.
        return usual

    @cached_property
    def count(self) -> float:
        """The number of people."""
        return float(self.weights.sum())

    @property
    def dof(self) -> float:
        """The residual degrees of freedom."""
        return self.count - len(self.names)

    @cached_property
    def factor(self) -> Array:
        """The triangular root of X'WX."""
        if self.binary:
            return check_rank(self.matrix, self.names, self.weights)
        return self.block.factor

    @cached_property
    def block(self) -> Any:
        """The likelihood, in which the coefficients are the variable ``beta``."""
        if not self.binary:
            return Linear(self.matrix, self.outcome, self.names, self.weights)
        if len(self.factor) and self.weights @ self.outcome in (0, self.count):
            raise InputError(f"The outcome {self.outcome_name!r} has one value. It needs both.")
        return BinaryRegression("beta", self.matrix, self.names, self.outcome, self.weights)

    @property
    def beta(self) -> Array:
        """The estimated coefficients."""
        return self.block.coefficients if self.binary else self.block.beta

    @property
    def residual_squares(self) -> float:
        """The residual sum of squares: for a binary outcome, that of its latent variable."""
        return self.dof * (LOGISTIC_SD if self.binary else self.block.sigma) ** 2

    @property
    def facts(self) -> dict[str, str]:
        """A description of the data."""
        model = "logistic" if self.binary else "linear"
        facts = {
            "Model": f"{model} regression of {self.outcome_name}, {len(self.names)} coefficients",
            "Rows": f"{self.count:,.0f}",
        }
        if self.clusters is not None:
            facts["Clusters"] = f"{self.clusters.max() + 1:,}"
        return facts

    def columns_of(self, name: Any, argument: str, *, whole: bool = False) -> list[int]:
        """Find a coefficient, a term or a data column; ``whole`` prefers all uses of a column."""
        own = {label: [j] for j, label in enumerate(self.names)} | self.terms
        choices = own | self.uses if whole else self.uses | own
        choices = {k: v for k, v in choices.items() if k not in {"1", "Intercept"}}
        check_choice(argument, name, choices)
        return choices[name]

    def column_of(self, name: Any, argument: str) -> int:
        """Find a single coefficient."""
        columns = self.columns_of(name, argument)
        if len(columns) > 1:
            raise InputError(
                f"{argument} {name!r} has several coefficients. Name the one that you want: "
                f"{listing(self.names[j] for j in columns)}."
            )
        return columns[0]

    def partial(self, column: int) -> Partial:
        """Regress one column on the others."""
        size = len(self.names)
        order = [*(j for j in range(size) if j != column), column]
        factor = np.linalg.qr(self.factor[:, order], mode="r")
        inverse = linalg.solve_triangular(factor[:-1, :-1], np.eye(size - 1))
        inverse = np.insert(inverse, column, 0, axis=0)
        return Partial(inverse @ factor[:-1, -1], float(factor[-1, -1] ** 2), inverse)

    def unit_errors(self, influence: Any, size: int) -> Array:
        """Return rows whose cross product is the covariance of the total of ``influence(rows)``."""
        if self.clusters is not None:
            totals = cluster_totals(influence, self.weights, self.clusters, size)
            return totals * np.sqrt(len(totals) / (len(totals) - 1))
        factor = np.zeros((0, size))
        for rows in xp.chunks(len(self.weights), len(self.names) + size):
            scaled = influence(rows) * np.sqrt(self.weights[rows, None])
            factor = np.linalg.qr(np.vstack([factor, scaled]), mode="r")
        return factor

    def resampled(self, rng: np.random.Generator, rows: int) -> Self:
        """Draw people with replacement, leaving the caller to simulate what was measured."""
        chosen = rng.choice(len(self.weights), rows, p=self.weights / self.count)
        clusters = self.clusters
        if clusters is not None:
            clusters = np.unique(clusters[chosen], return_inverse=True)[1]
        drawn = {"matrix": self.matrix[chosen], "outcome": self.outcome[chosen]}
        return replace(self, weights=np.ones(rows), clusters=clusters, **drawn)
