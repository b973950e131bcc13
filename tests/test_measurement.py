import numpy as np
import pandas as pd
import pymc as pm
import pytest
from contract import Contract, replicated
from scipy import optimize, special

import bayes_sens as bs
from bayes_sens._inference.robust_posterior import robust_interval

RATES = {"sensitivity": 0.8, "specificity": 0.9}
BY_OUTCOME = {
    "sensitivity_controls": 0.8,
    "specificity_controls": 0.9,
    "sensitivity_cases": 0.95,
    "specificity_cases": 0.85,
}


def beta_priors(means):
    return {name: pm.Beta.dist(150 * mean, 150 * (1 - mean)) for name, mean in means.items()}


def study(rows=500, seed=0, binary=False, differential=False, intercept=-1.0):
    """Simulate true columns x (binary) and z, and the records w and noisy (reliability 0.75)."""
    rng = np.random.default_rng(seed)
    g = 1.0 * (rng.random(rows) < 0.3)
    z = rng.normal(0.6 * g, np.sqrt(1 - 0.36 * 0.21))
    x = 1.0 * (rng.random(rows) < special.expit(-0.8 + 0.5 * z + g))
    mean = intercept + x + 0.8 * z - 0.7 * g
    y = 1.0 * (mean > rng.logistic(size=rows)) if binary else rng.normal(mean)
    sensitivity, specificity = rates(y, differential)
    w = 1.0 * (rng.random(rows) < np.where(x, sensitivity, 1 - specificity))
    noisy = rng.normal(z, np.sqrt(1 / 3))
    return pd.DataFrame({"y": y, "x": x, "z": z, "g": g, "w": w, "noisy": noisy})


def rates(y, differential):
    cases = (y == 1) & differential
    return np.where(cases, 0.95, 0.8), np.where(cases, 0.85, 0.9)


def family(binary):
    return "binomial" if binary else "gaussian"


def misclassified(data, binary=True, **options):
    return bs.MeasurementError("y ~ w + z + g", data, "w", family=family(binary), **options)


def unreliable(data, binary=False, **options):
    return bs.MeasurementError("y ~ x + noisy + g", data, "noisy", family=family(binary), **options)


def skewed(rng, binary):
    """A strong effect of 2, of a rare exposure or of a long-tailed one."""
    z = rng.normal(size=1000)
    if binary:
        x = rng.random(1000) < special.expit(-2.5 + 0.5 * z)
        record = 1.0 * (rng.random(1000) < np.where(x, 0.95, 0.05))
    else:
        x = 0.8 * rng.exponential(size=1000) + 0.6 * z
        record = rng.normal(x, np.sqrt(3 / 7))
    return pd.DataFrame(
        {"y": rng.normal(2 * x + z, 0.6 if binary else 1), "record": record, "z": z}
    )


@pytest.mark.parametrize("at", [{"sensitivity": 0.95, "specificity": 0.95}, {"reliability": 0.7}])
def test_errors_count_the_heteroscedasticity_that_mismeasurement_causes(at):
    rng, count = np.random.default_rng(0), 600
    problems = (
        bs.MeasurementError("y ~ record + z", skewed(rng, "sensitivity" in at), "record")
        for _ in range(count)
    )
    rows = pd.DataFrame([problem.estimate(at).loc["record"] for problem in problems])
    assert rows["se"].mean() == pytest.approx(rows["estimate"].std(), rel=3 / np.sqrt(2 * count))
    assert ((rows["lower"] < 2) & (rows["upper"] > 2)).mean() > 0.93


def test_nondifferential_error_never_makes_a_clear_association_doubtful():
    table = pd.DataFrame({"y": [1, 1, 0, 0], "e": [1, 0, 1, 0], "n": [45, 94, 257, 945]})
    problem = bs.MeasurementError("y ~ e", table, "e", family="binomial", weights="n")
    assert problem.tipping_point("e", "specificity").isna().all()
    assert problem.bounds().loc[("e", "uncertainty"), "lower"] == 0
    near_edge = problem.estimate({"specificity": 0.79}).loc["e"]
    assert 0 < near_edge["lower"] < near_edge["estimate"] < near_edge["upper"] == np.inf


@pytest.mark.parametrize("term", ["e", "C(e)"])
def test_the_exposed_level_is_never_guessed(term):
    data = study()
    data["e"] = np.where(data["w"], "exposed", "unexposed")
    with pytest.raises(bs.InputError, match="which means exposed"):
        bs.MeasurementError(f"y ~ {term}", data, "e")
    named = bs.MeasurementError(f"y ~ {term}", data.assign(e=np.where(data["w"], "Yes", "No")), "e")
    coded = bs.MeasurementError("y ~ w", data, "w")
    np.testing.assert_allclose(named.estimate(RATES), coded.estimate(RATES))


def design(data, *names):
    return np.column_stack([np.ones(len(data)), data[list(names)]])


def corrected_score(data, exposed, binary, *names, clusters=None):
    """Solve the weighted score equations on every row; return estimates and sandwich errors."""
    y, link = data.y.to_numpy(), special.expit if binary else lambda mean: mean
    copies = [design(data.assign(x=value), "x", *names) for value in (0, 1)]

    def scores(beta):
        pairs = zip((1 - exposed, exposed), copies, strict=True)
        return sum((weight * (y - link(x @ beta)))[:, None] * x for weight, x in pairs)

    size = copies[0].shape[1]
    beta = optimize.root(lambda b: scores(b).mean(0), np.zeros(size), tol=1e-12).x
    slope = [(scores(beta + 1e-6 * step) - scores(beta)).sum(0) / 1e-6 for step in np.eye(size)]
    influence = pd.DataFrame(scores(beta) @ np.linalg.inv(slope))
    totals = influence if clusters is None else influence.groupby(clusters).sum()
    return beta, np.linalg.norm(totals, axis=0)


def complete(data, binary):
    return corrected_score(data, data.x.to_numpy(), binary, "z", "g")[0]


class TestOutcome(Contract):
    priors, fixed, nuts = {"gamma": pm.Normal.dist(0.1, 0.2)}, {"gamma": 0.3}, False

    def make(self):
        return bs.MeasurementError("y ~ x + z", study(80), "y", "x")


class TestReliability(Contract):
    priors, fixed, nuts = {"reliability": pm.Uniform.dist(0.6, 1)}, {"reliability": 0.8}, False

    def make(self):
        return unreliable(study(200))


class TestLogisticReliability(TestReliability):
    def make(self):
        return unreliable(study(binary=True), binary=True)


class TestLinearMisclassification(Contract):
    nuts = "slow"
    priors, fixed = beta_priors(RATES), RATES

    def make(self):
        return misclassified(study(), binary=False)


class TestLogisticMisclassification(Contract):
    nuts = "slow"
    priors, fixed = beta_priors(RATES), RATES

    def make(self):
        return bs.MeasurementError("y ~ w + g", study(binary=True), "w", family="binomial")


class TestDifferential(Contract):
    priors, fixed, nuts = beta_priors(BY_OUTCOME), BY_OUTCOME, False

    def make(self):
        data = study(800, binary=True, differential=True)
        return bs.MeasurementError("y ~ w + z", data, "w", family="binomial", differential=True)


def test_error_in_the_outcome_is_recovered_exactly():
    data = study()
    problem = bs.MeasurementError("y ~ x + z + g", data.assign(y=data.y + 0.4 * data.x), "y", "x")
    np.testing.assert_allclose(problem.estimate({"gamma": 0.4})["estimate"], complete(data, False))
    assert problem.tipping_point("x", "gamma")["estimate"] == pytest.approx(
        problem.estimate().loc["x", "estimate"]
    )
    ignorance = problem.bounds().xs("ignorance", level="method")
    assert list(ignorance.loc["x", ["lower", "upper"]]) == [-np.inf, np.inf]
    assert ignorance.loc["z", "lower"] == pytest.approx(ignorance.loc["z", "upper"])


def test_gamma_agrees_with_the_papers_first_order_bias():
    # Equation (20): b = eps E[u (I_Y^-1 s_Y - I_Z^-1 s_Z)], with eps u = gamma v x / var(v).
    rng = np.random.default_rng(0)
    x, true, v = rng.standard_normal((3, 400_000)) * [[1], [0.8], [0.6]]
    terms = 0.01 * v * x / 0.36 * (x * (true + v) - x * true)
    problem = bs.MeasurementError("y ~ x", pd.DataFrame({"x": x, "y": true + v}), "y", "x")
    bias = problem.estimate()["estimate"] - problem.estimate({"gamma": 0.01})["estimate"]
    assert abs(bias["x"] - terms.mean()) < 4 * terms.std() / np.sqrt(len(x))
    assert problem.local(error_sd=0.6).efficiency()["x"] == pytest.approx(0.64, abs=0.005)


def test_reliability_is_the_moment_estimator():
    data = study()
    x = design(data, "x", "noisy", "g")
    gram = x.T @ x - np.diag([0, 0, 0.25 * len(x) * data.noisy.var(ddof=0), 0])
    found = unreliable(data).estimate({"reliability": 0.75})["estimate"]
    np.testing.assert_allclose(found, np.linalg.solve(gram, x.T @ data.y))


def test_reliability_near_one_agrees_with_the_first_order_bias():
    # Error of variance v in column j biases least squares by -v beta[j] inverse(E[xx'])[:, j].
    data = study()
    x, problem = design(data, "x", "noisy", "g"), unreliable(data)
    beta = np.linalg.lstsq(x, data.y)[0]
    slope = -data.noisy.var(ddof=0) * beta[2] * np.linalg.inv(x.T @ x / len(x))[:, 2]
    for share in (1e-2, 1e-3, 1e-4):
        bias = beta - problem.estimate({"reliability": 1 - share})["estimate"]
        np.testing.assert_allclose(bias, share * slope, rtol=2 * share)


def test_the_least_reliability_gives_the_reverse_regression():
    data = study()
    problem = bs.MeasurementError("y ~ noisy", data, "noisy")
    covariance = data[["y", "noisy"]].cov().to_numpy()
    least = problem.parameters["reliability"].range[0]
    # The squared correlation is an estimate, so the range goes on to where a test rejects it.
    squared = data.y.corr(data.noisy) ** 2
    assert squared / 2 < least < squared
    between = problem.estimate({"reliability": (least + squared) / 2}).loc["noisy", "estimate"]
    assert between == pytest.approx(covariance[0, 0] / covariance[0, 1])
    ends = problem.bounds().loc[("noisy", "ignorance"), ["lower", "upper"]]
    np.testing.assert_allclose(ends, covariance[0, ::-1] / covariance[1, ::-1])
    with pytest.raises(bs.InputError, match="allowable range"):
        problem.estimate({"reliability": 0.9 * least})
    assert (
        problem.fit({"reliability": pm.Uniform.dist(0, 1)}, random_seed=1)
        .draws("reliability")
        .quantile(0.01)
        > 0.6 * least
    )


@pytest.mark.parametrize(("binary", "intercept"), [(False, 0), (True, -1), (True, -4)])
def test_an_unreliable_covariate_is_recovered(binary, intercept):
    data = study(100_000, binary=binary, intercept=intercept)
    problem = unreliable(data, binary)
    found = problem.estimate({"reliability": 0.75})
    assert (abs(found["estimate"] - complete(data, binary)) < 2.5 * found["se"]).all()
    assert problem.estimate().loc["noisy", "upper"] < 0.7


@pytest.mark.parametrize(("binary", "differential"), [(False, False), (True, False), (True, True)])
def test_misclassification_solves_the_corrected_score_and_recovers(binary, differential):
    data = study(120_000, binary=binary, differential=differential)
    problem = misclassified(data, binary, differential=differential)
    found = problem.estimate(BY_OUTCOME if differential else RATES)
    sensitivity, specificity = rates(data.y, differential)
    exposed = (data.w.to_numpy() + specificity - 1) / (sensitivity + specificity - 1)
    beta, se = corrected_score(data, exposed, binary, "z", "g")
    assert (abs(found["estimate"] - beta) < 0.02 * se).all()
    np.testing.assert_allclose(found["se"], se, rtol=0.03)
    assert (abs(found["estimate"] - complete(data, binary)) < 2.5 * se).all()
    usual = corrected_score(data, data.w.to_numpy(), binary, "z", "g")[0]
    np.testing.assert_allclose(problem.estimate()["estimate"], usual, rtol=1e-6)


@pytest.mark.parametrize("binary", [False, True])
def test_clusters_reach_every_part_of_the_error(binary):
    data = pd.concat([study(3000, binary=binary).assign(unit=np.arange(3000))] * 4)
    exposed = (data.w.to_numpy() - 0.1) / 0.7
    se = corrected_score(data, exposed, binary, "z", "g", clusters=data.unit.to_numpy())[1]
    problem = misclassified(data, binary, cluster="unit")
    np.testing.assert_allclose(problem.estimate(RATES)["se"], se, rtol=0.04)
    assert float(problem.fit(RATES, random_seed=1).draws("w").std()) == pytest.approx(se[1], 0.07)


def test_small_errors_agree_with_the_first_order_bias():
    # In (20) for misclassification, the bias is the mean score of the wrongly recorded people.
    data = study(2000, binary=True)
    problem = misclassified(data)
    beta = problem.estimate()["estimate"].to_numpy()
    x, flipped = design(data, "w", "z", "g"), design(data.assign(w=0), "w", "z", "g")
    chance, y = special.expit(x @ beta), data.y.to_numpy()
    change = flipped.T @ (y - special.expit(flipped @ beta)) - x.T @ (y - chance)
    bias = np.linalg.solve(x.T * (chance * (1 - chance)) @ x, change)
    slope = (beta - problem.estimate({"sensitivity": 1 - 1e-5})["estimate"]) / 1e-5
    np.testing.assert_allclose(slope, bias, rtol=2e-3)


class TestTwoByTwo:
    data = pd.DataFrame({"y": [1, 1, 0, 0], "w": [1, 0, 1, 0], "n": [45, 94, 257, 945]})
    problem = bs.MeasurementError(
        "y ~ w", data, "w", family="binomial", weights="n", errors="classical"
    )

    def test_the_matrix_method_and_its_variance(self):
        recorded, total = np.array([257 / 1202, 45 / 139]), np.array([1202, 139])
        true = (recorded - 0.1) / 0.7
        variance = recorded * (1 - recorded) / total / (0.7 * true * (1 - true)) ** 2
        row = self.problem.estimate(RATES).loc["w"]
        assert row["estimate"] == pytest.approx(np.diff(special.logit(true))[0])
        assert row["se"] == pytest.approx(np.sqrt(variance.sum()), rel=1e-5)

    def test_the_data_limit_the_rates(self):
        assert self.problem.parameters["sensitivity"].range == pytest.approx((45 / 139, 1))
        assert self.problem.parameters["specificity"].range == pytest.approx((945 / 1202, 1))
        assert np.isnan(self.problem.sweep({"specificity": [0.7]})["estimate"]).all()

    def test_ignorance_runs_from_the_usual_estimate_to_infinity(self):
        row = self.problem.bounds().loc[("w", "ignorance")]
        assert row["lower"] == pytest.approx(np.log(45 * 945 / 94 / 257))
        assert row["upper"] == np.inf

    def test_the_pointwise_interval_is_one_sided_at_the_usual_estimate(self):
        row, usual = (
            self.problem.bounds().loc[("w", "uncertainty_pointwise")],
            self.problem.estimate(level=0.9),
        )
        assert [row["lower"], row["upper"]] == pytest.approx([usual.loc["w", "lower"], np.inf])


@pytest.mark.parametrize(("build", "name"), [(misclassified, "w"), (unreliable, "noisy")])
def test_a_slope_of_uncertain_sign_is_unbounded_both_ways_over_all_priors(build, name):
    data = study(200, binary=True)
    problem = build(data.assign(y=np.roll(data.y, 1)), binary=True)
    assert np.isfinite(problem.bounds().loc[(name, "ignorance")]).sum() == 1
    assert not np.isfinite(problem.bounds().loc[(name, "uncertainty_pointwise")]).any()
    fit = problem.fit(dict.fromkeys(problem.parameters, 1.0), draws=200, random_seed=1)
    draws = fit._posterior.identified
    ends = problem._family.opened_draws(draws, np.stack([draws["beta"]] * 2))
    column = list(problem.estimands).index(name)
    assert list(robust_interval(ends, 0.95)[:, column]) == [-np.inf, np.inf]


def test_rates_can_be_ruled_out_jointly():
    problem = misclassified(study(), binary=False)
    at = {name: p.range[0] + 0.02 for name, p in problem.parameters.items()}
    for name, value in at.items():
        assert np.isfinite(problem.estimate({name: value})["se"]).all()
    with pytest.raises(bs.InputError, match="allowable range"):
        problem.estimate(at)
    with pytest.raises(bs.InputError, match="rule out"):
        problem.bounds({name: (value - 0.01, value) for name, value in at.items()})
    fit = problem.fit(dict.fromkeys(at, pm.Uniform.dist(0.5, 1)), random_seed=1)
    assert fit.draws("w").min() > 0
    model = problem.model(at)
    assert model.compile_logp(mode="FAST_COMPILE")(model.initial_point()) == -np.inf


def test_no_grid_point_beats_the_bounds_on_a_curved_edge():
    problem = misclassified(study(), binary=False)
    ranges = {"sensitivity": (0.6, 0.95), "specificity": (0.7, 0.97)}
    swept = problem.sweep({k: np.linspace(*v, 60) for k, v in ranges.items()})["estimate"]
    assert swept.isnull().any()
    ends = problem.bounds(ranges).xs("ignorance", level="method")
    assert (ends["upper"] >= swept.max(list(ranges)) - 1e-3).all()
    assert (ends["lower"] <= swept.min(list(ranges)) + 1e-3).all()


@pytest.mark.parametrize(
    ("build", "at"),
    [
        (lambda: bs.MeasurementError("y ~ x + z", study(), "y", "x"), {"gamma": 0.3}),
        (lambda: unreliable(study()), {"reliability": 0.75}),
        (lambda: unreliable(study(binary=True), True), {"reliability": 0.75}),
        (lambda: misclassified(study(), False), RATES),
        (lambda: misclassified(study(binary=True), differential=True), BY_OUTCOME),
    ],
)
def test_simulated_data_give_back_their_coefficients(build, at):
    source = build()
    problem, truth = replicated(
        source, np.random.default_rng(0), source._family.fitted | at, 40_000
    )
    found = problem.estimate(at)
    assert (abs(found["estimate"] - truth) < 3.5 * found["se"]).all()


def test_the_exposed_level_comes_from_the_user():
    data = study(binary=True)
    expected, words = misclassified(data).estimate(RATES), np.where(data.w, "exposed", "unexposed")
    for column in (
        np.where(data.w, "Yes", "no"),
        data.w == 1,
        pd.Categorical(words, ["unexposed", "exposed"]),
    ):
        np.testing.assert_allclose(misclassified(data.assign(w=column)).estimate(RATES), expected)
    for column in (words, data.w + 1):
        with pytest.raises(bs.InputError, match="which means exposed"):
            misclassified(data.assign(w=column))
    formula = "y ~ I(w == 'exposed') + z + g"
    stated = bs.MeasurementError(formula, data.assign(w=words), "w", family="binomial")
    np.testing.assert_allclose(stated.estimate(RATES), expected)


@pytest.mark.parametrize(
    ("formula", "variable", "options", "message"),
    [
        ("y ~ x + z", "y", {}, "treatment="),
        ("y ~ x + z", "g", {}, "variable is 'g'"),
        ("y ~ x * z", "z", {}, "one term"),
        ("y ~ z + I(z ** 2)", "z", {}, "one term"),
        ("y ~ x:z", "z", {}, "one term"),
        ("y ~ 0 + z", "z", {}, "intercept"),
        ("y ~ x + z", "x", {"differential": True}, "binomial"),
    ],
)
def test_refusals(formula, variable, options, message):
    with pytest.raises(bs.InputError, match=message):
        bs.MeasurementError(formula, study(), variable, **options)


def long_tailed(rows, seed):
    """A logistic regression with coefficients -3, 1 and 0.5, and a reliability of 0.7."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=rows)
    x = 0.8 * (rng.exponential(size=rows) - 1) + 0.6 * z
    y = 1 * (x + 0.5 * z - 3 > rng.logistic(size=rows))
    return pd.DataFrame({"y": y, "w": rng.normal(x, np.sqrt(3 / 7)), "z": z})


def test_a_logistic_slope_is_recovered_whatever_the_covariates_distribution():
    problem = bs.MeasurementError("y ~ w + z", long_tailed(100_000, 0), "w", family="binomial")
    table = problem.estimate({"reliability": 0.7})
    assert (abs(table["estimate"] - [-3, 1, 0.5]) < 3 * table["se"]).all()


def test_a_logistic_correction_solves_the_conditional_score():
    data = long_tailed(1500, 1)
    x, y, w = design(data, "w", "z"), data["y"].to_numpy(), data["w"].to_numpy()

    def scores(b):
        """Each row's, with the record's mean and variance as two further unknowns."""
        shifted = x + np.outer((y - 0.5) * 0.25 * b[4] * b[1], [0, 1, 0])
        residuals = y - special.expit(shifted @ b[:3])
        return np.column_stack([shifted * residuals[:, None], w - b[3], (w - b[3]) ** 2 - b[4]])

    solved = optimize.root(lambda b: scores(b).mean(0), [-3, 1, 0.5, 0, 1.4]).x
    jacobian = optimize.approx_fprime(solved, lambda b: scores(b).sum(0))
    se = np.linalg.norm(np.linalg.solve(jacobian, scores(solved).T), axis=1)
    # A cluster for each row makes every part of the error a sandwich.
    options = {"family": "binomial", "cluster": "index"}
    problem = bs.MeasurementError("y ~ w + z", data.reset_index(), "w", **options)
    table = problem.estimate({"reliability": 0.75})
    np.testing.assert_allclose((table["estimate"] - solved[:3]) / se[:3], 0, atol=0.01)
    np.testing.assert_allclose(table["se"], se[:3], rtol=0.015)
