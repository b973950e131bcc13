"""Informative censoring, against R's survival, closed forms and data that were hidden."""

from typing import ClassVar

import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytest
from contract import Contract, mcse
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

import bayes_sens as bs
from bayes_sens._families.censoring.baselines import Weibull

FAMILIES = ["exponential", "weibull", "piecewise"]
ARMS = {"arm": ["men", "women"]}
PRIORS = {"eta_men": pm.Normal.dist(0.3, 0.5), "eta_women": pm.Normal.dist(0, 1)}
SHIFTS = {"eta_men": 0.7, "eta_women": -0.4}


def lung():
    data = bs.datasets.lung()
    return data.assign(died=data.status == 2, arm=np.where(data.sex == 1, "men", "women"))


def build(data=None, formula="time ~ age + arm", **options):
    options = {"event": "died", "horizon": 365, "by": ARMS} | options
    return bs.Censoring(formula, lung() if data is None else data, **options)


def results(problem, at=SHIFTS):
    return problem.estimate(at)[["estimate", "se", "lower", "upper"]].to_numpy()


def trial(count, seed, shape=1.4, eta=(0.0, 0.0)):
    """Weibull lifetimes whose hazard changes at dropout, in a study that ends from 0.7 to 2."""
    rng = np.random.default_rng(seed)
    x, treated = rng.normal(size=count), rng.integers(2, size=count)
    leaves, ends = rng.exponential(np.exp(0.4 - 0.3 * x)), rng.uniform(0.7, 2, count)
    risk, factor = np.exp(0.5 * x - 0.4 * treated), np.exp(np.take(eta, treated) * (leaves < ends))
    life = (rng.exponential(size=count) / risk) ** (1 / shape)
    afresh = (leaves**shape + rng.exponential(size=count) / (risk * factor)) ** (1 / shape)
    life = np.where((life > leaves) & (leaves < ends), afresh, life)
    time = np.minimum.reduce([life, leaves, ends])
    columns = {"time": time, "died": time == life, "left": time == leaves, "life": life, "x": x}
    return pd.DataFrame(columns | {"arm": np.take(["a", "b"], treated)})


def analyse(data, family="weibull"):
    return bs.Censoring("time ~ x + arm", data, "died", 1, "left", {"arm": ["a", "b"]}, family)


def complete_data_values(data):
    terms = {"survival": data.life > 1, "rmst": data.life.clip(upper=1), "rate": data.life}
    values = {}
    for name, term in terms.items():
        arms = term.groupby(data.arm).mean()
        means = {name: term.mean(), f"{name}[a]": arms["a"], f"{name}[b]": arms["b"]}
        values |= {k: 1 / v for k, v in means.items()} if name == "rate" else means
        values[f"{name}_difference"] = arms["b"] - arms["a"]
    return pd.Series(values)


class TestWeibullArms(Contract):
    priors, fixed = PRIORS, SHIFTS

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
        return build(formula="time ~ 1", by=None, family="piecewise", cuts=[150, 300])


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
    problem = build(formula=f"time ~ {terms}", by=None, family=family)
    np.testing.assert_allclose(problem.coefficients("time").T, [estimates, errors], rtol=2e-6)
    assert problem.estimate({"eta": 1})["loglik"].iloc[0] == pytest.approx(loglik, abs=1e-3)
    if terms == "1" and family == "exponential":
        rate = problem.estimate().loc["rate"]
        found = [-np.log(rate["estimate"]), rate["se"] / rate["estimate"]]
        np.testing.assert_allclose(found, estimates + errors, rtol=2e-6)


def test_piecewise_rates_are_events_over_exposure():
    data, edges = lung(), [0, 150, 300, np.inf]
    table = build(data, "time ~ 1", by=None, family="piecewise", cuts=edges[1:3]).coefficients()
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


@pytest.mark.parametrize("family", FAMILIES)
def test_the_likelihood_is_the_sum_over_people(family):
    hazard = build(family=family)._hazard
    values = hazard.unpack(hazard.estimate + 2 * hazard.root.T)
    by_person = hazard.pointwise(values)["time"]
    np.testing.assert_allclose(hazard.log_likelihood(values), by_person.sum(1), rtol=1e-12)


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
    problem = bs.Censoring("time ~ x", data, "died", 1, "left")
    found = problem.estimate({"eta": eta})
    expected = completed_by_hand(problem, data, 1, np.exp(eta * data.left), ["x"])
    assert (np.abs(found["estimate"] - expected) < 0.02 * found["se"]).all()


@pytest.mark.parametrize("shape", [0.3, 1.0, 1.5, 3.0])
@pytest.mark.parametrize("rough", [False, True])
def test_weibull_time_lived_matches_adaptive_quadrature(shape, rough):
    baseline = Weibull(np.array([1.0, 2.0]), np.array([True, True]))
    start, risk = (a.ravel() for a in np.meshgrid([1e-6, 0.05, 0.9], [1e-9, 0.3, 3, 40, 1e4]))
    theta = np.array([shape * np.log(baseline.reference), np.log(shape)])
    lived = baseline.onward(theta, risk, start, np.ones(len(start)), rough)[1]

    def integrand(log_time):
        time = np.maximum(np.exp(log_time), start)
        return np.exp(log_time - risk * (time**shape - start**shape)) * (time > start)

    expected = integrate.quad_vec(integrand, -14, 0, points=np.log([1e-6, 0.05, 0.9]))[0]
    np.testing.assert_allclose(lived, expected, atol=3e-4)


def test_the_papers_efficiency_and_biases():
    # Exactly the observed-data law's moments at theta = 1.5 and psi = 1 (Copas and Eguchi, 3.3).
    time = stats.expon.ppf((np.arange(1000) + 0.5) / 1000)
    data = pd.DataFrame({"time": time / time.mean() / 2.5, "died": np.arange(1000) % 5 >= 2})
    problem = bs.Censoring("time ~ 1", data, "died", data.time.max(), family="exponential")
    assert problem.local().efficiency()["rate"] == pytest.approx(1.5 / 2.5, rel=1e-6)
    eta = [0.001, 0.1, 0.3, -0.3, 0.5]
    bias = 1.5 - problem.sweep({"eta": eta})["estimate"].sel(estimand="rate").values
    expected = [-0.00059994, -0.05935697, -0.1734959, 0.1841453, -0.2801782]
    np.testing.assert_allclose(bias, expected, rtol=1e-5)
    # Equation (20): the multiplier is the worst-case direction, with |epsilon| = eta * sqrt(0.24).
    local = problem.local().estimate({"epsilon": 0.001 * np.sqrt(0.6 * 0.4)})
    assert abs(local.loc["rate", "estimate"] - 1.5) == pytest.approx(-bias[0], rel=1e-3)


def test_efficiency_is_the_ratio_of_complete_to_observed_variance():
    data = trial(20_000, 2)
    # The hazard must be flexible, or the model would gain what complete data's averages cannot.
    cuts = np.linspace(0.1, 1, 10)
    problem = bs.Censoring("time ~ x", data, "died", 1, "left", family="piecewise", cuts=cuts)
    complete = np.var([data.life > 1, data.life.clip(upper=1)], axis=1) / len(data)
    names = ["survival", "rmst"]
    ratio = complete / problem.estimate().loc[names, "se"] ** 2
    np.testing.assert_allclose(problem.local().efficiency()[names], ratio, atol=0.03)


@pytest.mark.parametrize(
    ("family", "shape"), [("exponential", 1), ("weibull", 1.4), ("piecewise", 1)]
)
def test_hidden_lifetimes_are_recovered(family, shape):
    data = trial(30_000, 3, shape, eta=(-0.8, 1.0))
    problem = analyse(data, family)
    right, wrong = problem.estimate({"eta_a": -0.8, "eta_b": 1.0}), problem.estimate()
    truth = complete_data_values(data)[right.index]
    assert (np.abs(right["estimate"] - truth) < 3 * right["se"]).all()
    assert (np.abs(wrong["estimate"] - truth) > 5 * wrong["se"]).filter(like="[").all()


@pytest.mark.parametrize(("count", "repeats"), [(50, 300), (1500, 200)])
def test_standard_errors_and_coverage_in_repeated_trials(count, repeats):
    at, eta = {"eta_a": -0.5, "eta_b": 1.0}, (-0.5, 1.0)
    tables = [analyse(trial(count, seed, eta=eta)).estimate(at) for seed in range(repeats)]
    truth = complete_data_values(trial(400_000, 10_000, eta=eta))[tables[0].index].to_numpy()
    estimate, se, lower, upper = np.array(tables)[..., :4].transpose(2, 0, 1)
    coverage = ((lower <= truth) & (truth <= upper)).mean(0)
    assert coverage.min() > 0.95 - 3 * np.sqrt(0.05 * 0.95 / repeats)
    spread = estimate.std(0) / np.sqrt((se**2).mean(0))
    np.testing.assert_allclose(spread, 1, atol=3.5 / np.sqrt(2 * repeats))


@pytest.mark.parametrize("family", FAMILIES)
def test_simulated_data_follow_the_stated_truth(family):
    problem = build(family=family)
    values = problem._fitted | SHIFTS
    simulated, truth = problem._simulate(np.random.default_rng(4), values, 40_000)
    found = simulated.estimate(SHIFTS)
    assert (np.abs(found["estimate"] - truth) < 3.5 * found["se"]).all()
    assert simulated._people.event.mean() == pytest.approx(lung().died.mean(), abs=0.05)


def test_worst_case_counts_every_dropout_as_dead_or_alive():
    data = lung()
    lost = ~data.died & (data.time < 365)
    alive, lived = data.time > 365, data.time.clip(upper=365)
    terms = {"survival": [alive, alive | lost], "rmst": [lived, lived.mask(lost, 365)]}
    bounds = build(data).bounds()[["lower", "upper"]]
    for name, ends in terms.items():
        men, women = np.transpose([end.groupby(data.arm).mean() for end in ends])
        for method in ("worst_case", "ignorance"):
            np.testing.assert_allclose(bounds.loc[name, method], np.mean(ends, axis=1))
            np.testing.assert_allclose(bounds.loc[f"{name}[women]", method], women)
            np.testing.assert_allclose(bounds.loc[f"{name}_difference", method], women - men[::-1])


@pytest.mark.parametrize("family", FAMILIES)
def test_nothing_censored_gives_plain_averages(family):
    data = lung().assign(died=True)
    problem = build(data, family=family)
    terms = np.array([data.time > 365, data.time.clip(upper=365)])
    found = problem.estimate(SHIFTS).loc[["survival", "rmst"], ["estimate", "se"]]
    np.testing.assert_allclose(found.T, [terms.mean(1), terms.std(1) / np.sqrt(228)], rtol=1e-5)
    ignorance = problem.bounds().xs("ignorance", level="method")
    np.testing.assert_allclose(ignorance["lower"], ignorance["upper"])
    draws = problem.fit(PRIORS, random_seed=1).draws("survival")
    assert float(draws.std()) == pytest.approx(found.loc["survival", "se"], rel=0.06)
    assert "has no effect" in repr(problem.bounds())


def test_with_nothing_censored_the_posterior_does_not_follow_the_hazard_models_skew():
    data = trial(40, 6).assign(time=lambda d: d.life, died=True)
    problem = bs.Censoring("time ~ x + arm", data, "died", data.time.median())
    draws = problem.fit({"eta": 0}, draws=4000, random_seed=1).draws("survival")
    assert abs(float(draws.mean()) - 0.5) < 4.5 * mcse(draws)


def test_a_horizon_before_any_event_keeps_honest_intervals():
    problem = build(horizon=2)
    table = problem.estimate()
    assert table.loc["survival[women]", "estimate"] == pytest.approx(1)
    assert table.loc["survival[women]", "lower"] == pytest.approx(0.025 ** (1 / 90))
    assert table.loc["survival_difference", "lower"] < -0.02
    assert np.isfinite(problem.fit(PRIORS, random_seed=1).compare()["lower"]).all()


def test_censoring_at_the_end_of_the_study_is_not_shifted():
    data = lung().assign(left=lambda d: (~d.died & (d.arm == "men")).where(~d.died))
    problem = build(data, dropout="left")
    shifted, plain = problem.estimate(SHIFTS)["estimate"], problem.estimate()["estimate"]
    assert shifted["survival[women]"] == pytest.approx(plain["survival[women]"])
    assert shifted["survival[men]"] < plain["survival[men]"] - 0.01


def test_an_arm_left_out_of_the_formula_still_has_its_own_hazard():
    expected = results(build())
    np.testing.assert_allclose(results(build(formula="time ~ age")), expected, rtol=1e-6)
    np.testing.assert_allclose(results(build(formula="time ~ age + sex")), expected, rtol=1e-6)


def test_swapping_the_arms_mirrors_the_difference():
    forward, backward = (
        build(by={"arm": order}).estimate(SHIFTS).loc["rmst_difference"]
        for order in (["men", "women"], ["women", "men"])
    )
    np.testing.assert_allclose(
        forward[["estimate", "lower", "upper"]],
        -backward[["estimate", "upper", "lower"]],
        rtol=1e-4,
    )


@given(
    seed=st.integers(0, 1000),
    family=st.sampled_from(FAMILIES),
    count=st.sampled_from([80, 2000]),
    unit=st.sampled_from([1e-6, 1.0, 1e6]),
)
def test_row_order_and_units_do_not_matter(seed, family, count, unit):
    data, at = trial(count, seed), {"eta_a": 0.6, "eta_b": -0.3}
    changed = data.sample(frac=1, random_state=seed).set_axis([0] * count)
    changed = changed.assign(time=changed.time * unit, x=1e6 - changed.x)
    problem = bs.Censoring(
        "time ~ x + arm", changed, "died", unit, "left", {"arm": ["a", "b"]}, family
    )
    powers = [name.startswith("rmst") - name.startswith("rate") for name in problem.estimands]
    found, expected = (
        results(problem, at) / unit ** np.c_[powers],
        results(analyse(data, family), at),
    )
    assert (np.abs(found - expected) < (1e-5 if count < 100 else 0.02) * expected[:, 1:2]).all()


def test_messy_frames_give_the_same_results():
    clean = lung()
    messy = pd.DataFrame(
        {
            "días vivo": clean.time.astype(str),
            "age": clean.age.astype("int64[pyarrow]"),
            "died": np.where(clean.died, " Yes", "no"),
            "arm": clean.arm.where(clean.index % 3 > 0, clean.arm.str.upper() + " "),
            "unused": np.nan,
        }
    )
    before, expected = messy.copy(), results(build())
    with_blank_row = messy.reindex(range(229))
    for data in (messy, pl.from_pandas(messy), with_blank_row, messy.astype({"arm": "category"})):
        np.testing.assert_allclose(results(build(data, "`días vivo` ~ age + arm")), expected)
    pd.testing.assert_frame_equal(messy, before)


def first_row(column, value):
    data = lung().astype({column: object})
    data.loc[0, column] = value
    return data


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizon": 1023}, "past all follow-up.*1022"),
        ({"horizon": 0}, "horizon"),
        ({"family": "cox"}, "family.*weibull"),
        ({"event": "status"}, "'status' must be 0 or 1"),
        ({"event": "dead"}, "event 'dead'"),
        ({"dropout": "died"}, "whose event was seen"),
        ({"data": lung().assign(left=np.nan), "dropout": "left"}, "'left' must be filled in"),
        ({"data": first_row("time", 0)}, "'time'.*above zero.*row 0"),
        ({"data": first_row("time", np.inf)}, "'time' must be finite"),
        ({"data": first_row("time", None)}, "'time'.*missing"),
        ({"data": first_row("time", "1,5")}, "'time'.*plain numbers"),
        ({"data": first_row("died", None)}, "'died'.*missing"),
        ({"data": first_row("age", None)}, "'age'.*missing"),
        ({"data": first_row("arm", "other")}, "'other'"),
        ({"data": lung().assign(died=False)}, "no events"),
        ({"data": lung().assign(died=lambda d: d.died & (d.sex == 1))}, "no events.*'women'"),
        ({"data": lung().assign(age=60)}, "'age' is constant"),
        ({"data": lung().assign(age=lambda d: 1.0 * d.died)}, "'age' separates"),
        ({"data": lung().assign(time=365)}, "hardly vary"),
        ({"data": lung()[:2], "by": None, "formula": "time ~ age"}, "2 rows for 2"),
        ({"formula": "time ~ sex + arm"}, "collinear"),
        ({"formula": "time ~ 0 + arm"}, "intercept"),
        ({"formula": "I(time - 10) ~ age"}, "above zero"),
        ({"cuts": [100]}, "piecewise"),
        ({"family": "piecewise", "cuts": [200, 100]}, "increasing"),
        ({"family": "piecewise", "cuts": [1000]}, "no events from 1000"),
        ({"family": "piecewise", "cuts": range(1, 500)}, "the limit is 30"),
        ({"by": {"age": list(range(30, 90))}}, "the limit is 8"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(bs.InputError, match=message):
        build(**options)


def test_the_model_predicts_follow_up_times():
    fit = build(formula="time ~ 1", by=None).fit({"eta": 0}, random_seed=1)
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


def test_implied_survival_of_dropouts_runs_from_all_to_none():
    _, rows = build()._implied({name: np.array([-50.0, 0.0, 50.0]) for name in SHIFTS})
    for values in rows.values():
        np.testing.assert_allclose(values[[0, 2]], [1, 0], atol=1e-9)
        assert 0.5 < values[1] < 0.9


@pytest.mark.parametrize("count", [150, 5000])
def test_plotted_curves_end_at_the_tabulated_results(count):
    problem = analyse(trial(count, 5))
    fit = problem.fit({"eta_a": 0, "eta_b": pm.Normal.dist(0.5, 0.5)}, random_seed=1)
    ax = bs.plot.survival(fit, {"eta_b": (-1, 2)}, arm="b")
    lower, mean, upper = (line.get_ydata()[-1] for line in ax.lines[1:])
    draws = fit.draws("survival[b]").values
    expected = [np.quantile(draws, 0.025), draws.mean(), np.quantile(draws, 0.975)]
    np.testing.assert_allclose([lower, mean, upper], expected, atol=0.25 * draws.std())
    corners = ax.collections[0].get_paths()[0].vertices
    ends = problem.sweep({"eta_b": [2, -1]})["estimate"].sel(estimand="survival[b]").values
    assert np.abs(corners[corners[:, 0] == 1, 1] - ends[:, None]).min(1).max() < 2e-3


def test_the_plot_draws_the_kaplan_meier_curve_and_keeps_text_plain():
    ax = bs.plot.survival(build(formula="time ~ 1", by=None))
    assert ax.lines[0].get_ydata()[-1] == pytest.approx(0.409241624)  # survfit, as above.
    data = lung().replace({"arm": {"men": r"$\oops$", "women": "<script>"}})
    problem = build(data, by={"arm": [r"$\oops$", "<script>"]})
    bs.plot.survival(problem).figure.canvas.draw()
    bs.plot.tipping_map(problem, "rmst_difference").figure.canvas.draw()
    assert "<script>" not in problem._repr_html_()
    for options in ({"ranges": {"eta": (0, 1)}}, {"ranges": {"eta_<script>": (1, 0)}}, {"arm": 1}):
        with pytest.raises(bs.InputError):
            bs.plot.survival(problem, **options)


def test_a_saved_fit_plots_the_same_curves(tmp_path):
    fit = build().fit(PRIORS, draws=300, random_seed=1)
    loaded = bs.load(fit.save(tmp_path / "fit.nc"))
    for first, second in zip(
        bs.plot.survival(fit).lines, bs.plot.survival(loaded).lines, strict=True
    ):
        np.testing.assert_array_equal(first.get_ydata(), second.get_ydata())


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("by", [None, ARMS])
def test_with_nobody_censored_before_the_horizon_every_call_works(family, by, tmp_path):
    problem, share = build(horizon=90, by=by, family=family), (lung()["time"] > 90).mean()
    bounds = problem.bounds().loc["survival"]
    np.testing.assert_allclose(bounds.loc["ignorance", ["lower", "upper"]].astype(float), share)
    assert problem.local().efficiency()["survival"] == pytest.approx(1)
    fit = problem.fit(dict.fromkeys(problem.parameters, pm.Normal.dist(0, 1)), random_seed=1)
    assert fit.draws("survival").std() == pytest.approx(
        np.sqrt(share * (1 - share) / 228), rel=0.06
    )
    assert bs.load(fit.save(tmp_path / "fit.nc")).explain() == fit.explain()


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
