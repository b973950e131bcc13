"""Any incomplete table: reading it, and the calls for users. The model is in ``tilted.py``."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError, listing
from bayes_sens._families.tables.arms import arm_summaries, check_arms, read_by
from bayes_sens._families.tables.calls import ModelledTableProblem, TableProblem
from bayes_sens._families.tables.counts import Counts, read_counts
from bayes_sens._families.tables.estimands import Summary, read_estimands
from bayes_sens._families.tables.identified import OwnAnswerModel
from bayes_sens._families.tables.tilted import TiltedModel
from bayes_sens._results.table import Table


class IncompleteTable(TableProblem):
    """A contingency table in which some people withheld some answers.

    Each sensitivity parameter is the log odds ratio of an answer among those who withheld it,
    against missing at random. It is ``delta_<variable>`` for a binary or ordered variable, and
    otherwise ``delta_<variable>_<level>`` for each level after the first. With ``by``, each arm has
    its own, whose name ends in ``_<arm>``.

    Parameters
    ----------
    data : pandas or polars DataFrame
        One row per person, or per combination of answers if ``counts`` is given.
    variables : mapping
        Each column's levels, in order. A blank is a missing answer.
    estimands : mapping, optional
        From a name to conditions, such as ``{"vote": "yes"}`` or ``{"vote": ["yes", "maybe"]}``,
        whose probability is wanted; or to a function of the complete table of probabilities,
        whose axes follow ``variables``. A function called ``..._ratio`` is a ratio, with null 1.
        With ``by``, the default is ``risk[arm]``, ``risk_difference``, ``risk_ratio`` and
        ``odds_ratio``, for the second of the last variable's two levels.
    counts : str, optional
        The column of frequencies.
    missing : iterable
        Further values that mean no answer, such as ``"Don't know"`` or ``-9``.
    ordered : iterable of str
        Variables that take one parameter: the log odds ratio for each step up their levels.
    by : mapping, optional
        A fully observed column and its levels in order, each of which gets its own deltas. Unless
        it is listed in ``variables``, it is the table's first axis.

    Examples
    --------
    >>> import pandas as pd
    >>> import bayes_sens as bs
    >>> trial = pd.DataFrame({"arm": list("aaabbb"), "cured": ["no", "yes", None] * 2})
    >>> trial["n"] = [30, 10, 10, 20, 20, 10]
    >>> arms = {"arm": ["a", "b"]}
    >>> problem = bs.IncompleteTable(trial, {"cured": ["no", "yes"]}, counts="n", by=arms)
    >>> round(float(problem.estimate({"delta_cured_b": -1}).loc["risk_ratio", "estimate"]), 2)
    1.82
    """

    _family: TiltedModel  # pyright: ignore[reportIncompatibleVariableOverride]

    def __init__(
        self,
        data: Any,
        variables: Mapping[Any, Sequence],
        estimands: Mapping[str, Mapping | Callable] | None = None,
        counts: Any = None,
        missing: Iterable[Any] = (),
        ordered: Iterable[Any] = (),
        *,
        by: Mapping[Any, Sequence] | None = None,
    ) -> None:
        column, levels = read_by(by, variables)
        table = read_counts(data, levels, counts, missing)
        if column is not None:
            check_arms(table, column)
        ordered = [ordered] if isinstance(ordered, str) else list(ordered)
        if unknown := [name for name in ordered if name not in levels]:
            raise InputError(
                f"ordered has {listing(unknown)}, not among the variables {listing(levels)}."
            )
        if estimands is None:
            summaries = arm_summaries(table, column)
        else:
            summaries = read_estimands(estimands, levels)
        super().__init__(TiltedModel(table, summaries, ordered, column))

    def own_answer_model(self) -> ModelledTableProblem:
        """Return the identified model in which withholding an answer depends on that answer.

        This is the non-ignorable model of Rubin, Stern and Vehovar (1995). The answers are
        saturated, and the indicators of nonresponse are associated in pairs.

        Returns
        -------
        Problem
            A problem with no sensitivity parameters.
        """
        return ModelledTableProblem(OwnAnswerModel(self._family.table, self._family.summaries))

    def simple_estimates(self) -> Table:
        """Tabulate the estimates that each rest on one assumption (the paper's Table 2).

        Returns
        -------
        pandas.DataFrame
            A column per estimand, and the rows ``least`` and ``greatest`` (the pessimistic and
            optimistic bounds), ``complete_cases``, ``available_cases`` (those who answered every
            variable that an estimand uses), ``mar_used_variables`` (missing at random on those
            variables alone, if there are others), ``mar`` and ``own_answer``.
        """
        table = self._family.table
        summaries = self._family.summaries
        used = [v for v in table.levels if any(v in s.variables for s in summaries.values())]
        least, greatest = self._family.worst_case()
        rows = {"least": least, "greatest": greatest}
        rows["complete_cases"] = rows["available_cases"] = _complete_cases(table, summaries)
        if len(used) < len(table.levels):
            margin = table.margin(used)
            reduced = {name: summary.on(margin.levels) for name, summary in summaries.items()}
            rows["available_cases"] = _complete_cases(margin, reduced)
            rows["mar_used_variables"] = TiltedModel(margin, reduced).usual.estimate[0]
        rows["mar"] = self.estimate()["estimate"].to_numpy()
        if OwnAnswerModel.suits(table):
            rows["own_answer"] = OwnAnswerModel(table, summaries).usual.estimate[0]
        index = pd.Index(list(rows), name="method")
        return Table(list(rows.values()), index=index, columns=list(summaries))


def _complete_cases(table: Counts, summaries: dict[str, Summary]) -> Array:
    if not table.has_complete_cases:
        return np.full(len(summaries), np.nan)
    shares = table.complete_counts[None] / table.complete_counts.sum()
    return np.concatenate([summary.limit(shares)[0] for summary in summaries.values()])
