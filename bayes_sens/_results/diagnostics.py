"""Checks on posterior draws."""

from typing import Any

import numpy as np
import pandas as pd

from bayes_sens._engine.arrays import Array, Values
from bayes_sens._engine.direct import Sample
from bayes_sens._results.table import Table

MOST_R_HAT, LEAST_ESS_SHARE, MOST_DIVERGING_SHARE = 1.01, 0.1, 0.002


def _statistic(name: str, draws: Array, **options: Any) -> Array:
    """Apply one of ArviZ's statistics to each row that varies; NaN for a constant one."""
    from arviz_stats.base.array import array_stats

    result = np.full(len(draws), np.nan)
    varies = np.ptp(draws, axis=(1, 2)) > 1e-13 * np.abs(draws).max(axis=(1, 2))
    if name == "rhat" and draws.shape[1] == 1:
        half = draws.shape[2] // 2
        draws = draws[:, 0, : 2 * half].reshape(len(draws), 2, half)
    if varies.any():
        with np.errstate(all="ignore"):
            result[varies] = getattr(array_stats, name)(draws[varies], **options)
    return result


def concerns(sample: Sample, watched: Values) -> list[str]:
    """Say in words what is wrong with a sample, if anything."""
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
    names, draws = list(watched), np.array(list(watched.values()))
    total = draws[0].size
    ess = np.nan_to_num(_statistic("ess", draws), nan=np.inf)
    r_hat = np.nan_to_num(_statistic("rhat", draws), nan=1.0)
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
            "posterior. Narrow the priors, or compare with sampler='direct'."
        )
    return found


def diagnostic_table(watched: Values, prior: Values, divergences: int, level: float) -> Table:
    """Tabulate convergence, and how far the data moved each sensitivity parameter."""
    draws, tail = np.array(list(watched.values())), (1 - level) / 2
    columns = {
        "r_hat": _statistic("rhat", draws),
        "ess_bulk": _statistic("ess", draws),
        "ess_tail": _statistic("ess", draws, method="tail", prob=(0.05, 0.95)),
        "mcse_lower": _statistic("mcse", draws, method="quantile", prob=tail),
        "mcse_upper": _statistic("mcse", draws, method="quantile", prob=1 - tail),
        "divergences": divergences,
    }
    moved = np.full((2, len(watched)), np.nan)
    for i, (name, v) in enumerate(watched.items()):
        if name in prior:
            moved[:, i] = np.array([v.mean() - prior[name].mean(), v.std()]) / prior[name].std()
    columns |= {"prior_shift": moved[0], "prior_sd_ratio": moved[1]}
    return Table(columns, index=pd.Index(list(watched), name="name"))
