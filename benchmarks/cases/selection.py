"""Heckman selection, and dropout from a two-arm trial."""

from functools import partial

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from scipy.special import expit

import bayes_sens as bs
from benchmarks.case import Case, Peer, seconds_in_r

COLUMNS = ["x", "z1", "z2", "z3"]
TERMS = " + ".join(COLUMNS)
DELTAS = np.linspace(-1, 1, 5)

# Delta adjustment: impute once under MAR, then shift, refit and pool at each pair of deltas.
MICE_SCRIPT = """
suppressMessages(library(mice))
d <- read.csv(commandArgs(TRUE)[1])
deltas <- seq(-1, 1, length.out = 5)
job <- function(deltas) {
  completed <- complete(mice(d, m = 20, maxit = 1, method = "norm", printFlag = FALSE), "all")
  for (control in deltas) for (treated in deltas) {
    shift <- is.na(d$y) * ifelse(d$x == 1, treated, control)
    fits <- lapply(completed, function(one) lm(y + shift ~ x + z1 + z2 + z3, one))
    summary(pool(fits), conf.int = TRUE)
  }
}
job(0)
cat(system.time(job(deltas))[["elapsed"]])
"""


def covariates(rng, size, count):
    return np.sqrt(0.7) * rng.normal(size=(size, count)) + np.sqrt(0.3) * rng.normal(size=(size, 1))


def selected(size, seed):
    """The effect and rho are both 0.5. No covariate is excluded from the outcome's model."""
    rng = np.random.default_rng(seed)
    x, shared = covariates(rng, size, 4), rng.normal(size=size)
    y = 1 + x @ [0.5, -0.3, 0.2, 0] + 0.5 * shared + np.sqrt(0.75) * rng.normal(size=size)
    seen = 0.5 + x @ [0.5, 0.3, -0.3, 0.2] + shared > 0
    return pd.DataFrame(x, columns=COLUMNS).assign(y=np.where(seen, y, np.nan))


def trial(size, seed):
    """The effect is 0.5, and a unit of outcome adds 0.5 to the log odds of dropout."""
    rng = np.random.default_rng(seed)
    x = np.column_stack([rng.integers(2, size=size), covariates(rng, size, 3)])
    y = x @ [0.5, 0.4, -0.3, 0.2] + rng.normal(size=size)
    lost = rng.random(size) < expit(-1 + x @ [-0.5, 0.3, 0, -0.2] + 0.5 * y)
    return pd.DataFrame(x, columns=COLUMNS).assign(y=np.where(lost, np.nan, y))


def binary_trial(size, seed):
    data = trial(size, seed)
    return data.assign(y=(data["y"] > 0).astype(float).where(data["y"].notna()))


def regression(data):
    """Return the design, and weak priors for the outcome's coefficients and residual SD."""
    design = np.column_stack([np.ones(len(data)), data[COLUMNS]])
    beta = pm.Normal("beta", 0, 2.5, shape=design.shape[1])
    pm.Deterministic("effect", beta[1])
    return design, beta, pm.HalfNormal("sigma", 2.5)


def heckman_by_hand(data):
    seen = data["y"].notna().to_numpy()
    y = data["y"].to_numpy()[seen]
    with pm.Model() as model:
        design, beta, sigma = regression(data)
        gamma = pm.Normal("gamma", 0, 2.5, shape=design.shape[1])
        rho = pm.TruncatedNormal("rho", 0.5, 0.15, lower=-1, upper=1)
        mean = design[seen] @ beta
        pm.Normal("y", mean, sigma, observed=y)
        index = (design[seen] @ gamma + rho * (y - mean) / sigma) / pt.sqrt(1 - rho**2)
        pm.Potential("selected", pm.logcdf(pm.Normal.dist(), index))
        pm.Potential("unselected", pm.logcdf(pm.Normal.dist(), -design[~seen] @ gamma))
    return model


def dropout_by_hand(data):
    with pm.Model() as model:
        design, beta, sigma = regression(data)
        gamma = pm.Normal("gamma", 0, 2.5, shape=design.shape[1])
        slope = pm.Normal("slope", 0.5, 0.25)
        y = pm.Normal("y", design @ beta, sigma, observed=data["y"].to_numpy())
        lost = data["y"].isna().to_numpy()
        pm.Bernoulli("lost", logit_p=design @ gamma + slope * y, observed=lost)
    return model


def binary_dropout_by_hand(data):
    """A logistic regression of the observed, with each arm's missing outcomes shifted."""
    seen, arm = data["y"].notna().to_numpy(), data["x"].to_numpy(dtype=int)
    design = np.column_stack([np.ones(len(data)), data[COLUMNS]])
    with pm.Model() as model:
        beta, delta = pm.Normal("beta", 0, 2.5, shape=5), pm.Normal("delta", 0.5, 0.25, shape=2)
        pm.Bernoulli("y", logit_p=design[seen] @ beta, observed=data["y"][seen].to_numpy())
        completed = pt.sigmoid(design @ beta + ~seen * delta[arm])
        pm.Deterministic("effect", completed[arm == 1].mean() - completed[arm == 0].mean())
    return model


def heckman(data, method):
    return bs.Heckman(f"y ~ {TERMS}", data, f"~ {TERMS}", method)


def by_arm(data, family="gaussian"):
    return bs.MissingOutcome(f"y ~ {TERMS}", data, family, by={"x": [0, 1]})


def delta_grid(data):
    return by_arm(data).sweep({"delta_0": DELTAS, "delta_1": DELTAS})


def rho_prior():
    return {"rho": pm.Normal.dist(0.5, 0.15)}


def delta_priors(*names):
    return {name: pm.Normal.dist(0.5, 0.25) for name in names}


CASES = [
    Case(
        "heckman-moments",
        selected,
        partial(heckman, method="moments"),
        rho_prior,
        "x",
        sizes=(1000, 100_000),
        by_hand=heckman_by_hand,
        by_hand_sizes=(1000, 100_000),
        difference="The plain model is the full likelihood, in which the data inform rho; ours "
        "uses estimating equations and leaves rho to its prior.",
    ),
    Case(
        "heckman-likelihood",
        selected,
        partial(heckman, method="likelihood"),
        rho_prior,
        "x",
        sizes=(1000, 100_000),
        by_hand=heckman_by_hand,
        by_hand_sizes=(1000, 100_000),
        difference="The same likelihood. The weak priors of the other parameters differ.",
    ),
    Case(
        "dropout",
        trial,
        lambda data: bs.MissingOutcome(f"y ~ {TERMS}", data),
        partial(delta_priors, "delta"),
        "x",
        sizes=(1000, 100_000),
        by_hand=dropout_by_hand,
        by_hand_sizes=(1000, 10_000),
        difference="The plain model is a selection model that imputes every missing outcome; ours "
        "is the pattern mixture with delta equal to its slope times the residual variance.",
        peers=(
            Peer(
                "mice, 20 imputations, 25 pairs of deltas",
                1000,
                delta_grid,
                partial(seconds_in_r, MICE_SCRIPT),
            ),
        ),
    ),
    Case(
        "dropout-binary",
        binary_trial,
        partial(by_arm, family="binomial"),
        partial(delta_priors, "delta_0", "delta_1"),
        "difference",
        sizes=(200, 100_000),
        by_hand=binary_dropout_by_hand,
        by_hand_sizes=(1000,),
        difference="It does less: no refit to the completed data, no standardising over "
        "covariates, and no sampling error in its averages.",
    ),
]
