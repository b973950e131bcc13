"""Copas and Eguchi's (2005) local model uncertainty. Numbers in brackets are their equations."""

from bayes_sens._families.local.coarsening import Coarsening
from bayes_sens._theory.information import (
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
from bayes_sens._theory.region import ConfidenceRegion, confidence_region
from bayes_sens._theory.widening import (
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
