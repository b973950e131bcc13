"""Any PyMC or Bambi model as a problem."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from numpy.typing import ArrayLike

from bayes_sens._api.fit import Fit
from bayes_sens._api.problem import Problem
from bayes_sens._core.arrays import Array, Values
from bayes_sens._core.errors import InputError, check_count, check_size
from bayes_sens._core.terms import Parameter
from bayes_sens._families.own.given import read_shape
from bayes_sens._families.own.model import Own, end_error
from bayes_sens._families.own.posterior import OwnFit, OwnPosterior
from bayes_sens._families.own.priors import read_priors, with_priors
from bayes_sens._inference import arguments
from bayes_sens._inference.prior_set import Priors, PriorSet
from bayes_sens._numerics.tipping import Curves
from bayes_sens._results.posterior import MOST_NUMBERS
from bayes_sens._results.table import Table

FURTHER_SEARCHES = 3
NEAR = 6  # In scales.


class OwnModel(Problem):
    """A model of your own, with some of its variables as sensitivity parameters.

    The estimate at a value of those is the posterior mean, SD and interval with them held there.
    The bounds are the envelope of such results. Nothing is sampled until a result is asked for.

    Parameters
    ----------
    model : pymc.Model or bambi.Model
        It is copied with its present data, and never changed.
    sensitivity : mapping
        From the name of a continuous variable to its value when the assumption holds. Each element
        of a vector is a parameter, named as in ``"delta[drug]"``.
    estimands : str or list of str
        Variables of the model, or single elements of them.
    ranges : mapping, optional
        The ``(low, high)`` that a parameter can take, if not the support of its prior.
    draws, chains : int
        The length and the number of the chains behind each estimate. By default there are four,
        or two if the likelihood involves a parameter. They take 1,000 draws, or 500 if costly.
    random_seed : int or numpy.random.Generator
        The seed of those chains. `fit` takes its own.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     observed_mean = pm.Normal("observed_mean", 0, 10)
    ...     delta = pm.Normal("delta", 0, 2)
    ...     _ = pm.Normal("y", observed_mean, 1, observed=np.linspace(0, 2, 50))
    ...     _ = pm.Deterministic("mean", observed_mean + 0.3 * delta)
    >>> problem = bs.OwnModel(model, sensitivity={"delta": 0.0}, estimands=["mean"])
    >>> ends = problem.bounds({"delta": (-3, 3)}).loc[("mean", "ignorance"), ["lower", "upper"]]
    >>> ends.round(1).tolist()
    [0.1, 1.9]
    """

    _family: Own

    def __init__(
        self,
        model: Any,
        sensitivity: Mapping[str, ArrayLike],
        estimands: str | Sequence[str],
        *,
        ranges: Mapping[str, tuple[float, float]] | None = None,
        draws: int | None = None,
        chains: int | None = None,
        random_seed: int | np.random.Generator | None = 0,
    ) -> None:
        if not (isinstance(sensitivity, Mapping) and sensitivity):
            raise InputError('sensitivity must map names to null values, as in {"delta": 0.0}.')
        super().__init__(Own(model, sensitivity, estimands, ranges))
        conditional = self._family.conditional
        conditional.may_shorten = draws is None
        draws = 1000 if draws is None else draws
        chains = (2 if conditional.informed else 4) if chains is None else chains
        conditional.shape = (check_count("chains", chains), check_count("draws", draws, least=10))
        numbers = chains * draws * self._family.width
        check_size("numbers to hold the draws", numbers, MOST_NUMBERS, "Ask for fewer draws.")
        conditional.seed = arguments.seed(random_seed)

    def estimate(self, at: Mapping[str, Any] | None = None, **options: Any) -> Table:
        """Summarise the posterior with the sensitivity parameters held at given values.

        As `Problem.estimate`. A vector's name takes one value for all its elements, or one for
        each. ``mcse``, ``mcse_lower`` and ``mcse_upper`` are the Monte Carlo errors.
        """
        return super().estimate(self._family.layout.spread(at), **options)

    def sweep(
        self, grid: Mapping[str, ArrayLike], *, at: Mapping[str, Any] | None = None, **options: Any
    ) -> xr.Dataset:
        """Summarise it over every combination of values, as `Problem.sweep` does.

        A parameter that is named like a column, such as ``se``, gets the dimension ``se_value``.
        """
        return super().sweep(grid, at=self._family.layout.spread(at), **options)

    def bounds(self, ranges: Mapping[str, Any] | None = None, **options: Any) -> Table:
        """Bound each estimand, as `Problem.bounds` does.

        A vector's name gives each element that range. A parameter left out spans all its values,
        whatever the likelihood says of them. A note gives the Monte Carlo errors.
        """
        return super().bounds(self._family.layout.spread(ranges, whole=True), **options)

    def model(self, priors: Priors | None = None) -> pm.Model:
        """Return a copy of your model, with any other priors on the sensitivity parameters."""
        family = self._family
        return with_priors(family.model, self._prior_set(priors), family.priors, family.layout)

    complete_model = model

    def fit(
        self,
        priors: Priors | None = None,
        draws: int = 1000,
        chains: int = 4,
        sampler: str = "auto",
        random_seed: int | np.random.Generator | None = None,
        *,
        progressbar: bool = True,
        idata: xr.DataTree | None = None,
    ) -> Fit:
        """Sample the posterior, or take the draws that you have.

        Parameters
        ----------
        priors : mapping, optional
            As for `Problem.fit`. A sensitivity parameter left out keeps the model's prior.
        draws, chains, sampler, random_seed, progressbar
            As for `Problem.fit`.
        idata : xarray.DataTree, optional
            What ``pm.sample`` returned for this model. If the likelihood involves no sensitivity
            parameter, these draws also serve any ``priors``, and the bounds if none have been made.

        Returns
        -------
        Fit
        """
        if idata is not None:
            chains, draws = read_shape(idata)
        options = (draws, chains, sampler, random_seed, progressbar)
        return OwnFit(OwnPosterior(idata, self._family, self._prior_set(priors), *options), self)

    @property
    def _default_priors(self) -> dict[str, str]:
        return {", ".join(names): str(prior) for names, prior in self._family.priors.items()}

    def _prior_set(self, priors: Priors | None) -> PriorSet:
        family = self._family
        return read_priors(priors, family.priors, family.layout, family.parameters)

    def _imputed(self, draws: list[Values], rng: np.random.Generator) -> Iterator[Any]:
        raise InputError("Your model's unobserved values are among the draws in fit.idata.")

    def _tipping(self, curves: Curves, moved: Parameter) -> Array:
        """Look near the null first. With refits, go far out only if the estimate is closing in."""
        if self._family.is_costly and moved.reach > (near := NEAR * moved.scale):
            found = super()._tipping(curves, replace(moved, reach=near))
            if np.isfinite(found).all():
                return found
        found = super()._tipping(curves, moved)
        for _ in range(FURTHER_SEARCHES * (moved.name in self._family.conditional.informed)):
            edges = moved.stand_in([end for end in moved.range if np.isinf(end)])
            if np.isfinite(found).all() or not len(edges):
                break
            outer, inner = (curves(moved.null + part * (edges - moved.null)) for part in (1, 0.5))
            gain = np.sign(inner[0]) * (inner[0] - outer[0])
            if not ((gain > 0.05 * (outer[2] - outer[1])) & (np.abs(outer[0]) < 100 * gain)).any():
                break
            moved = replace(moved, reach=4 * moved.reach)
            found = np.where(np.isfinite(found), found, super()._tipping(curves, moved))
        return found

    def _columns(self, eta: Values, level: float, interval: str) -> dict[str, Array]:
        columns = super()._columns(eta, level, interval)
        summary = [columns[name] for name in ("estimate", "se", "mcse")]
        errors = {
            f"mcse_{k}": end_error(columns[k], *summary, level=level) for k in ("lower", "upper")
        }
        return columns | errors
