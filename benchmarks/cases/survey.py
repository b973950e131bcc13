"""Regressions under a stratified, clustered and weighted design."""

from functools import partial

import numpy as np
import pandas as pd
import pymc as pm
from scipy.special import expit

import bayes_sens as bs
from benchmarks.case import Case, Peer, seconds_in_r

FORMULA = "y ~ x + z1 + z2 + z3"
DESIGN = bs.SurveyDesign(weights="weight", strata="stratum", cluster="psu")
SVYGLM_SCRIPT = """
suppressMessages(library(survey))
d <- read.csv(commandArgs(TRUE)[1])
job <- function() {{
  design <- svydesign(~psu, strata = ~stratum, weights = ~weight, data = d, nest = TRUE)
  summary(svyglm({formula}, design, family = {family}))
}}
invisible(job())
cat(min(replicate(3, system.time(job())[["elapsed"]])))
"""
R_FAMILIES = {"gaussian": "gaussian", "binomial": "quasibinomial", "poisson": "quasipoisson"}


def survey(size, seed, family):
    """Fifty strata of four units each, in which a quarter of the outcomes are missing."""
    rng = np.random.default_rng(seed)
    unit = rng.integers(200, size=size)
    data = pd.DataFrame(rng.normal(size=(size, 4)), columns=["x", "z1", "z2", "z3"])
    index = data.to_numpy() @ [0.5, 0.3, -0.3, 0.2] + rng.normal(0, 0.3, 200)[unit]
    y = {
        "gaussian": index + rng.normal(size=size),
        "binomial": rng.random(size) < expit(index),
        "poisson": rng.poisson(np.exp(index)),
    }[family]
    return data.assign(
        y=np.where(rng.random(size) < expit(-1.2 + 0.5 * data["z1"]), np.nan, y),
        weight=rng.lognormal(0, 0.6, size),
        stratum=unit // 4,
        psu=unit % 4,
    )


def nonresponse(data, family):
    return bs.MissingOutcome(FORMULA, data, family, design=DESIGN)


def case(family):
    script = SVYGLM_SCRIPT.format(formula=FORMULA, family=R_FAMILIES[family])
    problem = partial(nonresponse, family=family)
    peer = Peer(
        "survey's svyglm",
        100_000,
        lambda data: problem(data).estimate(),
        partial(seconds_in_r, script),
    )
    return Case(
        f"survey-{family}",
        partial(survey, family=family),
        problem,
        lambda: {"delta": pm.Normal.dist(0.5, 0.25)},
        "x",
        sizes=(2000, 100_000),
        peers=(peer,),
    )


CASES = [case(family) for family in R_FAMILIES]
