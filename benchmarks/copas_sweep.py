"""Time a 20 by 20 sweep of the Copas model on the passive-smoking studies."""

from statistics import median
from timeit import repeat

import numpy as np

import bayes_sens as bs

STUDIES = bs.datasets.hackshaw1998()
GRID = {"p_least_precise": np.linspace(0.05, 0.7, 20), "p_most_precise": np.linspace(0.7, 0.99, 20)}


def sweep():
    return bs.MetaAnalysis(STUDIES, "yi", "vi", biases=[bs.meta.Copas("positive")]).sweep(GRID)


if __name__ == "__main__":
    print(f"{median(repeat(sweep, number=1, repeat=7)):.3f} s")
