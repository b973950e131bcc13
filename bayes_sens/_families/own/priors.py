"""The priors that a user's model states, and that model under other priors."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.model import fgraph
from pymc.printing import str_for_dist
from pymc.pytensorf import toposort_replace
from pytensor.graph.traversal import ancestors

from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.errors import InputError, listing
from bayes_sens._core.terms import REAL, Parameter
from bayes_sens._families.own.layout import Layout
from bayes_sens._inference.graphs import UNCOMPILED, plain
from bayes_sens._inference.prior_set import Priors, PriorSet
from bayes_sens._priors.distribution import Distribution
from bayes_sens._priors.interpreter import using_pytensor
from bayes_sens._priors.priors import Fixed, Prior, as_prior
from bayes_sens._priors.pymc_internals import is_constrained

DRAWS = 4000


class InModel(Prior):
    """The joint prior of parameters that depend on other variables, known by a sample of it."""

    def __init__(self, sample: Array, limits: Array, text: str) -> None:
        self.sample = sample
        self.shape = sample.shape[1:]
        self.low, self.high = limits.reshape(2, *self.shape)
        self._text = text

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        return self.sample[rng.integers(len(self.sample), size=count)]

    def log_density(self, x: Array) -> Array:
        raise InputError(f"The prior {self} has no density apart from the model.")

    def declare(self, name: str, **options: Any) -> Tensor:
        raise InputError(f"The prior {self} cannot be declared apart from the model.")

    def __str__(self) -> str:
        return self._text


@using_pytensor()
def support_of(model: pm.Model, name: str, shape: tuple[int, ...]) -> Array:
    """Return the ends (2, element) of the values that a variable's distribution allows."""
    ends = np.multiply.outer(REAL, np.ones(shape))
    if model[name] in model.free_RVs:
        with suppress(AttributeError, NotImplementedError):  # It does not list its arguments.
            ends = Distribution(plain([model[name]])[0], shape).support
    return ends.reshape(2, -1)


@using_pytensor()
def model_priors(model: pm.Model, layout: Layout) -> dict[tuple[str, ...], Prior]:
    """Return the prior of each sensitivity parameter that has a proper one in the model."""
    priors: dict[tuple[str, ...], Prior] = {}
    dependent = []
    for name, shape in layout.shapes.items():
        (x,) = plain([model[name]])
        random = set(ancestors([model[name]])) & set(model.free_RVs)
        names = tuple(layout.elements[name])
        if not random or any(isinstance(y.owner.op, pm.Flat | pm.HalfFlat) for y in random):
            continue
        alone = random == {model[name]} and not is_constrained(model, model[name])
        if alone and shape == (len(names),)[: len(names) > 1]:
            with suppress(InputError):
                priors[names] = as_prior(name, x, shape, REAL)
        dependent += [name] * (names not in priors)
    if dependent:
        variables = plain([model[name] for name in dependent])
        draws = pm.draw(variables, DRAWS, random_seed=0, mode=UNCOMPILED)
        sample = np.hstack([x.reshape(DRAWS, -1) for x in draws])
        limits = np.hstack([support_of(model, name, layout.shapes[name]) for name in dependent])
        text = " and ".join(_describe(model, name) for name in dependent)
        names = tuple(k for name in dependent for k in layout.elements[name])
        priors[names] = InModel(sample if len(names) > 1 else sample[:, 0], limits, text)
    return priors


def _describe(model: pm.Model, name: str) -> str:
    """Write a variable's distribution, or else name what it is a function of."""
    if model[name] in model.free_RVs:
        return str_for_dist(model[name]).partition("~ ")[2]
    used = set(ancestors([model[name]], blockers=model.free_RVs))
    return f"f({', '.join(rv.name for rv in model.free_RVs if rv in used)})"


def read_priors(
    given: Priors | None, own: dict, layout: Layout, parameters: Mapping[str, Parameter]
) -> PriorSet:
    """Put the user's priors in place of the model's."""
    if not isinstance(given := {} if given is None else given, Mapping):
        raise InputError("priors must be a mapping from names to priors.")
    stated = {}
    for key, prior in given.items():
        keys = key if isinstance(key, tuple) else (key,)
        names = tuple(name for k in keys for name in layout.elements.get(k, [k]))
        if unknown := [name for name in names if name not in parameters]:
            raise InputError(
                f"There is a prior on {listing(unknown)}, but the sensitivity parameters are "
                f"{listing(parameters, 30)}. Change any other prior in your model."
            )
        stated[names] = prior
    covered = {name for names in stated for name in names}
    for names, prior in own.items():
        if covered.isdisjoint(names):
            stated[names] = prior
        elif left := [name for name in names if name not in covered]:
            raise InputError(
                f"The model gives {listing(names)} one prior. Give {listing(left)} a new one too."
            )
    return PriorSet(stated, parameters, [])


@using_pytensor()
def with_priors(model: pm.Model, priors: PriorSet, own: dict, layout: Layout) -> pm.Model:
    """Return a copy of the model in which the sensitivity parameters have some other priors."""
    graph, copies = fgraph.fgraph_from_model(model, inlined_views=True)
    entries = [e for e in priors.covering(layout.names) if e.prior is not own.get(e.names)]
    whole = {tuple(names): name for name, names in layout.elements.items()}
    replacements: Values = {}
    columns: Values = {}
    for entry in entries:
        if isinstance(entry.prior, Fixed):
            columns |= entry.split(entry.prior.value)
            continue
        name = whole.get(entry.names, "")
        direct = layout.shapes.get(name) == entry.prior.shape
        label = name if direct else f"{entry.variable}_prior"
        with pm.Model(model=None) as scratch:
            rv = entry.prior.declare(label)
        dims = model.named_vars_to_dims.get(name, ()) if direct else ()
        parts = (scratch.rvs_to_values[rv], scratch.rvs_to_transforms[rv], label, *dims)
        free = fgraph.model_free_rv(rv, *parts)
        if direct:
            replacements[name] = free
        else:
            columns |= entry.split(free)
    for name, names in layout.elements.items():
        if names[0] in columns:
            value: Tensor = pt.reshape(pt.stack([columns[k] for k in names]), layout.shapes[name])
            dims = model.named_vars_to_dims.get(name, ())
            replacements[name] = fgraph.model_deterministic(value, name, *dims)
    toposort_replace(graph, [(copies[model[name]], new) for name, new in replacements.items()])
    return fgraph.model_from_fgraph(graph, mutate_fgraph=True)
