"""Columns of a pandas or polars frame, read as people really save them."""

import re
from collections.abc import Iterable, Sequence
from copy import copy
from datetime import date, timedelta
from os import PathLike
from typing import Any, Self

import narwhals as nw
import numpy as np
import pandas as pd

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError, listing
from bayes_sens._data.columns import Column, places, token

SURVEY = (
    "Survey or inverse-probability weights go, unrounded, in design=bs.SurveyDesign(weights=...)."
)
_FLAGS = {1.0: 1.0, "yes": 1.0, "y": 1.0, "t": 1.0, 0.0: 0.0, "no": 0.0, "n": 0.0, "f": 0.0}
_FROM_TIMES: dict[type | None, str] = {
    timedelta: "Give durations in one unit, as in data[{!r}] / pd.Timedelta(days=1).",
    date: "Give dates as the time since a start, as in (data[{!r}] - start).dt.days.",
}


def _checked(data: Any) -> pd.DataFrame | nw.DataFrame:
    if isinstance(data, pd.DataFrame):
        return data
    frame = nw.from_native(data, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        hint = " Check the arguments' order, and read a file with pd.read_csv."
        raise InputError(
            f"data must be a pandas or polars DataFrame, not {type(data).__name__}."
            + hint * isinstance(data, str | PathLike)
            + " Pass data.collect()." * isinstance(frame, nw.LazyFrame)
        )
    return frame


def _as_pandas(series: nw.Series) -> pd.Series:
    dtype = series.dtype
    values: Any
    if isinstance(dtype, nw.Enum):
        values = pd.Categorical(series.to_list(), dtype.categories, ordered=True)
    elif dtype.is_integer() and dtype != nw.Int128:  # As floats, long identifiers would merge.
        values = pd.arrays.IntegerArray(series.fill_null(0).to_numpy(), series.is_null().to_numpy())
    else:
        values = series.to_numpy() if dtype.is_float() else series.to_list()
    return pd.Series(values, name=series.name, copy=False)


class Frame:
    """A read-only view of the user's data. Only the columns that are used are read."""

    def __init__(self, data: Any) -> None:
        self._data = _checked(data)
        self._positions = np.arange(len(self._data))
        self._read: dict[Any, Column] = {}
        self.columns = list(self._data.columns)
        self.skipped = 0
        self._counted: dict[str, str] = {}
        if not len(self._data):
            raise InputError("data has no rows.")

    def __len__(self) -> int:
        return len(self._positions)

    def find(self, name: Any, argument: str = "The column") -> Any:
        """Return the column that a name means, allowing for case and stray spaces."""
        if pd.api.types.is_list_like(name) and not isinstance(name, tuple):
            raise InputError(
                f"{argument} must be one column's name, not a {type(name).__name__}. Put the "
                "values in the data, and give their name."
            )
        matches = [column for column in self.columns if column == name] or [
            column for column in self.columns if token(column) == token(name)
        ]
        if len(matches) > 1:
            raise InputError(f"{argument} {name!r} matches {listing(matches)}. Rename all but one.")
        if not matches:
            unsplit = len(self.columns) == 1 and re.search(r"[;,\t]", str(self.columns[0]))
            hint = f" Read the file with the separator {unsplit[0]!r}." if unsplit else ""
            raise InputError(
                f"{argument} {name!r} is not in the data, whose columns are "
                f"{listing(self.columns, 30)}.{hint}"
            )
        return matches[0]

    def column(self, name: Any) -> Column:
        """Return a column, read once."""
        name = self.find(name)
        if name not in self._read:
            stored: Any = self._data[name]
            series = stored if isinstance(stored, pd.Series) else _as_pandas(stored)
            whole = len(self) == len(series)
            self._read[name] = Column(series if whole else series.iloc[self._positions])
        return self._read[name]

    def series(self, name: Any) -> pd.Series:
        """Return a column as it is stored."""
        return self.column(name).series

    def without_empty_rows(self) -> Self:
        """Leave out the rows that are blank in every column, as spreadsheets add them."""
        empty = self._positions
        for position in range(len(self.columns)):
            empty = empty[self._blank(empty, position)]
            if not len(empty):
                return self
        if len(empty) == len(self):
            raise InputError("Every row of data is empty.")
        frame = copy(self)
        frame._positions = np.setdiff1d(self._positions, empty, assume_unique=True)
        frame._read = {}
        frame.skipped = len(empty)
        return frame

    def subset(self, rows: Array) -> Self:
        """Return a view of the rows that are marked true."""
        frame = copy(self)
        frame._positions = self._positions[rows]
        frame._read = {}
        return frame

    def snapshot(self) -> Self:
        """Return a view to keep: it holds no column that was read, and ignores new ones."""
        frame = self.subset(np.ones(len(self), dtype=bool))
        data = self._data
        frame._data = data.copy(deep=False) if isinstance(data, pd.DataFrame) else data.clone()
        return frame

    def native(self, rows: Array) -> Any:
        """Return a copy of some rows, as a pandas or a narwhals frame."""
        if isinstance(self._data, pd.DataFrame):
            return self._data.iloc[self._positions[rows]].copy()
        return self._data[self._positions[rows]]

    def _blank(self, rows: Array, position: int) -> Array:
        """Mark the blanks among some rows of any column, even one of lists or of a shared name."""
        if isinstance(self._data, pd.DataFrame):
            series = self._data.iloc[:, position]
        else:
            series = _as_pandas(self._data[:, position])
        if series.dtype.kind in "biuf":
            return Column(series).blank[rows]
        values = series.array[rows].to_numpy(dtype=object)
        return pd.isna(values) | [isinstance(v, str) and not v.strip() for v in values]

    @property
    def facts(self) -> dict[str, str]:
        """What a display should say about how the rows were read."""
        skipped = {"Empty rows skipped": f"{self.skipped:,}"} if self.skipped else {}
        return skipped | self._counted

    def require(self, ok: Array, name: Any, rule: str, remedy: str = "") -> None:
        """Refuse a column that breaks a rule, naming the rows and their values."""
        if not ok.all():
            rows = self._positions[~ok]
            if isinstance(self._data, pd.DataFrame):
                rows = self._data.index[rows]
            values = self.series(name).loc[~ok].unique()
            remedy = remedy or f"Correct {'them' if len(rows) > 1 else 'it'}."
            raise InputError(
                f"Column {name!r} {rule}, but has {listing(values)} in "
                f"row{'s' * (len(rows) > 1)} {listing(rows)}. {remedy}"
            )

    def numbers(self, name: Any, allow_missing: bool = False, remedy: str = "") -> Array:
        """Read finite numbers, with NaN for blanks if they are allowed."""
        column = self.column(name)
        numbers = column.numbers.copy()
        rule = "must hold plain numbers such as 1234.5 (a missing one is left blank)"
        remedy = _FROM_TIMES.get(column.time_type, "").format(name) or remedy
        self.require(~np.isnan(numbers) | column.blank, name, rule, remedy)
        self.require(~np.isinf(numbers), name, "must be finite")
        if not allow_missing:
            self.require(~np.isnan(numbers), name, "cannot have missing values here")
        return numbers

    def counts(self, name: Any, for_surveys: str = SURVEY) -> Array:
        """Read how many people each row stands for.

        Rounded survey weights look just like counts, so `facts` says how these were taken.
        """
        numbers = self.numbers(name)
        self.require(numbers >= 0, name, "must hold whole numbers of zero or more")
        rule = "is read as counts of identical people, so it must hold whole numbers"
        self.require(numbers == np.round(numbers), name, rule, for_surveys)
        self._counted = {
            "Counts": f"by {name!r}, the {len(self):,} rows stand for {numbers.sum():,.0f} people, "
            f"each taken as separately observed. {for_surveys}"
        }
        return numbers

    def flags(self, name: Any, allow_missing: bool = False) -> Array:
        """Read a yes-or-no column as ones and zeros, with NaN for blanks if they are allowed."""
        codes, _, tokens = self.column(name).distinct
        flags = np.array([*(_FLAGS.get(meaning, np.nan) for meaning in tokens), np.nan])[codes]
        remedy = f"Correct the values or, if they are codes, recode as in data[{name!r}] == code."
        self.require(~np.isnan(flags) | (codes < 0), name, "must be 0 or 1, true or false", remedy)
        if not allow_missing:
            self.require(codes >= 0, name, "cannot have missing values here")
        return flags

    def codes(self, name: Any, levels: Sequence[Any], missing: Iterable[Any] = ()) -> Array:
        """Return each row's place among the levels, or -1 if it is blank or listed as missing."""
        codes, values, tokens = self.column(name).distinct
        absent = {token(value) for value in missing}
        if overlap := [level for level in levels if token(level) in absent]:
            raise InputError(f"{listing(overlap)} is both a level of {name!r} and in missing=.")
        found = [
            -1 if meaning in absent else place
            for meaning, place in zip(tokens, places(values, levels), strict=True)
        ]
        if unknown := [value for value, p in zip(values, found, strict=True) if p is None]:
            raise InputError(
                f"Column {name!r} has {listing(unknown)}, not among its levels "
                f"{listing(levels, 30)}. Correct the values, add the levels or, if they mean that "
                "there is no answer, list them in missing= or leave them blank."
            )
        return np.array([*found, -1])[codes]

    def categories(self, name: Any) -> tuple[Array, list[Any]]:
        """Return codes and the levels found."""
        return self.column(name).categories
