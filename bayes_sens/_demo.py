"""The passive-smoking study, with all three of its biases."""

from typing import Any

import numpy as np
import pymc as pm

from bayes_sens import datasets
from bayes_sens._families.meta.problem import MetaAnalysis
from bayes_sens.meta import Confounding, Copas, Misclassification


def passive_smoking() -> tuple[MetaAnalysis, dict[str, Any]]:
    """Return the problem, and priors that illustrate it."""
    studies = datasets.hackshaw1998()
    # The exposure counts are not available: suppose two controls a case, and very large cohorts.
    studies["kappa"] = np.where(studies["design"] == "cohort", 0, 2 / 9 * studies["vi"])
    studies["name"] = studies["author"] + " " + studies["year"].astype(str)
    biases = [Confounding("kappa", sigma_x=0.5), Misclassification(exposed=0.5), Copas("positive")]
    problem = MetaAnalysis(
        studies, "yi", variance="vi", ratio=True, biases=biases, tau="DL", label="name"
    )
    return problem, {
        "p_least_precise": pm.Uniform.dist(0.3, 0.8),
        "p_most_precise": pm.Uniform.dist(0.8, 0.99),
        "rho": pm.Normal.dist(0.01, 0.01),
        "efficiency": pm.Uniform.dist(0.5, 0.9),
        "sensitivity": pm.Uniform.dist(0.8, 0.98),
        "specificity": pm.Uniform.dist(0.9, 0.99),
    }
