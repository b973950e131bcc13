"""Empty cells, few events and small samples in tables."""

from functools import cache

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import optimize, stats
from surveys import ESTIMANDS, PLEBISCITE, TWO, brd, conditional, incomplete, odds_ratio

import bayes_sens as bs
from bayes_sens._families.tables.estimands import read_estimands

# Read once, since differentiating a function takes far longer than fitting a table.
FUNCTIONS = read_estimands(
    {
        "theta": ESTIMANDS["theta"],
        "risk": conditional,
        "difference": lambda p: conditional(p) - conditional(p[::-1]),
        "risk_ratio": lambda p: conditional(p) / conditional(p[::-1]),
        "odds_ratio": odds_ratio,
        "log_odds_ratio": lambda p: np.log(odds_ratio(p)),
    },
    TWO,
)
CONTRASTS = {name: FUNCTIONS[name] for name in ("difference", "risk_ratio", "odds_ratio")}
UNREACHABLE = [[12, 0, 0], [7, 9, 0], [3, 0, 0]]  # No nonrespondent could be in the empty cell.
REACHABLE = [[30, 0, 6], [10, 20, 0], [5, 0, 0]]
MAKERS = {
    "any": lambda counts: incomplete(counts, FUNCTIONS),
    "unrestricted": lambda counts: brd(counts, 12, FUNCTIONS, sensitivity=["alpha_j", "beta_k"]),
    "restricted": lambda counts: brd(counts, 12, FUNCTIONS),
    "identified": lambda counts: brd(counts, 2, FUNCTIONS),
}


@pytest.mark.parametrize("counts", [UNREACHABLE, REACHABLE])
@pytest.mark.parametrize("kind", MAKERS)
def test_a_ratio_over_an_empty_cell_is_infinite_with_a_finite_lower_limit(kind, counts):
    problem = MAKERS[kind](counts)
    found = problem.estimate()
    for name in ("odds_ratio", "log_odds_ratio"):
        assert found.loc[name, ["estimate", "se", "upper"]].tolist() == [np.inf] * 3
    lower = found.loc["odds_ratio", "lower"]
    assert 1 < lower < 30
    assert found.loc["log_odds_ratio", "lower"] == pytest.approx(np.log(lower), rel=1e-3)
    assert found.loc["risk", ["estimate", "upper"]].tolist() == [1, 1]
    assert problem.estimate(interval="wald").loc["odds_ratio", "upper"] == np.inf


def test_a_ratio_that_no_delta_makes_finite():
    problem = incomplete(UNREACHABLE, FUNCTIONS)
    assert problem.estimate().loc["odds_ratio", "lower"] == pytest.approx(1.5, abs=0.05)
    fit = problem.fit({"delta_attendance": pm.Normal.dist()}, random_seed=1)
    rows = fit.compare().loc["odds_ratio"]
    assert rows.loc["ignorance", ["lower", "upper"]].tolist() == [np.inf, np.inf]
    assert rows.loc["uncertainty", "lower"] < 1.5 < rows.loc["posterior", "lower"]
    assert rows[["lower", "upper"]].notna().all(axis=None)
    assert np.isfinite(problem.fit({"delta_attendance": np.inf}).draws("odds_ratio")).all()
    with pytest.raises(bs.InputError, match=r"empty cell.*bounds"):
        problem.local()


@pytest.mark.parametrize(
    ("kind", "name"), [("any", "delta_independence"), ("unrestricted", "beta_k")]
)
def test_only_an_infinite_parameter_fills_an_empty_cell(kind, name):
    problem = MAKERS[kind]([[30, 0, 6], [10, 20, 0], [0, 0, 0]])
    swept = problem.sweep({name: [-np.inf, 0, 15, 30, 45, np.inf]})["estimate"]
    assert swept.sel(estimand="odds_ratio").values == pytest.approx([np.inf] * 5 + [10])
    assert swept.sel(estimand="theta").values == pytest.approx([36 / 66] * 5 + [30 / 66], 1e-5)
    assert float(problem.predicted({name: 40})[:, 0, 1].sum()) == 0


def test_zero_over_zero_is_unbounded_and_said_to_be():
    found = incomplete([[0, 20, 3], [0, 30, 4], [0, 0, 0]], FUNCTIONS).estimate()
    assert found.loc["risk_ratio", ["lower", "upper"]].tolist() == [0, np.inf]
    assert "risk_ratio 0/0" in repr(found)


def test_a_removable_singularity_is_removed():
    entropy = {"entropy": lambda p: -(p * np.log(p)).sum()}
    found = incomplete([[10, 0, 0], [20, 10, 0], [0, 0, 0]], entropy).estimate().loc["entropy"]
    assert found["lower"] < found["estimate"] == pytest.approx(stats.entropy([1, 2, 1]))


def test_the_number_line_marks_infinite_ends():
    ax = bs.plot.number_line(incomplete(REACHABLE, FUNCTIONS), "odds_ratio")
    arrows = [line.get_xdata()[0] for line in ax.lines if line.get_marker() == ">"]
    assert len(arrows) == len(ax.get_yticks())
    assert max(arrows) < 100


def assert_within(inner, outer):
    """Compare ends to the precision of the search for bounds."""
    close = np.isclose(inner, outer, rtol=2e-3, atol=2e-4)
    assert ((outer[:, 0] <= inner[:, 0]) | close[:, 0]).all()
    assert ((outer[:, 1] >= inner[:, 1]) | close[:, 1]).all()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("kind", [*MAKERS, "arms"])
def test_bounds_nest_hold_estimates_and_have_no_stand_ins(kind, seed):
    rng = np.random.default_rng([seed, len(kind)])
    counts = rng.integers(1, 15, (3, 3)) * (rng.random((3, 3)) < 0.65)
    counts[[0, 1], [0, 1]] += [1, kind == "restricted"]
    if kind == "arms":
        counts[1, 2] += 1
        data = pd.DataFrame({"arm": list("aaabbb"), "y": [0, 1, None] * 2, "n": counts[:2].ravel()})
        problem = bs.IncompleteTable(data, {"y": [0, 1]}, counts="n", by={"arm": ["a", "b"]})
    else:
        problem = MAKERS[kind](counts)
    cuts = {
        name: np.sort(np.clip(rng.uniform(-4, 4, 5), *parameter.range))
        for name, parameter in problem.parameters.items()
    }
    estimate = problem.estimate({name: own[2] for name, own in cuts.items()})
    ranges = [{name: (own[i], own[-1 - i]) for name, own in cuts.items()} for i in (1, 0)]
    bounds = [problem.bounds(own) for own in (*ranges, {})]
    for table in (estimate, *bounds):
        limits = table[["lower", "upper"]].to_numpy()
        assert (limits[:, 0] <= limits[:, 1]).all()
        numbers = table[["estimate", "lower", "upper"]].to_numpy()
        assert np.abs(numbers[np.isfinite(numbers)]).max() < 1e7
    for method, columns in [("ignorance", ["estimate"] * 2), ("uncertainty", ["lower", "upper"])]:
        inner = estimate[columns].to_numpy()
        for table in bounds:
            outer = table.xs(method, level="method")[["lower", "upper"]].to_numpy()
            assert_within(inner, outer)
            inner = outer


def test_part_of_a_restricted_range_gives_no_wider_bounds_than_all_of_it():
    problem = brd(PLEBISCITE, 11)
    part, whole = (
        problem.bounds(own)[["lower", "upper"]] for own in ({"alpha_k": (-0.98, 1.93)}, {})
    )
    assert_within(*(table.xs("uncertainty", level="method").to_numpy() for table in (part, whole)))


@cache
def contrasts(x1, n1, x0, n0):
    found = incomplete([[x1, n1 - x1, 5], [x0, n0 - x0, 5], [0, 0, 0]], CONTRASTS).estimate()
    return found[["lower", "upper"]].to_numpy()


@pytest.mark.parametrize(
    ("n", "p1", "p0"), [(50, 0.85, 0.95), (100, 0.96, 0.995), (100, 0.01, 0.05)]
)
def test_each_limit_of_a_contrast_keeps_its_level_by_exact_enumeration(n, p1, p0):
    truth = np.array([p1 - p0, p1 / p0, p1 * (1 - p0) / (p0 * (1 - p1))])
    chances = np.outer(*(stats.binom.pmf(range(n + 1), n, p) for p in (p1, p0)))
    counted = chances > 2e-5
    missed = np.full((2, 3), chances[~counted].sum())
    for x1, x0 in np.argwhere(counted):
        lower, upper = contrasts(x1, n, x0, n).T
        missed += chances[x1, x0] * ~np.array([lower <= truth, upper >= truth])
    # Counts are discrete, so no interval short of an exact one stays under 2.5% everywhere.
    assert missed[:, 0].max() < 0.025
    assert missed.max() < 0.035
    assert missed.sum(0).max() < 0.05


@pytest.mark.parametrize("counts", [(56, 70, 48, 80), (285, 300, 290, 300), (12, 400, 30, 150)])
def test_a_difference_has_nearly_mees_score_limits(counts):
    x1, n1, x0, n0 = counts

    def statistic(d):
        def loss(p):
            return -stats.binom.logpmf([x1, x0], [n1, n0], [p + d, p]).sum()

        p = optimize.minimize_scalar(loss, bounds=(max(0, -d), min(1, 1 - d))).x
        variance = (p + d) * (1 - p - d) / n1 + p * (1 - p) / n0
        return (x1 / n1 - x0 / n0 - d) ** 2 / variance - stats.chi2.ppf(0.95, 1)

    score = [optimize.brentq(statistic, x1 / n1 - x0 / n0, end) for end in (-0.6, 0.6)]
    assert contrasts(*counts)[0] == pytest.approx(score, abs=0.025 * np.ptp(score))


def test_the_default_prior_is_jeffreys_on_the_table_that_the_estimand_needs():
    counts = np.random.default_rng(0).poisson(0.6, (2, 2, 10))
    data = pd.DataFrame(list(np.ndindex(counts.shape))).assign(n=counts.ravel())
    variables = {0: [0, 1], 1: [0, 1], 2: range(10)}
    for estimand, successes, failures in [
        ({0: 0, 1: 0}, counts[0, 0].sum(), counts.sum() - counts[0, 0].sum()),
        (lambda p: p[0, 0].sum() / p[0].sum(), counts[0, 0].sum(), counts[0, 1].sum()),
    ]:
        fit = bs.IncompleteTable(data, variables, {"p": estimand}, "n").fit(random_seed=1)
        # In the first, the floor of one person in all lifts the failures' half to three quarters.
        exact = stats.beta(successes + 0.5, failures + (0.5 if callable(estimand) else 0.75))
        assert stats.kstest(fit.draws("p").values.ravel(), exact.cdf).pvalue > 0.001


def test_the_posterior_covers_a_rare_risk_among_50_people():
    rng = np.random.default_rng(0)
    patterns = np.outer([0.85, 0.15], [0.85, 0.15])
    complete = np.array([[0.05, 0.45], [0.2, 0.3]])
    seen = np.block([[complete, complete.sum(1)[:, None]], [complete.sum(0), 1]])
    seen *= patterns[np.ix_([0, 0, 1], [0, 0, 1])]
    hits = []
    for counts in rng.multinomial(50, seen.ravel(), 400):
        problem = incomplete(counts, {"risk": FUNCTIONS["risk"]})
        fit = problem.fit(dict.fromkeys(problem.parameters, 0), 600, 1, "direct", rng)
        lower, upper = np.quantile(fit.draws("risk"), [0.025, 0.975])
        hits.append(lower < 0.1 < upper)
    assert np.mean(hits) >= 0.93
