"""What holds in every family, whatever the order, labels, units and ranges."""

from itertools import pairwise

import numpy as np
import pymc as pm
import pytest
from contract import assert_same_posterior
from families import (
    ANSWERS,
    ARMS,
    COMPLETE,
    FAMILIES,
    INCOMPLETE,
    META,
    SITES,
    SURVIVAL,
    TABLES,
    on,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import bayes_sens as bs

FEW = settings(max_examples=4)
SEEDS = st.integers(0, 10_000)
NESTED = [
    ("ignorance", "worst_case"),
    ("ignorance", "uncertainty_pointwise"),
    ("uncertainty_pointwise", "uncertainty"),
    ("ignorable", "working_model"),
    ("working_model", "double_variance"),
]


@on(FAMILIES)
@FEW
@given(SEEDS)
def test_row_order_and_labels_do_not_matter(family, seed):
    data, old = family.load().sample(frac=1, random_state=seed), [*ANSWERS, *ARMS, *SITES]
    new = dict(
        zip(old, np.random.default_rng(seed).permutation(list("ABCDEFG")).tolist(), strict=True)
    )
    options = {"levels": [new[level] for level in family.levels]} if family.levels else {}
    problem = family.make(data.replace(new), **options)
    at = dict(zip(problem.parameters, family.at.values(), strict=False)) if options else family.at
    family.assert_same(family.result(problem, at))


def in_unit(family, unit):
    """Return the problem and a departure, with the outcome multiplied by a number."""
    data = family.load()
    data[data.columns.intersection(family.in_units)] *= unit
    at = {name: value * unit ** (name in family.in_units) for name, value in family.at.items()}
    return family.make(data), at


@on({name: family for name, family in FAMILIES.items() if family.in_units})
@FEW
@given(st.sampled_from([1e6, 1e-6, 37.0, 1e-3]))
def test_results_scale_with_the_outcome(family, unit):
    family.assert_same(family.result(*in_unit(family, unit)) / unit)


@on({name: family for name, family in FAMILIES.items() if family.in_units and name not in COMPLETE})
def test_the_posterior_scales_with_the_outcome(family):
    draws = []
    for unit in (1, 1e6):
        problem, at = in_unit(family, unit)
        fit = problem.fit(at, sampler="direct", random_seed=1)
        draws.append(fit.draws("mean" if "mean" in problem.estimands else "effect") / unit)
    assert_same_posterior(*draws, "the mean")


@on(SURVIVAL)
@FEW
@given(st.sampled_from([1e6, 1e-6, 365.25, 1e-3]))
def test_times_scale_and_chances_do_not(family, unit):
    data = family.load()
    found = family.make(data.assign(y=unit * data.y), unit=unit).estimate(family.at).iloc[:, :4]
    found.loc[found.index.str.startswith("rmst")] /= unit
    found.loc[found.index.str.startswith("rate")] *= unit
    np.testing.assert_allclose(found, family.problem.estimate(family.at).iloc[:, :4], atol=1e-6)


@on(COMPLETE | INCOMPLETE | SURVIVAL)
@FEW
@given(st.sampled_from([(1e6, 1), (0, 1e6), (0, 1e-6), (-2000, -3)]))
def test_a_covariate_s_origin_and_unit_change_only_its_coefficient(family, change):
    data, (shift, unit) = family.load(), change
    found = family.make(data.assign(x=shift + unit * data.x)).estimate(family.at)
    expected = family.problem.estimate(family.at)
    found, expected = (t.drop(["Intercept", "x"], errors="ignore") for t in (found, expected))
    family.assert_same(*(t.iloc[:, :4].to_numpy(float) for t in (found, expected)))


@on(TABLES | COMPLETE | INCOMPLETE | SURVIVAL)
@FEW
@given(SEEDS)
def test_counts_stand_for_rows(family, seed):
    data = family.load()
    counts = np.random.default_rng(seed).integers(4, size=len(data))
    rows = family.make(data.loc[data.index.repeat(counts)])
    counted = family.make(data.assign(n=counts), weights="n")
    family.assert_same(family.result(counted), family.result(rows))


@pytest.mark.parametrize(
    ("bias", "name"), [(bs.meta.Copas, "copas"), (bs.meta.StepSelection, "steps")]
)
def test_negated_effects_give_the_mirrored_result(bias, name):
    family = META[name]
    data = family.load()
    problem = bs.MetaAnalysis(data.assign(y=-data.y), "y", se="se", biases=bias("negative"))
    family.assert_same(family.result(problem)[:, [0, 1, 3, 2]] * [-1, 1, -1, -1])


def assert_nested_and_unbeaten(problem, ranges, interval):
    bounds = problem.bounds(ranges, interval=interval)[["lower", "upper"]]
    points = 21 if len(ranges) == 1 else 9
    axes = {name: np.linspace(*span, points) for name, span in ranges.items()}
    grid = problem.sweep(axes, interval=interval)
    for name in problem.estimands:
        rows, swept = bounds.loc[name], grid.sel(estimand=name)
        ends = dict(zip(rows.index, rows.to_numpy(), strict=True))
        ends["estimates"] = np.nanmin(swept["estimate"]), np.nanmax(swept["estimate"])
        ends["limits"] = np.nanmin(swept["lower"]), np.nanmax(swept["upper"])
        slack = 1e-3 * np.nanmedian(swept["se"])
        for inner, outer in [*NESTED, ("estimates", "ignorance"), ("limits", "uncertainty")]:
            if inner in ends and outer in ends:
                assert ends[outer][0] <= ends[inner][0] + slack, (name, inner, outer)
                assert ends[outer][1] >= ends[inner][1] - slack, (name, inner, outer)


@on(FAMILIES)
@FEW
@given(SEEDS, st.sampled_from(["auto", "wald"]))
def test_intervals_nest_and_no_grid_beats_the_bounds(family, seed, interval):
    data, rng = family.load(), np.random.default_rng(seed)
    ranges = {
        name: (low, high - (high - low) * rng.uniform(0, 0.5))
        for name, (low, high) in family.ranges.items()
    }
    assert_nested_and_unbeaten(
        family.make(data.sample(frac=0.85, random_state=seed)), ranges, interval
    )


def ends_of(table, method):
    return table.xs(method, level="method")[["lower", "upper"]]


@on(FAMILIES)
@FEW
@given(SEEDS)
def test_wider_ranges_give_wider_bounds_that_hold_every_estimate(family, seed):
    rng = np.random.default_rng(seed)
    problem = family.make(family.load().sample(frac=0.9, random_state=seed))
    cuts = {name: np.sort(rng.uniform(*span, 5)) for name, span in family.ranges.items()}
    at = problem.estimate({name: own[2] for name, own in cuts.items()})
    tables = [
        problem.bounds({name: (own[i], own[4 - i]) for name, own in cuts.items()}) for i in (1, 0)
    ]
    if not problem._family.informed:  # The likelihood would confine a parameter with no range.
        tables.append(problem.bounds())
    slack = 1e-3 * at["se"]
    for method, columns in [("ignorance", ["estimate"] * 2), ("uncertainty", ["lower", "upper"])]:
        nested = [at[columns], *(ends_of(table, method) for table in tables)]
        for inner, outer in pairwise(nested):
            assert (outer.iloc[:, 0] <= inner.iloc[:, 0] + slack).all(), method
            assert (outer.iloc[:, 1] >= inner.iloc[:, 1] - slack).all(), method


@on(FAMILIES)
@settings(max_examples=2)
@given(SEEDS)
def test_no_limit_is_nan_or_a_large_stand_in(family, seed):
    problem = family.make(family.load().sample(frac=0.9, random_state=seed))
    limits = problem.bounds()[["lower", "upper"]]
    # These data are all of unit size.
    assert (np.isinf(limits) | (limits.abs() < 1e4)).all(axis=None)
    ranges = np.array([parameter.range for parameter in problem.parameters.values()])
    assert (np.isinf(ranges) | (np.abs(ranges) < 20)).all()


@on(FAMILIES)
@pytest.mark.filterwarnings("ignore::bayes_sens.SamplingWarning")
def test_one_prior_written_two_ways_gives_one_result(family):
    forms = [pm.Uniform.dist, lambda a, b: pm.Truncated.dist(pm.Uniform.dist(a - 1, b + 2), a, b)]
    fits = [
        family.problem.fit({k: form(*span) for k, span in family.ranges.items()}, random_seed=seed)
        for seed, form in enumerate(forms)
    ]
    name = list(family.problem.estimands)[-1]
    assert_same_posterior(*(fit.draws(name) for fit in fits), name)
    first, second = (ends_of(fit.compare(), "uncertainty_over_prior") for fit in fits)
    np.testing.assert_allclose(first, second, rtol=1e-4, atol=1e-6)


@given(SEEDS, st.sampled_from(["auto", "wald"]))
def test_no_grid_beats_the_bounds_of_a_local_misspecification(seed, interval):
    rng = np.random.default_rng(seed)
    seen, lost = (root @ root.T + 0.1 * np.eye(2) for root in rng.normal(size=(2, 2, 2)))
    problem = bs.LocalMisspecification({"a": 0.3, "b": -1.0}, seen + lost, seen, 200)
    assert_nested_and_unbeaten(
        problem, {"epsilon": tuple(np.sort(rng.normal(0, 0.2, 2)))}, interval
    )


@pytest.mark.parametrize("seed", [10, 13, 14])
def test_copas_limits_have_no_spikes_with_few_studies(seed):
    family = META["copas"]
    problem = family.make(family.load().sample(frac=0.6, random_state=seed))
    grid = problem.sweep({name: np.linspace(*span, 15) for name, span in family.ranges.items()})
    found = problem.bounds(family.ranges).loc[("effect", "uncertainty"), ["lower", "upper"]]
    np.testing.assert_allclose(found, [grid["lower"].min(), grid["upper"].max()], atol=1e-3)
