"""A meta-analysis as plain numbers and text, from which a saved fit redraws its plots."""

import json
from dataclasses import asdict
from typing import Any

import numpy as np
import xarray as xr
from scipy.interpolate import RegularGridInterpolator

from bayes_sens._core.arrays import Array, Values
from bayes_sens._families.meta.confounding import Confounding
from bayes_sens._families.meta.copas import Copas
from bayes_sens._families.meta.misclassification import Misclassification
from bayes_sens._families.meta.steps import StepSelection
from bayes_sens._families.meta.weight_function import WeightFunction, evaluate

BIASES: dict[str, Any] = {
    bias.__name__: bias for bias in (Confounding, Copas, Misclassification, StepSelection)
}


def funnel_grid(effect: Array, variance: Array, centre: float) -> tuple[Array, Array]:
    """Return the effects and the standard errors that a funnel plot spans."""
    most = 1.08 * np.sqrt(variance.max())
    reach = max(1.1 * np.abs(effect - centre).max(), 2 * most)
    return centre + np.linspace(-reach, reach, 241), np.linspace(most / 500, most, 120)


def as_dataset(columns: Values, centre: float, biases: list, **settings: Any) -> xr.Dataset:
    """Store the studies and the biases. A weight function is stored as its values on a grid."""
    variables: dict[str, Any] = {name: ("study", v) for name, v in columns.items()}
    settings["biases"] = {}
    for bias in biases:
        if isinstance(bias, WeightFunction):
            effect, se = funnel_grid(columns["effect"], columns["variance"], centre)
            variables["weight"] = (("t", "x"), evaluate(bias.weight, effect[:, None], se))
            variables |= {"grid_effect": ("t", effect), "grid_se": ("x", se)}
        else:
            settings["biases"][type(bias).__name__] = asdict(bias)
    return xr.Dataset(variables | {"meta_analysis": json.dumps(settings)})


def as_arguments(data: xr.Dataset) -> dict[str, Any]:
    """Return the arguments with which `MetaAnalysis` refits stored studies."""
    settings = json.loads(str(data["meta_analysis"].item()))
    biases = [BIASES[name](**fields) for name, fields in settings.pop("biases").items()]
    if "weight" in data:
        grid = (data["grid_effect"].values, data["grid_se"].values)
        stored = data["weight"].values
        table = RegularGridInterpolator(grid, np.maximum(stored, 1e-12 * stored.max()), "nearest")

        def weight(*point: Array) -> Array:
            return table(tuple(np.clip(p, g[0], g[-1]) for p, g in zip(point, grid, strict=True)))

        biases.append(WeightFunction(weight))
    columns = [name for name, column in data.items() if column.dims == ("study",)]
    names = {name: name for name in ("effect", "variance")}
    return {"data": data[columns].to_dataframe(), "biases": biases} | names | settings
