"""Estimates along and across the sensitivity parameters, tabulated for every estimand at once.

Explanations and plots read these tables and never the data, so a saved fit can still answer for
any estimand and any threshold.
"""

from dataclasses import dataclass
from itertools import cycle, islice, product
from typing import Protocol

import numpy as np
import xarray as xr

from bayes_sens._core.arrays import Array, Values
from bayes_sens._estimation.family import Family
from bayes_sens._inference import arguments
from bayes_sens._inference.bounds import region_over
from bayes_sens._inference.prior_set import PriorSet
from bayes_sens._numerics.search import design
from bayes_sens._numerics.tipping import origin
from bayes_sens._results.posterior import Posterior

COLUMNS = ["estimate", "lower", "upper"]
PROBABILITIES = np.linspace(0, 1, 1001)
POOL = 2**14  # Prior draws, from which fewer are chosen evenly.
LEAST_MAP_POINTS = 9  # Along each axis.
JOINT_POINTS = {0: 1, 1: 129, 2: 33, 3: 9, 4: 5}  # Along each axis, by the number of axes.


class HasFamily(Protocol):
    """A posterior, or anything else that holds a live problem."""

    @property
    def family(self) -> Family: ...


@dataclass(frozen=True)
class Unfitted:
    """Stands in for a posterior where a finding needs only the problem."""

    family: Family


def _estimates(family: Family, eta: Values, level: float, interval: str) -> Array:
    """Return the estimates and their limits, with shape (column, point, estimand)."""
    arguments.check_interval(level, interval)
    count = max(np.size(v) for v in eta.values())
    eta = {k: family.parameters[k].stand_in(np.broadcast_to(v, count)) for k, v in eta.items()}
    point = family.point(eta)
    return np.array([point.estimate, *family.limits(point, level, interval)])


def curve(source: HasFamily, parameter: str, at: dict, level: float, interval: str) -> xr.Dataset:
    """Tabulate the estimates over one parameter's whole range, finely enough to interpolate."""
    family = source.family
    moved = source.family.parameters[parameter]
    held = arguments.held_values(family.parameters, at, varied=[parameter])
    arguments.check_effective(family.parameters, [parameter], held)
    centre = origin(moved)
    unit = np.linspace(0, 1, 33 if parameter in family.informed else 97)
    sides = [
        moved.along(unit, (moved.range[0], centre)),
        moved.along(unit, (centre, moved.range[1])),
    ]
    approaches = [pole + (centre - pole) * np.geomspace(0.1, 1e-5, 16) for pole in moved.poles]
    path = np.unique(moved.stand_in(np.concatenate([*sides, *approaches])))
    values = _estimates(family, held | {parameter: path}, level, interval)
    coords = {"column": COLUMNS, "point": path, "estimand": list(family.estimands)}
    return xr.Dataset({"values": (tuple(coords), values)}, coords)


def movement(source: HasFamily) -> xr.Dataset:
    """Return how far a substantial change in each parameter moves each estimate or its error.

    Some parameters act only together, so each is moved with the others at their nulls and again
    with them off. The result is in standard errors, and NaN where it is not known.
    """
    family = source.family
    size = len(family.parameters)
    moved = np.full((size, len(family.estimands)), np.nan)
    if size and not family.informed:
        parameters = family.parameters.values()
        origins = np.array([origin(p) for p in parameters])
        scales = np.array([p.scale for p in parameters])
        room = (np.transpose([p.range for p in parameters]) - origins) / 2
        below, above = np.clip(room, -scales, scales)
        steps = np.where(above >= -below, above, below)
        bases = origins + np.outer([0, 1], steps * np.linspace(0.3, 0.4, size))
        points = bases[:, None] + np.vstack([np.zeros(size), np.diag(steps)])
        point = family.point(dict(zip(family.parameters, points.reshape(-1, size).T, strict=True)))
        results = np.reshape([point.estimate, point.se], (2, 2, 1 + size, -1))
        with np.errstate(all="ignore"):
            change = np.abs(results[:, :, 1:] - results[:, :, :1])
            change = np.where(change == 0, 0, change / np.abs(results[1, :, :1]).max(0))
        moved = np.where(np.isfinite(results[1]).all((0, 1)), change.max((0, 1)), np.nan)
    coords = {"parameter": list(family.parameters), "estimand": list(family.estimands)}
    return xr.Dataset({"values": (tuple(coords), moved)}, coords)


def surface(
    source: HasFamily, spans: list, at: dict, level: float, interval: str, maps: int = 1
) -> xr.Dataset:
    """Tabulate the estimates over two parameters, each given as ``[name, low, high]``.

    As one of several ``maps``, it takes its share of the points.
    """
    family = source.family
    count = 21 if {name for name, *_ in spans} & set(family.informed) else 41
    count = max(LEAST_MAP_POINTS, int(count / np.sqrt(maps)))
    grid = {name: np.linspace(low, high, count) for name, low, high in spans}
    held = arguments.held_values(family.parameters, at, varied=grid)
    arguments.check_effective(family.parameters, grid, held | grid)
    mesh = np.meshgrid(*grid.values(), indexing="ij")
    eta = {name: axis.ravel() for name, axis in zip(grid, mesh, strict=True)}
    values = _estimates(family, held | eta, level, interval).reshape(3, count, count, -1)
    x, y = grid.values()
    coords = {"column": COLUMNS, "x": x, "y": y, "estimand": list(family.estimands)}
    return xr.Dataset({"values": (tuple(coords), values)}, coords)


def joint(source: HasFamily, estimands: list, ranges: dict, level: float) -> xr.Dataset:
    """Tabulate two estimates and their covariance over a box of sensitivity parameters.

    The points form a grid of shape ``attrs["grid"]``, which is empty where there are too many
    parameters for a grid and the points are scattered.
    """
    arguments.check_interval(level, "auto")
    spans, _ = arguments.spans(source.family.parameters, ranges)
    region = region_over(source.family, spans, level, "auto")
    family = region.family
    size = len(region.box.free)
    columns = [list(family.estimands).index(name) for name in estimands]
    if size in JOINT_POINTS:
        shape = [JOINT_POINTS[size]] * size
        unit = np.array(list(product(np.linspace(0, 1, JOINT_POINTS[size]), repeat=size)))
    else:
        shape = []
        unit = np.vstack([design(size)[0], *region.extremes[:, columns]])
    eta = region.box.at(unit)
    point = family.point(eta)
    centre = point.estimate[:, columns]
    if point.loglik is not None:
        centre[point.loglik < region.least_loglik] = np.nan
    root = family.root(eta, columns)
    variables = {
        "centre": (("point", "estimand"), centre),
        "covariance": (("point", "estimand", "other"), root @ root.swapaxes(1, 2)),
        "ignorance": (("end", "estimand"), region.ignorance[:, columns]),
    }
    return xr.Dataset(variables, {"estimand": estimands}, {"grid": shape or [1] * (size == 0)})


def prior_summary(posterior: Posterior) -> xr.Dataset:
    """Return quantiles and draws of each sensitivity parameter that was given a prior."""
    priors = posterior.priors
    names = posterior.priors.stated
    quantiles: Values = {}
    for entry in priors.covering(names):
        quantiles |= entry.split(entry.prior.quantiles(PROBABILITIES.clip(2.5e-5, 1 - 2.5e-5)))
    draws = priors.draw(names, posterior.rng("summary"), 4000)
    variables = {
        "quantiles": (("parameter", "rank"), np.reshape([quantiles[k] for k in names], (-1, 1001))),
        "draws": (("parameter", "draw"), np.reshape([draws[k] for k in names], (-1, 4000))),
    }
    attrs = {"varying": priors.varying, "informed": list(posterior.family.informed)}
    return xr.Dataset(variables, {"parameter": names}, attrs)


def central(posterior: Posterior, level: float) -> xr.Dataset:
    """Return each prior's central interval, free of simulation error wherever the prior allows."""
    ends = posterior.priors.quantiles(np.array([1 - level, 1 + level]) / 2)
    values = np.reshape(list(ends.values()), (-1, 2))
    return xr.Dataset({"ends": (("parameter", "end"), values)}, {"parameter": list(ends)})


def under_prior(posterior: Posterior, level: float, interval: str) -> xr.Dataset:
    """Tabulate the estimates at draws from the prior; NaN where the data rule a draw out."""
    family = posterior.family
    priors = posterior.priors
    costly = bool(set(family.informed) & set(priors.varying))
    count = 500 if costly else np.clip(2e6 / (family.width * family.cost), 500, 4000)
    # In few dimensions, a quarter as many stratified draws are as accurate as independent ones.
    splits = round(np.log2(count)) - 2 * (len(priors.varying) <= 3)
    pool = priors.draw(priors.stated, posterior.rng("under prior"), POOL)
    chosen = _stratified([pool[name] for name in priors.varying], splits)
    eta = family.nulls(len(chosen)) | {name: v[chosen] for name, v in pool.items()}
    coords = {"column": COLUMNS, "estimand": list(family.estimands)}
    values = _estimates(family, eta, level, interval)
    return xr.Dataset({"values": (("column", "draw", "estimand"), values)}, coords)


def _stratified(columns: list[Array], splits: int) -> Array:
    """Halve some draws at the median of each column in turn, and pick one from every cell."""
    cells = np.arange(len(columns[0]))[None]
    for column in islice(cycle(columns), splits):
        half = cells.shape[1] // 2
        cells = np.take_along_axis(cells, column[cells].argpartition(half), 1).reshape(-1, half)
    return cells.min(1)


def implied_by(family: Family, priors: PriorSet, rng: np.random.Generator) -> xr.Dataset:
    """Return what prior draws say of the unobserved data, and what the assumption says.

    ``attrs["label"]`` names the quantity. It is empty where the family describes no unobserved
    quantity, and the estimates take its place.
    """
    count = 1000 if family.informed else 2000
    draws = family.nulls(count) | priors.draw(priors.stated, rng, count)
    fitted = {name: np.asarray(v)[None] for name, v in family.fitted.items()}
    allowed = np.broadcast_to(family.is_allowed(fitted | draws), count)
    eta = {k: np.concatenate([null, draws[k][allowed]]) for k, null in family.nulls(1).items()}
    with np.errstate(all="ignore"):
        described = family.implied(eta)
    if described is None:
        described = "", dict(zip(family.estimands, family.point(eta).estimate.T, strict=True))
    label, rows = described
    values = np.array([np.broadcast_to(v, 1 + allowed.sum()) for v in rows.values()], dtype=float)
    variables = {"assumed": ("row", values[:, 0]), "draws": (("row", "draw"), values[:, 1:])}
    return xr.Dataset(variables, {"row": [str(name) for name in rows]}, {"label": label})


def implied(posterior: Posterior) -> xr.Dataset | None:
    """Return what a fit's own prior says of the unobserved data."""
    family = posterior.family
    priors = posterior.priors
    return implied_by(family, priors, posterior.rng("implied")) if priors.stated else None
