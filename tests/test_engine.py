"""The engine on small families whose answers are known in closed form."""

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from contract import mcse
from scipy import optimize, stats
from surveys import PLEBISCITE, brd, ends

import bayes_sens as bs
from bayes_sens._core import arrays as xp
from bayes_sens._core.terms import REAL, Estimand, Parameter
from bayes_sens._estimation.blocks import Block, NormalEstimates, Solution, Variable, weak_variable
from bayes_sens._estimation.family import Family
from bayes_sens._families.study import StudyProblem
from bayes_sens._inference import target
from bayes_sens._priors.priors import WeakNormal


class Toy(Family):
    """An estimate of 1 with a standard error of 0.2, less some function of a bias."""

    def __init__(self, shape=lambda bias: bias, block=None):
        mean = weak_variable("mean", 1.0, 0.2, rows=1e6)
        self.shape = shape
        super().__init__(
            title="Toy",
            assumption="There is no bias.",
            facts={},
            blocks=[block or NormalEstimates((mean,), {}, np.ones(1), np.array([[0.2]]))],
            parameters=[Parameter("bias", "the bias", 0.0, REAL, "")],
            estimands=[Estimand("effect", "the effect", reference=0.0)],
            rows=100,
        )

    def quantities(self, values):
        return {"effect": values["mean"] - self.shape(values["bias"])}


def toy(*arguments, **options):
    return bs.Problem(Toy(*arguments, **options))


class Shaped(Block):
    """One variable with any log likelihood, and a normal approximation that may be poor."""

    def __init__(self, function, centre=0.0, se=1.0, cost=1):
        self.function, self.centre, self.se, self.cost = function, centre, se, cost
        self.variables, self.coords = (Variable("mean", WeakNormal(0.0, 50.0)),), {}
        self.evaluations = 0

    def solve(self, eta):
        return Solution(np.array([[self.centre]]), np.array([[[self.se]]]))

    def log_likelihood(self, values):
        self.evaluations += 0 if xp.is_symbolic(values["mean"]) else len(values["mean"])
        return self.function(values["mean"])

    def observe(self, values):
        pm.Potential("data", self.log_likelihood(values))


def assert_matches_quadrature(draws, log_density, span):
    grid = np.linspace(*span, 200_001)
    heights = log_density(grid) - 0.5 * (grid / 50) ** 2
    cdf = np.cumsum(np.exp(heights - heights.max()))
    for p in (0.025, 0.3, 0.7, 0.975):
        error = float(draws.quantile(p)) - np.interp(p, cdf / cdf[-1], grid)
        assert abs(error) < 4 * mcse(draws, method="quantile", prob=p)


def test_bounds_of_a_linear_bias():
    bounds, z = toy().bounds({"bias": (-0.1, 0.3)}), stats.norm.ppf(0.975)
    assert ends(bounds, "effect", "ignorance") == pytest.approx([0.7, 1.1])
    assert ends(bounds, "effect", "uncertainty") == pytest.approx([0.7 - 0.2 * z, 1.1 + 0.2 * z])
    c = optimize.brentq(lambda c: stats.norm.cdf(c + 2) - stats.norm.cdf(-c) - 0.95, 1, 3)
    pointwise = ends(bounds, "effect", "uncertainty_pointwise")
    assert pointwise == pytest.approx([0.7 - 0.2 * c, 1.1 + 0.2 * c])
    assert ends(bounds, "effect", "double_variance") == pytest.approx(
        1 + np.array([-1, 1]) * 0.08**0.5 * z
    )


def test_an_unbounded_parameter_gives_infinite_bounds_and_a_far_tipping_point():
    problem = toy(lambda bias: 1e-3 * bias)
    assert ends(problem.bounds(), "effect", "ignorance") == pytest.approx([-np.inf, np.inf])
    assert problem.tipping_point("effect", "bias")["estimate"] == pytest.approx(1000)


def test_the_pointwise_interval_allows_for_a_larger_error_inside_the_range():
    class Stretched(Toy):
        def quantities(self, values):
            return {
                "effect": (values["mean"] - 1) * (2 - values["bias"] ** 2) + 0.01 * values["bias"]
            }

    bounds = bs.Problem(Stretched()).bounds({"bias": (-1, 1)})
    assert ends(bounds, "effect", "uncertainty_pointwise")[1] > 0.4 * stats.norm.ppf(0.95)


@pytest.mark.parametrize("z", [1.8, 2.1])
def test_a_bias_that_multiplies_the_effect_does_not_make_it_significant(z):
    class Scaled(Toy):
        def quantities(self, values):
            return {"effect": (values["mean"] - 1 + 0.2 * z) * values["bias"]}

    bounds = bs.Problem(Scaled()).bounds({"bias": (1, 3)})
    lower = ends(bounds, "effect", "uncertainty_pointwise")[0]
    assert (lower > 0) == (z > stats.norm.ppf(0.975))


def test_diagnostics_are_arviz_s():
    block = Shaped(lambda x: 0.7 * x - xp.exp(x))
    fit = toy(block=block).fit({"bias": 0}, draws=501, random_seed=1)
    draws = fit.draws("effect").values
    expected = [az.rhat(draws), az.ess(draws), az.ess(draws, method="tail", prob=(0.05, 0.95))]
    expected += [mcse(draws, method="quantile", prob=p) for p in (0.025, 0.975)]
    np.testing.assert_allclose(fit.diagnose().loc["effect"].iloc[:5], expected, rtol=1e-9)


def test_an_unbounded_end_is_infinite_and_an_interior_extreme_is_found():
    assert ends(toy().bounds({"bias": (0, np.inf)}), "effect", "ignorance").tolist() == [-np.inf, 1]
    assert toy().estimate({"bias": np.inf}).loc["effect", "estimate"] == -np.inf
    hump = toy(lambda bias: bias / (1 + (bias / 3) ** 2)).bounds()
    assert ends(hump, "effect", "ignorance") == pytest.approx([-0.5, 2.5], abs=1e-5)


def test_tipping_points():
    expected = [1, 1 - 0.2 * stats.norm.ppf(0.975)]
    assert toy().tipping_point("effect", "bias").tolist() == pytest.approx(expected)
    assert toy().tipping_point("effect", "bias", value=1.1).tolist() == pytest.approx([-0.1, 0])
    assert toy(lambda bias: 0.5 * xp.tanh(bias)).tipping_point("effect", "bias").isna().all()


def test_posterior_variance_and_its_split():
    fit = toy().fit({"bias": pm.Normal.dist(0.5, 0.3)}, draws=5000, random_seed=1)
    split = fit.ignorance().loc["effect"]
    assert split[["imprecision_sd", "ignorance_sd"]].tolist() == pytest.approx(
        [0.2, 0.3], rel=0.025
    )
    probability = fit.probability("effect", above=0)
    assert probability.tolist() == pytest.approx([stats.norm.cdf(0.5 / 0.13**0.5), 0, 1], abs=0.008)
    assert "robust_posterior" not in fit.compare().loc["effect"].index


def test_the_robust_posterior_holds_under_every_prior():
    fit = toy(xp.tanh).fit({"bias": 0}, draws=5000, random_seed=1)
    margin = 1 + 0.2 * stats.norm.ppf(0.975)
    robust = ends(fit.compare(), "effect", "robust_posterior")
    assert robust == pytest.approx([1 - margin, 1 + margin], abs=0.015)
    limits = fit.probability("effect", above=0.1)[["lower", "upper"]]
    assert limits.tolist() == pytest.approx([stats.norm.sf(0.5), 1], abs=0.013)


@pytest.mark.parametrize("centre", [1.1, 6.0])
def test_a_replaced_prior_gives_the_conjugate_posterior_even_far_from_the_data(centre):
    fit = toy().fit({"bias": 0, "mean": pm.Normal.dist(centre, 0.2)}, random_seed=1)
    draws = fit.draws("effect")
    assert fit.sampler == "direct"
    assert abs(float(draws.mean()) - (1 + centre) / 2) < 4 * mcse(draws)
    assert abs(float(draws.std()) - 0.02**0.5) < 4 * mcse(draws, method="sd")


@pytest.mark.parametrize(
    "log_density",
    [
        lambda x: 0.7 * x - xp.exp(x),
        lambda x: -1.5 * xp.log1p(x**2 / 2),
        lambda x: xp.softplus(4 * x - 8) - x**2 / 2,
    ],
    ids=["skewed", "heavy", "two modes"],
)
def test_the_direct_sampler_corrects_a_poor_normal_approximation(log_density):
    fit = toy(block=Shaped(log_density)).fit({"bias": 0}, sampler="direct", random_seed=1)
    assert_matches_quadrature(fit.draws("effect"), log_density, (-200, 200))


def test_a_hopeless_proposal_warns_or_hands_over_to_nuts():
    def log_density(x):
        return -0.5 * ((x - 3) / 1e-5) ** 2

    problem = toy(block=Shaped(log_density, centre=-3000.0, se=1e-4))
    with pytest.warns(bs.SamplingWarning):
        problem.fit({"bias": 0}, sampler="direct", random_seed=1)
    fit = problem.fit({"bias": 0}, random_seed=1, progressbar=False)
    assert fit.sampler == "nuts"
    assert_matches_quadrature(fit.draws("effect"), log_density, (2.9999, 3.0001))


@pytest.mark.parametrize(("rows", "shortcut"), [(1e5, True), (3, False)])
def test_the_cubic_shortcut_is_taken_only_where_it_is_exact(rows, shortcut):
    def log_density(x):
        return rows * (x - xp.exp(x))

    block = Shaped(log_density, se=rows**-0.5, cost=int(target.POLYNOMIAL_ABOVE / 1000))
    draws = toy(block=block).fit({"bias": 0}, random_seed=1).draws("effect")
    assert (block.evaluations < 1000) == shortcut
    assert_matches_quadrature(draws, log_density, (-15 * block.se, 15 * block.se))


def test_standard_errors_match_automatic_differentiation():
    problem, at = brd(PLEBISCITE, 12), {"alpha_k": 0.5, "beta_k": 1.0}
    cells, shares = pt.vector(shape=(9,)), problem._family.table.shares
    theta = problem._family.quantities({"observed_probability": cells} | at)["theta"]
    slope = pytensor.function([cells], pytensor.grad(theta, cells), mode=xp.INTERPRETED)(shares)
    se = np.sqrt((shares @ slope**2 - (shares @ slope) ** 2) / 2074)
    assert problem.estimate(at).loc["theta", "se"] == pytest.approx(se, rel=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.estimate({"bais": 1}), "'bais' is not a sensitivity parameter.*'bias'"),
        (lambda p: p.estimate({"bias": "high"}), "give a number"),
        (lambda p: p.estimate(level=95), "level is 95"),
        (lambda p: p.bounds({"bias": (1, 0)}), r"give \(low, high\)"),
        (lambda p: p.bounds(interval="score"), "'auto', 'wald'"),
        (lambda p: p.sweep({"bias": np.zeros(2_000_000)}), "limit is 1,000,000"),
        (lambda p: p.tipping_point("efect", "bias"), "'effect'"),
        (lambda p: p.fit({"bias": 0}, draws=10**9), "limit is 400,000,000"),
        (lambda p: p.fit({"bias": 0}, chains=0), "chains is 0"),
        (lambda p: p.fit({"bias": 0}, sampler="gibbs"), "'direct'"),
        (lambda p: p.fit({"bias": 0}).probability("effect"), "exactly one"),
        (lambda p: StudyProblem(Toy()).local(), "no efficiency"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(bs.InputError, match=message):
        call(toy())
