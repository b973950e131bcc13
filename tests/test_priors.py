"""Priors in every form, against SciPy."""

import numpy as np
import preliz as pz
import pymc as pm
import pytest
from contract import assert_same_posterior, mcse
from scipy import stats
from surveys import PLEBISCITE, brd, ends, incomplete

import bayes_sens as bs
from bayes_sens._priors.priors import as_prior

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
        (pm.Weibull.dist(2, 3), REAL, stats.weibull_min(2, scale=3), "Weibull(2, 3)"),
        (pz.Truncated(pz.Exponential(1), 0, 2), REAL, stats.truncexpon(2), "truncated to 0 to 2"),
        (
            pm.Truncated.dist(pm.Exponential.dist(1), upper=3),
            (1, np.inf),
            stats.truncexpon(2, loc=1),
            "Exponential(1), truncated to 1 to 3",
        ),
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
        ({"beta_k": pm.Normal.dist(1, 0)}, "no spread"),
        ({"beta_k": pm.Flat.dist()}, "not a proper distribution"),
        ({"beta_k": pm.Normal.dist([0, 1], 1)}, "has shape"),
        ({"beta_k": pm.Normal.dist(0, pm.Normal.dist())}, "not a proper distribution"),
        ({"beta_k": pm.Poisson.dist(1)}, "continuous"),
        ({"beta_k": pz.BetaScaled(2, 2, -1, 1)}, "has no PyMC form"),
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


def step_selection():
    biases = [bs.meta.StepSelection("positive")]
    return bs.MetaAnalysis(bs.datasets.hackshaw1998(), "yi", variance="vi", biases=biases)


GRID = np.linspace(-3, 8, 500)
# Each is Normal(2, 1) over the allowable range, in a form that pm.Truncated does not take.
DISGUISED = {
    "mixture": pm.NormalMixture.dist([0.3, 0.7], [2, 2], [1, 1]),
    "no distribution function": pm.SkewNormal.dist(alpha=0, mu=2, sigma=1),
    "truncated": pm.Truncated.dist(pm.SkewNormal.dist(alpha=0, mu=2, sigma=1), lower=-5),
    "interpolated": pm.Interpolated.dist(GRID, stats.norm.pdf(GRID, 2)),
}


@pytest.mark.parametrize("prior", DISGUISED.values(), ids=DISGUISED.keys())
@pytest.mark.parametrize("name", ["selection_ratio", "alpha_k"])
def test_any_form_of_a_prior_gives_the_same_posterior_and_a_model(prior, name):
    problem = step_selection() if name == "selection_ratio" else brd(PLEBISCITE, 11)
    fit, plain = (problem.fit({name: p}, random_seed=1) for p in (prior, pm.Normal.dist(2, 1)))
    assert_same_posterior(fit.draws(name), plain.draws(name), name)
    assert name in fit.explain()
    assert name in [variable.name for variable in fit.model.free_RVs]


def test_a_point_mass_is_drawn_directly_and_refused_where_a_density_is_needed():
    spike = pm.Mixture.dist([0.3, 0.7], [pm.DiracDelta.dist(1.0), pm.Normal.dist(2, 1)])
    problem = brd(PLEBISCITE, 10)
    share = (problem.fit({"beta_k": spike}, random_seed=1).draws("beta_k") == 1).mean()
    assert abs(share - 0.3) < 4 * np.sqrt(0.3 * 0.7 / 4000)
    with pytest.raises(bs.InputError, match="single values, but NUTS needs a density"):
        problem.fit({"beta_k": spike}, sampler="nuts")
    with pytest.raises(bs.InputError, match="single values, but a parameter that the data inform"):
        step_selection().fit({"selection_ratio": spike})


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


def confounder():
    return bs.HiddenConfounder("lwage ~ educ + exper", bs.datasets.mroz().dropna(), "educ")


def test_nuts_samples_a_joint_prior_that_needs_truncating():
    wide = pm.Normal.dist(0.3, 0.5)
    priors = bs.prior.correlated({"rho": wide, "rho_outcome": wide}, 0.5)
    nuts, direct = (
        confounder().fit(priors, sampler=sampler, random_seed=1, progressbar=False)
        for sampler in ("nuts", "direct")
    )
    assert_same_posterior(nuts.draws("rho"), direct.draws("rho"), "rho")


def test_a_value_with_no_finite_posterior_is_refused():
    with pytest.raises(bs.InputError, match="'effect' is infinite"):
        confounder().fit({"rho": 1, "rho_outcome": pm.Uniform.dist(0, 0.3)})
    with pytest.raises(bs.InputError, match="'mean' is infinite"):
        bs.MissingOutcome("bdi_8m ~ bdi_pre", bs.datasets.btheb()).fit({"delta": np.inf})
    heckman = bs.Heckman("lwage ~ educ", bs.datasets.mroz(), "~ educ + kidslt6", "likelihood")
    with pytest.raises(bs.InputError, match="outside its allowable range"):
        heckman.fit({"rho": 1})


@pytest.mark.parametrize("least", [0.8, pm.Uniform.dist(0.8, 0.9)])
def test_chances_of_publication_that_only_touch_are_refused(least):
    problem = bs.MetaAnalysis(bs.datasets.bcg(), "yi", "vi", biases=[bs.meta.Copas("negative")])
    with pytest.raises(bs.InputError, match="cannot exceed"):
        problem.fit({"p_least_precise": least, "p_most_precise": pm.Uniform.dist(0.5, 0.8)})
