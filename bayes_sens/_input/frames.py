"""Columns of a pandas or polars frame, read as people really save them."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from copy import copy
from numbers import Real
from os import PathLike
from typing import Any, Self

import narwhals as nw
import numpy as np
import pandas as pd

from bayes_sens._engine.arrays import Array
from bayes_sens._errors import InputError, listing

_PLAIN_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?")
_NUMBER_LIKE = re.compile(r"[<>~$€£]?\s*[+-]?[\d.,' ]*\d[\d.,]*\s*%?")
_FLAGS = {1.0: 1.0, "yes": 1.0, "y": 1.0, "t": 1.0, 0.0: 0.0, "no": 0.0, "n": 0.0, "f": 0.0}


def token(value: Any) -> str | float:
    """Reduce a value to what it means: case, spacing and storage type do not count."""
    if isinstance(value, Real | np.bool_):
        return float(value)
    text = " ".join(unicodedata.normalize("NFKC", str(value)).casefold().split())
    text = text.replace("\N{MINUS SIGN}", "-").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    text = text.strip("\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}")
    if _PLAIN_NUMBER.fullmatch(text):
        return float(text)
    return {"true": 1.0, "false": 0.0}.get(text, text)


def _is_number_like(value: Any) -> bool:
    if str(value).strip().casefold() in {"true", "false"}:
        return False
    meaning = token(value)
    return not isinstance(meaning, str) or bool(_NUMBER_LIKE.fullmatch(meaning))


def _as_pandas(data: Any) -> pd.DataFrame:
    if isinstance(data, pd.DataFrame):
        return data
    frame = nw.from_native(data, eager_only=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        hint = " Check the arguments' order, and read a file with pd.read_csv."
        raise InputError(
            f"data must be a pandas or polars DataFrame, not {type(data).__name__}."
            + hint * isinstance(data, str | PathLike)
        )
    columns = {}
    for name, dtype in frame.schema.items():
        values = frame[name].to_numpy() if dtype.is_numeric() else frame[name].to_list()
        ordered = isinstance(dtype, nw.Enum)
        columns[name] = pd.Categorical(values, dtype.categories) if ordered else values
    return pd.DataFrame(columns, copy=False)


class Frame:
    """A read-only view of the user's data."""

    def __init__(self, data: Any) -> None:
        self._data = _as_pandas(data)
        self._positions = np.arange(len(self._data))
        self.columns = list(self._data.columns)
        self.skipped = 0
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

    def series(self, name: Any) -> pd.Series:
        """Return a column as it is stored."""
        column: Any = self._data[self.find(name)]
        return column.iloc[self._positions] if self.skipped else column

    def _distinct(self, name: Any) -> tuple[Array, list[Any]]:
        """Return each row's place among the distinct values, or -1 if blank, and those values."""
        codes, uniques = pd.factorize(self.series(name))
        values = uniques.tolist()
        blank = np.array([token(value) == "" or value != value for value in values] + [True])
        renumbered = np.where(blank, -1, np.cumsum(~blank) - 1)
        return renumbered[codes], [v for v, b in zip(values, blank, strict=False) if not b]

    def _stored_numbers(self, name: Any) -> Array | None:
        column = self.series(name)
        if not pd.api.types.is_numeric_dtype(column):
            return None
        return column.to_numpy(dtype=float, na_value=np.nan, copy=True)

    def blank(self, name: Any) -> Array:
        """Mark the rows with nothing in a column."""
        numbers = self._stored_numbers(name)
        return self._distinct(name)[0] < 0 if numbers is None else np.isnan(numbers)

    def without_empty_rows(self) -> Self:
        """Leave out the rows that are blank in every column, as spreadsheets add them."""
        empty = np.arange(len(self))
        for position in range(len(self.columns)):
            column = self._data.iloc[self._positions[empty], position]
            empty = empty[Frame(column.to_frame("column")).blank("column")]
            if not len(empty):
                return self
        if len(empty) == len(self):
            raise InputError("Every row of data is empty.")
        frame = copy(self)
        frame._positions, frame.skipped = np.delete(self._positions, empty), len(empty)
        return frame

    @property
    def facts(self) -> dict[str, str]:
        """What a display should say about how the rows were read."""
        return {"Empty rows skipped": f"{self.skipped:,}"} if self.skipped else {}

    def require(self, ok: Array, name: Any, rule: str, remedy: str = "") -> None:
        """Refuse a column that breaks a rule, naming the rows and their values."""
        if not ok.all():
            rows = self._data.index[self._positions[~ok]]
            values = self.series(name).loc[~ok].unique()
            remedy = remedy or f"Correct or remove {'them' if len(rows) > 1 else 'it'}."
            raise InputError(
                f"Column {name!r} {rule}, but has {listing(values)} in "
                f"row{'s' * (len(rows) > 1)} {listing(rows)}. {remedy}"
            )

    def looks_numeric(self, name: Any) -> bool:
        """Say whether a column holds numbers, even if they are stored as text or badly typed."""
        column = self.series(name)
        if isinstance(column.dtype, pd.CategoricalDtype) or pd.api.types.is_bool_dtype(column):
            return False
        if pd.api.types.is_numeric_dtype(column):
            return True
        codes, values = self._distinct(name)
        numeric = np.array([_is_number_like(value) for value in values])
        return bool(len(values) and numeric[codes[codes >= 0]].mean() > 0.5)

    def numbers(self, name: Any, allow_missing: bool = False) -> Array:
        """Read finite numbers, with NaN for blanks if they are allowed."""
        numbers = self._stored_numbers(name)
        if numbers is None:
            codes, values = self._distinct(name)
            read = [t if isinstance(t := token(value), float) else np.nan for value in values]
            numbers = np.array([*read, np.nan])[codes]
            rule = "must hold plain numbers such as 1234.5 (a missing one is left blank)"
            self.require(~np.isnan(numbers) | (codes < 0), name, rule)
        self.require(~np.isinf(numbers), name, "must be finite")
        if not allow_missing:
            self.require(~np.isnan(numbers), name, "cannot have missing values here")
        return numbers

    def counts(self, name: Any) -> Array:
        """Read frequencies."""
        numbers = self.numbers(name)
        whole = (numbers >= 0) & (numbers == np.round(numbers))
        self.require(whole, name, "must hold whole numbers of zero or more")
        return numbers

    def flags(self, name: Any, allow_missing: bool = False) -> Array:
        """Read a yes-or-no column as ones and zeros, with NaN for blanks if they are allowed."""
        codes, values = self._distinct(name)
        flags = np.array([*(_FLAGS.get(token(value), np.nan) for value in values), np.nan])[codes]
        remedy = f"Correct the values or, if they are codes, recode as in data[{name!r}] == code."
        self.require(~np.isnan(flags) | (codes < 0), name, "must be 0 or 1, true or false", remedy)
        if not allow_missing:
            self.require(codes >= 0, name, "cannot have missing values here")
        return flags

    def codes(self, name: Any, levels: Sequence[Any], missing: Iterable[Any] = ()) -> Array:
        """Return each row's place among the levels, or -1 if it is blank or listed as missing."""
        codes, values = self._distinct(name)
        absent = {token(value) for value in missing}
        if overlap := [level for level in levels if token(level) in absent]:
            raise InputError(f"{listing(overlap)} is both a level of {name!r} and in missing=.")
        places = [-1 if token(value) in absent else place(value, levels) for value in values]
        if unknown := [value for value, p in zip(values, places, strict=True) if p is None]:
            raise InputError(
                f"Column {name!r} has {listing(unknown)}, not among its levels "
                f"{listing(levels, 30)}. Correct the values, add the levels or, if they mean that "
                "there is no answer, list them in missing= or leave them blank."
            )
        return np.array([*places, -1])[codes]

    def categories(self, name: Any) -> tuple[Array, list[Any]]:
        """Return codes and the levels found, each in its most common spelling.

        A categorical column keeps its own order. Others are sorted, so that row order is moot.
        """
        codes, values = self._distinct(name)
        frequency = np.bincount(codes[codes >= 0], minlength=len(values))
        tidy = [" ".join(v.split()) if isinstance(v, str) else v for v in values]
        spellings: dict[Any, dict[Any, int]] = {}
        for value, count in zip(tidy, frequency.tolist(), strict=True):
            seen = spellings.setdefault(token(value), {})
            seen[value] = seen.get(value, 0) + count
        dtype = self.series(name).dtype
        if isinstance(dtype, pd.CategoricalDtype):
            order = [t for t in dict.fromkeys(map(token, dtype.categories)) if t in spellings]
        else:
            order = sorted(spellings, key=lambda t: (isinstance(t, str), t))
        levels = [max(spellings[t].items(), key=lambda s: (s[1], str(s[0])))[0] for t in order]
        places = {t: i for i, t in enumerate(order)}
        return np.array([*(places[token(value)] for value in values), -1])[codes], levels


def place(value: Any, levels: Sequence[Any]) -> int | None:
    """Find a value among levels: as it is spelt if possible, otherwise by what it means."""
    for key in (lambda v: str(v).strip(), token):
        matches = [i for i, level in enumerate(levels) if key(level) == key(value)]
        if len(matches) == 1:
            return matches[0]
    return None
