"""The studies of a meta-analysis, read from a frame."""

from dataclasses import dataclass

import numpy as np

from bayes_sens._engine.arrays import Array
from bayes_sens._engine.intervals import critical_value
from bayes_sens._errors import InputError, check_choice, check_number, check_size
from bayes_sens._input.frames import Frame

MOST_STUDIES = 50_000
DIRECTIONS = {"positive": 1.0, "negative": -1.0}


@dataclass(frozen=True)
class Studies:
    """Each study's effect and its variance, on the scale of the analysis."""

    effect: Array
    variance: Array

    def __len__(self) -> int:
        return len(self.effect)

    @property
    def se(self) -> Array:
        """The standard errors."""
        return np.sqrt(self.variance)


def direction(favours: str) -> float:
    """Return the sign of the effects that publication favours."""
    check_choice("favours", favours, DIRECTIONS)
    return DIRECTIONS[favours]


def read_studies(
    frame: Frame, effect: str, spread: dict[str, str | None], ratio: bool, limits_level: float
) -> Studies:
    """Read effects with a ``variance``, an ``se``, or ``lower`` and ``upper`` limits."""
    given = {key: frame.find(name, key) for key, name in spread.items() if name is not None}
    if set(given) not in ({"variance"}, {"se"}, {"lower", "upper"}):
        raise InputError(
            "Give the studies' precision in one way: variance=, se=, or both lower= and upper=. "
            f"You gave {', '.join(given) or 'none'}."
        )
    check_size("studies", len(frame), MOST_STUDIES, "Analyse groups of them separately.")
    if len(frame) < 2:
        raise InputError(f"A meta-analysis needs at least 2 studies; the data hold {len(frame)}.")
    effect = frame.find(effect, "effect")
    if "lower" in given:
        return _from_limits(frame, [given["lower"], effect, given["upper"]], ratio, limits_level)
    ((kind, name),) = given.items()
    values = frame.numbers(name)
    frame.require(values > 0, name, "must be positive")
    return Studies(frame.numbers(effect), values if kind == "variance" else values**2)


def _from_limits(frame: Frame, names: list[str], ratio: bool, level: float) -> Studies:
    columns = np.array([frame.numbers(name) for name in names])
    if ratio:
        for name, values in zip(names, columns, strict=True):
            remedy = "With limits and ratio=True, give the ratios as printed."
            frame.require(values > 0, name, "must be a positive ratio, not its log", remedy)
        columns = np.log(columns)
    lower, effect, upper = columns
    frame.require(upper > lower, names[2], f"must exceed {names[0]!r}")
    frame.require((lower <= effect) & (effect <= upper), names[1], "must lie between its limits")
    if not ratio and _look_like_ratios(columns):
        raise InputError(
            f"The limits of {names[1]!r} are symmetric on the log scale and not on their own, as "
            "those of a ratio are. Pass ratio=True or, if it is no ratio, give se= instead."
        )
    critical = critical_value(check_number("limits_level", level, 0, 1))
    return Studies(effect, ((upper - lower) / (2 * critical)) ** 2)


def _look_like_ratios(columns: Array) -> bool:
    """Say whether estimates lie off their intervals' centres in a way that logs remove."""
    if columns.min() <= 0:
        return False
    plain, logged = (np.median(0.5 - (x - a) / (b - a)) for a, x, b in (columns, np.log(columns)))
    return bool(plain > 0.04 and abs(logged) < plain / 3)
