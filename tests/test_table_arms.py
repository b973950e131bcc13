"""Tables with deltas for each arm, against closed forms."""

import pickle

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from scipy.special import expit, logit
from surveys import ends

import bayes_sens as bs
from bayes_sens._core.arrays import INTERPRETED

OUTCOME = {"cured": ["no", "yes"]}
ARMS = {"arm": ["a", "b"]}
COUNTS = [[227, 94, 211], [175, 158, 189]]  # Not cured, cured and missing, in each arm.


def frame(counts=COUNTS):
    arms = np.repeat(list("abc"[: len(counts)]), 3)
    cured = ["no", "yes", None] * len(counts)
    return pd.DataFrame({"arm": arms, "cured": cured, "n": np.ravel(counts)})


def trial(counts=COUNTS, **options):
    by = {"arm": list("abc"[: len(counts)])}
    return bs.IncompleteTable(frame(counts), OUTCOME, counts="n", by=by, **options)


def risk(counts, delta):
    no, yes, missing = counts
    return (yes + missing * expit(logit(yes / (no + yes)) + delta)) / sum(counts)


def risk_ratio(p):
    return (p[1, 1] / p[1].sum()) / (p[0, 1] / p[0].sum())


def test_each_arm_has_its_own_delta():
    a = risk(COUNTS[0], 0.8)
    b = risk(COUNTS[1], -1.5)
    found = trial().estimate({"delta_cured_a": 0.8, "delta_cured_b": -1.5})["estimate"]
    expected = {"risk[a]": a, "risk[b]": b, "risk_difference": b - a, "risk_ratio": b / a}
    assert found.to_dict() == pytest.approx(expected | {"odds_ratio": np.exp(logit(b) - logit(a))})


def test_at_random_the_errors_are_the_textbook_ones():
    found = trial().estimate()
    relative = found["se"] / found["estimate"]
    assert relative["risk_ratio"] ** 2 == pytest.approx(1 / 94 - 1 / 321 + 1 / 158 - 1 / 333)
    assert relative["odds_ratio"] ** 2 == pytest.approx(1 / 94 + 1 / 227 + 1 / 158 + 1 / 175)


def test_deltas_per_arm_reach_the_worst_case_which_a_shared_one_hides():
    bounds = trial().bounds()
    worst = [(158 / 522) / (305 / 532), (347 / 522) / (94 / 532)]
    for method in ("ignorance", "worst_case"):
        assert ends(bounds, "risk_ratio", method) == pytest.approx(worst)
    shared = bs.IncompleteTable(frame(), ARMS | OUTCOME, {"risk_ratio": risk_ratio}, "n")
    assert ends(shared.bounds(), "risk_ratio", "ignorance")[0] > 1 > worst[0]
    assert shared.parameters["delta_cured"].shared_by == ("arm",)
    assert not any(parameter.shared_by for parameter in trial().parameters.values())
    brd = bs.BRDTable(frame(), ARMS | OUTCOME, {"risk_ratio": risk_ratio}, "n", model=10)
    assert brd.parameters["beta_k"].shared_by == ("arm",)


@pytest.mark.parametrize("variables", [OUTCOME, ARMS | OUTCOME, OUTCOME | ARMS])
def test_the_by_column_may_be_listed_or_not(variables):
    function = (lambda p: risk_ratio(p.T)) if list(variables)[-1] == "arm" else risk_ratio
    at = {"delta_cured_b": -1.0}
    expected = trial().estimate(at)
    own = bs.IncompleteTable(frame(), variables, {"risk_ratio": function}, "n", by=ARMS)
    assert list(own.parameters) == ["delta_cured_a", "delta_cured_b"]
    np.testing.assert_allclose(own.estimate(at), expected.loc[["risk_ratio"]])
    default = bs.IncompleteTable(frame(), variables, counts="n", by=ARMS)
    np.testing.assert_allclose(default.estimate(at), expected)


def test_three_arms_are_compared_with_the_first():
    counts = [*COUNTS, [40, 60, 0]]
    problem = trial(counts)
    found = problem.estimate({"delta_cured_a": 1})["estimate"]
    assert found["risk_ratio[c]"] == pytest.approx(0.6 / risk(COUNTS[0], 1))
    assert [p.inert for p in problem.parameters.values()] == [False, False, True]


def test_hide_and_recover_with_a_covariate_and_three_levels():
    rng = np.random.default_rng(0)
    truth = rng.dirichlet(np.full(12, 5)).reshape(2, 2, 3)
    x = np.transpose(np.unravel_index(rng.choice(12, 200_000, p=truth.ravel()), truth.shape))
    data = pd.DataFrame(x, columns=["arm", "sex", "grade"], dtype=float)
    slopes = np.array([0.7, -0.5])[x[:, 0]]
    data.loc[rng.random(len(x)) < expit(slopes * x[:, 2] - x[:, 1]), "grade"] = np.nan
    variables = {"sex": [0, 1], "grade": [0, 1, 2]}
    estimands = {f"top_{arm}": {"arm": arm, "grade": 2} for arm in (0, 1)}
    by_level = {f"delta_grade_{k}_{a}": k * s for k in (1, 2) for a, s in enumerate((0.7, -0.5))}
    for ordered, at in [("grade", {"delta_grade_0": 0.7, "delta_grade_1": -0.5}), ((), by_level)]:
        problem = bs.IncompleteTable(
            data, variables, estimands, ordered=ordered, by={"arm": [0, 1]}
        )
        found = problem.estimate(at)
        assert (np.abs(found["estimate"] - truth[..., 2].sum(1)) < 3.5 * found["se"]).all()
        assert {problem.parameters[name].shared_by for name in at} == {("sex",)}


def test_other_variables_are_summed_over():
    data = pd.concat([frame().assign(sex=sex) for sex in "fm"])
    problem = bs.IncompleteTable(data, {"sex": ["f", "m"]} | OUTCOME, counts="n", by=ARMS)
    simple = problem.simple_estimates()
    for row in ("mar", "mar_used_variables", "available_cases"):
        np.testing.assert_allclose(simple.loc[row], trial().estimate()["estimate"])


def test_an_arm_with_no_events_or_only_events():
    none = trial([[45, 0, 5], [39, 6, 5]]).bounds()
    assert none.loc[("risk_difference", "ignorable"), "estimate"] == pytest.approx(6 / 45)
    assert ends(none, "risk_difference", "worst_case") == pytest.approx([0.02, 0.22])
    assert ends(none, "risk_ratio", "ignorance") == pytest.approx([6 / 5, np.inf])
    every = trial([[0, 45, 5], [39, 6, 5]]).bounds()
    assert ends(every, "risk_ratio", "ignorance") == pytest.approx([6 / 50, 11 / 45])
    assert ends(every, "odds_ratio", "ignorance") == pytest.approx([0, 11 * 5 / (39 * 45)])


def test_an_arm_in_which_nobody_answered():
    bounds = trial([[0, 0, 50], [39, 6, 5]]).bounds()
    assert ends(bounds, "risk_ratio", "ignorance") == pytest.approx([6 / 50, np.inf])
    assert "Nobody under a answered cured" in repr(bounds)


def test_the_posterior_and_the_pymc_model():
    problem = pickle.loads(pickle.dumps(trial([[9, 2, 5], [3, 6, 4]])))
    fit = problem.fit(dict.fromkeys(problem.parameters, 0), random_seed=1)
    assert float(fit.draws("risk[a]").mean()) == pytest.approx(2.5 / 12, abs=0.006)
    model = problem.model(dict.fromkeys(problem.parameters, pm.Normal.dist()))
    inputs = [model[name] for name in ("observed_probability", *problem.parameters)]
    with pytensor.config.change_flags(linker="py", cxx=""):
        ratio = pytensor.function(inputs, model["risk_ratio"], mode=INTERPRETED)
    expected = risk([3, 6, 4], -1) / risk([9, 2, 5], 1)
    assert ratio(np.array([9, 2, 3, 6, 5, 4]) / 29, 1, -1) == pytest.approx(expected)


def test_a_function_called_a_ratio_is_one():
    estimands = {
        "risk_ratio": risk_ratio,
        "log_risk_ratio": lambda p: np.log(risk_ratio(p)),
        "other": risk_ratio,
    }
    problem = trial(estimands=estimands)
    scales = [(e.reference, e.ratio, e.support[0]) for e in problem.estimands.values()]
    assert scales == [(1, False, 0), (0, True, -np.inf), (None, False, 0)]
    for name in ("risk_ratio", "log_risk_ratio"):
        delta = problem.tipping_point(name, "delta_cured_a")["estimate"]
        assert risk(COUNTS[0], delta) == pytest.approx(158 / 333)
    with pytest.raises(bs.InputError, match="Give 1 for no effect"):
        problem.tipping_point("risk_ratio", "delta_cured_a", value=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"by": "arm"}, "one column and its levels"),
        ({"by": {"arm": ["a", "b", "c"]}}, "Nobody has 'c'"),
        ({"by": None}, "Give estimands"),
        ({"variables": {"cured": ["no", "yes", "partly"]}}, "Give estimands"),
        ({"variables": ARMS}, "Add the outcome"),
        ({"variables": {"arm": ["b", "a"]} | OUTCOME}, "same order"),
        ({"data": frame().assign(arm=[None, *"aabbb"])}, "missing for 227.*without by"),
    ],
)
def test_a_bad_by_is_named(arguments, message):
    usual = {"data": frame(), "variables": OUTCOME, "counts": "n", "by": ARMS}
    with pytest.raises(bs.InputError, match=message):
        bs.IncompleteTable(**usual | arguments)
