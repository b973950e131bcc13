"""The studies of a meta-analysis, read from a frame."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError, check_choice, check_number, check_size, listing
from bayes_sens._data.frames import Frame
from bayes_sens._numerics.intervals import critical_value

MOST_STUDIES = 50_000
DIRECTIONS = {"positive": 1.0, "negative": -1.0}
LOGS_REMARK = (
    "The effects were read as log ratios, the scale of their standard errors. All are positive: "
    "if they are the ratios themselves, take logs first."
)
VARIANCE_NAME = re.compile(r"variance|(?<![a-z])v(\d*i|ari?|yi?)?(?![a-z])", re.IGNORECASE)
SD_NAME = re.compile(r"(?<![a-z])(se|sei|sd|std|stderr|sqrt|root)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Studies:
    """Each study's effect and its variance, on the scale of the analysis."""

    effect: Array
    variance: Array
    source: str = ""
    """Where the variances come from, in words."""
    remarks: tuple[str, ...] = ()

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


def named_as_variance(name: Any) -> Any:
    """Return a column given without a keyword, if its name says that it holds variances."""
    if isinstance(name, str | int) and (
        SD_NAME.search(str(name)) or not VARIANCE_NAME.search(str(name))
    ):
        raise InputError(
            f"Say what column {name!r} holds: se={name!r} for standard errors, or "
            f"variance={name!r} for variances."
        )
    return name


def read_labels(frame: Frame, label: str | None) -> list[str]:
    """Read the studies' names, which must differ, or number the studies."""
    if label is None:
        return [str(row + 1) for row in range(len(frame))]
    column = frame.column(frame.find(label, "label"))
    labels = [str(name) for name in column.series]
    given = Counter(name.strip() for name in compress(labels, ~column.blank))
    if repeated := [name for name, count in given.items() if count > 1]:
        raise InputError(
            f"Column {label!r} repeats {listing(repeated)}. Effects from one study are dependent, "
            "and pooling them as independent overstates the precision. They need a three-level "
            "analysis with cluster=, which this release does not have yet. Meanwhile, combine "
            "each study's effects into one, allowing for their correlation: the mean of m effects "
            "has variance sum(r_ij * se_i * se_j) / m**2, and r_ij = 1 is the cautious choice. If "
            "the rows are separate studies, give each its own label."
        )
    return labels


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
    effects = frame.numbers(effect)
    remarks = (LOGS_REMARK,) if ratio and effects.min() > 0 else ()
    if kind == "variance":
        return Studies(effects, values, f"variances, in {name!r}", remarks)
    return Studies(effects, values**2, f"standard errors, in {name!r}", remarks)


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
    source = f"{100 * level:g}% limits, in {names[0]!r} and {names[2]!r}"
    return Studies(effect, ((upper - lower) / (2 * critical)) ** 2, source)


def _look_like_ratios(columns: Array) -> bool:
    """Say whether estimates lie off their intervals' centres in a way that logs remove."""
    if columns.min() <= 0:
        return False
    plain, logged = (np.median(0.5 - (x - a) / (b - a)) for a, x, b in (columns, np.log(columns)))
    return bool(plain > 0.04 and abs(logged) < plain / 3)
