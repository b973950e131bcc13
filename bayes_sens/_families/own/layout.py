"""Which elements of which variables the sensitivity parameters and the estimands are."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
import pymc as pm

from bayes_sens._core.arrays import Array, Values
from bayes_sens._core.errors import InputError
from bayes_sens._core.terms import element_names
from bayes_sens._families.own.graph import shape_of
from bayes_sens._families.own.reading import axes


class Layout:
    """Some of a model's variables, and a name for each element of them that is wanted.

    Attributes
    ----------
    elements : dict
        All the elements of each variable.
    names : list of str
        Those that are wanted.
    """

    def __init__(self, model: pm.Model, variables: Iterable[str]) -> None:
        self.shapes = {name: shape_of(model[name]) for name in variables}
        self.elements = {
            k: element_names(k, axes(model, k, v).values()) for k, v in self.shapes.items()
        }
        for name, own in self.elements.items():
            if len(set(own)) < len(own):
                raise InputError(f"The labels of {name} repeat. Give each element its own.")
        self.names = [name for names in self.elements.values() for name in names]

    def choose(self, wanted: Iterable[str]) -> Self:
        """Keep only some variables or elements, in the order given."""
        self.names = list(dict.fromkeys(n for k in wanted for n in self.elements.get(k, [k])))
        return self

    def variable_of(self, element: str) -> str:
        """Name the variable that holds an element."""
        return next(name for name, own in self.elements.items() if element in own)

    def split(self, values: Values) -> Values:
        """Turn a batch of the variables into one of the wanted elements."""
        columns: Values = {}
        for name, own in self.elements.items():
            columns |= dict(zip(own, 1.0 * values[name].reshape(-1, len(own)).T, strict=True))
        return {name: columns[name] for name in self.names}

    def stack(self, values: Values) -> Array:
        """Lay out the wanted elements of a batch of the variables as (element, draw)."""
        return np.array(list(self.split(values).values()), dtype=float)

    def join(self, columns: Values) -> Values:
        """Undo `split`."""
        return {
            name: np.stack(np.broadcast_arrays(*(columns[k] for k in own)), -1).reshape(
                -1, *self.shapes[name]
            )
            for name, own in self.elements.items()
        }

    def spread(self, given: Any, whole: bool = False) -> Any:
        """Give each element what a mapping gives its variable: all of it, or else its own part."""
        if not isinstance(given, Mapping):
            return given
        result = {}
        for name, value in given.items():
            own = self.elements.get(name, [name])
            apart = own != [name] and not whole and np.shape(value) == self.shapes[name]
            parts = np.ravel(value).tolist() if apart else [value] * len(own)
            result |= {k: part for k, part in zip(own, parts, strict=True) if k not in given}
            result |= {name: value} if own == [name] else {}
        return result
