"""A user's PyMC model as log densities of its variables on their own scale."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.basic import conditional_logp
from pymc.logprob.utils import replace_rvs_by_values
from pytensor.compile.mode import Mode
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors
from pytensor.xtensor import as_xtensor
from pytensor.xtensor.type import XTensorType

from bayes_sens._core.arrays import Tensor
from bayes_sens._core.errors import InputError
from bayes_sens._core.terms import POSITIVE, REAL, UNIT, Estimand, element_names
from bayes_sens._priors.interpreter import using_pytensor

# Without this rewrite a multivariate normal's density loops over its rows in Python.
UNCOMPILED = Mode("py", "fast_compile").including("batched_vector_b_solve_to_matrix_b_solve")


class Densities:
    """The terms of a model's joint log density, with no transforms.

    Attributes
    ----------
    values : dict
        A symbolic value for each free variable, by name.
    terms : dict
        The elementwise log density of each variable and potential, by name.
    """

    @using_pytensor()
    def __init__(self, model: pm.Model) -> None:
        if not isinstance(model, pm.Model):
            raise InputError(f"Give a pm.Model, not {type(model).__name__}.")
        self.model = model
        self.values: dict[str, Tensor] = {
            rv.name: pt.TensorType(rv.dtype, rv.type.shape)(rv.name) for rv in model.free_RVs
        }
        self._given = {rv: _labelled(self.values[rv.name], rv) for rv in model.free_RVs}
        self._given |= {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
        found = conditional_logp(self._given, warn_rvs=False)
        terms = plain([found[value] for value in self._given.values()])
        terms += self.of_values(model.potentials)
        names = [variable.name for variable in (*self._given, *model.potentials)]
        self.terms: dict[str, Tensor] = dict(zip(names, terms, strict=True))

    @using_pytensor()
    def of_values(self, expressions: Sequence[Tensor]) -> list[Tensor]:
        """Rewrite expressions of random variables in terms of their values."""
        if not expressions:
            return []
        return plain(replace_rvs_by_values(expressions, rvs_to_values=self._given))

    def inputs(self, expression: Tensor) -> set[str]:
        """Name the free variables whose values an expression uses."""
        used = set(ancestors([expression]))
        return {name for name, value in self.values.items() if value in used}


def _labelled(value: Tensor, rv: Tensor) -> Tensor:
    """Give a plain tensor the named dimensions of a variable from ``pymc.dims``."""
    return as_xtensor(value, dims=rv.type.dims) if isinstance(rv.type, XTensorType) else value


def plain(expressions: Iterable[Tensor]) -> list[Tensor]:
    """Rewrite any operations on named dimensions, from ``pymc.dims``, as operations on axes."""
    tensors = [x.values if isinstance(x.type, XTensorType) else x for x in expressions]
    if not any(isinstance(x.type, XTensorType) for x in ancestors(tensors)):
        return tensors
    lowered: Any = rewrite_graph(tensors, include=("lower_xtensor",), clone=True)
    return list(lowered)


@using_pytensor()
def interpret(inputs: Iterable[Tensor], outputs: Any) -> Callable[..., Any]:
    """Return a function that runs on NumPy, with nothing compiled."""
    function = pm.compile(list(inputs), outputs, mode=UNCOMPILED, on_unused_input="ignore")
    return using_pytensor()(lambda *arguments: function(*arguments))


def is_continuous(variable: Tensor) -> bool:
    """Say whether a variable takes real values."""
    return variable.dtype.startswith("float")


def elements(model: pm.Model, name: str, labels: Sequence[Iterable[Any]]) -> list[Estimand]:
    """Describe each element of a variable, named as ArviZ would, from its axes' labels."""
    transform = getattr(model.rvs_to_transforms.get(model[name]), "name", "")
    support = {"log": POSITIVE, "logodds": UNIT, "simplex": UNIT}.get(transform, REAL)
    names = element_names(name, labels)
    reference = 0.0 if np.isinf(support).all() else None
    return [Estimand(each, "a quantity of the PyMC model", support, reference) for each in names]
