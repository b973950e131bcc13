"""The PyMC model of a problem under given priors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform
from pytensor.gradient import disconnected_grad

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Tensor, Values
from bayes_sens._engine.blocks import Block
from bayes_sens._engine.prior_set import Entry, PriorSet
from bayes_sens._engine.priors import Fixed, Stated
from bayes_sens._engine.terms import stored_name

if TYPE_CHECKING:
    from bayes_sens._engine.problem import Problem


class Whitening(Transform):
    """Lets NUTS move in standard errors from the estimate, whatever the data's units."""

    name = "whitened"

    def __init__(self, centre: Array, root: Array) -> None:
        self.centre, self.scalar = centre, centre.ndim == 0
        self.root = np.linalg.qr(root.T, mode="r").T
        self.ndim_supp = centre.ndim

    def forward(self, value: Tensor, *inputs: Any) -> Tensor:
        if self.scalar:
            return (value - self.centre) / self.root.item()
        return (value - self.centre) @ np.linalg.inv(self.root).T

    def backward(self, value: Tensor, *inputs: Any) -> Tensor:
        return self.centre + (value * self.root.item() if self.scalar else value @ self.root.T)

    def log_jac_det(self, value: Tensor, *inputs: Any) -> Tensor:
        zero = pt.zeros_like(value if self.scalar else value[..., 0])
        return zero + np.log(np.abs(np.diag(self.root))).sum()


def build_model(problem: Problem, priors: PriorSet) -> pm.Model:
    """Declare the identified variables, the sensitivity parameters, the data and the estimands."""
    with pm.Model(coords=problem._all_coords) as model:
        values: Values = {}
        for block in problem._blocks:
            values |= _declare_block(block, priors, problem._nulls(1))
        identified = problem._prepare(values)
        limits = problem._allowed(identified)
        eta: Values = {}
        for entry in priors.covering(problem.parameters):
            eta |= _declare_parameters(entry, limits)
        for block in problem._blocks:
            block.observe(values | eta)
        if (feasible := problem._feasible(identified | eta)) is not True:
            pm.Potential("jointly_allowed", xp.where(feasible, 0.0, -np.inf))
        derived = {name: v for name, v in identified.items() if name not in values}
        derived |= problem._quantities(identified | eta)
        if problem._may_not_exist:
            # A yes or no has no gradient; saying so spares PyTensor one through the solver.
            first = disconnected_grad(problem._stack(derived)[0])
            pm.Potential("solvable", xp.where(pt.isnan(first), -np.inf, 0.0))
        for name, quantity in derived.items():
            pm.Deterministic(
                stored_name(name), pt.as_tensor(quantity), dims=problem._dims.get(name)
            )
    return model


def _declare_block(block: Block, priors: PriorSet, nulls: Values) -> Values:
    values = {}
    for variable in block.variables:
        prior = priors.entries[variable.name].prior
        options: dict[str, Any] = {"dims": variable.dimension} if variable.dimension else {}
        if np.isinf(prior.low).all() and np.isinf(prior.high).all():
            solution = block.solve(nulls)
            centre = block.unpack(solution.centre[0])[variable.name]
            root = block.unpack(solution.root[0].T)[variable.name].reshape(-1, variable.size).T
            # At a boundary the standard errors say nothing about the posterior's width.
            if root.shape[1] >= variable.size and root.any(1).all():
                options["default_transform"] = Whitening(np.asarray(centre), root)
        values[variable.name] = prior.declare(variable.name, **options)
    return values


def _declare_parameters(entry: Entry, limits: dict[str, tuple]) -> Values:
    prior, name = entry.prior, entry.variable
    if entry.names[0] in limits and isinstance(prior, Stated) and prior.distribution.is_truncatable:
        return entry.split(prior.declare_within(name, *limits[entry.names[0]]))
    if len(entry.names) == 1:
        values = entry.split(prior.declare(name))
    else:
        joint = xp.as_array(prior.value) if isinstance(prior, Fixed) else prior.declare(name)
        parts = entry.split(pt.as_tensor(joint))
        values = {part: pm.Deterministic(stored_name(part), v) for part, v in parts.items()}
    for part in (part for part in entry.names if part in limits):
        low, high = limits[part]
        inside = (values[part] >= low) & (values[part] <= high)
        pm.Potential(f"{stored_name(part)}_allowed", xp.where(inside, 0.0, -np.inf))
    return values
