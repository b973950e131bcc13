"""Copies of the user's frame with its blanks filled in."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError, check_size
from bayes_sens._data.frames import Frame
from bayes_sens._estimation.responses import Binomial
from bayes_sens._estimation.sample import Sample
from bayes_sens._estimation.sampling import Sampling

MOST_ROWS = 10_000_000


def spelt_as_in(frame: Frame, name: Any, codes: Array, levels: list[Any]) -> Array:
    """Return each level as a column first spells it, given the level of each row."""
    stored = frame.series(name)
    spellings = np.array(levels, dtype=object)
    found, first = np.unique(codes, return_index=True)
    spellings[found[found >= 0]] = stored.iloc[first[found >= 0]].to_numpy(dtype=object)
    return spellings


def completed(frame: Frame, rows: Array, columns: Mapping[Any, Array]) -> Any:
    """Return some rows of the user's own kind of frame, with new values in some columns.

    Objects keep their column's type if it holds them already. Numbers are stored as they come.
    """
    data = frame.native(rows)
    for name, values in columns.items():
        keeps = values.dtype == object and set(values) <= set(frame.series(name).dropna())
        if isinstance(data, pd.DataFrame):
            series = pd.Series(values, data.index)
            data[name] = series.astype(data[name].dtype) if keeps else series.infer_objects()
        else:
            new = nw.new_series(name, values.tolist(), backend=data.implementation)
            data = data.with_columns(new.cast(data.schema[name]) if keeps else new)
    return data if isinstance(data, pd.DataFrame) else data.to_native()


@dataclass(frozen=True)
class Outcomes:
    """Where an outcome sits in the user's frame.

    Attributes
    ----------
    kept : array or slice
        The frame's rows that hold people.
    weights : str, optional
        The column of counts.
    """

    frame: Frame
    kept: Array | slice
    weights: str | None

    def people(self, sampling: Sampling, seen: Array) -> Array:
        """Return each of the kept rows once, or once for each person if its outcome is missing."""
        if sampling.clusters is not None:
            raise InputError(
                "Imputations would lack the correlation within clusters, so an analysis of them "
                "would overstate its precision. The fit's own estimands allow for the clusters."
            )
        copies = np.where(seen, 1, sampling.counts).astype(int)
        check_size("rows", copies.sum(), MOST_ROWS, "Use the posterior's own estimands.")
        return np.repeat(np.arange(len(copies)), copies)

    def filled(self, sample: Sample, rows: Array, drawn: Array) -> Any:
        """Put the ``drawn`` values in those of the `people` who lack an outcome."""
        values = sample.y[rows]
        missing = np.isnan(values)
        values[missing] = drawn
        if isinstance(sample.response, Binomial) and sample.label in self.frame.columns:
            values = self.spelt(sample.label, sample.y, values)
        return self.with_columns(rows, missing, {sample.label: values})

    def spelt(self, name: Any, read: Array, flags: Array) -> Array:
        """Spell ones and zeros as a column does, given what was ``read`` in its kept rows."""
        codes = np.full(len(self.frame), -1)
        codes[self.kept] = np.nan_to_num(read, nan=-1)
        return spelt_as_in(self.frame, name, codes, [0, 1])[flags.astype(int)]

    def with_columns(self, rows: Array, missing: Array, columns: Mapping[Any, Array]) -> Any:
        """Return the `people` with some new columns, and a count of one where ``missing``."""
        positions = np.arange(len(self.frame))[self.kept][rows]
        if self.weights is not None:
            name = self.frame.find(self.weights)
            counts = self.frame.numbers(name)[positions].astype(int)
            columns = {**columns, name: np.where(missing, 1, counts)}
        return completed(self.frame, positions, columns)
