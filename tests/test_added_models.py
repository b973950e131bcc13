"""Hide the truth and recover it: completion models, counts, misread outcomes and a varying SD."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from contract import Contract
from families import people
from scipy import optimize
from scipy.special import expit

import bayes_sens as bs

ARMS = {"a": [0, 1]}
N = 60_000


def assert_recovers(table, name, truth):
    assert abs(table.estimate[name] - truth) < 3.5 * table.se[name]


def notes(problem):
    return " ".join(problem.estimate().attrs["notes"])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def slopes_by_arm(rng, n, gap=0.6):
    data = pd.DataFrame({"a": np.arange(n) % 2, "x": rng.normal(size=n)})
    y = data.a * (0.5 + gap * data.x) + 0.5 * data.x + rng.normal(size=n)
    return data.assign(y=y.mask(rng.random(n) < expit(1.2 * data.x - 1)))


def test_completion_gives_each_arm_its_slopes(rng):
    data = slopes_by_arm(rng, N)
    plain = bs.MissingOutcome("y ~ a + x", data, by=ARMS)
    assert plain.estimate().estimate["difference"] < 0.36
    assert 'completion="~ a * x"' in notes(plain)
    completed = bs.MissingOutcome("y ~ a + x", data, by=ARMS, completion="~ a * x")
    assert_recovers(completed.estimate(), "difference", 0.5)
    assert not notes(completed)


def test_the_check_on_slopes_finds_them_and_seldom_cries_wolf(rng):
    def rate(gap):
        found = [
            notes(bs.MissingOutcome("y ~ a + x", slopes_by_arm(rng, 400, gap), by=ARMS))
            for _ in range(150)
        ]
        return np.mean(["slopes differ" in text for text in found])

    assert rate(0.6) > 0.9
    assert rate(0.0) < 0.04


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_an_earlier_visit_predicts_without_being_adjusted_for(rng, family):
    data = pd.DataFrame({"a": np.arange(N) % 2})
    data["early"] = 0.7 * data.a + rng.normal(size=N)
    y = 0.3 * data.a + data.early + rng.logistic(size=N)
    y = y if family == "gaussian" else 1.0 * (y > 0)
    truth = y[data.a == 1].mean() - y[data.a == 0].mean()
    data["y"] = y.mask(rng.random(N) < expit(1.5 * data.early - 1.3))
    assert "move it from the formula" in notes(
        bs.MissingOutcome("y ~ a + early", data, family, ARMS)
    )
    problem = bs.MissingOutcome("y ~ a", data, family, ARMS, completion="~ early")
    assert_recovers(problem.estimate(), "difference", truth)


def counts(rng):
    data = pd.DataFrame({"z": rng.normal(size=N), "x": rng.exponential(size=N).clip(max=5)})
    data["a"] = 1 * (rng.random(N) < expit(data.z))
    data["time"] = rng.normal(0, 0.4, N)
    return data, data.time + 0.7 * data.a + 0.3 * data.x - 1


POISSON = {"family": "poisson", "offset": "time"}


def test_missing_counts_are_recovered(rng):
    data, index = counts(rng)
    missing = rng.random(N) < expit(data.x - 2)
    y = pd.Series(rng.poisson(np.exp(index + 0.6 * missing * data.a) * rng.gamma(2, 0.5, N)))
    whole = bs.MissingOutcome("y ~ a + x", data.assign(y=y), by=ARMS, **POISSON).estimate()
    problem = bs.MissingOutcome("y ~ a + x", data.assign(y=y.mask(missing)), by=ARMS, **POISSON)
    for name in ("rate_ratio", "mean", "x"):
        assert_recovers(problem.estimate({"delta_1": 0.6}), name, whole.estimate[name])
    ends = problem.bounds().xs("ignorance", level="method")
    assert list(ends.loc["rate_ratio", ["lower", "upper"]]) == [0, np.inf]
    assert ends.lower["mean"] == pytest.approx((y * ~missing).mean(), rel=1e-4)


def test_a_confounder_of_counts_is_recovered(rng):
    data, index = counts(rng)
    rho, pull = 0.4, 0.5
    treatment = data.a - np.polyval(np.polyfit(data.x, data.a, 1), data.x)
    u = rho * treatment / treatment.std() + np.sqrt(1 - rho**2) * rng.normal(size=N)
    data["y"] = rng.poisson(np.exp(index + pull * u))
    sd = pull * np.sqrt(1 - rho**2)
    at = {"rho": rho, "rho_outcome": sd / np.sqrt(sd**2 + np.pi**2 / 6)}
    assert_recovers(
        bs.HiddenConfounder("y ~ a + x", data, "a", **POISSON).estimate(at), "effect", 0.7
    )


@pytest.mark.parametrize("variable", ["x", "a"])
def test_error_in_a_covariate_of_counts_is_recovered(rng, variable):
    data, index = counts(rng)
    data["y"] = rng.poisson(np.exp(index))
    if variable == "x":
        at = {"reliability": 1 / (1 + 0.3 / data.x.var())}
        data["x"] += rng.normal(0, 0.3**0.5, N)
    else:
        at = {"sensitivity": 0.8, "specificity": 0.9}
        data["a"] = 1 * (rng.random(N) < np.where(data.a, 0.8, 0.1))
    found = bs.MeasurementError("y ~ a + x", data, variable, **POISSON).estimate(at)
    for name, truth in {"Intercept": -1, "a": 0.7, "x": 0.3}.items():
        assert_recovers(found, name, truth)


def test_a_logistic_confounder_beside_a_strong_covariate_is_recovered(rng):
    a, x = rng.integers(2, size=(2, 400_000))
    u = 0.3 * (2 * a - 1) + 0.91**0.5 * rng.normal(size=len(a))
    pull = 0.64 / (1 - 0.64**2) ** 0.5 * np.pi / (3 * 0.91) ** 0.5
    y = 1 * (4 * x + a + pull * u - 6 > rng.logistic(size=len(a)))
    cells = pd.DataFrame({"y": y, "a": a, "x": x}).value_counts().reset_index()
    problem = bs.HiddenConfounder("y ~ a + x", cells, "a", "binomial", weights="count")
    assert_recovers(problem.estimate({"rho": 0.3, "rho_outcome": 0.64}), "effect", 1)


@pytest.mark.parametrize("treatment", [None, "x"])
def test_a_misclassified_outcome_has_the_matrix_methods_odds_ratio_and_error(treatment):
    recorded = np.array([0.05, 0.1]) * 0.75 + 0.05
    table = pd.DataFrame(
        {"y": [1, 1, 0, 0], "x": [0, 1, 0, 1], "n": 80_000 * np.append(recorded, 1 - recorded)}
    ).round()
    problem = bs.MeasurementError(
        "y ~ x", table, "y", treatment, "binomial", weights="n", errors="classical"
    )
    rates = {"sensitivity": 0.8, "specificity": 0.95}
    found = problem.estimate(rates).loc["x"]
    assert np.exp(found.estimate) == pytest.approx(19 / 9)
    variances = (
        recorded * (1 - recorded) / (80_000 * (0.75 * np.array([0.05 * 0.95, 0.1 * 0.9])) ** 2)
    )
    assert found.se == pytest.approx(np.sqrt(variances.sum()), rel=1e-5)
    # Whichever kind of error is not named stays at its null.
    assert np.isfinite(
        problem.bounds({"sensitivity": (0.8, 1), "specificity": (0.95, 1)}).upper
    ).all()
    assert problem.fit(rates, random_seed=1).draws("x").mean() == pytest.approx(
        found.estimate, abs=0.1 * found.se
    )
    if treatment:
        assert (
            problem.fit({"gamma": 0.1}, random_seed=1).priors["sensitivity"]
            == "fixed at 1 (default)"
        )


def test_an_outcome_that_is_misread_differently_in_each_arm_is_recovered(rng):
    data, index = counts(rng)
    true = rng.random(N) < expit(index)
    data["y"] = 1 * (rng.random(N) < np.where(true, 0.75 + 0.15 * data.a, 0.03 + 0.04 * data.a))
    problem = bs.MeasurementError(
        "y ~ a + x", data, "y", "a", "binomial", differential=True, offset="time"
    )
    rates = dict(zip(problem.parameters, [0.75, 0.97, 0.9, 0.93], strict=False))
    assert list(rates)[2] == "sensitivity_exposed"
    for name, truth in {"Intercept": -1, "a": 0.7, "x": 0.3}.items():
        assert_recovers(problem.estimate(rates), name, truth)


def selected(rng, n, growth=0.4, rho=0.5):
    x, z, s, o = rng.normal(size=(4, n))
    y = 1 + x + np.exp(growth * x) * (rho * s + np.sqrt(1 - rho**2) * o)
    return pd.DataFrame({"y": np.where(0.3 + 0.8 * x + 0.8 * z + s > 0, y, np.nan), "x": x, "z": z})


@pytest.mark.parametrize("method", ["moments", "likelihood"])
def test_a_model_for_the_sd_removes_heckmans_bias(rng, method):
    data = selected(rng, 20_000)
    assert bs.Heckman("y ~ x", data, "~ x + z").estimate({"rho": 0.5}).estimate["x"] > 1.07
    found = bs.Heckman("y ~ x", data, "~ x + z", method, sd="~ x").estimate({"rho": 0.5})
    for name in ("Intercept", "x", "mean"):
        assert_recovers(found, name, 1)


def test_the_check_on_the_sd_finds_it_and_is_not_misled_by_selection(rng):
    def rate(growth):
        found = [
            notes(bs.Heckman("y ~ x", selected(rng, 800, growth, 0.8), "~ x + z"))
            for _ in range(80)
        ]
        return np.mean(['sd="~ x"' in text for text in found])

    assert rate(0.4) > 0.9
    assert rate(0.0) < 0.05


@pytest.mark.parametrize("method", ["moments", "likelihood"])
def test_a_covariate_may_be_known_only_for_the_selected(rng, method):
    data = selected(rng, 300, growth=0).assign(tenure=rng.normal(size=300))
    hidden = data.assign(tenure=data.tenure.mask(data.y.isna()))
    whole, found = (
        bs.Heckman("y ~ x + tenure", d, "~ x + z", method).estimate({"rho": 0.5})
        for d in (data, hidden)
    )
    assert "mean" not in found.index
    np.testing.assert_allclose(found.iloc[:, :4], whole.iloc[:3, :4], rtol=1e-5)


def test_two_step_limits_for_rho_lie_within_one_and_cover(rng):
    limits = []
    for _ in range(120):
        x, own, s = rng.normal(size=(3, 300))
        y = np.where(0.5 * x + s > 0, x + 0.7 * s + 0.51**0.5 * own, np.nan)
        table = bs.Heckman("y ~ x", pd.DataFrame({"x": x, "y": y}), "~ x").two_step()
        limits.append(table.loc["rho", ["lower", "estimate", "upper"]].to_numpy(float))
    lower, estimate, upper = np.transpose(limits)
    assert ((lower >= -1) & (lower <= estimate) & (estimate <= upper) & (upper <= 1)).all()
    assert np.mean((lower < 0.7) & (upper > 0.7)) >= 0.93


def test_the_e_value_says_how_it_took_the_outcome():
    for controls, kind in [([257, 945], "rare"), ([128, 472], "common")]:
        table = pd.DataFrame({"case": [1, 1, 0, 0], "x": [1, 0, 1, 0], "n": [45, 94, *controls]})
        problem = bs.HiddenConfounder("case ~ x", table, "x", "binomial", weights="n")
        assert f"taken as {kind}" in repr(problem.e_value())
        assert problem.e_value(rare=True)["estimate"] == pytest.approx(2.92, abs=0.015)


def test_a_local_analysis_keeps_the_clusters_degrees_of_freedom():
    data = people().assign(clinic=lambda d: d.index % 6)
    for problem, options in [
        (bs.HiddenConfounder("y ~ t + x", data, "t", cluster="clinic"), {"rho_outcome": 0.5}),
        (bs.MeasurementError("y ~ t + x", data, "y", "t", cluster="clinic"), {"error_sd": 0.5}),
    ]:
        local = problem.local(**options).estimate()
        np.testing.assert_allclose(
            local[["lower", "upper"]], problem.estimate()[["lower", "upper"]]
        )


def test_an_association_of_exactly_zero_has_infinite_limits():
    data = pd.DataFrame({"w": np.tile([-1.0, 0, 1], 20), "y": np.repeat(np.arange(20.0) % 7, 3)})
    bounds = bs.MeasurementError("y ~ w", data, "w").bounds().loc["w"]
    assert list(bounds.loc["uncertainty", ["lower", "upper"]]) == [-np.inf, np.inf]


def events():
    data = people(missing=True)
    return data.assign(y=np.floor(np.exp(data.y.clip(upper=4) / 2)), time=data.z / 5)


class TestPoissonWithCompletion(Contract):
    nuts = "slow"
    priors = {"delta_0": pm.Normal.dist(0, 0.3), "delta_1": pm.Normal.dist(0.2, 0.3)}
    fixed = {"delta_0": -0.2, "delta_1": 0.4}

    def make(self):
        return bs.MissingOutcome(
            "y ~ t + x", events(), by={"t": [0, 1]}, completion="~ z", **POISSON
        )


class TestMisclassifiedOutcome(Contract):
    priors = {"sensitivity": pm.Beta.dist(90, 3), "specificity": pm.Beta.dist(90, 3)}
    fixed = {"sensitivity": 0.95, "specificity": 0.95}
    nuts = False

    def make(self):
        return bs.MeasurementError("y ~ t + x", people(binary=True), "y", family="binomial")


class TestSurveyWithVaryingSD(Contract):
    priors = {"rho": pm.Normal.dist(0.1, 0.2)}
    fixed = {"rho": 0.3}
    nuts = False

    def make(self):
        data = people(missing=True).assign(w=lambda d: 1 + d.index % 3, psu=lambda d: d.index % 20)
        return bs.Heckman(
            "y ~ t + x", data, "~ x + z", sd="~ x", design=bs.SurveyDesign("w", cluster="psu")
        )


def test_a_misclassified_outcome_beside_long_tailed_covariates_is_solved_as_on_all_rows():
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(3000), rng.lognormal(size=3000), rng.standard_t(4, 3000)])
    y = 1 * (rng.random(3000) < expit(x @ [-0.7, 0.3, -0.4]))
    data = pd.DataFrame({"y": y, "z": x[:, 1], "u": x[:, 2]})
    problem = bs.MeasurementError("y ~ z + u", data, "y", family="binomial")
    for sensitivity, specificity in [(0.75, 0.97), (0.9, 0.72), (0.8, 0.8)]:
        true = (y - 1 + specificity) / (sensitivity + specificity - 1)
        found = problem.estimate({"sensitivity": sensitivity, "specificity": specificity})
        exact = optimize.root(lambda b, true=true: (true - expit(x @ b)) @ x, [-0.7, 0.3, -0.4]).x
        assert (abs(found.estimate - exact) < 0.02 * found.se).all()


def visits(rng, n, intermittent=0.0):
    """Three visits, with dropout that depends on the one before. The effect at the last is 1."""
    data = pd.DataFrame({"a": np.arange(n) % 2, "x": rng.normal(size=n)})
    score = data.x
    staying = np.ones(n, dtype=bool)
    for name, effect in [("first", 0.5), ("second", 0.3), ("y", 0.44)]:
        staying &= rng.random(n) < expit(2 - (0.4 + data.a) * score)
        score = 0.8 * score + effect * data.a + (rng.exponential(size=n) - 1) * (1 - 0.4 * data.a)
        data[name] = score.where(staying & ((rng.random(n) > intermittent) | (name == "y")))
    return data


def with_visits(data, **options):
    return bs.MissingOutcome("y ~ a + x", data, by=ARMS, completion="~ first + second", **options)


def test_visits_with_dropout_give_the_multivariate_normal_estimate():
    data = visits(np.random.default_rng(0), 150)
    y = data[["first", "second", "y"]].to_numpy()
    x = np.column_stack([np.ones(len(y)), data.a, data.x])

    def depth(v):
        root = np.zeros((3, 3))
        root[np.tril_indices(3)] = v[9:]
        errors = np.linalg.solve(root, np.nan_to_num(y - x @ v[:9].reshape(3, 3)).T).T
        return (errors**2 / 2 + np.log(np.abs(root.diagonal())))[~np.isnan(y)].sum()

    best = optimize.minimize(depth, np.r_[np.zeros(9), 1, 0, 1, 0, 0, 1]).x[:9].reshape(3, 3)
    np.testing.assert_allclose(with_visits(data).estimate().estimate[:3], best[:, 2], atol=1e-4)


def test_the_error_from_predicted_visits_is_the_derivative_in_each_persons_weight():
    data = visits(np.random.default_rng(1), 80, intermittent=0.15)

    def table(weights):
        problem = with_visits(data.assign(w=weights), design=bs.SurveyDesign(weights="w"))
        return problem.estimate({"delta_1": 1})

    usual = table(1.0)
    slopes = [(table(1 + 1e-6 * own).estimate - usual.estimate) / 1e-6 for own in np.eye(80)]
    np.testing.assert_allclose(usual.se, np.std(slopes, axis=0, ddof=1) * np.sqrt(80), rtol=0.02)


def test_earlier_visits_with_dropout_recover_the_effect():
    data = visits(np.random.default_rng(2), N, intermittent=0.02)
    assert_recovers(with_visits(data).estimate(), "difference", 1)
    without = bs.MissingOutcome("y ~ a + x", data, by=ARMS).estimate().loc["difference"]
    assert abs(without.estimate - 1) > 5 * without.se
    with pytest.raises(bs.InputError, match=r"'first', 'second'.*gaussian"):
        with_visits(data.assign(y=(data.y > 0).mask(data.y.isna())), family="binomial")
