"""The posterior as the prior on the sensitivity parameters shrinks to the assumption, or grows."""

from copy import copy
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

from bayes_sens._core.arrays import Array, Tensor
from bayes_sens._core.errors import InputError
from bayes_sens._core.progress import progress
from bayes_sens._core.terms import Parameter
from bayes_sens._inference.arguments import check_interval
from bayes_sens._inference.prior_set import Entry, PriorSet
from bayes_sens._priors.priors import Fixed, Prior
from bayes_sens._results.centres import centres
from bayes_sens._results.posterior import Posterior
from bayes_sens._results.profiles import COLUMNS

COSTLY = 50  # Array elements for each draw, beyond which fewer scales are tried.


class Stretched(Prior):
    """A prior stretched about the parameters' nulls, and truncated to their supports."""

    def __init__(
        self, base: Prior, parameters: list[Parameter], null: Array, factor: float
    ) -> None:
        self.base = base
        self.null = null
        self.factor = factor
        self.shape = base.shape
        least, greatest = np.reshape(
            np.transpose([p.support for p in parameters]), (2, *base.shape)
        )
        self.low = np.maximum(self._stretch(base.low), least)
        self.high = np.minimum(self._stretch(base.high), greatest)
        self._kept = self._inside(self._stretch(base.sample))
        if len(self._kept) < 0.05 * len(base.sample):
            raise InputError("At this scale the prior lies outside the allowable range.")

    def _stretch(self, x: Any) -> Any:
        return self.null + self.factor * (x - self.null)

    def _inside(self, x: Array) -> Array:
        return x[((x >= self.low) & (x <= self.high)).reshape(len(x), -1).all(1)]

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        """Resample the part of the base prior's large sample that stays inside the supports."""
        return self._kept[rng.integers(len(self._kept), size=count)]

    def log_density(self, x: Array) -> Array:
        """Return the base prior's density at the points that stretch to these."""
        return self.base.log_density(self.null + (x - self.null) / self.factor)

    def declare(self, name: str, **options: Any) -> Tensor:
        """Declare the base prior, and stretch it."""
        x = self._stretch(self.base.declare(f"{name}_unstretched", **options))
        inside = ((x >= self.low) & (x <= self.high)).all()
        penalty: Tensor = pt.where(inside, 0.0, -np.inf)
        pm.Potential(f"{name}_inside", penalty)
        return pm.Deterministic(name, x)


def stretched(priors: PriorSet, factor: float) -> PriorSet:
    """Stretch every distribution on a sensitivity parameter. Fixed values stay as they are."""
    result = copy(priors)
    result.entries = dict(priors.entries)
    for entry in priors.covering(priors.varying):
        parameters = [priors.parameters[name] for name in entry.names]
        if not all(p.optional for p in parameters):
            nulls = np.reshape([np.nan_to_num(p.null) for p in parameters], entry.prior.shape)
            prior = Stretched(entry.prior, parameters, nulls, factor) if factor else Fixed(nulls)
            result.entries |= dict.fromkeys(entry.names, Entry(entry.names, prior))
    return result


def by_prior_scale(posterior: Posterior, scales: list[float] | None, level: float) -> xr.Dataset:
    """Tabulate the posterior mean and interval at multiples of the prior's scale.

    A scale at which the data rule the prior out, or the direct sampler does poorly, gives NaN.
    """
    check_interval(level, "auto")
    family = posterior.family
    entangled = not posterior.is_separable or family.restricted
    if scales is None:
        count = 9 if family.cost > COSTLY else 17
        scales = [0, 0.25, 0.5, 1, 1.5, 2] if entangled else np.linspace(0, 2, count).tolist()
    values = np.full((3, len(scales), len(family.estimands)), np.nan)
    for i, factor in progress(list(enumerate(scales)), "Prior scales"):
        try:
            with np.errstate(invalid="ignore"):
                draws = _draws(posterior, factor, entangled)
        except InputError:
            continue
        if draws is not None:
            values[0, i] = centres(draws, family.estimands.values())[0]
            values[1:, i] = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], 0)
    coords = {"column": COLUMNS, "scale": scales, "estimand": list(family.estimands)}
    return xr.Dataset({"values": (tuple(coords), values)}, coords)


def _draws(posterior: Posterior, factor: float, entangled: bool) -> Array | None:
    family = posterior.family
    rng = posterior.rng("scales")
    if factor == 1:
        return posterior.estimands
    if entangled:
        return posterior.under(stretched(posterior.priors, factor), rng)
    # The identified draws do not depend on this prior, so only the parameters' draws move.
    eta = {name: posterior.values[name] for name in family.parameters}
    inside = np.ones(len(posterior.estimands), dtype=bool)
    for name in posterior.priors.varying:
        parameter = family.parameters[name]
        eta[name] = parameter.null + factor * (eta[name] - parameter.null)
        inside &= (eta[name] >= parameter.support[0]) & (eta[name] <= parameter.support[1])
    return family.estimand_values(posterior.identified | eta)[inside]
