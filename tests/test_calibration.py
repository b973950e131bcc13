import joblib
import numpy as np
import pandas as pd
import pymc as pm
import pytest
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
