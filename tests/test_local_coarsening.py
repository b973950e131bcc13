"""A complete-data model and h(z), on each kind of incompleteness in Copas and Eguchi's figure 1."""

from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytest
from contract import mcse
from scipy import optimize, stats

import bayes_sens as bs
from bayes_sens.local import Coarsening

LINE = np.linspace(-7, 7, 141)


@cache
def missing(unit=1.0):
    with pm.Model() as complete:
        mu, sigma = pm.Normal("mu", 0, 10 * unit), pm.HalfNormal("sigma", 2 * unit)
        pm.Normal("t", mu, sigma)
        pm.Bernoulli("r", pm.Beta("psi", 1, 1))
    grid = {"t": unit * LINE, "r": [0, 1]}
    case = Coarsening(complete, grid, lambda t, r: {"y": np.where(r, t, np.nan)})
    return case, {"mu": 0.3 * unit, "sigma": unit, "psi": 0.6}, "mu", 0.6


def error_model():
    with pm.Model() as complete:
        pm.Normal("t", pm.Normal("mu", 0, 10), 0.8)
        pm.Normal("v", 0, 0.6)
    return complete


@cache
def measurement_error():
    case = Coarsening(error_model(), {"t": LINE, "v": LINE[35:-35]}, lambda t, v: {"y": t + v})
    return case, {"mu": 0.3}, "mu", 1 - 0.6**2


@cache
def rounding():
    with pm.Model() as complete:
        pm.Normal("t", pm.Normal("mu", 0, 10), 0.5)
        pm.Bernoulli("exact", 0.3)
    grid = {"t": np.arange(-3.99, 4, 0.02), "exact": [0, 1]}
    case = Coarsening(
        complete, grid, lambda t, exact: {"y": np.where(exact, t, t.round()), "exact": exact}
    )
    edges = stats.norm(0.3, 0.5), np.arange(-2.5, 4)
    grouped = (np.diff(edges[0].pdf(edges[1])) ** 2 / np.diff(edges[0].cdf(edges[1]))).sum()
    return case, {"mu": 0.3}, "mu", 0.3 + 0.7 * grouped * 0.5**2


@cache
def competing_risks():
    with pm.Model() as complete:
        pm.Exponential("t", pm.HalfNormal("theta", 2))
        pm.Exponential("v", pm.HalfNormal("psi", 2))
    grid = {"t": np.arange(0.025, 10, 0.05), "v": np.arange(0, 14, 0.05)}
    case = Coarsening(complete, grid, lambda t, v: {"time": np.minimum(t, v), "event": t < v})
    return case, {"theta": 1.5, "psi": 1.0}, "theta", 0.6


@cache
def hidden_variable():
    with pm.Model() as complete:
        x, c = pm.Bernoulli("x", 0.5), pm.Normal("c", 0, 1)
        pm.Normal("t", pm.Normal("base", 0, 10) + pm.Normal("effect", 0, 10) * x + 0.5 * c, 1)
    grid = {"x": [0, 1], "c": np.linspace(-6, 6, 25), "t": LINE}
    case = Coarsening(complete, grid, lambda x, c, t: {"x": x, "t": t})
    return case, {"base": 0.0, "effect": 0.4}, "effect", 1 - 0.25 / 1.25


COVARIANCE = np.array([[1, 0.5], [0.5, 1]])


@cache
def non_monotone():
    """Pattern 1 hides the second value and pattern 2 the first, each by the one still seen."""
    with pm.Model(coords={"visit": ["a", "b"]}) as complete:
        mu = pm.Normal("mu", 0, 10, dims="visit")
        pm.Deterministic("change", mu[1] - mu[0])
        t = pm.MvNormal("t", mu, COVARIANCE)
        alone = 0.45 * pm.math.sigmoid(t)
        pm.Categorical("pattern", pm.math.concatenate([1 - alone.sum(keepdims=True), alone]))

    def h(t, pattern):
        return {
            "a": np.where(pattern == 2, np.nan, t[:, 0]),
            "b": np.where(pattern == 1, np.nan, t[:, 1]),
        }

    case = Coarsening(complete, {"t": np.linspace(-6, 6, 41), "pattern": [0, 1, 2]}, h)
    # With a known covariance the observed information depends on the pattern alone.
    incomplete = 0.55 * np.linalg.inv(COVARIANCE) + 0.225 * np.eye(2)
    return case, {"mu": [0.0, 0.0]}, "mu[a]", 1 / np.linalg.inv(incomplete)[0, 0]


KINDS = [missing, measurement_error, rounding, competing_risks, hidden_variable, non_monotone]


@pytest.mark.parametrize("kind", KINDS)
def test_efficiency_is_the_known_value(kind):
    case, at, name, known = kind()
    complete, incomplete = case.information(at)
    found = bs.local.efficiency(complete, incomplete, complete.index == name)
    assert found == pytest.approx(known, abs=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_tilted_data_are_biased_by_the_bound(kind):
    case, at, name, _ = kind()
    n, epsilon = 200_000, 0.05
    problem = case.local(case.simulate(at, n, epsilon, name, random_seed=1)[1])
    row = problem.summary(epsilon).loc[name]
    truth = np.ravel(at[name.split("[")[0]])[0]
    assert row["bias"] > 8 * row["se"]
    # The second term allows for what is of second order in epsilon.
    assert abs(row["estimate"] - truth - row["bias"]) < 3.5 * row["se"] + epsilon * row["bias"]
    assert case.bias(at, name, epsilon)[name] == pytest.approx(row["bias"], rel=0.1)


@pytest.mark.parametrize("kind", KINDS)
def test_the_tilted_model_peaks_at_the_corrected_estimate(kind):
    case, at, name, _ = kind()
    data = case.simulate(at, 20_000, random_seed=2)[1]
    model, row = case.model(data, 0.01, name), case.local(data).summary(0.01).loc[name]
    logp = model.compile_logp(jacobian=False, mode="FAST_COMPILE")
    start = {v.name: np.zeros(v.type.shape if v.ndim == 0 else 2) for v in model.value_vars}

    def point(x):
        parts = np.split(x, np.cumsum([v.size for v in start.values()])[:-1])
        return {k: part.reshape(v.shape) for (k, v), part in zip(start.items(), parts, strict=True)}

    size = sum(v.size for v in start.values())
    best = point(optimize.minimize(lambda x: -logp(point(x)) / 20_000, np.zeros(size), tol=1e-6).x)
    found = np.exp(best["theta_log__"]) if name == "theta" else best[name.split("[")[0]].flat[0]
    assert row["estimate"] - found == pytest.approx(row["bias"], rel=0.05)


def test_the_posterior_of_the_tilted_model_has_the_inflated_variance():
    case, at, name, _ = missing()
    data = case.simulate(at, 2000, random_seed=3)[1]
    problem = case.local(data)
    prior = problem.matching_prior("double_variance", name)
    posterior = pm.sample(model=case.model(data, prior, name), random_seed=1, chains=4, quiet=True)
    draws, row = posterior["posterior"][name], problem.summary().loc[name]
    assert abs(draws.mean() - row["estimate"]) < 4 * mcse(draws)
    assert abs(draws.std() - np.sqrt(2) * row["se"]) < 4 * mcse(draws, method="sd")


def test_stated_directions_give_the_known_biases():
    case, at, *_ = competing_risks()
    siannis = case.bias(at, lambda t, v: (1 - 1.5 * t) * (1 - v))
    assert siannis["theta"] == pytest.approx(-0.6, abs=5e-3)
    assert case.bias(at, "theta")["theta"] == pytest.approx(1.224745, abs=5e-3)
    case, at, *_ = measurement_error()
    assert case.bias(at, lambda t, v: v, epsilon=0.1)["mu"] == pytest.approx(0.06, rel=1e-5)


def test_the_mcar_bound_is_attained():
    case, at, *_ = missing()
    epsilon = 0.01 * np.sqrt(0.6 * 0.4)  # The log odds of response rise by 0.01 for each SD.
    found = case.bias(at, lambda t, r: (r - 0.6) * (t - 0.3), epsilon)["mu"]
    assert found == pytest.approx(bs.local.mcar_bound(0.6, 0.01) / np.sqrt(0.6), rel=1e-6)


def test_the_mar_bound_holds_and_is_sharp():
    case, at, *_ = non_monotone()
    complete, incomplete = case.information(at)
    least = bs.local.eigenvalues(complete, incomplete)[0]

    def share_of_bound(direction):
        b = case.bias(at, direction)[incomplete.index]
        return np.sqrt(b @ incomplete @ b) / bs.local.mar_bound(least, case.s_mar(at, direction))

    assert 0.1 < share_of_bound(lambda t, pattern: (pattern == 1) * t[:, 1]) < 1
    worst = dict(zip(complete.index, bs.local.worst_contrast(complete, incomplete), strict=True))
    assert share_of_bound(worst) == pytest.approx(1, abs=1e-6)


def test_the_confounding_bound_is_attained():
    case, at, _, lam = hidden_variable()
    found = case.bias(at, lambda x, c, t: (x - 0.5) * c, 0.1)["effect"]
    assert found == pytest.approx(bs.local.confounding_bound(lam, 0.1) * np.sqrt(5), rel=1e-5)


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_data_off_the_grid_give_the_usual_estimates(unit, frame):
    rng = np.random.default_rng(4)
    y = unit * np.where(rng.random(500) < 0.7, rng.normal(0.5, 1, 500), np.nan)
    row = missing(unit)[0].local(frame({"y": y})).summary().loc["mu"]
    seen = y[~np.isnan(y)]
    assert row["estimate"] == pytest.approx(seen.mean(), abs=0.1 * row["se"])
    assert row["se"] == pytest.approx(seen.std() / np.sqrt(len(seen)), rel=5e-3)
    assert row["efficiency"] == pytest.approx(len(seen) / 500, rel=1e-5)


def test_nothing_missing_leaves_no_ignorance():
    y = np.random.default_rng(5).normal(size=200)
    bounds = missing()[0].local(pd.DataFrame({"y": y})).bounds()
    np.testing.assert_allclose(bounds.loc[("mu", "ignorance")][1:], y.mean(), atol=0.01)


def test_a_simplex_drops_its_redundant_element():
    with pm.Model() as complete:
        pm.Categorical("t", pm.Dirichlet("p", np.ones(3)))
        pm.Bernoulli("r", 0.75)
    case = Coarsening(
        complete, {"t": [0, 1, 2], "r": [0, 1]}, lambda t, r: {"y": np.where(r, t, -1)}
    )
    full, seen = case.information({"p": [0.2, 0.3, 0.5]})
    np.testing.assert_allclose(full, np.diag([5, 1 / 0.3]) + 2, rtol=1e-6)
    np.testing.assert_allclose(seen, 0.75 * full, rtol=1e-6)


def test_refusals():
    def add(t, v):
        return {"y": t + v}

    case, at, *_ = missing()
    for call, message in [
        (lambda: Coarsening(error_model(), {"t": LINE, "v": LINE * 0.5123}, add), "same step"),
        (lambda: Coarsening(error_model(), {"t": LINE, "v": LINE * 0.52}, add), "same step"),
        (lambda: Coarsening(error_model(), {"t": LINE, "w": LINE}, add), "choose one of"),
        (lambda: Coarsening(error_model(), {"t": LINE, "v": LINE}, lambda t, v: t), "mapping"),
        (lambda: Coarsening(error_model(), dict.fromkeys("tv", range(2000)), add), "limit"),
        (lambda: case.information(at | {"sigma": 3.0}), "wider"),
        (lambda: case.information(at | {"sigma": -1.0}), "range"),
        (lambda: case.information({"mu": 0}), "each of"),
        (lambda: case.estimate(pd.DataFrame({"y": [0, 1, 90.0]})), "on the grid"),
        (lambda: case.estimate(pd.DataFrame({"y": [np.nan] * 9})), "identify"),
        (lambda: case.bias(at, "psi"), "loses no information"),
        (lambda: case.simulate(at, 10, 0.1), "direction"),
    ]:
        with pytest.raises(bs.InputError, match=message):
            call()
