"""Numbers and lists as they are written in sentences and on figures."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bayes_sens._engine.arrays import Array
from bayes_sens._engine.terms import REAL, Parameter


def shown(values: Any, ratio: bool) -> Array:
    """Put an estimand's values on the scale that readers see."""
    with np.errstate(over="ignore"):
        return np.exp(values) if ratio else np.asarray(values, dtype=float)


@dataclass(frozen=True)
class Scale:
    """Writes an estimand's values to the digits that its sampling error supports."""

    ratio: bool
    decimals: int

    @classmethod
    def of(cls, ratio: bool, lower: float, upper: float) -> Self:
        """Keep two significant digits of an interval's width."""
        width = float(np.diff(shown([lower, upper], ratio))[0])
        return cls(ratio, 1 - int(np.floor(np.log10(width / 2))) if 0 < width < np.inf else 3)

    def __call__(self, value: float) -> str:
        """Write one value."""
        number = float(shown(value, self.ratio))
        if np.isinf(number):
            return "∞" if number > 0 else "−∞"
        if self.decimals > 6 or abs(number) >= 1e10:
            digits = self.decimals + np.floor(np.log10(abs(number) or 1))
            return _minus(f"{number:.{int(np.clip(digits, 1, 8))}e}" if number else "0")
        return _minus(f"{round(number, self.decimals) + 0:,.{max(self.decimals, 0)}f}")

    def between(self, lower: float, upper: float) -> str:
        """Write an interval."""
        return f"{self(lower)} to {self(upper)}"

    def exactly(self, value: float) -> str:
        """Write a threshold, with no padding."""
        return brief(float(shown(value, self.ratio)), 6)


def _minus(text: str) -> str:
    return "−" + text[1:] if text.startswith("-") else text


def brief(value: float, digits: int = 3) -> str:
    """Write a number to a few significant digits."""
    rounded = float(f"{value:.{digits}g}") + 0
    return _minus(f"{rounded:,.0f}" if 1e3 <= abs(rounded) < 1e10 else f"{rounded:.{digits}g}")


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
        return {below: "−∞", above: "∞"}.get(value) or brief(value)

    return joined(f"{name} = {stated(parameters[name], v)}" for name, v in values.items())


def sentence(text: str) -> str:
    """Give a text a capital letter and a full stop."""
    return f"{text[:1].upper()}{text[1:].rstrip('.')}."


def clause(text: str) -> str:
    """Take away a sentence's capital letter and full stop."""
    return (text[0].lower() + text[1:] if text[1:2].islower() else text).rstrip(".")
