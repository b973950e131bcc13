"""Calibrate benchmark cases, and print a Markdown row for each case and sample size.

Three coverages in a cell are with the truth at the low end of its range, inside it, and at the
high end. The ranges are the priors' central 95% intervals.

With --exact, every identified variable is drawn from a prior too, which makes the ranks of a
correct posterior uniform in a sample of any size.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
import pymc as pm

import bayes_sens as bs
from bayes_sens._estimation.blocks import Noise, standard_errors
from benchmarks.output import header, row
from benchmarks.run import discover

METHODS = ("uncertainty", "uncertainty_pointwise", "robust_posterior", "posterior")


def calibrated(case, problem, priors, ranges, rows, options):
    result = bs.calibrate(
        problem,
        priors,
        ranges,
        estimand=case.estimand,
        rows=rows,
        replications=options.replications,
        draws=options.draws,
        n_jobs=options.jobs,
        random_seed=1,
        progressbar=False,
    )
    for note in result.coverage.attrs["notes"]:
        print(f"{case.name}: {note}", file=sys.stderr)
    return result


def proper_priors(problem, rows):
    """Give the identified variables priors about as wide as a sample of this size's errors."""
    priors = {}
    for block in (block for block in problem._family.blocks if not isinstance(block, Noise)):
        errors = standard_errors(block.solve(problem._family.nulls(1)).root[0])
        for name, se in block.unpack(errors * np.sqrt(problem._family.rows / rows)).items():
            estimate = problem._family.fitted[name]
            priors[name] = pm.Normal.dist(estimate, se)
            if name == "observed_probability":
                priors[name] = pm.Dirichlet.dist(1 + 10 * estimate)
    return priors


def exact_study(case, rows, options):
    problem = case.problem(case.data(case.sizes[0], 1))
    stated = problem._prior_set(case.priors()).quantiles(np.array([0.5]))
    priors = case.priors() | proper_priors(problem, rows)
    result = calibrated(case, problem, priors, stated, rows, options)
    coverage = result.coverage.xs("posterior", level="method")["coverage"].droplevel([0, 1])
    p_values = result.uniformity()["p_value"].droplevel(0)
    shares = (f"{100 * share:.1f}" for share in (coverage[case.estimand], coverage.min()))
    tests = (f"{p:.3f}" for p in (p_values[case.estimand], p_values.min()))
    row(case.name, f"{rows:,}", *shares, *tests, len(coverage))


def study(case, rows, options):
    problem = case.problem(case.data(case.sizes[0], 1))
    result = calibrated(case, problem, case.priors(), None, rows, options)
    table = result.coverage.reset_index()
    own = table[table["estimand"] == case.estimand]
    cells = [
        " ".join(f"{100 * share:.1f}" for share in own.loc[own["method"] == method, "coverage"])
        for method in METHODS
    ]
    p_value = result.uniformity().loc[(rows, case.estimand), "p_value"]
    worst = table.loc[table["coverage"].idxmin()]
    lowest = f"{100 * worst['coverage']:.1f} ({worst['estimand']}, {worst['method']})"
    row(case.name, f"{rows:,}", *cells, f"{p_value:.2f}", lowest, str(table["replications"].min()))


def main():
    cases = {case.name: case for _, case in discover()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="+", choices=cases)
    parser.add_argument("--rows", nargs="+", type=int, default=[50, 500, 5000])
    parser.add_argument("--replications", type=int, default=1000)
    parser.add_argument("--draws", type=int, default=400)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--exact", action="store_true", help="draw every variable from a prior")
    options = parser.parse_args()
    if options.exact:
        header("Case", "Rows", "posterior", "Lowest", "Rank test p", "Lowest p", "Estimands")
    else:
        header("Case", "Rows", *METHODS, "Rank test p", "Lowest of any estimand", "Fewest counted")
    for name in options.case:
        for rows in options.rows:
            (exact_study if options.exact else study)(cases[name], rows, options)


if __name__ == "__main__":
    main()
