"""The regression with the confounder in it.

    confounder[i]  ~ Normal(0, 1), independent of the covariates z
    treatment[i]   ~ Normal(z[i] treatment_coef + a confounder[i], s sqrt(1 - rho^2)),   a = rho s
    outcome[i]     ~ F(g^-1(x[i] coef + b confounder[i]), sigma)

where s is ``treatment_sd``, and b = sigma rho_outcome / sqrt((1 - rho^2) (1 - rho_outcome^2)). In a
logistic or Poisson model, sigma is the SD of the latent error.
"""

from collections.abc import Sequence

import numpy as np
import pymc as pm

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Tensor, Values
from bayes_sens._estimation import complete_data as cd
from bayes_sens._estimation.blocks import Block
from bayes_sens._estimation.regression import Regression


def declare(fit: Regression, column: int, values: Values) -> Values:
    """Add the confounder, the treatment and the outcome, and return the effect."""
    sample = fit.sample
    rows = cd.people(sample.sampling)
    others = np.delete(np.arange(len(sample.names)), column)
    partial = fit.partial(column)
    typical = np.sqrt(partial.squares / fit.residual_dof)
    names = [sample.names[j] for j in others]
    covariates = cd.design("covariates", sample.matrix[rows][:, others], "covariate", names)
    expected = 0.0
    if len(others):
        estimates = (partial.slopes[others], typical * partial.unit_root[others], len(rows))
        expected = covariates @ cd.coefficients("treatment_coef", "covariate", *estimates)
    sd = cd.scale("treatment_sd", typical)
    sigma = cd.scale("sigma", fit.sigma) if fit.linear else sample.response.latent_sd
    on_treatment, on_outcome = _slopes(values, sd, sigma / _sine(values["rho_outcome"]))
    confounder = pm.Normal("confounder", dims="person")
    treatment = pm.Normal(
        "treatment",
        expected + on_treatment * confounder,
        sd * _sine(values["rho"]),
        observed=sample.matrix[rows, column],
        dims="person",
    )
    coef = cd.coefficients_like(fit)
    index = covariates @ coef[others] + coef[column] * treatment + on_outcome * confounder
    cd.observe("outcome", sample.response, index + sample.offset[rows], sigma, sample.y[rows])
    return {"effect": coef[column]}


def declare_summary(blocks: Sequence[Block], values: Values) -> Values:
    """Add a published regression. With no people to be in, the confounder is integrated out."""
    for block in blocks:
        block.observe(values)
    sd = xp.exp(values["log_treatment_sd"])
    on_treatment, on_outcome = _slopes(values, sd, xp.exp(values["log_sigma"]))
    bias = pm.Deterministic("bias", on_outcome * on_treatment / sd**2)
    return {"effect": values["beta"][0] - bias}


def _slopes(values: Values, treatment_sd: Tensor, outcome_sd: Tensor) -> tuple[Tensor, Tensor]:
    """Add a and b, given the residual SDs of the two regressions without the confounder."""
    rho = values["rho"]
    return (
        pm.Deterministic("confounder_on_treatment", rho * treatment_sd),
        pm.Deterministic("confounder_on_outcome", outcome_sd * values["rho_outcome"] / _sine(rho)),
    )


def _sine(correlation: Tensor) -> Tensor:
    return xp.sqrt(1 - correlation**2)
