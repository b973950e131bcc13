"""Adding a normal error to a share, which must stay between zero and one."""

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor


def moved_share(share: Tensor, error: Tensor) -> Tensor:
    """Add a normal error to the cube roots of a share and of its complement.

    A count's posterior is nearly normal on that scale (Wilson and Hilferty 1931), so the result is
    close to the beta posterior from Jeffreys's prior at the effective sample size.
    """
    share = xp.clip(share, 1e-12, 1 - 1e-12)
    up = xp.maximum(1 + error / (3 * share), 0.0)
    down = xp.maximum(1 - error / (3 * (1 - share)), 0.0)
    inside = share * up * up * up
    outside = (1 - share) * down * down * down
    return inside / (inside + outside)


def share_error(share: Array, moved: Array) -> Array:
    """Return the error at which `moved_share` gives a result."""
    share = share.clip(1e-12, 1 - 1e-12)
    inside = np.cbrt(moved / share)
    outside = np.cbrt((1 - moved) / (1 - share))
    return 3 * (inside - outside) / (outside / share + inside / (1 - share))
