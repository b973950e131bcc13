"""Beat the Blues: a trial of therapy for depression that lost half its patients by month 8."""

import pymc as pm

import bayes_sens as bs

problem = bs.MissingOutcome(
    "bdi_8m ~ treatment + bdi_pre",
    bs.datasets.btheb(),
    by={"treatment": ["TAU", "BtheB"]},
    outcome_range=(0, 63),
)

# An illustration, not an elicited belief: dropouts score a little worse, alike in both arms.
priors = bs.prior.correlated(
    {"delta_TAU": pm.Normal.dist(2, 3), "delta_BtheB": pm.Normal.dist(2, 3)}, 0.5
)

if __name__ == "__main__":
    print(problem.tipping_point("difference", "delta_BtheB"))
    print(problem.benchmark())
    fit = problem.fit(priors, random_seed=1)
    print(fit.compare().loc["difference"])
    print(fit.probability("difference", below=0))
