"""λ from fitted PyMC models. Conjugate models are drawn exactly; two others by pm.sample."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr

import bayes_sens as bs
from bayes_sens._families.local import latent

from_pymc = bs.LocalMisspecification.from_pymc
DRAWS = 4000
pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")


def tree(**draws):
    variables = {
        name: (
            ("chain", "draw", *(f"{name}_dim_{i}" for i in range(x.ndim - 1))),
            x.reshape(4, -1, *x.shape[1:]),
        )
        for name, x in draws.items()
    }
    return xr.DataTree.from_dict({"posterior": xr.Dataset(variables)})


def assert_efficiency(problem, name, known, largest_error=0.03):
    row = problem.summary().loc[name]
    assert 0 < row["efficiency_mcse"] < largest_error
    assert abs(row["efficiency"] - known) < 4 * row["efficiency_mcse"]


def mcar(seed=0, unit=1.0, seen=180, hidden=120):
    """Return observed values and exact draws of a normal sample's mean, SD and missing values."""
    rng = np.random.default_rng(seed)
    y = unit * rng.normal(5, 2, seen)
    sigma = np.sqrt(seen * y.var() / rng.chisquare(seen - 2, DRAWS))
    mu = rng.normal(y.mean(), sigma / np.sqrt(seen))
    return y, mu, sigma, rng.normal(mu[:, None], sigma[:, None], (DRAWS, hidden))


def imputing_model(y, hidden=120):
    with pm.Model() as model:
        mu, sigma = pm.Flat("mu"), pm.HalfFlat("sigma")
        pm.Deterministic("ratio", mu / sigma)
        pm.Normal("y", mu, sigma, observed=np.append(y, np.full(hidden, np.nan)))
    return model


def mcar_problem(seed=0, unit=1.0, **options):
    y, mu, sigma, z = mcar(seed, unit)
    idata = tree(mu=mu, sigma=sigma, ratio=mu / sigma, y_unobserved=z)
    return from_pymc(imputing_model(y), idata, ["mu", "sigma", "ratio"], 300, **options)


def test_mcar_efficiency_is_the_response_rate_on_every_scale():
    problem = mcar_problem()
    for name in problem.estimands:
        assert_efficiency(problem, name, 0.6)
    row = problem.summary(0.1).loc["mu"]
    assert abs(row["bias"] - 0.1 * row["se"] * np.sqrt(120)) < 4 * row["bias_mcse"]
    assert problem.bounds().loc[("sigma", "ignorance"), "lower"] == 0


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_units_do_not_matter(unit):
    np.testing.assert_allclose(
        mcar_problem(unit=unit).efficiency(), mcar_problem().efficiency(), 1e-6
    )


def test_compiled_and_interpreted_scores_agree(monkeypatch):
    expected = mcar_problem(missing="y").summary()
    monkeypatch.setattr(latent, "COMPILE_ABOVE", 0)
    np.testing.assert_allclose(mcar_problem().summary(), expected, rtol=1e-6)


def test_the_monte_carlo_error_is_honest_with_many_scores_and_slow_chains():
    from scipy.signal import lfilter

    rng, errors = np.random.default_rng(0), []
    for _ in range(60):
        x = lfilter([0.8], [1, -0.6], rng.standard_normal((2000, 41)), axis=0)
        target = np.sqrt(0.3) * x[:, :1] + np.sqrt(0.7) * x[:, -1:]
        complete, observed, mcse = latent.split_variance(target, x[:, :-1])
        errors.append(((complete / observed).item() - 0.7) / mcse["efficiency"].item())
    assert abs(np.mean(errors)) < 0.45
    assert 0.7 < np.std(errors) < 1.3


@pytest.mark.parametrize("censoring", [1.0, 9.0])
def test_exponential_censoring(censoring):
    rng = np.random.default_rng(1)
    t, v = rng.exponential(1 / 1.5, 300), rng.exponential(1 / censoring, 300)
    events, limits = t[t < v], v[t >= v]
    with pm.Model() as model:
        rate = pm.HalfFlat("rate")
        pm.Exponential("events", rate, observed=events)
        pm.Truncated("later", pm.Exponential.dist(rate), lower=limits, shape=len(limits))
        pm.Potential("survived", -rate * limits)
    rates = rng.gamma(len(events) + 1, 1 / np.minimum(t, v).sum(), DRAWS)
    later = limits + rng.exponential(1 / rates[:, None], (DRAWS, len(limits)))
    problem = from_pymc(model, tree(rate=rates, later=later), "rate", 300, "later")
    # This is θ/(θ + ψ) at the estimates, with the prior's share of the information.
    assert_efficiency(problem, "rate", (len(events) + 2) / 302)


def test_measurement_error():
    rng = np.random.default_rng(2)
    y = rng.normal(1, 1, 300)
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("t", pm.Flat("mu"), 0.8, shape=300), 0.6, observed=y)
    mu = rng.normal(y.mean(), 300**-0.5, DRAWS)
    t = rng.normal(0.64 * y + 0.36 * mu[:, None], 0.48)
    assert_efficiency(from_pymc(model, tree(mu=mu, t=t), "mu", 300, ["t"]), "mu", 1 - 0.6**2)


def test_a_hidden_confounder_of_known_distribution_needs_vouching_for():
    rng = np.random.default_rng(3)
    x = rng.normal(size=300)
    y = x + rng.normal(0, np.sqrt(2), 300)
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("effect") * x + pm.Normal("c", shape=300), 1, observed=y)
    effect = rng.normal(x @ y / (x @ x), np.sqrt(2 / (x @ x)), DRAWS)
    idata = tree(effect=effect, c=rng.normal((y - effect[:, None] * x) / 2, np.sqrt(0.5)))
    with pytest.raises(bs.InputError, match="as_written"):
        from_pymc(model, idata, "effect", 300, "c")
    assert_efficiency(from_pymc(model, idata, "effect", 300, "c", as_written=True), "effect", 0.5)


def test_discrete_missing_values():
    rng = np.random.default_rng(4)
    with pm.Model() as model:
        answers = np.ma.masked_equal(np.repeat([1, 0, -1], [80, 130, 90]), -1)
        pm.Bernoulli("y", pm.Beta("p", 1, 1), observed=answers)
    p = rng.beta(81, 131, DRAWS)
    idata = tree(p=p, y_unobserved=rng.binomial(1, p[:, None], (DRAWS, 90)))
    assert_efficiency(from_pymc(model, idata, "p", 300), "p", 212 / 302)


def test_non_monotone_multivariate_normal():
    rng, covariance = np.random.default_rng(5), np.array([[1, 0.7], [0.7, 1]])
    y = rng.multivariate_normal([0, 0], covariance, 300)
    y[:90, 0] = y[90:150, 1] = np.nan
    with pm.Model() as model:
        pm.MvNormal("y", pm.Flat("mu", shape=2), covariance, observed=y)
    precision = np.linalg.inv(covariance)
    variance = np.linalg.inv(150 * precision + np.diag([60, 90]))
    centre = variance @ (precision @ y[150:].sum(0) + np.nansum(y[:150], axis=0))
    mu = rng.multivariate_normal(centre, variance, DRAWS)
    means = [
        mu[:, [j]] + 0.7 * (seen - mu[:, [1 - j]])
        for j, seen in enumerate([y[:90, 1], y[90:150, 0]])
    ]
    idata = tree(mu=mu, y_unobserved=rng.normal(np.hstack(means), np.sqrt(0.51)))
    problem = from_pymc(model, idata, "mu", 300)
    for j in range(2):
        assert_efficiency(problem, f"mu[{j}]", 1 / 300 / variance[j, j])


def test_random_effects_are_parameters_however_they_are_written():
    rng, group = np.random.default_rng(6), np.repeat(np.arange(20), 15)
    y = rng.normal(size=20)[group] + rng.normal(size=300)
    y[np.arange(300) % 15 < 6] = np.nan
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 10), pm.HalfNormal("tau", 3)
        pm.Normal("y", mu + tau * pm.Normal("e", shape=20)[group], 1, observed=y)
    idata = pm.sample(model=model, chains=4, random_seed=1, quiet=True)
    problem = from_pymc(model, idata, ["mu", "tau"], 300)
    between = float((idata["posterior"]["tau"] ** 2).mean())
    known = (between + 1 / 15) / (between + 1 / 9)
    assert_efficiency(problem, "mu", known)
    assert_efficiency(problem, "tau", known**2)
    with pytest.raises(bs.InputError, match="random effect"):
        from_pymc(model, idata, "mu", 300, ["e", "y"])


def test_a_missing_covariate_in_a_logistic_regression_matches_multiple_imputation():
    rng = np.random.default_rng(7)
    x = rng.normal(size=600)
    y = rng.binomial(1, 1 / (1 + np.exp(-0.7 * x)))
    with pm.Model() as model:
        filled = pm.Normal(
            "x", pm.Normal("m", 0, 5), 1, observed=np.append(x[:360], [np.nan] * 240)
        )
        pm.Bernoulli("y", logit_p=pm.Normal("slope", 0, 10) * filled, observed=y)
    idata = pm.sample(model=model, chains=4, random_seed=1, quiet=True)
    completed, slope = idata["posterior"]["x"].values.reshape(-1, 600), np.zeros((DRAWS, 1))
    for _ in range(6):
        p = 1 / (1 + np.exp(-slope * completed))
        information = (p * (1 - p) * completed**2).sum(1, keepdims=True)
        slope += ((y - p) * completed).sum(1, keepdims=True) / information
    within = (1 / information).mean()
    assert_efficiency(
        from_pymc(model, idata, "slope", 600), "slope", within / (within + slope.var())
    )


@pytest.mark.parametrize("partly", [False, True])
@pytest.mark.parametrize("named", ["e", "t"])
def test_non_centred_latents_are_refused(partly, named):
    y, mus, sigmas, z = mcar()
    with pm.Model() as model:
        mu, sigma = pm.Flat("mu"), pm.HalfFlat("sigma")
        pm.Normal("y", mu, sigma, observed=y)
        e = pm.Normal("e", 0, sigma if partly else 1, shape=120)
        pm.Deterministic("t", mu + (e if partly else sigma * e))
    noise = (z - mus[:, None]) / (1 if partly else sigmas[:, None])
    with pytest.raises(bs.InputError, match=r"non-centred.*free variable"):
        from_pymc(model, tree(mu=mus, sigma=sigmas, e=noise, t=z), "mu", 300, named)


@pytest.mark.parametrize("likelihood", ["censored", "potential"])
@pytest.mark.parametrize("imputes", [False, True])
def test_marginalised_latents_are_refused(likelihood, imputes):
    y, mu, sigma, z = mcar()
    with imputing_model(y, 120 * imputes) as model:
        rate = pm.HalfFlat("rate")
        if likelihood == "censored":
            pm.Censored("time", pm.Exponential.dist(rate), None, 1, observed=[0.5, 1, 1])
        else:
            pm.Potential("time", pm.math.log(rate) - 2.5 * rate)
    idata = tree(
        mu=mu, sigma=sigma, y_unobserved=z, rate=np.random.default_rng(0).gamma(2, 0.4, DRAWS)
    )
    with pytest.raises(bs.InputError, match="Give each missing value a latent variable"):
        from_pymc(model, idata, "rate", 300)


def test_other_refusals():
    y, mu, sigma, z = mcar()
    model, idata = imputing_model(y), tree(mu=mu, sigma=sigma, y_unobserved=z)
    short = idata.isel(draw=slice(20))
    for arguments, message in [
        ((model, idata, "nu", 300), "choose one of"),
        ((model, idata, [], 300), "choose one of"),
        ((model, idata, "y", 300), "holds missing data"),
        ((model, idata, "mu", 0), "n is 0"),
        ((model, idata, "mu", 300, "z"), "not among the free"),
        ((model, idata, "ratio", 300), "lacks 'ratio'"),
        ((model, short, "mu", 300), "at least 200"),
        ((model, tree(mu=mu, sigma=sigma, y_unobserved=z[:, :7]), "mu", 300), "shape"),
        ((model, None, "mu", 300), "no posterior"),
        ((idata, model, "mu", 300), "pm.Model"),
    ]:
        with pytest.raises(bs.InputError, match=message):
            from_pymc(*arguments)
