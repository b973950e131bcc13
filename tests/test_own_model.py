"""OwnModel where the likelihood does not involve the sensitivity parameters."""

import pickle
from functools import cache

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from contract import assert_same_posterior, mcse
from hypothesis import given
from hypothesis import strategies as st
from presentation import Presentation
from scipy import special, stats

import bayes_sens as bs
from bayes_sens._numerics.patches import Patches

Y = np.random.default_rng(0).normal(1, 1, 50)
SD = (len(Y) + 1 / 100) ** -0.5
MEAN = Y.sum() * SD**2


def survey(delta=lambda: pm.Normal("delta", 0, 2), shift=lambda delta: 0.3 * delta, y=Y):
    """The posterior of mu is Normal(MEAN, SD)."""
    with pm.Model(coords={"arm": ["placebo", "drug"]}) as model:
        mu = pm.Normal("mu", 0, 10)
        pm.Normal("y", mu, 1, observed=y)
        effect = mu + shift(delta())
        pm.Deterministic("effect", effect, dims="arm" if effect.ndim else None)
    return model


def own(model, **options):
    return bs.OwnModel(model, {"delta": 0.0}, ["effect"], **options)


def ends(table, estimand="effect", method="ignorance"):
    return table.loc[(estimand, method), ["lower", "upper"]].to_numpy(dtype=float)


@cache
def simple():
    return own(survey())


@cache
def by_arm():
    def delta():
        return pm.Normal("delta", 0, pm.HalfNormal("spread", 1), dims="arm")

    problem = own(survey(delta, lambda delta: np.array([0.2, 0.4]) * delta))
    return problem, problem.fit(random_seed=1)


@given(st.floats(-50, 50), st.sampled_from([0.5, 0.9, 0.95]))
def test_an_estimate_is_the_conjugate_posterior(delta, level):
    row = simple().estimate({"delta": delta}, level=level).loc["effect"]
    lower, upper = stats.norm(MEAN + 0.3 * delta, SD).interval(level)
    assert abs(row["estimate"] - MEAN - 0.3 * delta) < 4 * row["mcse"] < 0.1 * SD
    assert abs(row["se"] - SD) < 4 * row["mcse"]
    assert abs(row["lower"] - lower) < 4 * row["mcse_lower"]
    assert abs(row["upper"] - upper) < 4 * row["mcse_upper"]


def test_the_monte_carlo_errors_are_the_spread_over_seeds():
    model = survey()
    rows = pd.concat(own(model, draws=100, random_seed=seed).estimate() for seed in range(20))
    for column, error in [("estimate", "mcse"), ("upper", "mcse_upper")]:
        assert 0.6 < rows[column].std() / rows[error].mean() < 1.5


def test_one_set_of_draws_gives_bounds_sweeps_and_tipping_points():
    problem = own(survey())
    null = problem.estimate().loc["effect"]
    table = problem.bounds({"delta": (-3, 2)})
    np.testing.assert_allclose(ends(table), null["estimate"] + np.array([-0.9, 0.6]))
    limits = [null["lower"] - 0.9, null["upper"] + 0.6]
    np.testing.assert_allclose(ends(table, method="uncertainty"), limits)
    assert "Monte Carlo error" in str(table)
    assert "posterior mean" in str(table)
    grid = np.linspace(-3, 3, 400)
    swept = problem.sweep({"delta": grid})["estimate"][:, 0]
    np.testing.assert_allclose(swept, null["estimate"] + 0.3 * grid)
    tipping = problem.tipping_point("effect", "delta")
    np.testing.assert_allclose(tipping, -null[["estimate", "lower"]] / 0.3, rtol=1e-5)
    assert problem._family.conditional.runs == 1


@pytest.mark.parametrize(
    ("shift", "expected"),
    [
        (lambda d: 1e-4 * d, [-np.inf, np.inf]),
        (pm.math.tanh, [-1, 1]),
        (pm.math.expm1, [-1, np.inf]),
        (lambda d: pm.math.log1p(abs(d)), [0, np.inf]),
        (lambda d: pm.math.exp(d) / (1 + pm.math.exp(d)) - 0.5, [-0.5, 0.5]),
        (lambda d: d / (1.3 - d), [-np.inf, np.inf]),
        (lambda d: d / (1 + d**2), [-0.5, 0.5]),
    ],
)
def test_an_end_is_finite_only_if_it_has_stopped_moving(shift, expected):
    problem = own(survey(shift=shift))
    null = problem.estimate().loc["effect", "estimate"]
    np.testing.assert_allclose(ends(problem.bounds()) - null, expected, atol=1e-6)


def test_a_range_is_the_support_of_the_prior_unless_it_is_given():
    model = survey(lambda: pm.Uniform("delta", 0.2, 1), lambda d: d / (1 - d))
    problem = own(model)
    assert problem.parameters["delta"].range == (0, 1)
    assert ends(problem.bounds())[1] == np.inf
    narrow = own(model, ranges={"delta": (-1, 0.5)})
    null = narrow.estimate().loc["effect", "estimate"]
    np.testing.assert_allclose(ends(narrow.bounds()) - null, [-0.5, 1])


def test_the_fit_and_its_variance_are_the_closed_forms():
    fit = simple().fit(random_seed=1)
    exact = np.random.default_rng(0).normal(MEAN, np.hypot(SD, 0.6), (4, 5000))
    assert_same_posterior(fit.draws("effect"), exact, "effect")
    split = fit.ignorance().loc["effect", ["imprecision_sd", "ignorance_sd"]]
    np.testing.assert_allclose(split, [SD, 0.6], rtol=0.05)
    assert "confidence" not in fit.explain()
    assert list(az.summary(fit.idata).index) == ["effect", "delta", "mu"]


def test_other_priors_replace_the_models():
    fit = simple().fit({"delta": pm.Uniform.dist(1, 3)}, random_seed=1)
    rng = np.random.default_rng(0)
    exact = rng.normal(MEAN, SD, (4, 5000)) + rng.uniform(0.3, 0.9, (4, 5000))
    assert_same_posterior(fit.draws("effect"), exact, "effect")
    assert float(pm.logp(fit.model["delta"], 2.0).eval(mode="FAST_COMPILE")) == np.log(0.5)
    fixed = simple().fit({"delta": 2}, random_seed=1).draws("effect")
    assert abs(fixed.mean() - MEAN - 0.6) < 4 * mcse(fixed)


def test_vectors_and_hyperpriors():
    problem, fit = by_arm()
    assert list(problem.parameters) == ["delta[placebo]", "delta[drug]"]
    null = problem.estimate()["estimate"]
    np.testing.assert_allclose(problem.estimate({"delta": [1, 2]})["estimate"] - null, [0.2, 0.8])
    table = problem.bounds({"delta": (-1, 1), "delta[drug]": (0, 2)})
    np.testing.assert_allclose(ends(table, "effect[placebo]") - null.iloc[0], [-0.2, 0.2])
    np.testing.assert_allclose(ends(table, "effect[drug]") - null.iloc[0], [0, 0.8], atol=1e-9)
    rng = np.random.default_rng(0)
    shift = 0.4 * np.abs(rng.normal(size=(4, 5000))) * rng.normal(size=(4, 5000))
    assert_same_posterior(fit.draws("effect[drug]"), rng.normal(MEAN, SD, shift.shape) + shift, "")
    sizes = [np.abs(fit.draws(name).values.ravel()) for name in problem.parameters]
    assert np.corrcoef(sizes)[0, 1] > 0.2  # They share their spread.


class TestPresentation(Presentation):
    @pytest.fixture
    def problem(self):
        return by_arm()[0]

    @pytest.fixture
    def fit(self):
        return by_arm()[1]

    def test_loo_and_predictive_checks_work_where_there_are_observations(self, fit):
        fit.add_log_likelihood()
        idata = fit.add_posterior_predictive()
        expected = stats.norm(fit.idata["posterior"]["mu"].values[..., None]).logpdf(Y)
        np.testing.assert_allclose(idata["log_likelihood"]["y"], expected)
        assert np.isfinite(az.loo(idata).elpd)
        assert float(idata["posterior_predictive"]["y"].std()) == pytest.approx(1, abs=0.03)

    def test_it_pickles(self, fit):
        assert pickle.loads(pickle.dumps(fit)).compare(0.9).equals(fit.compare(0.9))


def test_a_shift_that_reaches_only_imputed_values_is_not_in_the_likelihood():
    y = np.append(Y, np.full(25, np.nan))
    with pm.Model() as model, pytest.warns(pm.exceptions.ImputationWarning):
        delta = pm.Normal("delta", 0, 2)
        outcome = pm.Normal("y", pm.Normal("mu", 0, 10) + delta * np.isnan(y), 1, observed=y)
        pm.Deterministic("effect", outcome.mean())
    problem = own(model)
    row = problem.estimate({"delta": 3}).loc["effect"]
    sd = np.sqrt(SD**2 + 1 / 25) / 3
    assert abs(row["estimate"] - (Y.sum() + 25 * (MEAN + 3)) / 75) < 4 * row["mcse"]
    assert abs(row["se"] - sd) < 4 * row["mcse"]
    assert not problem._family.informed
    split = problem.fit(random_seed=1).ignorance().loc["effect", ["imprecision_sd", "ignorance_sd"]]
    np.testing.assert_allclose(split, [sd, 2 / 3], rtol=0.05)


def test_costly_estimands_match_their_value_at_every_draw():
    x = np.linspace(-4, 4, 300)
    model = survey(shift=lambda delta: 0 * delta)
    with model:
        pm.Deterministic("risk", pm.math.sigmoid(6 * model["mu"] - 6 + x + model["delta"]).mean())
    problem = bs.OwnModel(model, {"delta": 0}, "risk")
    idata = draws_of()
    del idata["posterior"]["effect"]
    problem.fit(idata=idata)
    grid = np.linspace(-6, 6, 400)
    swept = problem.sweep({"delta": grid}).isel(estimand=0)
    index = 6 * idata["posterior"]["mu"].values.reshape(-1, 1) - 6 + x
    for place in range(3, 400, 36):
        exact = special.expit(index + grid[place]).mean(1)
        row = swept.isel(delta=place)
        assert abs(row["estimate"] - exact.mean()) < row["mcse"] / 2
        assert abs(row["upper"] - np.quantile(exact, 0.975)) < row["mcse_upper"] / 2


def test_any_name_and_any_kind_of_estimand():
    with pm.Model() as model:
        mu = pm.Normal("1|site", 0, 10)
        pm.Normal("y", mu, 1, observed=Y)
        pm.Deterministic("large", mu + pm.Normal("se", 0, 0.1) > 1)
    problem = bs.OwnModel(model, {"se": 0}, "large")
    row = problem.sweep({"se": [-0.1]}).sel(se_value=-0.1, estimand="large")
    assert abs(row["estimate"] - stats.norm(MEAN - 0.1, SD).sf(1)) < 4 * row["mcse"]
    assert "Over all values of se, the" in problem.fit(random_seed=1).explain()


def test_a_hand_written_model_gives_the_built_in_bounds():
    data = pd.DataFrame({"vote": ["no", "yes", None], "n": [300, 500, 200]})
    table = bs.IncompleteTable(data, {"vote": ["no", "yes"]}, {"yes": {"vote": "yes"}}, "n")
    with pm.Model() as model:
        answers = pm.Beta("answers", 1, 1)
        share = pm.Beta("share", 1, 1)
        pm.Binomial("answered", 1000, answers, observed=800)
        pm.Binomial("said_yes", 800, share, observed=500)
        silent = pm.math.sigmoid(pm.math.logit(share) + pm.Normal("delta_vote", 0, 1))
        pm.Deterministic("yes", answers * share + (1 - answers) * silent)
    problem = bs.OwnModel(model, {"delta_vote": 0}, "yes")
    row = problem.estimate().loc["yes"]
    for ranges in ({}, {"delta_vote": (-1, 2)}):
        for method, error in [("ignorance", "mcse"), ("uncertainty", "mcse_upper")]:
            found, expected = (ends(p.bounds(ranges), "yes", method) for p in (problem, table))
            # The uniform priors add two people to each share.
            np.testing.assert_allclose(found, expected, atol=4 * row[error] + 1 / 1000)


def test_a_complete_model_gives_its_familys_bounds():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=200)})
    data["y"] = np.where(rng.random(200) < 0.3, np.nan, rng.normal(data["x"]))
    family = bs.MissingOutcome("y ~ x", data, errors="classical")
    model = family.complete_model({"delta": pm.Normal.dist(0, 1)})
    problem = bs.OwnModel(model, {"delta": 0}, ["mean", "coef[x]"])
    for ours, theirs in [("mean", "mean"), ("coef[x]", "x")]:
        row = problem.estimate({"delta": 2}).loc[ours]
        found = ends(problem.bounds({"delta": (-2, 2)}), ours)
        expected = ends(family.bounds({"delta": (-2, 2)}), theirs)
        np.testing.assert_allclose(found, expected, atol=4 * row["mcse"])
        assert row["se"] == pytest.approx(family.estimate({"delta": 2}).loc[theirs, "se"], rel=0.06)


def draws_of(model_y=Y, chains=(0, 0, 0, 0)):
    rng = np.random.default_rng(0)
    mu = rng.normal(MEAN, SD, (4, 500)) + np.array(chains)[:, None]
    delta = rng.normal(0, 2, (4, 500))
    posterior = {"mu": mu, "delta": delta, "effect": mu + 0.3 * delta}
    return az.from_dict({"posterior": posterior, "observed_data": {"y": model_y}})


def test_the_users_draws_serve_every_call():
    problem = own(survey())
    idata = draws_of()
    fit = problem.fit(idata=idata)
    np.testing.assert_array_equal(fit.draws("effect"), idata["posterior"]["effect"])
    mu = float(idata["posterior"]["mu"].mean())
    np.testing.assert_allclose(ends(problem.bounds({"delta": (0, 1)})), [mu, mu + 0.3])
    other = problem.fit({"delta": 1.0}, idata=idata)
    assert float(other.draws("effect").mean()) == pytest.approx(mu + 0.3)
    assert len(bs.compare({"model": fit, "fixed": other}))
    assert problem._family.conditional.runs == 0


def test_chains_that_have_not_mixed_are_reported():
    with pytest.warns(bs.SamplingWarning) as caught:
        own(survey()).fit(idata=draws_of(chains=(0, 0, 0, 0.4)))
    assert "chains disagree" in str(caught[0].message)


@pytest.mark.parametrize(
    ("model", "idata", "message"),
    [
        (survey(), draws_of(Y + 1), "'y' does not match"),
        (survey(shift=lambda d: d), draws_of(), "'effect' does not match"),
        (survey(), az.from_dict({"posterior": {"delta": np.eye(2, 20)}}), "no draws of 'mu'"),
        (survey(), xr.Dataset(), "what pm.sample returns"),
    ],
)
def test_draws_of_something_else_are_refused(model, idata, message):
    with pytest.raises(bs.InputError, match=message):
        own(model).fit(idata=idata)


def test_the_users_model_is_copied_and_left_alone():
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 10, initval=1.0)
        pm.Normal("y", mu, 1, observed=pm.Data("values", Y))
        pm.Deterministic("effect", mu + pm.Data("delta", 1.0))
    problem = own(model)
    pm.set_data({"values": Y + 5}, model=model)
    assert problem.estimate().loc["effect", "estimate"] == pytest.approx(MEAN, abs=0.1 * SD)
    assert model["delta"].get_value() == 1
    assert model.rvs_to_initial_values[mu] == 1
    with pytest.raises(bs.InputError, match="needs your prior"):
        problem.fit()


def test_a_name_gives_the_scale():
    with survey() as model:
        pm.Deterministic("risk_ratio", pm.math.exp(model["effect"]))
        pm.Deterministic("log_ratio", 2 * model["effect"])
        pm.Deterministic("risk", pm.math.sigmoid(model["effect"]))
    problem = bs.OwnModel(model, {"delta": 0}, ["risk_ratio", "log_ratio", "risk"])
    assert [e.reference for e in problem.estimands.values()] == [1, 0, None]
    np.testing.assert_allclose(ends(problem.bounds(), "risk_ratio"), [0, np.inf], atol=1e-12)
    np.testing.assert_allclose(ends(problem.bounds(), "risk"), [0, 1], atol=1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: bs.OwnModel("model", {"delta": 0}, "effect"), "Give a pm.Model"),
        (lambda m: bs.OwnModel(m, ["delta"], "effect"), "map names to null values"),
        (lambda m: bs.OwnModel(m, {"detla": 0}, "effect"), "choose one of 'mu', 'delta'"),
        (lambda m: bs.OwnModel(m, {"y": 0}, "effect"), "choose one of"),
        (lambda m: bs.OwnModel(m, {"delta": "0"}, "effect"), "give a number"),
        (lambda m: bs.OwnModel(m, {"delta": [0, 0]}, "effect"), "give a number"),
        (lambda m: bs.OwnModel(m, {"delta": 0}, []), "must list variables"),
        (lambda m: bs.OwnModel(m, {"delta": 0}, "effect[1]"), "choose one of 'effect'"),
        (lambda m: bs.OwnModel(m, {"delta": 0}, "mu"), "would test nothing"),
        (lambda m: bs.OwnModel(m, {"delta": 0}, ["delta", "effect"]), "in both"),
        (lambda m: own(m, ranges={"delta": (1, 2)}), "around 0"),
        (lambda m: own(m, draws=10**9), "the limit is"),
        (lambda m: own(m).fit({"mu": 1.0}), "Change any other prior in your model"),
        (lambda m: bs.calibrate(own(m)), "cannot be calibrated"),
        (lambda m: own(survey(shift=lambda d: d / d)).estimate(), "Check the nulls"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(bs.InputError, match=message):
        call(survey())


@given(st.floats(0.3, 2), st.floats(-2, 2), st.integers(1, 2))
def test_patches_stay_near_the_function_with_few_evaluations(slope, centre, size):
    calls = []

    def exact(point):
        calls.append(point)
        return special.expit(slope * (point.sum(keepdims=True) - centre)), np.array([2e-3])

    axes = [np.linspace(-3, 3, 400 if size == 1 else 40)] * size
    points = np.stack(np.meshgrid(*axes), -1).reshape(-1, size)
    patches = Patches(exact, np.arcsinh)
    found = patches(points)
    assert len(calls) < len(points) / 2
    expected = special.expit(slope * (points.sum(1) - centre))
    np.testing.assert_allclose(found[:, 0], expected, atol=1e-2)
    np.testing.assert_array_equal(patches(points[::7]), found[::7])
