"""A factor of a formula that is Python code, evaluated on the data or on changed data."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from formulaic import FactorValues
from formulaic.utils.stateful_transforms import stateful_eval

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError
from bayes_sens._data.counted import FUNCTIONS

type Columns = dict[str, Any]  # Arrays of numbers, or categoricals.


@dataclass(frozen=True)
class Expression:
    """Code such as ``np.log(x)``. Where it may look across rows, it is tested by what it does."""

    label: str
    code: str
    inputs: dict[str, tuple[str, tuple]]
    """For each name in the code that is a column: the column, and the types to try giving it."""
    objects: dict[str, Any]
    """The caller's functions and constants, and the statistics of the data."""
    by_row: bool
    """Whether the code itself shows that each row's value depends on that row alone."""
    state: dict[str, Any] = field(default_factory=dict)
    """What formulaic's transforms have learnt, such as a spline's knots."""
    repeats: Array | None = None
    """The counts, if the rows must be repeated."""

    @property
    def columns(self) -> list[str]:
        """The columns on which a row's value depends."""
        return list(dict.fromkeys(column for column, _ in self.inputs.values()))

    def evaluate(self, data: Columns) -> Any:
        """Run the code on some rows."""
        columns = {name: _cast(data[column], to) for name, (column, to) in self.inputs.items()}
        names = FUNCTIONS | self.objects | columns
        try:
            return stateful_eval(self.code, names, None, self.state, None)
        except Exception as error:
            raise InputError(f"{self.label} raises {type(error).__name__}: {error}") from error

    def acts_by_row(self, data: Columns) -> bool:
        """Say whether rows keep their values when alone, trying the ends of each column."""
        if self.by_row:
            return True
        own = {name: data[name] for name in self.columns}
        orders = [getattr(column, "codes", column) for column in own.values()]
        ends = np.unique([(x.argmin(), x.argmax()) for x in orders])[:, None]
        with suppress(InputError, IndexError):
            together = replace(self, state={}).evaluate(own)
            alone = (replace(self, state={}).evaluate(take_rows(own, row)) for row in ends)
            return all(map(_same, alone, (take_rows(together, row) for row in ends), strict=True))
        return False

    def values(self, data: Columns) -> Any:
        """Evaluate on the rows that it was learnt from."""
        if self.repeats is None:
            return self.evaluate(data)
        row = np.repeat(np.arange(len(self.repeats)), self.repeats)
        repeated = self.evaluate({name: data[name][row] for name in self.columns})
        values = take_rows(repeated, np.maximum(np.cumsum(self.repeats) - 1, 0))
        if not _same(take_rows(values, row), repeated):
            raise InputError(
                f"{self.label} differs between the people of one row, so it cannot be used with "
                "counts. Give one row for each person."
            )
        return values

    def values_at(self, data: Columns, column: str, new: Any) -> Any:
        """Evaluate with one column changed, and all that was taken from the data as it was."""
        if column not in self.columns:
            return self.values(data)
        if self.by_row:
            return self.evaluate(data | {column: new})
        old = self.values(data)
        count = len(new)
        before = pd.DataFrame({name: data[name] for name in self.columns})
        both = pd.concat([before, before.assign(**{column: new})], ignore_index=True)
        kind = both.groupby(self.columns, observed=True, sort=False).ngroup().to_numpy()
        twin = np.unique(kind, return_index=True)[1][kind]  # The first row with the same data.
        known = np.flatnonzero(twin < count)
        if _same(take_rows(old, twin[:count]), old):
            if len(known) == len(both):
                return take_rows(old, twin[count:])
            # If the added rows leave every known value alone, they have moved no statistic.
            with suppress(InputError):
                values = self.evaluate({name: both[name].values for name in self.columns})
                if _same(take_rows(values, known), take_rows(old, twin[known])):
                    return take_rows(values, np.arange(count, 2 * count))
        raise InputError(
            f"{self.label} depends on other rows' values of {column!r}, so it is not defined with "
            f"everyone at one level. Give {column!r} a factor of its own, as in center({column}):x."
        )


def _cast(values: Any, types: tuple) -> pd.Series:
    """Give a column the first of some types that changes none of its values."""
    series = pd.Series(values, copy=False)
    for dtype in types:
        cast = series.astype(dtype)
        if not isinstance(values, np.ndarray) or (cast.to_numpy() == values).all():
            return cast
    return series


def take_rows(values: Any, rows: Array) -> Any:
    """Take rows from columns, or from whatever a factor evaluates to."""
    if isinstance(values, FactorValues):
        taken = take_rows(values.__wrapped__, rows)
        return FactorValues(taken, metadata=values.__formulaic_metadata__)
    if isinstance(values, dict):
        return {name: take_rows(column, rows) for name, column in values.items()}
    if isinstance(values, pd.Series | pd.DataFrame):
        return values.iloc[rows].reset_index(drop=True)
    return (values if isinstance(values, pd.Categorical) else np.asarray(values))[rows]


def as_table(values: Any) -> Array:
    """Lay out whatever a factor evaluates to, with a row for each row of the data."""
    values = values.__wrapped__ if isinstance(values, FactorValues) else values
    return np.column_stack(list(values.values()) if isinstance(values, dict) else [values])


def _same(first: Any, second: Any) -> bool:
    one = as_table(first)
    other = as_table(second)
    if one.shape != other.shape:
        return False
    if one.dtype.kind != "f" or other.dtype.kind != "f":
        return bool((one == other).all())
    rounding = 1e-12 * np.abs(other[np.isfinite(other)]).max(initial=0)
    return np.allclose(one, other, rtol=0, atol=rounding, equal_nan=True)
