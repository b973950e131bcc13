"""OwnModel where the likelihood involves a sensitivity parameter, or needs NUTS."""

from functools import cache

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from contract import assert_same_posterior
from test_own_model import Y, ends, own

import bayes_sens as bs

SD = len(Y) ** -0.5


@cache
def biased():
    """Given delta, effect is Normal(mean(Y) - delta, SD). Three measurements bear on delta."""
    with pm.Model() as model:
        delta = pm.Normal("delta", 0, 0.1)
        pm.Normal("y", pm.Flat("effect") + delta, 1, observed=Y)
        pm.Normal("validation", delta, 0.2, observed=[0.1, 0.2, 0.3])
    return own(model)


def test_a_sweep_reweights_nearby_and_refits_further_out():
    problem = biased()
    for delta, runs in [(0.05, 1), (0.9, 2), (0.95, 2)]:
        row = problem.estimate({"delta": delta}).loc["effect"]
        assert abs(row["estimate"] - Y.mean() + delta) < 4 * row["mcse"]
        assert abs(row["upper"] - (Y.mean() - delta + 1.96 * SD)) < 4 * row["mcse_upper"]
        assert problem._family.conditional.runs == runs
    grid = np.linspace(-2, 2, 25)
    swept = problem.sweep({"delta": grid}).isel(estimand=0)
    assert (abs(swept["estimate"] - Y.mean() + grid) < 4 * swept["mcse"]).all()
    assert problem._family.conditional.runs < 15


def test_ends_that_are_still_moving_stay_open():
    table = biased().bounds()
    assert list(ends(table)) == [-np.inf, np.inf]
    assert "still moving" in str(table)
    lower, upper = ends(biased().bounds({"delta": (0, np.inf)}))
    assert (lower, upper) == (-np.inf, pytest.approx(Y.mean(), abs=0.15 * SD))


def test_an_end_that_moves_by_less_than_the_noise_stays_open():
    with pm.Model() as model:
        delta = pm.Normal("delta", 0, 1)
        pm.Normal("y", pm.Flat("effect") + 1e-3 * delta, 1, observed=Y)
        pm.Normal("other", pm.Normal("apart"), 1, observed=Y)
    table = bs.OwnModel(model, {"delta": 0}, ["effect", "apart"]).bounds()
    assert list(ends(table)) == [-np.inf, np.inf]
    np.testing.assert_allclose(ends(table, "apart"), Y.sum() / 51, atol=0.15 * SD)


def test_an_ordering_holds_where_no_data_bear_on_it():
    with pm.Model() as model:
        ordered = {"transform": pm.distributions.transforms.ordered, "initval": [-1, 1]}
        pair = pm.Normal("pair", shape=2, **ordered)
        pm.Deterministic("effect", pair[1] - pair[0] + pm.Normal("delta"))
    row = own(model).estimate().loc["effect"]
    assert abs(row["estimate"] - 2 / np.sqrt(np.pi)) < 4 * row["mcse"]


def test_a_tipping_point_is_followed_beyond_the_prior():
    found = biased().tipping_point("effect", "delta")
    np.testing.assert_allclose(found, Y.mean() - np.array([0, 1.96 * SD]), atol=0.3 * SD)


def test_the_fit_learns_from_validation_data(tmp_path):
    fit = biased().fit(random_seed=1)
    precision = 100 + 75
    rng = np.random.default_rng(0)
    delta = rng.normal(0.2 * 75 / precision, precision**-0.5, (4, 5000))
    assert_same_posterior(fit.draws("delta"), delta, "delta")
    assert_same_posterior(fit.draws("effect"), rng.normal(Y.mean() - delta, SD), "effect")
    share = fit.ignorance().loc["effect", "ignorance_share"]
    assert share == pytest.approx(1 / (1 + precision * SD**2), abs=0.05)
    assert bs.load(fit.save(tmp_path / "fit.nc")).explain() == fit.explain()
    with pytest.raises(bs.InputError, match="not both"):
        biased().fit({"delta": pm.Normal.dist(0, 1)}, idata=fit.idata)


def test_separate_modes_are_reported():
    with pm.Model() as model:
        root = pm.Normal("root", 0, 3)
        pm.Normal("y", root**2, 0.2, observed=Y)
        pm.Deterministic("effect", root + pm.Normal("delta"))
    with pytest.warns(bs.SamplingWarning):
        table = own(model, chains=8, draws=100).bounds({"delta": (0, 1)})
    assert "chains disagree" in str(table)


def test_a_support_that_moves_is_never_reweighted():
    with pm.Model() as model:
        delta = pm.HalfNormal("delta")
        pm.Normal("y", pm.Uniform("effect", 0, 1 + delta), 1000, observed=[0.0])
    row = own(model).estimate({"delta": 1}).loc["effect"]
    assert abs(row["estimate"] - 1) < 4 * row["mcse"]


def test_a_bambi_model_with_a_coefficient_held():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(3, 1, 80)})
    data["z"] = data["x"] + rng.normal(size=80)
    data["y"] = data["x"] + rng.normal(size=80)
    model = bmb.Model("y ~ x + z", data)
    row = bs.OwnModel(model, {"z": 0}, "x").estimate({"z": 0.5}).loc["x"]
    expected = np.polyfit(data["x"], data["y"] - 0.5 * data["z"], 1)[0]
    assert abs(row["estimate"] - expected) < 4 * row["mcse"] + 0.02 * row["se"]
    with pytest.raises(bs.InputError, match="center_predictors=False"):
        bs.OwnModel(model, {"z": 0}, "Intercept")


def test_validation_data_may_reject_the_null():
    with pm.Model() as model:
        sensitivity = pm.Uniform("sensitivity", 0.5, 1)
        pm.Binomial("confirmed", 50, sensitivity, observed=42)
        pm.Binomial("recorded", 400, sensitivity * pm.Beta("risk", 1, 1), observed=100)
    problem = bs.OwnModel(model, {"sensitivity": 1.0}, "risk")
    for value in (1.0, 0.8):
        found = problem.estimate({"sensitivity": value}).loc["risk"]
        assert abs(found["estimate"] - 101 / 402 / value) < 4 * found["mcse"]
