"""Two binary questions: reading them, and the calls for users. The model is in ``brd_model.py``."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from bayes_sens._core.errors import InputError, check_choice, listing
from bayes_sens._families.tables.brd_model import AXES, CROSS, OWN, TERMS, BRDModel
from bayes_sens._families.tables.calls import ModelledTableProblem
from bayes_sens._families.tables.counts import Counts, read_counts
from bayes_sens._families.tables.estimands import read_estimands
from bayes_sens._results.table import Table

PAPER_PARTITION = {10: ("beta_k",), 11: ("alpha_k",), 12: ("alpha_k", "beta_k")}


class BRDTable(ModelledTableProblem):
    """Two binary questions under a model of Molenberghs, Kenward and Goetghebeur (2001).

    ``alpha`` governs nonresponse on the first variable and ``beta`` on the second. The suffix
    ``_j`` marks dependence on the first variable's answer and ``_k`` on the second's. Each is the
    log odds ratio of nonresponse for the second level against the first.

    Parameters
    ----------
    data, variables, estimands, counts, missing
        As for `IncompleteTable`, with two variables of two levels.
    model : int
        1 to 9 are identified. 10 and 11 have one sensitivity parameter, and 12 has two.
    sensitivity : sequence of str, optional
        The sensitivity parameters, if not the paper's: ``beta_k`` (model 10), ``alpha_k`` (11) or
        both (12). ``alpha_j`` can replace ``alpha_k``, and ``beta_j`` can replace ``beta_k``.
    """

    def __init__(
        self,
        data: Any,
        variables: Mapping[Any, Sequence],
        estimands: Mapping[str, Any],
        counts: Any = None,
        missing: Iterable[Any] = (),
        *,
        model: int = 12,
        sensitivity: Sequence[str] | None = None,
    ) -> None:
        check_choice("model", model, TERMS)
        table = data if isinstance(data, Counts) else read_counts(data, variables, counts, missing)
        if table.shape != (2, 2):
            raise InputError(
                f"BRDTable needs two variables of two levels, not {listing(table.shape)} levels. "
                "Use IncompleteTable."
            )
        if not table.has_complete_cases:
            raise InputError(
                "Nobody answered both questions, as BRDTable needs. Use IncompleteTable."
            )
        summaries = read_estimands(estimands, table.levels)
        super().__init__(
            BRDModel(table, summaries, int(model), _partition(int(model), sensitivity))
        )

    def with_model(self, model: int, sensitivity: Sequence[str] | None = None) -> BRDTable:
        """Return the same data and estimands under another model."""
        table = self._family.table
        return BRDTable(
            table, table.levels, self._family.summaries, model=model, sensitivity=sensitivity
        )

    def identified_models(self, *, level: float = 0.95, interval: str = "auto") -> Table:
        """Fit models 1 to 9 (the paper's Table 3).

        Parameters
        ----------
        level, interval
            The confidence level, and ``"auto"`` or ``"wald"``.

        Returns
        -------
        pandas.DataFrame
            A row per model: its terms, its `fit_statistics`, and each estimand with its limits.
        """
        rows = {}
        for model in range(1, 10):
            problem = self.with_model(model)
            row = {"terms": ", ".join(TERMS[model]) or "none"} | problem.fit_statistics().to_dict()
            for name, result in problem.estimate(level=level, interval=interval).iterrows():
                label = f"{name} estimate" if name in row else name
                row |= {label: result["estimate"]}
                row |= {f"{name}_{end}": result[end] for end in ("lower", "upper")}
            rows[model] = row
        return Table(list(rows.values()), index=pd.Index(list(rows), name="model"))


def _partition(model: int, sensitivity: Sequence[str] | None) -> tuple[str, ...]:
    """Return the sensitivity parameters: one for each variable whose model has two terms."""
    default = PAPER_PARTITION.get(model, ())
    if sensitivity is None:
        return default
    names = [sensitivity] if isinstance(sensitivity, str) else list(sensitivity)
    sides = [AXES[name][0] for name in default]
    if any(name not in AXES for name in names) or sorted(AXES[n][0] for n in names) != sides:
        choices = " and ".join(f"one of {OWN[side]} or {CROSS[side]}" for side in sides)
        raise InputError(
            f"sensitivity is {sensitivity!r}; model {model} takes {choices or 'none'}."
        )
    return tuple(sorted(names))
