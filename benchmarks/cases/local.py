"""Local misspecification of a regression with missing outcomes, fitted in PyMC."""

import time
import warnings
from functools import cache

import numpy as np
import pymc as pm

import bayes_sens as bs
from benchmarks.case import Case, Peer


def regression(size, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=size)
    y = 1 + 0.5 * x + rng.normal(size=size)
    return x, np.where(rng.random(size) < 0.6, y, np.nan)


def from_informations(data):
    x, y = data
    design, seen = np.column_stack([np.ones(len(x)), x]), ~np.isnan(y)
    beta, squares = np.linalg.lstsq(design[seen], y[seen])[:2]
    scale = len(x) * squares[0] / (seen.sum() - 2)
    informations = (rows.T @ rows / scale for rows in (design, design[seen]))
    return bs.LocalMisspecification({"base": beta[0], "effect": beta[1]}, *informations, len(x))


@cache
def fitted(size, seed):
    """Return a user's model, its posterior, its size and the seconds that sampling took."""
    x, y = regression(size, seed)
    with warnings.catch_warnings(), pm.Model() as model:
        warnings.simplefilter("ignore", pm.exceptions.ImputationWarning)
        mean = pm.Normal("base", 0, 10) + pm.Normal("effect", 0, 10) * x
        pm.Normal("y", mean, pm.HalfNormal("sigma", 5), observed=y)
    start, names = time.process_time(), [variable.name for variable in model.free_RVs]
    idata = pm.sample(model=model, chains=4, random_seed=seed, var_names=names, quiet=True)
    return model, idata, size, time.process_time() - start


def from_pymc(data):
    model, idata, size, _ = data
    return bs.LocalMisspecification.from_pymc(model, idata, ["base", "effect", "sigma"], size)


def by_hand(data):
    """The observed cases, with the slope shifted in the worst-case direction."""
    x, y = data
    seen = ~np.isnan(y)
    with pm.Model() as model:
        sigma = pm.HalfNormal("sigma", 5)
        bias = pm.Normal("epsilon", 0, 0.05) * sigma * np.sqrt(1 / seen.mean() - 1) / x.std()
        mean = pm.Normal("base", 0, 10) + (pm.Normal("effect", 0, 10) + bias) * x[seen]
        pm.Normal("y", mean, sigma, observed=y[seen])
    return model


def priors():
    return {"epsilon": pm.Normal.dist(0, 0.05)}


CASES = [
    Case(
        "local",
        regression,
        from_informations,
        priors,
        "effect",
        sizes=(300, 1_000_000),
        by_hand=by_hand,
        by_hand_sizes=(300,),
        difference="It fits the rows; ours takes their estimates as normal.",
    ),
    Case(
        "local, from PyMC",
        fitted,
        from_pymc,
        priors,
        "effect",
        sizes=(300, 30_000),
        peers=tuple(
            Peer("the user's own pm.sample", size, from_pymc, lambda data: data[-1])
            for size in (300, 30_000)
        ),
    ),
]
