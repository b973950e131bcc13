"""Data as people save and type them, on every family, from pandas and from polars."""

import io
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytest
from families import (
    ARMS,
    COMPLETE,
    FAMILIES,
    INCOMPLETE,
    META,
    REGRESSIONS,
    SURVIVAL,
    TABLES,
    on,
    people,
    regression,
)

import bayes_sens as bs

LIBRARIES = pytest.mark.parametrize("library", [pd.DataFrame, pl.from_pandas], ids=["pd", "pl"])


def as_typed(data):
    """Every value as text, in changing capitals and with stray spaces."""
    text = data.astype(object).where(data.notna(), "").map(str)
    text.iloc[1::5] = text.iloc[1::5].map(lambda value: f" {value.upper()}\N{NO-BREAK SPACE}")
    return text


def as_categories(data):
    return data.astype(dict.fromkeys(data.select_dtypes(exclude=["number", "bool"]), "category"))


def from_csv(data):
    return io.BytesIO(data.to_csv(index=False, lineterminator="\r\n").encode("utf-8-sig"))


def with_nan_for_null(data):
    return pl.from_pandas(data, nan_to_null=False).with_columns(
        pl.col(pl.Float64).fill_null(np.nan)
    )


STORAGE = {
    "repeated index": lambda d: d.set_axis([7] * len(d)),
    "headings": lambda d: d.rename(columns=lambda name: f" {name.upper()} "),
    "unused columns": lambda d: pd.concat([d, pd.DataFrame(columns=["note"] * 2)], axis=1),
    "text": as_typed,
    "objects": lambda d: d.astype(object).where(d.notna(), None),
    "pd.NA": lambda d: d.astype(object).where(d.notna(), pd.NA),
    "nullable": lambda d: d.convert_dtypes(),
    "arrow": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
    "categories": lambda d: as_categories(as_typed(d) if "a" in d else d),
    "csv": lambda d: pd.read_csv(from_csv(d)),
    "polars": pl.from_pandas,
    "polars NaN": with_nan_for_null,
    "polars text": lambda d: pl.from_pandas(as_typed(d)),
    "polars categories": lambda d: pl.from_pandas(as_categories(d)),
    "polars decimals": lambda d: pl.from_pandas(d).cast({pl.Float64: pl.Decimal(30, 12)}),
    "polars lists": lambda d: pl.from_pandas(d).select(pl.lit([1, 2]).alias("tags"), pl.all()),
    "polars csv": lambda d: pl.read_csv(from_csv(d)),
}


@pytest.mark.parametrize("storage", STORAGE)
@on(FAMILIES)
def test_storage_and_spelling_do_not_matter(family, storage):
    data = STORAGE[storage](family.load())
    before = pickle.loads(pickle.dumps(data))
    family.assert_same(family.result(family.make(data)))
    assert data.equals(before)


@pytest.mark.parametrize("saved", [pd.DataFrame, as_typed, pl.from_pandas])
@on(REGRESSIONS | META)
def test_blank_rows_are_skipped(family, saved):
    data = family.load()
    problem = family.make(saved(data.reindex([-1, *data.index, -2])))
    family.assert_same(family.result(problem))


def test_skipped_rows_are_reported():
    problem = regression(bs.HiddenConfounder, ["t"], people().reindex(range(-2, 100)))
    assert "Empty rows skipped: 2" in repr(problem)


def test_a_blank_row_is_a_missing_outcome_when_there_are_no_covariates():
    problem = bs.MissingOutcome("y ~ 1", pd.DataFrame({"y": [1, 2, 3, 6, None]}))
    assert problem.estimate({"delta": 5}).loc["mean", "estimate"] == pytest.approx(4)


@LIBRARIES
@on(REGRESSIONS)
def test_names_are_only_text(family, library):
    labels = {"north": "<script>", "south": "$x$", "west": "a"}
    data = family.load().replace({"site": labels}).rename(columns={"site": "site de l'étude"})
    formula = f"y ~ {'arm' if family.levels else 't'} + x + `site de l'étude`"
    problem = family.make(library(data), formula=formula)
    family.assert_same(family.result(problem))
    assert "<script>" not in problem._repr_html_() + problem.estimate(family.at)._repr_html_()


@LIBRARIES
@on(TABLES)
def test_everyone_in_a_table_is_counted(family, library):
    data = pd.DataFrame({"a": ["yes", "yes", None, "no"], "b": ["yes", None, "no", "no"]})
    bounds = family.make(library(data)).bounds()
    assert bounds.loc[("both", "worst_case"), ["lower", "upper"]].tolist() == [0.25, 0.5]


@LIBRARIES
@pytest.mark.parametrize("code", ["Don't know", "*", -9])
@on(TABLES)
def test_a_code_for_no_answer_must_be_listed(family, code, library):
    data = library(family.load().fillna(str(code)))
    family.assert_same(family.result(family.make(data, missing=[code])))
    with pytest.raises(bs.InputError, match=r"'a' has .*missing="):
        family.make(data)


@LIBRARIES
@pytest.mark.parametrize("empty", ["a == 'yes' and b == 'no'", "a != a and b == b", "a == 'no'"])
@on(TABLES)
def test_an_empty_cell_pattern_or_level_stays_inside_the_worst_case(family, empty, library):
    data = family.load()
    bounds = family.make(library(data.drop(data.query(empty).index))).bounds().loc["both"]
    assert np.isfinite(bounds[["lower", "upper"]]).all(axis=None)
    lower, upper = bounds.loc[["worst_case", "ignorance"], ["lower", "upper"]].to_numpy().T
    assert lower[0] - 1e-6 <= lower[1] <= upper[1] <= upper[0] + 1e-6


@LIBRARIES
@on(TABLES | INCOMPLETE | SURVIVAL)
def test_with_nothing_missing_ignorance_has_no_width(family, library):
    data = family.load().dropna()
    data = data.assign(died=1, left=False) if "died" in data else data
    bounds = family.make(library(data)).bounds(family.ranges)
    assert np.isfinite(bounds[["lower", "upper"]]).all(axis=None)
    ignorance = bounds.xs("ignorance", level="method")
    np.testing.assert_allclose(ignorance["lower"], ignorance["upper"], atol=1e-7)


def in_row_7(column, value):
    def change(data):
        values = (
            data[column].map(str, na_action="ignore") if isinstance(value, str) else data[column]
        )
        return data.assign(**{column: values.mask(data.index == 7, value)})

    return change


def mostly_na(data):
    return data.assign(x=data.x.round(1).map(str).mask(data.index > 50, "NA"))


def as_dates(data):
    return data.assign(x=pd.to_datetime(data.index % 9, unit="D").date)


def five_rows(data):
    return data.dropna().groupby(["site", "t"]).head(1)[:5]


def separated(data):
    return data.assign(x=data.x.abs() * (2 * data.y.fillna(0) - 1))


BINARY = {name: family for name, family in REGRESSIONS.items() if "binomial" in name}
WEIGHTED = TABLES | COMPLETE | INCOMPLETE | SURVIVAL
FAULTS = {
    "no rows": (FAMILIES, lambda d: d[:0], "no rows"),
    "absent column": (FAMILIES, lambda d: d.iloc[:, 1:], "'[ay]' is not in the data"),
    "decimal comma": (REGRESSIONS | META, in_row_7("y", "1,5"), "'y'.*'1,5' in row 7"),
    "infinite outcome": (REGRESSIONS | META, in_row_7("y", np.inf), "'y'.*inf in row 7"),
    "missing outcome": (COMPLETE | SURVIVAL | META, in_row_7("y", np.nan), "'y'.*row 7"),
    "no outcome": (REGRESSIONS | META, lambda d: d.assign(y=np.nan), "'y'"),
    "no answer": (TABLES, lambda d: d.assign(b=None), "Nothing is observed on 'b'"),
    "missing covariate": (REGRESSIONS, in_row_7("x", np.nan), "'x'.*row 7"),
    "blank category": (
        REGRESSIONS,
        lambda d: d.assign(site=d.site.mask(d.index == d.y.first_valid_index(), " ")),
        "'site'.*row",
    ),
    "covariate in percent": (REGRESSIONS, in_row_7("x", "12%"), "'x'.*'12%' in row 7"),
    "covariate mostly NA": (REGRESSIONS, mostly_na, "'x'.*plain numbers.*'NA'"),
    "covariate with a unit": (
        REGRESSIONS,
        lambda d: d.assign(x=d.x.map("{:.1f} kg".format)),
        "'x'.* kg'",
    ),
    "comma and exponent": (
        COMPLETE,
        lambda d: d.assign(x=[f"{i % 9},5E+02" for i in d.index]),
        "'x'.*plain",
    ),
    "lists": (REGRESSIONS, lambda d: d.assign(x=[[1]] * len(d)), "'x' holds lists"),
    "dates": (REGRESSIONS, as_dates, "'x'.*dates"),
    "durations": (SURVIVAL, lambda d: d.assign(y=pd.to_timedelta(d.y, "D")), "'y'.*Timedelta.days"),
    "constant": (REGRESSIONS, lambda d: d.assign(x=2.5), "'x' is constant"),
    "one level": (REGRESSIONS, lambda d: d.assign(site="west"), "'site' is constant"),
    "collinear": (REGRESSIONS, lambda d: d.assign(x=1 - 2 * d.t), "'x' is collinear with '(t|arm)"),
    "separation": (BINARY, separated, "separation.*'x'"),
    "few rows": (REGRESSIONS, five_rows, "rows|follow-up"),
    "one study": (META, lambda d: d[:1], "at least 2"),
    "no events": (SURVIVAL, lambda d: d.assign(died=0), "no events"),
    "arm without events": (
        {name: family for name, family in SURVIVAL.items() if "cox" not in name},
        lambda d: d.assign(died=d.died * d.t),
        "no events.*'placebo'",
    ),
    "arm unobserved": (
        {name: family for name, family in INCOMPLETE.items() if "missing" in name},
        lambda d: d.assign(y=d.y.mask(d.t == 1)),
        "'arm' is 'drug'",
    ),
    "negative time": (SURVIVAL, in_row_7("y", -1), "'y'.*zero or more.*row 7"),
    "error of zero": (META, in_row_7("se", 0), "'se' must be positive.*row 7"),
    "negative error": (META, in_row_7("se", -1), "'se' must be positive.*row 7"),
}


@pytest.mark.parametrize(
    ("fault", "name"), [(fault, name) for fault, case in FAULTS.items() for name in case[0]]
)
def test_a_fault_is_named(fault, name):
    family, (_, change, message) = FAMILIES[name], FAULTS[fault]
    data = change(family.load())
    for given in (data, pl.from_pandas(data)):
        with pytest.raises(bs.InputError, match=message):
            family.make(given)


@LIBRARIES
@on(WEIGHTED)
def test_a_count_that_is_no_count_is_named(family, library):
    for count in (-1, 0.5, np.inf, np.nan):
        data = in_row_7("n", count)(family.load().assign(n=1.0))
        with pytest.raises(bs.InputError, match=r"'n'.* in row 7"):
            family.make(library(data), weights="n")


@on(FAMILIES)
def test_a_bad_prior_is_named(family):
    first = next(iter(family.ranges))
    with pytest.raises(bs.InputError, match=f"'misspelt'.*{first}"):
        family.problem.fit(family.at | {"misspelt": 1})
    with pytest.raises(bs.InputError, match=f"{first}.*not a proper"):
        family.problem.fit(family.at | {first: pm.Normal.dist(0, -1)})


@on({name: family for name, family in FAMILIES.items() if "rho" in family.ranges})
def test_a_normal_prior_on_a_correlation_is_truncated(family):
    fit = family.problem.fit(
        family.at | {"rho": pm.Normal.dist(0, 0.45)}, 250, sampler="direct", random_seed=1
    )
    assert np.abs(fit.draws("rho")).max() < 1
    assert "2.6% of its mass lost" in repr(fit)


@LIBRARIES
def test_labels_that_look_like_numbers_can_be_declared(library):
    family = INCOMPLETE["missing outcome, gaussian"]
    sites, doses = {"north": "1", "south": "2", "west": "3+"}, ["<5%", "10%"]
    data = family.load().replace({"site": sites, "arm": dict(zip(ARMS, doses, strict=True))})
    with pytest.raises(bs.InputError, match=r"'3\+'.*C\(site\)"):
        family.make(library(data), doses)
    problem = family.make(library(data), doses, "y ~ arm + x + C(site)")
    at = dict(zip(problem.parameters, family.at.values(), strict=True))
    np.testing.assert_allclose(problem.estimate(at), family.problem.estimate(family.at))


@LIBRARIES
@pytest.mark.parametrize("stored", [int, str])
def test_long_identifiers_stay_apart(library, stored):
    data = people().assign(home=lambda d: d.index // 2)
    short, long = (
        regression(
            bs.HiddenConfounder,
            ["t"],
            library(own.convert_dtypes().reindex([*own.index, -1])),
            cluster="home",
        ).estimate()
        for own in (data, data.assign(home=(data.home + 10**18).astype(stored)))
    )
    np.testing.assert_allclose(long, short)


def test_a_polars_information_is_matched_by_its_headings():
    complete, incomplete = (pl.DataFrame(np.diag(d), ["b", "a"]) for d in ([4.0, 1], [2, 0.9]))
    problem = bs.LocalMisspecification({"a": 0, "b": 1}, complete, incomplete, 9)
    np.testing.assert_allclose(problem.efficiency(), [0.9, 0.5])
