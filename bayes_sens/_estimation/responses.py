"""The outcome's distribution and link in a generalised linear model."""

from abc import ABC, abstractmethod

import numpy as np
from scipy import special

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor
from bayes_sens._core.terms import POSITIVE, REAL, UNIT


class Response(ABC):
    """An exponential family. Unless a subclass says otherwise, its link is the canonical one."""

    name: str
    model: str
    """What its regression is called."""
    support: tuple[float, float]
    ratio = ""
    """What a coefficient is the log of, if anything."""
    latent_sd = np.nan
    """The SD of the continuous error behind a discrete outcome."""

    @abstractmethod
    def mean(self, index: Tensor) -> Tensor:
        """Return the mean at a linear predictor."""

    @abstractmethod
    def link(self, mean: Tensor) -> Tensor:
        """Invert `mean`."""

    @abstractmethod
    def variance(self, mean: Tensor) -> Tensor:
        """Return the variance function, which is also the slope of `mean`."""

    @abstractmethod
    def log_density(self, y: Array, index: Tensor, log_sigma: Tensor = 0.0) -> Tensor:
        """Return one person's log likelihood."""

    @abstractmethod
    def draw(self, rng: np.random.Generator, index: Array, sigma: Tensor = 1.0) -> Array:
        """Draw one person's outcome."""

    def curve(self, index: Tensor, y: Array | None = None) -> tuple[Tensor, Tensor]:
        """Return what the score takes from ``events(y)``, and its slope in the index."""
        mean = self.mean(index)
        return mean, self.variance(mean)

    def events(self, y: Array) -> Array:
        """Return the part of the score that does not depend on the index."""
        return y


class Gaussian(Response):
    """Least squares."""

    name = "gaussian"
    model = "linear"
    support = REAL

    def mean(self, index: Tensor) -> Tensor:
        return index

    def link(self, mean: Tensor) -> Tensor:
        return mean

    def variance(self, mean: Tensor) -> Tensor:
        return 0 * mean + 1

    def log_density(self, y: Array, index: Tensor, log_sigma: Tensor = 0.0) -> Tensor:
        return xp.log_normal((y - index) * xp.exp(-log_sigma)) - log_sigma

    def draw(self, rng: np.random.Generator, index: Array, sigma: Tensor = 1.0) -> Array:
        return rng.normal(index, sigma)


class Binomial(Response):
    """Logistic regression."""

    name = "binomial"
    model = "logistic"
    support = UNIT
    ratio = "odds ratio"
    latent_sd = np.pi / np.sqrt(3)

    def mean(self, index: Tensor) -> Tensor:
        return xp.expit(index)

    def link(self, mean: Tensor) -> Tensor:
        return xp.logit(mean)

    def variance(self, mean: Tensor) -> Tensor:
        return mean * (1 - mean)

    def log_density(self, y: Array, index: Tensor, log_sigma: Tensor = 0.0) -> Tensor:
        return -xp.softplus((1 - 2 * y) * index)

    def draw(self, rng: np.random.Generator, index: Array, sigma: Tensor = 1.0) -> Array:
        return 1.0 * (index > rng.logistic(size=index.shape))


class Poisson(Response):
    """Regression for counts and rates. Its latent variable is the log time to the next event."""

    name = "poisson"
    model = "Poisson"
    support = POSITIVE
    ratio = "rate ratio"
    latent_sd = np.pi / np.sqrt(6)

    def mean(self, index: Tensor) -> Tensor:
        return xp.exp(xp.minimum(index, 300.0))

    def link(self, mean: Tensor) -> Tensor:
        return xp.log(mean)

    def variance(self, mean: Tensor) -> Tensor:
        return mean

    def log_density(self, y: Array, index: Tensor, log_sigma: Tensor = 0.0) -> Tensor:
        return y * index - self.mean(index) - special.gammaln(y + 1)

    def draw(self, rng: np.random.Generator, index: Array, sigma: Tensor = 1.0) -> Array:
        return 1.0 * rng.poisson(self.mean(index))


class Probit(Binomial):
    """Probit regression, whose score is ``y M(index) - (1 - y) M(-index)``, with Mills ratio M."""

    model = "probit"
    ratio = ""
    latent_sd = 1.0

    def mean(self, index: Tensor) -> Tensor:
        return xp.ndtr(index)

    def link(self, mean: Tensor) -> Tensor:
        return xp.ndtri(mean)

    def curve(self, index: Tensor, y: Array | None = None) -> tuple[Tensor, Tensor]:
        share = np.asarray(y)
        sign = np.where(share > 0.5, 1.0, -1.0)
        score, slope = _probit_terms(index, sign)
        if (other := np.minimum(share, 1 - share)).any():
            rest = _probit_terms(index, -sign)
            score = score + other * (rest[0] - score)
            slope = slope + other * (rest[1] - slope)
        return -score, slope

    def events(self, y: Array) -> Array:
        return np.zeros_like(y)


def _probit_terms(index: Array, sign: Array) -> tuple[Array, Array]:
    signed = sign * index
    ratio = xp.mills(signed)
    return sign * ratio, ratio * (signed + ratio)


GAUSSIAN = Gaussian()
RESPONSES = {response.name: response for response in (GAUSSIAN, Binomial(), Poisson())}
