from itertools import product

import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytest
from contract import Contract, replicated
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special, stats

import bayes_sens as bs

ARMS = {"treatment": ["TAU", "BtheB"]}
BY = {"arm": ["a", "b"]}
AT = {"delta_a": -0.8, "delta_b": 1.5}
FAMILIES = pytest.mark.parametrize("family", ["gaussian", "binomial"])


def btheb(**options):
    return bs.MissingOutcome(
        "bdi_8m ~ treatment + bdi_pre", bs.datasets.btheb(), by=ARMS, **options
    )


def trial(size=120, family="gaussian", seed=0):
    """A pattern mixture with the deltas in AT. The column `full` is the outcome before hiding."""
    rng = np.random.default_rng(seed)
    x, arm = rng.normal(size=size), rng.integers(2, size=size)
    lost = rng.random(size) < special.expit(-0.8 + 0.7 * x + 0.4 * arm)
    index = -0.3 + 0.6 * arm + 0.8 * x + lost * np.array(list(AT.values()))[arm]
    full = index + rng.normal(size=size)
    if family == "binomial":
        full = 1.0 * (rng.random(size) < special.expit(index))
    columns = {"y": np.where(lost, np.nan, full), "full": full, "x": x}
    return pd.DataFrame(columns | {"arm": np.array(["a", "b"])[arm], "site": np.arange(size) // 4})


def make(data, family="gaussian", formula="y ~ arm + x", **options):
    return bs.MissingOutcome(formula, data, family, by=BY, **options)


def design(data):
    return np.column_stack([np.ones(len(data)), data["arm"] == "b", data["x"]])


def regress(x, y, family):
    if family == "gaussian":
        return np.linalg.lstsq(x, y)[0]
    beta = np.zeros(x.shape[1])
    for _ in range(12):
        p = special.expit(x @ beta)
        beta += np.linalg.solve(x.T * p * (1 - p) @ x, x.T @ (y - p))
    return beta


def analyse(x, y, family):
    """Every estimand, in order, from outcomes with none missing."""
    beta, link = regress(x, y, family), special.expit if family == "binomial" else np.asarray
    means = [link(beta[0] + beta[1] * arm + beta[2] * x[:, 2]).mean() for arm in (0, 1)]
    ratios = [means[1] / means[0], np.exp(np.diff(special.logit(means)).item())]
    return np.r_[beta, y.mean(), means, means[1] - means[0], ratios if family == "binomial" else []]


def impute_and_analyse(x, y, family, deltas=(-0.8, 1.5)):
    seen = ~np.isnan(y)
    index = x @ regress(x[seen], y[seen], family) + np.where(x[:, 1], *deltas[::-1])
    imputed = special.expit(index) if family == "binomial" else index
    return analyse(x, np.where(seen, y, imputed), family)


def numbers(problem, at=AT):
    return problem.estimate(at).iloc[:, :4].to_numpy()


class TestGaussian(Contract):
    priors = bs.prior.correlated(
        {"delta_TAU": pm.Normal.dist(0, 3), "delta_BtheB": pm.Normal.dist(2, 3)}, 0.5
    )
    fixed = {"delta_TAU": -3.0, "delta_BtheB": 8.0}

    def make(self):
        return btheb()


class TestBinomial(Contract):
    priors = {"delta_a": pm.Normal.dist(0, 1), "delta_b": pm.Normal.dist(1, 0.5)}
    fixed = AT

    def make(self):
        return make(trial(60, "binomial").round({"x": 0}), "binomial")


class TestBoundedAndClustered(Contract):
    priors, fixed, nuts = TestBinomial.priors, AT, False

    def make(self):
        return make(trial(), outcome_range=(-6, 6), cluster="site")


@pytest.mark.parametrize(
    ("tau", "treated", "difference"),
    [(0, 0, -4.01049), (0, 5, -1.59628), (5, 0, -6.40512), (5, 5, -3.99091), (-3, 8, 1.289025)],
)
def test_beat_the_blues(tau, treated, difference):
    # Least squares in R after adding delta to each predicted missing score.
    problem = btheb(errors="classical")
    row = problem.estimate({"delta_TAU": tau, "delta_BtheB": treated}).loc["difference"]
    assert row["estimate"] == pytest.approx(difference, abs=1e-5)
    if tau == treated == 0:
        assert row["se"] == pytest.approx(2.380703, abs=1e-6)


@FAMILIES
def test_it_is_the_analysis_of_the_imputed_data(family):
    data = trial(family=family)
    expected = impute_and_analyse(design(data), data["y"].to_numpy(), family)
    assert_allclose(numbers(make(data, family))[:, 0], expected, atol=1e-7)


@FAMILIES
def test_the_true_deltas_recover_the_hidden_outcomes(family):
    data = trial(20_000, family)
    problem, x = make(data, family), design(data)
    (estimate, se), complete = numbers(problem).T[:2], analyse(x, data["full"].to_numpy(), family)
    assert (abs(estimate - complete) < 3 * se).all()
    assert abs(numbers(problem, {})[-1, 0] - complete[-1]) > 10 * se[-1]
    # A few hundred rows stand in for these in the logistic fit.
    assert (abs(estimate - impute_and_analyse(x, data["y"].to_numpy(), family)) < 0.01 * se).all()


@FAMILIES
@pytest.mark.parametrize("cluster", [None, "site"])
def test_standard_errors_match_the_jackknife(family, cluster):
    data = trial(800, family)
    if cluster:
        data = data.loc[np.repeat(data.index[:400], 2)].assign(site=np.arange(800) // 4)
    units = data["site"].to_numpy() if cluster else np.arange(800)
    x, y = design(data), data["y"].to_numpy()
    left_out = [
        impute_and_analyse(x[units != u], y[units != u], family, (-2, 3)) for u in set(units)
    ]
    se = numbers(make(data, family, cluster=cluster), {"delta_a": -2, "delta_b": 3})[:, 1]
    assert_allclose(se, np.std(left_out, axis=0) * np.sqrt(len(left_out) - 1), rtol=0.1)


def test_the_error_of_a_mean_counts_who_is_missing():
    y = trial()["y"]
    share, problem = y.isna().mean(), bs.MissingOutcome("y ~ 1", y.to_frame())
    variance = y.var() / y.count() + 25 * share * (1 - share) / (len(y) - 1)
    row = problem.estimate({"delta": 5}).loc["mean"]
    assert_allclose(row[["estimate", "se"]], [y.mean() + 5 * share, np.sqrt(variance)])
    draws = problem.fit({"delta": 5}, random_seed=0).draws("mean")
    assert float(draws.std()) == pytest.approx(row["se"], rel=4 / np.sqrt(2 * draws.size) + 0.01)


@pytest.mark.parametrize(("family", "ends"), [("gaussian", (-5, 6)), ("binomial", (0, 1))])
def test_worst_case_bounds_are_the_extremes_of_every_completion(family, ends):
    data = trial(40, family, seed=1)
    data["y"] = data["full"].where(data.index >= 7)
    x, y = design(data), data["y"].to_numpy()[7:]
    every = np.array([analyse(x, np.r_[fill, y], family) for fill in product(ends, repeat=7)])
    bounds = make(data, family, outcome_range=ends if family == "gaussian" else None).bounds()
    worst, ignorance = (bounds.xs(m, level="method") for m in ("worst_case", "ignorance"))
    assert_allclose(worst[["lower", "upper"]].T, [every.min(0), every.max(0)], atol=1e-6)
    assert (worst["lower"] <= ignorance["lower"] + 1e-6).all()
    assert (worst["upper"] >= ignorance["upper"] - 1e-6).all()


def test_an_unbounded_outcome_has_unbounded_ignorance():
    bounds = btheb().bounds().loc["difference"]
    assert "worst_case" not in bounds.index
    assert list(bounds.loc["ignorance", ["lower", "upper"]]) == [-np.inf, np.inf]


def test_the_tipping_point_is_where_the_line_crosses_zero():
    tip = btheb().tipping_point("difference", "delta_BtheB")["estimate"]
    assert tip == pytest.approx(5 * 4.01049 / (4.01049 - 1.59628), rel=1e-5)


@FAMILIES
def test_the_implied_selection_model_is_the_one_that_hid_the_data(family):
    data = trial(30_000, family).query("arm == 'b'")
    lost, x = data["y"].isna().to_numpy(), np.column_stack([np.ones(len(data)), data["x"]])
    slope = regress(np.column_stack([x, data["x"] ** 2, data["full"]]), lost, "binomial")[-1]
    problem = bs.MissingOutcome("y ~ x", data, family)
    assert problem.selection_model({"delta": 1.5})["log_odds_per_unit"].item() == pytest.approx(
        slope, abs=0.12
    )


def test_s_mar_bounds_the_bias_of_a_mean_sharply():
    # Copas and Eguchi's (31), with the information of the observed cases and λ their share.
    y = trial()["y"]
    problem, seen = bs.MissingOutcome("y ~ 1", y.to_frame()), y.notna().mean()
    bias, s_mar = 0.3 * (1 - seen), problem.selection_model({"delta": 0.3})["s_mar"].item()
    assert bias**2 * seen / y.var() == pytest.approx(s_mar**2 * (1 - seen) / seen)
    assert problem.local().efficiency()["mean"] == pytest.approx(seen)


def test_a_benchmark_matches_a_covariate_per_standard_deviation():
    data = trial()
    x, problem = design(data), make(data)
    slope = regress(x, data["y"].isna().to_numpy(), "binomial")[2]
    strength = abs(slope) * (x[:, 2] - x[:, :2] @ regress(x[:, :2], x[:, 2], "gaussian")).std()
    row = problem.benchmark("x", times=2).loc["x"]
    assert row["log_odds_per_sd"] == pytest.approx(2 * strength)
    implied = problem.selection_model({"delta_a": row["delta"]}).loc["delta_a"]
    assert implied["log_odds_per_sd"] == pytest.approx(2 * strength)
    assert set(bs.prior.from_benchmark(problem, "x")) == set(AT)
    with pytest.raises(bs.InputError, match="'arm', 'x'"):
        problem.benchmark("age")


@FAMILIES
def test_only_marked_rows_are_shifted(family):
    data = trial(family=family)
    data["ill"] = (data["arm"] == "b").where(data["y"].isna())
    marked = make(data, family, nonignorable="ill")
    expected = numbers(make(data, family), {"delta_b": 1.5})
    assert_allclose(numbers(marked), expected, atol=1e-3)
    assert marked.selection_model(AT)["s_mar"].round(3).astype(bool).tolist() == [False, True]


@FAMILIES
def test_with_nothing_missing_ignorance_has_no_width(family):
    data = trial(family=family)
    problem = make(data, family, "full ~ arm + x")
    ignorance = problem.bounds().xs("ignorance", level="method")
    expected = analyse(design(data), data["full"].to_numpy(), family)
    assert_allclose(ignorance[["lower", "upper"]].T, [expected, expected], atol=1e-7)
    plain = data["full"].std() / np.sqrt(len(data))
    assert problem.estimate().loc["mean", "se"] == pytest.approx(plain, rel=0.02)


@FAMILIES
@given(seed=st.integers(0, 1000))
def test_weights_order_units_and_polars_change_nothing(family, seed):
    rng, data = np.random.default_rng(seed), trial(60, family)
    data["n"] = rng.integers(4, size=60)
    rows = data.loc[data.index.repeat(data["n"])].sample(frac=1, random_state=seed)
    rows = rows.assign(x=1e3 * rows["x"] + 1e6, arm=" " + rows["arm"].str.upper(), unused=np.nan)
    scale = 1e6 if family == "gaussian" else 1
    rows["y"] *= scale
    cluster = "site" if seed % 2 else None
    counted = numbers(make(pl.from_pandas(data), family, weights="n", cluster=cluster))
    listed = numbers(make(rows, family, cluster=cluster), {k: v * scale for k, v in AT.items()})
    same = [1, 3, 4, 5, 6]
    assert_allclose(listed[same] / scale, counted[same], atol=1e-3 if scale == 1 else 1e-7)


def test_interactions_transforms_and_three_arms():
    data = trial(150).rename(columns={"x": "tension artérielle"})
    data["arm"] = np.tile(["z", "<script>", "$x$"], 50)
    before, levels = data.copy(), ["z", "<script>", "$x$"]
    problem = bs.MissingOutcome("y ~ arm * exp(`tension artérielle`)", data, by={"arm": levels})
    estimate, x = problem.estimate({"delta_z": 2})["estimate"], np.exp(data["tension artérielle"])
    for level in levels:
        own, seen = data["arm"] == level, data["y"].notna()
        line = np.polyfit(x[own & seen], data["y"][own & seen], 1)
        filled = data["y"].fillna(np.polyval(line, x) + 2 * (level == "z") + 0 * x)
        expected = np.polyval(np.polyfit(x[own], filled[own], 1), x.mean())
        assert estimate[f"mean[{level}]"] == pytest.approx(expected)
    assert estimate["difference[$x$]"] == pytest.approx(estimate["mean[$x$]"] - estimate["mean[z]"])
    assert "<script>" not in problem._repr_html_()
    pd.testing.assert_frame_equal(data, before)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"y": np.nan}, {}, "No value of the outcome 'y'"),
        ({"y": lambda d: d["y"].where(d["arm"] == "a")}, {}, "where 'arm' is 'b'"),
        ({"y": lambda d: d["full"].where(d.groupby("arm").cumcount() == 0)}, {}, "more rows"),
        ({"x": lambda d: d["x"].where(d.index > 0)}, {}, "'x'"),
        ({"x": 1.0}, {}, "'x' is constant"),
        ({"x": lambda d: 2.0 * (d["arm"] == "b")}, {}, "collinear"),
        ({"y": "1,5"}, {}, "'y'"),
        ({"n": -1}, {"weights": "n"}, "'n'"),
        ({"ill": None}, {"nonignorable": "ill"}, "'ill'"),
        ({"site": 1}, {"cluster": "site"}, "cluster"),
        ({}, {"formula": "y ~ x"}, "not in the formula"),
        ({}, {"family": "gamma"}, "binomial"),
        ({}, {"family": "poisson"}, "must be a count"),
        ({}, {"outcome_range": (0, 1)}, "runs from"),
        ({}, {"outcome_range": 5}, "low, high"),
        ({}, {"family": "binomial"}, "'y'"),
        ({"y": lambda d: d["x"] > 0}, {"family": "binomial"}, "separation.*'x'"),
    ],
)
def test_unusable_input_is_refused(change, options, message):
    with pytest.raises(bs.InputError, match=message):
        make(trial().assign(**change), **options)


@FAMILIES
def test_default_intervals_cover_in_fifty_rows(family):
    problem, rng, covered = make(trial(400, family), family), np.random.default_rng(0), []
    for _ in range(200):
        try:
            simulated, truth = replicated(problem, rng, problem._family.fitted | AT, 50)
        except bs.InputError:  # Perfect separation.
            continue
        lower, upper = numbers(simulated).T[2:]
        covered.append((lower <= truth) & (truth <= upper))
    assert len(covered) > 190
    assert (np.sum(covered, axis=0) >= stats.binom.ppf(0.001, len(covered), 0.95)).all()


def test_plots_and_predictions():
    problem = btheb()
    fit = problem.fit(TestGaussian.priors, random_seed=0)
    assert "delta_TAU" in bs.plot.tipping_map(fit).get_xlabel()
    assert "among the missing" in bs.plot.implied(problem, TestGaussian.priors).get_xlabel()
    binary = TestBinomial().make().fit(AT, random_seed=0)
    binary.add_posterior_predictive()
    replicates = binary.idata["posterior_predictive"]["beta_data"]
    observed = binary.idata["observed_data"]["beta_data"]
    assert float(replicates.mean()) == pytest.approx(float(observed.mean()), abs=0.02)


@pytest.mark.parametrize(("seed", "size"), [(18, 100), (33, 40)])
def test_a_few_rows_with_a_long_tail_keep_ignorance_within_the_worst_case(seed, size):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"a": rng.integers(2, size=size), "z": np.exp(1.5 * rng.normal(size=size))})
    lost = rng.random(size) < 0.3
    y = rng.random(size) < special.expit(1.5 * data["z"] + data["a"] - 1)
    data["y"] = np.where(lost, np.nan, y)
    table = bs.MissingOutcome("y ~ a + z", data, "binomial", by={"a": [0, 1]}).bounds().loc["a"]
    assert table.loc["worst_case", "lower"] <= table.loc["ignorance", "lower"] + 1e-6
    assert table.loc["worst_case", "upper"] >= table.loc["ignorance", "upper"] - 1e-6


def test_stand_in_rows_give_the_standard_errors_of_all_rows():
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(8000), rng.normal(size=(8000, 8))])
    y, lost = rng.random(8000) < special.expit(x @ np.full(9, 0.3)), rng.random(8000) < 0.4
    data = pd.DataFrame(x[:, 1:], columns=list("abcdefgh")).assign(y=np.where(lost, np.nan, y))
    problem = bs.MissingOutcome(
        "y ~ a + b + c + d + e + f + g + h", data, "binomial", errors="classical"
    )
    beta = problem.estimate()["estimate"].to_numpy()[:9]

    def information(chances):
        return x.T * (chances * (1 - chances)) @ x

    of_beta = np.linalg.inv(information(special.expit(x @ beta) * ~lost))
    for delta in (-30, 1.4, 5):
        table = problem.estimate({"delta": delta})[:9]
        filled, fitted = special.expit([x @ beta + delta * lost, x @ table["estimate"].to_numpy()])
        scores, bread = x * (filled - fitted)[:, None], np.linalg.inv(information(fitted))
        meat = information(filled) @ of_beta @ information(filled) + scores.T @ scores
        assert_allclose(table["se"], np.sqrt(np.diag(bread @ meat @ bread)), rtol=5e-3)


def test_a_large_binary_sample_with_a_long_tailed_covariate_is_solved_accurately():
    rng, size = np.random.default_rng(1), 100_000
    x, arm = rng.lognormal(size=size), rng.integers(2, size=size)
    event = rng.random(size) < special.expit(-1 + 0.5 * x + 0.5 * arm)
    y = np.where(rng.random(size) < special.expit(1 - 0.3 * x + 0.5 * arm), event, np.nan)
    data = pd.DataFrame({"y": y, "x": x, "arm": np.array(["a", "b"])[arm]})
    problem = make(data, "binomial")
    for deltas in [(0.6, -0.6), (-2.3, 2.3), (-5, -2), (5, -7), (-9, 9)]:
        estimate, se = numbers(problem, dict(zip(AT, deltas, strict=True))).T[:2]
        exact = impute_and_analyse(design(data), y, "binomial", deltas)
        assert (abs(estimate - exact) < 0.05 * se).all()


def test_clustered_intervals_cover_when_sites_differ():
    rng, site, covered = np.random.default_rng(0), np.arange(400) // 10, {"site": [], None: []}
    arm = site % 2
    # Dropout depends on the site, not on the arm or x, so half of each delta reaches its mean.
    means = np.array([0, 0.6]) + np.array(list(AT.values())) / 2
    truth = [means[0], means[1] - means[0], 0.8, means.mean(), *means, means[1] - means[0]]
    for _ in range(200):
        x, error, leaving = rng.normal(size=(3, 40))[:, site] + rng.normal(size=(3, 400))
        y = np.where(leaving > 0, np.nan, 0.6 * arm + 0.8 * x + error)
        data = pd.DataFrame({"y": y, "x": x, "arm": np.array(["a", "b"])[arm], "site": site})
        for cluster, hits in covered.items():
            lower, upper = numbers(make(data, cluster=cluster)).T[2:]
            hits.append((lower <= truth) & (truth <= upper))
    assert (np.sum(covered["site"], axis=0) >= stats.binom.ppf(0.001, 200, 0.95)).all()
    assert np.mean(covered[None]) < 0.8
