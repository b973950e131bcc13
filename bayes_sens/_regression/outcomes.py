"""A regression's rows, with an outcome that may be missing."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from bayes_sens._engine.arrays import Array
from bayes_sens._engine.averages.companions import Influence
from bayes_sens._engine.terms import Estimand
from bayes_sens._errors import InputError
from bayes_sens._input.formulas import MOST_COEFFICIENTS, Design, read_design, read_outcome
from bayes_sens._input.frames import Frame
from bayes_sens._input.grouping import Groups, read_clusters, read_weights
from bayes_sens._regression.linear import Linear

OBSERVED_ROWS = "rows with an observed outcome"


@dataclass(frozen=True)
class Outcomes:
    """The outcome, NaN where it is missing, with each row's design, weight and cluster."""

    formula: str
    label: str
    y: Array
    matrix: Array
    names: list[str]
    weights: Array
    clusters: Array | None

    @cached_property
    def seen(self) -> Array:
        """Which rows have an outcome."""
        return ~np.isnan(self.y)

    @cached_property
    def total(self) -> float:
        """The number of people."""
        return float(self.weights.sum())

    @cached_property
    def centre(self) -> Array:
        """The mean row of the design."""
        return self.weights @ self.matrix / self.total

    @property
    def facts(self) -> dict[str, str]:
        """The data in a few words."""
        missing = self.weights[~self.seen].sum()
        facts = {
            "Formula": self.formula,
            "Rows": f"{self.total:,.0f}",
            "Missing outcomes": f"{missing:,.0f} ({missing / self.total:.0%})",
        }
        if self.clusters is not None:
            facts["Clusters"] = f"{self.clusters.max() + 1:,}"
        return facts

    def coefficients(self, meaning: str, ratio: bool = False) -> list[Estimand]:
        """Return an estimand for each column of the design, with ``{}`` standing for its name."""
        return [
            Estimand(
                name,
                meaning.format(name),
                reference=None if name == "Intercept" else 0.0,
                ratio=ratio and name != "Intercept",
                term=i,
            )
            for i, name in enumerate(self.names)
        ]

    def least_squares(self) -> Linear:
        """Fit the observed cases."""
        seen = self.seen
        return Linear(
            self.matrix[seen], self.y[seen], self.names, self.weights[seen], rows=OBSERVED_ROWS
        )

    def from_observed(self, influence: Influence, rows: Any) -> Array:
        """Evaluate on any rows an influence that counts the observed rows alone; zero elsewhere."""
        seen = self.seen[rows]
        own = influence(self._places[rows][seen])
        whole = np.zeros((len(seen), own.shape[1]))
        whole[seen] = own
        return whole

    @cached_property
    def _places(self) -> Array:
        return np.cumsum(self.seen) - 1

    def resample(self, rng: np.random.Generator, count: int) -> Array:
        """Return the rows of people drawn with replacement."""
        return rng.choice(len(self.y), size=count, p=self.weights / self.total)

    def redrawn(self, rows: Array, y: Array) -> Self:
        """Return independent people with the covariates of some rows and new outcomes."""
        ones = np.ones(len(y))
        return replace(self, y=y, matrix=self.matrix[rows], weights=ones, clusters=None)


def read_outcomes(
    frame: Frame,
    formula: str,
    weights: str | None,
    cluster: str | None,
    *,
    binary: bool = False,
    groups: Groups | None = None,
    most: int = MOST_COEFFICIENTS,
) -> tuple[Outcomes, Design, Array | slice]:
    """Read the rows that hold people. Also return every row's design, and which rows were kept."""
    counts = read_weights(frame, weights)
    label, y = read_outcome(frame, formula, binary=binary, allow_missing=True)
    if not counts[~np.isnan(y)].sum():
        raise InputError(
            f"No value of the outcome {label!r} is observed, so nothing can be fitted."
        )
    clusters = read_clusters(frame, cluster, counts)
    design = read_design(frame, formula, weights=counts, groups=groups, most=most)
    kept = slice(None) if counts.all() else np.flatnonzero(counts)
    clusters = None if clusters is None else clusters[kept]
    rows = Outcomes(
        formula, label, y[kept], design.matrix[kept], design.names, counts[kept], clusters
    )
    return rows, design, kept
