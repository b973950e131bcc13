"""Draws that the user already has."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pymc as pm
import xarray as xr

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Values
from bayes_sens._core.errors import InputError, listing
from bayes_sens._families.own.graph import NOISE, shape_of
from bayes_sens._inference.graphs import plain
from bayes_sens._priors.interpreter import evaluate

if TYPE_CHECKING:
    from bayes_sens._families.own.model import Own


def read_shape(idata: Any) -> tuple[int, int]:
    """Return the number of chains and their length."""
    if not (isinstance(idata, xr.DataTree) and "posterior" in idata.children):
        raise InputError(f"idata must be what pm.sample returns, not a {type(idata).__name__}.")
    sizes = idata["posterior"].sizes
    if not {"chain", "draw"} <= set(sizes):
        raise InputError("The posterior in idata must keep its dimensions chain and draw.")
    return sizes["chain"], sizes["draw"]


def observed_values(model: pm.Model) -> Values:
    """Return the data of each observed variable."""
    return {rv.name: evaluate(plain([model.rvs_to_values[rv]])[0]) for rv in model.observed_RVs}


def read_draws(family: Own, idata: xr.DataTree, needs_all: bool) -> Values:
    """Return the draws end to end, and refuse those of another model or of other data."""
    model = family.model
    posterior = idata.children["posterior"].to_dataset().transpose("chain", "draw", ...)
    values = {
        str(name): x.values.reshape(-1, *x.shape[2:])
        for name, x in posterior.data_vars.items()
        if name in model.named_vars
    }
    different = [k for k, v in values.items() if v.shape[1:] != shape_of(model[k])]
    recorded = idata.children.get("observed_data", xr.DataTree()).data_vars
    for name, data in observed_values(model).items():
        own = recorded[name].values if name in recorded else data
        different += [name] * (own.size != data.size or not np.allclose(own.ravel(), data.ravel()))
    graph = family.graph
    if posterior.attrs.get("modeling_interface") == "bambi":
        # Bambi moves its intercepts after sampling, so nothing may be derived from them.
        values = {k: v for k, v in values.items() if k in (*family.wanted.shapes, *graph.held)}
    needed = {*graph.held, *(graph.sampled if needs_all else ())}
    for name in family.wanted.shapes:
        needed |= set() if name in values else graph.parents([name]) & set(graph.sampled)
    if absent := sorted(needed - set(values) - set(graph.held if needs_all else ())):
        raise InputError(
            f"idata has no draws of {listing(absent)} that can be used. Give all that pm.sample "
            "returns for this model, or leave idata out."
        )
    free = {*graph.sampled, *graph.simulated, *graph.held}
    derived = [k for k in family.wanted.shapes if k in values and k not in free]
    if not different and (
        derived := [k for k in derived if graph.parents([k]) & free <= {*values}]
    ):
        first = xp.take(values, slice(2)) | {NOISE: np.arange(2)}
        found = graph.evaluate(derived, {k: v for k, v in first.items() if k not in derived})
        different = [
            k for k in derived if not np.allclose(found[k], first[k], 1e-4, equal_nan=True)
        ]
    if different:
        raise InputError(
            f"In idata, {listing(different)} does not match this model and its data. Sample the "
            "model again, or leave idata out."
        )
    return values
