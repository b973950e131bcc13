"""Arms and sites where every outcome is the same, and covariates with one far value."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit

import bayes_sens as bs

ARMS = {"arm": ["control", "drug"]}


def trial(control, drug, observed=(45, 45), missing=(5, 5), **options):
    counts = [control, observed[0] - control, missing[0], drug, observed[1] - drug, missing[1]]
    data = pd.DataFrame({"arm": np.repeat(ARMS["arm"], 3), "y": [1, 0, np.nan] * 2, "n": counts})
    return bs.MissingOutcome("y ~ arm", data, "binomial", ARMS, weights="n", **options)


def newcombe(first, second, n):
    (low, high), (other_low, other_high) = (
        stats.binomtest(x, n).proportion_ci(method="wilson") for x in (first, second)
    )
    p, q = first / n, second / n
    return p - q - np.hypot(p - low, other_high - q), p - q + np.hypot(high - p, q - other_low)


@pytest.mark.parametrize("errors", ["robust", "classical"])
def test_an_arm_with_no_events_has_a_risk_difference_and_its_bounds(errors):
    problem = trial(0, 6, errors=errors)
    usual = problem.estimate()
    assert usual.estimate["difference"] == pytest.approx(6 / 45)
    assert list(usual.loc["difference", ["lower", "upper"]]) == pytest.approx(
        newcombe(6, 0, 45), abs=0.006
    )
    assert usual.estimate["mean[control]"] == 0
    for name in ("risk_ratio", "odds_ratio"):
        assert usual.estimate[name] == usual.upper[name] == np.inf
        assert 0.3 < usual.lower[name] < 2
    bounds = problem.bounds()
    assert bounds[["lower", "upper"]].notna().all(axis=None)
    for method in ("worst_case", "ignorance"):
        assert list(bounds.loc[("difference", method), ["lower", "upper"]]) == pytest.approx(
            [0.02, 0.22]
        )
    assert list(bounds.loc[("risk_ratio", "ignorance"), ["lower", "upper"]]) == pytest.approx(
        [1.2, np.inf]
    )
    fit = problem.fit(dict.fromkeys(problem.parameters, pm.Normal.dist(0, 1)), random_seed=1)
    assert "nan" not in fit.explain() + fit.explain("risk_ratio")
    assert 0.05 < fit.draws("difference").median() < 0.15


def test_no_finite_delta_gives_events_to_an_arm_without_any():
    problem = trial(0, 3)
    assert problem.estimate({"delta_control": 30}).estimate["mean[control]"] == 0
    assert problem.estimate({"delta_control": np.inf}).estimate["mean[control]"] == pytest.approx(
        0.1
    )
    assert problem.tipping_point("difference", "delta_control")["estimate"] == np.inf


def test_with_no_events_at_all_the_ratio_has_no_limits():
    usual = trial(0, 0).estimate()
    assert list(usual.loc["difference", ["lower", "upper"]]) == pytest.approx(
        newcombe(0, 0, 45), abs=0.006
    )
    assert list(usual.loc["risk_ratio", ["lower", "upper"]]) == [0, np.inf]


def test_ratios_are_those_of_katz_and_woolf():
    usual = trial(10, 20, errors="classical").estimate(interval="wald")
    assert usual.estimate["risk_ratio"] == pytest.approx(2)
    assert usual.se["risk_ratio"] / 2 == pytest.approx(np.sqrt(1 / 10 + 1 / 20 - 2 / 45))
    assert usual.estimate["odds_ratio"] == pytest.approx(2.8)
    assert usual.se["odds_ratio"] / 2.8 == pytest.approx(np.sqrt(1 / 10 + 1 / 35 + 1 / 20 + 1 / 25))


@pytest.mark.parametrize(("n", "control", "margin"), [(100, 0.97, 0.05), (50, 0.95, 0.1)])
def test_false_non_inferiority_is_as_rare_as_under_newcombes_limits(n, control, margin):
    chances = np.outer(*(stats.binom.pmf(range(n + 1), n, p) for p in (control, control - margin)))
    ours = theirs = 0
    for first, second in np.argwhere(chances > 2e-4):
        lower = trial(first, second, (n, n)).estimate().lower["difference"]
        ours += chances[first, second] * (lower > -margin)
        theirs += chances[first, second] * (newcombe(second, first, n)[0] > -margin)
    assert ours <= min(theirs, 0.025)


@given(st.integers(0, 6), st.integers(0, 6), st.integers(0, 3), st.integers(0, 3))
def test_every_small_trial_has_manskis_bounds(control, drug, lost, other_lost):
    problem = trial(control, drug, (6, 6), (lost, other_lost))
    bounds = problem.bounds()
    assert bounds[["lower", "upper"]].notna().all(axis=None)
    finite = bounds[["lower", "upper"]].replace([np.inf, -np.inf], 0)
    assert (finite.abs() < 1e5).all(axis=None)
    least = drug / (6 + other_lost) - (control + lost) / (6 + lost)
    greatest = (drug + other_lost) / (6 + other_lost) - control / (6 + lost)
    for method in ("worst_case", "ignorance"):
        ends = bounds.loc[("difference", method), ["lower", "upper"]]
        assert list(ends) == pytest.approx([least, greatest], abs=1e-6)


def people():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {"a": np.arange(300) % 2, "x": rng.normal(size=300), "site": rng.integers(5, size=300)}
    )
    return data.assign(y=1.0 * (rng.random(300) < expit(0.5 * data.a + 0.5 * data.x)))


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_a_site_with_no_events_leaves_the_other_coefficients_as_they_are(family):
    data = people().assign(y=lambda d: d.y * (d.site != 3))
    formula = "y ~ a + x + C(site)"
    kind = sm.families.Binomial() if family == "binomial" else sm.families.Poisson()
    expected = smf.glm(formula, data[data.site != 3], family=kind).fit()
    options = {"family": family, "errors": "classical"}
    for problem, name in [
        (bs.MissingOutcome(formula, data, **options), "a"),
        (bs.HiddenConfounder(formula, data, "a", **options), "effect"),
        (bs.MeasurementError(formula, data, "x", **options), "a"),
        (bs.MeasurementError(formula, data, "a", **options), "a"),
    ]:
        usual = problem.estimate()
        found = list(usual.loc[name, ["estimate", "se"]])
        assert found == pytest.approx([expected.params["a"], expected.bse["a"]], rel=1e-4)
        if name == "a":
            assert usual.estimate["C(site)[T.3]"] == -np.inf
            assert np.isfinite(usual.upper["C(site)[T.3]"])


def test_a_site_where_everyone_is_selected_is_ordinary_input():
    data = people().assign(y=lambda d: (d.x + d.y).mask((d.index % 3 == 0) & (d.site != 3)))
    problem = bs.Heckman("y ~ x", data, "~ x + C(site)")
    assert problem.estimate().estimate["x"] == pytest.approx(
        smf.ols("y ~ x", data).fit().params["x"]
    )
    assert np.isfinite(problem.bounds()[["lower", "upper"]]).all(axis=None)


@pytest.mark.parametrize("far", [999, 99_999, 9_999_999])
def test_one_far_value_is_not_separation(far):
    data = people()
    row = data.y.idxmax()
    expected = smf.logit("y ~ a + x", data.drop(row)).fit(disp=False)
    data.loc[row, "x"] = far
    found = bs.MissingOutcome("y ~ a + x", data, "binomial", errors="classical").estimate()
    np.testing.assert_allclose(found.estimate.iloc[:3], expected.params, rtol=1e-5)
    np.testing.assert_allclose(found.se.iloc[:3], expected.bse, rtol=1e-4)
    confounder = bs.HiddenConfounder("y ~ a + x", data, "a", "binomial")
    assert confounder.estimate().estimate.item() == pytest.approx(expected.params["a"], rel=1e-5)


def test_a_solver_that_fails_says_so():
    data = people().assign(y=lambda d: d.y.mask(d.index % 5 == 0))
    problem = bs.MissingOutcome("y ~ a + x", data, "poisson", {"a": [0, 1]})
    with pytest.raises(bs.ConvergenceError, match="did not converge"):
        problem.estimate({"delta_1": 400})
