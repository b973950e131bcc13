import joblib
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from families import FAMILIES, META, on, people
from scipy import stats
from surveys import PLEBISCITE, brd

import bayes_sens as bs

PRIORS = {"beta_k": pm.Normal.dist(0, 1)}


def small(**options):
    problem = brd(PLEBISCITE, 10)
    return bs.calibrate(
        problem, PRIORS, rows=300, replications=6, draws=50, random_seed=1, **options
    )


def test_exact_simulation_based_calibration_of_the_direct_sampler():
    problem = brd([[60, 20, 30], [20, 40, 25], [30, 20, 15]], 10)
    priors = PRIORS | {"observed_probability": pm.Dirichlet.dist(np.full(9, 4.0))}
    result = bs.calibrate(problem, priors, rows=100, replications=100, draws=100, random_seed=1)
    assert (result.uniformity()["p_value"] > 0.005).all()
    # No coverage is significantly below the nominal one.
    assert (result.coverage["coverage"] >= stats.binom.ppf(0.001, 100, 0.95) / 100).all()
    assert list(result.truths) == ["least", "inside", "greatest"]
    assert "robust_posterior" in repr(result)
    assert len(bs.plot.coverage(result, "nu").containers) == 4
    assert len(bs.plot.ranks(result).lines) == 1


@pytest.mark.parametrize("case", [pytest.param("logistic", marks=pytest.mark.slow), "publication"])
def test_exact_calibration_where_proposals_are_weighed(case):
    if case == "logistic":
        problem = bs.MeasurementError("y ~ t + x", people(binary=True), "y", "t", "binomial")
        priors, rows = {"gamma": pm.Normal.dist(0, 0.1), "beta": pm.Normal.dist(0, 0.6)}, 40
    else:
        problem, rows = META["steps"].problem, 6
        priors = {"selection_ratio": pm.Uniform.dist(1, 10), "pooled": pm.Normal.dist(0.2, 0.3)}
        priors["tau"] = pm.HalfNormal.dist(0.2)
    held = {name: parameter.null for name, parameter in problem.parameters.items()}
    result = bs.calibrate(
        problem, priors, held, rows=rows, replications=150, draws=100, random_seed=1
    )
    assert (result.uniformity()["p_value"] > 0.005).all()


@on(FAMILIES)
def test_every_family_covers(family):
    priors = {name: pm.Uniform.dist(*span) for name, span in family.ranges.items()}
    result = bs.calibrate(
        family.problem, priors, family.ranges, replications=12, draws=100, random_seed=1
    )
    table = result.coverage
    assert (table["replications"] >= 10).all()
    # Estimands and methods share their data, but each truth has its own.
    covered = (table["coverage"] * table["replications"]).groupby(level="truth").mean().sum()
    count = table["replications"].groupby(level="truth").mean().sum()
    assert covered >= stats.binom.ppf(0.001, round(count), 0.95)


def test_a_logistic_posterior_covers_with_few_rows_for_each_coefficient():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(2000, 6)), columns=list("abcdef"))
    data["y"] = data @ [1.2, 0.6, -0.6, 0.4, 0, 0] > rng.logistic(size=2000)
    problem = bs.HiddenConfounder("y ~ a + b + c + d + e + f", data, "a", "binomial")
    held = {"rho": 0, "rho_outcome": 0}
    result = bs.calibrate(problem, held, rows=50, replications=200, draws=200, random_seed=1)
    assert (result.coverage["coverage"] >= stats.binom.ppf(0.005, 200, 0.95) / 200).all()


def test_it_exposes_wald_limits_in_a_sparse_table_and_the_default_covers():
    problem = brd(PLEBISCITE, 10)
    options = {"ranges": {"beta_k": 0}, "rows": 50, "replications": 150, "random_seed": 1}
    wald, default = (
        bs.calibrate(problem, interval=interval, draws=10, **options).coverage["coverage"]
        for interval in ("wald", "auto")
    )
    assert wald[50, "inside", "nu", "uncertainty"] < 0.85
    assert default[50, "inside", "nu", "uncertainty"] > 0.93


def test_results_do_not_depend_on_the_workers():
    from distributed import Client, LocalCluster

    expected = small()
    results = [small(n_jobs=2)]
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster),
        joblib.parallel_config(backend="dask"),
    ):
        results.append(small(n_jobs=-1))
    for result in results:
        pd.testing.assert_frame_equal(result.coverage, expected.coverage)
        pd.testing.assert_frame_equal(result.ranks, expected.ranks)


def test_refusals():
    with pytest.raises(bs.InputError, match="limit is 1,000,000"):
        bs.calibrate(brd(PLEBISCITE, 10), replications=10**9)
    with pytest.raises(bs.InputError, match="rows is 0"):
        bs.calibrate(brd(PLEBISCITE, 10), rows=[50, 0])


def test_a_model_without_sensitivity_parameters_has_its_posterior_checked():
    options = {"replications": 3, "draws": 20, "random_seed": np.random.default_rng(1)}
    result = bs.calibrate(bs.MetaAnalysis(bs.datasets.bcg(), "yi", variance="vi"), {}, **options)
    assert len(result.ranks) == 3


def test_the_truth_is_never_placed_at_infinity():
    problem = bs.MeasurementError("y ~ t + x", people(), "y", "t")
    for ranges in (None, {"gamma": (0, np.inf)}):
        with pytest.raises(bs.InputError, match="t is unbounded"):
            bs.calibrate(problem, ranges=ranges)


@pytest.mark.parametrize(
    "options",
    [{"random_seed": 1.5}, {"random_seed": -1}, {"ranges": (-1, 1)}, {"rows": []}, {"n_jobs": 0}],
)
def test_bad_arguments_are_input_errors(options):
    with pytest.raises(bs.InputError, match=f"{next(iter(options))}|mapping"):
        bs.calibrate(brd(PLEBISCITE, 10), PRIORS, **options)
