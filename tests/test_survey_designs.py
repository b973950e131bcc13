"""Survey designs against R's survey package, and the same design in every family."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from families import COMPLETE, INCOMPLETE, on

import bayes_sens as bs

DATA = Path(__file__).parent / "data"
CASES = json.loads((DATA / "surveys.json").read_text())
ROW_BASED = COMPLETE | INCOMPLETE


def load(case):
    data = pd.read_csv(DATA / case["data"])
    options = {"family": case["family"], "design": bs.SurveyDesign(*case["design"])}
    if case["family"] == "poisson":
        return data.assign(size=np.log(data.enroll)), options | {"offset": "size"}
    return data, options


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_estimates_and_errors_are_those_of_svyglm(case):
    data, options = load(case)
    problem = bs.MissingOutcome(case["formula"], data, **options)
    usual = problem.estimate().iloc[:-1]
    for column, expected in case["svyglm"].items():
        np.testing.assert_allclose(usual[column], expected, rtol=1e-6)
    for shifted in case["shifted"]:
        found = problem.estimate({"delta": shifted["delta"]})
        np.testing.assert_allclose(found["estimate"], shifted["estimate"], rtol=1e-6)
        np.testing.assert_allclose(found["se"], shifted["se"], rtol=1e-6)


@pytest.mark.parametrize("name", ["apistrat_linear", "apistrat_logistic"])
def test_families_with_complete_rows_start_from_svyglm(name):
    case = CASES[name]
    data, options = load(case)
    for problem, estimand in [
        (bs.HiddenConfounder(case["formula"], data, "meals", **options), "effect"),
        (bs.MeasurementError(case["formula"], data, "meals", **options), "meals"),
    ]:
        found = problem.estimate().loc[estimand]
        for column in ("estimate", "se", "lower", "upper"):
            assert found[column] == pytest.approx(case["svyglm"][column][1], rel=1e-5)


def test_a_proportion_has_the_limits_of_korn_and_graubard():
    data, options = load(CASES["apistrat_logistic"])
    found = bs.MissingOutcome("met ~ 1", data, **options).estimate().loc["mean"]
    assert [found.lower, found.upper] == pytest.approx([0.774171329, 0.8734315931], abs=1e-7)


def test_the_posterior_has_the_designs_error():
    case = CASES["nhanes_logistic"]
    data, options = load(case)
    problem = bs.MissingOutcome(case["formula"], data, **options)
    draws = problem.fit({"delta": 1.0}, random_seed=1).draws("female").values
    row = problem.estimate({"delta": 1.0}).loc["female"]
    limits = np.quantile(draws, [0.025, 0.975])
    np.testing.assert_allclose(limits, [row.lower, row.upper], atol=0.25 * row.se)


def surveyed(family):
    data = family.load()
    rows = np.arange(len(data))
    return data.assign(w=1 + rows % 5 / 2, stratum=rows % 2, psu=rows % 16 // 2)


@on(ROW_BASED)
def test_standard_errors_are_the_derivatives_in_each_units_weight(family):
    data = surveyed(family)
    design = bs.SurveyDesign("w", "stratum", "psu")
    found = family.result(family.make(data, design=design))
    slopes = np.empty((2, 8, len(found)))
    for stratum, psu in np.ndindex(2, 8):
        unit = (data.stratum == stratum) & (data.psu == psu)
        ahead, behind = (
            family.result(family.make(data.assign(w=data.w * (1 + step * unit)), design=design))
            for step in (0.1, -0.1)
        )
        slopes[stratum, psu] = (ahead - behind)[:, 0] / 0.2
    expected = np.sqrt(8 * slopes.var(axis=1, ddof=1).sum(0))
    np.testing.assert_allclose(found[:, 1], expected, rtol=0.02)


@on(ROW_BASED)
def test_the_scale_of_the_weights_does_not_matter(family):
    data = surveyed(family)
    design = bs.SurveyDesign("w", "stratum")
    expected = family.result(family.make(data, design=design))
    family.assert_same(
        family.result(family.make(data.assign(w=data.w * 1e4), design=design)), expected
    )


@pytest.mark.parametrize(
    "design", [bs.SurveyDesign("w", "stratum"), bs.SurveyDesign("w", cluster="psu")]
)
@on({name: INCOMPLETE[name] for name in ("missing outcome, gaussian", "missing outcome, binomial")})
def test_counts_in_a_survey_are_repeated_rows(family, design):
    data = surveyed(family).assign(count=lambda d: d.index % 3)
    repeated = data.loc[data.index.repeat(data["count"])]
    found = family.result(family.make(data, design=design, weights="count"))
    family.assert_same(found, family.result(family.make(repeated, design=design)))


def test_a_subpopulation_keeps_the_units_of_the_whole_design():
    # svymean(~api00, subset(design, meals > 90)) in survey 4.1-1, with apistrat's strata.
    data = pd.read_csv(DATA / "apistrat.csv").assign(w=lambda d: d.weight * (d.meals > 90))
    design = bs.SurveyDesign("w", "stype", fpc="fpc")
    found = bs.MissingOutcome("api00 ~ 1", data, design=design).estimate().loc["mean"]
    assert [found.estimate, found.se] == pytest.approx([504.659787, 14.1461215], rel=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"design": bs.SurveyDesign("w", "row")}, "one sampling unit"),
        ({"design": bs.SurveyDesign("x")}, "zero or more"),
        ({"design": bs.SurveyDesign("w", fpc="w")}, "one value in each stratum"),
        ({"design": bs.SurveyDesign("w", fpc="few")}, "were sampled"),
        ({"design": bs.SurveyDesign("w"), "cluster": "psu"}, "in the design"),
        ({"design": bs.SurveyDesign("w"), "errors": "classical"}, "Leave errors out"),
        ({"design": "w"}, "bs.SurveyDesign"),
        ({"weights": "w"}, "design="),
    ],
)
def test_a_design_that_cannot_be_used_says_why(options, message):
    family = INCOMPLETE["missing outcome, gaussian"]
    with pytest.raises(bs.InputError, match=message):
        family.make(surveyed(family).assign(row=lambda d: d.index, few=20), **options)
