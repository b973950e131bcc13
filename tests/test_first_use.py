"""The slips of a first analysis, and results that once contradicted each other."""

import inspect
import io

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import bayes_sens as bs
from bayes_sens._numerics.intervals import critical_value

# Odds ratios of death in 15 trials of magnesium (Egger, Davey Smith and Altman, 2001, chapter 18),
# with half a death added to each cell.
MAGNESIUM = pd.DataFrame(
    [
        [0.52, 0.066, 4.17],
        [0.36, 0.162, 0.8],
        [0.32, 0.077, 1.38],
        [0.96, 0.096, 9.55],
        [1.24, 0.485, 3.14],
        [0.13, 0.022, 0.75],
        [0.36, 0.048, 2.65],
        [0.3, 0.012, 7.88],
        [0.52, 0.187, 1.43],
        [0.15, 0.024, 0.98],
        [0.16, 0.039, 0.63],
        [0.45, 0.14, 1.46],
        [0.48, 0.149, 1.54],
        [0.74, 0.557, 0.99],
        [0.23, 0.078, 0.67],
    ],
    columns=["or", "low", "high"],
)
LUNG = bs.datasets.lung().assign(died=lambda d: d["status"] == 2)
SURVEY = pd.DataFrame(
    {"age": ["young", "old"] * 12, "ill": ["yes", "no", None, "no", "no", "yes"] * 4}
)


def magnesium(data=MAGNESIUM, ratio=True):
    biases = [bs.meta.StepSelection("negative")]
    return bs.MetaAnalysis(data, "or", lower="low", upper="high", ratio=ratio, biases=biases)


@pytest.fixture(scope="module")
def survey_fit():
    variables = {"age": ["young", "old"], "ill": ["no", "yes"]}
    problem = bs.IncompleteTable(SURVEY, variables, {"prevalence": {"ill": "yes"}})
    return problem.fit({"delta_ill": bs.prior.ratio(0.5, 3)}, random_seed=1)


@pytest.fixture(scope="module")
def misscaled_fit():
    return magnesium().fit({"selection_ratio": bs.prior.between(0, np.log(4))}, random_seed=1)


@pytest.mark.parametrize("ratio", [2, 4.1, 4.2, 8])
def test_step_selection_limits_are_those_of_the_profile_likelihood(ratio):
    effect = np.log(MAGNESIUM["or"].to_numpy())
    se = np.log(MAGNESIUM["high"] / MAGNESIUM["low"]).to_numpy() / (2 * stats.norm.ppf(0.975))
    cut, taus = stats.norm.ppf(0.025) * se, np.linspace(0, 1.5, 301)[:, None]

    def profile(mean):
        study = stats.norm(mean, np.hypot(se, taus))
        return (study.logpdf(effect) - np.log1p((ratio - 1) * study.cdf(cut))).sum(1).max()

    problem = magnesium()
    row = problem.estimate({"selection_ratio": ratio}).iloc[0]
    floor = profile(row["estimate"]) - critical_value(0.95, problem._family.dof) ** 2 / 2
    ends = [optimize.brentq(lambda m: profile(m) - floor, row["estimate"], far) for far in (-3, 3)]
    assert [row["lower"], row["upper"]] == pytest.approx(ends, abs=0.03 * (ends[1] - ends[0]))


def test_the_interval_does_not_tip_before_its_tipping_point():
    problem = magnesium()
    tip = problem.tipping_point("effect", "selection_ratio")["interval"]
    bounds = problem.bounds({"selection_ratio": (1, 0.98 * tip)})
    assert bounds.loc[("effect", "uncertainty"), "upper"] < 0


def test_ratios_are_not_pooled_as_differences():
    with pytest.raises(bs.InputError, match="ratio=True"):
        magnesium(ratio=False)
    differences = pd.DataFrame({"or": [5.0, 7, 6], "low": [1.0, 4, 0.5], "high": [9.0, 10, 11.5]})
    assert 5 < magnesium(differences, ratio=False).estimate()["estimate"].item() < 7


def test_a_meta_analysis_skips_blank_rows():
    padded = MAGNESIUM.reindex(range(-1, 17))
    pd.testing.assert_frame_equal(magnesium(padded).estimate(), magnesium().estimate())


def test_a_threshold_on_the_wrong_scale_is_refused(misscaled_fit, survey_fit):
    for call in (
        lambda: misscaled_fit.explain(value=1),
        lambda: misscaled_fit.probability("effect", below=1),
        lambda: magnesium().tipping_point("effect", "selection_ratio", 1),
    ):
        with pytest.raises(bs.InputError, match="Give 0 for no effect"):
            call()
    with pytest.raises(bs.InputError, match="between 0 and 1"):
        survey_fit.explain(value=30)


def test_the_explanation_says_when_most_of_a_prior_was_cut_off(misscaled_fit):
    assert "80.7% of its mass lost" in misscaled_fit.explain()


def test_the_explanation_leaves_out_parameters_that_act_on_nobody(survey_fit):
    assert "delta_age" not in survey_fit.explain(value=0.5)


def test_a_report_is_not_written_under_another_format_s_name(survey_fit, tmp_path):
    with pytest.raises(bs.InputError, match="HTML"):
        survey_fit.report(tmp_path / "report.pdf")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("formula", "data", "event", "remedy"),
    [
        ("Surv(time, died) ~ age", LUNG, "died", "time alone on the left"),
        ("time ~ factor(sex)", LUNG, "died", r"C\(x\)"),
        ("time ~ I(age^2)", LUNG, "died", r"I\(x\*\*2\)"),
        ("time ~ age", LUNG, "status", r"has 2 in rows .* data\['status'\] == code"),
        ("time ~ age", LUNG, LUNG["status"] == 2, "one column's name, not a Series"),
        ("time ~ age", "lung.csv", "died", "pd.read_csv"),
        ("time ~ age", pd.read_csv(io.StringIO("time;age;died\n5;60;1")), "died", "separator ';'"),
    ],
)
def test_a_slip_gets_its_remedy(formula, data, event, remedy):
    with pytest.raises(bs.InputError, match=remedy):
        bs.Censoring(formula, data, event=event, horizon=365)


def test_a_yes_or_no_outcome_points_to_the_binomial_family():
    with pytest.raises(bs.InputError, match='family="binomial"'):
        bs.MissingOutcome("ill ~ age", SURVEY)


def test_the_report_draws_no_sweep_of_a_parameter_that_acts_on_nobody(survey_fit, tmp_path):
    page = survey_fit.report(tmp_path / "report.html").read_text(encoding="utf-8")
    assert "as delta_ill moves" in page
    assert "as delta_age moves" not in page


@pytest.mark.parametrize("module", [bs, bs.plot, bs.prior, bs.meta, bs.local, bs.datasets])
def test_every_public_signature_can_be_read(module):
    public = [v for k, v in inspect.getmembers(module) if not k.startswith("_")]
    methods = [m for v in public if inspect.isclass(v) for m in vars(v).values()]
    functions = [f for f in (*public, *methods) if inspect.isfunction(f)]
    assert functions
    for function in functions:
        assert str(inspect.signature(function)).startswith("(")
