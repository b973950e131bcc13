"""A complete-data model seen through a many-to-one function."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.replace import clone_replace

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import (
    InputError,
    check_choice,
    check_count,
    check_number,
    check_size,
    listing,
)
from bayes_sens._core.terms import REAL
from bayes_sens._families.local.cell_model import CellModel, Expansion
from bayes_sens._families.local.cells import Cells
from bayes_sens._families.local.geometry import Contrast, Geometry, independent_rows, read_weights
from bayes_sens._families.local.model import Misspecified
from bayes_sens._families.local.problem import LocalMisspecification
from bayes_sens._inference.graphs import Densities, is_continuous
from bayes_sens._priors.interpreter import using_pytensor
from bayes_sens._priors.priors import as_prior
from bayes_sens._theory.checks import inverse
from bayes_sens._theory.information import bias, standardise, worst_direction

type Direction = Contrast | Callable[..., Any]

MOST_ROWS = 10_000_000


class Coarsening:
    """A model for complete data z, of which only y = h(z) is observed.

    The complete data are laid on a grid, so that any h will do and every integral is a sum.

    A *direction* below is the u of the tilt f(z) exp(εu). Give a parameter's name, or weights by
    name, for the direction that biases it most; or a function that takes z as ``h`` does, which
    is standardised to mean 0 and variance 1.

    Parameters
    ----------
    complete : pymc.Model
        The priors of the parameters and the variables of one complete observation, none observed.
        Deterministic functions of the parameters are reported with them.
    grid : mapping
        For each variable of the observation, the points at which to evaluate it. A vector takes
        one list for all its elements, or a list for each.
    h : callable
        Takes those variables by name, as NumPy arrays with a row for each cell, and returns the
        observed columns by name. NaN marks a missing value.

    Examples
    --------
    >>> with pm.Model() as complete:
    ...     t = pm.Normal("t", pm.Normal("mu", 0, 10), 1)
    ...     r = pm.Bernoulli("r", pm.Beta("psi", 1, 1))
    >>> grid = {"t": np.linspace(-6, 6, 121), "r": [0, 1]}
    >>> missing = Coarsening(complete, grid, lambda t, r: {"y": np.where(r, t, np.nan)})
    >>> full, seen = missing.information({"mu": 0, "psi": 0.6})
    """

    def __init__(self, complete: pm.Model, grid: Mapping[str, Any], h: Callable[..., Any]) -> None:
        densities = Densities(complete)
        if complete.observed_RVs or complete.potentials:
            raise InputError("complete describes one observation: leave out data and potentials.")
        if not isinstance(grid, Mapping) or not grid or not callable(h):
            raise InputError("Give grid as a mapping from names to points, and h as a function.")
        for name in grid:
            check_choice("A name in grid", name, densities.values)
        parameters = [name for name in densities.values if name not in grid]
        if not parameters:
            raise InputError("Every variable is in grid, which leaves no parameter to estimate.")
        for name in parameters:
            if not is_continuous(complete[name]) or densities.inputs(densities.terms[name]) & {
                *grid
            }:
                raise InputError(f"{name!r} is part of the observation, so grid needs its points.")
        self._cells = Cells([complete[name] for name in grid], grid, h)
        self._working = CellModel(densities, self._cells)
        self._names = [estimand.name for estimand in self._working.estimands]

    def __repr__(self) -> str:
        cells = self._cells
        return (
            f"Coarsening of {listing(cells.points)} to {listing(cells.observed)}: "
            f"{len(cells.level):,} cells in {cells.levels:,} level sets; "
            f"parameters {listing(self._names)}"
        )

    def information(self, at: Mapping[str, Any]) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return I_Z and I_Y, the information in one complete and one incomplete observation.

        Parameters
        ----------
        at : mapping
            The value of each parameter.

        Returns
        -------
        tuple of pandas.DataFrame
            On the parameters' own scale, without any that the others determine.
        """
        here = self._expand(at)
        kept = independent_rows(here.jacobian @ here.jacobian.T)[0][: here.jacobian.shape[1]]
        names = pd.Index([self._names[i] for i in kept])
        back = np.linalg.inv(here.jacobian[kept])
        full, seen = (here.information(s @ back) for s in (here.complete, here.incomplete))
        return pd.DataFrame(full, names, names), pd.DataFrame(seen, names, names)

    def bias(self, at: Mapping[str, Any], direction: Direction, epsilon: float = 1.0) -> pd.Series:
        """Return each parameter's first-order bias under a tilt (20).

        Parameters
        ----------
        at : mapping
            The value of each parameter.
        direction : str, mapping or callable
            See the class.
        epsilon : float
            The size of the tilt.
        """
        return pd.Series(self._bias(self._expand(at), direction, epsilon), self._names, name="bias")

    def s_mar(self, at: Mapping[str, Any], direction: Direction, epsilon: float = 1.0) -> float:
        """Return s_MAR for `mar_bound`: the SD of the tilt within the level sets of h (31).

        Parameters
        ----------
        at, direction, epsilon
            As for `bias`.
        """
        here = self._expand(at)
        cells = self._cells
        u = self._direction(here, direction)
        mean = cells.totals(here.mass * u) / np.maximum(cells.totals(here.mass), 1e-300)
        within = np.sqrt(here.mass @ (u - mean[cells.level]) ** 2)
        return float(abs(check_number("epsilon", epsilon)) * within)

    def estimate(self, data: Any) -> dict[str, Any]:
        """Return the maximum likelihood estimates, by name, if the working model is right.

        Parameters
        ----------
        data : pandas.DataFrame or polars.DataFrame
            The columns that ``h`` returns. Each row is moved to the nearest level set.
        """
        return self._working.name(self._fit(data)[1])

    def local(self, data: Any, direction: Direction | None = None) -> LocalMisspecification:
        """Fit the working model, and return its first-order sensitivity analysis.

        Parameters
        ----------
        data : pandas.DataFrame or polars.DataFrame
            As for `estimate`.
        direction : str, mapping or callable, optional
            See the class. By default each parameter is moved in its own worst direction.
        """
        counts, _, here = self._fit(data)
        n = int(counts.sum())
        full, seen = (here.covariance(s) / n for s in (here.complete, here.incomplete))
        slope = None if direction is None else self._bias(here, direction, 1.0)
        geometry = Geometry(tuple(self._working.estimands), here.estimate, full, seen, n)
        return LocalMisspecification(Misspecified(geometry, slope))

    @using_pytensor()
    def model(self, data: Any, epsilon: Any, direction: Direction) -> pm.Model:
        """Build the PyMC model of the data under the normalised tilt f(z) exp(εu) / C.

        u is fixed at the estimates and made orthogonal to the complete-data score, which leaves
        the bias as it is. The parameters are then, to first order, those that complete data would
        estimate.

        Parameters
        ----------
        data : pandas.DataFrame or polars.DataFrame
            As for `estimate`.
        epsilon : distribution or float
            The prior on ε: a PyMC ``.dist()``, anything with ``to_pymc()``, or a number.
        direction : str, mapping or callable
            See the class.

        Returns
        -------
        pymc.Model
            The complete-data model's priors, ``epsilon``, and the ``level_counts`` of the data.
        """
        working = self._working
        source = self._working.model
        if clashes := {"epsilon", "level_counts"} & set(source.named_vars):
            raise InputError(f"The tilted model needs the name {clashes.pop()!r}. Rename yours.")
        prior = as_prior("epsilon", epsilon, (), REAL, log_ratio=False)
        counts, _, here = self._fit(data)
        u = self._tilt(here, direction)
        possible = np.flatnonzero(here.mass > 0)
        # Level sets that hold no data are pooled, as the last class.
        seen = np.flatnonzero(counts)
        classes = np.where(counts > 0, np.cumsum(counts > 0) - 1, len(seen))[self._cells.level]
        observed = np.append(counts[seen], 0)[: classes[possible].max() + 1]
        originals = [*working.parameters, *working.derived]
        copies: Any = clone_replace(originals)
        with pm.Model(coords=source.coords, model=None) as model:
            for old, new in zip(originals, copies, strict=True):
                dims = source.named_vars_to_dims.get(old.name)
                if old in working.derived:
                    pm.Deterministic(old.name, new, dims=dims)
                else:
                    transform = source.rvs_to_transforms[old]
                    start = source.rvs_to_initial_values[old]
                    model.register_rv(
                        new, old.name, dims=dims, default_transform=transform, initval=start
                    )
            log_mass = working.log_mass({rv.name: model[rv.name] for rv in working.parameters})
            mass = xp.softmax((log_mass + prior.declare("epsilon") * u)[possible], axis=0)
            p = pt.zeros(len(observed))[classes[possible]].inc(mass)
            pm.Multinomial("level_counts", counts.sum(), p, observed=observed)
        return model

    def simulate(
        self,
        at: Mapping[str, Any],
        n: int,
        epsilon: float = 0.0,
        direction: Direction | None = None,
        random_seed: int | np.random.Generator | None = None,
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Draw from the tilted distribution of `model`, with u fixed at the given parameters.

        Parameters
        ----------
        at, direction, epsilon
            As for `bias`.
        n : int
            The number of rows.
        random_seed : int or numpy.random.Generator, optional
            Makes the draws reproducible.

        Returns
        -------
        tuple of pandas.DataFrame
            The complete data, and what is observed of them.
        """
        check_size("rows", check_count("n", n), MOST_ROWS, "Simulate fewer.")
        here = self._expand(at)
        cells = self._cells
        tilt = epsilon * self._tilt(here, direction) if check_number("epsilon", epsilon) else 0
        with np.errstate(divide="ignore"):
            mass = xp.softmax(np.log(here.mass) + tilt, axis=0)
        drawn = np.random.default_rng(random_seed).choice(len(mass), n, p=mass)
        complete = {}
        for name, points in cells.points.items():
            labels = [f"{name}[{i}]" for i in range(points[0].size)] if points.ndim > 1 else [name]
            complete |= dict(zip(labels, points[drawn].reshape(n, -1).T, strict=True))
        observed = {name: column[cells.level[drawn]] for name, column in cells.observed.items()}
        return pd.DataFrame(complete), pd.DataFrame(observed)

    def _expand(self, at: Mapping[str, Any]) -> Expansion:
        x = self._working.flatten(at)
        here = self._working.expand(x)
        self._working.check_grid(x, here)
        return here

    def _fit(self, data: Any) -> tuple[Array, Array, Expansion]:
        counts = self._cells.count(data)
        x = self._working.maximise(counts, self._working.start)
        here = self._working.expand(x)
        here.check_identified()
        self._working.check_grid(x, here)
        if (self._cells.totals(here.mass)[counts > 0] == 0).any():
            raise InputError("Some rows of the data have no probability under the model.")
        return counts, x, here

    def _direction(self, here: Expansion, direction: Any) -> Array:
        if callable(direction):
            points = {name: values.copy() for name, values in self._cells.points.items()}
            return standardise(direction(**points), here.mass)
        contrast = read_weights("direction", direction, self._names) @ here.jacobian
        here.check_identified()
        return worst_direction(here.complete, here.incomplete, contrast, here.mass)

    def _tilt(self, here: Expansion, direction: Any) -> Array:
        u = self._direction(here, direction)
        scores = here.complete
        return u - scores @ inverse("The information", here.information(scores)) @ (
            here.mass * u @ scores
        )

    def _bias(self, here: Expansion, direction: Direction, epsilon: float) -> Array:
        here.check_identified()
        u = self._direction(here, direction)
        shift = here.jacobian @ bias(u, here.complete, here.incomplete, 1.0, here.mass)
        negligible = shift**2 < 1e-12 * np.diag(here.covariance(here.incomplete))
        return check_number("epsilon", epsilon) * np.where(negligible, 0, shift)
