"""The records in which a family describes itself."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np

from bayes_sens._core.arrays import Array

REAL = (-np.inf, np.inf)
POSITIVE = (0.0, np.inf)
UNIT = (0.0, 1.0)
CORRELATION = (-1.0, 1.0)
CREDIBLE = "credible interval"
FAR = 1e8  # The default reach, in multiples of a parameter's scale.
LOG_REACH = 50.0  # A log ratio at which odds or a hazard are as good as zero or infinite.


@dataclass(frozen=True)
class Parameter:
    """A sensitivity parameter.

    Attributes
    ----------
    name : str
        Its name in priors, ranges and sweeps.
    meaning : str
        What it measures, in words.
    null : float
        Its value when the assumption holds. NaN if it is estimated unless given a value.
    range : tuple of float
        The values that the model and the data allow.
    suggestion : str
        Code for a prior to start from.
    support : tuple of float
        The values that the model allows whatever the data. Priors are truncated to it.
    scale : float
        The size of a substantial departure from ``null``.
    reach : float
        A distance from ``null`` at which every finite limit at infinity has been reached. The
        default is so many times ``scale`` that an estimate still moving there has no limit. Give
        a shorter one only where the estimands level off, and would overflow further out.
    poles : tuple of float
        Finite ends of the range that can only be approached.
    needs : tuple of str
        Parameters of which one must leave its null before this one has any effect.
    source : str
        The bias that it belongs to, in a problem with several.
    inert : bool
        Whether it acts on nobody in these data, and so needs no prior.
    log_ratio : bool
        Whether it is the log of a ratio of odds, rates or hazards.
    elective : bool
        Whether it stays at its null when only parameters of another ``source`` are named.
    shared_by : tuple of str
        Columns whose levels all share it, so that it largely cancels when they are compared.
    """

    name: str
    meaning: str
    null: float
    range: tuple[float, float]
    suggestion: str = field(repr=False)
    support: tuple[float, float] = field(default=REAL, repr=False)
    scale: float = field(default=1.0, repr=False)
    reach: float = field(default=np.nan, repr=False)
    poles: tuple[float, ...] = field(default=(), repr=False)
    needs: tuple[str, ...] = field(default=(), repr=False)
    source: str = field(default="", repr=False)
    inert: bool = field(default=False, repr=False)
    log_ratio: bool = field(default=False, repr=False)
    elective: bool = field(default=False, repr=False)
    shared_by: tuple[str, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        if np.isnan(self.reach):
            object.__setattr__(self, "reach", FAR * self.scale)

    @property
    def optional(self) -> bool:
        """Whether it is estimated from the data unless given a value or a prior."""
        return bool(np.isnan(self.null))

    def stand_in(self, values: Any, further: bool = False) -> Array:
        """Replace infinite values and poles by numbers close enough to act as the limit."""
        values = np.asarray(values, dtype=float)
        reach = self.reach * (1.5 if further else 1.0)
        values = np.where(np.isinf(values), self.null + np.sign(values) * reach, values)
        for pole in self.poles:
            gap = (self.null - pole) * (1e-12 if further else 1e-9)
            values = np.where(values == pole, pole + gap, values)
        return values

    def along(self, unit: Array, span: tuple[float, float]) -> Array:
        """Spread 0 to 1 over a span, most finely near the null. The ends map to the ends."""
        origin = 0.0 if self.optional else self.null
        low, high = np.arcsinh((self.stand_in(span) - origin) / self.scale)
        inner = origin + self.scale * np.sinh(low + unit * (high - low))
        return np.where(unit <= 0, span[0], np.where(unit >= 1, span[1], inner))


@dataclass(frozen=True)
class Estimand:
    """A population quantity of interest.

    Attributes
    ----------
    name : str
        Its name in tables.
    meaning : str
        What it is, in words.
    support : tuple of float
        The values that it can take.
    reference : float or None
        The value that means "no effect", if there is one.
    ratio : bool
        Whether it is the log of a ratio, which displays and plots show as the ratio.
    term : int or None
        Its place in the variable ``coef``, if it is a regression coefficient.
    headline : bool
        Whether explanations and plots show it unless told otherwise.
    compares : tuple of str
        For a difference of two shares, the estimand and then the one subtracted from it.
    """

    name: str
    meaning: str
    support: tuple[float, float] = REAL
    reference: float | None = None
    ratio: bool = False
    term: int | None = None
    headline: bool = False
    compares: tuple[str, ...] = ()

    @property
    def variable(self) -> str:
        """The name of the variable that holds it."""
        return self.name if self.term is None else "coef"


@dataclass(frozen=True)
class Outline:
    """All that can be said of a problem without its data, as plain text and numbers."""

    title: str
    assumption: str
    facts: dict[str, str]
    parameters: dict[str, Parameter]
    estimands: dict[str, Estimand]
    remarks: tuple[str, ...] = ()
    interval: str = "confidence interval"
    """What an interval at fixed values of the parameters is."""


@dataclass(frozen=True)
class Point:
    """Estimates at a batch of parameter values, as arrays of shape (batch, estimand)."""

    estimate: Array
    se: Array
    loglik: Array | None = None
    extras: dict[str, Array] = field(default_factory=dict)
    """Further results with a leading batch axis: one-dimensional ones become columns."""
    centre: Array | None = None
    """Where ``se`` and the limits are taken, if an estimate can lie on a boundary."""
    dof: Array | None = None
    """Degrees of freedom, if they vary with the parameters."""
    allowance: Array | None = None
    """How far one more of the most extreme observations would move each estimate."""
    solutions: tuple = ()
    """Each block's fit, for a family that derives ``extras`` from them."""

    @classmethod
    def joined(cls, points: Sequence[Point]) -> Point:
        """Lay batches end to end."""
        arrays: dict[str, Any] = {
            name: np.concatenate([vars(p)[name] for p in points]) for name in points[0]._arrays
        }
        extras = {k: np.concatenate([p.extras[k] for p in points]) for k in points[0].extras}
        return cls(**arrays, extras=extras)

    def blanked(self, rows: Array) -> Point:
        """Return the same, with NaN in some rows."""

        def blank(arrays: dict[str, Array]) -> dict[str, Any]:
            return {name: np.where(rows, np.nan, v.T).T for name, v in arrays.items()}

        return replace(self, **blank(self._arrays), extras=blank(self.extras))

    @property
    def _arrays(self) -> dict[str, Array]:
        return {name: v for name, v in vars(self).items() if isinstance(v, np.ndarray)}


def left_at_null(parameters: Mapping[str, Parameter], named: Collection[str]) -> list[str]:
    """Return the elective parameters of the biases that a user has passed over for another."""
    sources = {parameters[name].source for name in named if name in parameters}
    return [k for k, p in parameters.items() if p.elective and sources and p.source not in sources]


def element_names(name: str, labels: Iterable[Iterable[Any]]) -> list[str]:
    """Name each element of a variable as ArviZ would, from the labels along its axes."""
    return [f"{name}[{', '.join(map(str, at))}]" if at else name for at in product(*labels)]


def stored_name(name: str) -> str:
    """Spell a user's name so that PyMC and netCDF, which reserve a few characters, accept it."""
    name = name.replace("/", "\N{DIVISION SLASH}").replace("::", "\N{PROPORTION}")
    return name[:-1] + "\N{RATIO}" if name.endswith(":") else name
