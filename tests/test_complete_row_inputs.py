"""Awkward inputs, on every kind of HiddenConfounder and MeasurementError."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bayes_sens as bs

RATES = {"sensitivity": 0.9, "specificity": 0.95}
KINDS = {
    "confounder": (bs.HiddenConfounder, ["t"], {"rho": 0.2, "rho_outcome": 0.3}),
    "outcome": (bs.MeasurementError, ["y", "t"], {"gamma": 0.0}),
    "reliability": (bs.MeasurementError, ["x"], {"reliability": 0.85}),
    "misclassified": (bs.MeasurementError, ["t"], RATES),
}


class Case:
    def __init__(self, kind, family):
        self.kind, self.family, (self.build, self.names, self.at) = kind, family, KINDS[kind]
        rng = np.random.default_rng(0)
        x, site = rng.normal(size=240), rng.choice(["north", "south", "west"], 240)
        t = 1 * (x + rng.logistic(size=240) > 0)
        y = 0.7 * t + 0.5 * x + rng.logistic(size=240)
        y = 1 * (y > 0) if family == "binomial" else y
        self.data = pd.DataFrame({"y": y, "t": t, "x": x, "site": site})

    def problem(self, data, formula="y ~ t + x + site", **options):
        return self.build(formula, data, *self.names, family=self.family, **options)

    def result(self, data, *formula, **options):
        """Return the treatment's estimate, error and limits."""
        table = self.problem(data, *formula, **options).estimate(self.at)
        return table.iloc[min(1, len(table) - 1), :4].to_numpy()

    def same(self, found, expected):
        # Which rows stand in for the rest can change with the coding of the covariates.
        stands_in = (self.kind, self.family) == ("misclassified", "binomial")
        np.testing.assert_allclose(
            found, expected, atol=(2e-3 if stands_in else 1e-4) * expected[1]
        )


@pytest.fixture(
    scope="module",
    params=[(kind, family) for kind in KINDS for family in ("gaussian", "binomial")],
    ids="-".join,
)
def case(request):
    return Case(*request.param)


def test_storage_spelling_and_names_do_not_matter(case):
    data, expected = case.data, case.result(case.data)
    spelt = [[s, f" {s.upper()} ", s.title()][i % 3] for i, s in enumerate(data.site)]
    for variant in (
        pl.from_pandas(data),
        data.convert_dtypes(),
        data.convert_dtypes(dtype_backend="pyarrow"),
        data.assign(site=spelt, unused=np.nan, t=data.t == 1, x=data.x.map(repr)),
        data.assign(site=data.site.map({"north": "z", "south": "<script>", "west": "$x$"})),
        data.assign(site=pd.Categorical(data.site, ["west", "nobody", "north", "south"])),
        data.assign(x=data.x + 1e6),
    ):
        case.same(case.result(variant), expected)
    renamed = data.rename(columns={"site": "région sanitaire"})
    case.same(case.result(renamed, "y ~ t + x + `région sanitaire`"), expected)


@given(seed=st.integers(0, 1000))
def test_counts_equal_shuffled_rows(case, seed):
    counts = np.random.default_rng(seed).integers(4, size=240)
    rows = case.data.loc[case.data.index.repeat(counts)].sample(frac=1, random_state=seed)
    before = rows.copy()
    case.same(case.result(case.data.assign(n=counts), weights="n"), case.result(rows))
    pd.testing.assert_frame_equal(rows, before)


@pytest.mark.parametrize("kind", KINDS)
def test_the_posterior_scales_with_the_outcome(kind):
    case = Case(kind, "gaussian")
    small, large = (
        case.problem(case.data.assign(y=unit * case.data.y)).fit(case.at, random_seed=1)
        for unit in (1, 1e6)
    )
    name = "effect" if kind == "confounder" else "t"
    np.testing.assert_allclose(large.draws(name) / 1e6, small.draws(name), atol=1e-7)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda d: d.assign(x=d.x.mask(d.index == 7)), {}, "'x'.*row 7"),
        (lambda d: d.assign(y=d.y.mask(d.index == 7)), {}, "'y'.*row 7"),
        (lambda d: d.assign(site=d.site.mask(d.index == 7, "")), {}, "'site'.*row 7"),
        (lambda d: d.assign(x=d.x.map(repr).mask(d.index == 7, "1,5")), {}, "'x'.*'1,5'"),
        (lambda d: d.assign(x=2.0), {}, "'x' is constant"),
        (lambda d: d.assign(x=2 * d.t), {}, "'x' (is collinear with 't'|has two values)"),
        (lambda d: d.assign(y=1), {}, "outcome"),
        (lambda d: d.assign(y=d.t), {}, "separation|exactly"),
        (lambda d: d.groupby("site").head(1), {}, "more rows than"),
        (lambda d: d.assign(n=0), {"weights": "n"}, "rows"),
        (lambda d: d.assign(n=np.where(d.index == 7, -1, 1)), {"weights": "n"}, "row 7"),
        (lambda d: d.assign(n=1.5), {"weights": "n"}, "whole numbers"),
        (lambda d: d.assign(unit=1), {"cluster": "unit"}, "cluster"),
    ],
)
def test_refusals(case, change, options, message):
    with pytest.raises(bs.InputError, match=message):
        case.problem(change(case.data), **options)
