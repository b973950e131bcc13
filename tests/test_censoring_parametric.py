"""Parametric hazards under informative censoring, against survreg, quadrature and closed forms."""

from functools import partial
from typing import ClassVar

import lifetimes
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from contract import Contract, replicated
from lifetimes import PRIORS, SHIFTS, analyse, complete_data_values, lung, trial
from scipy import integrate, stats

import bayes_sens as bs

FAMILIES = ["exponential", "weibull", "piecewise"]
build = partial(lifetimes.build, family="weibull")


class TestWeibullArms(Contract):
    priors, fixed = PRIORS, SHIFTS
    nuts = False

    def make(self):
        return build()


class TestExponential(Contract):
    priors: ClassVar = {"eta": pm.Normal.dist(0, 0.5)}
    fixed: ClassVar = {"eta": 0.5}
    nuts = False

    def make(self):
        return build(formula="time ~ 1", by=None, family="exponential")


class TestPiecewise(Contract):
    priors, fixed = TestExponential.priors, TestExponential.fixed

    def make(self):
        return build(
            formula="time ~ 1", by=None, family="piecewise", cuts=[150, 300], errors="classical"
        )


# survreg(Surv(time, status) ~ ..., lung) in survival 3.5-3; the last Weibull term is Log(scale).
@pytest.mark.parametrize(
    ("family", "terms", "estimates", "errors", "loglik"),
    [
        ("exponential", "1", [6.044474], [0.07784989], -1162.338),
        (
            "exponential",
            "age + sex",
            [6.359672, -0.01561871, 0.4809349],
            [0.6354691, 0.00910568, 0.1670943],
            -1156.099,
        ),
        ("weibull", "1", [6.034904, np.log(0.7593936)], [0.05913591, 0.06243031], -1153.851),
        (
            "weibull",
            "age + sex",
            [6.274853, -0.01225703, 0.3820851, np.log(0.7540509)],
            [0.481367, 0.006957472, 0.1274768, 0.06188327],
            -1147.054,
        ),
    ],
)
def test_fits_match_survreg(family, terms, estimates, errors, loglik):
    problem = build(formula=f"time ~ {terms}", by=None, family=family, errors="classical")
    np.testing.assert_allclose(problem.coefficients("time").T, [estimates, errors], rtol=2e-6)
    assert problem.estimate({"eta": 1})["loglik"].iloc[0] == pytest.approx(loglik, abs=1e-3)
    if terms == "1" and family == "exponential":
        rate = problem.estimate().loc["rate"]
        found = [-np.log(rate["estimate"]), rate["se"] / rate["estimate"]]
        np.testing.assert_allclose(found, estimates + errors, rtol=2e-6)


def test_piecewise_rates_are_events_over_exposure():
    data, edges = lung(), [0, 150, 300, np.inf]
    table = build(
        data, "time ~ 1", by=None, family="piecewise", cuts=edges[1:3], errors="classical"
    ).coefficients()
    events = pd.cut(data.time[data.died], edges).value_counts(sort=False).to_numpy()
    exposure = np.diff([data.time.clip(upper=edge).sum() for edge in edges])
    np.testing.assert_allclose(table.T, [np.log(events / exposure), events**-0.5], rtol=1e-6)


def test_a_fine_piecewise_hazard_gives_the_kaplan_meier_results():
    # summary(survfit(Surv(time, status) ~ 1, lung), times = 365, rmean = 365), survival 3.5-3.
    cuts = [*range(30, 361, 30), 365]
    found = build(formula="time ~ 1", by=None, family="piecewise", cuts=cuts).estimate()
    expected = np.array([[0.409241624, 0.0358236382], [263.22186648, 7.79885909]])
    assert (np.abs(found["estimate"] - expected[:, 0]) < 0.05 * expected[:, 1]).all()
    np.testing.assert_allclose(found["se"], expected[:, 1], rtol=0.01)


def completed_by_hand(problem, data, horizon, factor, columns):
    """Complete each row by adaptive quadrature, from the published coefficients."""
    fitted = problem.coefficients()["estimate"]
    levels, shape = np.exp(fitted.filter(like="Intercept")), np.exp(fitted.get("log_shape", 0))
    edges = np.array([0, 150, 300, np.inf] if len(levels) > 1 else [0, np.inf])
    risk, levels = np.exp(data[columns] @ fitted[columns]) * factor, levels.to_numpy()
    open_ended = (~data.died & (data.time < horizon)).to_numpy()
    start, risk = data.time.to_numpy()[open_ended], risk.to_numpy()[open_ended]

    def lasting(time):
        spans = [np.diff(np.minimum(t[:, None], edges) ** shape) for t in (time, start)]
        return np.exp(-risk * ((spans[0] - spans[1]) @ levels))

    left = horizon - start
    lived = integrate.quad_vec(lambda u: lasting(start + u * left) * left, 0, 1, epsrel=1e-8)[0]
    alive = ((data.time > horizon) | (data.time == horizon) & ~data.died).sum()
    totals = [
        alive + lasting(start + left).sum(),
        data.time.clip(upper=horizon).sum() + lived.sum(),
    ]
    return np.array(totals) / len(data)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("eta", [-2, 0, 0.5, 6])
def test_only_the_time_after_censoring_is_modelled(family, eta):
    data = lung().assign(left=lambda d: ~d.died & (d.age < 65))
    options = {"cuts": [150, 300]} if family == "piecewise" else {}
    problem = build(data, "time ~ age", by=None, dropout="left", family=family, **options)
    expected = completed_by_hand(problem, data, 365, np.exp(eta * data.left), ["age"])
    np.testing.assert_allclose(problem.estimate({"eta": eta})["estimate"][:2], expected, rtol=1e-7)


@pytest.mark.parametrize("eta", [-3, -0.6, 0.4, 4])
def test_many_rows_give_the_same_averages_as_row_by_row(eta):
    data = trial(6000, 1)
    problem = bs.Censoring("time ~ x", data, "died", 1, "left", family="weibull")
    found = problem.estimate({"eta": eta})
    expected = completed_by_hand(problem, data, 1, np.exp(eta * data.left), ["x"])
    assert (np.abs(found["estimate"] - expected) < 0.02 * found["se"]).all()


@pytest.mark.parametrize("shape", [0.3, 1.0, 1.5, 3.0])
def test_weibull_time_lived_matches_adaptive_quadrature(shape):
    baseline = build()._family.model.baseline
    start, risk = (a.ravel() for a in np.meshgrid([1e-6, 0.05, 0.9], [1e-9, 0.3, 3, 40, 1e4]))
    theta = np.array([shape * np.log(baseline.reference), np.log(shape)])
    lived = baseline.onward(theta, risk, start, np.ones(len(start)))[1]

    def integrand(log_time):
        time = np.maximum(np.exp(log_time), start)
        return np.exp(log_time - risk * (time**shape - start**shape)) * (time > start)

    expected = integrate.quad_vec(integrand, -14, 0, points=np.log([1e-6, 0.05, 0.9]))[0]
    np.testing.assert_allclose(lived, expected, atol=3e-4)


def test_the_papers_efficiency_and_biases():
    # Exactly the observed-data law's moments at theta = 1.5 and psi = 1 (Copas and Eguchi, 3.3).
    time = stats.expon.ppf((np.arange(1000) + 0.5) / 1000)
    data = pd.DataFrame({"time": time / time.mean() / 2.5, "died": np.arange(1000) % 5 >= 2})
    problem = bs.Censoring(
        "time ~ 1", data, "died", data.time.max(), family="exponential", errors="classical"
    )
    assert problem.local().efficiency()["rate"] == pytest.approx(1.5 / 2.5, rel=1e-6)
    eta = [0.001, 0.1, 0.3, -0.3, 0.5]
    bias = 1.5 - problem.sweep({"eta": eta})["estimate"].sel(estimand="rate").values
    expected = [-0.00059994, -0.05935697, -0.1734959, 0.1841453, -0.2801782]
    np.testing.assert_allclose(bias, expected, rtol=1e-5)
    # Equation (20): the multiplier is the worst-case direction, with |epsilon| = eta * sqrt(0.24).
    local = problem.local().estimate({"epsilon": 0.001 * np.sqrt(0.6 * 0.4)})
    assert abs(local.loc["rate", "estimate"] - 1.5) == pytest.approx(-bias[0], rel=1e-3)


@pytest.mark.parametrize(
    ("family", "shape"), [("exponential", 1), ("weibull", 1.4), ("piecewise", 1)]
)
def test_hidden_lifetimes_are_recovered(family, shape):
    data = trial(30_000, 3, shape, eta=(-0.8, 1.0))
    problem = analyse(data, family)
    right = problem.estimate({"eta_a": -0.8, "eta_b": 1.0}).drop("hazard_ratio")
    wrong = problem.estimate().drop("hazard_ratio")
    truth = complete_data_values(data)[right.index]
    assert (np.abs(right["estimate"] - truth) < 3 * right["se"]).all()
    assert (np.abs(wrong["estimate"] - truth) > 5 * wrong["se"]).filter(like="[").all()


@pytest.mark.parametrize("family", FAMILIES)
def test_simulated_data_follow_the_stated_truth(family):
    problem = build(family=family)
    values = problem._family.fitted | SHIFTS | {"beta": np.array([0.0, 0.4])}
    simulated, truth = replicated(problem, np.random.default_rng(4), values, 20_000)
    found = simulated.estimate(SHIFTS)
    assert (np.abs(found["estimate"] - truth) < 3.5 * found["se"]).all()
    arm = simulated._family.model.coefficients("hazard").loc["arm[T.women]"]
    assert abs(arm["estimate"] - 0.4) < 5 * arm["se"]  # The population has as much error again.


def test_the_model_predicts_follow_up_times():
    fit = build(formula="time ~ 1", by=None, errors="classical").fit({"eta": 0}, random_seed=1)
    given_draws = fit.idata["posterior"].to_dataset().isel(draw=slice(10))
    predicted = pm.sample_posterior_predictive(
        given_draws,
        fit.model,
        random_seed=1,
        progressbar=False,
        compile_kwargs={"mode": "FAST_COMPILE"},
    )["posterior_predictive"]["time"]
    assert predicted.shape == (4, 10, 228)
    assert float(predicted.mean()) == pytest.approx(lung().time.mean(), rel=0.05)
    replicated = fit.add_posterior_predictive()["posterior_predictive"]["time"]
    assert float(replicated.mean()) == pytest.approx(lung().time.mean(), rel=0.05)
    by_person = fit.add_log_likelihood()["log_likelihood"]["time"]
    # Each of the two parameters costs half a unit of the greatest log likelihood.
    assert float(by_person.sum("time_dim_0").mean()) == pytest.approx(-1153.851 - 1, abs=0.15)


def visits():
    return pd.DataFrame({"time": np.repeat([1, 2, 12], [40, 40, 20])}).assign(
        died=np.repeat([1, 0, 1, 0], [20, 20, 20, 40])
    )


def test_the_plotted_band_falls_between_observed_times():
    problem = build(visits(), "time ~ 1", horizon=12, by=None, family="exponential")
    band = bs.plot.survival(problem, {"eta": (0, 2)}).collections[0].get_paths()[0].vertices
    drawn = band[abs(band[:, 0] - 8) < 0.1, 1]
    earlier = build(visits(), "time ~ 1", horizon=8, by=None, family="exponential")
    expected = earlier.bounds({"eta": (0, 2)}).loc[("survival", "ignorance"), ["lower", "upper"]]
    np.testing.assert_allclose([drawn.min(), drawn.max()], expected.astype(float), atol=0.01)


def test_times_rounded_to_visits_are_remarked_on():
    def remarked(problem):
        return any("only a few times" in note for note in problem.estimate().attrs["notes"])

    assert remarked(build(visits(), "time ~ 1", horizon=12, by=None))
    assert not remarked(build())


def test_robust_errors_match_survreg():
    # survreg(Surv(time, died) ~ age + sex, lung, robust = TRUE) in survival 3.5-3.
    found = build(formula="time ~ age + sex", by=None).coefficients("time")["se"]
    expected = [0.4905944631, 0.007366687504, 0.1214095539, 0.06606326137]
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("errors", ["robust", "classical"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_hazard_ratio_starts_from_the_model_s_own(family, errors):
    problem = build(family=family, errors=errors)
    ratio, se = problem.estimate().loc["hazard_ratio", ["estimate", "se"]]
    expected = problem.coefficients().loc["arm[T.women]"]
    np.testing.assert_allclose([np.log(ratio), se / ratio], expected, rtol=1e-6)


def test_an_exponential_hazard_ratio_is_that_of_the_hidden_lifetimes():
    data = trial(40_000, 7, 1.0, eta=(-0.8, 1.0))
    end = data.time.mask(data.left & (data.time < 1), 1)
    hidden = data.assign(time=np.minimum(data.life, end), died=data.life <= end, left=False)
    truth = analyse(hidden, "exponential").estimate().loc["hazard_ratio", "estimate"]
    found = analyse(data, "exponential").estimate({"eta_a": -0.8, "eta_b": 1}).loc["hazard_ratio"]
    assert abs(found["estimate"] - truth) < 2 * found["se"] < abs(np.exp(-0.4) - truth) / 4
