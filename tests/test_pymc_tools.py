"""PyMC's own tools on `problem.model(priors)`, and PyTensor's global settings."""

from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import numpy as np
import pymc as pm
import pytensor
import pytest
from contract import assert_same_posterior
from families import FAMILIES, meta, studies
from scipy import stats
from surveys import PLEBISCITE, brd

import bayes_sens as bs
from bayes_sens._core.arrays import INTERPRETED

Normal = pm.Normal.dist
SHIFT = bs.MissingOutcome("bdi_8m ~ bdi_pre", bs.datasets.btheb())
pytestmark = pytest.mark.filterwarnings("ignore:The effect of Potentials")


@pytest.fixture
def interpreted():
    with pytensor.config.change_flags(mode=INTERPRETED, cxx=""), np.errstate(all="ignore"):
        yield


def normals(ranges):
    """Priors that reach well beyond the ranges, and so beyond any limits."""
    return {name: Normal((low + high) / 2, high - low) for name, (low, high) in ranges.items()}


def joint(ranges):
    return bs.prior.correlated(normals(ranges), 0.4) if len(ranges) > 1 else normals(ranges)


def mixtures(ranges):
    """Priors with a gap at their mean."""
    priors = {}
    for name, (low, high) in ranges.items():
        ends = low + (high - low) * np.array([[-2, 0.6], [0.4, 3]])
        priors[name] = pm.Mixture.dist([0.5, 0.5], pm.Uniform.dist(*ends))
    return priors


FORMS = dict(zip(FAMILIES, cycle([joint, mixtures, normals]), strict=False))


@pytest.mark.usefixtures("interpreted")
@pytest.mark.filterwarnings("ignore:The optimizer did not converge")
@pytest.mark.parametrize("name", FAMILIES)
def test_every_tool_takes_the_model(name):
    problem, priors = FAMILIES[name].problem, FORMS[name](FAMILIES[name].ranges)
    model = problem.model(priors)
    quiet = {"model": model, "progressbar": False}
    # It refuses a start without a finite density.
    mode = pm.find_MAP(
        method="Nelder-Mead", maxiter=2, return_inferencedata=True, jitter=False, **quiet
    )
    step = pm.DEMetropolisZ(model=model)  # It needs no gradient, which is slow to interpret.
    trace = pm.sample(2, tune=0, chains=1, step=step, model=model, random_seed=1, quiet=True)
    for found in (mode, trace):
        assert all(np.isfinite(found["posterior"][rv.name]).all() for rv in model.free_RVs)

    prior = pm.sample_prior_predictive(10, model=model, random_seed=1)["prior"]
    drawn = {k: v.values[0] for k, v in prior.data_vars.items()}
    assert np.all(problem._family.within_limits(drawn))
    for parameter in problem.parameters.values():
        low, high = parameter.support
        assert low <= drawn[parameter.name].min() <= drawn[parameter.name].max() <= high

    idata = problem.fit(priors, 10, 1, "direct", random_seed=1).add_auxiliary()
    replicates = pm.sample_posterior_predictive(idata, random_seed=1, **quiet)
    log_prior = pm.stats.compute_log_prior(idata, **quiet)["log_prior"]
    for group, expected in [
        (replicates["posterior_predictive"], model.observed_RVs),
        (log_prior, model.free_RVs),
    ]:
        assert all(np.isfinite(group[rv.name]).all() for rv in expected)
    last = model.free_RVs[-1].name
    for change in (pm.do, pm.observe):
        changed = change(model, {last: idata["posterior"][last].values[0, 0]})
        assert [rv.name for rv in changed.free_RVs if rv.name == last] == []


@pytest.mark.usefixtures("interpreted")
def test_a_truncated_prior_has_its_own_log_density_and_draws():
    problem = FAMILIES["heckman, moments"].problem
    fit = problem.fit({"rho": pm.SkewNormal.dist(alpha=2, mu=0, sigma=0.8)}, 10, random_seed=1)
    reference = stats.skewnorm(2, 0, 0.8)
    below, through = reference.cdf([-1, 1])
    found = pm.stats.compute_log_prior(fit.add_auxiliary(), model=fit.model, progressbar=False)
    found = found["log_prior"]
    expected = reference.logpdf(fit.draws("rho")) - np.log(through - below)
    np.testing.assert_allclose(found["rho"], expected, atol=1e-6)
    draws = pm.draw(fit.model["rho"], 1000, random_seed=1)
    assert stats.kstest((reference.cdf(draws) - below) / (through - below), "uniform").pvalue > 1e-3


@pytest.mark.usefixtures("interpreted")
def test_parameters_that_limit_each_other_are_drawn_jointly():
    flat = dict.fromkeys(["p_least_precise", "p_most_precise"], pm.Uniform.dist(0, 1))
    model = FAMILIES["copas"].problem.model(flat)
    least, most = pm.draw([model[name] for name in flat], 300, random_seed=1)
    assert (least <= most).all()
    assert stats.kstest(least, stats.beta(1, 2).cdf).pvalue > 1e-3  # The lesser of two uniforms.
    assert stats.kstest(most, stats.beta(2, 1).cdf).pvalue > 1e-3


@pytest.mark.usefixtures("interpreted")
def test_a_table_s_prior_draws_allow_the_parameter_s_prior():
    model = brd(PLEBISCITE, 11).model({"alpha_k": pm.Uniform.dist(0, 1)})
    draws = pm.draw(model["alpha_k"], 100, random_seed=1)
    assert 0 < draws.min() < draws.max() < 1


@pytest.mark.usefixtures("interpreted")
def test_do_keeps_the_limits():
    model = brd(PLEBISCITE, 12).model({"alpha_k": Normal(0, 2), "beta_k": Normal(0, 2)})
    for value, allowed in [(0.3, True), (9.0, False)]:
        fixed = pm.do(model, {"alpha_k": value})
        assert np.isfinite(fixed.compile_logp()(fixed.initial_point())) == allowed


@pytest.mark.usefixtures("interpreted")
def test_the_gradient_is_finite_where_a_joint_prior_has_some_infinite_limits():
    biases = [bs.meta.StepSelection("positive"), bs.meta.Confounding("kappa", 1.0)]
    priors = bs.prior.correlated({"selection_ratio": Normal(2, 1), "rho": Normal(0, 0.3)}, 0.3)
    model = meta(biases, studies()).model(priors | {"efficiency": 0.9})
    assert np.isfinite(model.compile_dlogp()(model.initial_point())).all()


def test_a_model_built_inside_another_stays_out_of_it():
    with pm.Model() as mine:
        first, second = (SHIFT.model({"delta": Normal(0, 2)}) for _ in range(2))
    assert not mine.named_vars
    assert list(first.named_vars) == list(second.named_vars)


def test_nuts_samples_the_model_with_validation_data_added():
    problem = FAMILIES["misclassification"].problem
    rates = ["sensitivity", "specificity"]
    with problem.model(dict.fromkeys(rates, pm.Beta.dist(1, 1))) as model:
        for name in rates:
            pm.Binomial(f"validated_{name}", 50, model[name], observed=45)
        posterior = pm.sample(tune=400, chains=2, random_seed=1, quiet=True)["posterior"]
    direct = problem.fit(dict.fromkeys(rates, pm.Beta.dist(46, 6)), random_seed=1)
    for name in rates:
        assert_same_posterior(posterior[name], direct.draws(name), name)


def test_single_precision_changes_nothing():
    def results():
        fit = SHIFT.fit({"delta": pm.Weibull.dist(2, 3)}, 100, random_seed=1)
        return fit.compare().to_numpy(), fit.add_log_likelihood()["log_likelihood"]["outcome"]

    expected = results()
    with pytensor.config.change_flags(floatX="float32"):
        for found, known in zip(results(), expected, strict=True):
            np.testing.assert_allclose(found, known, rtol=1e-4)
        assert pytensor.config.floatX == "float32"


def test_nuts_samples_a_truncated_mixture_under_single_precision():
    problem = FAMILIES["heckman, moments"].problem
    with pytensor.config.change_flags(floatX="float32"):
        priors = {"rho": pm.NormalMixture.dist([0.5, 0.5], [0, 0.6], [0.3, 0.5])}
        nuts, direct = (
            problem.fit(priors, chains=2, sampler=sampler, random_seed=1, progressbar=False)
            for sampler in ("nuts", "direct")
        )
    assert_same_posterior(nuts.draws("rho"), direct.draws("rho"), "rho")


def test_fits_in_threads_match_serial_ones_and_leave_the_settings_alone():
    def settings():
        return [getattr(pytensor.config, name) for name in ("cxx", "linker", "mode", "floatX")]

    def bounds(prior):
        return SHIFT.fit({"delta": prior}, 50, random_seed=1).compare().to_numpy()

    priors = [pm.Weibull.dist(2, i) if i % 2 else Normal(i, 2) for i in range(12)]
    before = settings()
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(bounds, priors))
    assert settings() == before
    np.testing.assert_array_equal(found, [bounds(prior) for prior in priors])
