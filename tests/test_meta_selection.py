"""The models of publication bias."""

from typing import ClassVar

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from contract import Contract, mcse, replicated
from scipy import integrate, optimize, special, stats

import bayes_sens as bs
from bayes_sens._core.arrays import INTERPRETED
from bayes_sens.meta import Copas, StepSelection, WeightFunction

SMOKING = bs.datasets.hackshaw1998()
DATA = {"positive": SMOKING, "negative": bs.datasets.bcg()}
STEPS = [0.005, 0.01, 0.05, 0.1, 0.25, 0.35, 0.5, 0.65, 0.75, 0.9, 0.95, 0.99, 0.995, 1]
WEIGHTS = [1, 0.99, 0.95, 0.8, 0.75, 0.65, 0.6, 0.55, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5]


def analysis(bias, data=SMOKING):
    return bs.MetaAnalysis(data, "yi", variance="vi", biases=[bias])


def chances(least, most):
    return {"p_least_precise": least, "p_most_precise": most}


def smooth(t, x):
    return special.ndtr(t / x - 0.5)


class TestSteps(Contract):
    priors: ClassVar = {
        "selection_ratio_1": pm.Uniform.dist(1, 5),
        "selection_ratio_2": pm.Gamma.dist(4, 2),
    }
    fixed: ClassVar = {"selection_ratio_1": 2, "selection_ratio_2": 1.5}

    def make(self):
        return analysis(StepSelection("negative", [0.025, 0.5]), DATA["negative"])


class TestWeightFunction(Contract):
    priors: ClassVar = {"selection_strength": pm.Uniform.dist(0, 1)}
    fixed: ClassVar = {"selection_strength": 1}
    nuts = False

    def make(self):
        return analysis(WeightFunction(smooth), SMOKING[:8])


# From metasens 1.5-2, which reports the correlation with the sign of the favoured effects.
@pytest.mark.parametrize(
    ("favours", "least", "most", "expected"),
    [
        ("positive", 0.6999788, 0.949986, [0.1444775, 0.05890349, 0.8166374, -8.702293, 9.857638]),
        ("positive", 0.4999929, 0.9000167, [0.112806, 0.06439673, 0.7002653, -8.253813, 22.31577]),
        ("positive", 0.3000057, 0.8000513, [0.09357613, 0.0701238, 0.5607948, -8.079216, 50.56015]),
        ("negative", 0.6999877, 0.9499972, [-0.6128039, 0.2021698, 0.7553649, -12.41038, 3.748627]),
        ("negative", 0.4999905, 0.9000053, [-0.574533, 0.2217693, 0.6557463, -12.3385, 8.558472]),
        ("negative", 0.3000134, 0.7999913, [-0.5510883, 0.2394528, 0.5381062, -12.30543, 19.56114]),
    ],
)
def test_copas_matches_r(favours, least, most, expected):
    problem = analysis(Copas(favours), DATA[favours])
    row = problem.estimate(chances(least, most))
    found = row[["estimate", "se", "rho_fitted", "loglik", "unpublished"]].iloc[0]
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    held = problem.estimate(chances(least, most) | {"rho_selection": expected[2]}).iloc[0]
    assert held["estimate"] == pytest.approx(expected[0], rel=1e-5)
    assert held["se"] < expected[1]


# From selmodel in metafor 4.8-0.
@pytest.mark.parametrize(
    ("favours", "one_step", "many_steps"),
    [
        ("positive", [0.1131045, 0.03575459, -11.14899], [0.1563387, 0.04791708, -9.799886]),
        ("negative", [-0.4156337, 0.2089784, -13.0424], [-0.5927784, 0.1965757, -12.8832]),
    ],
)
def test_steps_match_r(favours, one_step, many_steps):
    sign = 1 if favours == "positive" else -1
    jump = WeightFunction(lambda t, x: np.where(stats.norm.sf(sign * t / x) < 0.025, 8, 2))
    for bias, at, expected in [
        (StepSelection(favours), {"selection_ratio": 4}, one_step),
        (StepSelection(favours, [0.025, 0.5]), {"selection_ratio_1": 4}, one_step),
        (jump, {"selection_strength": 1}, one_step),
        (StepSelection(favours, STEPS, WEIGHTS), {"selection_strength": 1}, many_steps),
    ]:
        found = analysis(bias, DATA[favours]).estimate(at)[["estimate", "se", "loglik"]].iloc[0]
        np.testing.assert_allclose(found, expected, rtol=2e-5)


def copas_loglik(x, least, most):
    mean, tau, rho = x
    y, s = SMOKING["yi"].to_numpy(), np.sqrt(SMOKING["vi"].to_numpy())
    u = np.interp(1 / s, [1 / s.max(), 1 / s.min()], special.ndtri([least, most]))
    mills = np.exp(-(u**2) / 2) / np.sqrt(2 * np.pi) / special.ndtr(u)
    within = s**2 / (1 - rho**2 * mills * (u + mills))
    sd = np.sqrt(within + tau**2)
    z, r = (y - mean) / sd, rho * np.sqrt(within) / sd
    selection = special.log_ndtr((u + r * z) / np.sqrt(1 - r**2)) - special.log_ndtr(u)
    return (selection - z**2 / 2 - np.log(sd * np.sqrt(2 * np.pi))).sum()


@pytest.mark.parametrize(
    "point", [(0.05, 0.1), (0.75, 0.95), (0.8, 0.8), (0.9, 0.93), (0.97, 0.99)]
)
def test_no_start_beats_the_copas_fit(point):
    row = analysis(Copas("positive")).estimate(chances(*point)).iloc[0]
    own = copas_loglik(row[["estimate", "tau", "rho_fitted"]], *point)
    assert own == pytest.approx(row["loglik"], abs=1e-8)
    limits = [(-1, 1), (0, 1), (-0.9999, 0.9999)]
    for rho in (-0.999, -0.6, 0.1, 0.6, 0.9, 0.999):
        for tau in (0.01, 0.15):
            other = optimize.minimize(
                lambda x: -copas_loglik(x, *point), [0.2, tau, rho], bounds=limits
            )
            assert -other.fun < own + 1e-6


def test_a_boundary_is_flagged_and_its_error_does_not_collapse():
    problem, grid = analysis(Copas("positive")), np.linspace(0.6, 0.995, 20)
    swept = problem.sweep(chances(grid, grid)).isel(estimand=0)
    assert (swept["estimate"].isnull() == (grid[:, None] > grid)).all()
    assert (swept["boundary"] == (abs(swept["rho_fitted"]) > 0.99)).all()
    assert swept["boundary"].sum() > 20
    assert swept["se"].where(swept["boundary"]).min() >= problem.estimate()["se"].item()


def test_the_chances_keep_their_order():
    problem, reversed_order = analysis(Copas("positive")), chances(0.9, 0.5)
    for call in (
        lambda: problem.estimate(reversed_order),
        lambda: problem.bounds(reversed_order),
        lambda: problem.fit(reversed_order),
        lambda: problem.sweep({"p_most_precise": [0.5, 0.9]}),
        lambda: problem.tipping_point("effect", "p_most_precise"),
    ):
        with pytest.raises(bs.InputError, match="cannot exceed"):
            call()
    priors = chances(pm.Uniform.dist(0.2, 0.9), pm.Uniform.dist(0.5, 1))
    fit = problem.fit(priors, sampler="direct", random_seed=1)
    assert (fit.draws("p_least_precise") <= fit.draws("p_most_precise")).all()


@pytest.mark.parametrize(
    ("bias", "eta"),
    [
        (Copas("negative"), chances(0.2, 0.7) | {"rho_selection": 0.9}),
        (StepSelection("negative", STEPS, WEIGHTS), {"selection_strength": 3.0}),
        (WeightFunction(smooth), {"selection_strength": 1.5}),
    ],
)
def test_densities_are_normalised_and_simulation_follows_them(bias, eta):
    likelihood = analysis(bias)._family.likelihood
    values = {name: np.array(v) for name, v in (eta | {"pooled": 0.1, "tau": 0.15}).items()}
    effect = np.linspace(-5, 5, 20_001)
    density = np.exp(likelihood.log_densities(effect[:, None], values))
    cdf = integrate.cumulative_trapezoid(density, effect, axis=0, initial=0)
    np.testing.assert_allclose(cdf[-1], 1, atol=1e-3)
    for study in (2, 32):
        draws = likelihood.draw(np.random.default_rng(0), values, np.full(4000, study))
        assert stats.kstest(np.interp(draws, effect, cdf[:, study]), "uniform").pvalue > 0.001


@pytest.mark.parametrize(
    "bias", [StepSelection("negative", STEPS, WEIGHTS), WeightFunction(smooth)]
)
def test_pymc_has_the_same_likelihood(bias):
    problem, fixed = analysis(bias), {"pooled": 0.1, "tau": 0.2, "selection_strength": 1.5}
    found = problem.model(fixed).observedlogp.eval(mode=INTERPRETED)
    assert found == pytest.approx(problem._family.likelihood.log_likelihood(fixed))


@pytest.mark.parametrize(
    ("weight", "tolerance"),
    [
        (lambda t, x: 1.5 + np.tanh(t / x - 1), 5e-4),
        (lambda t, x: stats.norm.cdf(0.5 - t / x), 5e-4),
        (lambda t, x: np.where(abs(t / x) > 1.96, 1, 0.3), 5e-4),
        (lambda t, x: np.where(t / x > 1.96, 1, 0.1 + 0.4 * stats.norm.cdf(t / x)), 1e-3),
    ],
    ids=["rising", "falling", "jumps", "both"],
)
@pytest.mark.parametrize("strength", [0.5, 2.0])
def test_a_weight_function_is_normalised_as_by_fine_quadrature(weight, tolerance, strength):
    likelihood = analysis(WeightFunction(weight))._family.likelihood
    values = {"pooled": np.array(0.1), "tau": np.array(0.2), "selection_strength": strength}
    y, se = SMOKING["yi"].to_numpy()[::6], np.sqrt(SMOKING["vi"].to_numpy())[::6]
    sd, z = np.hypot(se, 0.2), np.linspace(-6, 6, 400_001)[:, None]
    chance = np.trapezoid(weight(0.1 + sd * z, se) ** strength * stats.norm.pdf(z), z, axis=0)
    expected = stats.norm.logpdf(y, 0.1, sd) + strength * np.log(weight(y, se)) - np.log(chance)
    found = likelihood.log_densities(likelihood.studies.effect, values)[::6]
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


def test_the_bias_of_a_weight_function_has_its_closed_form():
    sd, effect = np.array([0.1, 0.3, 0.8]), 0.1
    index = (effect / sd - 0.5) / np.sqrt(2)
    chance, shift = stats.norm.cdf(index), sd * stats.norm.pdf(index) / np.sqrt(2)
    for published, copies in ((False, 1), (True, 1 / chance)):
        expected = (copies * shift / sd**2).sum() / (copies * chance / sd**2).sum()
        found = bs.meta.selection_bias(smooth, effect, sd, published)
        assert found == pytest.approx(expected, rel=1e-4)
    assert bs.meta.selection_bias(lambda t, x: 1 / x, effect, sd) == 0


@pytest.mark.parametrize("kind", ["copas", "steps", "function"])
def test_a_known_effect_is_recovered_from_selective_publication(kind):
    rng, done = np.random.default_rng(2), 4500 if kind == "copas" else 900
    se, (error, luck) = rng.uniform(0.1, 0.6, done), rng.normal(size=(2, done))
    effect = rng.normal(0.1, 0.1, done) + se * error
    if kind == "copas":
        probit = -0.8 + 0.18 / se
        published = probit + 0.7 * error + np.sqrt(0.51) * luck > 0
        bias, at = Copas("positive"), chances(*special.ndtr([probit.min(), probit.max()]))
        mills = stats.norm.pdf(probit) / stats.norm.cdf(probit)
        se = se * np.sqrt(1 - 0.49 * mills * (probit + mills))  # As published studies report it.
    elif kind == "steps":
        published = rng.random(done) < np.where(effect > 1.96 * se, 1, 0.2)
        bias, at = StepSelection("positive"), {"selection_ratio": 5}
    else:
        published = rng.random(done) < smooth(effect, se)
        bias, at = WeightFunction(smooth), {"selection_strength": 1}
    problem = analysis(bias, pd.DataFrame({"yi": effect, "vi": se**2})[published])
    usual, row = problem.estimate().iloc[0], problem.estimate(at).iloc[0]
    assert usual["estimate"] - 0.1 > 4 * usual["se"]
    assert abs(row["estimate"] - 0.1) < 3 * row["se"]
    assert row["unpublished"] == pytest.approx(done - published.sum(), rel=0.2)
    if kind != "function":
        draws = problem.fit(at, sampler="direct", random_seed=1).draws("effect")
        assert abs(draws.mean() - 0.1) < 3 * draws.std() + mcse(draws)


def test_five_significant_studies():
    data = pd.DataFrame({"yi": [0.5, 0.62, 0.45, 0.8, 0.55], "vi": [0.04, 0.05, 0.03, 0.1, 0.06]})
    problem = analysis(StepSelection("positive"), data)
    fit = problem.fit({"selection_ratio": pm.Uniform.dist(1, 10)}, random_seed=1)
    assert "prior alone decides" in repr(fit.compare())
    assert fit.draws("effect").mean() < problem.estimate()["estimate"].item()
    assert "prior alone" not in repr(analysis(StepSelection("positive")).estimate())


def test_default_intervals_cover_under_copas_selection():
    problem, rng, at = analysis(Copas("positive")), np.random.default_rng(0), chances(0.3, 0.8)
    values = {k: np.array(v) for k, v in (at | {"rho_selection": 0.8, "pooled": 0.1}).items()}
    covered = []
    for _ in range(200):
        replicate, truth = replicated(problem, rng, values | {"tau": np.array(0.12)}, 50)
        row = replicate.estimate(at).iloc[0]
        covered.append(row["lower"] < truth[0] < row["upper"])
    assert stats.binomtest(sum(covered), 200, 0.95).pvalue > 0.01


def test_a_fit_with_one_chance_fixed_is_saved(tmp_path):
    priors = {"p_least_precise": pm.Uniform.dist(0.2, 0.6), "p_most_precise": 0.9}
    fit = analysis(Copas("positive")).fit(priors, random_seed=1)
    loaded = bs.load(fit.save(tmp_path / "fit.nc"))
    assert loaded.compare().equals(fit.compare())
    assert bs.plot.prior_scale(loaded).lines
