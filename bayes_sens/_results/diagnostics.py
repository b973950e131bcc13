"""Checks on posterior draws."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from bayes_sens._core.arrays import Array, Values
from bayes_sens._inference.direct import Sample
from bayes_sens._results.table import Table

MOST_R_HAT = 1.01
LEAST_ESS_SHARE = 0.1
MOST_DIVERGING_SHARE = 0.002
COMPARE = "compare with sampler='direct'"
REPARAMETERISE = "reparameterise the model, as by writing group effects as an SD times a normal"


def _arviz() -> Any:
    """Return ArviZ's statistics on plain arrays. Importing them takes a second, so it waits."""
    from arviz_stats.base.array import array_stats

    return array_stats


def _by_row(function: Callable[[Array], Array], draws: Array, count: int) -> Array:
    """Find ``count`` statistics of each row that varies; NaN for a constant one."""
    result = np.full((count, len(draws)), np.nan)
    varies = np.ptp(draws, axis=(1, 2)) > 1e-13 * np.abs(draws).max(axis=(1, 2))
    if varies.any():
        with np.errstate(all="ignore"):
            result[:, varies] = function(draws[varies])
    return result


def _normal_scores(draws: Array) -> Array:
    """Replace each row's draws by the normal scores of their ranks, with ties averaged."""
    flat = draws.reshape(len(draws), -1)
    size = flat.shape[1]
    scores = np.empty(flat.shape)
    table = special.ndtri((np.arange(2, 2 * size + 1) / 2 - 3 / 8) / (size + 1 / 4))
    for row, own in zip(flat, scores, strict=True):
        order = np.argsort(row)
        edges = np.flatnonzero(np.diff(row[order], prepend=-np.inf, append=np.inf))
        own[order] = np.repeat(table[edges[:-1] + edges[1:] - 1], np.diff(edges))
    return scores.reshape(draws.shape)


def _mixing(draws: Array) -> Array:
    """Return ArviZ's rank R-hat and bulk ESS. Ranking is most of their cost, so they share it."""
    half = draws.shape[2] // 2
    split = np.concatenate([draws[..., :half], draws[..., -half:]], axis=1)
    folded = np.abs(split - np.median(split, axis=(1, 2), keepdims=True))
    scores = _normal_scores(np.concatenate([split, folded]))
    r_hat = _arviz().rhat(scores, method="identity").reshape(2, -1)
    return np.array([np.fmax(*r_hat), _arviz().ess(scores[: len(draws)], method="identity")])


def _tails(draws: Array, level: float) -> Array:
    """Return ArviZ's tail ESS, and its Monte Carlo errors of an interval's ends."""
    ordered = np.sort(draws.reshape(len(draws), -1))
    size = ordered.shape[1]
    probs = np.array([0.05, 0.95, (1 - level) / 2, (1 + level) / 2])
    below = draws <= ordered[:, (probs * (size - 1)).astype(int)].T[..., None, None]
    ess = _arviz().ess(below, method="mean")
    # A quantile's rank is uncertain as a binomial share is (Vehtari and others 2021).
    counts = ess[2:] * probs[2:, None]
    shares = special.betaincinv(counts + 1, ess[2:] - counts + 1, special.ndtr([[[-1]], [[1]]]))
    ranks = np.array([np.floor(shares[0] * size - 1), np.ceil(shares[1] * size - 1)])
    low, high = ordered[np.arange(len(draws)), ranks.clip(0, size - 1).astype(int)]
    return np.array([ess[:2].min(0), *(high - low) / 2])


def concerns(sample: Sample, watched: Values, remedy: str = COMPARE) -> list[str]:
    """Say in words what is wrong with a sample, if anything. ``remedy`` is for divergences."""
    found = []
    if broken := [name for name, v in watched.items() if not np.isfinite(v).all()]:
        return [f"Some draws of {', '.join(broken)} are not finite numbers."]
    if sample.poor:
        found.append(
            "The direct sampler's proposal fits this posterior poorly (Pareto k "
            f"{sample.pareto_k:.2f}, {sample.acceptance:.0%} accepted). Use sampler='nuts'."
        )
    if sample.acceptance > 0.7:
        return found  # Draws this close to independent cannot fail the checks below.
    names = list(watched)
    draws = np.array(list(watched.values()))
    total = draws[0].size
    r_hat, ess = _by_row(_mixing, draws, 2)
    r_hat = np.nan_to_num(r_hat, nan=1.0)
    ess = np.nan_to_num(ess, nan=np.inf)
    # In short chains R-hat exceeds its usual limit by chance alone.
    if r_hat.max() > max(MOST_R_HAT, 1 + 80 / total):
        found.append(
            f"The chains disagree about {names[r_hat.argmax()]} (R-hat {r_hat.max():.3f}). "
            "Take more draws, and look for separate modes with az.plot_trace_dist."
        )
    if ess.min() < min(400, LEAST_ESS_SHARE * total):
        found.append(
            f"The draws of {names[ess.argmin()]} are worth only {ess.min():.0f} independent ones, "
            "so its interval is imprecise. Take more draws."
        )
    diverging = np.mean(sample.stats.get("diverging", 0))
    if diverging > MOST_DIVERGING_SHARE:
        found.append(
            f"{diverging:.1%} of NUTS's steps diverged, so it may have missed part of the "
            f"posterior. Narrow the priors, or {remedy}."
        )
    return found


def diagnostic_table(watched: Values, prior: Values, divergences: int, level: float) -> Table:
    """Tabulate convergence, and how far the data moved each sensitivity parameter."""
    draws = np.array(list(watched.values()))
    found = [*_by_row(_mixing, draws, 2), *_by_row(partial(_tails, level=level), draws, 3)]
    names = ["r_hat", "ess_bulk", "ess_tail", "mcse_lower", "mcse_upper"]
    columns = dict(zip(names, found, strict=True)) | {"divergences": divergences}
    moved = np.full((2, len(watched)), np.nan)
    for i, (name, v) in enumerate(watched.items()):
        if name in prior:
            moved[:, i] = np.array([v.mean() - prior[name].mean(), v.std()]) / prior[name].std()
    columns |= {"prior_shift": moved[0], "prior_sd_ratio": moved[1]}
    return Table(columns, index=pd.Index(list(watched), name="name"))
