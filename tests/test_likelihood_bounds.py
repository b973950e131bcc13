"""Bounds and probabilities where the likelihood depends on the sensitivity parameters."""

from functools import cache
from itertools import pairwise

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from families import FAMILIES, on
from scipy import optimize, special, stats

import bayes_sens as bs
from bayes_sens.meta import Copas, StepSelection

# From R's metadat: baskerville2012, aloe2013, and the log odds ratios of egger2001.
FACILITATION = pd.DataFrame(
    {
        "yi": np.r_[
            [1.01, 0.82, 0.59, 0.44, 0.84, 0.73, 1.12, 0.04, 0.24, 0.32, 1.04, 1.31],
            [0.59, 0.66, 0.62, 0.47, 1.08, 0.98, 0.26, 0.39, 0.6, 0.94, 0.11],
        ],
        "se": np.r_[
            [0.52, 0.46, 0.23, 0.18, 0.29, 0.29, 0.36, 0.37, 0.15, 0.4, 0.32, 0.57],
            [0.29, 0.19, 0.31, 0.27, 0.32, 0.32, 0.18, 0.18, 0.31, 0.53, 0.27],
        ],
    }
)
SUPERVISION = pd.DataFrame(
    {"yi": [0.301, 0.382, 0.316, -0.04, 0.074], "se": [0.0623, 0.0571, 0.0737, 0.0525, 0.0638]}
)
MAGNESIUM = pd.DataFrame(
    {
        "yi": np.r_[
            [-0.83, -1.056, -1.278, -0.043, 0.223, -2.408, -1.281, -1.192],
            [-0.696, -2.208, -2.038, -0.85, -0.793, -0.299, -1.571, 0.058],
        ],
        "se": np.r_[
            [1.247, 0.414, 0.808, 1.43, 0.489, 1.072, 1.194, 1.661],
            [0.536, 1.11, 0.781, 0.618, 0.626, 0.147, 0.574, 0.032],
        ],
    }
)
LIMITS = ["lower", "upper"]


def analysis(data, bias):
    return bs.MetaAnalysis(data, "yi", se="se", biases=bias)


def chances(least, most):
    return {"p_least_precise": least, "p_most_precise": most}


def ends(table, method, estimand="effect"):
    return table.loc[(estimand, method), LIMITS].to_numpy(dtype=float)


def assert_within(inner, outer, slack=1e-3):
    assert outer[0] - slack <= inner[0] <= inner[-1] <= outer[1] + slack


def grid_limits(loglik, means, critical):
    """Return the ends of the means whose profile, over a grid, is within reach of the peak."""
    profile = np.array([loglik(mean).max() for mean in means])
    kept = means[profile > profile.max() - critical**2 / 2]
    return kept[[0, -1]]


def usual_critical_value(problem):
    usual = problem.estimate().iloc[0]
    return (usual["upper"] - usual["estimate"]) / usual["se"]


@pytest.mark.parametrize("least", [0.3, 0.674, 0.675])
def test_copas_limits_are_those_of_a_grid_profile(least):
    y, s = FACILITATION.to_numpy().T
    u = np.interp(1 / s, [1 / s.max(), 1 / s.min()], special.ndtri([least, 0.86]))
    mills = stats.norm.pdf(u) / stats.norm.cdf(u)
    rho = 0.9999 * np.sin(np.linspace(-np.pi / 2, np.pi / 2, 41))[:, None, None]
    within = s**2 / (1 - rho**2 * mills * (u + mills))
    sd = np.sqrt(within + np.linspace(0, 0.3, 16)[:, None] ** 2)
    r = rho * np.sqrt(within) / sd

    def loglik(mean):
        z = (y - mean) / sd
        return (special.log_ndtr((u + r * z) / np.sqrt(1 - r**2)) - z**2 / 2 - np.log(sd)).sum(-1)

    problem = analysis(FACILITATION, Copas("positive"))
    expected = grid_limits(loglik, np.arange(0.1, 0.7, 0.002), usual_critical_value(problem))
    found = problem.estimate(chances(least, 0.86))[LIMITS].to_numpy()[0]
    np.testing.assert_allclose(found, expected, atol=0.004)
    assert_within(found, ends(problem.bounds(chances((0.3, 0.8), (0.8, 0.99))), "uncertainty"))


@pytest.mark.parametrize("ratio", [2, 20])
def test_step_limits_are_those_of_a_grid_profile(ratio):
    y, s = FACILITATION.to_numpy().T
    sd, cut = np.hypot(s, np.linspace(0, 0.5, 101)[:, None]), stats.norm.isf(0.025) * s

    def loglik(mean):
        chance = 1 + (ratio - 1) * special.ndtr((mean - cut) / sd)
        return (-(((y - mean) / sd) ** 2) / 2 - np.log(sd * chance)).sum(-1)

    problem = analysis(FACILITATION, StepSelection("positive"))
    expected = grid_limits(loglik, np.arange(-0.3, 0.7, 0.001), usual_critical_value(problem))
    found = problem.estimate({"selection_ratio": ratio})[LIMITS].to_numpy()[0]
    np.testing.assert_allclose(found, expected, atol=0.002)


@pytest.mark.parametrize(
    ("bias", "widening"),
    [
        (Copas("negative"), [chances((0.5, 0.7), 0.9), chances((0.3, 0.8), (0.8, 1)), {}]),
        (Copas("negative"), [{"rho_selection": span} for span in [-0.5, (-0.5, 0), (-0.5, 0.9)]]),
        (StepSelection("negative"), [{"selection_ratio": (1, top)} for top in (1.1, 30, np.inf)]),
        (
            StepSelection("negative", [0.025, 0.5]),
            [{"selection_ratio_1": span} for span in [30, (10, 30), (1, 30)]],
        ),
    ],
)
def test_wider_ranges_give_wider_bounds(bias, widening):
    problem = analysis(MAGNESIUM, bias)
    tables = [problem.bounds(ranges) for ranges in widening]
    for narrow, wide in pairwise(tables):
        for method in ("ignorance", "uncertainty"):
            assert_within(ends(narrow, method), ends(wide, method), 0.005)


def test_a_given_correlation_has_no_bound_as_the_chances_vanish():
    ranges = chances((0, 1), (0, 1)) | {"rho_selection": (0, 0.5)}
    lower, upper = ends(analysis(FACILITATION, Copas("positive")).bounds(ranges), "ignorance")
    assert lower == -np.inf
    assert upper == pytest.approx(0.56, abs=0.01)


def test_the_rows_nest_on_the_magnesium_trials():
    priors = chances(pm.Uniform.dist(0.3, 0.8), pm.Uniform.dist(0.8, 0.99))
    table = analysis(MAGNESIUM, Copas("negative")).fit(priors, random_seed=1).compare()
    for method in ("ignorable", "posterior"):
        assert_within([table.loc[("effect", method), "estimate"]], ends(table, "ignorance"))
    assert_within(ends(table, "ignorance_over_prior"), ends(table, "ignorance"))
    assert_within(ends(table, "uncertainty_over_prior"), ends(table, "uncertainty"))


def test_default_bounds_say_how_many_unpublished_studies_they_suppose():
    problem = analysis(FACILITATION, StepSelection("positive"))
    table = problem.bounds()

    def at(ratio):
        return problem.estimate({"selection_ratio": ratio}).iloc[0]

    ratio = optimize.brentq(lambda x: at(x)["estimate"] - ends(table, "ignorance")[0], 1.01, 100)
    assert f": {at(ratio)['unpublished']:.0f} at the lower end of ignorance; 0 at" in repr(table)
    assert "over a million" in repr(analysis(SUPERVISION, Copas("positive")).bounds())
    assert "suppose" not in repr(problem.bounds({"selection_ratio": (1, 5)}))


def test_default_bounds_reach_the_null_and_the_end_of_the_likelihood_ratio_interval():
    rng = np.random.default_rng(0)
    x, z, selecting, own = rng.normal(size=(4, 1500))
    y = np.where(x + z + selecting > 0, x + 0.7 * selecting + 0.7 * own, np.nan)
    data = pd.DataFrame({"y": y, "x": x, "z": z})
    problem = bs.Heckman("y ~ x", data, "~ x + z", method="likelihood")
    grid = problem.sweep({"rho": np.linspace(-0.5, 0.99, 597)}).sel(estimand="x")
    at_null = problem.estimate().loc["x"]
    assert grid["loglik"].max() - at_null["loglik"] > 10
    kept = grid["estimate"][grid["loglik"] >= at_null["loglik"]]
    found = ends(problem.bounds(), "ignorance", "x")
    np.testing.assert_allclose(found, [at_null["estimate"], kept.max()], atol=2e-3)


def test_default_bounds_follow_the_edge_of_a_likelihood_ratio_region():
    problem = bs.MetaAnalysis(
        bs.datasets.hackshaw1998(), "yi", "vi", biases=StepSelection("positive", [0.025, 0.5])
    )
    grid = problem.sweep(dict.fromkeys(problem.parameters, np.geomspace(1, 15, 50)))
    kept = grid.where(grid["loglik"] >= grid["loglik"].max() - stats.chi2(2).isf(0.05) / 2)
    table = problem.bounds()
    for method, column in (("ignorance", "estimate"), ("uncertainty", "lower")):
        assert -1e-3 < kept[column].min() - ends(table, method)[0] < 0.02


@cache
def step_fit(low, high):
    prior = pm.Uniform.dist(low, high) if low < high else low
    problem = analysis(FACILITATION, StepSelection("positive"))
    return problem.fit({"selection_ratio": prior}, random_seed=1)


def test_bounds_in_a_fit_cover_a_prior_that_the_data_reject():
    fits = {"mild": step_fit(1, 3), "severe": step_fit(20, 60)}
    alone = fits["mild"].problem.bounds()
    severe = fits["severe"].compare()
    assert ends(severe, "ignorance_over_prior")[0] < ends(alone, "ignorance")[0] - 0.1
    for table in (severe, bs.compare(fits)):
        for method in ("ignorance", "uncertainty"):
            expected = [ends(severe, f"{method}_over_prior")[0], ends(alone, method)[1]]
            np.testing.assert_allclose(ends(table, method), expected)
        assert "to cover the priors" in repr(table)
    assert fits["mild"].compare().loc[alone.index].equals(alone)


def test_fits_of_other_selection_models_are_still_told_apart():
    other = analysis(FACILITATION, StepSelection("negative")).fit({"selection_ratio": 2})
    with pytest.raises(bs.InputError, match="different problems"):
        bs.compare({"one": step_fit(1, 3), "other": other})


def test_a_probability_s_limit_is_near_the_posterior_under_the_most_extreme_prior():
    upper = step_fit(1, 3).probability("effect", above=0.5)["upper"]
    assert upper == pytest.approx(float((step_fit(1, 1).draws("effect") > 0.5).mean()), abs=0.04)


@on(
    {name: FAMILIES[name] for name in ("reliability, binomial", "misclassified, gaussian", "steps")}
)
def test_a_probability_lies_within_its_limits_when_the_prior_is_an_extreme_one(family):
    problem = family.problem
    fit = problem.fit({k: p.null for k, p in problem.parameters.items()}, 250, random_seed=1)
    for name in problem.estimands:
        for threshold in np.quantile(fit.draws(name), [0.03, 0.5, 0.97]) - 1e-9:
            posterior, lower, upper = fit.probability(name, above=threshold)
            assert lower <= posterior <= upper
