"""The heavy-tailed mixture from which the direct sampler proposes."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import special

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array

# Each component is mostly close to normal, with a very heavy tail that keeps the weights bounded.
TAIL_SHARE = 0.06
TAIL_DOF = 1.5
TAIL_SCALE = 1.4


@dataclass(frozen=True)
class Mixture:
    """Multivariate Student components with given weights, centres and covariance roots."""

    weights: Array
    centres: Array
    roots: Array

    @property
    def _core_dof(self) -> float:
        return 12.0 + 5.0 * self.centres.shape[1]

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        """Return independent draws."""
        component = rng.choice(len(self.weights), size=count, p=self.weights)
        in_tail = rng.random(count) < TAIL_SHARE
        dof = np.where(in_tail, TAIL_DOF, self._core_dof)
        spread = np.where(in_tail, TAIL_SCALE, 1.0) * np.sqrt(dof / rng.chisquare(dof))
        x = rng.standard_normal((count, self.centres.shape[1])) * spread[:, None]
        for k, (centre, root) in enumerate(zip(self.centres, self.roots, strict=True)):
            x[component == k] = centre + x[component == k] @ root.T
        return x

    def _by_component(self, x: Array) -> Array:
        size = x.shape[1]
        whitened = (x - self.centres[:, None]) @ np.linalg.inv(self.roots).swapaxes(1, 2)
        distance = np.einsum("kni,kni->kn", whitened, whitened)

        def student(dof: float, scale: float) -> Array:
            constant = special.gammaln((dof + size) / 2) - special.gammaln(dof / 2)
            constant -= size / 2 * np.log(dof * np.pi * scale**2)
            return constant - (dof + size) / 2 * np.log1p(distance / (dof * scale**2))

        core = np.log1p(-TAIL_SHARE) + student(self._core_dof, 1.0)
        tail = np.log(TAIL_SHARE) + student(TAIL_DOF, TAIL_SCALE)
        offsets = np.log(self.weights) - np.linalg.slogdet(self.roots)[1]
        return tail + xp.softplus(core - tail) + offsets[:, None]

    def log_density(self, x: Array) -> Array:
        """Return the log density of each row."""
        parts = self._by_component(x)
        top = parts.max(0)
        return top + np.log(np.exp(parts - top).sum(0))

    def split(self, count: int) -> Self:
        """Cut the heaviest components in two, along differing axes, until there are ``count``."""
        weights = list(self.weights)
        centres = list(self.centres)
        roots = list(self.roots)
        while len(weights) < count:
            k = int(np.argmax(weights))
            shift = 0.6 * roots[k][:, len(weights) % len(centres[k])]
            weights[k] /= 2
            weights.append(weights[k])
            centres.append(centres[k] + shift)
            centres[k] = centres[k] - shift
            roots.append(roots[k])
        return type(self)(np.array(weights), np.array(centres), np.array(roots))

    def with_component(self, centre: Array, root: Array) -> Self:
        """Add a light component."""
        return type(self)(
            np.append(0.9 * self.weights, 0.1),
            np.vstack([self.centres, centre]),
            np.vstack([self.roots, root[None]]),
        )

    def refitted(self, x: Array, weights: Array, steps: int) -> Self:
        """Fit the mixture to weighted draws by EM, shrinking towards its present shape."""
        mixture = self
        size = x.shape[1]
        weights = weights / (weights**2).sum()  # In effective draws.
        anchors = self.roots @ self.roots.swapaxes(1, 2)
        # In many dimensions, a noisy covariance does more harm than a slightly wrong one.
        trust = size + 2 + size**3 / 200
        for _ in range(steps):
            shares = xp.softmax(mixture._by_component(x), axis=0) * weights
            mass = shares.sum(1) + 1
            centres = (shares @ x + self.centres) / mass[:, None]
            deviations = x - centres[:, None]
            scatter = (shares[..., None] * deviations).swapaxes(1, 2) @ deviations
            covariances = (scatter + trust * anchors) / (mass + trust - 1)[:, None, None]
            mixture = type(self)(mass / mass.sum(), centres, np.linalg.cholesky(covariances))
        return mixture


def efficiency(log_weights: Array) -> float:
    """Return the importance weights' effective sample size, as a share of their number."""
    weights = xp.softmax(log_weights, axis=0)
    return float(1 / (weights**2).sum() / len(weights))


def tempered(log_weights: Array, least: float) -> Array:
    """Return normalised weights, flattened until at least ``least`` draws are effective."""
    power = 1.0
    while efficiency(power * log_weights) * len(log_weights) < least and power > 1e-6:
        power *= 0.6
    return xp.softmax(power * log_weights, axis=0)
