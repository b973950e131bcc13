"""Whole survival curves on the completed data, for plotting."""

import numpy as np
import xarray as xr

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array
from bayes_sens._families.censoring.followup import kaplan_meier
from bayes_sens._families.censoring.hazard import Hazard
from bayes_sens._numerics.compression import compress

TIMES, MOST_OBSERVED_TIMES, MOST_ROWS = 140, 100, 200
ETA = 2 * xp.logit(np.linspace(1e-11, 1 - 1e-11, 41))  # From minus to plus infinity, in effect.
STEP = 1e-4


def survival_curves(hazard: Hazard, parameters: list[str]) -> xr.Dataset:
    """Tabulate each arm's curve over time and ``eta``, with what its uncertainty needs.

    ``slope`` is the change in the population's curve for one standard error along each whitened
    axis of the hazard model, and ``spread`` is the standard deviation that then remains.
    """
    data = hazard.data
    times = np.unique(data.time[data.time < data.horizon])
    if len(times) > MOST_OBSERVED_TIMES:
        times = np.quantile(times, np.linspace(0, 1, MOST_OBSERVED_TIMES))
    # Between observed times, the curves still fall as the censored are taken to fail.
    times = np.union1d(times, np.linspace(0, data.horizon, TIMES - len(times)))
    whitener = np.linalg.inv(hazard.root)
    left, sizes, right = np.linalg.svd(hazard.influence() @ whitener.T, full_matrices=False)
    scores = (left * (sizes > 1e-5)) @ right
    arms = [_arm_curves(hazard, rows, scores[rows], times) for rows in data.members]
    estimate, slope, spread = (np.array(part) for part in zip(*arms, strict=True))
    product_limit = [kaplan_meier(data.time[r], data.event[r], times) for r in data.members]
    grid = ("arm", "eta", "time")
    return xr.Dataset(
        {
            "kaplan_meier": (("arm", "time"), np.array(product_limit)),
            "completed": (grid, estimate),
            "slope": ((*grid, "axis"), slope),
            "spread": (grid, spread),
            "parameter": ("arm", parameters),
            "centre": ("element", hazard.estimate),
            "whitener": (("axis", "element"), whitener),
            "hazard_variable": ("variable_number", [v.name for v in hazard.variables]),
        },
        {"arm": [str(level) for level in data.levels] or [""], "eta": ETA, "time": times},
        {"time_label": str(data.label), "by": data.by},
    )


def _arm_curves(
    hazard: Hazard, rows: Array, scores: Array, times: Array
) -> tuple[Array, Array, Array]:
    data, count = hazard.data, len(rows)
    loadings = np.column_stack([np.ones(count), scores - scores.mean(0)]) / count
    order = np.argsort(data.time[rows])
    later = np.vstack([np.cumsum(loadings[order][::-1], axis=0)[::-1], 0 * loadings[:1]])
    watched = later[np.searchsorted(data.time[rows][order], times, side="right")]

    # Those censored by each time add their chance of still being free of the event.
    censored = ~data.event[rows] & (data.time[rows] <= data.horizon)
    lost = rows[censored]
    coarse = np.linspace(0, data.horizon, 9)[1:]
    features = np.exp(-_hazard_since(hazard, hazard.estimate, lost, coarse)).T
    features = np.column_stack([data.time[lost], features * (data.time[lost, None] <= coarse)])
    features = np.column_stack([features, features * data.dropout[lost, None]])
    keys = np.column_stack([data.time[lost], data.dropout[lost], hazard.covariates[lost]])
    kept, loadings = compress(keys, features, np.ones(len(lost)), loadings[censored], MOST_ROWS)
    lost = lost[kept]
    since = _hazard_since(hazard, hazard.estimate, lost, times)
    moved = _hazard_since(hazard, hazard.estimate + STEP * hazard.root.T, lost, times)
    factor = np.exp(ETA[:, None, None] * data.dropout[lost])
    terms = np.exp(-factor * since) * (data.time[lost] <= times[:, None])

    # The kept rows are scaled to the exact share censored by each time.
    share = np.searchsorted(np.sort(data.time[rows[censored]]), times, side="right") / count
    kept_share = (data.time[lost] <= times[:, None]) @ loadings[:, 0]
    unmatched = share - kept_share
    totals = watched + terms @ loadings
    average = np.divide(
        terms @ loadings[:, 0], kept_share, np.ones(terms.shape[:2]), where=kept_share > 0
    )
    estimate = np.clip(totals[..., 0] + unmatched * average, 0, 1)
    squares = watched[:, 0] + terms**2 @ loadings[:, 0]
    variance = (squares - totals[..., 0] ** 2) / count - (totals[..., 1:] ** 2).sum(-1)
    weighted = (terms * factor * loadings[:, 0]).swapaxes(0, 1)
    through_model = weighted @ ((since - moved) / STEP).transpose(1, 2, 0)
    return estimate, totals[..., 1:] + through_model.swapaxes(0, 1), np.sqrt(variance.clip(0))


def _hazard_since(hazard: Hazard, theta: Array, rows: Array, times: Array) -> Array:
    """Return the hazard gathered between censoring and each time, as (..., time, person)."""
    own, cumulative = theta[..., : hazard.split], hazard.baseline.cumulative
    gap = cumulative(own, times)[..., None] - cumulative(own, hazard.data.time[rows])[..., None, :]
    return np.maximum(gap, 0) * hazard.risk(theta, rows)[..., None, :]
