"""Plots. Each takes and returns matplotlib axes, and leaves global settings alone."""

from bayes_sens._figures.compare import compare
from bayes_sens._figures.sweep import sweep
from bayes_sens._figures.tipping_map import tipping_map
from bayes_sens.plot._calibration import coverage, ranks
from bayes_sens.plot._confounder import confounder_contours
from bayes_sens.plot._heckman import heckman_profile
from bayes_sens.plot._joint_region import joint_region
from bayes_sens.plot._local import pseudovariance, widening_factors, working_region
from bayes_sens.plot._meta import confounding_intervals, copas_contour, forest, funnel
from bayes_sens.plot._priors import ignorance, implied, prior_posterior, prior_scale
from bayes_sens.plot._survival import survival
from bayes_sens.plot._tables import number_line

__all__ = [
    "compare",
    "confounder_contours",
    "confounding_intervals",
    "copas_contour",
    "coverage",
    "forest",
    "funnel",
    "heckman_profile",
    "ignorance",
    "implied",
    "joint_region",
    "number_line",
    "prior_posterior",
    "prior_scale",
    "pseudovariance",
    "ranks",
    "survival",
    "sweep",
    "tipping_map",
    "widening_factors",
    "working_region",
]
