"""NUTS on the problem's PyMC model."""

import warnings

import numpy as np
import pymc as pm
import xarray as xr

from bayes_sens._core.arrays import Values
from bayes_sens._inference.direct import Sample
from bayes_sens._inference.prior_set import PriorSet
from bayes_sens._priors.interpreter import using_pytensor
from bayes_sens._priors.priors import Fixed


@using_pytensor()
def sample_by_nuts(
    model: pm.Model,
    priors: PriorSet,
    chains: int,
    draws: int,
    rng: np.random.Generator,
    progress: bool,
) -> Sample:
    """Sample the free variables with nutpie. The estimands are derived afterwards, uncompiled."""
    for entry in priors.covering(priors.entries):
        entry.prior.require_density("NUTS")
    with warnings.catch_warnings():
        # A fit makes its own checks and says what they mean for this model.
        warnings.simplefilter("ignore", RuntimeWarning)
        trace = pm.sample(
            draws,
            tune=1000,
            chains=chains,
            model=model,
            nuts_sampler="nutpie",
            target_accept=0.95,
            random_seed=rng,
            var_names=[variable.name for variable in model.free_RVs],
            compute_convergence_checks=False,
            quiet=not progress,
        )
    values = {}
    for entry in priors.covering(priors.entries):
        if isinstance(entry.prior, Fixed):
            x = entry.prior.draw(rng, chains * draws).reshape(chains, draws, *entry.prior.shape)
        else:
            x = np.asarray(trace["posterior"][entry.variable])
        values |= entry.split(x)
    return Sample(values, "nuts", sample_stats(trace), acceptance=np.nan, allowed_mass=np.nan)


def sample_stats(trace: xr.DataTree) -> Values:
    """Return the numbers that a sampler recorded for each draw."""
    stats = trace.children.get("sample_stats", xr.DataTree()).data_vars
    return {str(k): v.values for k, v in stats.items() if v.ndim == 2 and v.dtype.kind in "biuf"}
