"""The plain functions of bs.local, and the family LocalMisspecification."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from contract import Contract, mcse, replicated
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, special, stats

import bayes_sens as bs
from bayes_sens import local
from bayes_sens._core.terms import UNIT, Estimand
from bayes_sens._families.local.geometry import Geometry
from bayes_sens._families.local.model import Misspecified

COMPLETE, INCOMPLETE = np.array([[3.0, 2], [2, 7]]), np.diag([1.0, 4])
C = stats.norm.ppf(0.975)


def from_covariances(estimands, estimate, complete, observed):
    geometry = Geometry(tuple(estimands), estimate, complete, observed, 200)
    return bs.LocalMisspecification(Misspecified(geometry))


# The reference values come from root finding and quadrature on the paper's equations.
# Columns: λ, k_λ, k* at 95% and 99%, pseudovariance, and ns² for k_λ, k* and doubling.
FACTORS = [
    (0.01, 1.094987, 1.07891, 1.085302, 119.8997, 0.2010076, 0.165704, 1.010101),
    (0.05, 1.198286, 1.162336, 1.176629, 28.7178, 0.4588315, 0.3695004, 1.052632),
    (0.1, 1.264911, 1.21407, 1.234283, 16.0, 0.6666667, 0.5266289, 1.111111),
    (0.2, 1.341641, 1.269741, 1.298326, 9.0, 1.0, 0.7653017, 1.25),
    (0.25, 1.366025, 1.285639, 1.317598, 7.464102, 1.154701, 0.8704889, 1.333333),
    (0.3, 1.384383, 1.296323, 1.331333, 6.388384, 1.309307, 0.9720772, 1.428571),
    (0.4, 1.407052, 1.30537, 1.345796, 4.94949, 1.632993, 1.173318, 1.666667),
    (0.5, 1.414214, 1.30053, 1.345727, 4.0, 2.0, 1.382754, 2.0),
    (0.6, 1.407052, 1.28252, 1.332029, 3.29966, 2.44949, 1.612144, 2.5),
    (0.7, 1.384383, 1.249922, 1.303348, 2.737879, 3.05505, 1.874353, 3.333333),
    (0.75, 1.366025, 1.22699, 1.282147, 2.488034, 3.464102, 2.022022, 4.0),
    (0.8, 1.341641, 1.198528, 1.255017, 2.25, 4.0, 2.182353, 5.0),
    (0.9, 1.264911, 1.119548, 1.173389, 1.777778, 6.0, 2.533867, 10.0),
    (0.95, 1.198286, 1.065502, 1.107018, 1.511463, 8.717798, 2.705896, 20.0),
    (0.99, 1.094987, 1.013998, 1.026523, 1.211109, 19.89975, 2.819232, 100.0),
]
# At λ = 1/2. Columns: the shift; conditional coverage with k = 1, k*, k_λ; plain with √2.
COVERAGE = [
    (0, 0.9651392, 0.9947044, 0.9977239, 0.9944254),
    (1, 0.9492719, 0.9914304, 0.9961888, 0.9802726),
    (2, 0.9178683, 0.9846615, 0.992966, 0.9126895),
    (4, 0.8693635, 0.9731788, 0.987323, 0.4774241),
    (10, 0.8227994, 0.9603129, 0.9806687, 8.568461e-06),
    (100, 0.79446, 0.9510343, 0.9755843, 0.0),
]
POWER = [
    (0, 0.05, 0.01),
    (0.5, 0.07909753, 0.02000446),
    (1, 0.170075, 0.05770713),
    (1.5, 0.3230412, 0.1410247),
    (2, 0.5160053, 0.2823677),
    (2.5, 0.705418, 0.4697776),
    (3, 0.8508388, 0.6642793),
    (4, 0.9793266, 0.9228015),
]
K_MIN = [
    ([0.1, 0.2], 1.341641),
    ([0.05, 0.9], 1.414214),
    ([0.6, 0.7, 0.95], 1.407052),
    ([0.5, 0.9], 1.414214),
]


def test_reference_factors():
    lam, *expected = np.transpose(FACTORS)
    found = [local.k_lambda(lam), local.k_star(lam), local.k_star(lam, 0.99)]
    found += [local.pseudovariance(lam)]
    found += [local.matching_sd(lam, 1, t) ** 2 for t in ("k_lambda", "k_star", "double_variance")]
    np.testing.assert_allclose(found, expected, rtol=1e-6)
    assert local.k_star(1) == local.k_lambda(1) == local.pseudovariance(1) == local.k_star(0) == 1
    assert local.k_star(0.413249) == pytest.approx(1.305489, abs=1e-6)
    for values, k in K_MIN:
        assert local.k_min(values) == pytest.approx(k, abs=1e-6)


def test_reference_coverage_and_power():
    shift, *expected = np.transpose(COVERAGE)
    found = [local.conditional_coverage(k, 0.5, -shift) for k in (1, local.k_star(0.5), 2**0.5)]
    found.append(local.unconditional_coverage(2**0.5, 0.5, shift))
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-12)
    shift, *expected = np.transpose(POWER)
    found = [local.power(shift / 20, 400, level) for level in (0.95, 0.99)]
    np.testing.assert_allclose(found, expected, rtol=1e-6)
    assert local.epsilon_for_power(0.5160053, 400) == pytest.approx(0.1, rel=1e-6)


@pytest.mark.parametrize("level", [0.05, 0.5, 0.9, 0.999999])
def test_k_star_is_a_noncentral_chi_squared_quantile(level):
    lam, c = np.linspace(0.01, 0.999, 40), stats.norm.ppf((1 + level) / 2)
    expected = np.sqrt(lam * stats.ncx2.isf(1 - level, 1, c**2 * (1 - lam) / lam)) / c
    np.testing.assert_allclose(local.k_star(lam, level), expected, rtol=1e-7)


def test_efficiency_matrix_and_worst_contrast():
    for incomplete in (INCOMPLETE, np.array([[1, 0.9], [0.9, 4]])):
        root = linalg.sqrtm(incomplete)
        expected = root @ np.linalg.inv(COMPLETE) @ root
        np.testing.assert_allclose(local.efficiency_matrix(COMPLETE, incomplete), expected)
    worst = local.worst_contrast(COMPLETE, INCOMPLETE)
    assert local.efficiency(COMPLETE, INCOMPLETE, worst) == pytest.approx(0.281353, abs=1e-6)
    assert local.eigenvalues(COMPLETE, INCOMPLETE)[0] == pytest.approx(0.281353, abs=1e-6)


class LogLinear:
    """Eighteen cells with two parameters, observed in six groups of three."""

    x = np.random.default_rng(1).normal(size=(6, 3, 2)) + np.random.default_rng(2).normal(
        size=(6, 1, 2)
    )

    def __init__(self):
        (self.mass,), (full,), (seen,) = self.scores(np.zeros((1, 2)))
        self.full, self.seen = full.reshape(18, 2), np.repeat(seen, 3, axis=0)
        self.mass = self.mass.ravel()
        self.informations = [s.T * self.mass @ s for s in (self.full, self.seen)]

    def scores(self, theta):
        p = special.softmax(np.einsum("gci,bi->bgc", self.x, theta), axis=(1, 2))[..., None]
        full = self.x - (p * self.x).sum((1, 2), keepdims=True)
        return p[..., 0], full, (p * full).sum(2) / p.sum(2)

    def fit(self, shares, complete):
        theta, shares = np.zeros((len(shares), 2)), shares.reshape(-1, 6, 3, 1)
        for _ in range(12):
            _, full, seen = self.scores(theta)
            score = (shares * (full if complete else seen[:, :, None])).sum((1, 2))
            theta += score @ np.linalg.inv(self.informations[not complete])
        return theta

    def tilted(self, u, epsilon):
        return special.softmax(np.log(self.mass) + epsilon * u)


def test_bias_in_any_direction_is_that_of_a_really_tilted_distribution():
    model, rng = LogLinear(), np.random.default_rng(0)
    u = rng.normal(size=18)
    u /= np.sqrt(np.cov(u, aweights=model.mass, ddof=0))
    slope = local.bias(u, model.full, model.seen, weights=model.mass)
    limit = model.tilted(u, 1e-5)[None]
    np.testing.assert_allclose(
        (model.fit(limit, False) - model.fit(limit, True))[0], 1e-5 * slope, 1e-3
    )
    shares = rng.multinomial(10**6, model.tilted(u, 0.002), 2000) / 10**6
    gaps = model.fit(shares, False) - model.fit(shares, True)
    assert (np.abs(gaps.mean(0) - 0.002 * slope) < 4 * stats.sem(gaps)).all()
    assert np.abs(gaps.mean(0) / stats.sem(gaps)).max() > 12
    least = local.eigenvalues(*model.informations)[0]
    assert slope @ model.informations[1] @ slope < local.bias_bound(least, 1) ** 2


def test_the_worst_direction_attains_the_bound():
    model = LogLinear()
    d = local.worst_contrast(*model.informations)
    u = local.worst_direction(model.full, model.seen, d, model.mass)
    np.testing.assert_allclose(
        model.mass * u @ np.c_[np.ones(18), u, model.full], [0, 1, 0, 0], atol=1e-12
    )
    b = local.bias(u, model.full, model.seen, weights=model.mass)
    least = local.eigenvalues(*model.informations)[0]
    assert b @ model.informations[1] @ b == pytest.approx(local.bias_bound(least, 1) ** 2)


@pytest.mark.parametrize("shift", [0, 2, 3.5])
def test_coverage_is_conditional_on_the_complete_data_test(shift):
    model, n, d = LogLinear(), 10**7, np.array([1.0, 0])
    lam, u = (
        local.efficiency(*model.informations, d),
        local.worst_direction(model.full, model.seen, d, model.mass),
    )
    truth = model.tilted(u, shift / np.sqrt(n))
    shares = np.random.default_rng(1).multinomial(n, truth, 20_000) / n
    se = np.sqrt(np.linalg.inv(model.informations[1])[0, 0] / n)
    seen, full = (model.fit(shares, complete) @ d for complete in (False, True))
    error = (seen - model.fit(truth[None], True) @ d) / se
    passes = np.abs(seen - full) < C * se * np.sqrt(1 - lam)

    def assert_rate(events, expected):
        assert abs(events.mean() - expected) < 4 * np.sqrt(expected * (1 - expected) / len(events))

    assert abs(error.mean() - local.bias_bound(lam, shift / np.sqrt(n), n)) < 4 * stats.sem(error)
    assert_rate(~passes, local.power(shift))
    for k in (1, local.k_star(lam), 2**0.5):
        assert_rate(np.abs(error[passes]) < k * C, local.conditional_coverage(k, lam, shift))
        assert_rate(np.abs(error) < k * C, local.unconditional_coverage(k, lam, shift))
        assert k == 1 or (np.abs(error[passes]) < k * C).mean() > 0.95


@pytest.mark.parametrize(("values", "k"), K_MIN[:2])
def test_the_region_reaches_k_min_and_no_further(values, k):
    root = linalg.sqrtm([[1, 0.5], [0.5, 1]])
    complete, incomplete = (np.linalg.inv(root * v @ root) for v in (values, 1))
    region = local.confidence_region([3, -1], complete, incomplete, n=1)
    offsets = region.boundary(20_001) - region.estimate
    distance = np.sqrt((offsets @ incomplete * offsets).sum(1) / stats.chi2.ppf(0.95, 2))
    assert distance.max() == pytest.approx(k, abs=1e-6) == region.k_min
    assert region.contains(region.estimate + 0.9999 * offsets[::50]).all()
    assert not region.contains(region.estimate + 1.0001 * offsets[::50]).any()
    assert region.limits([1, 0])[1] == pytest.approx(3 + offsets[:, 0].max())


def pair(**options):
    return bs.LocalMisspecification({"a": 0.5, "b": -0.2}, COMPLETE, INCOMPLETE, 200, **options)


class TestLocal(Contract):
    priors = {"epsilon": pm.Normal.dist(0.02, 0.1)}
    fixed = {"epsilon": 0.05}

    def make(self):
        return pair(contrasts={"a - b": {"a": 1, "b": -1}})


class TestSingularProbabilities(TestLocal):
    nuts = False

    def make(self):
        shares = np.array([0.3, 0.7, 0.2])
        observed = linalg.block_diag(0.21 * np.array([[1, -1], [-1, 1]]), 0.16) / 200
        complete = observed * np.array([0.6, 0.6, 1])
        estimands = [Estimand(name, name, UNIT) for name in ("yes", "no", "known")]
        return from_covariances(estimands, shares, complete, observed)

    def test_ignorance_respects_the_support_and_what_is_known(self, problem):
        ignorance = problem.bounds().xs("ignorance", level="method")[["lower", "upper"]]
        np.testing.assert_allclose(ignorance, [[0, 1], [0, 1], [0.2, 0.2]])


@pytest.mark.parametrize("variances", [[0.0, 0.0], [0.0, 0.001]])
def test_an_estimate_with_no_variance_stays_where_it_is(variances):
    estimands, observed = [Estimand(name, name, UNIT) for name in "ab"], np.diag(variances)
    problem = from_covariances(estimands, np.array([0, 0.4]), observed / 2, observed)
    fit = problem.fit({"epsilon": pm.Normal.dist(0, 0.1)}, random_seed=1)
    assert (fit.draws("a") == 0).all()
    assert list(fit.compare().loc[("a", "ignorance")][1:]) == [0, 0]
    assert problem.estimate().loc["a", "upper"] == pytest.approx(1 - 0.025 ** (1 / 200))


def test_bounds_and_tipping_points_have_their_closed_forms():
    problem = bs.LocalMisspecification({"mean": 0.4}, 1.0, 0.6, 300)
    se = 180**-0.5
    bias = 0.1 * se * np.sqrt(300 * 0.4)
    rows = problem.bounds({"epsilon": (-0.1, 0.1)}).loc["mean"]
    for method, margin in [
        ("ignorable", C * se),
        ("ignorance", bias),
        ("uncertainty", bias + C * se),
        ("working_model", 1.28252 * C * se),
    ]:
        np.testing.assert_allclose(rows.loc[method][1:], [0.4 - margin, 0.4 + margin], rtol=1e-6)
    assert list(problem.bounds().loc[("mean", "ignorance")][1:]) == [-np.inf, np.inf]
    tipping = problem.tipping_point("mean", "epsilon")
    np.testing.assert_allclose(tipping, 0.1 * np.array([0.4, 0.4 - C * se]) / bias, rtol=1e-5)


@pytest.mark.parametrize("n", [1, 300, 10**8])
def test_posterior_variance(n):
    problem, s = bs.LocalMisspecification({"mean": 0.4}, 1.0, 0.6, n), 0.1
    draws = problem.fit({"epsilon": pm.Normal.dist(0, s)}, 10_000, random_seed=1).draws("mean")
    expected = np.sqrt((1 + n * s**2 * 0.4) / (0.6 * n))
    assert abs(draws.std() - expected) < 4 * mcse(draws, method="sd")


@pytest.mark.parametrize("direction", [None, "b"])
@pytest.mark.parametrize(("target", "row"), [("k_star", "working_model"), ("double_variance",) * 2])
def test_matching_priors_reproduce_the_widened_intervals(target, row, direction):
    problem = pair(direction=direction)
    fit = problem.fit({"epsilon": problem.matching_prior(target, "a")}, 5000, random_seed=2)
    draws, upper = fit.draws("a"), problem.bounds().loc[("a", row), "upper"]
    assert abs(draws.quantile(0.975) - upper) < 4 * mcse(draws, method="quantile", prob=0.975)


def test_a_direction_moves_all_estimands_together():
    model = LogLinear()
    u = local.worst_direction(model.full, model.seen, [1, -1], model.mass)
    expected = local.bias(u, model.full, model.seen, weights=model.mass)
    arguments = {"a": 0, "b": 0}, *model.informations, 50
    for problem in (
        bs.LocalMisspecification(*arguments).along({"a": 1, "b": -1}),
        bs.LocalMisspecification(*arguments, bias=dict(zip("ab", expected, strict=True))),
    ):
        np.testing.assert_allclose(problem.estimate({"epsilon": -1})["estimate"], expected)


@given(st.integers(-6, 6), st.integers(-6, 6))
def test_units_and_order_do_not_matter(first, second):
    units = 10.0 ** np.array([first, second])
    frames = (
        pd.DataFrame(i / np.outer(units, units), [*"ab"], [*"ab"]) for i in (COMPLETE, INCOMPLETE)
    )
    problem = bs.LocalMisspecification({"b": -0.2 * units[1], "a": 0.5 * units[0]}, *frames, 200)
    found, expected = (p.estimate({"epsilon": 0.1}).loc[["a", "b"]] for p in (problem, pair()))
    expected.iloc[:, :4] *= units[:, None]
    np.testing.assert_allclose(found, expected, rtol=1e-9)
    np.testing.assert_allclose(problem.eigenvalues(), pair().eigenvalues(), rtol=1e-9)


def test_simulated_problems_cover_at_the_true_epsilon():
    problem, rng = pair(), np.random.default_rng(3)
    values = {"working_limit": np.array([0.5, -0.2]), "epsilon": 0.3}
    covered = []
    for _ in range(300):
        new, truth = replicated(problem, rng, values, 50)
        table = new.estimate({"epsilon": 0.3})
        covered.append((table["lower"] < truth) & (truth < table["upper"]))
    assert np.abs(np.mean(covered, axis=0) - 0.95).max() < 4 * np.sqrt(0.95 * 0.05 / 300)


def test_a_table_has_the_efficiency_of_its_response_rate():
    data = pd.DataFrame({"answer": ["yes", "no", None], "count": [240, 360, 400]})
    table = bs.IncompleteTable(data, {"answer": ["yes", "no"]}, {"p": {"answer": "yes"}}, "count")
    problem = table.local()
    assert problem.efficiency()["p"] == pytest.approx(0.6, rel=1e-5)
    for method in ("ignorable", "working_model"):
        np.testing.assert_allclose(*(p.bounds().loc[("p", method)] for p in (problem, table)), 1e-6)


def test_plots_draw_the_papers_curves():
    curve = bs.plot.widening_factors().lines[2]
    assert curve.get_ydata().max() == pytest.approx(1.305489, abs=1e-4)
    total, usual, allowance = (line.get_ydata() for line in bs.plot.pseudovariance().lines)
    np.testing.assert_allclose(allowance, 2 * np.sqrt(usual - 1), atol=1e-8)
    np.testing.assert_allclose(total, usual + allowance)
    problem = bs.LocalMisspecification({"$a$": 0.5, "b": -0.2}, COMPLETE, INCOMPLETE, 200)
    for source in (problem, problem.fit({"epsilon": 0}, random_seed=1)):
        ax = bs.plot.working_region(source)
        np.testing.assert_allclose(ax.lines[2].get_xydata(), problem.region().boundary())
        assert ax.get_xlabel() == r"\$a\$"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: local.k_star(1.2), "from 0 to 1"),
        (lambda: local.k_star(np.nan), "finite"),
        (lambda: local.k_star(0.5, 95), "level"),
        (lambda: local.k_min([]), "empty"),
        (lambda: local.epsilon_for_power(0.01), "power"),
        (lambda: local.matching_sd(1.0), "nothing is lost"),
        (lambda: local.efficiency(COMPLETE, INCOMPLETE), "2 weights"),
        (lambda: local.efficiency(INCOMPLETE, COMPLETE, [1, 0]), "more information"),
        (lambda: local.eigenvalues([[1, 2], [0, 1]], INCOMPLETE), "symmetric"),
        (lambda: local.eigenvalues(COMPLETE, np.ones((2, 2))), "not identified"),
        (lambda: local.bias([1, 2], [1, 2, 3], [1, 2]), "shapes"),
        (lambda: bs.LocalMisspecification(0.4, 1, 0.5, 10), "Name each"),
        (lambda: bs.LocalMisspecification({"a": np.nan}, 1, 0.5, 10), "estimate"),
        (lambda: bs.LocalMisspecification({"a": 1}, COMPLETE, INCOMPLETE, 10), "1 estimates"),
        (lambda: bs.LocalMisspecification({"a": 1}, {"b": 1}, 0.5, 10), "labelled"),
        (lambda: bs.LocalMisspecification({"epsilon": 1}, 1, 0.5, 10), "two things"),
        (lambda: bs.LocalMisspecification({"a": 1}, 1, 1, 10, direction="a"), "no information"),
        (lambda: bs.LocalMisspecification({f"x{i}": 1 for i in range(501)}, 1, 1, 9), "limit"),
        (lambda: pair(direction="c"), "choose one of"),
        (lambda: pair(bias={"a": 5.0}), "exceeds the worst"),
        (lambda: pair().matching_prior(), "choose one of"),
        (lambda: pair(contrasts={"c": {"a": 1, "b": 1}}).region(), "determine one another"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(bs.InputError, match=message):
        call()


def test_the_plain_functions_refuse_labels_in_different_orders():
    names = ["b", "a"]
    complete, seen = (pd.DataFrame(np.diag(d), names, names) for d in ([4, 1], [1, 0.9]))
    assert bs.local.efficiency(complete, seen, pd.Series([0, 1], names)) == pytest.approx(0.9)
    with pytest.raises(bs.InputError, match="labels disagree"):
        bs.local.efficiency(complete, seen, pd.Series({"a": 1, "b": 0}))
    with pytest.raises(bs.InputError, match="labels disagree"):
        bs.local.eigenvalues(complete, seen.iloc[::-1, ::-1])
