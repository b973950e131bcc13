"""The compression of row averages, against sums over every row."""

import numpy as np
from scipy.special import expit

from bayes_sens._numerics.compression import compress

GRID = np.linspace(-4, 4, 9)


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
