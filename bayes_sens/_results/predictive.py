"""The log densities and the posterior predictive, which a fit adds on request."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.replace import vectorize_graph

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Values
from bayes_sens._core.errors import InputError, check_size
from bayes_sens._estimation.blocks import Block
from bayes_sens._priors.interpreter import using_pytensor
from bayes_sens._priors.priors import Fixed
from bayes_sens._results.posterior import Posterior

MOST_VALUES = 100_000_000  # Draws times observations.


def log_likelihood(posterior: Posterior) -> xr.Dataset:
    """Return each observation's log likelihood at each draw."""

    def of_block(block: Block, values: Values) -> Values:
        return block.pointwise(values) or _evaluate(posterior, block, values)

    return _group(posterior, of_block, "has no log likelihood for az.loo")


def log_prior(posterior: Posterior) -> xr.Dataset:
    """Return the log density, up to a constant, of each prior that has one."""
    auxiliary = {v.name for v in posterior.family.variables if v.auxiliary}
    variables = {}
    for entry in posterior.priors.covering(posterior.priors.entries.keys() - auxiliary):
        if not isinstance(entry.prior, Fixed):
            with suppress(InputError):
                entry.prior.require_density("")
                density = entry.prior.log_density(entry.join(posterior.values))
                variables[entry.variable] = (("chain", "draw"), density.reshape(posterior.shape))
    chains, draws = posterior.shape
    return xr.Dataset(
        dict(sorted(variables.items())), {"chain": range(chains), "draw": range(draws)}
    )


def posterior_predictive(posterior: Posterior) -> xr.Dataset:
    """Return a replicate of the observed data at each draw."""
    rng = posterior.rng("predictive")

    def of_block(block: Block, values: Values) -> Values:
        return block.replicate(rng, values) or _simulate(posterior, block, values, rng)

    return _group(posterior, of_block, "has no posterior predictive")


@using_pytensor()
def _group(
    posterior: Posterior, of_block: Callable[[Block, Values], Values], refusal: str
) -> xr.Dataset:
    """Evaluate a function of each block's draws in pieces, and label the results."""
    family, count = posterior.family, len(posterior.estimands)
    variables, total = {}, 0
    for block in family.blocks:
        values = {k: posterior.values[k] for k in _inputs(block)}
        first = xp.take(values, slice(1))
        if block.pointwise(first) == {}:
            continue  # It holds estimates rather than observations.
        width = sum(v.size for v in of_block(block, first).values())
        if not width:
            continue
        total += count * width
        check_size("values for all draws and observations", total, MOST_VALUES, "Use fewer draws.")
        with np.errstate(all="ignore"):
            pieces = [of_block(block, xp.take(values, p)) for p in xp.chunks(count, width, 5e6)]
        for name in pieces[0]:
            array = np.concatenate([piece[name] for piece in pieces])
            dims, data = block.observed().get(name, ((), np.empty(0)))
            if np.shape(data) != array.shape[1:]:
                dims = [f"{name}_observation{'_' * axis}" for axis in range(array.ndim - 1)]
            variables[name] = (
                ("chain", "draw", *dims),
                array.reshape(posterior.shape + array.shape[1:]),
            )
    if not variables:
        raise InputError(
            "This problem's likelihood is not a distribution for separate observations, so it "
            f"{refusal}."
        )
    coords = {"chain": range(posterior.shape[0]), "draw": range(posterior.shape[1])}
    used = {dim for dims, _ in variables.values() for dim in dims}
    coords |= family.coords
    return xr.Dataset(variables, {k: np.asarray(v) for k, v in coords.items() if k in used})


def _inputs(block: Block) -> list[str]:
    return [*(variable.name for variable in block.variables), *block.depends_on]


def _observed(posterior: Posterior, block: Block, values: Values) -> tuple[Values, Values]:
    """Return symbols for one draw, and the block's observed PyMC variables in terms of them."""
    inputs = {name: pt.tensor(shape=v.shape[1:]) for name, v in values.items()}
    with pm.Model(coords=posterior.family.coords, model=None) as model:
        block.observe(inputs)
    return inputs, {rv.name: (rv, model.rvs_to_values[rv]) for rv in model.observed_RVs}


def _evaluate(posterior: Posterior, block: Block, values: Values) -> Values:
    """Evaluate PyMC's log likelihood at all draws at once, compiling nothing."""
    inputs, observed = _observed(posterior, block, values)
    draws = {inputs[name]: pt.as_tensor(v) for name, v in values.items()}
    return {
        name: vectorize_graph(pm.logp(rv, data), draws).eval(mode=xp.INTERPRETED)
        for name, (rv, data) in observed.items()
    }


def _simulate(
    posterior: Posterior, block: Block, values: Values, rng: np.random.Generator
) -> Values:
    """Draw PyMC's observed variables one draw at a time: a custom one may take no batch."""
    inputs, observed = _observed(posterior, block, values)
    if not observed:
        return {}
    variables = [rv for rv, _ in observed.values()]
    options: dict[str, Any] = {"mode": xp.INTERPRETED, "on_unused_input": "ignore"}
    seed = int(rng.integers(2**32))
    draw = pm.compile(list(inputs.values()), variables, random_seed=seed, **options)
    replicates = [draw(*one) for one in zip(*values.values(), strict=True)]
    return {name: np.array([r[i] for r in replicates]) for i, name in enumerate(observed)}
