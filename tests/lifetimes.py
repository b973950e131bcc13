"""Real and simulated follow-up for the tests of `Censoring`."""

import numpy as np
import pandas as pd
import pymc as pm

import bayes_sens as bs

ARMS = {"arm": ["men", "women"]}
PRIORS = {"eta_men": pm.Normal.dist(0.3, 0.5), "eta_women": pm.Normal.dist(0, 1)}
SHIFTS = {"eta_men": 0.7, "eta_women": -0.4}


def lung():
    data = bs.datasets.lung()
    row = data.index.to_numpy()
    return data.assign(
        died=data.status == 2,
        arm=np.where(data.sex == 1, "men", "women"),
        months=np.ceil(data.time / 30.4375),
        entry=np.floor(data.time * (row % 4) / 8),
        site=row % 19,
        region=row % 19 % 3,
        w=1 + row % 5,
        three=row % 3,
        other=(data.status == 2) & (row % 3 == 0),
        own=(data.status == 2) & (row % 3 > 0),
    )


def build(data=None, formula="time ~ age + arm", **options):
    options = {"event": "died", "horizon": 365, "by": ARMS} | options
    return bs.Censoring(formula, lung() if data is None else data, **options)


def results(problem, at=SHIFTS):
    return problem.estimate(at)[["estimate", "se", "lower", "upper"]].to_numpy()


def trial(count, seed, shape=1.4, eta=(0.0, 0.0)):
    """Weibull lifetimes whose hazard changes at dropout, in a study that ends from 0.7 to 2."""
    rng = np.random.default_rng(seed)
    x, treated = rng.normal(size=count), rng.integers(2, size=count)
    leaves, ends = rng.exponential(np.exp(0.4 - 0.3 * x)), rng.uniform(0.7, 2, count)
    risk, factor = np.exp(0.5 * x - 0.4 * treated), np.exp(np.take(eta, treated) * (leaves < ends))
    life = (rng.exponential(size=count) / risk) ** (1 / shape)
    afresh = (leaves**shape + rng.exponential(size=count) / (risk * factor)) ** (1 / shape)
    life = np.where((life > leaves) & (leaves < ends), afresh, life)
    time = np.minimum.reduce([life, leaves, ends])
    columns = {"time": time, "died": time == life, "left": time == leaves, "life": life, "x": x}
    return pd.DataFrame(columns | {"arm": np.take(["a", "b"], treated)})


def analyse(data, family="cox", formula="time ~ x + arm", **options):
    return bs.Censoring(formula, data, "died", 1, "left", {"arm": ["a", "b"]}, family, **options)


def complete_data_values(data):
    terms = {"survival": data.life > 1, "rmst": data.life.clip(upper=1), "rate": data.life}
    values = {}
    for name, term in terms.items():
        arms = term.groupby(data.arm).mean()
        means = {name: term.mean(), f"{name}[a]": arms["a"], f"{name}[b]": arms["b"]}
        values |= {k: 1 / v for k, v in means.items()} if name == "rate" else means
        values[f"{name}_difference"] = arms["b"] - arms["a"]
    return pd.Series(values)
