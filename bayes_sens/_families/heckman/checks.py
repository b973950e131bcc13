"""Checks against the data of what the Heckman model assumes about the errors."""

from dataclasses import replace

import numpy as np
from scipy import special

from bayes_sens._core.arrays import Array
from bayes_sens._estimation.regression import Regression
from bayes_sens._families.heckman.maximum import MaximumLikelihood
from bayes_sens._families.heckman.steps import Steps
from bayes_sens._families.heckman.two_step import two_step

LEVEL = 0.01
SHAPE_ADVICE = (
    "Skewed errors mimic selection, so this holds only if they are truly normal. "
    'method="moments" leaves rho to the prior.'
)


def spread_remarks(steps: Steps) -> list[str]:
    """Test whether the residuals' size varies with the covariates, beyond what selection does.

    This is Glejser's (1969) test with a sandwich. It uses absolute residuals, which outliers sway
    less than squares.
    """
    linear = steps.linear
    sample = steps.outcome
    varying = np.array(sample.names) != "Intercept"
    if steps.spread is not None or not varying.any() or linear.residual_dof < 10:
        return []
    truncation = steps.mills * (steps.mills + steps.index)
    matrix = np.column_stack([np.ones(len(truncation)), truncation])[
        :, : 1 + (np.ptp(truncation[sample.seen]) > 1e-6)
    ]
    sizes = np.where(sample.seen, np.abs(linear.restored), np.nan)
    null = Regression(
        replace(
            sample, y=sizes, matrix=matrix, names=["Intercept", "truncation"][: matrix.shape[1]]
        )
    )
    if (p_value := null.score_test((sample.matrix - sample.centre)[:, varying].T)) >= LEVEL:
        return []
    terms = " + ".join(list(sample.uses)[:3]) + " + ..." * (len(sample.uses) > 3)
    return [
        f"The errors' SD varies with the covariates (p = {max(p_value, 1e-16):.1g}), but the "
        f'correction for rho takes it as constant. Give it a model, as in sd="~ {terms}".'
    ]


def posterior_warning(steps: Steps, prior: Array, posterior: Array) -> str | None:
    """Compare draws of ``rho`` with what the prior and the two-step estimate alone would give."""
    estimate, se = _rho_from_the_mean(steps)
    precision = 1 / prior.var() + 1 / se**2
    centre = np.clip((prior.mean() / prior.var() + estimate / se**2) / precision, -1, 1)
    moved = abs(posterior.mean() - centre)
    if moved * precision**0.5 > 2 or posterior.std() * precision**0.5 < 1 / 3:
        return (
            "The error distribution, not the prior, is deciding rho: it moved from "
            f"{prior.mean():.2f} (SD {prior.std():.2f}) to {posterior.mean():.2f} "
            f"(SD {posterior.std():.2g}). {SHAPE_ADVICE}"
        )
    return None


def likelihood_remarks(steps: Steps, likelihood: MaximumLikelihood) -> list[str]:
    """Point out several modes, and evidence against zero that the mean does not supply."""
    model = likelihood.model
    remarks = []
    peaks = np.array([peak["rho"] for peak in model.peaks()])
    heights = model.rough_profile(np.append(peaks, 0.0)) / likelihood.design_effect
    if len(peaks) > 1:
        places = ", ".join(f"{rho:.2f}" for rho in peaks)
        remarks.append(f"The likelihood has modes near rho = {places}; the first is highest.")
    estimate, se = _rho_from_the_mean(steps)
    from_the_mean = (estimate**2 - (estimate - peaks[0]) ** 2) / se**2
    evidence = 2 * (heights[0] - heights[-1])
    if evidence - max(2 * from_the_mean, 0) > special.chdtri(1, 0.05):
        remarks.append(
            f"The error distribution, not the prior, is deciding rho: the likelihood prefers "
            f"{peaks[0]:.2f} to 0 (χ² = {evidence:.1f}), mostly because of the shape of the "
            f"residuals. {SHAPE_ADVICE}"
        )
    return remarks


def _rho_from_the_mean(steps: Steps) -> tuple[float, float]:
    """Return the two-step estimate, and its standard error near zero."""
    fit = two_step(steps)
    return (0.0, np.inf) if fit is None else (fit.coefficient / fit.sigma, fit.null_se / fit.sigma)
