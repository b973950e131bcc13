"""Passive smoking and lung cancer: 37 studies, under three biases at once."""

import numpy as np
import pymc as pm

import bayes_sens as bs

studies = bs.datasets.hackshaw1998()
# The exposure counts are not available: suppose two controls a case, and very large cohorts.
studies["kappa"] = np.where(studies["design"] == "cohort", 0, 2 / 9 * studies["vi"])

problem = bs.MetaAnalysis(
    studies,
    "yi",
    variance="vi",
    ratio=True,
    tau="DL",
    biases=[
        bs.meta.Confounding("kappa", sigma_x=0.5),
        bs.meta.Misclassification(exposed=0.5),
        bs.meta.Copas("positive"),
    ],
)

# These priors are illustrations, not elicited beliefs.
priors = {
    "p_least_precise": pm.Uniform.dist(0.3, 0.8),
    "p_most_precise": pm.Uniform.dist(0.8, 0.99),
    "rho": pm.Normal.dist(0.01, 0.01),
    "efficiency": pm.Uniform.dist(0.5, 0.9),
    "sensitivity": pm.Uniform.dist(0.8, 0.98),
    "specificity": pm.Uniform.dist(0.9, 0.99),
}

if __name__ == "__main__":
    print(problem.tipping_point("effect", "rho", at={"efficiency": 0.5}, interval="wald"))
    fit = problem.fit(priors, random_seed=1)
    print(fit.compare(interval="wald"))
    print(fit.ignorance())
