"""The PyMC model of a problem under given priors."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph.traversal import ancestors

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.terms import REAL, stored_name
from bayes_sens._estimation.blocks import Block
from bayes_sens._estimation.family import Family
from bayes_sens._inference.allowed import draw_allowed, starting_point
from bayes_sens._inference.prior_set import Entry, PriorSet
from bayes_sens._priors.interpreter import using_pytensor
from bayes_sens._priors.priors import Fixed, WeakNormal
from bayes_sens._priors.pymc_internals import family_name
from bayes_sens._priors.variables import Between, Whitening, declare_between


@using_pytensor()
def build_model(family: Family, priors: PriorSet) -> pm.Model:
    """Declare the identified variables, the sensitivity parameters, the data and the estimands."""
    with pm.Model(coords=family.coords, model=None) as model:
        declarer = Declarer(family, priors)
        values: Values = {}
        for block in family.blocks:
            values |= declarer.variables(block)
        identified = family.prepare(values)
        eta = declarer.sensitivity(values, family.allowed(identified))
        for block in family.blocks:
            block.observe(values | eta)
        if (feasible := family.feasible(identified | eta)) is not True:
            require("jointly_allowed", feasible)
        derived = {name: v for name, v in identified.items() if name not in values}
        derived |= family.quantities(identified | eta)
        if family.may_not_exist:
            # A yes or no has no gradient; saying so spares PyTensor one through the solver.
            first = disconnected_grad(family.stack(derived)[0])
            require("solvable", ~xp.as_array(pt.isnan(first)))
        for name, quantity in derived.items():
            pm.Deterministic(stored_name(name), pt.as_tensor(quantity), dims=family.dims.get(name))
    return model


def require(name: str, condition: Tensor) -> None:
    """Give no density to the points of the model in context that break a condition."""
    pm.Potential(name, xp.where(pt.as_tensor(condition), 0.0, -np.inf))


class Declarer:
    """Adds priors to the model in context, so that their starts and their draws are allowed."""

    def __init__(self, family: Family, priors: PriorSet, limited: bool = True) -> None:
        self._family = family
        self._priors = priors
        self._bound = self._in_conditions() if limited else set()

    def _in_conditions(self) -> set[str]:
        """Name the variables and the parameters that decide whether a point is allowed."""
        family = self._family
        if family.may_not_exist:
            return set(self._priors.entries)
        if not family.restricted:
            return set()
        shapes = {v.name: v.prior.shape for v in family.variables}
        symbols = {name: pt.tensor(shape=shapes.get(name, ())) for name in self._priors.entries}
        prepared = family.prepare(symbols)
        conditions = [family.feasible(prepared)]
        for name, ends in family.allowed(prepared).items():
            conditions += [symbols[name], *ends]
        used = set(ancestors(filter(xp.is_symbolic, conditions)))
        return {name for name, symbol in symbols.items() if symbol in used}

    @cached_property
    def _start(self) -> Values:
        return starting_point(self._family, self._priors)

    def _draw(self, entry: Entry, given: Values, rng: np.random.Generator, count: int) -> Array:
        return entry.join(draw_allowed(self._family, self._priors, given, rng, count))

    def variables(self, block: Block) -> Values:
        """Declare a block's identified variables."""
        values = {}
        for variable in block.variables:
            entry = self._priors.entries[variable.name]
            prior = entry.prior
            options: dict[str, Any] = {"dims": variable.dimension} if variable.dimension else {}
            if np.isinf(prior.low).all() and np.isinf(prior.high).all():
                solution = block.solve(self._family.nulls(1))
                centre = block.unpack(solution.centre[0])[variable.name]
                root = block.unpack(solution.root[0].T)[variable.name].reshape(-1, variable.size).T
                # At a boundary the standard errors say nothing about the posterior's width.
                if root.shape[1] >= variable.size and root.any(1).all():
                    options["default_transform"] = Whitening(np.asarray(centre), root)
            # The middle of any other prior may be far from the data, and allow no parameter.
            starts_well = isinstance(prior, Fixed | WeakNormal)
            if variable.name in self._bound and not starts_well:
                limits = (prior.low, prior.high)
                draw = partial(self._draw, entry, {})
                values[variable.name] = self._restated(entry, limits, draw, [], options)
            else:
                values[variable.name] = prior.declare(variable.name, **options)
        return values

    def sensitivity(self, values: Values, limits: dict[str, tuple]) -> Values:
        """Declare every sensitivity parameter, within the limits that some variables set."""
        eta: Values = {}
        for entry in self._priors.covering(self._family.parameters):
            eta |= self._parameters(entry, values | eta, limits)
        for name, (low, high) in limits.items():
            # It matters once the parameter is fixed, here or by pm.do.
            require(f"{stored_name(name)}_allowed", (eta[name] >= low) & (eta[name] <= high))
        return eta

    def _parameters(self, entry: Entry, earlier: Values, limits: dict[str, tuple]) -> Values:
        """Declare the sensitivity parameters of one prior."""
        prior = entry.prior
        joint = len(entry.names) > 1
        if isinstance(prior, Fixed):
            variable = pt.as_tensor(prior.value) if joint else prior.declare(entry.variable)
        elif self._bound.isdisjoint(entry.names):
            variable = prior.declare(entry.variable)
        else:
            variable = self._restricted(entry, earlier, limits)
        parts = entry.split(variable)
        return (
            {k: pm.Deterministic(stored_name(k), v) for k, v in parts.items()} if joint else parts
        )

    def _restricted(self, entry: Entry, earlier: Values, limits: dict[str, tuple]) -> Tensor:
        """Declare parameters whose prior is cut off, not rescaled, where it is ruled out."""
        prior = entry.prior
        parents = {name: v for name, v in earlier.items() if name in self._bound}

        def draw(rng: np.random.Generator, count: int, *given: Array) -> Array:
            # The estimates stand in for the variables that have no bearing on the limits.
            values = self._family.fitted | dict(zip(parents, given, strict=True))
            return self._draw(entry, xp.batched(values), rng, count)

        low, high = (
            entry.join({name: limits.get(name, REAL)[end] for name in entry.names})
            for end in (0, 1)
        )
        ends = (xp.maximum(low, prior.low), xp.minimum(high, prior.high))
        return self._restated(entry, ends, draw, list(parents.values()), {})

    def _restated(
        self, entry: Entry, limits: tuple, draw: Callable, parents: list[Tensor], options: dict
    ) -> Tensor:
        """Declare a prior's density between limits, with other draws and an allowed start."""
        with pm.Model(model=None) as scratch:
            plain = entry.prior.declare("x")
        transform = scratch.rvs_to_transforms[plain]
        if transform is not None and transform.ndim_supp and not isinstance(transform, Between):
            options = options | {"default_transform": transform}  # Limits cannot keep a simplex.
        return declare_between(
            entry.variable,
            family_name(plain, truncated=entry.names[0] in self._family.parameters),
            limits,
            logp=lambda value: _total(plain, value),
            draw=draw,
            start=lambda: entry.join(self._start),
            parents=parents,
            **options,
        )


def _total(variable: Tensor, value: Tensor) -> Tensor:
    """Return a scalar's or a vector's log density, with any leading axes of the value."""
    each: Tensor = pm.logp(variable, value)
    return each.sum(-1) if variable.ndim > variable.owner.op.ndim_supp else each
