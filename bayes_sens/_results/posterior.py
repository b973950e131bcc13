"""Sampling a problem, and turning the draws into ArviZ groups."""

import json
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from bayes_sens._core.arrays import Array, Values
from bayes_sens._core.errors import InputError, check_choice, check_count, check_size
from bayes_sens._core.progress import progress_shown
from bayes_sens._core.terms import stored_name
from bayes_sens._estimation.family import Family
from bayes_sens._inference.allowed import draw_from_prior
from bayes_sens._inference.arguments import seed
from bayes_sens._inference.direct import Sample, sample_directly
from bayes_sens._inference.model import build_model
from bayes_sens._inference.nuts import sample_by_nuts
from bayes_sens._inference.prior_set import PriorSet
from bayes_sens._results import diagnostics

MOST_NUMBERS = 400_000_000  # Draws times variables.
PRIOR_DRAWS = 500  # As in PyMC.


def finding_key(function: Callable[..., Any], arguments: dict[str, Any]) -> str:
    """Name a finding by the function and the arguments that make it."""
    return json.dumps([function.__name__, arguments], sort_keys=True, default=float)


class Posterior:
    """The draws of one fit, with the live problem and priors from which more can be computed."""

    def __init__(
        self,
        family: Family,
        priors: PriorSet,
        draws: int,
        chains: int,
        sampler: str,
        random_seed: int | np.random.Generator | None,
        progressbar: bool,
    ) -> None:
        check_choice("sampler", sampler, ("auto", "direct", "nuts"))
        self.shape = (check_count("chains", chains), check_count("draws", draws, least=10))
        numbers = chains * draws * (family.width + len(family.estimands) + 30)
        check_size("numbers to hold the draws", numbers, MOST_NUMBERS, "Ask for fewer draws.")
        self.family = family
        self.priors = priors
        self.progressbar = progressbar
        self.seed = seed(random_seed)
        self.is_separable = not family.informed
        """Whether the parameters of one draw can be paired with the `identified` of another."""
        self.concerns: list[str] = []
        self.findings: dict[str, Any] = {}
        with progress_shown(progressbar):
            self._sample(sampler)

    def _sample(self, sampler: str) -> None:
        family = self.family
        priors = self.priors
        chains, draws = self.shape
        if sampler != "nuts":
            rng = self.rng("direct")
            self._adopt(sample_directly(family, priors, chains, draws, rng))
        if sampler == "nuts" or (sampler == "auto" and self.concerns):
            if not self.model.free_RVs:
                raise InputError("Every parameter is fixed, so NUTS has nothing to sample.")
            rng = self.rng("nuts")
            self._adopt(sample_by_nuts(self.model, priors, chains, draws, rng, self.progressbar))

    def __getstate__(self) -> dict[str, Any]:
        # A model with custom densities does not pickle; it is rebuilt when needed.
        return {name: v for name, v in vars(self).items() if name != "model"}

    def rng(self, purpose: str) -> np.random.Generator:
        """Return a generator that depends on the seed and the purpose, not on earlier calls."""
        return np.random.default_rng([self.seed, *purpose.encode()])

    def finding(self, function: Callable[..., Any], **arguments: Any) -> Any:
        """Return ``function(self, **arguments)``, computed once."""
        key = finding_key(function, arguments)
        if key not in self.findings:
            with progress_shown(self.progressbar):
                self.findings[key] = function(self, **arguments)
        return self.findings[key]

    def _adopt(self, sample: Sample) -> None:
        self.sample = sample
        flat = {name: v.reshape(-1, *v.shape[2:]) for name, v in sample.values.items()}
        if sample.sampler == "nuts":
            flat = self.family.derive(flat)
        self.values = flat
        """Every variable and quantity, with the chains laid end to end."""
        self.estimands: Array = self.family.stack(self.values)
        self.concerns = diagnostics.concerns(sample, self.watched)

    @cached_property
    def identified(self) -> Values:
        """The draws that the map needs besides the sensitivity parameters."""
        names = self.family.prepare(self.family.fitted)
        return {name: self.values[name] for name in names}

    def under(self, priors: PriorSet, rng: np.random.Generator) -> Array | None:
        """Return draws of the estimands under other priors, if they can be made quickly."""
        sample = sample_directly(self.family, priors, 2, 1000, rng)
        flat = {name: v.reshape(-1, *v.shape[2:]) for name, v in sample.values.items()}
        return None if sample.poor else self.family.stack(flat)

    @property
    def watched(self) -> Values:
        """Each estimand and each sensitivity parameter that varies, as (chain, draw)."""
        columns = dict(zip(self.family.estimands, self.estimands.T, strict=True))
        for name in self.family.parameters:
            if np.ptp(self.values[name]) > 0:
                columns[name] = self.values[name]
        return {name: column.reshape(self.shape) for name, column in columns.items()}

    @cached_property
    def model(self) -> pm.Model:
        """The PyMC model, built when first needed."""
        return build_model(self.family, self.priors)

    @cached_property
    def prior_values(self) -> Values:
        """Draws from the prior, within the allowable range, and the quantities that they imply."""
        family = self.family
        rng = self.rng("prior")
        # Where preparing a draw is costly, a few are made and each is used several times.
        prepares = len(self.identified) > len(family.variables)
        count = int(np.clip(5e4 / family.cost, 25, PRIOR_DRAWS)) if prepares else PRIOR_DRAWS
        values = self.priors.draw([v.name for v in family.variables], rng, count)
        with np.errstate(all="ignore"), progress_shown(False):
            values = draw_from_prior(family, self.priors, family.prepare(values), rng, PRIOR_DRAWS)
            derived = values | family.in_chunks(family.quantities, values)
        usable = np.isfinite(family.stack(derived)).all(1)
        return {name: v[usable] for name, v in derived.items()}

    def dataset(self, values: Values, chains: int) -> xr.Dataset:
        """Label flat draws with the model's names, dimensions and coordinates."""
        family = self.family
        first = [*(e.variable for e in family.estimands.values()), *family.parameters]
        variables = {
            stored_name(name): (
                ("chain", "draw", *family.dims.get(name, ())),
                values[name].reshape(chains, -1, *values[name].shape[1:]),
            )
            for name in dict.fromkeys([*first, *values])
        }
        coords = dict(family.coords)
        for entry in self.priors.covering(family.parameters):
            if len(entry.names) > 1:
                joint = np.stack([values[name] for name in entry.names], axis=-1)
                label = entry.variable
                joint = joint.reshape(chains, -1, len(entry.names))
                variables[label] = (("chain", "draw", f"{label}_dim_0"), joint)
                coords[f"{label}_dim_0"] = list(entry.names)
        used = {dim for dims, _ in variables.values() for dim in dims}
        draws = len(next(iter(values.values()))) // chains
        coords = {"chain": np.arange(chains), "draw": np.arange(draws)} | coords
        labels = {dim: np.asarray(v) for dim, v in coords.items() if dim in used}
        return xr.Dataset(variables, labels, attrs={"inference_library": "bayes_sens"})

    def observed_data(self) -> xr.Dataset:
        """Label what the likelihood observes."""
        observed: dict[str, Any] = {}
        for block in self.family.blocks:
            observed |= block.observed()
        used = {dim for dims, _ in observed.values() for dim in dims}
        coords = {k: np.asarray(v) for k, v in self.family.coords.items() if k in used}
        return xr.Dataset(observed, coords)

    def tree(self) -> xr.DataTree:
        """Assemble the ArviZ groups."""
        posterior = self.dataset(self.values, self.shape[0])
        stats = {"diverging": np.zeros(self.shape, dtype=bool)} | self.sample.stats
        auxiliary = [v.name for v in self.family.variables if v.auxiliary]
        axes = [v.dimension for v in self.family.variables if v.auxiliary and v.dimension]

        def readable(draws: xr.Dataset) -> xr.Dataset:
            return draws.drop_vars([*auxiliary, *axes])

        groups = {
            "posterior": readable(posterior).assign_attrs(sampler=self.sample.sampler),
            "prior": readable(self.dataset(self.prior_values, 1)),
            "sample_stats": xr.Dataset(
                {name: (("chain", "draw"), v) for name, v in stats.items()},
                coords={dim: posterior[dim].values for dim in ("chain", "draw")},
            ),
            "observed_data": self.observed_data(),
        } | ({"auxiliary": posterior[auxiliary]} if auxiliary else {})
        return xr.DataTree(children={name: xr.DataTree(group) for name, group in groups.items()})
