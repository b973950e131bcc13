"""Table problems whose model of nonresponse may be an identified log-linear one."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from bayes_sens._engine.arrays import Array, Tensor, Values
from bayes_sens._engine.blocks import Solution
from bayes_sens._engine.terms import Point
from bayes_sens._errors import InputError
from bayes_sens._tables.base import TableProblem
from bayes_sens._tables.counts import Counts
from bayes_sens._tables.estimands import Summary
from bayes_sens._tables.loglinear import LogLinear
from bayes_sens._tables.tilted import TiltedModel

MOST_CELLS = 64


class ModelledTable(TableProblem):
    """A table problem with fit statistics, and profile intervals if its model is log-linear."""

    def fit_statistics(self) -> pd.Series:
        """Say how well the model fits what was observed.

        Returns
        -------
        pandas.Series
            ``loglik``; the number of identified ``parameters``; the ``deviance`` from the
            saturated model with its ``df`` and ``p_value``; ``aic``; and whether the maximum is
            on the ``boundary``, where the p-value is only a guide.
        """
        block = self._likelihood
        free = len(self._table.counts) - 1
        loglik = float(np.sum(block.solve({}).loglik or 0))
        parameters = block.free_parameters if isinstance(block, LogLinear) else free
        deviance = max(2 * (block.saturated_loglik - loglik), 0.0)
        df = max(free - parameters, 0)
        return pd.Series(
            {
                "loglik": loglik,
                "parameters": parameters,
                "deviance": round(deviance, 8),
                "df": df,
                "p_value": float(special.chdtrc(df, deviance)) if df else np.nan,
                "aic": 2 * parameters - 2 * loglik,
                "boundary": isinstance(block, LogLinear) and block.on_boundary,
            }
        )

    def _complete(self, values: Values) -> Tensor:
        return self._by_pattern(values).sum(-2)

    def _by_pattern(self, values: Values) -> Tensor:
        block: Any = self._likelihood
        return block.joint(values)

    @cached_property
    def _at_random(self) -> TiltedModel:
        return TiltedModel(self._table, self._summaries)

    def _ignorable(self) -> TiltedModel:
        return self._at_random

    def _worst_case(self) -> Array:
        return self._at_random._worst_case()

    def _limits(self, point: Point, level: Any, interval: str) -> tuple[Array, Array]:
        block = self._likelihood
        if not isinstance(block, LogLinear):
            return super()._limits(point, level, interval)
        if interval == "wald" and not (block.on_boundary or block.undetermined):
            return super()._limits(point, level, interval)
        levels = np.broadcast_to(np.round(level, 8), len(self._summaries))
        ends = [self._profile(name, own) for name, own in zip(self._summaries, levels, strict=True)]
        lower, upper = np.transpose(ends)
        return np.minimum(lower, point.estimate), np.maximum(upper, point.estimate)

    @cached_property
    def _profiles(self) -> dict[tuple[str, float], list[float]]:
        return {}

    def _profile(self, name: str, level: float) -> list[float]:
        """Return profile limits. An empty cell makes them too short, so it is also padded."""
        if (name, level) not in self._profiles:
            blocks: list[Any] = [self._likelihood]
            if not self._table.complete_counts.all() and self._padded is not None:
                blocks.append(self._padded._likelihood)
            ends = [block.profile_limits(self._summaries[name], level) for block in blocks]
            self._profiles[name, level] = [float(np.min(ends)), float(np.max(ends))]
        return self._profiles[name, level]

    def _extras(self, eta: Values, solutions: list[Solution], point: Point) -> dict[str, Array]:
        block = self._likelihood
        if isinstance(block, LogLinear):
            return {"boundary": np.array([block.on_boundary])}
        return super()._extras(eta, solutions, point)

    def _remarks(self) -> list[str]:
        block = self._likelihood
        remarks = super()._remarks()
        if isinstance(block, LogLinear) and block.on_boundary:
            remarks.append(
                "The maximum is on the boundary: a fitted probability or odds of nonresponse is "
                "zero. Intervals are from the profile likelihood; se understates the error."
            )
        if isinstance(block, LogLinear) and block.undetermined:
            remarks.append(
                "These data do not identify this model: other estimates fit equally well. The "
                "profile-likelihood intervals cover them all."
            )
        return remarks


class OwnAnswerTable(ModelledTable):
    """Withholding an answer depends on that answer alone. Made by ``own_answer_model()``."""

    def __init__(self, table: Counts, summaries: dict[str, Summary]) -> None:
        if not self.suits(table):
            raise InputError(
                "The own-answer model needs two or more variables, someone who answered them all, "
                f"and at most {MOST_CELLS} cells."
            )
        drivers = {f"own_answer_{i + 1}": (i, i) for i in range(len(table.shape))}
        super().__init__(
            table,
            summaries,
            LogLinear(table, drivers),
            [],
            "Incomplete table, own-answer model",
            "Whether an answer is withheld depends on that answer and on which others are "
            "withheld, but not on the other answers.",
        )

    @staticmethod
    def suits(table: Counts) -> bool:
        """Say whether the model can be fitted to a table."""
        return len(table.shape) > 1 and table.has_complete_cases and table.size <= MOST_CELLS

    def _like(self, table: Counts) -> OwnAnswerTable:
        return OwnAnswerTable(table, self._summaries)
