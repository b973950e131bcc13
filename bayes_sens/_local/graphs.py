"""A user's PyMC model as log densities of its variables on their own scale."""

from collections.abc import Callable, Iterable, Sequence
from itertools import product
from typing import Any

import numpy as np
import pymc as pm
from pymc.distributions import transforms
from pymc.logprob.basic import conditional_logp
from pymc.logprob.utils import replace_rvs_by_values
from pytensor.compile.mode import Mode
from pytensor.graph.traversal import ancestors

from bayes_sens._engine.arrays import Tensor
from bayes_sens._engine.terms import POSITIVE, REAL, UNIT, Estimand
from bayes_sens._errors import InputError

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

    def __init__(self, model: pm.Model) -> None:
        if not isinstance(model, pm.Model):
            raise InputError(f"Give a pm.Model, not {type(model).__name__}.")
        self.model = model
        self.values: dict[str, Tensor] = {rv.name: rv.type(rv.name) for rv in model.free_RVs}
        self._given = {rv: self.values[rv.name] for rv in model.free_RVs}
        self._given |= {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
        found = conditional_logp(self._given, warn_rvs=False)
        self.terms: dict[str, Tensor] = {rv.name: found[v] for rv, v in self._given.items()}
        names = [potential.name for potential in model.potentials]
        self.terms |= dict(zip(names, self.of_values(model.potentials), strict=True))

    def of_values(self, expressions: Sequence[Tensor]) -> list[Tensor]:
        """Rewrite expressions of random variables in terms of their values."""
        if not expressions:
            return []
        return list(replace_rvs_by_values(expressions, rvs_to_values=self._given))

    def inputs(self, expression: Tensor) -> set[str]:
        """Name the free variables whose values an expression uses."""
        used = set(ancestors([expression]))
        return {name for name, value in self.values.items() if value in used}


def interpret(inputs: Iterable[Tensor], outputs: Any) -> Callable[..., Any]:
    """Return a function that runs on NumPy, with nothing compiled."""
    return pm.compile(list(inputs), outputs, mode=UNCOMPILED, on_unused_input="ignore")


def is_continuous(variable: Tensor) -> bool:
    """Say whether a variable takes real values."""
    return variable.dtype.startswith("float")


def elements(model: pm.Model, name: str, labels: Sequence[Iterable[Any]]) -> list[Estimand]:
    """Describe each element of a variable, named as ArviZ would, from its axes' labels."""
    transform = model.rvs_to_transforms.get(model[name])
    supports = {transforms.log: POSITIVE, transforms.logodds: UNIT, transforms.simplex: UNIT}
    support = next((ends for t, ends in supports.items() if type(t) is type(transform)), REAL)
    names = [f"{name}[{', '.join(map(str, at))}]" if at else name for at in product(*labels)]
    reference = 0.0 if np.isinf(support).all() else None
    return [Estimand(each, "a quantity of the PyMC model", support, reference) for each in names]
