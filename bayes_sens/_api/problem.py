"""The calls that every problem offers."""

from collections.abc import Iterator, Mapping
from math import prod
from types import MappingProxyType
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from numpy.typing import ArrayLike

from bayes_sens._api.fit import Fit
from bayes_sens._core.arrays import Array, Values
from bayes_sens._core.errors import InputError, check_choice, check_size
from bayes_sens._core.terms import Estimand, Outline, Parameter
from bayes_sens._core.thresholds import tipping_value
from bayes_sens._estimation.family import Family
from bayes_sens._inference import arguments
from bayes_sens._inference.columns import result_columns
from bayes_sens._inference.complete_model import build_complete_model
from bayes_sens._inference.fixed_limits import read_priors
from bayes_sens._inference.model import build_model
from bayes_sens._inference.prior_set import Priors, PriorSet
from bayes_sens._numerics.tipping import Curves, crossings, nearest, origin
from bayes_sens._results import display
from bayes_sens._results.bounds_table import bounds_table
from bayes_sens._results.posterior import Posterior
from bayes_sens._results.table import Table

MOST_GRID_POINTS = 1_000_000


class Problem:
    """Data, estimands and sensitivity parameters: the base of every family.

    Every call that makes a confidence interval takes ``level``, 0.95 unless given, and
    ``interval``. The default, ``"auto"``, uses limits that keep their coverage in small samples;
    ``"wald"`` gives the estimate plus or minus a normal quantile times the standard error.
    """

    def __init__(self, family: Family) -> None:
        self._family = family

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        """Each sensitivity parameter's ``meaning``, ``null`` value and allowable ``range``."""
        return MappingProxyType(self._family.parameters)

    @property
    def estimands(self) -> Mapping[str, Estimand]:
        """Each estimand's ``meaning`` and ``support``."""
        return MappingProxyType(self._family.estimands)

    def estimate(
        self, at: Mapping[str, float] | None = None, *, level: float = 0.95, interval: str = "auto"
    ) -> Table:
        """Estimate with the sensitivity parameters held at given values.

        Parameters
        ----------
        at : mapping, optional
            Values by name. A parameter left out takes its null value.
        level, interval
            The confidence level, and ``"auto"`` or ``"wald"``.

        Returns
        -------
        pandas.DataFrame
            ``estimate``, ``se``, ``lower`` and ``upper`` by estimand; the two-sided ``p_value``
            against no effect, unless the limits come from a profile likelihood; and ``loglik`` if
            there is a likelihood.
        """
        eta = arguments.held_values(self.parameters, at or {})
        columns = self._columns({k: np.array([v]) for k, v in eta.items()}, level, interval)
        if np.isnan(columns["estimate"]).all() and self._family.restricted:
            raise InputError(
                f"{dict(at or {})} is outside the allowable range: no complete data would give "
                "what was observed. Give values nearer to the nulls."
            )
        index = pd.Index(list(self.estimands), name="estimand")
        table = Table({name: v[0] for name, v in columns.items()}, index=index)
        return table.annotated(self.estimands, self._outline.remarks)

    def sweep(
        self,
        grid: Mapping[str, ArrayLike],
        *,
        at: Mapping[str, float] | None = None,
        level: float = 0.95,
        interval: str = "auto",
    ) -> xr.Dataset:
        """Estimate over every combination of sensitivity parameter values.

        Parameters
        ----------
        grid : mapping
            The values to try, by name.
        at : mapping, optional
            Values for the other parameters, which otherwise take their nulls.
        level, interval
            The confidence level, and ``"auto"`` or ``"wald"``.

        Returns
        -------
        xarray.Dataset
            The columns of `estimate`, with a dimension per parameter and one named ``estimand``.
            They are NaN at values that the data rule out.
        """
        axes = arguments.grid_axes(self.parameters, grid)
        shape = tuple(len(values) for values in axes.values())
        check_size("grid points", prod(shape), MOST_GRID_POINTS, "Use a coarser grid.")
        held = arguments.held_values(self.parameters, at or {}, varied=axes)
        arguments.check_effective(self.parameters, axes, held | axes)
        eta = {name: np.full(prod(shape), value) for name, value in held.items()}
        mesh = np.meshgrid(*axes.values(), indexing="ij")
        eta |= {name: values.ravel() for name, values in zip(axes, mesh, strict=True)}
        columns = self._columns(eta, level, interval)
        axes = {f"{k}_value" if k in (*columns, "estimand") else k: v for k, v in axes.items()}
        dims = (*axes, "estimand")
        return xr.Dataset(
            {name: (dims, v.reshape(*shape, -1)) for name, v in columns.items()},
            coords=axes | {"estimand": list(self.estimands)},
        )

    def bounds(
        self,
        ranges: Mapping[str, tuple[float, float] | float] | None = None,
        *,
        level: float = 0.95,
        interval: str = "auto",
    ) -> Table:
        """Bound each estimand, with no prior.

        Parameters
        ----------
        ranges : mapping, optional
            ``(low, high)`` by name, or a number to hold a parameter. One left out spans its
            allowable range or, if the likelihood depends on it, the part that is not rejected.
        level, interval
            The confidence level, and ``"auto"`` or ``"wald"``.

        Returns
        -------
        pandas.DataFrame
            ``estimate``, ``lower`` and ``upper`` by estimand and method. A method that gives a
            set rather than a point has no ``estimate``. An unbounded end is infinite.
        """
        return bounds_table(self._family, ranges or {}, level, interval)

    def tipping_point(
        self,
        estimand: str,
        parameter: str,
        value: float | None = None,
        at: Mapping[str, float] | None = None,
        *,
        level: float = 0.95,
        interval: str = "auto",
    ) -> pd.Series:
        """Find how far a sensitivity parameter must move for an estimand to reach a value.

        Parameters
        ----------
        estimand, parameter : str
            What is watched, and what is moved.
        value : float, optional
            The value to reach, on the estimand's own scale. By default, no effect.
        at : mapping, optional
            Values for the other parameters, which otherwise take their nulls.
        level, interval
            The confidence level, and ``"auto"`` or ``"wald"``.

        Returns
        -------
        pandas.Series
            The parameter's value nearest its null at which the ``estimate`` reaches ``value``,
            and at which the ``interval`` does. NaN where it never does.
        """
        check_choice("estimand", estimand, self.estimands)
        check_choice("parameter", parameter, self.parameters)
        value = tipping_value(self.estimands[estimand], value)
        column = list(self.estimands).index(estimand)
        arguments.check_interval(level, interval)
        held = arguments.held_values(self.parameters, at or {}, varied=[parameter])
        arguments.check_effective(self.parameters, [parameter], held)
        moved = self.parameters[parameter]

        def curves(path: Array) -> Array:
            eta = {k: np.full(len(path), self.parameters[k].stand_in(v)) for k, v in held.items()}
            point = self._family.point(eta | {parameter: path})
            return np.array([point.estimate, *self._family.limits(point, level, interval)])[
                ..., column
            ]

        found = self._tipping(lambda path: curves(path) - value, moved)
        return pd.Series(found, index=["estimate", "interval"], name=parameter)

    def model(self, priors: Priors | None = None) -> pm.Model:
        """Build the PyMC model.

        Parameters
        ----------
        priors : mapping
            As for `fit`.

        Returns
        -------
        pymc.Model
            The priors and the likelihood, with the estimands as deterministic variables.
        """
        return build_model(self._family, self._prior_set(priors))

    def complete_model(self, priors: Priors | None = None) -> pm.Model:
        """Build the model as a textbook would write it, with the unobserved data in it.

        Parameters
        ----------
        priors : mapping
            As for `fit`.

        Returns
        -------
        pymc.Model
            The complete data, the mechanism that hides or distorts them, and the estimands.
        """
        return build_complete_model(self._family, self._prior_set(priors))

    def fit(
        self,
        priors: Priors | None = None,
        draws: int = 1000,
        chains: int = 4,
        sampler: str = "auto",
        random_seed: int | np.random.Generator | None = None,
        *,
        progressbar: bool = True,
    ) -> Fit:
        """Sample the posterior.

        Parameters
        ----------
        priors : mapping
            From each sensitivity parameter's name to a PyMC ``.dist()``, anything with
            ``to_pymc()``, or a number. A tuple of names takes a multivariate prior. The name of
            any other parameter replaces its default.
        draws, chains : int
            The length and the number of the chains.
        sampler : {"auto", "direct", "nuts"}
            ``"auto"`` draws directly, and hands over to NUTS if that goes poorly.
        random_seed : int or numpy.random.Generator, optional
            Makes the draws reproducible.
        progressbar : bool
            Whether long work shows its progress.

        Returns
        -------
        Fit
        """
        prior_set = self._prior_set(priors)
        posterior = Posterior(
            self._family, prior_set, draws, chains, sampler, random_seed, progressbar
        )
        return Fit(posterior, self)

    def __repr__(self) -> str:
        return display.as_text(self._outline, self._default_priors)

    def _repr_html_(self) -> str:
        return display.as_html(self._outline, self._default_priors)

    @property
    def _outline(self) -> Outline:
        return self._family.outline

    @property
    def _default_priors(self) -> dict[str, str]:
        return {v.name: f"{v.prior} (default)" for v in self._family.variables}

    def _prior_set(self, priors: Priors | None) -> PriorSet:
        return read_priors(self._family, priors)

    def _imputed(self, draws: list[Values], rng: np.random.Generator) -> Iterator[Any]:
        """Complete the user's frame once for each posterior draw."""
        raise InputError(
            f"{type(self).__name__} has no missing values in a data frame to fill in. Any other "
            "unobserved values are variables of complete_model()."
        )

    def _tipping(self, curves: Curves, moved: Parameter) -> Array:
        return nearest(crossings(curves, moved, origin(moved)), origin(moved))

    def _columns(self, eta: Values, level: float, interval: str) -> dict[str, Array]:
        return result_columns(self._family, eta, level, interval)
