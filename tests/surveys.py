"""Tables from Molenberghs, Kenward and Goetghebeur (2001), and ways to build others."""

from itertools import product

import numpy as np
import pandas as pd

import bayes_sens as bs

YES_NO = ["yes", "no"]
TWO = {"attendance": YES_NO, "independence": YES_NO}
THREE = {"secession": YES_NO} | TWO
ESTIMANDS = {"theta": {"attendance": "yes", "independence": "yes"}, "nu": {"attendance": "no"}}

# Rows are the first variable's yes, no and missing; columns are the second's.
PLEBISCITE = [[1439, 78, 159], [16, 16, 32], [144, 54, 136]]
MISCOUNTED = [[1439, 78, 159], [16, 18, 32], [144, 54, 136]]
# Kenward, Goetghebeur and Molenberghs (2001), Statistical Modelling 1, 31-48.
FLUVOXAMINE = [[89, 13, 26], [57, 65, 49], [2, 0, 14]]


def frame(counts):
    data = pd.DataFrame(product([*YES_NO, None], repeat=2), columns=list(TWO))
    return data.assign(count=np.ravel(counts))


def people(counts):
    data = frame(counts)
    return data.loc[data.index.repeat(data["count"]), list(TWO)]


def brd(counts, model, estimands=ESTIMANDS, **options):
    return bs.BRDTable(frame(counts), TWO, estimands, counts="count", model=model, **options)


def incomplete(counts, estimands=ESTIMANDS):
    return bs.IncompleteTable(frame(counts), TWO, estimands, counts="count")


def ends(table, estimand, method):
    return table.loc[(estimand, method), ["lower", "upper"]].to_numpy(dtype=float)


def odds_ratio(p):
    return p[0, 0] * p[1, 1] / (p[0, 1] * p[1, 0])


def conditional(p):
    return p[0, 0] / p[0].sum()
