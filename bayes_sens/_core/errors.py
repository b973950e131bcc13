"""The errors and warnings that users see."""

from collections.abc import Collection, Iterable
from itertools import islice
from numbers import Integral, Real
from typing import Any

import numpy as np


class InputError(ValueError):
    """The data or an argument cannot be used. The message names the cause and the remedy."""


class ConvergenceError(InputError):
    """A solver found no solution for these data or values, so there is no result to report."""


class SamplingWarning(UserWarning):
    """The posterior draws failed a diagnostic check."""


def listing(values: Iterable[Any], most: int = 8) -> str:
    """Quote the first few values for a message."""
    first = [v.item() if isinstance(v, np.generic) else v for v in islice(values, most + 1)]
    shown = ", ".join(repr(value)[:60] for value in first[:most])
    return shown + ", ..." if len(first) > most else shown or "none"


def check_choice(argument: str, value: Any, choices: Collection[Any]) -> None:
    """Refuse a value that is not among the choices."""
    if value not in list(choices):
        raise InputError(f"{argument} is {value!r}; choose one of {listing(choices, 30)}.")


def check_number(argument: str, value: Any, low: float = -np.inf, high: float = np.inf) -> float:
    """Return a number that lies strictly between two limits, or refuse it."""
    if not isinstance(value, Real) or not low < float(value) < high:
        raise InputError(f"{argument} is {value!r}; give a number between {low:g} and {high:g}.")
    return float(value)


def check_count(argument: str, value: Any, least: int = 1) -> int:
    """Return a whole number of at least ``least``, or refuse it."""
    if not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{argument} is {value!r}; give a whole number of at least {least}.")
    return int(value)


def check_size(what: str, size: float, limit: int, remedy: str) -> None:
    """Refuse a job past its stated limit, before any memory is taken."""
    if size > limit:
        raise InputError(f"This needs {int(size):,} {what}; the limit is {limit:,}. {remedy}")
