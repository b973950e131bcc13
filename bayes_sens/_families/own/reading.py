"""A private copy of the user's model, and the names of its variables' elements."""

import warnings
from collections.abc import Collection
from typing import Any

import numpy as np
import pymc as pm
from pymc.model.fgraph import fgraph_from_model, model_from_fgraph
from pymc.model.transform.optimization import freeze_dims_and_data

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError, check_choice
from bayes_sens._families.local import bambi


def private_copy(model: Any, held: Collection[str]) -> tuple[pm.Model, dict[str, Any]]:
    """Copy a model with its present data. Its starting values, which PyMC cannot copy, go apart."""
    if bambi.is_model(model):
        if model.backend is None:
            model.build()
        backend: Any = model.backend
        model = backend.model
    if not isinstance(model, pm.Model):
        raise InputError(f"Give a pm.Model or a Bambi model, not {type(model).__name__}.")
    for name in held:
        check_choice("A name in sensitivity", name, unobserved_names(model))
    starts = {
        rv.name: start
        for rv, start in model.rvs_to_initial_values.items()
        if start is not None and not hasattr(start, "owner")
    }
    view = pm.Model(model=None)
    vars(view).update(vars(model), rvs_to_initial_values={})
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected variables likely created by GP")
        data = [v.name for v in model.data_vars if v.name not in held]
        return freeze_dims_and_data(view, data=data), starts


def unobserved_names(model: pm.Model) -> list[str]:
    """Name the free variables, the deterministic ones and the data."""
    return [v.name for v in (*model.free_RVs, *model.deterministics, *model.data_vars)]


def centred_intercepts(model: Any) -> list[str]:
    """Name the intercepts that Bambi takes at the covariates' means while it samples."""
    if not (bambi.is_model(model) and model.center_predictors):
        return []
    parts = [part.component for part in model.backend.distributional_components.values()]
    terms = [part.intercept_term for part in parts if part.intercept_term and part.common_terms]
    return [term.alias or term.name for term in terms]


def only(model: pm.Model, names: Collection[str]) -> pm.Model:
    """Return a model of some variables and what they depend on."""
    graph, _ = fgraph_from_model(model, inlined_views=True)
    for place in reversed(range(len(graph.outputs))):
        node: Any = graph.outputs[place].owner
        if node.op.name not in names:
            graph.remove_output(place)
    return model_from_fgraph(graph, mutate_fgraph=True)


def axes(model: pm.Model, name: str, shape: tuple[int, ...]) -> dict[str, Array]:
    """Return the labels along each of a variable's dimensions, as ArviZ names them."""
    dims: Any = model.named_vars_to_dims.get(name) or [None] * len(shape)
    found = {}
    for axis, (dim, size) in enumerate(zip(dims, shape, strict=True)):
        labels = np.asarray(model.coords.get(dim) or range(size))
        if labels.dtype.kind not in "iuf" or labels.ndim > 1:
            labels = np.array([str(label) for label in model.coords[dim] or ()])
        found[f"{name}_dim_{axis}" if dim is None or dim in found else dim] = labels
    return found
