"""Several priors on one problem, side by side."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError
from bayes_sens._results.reader import is_fit
from bayes_sens._results.table import Table, ordered_index

if TYPE_CHECKING:
    from bayes_sens._api.fit import Fit

OF_THE_PRIOR = ("posterior", "ignorance_over_prior", "uncertainty_over_prior")
# A fit's bounds cover its own prior, so shared ones must cover them all.
OVER_EVERY_PRIOR = ("ignorance", "uncertainty", "uncertainty_pointwise")


def compare(fits: Mapping[str, Fit], level: float = 0.95, *, interval: str = "auto") -> Table:
    """Set the posteriors under several priors beside the bounds that they share.

    Parameters
    ----------
    fits : mapping
        Fits of one problem, by label. They may be loaded from files.
    level : float
        The level of every interval.
    interval : {"auto", "wald"}
        The kind of confidence limits.

    Returns
    -------
    pandas.DataFrame
        As `Fit.compare`, with the methods that depend on the prior once for each fit:
        ``posterior[label]`` and so on. `bayes_sens.plot.compare` draws it.
    """
    if not (isinstance(fits, Mapping) and fits and all(is_fit(f) for f in fits.values())):
        raise InputError('Give fits by label, as in {"sceptic": fit1, "optimist": fit2}.')
    tables = {label: fit.compare(level, interval=interval) for label, fit in fits.items()}
    first, *others = tables
    for label in others:
        if not _same_problem(fits[first], fits[label], tables[first], tables[label]):
            raise InputError(
                f"{first!r} and {label!r} are fits of different problems, so they share no "
                "bounds. Fit one problem under each prior."
            )
    rows = {}
    for estimand in fits[first]._outline.estimands:
        for method, row in tables[first].loc[estimand].iterrows():
            if method in OVER_EVERY_PRIOR:
                alike = [table.loc[estimand, method] for table in tables.values()]
                ends = np.array(alike)[:, 1:]
                rows[estimand, method] = [np.nan, ends[:, 0].min(), ends[:, 1].max()]
            elif method not in OF_THE_PRIOR:
                rows[estimand, method] = row
        for method in OF_THE_PRIOR:
            for label, table in tables.items():
                if (estimand, method) in table.index:
                    rows[estimand, f"{method}[{label}]"] = table.loc[estimand, method]
    shared = set.intersection(*(set(table.attrs["notes"]) for table in tables.values()))
    notes = [
        note if note in shared else f"{label}: {note}"
        for label, table in tables.items()
        for note in table.attrs["notes"]
    ]
    index = ordered_index(list(rows), ["estimand", "method"])
    combined = Table(np.array(list(rows.values())), index=index, columns=tables[first].columns)
    combined.annotated(fits[first]._outline.estimands, notes).attrs["level"] = level
    medians = (name for table in tables.values() for name in table.attrs["medians"])
    combined.attrs["medians"] = list(dict.fromkeys(medians))
    return combined


def _same_problem(one: Fit, other: Fit, table: Table, other_table: Table) -> bool:
    def names(fit: Fit) -> tuple:
        return fit._outline.title, list(fit._outline.estimands), list(fit._outline.parameters)

    def prior_free(own: Table) -> Array:
        uncertainty = own.xs("uncertainty", level="method")[["lower", "upper"]]
        uncertainty = own.attrs.get("prior_free_uncertainty", uncertainty)
        return np.column_stack([own.xs("ignorable", level="method"), uncertainty])

    return names(one) == names(other) and np.allclose(
        prior_free(table), prior_free(other_table), rtol=1e-4, atol=0, equal_nan=True
    )
