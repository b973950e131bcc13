"""Numbers and lists as they are written in sentences and on figures."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bayes_sens._core.arrays import Array
from bayes_sens._core.terms import REAL, UNIT, Estimand, Parameter

MOST_NAMED = 4  # Parameters that one sentence lists.


def shown(values: Any, ratio: bool) -> Array:
    """Put an estimand's values on the scale that readers see."""
    with np.errstate(over="ignore"):
        return np.exp(values) if ratio else np.asarray(values, dtype=float)


@dataclass(frozen=True)
class Scale:
    """Writes an estimand's values to the digits that its sampling error supports.

    Each keeps at least two significant digits, and enough to stay on its side of every threshold.
    """

    ratio: bool
    decimals: int | None
    """None if the interval has no finite width to set them."""
    thresholds: tuple[float, ...] = ()
    """On the scale that readers see."""
    negligible: float = 0.0
    """The size below which a value is zero but for rounding error."""

    @classmethod
    def of(cls, estimand: Estimand, lower: float, upper: float, value: float | None) -> Self:
        """Keep two significant digits of an interval's half width."""
        low, high = shown([lower, upper], estimand.ratio).tolist()
        half = (high - low) / 2
        decimals = 1 - _magnitude(half) if 0 < half < np.inf else None
        thresholds = shown(
            [x for x in (value, estimand.reference) if x is not None], estimand.ratio
        )
        nearer = min((abs(end) for end in (low, high) if 0 < abs(end) < np.inf), default=0.0)
        negligible = 0.0 if is_ratio(estimand) else 1e-9 * nearer
        return cls(estimand.ratio, decimals, tuple(thresholds), negligible)

    def __call__(self, value: float) -> str:
        """Write one value."""
        number = float(shown(value, self.ratio))
        if not np.isfinite(number):
            return brief(number)
        if abs(number) <= self.negligible:
            return f"{0:.{self.decimals if self.decimals in range(7) else 0}f}"
        magnitude = _magnitude(number)
        least = 3 if self.decimals is None else max(2, magnitude + 1 + self.decimals)
        is_extreme = not -6 <= magnitude < 10
        digits = _digits(number, min(least, 9 if is_extreme else 15), self.thresholds)
        if is_extreme:
            return _minus(f"{number:.{digits - 1}e}")
        decimals = digits - 1 - magnitude
        return _minus(f"{round(number, decimals):,.{max(decimals, 0)}f}")

    def between(self, lower: float, upper: float) -> str:
        """Write an interval."""
        return f"{self(lower)} to {self(upper)}"

    def exactly(self, value: float) -> str:
        """Write a threshold, with no padding."""
        return brief(float(shown(value, self.ratio)), 6)


def is_ratio(estimand: Estimand) -> bool:
    """Say whether readers see a ratio: the estimand itself, or the one whose log it is."""
    return estimand.ratio or (estimand.reference == 1 and estimand.support[0] == 0)


def _magnitude(number: float) -> int:
    return int(np.floor(np.log10(abs(number))))


def _digits(number: float, least: int, thresholds: Iterable[float]) -> int:
    """Return the fewest significant digits at which rounding meets and crosses no threshold."""
    marks = np.array([t for t in thresholds if abs(number - t) > 1e-9 * abs(number)])
    for digits in range(least, 12):
        if (np.sign(float(f"{number:.{digits}g}") - marks) == np.sign(number - marks)).all():
            return digits
    return max(least, 12)


def _minus(text: str) -> str:
    return "−" + text[1:] if text.startswith("-") else text


def brief(value: float, digits: int = 3, thresholds: Iterable[float] = ()) -> str:
    """Write a number to a few significant digits, and on its own side of any thresholds."""
    if not np.isfinite(value):
        return "undefined" if np.isnan(value) else "∞" if value > 0 else "−∞"
    digits = _digits(value, digits, thresholds)
    rounded = float(f"{value:.{digits}g}") + 0
    return _minus(f"{rounded:,.12g}" if 1e3 <= abs(rounded) < 1e10 else f"{rounded:.{digits}g}")


def place(parameter: Parameter, value: float) -> str:
    """Write a parameter's value, which rounding must not put at its null or at an end."""
    return brief(value, 3, [x for x in (parameter.null, *parameter.support) if np.isfinite(x)])


def percent(share: float) -> str:
    """Write a simulated probability, which never claims certainty."""
    return "under 1%" if share < 0.01 else "over 99%" if share > 0.99 else f"{share:.0%}"


def level_text(level: float) -> str:
    """Write an interval's level."""
    return f"{100 * level:g}%"


def joined(items: Iterable[str], word: str = "and") -> str:
    """Join words as in a sentence."""
    *rest, last = items
    return f"{', '.join(rest)} {word} {last}" if rest else last


def settings(values: Mapping[str, float], parameters: Mapping[str, Parameter]) -> str:
    """Write the values at which parameters are held, with infinities for their stand-ins."""

    def stated(parameter: Parameter, value: float) -> str:
        below, above = parameter.stand_in(REAL)
        return {below: "−∞", above: "∞"}.get(value) or place(parameter, value)

    return joined(f"{name} = {stated(parameters[name], v)}" for name, v in values.items())


def listed(names: list[str]) -> str:
    """Name a few sensitivity parameters, or count many."""
    return joined(names) if len(names) <= MOST_NAMED else f"{len(names)} sensitivity parameters"


def no_effect(names: list[str], estimand: Estimand) -> str:
    """Say that some parameters cannot move an estimand."""
    return f"{listed(names)} {'has' if len(names) == 1 else 'have'} no effect on {estimand.name}"


def sharing(parameters: Iterable[Parameter], estimand: Estimand) -> str:
    """Say which parameters cancel in a comparison. Only a plain probability is surely none."""
    shared = [parameter for parameter in parameters if parameter.shared_by]
    if not shared or (estimand.reference is None and estimand.support == UNIT):
        return ""
    columns = joined(dict.fromkeys(column for p in shared for column in p.shared_by))
    subject = listed([parameter.name for parameter in shared])
    subject = f"Each of {subject}" if len(shared) > 1 else subject
    return (
        f"{subject} is shared by the levels of {columns}, so it largely cancels when they are "
        "compared; by= gives each level its own."
    )


def sentence(text: str) -> str:
    """Give a text a capital letter and a full stop."""
    return f"{text[:1].upper()}{text[1:].rstrip('.')}."


def clause(text: str) -> str:
    """Take away a sentence's capital letter and full stop."""
    return (text[0].lower() + text[1:] if text[1:2].islower() else text).rstrip(".")
