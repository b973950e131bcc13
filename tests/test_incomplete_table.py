from itertools import product

import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytest
from contract import Contract
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from surveys import (
    ESTIMANDS,
    PLEBISCITE,
    THREE,
    TWO,
    YES_NO,
    brd,
    conditional,
    ends,
    frame,
    incomplete,
    odds_ratio,
    people,
)

import bayes_sens as bs
from bayes_sens._core.arrays import INTERPRETED

tables = st.lists(st.integers(1, 60), min_size=9, max_size=9).map(lambda x: np.reshape(x, (3, 3)))


def three_questions():
    return bs.IncompleteTable(bs.datasets.plebiscite(), THREE, ESTIMANDS, counts="count")


class TestTwoQuestions(Contract):
    priors = {
        ("delta_attendance", "delta_independence"): pm.MvNormal.dist([0, 0.5], [[1, 0.6], [0.6, 1]])
    }
    fixed = dict(delta_attendance=0.5, delta_independence=-1.0)

    def make(self):
        return incomplete(PLEBISCITE, ESTIMANDS | {"odds/ratio": odds_ratio, "given": conditional})


def test_table_2():
    table = three_questions().simple_estimates()
    printed = {
        "least": (0.694, 0.031),
        "greatest": (0.905, 0.192),
        "complete_cases": (0.928, 0.020),
        "available_cases": (0.929, 0.021),
    }
    recomputed = {
        "mar_used_variables": (0.89196, 0.04237),
        "mar": (0.88263, 0.04315),
        "own_answer": (0.78201, 0.12288),
    }
    for expected, tolerance in ((printed, 5.1e-4), (recomputed, 6e-6)):
        for method, values in expected.items():
            assert table.loc[method].to_numpy() == pytest.approx(values, abs=tolerance)


@pytest.mark.parametrize(
    ("delta", "expected"),
    [
        ((0, 0, 0), (0.88263, 0.04315)),
        ((1, 1, 1), (0.84113, 0.06568)),
        ((0, -1, 2), (0.84119, 0.03823)),
    ],
)
def test_recomputed_tilts(delta, expected):
    problem = three_questions()
    result = problem.estimate(dict(zip(problem.parameters, delta, strict=True)))
    assert result["estimate"].to_numpy() == pytest.approx(expected, abs=6e-6)


def test_the_limits_are_the_worst_case():
    bounds = three_questions().bounds()
    assert ends(bounds, "theta", "ignorance") == pytest.approx(np.array([1439, 1878]) / 2074)
    limit = three_questions().estimate({"delta_attendance": np.inf, "delta_independence": np.inf})
    assert limit.loc["theta", "estimate"] == pytest.approx(1439 / 2074)


def test_standard_errors_match_differences_over_the_counts():
    estimands = {"or": odds_ratio, "given": conditional} | ESTIMANDS
    at, counts = {"delta_attendance": 1.0, "delta_independence": -0.5}, 1e5 * np.ravel(PLEBISCITE)
    problem = incomplete(counts, estimands)

    def moved(step):
        table = problem._family.table.with_counts(problem._family.table.counts + step)
        return bs.Problem(problem._family._like(table)).estimate(at)["estimate"].to_numpy()

    slopes = np.array([(moved(step) - moved(-step)) / 200 for step in 100 * np.eye(9)])
    expected = np.sqrt(problem._family.table.counts @ slopes**2)
    np.testing.assert_allclose(problem.estimate(at)["se"], expected, rtol=1e-4)


def test_hide_and_recover_with_ordered_and_nominal_variables():
    rng = np.random.default_rng(0)
    truth = rng.dirichlet(np.full(12, 5)).reshape(2, 3, 2)
    x = np.transpose(np.unravel_index(rng.choice(12, 200_000, p=truth.ravel()), truth.shape))
    data = pd.DataFrame(x, columns=["group", "grade", "ill"], dtype=float)
    hidden = rng.random(len(x)) < 1 / (1 + np.exp(1.5 - 0.7 * x[:, 1] - 0.5 * x[:, 0]))
    data.loc[hidden, "grade"] = np.nan
    variables = {"group": [0, 1], "grade": [0, 1, 2], "ill": [0, 1]}
    estimands = {"top": {"grade": 2}, "rest": {"grade": [0, 1], "ill": 1}}
    for ordered, at in [
        (["grade"], {"delta_grade": 0.7}),
        ([], {"delta_grade_1": 0.7, "delta_grade_2": 1.4}),
    ]:
        problem = bs.IncompleteTable(data, variables, estimands, ordered=ordered)
        result = problem.estimate(at)
        error = result["estimate"] - [truth[:, 2].sum(), truth[:, :2, 1].sum()]
        assert (np.abs(error) < 3.5 * result["se"]).all()
        assert abs(problem.estimate().loc["top", "estimate"] - truth[:, 2].sum()) > 0.03
    # Variables that nobody withheld need no prior.
    assert float(problem.fit(at, random_seed=1).draws("top").mean()) == pytest.approx(
        truth[:, 2].sum(), abs=0.005
    )


def test_efficiency_under_mcar_is_the_response_rate():
    data = pd.DataFrame({"a": ["yes", "no", None], "n": [240, 360, 400]})
    problem = bs.IncompleteTable(data, {"a": YES_NO}, {"p": {"a": "yes"}}, counts="n")
    assert problem.local().efficiency()["p"] == pytest.approx(0.6)


@given(tables)
def test_worst_case_of_a_function_matches_brute_force(counts):
    bounds = incomplete(counts, {"or": odds_ratio}).bounds()
    values = []
    for a, b, c, d in product([0, 1], repeat=4):
        p = counts[:2, :2].astype(float)
        p[0, a] += counts[0, 2]
        p[1, b] += counts[1, 2]
        p[c, 0] += counts[2, 0]
        p[d, 1] += counts[2, 1]
        share = np.linspace(0, 1, 2001)
        for pair in ([[share, 0], [0, 1 - share]], [[0, share], [1 - share, 0]]):
            full = {(j, k): p[j, k] + counts[2, 2] * pair[j][k] for j in (0, 1) for k in (0, 1)}
            values += [odds_ratio(full).min(), odds_ratio(full).max()]
    assert ends(bounds, "or", "worst_case") == pytest.approx([min(values), max(values)], rel=1e-4)


@given(tables, st.sampled_from(["any", 10, 12]))
def test_no_dense_grid_beats_the_bounds(counts, model):
    estimands = ESTIMANDS | {"or": odds_ratio}
    held = {10: ["beta_k"], 12: ["alpha_j", "beta_k"]}.get(model)
    problem = (
        brd(counts, model, estimands, sensitivity=held) if held else incomplete(counts, estimands)
    )
    grid = problem.sweep(dict.fromkeys(problem.parameters, np.linspace(-9, 9, 61)))
    bounds = problem.bounds()
    for name in estimands:
        own = grid.sel(estimand=name)
        for method, low, high in [
            ("ignorance", "estimate", "estimate"),
            ("uncertainty", "lower", "upper"),
        ]:
            lower, upper = ends(bounds, name, method)
            assert lower <= own[low].min() * (1 + 1e-5)
            assert upper >= own[high].max() * (1 - 1e-5)


@given(tables, st.integers(0, 100))
def test_rows_counts_order_and_labels_agree(counts, seed):
    at = {"delta_attendance": 0.7, "delta_independence": -0.3}
    expected = incomplete(counts).estimate(at)
    rows = people(counts).sample(frac=1, random_state=seed)
    np.testing.assert_allclose(bs.IncompleteTable(rows, TWO, ESTIMANDS).estimate(at), expected)
    rows = rows.replace({"yes": "ž", "no": "a"}).set_axis(["é x", "b"], axis=1)
    renamed = bs.IncompleteTable(
        rows,
        {"b": ["a", "ž"], "é x": ["ž", "a"]},
        {"theta": {"é x": "ž", "b": "ž"}, "nu": {"é x": "a"}},
    )
    np.testing.assert_allclose(renamed.estimate({"delta_é x": 0.7, "delta_b": 0.3}), expected, 1e-6)


def test_an_odds_ratio_with_an_empty_cell_is_unbounded():
    bounds = incomplete([[20, 0, 5], [6, 30, 4], [3, 4, 2]], {"or": odds_ratio}).bounds()
    assert ends(bounds, "or", "worst_case")[1] == np.inf
    assert ends(bounds, "or", "ignorance")[1] == np.inf


def test_everyone_is_counted():
    data = pd.DataFrame({"a": ["y", "y", None, "n"], "b": ["y", None, "n", "n"]})
    problem = bs.IncompleteTable(data, dict.fromkeys("ab", ("y", "n")), {"p": {"a": "y", "b": "y"}})
    assert float(problem.predicted().sum()) == pytest.approx(4)
    assert ends(problem.bounds(), "p", "worst_case") == pytest.approx([0.25, 0.5])


def test_an_undetermined_split_shows_as_ignorance():
    problem = incomplete([[30, 20, 0], [0, 0, 50], [0, 0, 0]], {"p": {"independence": "yes"}})
    assert ends(problem.bounds(), "p", "ignorance") == pytest.approx([0.3, 0.8])
    fit = problem.fit({"delta_independence": 0}, random_seed=1)
    np.testing.assert_allclose(fit.idata["posterior"]["complete_table"].values.sum((2, 3)), 1)
    lower, upper = ends(fit.compare(), "p", "posterior")
    assert lower < 0.32 and upper > 0.78


def test_with_nothing_missing_the_answer_is_binomial():
    problem = incomplete([[30, 20, 0], [10, 40, 0], [0, 0, 0]])
    assert ends(problem.bounds(), "theta", "ignorance") == pytest.approx([0.3, 0.3])
    assert problem.estimate().loc["theta", "se"] == pytest.approx(np.sqrt(0.3 * 0.7 / 100))
    assert problem.fit(random_seed=1).ignorance().loc["theta", "ignorance_sd"] == 0


def test_a_level_that_nobody_chose_and_no_complete_cases():
    variables = TWO | {"attendance": ["yes", "no", "maybe"]}
    problem = bs.IncompleteTable(frame(PLEBISCITE), variables, ESTIMANDS, counts="count")
    found, expected = (p.estimate(interval="wald") for p in (problem, incomplete(PLEBISCITE)))
    np.testing.assert_allclose(found, expected, rtol=1e-6)
    fit = problem.fit(dict.fromkeys(problem.parameters, pm.Normal.dist()), draws=200, random_seed=1)
    assert np.isfinite(fit.compare()[["lower", "upper"]]).all(axis=None)
    apart = incomplete([[0, 0, 30], [0, 0, 20], [10, 40, 5]]).estimate()
    assert apart.loc["nu", ["estimate", "se"]].tolist() == pytest.approx([0.4, (0.24 / 50) ** 0.5])


def messy_versions():
    clean = frame(PLEBISCITE)
    answers = list(TWO)
    typed = clean.copy()
    typed.loc[::2, answers] = typed.loc[::2, answers].replace({"yes": " Yes ", "no": "NO\u00a0"})
    yield typed
    for blank in ("", "  ", pd.NA, np.nan):
        yield clean.astype(object).where(clean.notna(), blank)
    for dtype in ("category", "string", "string[pyarrow]"):
        yield clean.astype(dict.fromkeys(answers, dtype))
    yield clean.convert_dtypes(dtype_backend="pyarrow")
    yield clean.astype({"count": str}).set_axis([0] * 9)
    yield clean.assign(unused=np.nan).rename(columns={"count": " Count"})
    yield clean.reindex([0, 1, 20, *range(2, 9), 21])
    yield pl.from_pandas(clean)
    yield pl.from_pandas(clean).cast({"attendance": pl.Enum(YES_NO), "count": pl.Float32})


@pytest.mark.parametrize("data", list(messy_versions()))
def test_data_as_people_save_them(data):
    before = data.clone() if isinstance(data, pl.DataFrame) else data.copy()
    result = bs.IncompleteTable(data, TWO, ESTIMANDS, counts="count").estimate()
    np.testing.assert_array_equal(result, incomplete(PLEBISCITE).estimate())
    assert data.equals(before)


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize(
    ("values", "levels", "missing"),
    [
        ([True, False, None], [True, False], ()),
        ([1.0, 0.0, float("nan")], [1, 0], ()),
        (["1", "0.0", "-9"], [1, 0], [-9]),
        ([1, 2, -9], ["1", "2"], ["-9"]),
        (["y", "n", "don’t know "], ["y", "n"], "Don't know"),
    ],
)
def test_codes_for_answers_and_for_no_answer(library, values, levels, missing):
    data = library({"a": values, "n": [3, 5, 2]})
    problem = bs.IncompleteTable(data, {"a": levels}, {"p": {"a": levels[0]}}, "n", missing)
    assert ends(problem.bounds(), "p", "worst_case") == pytest.approx([0.3, 0.5])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attendance": "*"}, r"'attendance' has '\*'.*missing="),
        ({"attendance": None}, "Nothing is observed on 'attendance'"),
        ({"count": [-1, *[1] * 8]}, "whole numbers.*-1 in row 0"),
        ({"count": [1, 1.5, *[1] * 7]}, "1.5 in row 1"),
        ({"count": np.inf}, "finite"),
        ({"count": ["1,5", *"11111111"]}, "'count' must hold plain numbers.*'1,5'"),
        ({"count": [None, *[1] * 8]}, "cannot have missing"),
        ({"count": 0}, "Nothing is observed"),
    ],
)
def test_bad_data_are_named(change, message):
    with pytest.raises(bs.InputError, match=message):
        bs.IncompleteTable(frame(PLEBISCITE).assign(**change), TWO, ESTIMANDS, counts="count")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"variables": {"vote": YES_NO}}, "'vote' is not in the data"),
        ({"variables": {"attendance": ["yes", "yes"]}}, "distinct"),
        ({"variables": {f"v{i}": YES_NO for i in range(60)}}, "limit is 10,000"),
        ({"estimands": {"p": {"attendance": "maybe"}}}, "asks for 'maybe'"),
        ({"estimands": {"p": lambda p: p[0]}}, "one number"),
        ({"estimands": {"p": lambda p: p[0, 0, 0]}}, r"shape \(2, 2\)"),
        ({"estimands": {"delta_attendance": {"attendance": "no"}}}, "two things"),
        ({"ordered": ["vote"]}, "ordered has 'vote'"),
        ({"data": [1, 2]}, "pandas or polars"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    usual = {"data": frame(PLEBISCITE), "variables": TWO, "estimands": ESTIMANDS, "counts": "count"}
    with pytest.raises(bs.InputError, match=message):
        bs.IncompleteTable(**usual | arguments)


def test_a_risk_difference_stays_within_its_worst_case_on_sparse_tables():
    def difference(p):
        return p[0, 0] / p[0].sum() - p[1, 0] / p[1].sum()

    rng = np.random.default_rng(0)
    sparse = rng.integers(1, 10, (25, 3, 3)) * (rng.random((25, 3, 3)) < 0.7)
    sparse[:, :2, 1] += 1
    for counts in [[[0, 6, 6], [0, 8, 5], [0, 9, 6]], *sparse]:
        bounds = incomplete(counts, {"rd": difference}).bounds()
        (low, high), (least, greatest) = (
            ends(bounds, "rd", m) for m in ("ignorance", "worst_case")
        )
        assert least - 1e-6 <= low <= high <= greatest + 1e-6


def test_pymc_computes_the_log_likelihood_of_the_model():
    fit = incomplete(PLEBISCITE).fit({"delta_attendance": 0, "delta_independence": 0}, draws=10)
    found = pm.compute_log_likelihood(
        fit.idata,
        model=fit.model,
        extend_inferencedata=False,
        progressbar=False,
        compile_kwargs={"mode": INTERPRETED},
    )
    counts = fit.idata["observed_data"]["observed_count"].values
    expected = stats.multinomial.logpmf(
        counts, 2074, fit.idata["posterior"]["observed_probability"]
    )
    np.testing.assert_allclose(found["observed_count"], expected, rtol=1e-8)
