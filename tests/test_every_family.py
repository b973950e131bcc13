"""Messy versions of each family's data, from pandas and from polars."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import bayes_sens as bs

ARMS = {"treatment": ["TAU", "BtheB"]}


def wages():
    return bs.datasets.mroz().dropna().reset_index(drop=True)


def patients():
    data = bs.datasets.lung()
    return data.assign(died=data["status"] - 1)


# The data, the problem, and a departure from its assumption.
FAMILIES = {
    "table": (
        bs.datasets.plebiscite,
        lambda d: bs.IncompleteTable(
            d, {"attendance": ["yes", "no"]}, {"p": {"attendance": "no"}}, "count"
        ),
        {"delta_attendance": 1},
    ),
    "missing outcome": (
        bs.datasets.btheb,
        lambda d: bs.MissingOutcome("bdi_8m ~ treatment + bdi_pre", d, by=ARMS),
        {"delta_TAU": 2},
    ),
    "heckman": (
        bs.datasets.mroz,
        lambda d: bs.Heckman("lwage ~ educ", d, "~ educ + kidslt6"),
        {"rho": 0.3},
    ),
    "confounder": (
        wages,
        lambda d: bs.HiddenConfounder("lwage ~ educ + age", d, "educ"),
        {"rho": 0.2, "rho_outcome": 0.3},
    ),
    "measurement": (
        wages,
        lambda d: bs.MeasurementError("lwage ~ educ + age", d, "educ"),
        {"reliability": 0.8},
    ),
    "censoring": (patients, lambda d: bs.Censoring("time ~ age", d, "died", 365), {"eta": 0.5}),
    "meta": (
        bs.datasets.bcg,
        lambda d: bs.MetaAnalysis(d, "yi", "vi", biases=[bs.meta.StepSelection("negative")]),
        {"selection_ratio": 2},
    ),
}


def as_typed(data):
    return data.map(lambda value: "" if pd.isna(value) else f" {value} ")


CHANGES = {
    "shuffled": lambda d: d.sample(frac=1, random_state=1).set_axis([7] * len(d)),
    "blank rows": lambda d: d.reindex([-1, *d.index, -2]),
    "text": as_typed,
    "arrow": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
    "unused column": lambda d: d.assign(note=np.nan),
    "polars": pl.from_pandas,
    "polars with blank rows": lambda d: pl.from_pandas(d.reindex([*d.index, -1])),
    "polars text": lambda d: pl.from_pandas(as_typed(d)),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("family", FAMILIES)
def test_messy_data_give_the_clean_result(family, change):
    load, make, at = FAMILIES[family]
    found, expected = (make(data).estimate(at) for data in (CHANGES[change](load()), load()))
    np.testing.assert_allclose(found.astype(float), expected.astype(float), rtol=1e-5)


def test_a_blank_row_is_a_missing_outcome_when_there_are_no_covariates():
    problem = bs.MissingOutcome("y ~ 1", pd.DataFrame({"y": [1, 2, 3, 6, None]}))
    assert problem.estimate({"delta": 5}).loc["mean", "estimate"] == pytest.approx(4)


def test_skipped_rows_are_reported():
    load, make, _ = FAMILIES["confounder"]
    assert "Empty rows skipped: 2" in repr(make(CHANGES["blank rows"](load())))
