"""Lung cancer survival, with a prior on how far death and censoring depend on each other."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm

import bayes_sens as bs

lung = bs.datasets.lung()
data = pd.DataFrame({"years": lung["time"] / 365.25, "died": lung["status"] == 2})

with pm.Model() as complete:
    hazard = pm.HalfNormal("hazard", 2)
    pm.Deterministic("median", np.log(2) / hazard)
    pm.Exponential("death", hazard)
    pm.Exponential("exit", pm.HalfNormal("exit_rate", 2))

# The two grids interleave, so that no cell is a tie, and are finest where most of the data lie.
points = 0.5 * np.expm1(np.linspace(0, 4.2, 160))
coarsening = bs.local.Coarsening(
    complete,
    grid={"death": points[1:130:2], "exit": points[::2]},
    h=lambda death, exit: {"years": np.minimum(death, exit), "died": death < exit},
)
problem = coarsening.local(data)
priors = {"epsilon": pm.Normal.dist(0, problem.epsilon_for_power(0.5) / 2)}

if __name__ == "__main__":
    print(problem.summary(epsilon=0.1))
    print(problem.fit(priors, random_seed=1).compare().loc["median"])
    tilted = coarsening.model(data, priors["epsilon"], direction="hazard")
    print(az.summary(pm.sample(model=tilted, random_seed=1), ci_prob=0.95))
