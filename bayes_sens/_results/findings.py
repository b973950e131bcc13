"""The results that need the live problem. A fit computes each once, and a saved fit keeps them."""

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

from bayes_sens._engine.arguments import check_interval
from bayes_sens._engine.bounds import extremes_by_draw, robust_interval
from bayes_sens._engine.direct import draw_identified
from bayes_sens._engine.search import Spans
from bayes_sens._results.diagnostics import diagnostic_table
from bayes_sens._results.posterior import Posterior
from bayes_sens._results.table import Row, Table, method_table
from bayes_sens._results.variance import explained_variance, split_variance


def _tails(level: float) -> np.ndarray:
    return np.array([1 - level, 1 + level]) / 2


def prior_spans(posterior: Posterior, level: float) -> Spans | None:
    """Return each prior's central interval within the allowable range; None if one lies outside."""
    spans = {}
    for name, (low, high) in posterior.priors.quantiles(_tails(level)).items():
        allowed = posterior.problem.parameters[name].range
        spans[name] = (float(max(low, allowed[0])), float(min(high, allowed[1])))
    return spans if all(low <= high for low, high in spans.values()) else None


def extremes(posterior: Posterior) -> xr.Dataset:
    """Return draws of the two ends of the interval of ignorance."""
    problem = posterior.problem
    region = problem._region({}, 0.95, "auto")
    count = len(posterior.estimands)
    if problem._informed:
        # No draw has an interval of its own; each end is normal about its estimate.
        scores = special.ndtri((np.arange(count) + 0.5) / count)[:, None]
        ends = region.ignorance[:, None] + np.nan_to_num(region.se, posinf=0)[:, None] * scores
    elif problem._restricted:
        # Here the prior on the sensitivity parameters has also tilted the other draws.
        values = draw_identified(problem, posterior.priors, count, posterior.rng("extremes"))
        ends = extremes_by_draw(region, values)
    else:
        ends = extremes_by_draw(region, posterior.identified)
    coords = {"end": ["least", "greatest"], "estimand": list(problem.estimands)}
    return xr.Dataset({"ends": (("end", "sample", "estimand"), ends)}, coords)


def compare(posterior: Posterior, level: float, interval: str) -> Table:
    """Set the posterior beside the bounds."""
    problem = posterior.problem
    bounds = problem.bounds(level=level, interval=interval)
    names, notes = list(problem.estimands), list(bounds.attrs["notes"])
    rows = {}
    for method, part in bounds.groupby(level="method", sort=False):
        part = part.droplevel("method")
        numbers = part.reindex(names).to_numpy().T
        rows[str(method)] = Row(numbers[1:], numbers[0], np.isin(names, list(part.index)))
    order = {method: i for i, method in enumerate(bounds.index.levels[1])}  # pyright: ignore
    rows = dict(sorted(rows.items(), key=lambda item: order[item[0]]))
    draws = posterior.estimands
    rows["posterior"] = Row(np.quantile(draws, _tails(level), axis=0), draws.mean(0))
    if (spans := prior_spans(posterior, level)) is None:
        notes.append("A prior's central interval lies outside the range that the data allow.")
    else:
        region = problem._region(spans, level, interval)
        rows["ignorance_over_prior"] = Row(region.ignorance)
        rows["uncertainty_over_prior"] = Row(region.uncertainty)
    if not problem._informed:
        robust = robust_interval(posterior.finding(extremes)["ends"].values, level)
        rows["robust_posterior"] = Row(robust, shown=np.isfinite(robust).any(0))
    if posterior.sample.allowed_mass < 0.995:
        notes.append(f"The data rule out {1 - posterior.sample.allowed_mass:.0%} of the prior.")
    return method_table(names, rows).annotated(problem.estimands, notes)


def ignorance(posterior: Posterior, level: float) -> Table:
    """Split each estimand's posterior variance."""
    check_interval(level, "auto")
    problem, varying = posterior.problem, posterior.priors.varying
    within, between = split_variance(posterior)
    total = np.where(within + between > 0, within + between, 1.0)
    low, high = problem._region({}, level, "auto").ignorance
    lower, upper = np.quantile(posterior.estimands, _tails(level), axis=0)
    overlap = np.maximum(np.minimum(upper, high) - np.maximum(lower, low), 0)
    wide = high - low > 1e-6 * (upper - lower)
    covered = np.where(
        wide, overlap / np.where(wide, high - low, 1), (lower <= low) & (low <= upper)
    )
    columns = {
        "imprecision_sd": np.sqrt(within),
        "ignorance_sd": np.sqrt(between),
        "ignorance_share": between / total,
        "ignorance_covered": covered,
    }
    sources: dict[str, list[str]] = {}
    for name, parameter in problem.parameters.items():
        sources.setdefault(parameter.source, []).extend([name] * (name in varying))
    if len(sources) > 1:
        for source, names in sources.items():
            explained = explained_variance(posterior, names) if names else 0
            columns[f"share_{source}"] = explained / total
    return Table(columns, index=pd.Index(list(problem.estimands), name="estimand"))


def diagnose(posterior: Posterior, level: float) -> Table:
    """Tabulate the diagnostics, with the sampler's own record in ``attrs``."""
    check_interval(level, "auto")
    sample, priors = posterior.sample, posterior.priors
    prior = priors.draw(priors.parameters, posterior.rng("diagnose"), 20_000)
    divergences = int(np.sum(sample.stats.get("diverging", 0)))
    table = diagnostic_table(posterior.watched, prior, divergences, level)
    table["prior_mass_lost"] = [
        priors.entries[name].prior.lost_mass if name in prior else np.nan for name in table.index
    ]
    limited = posterior.problem._allowed(posterior.problem._fitted)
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
    return posterior.problem._figure_data()
