"""Check Copas and step selection on every usable data set of R's metadat.

    python benchmarks/metadat.py [name ...]

It needs Rscript, with metadat and metafor. It prints each failure, and then exits with 1.
"""

import re
import subprocess
import sys
import warnings
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pymc as pm

import bayes_sens as bs

SLACK = 0.01  # For the searches, as a share of the width of the usual interval or of the bounds.
STAND_IN = 1e3  # No real limit lies this many times the spread of the studies from their mean.
POINTS = 12  # Random values of each parameter, in every combination.
LIMITS = ["lower", "upper"]
NESTED = [
    ("ignorance", "uncertainty_pointwise"),
    ("uncertainty_pointwise", "uncertainty"),
    ("ignorance_over_prior", "ignorance"),
    ("ignorance_over_prior", "uncertainty_over_prior"),
    ("uncertainty_over_prior", "uncertainty"),
    ("ignorable", "uncertainty"),
]


def chances(least, most):
    return {"p_least_precise": least, "p_most_precise": most}


# Ever wider ranges, and one prior written in two ways.
MODELS = {
    bs.meta.Copas: (
        [
            chances((0.5, 0.7), (0.85, 0.95)),
            chances((0.3, 0.8), (0.8, 0.99)),
            chances((0.1, 0.95), (0.5, 1)),
            chances((0, 1), (0, 1)),
        ],
        chances(pm.Beta.dist(6, 6), pm.Uniform.dist(0.8, 0.99)),
        chances(pm.Beta.dist(mu=0.5, nu=12), pm.Truncated.dist(pm.Uniform.dist(0, 1), 0.8, 0.99)),
    ),
    bs.meta.StepSelection: (
        [{"selection_ratio": span} for span in [(2, 3), (1.5, 5), (1, 30), (1, np.inf)]],
        {"selection_ratio": pm.TruncatedNormal.dist(2, 2, lower=1)},
        {"selection_ratio": pm.Normal.dist(2, 2)},
    ),
}


def data_sets():
    """Return each data set's effects and variances. Several effects a study count as studies."""
    with TemporaryDirectory() as folder:
        subprocess.run(["Rscript", Path(__file__).with_suffix(".R"), folder], check=True)
        return {path.stem: pd.read_csv(path) for path in sorted(Path(folder).glob("*.csv"))}


def ends(table, method):
    return table.loc[("effect", method), LIMITS].to_numpy(dtype=float)


def outside(inner, outer, unit):
    """Describe how an interval sticks out of another, if it does."""
    width = outer[1] - outer[0]
    slack = SLACK * max(unit, width if np.isfinite(width) else 0)
    if not (inner[0] >= outer[0] - slack and inner[1] <= outer[1] + slack):
        yield f"{np.round(inner, 4)} is not within {np.round(outer, 4)}"


def widening(tables, unit):
    for i, narrow in enumerate(tables):
        for wide in tables[i + 1 :]:
            for method in ("ignorance", "uncertainty"):
                for text in outside(ends(narrow, method), ends(wide, method), unit):
                    yield f"ranges {i}, {method}: {text}"


def holding(problem, all_ranges, tables, unit):
    rng = np.random.default_rng(0)
    for i, (ranges, table) in enumerate(zip(all_ranges, tables, strict=True)):
        grid = {k: rng.uniform(low, min(high, 1e3), POINTS) for k, (low, high) in ranges.items()}
        swept = problem.sweep(grid)
        if not (swept["estimate"].isnull() == swept[LIMITS].to_dataarray().isnull()).all():
            yield f"ranges {i}: an estimate has no limit"
        for method, (low, high) in {"ignorance": ["estimate"] * 2, "uncertainty": LIMITS}.items():
            found = np.array([swept[low].min(), swept[high].max()])
            for text in outside(found, ends(table, method), unit):
                yield f"ranges {i}, {method}: {text}"


def nesting(problem, fit, unit):
    table = fit.compare()
    for inner, outer in NESTED:
        for text in outside(ends(table, inner), ends(table, outer), unit):
            yield f"{inner} in {outer}: {text}"
    null = np.repeat(problem.estimate()["estimate"].to_numpy(), 2)
    for text in outside(null, ends(problem.bounds(), "ignorance"), 0):
        yield f"the null in ignorance: {text}"
    for threshold in np.quantile(fit.draws("effect"), [0.05, 0.5, 0.95]):
        posterior, *limits = fit.probability("effect", above=threshold)
        for text in outside([posterior, posterior], limits, 1):
            yield f"the probability in its limits: {text}"


def real_limits(tables, data):
    spread = np.sqrt(data["yi"].var() + data["vi"].mean())
    for i, table in enumerate(tables):
        limits = table[LIMITS].to_numpy()
        far = np.abs(limits - data["yi"].mean()) > STAND_IN * spread
        if (wrong := np.isnan(limits) | (far & np.isfinite(limits))).any():
            yield f"table {i} has {limits[wrong]}"


def printed(fit):
    """Compare the numbers in the sentences on the usual analysis, the bounds and the posterior."""
    rows = fit.compare().loc["effect"]
    bounded = np.isfinite(rows.loc["ignorance", LIMITS].to_numpy(dtype=float))
    both = [*rows.loc["ignorance", LIMITS], *rows.loc["uncertainty", LIMITS]]
    expected = {
        r"usual analysis puts .*? at (.*?\.) ": list(rows.loc["ignorable"]),
        r"the estimate (?:runs|is at|stays|has no)(.*?\.)(?: |\n)": both,
        r"posterior (?:mean|median) is (.*?\.)(?: |\n)": list(rows.loc["posterior"]),
    }
    for pattern, values in expected.items():
        if not (sentence := re.search(pattern, fit.explain())):
            yield f"no sentence matches {pattern!r}"
            continue
        text = sentence[1].replace("−", "-").replace("95%", "")
        numbers = re.findall(r"-?\d[\d,]*(?:\.(\d+))?(?:e([-+]?\d+))?", text)
        written = re.finditer(r"-?\d[\d,]*(?:\.\d+)?(?:e[-+]?\d+)?", text)
        if not numbers and (values is not both or bounded.any()):
            yield f"{text!r} has no number"
        for (decimals, exponent), number in zip(numbers, written, strict=True):
            digits = number[0].replace(",", "")
            zeros = 0 if decimals or exponent else len(digits) - len(digits.rstrip("0"))
            half = 0.5001 * 10.0 ** (int(exponent or 0) - len(decimals) + zeros * (digits != "0"))
            if not (np.abs(np.subtract(values, float(digits))) <= half).any():
                yield f"{number[0]} in {text!r} is none of {np.round(values, 5)}"


def same_results(fit, other, unit):
    """Compare two fits, to within Monte Carlo error."""
    table, second = fit.compare(), other.compare()
    error = np.hypot(
        *(f.diagnose().loc["effect", ["mcse_lower", "mcse_upper"]] for f in (fit, other))
    )
    for method in table.loc["effect"].index:
        one, two = ends(table, method), ends(second, method)
        slack = 4.5 * error.to_numpy(dtype=float) if method == "posterior" else 2 * SLACK * unit
        if not np.isclose(one, two, rtol=0, atol=slack).all():
            yield f"{method}: {one.round(4)} against {two.round(4)}"


def failures(data, bias):
    """Yield the name of each check that fails, and how."""
    all_ranges, priors, rewritten = MODELS[type(bias)]
    problem = bs.MetaAnalysis(data, "yi", variance="vi", biases=[bias])
    tables = [problem.bounds(ranges) for ranges in all_ranges]
    unit = np.ptp(ends(tables[0], "ignorable"))
    with warnings.catch_warnings(action="ignore", category=bs.SamplingWarning):
        fit, other = (
            problem.fit(p, sampler="direct", random_seed=1, progressbar=False)
            for p in (priors, rewritten)
        )
    checks = {
        "wider ranges": widening(tables, unit),
        "bounds hold estimates": holding(problem, all_ranges, tables, unit),
        "rows nest": nesting(problem, fit, unit),
        "real limits": real_limits([*tables, fit.compare()], data),
        "explain": printed(fit),
        "equal priors": same_results(fit, other, unit),
    }
    for name, found in checks.items():
        yield from ((name, text) for text in found)


def main(names):
    chosen = {name: data for name, data in data_sets().items() if name in names or not names}
    biases = [model(favours) for model in MODELS for favours in ("positive", "negative")]
    counts = Counter()
    for name, data in chosen.items():
        for bias in biases:
            found = list(failures(data, bias))
            counts.update({check for check, _ in found})
            for check, text in found:
                print(f"{name}, {type(bias).__name__}, {bias.favours}: {check}: {text}", flush=True)
    print(f"{len(chosen)} data sets, {len(chosen) * len(biases)} analyses. Failed: {dict(counts)}")
    return int(bool(counts))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
