"""Edge cases, bad input and plots of `Censoring`."""

import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytest
from contract import mcse
from hypothesis import given
from hypothesis import strategies as st
from lifetimes import ARMS, PRIORS, SHIFTS, analyse, build, lung, results, trial

import bayes_sens as bs

FAMILIES = ["cox", "exponential", "weibull", "piecewise"]


@pytest.mark.parametrize("family", ["cox", "weibull"])
def test_worst_case_counts_every_dropout_as_dead_or_alive(family):
    data = lung()
    lost = ~data.died & (data.time < 365)
    alive, lived = data.time > 365, data.time.clip(upper=365)
    terms = {"survival": [alive, alive | lost], "rmst": [lived, lived.mask(lost, 365)]}
    bounds = build(data, family=family).bounds()[["lower", "upper"]]
    for name, ends in terms.items():
        men, women = np.transpose([end.groupby(data.arm).mean() for end in ends])
        # Under a Cox model a dropout's event waits for the next one that was seen.
        for method in ["worst_case", "ignorance"][: 1 + (family != "cox")]:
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
    problem = bs.Censoring("time ~ x + arm", data, "died", data.time.median(), family="weibull")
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
        ({"family": "gompertz"}, "family.*weibull"),
        ({"event": "status"}, "'status' must be 0 or 1"),
        ({"event": "dead"}, "event 'dead'"),
        ({"dropout": "died"}, "whose event was seen"),
        ({"data": lung().assign(left=np.nan), "dropout": "left"}, "'left' must be filled in"),
        ({"data": first_row("time", -1)}, "'time'.*zero or more.*row 0"),
        ({"data": first_row("time", np.inf)}, "'time' must be finite"),
        ({"data": first_row("time", None)}, "'time'.*missing"),
        ({"data": first_row("time", "1,5")}, "'time'.*plain numbers"),
        ({"data": first_row("died", None)}, "'died'.*missing"),
        ({"data": first_row("age", None)}, "'age'.*missing"),
        ({"data": first_row("arm", "other")}, "'other'"),
        ({"data": lung().assign(died=False)}, "no events"),
        (
            {"data": lung().assign(died=lambda d: d.died & (d.sex == 1)), "family": "weibull"},
            "no events.*'women'",
        ),
        ({"data": lung().assign(age=60)}, "'age' is constant"),
        (
            {"data": lung().assign(age=lambda d: 1.0 * d.died), "family": "weibull"},
            "'age' separates",
        ),
        ({"data": lung().assign(time=365), "family": "weibull"}, "hardly vary"),
        ({"data": lung()[:2], "by": None, "formula": "time ~ age"}, "2 rows for 2"),
        ({"formula": "time ~ sex + arm"}, "collinear"),
        ({"formula": "time ~ 0 + arm"}, "intercept"),
        ({"formula": "I(time - 10) ~ age"}, "zero or more"),
        ({"strata": "sex"}, "strata determine 'arm'"),
        ({"strata": "site", "family": "weibull"}, "strata needs the default"),
        ({"data": first_row("site", None), "strata": "site"}, "'site'.*missing.*row 0"),
        ({"entry": "time"}, "'time' must come before the end"),
        ({"data": first_row("entry", -1), "entry": "entry"}, "'entry'.*zero or more"),
        ({"competing": "other"}, "'other' cannot mark someone whose event was seen"),
        ({"event": "own", "competing": "other", "dropout": "other"}, "whose event was seen"),
        ({"by": {"arm": ["men", "women", "boys"]}}, "Nobody has 'boys'"),
        ({"cluster": "site", "errors": "classical"}, "independent"),
        ({"cluster": "sex"}, "arm = men is in one cluster"),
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


def test_implied_survival_of_dropouts_runs_from_all_to_none():
    _, rows = build(family="weibull")._family.implied(
        {name: np.array([-50.0, 0.0, 50.0]) for name in SHIFTS}
    )
    for values in rows.values():
        np.testing.assert_allclose(values[[0, 2]], [1, 0], atol=1e-9)
        assert 0.5 < values[1] < 0.9


@pytest.mark.parametrize("count", [150, 5000])
def test_plotted_curves_end_at_the_tabulated_results(count):
    problem = analyse(trial(count, 5))
    fit = problem.fit({"eta_a": 0, "eta_b": pm.Normal.dist(0.5, 0.5)}, random_seed=1)
    ax = bs.plot.survival(fit, {"eta_b": (-1, 2)}, arm="b")
    lower, mean, upper = (line.get_ydata()[-1] for line in ax.lines[1:4])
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


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("died", [False, True])
def test_follow_up_of_zero_is_ordinary(family, died):
    data = lung()
    data.loc[0, ["time", "died"]] = [0, died]
    found = results(build(data, family=family))
    data["time"] = data.time.clip(lower=2.5)
    expected = results(build(data, family=family))
    assert (np.abs(found - expected) < 0.02 * expected[:, 1:2]).all()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("far", [1e4, 1e7])
def test_one_far_covariate_value_is_not_separation(family, far):
    # Someone censored, whose hazard that value makes zero, then tells nothing of the hazard model.
    data = lung().assign(age=lambda d: d.age.mask(d.index == 2, -far))
    assert not data.died[2]
    expected = build(data.drop(2), family=family).coefficients().loc[["age", "arm[T.women]"]]
    problem = build(data, family=family)
    np.testing.assert_allclose(problem.coefficients().loc[expected.index], expected, rtol=5e-3)
    assert np.isfinite(problem.bounds()[["lower", "upper"]].drop("rate", errors="ignore")[:20]).all(
        axis=None
    )


def test_an_arm_with_no_events_has_a_ratio_of_zero_with_a_limit():
    data = lung().assign(died=lambda d: d.died & (d.arm == "men"))
    problem = build(data, "time ~ arm")
    table = problem.estimate()
    assert table.loc["survival[women]", "estimate"] == 1
    assert table.loc["hazard_ratio", ["estimate", "lower"]].tolist() == [0, 0]
    # With no events seen, the exact Poisson limit is 3.69 of those expected at a ratio of one.
    men = data[data.arm == "men"]
    hazards = (
        pd.Series({t: 1 / (men.time >= t).sum() for t in men.time}) * men.groupby("time").died.sum()
    )
    expected = sum(hazards[hazards.index <= t].sum() for t in data.time[data.arm == "women"])
    assert 3.69 < table.loc["hazard_ratio", "upper"] * expected < 2 * 3.69
    assert "That is not robustness" in " ".join(table.attrs["notes"])
    fit = problem.fit(PRIORS, random_seed=1)
    assert 0 < fit.draws("hazard_ratio").median() < table.loc["hazard_ratio", "upper"]
    assert "nan" not in fit.explain()
    flipped = build(data, "time ~ arm", by={"arm": ["women", "men"]}).estimate()
    assert flipped.loc["hazard_ratio", "estimate"] == np.inf
    assert flipped.loc["hazard_ratio", "lower"] == pytest.approx(
        1 / table.loc["hazard_ratio", "upper"]
    )


def test_a_level_with_no_events_leaves_the_limit_of_the_rest():
    data = lung().assign(rare=lambda d: ~d.died & (d.index % 7 == 0))
    problem = build(data, "time ~ age + arm + rare")
    expected = build(data[~data.rare]).estimate().loc["hazard_ratio", ["estimate", "se"]]
    np.testing.assert_allclose(
        problem.estimate().loc["hazard_ratio", expected.index], expected, rtol=1e-6
    )
    assert "'rare' is infinite" in " ".join(problem.estimate().attrs["notes"])
    assert np.isfinite(problem.fit(PRIORS, random_seed=1).draws("hazard_ratio")).all()


def test_the_display_counts_each_way_of_ending_by_arm():
    data = lung().assign(left=lambda d: ~d.died & (d.age < 60))
    women = data[(data.arm == "women") & ~data.died & (data.time < 365)]
    counts = f"53 events, {women.left.sum()} dropouts, {(~women.left).sum()} administratively"
    assert f"women: 90, with {counts}" in " ".join(repr(build(data, dropout="left")).split())


def test_an_eta_that_arms_share_is_said_to_be_so():
    assert build(by=None).parameters["eta"].shared_by == ("arm",)
    assert build().parameters["eta_men"].shared_by == ()


def test_the_plot_counts_those_at_risk_and_marks_the_censored():
    data = lung()
    women = data[data.arm == "women"]
    ax = bs.plot.survival(build(), arm="women")
    counts = [str((women.time >= tick).sum()) for tick in ax.get_xticks()]
    assert [text.get_text() for text in ax.texts] == ["Number at risk", "women", *counts]
    marks = ax.collections[1].get_offsets()[:, 0]
    np.testing.assert_array_equal(marks, np.unique(women.time[~women.died & (women.time < 365)]))


def test_arms_get_a_panel_each_only_where_their_bands_overlap():
    assert len(bs.plot.survival(build(horizon=730)).figure.axes) == 2
    assert len(bs.plot.survival(build(), dict.fromkeys(SHIFTS, (-0.2, 0.2))).figure.axes) == 1
