"""The usual analysis against statsmodels, and coverage on data that break the working model."""

import sys
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import stats
from scipy.special import expit

import bayes_sens as bs

sys.path.append(str(Path(__file__).parents[1]))
from benchmarks import off_model

FAMILIES = {
    "gaussian": sm.families.Gaussian(),
    "binomial": sm.families.Binomial(),
    "poisson": sm.families.Poisson(),
}
FORMULA = "y ~ a + x + C(site)"
every_family = pytest.mark.parametrize("family", FAMILIES)


def sample(family, n=240, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {"a": 1 * (rng.random(n) < 0.25), "x": rng.exponential(size=n), "site": np.arange(n) % 3}
    )
    data["time"] = rng.normal(0, 0.3, n)
    index = 0.5 * data.a + 0.3 * data.x + data.time - 0.5
    outcomes = {
        "gaussian": index + rng.standard_t(4, n) * (1 + data.a),
        "binomial": 1.0 * (rng.random(n) < expit(index)),
        "poisson": 1.0 * rng.poisson(np.exp(index) * rng.gamma(1, 1, n)),
    }
    return data.assign(y=outcomes[family])


def oracle(data, family, formula=FORMULA):
    """Return statsmodels' fit and its HC2 errors, which it offers only for least squares."""
    fit = smf.glm(formula, data, family=FAMILIES[family], offset=data.time).fit(tol=1e-13)
    working = sm.WLS(fit.resid_working, fit.model.exog, weights=fit.model.weights).fit(
        cov_type="HC2"
    )
    return fit, pd.Series(np.asarray(working.bse), fit.params.index)


def problems(data, family, **options):
    options |= {"family": family, "offset": "time"}
    yield bs.MissingOutcome(FORMULA, data, **options), "a"
    yield bs.HiddenConfounder(FORMULA, data, "a", **options), "effect"
    for variable in ("x", "a", "y"):
        yield bs.MeasurementError(FORMULA, data, variable, "a", **options), "a"


@every_family
def test_the_null_is_the_users_regression_with_hc2_errors(family):
    data = sample(family)
    fit, se = oracle(data, family)
    for problem, name in problems(data, family):
        found = problem.estimate().loc[name]
        assert found.estimate == pytest.approx(fit.params["a"], rel=1e-7)
        assert found.se == pytest.approx(se["a"], rel=1e-5)


@every_family
def test_classical_errors_and_p_values_are_those_of_lm_and_glm(family):
    data = sample(family)
    fit = oracle(data, family)[0]
    if family == "gaussian":
        fit = smf.ols("I(y - time) ~ a + x + C(site)", data).fit()
    for problem, name in problems(data, family, errors="classical"):
        found = problem.estimate().loc[name]
        expected = [fit.bse["a"], *fit.conf_int().loc["a"], fit.pvalues["a"]]
        assert list(found[["se", "lower", "upper", "p_value"]]) == pytest.approx(expected, rel=1e-4)


def test_ships_have_the_rates_of_r():
    # glm(incidents ~ type + late + offset(log(service)), poisson) in R 4.2.2.
    data = pd.read_csv(Path(__file__).parent / "data/ships.csv").assign(
        time=lambda d: np.log(d.service)
    )
    options = {"family": "poisson", "offset": "time"}
    found = bs.HiddenConfounder(
        "incidents ~ type + late", data, "late", errors="classical", **options
    )
    assert list(found.estimate().iloc[0, :2]) == pytest.approx([0.5030347604, 0.1115200812])
    # They are overdispersed, and sandwich's HC0 gives 0.2395.
    robust = bs.HiddenConfounder("incidents ~ type + late", data, "late", **options).estimate()
    assert robust.se.item() == pytest.approx(
        oracle(data, "poisson", "incidents ~ type + late")[1]["late"]
    )
    assert robust.se.item() > 0.2395


def test_two_arms_have_welchs_error_and_bell_and_mccaffreys_degrees_of_freedom():
    data = sample("gaussian", 60)
    found = bs.MissingOutcome("y ~ a", data, by={"a": [0, 1]}).estimate().loc["difference"]
    arms = data.groupby("a").y
    n = arms.size()
    assert found.se == pytest.approx(np.sqrt((arms.var() / n).sum()))
    dof = (1 / n).sum() ** 2 / (1 / n**2 / (n - 1)).sum()
    assert found.upper - found.estimate == pytest.approx(stats.t.ppf(0.975, dof) * found.se)


@every_family
@pytest.mark.parametrize("completion", [None, "~ a * x + time"])
def test_shifted_errors_are_the_derivatives_in_each_persons_weight(family, completion):
    data = sample(family, 45, seed=3).assign(y=lambda d: d.y.mask(d.index % 4 == 0))
    missing = data.y.isna()
    deltas = {"delta_0": -0.6, "delta_1": 1.1}

    def two_stages(weights):
        options = {"family": FAMILIES[family], "offset": data.time}
        terms = "a + x" if completion is None else "a * x + time"
        first = smf.glm(
            f"y ~ {terms}", data.fillna(0), var_weights=weights * ~missing + 1e-14, **options
        ).fit(tol=1e-13)
        link = FAMILIES[family].link
        filled = data.y.fillna(
            link.inverse(link(first.mu) + np.where(data.a, 1.1, -0.6)) + 0 * data.x
        )
        second = smf.glm("y ~ a + x", data.assign(y=filled), var_weights=weights, **options).fit(
            tol=1e-13
        )
        arms = [
            np.average(second.predict(data.assign(a=a), offset=data.time), weights=weights)
            for a in (0, 1)
        ]
        return np.array(
            [*second.params, np.average(filled, weights=weights), *arms, arms[1] - arms[0]]
        )

    expected = two_stages(np.ones(45))
    slopes = np.array([two_stages(1 + 1e-4 * step) - expected for step in np.eye(45)]) / 1e-4
    problem = bs.MissingOutcome(
        "y ~ a + x",
        data,
        family,
        {"a": [0, 1]},
        completion=completion,
        offset="time",
        design=bs.SurveyDesign(),
    )
    found = problem.estimate(deltas).iloc[:7]
    np.testing.assert_allclose(found.estimate, expected, rtol=1e-6)
    np.testing.assert_allclose(found.se, np.sqrt(45 * slopes.var(0, ddof=1)), rtol=2e-3)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_a_large_skewed_sample_is_solved_as_on_all_its_rows(family):
    data = sample(family, 12_000).assign(y=lambda d: d.y.mask(d.x + d.time > 1.5))
    problem = bs.MissingOutcome(FORMULA, data, family, {"a": [0, 1]}, offset="time")
    link = FAMILIES[family].link
    index = link(oracle(data.dropna(), family)[0].predict(data, offset=data.time))
    for first, second in [(0.3, -0.5), (-2.5, 2), (9, 5.7)]:
        filled = data.y.fillna(link.inverse(index + np.where(data.a, second, first)) + 0 * data.x)
        expected = oracle(data.assign(y=filled), family)[0].params
        found = problem.estimate({"delta_0": first, "delta_1": second}).loc[expected.index]
        assert (abs(found.estimate - expected) < 0.02 * found.se).all()


@every_family
@pytest.mark.filterwarnings("ignore:Estimated shape parameter")  # The outcomes have outliers.
@pytest.mark.parametrize("errors", ["robust", "classical"])
def test_loo_and_replicates_use_the_regressions_own_likelihood(family, errors):
    data = sample(family)
    problem = bs.HiddenConfounder(FORMULA, data, "a", family, offset="time", errors=errors)
    fit = problem.fit({"rho": pm.Normal.dist(0, 0.1), "rho_outcome": 0.2}, draws=250, random_seed=1)
    [(name, values)] = fit.add_log_likelihood()["log_likelihood"].data_vars.items()
    expected = oracle(data, family)[0].llf
    assert expected - 15 < values.sum(values.dims[-1]).mean() < expected
    assert az.loo(fit.idata).elpd < expected
    replicates = fit.add_posterior_predictive()["posterior_predictive"][name]
    model = oracle(data, family)[0].model
    beta = fit.idata["posterior"]["beta"].sel(beta_term=model.exog_names).values
    errors = replicates.values - model.family.link.inverse(beta @ model.exog.T + data.time.values)
    assert abs(errors.mean()) < 4 * errors.std() / np.sqrt(errors.size)
    np.testing.assert_array_equal(fit.idata["observed_data"][name], data.y)


@every_family
def test_p_values_agree_with_the_interval(family):
    data = sample(family, seed=1)
    gaps = data.assign(y=data.y.mask(data.index % 5 == 0))
    for problem, at in [
        (bs.MissingOutcome(FORMULA, gaps, family, {"a": [0, 1]}), {"delta_1": -0.5}),
        (bs.MeasurementError(FORMULA, data, "x", family=family), {"reliability": 0.7}),
    ]:
        for name, p in problem.estimate(at).p_value.dropna().items():
            limits = problem.estimate(at, level=1 - p).loc[name]
            reference = problem.estimands[name].reference or 0.0
            assert (
                min(abs(limits.lower - reference), abs(limits.upper - reference)) < 1e-3 * limits.se
            )


SLOW = ("strong covariate", "likelihood")


@pytest.mark.parametrize("name", [k for k in off_model.SCENARIOS if not any(s in k for s in SLOW)])
def test_intervals_and_posteriors_cover_off_the_model(name):
    # A true 95% falls under 88% in 150 replications about twice in ten thousand.
    found = off_model.coverage(off_model.SCENARIOS[name], 150)
    assert min(found["interval"], found["posterior"]) >= 0.88
    assert found["refused"] <= 0.04
