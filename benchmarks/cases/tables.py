"""Incomplete tables, against model 12 in its natural parameters."""

from itertools import product

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

import bayes_sens as bs
from benchmarks.case import Case

YES_NO = ["yes", "no"]
SURVEY = np.array([[1439, 78, 159], [16, 16, 32], [144, 54, 136]])
QUESTIONS = [f"q{i}" for i in range(6)]


def survey(size, seed):
    data = pd.DataFrame(product([*YES_NO, None], repeat=2), columns=["attendance", "independence"])
    return data.assign(count=SURVEY.ravel() * max(1, round(size / SURVEY.sum())))


def options(data):
    theta = {"attendance": "yes", "independence": "yes"}
    variables = dict.fromkeys(theta, YES_NO)
    return data, variables, {"theta": theta, "nu": {"attendance": "no"}}, "count"


def model_12_by_hand(data):
    table = data["count"].to_numpy().reshape(3, 3)
    counts = np.concatenate([table[:2, :2].ravel(), table[:2, 2], table[2]])
    j, k = np.indices((2, 2))
    with pm.Model() as model:
        p = pm.Dirichlet("p", np.ones(4)).reshape((2, 2))
        a0, ak, b0, bj, gamma = (pm.Normal(name, 0, 3) for name in ("a0", "ak", "b0", "bj", "g"))
        alpha = a0 + pm.Normal("alpha_j", 0, 2) * j + ak * k
        beta = b0 + bj * j + pm.Normal("beta_k", 0, 2) * k
        logits = pt.stack([0 * alpha, beta, alpha, alpha + beta + gamma])
        full = pt.special.softmax(logits, axis=0) * p
        seen = [full[0].ravel(), full[1].sum(1), full[2].sum(0), full[3].sum()[None]]
        pm.Multinomial("counts", counts.sum(), pt.concatenate(seen), observed=counts)
        pm.Deterministic("effect", p[0, 0])
    return model


def answers(size, seed):
    """Simulate correlated answers to six questions of three levels."""
    rng = np.random.default_rng(seed)
    x = (rng.random((size, 1)) + 2 * rng.random((size, len(QUESTIONS)))) // 1
    x[rng.random(x.shape) < 0.1 + 0.05 * x] = np.nan
    return pd.DataFrame(x, columns=QUESTIONS)


CASES = [
    Case(
        "table",
        survey,
        lambda data: bs.BRDTable(*options(data), model=12, sensitivity=["alpha_j", "beta_k"]),
        lambda: {name: pm.Normal.dist(0, 2) for name in ("alpha_j", "beta_k")},
        "theta",
        (2074, 207_400),
        by_hand=model_12_by_hand,
        by_hand_sizes=(2074, 207_400),
        difference="Its weak priors are on the natural parameters, not the observed cells.",
    ),
    Case(
        "any-table",
        survey,
        lambda data: bs.IncompleteTable(*options(data)),
        lambda: {f"delta_{name}": pm.Normal.dist(0, 1) for name in ("attendance", "independence")},
        "theta",
        (2074, 207_400),
        by_hand=model_12_by_hand,
        by_hand_sizes=(2074, 207_400),
        difference="It is model 12, since a tilt of the fit under MAR has no plain form.",
    ),
    Case(
        "six-questions",
        answers,
        lambda data: bs.IncompleteTable(
            data, dict.fromkeys(data, (0, 1, 2)), {"both": {"q0": 0, "q1": 0}}
        ),
        lambda: {f"delta_{q}_{level}": pm.Normal.dist(0, 1) for q in QUESTIONS for level in (1, 2)},
        "both",
        (100_000, 1_000_000),
    ),
]
