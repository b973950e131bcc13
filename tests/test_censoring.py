"""The Cox default, against R, a person-by-person calculation and data that were hidden.

R's values are from survival 3.5-3 and survey, on the columns of `lifetimes.lung`.
"""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from contract import Contract
from hypothesis import given, settings
from hypothesis import strategies as st
from lifetimes import PRIORS, SHIFTS, analyse, build, complete_data_values, lung, results, trial
from scipy import optimize

import bayes_sens as bs

SURVEY = bs.SurveyDesign(weights="w", strata="region", cluster="site")
MONTHS = {"formula": "months ~ arm + age", "horizon": 12}
ARMS = ["survival[men]", "survival[women]", "rmst[men]", "rmst[women]"]


class TestCox(Contract):
    priors = PRIORS
    fixed = SHIFTS

    def make(self):
        return build()


class TestKaplanMeier(Contract):
    priors = {"eta": pm.Normal.dist(0, 0.5)}
    fixed = {"eta": 0.5}
    nuts = False

    def make(self):
        return build(formula="time ~ 1", by=None)


class TestEverythingAtOnce(Contract):
    priors = {f"eta_{arm}": pm.Normal.dist(0, 0.5) for arm in range(3)}
    fixed = {"eta_0": 0.5, "eta_1": -0.5, "eta_2": 1.0}
    nuts = False

    def make(self):
        options = {"strata": "sex", "entry": "entry", "competing": "other", "design": SURVEY}
        data = lung().assign(three=lambda d: d.index // 3 % 3)
        return build(data, "time ~ age", event="own", by={"three": [0, 1, 2]}, **options)


def log_ratio(problem, at=None, name="hazard_ratio"):
    ratio, se = problem.estimate(at).loc[name, ["estimate", "se"]]
    return np.log(ratio), se / ratio


@pytest.mark.parametrize(
    ("options", "estimate", "classical", "robust"),
    [
        ({}, -0.5132185171, 0.1674579624, 0.1601741678),
        (MONTHS, -0.5226947806, 0.1674785473, 0.159952286),
        (MONTHS | {"strata": "region"}, -0.5816802623, 0.1744845466, 0.1606951897),
        ({"entry": "entry"}, -0.4441243627, 0.1681776661, 0.1566842769),
        (MONTHS | {"event": "own", "competing": "other"}, -0.6486157643, 0.211251265, 0.2025752884),
        (
            {"data": lung().assign(age=lambda d: d.age.mask(d.index == 0, 1e7))},
            -0.5294731099,
            0.1674194364,
            0.1605341691,
        ),
    ],
)
def test_the_hazard_ratio_is_coxph_s(options, estimate, classical, robust):
    for errors, se in (("classical", classical), ("robust", robust)):
        found = log_ratio(build(errors=errors, **options))
        np.testing.assert_allclose(found, [estimate, se], rtol=1e-6)


def test_clusters_and_designs_match_coxph_and_svycoxph():
    expected = [-0.5132185171, 0.1791694796 * np.sqrt(19 / 18)]  # coxph leaves out G / (G - 1).
    np.testing.assert_allclose(log_ratio(build(cluster="site")), expected, rtol=1e-6)
    found = log_ratio(build(design=SURVEY, **MONTHS))
    np.testing.assert_allclose(found, [-0.5741408929, 0.1797821205], rtol=1e-6)


def test_each_arm_is_compared_with_the_first():
    problem = build(formula="time ~ age", by={"three": [0, 1, 2]})
    found = [log_ratio(problem, name=f"hazard_ratio[{arm}]") for arm in (1, 2)]
    expected = [[-0.1741735581, 0.1912401805], [-0.06600725115, 0.1798690908]]
    np.testing.assert_allclose(found, expected, rtol=1e-6)
    table = problem.estimate({"eta_2": 1})["estimate"]
    assert table["rmst_difference[2]"] == pytest.approx(table["rmst[2]"] - table["rmst[0]"])


def test_classical_limits_and_p_values_are_coxph_s():
    row = build(errors="classical").estimate().loc["hazard_ratio"]
    np.testing.assert_allclose(row[["lower", "upper"]], [0.4311, 0.8311], atol=5e-5)
    assert row["p_value"] == pytest.approx(0.002178, abs=1e-6)


@pytest.mark.parametrize(
    ("options", "estimates", "errors"),
    [
        (
            {},
            [0.3360878346, 0.5264630302, 241.4950852, 297.4654095],
            [0.04342358884, 0.05973685399, 10.35822649, 10.79132398],
        ),
        (
            {"formula": "months ~ 1", "horizon": 12},
            [0.3417549708, 0.5305054426, 8.2632066, 10.04658205],
            [0.04343042685, 0.05944997339, 0.3263630128, 0.3309617699],
        ),
        (
            {"weights": "w"},
            [0.3412659388, 0.5081146922, 241.7725075, 297.8009093],
            [0.02470217436, 0.03551172148, 5.926626596, 6.285022628],
        ),
        # R's errors of the restricted mean are not robust, so these two leave them out.
        (
            {"entry": "entry"},
            [0.2779681805, 0.4675718361, 206.6488172, 270.8935121],
            [0.04067839521, 0.06407603038],
        ),
        (
            {"cluster": "site"},
            [0.3360878346, 0.5264630302],
            np.sqrt(19 / 18) * np.array([0.04110198709, 0.0693056599]),
        ),
    ],
)
def test_survival_is_survfit_s(options, estimates, errors):
    table = build(**{"formula": "time ~ arm"} | options).estimate().loc[ARMS]
    np.testing.assert_allclose(table["estimate"][: len(estimates)], estimates, rtol=1e-7)
    np.testing.assert_allclose(table["se"][: len(errors)], errors, rtol=1e-7)


def test_cumulative_incidence_is_aalen_and_johansen_s():
    table = build(formula="months ~ 1", horizon=12, event="own", competing="other").estimate()
    names = ["cumulative_incidence[men]", "cumulative_incidence[women]", "survival[men]"]
    expected = [
        [0.4596110923, 0.04487811547],
        [0.2940422228, 0.05409897672],
        [0.3417549708, 0.04343042685],
    ]
    np.testing.assert_allclose(table.loc[names, ["estimate", "se"]], expected, rtol=1e-7)


# gammaImpute in InformativeCensoring 0.3.6, with 200 to 1,000 imputations and Rubin's errors.
@pytest.mark.parametrize(
    ("time", "horizon", "eta", "estimate", "se"),
    [
        ("time", 730.5, (0, 1), -0.2627473807, 0.1533672231),
        ("time", 730.5, (2, -1), -0.8795721745, 0.1667218543),
        ("time", 730.5, (-5, 5), 0.2193346235, 0.1444524191),
        ("months", 24.5, (0, 1), -0.2778369593, 0.1546694652),
    ],
)
def test_the_hazard_ratio_follows_multiple_imputation(time, horizon, eta, estimate, se):
    problem = build(formula=f"{time} ~ arm + age", horizon=horizon)
    found = log_ratio(problem, dict(zip(SHIFTS, eta, strict=True)))
    assert abs(found[0] - estimate) < 0.1 * se
    assert found[1] == pytest.approx(se, rel=0.1)


def cox_by_hand(x, events, exposure):
    """Fit to each person's events and exposure at each time. Return risks, hazards and slopes."""

    def fitted(beta):
        risk = np.exp(x @ beta)
        return risk, events.sum(0) / np.maximum(risk @ exposure, 1e-300)

    def score(beta):
        risk, hazard = fitted(beta)
        return x.T @ (events.sum(1) - risk * (exposure @ hazard))

    beta = optimize.root(score, np.zeros(x.shape[1]), tol=1e-12).x
    return *fitted(beta), beta


def completed_by_hand(data, x, eta, completed):
    """Return untied data's events (cause, person, time) and exposure, up to a horizon of one."""
    times = np.sort(data.time[data.died | data.other].to_numpy())
    time = data.time.to_numpy()[:, None]
    exposure = 1.0 * (time >= times)
    events = np.array([(time == times) * data[[k]].to_numpy() * 1.0 for k in ("died", "other")])
    fits = [cox_by_hand(x, own, exposure) for own in events]
    for i in np.flatnonzero(completed):
        there = 1.0
        for k in np.flatnonzero((times > time[i]) & (times <= 1)):
            cause = int(fits[1][1][k] > 0)
            chance = fits[cause][0][i] * fits[cause][1][k]
            keep = max(1 - chance, 1e-9) ** np.exp(eta[i] * (cause == 0))
            events[cause, i, k] = there * (1 - keep)
            exposure[i, k] = there * min(1, 1 / chance)
            there *= keep
    return times, events, exposure


def with_competing(count, seed):
    data = trial(count, seed)
    other = data.died & (np.arange(count) % 3 == 0)
    return data.assign(other=other, died=data.died & ~other)


@pytest.mark.parametrize("count", [70, 400])
@pytest.mark.parametrize("eta", [(-1.0, 0.5), (3.0, -2.0)])
def test_results_match_a_calculation_person_by_person(count, eta):
    data = with_competing(count, 8)
    found = analyse(data, competing="other").estimate({"eta_a": eta[0], "eta_b": eta[1]})
    treated = 1 * (data.arm == "b").to_numpy()
    x = np.column_stack([treated, data.x])
    shifts = np.take(eta, treated) * data.left.to_numpy()
    _, events, exposure = completed_by_hand(data, x, shifts, data.left)
    expected = {"hazard_ratio": np.exp(cox_by_hand(x, events[0], exposure)[2][0])}
    data = data[treated == 1]
    alone = bs.Censoring("time ~ x", data, "died", 1, "left", competing="other")
    found = pd.concat([found.loc[["hazard_ratio"]], alone.estimate({"eta": eta[1]})])
    censored = ~data.died & ~data.other
    times, events, _ = completed_by_hand(data, x[treated == 1, 1:], shifts[treated == 1], censored)
    chances = events.mean(1) * (times <= 1)
    expected |= {
        "survival": 1 - chances.sum(),
        "rmst": 1 - chances.sum(0) @ (1 - times),
        "cumulative_incidence": chances[0].sum(),
    }
    assert (np.abs(found["estimate"] - pd.Series(expected)) < 2e-3 * found["se"]).all()


@pytest.mark.parametrize(
    "options",
    [
        {"entry": "entry", "competing": "other"},
        {"strata": "half"},
        {"family": "weibull"},
        {"family": "exponential"},
    ],
)
def test_errors_are_the_infinitesimal_jackknife(options):
    data = with_competing(40, 9).assign(half=np.arange(40) % 2, w=1 + np.arange(40) % 3)
    data = data.assign(time=np.ceil(8 * data.time) / 8, entry=lambda d: d.time * (d.index % 4) / 9)

    def table(weights):
        problem = analyse(data.assign(w=weights), design=bs.SurveyDesign("w"), **options)
        return problem.estimate({"eta_a": -0.7, "eta_b": 1.2}, interval="wald")

    usual = table(data.w)
    moved = np.array([table(data.w * (1 + 1e-5 * own))["estimate"] for own in np.eye(40)])
    influence = (moved - usual["estimate"].to_numpy()) / 1e-5
    np.testing.assert_allclose(usual["se"], np.sqrt(40) * influence.std(0, ddof=1), rtol=2e-4)


@pytest.mark.parametrize("count", [200, 20_000])
@pytest.mark.parametrize("family", ["cox", "weibull"])
def test_grids_agree_with_single_estimates(family, count):
    problem = analyse(trial(count, 10), family)
    values = [-3.3, -0.6, 1.4]
    filled = [*values, *range(4, 14)]  # A small grid would be worked out directly.
    grid = problem.sweep({"eta_a": filled, "eta_b": filled})
    for a, b in zip(values, np.roll(values, 1), strict=True):
        exact = problem.estimate({"eta_a": a, "eta_b": b})
        found = grid.sel(eta_a=a, eta_b=b)
        assert (np.abs(found["estimate"].values - exact["estimate"]) < 0.05 * exact["se"]).all()
        np.testing.assert_allclose(found["se"], exact["se"], rtol=0.02)


def test_grids_follow_rare_events_among_many_dropouts():
    rng = np.random.default_rng(14)
    life, end = rng.exponential([8, 12], (2000, 2)).ravel() ** 2 / 20, rng.uniform(0, 1.3, 4000)
    data = pd.DataFrame({"t": np.minimum(life, end), "e": life < end, "a": [0, 1] * 2000})
    problem = bs.Censoring("t ~ a", data, "e", 1, by={"a": [0, 1]})
    grid = problem.sweep({"eta_1": [-1.1, 0.8, 2.7, 6, *range(7, 50)]}, at={"eta_0": 0.5})
    for eta in grid["eta_1"].values[:4]:
        exact = problem.estimate({"eta_0": 0.5, "eta_1": eta})
        found = grid["estimate"].sel(eta_1=eta).values
        assert (np.abs(found - exact["estimate"]) < 0.15 * exact["se"]).all()


def test_hidden_lifetimes_are_recovered():
    data = trial(30_000, 3, eta=(-1.0, 1.0))
    end = data.time.mask(data.left & (data.time < 1), 1)
    hidden = data.assign(time=np.minimum(data.life, end), died=data.life <= end, left=False)
    truth = complete_data_values(data)
    truth["hazard_ratio"] = analyse(hidden).estimate().loc["hazard_ratio", "estimate"]
    problem = analyse(data)
    right = problem.estimate({"eta_a": -1, "eta_b": 1})
    wrong = problem.estimate()
    assert (np.abs(right["estimate"] - truth[right.index]) < 3 * right["se"]).all()
    missed = np.abs(wrong["estimate"] - truth[wrong.index]) > 5 * wrong["se"]
    assert missed.drop(["survival", "rmst"]).all()


def test_intervals_cover_when_hazards_cross():
    rng = np.random.default_rng(11)
    arm = np.arange(120) % 2
    truth = np.exp(-((24 / 45) ** 0.6)) - np.exp(-1)
    covered = []
    for _ in range(300):
        life = np.where(arm, 45 * rng.weibull(0.6, 120), 24 * rng.weibull(1.5, 120))
        end = np.minimum(rng.exponential(60, 120), rng.uniform(6, 36, 120))
        data = pd.DataFrame({"t": np.minimum(life, end), "e": life <= end, "a": arm})
        problem = bs.Censoring("t ~ a", data, "e", 24, by={"a": [0, 1]})
        lower, upper = problem.estimate().loc["survival_difference", ["lower", "upper"]]
        covered.append(lower <= truth <= upper)
    assert np.mean(covered) > 0.95 - 3 * np.sqrt(0.05 * 0.95 / 300)


def test_the_posterior_at_the_null_is_kaplan_and_meier_s_where_no_shape_fits():
    rng = np.random.default_rng(12)
    life = np.where(
        rng.random(4000) < 0.15, 0.3 * rng.exponential(size=4000), 30 * rng.weibull(2.5, 4000)
    )
    end = rng.uniform(6, 36, 4000)
    data = pd.DataFrame({"t": np.minimum(life, end), "e": life <= end})
    problem = bs.Censoring("t ~ 1", data, "e", 24)
    estimate, se = problem.estimate().loc["survival", ["estimate", "se"]]
    draws = problem.fit({"eta": 0}, random_seed=1).draws("survival").values
    assert abs(estimate - 0.85 * np.exp(-(0.8**2.5))) < 3 * se
    assert abs(draws.mean() - estimate) < 4 * se / np.sqrt(draws.size)
    assert draws.std() == pytest.approx(se, rel=4 / np.sqrt(2 * draws.size))


@settings(max_examples=10)
@given(st.integers(0, 1000), st.floats(-4, 4), st.floats(0.1, 3))
def test_survival_falls_as_eta_rises_and_stays_inside_the_worst_case(seed, eta, step):
    problem = analyse(trial(60, seed).assign(time=lambda d: d.time.round(1)))
    high, low = (problem.estimate({"eta_b": v})["estimate"] for v in (eta, eta + step))
    bounds = problem.bounds().xs("worst_case", level="method")
    for name in ("survival[b]", "rmst[b]"):
        ordered = [bounds.loc[name, "lower"], low[name], high[name], bounds.loc[name, "upper"]]
        assert (np.diff(ordered) > -1e-6).all()
    assert low["survival[a]"] == pytest.approx(high["survival[a]"])


def test_a_subpopulation_is_analysed_by_weights_of_zero():
    data = lung()
    inside = data.index % 6 > 0
    design = bs.SurveyDesign("w")
    found = results(build(data.assign(w=data.w * inside), design=design))
    np.testing.assert_allclose(
        found[:, :2], results(build(data[inside], design=design))[:, :2], rtol=1e-3
    )


def test_matched_pairs_enter_the_hazard_ratio_alone():
    data = trial(200, 13).assign(arm=["a", "b"] * 100, pair=np.arange(200) // 2)
    paired = analyse(data, formula="time ~ arm", strata="pair").estimate()
    np.testing.assert_allclose(
        paired.iloc[:8, :2], analyse(data, formula="time ~ arm").estimate().iloc[:8, :2]
    )
    # The estimate is the ratio of the pairs in which each arm is seen to fail first.
    first = data.loc[data.groupby("pair").time.idxmin()].groupby("arm").died.sum()
    assert paired.loc["hazard_ratio", "estimate"] == pytest.approx(first["b"] / first["a"])


def test_efficiency_is_the_ratio_of_complete_to_observed_variance():
    data = trial(20_000, 2)
    problem = bs.Censoring("time ~ 1", data, "died", 1, "left")
    complete = np.var([data.life > 1, data.life.clip(upper=1)], axis=1) / len(data)
    names = ["survival", "rmst"]
    ratio = complete / problem.estimate().loc[names, "se"] ** 2
    np.testing.assert_allclose(problem.local().efficiency()[names], ratio, atol=0.03)


def test_the_pointwise_likelihood_adds_up_to_cox_s():
    fit = build(errors="classical").fit(PRIORS, random_seed=1)
    idata = fit.add_log_likelihood()
    # coxph's greatest log likelihood, less half a unit for each of the three variables.
    total = idata["log_likelihood"]["time"].sum("time_dim_0")
    assert float(total.mean()) == pytest.approx(-742.8482 - 1.5, abs=0.15)
    assert az.loo(idata).p == pytest.approx(3, abs=0.5)
    assert "log_hazard_ratio" not in idata["posterior"]


def test_calibration_finds_the_stated_coverage():
    result = bs.calibrate(
        build(),
        PRIORS,
        dict.fromkeys(SHIFTS, (-1, 1)),
        replications=8,
        draws=100,
        n_jobs=1,
        random_seed=1,
        progressbar=False,
    )
    assert result.coverage["coverage"].mean() > 0.9
    assert (result.coverage["replications"] == 8).all()


def test_bounds_end_at_exact_estimates_and_stay_finite_among_many_dropouts():
    problem = analyse(trial(6000, 5))
    for far, ranges in ((1.0, dict.fromkeys(problem.parameters, (-1, 1))), (60.0, None)):
        found = problem.bounds(ranges).loc[("hazard_ratio", "ignorance"), ["lower", "upper"]]
        corners = [
            problem.estimate({"eta_a": sign * far, "eta_b": -sign * far}) for sign in (1, -1)
        ]
        np.testing.assert_allclose(found, [own.estimate["hazard_ratio"] for own in corners], 1e-9)
