"""What OwnModel costs, as a multiple of one pm.sample of the same model.

Where the likelihood does not involve the parameter, the work is the bounds, a 400-point sweep and
a tipping point; the target is under one. Where it does, it is a 25-point sweep; the target is at
most three. Both include building the problem, compiling and all sampling. Each side runs once to
fill PyTensor's cache, and its time is the median of three more runs, in CPU seconds.
"""

import argparse
import sys
import time
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import pymc as pm
from scipy.special import expit

import bayes_sens as bs
from benchmarks.output import header, number, row


def survey(rng):
    mean = pm.Normal("mean", 0, 10)
    pm.Normal("y", mean, pm.HalfNormal("sigma", 5), observed=rng.normal(1, 2, 300))
    missing = pm.Beta("missing", 1, 1)
    pm.Binomial("nonrespondents", 400, missing, observed=100)
    pm.Deterministic("effect", mean + missing * pm.Normal("delta", 0, 1))


def imputed(rng):
    x = rng.normal(size=500)
    y = np.where(rng.random(500) < expit(x - 1), np.nan, rng.normal(0.3 + x))
    coef = pm.Normal("coef", 0, 5, shape=2)
    mean = coef[0] + coef[1] * x + pm.Normal("delta", 0, 1) * np.isnan(y)
    pm.Deterministic("effect", pm.Normal("y", mean, pm.HalfNormal("sigma", 5), observed=y).mean())


def standardised(rng):
    x = np.column_stack([np.ones(2000), rng.normal(size=(2000, 4))])
    y = rng.random(2000) < expit(x @ [0.3, 0.5, -0.5, 0.2, 0])
    seen = rng.random(2000) < 0.7
    index = x @ pm.Normal("coef", 0, 2, shape=5)
    pm.Bernoulli("y", logit_p=index[seen], observed=y[seen])
    risks = pm.math.sigmoid(index + pm.Normal("delta", 0, 1) * ~seen)
    pm.Deterministic("effect", risks.mean() - 0.5)


def clinics(rng, in_likelihood=False):
    clinic = rng.integers(30, size=900)
    drug = rng.integers(2, size=900)
    y = rng.normal(0.4 * drug + rng.normal(0, 0.5, 30)[clinic])
    delta = pm.Normal("delta", 0, 1)
    coef = pm.Normal("coef", 0, 5, shape=2)
    own = pm.HalfNormal("tau", 1) * pm.Normal("z", shape=30)
    mean = coef[0] + coef[1] * drug + own[clinic]
    if in_likelihood:
        mean = mean + delta * drug * (clinic < 10)  # These clinics were not blinded.
    pm.Normal("y", mean, pm.HalfNormal("sigma", 5), observed=y)
    pm.Deterministic("effect", coef[1] + (0 if in_likelihood else 0.25 * delta))


def unblinded(rng):
    clinics(rng, in_likelihood=True)


def misclassified(rng):
    treated = rng.integers(2, size=1000)
    recorded = rng.random(1000) < 0.85 * expit(0.8 * treated - 1)
    risk = pm.math.sigmoid(pm.Normal("base", 0, 2) + pm.Normal("effect", 0, 2) * treated)
    pm.Bernoulli("recorded", (1 - pm.Beta("delta", 6, 34)) * risk, observed=recorded)


def selected(rng):
    y = rng.normal(0.3, 1, 300)
    missing = rng.random(300) < expit(0.5 * y - 1)
    mean = pm.Normal("effect", 0, 5)
    y = pm.Normal("y", mean, pm.HalfNormal("sigma", 5), observed=np.where(missing, np.nan, y))
    log_odds = pm.Normal("base", 0, 2) + pm.Normal("delta", 0, 0.5) * y
    pm.Bernoulli("missing", logit_p=log_odds, observed=missing)


CASES = {
    "survey mean": (survey, (-2, 2), False),
    "regression, 500 rows, imputed by PyMC": (imputed, (-2, 2), False),
    "logistic, averaged over 2,000 rows": (standardised, (-2, 2), False),
    "30 clinics, 900 rows": (clinics, (-2, 2), False),
    "misclassified outcome, 1,000 rows": (misclassified, (0, 0.3), True),
    "selection model, 300 rows": (selected, (-1, 1), True),
    "30 clinics, some unblinded": (unblinded, (-2, 2), True),
}


def analyse(model, span, in_likelihood, idata=None):
    problem = bs.OwnModel(model, {"delta": 0.0}, ["effect"])
    if idata is not None:
        problem.fit(idata=idata)
    problem.sweep({"delta": np.linspace(*span, 25 if in_likelihood else 400)})
    if not in_likelihood:
        problem.bounds({"delta": span})
        problem.tipping_point("effect", "delta")


def seconds(function, *arguments, **options):
    times = []
    for _ in range(4):
        start = time.process_time()
        function(*arguments, **options)
        times.append(time.process_time() - start)
    return np.median(times[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the cases whose names start with these")
    parser.add_argument("--chains", type=int, default=4, help="of pm.sample")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    header("Model", "In the likelihood", "pm.sample, s", "OwnModel, s", "Ratio", "Given idata")
    for label, (declare, span, in_likelihood) in CASES.items():
        if label.startswith(tuple(options.only) or ""):
            with pm.Model() as model:
                declare(np.random.default_rng(0))
            settings = {"chains": options.chains, "cores": 1, "random_seed": 1, "quiet": True}
            theirs = seconds(pm.sample, model=model, **settings)
            ours = seconds(analyse, model, span, in_likelihood)
            times = (number(theirs), number(ours), f"{ours / theirs:.2f}")
            given = ""
            if not in_likelihood:
                idata = pm.sample(model=model, **settings)
                given = f"{seconds(analyse, model, span, False, idata) / theirs:.2f}"
            row(label, "yes" if in_likelihood else "no", *times, given)


if __name__ == "__main__":
    main()
