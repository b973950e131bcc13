"""Row averages: their sampling error against closed forms, and their compression against sums."""

import numpy as np
import pytest
from scipy.special import expit

from bayes_sens._estimation.blocks import NormalEstimates, weak_variable
from bayes_sens._families.censoring.grouped import Averages
from bayes_sens._numerics.compression import compress

GRID = np.linspace(-4, 4, 9)


@pytest.mark.parametrize("count", [90, 5000])
def test_errors_have_the_sandwich_covariance(count):
    rng = np.random.default_rng(1)
    x, groups = rng.normal(size=count), rng.integers(2, size=count)
    influence = ((x - x.mean()) / count)[:, None]
    se = np.linalg.norm(influence)
    block = NormalEstimates(
        (weak_variable("mu", 0.0, se, count),), {}, np.zeros(1), np.array([[se]])
    )
    modelled = x > -1
    terms = np.where(modelled[:, None], expit(x[:, None] + GRID), 1.0)
    averages = Averages(
        terms, terms[:, :0], x[:, None], groups, modelled, block, influence, np.zeros(1), 128
    )
    steps = np.eye(2 + averages.size, 1 + averages.size, -1)
    scores = averages.scores({"mu": 1e-4 * se * steps[:, 0], "noise": 1e-4 * steps[:, 1:]})
    found = np.array(
        [averages.mean(expit(x[averages.rows[g]] + 0.4), g, scores[g], 0, 1.0) for g in (0, 1)]
    )
    term = np.where(modelled, expit(x + 0.4), 1.0)
    members = (groups[:, None] == [0, 1]) / np.bincount(groups)
    means = term @ members
    expected = np.hstack([influence, members * (term[:, None] - means)])
    root = np.vstack([se * steps[1:, 0], 1e4 * (found[:, 1:] - found[:, :1])])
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
