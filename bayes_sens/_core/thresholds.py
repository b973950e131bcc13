"""The value at which a user's conclusion changes."""

from typing import Any

from bayes_sens._core.errors import InputError, check_number
from bayes_sens._core.terms import Estimand


def check_threshold(estimand: Estimand, value: Any, argument: str = "value") -> float:
    """Return a threshold, refusing one that was plainly given on another scale."""
    value = check_number(argument, value)
    (low, high) = estimand.support
    if estimand.ratio and value == 1:
        raise InputError(
            f"{argument} is 1, but {estimand.name} is a log ratio. Give 0 for no effect, or the "
            "log of another ratio, such as np.log(1.25)."
        )
    if estimand.reference == 1 and value == 0:
        raise InputError(
            f"{argument} is 0, but {estimand.name} is a ratio, not its log. Give 1 for no effect."
        )
    if not low <= value <= high:
        raise InputError(
            f"{argument} is {value:g}, but {estimand.name} lies between {low:g} and {high:g}. "
            "Give it on that scale."
        )
    return value


def tipping_value(estimand: Estimand, value: Any) -> float:
    """Return the given threshold or, without one, the value that means no effect."""
    return estimand.reference or 0.0 if value is None else check_threshold(estimand, value)
