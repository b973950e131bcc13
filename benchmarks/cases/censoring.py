"""Informative censoring in a two-arm trial with three covariates."""

from functools import partial

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

import bayes_sens as bs
from benchmarks.case import Case, Peer, seconds_in_r

HORIZON, LEVELS, COVARIATES = 1.0, ["control", "treated"], ["x1", "x2", "x3"]
FORMULA = "time ~ arm + x1 + x2 + x3"

# The Cox model, and each arm's survival and restricted mean with their standard errors. R is spared
# the robust errors that we give, which take it far longer.
SURVIVAL_SCRIPT = """
library(survival)
d <- read.csv(commandArgs(TRUE)[1])
job <- function() {
  fit <- coxph(Surv(time, event) ~ arm + x1 + x2 + x3, d)
  list(summary(fit), summary(survfit(Surv(time, event) ~ arm, d), times = 1, rmean = 1))
}
invisible(job())
cat(min(replicate(5, { start <- Sys.time(); job(); as.numeric(Sys.time() - start, "secs") })))
"""


def trial(size, seed):
    rng = np.random.default_rng(seed)
    x, treated = rng.normal(size=(size, 3)), rng.integers(2, size=size)
    risk = np.exp(-0.2 + x @ [0.4, -0.3, 0.1] - 0.4 * treated)
    life = (rng.exponential(size=size) / risk) ** (1 / 1.3)
    end = np.minimum(rng.exponential(3, size), 1.5)
    return pd.DataFrame(x, columns=COVARIATES).assign(
        time=np.minimum(life, end), event=(life < end).astype(int), arm=np.take(LEVELS, treated)
    )


def problem(data, family="cox"):
    return bs.Censoring(FORMULA, data, "event", HORIZON, by={"arm": LEVELS}, family=family)


def priors():
    return {"eta_treated": pm.Normal.dist(0.3, 0.5), "eta_control": pm.Normal.dist(0, 0.5)}


def by_hand(data):
    """A Weibull regression, and the same estimands on the completed data."""
    time, event = data["time"].to_numpy(), data["event"].to_numpy()
    treated = (data["arm"] == "treated").to_numpy().astype(int)
    design = np.column_stack([np.ones(len(data)), treated, data[COVARIATES]])
    lost = (event == 0) & (time < HORIZON)
    shares = (treated == np.arange(2)[:, None]) / np.bincount(treated)[:, None]
    pooling = np.vstack([np.bincount(treated) / len(time), np.eye(2)])
    with pm.Model() as model:
        beta, shape = pm.Normal("beta", 0, 2.5, shape=5), pm.LogNormal("shape", 0, 1)
        eta = pm.Normal("eta", [0, 0.3], 0.5)
        log_cumulative = design @ beta + shape * np.log(time)
        log_hazard = log_cumulative + pt.log(shape) - np.log(time)
        pm.Potential("likelihood", (event * log_hazard - pt.exp(log_cumulative)).sum())
        risk = pt.exp(design[lost] @ beta + eta[treated[lost]])
        spent, total = risk * time[lost] ** shape, risk * HORIZON**shape
        area = pt.gammaincc(1 / shape, spent) - pt.gammaincc(1 / shape, total)
        lived = area * pt.exp(spent + pt.gammaln(1 + 1 / shape)) / risk ** (1 / shape)
        survival = shares @ (time > HORIZON) + shares[:, lost] @ pt.exp(spent - total)
        rmst = shares @ np.minimum(time, HORIZON) + shares[:, lost] @ lived
        for name, by_arm, difference in (("survival", survival, "effect"), ("rmst", rmst, "gain")):
            pm.Deterministic(name, pooling @ by_arm)
            pm.Deterministic(difference, by_arm[1] - by_arm[0])
    return model


def usual_analysis(data):
    fitted = problem(data)
    return fitted.coefficients(), fitted.estimate()


CASES = [
    Case(
        "censoring",
        trial,
        problem,
        priors,
        "survival_difference",
        (300, 100_000),
        by_hand=by_hand,
        by_hand_sizes=(1_000, 100_000),
        difference="It has a Weibull hazard, no hazard ratio, and no sampling error of averages.",
        peers=tuple(
            Peer(
                "R survival: coxph and survfit",
                size,
                usual_analysis,
                partial(seconds_in_r, SURVIVAL_SCRIPT),
            )
            for size in (300, 100_000)
        ),
    ),
    *(
        Case(
            f"censoring-{family}",
            trial,
            partial(problem, family=family),
            priors,
            "survival_difference",
            (300, 100_000),
        )
        for family in ("weibull", "exponential", "piecewise")
    ),
]
