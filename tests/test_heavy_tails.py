"""A posterior with no usable mean is summarised by its median."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import bayes_sens as bs


def test_an_odds_ratio_with_an_empty_cell_gets_its_median(tmp_path):
    cells = pd.DataFrame(
        {"a": [*"yynn", None, "y"], "b": [*"ynyny", None], "count": [30, 0, 10, 20, 5, 6]}
    )
    estimands = {
        "odds": lambda p: p[0, 0] * p[1, 1] / (p[0, 1] * p[1, 0]),
        "empty": {"a": "y", "b": "n"},
    }
    problem = bs.IncompleteTable(cells, {"a": ["y", "n"], "b": ["y", "n"]}, estimands, "count")
    fit = problem.fit({"delta_a": 0, "delta_b": 0}, random_seed=1)
    loaded = bs.load(fit.save(tmp_path / "fit.nc"))
    for table in (fit.compare(), loaded.compare()):
        centre = table.xs("posterior", level="method")["estimate"]
        assert centre["odds"] == pytest.approx(np.median(fit.draws("odds")))
        assert centre["empty"] == pytest.approx(float(fit.draws("empty").mean()))
        assert table.attrs["medians"] == ["odds"]
        assert "median" in repr(table)


def test_the_prior_s_tails_decide_between_mean_and_median():
    problem = bs.MissingOutcome("bdi_8m ~ 1", bs.datasets.btheb())
    priors = {"cauchy": pm.Cauchy.dist(0, 5), "skewed": pm.Exponential.dist(0.1)}
    fits = {label: problem.fit({"delta": p}, random_seed=1) for label, p in priors.items()}
    assert fits["skewed"].compare().attrs["medians"] == []
    table = bs.compare(fits)
    centre = table.loc["mean"]["estimate"]
    assert "mean" in table.attrs["medians"]
    assert centre["posterior[cauchy]"] == pytest.approx(np.median(fits["cauchy"].draws("mean")))
    assert centre["posterior[skewed]"] == pytest.approx(float(fits["skewed"].draws("mean").mean()))
