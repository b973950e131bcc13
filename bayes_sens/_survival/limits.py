"""Small-sample confidence limits for a difference of two bounded means."""

import numpy as np

from bayes_sens._engine.arrays import Array
from bayes_sens._engine.intervals import critical_value


def difference_limits(
    share: Array, se: Array, correlation: Array, level: Array, sizes: Array
) -> Array:
    """Return Newcombe's limits for the second share less the first.

    They combine each share's Wilson limits, at its effective sample size, so they keep a width
    where a share is zero or one. The two shares lie on the last axis.
    """
    share = share.clip(0, 1)
    variance = share * (1 - share)
    degenerate = (variance < 1e-9) | (se <= 0)
    inverse_size = np.where(degenerate, 1 / sizes, se**2 / np.maximum(variance, 1e-9))
    pull = critical_value(level, max(sizes.sum() - 2, 1))[..., None] ** 2 * inverse_size
    shift = pull * (0.5 - share) / (1 + pull)
    margin = np.sqrt(pull * variance + pull**2 / 4) / (1 + pull)
    margin += 0.25 * inverse_size  # Without it, one tail runs over in samples of 50.
    down, up = np.minimum(margin - shift, share), np.minimum(margin + shift, 1 - share)

    def combined(first: Array, second: Array) -> Array:
        return np.sqrt((first**2 + second**2 - 2 * correlation * first * second).clip(0))

    difference = share[..., 1] - share[..., 0]
    lower = difference - combined(up[..., 0], down[..., 1])
    return np.clip([lower, difference + combined(down[..., 0], up[..., 1])], -1, 1)
