"""Completed copies of the user's frame, and how a fit reads in ArviZ."""

import arviz as az
import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytest
from families import ARMS, FAMILIES, answers, people
from hypothesis import given
from hypothesis import strategies as st
from lifetimes import analyse, build, lung, trial
from scipy import stats

import bayes_sens as bs
from benchmarks.complete_models import visits


def assert_rubins_rules_give_the_posterior(fit, name, analyse, m=200):
    """``analyse`` returns a complete-data estimate and its variance."""
    estimates, variances = np.transpose([analyse(frame) for frame in fit.imputations(m)])
    draws = fit.draws(name).values
    error = np.hypot(estimates.std() / np.sqrt(m), az.mcse(draws))
    assert abs(estimates.mean() - draws.mean()) < 4 * error + 0.05 * draws.std()
    total = np.sqrt(variances.mean() + estimates.var())
    assert total == pytest.approx(draws.std(), rel=0.12)


def mean_of_y(frame):
    return frame["y"].mean(), frame["y"].var() / len(frame)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_missing_outcomes(family):
    data = people(family != "gaussian", missing=True)
    problem = bs.MissingOutcome("y ~ arm + x", data, family, {"arm": ARMS}, errors="classical")
    priors = {"delta_placebo": pm.Normal.dist(-1, 0.3), "delta_drug": -0.5}
    if family == "poisson":
        counts = np.random.default_rng(0).poisson(2, len(data))
        data["y"] = counts + 0 * data["y"]
        problem = bs.MissingOutcome("y ~ arm + x", data, family, {"arm": ARMS})
    assert_rubins_rules_give_the_posterior(problem.fit(priors, random_seed=1), "mean", mean_of_y)


@pytest.mark.parametrize("method", ["moments", "likelihood"])
def test_heckman(method):
    fit = bs.Heckman("y ~ x", people(missing=True), "~ z", method).fit({"rho": 0.6}, random_seed=1)
    assert_rubins_rules_give_the_posterior(fit, "mean", mean_of_y)


def test_gaps_in_earlier_visits_are_not_taken_as_known():
    fit = visits(np.random.default_rng(0)).fit({"delta_placebo": 0, "delta_drug": 0}, random_seed=1)
    assert_rubins_rules_give_the_posterior(fit, "mean", mean_of_y)
    # With next to no change after the first visit, the outcome is as spread out as that visit.
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"first": np.append(rng.normal(size=200), [np.nan] * 200)}).reset_index()
    data["y"] = data["first"] + rng.normal(0, 0.01, 400)
    fit = bs.MissingOutcome("y ~ 1", data, completion="~ first").fit({"delta": 0}, random_seed=1)
    assert fit.imputations(1)[0]["y"][200:].std() == pytest.approx(data["y"].std(), rel=0.2)


@pytest.mark.parametrize("family", ["cox", "weibull"])
def test_dropouts_are_followed_to_the_horizon(family):
    data = trial(400, 0).assign(n=lambda d: 1 + d.index % 2)
    data["left"] |= ~data["died"] & (data["time"] < 1)
    fit = analyse(data, family, weights="n").fit({"eta_a": -1, "eta_b": 1.5}, random_seed=1)

    def survival(frame):
        frame = frame[frame["arm"] == "b"]
        share = np.average(~frame["died"] | (frame["time"] > 1), weights=frame["n"])
        return share, share * (1 - share) / frame["n"].sum()

    assert_rubins_rules_give_the_posterior(fit, "survival[b]", survival)
    (copy,) = fit.imputations(1)
    lost = data["left"] & (data["time"] < 1)
    assert copy.dtypes.equals(data.dtypes)
    assert copy["n"].sum() == data["n"].sum()
    assert copy.loc[data.index[~lost]].equals(data[~lost])
    completed = copy.loc[data.index[lost]]
    assert not completed["left"].any()
    assert (completed["time"] > data["time"][completed.index]).all()
    assert (completed["died"] | (completed["time"] == 1)).all()


def test_a_competing_event_may_come_first():
    data = pl.from_pandas(lung().assign(other=lambda d: d["other"].astype(int)))
    options = {"event": "own", "competing": "other", "entry": "entry", "strata": "region"}
    problem = build(data, **options)
    at = {"eta_men": 1.0, "eta_women": -1.0}
    copies = problem.fit(at, 100, random_seed=1).imputations(30)
    found = np.array([build(copy, **options).estimate()["estimate"] for copy in copies])
    expected = problem.estimate(at)
    allowed = 4 * found.std(0) / np.sqrt(30) + 0.1 * expected["se"]
    assert (abs(found.mean(0) - expected["estimate"]) < allowed).all()
    assert copies[0]["other"].dtype == data["other"].dtype


@pytest.mark.parametrize("name", ["table", "brd"])
def test_tables(name):
    def share(frame):
        both = ((frame["a"] == "yes") & (frame["b"] == "yes")).mean()
        return both, both * (1 - both) / len(frame)

    family = FAMILIES[name]
    assert_rubins_rules_give_the_posterior(
        family.problem.fit(family.at, random_seed=1), "both", share
    )


@given(
    st.sampled_from([["no", "yes"], [False, True], [0, 1], [" No", "YES"]]),
    st.sampled_from(["object", "category", "polars"]),
)
def test_a_copy_keeps_the_users_rows_codes_and_kind_of_frame(codes, kind):
    data = people(binary=True, missing=True).set_axis(np.arange(160) % 7)
    y = [None if np.isnan(value) else codes[int(value)] for value in data["y"]]
    if kind == "polars":
        data = pl.from_pandas(data).with_columns(pl.Series("y", y))
    else:
        data["y"] = pd.Series(y, data.index, dtype=kind)
    fit = bs.MissingOutcome("y ~ x", data, "binomial").fit({"delta": 0}, 10, random_seed=1)
    first, second = fit.imputations(2)
    assert type(first) is type(data)
    assert first["y"].dtype == data["y"].dtype
    assert first["site"].equals(data["site"])
    assert all(old in (None, new) and new in codes for old, new in zip(y, first["y"], strict=True))
    assert not first["y"].equals(second["y"])
    assert first["y"].equals(fit.imputations(2)[0]["y"])
    assert sum(pd.isna(value) for value in data["y"]) == y.count(None)


def test_rows_of_counts_are_split():
    data = answers().fillna("?").value_counts().reset_index()
    variables = {"a": ["yes", "no"], "b": ["yes", "no"]}
    table = bs.IncompleteTable(data, variables, {"a": {"a": "yes"}}, "count", ["?"])
    (copy,) = table.fit({"delta_a": 40, "delta_b": 0}, 10, random_seed=1).imputations(1)
    assert copy.groupby(level=0)["count"].sum().tolist() == data["count"].tolist()
    assert (copy.loc[data.index[data["a"] == "?"], "a"] == "no").all()
    assert "?" not in copy["b"].tolist()
    rows = pd.DataFrame({"wage": [1, 2, 4, np.nan, np.nan], "n": [5, 5, 5, 3, 0]})
    fit = bs.MissingOutcome("log(wage) ~ 1", rows, weights="n").fit({"delta": 0}, 10, random_seed=1)
    (copy,) = fit.imputations(1)
    assert copy["n"].tolist() == [5, 5, 5, 1, 1, 1]
    assert copy["log(wage)"].nunique() == 6


def test_refusals_say_why():
    data = people(missing=True).assign(clinic=np.arange(160) % 20)
    clustered = bs.MissingOutcome("y ~ x", data, cluster="clinic").fit({"delta": 0}, 10)
    confounder = bs.HiddenConfounder("y ~ t", people(), "t").fit({"rho": 0, "rho_outcome": 0}, 10)
    for fit, m, message in [
        (clustered, 2, "within clusters"),
        (confounder, 2, "no missing values"),
        (confounder, 0, "whole number"),
        (confounder, 41, "the limit is 40"),
    ]:
        with pytest.raises(bs.InputError, match=message):
            fit.imputations(m)


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_the_posterior_leads_with_what_was_asked_for(family):
    fit = family.problem.fit(family.at, 10, 1, "direct", random_seed=1)
    names = list(fit.idata["posterior"].data_vars)
    first = [*dict.fromkeys(e.variable for e in fit.problem.estimands.values())]
    assert names[: len(first) + len(fit.problem.parameters)] == [*first, *fit.problem.parameters]
    assert not [name for name in names if "noise" in name or "unseen" in name]
    drawn = set(fit.add_auxiliary()["posterior"].data_vars)
    assert {variable.name for variable in fit.problem._family.variables} <= drawn


def test_power_scaling_finds_a_prior_that_the_data_cannot_move():
    problem = bs.MissingOutcome("y ~ x", people(missing=True))
    idata = problem.fit({"delta": pm.Normal.dist(1, 2)}, random_seed=1).add_log_prior()
    expected = stats.norm(1, 2).logpdf(idata["posterior"]["delta"])
    np.testing.assert_allclose(idata["log_prior"]["delta"], expected)
    table = az.psense_summary(idata)
    assert table.loc["delta", "prior"] > 0.05 > table.loc["delta", "likelihood"]
    assert table.loc["beta[x]", "likelihood"] > 0.05 > table.loc["beta[x]", "prior"]
