"""Whether the shape of the errors, rather than their mean, is what decides Heckman's ``rho``."""

import numpy as np
from scipy import special

from bayes_sens._engine.arrays import Array
from bayes_sens._regression.heckman_likelihood import Likelihood
from bayes_sens._regression.heckman_steps import Steps

SHAPE_ADVICE = (
    "Skewed errors mimic selection, so this holds only if they are truly normal. "
    'method="moments" leaves rho to the prior.'
)


def posterior_warning(steps: Steps, prior: Array, posterior: Array) -> str | None:
    """Compare draws of ``rho`` with what the prior and the two-step estimate alone would give."""
    estimate, se = _rho_from_the_mean(steps)
    precision = 1 / prior.var() + 1 / se**2
    centre = np.clip((prior.mean() / prior.var() + estimate / se**2) / precision, -1, 1)
    moved, narrowed = abs(posterior.mean() - centre), posterior.std()
    if moved * precision**0.5 > 2 or narrowed * precision**0.5 < 1 / 3:
        return (
            "The error distribution, not the prior, is deciding rho: it moved from "
            f"{prior.mean():.2f} (SD {prior.std():.2f}) to {posterior.mean():.2f} "
            f"(SD {posterior.std():.2g}). {SHAPE_ADVICE}"
        )
    return None


def likelihood_remarks(steps: Steps, likelihood: Likelihood) -> list[str]:
    """Point out several modes, and evidence against zero that the mean does not supply."""
    model, remarks = likelihood.model, []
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
    fit = steps.two_step
    return (0.0, np.inf) if fit is None else (fit.estimate[-1], fit.null_se / fit.sigma)
