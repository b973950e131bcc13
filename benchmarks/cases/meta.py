"""Meta-analysis, against plain PyMC and R's metafor (which needs numDeriv)."""

import subprocess

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.dist_math import normal_lcdf

import bayes_sens as bs
from benchmarks.case import Case, Peer

# Moderate one-tailed selection.
STEPS = [0.005, 0.01, 0.05, 0.1, 0.25, 0.35, 0.5, 0.65, 0.75, 0.9, 0.95, 0.99, 0.995, 1]
WEIGHTS = [1, 0.99, 0.95, 0.8, 0.75, 0.65, 0.6, 0.55, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5]


def studies(size, seed):
    """Return the passive-smoking studies at their own size, and simulated ones at any other."""
    data = bs.datasets.hackshaw1998()
    if size != len(data):
        rng = np.random.default_rng(seed)
        se, error, luck = rng.uniform(0.1, 0.7, 10 * size), *rng.normal(size=(2, 10 * size))
        effect = rng.normal(0.1, 0.15, len(se)) + se * error
        published = -0.75 + 0.16 / se + 0.6 * error + 0.8 * luck > 0
        data = pd.DataFrame({"yi": effect, "vi": se**2})[published][:size]
    return data.assign(kappa=2 / 9 * data["vi"])


def analysis(*biases):
    return lambda data: bs.MetaAnalysis(data, "yi", variance="vi", biases=biases)


def copas_priors():
    return {
        "p_least_precise": pm.Uniform.dist(0.1, 0.5),
        "p_most_precise": pm.Uniform.dist(0.7, 0.99),
    }


def all_priors():
    return copas_priors() | {
        "rho": pm.Normal.dist(0, 0.01),
        "efficiency": pm.Uniform.dist(0.7, 0.95),
        "sensitivity": pm.Uniform.dist(0.8, 0.98),
        "specificity": pm.Uniform.dist(0.9, 0.99),
    }


def copas_by_hand(data):
    y, se = data["yi"].to_numpy(), np.sqrt(data["vi"].to_numpy())
    precision = (1 / se - 1 / se.max()) / (1 / se.min() - 1 / se.max())
    with pm.Model() as model:
        effect, tau = pm.Normal("effect", 0, 1), pm.HalfNormal("tau", 0.5)
        rho = pm.Uniform("rho", -1, 1)
        low = pm.math.probit(pm.Uniform("p_least_precise", 0.1, 0.5))
        high = pm.math.probit(pm.Uniform("p_most_precise", 0.7, 0.99))
        probit = low + (high - low) * precision
        sd = pt.sqrt(tau**2 + se**2)
        r = rho * se / sd
        pm.Normal("y", effect, sd, observed=y)
        given_result = (probit + r * (y - effect) / sd) / pt.sqrt(1 - r**2)
        pm.Potential("published", normal_lcdf(0, 1, given_result) - normal_lcdf(0, 1, probit))
    return model


def steps_by_hand(data):
    y, se = data["yi"].to_numpy(), np.sqrt(data["vi"].to_numpy())
    with pm.Model() as model:
        effect, tau = pm.Normal("effect", 0, 1), pm.HalfNormal("tau", 0.5)
        ratio, sd = pm.Uniform("selection_ratio", 1, 5), pt.sqrt(tau**2 + se**2)
        pm.Normal("y", effect, sd, observed=y)
        chance = 1 + (ratio - 1) * pm.math.invprobit((effect - 1.96 * se) / sd)
        pm.Potential("published", (y > 1.96 * se) * pt.log(ratio) - pt.log(chance))
    return model


def step_fit(data):
    problem = analysis(bs.meta.StepSelection("positive", STEPS, WEIGHTS))(data)
    return problem.estimate({"selection_strength": 1})


def selmodel_seconds(data):
    """Time the same fit inside R, leaving out the loading of R and of metafor."""
    script = f"""
    suppressMessages(library(metafor)); d <- read.csv(file("stdin"))
    steps <- c({str(STEPS)[1:-1]}); delta <- c({str(WEIGHTS)[1:-1]})
    cat(system.time(
        selmodel(rma(yi, vi, data=d, method="ML"), "stepfun", steps=steps, delta=delta)
    )[["elapsed"]])
    """
    table = data[["yi", "vi"]].to_csv(index=False)
    result = subprocess.run(
        ["Rscript", "-e", script], input=table, capture_output=True, text=True, check=True
    )
    return float(result.stdout)


COPAS = bs.meta.Copas("positive")
CASES = [
    Case(
        "copas",
        studies,
        analysis(COPAS),
        copas_priors,
        "effect",
        (37, 2000),
        at={"p_most_precise": 0.9},
        by_hand=copas_by_hand,
        by_hand_sizes=(37,),
        difference="It takes each reported standard error as the one before selection.",
    ),
    Case(
        "step-selection",
        studies,
        analysis(bs.meta.StepSelection("positive")),
        lambda: {"selection_ratio": pm.Uniform.dist(1, 5)},
        "effect",
        (37, 2000),
        by_hand=steps_by_hand,
        by_hand_sizes=(37,),
        peers=tuple(
            Peer("metafor selmodel, 14 steps", size, step_fit, selmodel_seconds)
            for size in (37, 400)
        ),
    ),
    Case(
        "weight-function",
        studies,
        analysis(bs.meta.WeightFunction(lambda t, x: 1.5 + np.tanh(t / x - 1))),
        lambda: {"selection_strength": pm.Uniform.dist(0, 1.5)},
        "effect",
        (37, 400),
    ),
    Case(
        "meta-confounding",
        studies,
        analysis(bs.meta.Confounding("kappa", 0.5)),
        lambda: {name: all_priors()[name] for name in ("rho", "efficiency")},
        "effect",
        (37, 2000),
        at={"efficiency": 0.85},
    ),
    Case(
        "three-biases",
        studies,
        analysis(COPAS, bs.meta.Confounding("kappa", 0.5), bs.meta.Misclassification(0.5)),
        all_priors,
        "effect",
        (37, 2000),
        at={"p_most_precise": 0.9},
    ),
]
