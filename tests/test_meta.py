"""Meta-analysis: pooling, confounding, misclassification, input and bs.plot."""

import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytest
from contract import Contract, mcse
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import bayes_sens as bs
from bayes_sens._core.arrays import INTERPRETED
from bayes_sens._demo import passive_smoking
from bayes_sens.meta import Confounding, Copas, Misclassification, StepSelection, WeightFunction

SMOKING = bs.datasets.hackshaw1998()
SMOKING["kappa"] = np.where(SMOKING["design"] == "cohort", 0, 2 / 9 * SMOKING["vi"])
DATA = {"smoking": SMOKING, "bcg": bs.datasets.bcg()}
CONFOUNDING = Confounding("kappa", 0.5)
CHANCES = {"p_least_precise": 0.5, "p_most_precise": 0.9}


def analysis(*biases, data=SMOKING, **options):
    return bs.MetaAnalysis(data, "yi", variance="vi", biases=biases, **options)


def numbers(problem, at=None, **options):
    return problem.estimate(at, **options).iloc[0, :4].to_numpy(dtype=float)


class TestThreeBiases(Contract):
    priors = passive_smoking()[1]
    fixed = CHANCES | {"rho": 0.01, "efficiency": 0.7, "sensitivity": 0.9, "specificity": 0.95}

    def make(self):
        return passive_smoking()[0]

    def test_each_bias_has_its_share(self, fit):
        shares = fit.ignorance().iloc[0]
        parts = shares[["share_publication", "share_confounding", "share_misclassification"]]
        assert (parts > 0).all()
        assert parts.sum() == pytest.approx(shares["ignorance_share"], abs=0.03)

    def test_a_loaded_fit_draws_the_same_plots(self, fit, tmp_path):
        loaded = bs.load(fit.save(tmp_path / "fit.nc"))
        for plot in (
            bs.plot.forest,
            bs.plot.funnel,
            bs.plot.copas_contour,
            bs.plot.confounding_intervals,
        ):
            assert np.array_equal(pixels(plot(fit)), pixels(plot(loaded)))

    def test_predictive_checks(self, problem):
        fit = problem.fit(self.priors, draws=400, random_seed=1)
        assert fit.add_log_likelihood()["log_likelihood"]["study_effect"].shape == (4, 400, 37)
        replicates = fit.add_posterior_predictive()["posterior_predictive"]["study_effect"]
        assert 0.05 < (replicates.mean("study") > SMOKING["yi"].mean()).mean() < 0.95


def pixels(ax):
    ax.figure.canvas.draw()
    image = np.array(ax.figure.canvas.buffer_rgba())
    plt.close(ax.figure)
    return image


# The R values in this file are from metafor 4.8-0 and metasens 1.5-2.
@pytest.mark.parametrize(
    ("name", "method", "expected"),
    [
        ("smoking", "DL", [0.2138889, 0.04712264, 0.01703644]),
        ("smoking", "REML", [0.2188892, 0.04939553, 0.02239453]),
        ("smoking", "ML", [0.2171086, 0.04855765, 0.02035867]),
        ("bcg", "DL", [-0.7141172, 0.1787421, 0.3087603]),
        ("bcg", "REML", [-0.7145323, 0.1797815, 0.3132433]),
        ("bcg", "ML", [-0.7111991, 0.1718968, 0.2800281]),
    ],
)
def test_random_effects_match_r(name, method, expected):
    for biases in ([], [Copas("positive")], [StepSelection("positive")]):
        problem = analysis(*biases, data=DATA[name], tau=method)
        found = [*numbers(problem)[:2], problem.heterogeneity()["tau2"]]
        np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "egger", "filled", "biases"),
    [
        ("smoking", [2.382414, 35, 0.0227642], [0.1739235, 0.0487015, 7], [0.01674539, 0.246285]),
        ("bcg", [-1.401282, 11, 0.188707], [-0.6560732, 0.1734634, 1], [0.09355843, 0.8806073]),
    ],
)
def test_classical_checks_and_the_worst_case_match_r(name, egger, filled, biases):
    problem = analysis(data=DATA[name], tau="DL")
    np.testing.assert_allclose(problem.egger()[["t", "dof", "p_value"]], egger, rtol=1e-5)
    found = problem.trim_and_fill().loc["effect", ["estimate", "se", "filled"]]
    np.testing.assert_allclose(found, filled, rtol=1e-6)
    for count, bias in zip([0, 1, 50], [0, *biases], strict=True):
        worst = problem.bounds(unpublished=count).loc[("effect", "worst_case"), ["lower", "upper"]]
        np.testing.assert_allclose(worst - numbers(problem)[0], [-bias, bias], atol=1e-6)


def test_the_number_of_unpublished_studies_that_tips():
    problem = analysis()
    estimate, _, lower, _ = numbers(problem)
    ends = [
        problem.bounds(unpublished=count).loc[("effect", "worst_case"), "lower"]
        for count in problem.tipping_point("effect", "unpublished")
    ]
    np.testing.assert_allclose(ends, [0, estimate - lower], atol=1e-9)
    assert problem.tipping_point("effect", "unpublished", 0.2)["interval"] == 0


def test_section_7_of_copas_and_eguchi():
    problem = analysis(CONFOUNDING, tau="DL", ratio=True)
    bounds = np.exp(problem.bounds(interval="wald").loc["effect"])
    np.testing.assert_allclose(bounds.loc["ignorable"], [1.2385, 1.1292, 1.3583], atol=5e-5)
    np.testing.assert_allclose(bounds.loc["double_variance"][1:], [1.0868, 1.4113], atol=5e-5)
    assert list(bounds.loc["ignorance"][1:]) == [0, np.inf]
    tipping = problem.tipping_point("effect", "rho", at={"efficiency": 0.5}, interval="wald")
    assert tipping["interval"] == pytest.approx(0.03089411, abs=1e-7)
    table = problem.confounding_intervals([-0.03, 0, 0.03, 0.1, 1])[["lower", "upper"]]
    expected = {
        ("C1", 0.03): [1.003527, 1.207121],
        ("C2", -0.03): [1.214131, 1.396291],
        ("C2", 0.0): [1.136335, 1.349818],
        ("C2", 0.1): [1.09012, 1.243006],
        ("C2", 1.0): [1.08684, 1.238485],
        ("C*", 0.0): [1.08684, 1.41129],
    }
    for key, limits in expected.items():
        np.testing.assert_allclose(np.exp(table.loc[key]), limits, atol=2e-6)


def test_c2_matches_a_simulation_of_the_pivot():
    problem, rng = analysis(CONFOUNDING, tau="DL"), np.random.default_rng(0)
    balance = rng.normal(2.360498, 1, 1_000_000)  # Its mean at rho = 0.02.
    pivot = rng.normal(np.sqrt(0.2) * balance, np.sqrt(0.8))[abs(balance) < stats.norm.isf(0.05)]
    estimate, se = numbers(problem)[:2]
    limits = problem.confounding_intervals(0.02, 0.8, level=0.9).loc[("C2", 0.02)][1:]
    np.testing.assert_allclose(
        (estimate - limits) / se, np.quantile(pivot, [0.95, 0.05]), atol=0.02
    )


def test_confounding_needs_both_parameters_and_a_possible_efficiency():
    problem = analysis(CONFOUNDING, tau="DL")
    with pytest.raises(bs.InputError, match="efficiency"):
        problem.tipping_point("effect", "rho")
    with pytest.raises(bs.InputError, match="allowable range"):
        problem.estimate({"rho": 0.01, "efficiency": 0.25})
    fit = problem.fit({"rho": 0.01, "efficiency": pm.Uniform.dist(0, 1)}, random_seed=1)
    assert fit.draws("efficiency").min() >= problem.parameters["efficiency"].range[0] > 0.25


def test_a_known_effect_is_recovered_from_subjects_confounded_then_misclassified():
    rng, count, size = np.random.default_rng(1), 200, 4000
    # Among controls, half are exposed. The confounder's mean differs by 0.1 SD with exposure.
    effect, slope, imbalance = 0.4, 1.0, 0.1
    truly = special.expit(np.array([0, effect + slope * imbalance]))
    exposed = rng.binomial(size, truly, (count, 2))
    recorded = rng.binomial(exposed, 0.85) + rng.binomial(size - exposed, 0.05)
    data = pd.DataFrame(
        {
            "yi": special.logit(recorded / size) @ [-1, 1],
            "vi": (1 / recorded + 1 / (size - recorded)).sum(1),
            "exposed": recorded[:, 0] / size,
            "kappa": 2 / size,
        }
    )
    for share in ("exposed", 0.45):
        problem = analysis(Misclassification(share), Confounding("kappa", 0.5), data=data)
        usual, usual_se = numbers(problem)[:2]
        at = {"sensitivity": 0.85, "specificity": 0.95, "rho": 0.05 / np.hypot(1, 0.05)}
        at["efficiency"] = 1 - slope**2 * (2 / size / count) / usual_se**2
        estimate, se = numbers(problem, at)[:2]
        assert abs(estimate - effect) < 3 * se
        moved = analysis(*problem._family.biases.values(), data=data.assign(yi=data["yi"] + 1e-6))
        assert se == pytest.approx(usual_se * (numbers(moved, at)[0] - estimate) / 1e-6, rel=1e-4)
        assert usual != pytest.approx(estimate, abs=1e-4)


def test_misclassification_alone_can_only_hide_an_effect():
    problem = analysis(Misclassification(0.5))
    ignorance = problem.bounds().loc[("effect", "ignorance")]
    assert ignorance["lower"] == pytest.approx(numbers(problem)[0])
    assert ignorance["upper"] == np.inf


def test_the_posterior_without_biases_matches_quadrature():
    y, v = SMOKING["yi"].to_numpy(), SMOKING["vi"].to_numpy()
    mean, tau = np.meshgrid(np.linspace(-0.2, 0.7, 300), np.linspace(0.001, 0.6, 300))
    density = stats.norm.pdf(y, mean[..., None], np.sqrt(v + tau[..., None] ** 2)).prod(-1)
    density *= stats.norm.pdf(mean) * stats.norm.pdf(tau, scale=0.5)
    priors = {"pooled": pm.Normal.dist(0, 1), "tau": pm.HalfNormal.dist(0.5)}
    posterior = analysis().fit(priors, random_seed=1).idata["posterior"]
    for draws, grid in ((posterior["effect"], mean), (posterior["tau"], tau)):
        assert abs(draws.mean() - np.average(grid, weights=density)) < 4 * mcse(draws)


def test_every_form_of_input_agrees():
    se = np.sqrt(SMOKING["vi"])
    margin = stats.norm.isf(0.05) * se
    data = pd.DataFrame({"log é": SMOKING["yi"], "s e": se, "text": SMOKING["vi"].map(repr)})
    data = data.assign(low=data["log é"] - margin, high=data["log é"] + margin, unused=np.nan)
    data = data.set_index(np.zeros(37))
    before, limits = data.copy(), {"lower": "low", "upper": "high", "limits_level": 0.9}
    for problem in [
        bs.MetaAnalysis(data, "log é", se="s e"),
        bs.MetaAnalysis(data.convert_dtypes(), "log é", variance="text", ratio=True),
        bs.MetaAnalysis(pl.from_pandas(data), "log é", **limits),
        bs.MetaAnalysis(np.exp(data[["log é", "low", "high"]]), "log é", ratio=True, **limits),
    ]:
        np.testing.assert_allclose(numbers(problem), numbers(analysis()), rtol=1e-9)
    pd.testing.assert_frame_equal(data, before)


def test_ratios_given_with_a_variance_draw_a_remark():
    assert "take logs" in repr(bs.MetaAnalysis(SMOKING, "or", "vi", ratio=True).estimate())
    assert "take logs" not in repr(analysis(ratio=True).estimate())


@given(st.integers(0, 1000), st.sampled_from([1e-6, 1.0, 1e6]), st.sampled_from([1, -1]))
def test_order_units_and_mirroring(seed, unit, sign):
    data = SMOKING.sample(20, random_state=seed)
    changed = data.assign(yi=sign * unit * data["yi"], vi=unit**2 * data["vi"])[::-1]
    for bias, at in [(Copas, CHANCES), (StepSelection, {"selection_ratio": 3})]:
        expected = numbers(analysis(bias("positive"), data=data), at)
        expected = expected if sign > 0 else expected[[0, 1, 3, 2]] * [-1, 1, -1, -1]
        found = numbers(analysis(bias("positive" if sign > 0 else "negative"), data=changed), at)
        np.testing.assert_allclose(found / unit, expected, atol=1e-5)


def test_the_posterior_scales_with_the_data():
    data = SMOKING.assign(yi=1e6 * SMOKING["yi"], vi=1e12 * SMOKING["vi"])
    small, large = (
        analysis(Copas("positive"), data=d).fit(CHANCES, random_seed=1).draws("effect")
        for d in (SMOKING, data)
    )
    assert abs(large.mean() / 1e6 - small.mean()) < 6 * mcse(small)


def test_identical_studies():
    data = pd.DataFrame({"yi": [0.3] * 4, "vi": 0.04})
    for method in ("DL", "ML", "REML"):
        np.testing.assert_allclose(numbers(analysis(data=data, tau=method))[:2], [0.3, 0.1])
    assert np.isfinite(numbers(analysis(Copas("positive"), data=data), CHANCES)).all()
    with pytest.raises(bs.InputError, match="equally precise"):
        analysis(data=data).egger()


def spoilt(column, value):
    data = SMOKING.astype({column: object})
    data.loc[3, column] = value
    return data


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: analysis(data=spoilt("vi", 0)), "vi.*positive"),
        (lambda: analysis(data=spoilt("vi", np.inf)), "vi"),
        (lambda: analysis(data=spoilt("yi", None)), "yi"),
        (lambda: analysis(data=spoilt("yi", "1,5")), "yi"),
        (lambda: analysis(data=SMOKING[:1]), "at least 2"),
        (lambda: analysis(data=pd.DataFrame({"yi": np.ones(50_001), "vi": 1})), "limit"),
        (lambda: analysis(Copas("positive"), data=SMOKING[:2]), "at least 3"),
        (lambda: analysis(tau="PM"), "tau"),
        (lambda: analysis(se="vi"), "one way"),
        (lambda: analysis("copas"), "bs.meta"),
        (lambda: analysis(Copas("positive"), StepSelection("positive")), "2 models"),
        (lambda: analysis(CONFOUNDING, data=spoilt("kappa", -1)), "kappa"),
        (lambda: analysis(CONFOUNDING, data=SMOKING.assign(kappa=0)), "zero for every"),
        (lambda: analysis(Misclassification("cases")), "between 0 and 1"),
        (lambda: analysis().bounds(unpublished=-1), "unpublished"),
        (lambda: analysis().confounding_intervals(0.1), "Confounding"),
        (lambda: bs.MetaAnalysis(SMOKING, "yi", lower="or.lb", upper="or.ub"), "between its"),
        (lambda: bs.MetaAnalysis(SMOKING, "or", lower="or.ub", upper="or.lb"), "exceed"),
        (lambda: bs.MetaAnalysis(SMOKING, "yi", None, None, "or.lb", "or.ub", True), "its log"),
        (lambda: Copas("up"), "favours"),
        (lambda: Confounding("kappa", 0), "sigma_x"),
        (lambda: StepSelection("positive", [0.5, 0.1]), "rising"),
        (lambda: StepSelection("positive", [0.025], [1, 0.5, 0.2]), "2 positive"),
        (lambda: analysis(WeightFunction(lambda t, x: 1 if t > 0 else 0.5)), "np.where"),
        (lambda: analysis(WeightFunction(lambda t, x: t)), "not negative"),
        (lambda: analysis(WeightFunction(lambda t, x: t > 0)), "zero for the published"),
        (lambda: bs.plot.copas_contour(analysis()), "Copas"),
        (lambda: bs.plot.confounding_intervals(analysis()), "Confounding"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(bs.InputError, match=message):
        call()


def test_labels_stay_text_and_a_saved_weight_function_is_drawn(tmp_path):
    bias = WeightFunction(lambda t, x: np.where(t > 1.96 * x, 1, 0.3))
    problem = analysis(bias, data=spoilt("study", r"$\oops$")[:12], label="study")
    fit = problem.fit({"selection_strength": 1}, random_seed=1)
    loaded = bs.load(fit.save(tmp_path / "fit.nc"))
    assert pixels(bs.plot.forest(loaded)).any()
    live, stored = (bs.plot.funnel(source) for source in (fit, loaded))
    np.testing.assert_allclose(*(ax.collections[0].get_array() for ax in (live, stored)))
    assert stored.lines[0].get_xdata()[0] == pytest.approx(live.lines[0].get_xdata()[0], abs=0.005)
    plt.close("all")


def test_the_case_study_script_is_the_demo():
    script = runpy.run_path(str(Path(__file__).parents[1] / "models" / "passive_smoking.py"))
    problem, priors = passive_smoking()
    assert np.array_equal(
        script["problem"].fit(script["priors"], random_seed=1).draws("effect"),
        problem.fit(priors, random_seed=1).draws("effect"),
    )


def test_identical_effects_show_no_asymmetry():
    data = pd.DataFrame({"y": 0.3, "v": np.arange(1, 31) / 10})
    assert np.isnan(bs.MetaAnalysis(data, "y", "v").egger()["p_value"])


def test_a_common_ratio_is_recovered_from_studies_of_differing_exposure():
    true = special.logit(np.geomspace(0.01, 0.5, 20)) + np.array([[0], [np.log(2)]])
    recorded = 0.1 + 0.75 * special.expit(true)
    data = pd.DataFrame({"yi": np.diff(special.logit(recorded), axis=0)[0], "exposed": recorded[0]})
    problem = analysis(Misclassification("exposed"), data=data.assign(vi=0.01 / recorded[0]))
    at = {"sensitivity": 0.85, "specificity": 0.9}
    assert numbers(problem, at)[0] == pytest.approx(np.log(2))
    fixed = at | {"pooled": numbers(problem)[0], "tau": 0.1}
    assert problem.model(fixed)["effect"].eval(mode=INTERPRETED) == pytest.approx(np.log(2))
