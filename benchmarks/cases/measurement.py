"""Measurement error in the outcome, in a continuous covariate and in a binary exposure."""

from functools import partial

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from scipy.special import expit

import bayes_sens as bs
from benchmarks.case import Case

COVARIATES = ["z0", "z1"]
SIZES = (1_000, 100_000)


def simulate(rows, seed, exposure="continuous", binary=False):
    """The true effect is 0.5; the reliability is 0.8, or the sensitivity and specificity 0.9."""
    rng = np.random.default_rng(seed)
    z = np.sqrt(0.7) * rng.normal(size=(rows, 2)) + np.sqrt(0.3) * rng.normal(size=(rows, 1))
    if exposure == "continuous":
        x = rng.normal(z @ [0.4, -0.2])
        recorded = rng.normal(x, 0.5 * x.std())
    else:
        x = rng.random(rows) < expit(z @ [0.4, -0.2])
        recorded = 1.0 * (x ^ (rng.random(rows) < 0.1))
    mean = -0.3 + 0.5 * x + z @ [-0.3, 0.5]
    y = 1.0 * (rng.random(rows) < expit(mean)) if binary else rng.normal(mean)
    return pd.DataFrame(z, columns=COVARIATES).assign(x=recorded, y=y)


def _arrays(data):
    z = np.column_stack([np.ones(len(data)), data[COVARIATES]])
    return data["y"].to_numpy(), data["x"].to_numpy(), z


def _regression(z):
    return pm.Normal("effect", 0, 2.5), z @ pm.Normal("beta", 0, 2.5, shape=z.shape[1])


def outcome_by_hand(data):
    y, x, z = _arrays(data)
    with pm.Model() as model:
        (effect, rest), gamma = _regression(z), pm.Normal("gamma", 0, 0.1)
        pm.Normal("y", (effect + gamma) * x + rest, pm.HalfNormal("sigma", 2.5), observed=y)
    return model


def reliability_by_hand(data, binary=False):
    """A normal true covariate, integrated out: for a binary outcome, by the usual approximation."""
    y, x, z = _arrays(data)
    with pm.Model() as model:
        effect, rest = _regression(z)
        error = (1 - pm.Beta("reliability", 40, 10)) * x.var()
        mean, true = z @ pm.Normal("delta", 0, 2.5, shape=3), pm.HalfNormal("x_sd", 2.5) ** 2
        kept = true / (true + error)
        pm.Normal("x", mean, pt.sqrt(true + error), observed=x)
        index, added = effect * (mean + kept * (x - mean)) + rest, effect**2 * kept * error
        if binary:
            pm.Bernoulli("y", logit_p=index / pt.sqrt(1 + added / 1.7**2), observed=y)
        else:
            pm.Normal("y", index, pt.sqrt(pm.HalfNormal("sigma", 2.5) ** 2 + added), observed=y)
    return model


def misclassified_by_hand(data, binary):
    """A logistic model for the true exposure, which is summed out."""
    y, x, z = _arrays(data)
    with pm.Model() as model:
        effect, rest = _regression(z)
        sensitivity, specificity = (pm.Beta(name, 90, 10) for name in rates())
        exposed = pt.sigmoid(z @ pm.Normal("delta", 0, 2.5, shape=3))
        if binary:
            outcome = [pt.sigmoid((2 * y - 1) * (rest + k * effect)) for k in (0, 1)]
        else:
            sigma = pm.HalfNormal("sigma", 2.5)
            outcome = [
                pt.exp(-0.5 * ((y - rest - k * effect) / sigma) ** 2) / sigma for k in (0, 1)
            ]
        absent = (1 - exposed) * pt.where(x, 1 - specificity, specificity) * outcome[0]
        present = exposed * pt.where(x, sensitivity, 1 - sensitivity) * outcome[1]
        pm.Potential("records", pt.log(absent + present).sum())
    return model


def rates():
    return {"sensitivity": pm.Beta.dist(90, 10), "specificity": pm.Beta.dist(90, 10)}


def problem(data, variable="x", **options):
    return bs.MeasurementError("y ~ x + z0 + z1", data, variable, **options)


EXPOSURE_MODEL = "The plain model also assumes a logistic regression for the true exposure."
CASES = [
    Case(
        "measurement-outcome",
        simulate,
        partial(problem, variable="y", treatment="x"),
        lambda: {"gamma": pm.Normal.dist(0, 0.1)},
        "x",
        SIZES,
        by_hand=outcome_by_hand,
        by_hand_sizes=SIZES,
    ),
    Case(
        "measurement-reliability",
        simulate,
        problem,
        lambda: {"reliability": pm.Beta.dist(40, 10)},
        "x",
        SIZES,
        by_hand=reliability_by_hand,
        by_hand_sizes=SIZES,
        difference="The plain model assumes a normal covariate and takes its variance as known.",
    ),
    Case(
        "reliability-logistic",
        partial(simulate, binary=True),
        partial(problem, family="binomial"),
        lambda: {"reliability": pm.Beta.dist(40, 10)},
        "x",
        SIZES,
        by_hand=partial(reliability_by_hand, binary=True),
        by_hand_sizes=SIZES,
        difference="The plain model assumes a normal covariate and takes its variance as known.",
    ),
    *(
        Case(
            f"misclassification-{name}",
            partial(simulate, exposure="binary", binary=family == "binomial"),
            partial(problem, family=family),
            rates,
            "x",
            SIZES,
            by_hand=partial(misclassified_by_hand, binary=family == "binomial"),
            by_hand_sizes=SIZES,
            difference=EXPOSURE_MODEL,
        )
        for name, family in (("linear", "gaussian"), ("logistic", "binomial"))
    ),
]
