"""Lung cancer: how far women's longer survival depends on the prognosis of the censored."""

import pymc as pm

import bayes_sens as bs

lung = bs.datasets.lung()
lung = lung.assign(died=lung["status"] == 2, sex=lung["sex"].map({1: "men", 2: "women"}))

problem = bs.Censoring(
    "time ~ age + sex", lung, event="died", horizon=730, by={"sex": ["men", "women"]}
)

# Dropouts probably fare worse, and for much the same reasons in both groups.
priors = {
    ("eta_men", "eta_women"): pm.MvNormal.dist([0.4, 0.4], [[0.25, 0.15], [0.15, 0.25]]),
}

if __name__ == "__main__":
    fit = problem.fit(priors, random_seed=1)
    print(fit.compare().loc[["hazard_ratio", "rmst_difference"]])
    print(fit.explain())
