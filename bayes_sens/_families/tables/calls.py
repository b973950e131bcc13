"""The calls that every table offers."""

from collections.abc import Iterator, Mapping
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from bayes_sens._core.arrays import Values
from bayes_sens._core.errors import InputError, listing
from bayes_sens._families.local.problem import LocalMisspecification
from bayes_sens._families.study import StudyProblem
from bayes_sens._families.tables.base import TableModel
from bayes_sens._families.tables.identified import ModelledTable
from bayes_sens._families.tables.imputation import imputed
from bayes_sens._inference import arguments


class TableProblem(StudyProblem):
    """An incomplete table, under a model that fills it in."""

    _family: TableModel

    def predicted(self, at: Mapping[str, float] | None = None) -> xr.DataArray:
        """Predict the full answers of the people in each pattern of nonresponse.

        Parameters
        ----------
        at : mapping, optional
            Values of the sensitivity parameters. One left out takes its null value.

        Returns
        -------
        xarray.DataArray
            Expected counts, by what is ``missing`` and by each variable's level. Their sum over
            ``missing`` is the complete table.
        """
        held = arguments.held_values(self.parameters, at or {})
        eta = {name: self.parameters[name].stand_in(value) for name, value in held.items()}
        return self._family.predicted(eta)

    def _imputed(self, draws: list[Values], rng: np.random.Generator) -> Iterator[Any]:
        model = self._family
        return imputed(model.table, (model._by_pattern(values) for values in draws), rng)

    def local(self) -> LocalMisspecification:
        """Restate the problem as a local misspecification of the fit under missing at random."""
        se = self._family.ignorable().usual.se[0]
        if unbounded := list(compress(self.estimands, np.isinf(se))):
            raise InputError(
                f"An empty cell leaves {listing(unbounded)} without a standard error, which a "
                "local analysis needs. Use bounds() or fit(), or a difference of risks."
            )
        return super().local()


class ModelledTableProblem(TableProblem):
    """A table under a model that the data can contradict."""

    _family: ModelledTable  # pyright: ignore[reportIncompatibleVariableOverride]

    def fit_statistics(self) -> pd.Series:
        """Say how well the model fits what was observed.

        Returns
        -------
        pandas.Series
            ``loglik``; the number of identified ``parameters``; the ``deviance`` from the
            saturated model with its ``df`` and ``p_value``; ``aic``; and whether the maximum is
            on the ``boundary``, where the p-value is only a guide.
        """
        return self._family.fit_statistics()
