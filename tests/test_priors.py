"""Priors in every form, against SciPy."""

import numpy as np
import preliz as pz
import pymc as pm
import pytest
from contract import assert_same_posterior, mcse
from scipy import stats
from surveys import PLEBISCITE, brd, ends, incomplete

import bayes_sens as bs
from bayes_sens._engine.priors import as_prior

REAL = (-np.inf, np.inf)
MIXTURE = pm.Mixture.dist([0.5, 0.5], [pm.Normal.dist(-1, 0.5), pm.Normal.dist(-1, 0.5)])


@pytest.mark.parametrize(
    ("given", "allowed", "expected", "text"),
    [
        (pm.Normal.dist(1, 2), REAL, stats.norm(1, 2), "Normal(1, 2)"),
        (pz.Normal(1, 2), REAL, stats.norm(1, 2), "Normal(1, 2)"),
        (pm.Uniform.dist(-3, 2), (-1, 1), stats.uniform(-1, 2), "60.0% of its mass lost"),
        (
            pm.TruncatedNormal.dist(0, 1, lower=-1),
            REAL,
            stats.truncnorm(-1, np.inf),
            "(0, 1, -1, inf)",
        ),
        (pm.LogNormal.dist(0, 1), (0, np.inf), stats.lognorm(1), "LogNormal(0, 1)"),
        (pm.Weibull.dist(2, 3), REAL, stats.weibull_min(2, scale=3), "(2, 3)"),
        (pm.Normal.dist(0, 1), (-1, 1), stats.truncnorm(-1, 1), "truncated to -1 to 1"),
        (pm.Gamma.dist(2, 4), REAL, stats.gamma(2, scale=0.25), "Gamma(2, 4)"),
        (pm.Exponential.dist(4), REAL, stats.expon(scale=0.25), "Exponential(4)"),
        (pm.HalfNormal.dist(3), REAL, stats.halfnorm(0, 3), "HalfNormal(3)"),
        (pm.Beta.dist(9, 2), (0, 1), stats.beta(9, 2), "Beta(9, 2)"),
        (pm.StudentT.dist(4, mu=1, sigma=2), REAL, stats.t(4, 1, 2), "StudentT(4, 1, 2)"),
        (MIXTURE, REAL, stats.norm(-1, 0.5), "Mixture([0.5, 0.5], Normal(-1, 0.5), N"),
    ],
)
def test_draws_density_and_quantiles(given, allowed, expected, text):
    prior = as_prior("x", given, (), allowed)
    draws = prior.draw(np.random.default_rng(1), 4000)
    assert stats.kstest(draws, expected.cdf).pvalue > 1e-3
    assert np.ptp(prior.log_density(draws) - expected.logpdf(draws)) < 1e-6
    tails = np.array([0.025, 0.975])
    np.testing.assert_allclose(prior.quantiles(tails), expected.ppf(tails), atol=1e-5)
    assert text in str(prior)


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({}, r"beta_k: the log odds ratio(.|\n)*pm.Normal.dist\(0, 2\)"),
        ({"beta": 0}, "'beta', which is not in this problem.*'beta_k'"),
        ({"beta_k": pm.Normal.dist(0, -1)}, "not a proper distribution"),
        ({"beta_k": pz.Normal(0, -1)}, "not a proper distribution"),
        ({"beta_k": pm.Uniform.dist(1, 0)}, "not a proper distribution"),
        ({"beta_k": pm.Flat.dist()}, "not a proper distribution"),
        ({"beta_k": pm.Normal.dist([0, 1], 1)}, "has shape"),
        ({"beta_k": pm.Normal.dist(pm.Normal.dist(), 1)}, "random arguments"),
        ({"beta_k": pm.Poisson.dist(1)}, "continuous"),
        ({"beta_k": stats.norm()}, "PyMC distribution"),
        ({"beta_k": (0, 1)}, "PyMC distribution"),
        ({"beta_k": np.nan}, "allowable range"),
        ({"beta_k": 0, ("beta_k",): 1}, "two priors"),
    ],
)
@pytest.mark.parametrize("call", ["fit", "model"])
def test_bad_priors_are_named(priors, message, call):
    with pytest.raises(bs.InputError, match=message):
        getattr(brd(PLEBISCITE, 10), call)(priors)


def test_a_joint_prior_keeps_its_correlation():
    names = ("delta_attendance", "delta_independence")
    prior = pm.MvNormal.dist([0, 1], [[1, -0.8], [-0.8, 1]])
    fit = incomplete(PLEBISCITE).fit({names: prior}, random_seed=1)
    first, second = (fit.draws(name).values.ravel() for name in names)
    assert np.corrcoef(first, second)[0, 1] == pytest.approx(-0.8, abs=0.025)
    assert second.mean() == pytest.approx(1, abs=0.07)


def test_a_default_prior_is_replaced_by_name():
    problem = incomplete([[3, 2, 0], [1, 4, 0], [0, 0, 0]])
    fit = problem.fit({"observed_probability": pm.Dirichlet.dist([5, 1, 1, 1])}, random_seed=1)
    draws = fit.draws("theta")
    assert abs(float(draws.mean()) - 8 / 18) < 4 * mcse(draws)
    assert "default" not in fit.priors["observed_probability"]
    with pytest.raises(bs.InputError, match="Dirichlet"):
        problem.fit({"observed_probability": pm.Beta.dist(1, 1)})


def test_bounds_over_a_prior_use_its_central_interval():
    problem = brd(PLEBISCITE, 10)
    comparison = problem.fit({"beta_k": pm.Normal.dist(0, 1)}, random_seed=1).compare(level=0.9)
    bounds = problem.bounds({"beta_k": stats.norm.interval(0.9)}, level=0.9)
    for method in ("ignorance", "uncertainty"):
        expected = ends(bounds, "theta", method)
        assert ends(comparison, "theta", f"{method}_over_prior") == pytest.approx(expected)


def test_nuts_runs_on_request():
    problem, priors = brd(PLEBISCITE, 10), {"beta_k": pm.Normal.dist(0, 2)}
    nuts = problem.fit(priors, sampler="nuts", random_seed=1, progressbar=False)
    assert nuts.sampler == nuts.diagnose().attrs["sampler"] == "nuts"
    assert_same_posterior(
        nuts.draws("theta"), problem.fit(priors, random_seed=1).draws("theta"), ""
    )
    assert nuts.diagnose().loc["theta", "ess_bulk"] > 1500
