"""Checks on the values, grids and ranges that users give for sensitivity parameters."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError, check_choice, check_count, check_number, listing
from bayes_sens._core.terms import Parameter
from bayes_sens._numerics.intervals import INTERVALS
from bayes_sens._numerics.search import Spans

type Parameters = Mapping[str, Parameter]


def check_interval(level: float, interval: str) -> None:
    """Refuse an impossible confidence level or an unknown kind of interval."""
    check_number("level", level, 0, 1)
    check_choice("interval", interval, INTERVALS)


def seed(random_seed: int | np.random.Generator | None) -> int:
    """Return a seed that can be shown: the one given, or one drawn."""
    if random_seed is None or isinstance(random_seed, np.random.Generator):
        return int(np.random.default_rng(random_seed).integers(2**32))
    return check_count("random_seed", random_seed, least=0)


def _numbers(parameters: Parameters, given: Mapping[str, Any]) -> dict[str, Array]:
    """Read numbers by parameter name, each within what the model allows."""
    if not isinstance(given, Mapping):
        raise InputError(f"Give a mapping from parameter names to values, not {given!r}.")
    result = {}
    for name, value in given.items():
        if name not in parameters:
            raise InputError(
                f"{name!r} is not a sensitivity parameter of this problem, which has "
                f"{listing(parameters, 30)}."
            )
        numbers = np.atleast_1d(value)
        if numbers.dtype.kind not in "iuf" or numbers.ndim > 1 or not numbers.size:
            raise InputError(f"{name} is {value!r}; give a number or a flat list of numbers.")
        low, high = parameters[name].support
        if (outside := ~((numbers >= low) & (numbers <= high))).any():
            raise _outside(name, numbers[outside], (low, high))
        result[name] = numbers.astype(float)
    return result


def _outside(name: str, values: Iterable[float], allowed: tuple[float, float]) -> InputError:
    return InputError(
        f"{name} = {listing(values)} is outside its allowable range, "
        f"{allowed[0]:.6g} to {allowed[1]:.6g}. Give a value inside it."
    )


def held_values(
    parameters: Parameters, at: Mapping[str, float], varied: Collection[str] = ()
) -> dict[str, float]:
    """Return a value for every parameter that is not varied: the given one, or its null."""
    given = given_values(parameters, at, varied)
    held = {name: given.get(name, p.null) for name, p in parameters.items() if name not in varied}
    for name, value in held.items():
        low, high = parameters[name].range
        if value < low or value > high:
            raise InputError(
                f"{name} is left at its null, {value:g}, which is outside its allowable range, "
                f"{low:.6g} to {high:.6g}. Give it a value inside that in at=."
            )
    return held


def given_values(
    parameters: Parameters, at: Mapping[str, float], varied: Collection[str] = ()
) -> dict[str, float]:
    """Read single values, each within its allowable range."""
    given = {}
    for name, numbers in _numbers(parameters, at).items():
        if name in varied or len(numbers) > 1:
            raise InputError(f"at takes one value for {name}, and only if it is not being varied.")
        low, high = parameters[name].range
        if not low <= numbers[0] <= high:
            raise _outside(name, numbers, (low, high))
        given[name] = float(numbers[0])
    return given


def grid_axes(parameters: Parameters, grid: Mapping[str, Any]) -> dict[str, Array]:
    """Read the values of a sweep."""
    if not (axes := _numbers(parameters, grid)):
        raise InputError(f"Name a parameter to sweep. This problem has {listing(parameters, 30)}.")
    return axes


def spans(parameters: Parameters, ranges: Mapping[str, Any]) -> tuple[Spans, list[str]]:
    """Read ranges, cut to what the data allow. Also return a note on each that was cut."""
    result = {}
    notes = []
    for name, numbers in _numbers(parameters, ranges).items():
        if len(numbers) > 2 or numbers[0] > numbers[-1]:
            raise InputError(f"The range of {name} is {ranges[name]!r}; give (low, high).")
        low, high = parameters[name].range
        if numbers[-1] < low or numbers[0] > high:
            raise _outside(name, numbers, (low, high))
        result[name] = (max(float(numbers[0]), low), min(float(numbers[-1]), high))
        if result[name] != (numbers[0], numbers[-1]):
            notes.append(f"The data allow {name} only from {low:.4g} to {high:.4g}.")
    return result, notes


def check_effective(parameters: Parameters, varied: Iterable[str], values: Mapping) -> None:
    """Refuse to vary a parameter that has no effect: a flat line would read as "robust"."""
    for name in varied:
        needs = parameters[name].needs
        if needs and all(np.all(values[other] == parameters[other].null) for other in needs):
            other = parameters[needs[0]]
            raise InputError(
                f"{name} has no effect while {other.name} is {other.null:g}. Set {other.name} "
                f'too, as in at={{"{other.name}": ...}}.'
            )
