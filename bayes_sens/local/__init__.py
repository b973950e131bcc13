"""Copas and Eguchi's (2005) local model uncertainty. Numbers in brackets are their equations."""

from typing import TYPE_CHECKING, Any

from bayes_sens.local._information import (
    bias,
    bias_bound,
    confounding_bound,
    efficiency,
    efficiency_matrix,
    eigenvalues,
    mar_bound,
    mcar_bound,
    worst_contrast,
    worst_direction,
)
from bayes_sens.local._region import ConfidenceRegion, confidence_region
from bayes_sens.local._widening import (
    conditional_coverage,
    epsilon_for_power,
    k_lambda,
    k_min,
    k_star,
    matching_sd,
    power,
    pseudovariance,
    unconditional_coverage,
)

if TYPE_CHECKING:
    from bayes_sens._local.coarsening import Coarsening

__all__ = [
    "Coarsening",
    "ConfidenceRegion",
    "bias",
    "bias_bound",
    "conditional_coverage",
    "confidence_region",
    "confounding_bound",
    "efficiency",
    "efficiency_matrix",
    "eigenvalues",
    "epsilon_for_power",
    "k_lambda",
    "k_min",
    "k_star",
    "mar_bound",
    "matching_sd",
    "mcar_bound",
    "power",
    "pseudovariance",
    "unconditional_coverage",
    "worst_contrast",
    "worst_direction",
]


def __getattr__(name: str) -> Any:
    # Coarsening builds on the engine, which itself imports this package.
    if name == "Coarsening":
        from bayes_sens._local.coarsening import Coarsening

        return Coarsening
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
