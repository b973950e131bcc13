"""The user's rows, with each dropout followed to the horizon."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bayes_sens._core.arrays import Array, Values
from bayes_sens._data.completing import Outcomes
from bayes_sens._families.censoring.cox import Cox
from bayes_sens._families.censoring.followup import COMPETING, EVENT
from bayes_sens._families.censoring.jumps import first_ending, fitted_jumps
from bayes_sens._families.censoring.model import Dropout
from bayes_sens._families.censoring.parametric import Parametric


def imputed(
    family: Dropout,
    outcomes: Outcomes,
    flags: Sequence[str | None],
    draws: list[Values],
    rng: np.random.Generator,
) -> Iterator[Any]:
    """Complete the frame at each draw. ``flags`` names the event, competing and dropout columns."""
    model = family.model
    data = family.data
    followed = data.dropout & data.unfinished
    rows = outcomes.people(data.sampling, ~followed)
    missing = followed[rows]
    lost = rows[missing]
    for values in draws:
        factor = np.exp([values[name] for name in family.parameters])[data.arm[lost]]
        if isinstance(model, Cox):
            times = _under_cox(model, lost, factor, rng)
        else:
            assert isinstance(model, Parametric)
            times = _under_a_shape(model, model.block.pack(values), lost, factor, rng)
        time = data.time[rows].astype(float)
        ending = data.ending[rows]
        time[missing], ending[missing] = first_ending(times, data.horizon)
        marks = (ending == EVENT, ending == COMPETING, data.dropout[rows] & ~missing)
        columns = {data.label: time}
        for name, marked in zip(flags, marks, strict=True):
            if name is not None:
                name = outcomes.frame.find(name)
                columns[name] = outcomes.spelt(name, outcomes.frame.flags(name, True), marked)
        yield outcomes.with_columns(rows, missing, columns)


def _under_cox(model: Cox, lost: Array, factor: Array, rng: np.random.Generator) -> list[Array]:
    """Draw each cause's time. A fit keeps no baseline, so the hazard is a Bayesian bootstrap's."""
    data = replace(model.data, sampling=model.data.sampling.bootstrapped(rng))
    times = []
    for jumps in fitted_jumps(model, data):
        risk = jumps.fit.risk[lost] * (factor if jumps.fit.cause == EVENT else 1)
        needed = rng.exponential(size=len(lost)) / risk
        times.append(jumps.next_event(jumps.stop[lost], lost, jumps.sizes, needed))
    return times


def _under_a_shape(
    model: Parametric, theta: Array, lost: Array, factor: Array, rng: np.random.Generator
) -> list[Array]:
    own = theta[: model._split]
    needed = rng.exponential(size=len(lost)) / (np.exp(model._index(theta))[lost] * factor)
    spent = model.baseline.cumulative(own, model.data.time[lost])
    with np.errstate(over="ignore"):
        return [model.baseline.time_at(own, spent + needed)]
