"""Percent coverage of the 95% posterior interval in sparse tables.

Each replication draws a new population, so no figure rests on one lucky table: half are uniform
over all tables, and half have uneven margins. Each answer is missing completely at random with
chance 15%, every delta is zero, and each estimand is fitted alone.
"""

import argparse
import sys
import warnings
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import pandas as pd

import bayes_sens as bs
from bayes_sens._families.tables.estimands import read_estimands
from benchmarks.output import header, row

ESTIMANDS = {
    "margin": lambda p: p[0].sum(),
    "joint": lambda p: p[0, 0].sum(),
    "risk": lambda p: p[0, 0].sum() / p[0].sum(),
    "difference": lambda p: p[0, 0].sum() / p[0].sum() - p[1, 0].sum() / p[1].sum(),
    "odds_ratio": lambda p: p[0, 0].sum() * p[1, 1].sum() / (p[0, 1].sum() * p[1, 0].sum()),
}


def population(shape, rng):
    if rng.random() < 0.5:
        return rng.dirichlet(np.ones(np.prod(shape)))
    margins = sum(np.ix_(*(rng.normal(size=size) for size in shape)))
    weights = np.exp(margins + rng.normal(0, 0.5, shape)).ravel()
    return weights / weights.sum()


def coverage(shape, people, replications):
    rng = np.random.default_rng(1)
    variables = {axis: list(range(size)) for axis, size in enumerate(shape)}
    summaries = read_estimands(ESTIMANDS, variables)
    hits = np.zeros(len(summaries))
    for _ in range(replications):
        truth = population(shape, rng)
        answers = np.transpose(np.unravel_index(rng.choice(len(truth), people, p=truth), shape))
        data = pd.DataFrame(answers).mask(rng.random(answers.shape) < 0.15)
        for i, (name, summary) in enumerate(summaries.items()):
            problem = bs.IncompleteTable(data, variables, {name: summary})
            nulls = dict.fromkeys(problem.parameters, 0)
            draws = problem.fit(nulls, 199, 1, "direct", rng, progressbar=False).draws(name)
            lower, upper = np.quantile(draws, [0.025, 0.975], method="weibull")
            hits[i] += lower <= summary(truth) <= upper
    return hits / replications


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="+", help="such as 2x3")
    parser.add_argument("--people", type=int, default=50)
    parser.add_argument("--replications", type=int, default=1000)
    options = parser.parse_args()
    warnings.simplefilter("ignore", bs.SamplingWarning)  # The chains are short on purpose.
    header("Table", *ESTIMANDS)
    for text in options.shape:
        shape = tuple(map(int, text.split("x")))
        shares = coverage(shape, options.people, options.replications)
        row(" × ".join(map(str, shape)), *(f"{100 * share:.1f}" for share in shares))


if __name__ == "__main__":
    main()
