"""A survey's design, and the other arguments that say how the rows were sampled."""

from dataclasses import dataclass

import numpy as np

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError, check_choice, listing
from bayes_sens._data.frames import Frame
from bayes_sens._data.grouping import distinct_levels, read_clusters, read_weights
from bayes_sens._estimation.sampling import Sampling, Survey


@dataclass(frozen=True)
class SurveyDesign:
    """The columns that describe a sampling design, as in R's ``svydesign``.

    Estimates are weighted, and standard errors come from linearisation, as in ``svyglm``.

    Parameters
    ----------
    weights : str, optional
        Sampling weights, or inverse-probability weights. Their scale does not matter. To analyse a
        subpopulation, keep every row and give the others a weight of zero.
    strata : str, optional
        The strata.
    cluster : str, optional
        The primary sampling units. Their labels may repeat between strata.
    fpc : str, optional
        The number of such units in each stratum's population, or the share that was sampled.
        Without ``weights``, it also gives those.

    Examples
    --------
    >>> import bayes_sens as bs
    >>> bs.SurveyDesign(weights="weight", strata="stratum", cluster="psu")
    SurveyDesign(weights='weight', strata='stratum', cluster='psu', fpc=None)
    """

    weights: str | None = None
    strata: str | None = None
    cluster: str | None = None
    fpc: str | None = None


def read_sampling(
    frame: Frame,
    weights: str | None,
    cluster: str | None,
    design: SurveyDesign | None,
    errors: str,
) -> tuple[Sampling, Array, Array | slice]:
    """Describe the rows that hold people. Also return every row's count, and which those are."""
    check_choice("errors", errors, ("robust", "classical"))
    if design is not None and not isinstance(design, SurveyDesign):
        raise InputError(f"design is {design!r}. Give bs.SurveyDesign(weights=..., strata=...).")
    if errors == "classical" and (cluster is not None or design is not None):
        raise InputError(
            'errors="classical" takes the rows as independent and equally weighted, which '
            f"{'cluster' if design is None else 'design'}= says they are not. Leave errors out."
        )
    if cluster is not None and design is not None:
        raise InputError(f"Name the clusters in the design: bs.SurveyDesign(cluster={cluster!r}).")
    counts = read_weights(frame, weights)
    kept = slice(None) if counts.all() else np.flatnonzero(counts)
    clusters = read_clusters(frame, cluster if design is None else design.cluster, counts)
    clusters = None if clusters is None else clusters[kept]
    if design is None:
        return Sampling(counts[kept], clusters, classical=errors == "classical"), counts, kept

    strata, labels = _read_strata(frame, design.strata, kept)
    if clusters is None:
        units = np.bincount(strata, counts[kept])
    else:
        pairs, clusters = np.unique(clusters * len(labels) + strata, return_inverse=True)
        units = np.bincount(pairs % len(labels))
    sampled = _read_fpc(frame, design.fpc, kept, strata, units)
    if (lonely := (units < 2) & (sampled < 1)).any():
        raise InputError(
            f"The stratum {listing(labels[k] for k in np.flatnonzero(lonely))} has one sampling "
            "unit, which can show no variance. Merge it with a similar stratum or, if the unit was "
            "certain to be chosen, say so with an fpc of 1."
        )
    if design.weights is not None:
        own = _read_survey_weights(frame, design.weights, kept)
    else:
        own = np.ones(len(strata)) if design.fpc is None else 1 / sampled[strata]
    return Sampling(counts[kept], clusters, Survey(own, strata, sampled)), counts, kept


def _read_strata(frame: Frame, column: str | None, kept: Array | slice) -> tuple[Array, list]:
    if column is None:
        return np.zeros(len(frame), dtype=int)[kept], ["of all rows"]
    name = frame.find(column, "strata")
    frame.require(~frame.column(name).blank, name, "must not be missing")
    codes, levels = distinct_levels(frame.column(name))
    present = np.bincount(codes[kept]) > 0
    return (present.cumsum() - 1)[codes[kept]], [levels[k] for k in np.flatnonzero(present)]


def _read_survey_weights(frame: Frame, column: str, kept: Array | slice) -> Array:
    name = frame.find(column, "The design's weights")
    remedy = "Someone outside the population of interest takes a weight of zero."
    weights = frame.numbers(name, allow_missing=True)
    frame.require(weights >= 0, name, "must hold a weight of zero or more in every row", remedy)
    if not weights[kept].any():
        raise InputError(f"The weights in {column!r} are all zero.")
    return weights[kept]


def _read_fpc(
    frame: Frame, column: str | None, kept: Array | slice, strata: Array, units: Array
) -> Array:
    """Return the share of each stratum that was sampled."""
    if column is None:
        return np.zeros(len(units))
    name = frame.find(column, "fpc")
    numbers = frame.numbers(name)[kept]
    stated = np.zeros(len(units))
    stated[strata] = numbers
    if not np.allclose(stated[strata], numbers, rtol=1e-6):
        raise InputError(f"The fpc column {name!r} must have one value in each stratum.")
    if ((stated > 0) & (stated <= 1)).all():
        return stated
    if (stated < units).any():
        worst = np.argmin(stated - units)
        raise InputError(
            f"The fpc column {name!r} says that a stratum has {stated[worst]:g} units, but "
            f"{units[worst]:g} were sampled. Give each stratum's number of sampling units in the "
            "population, or for every stratum the share that was sampled."
        )
    return units / stated
