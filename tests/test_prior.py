import numpy as np
import pymc as pm
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import bayes_sens as bs
from bayes_sens._core.arrays import INTERPRETED
from bayes_sens._priors.distribution import Distribution
from bayes_sens._priors.ratios import on_own_scale


def cdf(dist, *points):
    return np.exp(pm.logcdf(dist, np.array(points, dtype=float)).eval(mode=INTERPRETED))


@pytest.mark.parametrize(
    ("low", "high", "within", "expected"),
    [
        (-2e6, 8e6, (-np.inf, np.inf), [0.05, 0.95]),
        (0.5, 30, (0, np.inf), [0.05, 0.95]),
        (0.7, 0.99, (0, 1), [0.05, 0.95]),
        (0.01, 0.98, (0, 1), [0.05, 0.95]),
        (-0.2, 0.9, (-1, 1), [0.05, 0.95]),
        (1.5, 4, (1, np.inf), [0.05, 0.95]),
        (1, 4, (1, np.inf), [0, 0.9]),
        (0.6, 1, (0, 1), [0.1, 1]),
    ],
)
def test_the_stated_probability_lies_between_the_limits(low, high, within, expected):
    prior = bs.prior.between(low, high, 0.9, within=within)
    np.testing.assert_allclose(cdf(prior, low, high), expected, atol=1e-6)


@given(st.floats(0.01, 5), st.floats(1.1, 20), st.floats(0.5, 0.99))
def test_a_ratio_gives_a_normal_on_its_log(low, factor, probability):
    mean, sd = Distribution(bs.prior.ratio(low, low * factor, probability), ()).arguments
    limits = np.exp(stats.norm.interval(probability, mean, sd))
    np.testing.assert_allclose(limits, [low, low * factor])


def test_correlated_priors_keep_their_margins():
    priors = bs.prior.correlated({"a": bs.prior.between(0, 8), "b": pm.Normal.dist(-1, 3)}, 0.6)
    mean, covariance = Distribution(priors["a", "b"], (2,)).arguments
    sd = 4 / stats.norm.ppf(0.975)
    np.testing.assert_allclose(mean, [4, -1])
    np.testing.assert_allclose(covariance, [[sd**2, 1.8 * sd], [1.8 * sd, 9]])


def test_a_benchmark_becomes_a_prior():
    problem = bs.HiddenConfounder("lwage ~ educ + exper + age", bs.datasets.mroz().dropna(), "educ")
    priors, benchmark = bs.prior.from_benchmark(problem, "exper", 3), problem.benchmark("exper", 3)
    assert list(priors) == ["rho", "rho_outcome"]
    for name, prior in priors.items():
        reach = abs(benchmark[name].item())
        np.testing.assert_allclose(cdf(prior, -reach, reach), [0.025, 0.975], atol=1e-6)
    assert problem.fit(priors, draws=100, random_seed=1).draws("effect").std() > 0


NORMALS = {name: pm.Normal.dist() for name in "abc"}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bs.prior.between(3, 1), "low < high"),
        (lambda: bs.prior.between(0, 1, 95), "probability"),
        (lambda: bs.prior.between(0, np.inf), "high"),
        (lambda: bs.prior.between(-2, 0.5, within=(-1, 1)), "within"),
        (lambda: bs.prior.between(0, 1, within=(0, 1)), "Uniform"),
        (lambda: bs.prior.between(-0.99, 0.99, 0.5, within=(-1, 1)), "Narrow"),
        (lambda: bs.prior.between(0, 0.9, 0.5, within=(0, 1)), "Narrow"),
        (lambda: bs.prior.ratio(0, 3), "low"),
        (lambda: bs.prior.correlated(NORMALS, -0.6), "above -0.5"),
        (lambda: bs.prior.correlated(NORMALS, np.eye(2)), "matrix"),
        (lambda: bs.prior.correlated(NORMALS | {"c": pm.Laplace.dist(0, 1)}, 0), "only normal"),
        (lambda: bs.prior.correlated(NORMALS | {"c": pm.Normal.dist(0, -1)}, 0), "not a proper"),
    ],
)
def test_impossible_statements_are_refused(call, message):
    with pytest.raises(bs.InputError, match=message):
        call()


def test_a_ratio_keeps_its_limits_on_either_scale():
    prior = bs.prior.ratio(2, 6, 0.9)
    assert on_own_scale("eta", prior, (-np.inf, np.inf)) is prior
    plain = on_own_scale("selection_ratio", prior, (1, np.inf))
    np.testing.assert_allclose(cdf(plain, 2, 6), [0.05, 0.95])
    [joint] = bs.prior.correlated({"a": prior, "b": prior}, 0.5).values()
    for dist, allowed in [(prior, (-1, 1)), (prior, (0, np.inf)), (joint, ([1, 1], [np.inf] * 2))]:
        with pytest.raises(bs.InputError, match="not a log ratio"):
            on_own_scale("a", dist, allowed)


def test_a_fit_takes_a_ratio_s_limits_on_the_parameter_s_own_scale():
    problem = bs.MetaAnalysis(
        bs.datasets.bcg(), "yi", "vi", biases=bs.meta.StepSelection("negative")
    )
    fit = problem.fit({"selection_ratio": bs.prior.ratio(2, 6)}, random_seed=1)
    np.testing.assert_allclose(cdf(fit.model["selection_ratio"], 2, 6), [0.025, 0.975], atol=1e-4)
