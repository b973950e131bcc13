"""A meta-analysis as plain numbers and text, from which a saved fit redraws its plots."""

import json
from dataclasses import asdict
from typing import Any

import numpy as np
import xarray as xr
from scipy.interpolate import RegularGridInterpolator

from bayes_sens import meta
from bayes_sens._engine.arrays import Array
from bayes_sens.meta._chain import Chain
from bayes_sens.meta._pooling import Pooled
from bayes_sens.meta._weight_function import WeightFunction, evaluate


def funnel_grid(usual: Pooled) -> tuple[Array, Array]:
    """Return the effects and the standard errors that a funnel plot spans."""
    studies = usual.studies
    most = 1.08 * studies.se.max()
    reach = max(1.1 * np.abs(studies.effect - usual.estimate).max(), 2 * most)
    return usual.estimate + np.linspace(-reach, reach, 241), np.linspace(most / 500, most, 120)


def as_dataset(problem: Chain, labels: list[str]) -> xr.Dataset:
    """Store the studies and the biases. A weight function is stored as its values on a grid."""
    variables: dict[str, Any] = {name: ("study", v) for name, v in problem._table.items()}
    variables["label"] = ("study", np.array(labels, dtype=str))
    biases = {}
    for bias in problem._portable_biases():
        if isinstance(bias, WeightFunction):
            effect, se = funnel_grid(problem._usual)
            variables["weight"] = (("t", "x"), evaluate(bias.weight, effect[:, None], se))
            variables |= {"grid_effect": ("t", effect), "grid_se": ("x", se)}
        else:
            biases[type(bias).__name__] = asdict(bias)
    settings = {"biases": biases, "tau": problem._tau, "ratio": problem._ratio}
    return xr.Dataset(variables | {"meta_analysis": json.dumps(settings)})


def as_arguments(data: xr.Dataset) -> dict[str, Any]:
    """Return the arguments that rebuild a stored meta-analysis."""
    settings = json.loads(str(data["meta_analysis"].item()))
    biases = [getattr(meta, name)(**fields) for name, fields in settings.pop("biases").items()]
    if "weight" in data:
        grid, stored = (data["grid_effect"].values, data["grid_se"].values), data["weight"].values
        table = RegularGridInterpolator(grid, np.maximum(stored, 1e-12 * stored.max()), "nearest")

        def weight(*point: Array) -> Array:
            return table(tuple(np.clip(p, g[0], g[-1]) for p, g in zip(point, grid, strict=True)))

        biases.append(WeightFunction(weight))
    columns = [name for name, column in data.items() if column.dims == ("study",)]
    names = {name: name for name in ("effect", "variance", "label")}
    return {"data": data[columns].to_dataframe(), "biases": biases} | names | settings
