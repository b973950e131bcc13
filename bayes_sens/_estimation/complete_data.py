"""The pieces from which families write their complete-data PyMC models.

An unobserved discrete value is the quantile, at a uniform ``rank``, of its distribution given all
else. It is then an exact draw, and NUTS can sample the whole model.
"""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor
from bayes_sens._core.errors import InputError, check_size
from bayes_sens._estimation.blocks import standard_errors, weak_variable
from bayes_sens._estimation.regression import Regression
from bayes_sens._estimation.responses import Binomial, Gaussian, Response
from bayes_sens._estimation.sampling import Sampling
from bayes_sens._priors.variables import Whitening

MOST_PEOPLE = 1_000_000
MOST_LOG_RATE = 40.0  # NumPy cannot draw counts much greater, as a wide prior would ask it to.
QUANTILE_WINDOW = 8  # Counts either side of a Poisson quantile's Cornish-Fisher guess.


def dimension(name: str, labels: Any) -> str:
    """Add a dimension to the model in context, and return its name."""
    model: Any = pm.modelcontext(None)
    model.add_coord(name, labels)
    return name


def people(sampling: Sampling) -> Array:
    """Add the dimension ``person``, and return each person's row."""
    if not sampling.independent:
        raise InputError(
            "Clusters and survey designs set the standard errors without saying how the data "
            "arose, so this problem has no complete-data model; fit() and bounds() allow for them. "
            "To model them, write the groups' effects in PyMC and analyse that with bs.OwnModel."
        )
    check_size("people", sampling.people, MOST_PEOPLE, "Use model(), which needs only the rows.")
    rows = np.repeat(np.arange(len(sampling.counts)), sampling.counts.astype(int))
    dimension("person", range(len(rows)))
    return rows


def design(name: str, matrix: Array, terms: str, names: list[str]) -> Tensor:
    """Add a design matrix with a row for each person."""
    return pm.Data(name, matrix, dims=("person", dimension(terms, names)))


def coefficients(name: str, terms: str, centre: Array, root: Array, count: float) -> Tensor:
    """Add coefficients with a weak prior, given estimates from ``count`` people and their error."""
    prior = weak_variable(name, centre, standard_errors(root), count).prior
    return prior.declare(name, dims=terms, default_transform=Whitening(centre, root))


def coefficients_like(fit: Regression, name: str = "coef", terms: str = "term") -> Tensor:
    """Add coefficients with a weak prior about those of a regression."""
    terms = dimension(terms, fit.sample.names)
    return coefficients(name, terms, fit.beta, fit.sigma * fit.unit_root, fit.people)


def scale(name: str, typical: float) -> Tensor:
    """Add a standard deviation with a weak prior."""
    return pm.LogNormal(name, np.log(typical), 1.0)


def population() -> Tensor:
    """Add each person's share of the population (Rubin's Bayesian bootstrap), and return it."""
    weights = pm.Exponential("population_weight", 1.0, dims="person")
    return weights / weights.sum()


def observe(
    name: str, response: Response, index: Tensor, sigma: Tensor, y: Array, dims: str = "person"
) -> Tensor:
    """Add a regression's observed outcomes."""
    if isinstance(response, Gaussian):
        return pm.Normal(name, index, sigma, observed=y, dims=dims)
    if isinstance(response, Binomial):
        return pm.Bernoulli(name, logit_p=index, observed=y.astype(int), dims=dims)
    return pm.Poisson(
        name, xp.exp(xp.minimum(index, MOST_LOG_RATE)), observed=y.astype(int), dims=dims
    )


def unobserved(name: str, response: Response, index: Tensor, sigma: Tensor, dims: str) -> Tensor:
    """Add values of a regression's outcome on which nothing observed depends."""
    if isinstance(response, Gaussian):
        return pm.Normal(name, index, sigma, dims=dims)
    rank = pm.Uniform(f"{name}_rank", dims=dims)
    mean = response.mean(index)
    value = rank > 1 - mean if isinstance(response, Binomial) else poisson_quantile(rank, mean)
    return pm.Deterministic(name, value.astype("float64"), dims=dims)


def poisson_quantile(rank: Tensor, rate: Tensor) -> Tensor:
    """Return the least count whose distribution function reaches ``rank``."""
    z = xp.ndtri(rank)
    guess: Tensor = pt.floor(rate + z * xp.sqrt(rate) + (z * z - 1) / 6)
    first = xp.maximum(guess - QUANTILE_WINDOW, 0)
    counts = xp.column(first) + np.arange(2 * QUANTILE_WINDOW + 1)
    below: Tensor = pt.gammaincc(counts + 1, xp.column(rate))
    return first + (below < xp.column(rank)).sum(-1)
