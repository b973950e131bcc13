"""The priors of one fit: those that the user stated, completed with the defaults."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Values
from bayes_sens._core.errors import InputError, listing
from bayes_sens._core.terms import Parameter, left_at_null, stored_name
from bayes_sens._estimation.blocks import Variable
from bayes_sens._priors.priors import Fixed, Prior, as_prior

type Priors = Mapping[Any, Any]


@dataclass(frozen=True)
class Entry:
    """One prior and the names that it covers."""

    names: tuple[str, ...]
    prior: Prior
    default: bool = False

    @property
    def label(self) -> str:
        """The names as one string."""
        return ", ".join(self.names)

    @property
    def variable(self) -> str:
        """Its name in the model. nutpie cannot sample a vector whose name holds a comma."""
        name = "_and_".join(self.names)
        return stored_name(name.replace(",", ";") if len(self.names) > 1 else name)

    def split(self, x: Any) -> Values:
        """Name the parts of a value of this prior."""
        joint = len(self.names) > 1
        return {name: x[..., i] if joint else x for i, name in enumerate(self.names)}

    def join(self, values: Values) -> Any:
        """Undo `split`."""
        parts = [values[name] for name in self.names]
        return xp.stack(parts) if len(parts) > 1 else parts[0]


class PriorSet:
    """Checked priors for every sensitivity parameter and identified variable."""

    def __init__(
        self, given: Priors, parameters: Mapping[str, Parameter], variables: Sequence[Variable]
    ) -> None:
        if not isinstance(given, Mapping):
            raise InputError("priors must be a mapping from names to priors.")
        self.parameters = dict(parameters)
        by_name = {variable.name: variable for variable in variables}
        stated: dict[str, Entry] = {}
        for key, prior in given.items():
            names = key if isinstance(key, tuple) else (key,)
            _check_names(names, stated, parameters, by_name)
            stated |= dict.fromkeys(names, Entry(names, self._read(names, prior, by_name)))
        absent = [p for p in parameters.values() if p.name not in stated]
        idle = [*left_at_null(parameters, stated), *(p.name for p in absent if p.inert)]
        _check_complete([p for p in absent if not p.optional and p.name not in idle])
        for p in absent:
            default = p.null if p.name in idle else pm.Uniform.dist(*p.support)
            stated[p.name] = Entry((p.name,), as_prior(p.name, default, (), p.support), True)
        self.entries = {name: stated[name] for name in parameters} | {
            name: stated.get(name) or Entry((name,), variable.prior, default=True)
            for name, variable in by_name.items()
        }

    def _read(self, names: tuple[str, ...], given: Any, variables: dict[str, Variable]) -> Prior:
        if isinstance(given, Prior):
            return given
        if names[0] in variables:
            default = variables[names[0]].prior
            return as_prior(names[0], given, default.shape, (default.low, default.high))
        parameters = [self.parameters[name] for name in names]
        log_ratio = [p.log_ratio for p in parameters]
        if len(names) == 1:
            prior = as_prior(names[0], given, (), parameters[0].support, log_ratio)
        else:
            allowed = tuple(np.transpose([p.support for p in parameters]))
            prior = as_prior(", ".join(names), given, (len(names),), allowed, log_ratio)
        if isinstance(prior, Fixed):
            limits = [p.stand_in(v) for p, v in zip(parameters, prior.value.flat, strict=True)]
            return Fixed(np.reshape(limits, prior.shape), prior.value)
        return prior

    def covering(self, names: Iterable[str]) -> list[Entry]:
        """Return the distinct entries that cover some names."""
        return list({self.entries[name].names: self.entries[name] for name in names}.values())

    def draw(self, names: Iterable[str], rng: np.random.Generator, count: int) -> Values:
        """Draw the named quantities, and any that share a prior with them."""
        values: Values = {}
        for entry in self.covering(names):
            values |= entry.split(entry.prior.draw(rng, count))
        return values

    @property
    def stated(self) -> list[str]:
        """The sensitivity parameters that the user gave a prior or a value."""
        return [name for name in self.parameters if not self.entries[name].default]

    @property
    def varying(self) -> list[str]:
        """The sensitivity parameters that the user gave a distribution."""
        return [name for name in self.stated if not isinstance(self.entries[name].prior, Fixed)]

    @property
    def fixed(self) -> dict[str, float]:
        """The values that the user gave sensitivity parameters, as stated."""
        values: Values = {}
        for entry in self.covering(self.stated):
            if isinstance(entry.prior, Fixed):
                values |= entry.split(entry.prior.stated)
        return {name: float(value) for name, value in values.items()}

    def quantiles(self, probabilities: Array) -> Values:
        """Return the quantiles of each stated sensitivity parameter."""
        values: Values = {}
        for entry in self.covering(self.stated):
            values |= entry.split(entry.prior.quantiles(probabilities))
        return values

    def describe(self) -> dict[str, str]:
        """Write out every prior, marking the defaults."""
        return {
            entry.label: f"{entry.prior}{' (default)' if entry.default else ''}"
            for entry in self.covering(self.entries)
        }


def _check_names(
    names: tuple[str, ...], stated: Mapping, parameters: Mapping, variables: Mapping
) -> None:
    for name in names:
        if name not in parameters and name not in variables:
            raise InputError(
                f"There is a prior on {name!r}, which is not in this problem. The sensitivity "
                f"parameters are {listing(parameters, 30)}; the parameters with defaults are "
                f"{listing(variables, 30)}."
            )
        if name in stated or names.count(name) > 1:
            raise InputError(f"{name!r} has two priors. Give it one.")
        if len(names) > 1 and name in variables:
            raise InputError(f"A joint prior covers sensitivity parameters only, not {name!r}.")


def _check_complete(absent: list[Parameter]) -> None:
    if absent:
        meanings = "".join(f"\n  {p.name}: {p.meaning}" for p in absent)
        example = ", ".join(f'"{p.name}": {p.suggestion}' for p in absent)
        raise InputError(
            f"The data cannot determine these parameters, so each needs your prior:{meanings}\n"
            f"To start from: {{{example}}}. A number fixes a parameter."
        )
