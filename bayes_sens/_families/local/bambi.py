"""Complete-data scores for a Bambi model, which leaves out the rows that lack an outcome.

Those outcomes are missing at random under the model, so its predictions are their imputations.
Bambi itself is not imported.
"""

from typing import Any

import numpy as np
import pytensor
import xarray as xr

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError, check_choice, check_size
from bayes_sens._inference.graphs import UNCOMPILED
from bayes_sens._priors.variables import central

STEP = 1e-3  # Of the central differences, in posterior SDs.
MOST_PARAMETERS = 2000
IN_PYMC = "Write this model in PyMC, with NaN in observed= for each missing value."


def is_model(model: Any) -> bool:
    """Say whether something is a ``bambi.Model``."""
    return any(kind.__module__ == "bambi.models" for kind in type(model).__mro__)


@pytensor.config.change_flags(mode=UNCOMPILED)  # Bambi would compile a graph for one use.
def missing_outcome_scores(
    model: Any, idata: xr.DataTree, wanted: list[str], missing: Any
) -> tuple[str, Array]:
    """Return the outcome's name, and each imputation's score at one central draw."""
    outcome, rows = _rows_without_outcome(model, missing)
    posterior = idata.children["posterior"].to_dataset().drop_dims("__obs__", errors="ignore")
    for name in wanted:
        check_choice(
            "A name in var_names", name, [*model.backend.model.named_vars.keys() & posterior]
        )
    imputed = _predict(model, posterior, rows, "response").children["posterior_predictive"]
    (y,) = imputed.data_vars.values()
    count = y.sizes["chain"] * y.sizes["draw"]
    y = np.reshape(y.values, (count, *y.shape[2:]))
    around = _predict(model, _steps(posterior), rows, "response_params").children["posterior"]
    # The likelihood's arguments, such as mu and sigma, as (point, row) or (point,).
    names = [model.parameters[name].alias or name for name in model.family.likelihood.params]
    arguments: Any = {
        name: around[name].isel(chain=0, drop=True) for name in names if name in around
    }
    if y.ndim > 2 or any(set(x.dims) - {"draw", "__obs__"} for x in arguments.values()):
        raise InputError(f"The {model.family.name} family has several means for a row. {IN_PYMC}")
    # By the chain rule, the score is the sum over rows and arguments a of ∂log p/∂a times ∂a/∂θ.
    at = xr.Dataset(arguments).isel(draw=0, drop=True).expand_dims(chain=[0, 1], draw=count)
    at = at.assign_coords(draw=range(count))
    scores = np.zeros((count, 1))
    for name, x in arguments.items():
        up, down = np.split(x.values[1:].reshape(len(x) - 1, -1), 2)
        step = np.abs(up - down).max(0).reshape(x.shape[1:]) / 2
        moved = at[name].copy(data=at[name].values + np.multiply.outer([[1], [-1]], step))
        after, before = model.family.log_likelihood(
            model, at.assign({name: moved}), rows, y=y
        ).values
        slopes = (after - before) / np.where(step > 0, step, 1)
        scores = scores + slopes @ np.broadcast_to(up - down, (len(up), len(rows))).T
    return outcome, scores


def _rows_without_outcome(model: Any, missing: Any) -> tuple[str, Any]:
    outcome = model.response_term.name
    if model.backend is None:
        raise InputError("This Bambi model is not built. Give the one on which you called fit.")
    if missing not in (None, outcome, [outcome]):
        raise InputError(
            f"The missing data of a Bambi model are its outcomes, {outcome!r}. For other latent "
            "variables, give model.backend.model, and its draws from pm.sample."
        )
    if outcome not in model.data:
        raise InputError(
            f"The outcome {outcome!r} is not a column of the data. If it is a function of one, "
            f"make it a column and fit again. Otherwise: {IN_PYMC}"
        )
    rows = model.data[model.data[outcome].isna()]
    if len(model.data) - len(rows) != len(model.response_term.data):
        raise InputError(f"Bambi left out rows for a missing covariate, unseen by λ. {IN_PYMC}")
    if not len(rows):
        raise InputError(
            f"No value of {outcome!r} is missing. Give Bambi every row, with dropna=True."
        )
    return outcome, rows


def _predict(model: Any, posterior: xr.Dataset, rows: Any, kind: str) -> xr.DataTree:
    tree = xr.DataTree.from_dict({"posterior": posterior})
    try:
        model.predict(tree, kind, rows, random_seed=0)
        if any(x.isnull().any() for x in tree.children["posterior"].data_vars.values()):
            raise ValueError("some lack a covariate")
    except ValueError as error:
        raise InputError(
            f"Bambi cannot predict the rows that lack an outcome ({str(error).splitlines()[0]}). "
            + IN_PYMC
        ) from None
    return tree


def _steps(posterior: xr.Dataset) -> xr.Dataset:
    """Lay out a central draw, a step up in each parameter, and a step down, as one chain."""
    posterior = posterior.transpose("chain", "draw", ...)
    count = posterior.sizes["chain"] * posterior.sizes["draw"]
    columns = [x.values.reshape(count, -1) for x in posterior.values()]
    flat = np.hstack(columns)
    remedy = (
        f"There must be four draws for each, and at most {MOST_PARAMETERS:,}. Sample for longer."
    )
    check_size("parameters", flat.shape[1], min(count // 4, MOST_PARAMETERS), remedy)
    steps = np.diag(STEP * flat.std(0))
    points = flat[central([flat])] + np.vstack([0 * steps[0], steps, -steps])
    parts = np.split(points, np.cumsum([x.shape[1] for x in columns])[:-1], axis=1)
    variables = {
        name: (x.dims, part.reshape(1, len(points), *x.shape[2:]))
        for (name, x), part in zip(posterior.items(), parts, strict=True)
    }
    coords = dict(posterior.coords) | {"chain": [0], "draw": range(len(points))}
    return xr.Dataset(variables, coords)
