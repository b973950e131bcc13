"""The results that need the live problem. A fit computes each once, and a saved fit keeps them."""

from collections.abc import Iterable
from itertools import compress

import numpy as np
import pandas as pd
import xarray as xr

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import listing
from bayes_sens._inference.arguments import check_interval
from bayes_sens._inference.bounds import Region, region_over
from bayes_sens._inference.robust_posterior import robust_interval
from bayes_sens._numerics.search import Spans
from bayes_sens._results.bounds_table import bounds_table
from bayes_sens._results.centres import centres
from bayes_sens._results.diagnostics import diagnostic_table
from bayes_sens._results.extremes import extreme_draws, prior_free_extremes
from bayes_sens._results.posterior import Posterior
from bayes_sens._results.table import Row, Table, method_table
from bayes_sens._results.variance import explained_variance, split_variance


def _tails(level: float) -> np.ndarray:
    return np.array([1 - level, 1 + level]) / 2


def prior_spans(posterior: Posterior, level: float) -> Spans | None:
    """Return each prior's central interval within the allowable range; None if one lies outside."""
    spans = {}
    for name, (low, high) in posterior.priors.quantiles(_tails(level)).items():
        allowed = posterior.family.parameters[name].range
        spans[name] = (float(max(low, allowed[0])), float(min(high, allowed[1])))
    return spans if all(low <= high for low, high in spans.values()) else None


def extremes(posterior: Posterior) -> xr.Dataset:
    """Return the estimands' draws under the most extreme priors, along the dimension ``end``."""
    coords = {"estimand": list(posterior.family.estimands)}
    return xr.Dataset({"ends": (("end", "sample", "estimand"), extreme_draws(posterior))}, coords)


def _regions(posterior: Posterior, level: float, interval: str) -> list[Region]:
    """Return the parts of the set that a fit's bounds cover.

    Without ranges the bounds cover every allowable value, unless the likelihood confines them or
    estimates a parameter. A prior can then reach beyond them, so its central box is a second part.
    """
    family = posterior.family
    spans = prior_spans(posterior, level) if family.informed else None
    return [region_over(family, part, level, interval) for part in ([{}, spans] if spans else [{}])]


def _hull(ends: Iterable[Array]) -> Array:
    """Return the ends (2, estimand) over a union of sets, from those over each."""
    least, greatest = np.swapaxes(list(ends), 0, 1)
    return np.array([np.fmin.reduce(least), np.fmax.reduce(greatest)])


def compare(posterior: Posterior, level: float, interval: str) -> Table:
    """Set the posterior beside the bounds."""
    family = posterior.family
    bounds = bounds_table(family, {}, level, interval)
    names = list(family.estimands)
    notes = list(bounds.attrs["notes"])
    rows = {}
    for method, part in bounds.groupby(level="method", sort=False):
        part = part.droplevel("method")
        numbers = part.reindex(names).to_numpy().T
        rows[str(method)] = Row(numbers[1:], numbers[0], np.isin(names, list(part.index)))
    order = {method: i for i, method in enumerate(bounds.index.levels[1])}  # pyright: ignore
    rows = dict(sorted(rows.items(), key=lambda item: order[item[0]]))
    regions = _regions(posterior, level, interval)
    if len(regions) > 1:
        rows["ignorance"] = Row(_hull(region.ignorance for region in regions))
        rows["uncertainty"] = Row(_hull(region.uncertainty for region in regions))
        rows["uncertainty_pointwise"] = Row(_hull(region.pointwise for region in regions))
        joined = [rows["ignorance"].limits, rows["uncertainty"].limits]
        alone = [regions[0].ignorance, regions[0].uncertainty]
        if not np.allclose(joined, alone, rtol=1e-3, atol=0):
            notes.append("These bounds go beyond bounds(), to cover the priors' central intervals.")
    draws = posterior.estimands
    centre, heavy = centres(draws, family.estimands.values())
    rows["posterior"] = Row(np.quantile(draws, _tails(level), axis=0), centre)
    if medians := list(compress(names, heavy)):
        notes.append(
            f"For {listing(medians)} the posterior estimate is the median: the tails are too heavy "
            "for a mean."
        )
    if (spans := prior_spans(posterior, level)) is None:
        notes.append("A prior's central interval lies outside the range that the data allow.")
    else:
        region = region_over(family, spans, level, interval)
        rows["ignorance_over_prior"] = Row(region.ignorance)
        rows["uncertainty_over_prior"] = Row(region.uncertainty)
    if not family.informed:
        robust = robust_interval(posterior.finding(prior_free_extremes)["ends"].values, level)
        rows["robust_posterior"] = Row(robust, shown=np.isfinite(robust).any(0))
    if posterior.sample.allowed_mass < 0.995:
        notes.append(f"The data rule out {1 - posterior.sample.allowed_mass:.0%} of the prior.")
    table = method_table(names, rows).annotated(family.estimands, notes)
    table.attrs["medians"] = medians
    if len(regions) > 1:
        table.attrs["prior_free_uncertainty"] = regions[0].uncertainty.T.tolist()
    return table


def ignorance(posterior: Posterior, level: float) -> Table:
    """Split each estimand's posterior variance."""
    check_interval(level, "auto")
    family = posterior.family
    varying = posterior.priors.varying
    within, between = split_variance(posterior)
    total = np.where(within + between > 0, within + between, 1.0)
    low, high = _hull(region.ignorance for region in _regions(posterior, level, "auto"))
    lower, upper = np.quantile(posterior.estimands, _tails(level), axis=0)
    overlap = np.maximum(np.minimum(upper, high) - np.maximum(lower, low), 0)
    width = np.subtract(high, low, out=np.zeros_like(low), where=high > low)
    wide = width > 1e-6 * (upper - lower)
    covered = np.where(wide, overlap / np.where(wide, width, 1), (lower <= low) & (low <= upper))
    columns = {
        "imprecision_sd": np.sqrt(within),
        "ignorance_sd": np.sqrt(between),
        "ignorance_share": between / total,
        "ignorance_covered": covered,
    }
    sources: dict[str, list[str]] = {}
    for name, parameter in family.parameters.items():
        sources.setdefault(parameter.source, []).extend([name] * (name in varying))
    if len(sources) > 1:
        for source, names in sources.items():
            explained = explained_variance(posterior, names) if names else 0
            columns[f"share_{source}"] = explained / total
    return Table(columns, index=pd.Index(list(family.estimands), name="estimand"))


def diagnose(posterior: Posterior, level: float) -> Table:
    """Tabulate the diagnostics, with the sampler's own record in ``attrs``."""
    check_interval(level, "auto")
    sample = posterior.sample
    priors = posterior.priors
    prior = priors.draw(priors.parameters, posterior.rng("diagnose"), 20_000)
    divergences = int(np.sum(sample.stats.get("diverging", 0)))
    table = diagnostic_table(posterior.watched, prior, divergences, level)
    table["prior_mass_lost"] = [
        priors.entries[name].prior.lost_mass if name in prior else np.nan for name in table.index
    ]
    limited = posterior.family.allowed(posterior.family.fitted)
    table["prior_mass_allowed"] = [
        (sample.allowed_mass if name in limited else 1.0) if name in prior else np.nan
        for name in table.index
    ]
    table.attrs = {
        "sampler": sample.sampler,
        "acceptance": sample.acceptance,
        "pareto_k": sample.pareto_k,
        "notes": posterior.concerns or [f"Sampler: {sample.sampler}. Every check passed."],
    }
    return table


def figure_data(posterior: Posterior) -> xr.Dataset | None:
    """Return the numbers behind the family's own plots."""
    return posterior.family.figure_data()
