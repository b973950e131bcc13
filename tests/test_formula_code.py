"""Code in formulas: statistics of the data, counts of people, and the caller's own names."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from formulaic import model_matrix
from formulaic.transforms import basis_spline

import bayes_sens as bs
from bayes_sens._data.formulas import read_design, read_frame, read_outcome

ROWS, CUTOFF, SCORES = 120, 0.3, {"north": 1.0, "south": 2.5, "west": 7.0}


def simulated():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {
            "t": rng.integers(2, size=ROWS),
            "x": rng.normal(size=ROWS),
            "k": rng.integers(1, 9, ROWS),
            "a": rng.random(ROWS) < 0.5,
            "b": rng.random(ROWS) < 0.5,
            "site": rng.choice(list(SCORES), ROWS),
            "o": pd.Categorical(
                rng.choice(["lo", "mid", "hi"], ROWS), ["none", "lo", "mid", "hi"], ordered=True
            ),
        }
    )
    y = data.t * (1 + data.x) + np.sin(3 * data.x) + rng.normal(size=ROWS)
    counts = np.where(data.x > 0, 9, 1) * (data.x.abs() < 1.9) * (1 + data.t)
    return data.assign(y=y, w=counts, partly=y.where(rng.random(ROWS) < 0.8))


DATA = simulated()
REPEATED = DATA.loc[DATA.index.repeat(DATA.w)].reset_index(drop=True)


def square(v):
    return v**2


def demean(v):
    return v - v.mean()


def either(u, v):
    return u | ~v


def centred_product(u, v):
    return demean(u * v)


def design(right, data=DATA, weights=None):
    counts = None if weights is None else data[weights].to_numpy(dtype=float)
    return read_design(read_frame(data, right), f"~ {right}", weights=counts)


def difference(right, data=DATA, **options):
    problem = bs.MissingOutcome(f"partly ~ {right}", data, by={"t": [0, 1]}, **options)
    return problem.estimate({"delta_1": 0.5}).loc["difference"].to_numpy(dtype=float)[:4]


@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize(
    "right",
    [
        "center(t) * x",
        "I(t - t.mean()) * x",
        "I((t - np.mean(t)) / t.std()) * x",
        "I(t / t.max()) * x",
        "I(t > t.min()) * x",
        "I(t - t.sum() / len(t)) * x",
        "t.rank() * x",
        "demean(t) * x",
        "C(demean(t) > 0) * x",
        "t + x + I((t - t.mean()) * x)",
        "t * I(x - x[t == 0].mean())",
        "t * demean(x)",
        "t + x + np.where(t == 1, x, 0)",
    ],
)
def test_the_effect_does_not_depend_on_how_the_arm_is_centred(right, weights):
    expected = difference("t * x", weights=weights)
    np.testing.assert_allclose(difference(right, weights=weights), expected, rtol=1e-6)


def test_an_arm_centred_within_sites_keeps_each_sites_mean():
    means = DATA.t.groupby(DATA.site).transform("mean")
    built = design("I(t - t.groupby(site).transform('mean'))")
    np.testing.assert_allclose(built.at("t", 1)[:, 1], 1 - means)


@pytest.mark.parametrize("term", ["centred_product(t, x)", "t.cumsum()"])
def test_a_term_with_no_value_for_a_changed_row_is_refused(term):
    with pytest.raises(bs.InputError, match=r"other rows' values of 't'.*center\(t\)"):
        difference(f"t + {term}")


def test_an_arm_that_enters_only_through_a_statistic_is_not_in_the_formula():
    with pytest.raises(bs.InputError, match="not in the formula"):
        difference("I(x - x[t == 0].mean())")


IN_CLOSED_FORM = [
    "center(x)",
    "scale(x)",
    "scale(x, center=False, ddof=0)",
    "standardize(np.exp(x))",
    "center(a.astype(int))",
    "poly(x, 4)",
    "poly(center(x), 2, raw=True)",
    "bs(x, df=6)",
    "bs(k, 4, degree=1)",
    "bs(x, df=3)",
    "bs(x, df=5, lower_bound=-1, upper_bound=1, extrapolation='clip')",
    "bs(x, knots=np.quantile(x, [0.3, 0.6]))",
    "cr(x, df=4)",
    "cr(x, df=4, constraints='center')",
    "cc(x, df=4, constraints='center')",
    "I((x - x.mean()) / x.std())",
    "I(x / np.std(x) + x.var(ddof=0) + k / k.sum())",
    "I(x - x[t == 0].mean() + x[a].median())",
    "C(x > x.median())",
    "x.clip(x.quantile(0.1), np.percentile(x, 90))",
    "np.where(x > x.mean(), x / x.max(), 0)",
    "square(x - x.mean())",
    "C(k) * center(x)",
]
BY_REPEATING = [
    "demean(x)",
    "I(x - x.rank().mean())",
    "bs(x.rank(), df=4)",
    "bs(x, 5, None, 2)",
    "C(pd.qcut(x, 3))",
    "I(x - x.groupby(site).transform('mean'))",
    "I(x / len(x))",
]


@pytest.mark.parametrize("right", IN_CLOSED_FORM + BY_REPEATING)
def test_counts_give_formulaics_design_for_the_repeated_rows(right):
    built = design(right, weights="w")
    expected = model_matrix(right, REPEATED, context={**globals(), "bs": basis_spline})
    assert built.names == list(expected.columns)
    np.testing.assert_allclose(np.repeat(built.matrix, DATA.w, axis=0), expected, atol=1e-11)


@pytest.mark.parametrize("right", ["t * center(x)", "t + bs(x, df=5)", "t * poly(x, 2)"])
def test_counts_give_the_estimates_of_the_repeated_rows(right):
    counted = bs.MissingOutcome(f"partly ~ {right}", DATA, weights="w").estimate()
    repeated = bs.MissingOutcome(f"partly ~ {right}", REPEATED).estimate()
    np.testing.assert_allclose(counted, repeated, rtol=1e-6, atol=1e-9)


def test_an_outcome_is_scaled_over_the_people():
    counts = DATA.w.to_numpy(dtype=float)
    values = read_outcome(read_frame(DATA, "y ~ x"), "scale(y) ~ x", weights=counts)[1]
    expected = (REPEATED.y - REPEATED.y.mean()) / REPEATED.y.std()
    np.testing.assert_allclose(np.repeat(values, DATA.w), expected)


def test_counts_in_the_millions_take_no_memory():
    census = DATA.assign(w=DATA.w * 10**6)
    tracemalloc.start()
    try:
        assert all(design(right, census, "w").matrix.size for right in IN_CLOSED_FORM)
        for right in BY_REPEATING:
            with pytest.raises(bs.InputError, match=r"limit is 2,000,000.*center\(\)"):
                design(right, census, "w")
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()
    np.testing.assert_allclose(
        design("center(x)", census, "w").matrix, design("center(x)", DATA, "w").matrix
    )


def test_a_term_that_differs_within_a_counted_row_is_refused():
    with pytest.raises(bs.InputError, match="one row for each person"):
        design("x.cumsum()", weights="w")


@pytest.mark.parametrize("library", [pd.DataFrame, pl.from_pandas])
@pytest.mark.parametrize(
    "right",
    [
        "I(a & b)",
        "I(~a)",
        "I(a ^ b)",
        "I((x > 0) | a)",
        "I(t & (k > 3)) + I(k & 1)",
        "I(a.astype(int))",
        "x.where(a, 0)",
        "I(site > 'p') + site.str.startswith('n')",
        "site.map(SCORES)",
        "C(site + k.astype(str).str[0].str.replace('[2-8]', '0', regex=True))",
        "square(x) + either(a, b)",
        "I(x > CUTOFF) + abs(x)",
        "I(x - DATA.x.mean())",
        "C(pd.cut(x, [-9, 0, 1, 9]))",
        "x.map(lambda v: max(v, 0))",
    ],
)
def test_what_formulaic_takes_gives_its_design(right, library):
    built = design(right, library(DATA))
    expected = model_matrix(right, DATA)
    np.testing.assert_allclose(built.matrix, expected.to_numpy(dtype=float))
    assert built.names == list(expected.columns)
    assert list(built.terms) == [str(term) for term in expected.model_spec.terms]


@pytest.mark.parametrize("level", ["none", "lo"])
def test_ordered_categories_compare_in_their_declared_order(level):
    enum = pl.col("o").cast(pl.Enum(list(DATA.o.cat.categories)))
    for data in (DATA, pl.from_pandas(DATA.astype({"o": str})).with_columns(enum)):
        np.testing.assert_array_equal(
            design(f"I(o > '{level}')", data).matrix[:, 1], DATA.o > level
        )


@pytest.mark.parametrize("dtype", [bool, int, float, "boolean", object])
def test_truth_values_are_numbers_in_arithmetic_however_they_are_stored(dtype):
    built = design(
        "I(a + b) + I(a - b) + I(a & ~b) + exp(a)", DATA.astype({"a": dtype, "b": dtype})
    )
    a, b = DATA[["a", "b"]].to_numpy(dtype=float).T
    np.testing.assert_array_equal(built.matrix.T[1:], [a + b, a - b, a * (1 - b), np.exp(a)])


def test_the_callers_own_function_replaces_a_transform_but_an_import_does_not():
    def scale(v):
        return v / 10

    built = read_design(read_frame(DATA, "~ x"), "~ scale(x) + bs(x, df=3)")
    np.testing.assert_allclose(built.matrix[:, 1], DATA.x / 10)
    assert len(built.names) == 5


def test_a_problem_with_a_local_function_pickles_and_calibrates():
    def cube(v):
        return v**3

    problem = bs.MissingOutcome("partly ~ t * cube(x)", DATA, by={"t": [0, 1]})
    pd.testing.assert_frame_equal(
        pickle.loads(pickle.dumps(problem)).estimate(), problem.estimate()
    )
    ranges = dict.fromkeys(problem.parameters, (0, 1))
    calibration = bs.calibrate(problem, ranges=ranges, replications=10, random_seed=1)
    assert calibration.coverage["coverage"].mean() > 0.7


def test_a_design_with_counts_pickles():
    built = design(
        "t * (poly(x, 2) + cr(k, df=3, constraints='center')) + C(np.round(x))", DATA, "w"
    )
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(built)).at("t", 1), built.at("t", 1))


OUTSIDE = DATA.x.sample(frac=1, random_state=0)


@pytest.mark.parametrize(
    ("term", "remedy"),
    [
        ("ns(x, df=3)", r'cr\(x, df=4, constraints="center"\)'),
        ("offset(log(k))", "argument offset=, as a column on the log scale"),
        ("(1 | site)", "cluster="),
        ("(x | site)", "cluster="),
        ("(1 + x || site)", "cluster="),
        ("I(k^2)", r"I\(x\*\*2\)"),
        ("blood pressure", "backticks, as in `blood pressure`"),
        ("log(blood pressure)", "backticks, as in `blood pressure`"),
        ("pre-test", "backticks, as in `pre-test`"),
        ("`blood pressure` + nonsense(x)", "no function 'nonsense'.$"),
        ("x +* k", "cannot be used"),
        ("square(site)", "raises TypeError"),
        ("I(a | nothing)", "'nothing' is not in the data"),
        ("CUTOFF", "'CUTOFF' is not in the data"),
        ("I(x * OUTSIDE)", "Put it in the data"),
        ("np.log(DATA.k)", "Put it in the data"),
        ("x.mean()", "one value for each row"),
    ],
)
def test_each_slip_gets_its_own_remedy_and_no_other(term, remedy):
    data = DATA.assign(**{"blood pressure": DATA.x**3, "pre-test": DATA.x**5})
    with pytest.raises(bs.InputError, match=remedy) as caught:
        bs.HiddenConfounder(f"y ~ t + {term}", data, "t")
    for advice in ("backticks", "cluster="):
        assert (advice in str(caught.value)) == (advice in remedy)


def test_the_advised_natural_spline_fits():
    problem = bs.HiddenConfounder('y ~ t + cr(x, df=4, constraints="center")', DATA, "t")
    assert np.isfinite(problem.estimate()["se"]).all()


def test_survey_weights_are_sent_to_the_design():
    with pytest.raises(bs.InputError, match=r"counts.*design=bs.SurveyDesign\(weights=") as caught:
        bs.MissingOutcome("partly ~ t", DATA.assign(w=DATA.w + 0.5), weights="w")
    assert "remove" not in str(caught.value).lower()


def test_the_display_says_how_many_people_the_counts_stand_for():
    problem = bs.MissingOutcome("partly ~ t", DATA.assign(w=20_000), weights="w")
    text = " ".join(repr(problem).split())
    assert "the 120 rows stand for 2,400,000 people" in text
    assert "design=bs.SurveyDesign" in text
