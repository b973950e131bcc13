"""A regression's rows."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError, check_choice, listing
from bayes_sens._core.terms import Estimand
from bayes_sens._estimation.responses import Response
from bayes_sens._estimation.sampling import Sampling


@dataclass(frozen=True)
class Sample:
    """An outcome, NaN where it is missing, with its design and how the rows were sampled."""

    label: str
    y: Array
    matrix: Array
    names: list[str]
    response: Response
    sampling: Sampling
    offset: Array
    terms: dict[str, list[int]] = field(default_factory=dict)
    """The design's columns that make up each term of the formula."""
    uses: dict[str, list[int]] = field(default_factory=dict)
    """The design's columns that depend on each column of the data."""
    facts: dict[str, str] = field(default_factory=dict)
    """How the data were read, for display."""

    @cached_property
    def seen(self) -> Array:
        """Which rows have an outcome."""
        return ~np.isnan(self.y)

    @cached_property
    def centre(self) -> Array:
        """The population's mean row of the design."""
        return self.sampling.shares @ self.matrix

    @property
    def description(self) -> dict[str, str]:
        """The data in a few words."""
        model = f"{self.response.model} regression of {self.label}"
        facts = {"Model": model} | self.sampling.facts | self.facts
        if not self.seen.all():
            missing = self.sampling.counts @ ~self.seen
            share = missing / self.sampling.counts.sum()
            facts["Missing outcomes"] = f"{missing:,.0f} ({share:.0%})"
        return facts

    def coefficients(self, where: str = "", headline: int | None = None) -> list[Estimand]:
        """Return an estimand for each column of the design."""
        ratio = self.response.ratio
        what = f"log {ratio} for" if ratio else "coefficient of"
        return [
            Estimand(name, f"the intercept{where}", term=j)
            if name == "Intercept"
            else Estimand(
                name,
                f"the {what} {name}{where}",
                reference=0.0,
                ratio=bool(ratio),
                term=j,
                headline=j == headline,
            )
            for j, name in enumerate(self.names)
        ]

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

    def choose(self, rng: np.random.Generator, count: int) -> Array:
        """Return the rows of people drawn from the population, with replacement."""
        return rng.choice(len(self.y), size=count, p=self.sampling.shares)

    def redrawn(self, rows: Array, y: Array | None = None) -> Self:
        """Return independent people like some rows, perhaps with new outcomes."""
        return replace(
            self,
            y=self.y[rows] if y is None else y,
            matrix=self.matrix[rows],
            offset=self.offset[rows],
            sampling=Sampling(np.ones(len(rows)), classical=self.sampling.classical),
        )
