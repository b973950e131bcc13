"""The report of a calibration."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayes_sens._calibration.replicate import Outcome
from bayes_sens._results.table import Table, ordered_index


@dataclass(frozen=True, repr=False)
class Calibration:
    """How often intervals held the truth in simulations. Made by `calibrate`.

    Attributes
    ----------
    coverage : pandas.DataFrame
        By ``rows``, ``truth``, ``estimand`` and ``method``: the ``coverage``, its Monte Carlo
        error ``mcse``, the median ``width``, and the ``replications`` that counted.
    ranks : pandas.DataFrame
        By ``rows`` and ``replication``: the share of the posterior below each true estimand. The
        shares are uniform if the posterior is calibrated. Empty without priors.
    truths : dict
        The true sensitivity parameters behind each label of ``truth``.
    level : float
        The nominal coverage.
    """

    coverage: Table
    ranks: pd.DataFrame
    truths: dict[str, dict[str, float]]
    level: float

    def uniformity(self) -> Table:
        """Test the ranks against the uniform distribution.

        Returns
        -------
        pandas.DataFrame
            By ``rows`` and ``estimand``: the Kolmogorov-Smirnov ``distance`` and its ``p_value``.
        """
        from scipy import stats

        tests = {
            (rows, name): tuple(stats.kstest(part[name], "uniform"))
            for rows, part in self.ranks.groupby(level="rows")
            for name in part
        }
        index = pd.MultiIndex.from_tuples(list(tests), names=["rows", "estimand"])
        return Table(list(tests.values()), index=index, columns=["distance", "p_value"])

    def _tables(self) -> list[Table]:
        return [self.coverage, *([] if self.ranks.empty else [self.uniformity()])]

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self._tables()))

    def _repr_html_(self) -> str:
        return "".join(table._repr_html_() for table in self._tables())


def summarise(
    results: dict[tuple[int, str], list[Outcome | str]],
    estimands: list[str],
    truths: dict[str, dict[str, float]],
    level: float,
) -> Calibration:
    """Turn the replications at each size and truth into coverages and ranks."""
    coverage = {}
    ranks = {}
    notes = []
    for (rows, label), outcomes in results.items():
        done = [outcome for outcome in outcomes if isinstance(outcome, Outcome)]
        where = f"With {rows} rows and the truth '{label}'"
        if refusals := Counter(outcome for outcome in outcomes if isinstance(outcome, str)):
            example = refusals.most_common(1)[0][0]
            notes.append(f"{where}, {refusals.total()} data sets were refused, as in: {example}")
        if warned := sum(outcome.warned for outcome in done):
            notes.append(f"{where}, {warned} fits failed a diagnostic. They are counted.")
        if not done:
            continue
        truth = np.array([outcome.truth for outcome in done])
        for i, estimand in enumerate(estimands):
            for method in done[0].intervals:
                lower, upper = np.transpose([outcome.intervals[method][:, i] for outcome in done])
                if np.isinf(lower).all() and np.isinf(upper).all():
                    continue
                share = ((lower <= truth[:, i]) & (truth[:, i] <= upper)).mean()
                error = np.sqrt(share * (1 - share) / len(done))
                width = np.median(np.nan_to_num(upper - lower, posinf=np.inf))
                coverage[rows, label, estimand, method] = (share, error, width, len(done))
        ranks |= {(rows, k): o.ranks for k, o in enumerate(done) if o.ranks is not None}
    names = ["rows", "truth", "estimand", "method"]
    table = Table(
        list(coverage.values()),
        index=ordered_index(list(coverage), names) if coverage else None,
        columns=["coverage", "mcse", "width", "replications"],
    )
    index = pd.MultiIndex.from_tuples(list(ranks), names=["rows", "replication"])
    rank_table = pd.DataFrame(list(ranks.values()), index=index, columns=estimands)
    return Calibration(table.annotated({}, notes), rank_table, truths, level)
