"""The complete-data models. benchmarks/complete_models.py runs NUTS on many more of them."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from contract import assert_agreement, assert_usable
from lifetimes import SHIFTS, build, lung

import bayes_sens as bs
from bayes_sens._inference.graphs import UNCOMPILED, Densities
from bayes_sens._priors.interpreter import interpret
from benchmarks.complete_models import CASES, DELTAS, visits


@pytest.mark.parametrize(
    "label",
    ["confounder, gaussian", pytest.param("censoring, kaplan-meier", marks=pytest.mark.slow)],
)
def test_nuts_agrees_with_the_fit(label):
    case = CASES[label]
    assert_agreement(case.make(np.random.default_rng(0)), case.priors, case.allowance)


def at(model, names, given):
    """Evaluate some variables at given values of the free ones."""
    graph = Densities(model)
    function = interpret([*graph.values.values()], graph.of_values([model[k] for k in names]))
    results = function(*(given[name] for name in graph.values))
    return dict(zip(names, results, strict=True))


def started(model):
    """Return the value of each free variable where a sampler would start."""
    start = model.initial_point(0)
    natural = interpret(model.value_vars, model.replace_rvs_by_values(model.free_RVs))
    values = natural(*(start[v.name] for v in model.value_vars))
    return {rv.name: value for rv, value in zip(model.free_RVs, values, strict=True)}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"formula": "months ~ arm + age", "horizon": 12, "weights": "w"},
        {"event": "own", "competing": "other", "entry": "entry", "strata": "region"},
    ],
)
def test_survival_estimands_are_the_usual_analysis_of_the_completed_rows(options):
    problem = build(**options)
    model = problem.complete_model({"eta_men": -2, "eta_women": 3})
    given = started(model)
    rng = np.random.default_rng(0)
    given |= {k: rng.exponential(size=v.shape) for k, v in given.items() if "to_event" in k}
    found = at(model, [variable.name for variable in model.deterministics], given)
    competing = found.get("is_competing", np.zeros(1)) == 1
    data = lung()
    data = data.loc[data.index.repeat(data["w"] if "weights" in options else 1)]
    data = data.reset_index(drop=True)
    censored = list(model.coords["censored"])
    time = options.get("formula", "time").split()[0]
    assert (found["event_time"] >= data.loc[censored, time]).all()
    data[time] = data[time].astype(float)
    data.loc[censored, time] = found["event_time"]
    ended = found["event_time"] <= options.get("horizon", 365)
    data.loc[censored, options.get("event", "died")] = ended & ~competing
    data.loc[censored, "other"] = ended & competing
    expected = build(data, **options | {"weights": None}).estimate()["estimate"]
    np.testing.assert_allclose([found[name] for name in expected.index], expected, rtol=1e-4)


@pytest.mark.parametrize("family", ["cox", "weibull"])
def test_follow_up_can_be_replicated(family):
    model = build(family=family).complete_model(SHIFTS)
    held = pm.do(model, started(model))
    times = pm.draw(held["time"], 20, random_seed=1, mode=UNCOMPILED)
    assert np.median(times) == pytest.approx(lung()["time"].median(), rel=0.1)


@pytest.mark.parametrize("family", ["cox", "exponential"])
def test_survival_with_nobody_censored_or_an_arm_without_events(family):
    data = lung()
    assert_usable(build(data[data["died"]], family=family), SHIFTS)
    if family == "cox":
        assert_usable(build(data.assign(died=data["died"] & (data["sex"] == 1))), SHIFTS)


def test_gaps_in_earlier_visits_are_unobserved_variables():
    problem = visits(np.random.default_rng(0))
    assert_usable(problem, DELTAS)
    model = problem.complete_model(DELTAS)
    # An interaction with the arm follows from its visit, and has no variable of its own.
    hidden = [name for name in model.named_vars if name.startswith("missing_")]
    assert hidden == ["missing_first", "missing_second", "missing_outcome"]
    given = started(model)
    moved = given | {"first_error": given["first_error"] + 1}
    before, after = (at(model, ["mean"], values)["mean"] for values in (given, moved))
    assert after > before + 0.02


def test_a_prior_that_the_model_has_no_place_for_is_refused():
    with pytest.raises(bs.InputError, match="Leave that prior out"):
        build().complete_model(SHIFTS | {"log_baseline": pm.Normal.dist(0, 1)})


def test_names_that_pymc_reserves_are_respelt():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(60, 2)), columns=["y", "first"]).reset_index()
    data.loc[:10, "y"] = np.nan
    data.loc[:5, "first"] = np.nan
    assert_usable(bs.MissingOutcome("y ~ 1", data, completion="~ I(first / 2)"), {"delta": 0})
