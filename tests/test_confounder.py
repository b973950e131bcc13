import numpy as np
import pandas as pd
import pymc as pm
import pytest
from contract import Contract, mcse, replicated
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats

import bayes_sens as bs
from bayes_sens import e_value
from bayes_sens._families.confounder.benchmarking import Strength
from bayes_sens.plot import confounder_contours

AT = {"rho": 0.3, "rho_outcome": 0.4}
PRIORS = {"rho": pm.Normal.dist(0.1, 0.2), "rho_outcome": pm.Uniform.dist(0, 0.6)}


def study(rows=200, seed=0, rho=0.3, rho_outcome=0.4, binary=False, intercept=0.0):
    """Simulate with a true effect of 0.5 and the confounder in the column c."""
    rng = np.random.default_rng(seed)
    x, c, own, error = rng.standard_normal((4, rows))
    site = rng.integers(3, size=rows)
    t = 0.5 * x + 0.3 * site + rho * c + np.sqrt(1 - rho**2) * own
    slope = rho_outcome / np.sqrt((1 - rho_outcome**2) * (1 - rho**2))
    mean = intercept + 0.5 * t - 0.4 * x + 0.2 * (site == 1)
    y = mean + slope * c + error
    if binary:
        y = 1.0 * (mean + slope * np.pi / np.sqrt(3) * c > rng.logistic(size=rows))
    return pd.DataFrame({"y": y, "t": t, "x": x, "site": np.array(list("abc"))[site], "c": c})


def make(data, family="gaussian", **options):
    return bs.HiddenConfounder("y ~ t + x + site", data, "t", family, **options)


def matrix(data, *names):
    return np.column_stack([data[list(names)], pd.get_dummies(data.site).astype(float)])


def residual(values, x):
    return values - x @ np.linalg.lstsq(x, values)[0]


def correlation(first, second, x):
    return np.corrcoef(residual(first, x), residual(second, x))[0, 1]


def logistic(x, y):
    def score(beta):
        return x.T @ (y - special.expit(x @ beta)) / len(y)

    return optimize.root(score, np.zeros(x.shape[1]), tol=1e-12).x


class TestLinear(Contract):
    priors, fixed = PRIORS, AT

    def make(self):
        return make(study(60))


class TestSummary(Contract):
    priors, fixed = PRIORS, AT

    def make(self):
        return bs.HiddenConfounder.from_summary(-2.0, 0.7, 25)


class TestBinomial(Contract):
    priors, fixed, nuts = PRIORS, AT, False

    def make(self):
        return make(study(binary=True), "binomial")


class TestClustered(Contract):
    priors, fixed, nuts = PRIORS, AT, False

    def make(self):
        return make(study().assign(unit=np.arange(200) % 40), cluster="unit")


class TestDarfur:
    """Numbers that sensemakr 0.1.6 prints for the example of Cinelli and Hazlett (2020)."""

    problem = bs.HiddenConfounder.from_summary(0.09731582, 0.02325654, 783)
    bounds = (
        (0.009164287, 0.1246409, 0.07522027, 0.02187333),
        (0.01832857, 0.2493241, 0.05291517, 0.02035006),
        (0.02749286, 0.3740505, 0.03039602, 0.01867006),
    )

    def test_robustness_values(self):
        found = self.problem.robustness_value()[["rv_q", "rv_qa", "r2yd_x"]]
        np.testing.assert_allclose(found, [0.1387764, 0.07625797, 0.02187309], rtol=1e-6)

    @pytest.mark.parametrize("bound", bounds)
    def test_adjusted_results(self, bound):
        at = {"rho": bound[0] ** 0.5, "rho_outcome": bound[1] ** 0.5}
        row = self.problem.estimate(at).loc["effect"]
        np.testing.assert_allclose(row[["estimate", "se_in_sample"]], bound[2:], rtol=1e-6)
        bias = 0.09731582 - bound[2]
        assert row["se"] == pytest.approx(np.sqrt(0.02325654**2 + bias**2 / 783), rel=1e-6)
        first_order = 0.09731582 - bias * np.sqrt(1 - bound[0])
        assert row["first_order"] == pytest.approx(first_order, rel=1e-6)

    def test_the_first_benchmark_implies_the_others(self):
        treatment = self.bounds[0][0] / (1 + self.bounds[0][0])
        outcome = optimize.brentq(
            lambda r2: Strength(treatment, r2).multiplied(1, 1)[1] - self.bounds[0][1], 0, 0.9
        )
        for times in (2, 3):
            found = Strength(treatment, outcome).multiplied(times, times)
            np.testing.assert_allclose(found, self.bounds[times - 1][:2], rtol=1e-6)


@given(st.integers(0, 1000), st.floats(-0.9, 0.9), st.floats(-0.9, 0.9))
def test_the_hidden_column_is_recovered_exactly(seed, rho, rho_outcome):
    data = study(40, seed, rho, rho_outcome)
    at = {
        "rho": correlation(data.t, data.c, matrix(data, "x")),
        "rho_outcome": correlation(data.y, data.c, matrix(data, "t", "x")),
    }
    complete = matrix(data, "t", "x", "c")
    beta, squares = np.linalg.lstsq(complete, data.y)[:2]
    se = np.sqrt(squares[0] / 34 * np.linalg.inv(complete.T @ complete)[0, 0])
    row = make(data, errors="classical").estimate(at).loc["effect"]
    np.testing.assert_allclose(row[["estimate", "se_in_sample"]], [beta[0], se], rtol=1e-8)


@pytest.mark.parametrize(("rho", "rho_outcome", "intercept"), [(0.3, 0.5, 0), (-0.2, 0.6, -4)])
def test_the_logistic_confounder_is_recovered(rho, rho_outcome, intercept):
    data = study(200_000, 1, rho, rho_outcome, binary=True, intercept=intercept)
    problem = make(data, "binomial")
    row = problem.estimate({"rho": rho, "rho_outcome": rho_outcome}).loc["effect"]
    assert abs(row["estimate"] - logistic(matrix(data, "t", "x", "c"), data.y)[0]) < 2 * row["se"]
    usual = problem.estimate().loc["effect", "estimate"]
    assert usual == pytest.approx(logistic(matrix(data, "t", "x"), data.y)[0])
    assert abs(usual - 0.5) > 10 * row["se"]


def test_the_population_error_covers_where_the_sample_one_does_not():
    at, rng = {"rho": 0.2, "rho_outcome": 0.8}, np.random.default_rng(0)
    source, hits = make(study()), []
    for _ in range(500):
        problem, truth = replicated(source, rng, source._family.fitted | at, 50)
        row = {k: v.item() for k, v in problem._columns(arrays(at), 0.95, "auto").items()}
        in_sample = abs(row["estimate"] - truth[0]) < 2.01 * row["se_in_sample"]
        hits.append([row["lower"] < truth[0] < row["upper"], in_sample])
    population, in_sample = np.mean(hits, axis=0)
    assert 0.93 <= population <= 0.975
    assert in_sample < 0.85


def arrays(at):
    return {name: np.array([value]) for name, value in at.items()}


def test_clustered_intervals_cover():
    rng, unit, hits = np.random.default_rng(0), np.arange(300) % 20, []
    for _ in range(300):
        c, own, error = (rng.normal(size=(3, 20))[:, unit] + rng.normal(size=(3, 300))) / 2**0.5
        t = 0.6 * c + 0.8 * own
        data = pd.DataFrame({"t": t, "y": 0.5 * t + c + 0.6 * error, "unit": unit})
        problem = bs.HiddenConfounder("y ~ t", data, "t", cluster="unit")
        row = problem._columns(arrays({"rho": 0.6, "rho_outcome": 0.8}), 0.95, "auto")
        hits.append(row["lower"].item() < 0.5 < row["upper"].item())
    assert 0.93 <= np.mean(hits) <= 0.99


def test_copies_within_a_cluster_add_nothing_to_the_posterior():
    data = study().assign(unit=np.arange(200))
    once, repeated = (make(pd.concat([data] * k), cluster="unit") for k in (1, 9))
    first, second = (p.fit(AT, random_seed=1).draws("effect").std() for p in (once, repeated))
    assert float(second) == pytest.approx(float(first), rel=0.03)


def test_the_posterior_at_the_null_is_students():
    problem = make(study(20), errors="classical")
    row = problem.estimate().loc["effect"]
    draws = problem.fit({"rho": 0, "rho_outcome": 0}, draws=5000, random_seed=1).draws("effect")
    for p in (0.1, 0.9):
        error = np.quantile(draws, p) - stats.t.ppf(p, 15, row["estimate"], row["se"])
        assert abs(error) < 4 * mcse(draws, method="quantile", prob=p)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_robustness_values_are_tipping_points(family):
    problem = make(study(600, binary=family == "binomial"), family)
    half = problem.estimate().loc["effect", "estimate"] / 2
    found = problem.robustness_value(q=0.5)
    for name, column in (("rv_q", "estimate"), ("rv_qa_population", "lower")):
        at = dict.fromkeys(AT, found[name] ** 0.5)
        assert problem.estimate(at).loc["effect", column] == pytest.approx(half)


@pytest.mark.parametrize("t", [3.0, 40.0])
def test_no_confounder_within_rv_qa_removes_significance(t):
    problem = bs.HiddenConfounder.from_summary(t, 1.0, 12)
    path = np.linspace(0, problem.robustness_value()["rv_qa"], 200) ** 0.5
    swept = problem.sweep({"rho": path, "rho_outcome": path})
    least = float((swept["estimate"] / swept["se_in_sample"]).min())
    assert least == pytest.approx(stats.t.ppf(0.975, 11), rel=1e-3)


def test_an_insignificant_result_needs_no_confounder():
    found = bs.HiddenConfounder.from_summary(1.0, 1.0, 12).robustness_value()
    assert list(found[["rv_qa", "rv_qa_population"]]) == [0, 0]


def test_a_benchmark_bounds_a_confounder_of_that_strength():
    data = study(300)
    data["c"] = residual(data.c, matrix(data, "x"))

    def r2(target, extra, *held):
        return correlation(data[target], data[extra], matrix(data, *held)) ** 2

    times, times_outcome = (
        r2("t", "c") / r2("t", "x"),
        r2("y", "c", "t") / r2("y", "x", "t"),
    )
    row = make(data).benchmark("x", times, times_outcome).iloc[0]
    assert row["r2_treatment"] == pytest.approx(r2("t", "c", "x"))
    assert r2("y", "c", "t", "x") <= row["r2_outcome"] + 1e-12


def test_a_category_is_benchmarked_whole():
    data = study()
    without = np.column_stack([np.ones(200), data.x])
    ratio = residual(data.t, without).var() / residual(data.t, matrix(data, "x")).var()
    assert make(data).benchmark("site").loc["1x site", "r2_treatment"] == pytest.approx(ratio - 1)


def test_an_impossible_benchmark_gives_the_largest_multiple():
    problem = make(study())
    with pytest.raises(bs.InputError, match="largest possible multiple") as error:
        problem.benchmark("x", 50)
    largest = float(str(error.value).split()[-1].rstrip("."))
    assert 0.99 < problem.benchmark("x", 0.999 * largest).iloc[0, :2].max() < 1


@pytest.mark.parametrize("sign", [1, -1])
def test_a_benchmark_becomes_priors_and_ranges(sign):
    data = study()
    problem = make(data.assign(y=sign * data.y))
    table = problem.benchmark("site", [1, 2])
    ends = sorted([table["estimate"].iloc[1], problem.estimate()["estimate"].iloc[0]], key=abs)
    assert ends[0] == table["estimate"].iloc[1]
    ignorance = problem.bounds(table.to_ranges("against")).loc[("effect", "ignorance")]
    np.testing.assert_allclose(ignorance[["lower", "upper"]], sorted(ends))
    assert problem.estimate(table.to_priors("fixed"))["estimate"].iloc[0] == pytest.approx(ends[0])
    for shape, share in (("uniform", 1.0), ("normal", 0.95)):
        rho = problem.fit(table.to_priors(shape, "against"), random_seed=1).draws("rho")
        relative = rho.values / table["rho"].iloc[1]
        assert np.mean((relative >= 0) & (relative <= 1)) == pytest.approx(share, abs=0.015)


def test_e_values():
    # VanderWeele and Ding's formula: RR + sqrt(RR (RR - 1)).
    np.testing.assert_allclose(e_value(3.9, 1.8, 8.7), [7.263, 3.0], atol=1e-3)
    np.testing.assert_allclose(e_value(1 / 3.9, 1 / 8.7, 1 / 1.8), [7.263, 3.0], atol=1e-3)
    np.testing.assert_allclose(e_value(3.24, 0.5, 9, measure="odds_ratio"), [3, 1])
    assert e_value(1.8, measure="hazard_ratio", rare=True)["estimate"] == pytest.approx(3)
    assert np.isnan(e_value(2)["interval"])
    problem = make(study(binary=True), "binomial")
    ratio = np.exp(problem.estimate().loc["effect", "estimate"] / 2)
    assert problem.e_value()["estimate"] == pytest.approx(ratio + np.sqrt(ratio**2 - ratio))


def test_unbounded_ends_and_inert_parameters():
    problem = make(study())
    assert list(problem.bounds().loc[("effect", "ignorance")])[1:] == [-np.inf, np.inf]
    with pytest.raises(bs.InputError, match="rho_outcome"):
        problem.tipping_point("effect", "rho")


def test_local_uses_the_papers_efficiency():
    assert make(study()).local(rho_outcome=0.6).efficiency()["effect"] == pytest.approx(0.64)


def test_many_dummies_are_integrated_out():
    data = study(400).assign(site=[f"s{i % 100}" for i in range(400)])
    problem = make(data, errors="classical")
    row = problem.estimate().loc["effect"]
    assert row["estimate"] == pytest.approx(np.linalg.lstsq(matrix(data, "t", "x"), data.y)[0][0])
    summary = bs.HiddenConfounder.from_summary(row["estimate"], row["se"], 298)
    np.testing.assert_allclose(problem.estimate(AT).iloc[:, :4], summary.estimate(AT).iloc[:, :4])
    assert problem.fit(PRIORS, random_seed=1).idata["posterior"]["beta"].shape[-1] == 1


@pytest.mark.parametrize(
    "build",
    [
        lambda: make(study(binary=True), "binomial"),
        lambda: make(study().assign(unit=np.arange(200) % 40), cluster="unit"),
        lambda: bs.HiddenConfounder.from_summary(1.0, 0.3, 100),
    ],
)
def test_simulated_data_give_back_their_effect(build):
    source = build()
    problem, truth = replicated(
        source, np.random.default_rng(0), source._family.fitted | AT, 50_000
    )
    row = problem.estimate(AT).loc["effect"]
    assert abs(row["estimate"] - truth[0]) < 3.5 * row["se"]


def test_contours_show_the_prior_and_the_benchmarks():
    problem = make(study())
    table = problem.benchmark("x", [1, 2])
    ax = confounder_contours(problem.fit(PRIORS, random_seed=1), table)
    ax.figure.canvas.draw()
    prior, *marks = ax.lines
    assert len(prior.get_xdata()) == 600
    np.testing.assert_allclose([m.get_xydata()[0] for m in marks], table.iloc[:, :2])
    assert confounder_contours(problem, show="lower", limit=0.3).get_xlim() == (0, 0.3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bs.HiddenConfounder("y ~ t + site", study(), "site"), r"site\[T.b\]"),
        (lambda: bs.HiddenConfounder("y ~ t", study(), "x"), "treatment is 'x'"),
        (lambda: make(study(), "gamma"), "family"),
        (lambda: make(study(), "poisson"), "must be a count"),
        (lambda: make(study(), "binomial"), "0 or 1"),
        (lambda: make(study()).benchmark("t"), "not the treatment"),
        (lambda: make(study()).benchmark("x", -1), "times"),
        (lambda: bs.HiddenConfounder.from_summary(1, 0, 10), "se is 0"),
        (lambda: bs.HiddenConfounder.from_summary(1, 1, 10).benchmark("x"), "summary"),
        (lambda: e_value(2, 3, 4), "enclose"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(bs.InputError, match=message):
        call()
