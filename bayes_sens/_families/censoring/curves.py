"""Whole curves, for plotting, and the efficiency of Kaplan and Meier's estimates."""

from dataclasses import replace

import numpy as np
import xarray as xr

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array
from bayes_sens._estimation.blocks import standard_errors
from bayes_sens._families.censoring.cox import Cox
from bayes_sens._families.censoring.followup import CENSORED, FollowUp
from bayes_sens._families.censoring.hazard import HazardModel, Result
from bayes_sens._numerics.intervals import effective_size

MOST_TIMES = 200
ETA = 2 * xp.logit(np.linspace(1e-11, 1 - 1e-11, 33))  # From minus to plus infinity, in effect.
KNOTS = 8  # The times at which errors are worked out, at every fourth value of eta.


def _unadjusted(data: FollowUp) -> Cox:
    """Return the model whose results at eta = 0 are the product-limit estimates."""
    bare = {"covariates": data.covariates[:0], "contrasts": data.contrasts[:0, :0]}
    return Cox(replace(data, strata=0 * data.strata, names=[], **bare))


def _errors(data: FollowUp, result: Result) -> Array:
    return np.sqrt(data.sampling.covariance(lambda rows: result[1][:, rows]).diagonal().clip(0))


def survival_curves(model: HazardModel, parameters: list[str]) -> xr.Dataset:
    """Tabulate each arm's survival, or cumulative incidence, over time and ``eta``."""
    data = model.data
    times = _thinned(data.time[(data.ending != CENSORED) & (data.time < data.horizon)])
    ticks = _ticks(data.horizon)
    # Between the events, a parametric curve still moves as the censored are taken to fail.
    times = np.union1d(times, [*np.linspace(0, data.horizon, 41), *ticks])
    knots = times[np.linspace(0, len(times) - 1, KNOTS + 1).astype(int)[1:]]
    product_limit = _unadjusted(data)
    coarse = model.coarse()
    columns: dict[str, list] = {name: [] for name in ("usual", "curves", "se", "risk", "marks")}
    for arm, rows in enumerate(data.members):
        usual = product_limit.curve(arm, 0, times, False)[0]
        columns["usual"].append(np.where(times > data.time[rows].max(), np.nan, usual))
        curves = np.array([coarse.curve(arm, eta, times, False)[0] for eta in ETA])
        curves += model.curve(arm, 0, times, False)[0] - curves[len(ETA) // 2]
        columns["curves"].append(curves := curves.clip(0, 1))
        # The effective sample size changes slowly with time and eta, so it is interpolated.
        found = [coarse.curve(arm, eta, knots, True) for eta in ETA[::4]]
        people = data.sampling.counts[rows].sum()
        sizes = [effective_size(own[0], _errors(data, own), people) for own in found]
        inverse = np.transpose([np.interp(times, knots, 1 / own) for own in sizes])
        inverse = np.transpose([np.interp(ETA, ETA[::4], own) for own in inverse])
        columns["se"].append(np.sqrt(curves * (1 - curves) * inverse))
        watched = (data.entry[rows] <= ticks[:, None]) & (data.time[rows] >= ticks[:, None])
        columns["risk"].append(watched @ data.sampling.counts[rows])
        marks = np.full((2, MOST_TIMES), np.nan)
        for kind, own in zip(marks, (data.dropout, ~data.dropout), strict=True):
            lost = _thinned(data.time[rows[(data.unfinished & own)[rows]]])
            kind[: len(lost)] = lost
        columns["marks"].append(marks)

    def shown(name: str) -> Array:
        return np.array(columns[name]) if data.has_competing else 1 - np.array(columns[name])

    grid = ("arm", "eta", "time")
    labels = {"arm": [str(level) for level in data.levels] or [""], "eta": ETA, "time": times}
    measure = "cumulative_incidence" if data.has_competing else "survival"
    return xr.Dataset(
        {
            "kaplan_meier": (("arm", "time"), shown("usual")),
            "completed": (grid, shown("curves")),
            "spread": (grid, np.array(columns["se"])),
            "at_risk": (("arm", "tick"), np.array(columns["risk"])),
            "censored": (("arm", "kind", "mark"), np.array(columns["marks"])),
            "parameter": ("arm", parameters),
        },
        labels | {"tick": ticks, "kind": ["Dropout", "Other censoring"]},
        {"time_label": str(data.label), "by": data.by, "measure": measure},
    )


def _thinned(times: Array) -> Array:
    distinct = np.unique(times)
    if len(distinct) <= MOST_TIMES:
        return distinct
    return np.quantile(times, np.linspace(0, 1, MOST_TIMES), method="lower")


def _ticks(horizon: float) -> Array:
    """Return up to seven round times, at which to count those at risk."""
    steps = np.array([1, 2, 2.5, 5, 10]) * 10 ** np.floor(np.log10(horizon / 6.5))
    step = steps[horizon / steps < 6.5][0]
    return np.minimum(step * np.arange(int(horizon / step + 1e-9) + 1), horizon)


def arm_variances(data: FollowUp) -> Array:
    """Return the variances (2, arm, measure) of survival and restricted mean over the horizon.

    The first are those of complete data's plain averages, and the second Greenwood's.
    """
    model = _unadjusted(data)
    times = np.union1d(data.time[data.time < data.horizon], [data.horizon])
    terms = np.array([np.zeros(len(times) + 1), np.append(times / data.horizon, 1)])
    terms[0, -1] = 1
    variances = []
    for arm, rows in enumerate(data.members):
        chances = np.diff(model.curve(arm, 0, times, False)[0], prepend=0, append=1)
        spread = standard_errors((terms - (terms @ chances)[:, None]) * np.sqrt(chances.clip(0)))
        complete = spread**2 / data.weights[rows].sum()
        variances.append([complete, _errors(data, model.arm(arm, 0, True)) ** 2])
    return np.swapaxes(variances, 0, 1)
