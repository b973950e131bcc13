"""What the values in one column mean, however they are spelt or stored."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from datetime import date, timedelta
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError

type Token = str | float

EXACT_INTEGERS = 2**53  # Past it, identifiers that differ can be the same float.
MOST_AMOUNTS = 12  # Up to so many values such as "10 mg" are categories.
_PLAIN_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?")
_NUMBER_LIKE = re.compile(r"[<>~$€£]?\s*[+-]?[.,' ]*\d[\d.,' ]*(e[+-]\d+|%)?")
_WITH_UNIT = re.compile(r"[+-]?[\d.,]+ \D+\d?")
_TRUTHS = {"true": 1.0, "false": 0.0}
_GAPS = {"na", "n/a", "#n/a", "<na>", "nan", "null", "missing", ".", "-", "?"}


def token(value: Any) -> Token:
    """Reduce a value to what it means: case, spacing and storage type do not count."""
    if not isinstance(value, str):
        if isinstance(value, Integral) and abs(int(value)) > EXACT_INTEGERS:
            return int(value)
        if isinstance(value, Real | np.bool_):
            return float(value)
        value = str(value)
    if not value.isascii():
        value = unicodedata.normalize("NFKC", value)
        value = value.replace("\N{MINUS SIGN}", "-").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
        value = value.strip().strip("\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}")
    text = " ".join(value.casefold().split())
    if not _PLAIN_NUMBER.fullmatch(text):
        return _TRUTHS.get(text, text)
    number = float(text)
    return int(text) if EXACT_INTEGERS <= number < np.inf and text.isdigit() else number


def places(values: Iterable[Any], levels: Sequence[Any]) -> list[int | None]:
    """Find values among levels: as they are spelt if possible, otherwise by what they mean."""
    spelt = _unambiguous(str(level).strip() for level in levels)
    meant = _unambiguous(map(token, levels))
    return [
        meant.get(token(value)) if (place := spelt.get(str(value).strip())) is None else place
        for value in values
    ]


def _unambiguous(keys: Iterable[Token]) -> dict[Token, int | None]:
    """Map each key to its place, or to None if it is repeated."""
    found: dict[Token, int | None] = {}
    for place, key in enumerate(keys):
        found[key] = None if key in found else place
    return found


class Column:
    """One column. Each distinct value is interpreted once, when it is first needed."""

    def __init__(self, series: pd.Series) -> None:
        self.series = series
        self.is_categorical = isinstance(series.dtype, pd.CategoricalDtype)
        self.stores_numbers = series.dtype.kind in "biuf"

    @cached_property
    def distinct(self) -> tuple[Array, list[Any], list[Token]]:
        """Each row's place among the distinct values (-1 if blank), those values, their tokens."""
        try:
            codes, uniques = self.series.array.factorize()
        except TypeError:
            raise InputError(
                f"Column {self.series.name!r} holds lists or the like. Give one value in each row."
            ) from None
        values = uniques.tolist()
        tokens = [token(value) for value in values]
        filled = [i for i, meaning in enumerate(tokens) if meaning != "" and meaning == meaning]
        if len(filled) == len(values):
            return codes, values, tokens
        renumbered = np.full(len(values) + 1, -1)
        renumbered[filled] = np.arange(len(filled))
        return renumbered[codes], [values[i] for i in filled], [tokens[i] for i in filled]

    @cached_property
    def numbers(self) -> Array:
        """The plain numbers, with NaN for anything else. It may share the caller's memory."""
        if self.stores_numbers:
            return self.series.to_numpy(dtype=float, na_value=np.nan)
        codes, _, tokens = self.distinct
        return np.array([*(np.nan if isinstance(t, str) else t for t in tokens), np.nan])[codes]

    @cached_property
    def blank(self) -> Array:
        """Marks the rows that hold nothing."""
        return np.isnan(self.numbers) if self.stores_numbers else self.distinct[0] < 0

    @cached_property
    def is_quantity(self) -> bool:
        """Whether it holds numbers or truth values, even if stored as text or badly typed."""
        if self.stores_numbers or self.is_categorical:
            return self.stores_numbers
        codes, values, tokens = self.distinct
        counts = np.bincount(codes + 1, minlength=len(values) + 1)[1:]
        like = [
            _NUMBER_LIKE.fullmatch(meaning) is not None
            if isinstance(meaning, str)
            else not (isinstance(value, str) and value.strip().casefold() in _TRUTHS)
            for value, meaning in zip(values, tokens, strict=True)
        ]
        amounts = [isinstance(t, str) and _WITH_UNIT.fullmatch(t) is not None for t in tokens]
        if sum(amounts) > MOST_AMOUNTS:
            like = np.logical_or(like, amounts)
        stated = [meaning not in _GAPS for meaning in tokens]
        return bool(2 * counts[like].sum() > counts[stated].sum())

    @property
    def time_type(self) -> type | None:
        """Whether it holds dates or durations, and which."""
        values = [] if self.stores_numbers or self.is_categorical else self.distinct[1][:1]
        return next(
            (kind for v in values for kind in (date, timedelta) if isinstance(v, kind)), None
        )

    @property
    def has_labels(self) -> bool:
        """Whether any value is neither a plain number nor a usual way to write a gap."""
        return not self.stores_numbers and any(
            isinstance(meaning, str) and meaning not in _GAPS for meaning in self.distinct[2]
        )

    @cached_property
    def categories(self) -> tuple[Array, list[Any]]:
        """Codes, and the levels found, each in its most common spelling.

        A categorical column keeps its own order. Others are sorted, so that row order is moot.
        """
        codes, values, tokens = self.distinct
        counts = np.bincount(codes + 1, minlength=len(values) + 1)[1:].tolist()
        tidy = [" ".join(v.split()) if isinstance(v, str) else v for v in values]
        spelling = dict(zip(tokens, tidy, strict=True))
        if len(spelling) < len(tokens):
            totals: dict[tuple[Token, Any], int] = {}
            for key, count in zip(zip(tokens, tidy, strict=True), counts, strict=True):
                totals[key] = totals.get(key, 0) + count
            spelling = dict(sorted(totals, key=lambda key: (totals[key], str(key[1]))))
        if self.is_categorical:
            declared = dict.fromkeys(map(token, self.series.cat.categories))
            order = [meaning for meaning in declared if meaning in spelling]
        else:
            order = sorted(t for t in spelling if not isinstance(t, str))
            order += sorted(t for t in spelling if isinstance(t, str))
        place = {meaning: i for i, meaning in enumerate(order)}
        return np.array([*(place[t] for t in tokens), -1])[codes], [spelling[t] for t in order]
