"""The log likelihood and the posterior predictive, which a fit adds on request."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.replace import vectorize_graph

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Values
from bayes_sens._engine.blocks import Block
from bayes_sens._errors import InputError, check_size
from bayes_sens._results.posterior import Posterior

MOST_VALUES = 100_000_000  # Draws times observations.


def log_likelihood(posterior: Posterior) -> xr.Dataset:
    """Return each observation's log likelihood at each draw."""

    def of_block(block: Block, values: Values) -> Values:
        own = block.pointwise(values)
        if own is not None and not own:
            raise InputError(
                "This problem's likelihood is that of summary estimates, not of observations "
                "that could be left out one at a time, so it has no log likelihood for az.loo."
            )
        return own or _through_pymc(posterior, block, values, None)

    return _group(posterior, of_block)


def posterior_predictive(posterior: Posterior) -> xr.Dataset:
    """Return a replicate of the observed data at each draw."""
    rng = posterior.rng("predictive")

    def of_block(block: Block, values: Values) -> Values:
        return getattr(block, "replicate", lambda *_: None)(rng, values) or _through_pymc(
            posterior, block, values, rng
        )

    return _group(posterior, of_block)


def _group(posterior: Posterior, of_block: Callable[[Block, Values], Values]) -> xr.Dataset:
    """Evaluate a function of each block's draws in pieces, and label the results."""
    problem, count = posterior.problem, len(posterior.estimands)
    variables, total = {}, 0
    for block in problem._blocks:
        values = {k: posterior.values[k] for k in _inputs(block)}
        width = sum(v.size for v in of_block(block, xp.take(values, slice(1))).values())
        total += count * width
        check_size("values for all draws and observations", total, MOST_VALUES, "Use fewer draws.")
        pieces = [of_block(block, xp.take(values, p)) for p in xp.chunks(count, width or 1, 5e6)]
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
        raise InputError("This problem's likelihood has no observations that could be replicated.")
    coords = {"chain": range(posterior.shape[0]), "draw": range(posterior.shape[1])}
    used = {dim for dims, _ in variables.values() for dim in dims}
    coords |= problem._all_coords
    return xr.Dataset(variables, {k: np.asarray(v) for k, v in coords.items() if k in used})


def _inputs(block: Block) -> list[str]:
    return [*(variable.name for variable in block.variables), *block.depends_on]


def _through_pymc(
    posterior: Posterior, block: Block, values: Values, rng: np.random.Generator | None
) -> Values:
    """Draw a block's observed variables, or without ``rng`` evaluate them, compiling nothing."""
    one: dict[str, Any] = {k: pt.tensor(shape=v.shape[1:]) for k, v in values.items()}
    with pm.Model(coords=posterior.problem._all_coords, model=None) as model:
        block.observe(one)
    observed: list[Any] = model.observed_RVs
    if not observed:
        return {}
    many = {one[name]: pt.as_tensor(v) for name, v in values.items()}
    count, outputs = len(next(iter(values.values()))), []
    for rv in observed:
        data, op = model.rvs_to_values[rv], rv.owner.op
        if rng is None:
            outputs.append(vectorize_graph(pm.logp(rv, data), many))
            continue
        # PyTensor cannot vectorise a variable of fixed size, so it is rebuilt from its arguments.
        arguments = vectorize_graph(list(op.dist_params(rv.owner)), many)
        size = (count, *data.type.shape[: data.ndim - op.ndim_supp])
        outputs.append(op.make_node(None, size, *arguments).outputs[1])
    with np.errstate(all="ignore"):
        results = pm.draw(outputs, random_seed=rng, mode=xp.INTERPRETED)
    return {rv.name: result for rv, result in zip(observed, results, strict=True)}
