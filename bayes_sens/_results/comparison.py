"""Several priors on one problem, side by side."""

from collections.abc import Mapping

import numpy as np

from bayes_sens._errors import InputError
from bayes_sens._results.fit import Fit
from bayes_sens._results.table import Table, ordered_index

OF_THE_PRIOR = ("posterior", "ignorance_over_prior", "uncertainty_over_prior")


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
    if not (isinstance(fits, Mapping) and fits and all(isinstance(f, Fit) for f in fits.values())):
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
            if method not in OF_THE_PRIOR:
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
    return combined


def _same_problem(one: Fit, other: Fit, table: Table, other_table: Table) -> bool:
    def names(fit: Fit) -> tuple:
        return fit._outline.title, list(fit._outline.estimands), list(fit._outline.parameters)

    def agree(method: str) -> bool:
        first, second = (t.xs(method, level="method").to_numpy() for t in (table, other_table))
        return np.allclose(first, second, rtol=1e-4, atol=0, equal_nan=True)

    return names(one) == names(other) and agree("ignorable") and agree("uncertainty")
