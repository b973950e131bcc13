"""PreliZ's distributions as PyMC's, with the same densities. PreliZ itself is not imported."""

from typing import Any

import pymc as pm

from bayes_sens._core.errors import InputError


def as_pymc(label: str, given: Any) -> Any:
    """Convert a PreliZ distribution, or anything with ``to_pymc()``. Return the rest as it is."""
    try:
        return _converted(given)
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"The prior on {label}, {type(given).__name__}, has no PyMC form ({error}). Give a "
            "PyMC distribution; pm.Truncated.dist and bs.prior.between keep one within limits."
        ) from None


def _converted(given: Any) -> Any:
    if not type(given).__module__.startswith("preliz."):
        return given.to_pymc() if hasattr(given, "to_pymc") else given
    if not given.is_frozen:
        raise ValueError("it lacks an argument")
    # PreliZ's own to_pymc lacks the multivariate ones, and needs a name inside a model.
    match name := type(given).__name__:
        case "MvNormal":
            return pm.MvNormal.dist(given.mu, cov=given.cov)
        case "Dirichlet":
            return pm.Dirichlet.dist(given.alpha)
        case "Mixture":
            return pm.Mixture.dist(given.weights, [_converted(part) for part in given.dist])
        case "Truncated" | "Censored":
            return getattr(pm, name).dist(_converted(given.dist), given.lower, given.upper)
        case "Hurdle":
            family = getattr(pm, f"Hurdle{type(given.dist).__name__}")
            return family.dist(given.psi, **given.dist.params_dict)
        case "AsymmetricLaplace":
            # PyMC's b is a rate, and PreliZ's a scale. At the mode, f = rate / (κ + 1/κ).
            rate = given.pdf(given.mu) * (given.kappa + 1 / given.kappa)
            return pm.AsymmetricLaplace.dist(kappa=given.kappa, mu=given.mu, b=rate)
    return getattr(pm, name).dist(**given.params_dict)
