"""Result tables: data frames at full precision that round, and add notes, only when shown."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from html import escape
from typing import Any, Self

import numpy as np
import pandas as pd

from bayes_sens._core.arrays import Array
from bayes_sens._core.terms import Estimand

_LIMITS = ("estimate", "lower", "upper")


class Table(pd.DataFrame):
    """A data frame whose display includes ``attrs["notes"]`` and shows ratios as ratios."""

    @property
    def _constructor(self) -> Any:
        return Table

    def annotated(self, estimands: Mapping[str, Estimand], notes: Iterable[str]) -> Self:
        """Record what the estimands are, and the notes to print below the table."""
        self.attrs = {
            "ratios": [name for name, estimand in estimands.items() if estimand.ratio],
            "estimands": {name: dict(vars(estimand)) for name, estimand in estimands.items()},
            "notes": list(dict.fromkeys(notes)),
        }
        return self

    def xs(self, key: Any, axis: Any = 0, level: Any = None, drop_level: bool = True) -> Any:  # pyright: ignore
        """Select as pandas does for ``loc``, and remember which estimand's rows were chosen."""
        part = super().xs(key, axis, level, drop_level)
        is_one = isinstance(part, Table) and "estimand" not in part.index.names
        if is_one and "estimand" in self.index.names and self.attrs.get("ratios"):
            whole = super().xs(key, axis, level, drop_level=False)
            part.attrs["estimand"] = whole.index.get_level_values("estimand")[0]
        return part

    def _ratio_rows(self) -> Array:
        ratios = self.attrs.get("ratios", ())
        if "estimand" in self.index.names:
            return self.index.get_level_values("estimand").isin(ratios)
        if "estimand" in self.columns:
            return np.isin(self["estimand"], ratios)
        names = (
            [self.attrs["estimand"]] if "estimand" in self.attrs else self.attrs.get("estimands")
        )
        return np.full(len(self), bool(names) and set(names or ()) <= set(ratios))

    def _shown(self) -> tuple[pd.DataFrame, list[str]]:
        frame = pd.DataFrame(self, copy=True)
        notes = list(self.attrs.get("notes", ()))
        if set(_LIMITS) <= set(frame.columns) and (rows := self._ratio_rows()).any():
            for column in _LIMITS:
                with np.errstate(over="ignore"):
                    ratio = np.where(rows, np.exp(frame[column].to_numpy(dtype=float)), np.nan)
                frame["ratio" if column == "estimate" else f"ratio_{column}"] = ratio
            notes.append("The ratio columns are for display: the table holds their logs.")
        return frame, notes

    def __repr__(self) -> str:
        frame, notes = self._shown()
        return "\n".join([frame.to_string(float_format=show, na_rep="", max_rows=200), *notes])

    def _repr_html_(self) -> str:
        return self.as_html()

    def as_html(self, max_rows: int | None = 200) -> str:
        """Return the rounded table and its notes as HTML."""
        frame, notes = self._shown()
        table = frame.to_html(float_format=show, na_rep="", max_rows=max_rows, border=0)
        return table + "".join(f"<p>{escape(note)}</p>" for note in notes)


def show(value: float) -> str:
    """Round a number for display."""
    if abs(value) >= 1e3 and abs(value) < 1e9:
        return f"{value:.2f}"
    return f"{value:.4f}" if 0.01 <= abs(value) < 1e3 or value == 0 else f"{value:.3g}"


@dataclass(frozen=True)
class Row:
    """One method's results for every estimand."""

    limits: Array
    estimate: Array | None = None
    shown: Array | None = None
    """The estimands to which it applies, if not all."""


def method_table(estimands: list[str], rows: Mapping[str, Row]) -> Table:
    """Lay out results by estimand and method."""
    index = []
    data = []
    for i, estimand in enumerate(estimands):
        for method, row in rows.items():
            if row.shown is None or row.shown[i]:
                index.append((estimand, method))
                data.append(
                    [np.nan if row.estimate is None else row.estimate[i], *row.limits[:, i]]
                )
    return Table(data, index=ordered_index(index, ["estimand", "method"]), columns=list(_LIMITS))


def ordered_index(labels: list[tuple], names: list[str]) -> pd.MultiIndex:
    """Build an index whose levels keep their first order, so pandas sees it as sorted."""
    columns = list(zip(*labels, strict=True))
    levels = [list(dict.fromkeys(column)) for column in columns]
    codes = [[level.index(x) for x in c] for level, c in zip(levels, columns, strict=True)]
    return pd.MultiIndex(levels=levels, codes=codes, names=names)
