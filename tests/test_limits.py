"""Each size limit is refused by name, before memory is taken, and is in the docs."""

import re
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from families import TABLES

import bayes_sens as bs
from bayes_sens._inference import robust_posterior

STATED = (Path(__file__).parents[1] / "docs/inputs.md").read_text(encoding="utf-8")
ROW = np.arange(120_000)
DATA = pd.DataFrame({"y": 1.0 + ROW % 7, "t": ROW % 2, "x": np.sin(ROW), "k": ROW % 1800})
DATA["id"] = (ROW % 5000).astype(str).astype(object) + "a"
NULL = {"delta_a": 0, "delta_b": 0}


def regression(terms):
    return lambda: bs.HiddenConfounder(f"y ~ t + {terms}", DATA, "t")


def table(size):
    answers = pd.DataFrame(np.random.default_rng(0).choice([0, 1, np.nan], (2000, size)))
    return lambda: bs.IncompleteTable(answers, dict.fromkeys(answers, (0, 1)), {"p": {0: 1}})


def small():
    return TABLES["table"].problem


def arms(count):
    return DATA[:500].assign(arm=ROW[:500] % count), {"arm": range(count)}


def missing_outcome(data, by):
    return bs.MissingOutcome("y ~ C(arm)", data, by=by)


def censoring(data, by=None, formula="y ~ 1", **options):
    return bs.Censoring(formula, data, "t", 3, by=by, **options)


def meta(count, *biases):
    return bs.MetaAnalysis(DATA[:count], "x", se="y", biases=biases)


CALLS = {
    "cells": (10_000, table(14)),
    "patterns": (2_000_000, table(13)),
    "identifiers": (2_000, regression("id")),
    "interaction": (2_000, regression("C(k):C(y)")),
    "computed levels": (2_000, regression("C(1000 * x)")),
    "spline": (2_000, regression("bs(x, df=5000)")),
    "polynomial": (2_000, regression("poly(x, 5000)")),
    "design": (200_000_000, regression("C(k)")),
    "binary outcome": (140, lambda: bs.MissingOutcome("t ~ C(k % 1000)", DATA, "binomial")),
    "arms of a regression": (20, lambda: missing_outcome(*arms(21))),
    "arms of a hazard": (8, lambda: censoring(*arms(9))),
    "hazard coefficients": (101, lambda: censoring(DATA, formula="y ~ C(k % 1000)")),
    "pieces": (30, lambda: censoring(DATA[:500], family="piecewise", cuts=range(1, 40))),
    "studies": (50_000, lambda: meta(50_001)),
    "weighted studies": (5_000, lambda: meta(5_001, bs.meta.WeightFunction(np.hypot))),
    "steps": (50, lambda: bs.meta.StepSelection("positive", np.linspace(0.01, 0.9, 51))),
    "estimands": (500, lambda: bs.LocalMisspecification(dict.fromkeys(DATA.id[:501], 0), 2, 1, 9)),
    "sweep": (1_000_000, lambda: small().sweep(dict.fromkeys(NULL, ROW))),
    "draws": (400_000_000, lambda: small().fit(NULL, draws=10**10)),
    "chains": (400_000_000, lambda: small().fit(NULL, chains=10**9)),
    "replications": (1_000_000, lambda: bs.calibrate(small(), NULL, replications=10**9)),
    "simulated rows": (10_000_000, lambda: bs.calibrate(small(), NULL, rows=10**12)),
}


def test_a_stated_prior_on_many_coefficients_takes_little_memory():
    data = DATA[:3000].assign(t=np.random.default_rng(0).integers(2, size=3000), k=ROW[:3000] % 90)
    problem = bs.HiddenConfounder("t ~ x + C(k)", data, "x", family="binomial")
    priors = {"rho": 0, "rho_outcome": 0, "beta": pm.Normal.dist(0, 100)}
    tracemalloc.start()
    try:
        draws = problem.fit(priors, sampler="direct", random_seed=1).draws("effect")
        assert tracemalloc.get_traced_memory()[1] < 150e6
    finally:
        tracemalloc.stop()
    assert draws.std() == pytest.approx(problem.estimate()["se"].item(), rel=0.1)


@pytest.mark.parametrize(("limit", "call"), CALLS.values(), ids=CALLS.keys())
def test_a_job_past_a_limit_is_refused_before_memory_is_taken(limit, call):
    tracemalloc.start()
    try:
        with pytest.raises(bs.InputError, match=f"the limit is {limit:,}\\."):
            call()
        assert tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()
    assert f"| {re.sub(',000,000$', ' million', f'{limit:,}')} |" in STATED


def test_many_arms_have_the_robust_posterior_of_all_draws(monkeypatch):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=400), "arm": np.arange(400) % 4})
    data["y"] = (1.0 * (data.x > rng.normal(size=400))).mask(rng.random(400) < 0.2)
    problem = bs.MissingOutcome("y ~ C(arm) + x", data, "binomial", by={"arm": [0, 1, 2, 3]})
    ends = []
    for work in (0, np.inf):
        monkeypatch.setattr(robust_posterior, "MOST_WORK", work)
        fit = problem.fit(dict.fromkeys(problem.parameters, 0), random_seed=1)
        ends.append(fit.compare().loc[("difference[1]", "robust_posterior"), ["lower", "upper"]])
    # The Monte Carlo error of a 2.5% quantile from 1,000 draws is 0.085 SD.
    np.testing.assert_allclose(*ends, atol=3 * 0.085 * float(fit.draws("difference[1]").std()))
