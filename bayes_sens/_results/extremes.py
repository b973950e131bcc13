"""How far any prior on the sensitivity parameters could move each posterior draw."""

import numpy as np
import xarray as xr

from bayes_sens._core.arrays import Array
from bayes_sens._inference.bounds import region_over
from bayes_sens._inference.direct import draw_identified
from bayes_sens._inference.robust_posterior import extremes_by_draw
from bayes_sens._results.posterior import Posterior

ANCHORS = 40  # Posterior draws of the sensitivity parameters at which the model is refitted.


def prior_free_extremes(posterior: Posterior) -> xr.Dataset:
    """Return draws of the two ends of the interval of ignorance."""
    family = posterior.family
    values = posterior.identified
    if _tilted(posterior):
        count = len(posterior.estimands)
        values = draw_identified(family, posterior.priors, count, posterior.rng("extremes"))
    ends = extremes_by_draw(region_over(family, {}, 0.95, "auto"), values)
    return xr.Dataset({"ends": (("end", "sample", "estimand"), ends)})


def extreme_draws(posterior: Posterior) -> Array:
    """Return the estimands under the most extreme priors: (prior, draw, estimand)."""
    if posterior.family.informed:
        return _moved_to_the_ends(posterior)
    ends = posterior.finding(prior_free_extremes)["ends"].values
    if not _tilted(posterior):
        return ends
    # A prior may tilt the identified variables as this one does, or not at all.
    region = region_over(posterior.family, {}, 0.95, "auto")
    return np.concatenate([ends, extremes_by_draw(region, posterior.identified)])


def _tilted(posterior: Posterior) -> bool:
    """Say whether some identified values were rejected for ruling out a draw from the prior."""
    sample = posterior.sample
    return posterior.family.restricted and (sample.sampler != "direct" or sample.allowed_mass < 1)


def _moved_to_the_ends(posterior: Posterior) -> Array:
    """Approximate each draw's extremes, where the likelihood depends on the parameters η.

    Given η, an estimand is taken to be estimate(η) + width(η) ε, where width is that of the
    confidence interval and ε has one distribution, read off the draws. The extremes are over the
    values of η at the ends of the bounds, and some at which the posterior lies.
    """
    family = posterior.family
    region = region_over(family, {}, 0.95, "auto")
    rows = np.linspace(0, len(posterior.estimands) - 1, ANCHORS).astype(int)
    drawn = family.nulls(ANCHORS) | {k: posterior.values[k][rows] for k in posterior.priors.stated}
    at_ends = region.box.at(region.attained)
    point = family.point({name: np.append(v, at_ends[name]) for name, v in drawn.items()})
    lower, upper = family.limits(point, 0.95, "auto")
    width = np.where(np.isfinite(upper - lower), upper - lower, np.nan)
    terms = _terms(posterior)
    own_estimate = _interpolated(terms, rows, point.estimate)
    errors = (posterior.estimands - own_estimate) / _interpolated(terms, rows, width)
    ends = np.full((2, *errors.shape), np.nan)
    for centre, scale in zip(point.estimate, width, strict=True):
        moved = centre + scale * errors
        ends = np.array([np.fmin(ends[0], moved), np.fmax(ends[1], moved)])
    return np.where(np.isinf(region.ignorance[:, None]), region.ignorance[:, None], ends)


def _terms(posterior: Posterior) -> Array:
    """Return polynomials in the ranks of each parameter's draws, the lowest degrees first."""
    count = len(posterior.estimands)
    ranks = [posterior.values[name].argsort().argsort() for name in posterior.priors.varying]
    scores = [2 * (rank + 0.5) / count - 1 for rank in ranks]
    columns = [np.ones(count), *(score**degree for degree in (1, 2, 3) for score in scores)]
    return np.column_stack(columns[: ANCHORS // 2])


def _interpolated(terms: Array, rows: Array, values: Array) -> Array:
    """Extend to every draw some values whose first entries are those of the draws in ``rows``."""
    known = np.flatnonzero(np.isfinite(values[: len(rows)]).all(1))
    fitted = terms @ np.linalg.lstsq(terms[rows[known]], values[known])[0]
    return fitted.clip(np.fmin.reduce(values), np.fmax.reduce(values))
