import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from formulaic import model_matrix

from bayes_sens import InputError
from bayes_sens._data import formulas
from bayes_sens._data.frames import Frame
from bayes_sens._data.grouping import read_groups
from bayes_sens._numerics.rank import check_rank


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    arm = rng.choice(["placebo", "drug"], 40)
    return pd.DataFrame({"y": rng.lognormal(size=40), "x": rng.normal(size=40), "arm": arm})


def design(data, formula, **options):
    return formulas.read_design(Frame(data), formula, **options)


def check(data, formula):
    built = design(data, formula)
    return check_rank(built.matrix, built.names, np.ones(len(data)))


@pytest.mark.parametrize("left", ["y", "log(y)", "np.log(y)"])
@pytest.mark.parametrize("kind", [pd.DataFrame, pl.from_pandas])
def test_missing_outcomes_keep_their_rows(data, left, kind):
    data.loc[[3, 5], "y"] = np.nan
    _, values = formulas.read_outcome(Frame(kind(data)), f"{left} ~ x", allow_missing=True)
    np.testing.assert_allclose(values, data.y if left == "y" else np.log(data.y))
    with pytest.raises(InputError, match=r"'y'.*3, 5"):
        formulas.read_outcome(Frame(kind(data)), f"{left} ~ x")


def test_by_sets_the_level_order_and_the_design_can_be_set_to_a_level(data):
    groups = read_groups(Frame(data), {"arm": ["placebo", "drug"]})
    built = pickle.loads(pickle.dumps(design(data, "~ arm * center(x)", groups=groups)))
    assert built.names[1] == "arm[T.drug]"
    assert built.uses == {"arm": [1, 3], "x": [2, 3]}
    centred = (data.x - data.x.mean()).to_numpy()[:5]
    expected = np.column_stack([np.ones(5), np.ones(5), centred, centred])
    np.testing.assert_allclose(built.at("arm", "drug")[:5], expected)


@pytest.mark.parametrize("right", ["1", "x", "arm + x + dose", "dose + `a:b` + 1", "0 + arm + x"])
def test_the_design_is_the_one_that_formulaic_builds(data, right):
    dose = pd.Categorical(np.resize([2.5, 10, 1], 40), [10, 1, 2.5])
    data = data.assign(dose=dose, **{"a:b": data.y})
    built, expected = design(data, f"~ {right}"), model_matrix(right, data)
    np.testing.assert_array_equal(built.matrix, expected)
    assert built.names == list(expected.columns)
    assert built.terms == {str(t): own for t, own in expected.model_spec.term_indices.items()}


def test_spellings_merge(data):
    messy = data.assign(arm=[[a, f" {a.upper()} ", a][i % 3] for i, a in enumerate(data.arm)])
    np.testing.assert_array_equal(design(messy, "~ arm").matrix, design(data, "~ arm").matrix)


def test_identifiers_that_mix_their_capitals_differently_stay_apart():
    places = [f"Place{i}" for i in range(60)] * 2 + ["PLACE1", " place2 ", "PlaCe3"]
    built = design(pd.DataFrame({"place": places}), "~ 0 + place")
    assert len(built.names) == 61
    np.testing.assert_array_equal(built.matrix[-3:-1], built.matrix[1:3])
    assert built.names[built.matrix[-1].argmax()] == "place[PlaCe3]"


@pytest.mark.parametrize("name", ["âge moyen", "a.b", "scale", "$x$"])
def test_any_name_works(data, name):
    built = design(data.rename(columns={"x": name}), f"~ `{name}` + I(`{name}` ** 2)")
    np.testing.assert_allclose(built.matrix[:, 1:], np.column_stack([data.x, data.x**2]))
    assert built.uses == {name: [1, 2]}


def test_transforms_find_their_columns(data):
    formula = "~ bs(x, df=4) + poly(y, 2) + C(arm, Treatment('placebo')) + Q('x 2')"
    built = design(data.assign(**{"x 2": data.x**5}), formula)
    assert built.uses == {"x": [1, 2, 3, 4], "y": [5, 6], "arm": [7], "x 2": [8]}


def test_a_dot_means_the_other_columns(data):
    assert design(data, "y ~ .").names == design(data, "y ~ x + arm").names


@pytest.mark.parametrize("shift", [0, 1e6])
def test_collinearity_is_judged_about_the_mean(data, shift):
    data = data.assign(x=data.x + shift, copy=3 * data.x - 1, same=0.1 + shift)
    check(data, "~ x * arm + I(x ** 2)")
    with pytest.raises(InputError, match="'copy' is collinear with 'x' among"):
        check(data, "~ x + arm + copy")
    with pytest.raises(InputError, match="'same' is constant"):
        check(data, "~ x + same")


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("~ z", "'z' is not in the data"),
        ("~ x +* arm", "cannot be used"),
        ("~ log(x)", "must be finite"),
        ("~ x | arm", "one set of terms"),
        ("~ nonsense(x)", "cannot be used"),
        ("~ C(x) + y", "more rows than"),
    ],
)
def test_bad_formulas(data, formula, message):
    with pytest.raises(InputError, match=message):
        check(data, formula)


def test_categories_cut_from_a_continuous_column_are_few():
    data = pd.DataFrame({"x": np.linspace(-1, 1, 5000)})
    assert design(data, "~ C(x > 0) + C(np.round(x))").matrix.shape == (5000, 4)
    assert design(data.assign(age=data.index % 20), "~ C(age // 10)").names[1].endswith("[T.1]")
