"""`from_pymc` on Bambi's models, on `pymc.dims`, and on draws or models that would mislead it."""

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytest
import xarray as xr
from test_local_pymc import DRAWS, assert_efficiency, from_pymc, imputing_model, mcar, tree

import bayes_sens as bs

pytestmark = pytest.mark.filterwarnings(
    "ignore::pymc.exceptions.ImputationWarning", "ignore::FutureWarning:bambi"
)


def test_chains_that_disagree_are_reported():
    y, mu, sigma, z = mcar()
    shift = np.repeat([0, 0, 0, 1], DRAWS // 4)
    idata = tree(mu=mu + shift, sigma=sigma, y_unobserved=z + shift[:, None])
    model = imputing_model(y)
    with pytest.warns(bs.SamplingWarning) as caught:
        problem = from_pymc(model, idata, "mu", 300)
    assert "chains disagree about mu (R-hat" in str(caught[0].message)
    assert caught[0].filename == __file__
    assert "chains disagree" in " ".join(problem.estimate().attrs["notes"])


@pytest.mark.parametrize("likelihood", ["censored", "mixture"])
def test_nan_does_not_hide_a_marginalised_likelihood(likelihood):
    y, mus, _, z = mcar()
    gaps = np.append(y, np.full(120, np.nan))
    with pm.Model() as model:
        mu = pm.Flat("mu")
        if likelihood == "censored":
            pm.Censored("y", pm.Normal.dist(mu), None, y.max(), observed=gaps)
        else:
            pm.NormalMixture("y", [0.5, 0.5], mu=[mu, 0.0], sigma=1, observed=gaps)
    with pytest.raises(bs.InputError, match="integrated out"):
        from_pymc(model, tree(mu=mus, y_unobserved=z), "mu", 300)


def test_named_dimensions_give_the_same_result():
    y, mus, sigmas, z = mcar()
    with pm.Model(coords={"seen": range(180), "hidden": range(120)}) as model:
        mu, sigma = pmd.Flat("mu"), pmd.HalfFlat("sigma")
        pmd.Deterministic("ratio", mu / sigma)
        pmd.Normal("y", mu, sigma, observed=pmd.as_xtensor(y, dims=("seen",)))
        pmd.Normal("z", mu, sigma, dims="hidden")
    draws = {"mu": mus, "sigma": sigmas, "ratio": mus / sigmas}
    problem = from_pymc(model, tree(**draws, z=z), list(draws), 300, "z")
    plain = from_pymc(imputing_model(y), tree(**draws, y_unobserved=z), list(draws), 300)
    np.testing.assert_allclose(problem.summary(), plain.summary(), rtol=1e-6)
    assert problem.estimands["sigma"].support == (0, np.inf)


def test_a_coarsening_takes_named_dimensions():
    with pm.Model() as complete:
        pmd.Normal("t", pmd.Normal("mu", 0, 10), 1)
        pm.Bernoulli("r", pm.Beta("psi", 1, 1))
    grid = {"t": np.linspace(-6, 6, 121), "r": [0, 1]}
    missing = bs.local.Coarsening(complete, grid, lambda t, r: {"y": np.where(r, t, np.nan)})
    full, seen = missing.information({"mu": 0, "psi": 0.6})
    assert np.asarray(seen)[0, 0] / np.asarray(full)[0, 0] == pytest.approx(0.6, abs=1e-4)


def regression():
    """Data whose outcome is missing mostly at large x, and exact draws from its regression."""
    rng = np.random.default_rng(0)
    x = rng.normal(3, 1, 300)
    seen = x + rng.normal(size=300) < 3.4
    y = x + rng.normal(size=300)
    design = np.column_stack([np.ones(300), x])
    beta, (squares,), *_ = np.linalg.lstsq(design[seen], y[seen])
    sigma = np.sqrt(squares / rng.chisquare(seen.sum() - 2, DRAWS))
    observed = np.linalg.inv(design[seen].T @ design[seen])
    beta = beta + sigma[:, None] * rng.multivariate_normal([0, 0], observed, DRAWS)
    posterior = tree(Intercept=beta[:, 0], x=beta[:, 1], sigma=sigma)["posterior"].to_dataset()
    posterior = posterior.assign_coords(chain=range(4), draw=range(DRAWS // 4))
    efficiency = np.diag(np.linalg.inv(design.T @ design)) / np.diag(observed)
    data = pd.DataFrame({"x": x, "y": np.where(seen, y, np.nan)})
    return data, xr.DataTree.from_dict({"posterior": posterior}), [*efficiency, seen.mean()]


def built(formula, data):
    model = bmb.Model(formula, data, dropna=True)
    model.build()
    return model


def test_a_bambi_model_loses_the_outcomes_that_it_dropped():
    data, idata, known = regression()
    problem = from_pymc(built("y ~ x", data), idata, ["Intercept", "x", "sigma"], 300)
    for name, efficiency in zip(problem.estimands, known, strict=True):
        assert_efficiency(problem, name, efficiency)
    assert list(idata["posterior"].data_vars) == ["Intercept", "x", "sigma"]


def test_a_bambi_model_is_refused_where_the_loss_would_be_understated():
    data, idata, _ = regression()
    seen, unseen = (data.index[rows][0] for rows in (data.y.notna(), data.y.isna()))
    for changed, message in [
        (data.assign(x=data.x.drop(seen)), "missing covariate"),
        (data.assign(x=data.x.drop(unseen)), "cannot predict"),
        (data.dropna(), "Give Bambi every row"),
    ]:
        with pytest.raises(bs.InputError, match=message):
            from_pymc(built("y ~ x", changed), idata, "x", 300)
