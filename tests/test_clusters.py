"""Cluster-randomised trials with few treated clusters of unequal sizes."""

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, stats

import bayes_sens as bs

OPTIONS = {"cluster": "site"}
ANALYSES = {
    "dropout": lambda d: (bs.MissingOutcome("seen ~ t + x", d, by={"t": [0, 1]}, **OPTIONS), "t"),
    "confounder": lambda d: (bs.HiddenConfounder("y ~ t + x", d, "t", **OPTIONS), "effect"),
    "measurement": lambda d: (bs.MeasurementError("y ~ t + x", d, "x", "t", **OPTIONS), "t"),
    "heckman": lambda d: (bs.Heckman("seen ~ t + x", d, "~ x", **OPTIONS), "t"),
}


def trial(rng, sizes, treated):
    site = np.repeat(np.arange(len(sizes)), sizes)
    t, x = 1 * (site < treated), rng.normal(size=len(site))
    y = rng.normal(t + 0.3 * x + 0.5 * rng.normal(size=len(sizes))[site])
    seen = np.where(rng.random(len(site)) < 0.25, np.nan, y)
    return pd.DataFrame({"site": site, "t": t, "x": x, "y": y, "seen": seen})


@pytest.mark.parametrize("analyse", ANALYSES.values(), ids=ANALYSES.keys())
def test_intervals_cover(analyse):
    rng, count, covered = np.random.default_rng(0), 300, 0
    for _ in range(count):
        problem, name = analyse(trial(rng, 2 + (12 * rng.lognormal(size=20)).astype(int), 5))
        row = problem.estimate().loc[name]
        covered += row["lower"] < 1 < row["upper"]
    assert covered >= stats.binom.ppf(0.01, count, 0.95)


def test_equal_clusters_give_the_error_of_a_t_test_on_their_means():
    data = trial(np.random.default_rng(0), np.full(20, 10), 4)
    row = bs.HiddenConfounder("y ~ t", data, "t", **OPTIONS).estimate().iloc[0]
    means = data.groupby("site")["y"].mean().to_numpy()
    assert row["se"] == pytest.approx(np.hypot(stats.sem(means[:4]), stats.sem(means[4:])))
    welch = (1 / 4 + 1 / 16) ** 2 / (1 / 4**2 / 3 + 1 / 16**2 / 15)
    assert row["upper"] - row["estimate"] == pytest.approx(stats.t.isf(0.025, welch) * row["se"])


@pytest.mark.parametrize("family", ["dropout", "confounder", "measurement"])
def test_the_posterior_is_as_wide_as_the_interval(family):
    problem, name = ANALYSES[family](trial(np.random.default_rng(0), np.full(20, 10), 6))
    nulls = {name: parameter.null for name, parameter in problem.parameters.items()}
    rows = problem.fit(nulls, draws=5000, random_seed=1).compare().loc[name]
    widths = rows["upper"] - rows["lower"]
    assert 0.95 < widths["posterior"] / widths["ignorable"] < 1.2


def test_the_cluster_sandwich_is_bell_and_mccaffreys():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(40, 3)), columns=[*"ytx"]).assign(site=np.arange(40) % 10)
    x = np.column_stack([np.ones(40), data.t, data.x])
    bread = np.linalg.inv(x.T @ x)
    residuals = data.y.to_numpy() - x @ bread @ x.T @ data.y
    totals = []
    for rows in (np.flatnonzero(data.site == site) for site in range(10)):
        restore = np.linalg.inv(linalg.sqrtm(np.eye(4) - x[rows] @ bread @ x[rows].T))
        totals.append(bread @ x[rows].T @ restore @ residuals[rows])
    problem = bs.HiddenConfounder("y ~ t + x", data, "t", cluster="site")
    assert problem.estimate().loc["effect", "se"] == pytest.approx(
        np.linalg.norm(totals, axis=0)[1]
    )
