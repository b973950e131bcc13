"""Table problems whose model of nonresponse may be an identified log-linear one."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.errors import InputError
from bayes_sens._core.terms import Point
from bayes_sens._estimation.blocks import Block, Solution
from bayes_sens._families.tables.base import TableModel
from bayes_sens._families.tables.complete import declare_observed
from bayes_sens._families.tables.counts import Counts
from bayes_sens._families.tables.estimands import Summary
from bayes_sens._families.tables.loglinear import LogLinear
from bayes_sens._families.tables.tilted import TiltedModel

MOST_CELLS = 64


class ModelledTable(TableModel):
    """A table problem with fit statistics, and profile intervals if its model is log-linear."""

    def fit_statistics(self) -> pd.Series:
        """Say how well the model fits what was observed."""
        block = self._likelihood
        free = len(self.table.counts) - 1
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
        return TiltedModel(self.table, self.summaries)

    def complete(self, values: Values) -> Values:
        return declare_observed(self, self._by_pattern(values))

    def kept_blocks(self) -> Sequence[Block]:
        return self.blocks

    def ignorable(self) -> TiltedModel:
        return self._at_random

    def worst_case(self) -> Array:
        return self._at_random.worst_case()

    @property
    def has_p_values(self) -> bool:
        return not isinstance(self._likelihood, LogLinear)

    def limits(self, point: Point, level: Any, interval: str) -> tuple[Array, Array]:
        block = self._likelihood
        if not isinstance(block, LogLinear):
            return super().limits(point, level, interval)
        if interval == "wald" and not (block.on_boundary or block.undetermined):
            return super().limits(point, level, interval)
        levels = np.broadcast_to(np.round(level, 8), point.estimate.shape)[0]
        ends = [self._profile(name, own) for name, own in zip(self.summaries, levels, strict=True)]
        lower, upper = np.transpose(ends)
        return np.minimum(lower, point.estimate), np.maximum(upper, point.estimate)

    @cached_property
    def _profiles(self) -> dict[tuple[str, float], list[float]]:
        return {}

    def _profile(self, name: str, level: float) -> list[float]:
        """Return profile limits. An empty cell makes them too short, so it is also padded."""
        if (name, level) not in self._profiles:
            blocks: list[Any] = [self._likelihood]
            if not self.table.complete_counts.all() and self._padded is not None:
                blocks.append(self._padded._likelihood)
            ends = [block.profile_limits(self.summaries[name], level) for block in blocks]
            self._profiles[name, level] = [float(np.min(ends)), float(np.max(ends))]
        return self._profiles[name, level]

    def _extras(self, eta: Values, solutions: list[Solution], point: Point) -> dict[str, Array]:
        block = self._likelihood
        if isinstance(block, LogLinear):
            return {"boundary": np.array([block.on_boundary])}
        return super()._extras(eta, solutions, point)

    def remarks(self) -> list[str]:
        block = self._likelihood
        remarks = super().remarks()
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


class OwnAnswerModel(ModelledTable):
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

    def _like(self, table: Counts) -> OwnAnswerModel:
        return OwnAnswerModel(table, self.summaries)
