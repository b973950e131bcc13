"""The Slovenian plebiscite: the share who would vote for independence, given the don't-knows."""

import pymc as pm

import bayes_sens as bs

problem = bs.BRDTable(
    bs.datasets.plebiscite(),
    variables={"attendance": ["yes", "no"], "independence": ["yes", "no"]},
    estimands={"theta": {"attendance": "yes", "independence": "yes"}, "nu": {"attendance": "no"}},
    counts="count",
    model=12,
)
priors = {"alpha_k": pm.Normal.dist(0, 2), "beta_k": pm.Normal.dist(0, 2)}

if __name__ == "__main__":
    fit = problem.fit(priors, random_seed=1)
    print(fit.compare(), fit.explain("theta", value=0.5), sep="\n\n")
