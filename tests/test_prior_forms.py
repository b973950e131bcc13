"""One prior written in different ways, and the less usual ways of writing one."""

import numpy as np
import preliz as pz
import pymc as pm
import pytest
from families import FAMILIES, missing_outcome, people
from scipy import integrate, stats

import bayes_sens as bs

Normal, Uniform, HalfNormal = pm.Normal.dist, pm.Uniform.dist, pm.HalfNormal.dist
SHIFT = bs.MissingOutcome("bdi_8m ~ bdi_pre", bs.datasets.btheb())
ARMS = FAMILIES["missing outcome, gaussian"].problem
BOTH = ("delta_placebo", "delta_drug")
PROBABILITIES = np.array([0.005, 0.025, 0.5, 0.975, 0.995])


def fit(problem, priors, draws=10):
    return problem.fit(priors, draws=draws, random_seed=1, progressbar=False)


def summary(problem, priors):
    """Each parameter's support and quantiles, and the bounds over the prior."""
    result = fit(problem, priors)
    stated = problem._prior_set(priors)
    ends = {}
    for entry in stated.covering(stated.stated):
        ends |= entry.split(np.array([entry.prior.low, entry.prior.high]))
    quantiles = stated.quantiles(PROBABILITIES)
    bounds = result.compare().xs("ignorance_over_prior", level="method")[["lower", "upper"]]
    return np.concatenate([*ends.values(), *quantiles.values(), bounds.to_numpy().ravel()])


# From two centres and two spreads, ways of writing one prior on a parameter or on a pair.
EQUALS = {
    "mixtures": lambda m, s: [
        pm.Mixture.dist([0.3, 0.7], [Uniform(*ends) for ends in zip(m - s, m + s, strict=True)]),
        pm.Mixture.dist([0.3, 0.7], Uniform(m - s, m + s)),
        pm.Mixture.dist([0.7, 0.3], Uniform((m - s)[::-1], (m + s)[::-1])),
        pz.Mixture([pz.Uniform(*ends) for ends in zip(m - s, m + s, strict=True)], [3, 7]),
    ],
    "normals": lambda m, s: [
        Normal(m[0], s[0]),
        pz.Normal(m[0], tau=s[0] ** -2),
        pm.SkewNormal.dist(alpha=0, mu=m[0], sigma=s[0]),
    ],
    "truncated normals": lambda m, s: [
        pm.TruncatedNormal.dist(m[0], s[0], lower=m[0] - s[1]),
        pm.Truncated.dist(Normal(m[0], s[0]), lower=m[0] - s[1]),
        pz.Truncated(pz.Normal(m[0], s[0]), m[0] - s[1], np.inf),
        pm.Truncated.dist(pm.SkewNormal.dist(alpha=0, mu=m[0], sigma=s[0]), lower=m[0] - s[1]),
    ],
    "laplaces": lambda m, s: [
        pm.Laplace.dist(m[0], s[0]),
        pz.AsymmetricLaplace(kappa=1, mu=m[0], b=s[0]),
        pm.AsymmetricLaplace.dist(kappa=1, mu=m[0], b=1 / s[0]),
    ],
}


def assert_all_equal(problem, forms):
    first, *others = (summary(problem, priors) for priors in forms)
    for other in others:
        np.testing.assert_allclose(other, first, atol=1e-5)


def random_moments(seed):
    rng = np.random.default_rng(seed)
    return rng.uniform(-0.6, 0.6, 2), rng.uniform(0.2, 0.7, 2)


@pytest.mark.parametrize("kind", EQUALS)
@pytest.mark.parametrize(("seed", "name"), [(0, "delta"), (1, "rho"), (2, "rho")])
def test_equal_priors_give_equal_results(kind, seed, name):
    problem = SHIFT if name == "delta" else FAMILIES["heckman, moments"].problem
    assert_all_equal(problem, [{name: d} for d in EQUALS[kind](*random_moments(seed))])


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("family", ["missing outcome, gaussian", "confounder, gaussian"])
def test_uncorrelated_priors_are_independent_ones(family, seed):
    problem, (m, s) = FAMILIES[family].problem, random_moments(seed)
    names = tuple(problem.parameters)
    each = dict(zip(names, map(Normal, m / 3, s / 2, strict=True), strict=True))
    joint = [Normal(m / 3, s / 2), pz.MvNormal(m / 3, np.diag(s**2 / 4))]
    forms = [each, bs.prior.correlated(each, 0.0), *({names: d} for d in joint)]
    assert_all_equal(problem, forms)


def test_a_joint_prior_has_the_quantiles_of_its_margins():
    covariance = np.array([[1, 1.2], [1.2, 4]])
    components = [pm.MvNormal.dist(m, covariance) for m in ([0, 1], [3, -2])]
    mixed = [
        pm.NormalMixture.dist([0.3, 0.7], [0, 3], 1),
        pm.NormalMixture.dist([0.3, 0.7], [1, -2], 2),
    ]
    students = [pm.StudentT.dist(4, mu=0, sigma=sd) for sd in (1, 2)]
    for joint, margins in [
        (components[0], [Normal(0, 1), Normal(1, 2)]),
        (pm.MvStudentT.dist(4, mu=[0, 0], scale=covariance), students),
        (pz.Dirichlet([2, 3]), [pm.Beta.dist(2, 3), pm.Beta.dist(3, 2)]),
        (pm.Mixture.dist([0.3, 0.7], components), mixed),
        (pm.Mixture.dist([0.3, 0.7], pm.MvNormal.dist([[0, 1], [3, -2]], covariance)), mixed),
    ]:
        assert_all_equal(ARMS, [{BOTH: joint}, dict(zip(BOTH, margins, strict=True))])


def truncated(reference, low, high):
    """SciPy's distribution function after truncation, by its more precise upper tail."""
    return lambda x: (
        (reference.sf(low) - reference.sf(x)) / (reference.sf(low) - reference.sf(high))
    )


def scale_mixture(reference):
    """The distribution function of a scale family whose scale is a standard half-normal."""

    def cdf(x):
        def given(scale):
            return reference.cdf(x / scale) * stats.halfnorm.pdf(scale)

        return integrate.quad_vec(given, 0, 8, epsrel=1e-5)[0]

    return cdf


@pytest.mark.parametrize(
    ("prior", "cdf"),
    [
        (pm.HalfCauchy.dist(HalfNormal(1)), scale_mixture(stats.halfcauchy())),
        (pm.Weibull.dist(2, HalfNormal(1)), scale_mixture(stats.weibull_min(2))),
        (Normal(Normal(1, 3), 4), stats.norm(1, 5).cdf),
        (pm.NormalMixture.dist([0.5, 0.5], Normal(0, 3, shape=2), 4), stats.norm(0, 5).cdf),
        (
            pm.Mixture.dist(pm.Dirichlet.dist([1, 3]), Uniform([0, 1], [1, 4])),
            stats.uniform(0, 4).cdf,
        ),
        (pm.Truncated.dist(pm.Gamma.dist(2, 1), lower=10), truncated(stats.gamma(2), 10, np.inf)),
        (pm.Truncated.dist(pm.Gamma.dist(2, 1), lower=90), truncated(stats.gamma(2), 90, np.inf)),
        (pm.Truncated.dist(pm.Cauchy.dist(0, 1e3), -1, 1), truncated(stats.cauchy(0, 1e3), -1, 1)),
        (pz.AsymmetricLaplace(kappa=2, mu=1, b=5), stats.laplace_asymmetric(2, 1, 5).cdf),
    ],
)
def test_the_draws_follow_the_marginal_distribution(prior, cdf):
    draws = fit(SHIFT, {"delta": prior}, 500).draws("delta").values.ravel()
    assert stats.kstest(draws, cdf).pvalue > 1e-3


def test_a_random_argument_is_shared_by_the_elements():
    result = fit(ARMS, {BOTH: Normal(Normal(0, 2), 1)}, 1000)
    correlation = np.corrcoef([result.draws(name).values.ravel() for name in BOTH])[0, 1]
    assert correlation == pytest.approx(4 / 5, abs=0.025)


def test_the_marginal_density_serves_where_the_data_inform_the_parameter():
    problem = FAMILIES["steps"].problem
    first, second = (
        fit(problem, {"selection_ratio": prior}, 500).draws("selection_ratio").values.ravel()
        for prior in (Normal(Normal(3, 0.6), 0.8), Normal(3, 1))
    )
    np.testing.assert_allclose(
        *(np.quantile(x, [0.1, 0.5, 0.9]) for x in (first, second)), atol=0.2
    )


def test_a_truncated_vector_keeps_each_element_s_distribution():
    result = fit(ARMS, {BOTH: pm.Truncated.dist(pm.Gamma.dist([2, 3], 1), upper=3)}, 500)
    for name, shape in zip(BOTH, (2, 3), strict=True):
        cdf = truncated(stats.gamma(shape), 0, 3)
        assert stats.kstest(result.draws(name).values.ravel(), cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    "prior",
    [
        pm.Mixture.dist([1, 3], [Normal(0, 1), Normal(5, 1)]),
        pm.NormalMixture.dist([0.33, 0.33, 0.33], [0, 1, 2], 1),
        pm.Weibull.dist(2, -1),
        pm.HalfCauchy.dist(-1),
        pm.Truncated.dist(pm.Gamma.dist(2, 1), upper=-1),
        Uniform(0, np.inf),
        Normal(0, np.inf),
    ],
)
def test_invalid_arguments_are_refused(prior):
    with pytest.raises(bs.InputError, match="not a proper distribution"):
        fit(SHIFT, {"delta": prior})


def test_a_preliz_prior_works_inside_a_model():
    with pm.Model():
        assert fit(SHIFT, {"delta": pz.Normal(1, 2)}).priors["delta"] == "Normal(1, 2)"


RATIO = bs.prior.ratio(0.2, 1)


@pytest.mark.parametrize(
    "priors",
    [
        dict.fromkeys(BOTH, RATIO),
        dict.fromkeys(BOTH, pm.Truncated.dist(RATIO, upper=0)),
        dict.fromkeys(BOTH, pm.Mixture.dist([0.5, 0.5], [RATIO, Normal(0, 0.1)])),
        bs.prior.correlated({BOTH[0]: RATIO, BOTH[1]: Normal(0, 1)}, 0.5),
    ],
)
def test_a_ratio_is_refused_on_a_shift_in_outcome_units(priors):
    data = people(binary=True, missing=True)
    with pytest.raises(bs.InputError, match=r'not a log ratio.*family="binomial"'):
        fit(missing_outcome(data), priors)
    risks = fit(missing_outcome(data, family="binomial"), priors).draws("mean")
    assert ((risks > 0) & (risks < 1)).all()


def test_the_prior_group_is_truncated_to_the_allowable_range():
    problem = bs.MissingOutcome("bdi_8m ~ bdi_pre", bs.datasets.btheb(), outcome_range=(0, 63))
    prior = fit(problem, {"delta": Normal(0, 30)}).idata["prior"]
    delta = prior["delta"].values.ravel()
    low, high = problem.parameters["delta"].range
    assert low <= delta.min() < delta.max() <= high
    assert stats.kstest(delta, truncated(stats.norm(0, 30), low, high)).pvalue > 1e-3
    data = bs.datasets.btheb()
    means = prior["beta"].values[0] @ [1, data.bdi_pre[data.bdi_8m.isna()].mean()] + delta
    assert 0 <= means.min() < means.max() <= 63  # Among the missing.
