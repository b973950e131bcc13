"""Coverage on data that break the working model. The simulators use none of the library's code.

uv run python benchmarks/off_model.py [--replications 1000] [NAME ...]
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy import special

import bayes_sens as bs

ARMS = {"a": [0, 1]}


@dataclass(frozen=True)
class Scenario:
    problem: Callable  # From a generator.
    estimand: str
    truth: float
    at: dict


def hide(rng, y, chance):
    return np.where(rng.random(len(y)) < chance, np.nan, y)


def unequal_arms(rng, delta=0.0, **options):
    a = 1 * (np.arange(400) < 100)
    missing = rng.random(400) < 0.25
    y = a + rng.normal(size=400) * (1 + a) + delta * a * (missing - 0.25)
    return bs.MissingOutcome(
        "y ~ a", pd.DataFrame({"y": np.where(missing, np.nan, y), "a": a}), by=ARMS, **options
    )


def confounded(rng, n, treated, rho, unequal=0.0):
    a = 1.0 * (rng.random(n) < treated)
    u = rho * (a - treated) / (treated * (1 - treated)) ** 0.5 + (1 - rho**2) ** 0.5 * rng.normal(
        size=n
    )
    y = a + rho / (1 - rho**2) * u + rng.normal(size=n) * (1 + unequal * a)
    return bs.HiddenConfounder("y ~ a", pd.DataFrame({"y": y, "a": a}), "a")


def logistic_confounder(rng, n, strength, base):
    a, x = rng.integers(2, size=(2, n))
    u = 0.3 * (2 * a - 1) + 0.91**0.5 * rng.normal(size=n)
    pull = 0.64 / (1 - 0.64**2) ** 0.5 * np.pi / (3 * 0.91) ** 0.5
    y = 1 * (base + strength * x + a + pull * u > rng.logistic(size=n))
    return bs.HiddenConfounder("y ~ a + x", pd.DataFrame({"y": y, "a": a, "x": x}), "a", "binomial")


def skewed_covariate(rng, reliability, unequal=0.0, family="gaussian", n=1000):
    x = (rng.lognormal(size=n) - np.e**0.5) / ((np.e - 1) * np.e) ** 0.5
    w = x + rng.normal(size=n) * (1 / reliability - 1) ** 0.5
    y = (
        x + rng.normal(size=n) * (1 + unequal * x)
        if family == "gaussian"
        else 1 * (x > rng.logistic(size=n))
    )
    return bs.MeasurementError("y ~ w", pd.DataFrame({"w": w, "y": y}), "w", family=family)


def tight_regression(rng):
    x = rng.normal(size=100)
    data = pd.DataFrame({"w": x + 0.3 * rng.normal(size=100), "y": x + 0.05 * rng.normal(size=100)})
    return bs.MeasurementError("y ~ w", data, "w")


def slopes_by_arm(rng):
    a = np.arange(600) % 2
    x = rng.normal(size=600)
    y = hide(rng, a * (0.5 + 0.6 * x) + 0.5 * x + rng.normal(size=600), special.expit(1.2 * x - 1))
    data = pd.DataFrame({"y": y, "a": a, "x": x})
    return bs.MissingOutcome("y ~ a + x", data, by=ARMS, completion="~ a * x")


def earlier_visit(rng):
    a = np.arange(200) % 2
    base = rng.normal(size=200)
    early = 0.7 * a + 0.5 * base + rng.normal(size=200)
    y = hide(
        rng, 0.3 * a + early + 0.2 * base + 0.6 * rng.normal(size=200), special.expit(early - 1.3)
    )
    data = pd.DataFrame({"y": y, "a": a, "base": base, "early": early})
    return bs.MissingOutcome("y ~ a + base", data, by=ARMS, completion="~ early")


def visits_with_dropout(rng, n=200):
    data = pd.DataFrame({"a": np.arange(n) % 2, "x": rng.normal(size=n)})
    score = data.x
    staying = np.ones(n, dtype=bool)
    for name, effect in [("first", 0.5), ("second", 0.3), ("y", 0.44)]:
        staying &= rng.random(n) < special.expit(2 - (0.4 + data.a) * score)
        score = 0.8 * score + effect * data.a + (rng.exponential(size=n) - 1) * (1 - 0.4 * data.a)
        data[name] = score.where(staying)
    return bs.MissingOutcome("y ~ a + x", data, by=ARMS, completion="~ first + second")


def selected(rng, n, growth, method="moments"):
    x, z, s, o = rng.normal(size=(4, n))
    y = 1 + x + np.exp(growth * x) * (0.5 * s + 0.75**0.5 * o)
    data = pd.DataFrame({"y": np.where(0.3 + 0.8 * x + 0.8 * z + s > 0, y, np.nan), "x": x, "z": z})
    return bs.Heckman("y ~ x", data, "~ x + z", method, sd="~ x" if growth else None)


def overdispersed(rng):
    a = np.arange(300) % 2
    time = rng.uniform(0.5, 2, 300)
    missing = rng.random(300) < 0.25
    y = rng.poisson(time * rng.gamma(0.7, 1 / 0.7, 300) * np.exp(0.5 - 0.4 * a + 0.7 * a * missing))
    data = pd.DataFrame({"y": np.where(missing, np.nan, y), "a": a, "time": np.log(time)})
    return bs.MissingOutcome("y ~ a", data, "poisson", by=ARMS, offset="time")


def rare_events(rng):
    a = np.arange(200) % 2
    y = hide(rng, 1.0 * (rng.random(200) < 0.02 + 0.05 * a), 0.15)
    return bs.MissingOutcome("y ~ a", pd.DataFrame({"y": y, "a": a}), "binomial", by=ARMS)


def far_covariate(rng, errors):
    x = np.append(9999, rng.normal(size=299))
    y = 1.0 * (0.5 * x > rng.logistic(size=300))
    y[-30:] = np.nan
    return bs.MissingOutcome("y ~ x", pd.DataFrame({"y": y, "x": x}), "binomial", errors=errors)


def few_clusters(rng):
    cluster = np.repeat(np.arange(10), [10, 80, 20, 40, 15, 60, 25, 10, 30, 50])
    a = 1 * (cluster < 3)
    y = hide(rng, a + 0.6 * rng.normal(size=10)[cluster] + rng.normal(size=len(a)), 0.2)
    return bs.MissingOutcome(
        "y ~ a", pd.DataFrame({"y": y, "a": a, "c": cluster}), by=ARMS, cluster="c"
    )


def survey(rng):
    psu = np.repeat(np.arange(40), 25)
    x = rng.normal(size=1000) + 0.5 * rng.normal(size=40)[psu]
    y = 1.0 * (rng.random(1000) < special.expit(x + 0.5 * rng.normal(size=40)[psu]))
    data = pd.DataFrame({"y": hide(rng, y, 0.2), "x": x, "psu": psu, "stratum": psu // 4})
    data["w"] = rng.lognormal(sigma=0.7, size=1000)
    return bs.MissingOutcome(
        "y ~ x", data, "binomial", design=bs.SurveyDesign("w", "stratum", "psu")
    )


def misrecorded(rng, variable, n=1500):
    x = rng.exponential(size=n)
    data = pd.DataFrame({"x": x, "a": 1 * (rng.random(n) < special.expit(x - 1.5))})
    data["y"] = 1 * (rng.random(n) < special.expit(0.7 * data.a + 0.4 * x - 1.2))
    data[variable] = 1 * (rng.random(n) < np.where(data[variable], 0.85, 0.05))
    return bs.MeasurementError("y ~ a + x", data, variable, family="binomial")


NULL = {"delta_0": 0.0, "delta_1": 0.0}
RATES = {"sensitivity": 0.85, "specificity": 0.95}
LATENT = {"rho": 0.3, "rho_outcome": 0.64}


def both(rho):
    return {"rho": rho, "rho_outcome": rho}


SCENARIOS = {
    "unequal arms and variances": Scenario(unequal_arms, "difference", 1, NULL),
    "the same, delta 2": Scenario(
        lambda r: unequal_arms(r, 2.0), "difference", 1, NULL | {"delta_1": 2.0}
    ),
    "confounder, unequal variances": Scenario(
        lambda r: confounded(r, 500, 0.1, 0, 1), "effect", 1, both(0.0)
    ),
    "confounder, 3% treated": Scenario(
        lambda r: confounded(r, 1000, 0.03, 0.6), "effect", 1, both(0.6)
    ),
    "logistic confounder, strong covariate": Scenario(
        lambda r: logistic_confounder(r, 20_000, 4, -6), "effect", 1, LATENT
    ),
    "logistic confounder, 50 rows": Scenario(
        lambda r: logistic_confounder(r, 50, 1, -1), "effect", 1, LATENT
    ),
    "log-normal covariate, reliability 0.7": Scenario(
        lambda r: skewed_covariate(r, 0.7), "w", 1, {"reliability": 0.7}
    ),
    "log-normal covariate, reliability 0.5": Scenario(
        lambda r: skewed_covariate(r, 0.5), "w", 1, {"reliability": 0.5}
    ),
    "and heteroscedastic, reliability 0.9": Scenario(
        lambda r: skewed_covariate(r, 0.9, 0.5), "w", 1, {"reliability": 0.9}
    ),
    "and logistic, reliability 0.7": Scenario(
        lambda r: skewed_covariate(r, 0.7, family="binomial"), "w", 1, {"reliability": 0.7}
    ),
    "reliability near its limit": Scenario(tight_regression, "w", 1, {"reliability": 1 / 1.09}),
    "slopes differ by arm, with completion": Scenario(slopes_by_arm, "difference", 0.5, NULL),
    "an earlier visit, in completion": Scenario(earlier_visit, "difference", 1, NULL),
    "skewed visits with dropout": Scenario(visits_with_dropout, "difference", 1, NULL),
    "Heckman, varying SD, with sd": Scenario(
        lambda r: selected(r, 1000, 0.4), "x", 1, {"rho": 0.5}
    ),
    "Heckman likelihood, 50 rows": Scenario(
        lambda r: selected(r, 50, 0, "likelihood"), "x", 1, {"rho": 0.5}
    ),
    "overdispersed counts": Scenario(
        overdispersed,
        "rate_ratio",
        np.exp(-0.4) * (0.75 + 0.25 * np.exp(0.7)),
        NULL | {"delta_1": 0.7},
    ),
    "risks of 2% and 7%": Scenario(rare_events, "difference", 0.05, NULL),
    "one covariate of 9999": Scenario(
        lambda r: far_covariate(r, "robust"), "x", 0.5, {"delta": 0.0}
    ),
    "the same, classical errors": Scenario(
        lambda r: far_covariate(r, "classical"), "x", 0.5, {"delta": 0.0}
    ),
    "3 of 10 unequal clusters treated": Scenario(few_clusters, "difference", 1, NULL),
    "a survey's proportion": Scenario(survey, "mean", 0.5, {"delta": 0.0}),
    "misclassified exposure": Scenario(lambda r: misrecorded(r, "a"), "a", 0.7, RATES),
    "misclassified outcome": Scenario(lambda r: misrecorded(r, "y"), "a", 0.7, RATES),
}


def replicate(scenario, seed):
    """Return the error in standard errors, and whether the interval and the posterior cover."""
    try:
        problem = scenario.problem(np.random.default_rng(seed))
        row = problem.estimate(scenario.at).loc[scenario.estimand]
        fit = problem.fit(scenario.at, 500, 2, "direct", seed, progressbar=False)
    except bs.InputError:
        return [np.nan] * 3
    lower, upper = np.quantile(fit.draws(scenario.estimand), [0.025, 0.975])
    truth = scenario.truth
    return [
        (row.estimate - truth) / row.se,
        row.lower <= truth <= row.upper,
        lower <= truth <= upper,
    ]


def coverage(scenario, replications, workers=1):
    runs = Parallel(workers)(delayed(replicate)(scenario, seed) for seed in range(replications))
    table = pd.DataFrame(runs, columns=["error", "interval", "posterior"], dtype=float)
    return table.agg({"error": "median", "interval": "mean", "posterior": "mean"}).to_dict() | {
        "refused": table.error.isna().mean()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the scenarios' names")
    parser.add_argument("--replications", type=int, default=1000)
    parser.add_argument("--workers", type=int, default=-1)
    options = parser.parse_args()
    print("| Data | Median error, in SEs | Interval | Posterior | Refused |\n|---|---|---|---|---|")
    for name, scenario in SCENARIOS.items():
        if not options.names or any(part in name for part in options.names):
            found = coverage(scenario, options.replications, options.workers)
            shares = " | ".join(f"{found[k]:.1%}" for k in ("interval", "posterior", "refused"))
            print(f"| {name} | {found['error']:.2f} | {shares} |", flush=True)
