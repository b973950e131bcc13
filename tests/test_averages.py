"""Row averages: their sampling error against closed forms, and their compression against sums."""

import numpy as np
import pytest
from scipy.special import expit

from bayes_sens._engine.blocks import NormalEstimates, weak_variable
from bayes_sens._regression.averages import Averages
from bayes_sens._regression.compression import compress

GRID = np.linspace(-4, 4, 9)


def unit_totals(contributions, weights, design, cluster):
    """Rows whose cross-products add up to the covariance of ``weights @ contributions``."""
    if design == "cluster":
        return np.array([(weights * (cluster == c)) @ contributions for c in np.unique(cluster)])
    return contributions * (np.sqrt(weights) if design == "counts" else weights)[:, None]


@pytest.mark.parametrize("design", ["counts", "sampling", "cluster"])
@pytest.mark.parametrize("count", [90, 5000])
def test_errors_have_the_sandwich_covariance(design, count):
    rng = np.random.default_rng(1)
    x, weights = rng.normal(size=count), rng.integers(1, 4, count).astype(float)
    groups, cluster = rng.integers(2, size=count), np.arange(count) // 3
    influence = ((x - np.average(x, weights=weights)) / weights.sum())[:, None]
    se = np.linalg.norm(unit_totals(influence, weights, design, cluster))
    block = NormalEstimates(
        (weak_variable("mu", 0.0, se, count),), {}, np.zeros(1), np.array([[se]])
    )
    modelled = x > -1
    terms = np.where(modelled[:, None], expit(x[:, None] + GRID), 1.0)
    averages = Averages(
        "noise",
        terms,
        x[:, None],
        [block],
        influence,
        weights=weights,
        frequency=design == "counts",
        cluster=cluster if design == "cluster" else None,
        groups=groups,
        modelled=modelled,
    )
    steps = np.eye(2 + averages.size, 1 + averages.size, -1)
    values = {"mu": se * steps[:, 0], "noise": steps[:, 1:]}
    found = np.array(
        [averages.mean(expit(x[averages.rows[g]] + 0.4), values, g, known=0) for g in (0, 1)]
    )
    term = np.where(modelled, expit(x + 0.4), 1.0)
    members = (groups[:, None] == [0, 1]) / np.bincount(groups, weights)
    means = (weights * term) @ members
    contributions = np.hstack([influence, members * (term[:, None] - means)])
    expected = unit_totals(contributions, weights, design, cluster)
    root = np.vstack([se * steps[1:, 0], found[:, 1:] - found[:, :1]])
    sd = np.linalg.norm(expected, axis=0)
    np.testing.assert_allclose(found[:, 0], means, atol=1e-6)
    np.testing.assert_allclose(
        root @ root.T / np.outer(sd, sd), expected.T @ expected / np.outer(sd, sd), atol=5e-3
    )


def test_compression_keeps_rare_rows_and_ignores_order():
    rng = np.random.default_rng(2)
    keys = np.column_stack([rng.normal(size=50_000), np.arange(50_000) < 3])

    def total(keys):
        features = np.column_stack([expit(keys[:, :1] + GRID), keys[:, 1]])
        ones = np.ones(len(keys))
        rows, loadings = compress(keys, features, ones, ones[:, None], 64)
        assert len(rows) <= 64
        return np.array([expit(keys[rows, 0] + 0.5), keys[rows, 1]]) @ loadings[:, 0]

    np.testing.assert_allclose(total(keys), [expit(keys[:, 0] + 0.5).sum(), 3], rtol=1e-5)
    np.testing.assert_allclose(total(rng.permutation(keys)), total(keys), rtol=1e-8)
