"""The return to education among married women, whose wages are seen only if they work."""

import pymc as pm

import bayes_sens as bs

problem = bs.Heckman(
    "log(wage) ~ educ + exper + I(exper**2)",
    bs.datasets.mroz(),
    selection="~ nwifeinc + educ + exper + I(exper**2) + age + kidslt6 + kidsge6",
)

# An illustration, not an elicited belief: women who would earn more are likelier to work.
priors = {"rho": pm.Normal.dist(0.2, 0.2)}

if __name__ == "__main__":
    print(problem.selection_test())
    fit = problem.fit(priors, random_seed=1)
    print(fit.compare().loc[["educ", "mean"]])
    print(fit.ignorance())
