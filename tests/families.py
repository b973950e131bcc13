"""A small simulated problem of every kind that reads a data frame."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import pandas as pd
import pytest

import bayes_sens as bs

ARMS, SITES, ANSWERS = ["placebo", "drug"], ["north", "south", "west"], ["yes", "no"]
FORMULA, ROWS = "y ~ t + x + site", 160


def people(binary=False, missing=False):
    rng = np.random.default_rng(0)
    x, z, site = rng.normal(size=ROWS), rng.normal(size=ROWS), rng.choice(SITES, ROWS)
    t = 1 * (x + rng.logistic(size=ROWS) > 0)
    y = 0.7 * t + 0.5 * x + rng.logistic(size=ROWS)
    y = 1.0 * (y > 0) if binary else y
    y[missing & (z + rng.normal(size=ROWS) < -0.8)] = np.nan
    return pd.DataFrame({"y": y, "t": t, "x": x, "z": z, "site": site, "arm": np.take(ARMS, t)})


def patients():
    data, rng = people(), np.random.default_rng(1)
    life, end = np.exp(data.y / 2), np.minimum(rng.exponential(4, ROWS), 3)
    return data.assign(
        y=np.minimum(life, end), died=1 * (life < end), left=(end < life) & (end < 3)
    )


def answers():
    options = [*ANSWERS, None]
    cells = pd.MultiIndex.from_product([options, options], names=["a", "b"]).to_frame(index=False)
    return cells.loc[cells.index.repeat([45, 14, 9, 12, 38, 7, 6, 8, 5])].reset_index(drop=True)


def studies():
    rng = np.random.default_rng(2)
    se = rng.uniform(0.08, 0.4, 14)
    effects = 0.35 + np.hypot(se, 0.2) * rng.normal(size=14)
    return pd.DataFrame({"y": effects, "se": se, "kappa": 20 / se, "exposed": 0.3 + se / 2})


def table(build, data, levels=ANSWERS, weights=None, **options):
    estimands = {"both": {"a": levels[0], "b": levels[0]}}
    return build(data, {"a": levels, "b": levels}, estimands, weights, **options)


def missing_outcome(data, levels=ARMS, formula="y ~ arm + x + site", **options):
    return bs.MissingOutcome(formula, data, by={"arm": levels}, **options)


def censoring(data, levels=ARMS, formula="y ~ arm + x + site", unit=1, **options):
    return bs.Censoring(formula, data, "died", 2 * unit, "left", {"arm": levels}, **options)


def regression(build, names, data, formula=FORMULA, **options):
    return build(formula, data, *names, **options)


def meta(bias, data):
    return bs.MetaAnalysis(data, "y", se="se", biases=bias)


@dataclass
class Family:
    """Data, a way to make their problem, and ranges of its sensitivity parameters."""

    load: Callable[[], pd.DataFrame]
    make: Callable
    ranges: dict[str, tuple[float, float]]
    in_units: list[str] = field(default_factory=list)
    """The columns and sensitivity parameters in the outcome's units."""

    @cached_property
    def problem(self):
        return self.make(self.load())

    @property
    def levels(self):
        """The levels that the user lists, if any."""
        return ANSWERS if self.load is answers else ARMS if "drug" in str(self.ranges) else []

    @property
    def at(self):
        """A departure from the assumption."""
        return {name: 0.3 * low + 0.7 * high for name, (low, high) in self.ranges.items()}

    def result(self, problem, at=None):
        """The estimates, errors and limits of the estimands that no recoding changes."""
        table = problem.estimate(self.at if at is None else at).iloc[:, :4]
        return table[~table.index.str.match("Intercept|site|arm")].to_numpy(dtype=float)

    @cached_property
    def expected(self):
        return self.result(self.problem)

    def assert_same(self, found, expected=None):
        """Compare to within a thousandth of a standard error."""
        expected = self.expected if expected is None else expected
        assert np.isfinite(expected).all()
        np.testing.assert_allclose((found - expected) / expected[:, 1:2], 0, atol=1e-3)


def on(families):
    """Run a test on each of some families."""
    return pytest.mark.parametrize("family", families.values(), ids=families.keys())


def per_arm(name):
    return {f"{name}_placebo": (-1, 0.5), f"{name}_drug": (-0.5, 1)}


RATES = {"sensitivity": (0.85, 1), "specificity": (0.9, 1)}
CORRELATIONS = {"rho": (-0.2, 0.4), "rho_outcome": (-0.1, 0.3)}
KINDS = {
    "confounder": (bs.HiddenConfounder, ["t"], CORRELATIONS),
    "outcome error": (bs.MeasurementError, ["y", "t"], {"gamma": (-0.1, 0.2)}),
    "reliability": (bs.MeasurementError, ["x"], {"reliability": (0.75, 1)}),
    "misclassified": (bs.MeasurementError, ["t"], RATES),
}
TABLES = {
    "table": Family(
        answers, partial(table, bs.IncompleteTable), {"delta_a": (-1, 2), "delta_b": (-2, 1)}
    ),
    "brd": Family(
        answers, partial(table, bs.BRDTable), {"alpha_k": (-0.4, 0.4), "beta_k": (-2, 1)}
    ),
}
COMPLETE = {
    f"{kind}, {family}": Family(
        partial(people, family == "binomial"),
        partial(regression, build, names, family=family),
        ranges,
        ["y", "gamma"] * (family == "gaussian"),
    )
    for kind, (build, names, ranges) in KINDS.items()
    for family in ("gaussian", "binomial")
}
INCOMPLETE = {
    f"missing outcome, {family}": Family(
        partial(people, family == "binomial", missing=True),
        partial(missing_outcome, family=family),
        per_arm("delta"),
        ["y", *per_arm("delta")] * (family == "gaussian"),
    )
    for family in ("gaussian", "binomial")
} | {
    f"heckman, {method}": Family(
        partial(people, missing=True),
        partial(regression, bs.Heckman, ["~ x + z"], method=method),
        {"rho": (-0.4, 0.6)},
        ["y"],
    )
    for method in ("moments", "likelihood")
}
SURVIVAL = {
    f"censoring, {family}": Family(patients, partial(censoring, family=family), per_arm("eta"))
    for family in ("cox", "exponential", "weibull", "piecewise")
}
META = {
    name: Family(studies, partial(meta, bias), ranges, ["y", "se"] * (name != "misclassification"))
    for name, bias, ranges in [
        (
            "copas",
            bs.meta.Copas("positive"),
            {"p_least_precise": (0.4, 0.8), "p_most_precise": (0.85, 0.95)},
        ),
        ("steps", bs.meta.StepSelection("positive"), {"selection_ratio": (1, 5)}),
        (
            "weight function",
            bs.meta.WeightFunction(lambda t, x: 2 + np.tanh(t / x)),
            {"selection_strength": (0, 1.5)},
        ),
        (
            "confounding",
            bs.meta.Confounding("kappa", 1.0),
            {"rho": (-0.2, 0.3), "efficiency": (0.7, 0.95)},
        ),
        ("misclassification", bs.meta.Misclassification("exposed"), RATES),
    ]
}
REGRESSIONS = COMPLETE | INCOMPLETE | SURVIVAL
FAMILIES = TABLES | REGRESSIONS | META
