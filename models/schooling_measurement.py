"""The return to schooling among 428 working women, if years of schooling are misreported."""

import pymc as pm

import bayes_sens as bs

working = bs.datasets.mroz().query("inlf == 1")
problem = bs.MeasurementError("lwage ~ educ + exper + I(exper**2) + city", working, "educ")

# An illustration, not an elicited belief: about a seventh of the variance is error.
priors = {"reliability": pm.Beta.dist(34, 6)}

if __name__ == "__main__":
    print(problem.parameters["reliability"])
    fit = problem.fit(priors, random_seed=1)
    print(fit.compare().loc["educ"])
    print(fit.ignorance())
