"""Small problems for the tests of explanations, plots and files."""

from functools import cache

import pymc as pm

import bayes_sens as bs

ANSWERS = {"attendance": ["yes", "no"], "independence": ["yes", "no"]}
SHARES = {"theta": {"attendance": "yes", "independence": "yes"}, "nu": {"attendance": "no"}}


def plebiscite(model=12, estimands=SHARES):
    data = bs.datasets.plebiscite()
    return bs.BRDTable(data, variables=ANSWERS, estimands=estimands, counts="count", model=model)


@cache
def plebiscite_fit(model=12, sd=2):
    problem = plebiscite(model)
    return problem.fit({name: pm.Normal.dist(0, sd) for name in problem.parameters}, random_seed=1)


@cache
def shifted_mean(mean=0.0, sd=5.0):
    """A mean that is linear in its one parameter, so that every finding has a closed form."""
    problem = bs.MissingOutcome("bdi_8m ~ 1", bs.datasets.btheb())
    return problem.fit({"delta": pm.Normal.dist(mean, sd)}, random_seed=1)


@cache
def publication_fit():
    studies, bias = bs.datasets.hackshaw1998(), bs.meta.StepSelection("positive")
    problem = bs.MetaAnalysis(studies, "yi", "vi", ratio=True, biases=[bias])
    return problem.fit({"selection_ratio": pm.Uniform.dist(1, 12)}, random_seed=1)
