"""The return to schooling among 428 working women, with ability unmeasured."""

import bayes_sens as bs

working = bs.datasets.mroz().query("inlf == 1")
problem = bs.HiddenConfounder("lwage ~ educ + exper + I(exper**2) + age + city", working, "educ")

# An illustration, not an elicited belief: ability is up to three times as strong as the covariates.
benchmark = problem.benchmark(["exper", "age", "city"], times=[1, 2, 3])
priors = benchmark.to_priors(direction="against")

if __name__ == "__main__":
    print(problem.robustness_value())
    print(benchmark)
    fit = problem.fit(priors, random_seed=1)
    print(fit.compare())
    print(fit.probability("effect", above=0.05))
