"""Efficiencies from the posterior draws of a model whose missing values are latent.

A parameter's posterior variance is its variance given the complete data, plus the variance of its
complete-data mean over the imputations. That mean depends on an imputation through the
complete-data score at any one central parameter value. So regressing the parameter's draws on
their imputations' scores splits its variance, on its own scale and with no further sampling.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.pytensorf import rewrite_pregrad
from pytensor.gradient import grad
from pytensor.graph.replace import graph_replace, vectorize_graph

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Values
from bayes_sens._core.errors import (
    InputError,
    SamplingWarning,
    check_choice,
    check_number,
    check_size,
    listing,
)
from bayes_sens._families.local import bambi
from bayes_sens._families.local.geometry import MOST_ESTIMANDS, Geometry
from bayes_sens._families.local.latent_checks import check_latents, find_latents, imputed
from bayes_sens._inference.direct import Sample
from bayes_sens._inference.graphs import Densities, elements, interpret, is_continuous
from bayes_sens._priors.interpreter import using_pytensor
from bayes_sens._results.diagnostics import concerns

BATCHES = 24  # Runs of consecutive draws, for the jackknife.
LEAST_DRAWS = 200
MOST_SCORES = 2000
CURVED = 6  # Directions of the score in which the regression is quadratic.
COMPILE_ABOVE = 5e6  # Log density elements, over all draws, at which compiling pays.


@using_pytensor()
def measure_latent_model(
    model: Any,
    idata: Any,
    var_names: str | Sequence[str],
    n: float,
    missing: str | Sequence[str] | None,
    as_written: bool,
) -> tuple[Geometry, dict[str, Array], list[str]]:
    """Return the two covariances, the Monte Carlo errors of what follows from them, and remarks."""
    n = check_number("n", n, 0)
    wanted = list(dict.fromkeys([var_names] if isinstance(var_names, str) else var_names or []))
    if bambi.is_model(model):
        posterior = _posterior(idata, wanted, wanted)
        outcome, scores = bambi.missing_outcome_scores(model, idata, wanted, missing)
        model = model.backend.model
        latents = [outcome]
    else:
        densities = Densities(model)
        latents = find_latents(model, missing)
        _check_wanted(densities, wanted, latents)
        posterior = _posterior(idata, [*densities.values, *wanted], wanted)
        draws = _flat(posterior)
        _check_shapes(densities, draws)
        if not as_written:
            check_latents(densities, latents, wanted, draws)
        scores = _scores(densities, latents, draws)
    targets = _side_by_side(_flat(posterior[wanted]), wanted)
    complete, observed, errors = split_variance(targets, scores)
    estimands = [
        element
        for name in wanted
        for element in elements(
            model, name, [posterior[d].values for d in posterior[name].dims[2:]]
        )
    ]
    errors["bias"] = errors["bias"] * np.sqrt(n)
    notes = [
        f"λ counts the information lost with {listing(latents)}, and has a Monte Carlo error of "
        f"up to {errors['efficiency'].max():.2g}."
    ]
    if ignored := [name for name in imputed(model) if name not in latents]:
        notes.append(f"{listing(ignored)} is treated as a parameter, not as missing data.")
    if model.potentials:
        notes.append("Missing data that a potential integrates out are not counted in λ.")
    chains = targets.T.reshape(len(estimands), posterior.sizes["chain"], -1)
    watched = {estimand.name: x for estimand, x in zip(estimands, chains, strict=True)}
    for concern in concerns(Sample(watched, "nuts", acceptance=np.nan), watched):
        warnings.warn(concern, SamplingWarning, stacklevel=4)
        notes.append(concern)
    return Geometry(tuple(estimands), targets.mean(0), complete, observed, n), errors, notes


def _flat(posterior: xr.Dataset) -> Values:
    return {str(k): v.values.reshape(-1, *v.shape[2:]) for k, v in posterior.items()}


def _check_wanted(densities: Densities, wanted: list[str], latents: list[str]) -> None:
    known = [v.name for v in (*densities.model.free_RVs, *densities.model.deterministics)]
    for name in wanted or [None]:
        check_choice("A name in var_names", name, known)
        if densities.inputs(densities.of_values([densities.model[name]])[0]) & set(latents):
            raise InputError(f"{name!r} holds missing data. var_names takes parameters only.")


def _posterior(idata: Any, names: list[str], wanted: list[str]) -> xr.Dataset:
    if not isinstance(idata, xr.DataTree) or "posterior" not in idata.children:
        raise InputError("idata has no posterior group. Give what pm.sample returned.")
    posterior = idata.children["posterior"].to_dataset()
    if not wanted:
        raise InputError(f"var_names is empty; choose from {listing(posterior)}.")
    if absent := [name for name in names if name not in posterior]:
        raise InputError(
            f"The posterior lacks {listing(absent)}. Sample this model and keep every variable."
        )
    posterior = posterior[list(dict.fromkeys(names))].transpose("chain", "draw", ...)
    if (count := posterior.sizes["chain"] * posterior.sizes["draw"]) < LEAST_DRAWS:
        raise InputError(f"The posterior has {count} draws; λ needs at least {LEAST_DRAWS}.")
    size = sum(posterior[name].size for name in wanted) // count
    check_size("estimands", size, MOST_ESTIMANDS, "Name fewer variables in var_names.")
    return posterior


def _check_shapes(densities: Densities, draws: Values) -> None:
    for name, value in densities.values.items():
        shape = draws[name].shape[1:]
        if len(shape) != value.ndim or any(
            size not in (None, found) for size, found in zip(value.type.shape, shape, strict=True)
        ):
            raise InputError(
                f"{name!r} has shape {shape} in idata but {value.type.shape} in the model. Give "
                "the model and the data that were sampled."
            )
        draws[name] = draws[name].astype(value.dtype, copy=False)


def _side_by_side(draws: Values, names: list[str]) -> Array:
    return np.hstack([draws[name].reshape(len(draws[name]), -1) for name in names]).astype(float)


def _scores(densities: Densities, latents: list[str], draws: Values) -> Array:
    """Return the complete-data score of each imputation, at one central draw of the parameters."""
    values = densities.values
    count = len(draws[latents[0]])
    terms = [term for term in densities.terms.values() if densities.inputs(term) & set(latents)]
    used = set().union(*map(densities.inputs, terms))
    parameters = [name for name in values if name in used and name not in latents]
    if not parameters:
        raise InputError(f"No parameter shares a term of the model with {listing(latents)}.")
    if discrete := [name for name in parameters if not is_continuous(values[name])]:
        raise InputError(
            f"{listing(discrete)} is discrete and has no score. List it in missing= if it is "
            "missing data; otherwise fix it or sum it out."
        )
    size = sum(draws[name][0].size for name in parameters)
    remedy = f"There must be four draws for each, and at most {MOST_SCORES:,}. Sample for longer."
    check_size("parameters beside the missing data", size, min(count // 4, MOST_SCORES), remedy)
    flat = _side_by_side(draws, parameters)
    central = (((flat - flat.mean(0)) / np.maximum(flat.std(0), 1e-300)) ** 2).sum(1).argmin()
    sizes = interpret(values.values(), [pt.as_tensor(term).size for term in terms])
    cost = int(sum(sizes(*(draws[name][central] for name in values))))

    total: Any = rewrite_pregrad(pt.add(*(pt.sum(term) for term in terms), 0.0))
    slopes: Any = grad(total, [values[k] for k in parameters], disconnected_inputs="ignore")
    output = pt.concatenate([total[None], *(slope.ravel() for slope in slopes)])
    held = {values[k]: pt.constant(draws[k][central]) for k in parameters}
    output = graph_replace(output, held, strict=False)
    inputs = [values[name] for name in latents]
    imputations = [draws[name] for name in latents]
    with np.errstate(all="ignore"):
        if count * cost > COMPILE_ABOVE:
            single = pm.compile(inputs, output, on_unused_input="ignore")
            result = np.array([single(*each) for each in zip(*imputations, strict=True)])
        else:
            batched = [pt.tensor(dtype=v.dtype, shape=(None, *v.type.shape)) for v in inputs]
            graph = vectorize_graph(output, dict(zip(inputs, batched, strict=True)))
            many = interpret(batched, graph)
            result = np.vstack([many(*(x[c] for x in imputations)) for c in xp.chunks(count, cost)])
    if not np.isfinite(result).all():
        raise InputError(
            "The model's density or its gradient is not finite at some imputations. λ needs the "
            "range of the missing values to be free of the parameters, and the model to be the "
            "one that was sampled."
        )
    return result[:, 1:]


def _whitened(columns: Array) -> Array:
    """Return uncorrelated unit-variance columns with the same span, the leading ones first."""
    sd = columns.std(0)
    varies = sd > 1e-11 * np.abs(columns).max(0)
    unit = (columns - columns.mean(0))[:, varies] / sd[varies]
    variance, axes = np.linalg.eigh(unit.T @ unit / len(unit))
    kept = variance > 1e-10
    return (unit @ (axes[:, kept] / np.sqrt(variance[kept])))[:, ::-1]


def split_variance(targets: Array, scores: Array) -> tuple[Array, Array, dict[str, Array]]:
    """Return the targets' covariance given the scores, their whole covariance, and the errors.

    A jackknife over runs of draws removes the regression's overfitting and gives Monte Carlo
    errors that allow for autocorrelation.
    """
    varies = np.ptp(targets, axis=0) > 1e-13 * np.abs(targets).max(0)
    y = (targets - targets.mean(0)) * varies
    linear = _whitened(scores)
    leading = (
        linear if linear.shape[1] <= CURVED else _whitened(linear @ (linear.T @ y))[:, :CURVED]
    )
    first, second = np.triu_indices(leading.shape[1])
    x = _whitened(np.hstack([linear, leading[:, first] * leading[:, second]]))
    x = np.column_stack([np.ones(len(x)), x])
    xx = x.T @ x
    xy = x.T @ y
    yy = y.T @ y

    def without(run: Array) -> tuple[Array, Array, Array]:
        gram = xx - x[run].T @ x[run]
        cross = xy - x[run].T @ y[run]
        count = len(x) - len(run)
        mean = cross[0] / count
        # The ridge matters only for a score that varies in this run alone.
        fitted = cross.T @ np.linalg.solve(gram + 1e-7 * np.eye(len(gram)), cross)
        square = np.outer(mean, mean)
        return mean, (yy - y[run].T @ y[run]) / count - square, fitted / count - square

    _, observed, lost = without(np.arange(0))
    runs = [without(run) for run in np.array_split(np.arange(len(x)), BATCHES)]
    means, totals, losses = (np.array([(m, np.diag(t), np.diag(s)) for m, t, s in runs])).swapaxes(
        0, 1
    )
    variance = np.diag(observed)
    raw = np.maximum(np.diag(lost), 1e-300)
    loss = np.clip(BATCHES * raw - (BATCHES - 1) * losses.mean(0), 0, np.minimum(raw, variance))
    shrink = np.sqrt(loss / raw)

    def error(replicates: Array) -> Array:
        return np.sqrt(BATCHES - 1) * replicates.std(0)

    above = np.sqrt(loss + error(losses))
    below = np.sqrt(np.maximum(loss - error(losses), 0))
    errors = {
        "estimate": error(means),
        "se": error(np.sqrt(np.maximum(totals, 0))),
        "efficiency": error(losses / np.maximum(totals, 1e-300)),
        "bias": (above - below) / 2,
    }
    return observed - lost * np.outer(shrink, shrink), observed, errors
