"""Heckman's model, with the outcomes of those who were not selected.

    outcome[i], missing_outcome[i]  ~ Normal(x[i] coef, sigma[i])
    selected[i]                     ~ Bernoulli(Phi((z[i] psi + rho e[i]) / sqrt(1 - rho^2)))

where e is the outcome's standardised error. Where x is unknown, e is in the model as
``missing_error``.
"""

import numpy as np
import pymc as pm

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._estimation import complete_data as cd
from bayes_sens._families.heckman.steps import Steps


def declare(steps: Steps, rho: Tensor) -> Values:
    """Add the outcomes and who was selected, and return the estimands."""
    sample = steps.outcome
    rows = cd.people(sample.sampling)
    seen = np.flatnonzero(sample.seen[rows])
    missing = np.flatnonzero(~sample.seen[rows])
    coef = cd.coefficients_like(steps.linear)
    mean = cd.design("covariates", sample.matrix[rows], "term", sample.names) @ coef
    sigma = _sigma(steps, rows)
    respondents = cd.dimension("respondent", seen)
    y = sample.y[rows][seen]
    outcome = pm.Normal("outcome", mean[seen], sigma[seen], observed=y, dims=respondents)
    if steps.probit is not None:
        others = cd.dimension("nonrespondent", missing)
        if steps.covers_all:
            unseen = pm.Normal("missing_outcome", mean[missing], sigma[missing], dims=others)
            unseen = (unseen - mean[missing]) / sigma[missing]
        else:
            unseen = pm.Normal("missing_error", dims=others)
        errors = xp.concatenate([(outcome - mean[seen]) / sigma[seen], unseen])
        errors = errors[np.argsort(np.append(seen, missing))]
        psi = cd.coefficients_like(steps.probit, "selection_coef", "selection_term")
        probit = steps.selection
        z = cd.design("selection_covariates", probit.matrix[rows], "selection_term", probit.names)
        index = (z @ psi + rho * errors) / xp.sqrt(1 - rho**2)
        log_odds = xp.log_ndtr(index) - xp.log_ndtr(-index)
        pm.Bernoulli("selected", logit_p=log_odds, observed=1 * sample.seen[rows], dims="person")
    return {"coef": coef} | ({"mean": cd.population() @ mean} if steps.covers_all else {})


def _sigma(steps: Steps, rows: Array) -> Tensor:
    """Add the SD of the errors, and return each person's."""
    linear = steps.linear
    if (spread := steps.spread) is None:
        return cd.scale("sigma", linear.sigma) * np.ones(len(rows))
    observed = spread.matrix[rows][steps.outcome.seen[rows]]
    centre = np.linalg.lstsq(observed, np.full(len(observed), np.log(linear.sigma)))[0]
    root = np.linalg.inv(np.linalg.qr(observed, mode="r")) / np.sqrt(2)
    covariates = cd.design("sd_covariates", spread.matrix[rows], "sd_term", spread.names)
    return xp.exp(covariates @ cd.coefficients("sd_coef", "sd_term", centre, root, len(observed)))
