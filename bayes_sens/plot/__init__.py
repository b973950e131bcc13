"""Plots. Each takes and returns matplotlib axes, and leaves global settings alone."""

from bayes_sens.plot._compare import compare
from bayes_sens.plot._joint_region import joint_region
from bayes_sens.plot._priors import ignorance, implied, prior_posterior, prior_scale
from bayes_sens.plot._sweep import sweep
from bayes_sens.plot._tipping_map import tipping_map

__all__ = [
    "compare",
    "ignorance",
    "implied",
    "joint_region",
    "prior_posterior",
    "prior_scale",
    "sweep",
    "tipping_map",
]
