"""Informative censoring in a two-arm trial with three covariates."""

from functools import partial

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

import bayes_sens as bs
from benchmarks.case import Case, Peer, seconds_in_r

HORIZON, LEVELS, COVARIATES = 1.0, ["control", "treated"], ["x1", "x2", "x3"]
PIECES = 20
FORMULA = "time ~ arm + x1 + x2 + x3"

# The Cox model, and each arm's survival and restricted mean, with their standard errors.
SURVIVAL_SCRIPT = """
library(survival)
d <- read.csv(commandArgs(TRUE)[1])
job <- function() {
  fit <- coxph(Surv(time, event) ~ arm + x1 + x2 + x3, d, robust = ROBUST)
  list(summary(fit), summary(survfit(Surv(time, event) ~ arm, d), times = 1, rmean = 1))
}
invisible(job())
cat(median(replicate(9, { start <- Sys.time(); job(); as.numeric(Sys.time() - start, "secs") })))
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
    """Cox's model as a Poisson regression on pieces of time, with a baseline for each arm."""
    time = data["time"].to_numpy()
    event = data["event"].to_numpy()
    arm = (data["arm"] == "treated").to_numpy().astype(int)
    x = data[COVARIATES].to_numpy()
    edges = np.append(np.linspace(0, HORIZON, PIECES + 1), time.max())
    widths = np.diff(edges)
    exposure = np.clip(time[:, None] - edges[:-1], 0, widths)
    last = np.searchsorted(edges, time) - 1
    lost = (event == 0) & (time < HORIZON)
    remaining = (widths - exposure)[lost, :PIECES]
    shares = (arm == np.arange(2)[:, None]) / np.bincount(arm)[:, None]
    pooling = np.vstack([np.bincount(arm) / len(time), np.eye(2)])
    with pm.Model() as model:
        log_baseline = pm.Normal("log_baseline", 0, 2.5, shape=(2, PIECES + 1))
        beta = pm.Normal("beta", 0, 2.5, shape=3)
        eta = pm.Normal("eta", [0, 0.3], 0.5)
        index = x @ beta
        hazard = pt.exp(log_baseline)[arm] * pt.exp(index)[:, None]
        at_events = event * (log_baseline[arm, last] + index)
        pm.Potential("likelihood", at_events.sum() - (hazard * exposure).sum())
        onward = hazard[lost, :PIECES] * pt.exp(eta[arm[lost], None])
        spent = onward * remaining
        lived = (pt.exp(spent - spent.cumsum(1)) * -pt.expm1(-spent) / onward).sum(1)
        survival = shares @ (time > HORIZON) + shares[:, lost] @ pt.exp(-spent.sum(1))
        rmst = shares @ np.minimum(time, HORIZON) + shares[:, lost] @ lived
        for name, by_arm, difference in (("survival", survival, "effect"), ("rmst", rmst, "gain")):
            pm.Deterministic(name, pooling @ by_arm)
            pm.Deterministic(difference, by_arm[1] - by_arm[0])
    return model


def weibull_by_hand(data):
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


def in_r(robust, data):
    return seconds_in_r(SURVIVAL_SCRIPT.replace("ROBUST", robust), data)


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
        by_hand_sizes=(1_000, 10_000),
        difference="Its hazard has 20 pieces. It has no hazard ratio, and no error of averages.",
        peers=tuple(
            Peer(f"R's coxph(robust = {robust}) and survfit", size, usual_analysis, timing)
            for robust in ("TRUE", "FALSE")
            for timing in [partial(in_r, robust)]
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
            by_hand=weibull_by_hand,
            by_hand_sizes=(1_000, 100_000) if family == "weibull" else (),
            difference="It has no hazard ratio, and no sampling error of averages.",
        )
        for family in ("weibull", "exponential", "piecewise")
    ),
]
