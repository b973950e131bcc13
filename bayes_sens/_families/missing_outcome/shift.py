"""A shift in the missing outcomes' log odds or log rate, as a correction to the score equations."""

from itertools import product
from typing import Any

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._estimation.correction import Correction
from bayes_sens._estimation.regression import Regression
from bayes_sens._families.missing_outcome.dropouts import Dropouts
from bayes_sens._numerics.rank import triangular

FINER_ABOVE = 3000  # Rows beyond which small standard errors call for more typical deltas.
RATE_REACH = 12.0  # A delta past which rates have their limits, and equations are ill-conditioned.
FAR_DELTAS = np.array([6, 8, 10.5, 13.5, 17, 21, 25])


class Shift(Correction):
    """Adds its arm's delta to the index of each shifted row."""

    def __init__(self, data: Dropouts, fit: Regression) -> None:
        self.fit = fit
        self._dropouts = data
        self._deltas = data.deltas
        sample = data.analysis
        self.designs = [sample.matrix]
        self.data = np.vstack([data.flags, *(u.T for u in data.under if len(u) > 1)]).astype(float)
        points = _typical_deltas(len(data.deltas), fit.index[data.shifted], len(sample.y))
        points = points.clip(max=RATE_REACH) if np.isinf(sample.response.support[1]) else points
        self.typical = dict(zip(data.deltas, points.T, strict=True))

        # To first order, theta is the regression of the shifted index on the design.
        means, slopes = sample.response.curve(fit.index)
        weights = sample.sampling.weights * slopes
        basis = np.linalg.inv(triangular(sample.matrix, weights))
        weighted = basis.T @ sample.matrix.T * weights
        self._pulls = data.flags @ weighted.T @ basis.T
        self._projection = np.eye(len(basis))
        if data.enriched:
            self._projection = basis @ (weighted @ data.completion.matrix)
        people = np.bincount(data.arm, sample.sampling.weights)
        self._means = np.bincount(data.arm, sample.sampling.weights * means) / people
        self._shares = (data.flags @ sample.sampling.weights / people).clip(1e-9, 1 - 1e-9)

    def shift(self, eta: Values, data: Array) -> Tensor:
        return xp.dot(xp.stack([eta[name] for name in self._deltas]), data[: len(self._deltas)])

    def start(self, values: Values, people: Tensor, cases: Tensor, data: Array) -> Tensor:
        """Move each arm as far as its deltas would if its people were all alike."""
        response = self.fit.sample.response
        index = response.link(self._means)
        shifted = response.mean(index + xp.stack([values[name] for name in self._deltas]))
        moves = response.link(self._means + self._shares * (shifted - self._means)) - index
        return xp.dot(values["beta"], self._projection.T) + xp.dot(
            moves / self._shares, self._pulls
        )

    def averaged(self, rows: Any) -> list[Array]:
        return self._dropouts.designs(rows)


def _typical_deltas(arms: int, index: Array, rows: int) -> Array:
    """Return points that span what the deltas can do: alone, together and opposed."""
    fine = rows > FINER_ABOVE
    sizes = np.array([0.4, 1, 1.8, 2.8, 4, 6, 30] if fine else [0.7, 2, 4, 30])
    if arms == 1:
        one_way = sizes[:, None]
    elif arms == 2:
        steps = [-30, -3.5, -1.2, 0, 1.2, 3.5, 30] if fine else [-30, -2, 0, 2, 30]
        one_way = np.array([p for p in product(steps, repeat=2) if p > (0, 0)])
    else:
        # Each arm meets each size, beside other sizes in the other arms.
        rng = np.random.default_rng(0)
        signed = np.tile(np.append(sizes, -sizes)[:, None], arms)
        one_way = np.vstack([rng.permuted(signed, axis=0), np.outer([1, 30], np.ones(arms))])
    points = [np.zeros((1, arms)), one_way, -one_way]
    if fine:
        # A large delta still matters to rows whose own index is as large the other way.
        down, up = (FAR_DELTAS[(sign * index).max(initial=0) + 4 > FAR_DELTAS] for sign in (1, -1))
        directions = np.vstack([np.eye(arms), np.ones(arms)]) if arms == 2 else np.ones((1, arms))
        points += [far * directions for far in np.append(-down, up)]
    return np.vstack(points)
