"""Proportional hazards, with the event times that censoring hid.

    time[i]        ~ the hazard h0(t) exp(x[i] beta), as far as follow-up went
    event_time[i]  ~ that hazard from then on, times exp(eta[arm[i]]) after a dropout

Under Cox's model each arm and stratum has its own h0, which jumps at the observed event times: the
chance of an event at a jump is 1 - exp(-jump exp(x beta)), and each jump has a vague gamma prior.
A competing event has a second such hazard, which dropout leaves alone.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor
from bayes_sens._estimation import complete_data as cd
from bayes_sens._families.censoring.baselines import Baseline, Piecewise, Weibull
from bayes_sens._families.censoring.cox import Cox
from bayes_sens._families.censoring.followup import CENSORED, COMPETING, EVENT, FollowUp
from bayes_sens._families.censoring.hazard import HazardModel
from bayes_sens._families.censoring.jumps import first_ending, fitted_jumps
from bayes_sens._families.censoring.parametric import Parametric
from bayes_sens._families.censoring.population import Population
from bayes_sens._priors.variables import Whitening

JUMP_SHAPE = 0.01  # The number of events that a jump's prior is worth.
COEFFICIENT_SD = 5.0  # Of the prior on a log hazard ratio, for one SD of its covariate.


def declare(model: HazardModel, eta: list[Tensor]) -> list[Tensor]:
    """Add the follow-up and what came after it, and return `Population.results`."""
    data = model.data
    rows = cd.people(data.sampling)
    # Only a parametric hazard goes on past the end of follow-up.
    hidden = data.unfinished if isinstance(model, Cox) else data.ending == CENSORED
    censored = np.flatnonzero(hidden[rows])
    lost = rows[censored]
    factor = xp.exp(xp.stack(eta)[data.arm[lost]] * data.dropout[lost])
    if len(lost):
        cd.dimension("censored", censored)
    if isinstance(model, Cox):
        future = _cox(model, rows, censored, factor)
        cumulative = None
    else:
        assert isinstance(model, Parametric)
        future, cumulative = _parametric(model, rows, censored, factor)
    time: Tensor = pt.as_tensor(data.time[rows].astype(float))
    ending: Tensor = pt.as_tensor(data.ending[rows].astype(float))
    if future is not None:
        time = time[censored].set(future[0])
        ending = ending[censored].set(future[1])
    return Population(model, rows, cd.population(), time, ending).results(cumulative)


def _cox(model: Cox, rows: Array, censored: Array, factor: Tensor) -> tuple[Tensor, Tensor] | None:
    """Add a hazard for each cause. Return when and how the censored end, up to the horizon."""
    data = model.data
    times = []
    covariates = None
    for jumps in fitted_jumps(model, data, COEFFICIENT_SD):
        own = jumps.fit.covariates
        prefix = "competing_" * (jumps.fit.cause == COMPETING)
        baseline = pm.Gamma(
            f"{prefix}baseline_hazard",
            JUMP_SHAPE,
            JUMP_SHAPE / jumps.sizes,
            dims=cd.dimension(f"{prefix}jump", range(len(jumps.sizes))),
        )
        risk: Tensor = pt.ones(len(rows))
        if own.kept:
            if covariates is None:
                names = [data.names[j] for j in own.kept]
                covariates = cd.design("covariates", own.centred.T[rows], "beta_term", names)
            beta = pm.Normal(
                f"{prefix}beta",
                sigma=COEFFICIENT_SD / own.centred[:, rows].std(1),
                dims="beta_term",
                default_transform=Whitening(own.basis @ jumps.fit.beta, own.basis @ jumps.fit.root),
            )
            risk = xp.exp(covariates @ beta)
        log_density = partial(jumps.log_density, rows)
        lifetime = partial(jumps.next_event, jumps.start[rows], rows)
        _observe(f"{prefix}time", data, rows, baseline, risk, log_density, lifetime)
        if len(lost := rows[censored]):
            risk = risk[censored] * (1.0 if prefix else factor)
            needed = pm.Exponential(f"{prefix}hazard_to_event", 1.0, dims="censored") / risk
            times.append(jumps.next_event(jumps.stop[lost], lost, baseline, needed))
    if not times:
        return None
    time, ending = first_ending(times, data.horizon)
    # This hazard ends with the data, so a time beyond the horizon is put just past it.
    time = xp.where(pt.eq(ending, CENSORED), np.nextafter(data.horizon, np.inf), time)
    time, how = _event_time(time, data.horizon)
    if len(times) > 1:
        competes = xp.where(pt.eq(ending, COMPETING), 1.0, 0.0)
        other = pm.Deterministic("is_competing", competes, dims="censored")
        how = xp.where(other, COMPETING, how)
    return time, how


def _parametric(
    model: Parametric, rows: Array, censored: Array, factor: Tensor
) -> tuple[tuple[Tensor, Tensor] | None, Callable[[Tensor], Tensor]]:
    """Add the hazard. Return when and how the censored end, and the cumulative baseline."""
    data = model.data
    block = model.block
    values = {}
    for variable in block.variables:
        name = variable.name
        if dims := variable.dimension:
            cd.dimension(dims, block.coords[dims])
        centre = np.asarray(block.unpack(model.theta)[name])
        root = block.unpack(model.root.T)[name].reshape(-1, variable.size).T
        transform = Whitening(centre, root)
        values[name] = variable.prior.declare(name, dims=dims, default_transform=transform)
    risk: Tensor = pt.ones(len(rows))
    if (beta := values.pop("beta", None)) is not None:
        matrix = model._covariates.centred.T[rows]
        risk = xp.exp(pm.Data("covariates", matrix, dims=("person", "beta_term")) @ beta)
    baseline = model.baseline
    theta: Tensor = pt.concatenate([pt.atleast_1d(value) for value in values.values()])
    seen = model._time[rows]

    def log_density(theta: Tensor, risk: Tensor) -> Tensor:
        log_hazard = baseline.log_hazard(theta, seen) + xp.log(risk)
        return data.event[rows] * log_hazard - risk * baseline.cumulative(theta, seen)

    _observe("time", data, rows, theta, risk, log_density, baseline.time_at)
    cumulative = partial(_cumulative, baseline, theta)
    if not len(censored):
        return None, cumulative
    needed = pm.Exponential("hazard_to_event", 1.0, dims="censored") / (risk[censored] * factor)
    time = _time_at(baseline, theta, baseline.cumulative(theta, seen[censored]) + needed)
    return _event_time(time, data.horizon), cumulative


def _event_time(time: Tensor, horizon: float) -> tuple[Tensor, Tensor]:
    time = pm.Deterministic("event_time", time, dims="censored")
    return time, xp.where(time > horizon, CENSORED, EVENT)


def _observe(
    name: str,
    data: FollowUp,
    rows: Array,
    baseline: Tensor,
    risk: Tensor,
    log_density: Callable[[Tensor, Tensor], Tensor],
    lifetime: Callable[[Array, Array], Array],
) -> None:
    """Add the times followed, given a map from the baseline and a total hazard to a time."""
    latest = np.where(data.event, data._without_events[0], data.time)[rows]

    def draw(baseline: Array, risk: Array, rng: np.random.Generator, size: Any) -> Array:
        with np.errstate(all="ignore"):
            needed = rng.exponential(size=risk.shape) / risk
            return np.fmin(lifetime(baseline.ravel(), needed), latest)

    pm.CustomDist(
        name,
        baseline,
        risk,
        logp=lambda _, baseline, risk: log_density(baseline.ravel(), risk),
        random=draw,
        signature="(k),()->()",
        class_name="FollowUp",
        observed=data.time[rows].astype(float),
        dims="person",
    )


def _cumulative(baseline: Baseline, theta: Tensor, time: Tensor) -> Tensor:
    """`Baseline.cumulative`, for times that are themselves unknown."""
    if isinstance(baseline, Weibull):
        return xp.exp(theta[0]) * (time / baseline.reference) ** xp.exp(theta[1])
    assert isinstance(baseline, Piecewise)
    spent = xp.clip(xp.column(time) - baseline.edges[:-1], 0, np.diff(baseline.edges))
    return spent @ xp.exp(theta)


def _time_at(baseline: Baseline, theta: Tensor, cumulative: Tensor) -> Tensor:
    """Invert `_cumulative`."""
    if isinstance(baseline, Weibull):
        return baseline.reference * (cumulative * xp.exp(-theta[0])) ** xp.exp(-theta[1])
    assert isinstance(baseline, Piecewise)
    beyond = xp.column(cumulative) - baseline.cumulative(theta, baseline.edges[:-1])
    return xp.clip(beyond * xp.exp(-theta), 0, np.diff(baseline.edges)).sum(-1)
