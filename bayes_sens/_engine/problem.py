"""The calls that every problem offers."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from itertools import compress
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from numpy.typing import ArrayLike

from bayes_sens._engine import arguments
from bayes_sens._engine.arrays import Array, Values
from bayes_sens._engine.bounds import Region, find_region, still_growing
from bayes_sens._engine.family import Family
from bayes_sens._engine.model import build_model
from bayes_sens._engine.prior_set import Priors, PriorSet
from bayes_sens._engine.search import Spans
from bayes_sens._engine.tipping import crossings, nearest
from bayes_sens._errors import InputError, check_choice, check_size, listing
from bayes_sens._input.thresholds import tipping_value
from bayes_sens._results import display
from bayes_sens._results.fit import Fit
from bayes_sens._results.posterior import Posterior
from bayes_sens._results.table import Row, Table, method_table
from bayes_sens.local import k_star

if TYPE_CHECKING:
    from bayes_sens._local.family import LocalMisspecification

MOST_GRID_POINTS = 1_000_000


class Problem(Family):
    """Data, estimands and sensitivity parameters: the base of every family.

    Every call that makes a confidence interval takes ``level``, 0.95 unless given, and
    ``interval``. The default, ``"auto"``, uses limits that keep their coverage in small samples;
    ``"wald"`` gives the estimate plus or minus a normal quantile times the standard error.
    """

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
            ``estimate``, ``se``, ``lower`` and ``upper`` by estimand, and ``loglik`` where there
            is a likelihood.
        """
        eta = arguments.held_values(self.parameters, at or {})
        columns = self._columns({k: np.array([v]) for k, v in eta.items()}, level, interval)
        if np.isnan(columns["estimate"]).all() and self._restricted:
            raise InputError(
                f"{dict(at or {})} is outside the allowable range: no complete data would give "
                "what was observed. Give values nearer to the nulls."
            )
        index = pd.Index(list(self.estimands), name="estimand")
        table = Table({name: v[0] for name, v in columns.items()}, index=index)
        return table.annotated(self._estimands, self._remarks())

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
        dims = (*axes, "estimand")
        columns = self._columns(eta, level, interval)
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
        return self._bounds(ranges or {}, level, interval, self._finite_worst_case)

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
        origin = float(np.clip(np.nan_to_num(moved.null), *moved.range))

        def curves(path: Array) -> Array:
            eta = {k: np.full(len(path), self.parameters[k].stand_in(v)) for k, v in held.items()}
            point = self._point(eta | {parameter: path})
            return np.array([point.estimate, *self._limits(point, level, interval)])[..., column]

        found = nearest(crossings(lambda path: curves(path) - value, moved, origin), origin)
        return pd.Series(found, index=["estimate", "interval"], name=parameter)

    def local(self) -> LocalMisspecification:
        """Restate the problem as a local misspecification of its usual analysis.

        Returns
        -------
        LocalMisspecification
            The same estimands, with ``epsilon`` as the only sensitivity parameter.
        """
        from bayes_sens._local.family import LocalMisspecification

        if self._covariances is None:
            raise InputError(
                f"This {type(self).__name__} has no efficiency λ: the information in its complete "
                "data is not identified. State it yourself in bs.LocalMisspecification."
            )
        usual = self._ignorable()
        estimate = usual._point(usual._nulls(1)).estimate[0]
        return LocalMisspecification._from_covariances(
            list(self.estimands.values()), estimate, *self._covariances, self._rows, dof=self._dof
        )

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
        return build_model(self, self._prior_set(priors))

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
        posterior = Posterior(self, prior_set, draws, chains, sampler, random_seed, progressbar)
        return Fit(posterior)

    def __repr__(self) -> str:
        return display.as_text(self._outline, self._default_priors)

    def _repr_html_(self) -> str:
        return display.as_html(self._outline, self._default_priors)

    @property
    def _default_priors(self) -> dict[str, str]:
        return {v.name: f"{v.prior} (default)" for v in self._variables}

    def _prior_set(self, priors: Priors | None) -> PriorSet:
        prior_set = PriorSet({} if priors is None else priors, self.parameters, self._variables)
        fixed = prior_set.fixed
        arguments.given_values(self.parameters, {k: fixed[k] for k in self._informed if k in fixed})
        if limits := {k: v for k, v in fixed.items() if self.parameters[k].stand_in(v) != v}:
            eta = prior_set.draw(self.parameters, np.random.default_rng(0), 5)
            eta |= {name: np.full(5, value) for name, value in limits.items()}
            endless = np.isinf(self._columns(eta, 0.95, "wald")["estimate"]).any(0)
            if names := list(compress(self.estimands, endless)):
                raise InputError(
                    f"With {limits} fixed, {listing(names)} is infinite and has no posterior. "
                    "Give a value short of that limit."
                )
        return prior_set

    def _columns(self, eta: Values, level: float, interval: str) -> dict[str, Array]:
        """Return each column of `estimate` as an array (batch, estimand)."""
        arguments.check_interval(level, interval)

        def columns(further: bool) -> dict[str, Array]:
            point = self._point(
                {k: self.parameters[k].stand_in(v, further) for k, v in eta.items()}
            )
            lower, upper = self._limits(point, level, interval)
            result = {"estimate": point.estimate, "se": point.se, "lower": lower, "upper": upper}
            extras = ({} if point.loglik is None else {"loglik": point.loglik}) | point.extras
            shown = {k: v.reshape(len(v), -1) for k, v in extras.items() if not k.startswith("_")}
            return result | {k: np.broadcast_to(v, lower.shape).copy() for k, v in shown.items()}

        near = columns(further=False)
        if any((np.isinf(v) | np.isin(v, self.parameters[k].poles)).any() for k, v in eta.items()):
            far, usual = columns(further=True), self._ignorable()
            yardstick = usual._point(usual._nulls(1)).se
            endless = np.isinf([e.support for e in self.estimands.values()]).any(1)
            for name in ("estimate", "se", "lower", "upper"):
                grows = still_growing(np.abs(near[name]), np.abs(far[name]), yardstick) & endless
                near[name] = np.where(grows, np.copysign(np.inf, far[name]), near[name])
        return near

    @cached_property
    def _regions(self) -> dict[tuple, Region]:
        return {}

    def _region(self, stated: Spans, level: float, interval: str) -> Region:
        """Bound over the stated spans and the whole range of the rest, once for each request."""
        key = (tuple(sorted(stated.items())), level, interval)
        if key not in self._regions:
            problem: Any
            problem, stated = self._bounding(stated)
            left_out = [p for p in problem.parameters.values() if p.name not in stated]
            spans = stated | {p.name: (np.nan, np.nan) if p.optional else p.range for p in left_out}
            screened = [p.name for p in left_out if p.name in problem._informed and not p.optional]
            if len(self._regions) > 50:
                self._regions.clear()
            self._regions[key] = find_region(problem, spans, screened, level, interval)
        return self._regions[key]

    @cached_property
    def _covariances(self) -> tuple[Array, Array] | None:
        return self._ignorable()._local_covariances()

    @cached_property
    def _finite_worst_case(self) -> Array | None:
        return self._worst_case()

    def _bounds(self, ranges: Mapping, level: float, interval: str, worst: Array | None) -> Table:
        arguments.check_interval(level, interval)
        spans, notes = arguments.spans(self.parameters, ranges)
        region = self._region(spans, level, interval)
        usual = self._ignorable()
        point = usual._point(usual._nulls(1))
        estimate, limits = point.estimate[0], np.array(usual._limits(point, level, interval))[:, 0]
        supports = np.transpose([e.support for e in self.estimands.values()])

        def widened(factor: Any) -> Row:
            wide = estimate + factor * (limits - estimate)
            return Row(wide if interval == "wald" else np.clip(wide, *supports), estimate)

        rows = {"ignorable": Row(limits, estimate)}
        if worst is not None:
            rows["worst_case"] = Row(worst, shown=np.isfinite(worst).any(0))
        rows["ignorance"] = Row(region.ignorance)
        rows["uncertainty"] = Row(region.uncertainty)
        rows["uncertainty_pointwise"] = Row(region.pointwise)
        if self._covariances is not None:
            complete, observed = (np.diag(covariance) for covariance in self._covariances)
            efficiency = np.divide(complete, observed, np.ones(len(complete)), where=observed > 0)
            rows["working_model"] = widened(k_star(np.clip(efficiency, 1e-12, 1), level))
        rows["double_variance"] = widened(np.sqrt(2))
        table = method_table(list(self.estimands), rows)
        return table.annotated(self._estimands, [*notes, *region.notes, *self._remarks()])
