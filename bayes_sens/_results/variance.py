"""Splitting posterior variance into imprecision and ignorance."""

from itertools import combinations_with_replacement
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from bayes_sens._core.arrays import Array, Values

if TYPE_CHECKING:
    from bayes_sens._results.posterior import Posterior


def split_variance(posterior: Posterior) -> tuple[Array, Array]:
    """Return E Var(estimand | parameters) and Var E(estimand | parameters)."""
    varying = posterior.priors.varying
    total = posterior.estimands.var(0)
    if not varying:
        return total, np.zeros_like(total)
    if not posterior.is_separable:
        explained = explained_variance(posterior, varying)
        return total - explained, explained
    within, between = _by_swapping(posterior)
    # Both parts are estimated to a small relative error; rescaling makes them add up.
    scale = np.divide(total, within + between, np.zeros_like(total), where=within + between > 0)
    return within * scale, between * scale


def _by_swapping(posterior: Posterior) -> tuple[Array, Array]:
    """Pair each draw's parameters with other draws' variables (Jansen 1999; Owen 2013)."""
    family = posterior.family
    identified = posterior.identified
    rng = posterior.rng("ignorance")
    own = posterior.estimands
    eta = {name: posterior.values[name] for name in family.parameters}

    partner = _partners(posterior, eta, rng) if family.restricted else rng.permutation(len(own))
    swapped = family.estimand_values(_pick(identified, partner) | eta)
    within = ((own - swapped) ** 2).mean(0) / 2
    if family.restricted:
        return within, np.maximum(own.var(0) - within, 0)
    reshuffled = family.estimand_values(identified | _pick(eta, rng.permutation(len(own))))
    between = ((own - reshuffled) * (swapped - own[partner])).mean(0)
    return within, np.maximum(between, 0)


def _partners(posterior: Posterior, eta: Values, rng: np.random.Generator) -> Array:
    """Find for each draw another whose variables allow its parameters."""
    count = len(posterior.estimands)
    partner = np.arange(count)
    waiting = np.arange(count)
    for _ in range(200):
        offered = rng.permutation(count)[: len(waiting)]
        pairs = _pick(posterior.identified, offered) | _pick(eta, waiting)
        allowed = np.broadcast_to(posterior.family.is_allowed(pairs), waiting.shape)
        partner[waiting[allowed]] = offered[allowed]
        waiting = waiting[~allowed]
        if not len(waiting):
            break
    return partner


def _pick(values: Values, rows: Array) -> Values:
    return {name: v[rows] for name, v in values.items()}


def explained_variance(posterior: Posterior, names: list[str]) -> Array:
    """Return Var E(estimand | some parameters), by polynomial regression on the draws."""
    draws = np.column_stack([posterior.values[name] for name in names])
    count, size = draws.shape
    scores = special.ndtri((draws.argsort(0).argsort(0) + 0.5) / count)
    ones = np.column_stack([np.ones(count), scores])
    degree = {1: 7, 2: 5, 3: 4}.get(size, 3 if size < 7 else 2)
    terms = list(combinations_with_replacement(range(size + 1), degree))[: max(2, count // 20)]
    basis = np.column_stack([ones[:, np.array(terms)].prod(2), (draws - draws.mean(0))])
    basis /= np.maximum(np.abs(basis).max(0), 1e-300)
    centred = posterior.estimands - posterior.estimands.mean(0)
    fit, _, rank, _ = np.linalg.lstsq(basis, centred)
    # A repeated Metropolis draw adds nothing to the degrees of freedom.
    distinct = max(len(np.unique(draws[:, 0])), rank + 1)
    residual = (centred - basis @ fit).var(0) * distinct / (distinct - rank)
    return np.maximum(centred.var(0) - residual, 0)
