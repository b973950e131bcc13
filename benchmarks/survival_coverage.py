"""Coverage of `Censoring` where no simple hazard fits, with the true eta hidden from the data.

Each cell gives the coverage of the 95% confidence interval, then of the posterior's.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import pandas as pd

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import bayes_sens as bs
from benchmarks.output import header, row

HORIZON = 24
T = np.append(0, np.geomspace(1e-6, 40, 20_000))
RATE = np.log(2) / 10
# Each arm's survival function under follow-up.
SHAPES = {
    "cured fraction": [cured + (1 - cured) * np.exp(-T / 5) for cured in (0.4, 0.55)],
    "early deaths": [0.15 * np.exp(-T / 0.3) + 0.85 * np.exp(-((T / s) ** 2.5)) for s in (30, 36)],
    "delayed effect": [np.exp(-RATE * T), np.exp(-RATE * np.minimum(T, 3.6 + 0.4 * T))],
    "crossing hazards": [np.exp(-((T / 24) ** 1.5)), np.exp(-((T / 45) ** 0.6))],
}
SHOWN = ["survival[0]", "survival[1]", "survival_difference", "rmst_difference", "hazard_ratio"]


def trial(rng, size, shape, eta, slope):
    """Return follow-up with dropout and staggered entry, and the lifetimes that it hides."""
    arm = np.arange(size) % 2
    x = rng.normal(size=size)
    leaves = rng.exponential(60 * np.exp(-slope * x))
    ends = rng.uniform(6, 36, size)
    needed = rng.exponential(size=size) * np.exp(-slope * x)
    life = np.empty(size)
    for code, survival in enumerate(SHAPES[shape]):
        own = arm == code
        spent = np.interp(leaves[own], T, -np.log(survival))
        shifted = (needed[own] > spent) & (leaves < ends)[own]
        total = np.where(shifted, spent + (needed[own] - spent) * np.exp(-eta[code]), needed[own])
        life[own] = np.interp(total, -np.log(survival), T)
    time = np.minimum.reduce([life, leaves, ends])
    columns = {"time": time, "died": time == life, "left": time == leaves, "life": life}
    return pd.DataFrame(columns | {"arm": arm, "x": x})


def analyse(data, slope, family="cox"):
    formula = "time ~ arm" + " + x" * bool(slope)
    return bs.Censoring(formula, data, "died", HORIZON, "left", {"arm": [0, 1]}, family)


def truth(data, slope):
    alive = (data.life > HORIZON).groupby(data.arm).mean()
    lived = data.life.clip(upper=HORIZON).groupby(data.arm).mean()
    end = data.time.mask(data.left & (data.time < HORIZON), HORIZON)
    followed = data.assign(time=np.minimum(data.life, end), died=data.life <= end, left=False)
    ratio = np.exp(analyse(followed, slope).coefficients().loc["arm", "estimate"])
    return np.array([*alive, alive[1] - alive[0], lived[1] - lived[0], ratio])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--replications", type=int, default=1000)
    parser.add_argument("--slope", type=float, default=0.0, help="of a covariate, if any")
    parser.add_argument("--family", default="cox")
    options = parser.parse_args()
    header("Hazard", "True eta", *SHOWN)
    for seed, shape in enumerate(SHAPES):
        for eta in ((0, 0), (1, -1) if seed % 2 else (-1, 1)):
            rng = np.random.default_rng([seed, 1 + eta[0]])
            true = truth(trial(rng, 1_000_000, shape, eta, options.slope), options.slope)
            at = {"eta_0": eta[0], "eta_1": eta[1]}
            covered = []
            for _ in range(options.replications):
                data = trial(rng, options.rows, shape, eta, options.slope)
                problem = analyse(data, options.slope, options.family)
                interval = problem.estimate(at).loc[SHOWN, ["lower", "upper"]].to_numpy().T
                fit = problem.fit(at, 2000, 1, "direct", rng, progressbar=False)
                draws = [fit.draws(name).values.ravel() for name in SHOWN]
                limits = [interval, np.quantile(draws, [0.025, 0.975], axis=1)]
                covered.append([(lower <= true) & (true <= upper) for lower, upper in limits])
            shares = 100 * np.mean(covered, axis=0).T
            row(shape, f"{eta[0]}, {eta[1]}", *(f"{a:.1f}, {b:.1f}" for a, b in shares))


if __name__ == "__main__":
    main()
