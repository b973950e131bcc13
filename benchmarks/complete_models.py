"""NUTS on each complete-data model against fit(), on data for which that model is true.

For every estimand and sensitivity parameter it compares the posterior mean and the 10% and 90%
quantiles. A case passes if each gap is within four Monte Carlo standard errors plus an allowance,
in posterior SDs, for what differs between the two: their weak priors, and the sandwich or moment
estimator in fit() against the likelihood in the complete-data model.
"""

import argparse
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
from scipy.special import expit, ndtr

import bayes_sens as bs
from benchmarks.output import header, number, row

SAME_LIKELIHOOD = 0.1
ESTIMATING_EQUATIONS = 0.35
ROWS = 400


@dataclass(frozen=True)
class Case:
    make: Callable[[np.random.Generator], bs.Problem]
    priors: dict
    allowance: float = SAME_LIKELIHOOD


def respond(rng, family, index):
    if family == "gaussian":
        return rng.normal(index)
    if family == "binomial":
        return 1.0 * (rng.random(len(index)) < expit(index))
    return 1.0 * rng.poisson(np.exp(index))


def missing_outcome(family, rng, **options):
    x = rng.normal(size=ROWS)
    drug = rng.integers(2, size=ROWS)
    time_at_risk = rng.uniform(-0.5, 0.5, ROWS) * (family == "poisson")
    y = respond(rng, family, 0.2 + 0.5 * drug + 0.5 * x + time_at_risk)
    y[rng.random(ROWS) < expit(x - 1.2)] = np.nan
    arms = ["placebo", "drug"]
    data = pd.DataFrame({"y": y, "x": x, "arm": np.take(arms, drug), "time": time_at_risk})
    formula = "y ~ arm" if "completion" in options else "y ~ arm + x"
    return bs.MissingOutcome(formula, data, family, {"arm": arms}, offset="time", **options)


def visits(rng):
    """People leave after a poor visit, and the drug changes how one visit predicts the next."""
    drug = rng.integers(2, size=ROWS)
    data = pd.DataFrame({"arm": np.take(["placebo", "drug"], drug), "x": rng.normal(size=ROWS)})
    last = data["x"]
    gone = np.zeros(ROWS, dtype=bool)
    for name in ("first", "second", "y"):
        gone |= rng.random(ROWS) < expit(0.7 * last - 1.8)
        last = rng.normal(0.3 * drug + (0.9 - 0.2 * drug) * last, 0.7)
        data[name] = np.where(gone, np.nan, last)
    by = {"arm": ["placebo", "drug"]}
    return bs.MissingOutcome("y ~ arm + x", data, by=by, completion="~ arm * (x + first + second)")


def censoring(family, rng, shape=1.0, visits=None, **options):
    x = rng.normal(size=ROWS)
    drug, site = rng.integers(2, size=(2, ROWS))
    risk = np.exp(0.5 * x - 0.4 * drug + 0.5 * site * ("strata" in options))
    entry = rng.uniform(0, 0.3, ROWS) * (rng.random(ROWS) < 0.5) * ("entry" in options)
    life = (entry**shape + rng.exponential(size=ROWS) / risk) ** (1 / shape)
    other = entry + rng.exponential(3 if "competing" in options else 1e9, ROWS)
    leaves = entry + rng.exponential(np.exp(0.7 - 0.3 * x))
    times = np.array([life, other, leaves, rng.uniform(0.7, 2, ROWS)])
    times = times if visits is None else np.ceil(times * visits) / visits
    how = dict(zip(("died", "other", "left"), times.argmin(0) == np.c_[:3], strict=True))
    columns = {"time": times.min(0), "x": x, "site": site, "entry": entry, "n": 1 + site}
    data = pd.DataFrame(columns | how | {"arm": np.take(["placebo", "drug"], drug)})
    formula = options.pop("formula", "time ~ arm + x")
    by = {"arm": ["placebo", "drug"]}
    return bs.Censoring(formula, data, "died", 1, "left", by, family, **options)


def confounder(family, rng):
    x, u, noise = rng.normal(size=(3, ROWS))
    t = 0.4 * x + 0.3 * u + noise
    y = respond(rng, family, 0.4 * t + 0.3 * x + 0.3 * u)
    return bs.HiddenConfounder("y ~ t + x", pd.DataFrame({"y": y, "t": t, "x": x}), "t", family)


def heckman(rng, varying=False, **options):
    x, z, selecting, own = rng.normal(size=(4, ROWS))
    y = 1 + 0.5 * x + np.exp(0.3 * x * varying) * (0.4 * selecting + np.sqrt(1 - 0.4**2) * own)
    y[0.5 + 0.4 * x + 0.8 * z + selecting < 0] = np.nan
    data = pd.DataFrame({"y": y, "x": x, "z": z})
    return bs.Heckman("y ~ x", data, "~ x + z", sd="~ x" if varying else None, **options)


def misread(rng, true):
    return 1 * (rng.random(ROWS) < np.where(true, 0.92, 0.05))


def measurement(kind, family, rng, **options):
    z = rng.normal(size=ROWS)
    x = rng.normal(0.5 * z) if kind == "noise" else 1 * (rng.random(ROWS) < expit(0.5 * z))
    y = respond(rng, family, 0.5 * x + 0.3 * z - 0.2)
    if kind == "noise":
        x = x + rng.normal(0, np.sqrt(1.25 * 0.2 / 0.8), ROWS)
    elif kind == "exposure":
        x = misread(rng, x)
    elif family == "binomial":
        y = misread(rng, y)
    names = ("y", "x") if kind == "outcome" else ("x", None)
    data = pd.DataFrame({"y": y, "x": x, "z": z})
    return bs.MeasurementError("y ~ x + z", data, *names, family, **options)


def meta(biases, rng):
    se = rng.uniform(0.1, 0.4, 200)
    errors = rng.normal(size=200)
    y = rng.normal(0.3, 0.2, 200) + se * errors
    chance = np.ones(200)
    if isinstance(biases[0], bs.meta.Copas):
        chance = ndtr((-0.4 + 0.17 / se + 0.5 * errors) / np.sqrt(0.75))
    elif isinstance(biases[0], bs.meta.StepSelection):
        chance = np.where(y / se > 1.96, 1, 0.5)
    elif isinstance(biases[0], bs.meta.WeightFunction):
        chance = biases[0].weight(y, se) / 3
    data = pd.DataFrame({"y": y, "se": se, "kappa": se**2})[rng.random(200) < chance][:40]
    return bs.MetaAnalysis(data, "y", se="se", biases=biases)


def table(build, rng, **options):
    answers = ["yes", "no", None]
    data = pd.MultiIndex.from_product([answers] * 2, names=["a", "b"]).to_frame(index=False)
    data["n"] = rng.multinomial(1000, [0.36, 0.1, 0.08, 0.08, 0.18, 0.05, 0.05, 0.04, 0.06])
    variables = {"a": ["yes", "no"], "b": ["yes", "no"]}
    return build(data, variables, {"both": {"a": "yes", "b": "yes"}}, "n", **options)


def arms(rng):
    cells = [["placebo", "drug"], ["no", "yes", None]]
    data = pd.MultiIndex.from_product(cells, names=["arm", "cured"]).to_frame(index=False)
    data["n"] = rng.multinomial(600, [0.27, 0.15, 0.08, 0.16, 0.22, 0.12])
    return bs.IncompleteTable(data, {"cured": ["no", "yes"]}, counts="n", by={"arm": cells[0]})


def normal(mean, sd):
    return pm.Normal.dist(mean, sd)


DELTAS = {"delta_placebo": normal(0, 0.3), "delta_drug": normal(-0.5, 0.4)}
ETAS = {"eta_placebo": normal(0, 0.3), "eta_drug": normal(0.7, 0.3)}
CORRELATIONS = {"rho": normal(0.28, 0.1), "rho_outcome": normal(0.2, 0.05)}
RATES = {"sensitivity": pm.Beta.dist(92, 8), "specificity": pm.Beta.dist(95, 5)}
BY_OUTCOME = {f"{k}_{group}": v for k, v in RATES.items() for group in ("controls", "cases")}
RELIABILITY = {"reliability": pm.Beta.dist(80, 20)}
CHANCES = {"p_least_precise": pm.Uniform.dist(0.4, 0.6), "p_most_precise": 0.9}
FAMILIES = ("gaussian", "binomial", "poisson")


def for_each_family(label, make, priors):
    return {
        f"{label}, {family}": Case(partial(make, family), priors, ESTIMATING_EQUATIONS)
        for family in FAMILIES
    }


CASES = {
    **for_each_family("missing outcome", missing_outcome, DELTAS),
    "missing outcome, classical": Case(
        partial(missing_outcome, "gaussian", errors="classical"), DELTAS
    ),
    "missing outcome, completion": Case(
        partial(missing_outcome, "binomial", completion="~ x"), DELTAS, ESTIMATING_EQUATIONS
    ),
    "missing outcome, earlier visits": Case(visits, DELTAS, ESTIMATING_EQUATIONS),
    **{
        f"censoring, {label}": Case(
            partial(censoring, family, **options), ETAS, ESTIMATING_EQUATIONS
        )
        for label, family, options in [
            ("cox", "cox", {"shape": 1.4}),
            ("kaplan-meier", "cox", {"formula": "time ~ 1"}),
            ("tied times and counts", "cox", {"visits": 6, "weights": "n"}),
            (
                "strata, entry and competing",
                "cox",
                {"strata": "site", "entry": "entry", "competing": "other"},
            ),
            ("weibull", "weibull", {"shape": 1.4}),
            ("exponential", "exponential", {}),
            ("piecewise", "piecewise", {}),
        ]
    },
    **for_each_family("confounder", confounder, CORRELATIONS),
    "confounder, published": Case(
        lambda _: bs.HiddenConfounder.from_summary(0.5, 0.1, 200), CORRELATIONS
    ),
    "heckman, likelihood": Case(
        partial(heckman, method="likelihood", errors="classical"), {"rho": normal(0.2, 0.3)}
    ),
    "heckman, moments": Case(heckman, {"rho": normal(0.4, 0.05)}, ESTIMATING_EQUATIONS),
    "heckman, varying sd": Case(
        partial(heckman, varying=True, method="likelihood", errors="classical"),
        {"rho": normal(0.2, 0.3)},
    ),
    **for_each_family("noisy covariate", partial(measurement, "noise"), RELIABILITY),
    **for_each_family("misclassified covariate", partial(measurement, "exposure"), RATES),
    "misclassified covariate, differential": Case(
        partial(measurement, "exposure", "binomial", differential=True),
        BY_OUTCOME,
        ESTIMATING_EQUATIONS,
    ),
    "misclassified outcome": Case(
        partial(measurement, "outcome", "binomial"), RATES, ESTIMATING_EQUATIONS
    ),
    "outcome error": Case(
        partial(measurement, "outcome", "gaussian", errors="classical"), {"gamma": normal(0.1, 0.1)}
    ),
    "outcome error, poisson": Case(
        partial(measurement, "outcome", "poisson", errors="classical"), {"gamma": normal(0.1, 0.1)}
    ),
    "meta, copas": Case(
        partial(meta, [bs.meta.Copas("positive")]),
        CHANCES | {"rho_selection": pm.Uniform.dist(0, 0.8)},
    ),
    "meta, steps": Case(
        partial(meta, [bs.meta.StepSelection("positive")]),
        {"selection_ratio": pm.Uniform.dist(1, 4)},
    ),
    "meta, weight function": Case(
        partial(meta, [bs.meta.WeightFunction(lambda t, x: 2 + np.tanh(t / x))]),
        {"selection_strength": pm.Uniform.dist(0, 1.5)},
    ),
    "meta, confounding and misclassification": Case(
        partial(meta, [bs.meta.Confounding("kappa", 0.5), bs.meta.Misclassification(0.4)]),
        RATES | {"rho": normal(0.01, 0.02), "efficiency": pm.Uniform.dist(0.8, 1)},
    ),
    "table": Case(
        partial(table, bs.IncompleteTable), {"delta_a": normal(0.5, 1), "delta_b": normal(0, 1)}
    ),
    "table, by arm": Case(arms, {f"delta_cured_{k[6:]}": prior for k, prior in DELTAS.items()}),
    "table, BRD7": Case(partial(table, bs.BRDTable, model=7), {}),
    "table, BRD12": Case(
        partial(table, bs.BRDTable), {"alpha_k": normal(0, 1), "beta_k": normal(0, 1)}
    ),
    "local": Case(
        lambda _: bs.LocalMisspecification({"a": 0.4, "b": 1}, [1, 2], [0.6, 1.5], 300),
        {"epsilon": normal(0, 0.1)},
    ),
}


def gaps(first, second):
    """Return the gaps in a mean and two quantiles, and their Monte Carlo errors, in SDs."""
    found = [(first.mean() - second.mean(), np.hypot(az.mcse(first), az.mcse(second)))]
    for p in (0.1, 0.9):
        errors = [az.mcse(x, method="quantile", prob=p) for x in (first, second)]
        found.append((np.quantile(first, p) - np.quantile(second, p), np.hypot(*errors)))
    return np.abs(found).T / first.std()


def compare(problem, priors, draws=1000, chains=4):
    """Return the worst gap, its error and its name, the greatest R-hat, and the divergences."""
    fit = problem.fit(priors, draws=2500, random_seed=1, progressbar=False)
    model = problem.complete_model(priors)
    options = {"cores": 1, "target_accept": 0.9, "compute_convergence_checks": False}
    trace = pm.sample(draws, chains=chains, model=model, random_seed=1, quiet=True, **options)
    results = []
    for name in [*problem.estimands, *problem.parameters]:
        term = problem.estimands[name].term if name in problem.estimands else None
        other = trace["posterior"][name] if term is None else trace["posterior"]["coef"][..., term]
        if np.ptp(other.values) > 0:
            gap, error = gaps(fit.draws(name).values, other.values)
            worst = (gap - 4 * error).argmax()
            results.append((gap[worst], error[worst], name, float(az.rhat(other.values))))
    gap, error, name, _ = max(results, key=lambda result: result[0] - 4 * result[1])
    divergences = int(trace["sample_stats"]["diverging"].sum())
    return gap, error, name, max(result[3] for result in results), divergences


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the cases whose names start with these")
    only = tuple(parser.parse_args().only) or ("",)
    warnings.simplefilter("ignore", RuntimeWarning)
    header("Case", "Worst", "Gap", "MCSE", "Allowance", "R-hat", "Divergences", "CPU s", "Passes")
    for label, case in CASES.items():
        if label.startswith(only):
            start = time.process_time()
            problem = case.make(np.random.default_rng(0))
            gap, error, name, r_hat, divergences = compare(problem, case.priors)
            shown = (f"{gap:.2f}", f"{error:.2f}", case.allowance, f"{r_hat:.2f}", divergences)
            passes = "yes" if gap < 4 * error + case.allowance else "NO"
            row(label, name, *shown, number(time.process_time() - start), passes)


if __name__ == "__main__":
    main()
