"""The complete-data PyMC model of a problem, as a textbook would write it."""

import pymc as pm
import pytensor.tensor as pt

from bayes_sens._core.arrays import Values
from bayes_sens._core.errors import InputError, listing
from bayes_sens._core.terms import stored_name
from bayes_sens._estimation.family import Family
from bayes_sens._inference.model import Declarer, require
from bayes_sens._inference.prior_set import PriorSet
from bayes_sens._priors.interpreter import using_pytensor


@using_pytensor()
def build_complete_model(family: Family, priors: PriorSet) -> pm.Model:
    """Declare the sensitivity parameters, the family's complete data, and the estimands."""
    blocks = family.kept_blocks()
    kept = [variable for block in blocks for variable in block.variables]
    lacking = [v.name for v in family.variables if v not in kept]
    if stated := [name for name in lacking if not priors.entries[name].default]:
        raise InputError(
            f"The prior on {listing(stated)} is about the observed data's model, and the "
            "complete-data model has no such variable. Leave that prior out, or use model()."
        )
    coords = {v.dimension: family.coords[v.dimension] for v in kept if v.dimension}
    with pm.Model(coords=coords, model=None) as model:
        # A model with variables of its own rules values out through its likelihood.
        declarer = Declarer(family, priors, limited=bool(blocks))
        values: Values = {}
        for block in blocks:
            values |= declarer.variables(block)
        values |= declarer.sensitivity(values, family.allowed(values) if blocks else {})
        if blocks and (feasible := family.feasible(values)) is not True:
            require("jointly_allowed", feasible)
        for name, quantity in family.complete(values).items():
            dims = family.dims.get(name, ())
            model.add_coords({dim: family.coords[dim] for dim in dims})
            if model.named_vars.get(stored_name(name)) is not quantity:
                pm.Deterministic(stored_name(name), pt.as_tensor(quantity), dims=dims or None)
    return model
