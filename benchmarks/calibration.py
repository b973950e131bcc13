"""Calibrate benchmark cases, and print a Markdown row for each case and sample size.

Three coverages in a cell are with the truth at the low end of its range, inside it, and at the
high end. The ranges are the priors' central 95% intervals.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import bayes_sens as bs
from benchmarks.output import header, row
from benchmarks.run import discover

METHODS = ("uncertainty", "uncertainty_pointwise", "robust_posterior", "posterior")


def study(case, rows, options):
    problem = case.problem(case.data(case.sizes[0], 1))
    result = bs.calibrate(
        problem,
        case.priors(),
        estimand=case.estimand,
        rows=rows,
        replications=options.replications,
        draws=options.draws,
        n_jobs=options.jobs,
        random_seed=1,
        progressbar=False,
    )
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
    for note in result.coverage.attrs["notes"]:
        print(f"{case.name}: {note}", file=sys.stderr)


def main():
    cases = {case.name: case for _, case in discover()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="+", choices=cases)
    parser.add_argument("--rows", nargs="+", type=int, default=[50, 500, 5000])
    parser.add_argument("--replications", type=int, default=1000)
    parser.add_argument("--draws", type=int, default=400)
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    header("Case", "Rows", *METHODS, "Rank test p", "Lowest of any estimand", "Fewest counted")
    for name in options.case:
        for rows in options.rows:
            study(cases[name], rows, options)


if __name__ == "__main__":
    main()
