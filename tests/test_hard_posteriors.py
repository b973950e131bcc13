"""Posteriors far from normal: the direct sampler is right, or says that NUTS must take over."""

import warnings

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from contract import mcse
from scipy import stats
from surveys import brd
from tempering import tempered

import bayes_sens as bs

RUNS = 6
NORMAL, ANY_RHO = pm.Normal.dist(0, 1), pm.Uniform.dist(-1, 1)


def people(rows, seen=1.0, rho=0.0, binary=False, seed=0):
    """A regression whose outcome is observed for the share that a correlated probit favours."""
    rng = np.random.default_rng(seed)
    x, z, shared, own = rng.normal(size=(4, rows))
    t = 1 * (x + rng.normal(size=rows) > 0)
    y = 0.5 * x + 0.5 * t + rho * shared + np.sqrt(1 - rho**2) * own
    y = 1.0 * (y > 0.3) if binary else y
    y[np.argsort(-z - shared)[round(seen * rows) :]] = np.nan
    return pd.DataFrame({"y": y, "x": x, "z": z, "t": t})


def patients(rows, events, seed=0):
    rng = np.random.default_rng(seed)
    time, died = rng.weibull(1.3, rows), np.arange(rows) < events
    return pd.DataFrame({"time": time, "died": died, "x": rng.normal(size=rows)})


def heckman(data, method="likelihood"):
    return bs.Heckman("y ~ x", data, "~ z", method)


def censoring(data, family="weibull"):
    return bs.Censoring(
        "time ~ x", data, "died", data["time"].median(), family=family, errors="classical"
    )


def meta(effects, errors, bias):
    data = pd.DataFrame({"y": effects, "se": errors})
    return bs.MetaAnalysis(data, "y", se="se", biases=bias)


def funnel(rho, count=25):
    """Studies published as the Copas model says."""
    rng = np.random.default_rng(3)
    se, (error, luck) = rng.uniform(0.1, 0.6, 400), rng.normal(size=(2, 400))
    published = -1.3 + 0.25 / se + rho * error + np.sqrt(1 - rho**2) * luck > 0
    return meta((se * error)[published][:count], se[published][:count], bs.meta.Copas("positive"))


def confounder(data, family="binomial"):
    return bs.HiddenConfounder("y ~ t + x", data, "t", family)


def mismeasured(data, variable, family="binomial"):
    return bs.MeasurementError("y ~ t + x", data, variable, family=family)


CHANCES = {"p_least_precise": pm.Uniform.dist(0.1, 0.4), "p_most_precise": pm.Uniform.dist(0.7, 1)}
RHOS = {"rho": pm.Normal.dist(0, 0.2), "rho_outcome": pm.Normal.dist(0, 0.2)}
RATES = {"sensitivity": pm.Uniform.dist(0.7, 1), "specificity": pm.Uniform.dist(0.7, 1)}
STEPS = bs.meta.StepSelection("positive")
CASES = {
    "90% missing: linear": (
        lambda: bs.MissingOutcome("y ~ x", people(60, 0.1)),
        {"delta": NORMAL},
    ),
    "90% missing: logistic": (
        lambda: bs.MissingOutcome("y ~ x", people(150, 0.1, binary=True), "binomial"),
        {"delta": NORMAL},
    ),
    "90% missing: moments": (lambda: heckman(people(150, 0.1), "moments"), {"rho": ANY_RHO}),
    "90% missing: likelihood": (lambda: heckman(people(150, 0.1, 0.5)), {"rho": ANY_RHO}),
    "90% missing: censoring": (lambda: censoring(patients(60, 6)), {"eta": NORMAL}),
    "rho near 1: selection": (lambda: heckman(people(120, 0.6, 0.99)), {"rho": ANY_RHO}),
    "rho near -1: fixed": (lambda: heckman(people(80, 0.6, -0.99)), {"rho": -0.995}),
    "rho near 1: publication": (lambda: funnel(0.99), CHANCES),
    "rho near 1: confounder": (
        lambda: confounder(people(60, binary=True)),
        dict.fromkeys(RHOS, pm.Uniform.dist(0.95, 1)),
    ),
    "two modes: selection": (
        lambda: bs.Heckman("y ~ x + z", people(150, 0.6, 0.7, seed=4), "~ z", "likelihood"),
        {"rho": ANY_RHO},
    ),
    "two modes: prior": (
        lambda: heckman(people(80, 0.7)),
        {"rho": pm.NormalMixture.dist([0.5, 0.5], [-0.6, 0.6], 0.05)},
    ),
    "two modes: prior on the mean": (
        lambda: meta([0.1, 0.3, 0.2, 0.25], 0.1, []),
        {"pooled": pm.NormalMixture.dist([0.7, 0.3], [0.0, 0.3], [0.002, 0.002])},
    ),
    "far prior: selection": (
        lambda: heckman(people(120, 0.6, 0.8)),
        {"rho": pm.Normal.dist(-0.8, 0.05)},
    ),
    "far prior: linear": (
        lambda: confounder(people(30), "gaussian"),
        RHOS | {"beta": pm.Normal.dist(3, 0.5)},
    ),
    "far prior: logistic": (
        lambda: confounder(people(60, binary=True)),
        RHOS | {"beta": pm.Normal.dist(-3, 0.3)},
    ),
    "far prior: hazard": (
        lambda: censoring(patients(60, 40)),
        {"eta": NORMAL, "beta": pm.Normal.dist(3, 0.2)},
    ),
    "far prior: heavy tails": (
        lambda: meta([0.1, 0.3, 0.2, 0.25, 0.15, 0.2], 0.1, []),
        {"pooled": pm.StudentT.dist(3, mu=-0.5, sigma=0.03)},
    ),
    "far prior: local": (
        lambda: bs.LocalMisspecification({"slope": 1.0}, [[2.0]], [[1.0]], 50),
        {"epsilon": pm.Normal.dist(5, 0.1)},
    ),
    "tiny: logistic": (lambda: confounder(people(14, binary=True, seed=2)), RHOS),
    "tiny: linear": (
        lambda: mismeasured(people(6), "x", "gaussian"),
        {"reliability": pm.Uniform.dist(0.5, 1)},
    ),
    "tiny: misclassified": (lambda: mismeasured(people(25, binary=True, seed=2), "t"), RATES),
    "tiny: selection": (lambda: heckman(people(16, 0.6)), {"rho": pm.Normal.dist(0, 0.3)}),
    "tiny: Weibull": (lambda: censoring(patients(8, 3)), {"eta": NORMAL}),
    "tiny: piecewise": (lambda: censoring(patients(10, 4), "piecewise"), {"eta": NORMAL}),
    "tiny: significant studies": (
        lambda: meta([0.5, 0.7, 0.45], [0.2, 0.3, 0.2], STEPS),
        {"selection_ratio": pm.Uniform.dist(1, 50)},
    ),
    "tiny: publication": (lambda: funnel(0.5, 4), CHANCES),
}


@pytest.mark.filterwarnings("ignore:The error distribution, not the prior")
@pytest.mark.parametrize("case", CASES)
def test_the_direct_sampler_agrees_with_tempering(case):
    make, priors = CASES[case]
    problem = make()
    fit = problem.fit(priors, draws=2000, sampler="direct", random_seed=1, progressbar=False)
    runs = [tempered(problem, priors, seed) for seed in range(RUNS)]
    for name in (name for name in runs[0] if np.ptp(runs[0][name]) > 0):
        pooled = np.concatenate([run[name] for run in runs])
        for share in (0.05, 0.5, 0.95):
            cut = np.quantile(pooled, share)
            below = 1.0 * (fit.draws(name).values <= cut)
            between_runs = np.var([(run[name] <= cut).mean() for run in runs], ddof=1) / RUNS
            variance = max(between_runs, share * (1 - share) / len(pooled)) + mcse(below) ** 2
            assert abs(below.mean() - share) < 4.5 * np.sqrt(variance), (name, share)


@pytest.mark.parametrize("counts", [(1, 0, 9), (0, 2, 1), (3, 1, 400)])
def test_a_sparse_table_has_its_closed_form_posterior(counts):
    data = pd.DataFrame({"a": ["no", "yes", None], "n": counts})
    problem = bs.IncompleteTable(data, {"a": ["no", "yes"]}, {"p": {"a": "yes"}}, "n")
    draws = problem.fit({"delta_a": 0}, random_seed=1).draws("p").values
    exact = stats.beta(counts[1] + 1 / 2, counts[0] + 1 / 2)
    assert stats.kstest(draws.ravel(), exact.cdf).pvalue > 0.001


@pytest.mark.parametrize("model", range(1, 13))
def test_a_sparse_table_gives_probabilities_or_hands_over(model):
    problem = brd([[6, 0, 14], [1, 2, 0], [20, 0, 45]], model)
    priors = dict.fromkeys(problem.parameters, NORMAL)
    with warnings.catch_warnings(record=True) as doubts:
        warnings.simplefilter("always", bs.SamplingWarning)
        draws = problem.fit(priors, sampler="direct", random_seed=1).draws("theta")
    assert ((draws >= 0) & (draws <= 1)).all()
    if not doubts:
        # Runs with exact draws are cheap but keep few of them, so more are taken.
        count = 60 if model > 9 else RUNS
        runs = [tempered(problem, priors, seed)["theta"].mean() for seed in range(count)]
        error = np.hypot(np.std(runs, ddof=1) / np.sqrt(count), mcse(draws))
        assert abs(float(draws.mean()) - np.mean(runs)) < 4.5 * error


@pytest.mark.parametrize("outcome", [0, 1])
def test_an_arm_in_which_everyone_fares_alike_has_jeffreys_s_posterior(outcome):
    time = np.r_[np.linspace(0.5, 2, 20), np.linspace(0.1, 0.9, 15) + outcome]
    data = pd.DataFrame({"time": time, "died": True, "arm": ["a"] * 20 + ["b"] * 15})
    problem = bs.Censoring("time ~ arm", data, "died", 1.0, by={"arm": ["a", "b"]})
    assert problem.estimate().loc["survival[b]", "estimate"] == pytest.approx(outcome)
    others = abs(problem.fit({}, random_seed=1).draws("survival[b]") - outcome)
    error = float(others.quantile(0.95)) - stats.beta(0.5, 15.5).ppf(0.95)
    assert abs(error) < 4 * mcse(others, method="quantile", prob=0.95)
