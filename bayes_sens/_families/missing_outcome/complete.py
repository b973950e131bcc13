"""The pattern-mixture model, with the missing outcomes in it.

    outcome[i]          ~ F(g^-1(z[i] beta), sigma)
    missing_outcome[i]  ~ F(g^-1(z[i] beta + delta[arm[i]]), sigma)
    population_weight   ~ the Bayesian bootstrap, for the covariates and for who is missing

``coef`` is the user's regression of everyone's expected outcome, in that population.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import pymc as pm

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._estimation import complete_data as cd
from bayes_sens._estimation.responses import Gaussian, Response

if TYPE_CHECKING:
    from bayes_sens._families.missing_outcome.model import PatternMixture

NEWTON_STEPS = 5


def declare(model: PatternMixture, values: Values) -> Values:
    """Add the outcomes, observed and missing, and return the estimands."""
    data = model.data
    sample = data.completion
    response = sample.response
    rows = cd.people(sample.sampling)
    offset = sample.offset[rows]
    covariates = cd.design("covariates", sample.matrix[rows], "beta_term", sample.names)
    index = covariates @ values["beta"] + offset
    shift = xp.stack([values[name] for name in data.deltas]) @ (1.0 * data.flags[:, rows])
    sigma = xp.exp(values.get("log_sigma", 0.0))
    seen = np.flatnonzero(sample.seen[rows])
    respondents = cd.dimension("respondent", seen)
    cd.observe("outcome", response, index[seen], sigma, sample.y[rows][seen], respondents)
    if len(missing := np.flatnonzero(~sample.seen[rows])):
        others = cd.dimension("nonrespondent", missing)
        cd.unobserved("missing_outcome", response, (index + shift)[missing], sigma, others)

    expected = pm.Deterministic("expected_outcome", response.mean(index + shift), dims="person")
    shares = cd.population()
    designs = data.designs(rows)
    coef = _regress(response, designs[0], offset, expected, shares)
    cd.dimension("term", data.analysis.names)
    coef = pm.Deterministic("coef", coef, dims="term")
    means = model.contrasts(xp.stack([shares @ response.mean(x @ coef + offset) for x in designs]))
    names = list(model.estimands)[len(data.analysis.names) :]
    return {"coef": coef} | {name: means[i] for i, name in enumerate(names)}


def _regress(response: Response, x: Array, offset: Array, y: Tensor, shares: Tensor) -> Tensor:
    """Fit a weighted regression by iterated least squares, starting as R's ``glm`` does."""
    basis = np.linalg.inv(np.linalg.qr(x, mode="r"))
    columns = x @ basis
    linear = isinstance(response, Gaussian)
    index = y if linear else response.link(0.9 * y + 0.1 * shares @ y)
    theta = None
    for _ in range(1 if linear else NEWTON_STEPS):
        mean, slope = (y, 1.0) if linear else response.curve(index)
        information = (columns.T * (shares * slope)) @ columns
        theta = xp.solve(information, (shares * (slope * (index - offset) + y - mean)) @ columns)
        index = columns @ theta + offset
    return basis @ theta
