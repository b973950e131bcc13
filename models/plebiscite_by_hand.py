"""The Slovenian plebiscite written by hand in PyMC, with bounds from `bs.OwnModel`.

Three groups of don't-knows could have attended and voted yes. In each, the log odds of doing so are
those of the like people who answered both questions, plus ``delta``.
"""

import pymc as pm
import pytensor.tensor as pt

import bayes_sens as bs

answers = ["yes", "no", "don't know"]
counts = (
    bs.datasets.plebiscite()
    .fillna("don't know")
    .pivot_table("count", "attendance", "independence", aggfunc="sum")
    .loc[answers, answers]
    .to_numpy()
    .ravel()
)

with pm.Model(coords={"withheld": ["independence", "attendance", "both"]}) as model:
    cells = pm.Dirichlet("cells", [0.5] * 9)
    pm.Multinomial("counts", counts.sum(), cells, observed=counts)
    table = cells.reshape((3, 3))  # Attendance by independence.
    yes = table[0, 0]
    others = pt.stack([table[0, 1], table[1, 0], table[:2, :2].sum() - yes])
    unsure = pt.stack([table[0, 2], table[2, 0], table[2, 2]])
    delta = pm.Normal("delta", 0, 2, dims="withheld")
    pm.Deterministic("theta", yes + unsure @ pm.math.sigmoid(pt.log(yes / others) + delta))

problem = bs.OwnModel(model, sensitivity={"delta": 0.0}, estimands=["theta"])
priors = None  # The model's own.

if __name__ == "__main__":
    fit = problem.fit(priors, random_seed=1)
    print(fit.compare(), fit.explain("theta", value=0.5), sep="\n\n")
