"""Labelled estimates with their two covariances, and the directions that bias them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError, check_choice, check_number, listing
from bayes_sens._core.terms import Estimand
from bayes_sens._theory.checks import ROUNDING
from bayes_sens._theory.region import ConfidenceRegion

type Contrast = str | Mapping[str, float]

MOST_ESTIMANDS = 500


@dataclass(frozen=True, eq=False)
class Geometry:
    """Estimates from ``n`` observations. Either covariance may be singular."""

    estimands: tuple[Estimand, ...]
    estimate: Array
    complete: Array
    observed: Array
    n: float

    @property
    def names(self) -> list[str]:
        """The estimands' names."""
        return [estimand.name for estimand in self.estimands]

    @cached_property
    def supports(self) -> Array:
        """The least and the greatest value of each estimand."""
        return np.transpose([estimand.support for estimand in self.estimands])

    @cached_property
    def se(self) -> Array:
        """The usual standard errors."""
        return np.sqrt(np.diag(self.observed))

    @cached_property
    def efficiency(self) -> Array:
        """Each estimand's λ."""
        ratio = np.divide(
            np.diag(self.complete), self.se**2, np.ones(len(self.se)), where=self.se > 0
        )
        return np.where(ratio > 1 - ROUNDING, 1.0, np.maximum(ratio, 0))

    @property
    def worst_bias(self) -> Array:
        """The bias per unit of ε, with each estimand in its own worst direction."""
        return self.se * np.sqrt(self.n * (1 - self.efficiency))

    def bias_along(self, contrast: Contrast) -> Array:
        """Return every estimand's bias per unit of ε in one contrast's worst direction."""
        d = read_weights("direction", contrast, self.names)
        pull = (self.observed - self.complete) @ d
        if d @ pull <= ROUNDING * d @ self.observed @ d:
            raise InputError(f"{contrast!r} loses no information, so no direction biases it.")
        negligible = np.abs(pull) <= ROUNDING * self.se * np.sqrt(d @ pull)
        return np.where(negligible | (self.efficiency == 1), 0, pull * np.sqrt(self.n / (d @ pull)))

    def region(self, names: Sequence[str] | None, level: float) -> ConfidenceRegion:
        """Return the joint region of some estimands, or of all."""
        chosen = [names] if isinstance(names, str) else names or self.names
        rows = np.array([read_weights("estimands", name, self.names) for name in chosen])
        complete, observed = (rows @ c @ rows.T for c in (self.complete, self.observed))
        return ConfidenceRegion(rows @ self.estimate, complete, observed, level)


def read_weights(argument: str, contrast: Any, names: Sequence[str]) -> Array:
    """Read a name, or a mapping from names to numbers, as a vector."""
    weights = {contrast: 1.0} if isinstance(contrast, str) else contrast
    if not isinstance(weights, Mapping | pd.Series) or not len(weights):
        raise InputError(f"{argument} is {contrast!r}; give a name, or numbers by name.")
    vector = np.zeros(len(names))
    for name, weight in weights.items():
        check_choice(f"A name in {argument}", name, names)
        vector[names.index(name)] = check_number(f"{argument}[{name!r}]", weight)
    return vector


def aligned(argument: str, information: Any, names: list[str]) -> Any:
    """Put a labelled information in the order of the estimates."""
    if isinstance(information, Mapping):
        information = pd.Series(information)
    if nw.dependencies.is_polars_dataframe(information) and set(information.columns) & set(names):
        # Without an index, the rows follow the headings.
        headings = information.columns
        information = information.to_numpy()
        if len(information) == len(headings):
            information = pd.DataFrame(information, headings, headings)
    if not isinstance(information, pd.Series | pd.DataFrame):
        return information
    if all(isinstance(axis, pd.RangeIndex) for axis in information.axes):
        return information
    for axis in information.axes:
        if len(axis) != len(names) or set(axis) != set(names):
            raise InputError(
                f"{argument} is labelled {listing(axis)}, but the estimates are {listing(names)}."
            )
    return information.loc[names] if information.ndim == 1 else information.loc[names, names]


def independent_rows(covariance: Array, tolerance: float = 1e-13) -> tuple[list[int], Array]:
    """Choose estimates that determine the rest; return them and their Cholesky columns."""
    kept: list[int] = []
    root = np.zeros(covariance.shape)
    for i in range(len(covariance)):
        left = covariance[:, i] - root @ root[i]
        if left[i] > tolerance * covariance[i, i]:
            root[i:, i] = left[i:] / np.sqrt(left[i])
            kept.append(i)
    return kept, root[:, kept]
