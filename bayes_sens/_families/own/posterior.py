"""The posterior of a user's model: sampled here, or given."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from bayes_sens._api.fit import Fit
from bayes_sens._core.arrays import Array, Values
from bayes_sens._core.errors import InputError, listing
from bayes_sens._core.terms import stored_name
from bayes_sens._families.own import given
from bayes_sens._families.own.conditional import flat_draws
from bayes_sens._families.own.graph import NOISE, Graph, Impossible
from bayes_sens._families.own.model import Own
from bayes_sens._families.own.priors import InModel, with_priors
from bayes_sens._families.own.reading import axes
from bayes_sens._families.own.sampling import Sampler
from bayes_sens._inference.direct import MOST_PARETO_K, Sample, pareto_k
from bayes_sens._inference.graphs import UNCOMPILED, plain
from bayes_sens._inference.nuts import sample_stats
from bayes_sens._inference.prior_set import PriorSet
from bayes_sens._priors.interpreter import using_pytensor
from bayes_sens._results import diagnostics
from bayes_sens._results.posterior import PRIOR_DRAWS, Posterior

MOST_DERIVED = 20_000_000  # Numbers in the draws of one variable that nobody asked for.


class OwnPosterior(Posterior):
    """Draws of every variable of the model, and of each element that has a name of its own."""

    family: Own

    def __init__(self, trace: Any, *arguments: Any) -> None:
        self._trace = trace
        super().__init__(*arguments)

    @cached_property
    def model(self) -> pm.Model:
        family = self.family
        return with_priors(family.model, self.priors, family.priors, family.layout)

    def _sample(self, sampler: str) -> None:
        family = self.family
        graph = family.graph
        rng = self.rng("own")
        entries = self.priors.covering(family.parameters)
        restated = any(entry.prior is not family.priors.get(entry.names) for entry in entries)
        informed = family.conditional.informed
        fixed = self.priors.fixed
        # The parameters' priors can be drawn apart from the data.
        apart = set(informed) <= set(fixed) and not any(
            isinstance(e.prior, InModel) for e in entries
        )
        self.is_separable = not family.informed
        if self._trace is not None:
            if restated and (informed or not apart):
                raise InputError(
                    "Your draws are those of the model's own priors, which affect the rest of its "
                    "posterior. Give priors or idata, not both."
                )
            values = given.read_draws(family, self._trace, needs_all=restated)
            sample = Sample({}, "given", sample_stats(self._trace), acceptance=np.nan)
            values |= flat_draws(sample, self.shape, rng)
            self.is_separable &= set(graph.sampled) <= set(values)
            if self.is_separable:
                family.conditional.adopt({k: values[k] for k in (*graph.sampled, NOISE)})
            if restated:
                values = {name: values[name] for name in (*graph.sampled, NOISE)}
            self._trace = None
        else:
            restated = apart
            held = {k: v[0] for k, v in self._drawn(rng, 1).items()} if informed and apart else None
            runner = family.conditional.sampler
            if not apart:
                graph = Graph(self.model, {}, graph.starts)
                runner = runner if graph.sampled == runner.graph.sampled else Sampler(graph)
            try:
                sample = runner.run(held, self.shape, rng, sampler)
            except Impossible as error:
                raise InputError(
                    "The model has no finite density where the sampler starts. Check the priors, "
                    "and see model.debug()."
                ) from error
            values = flat_draws(sample, self.shape, rng)
        if restated:
            values |= self._drawn(rng, len(values[NOISE]))
        self._finish(sample, graph, values)

    def _drawn(self, rng: np.random.Generator, count: int) -> Values:
        """Draw the held variables from their priors, with any joint variable that they have."""
        columns = self.priors.draw(self.family.parameters, rng, count)
        values = self.family.layout.join(columns)
        for entry in self.priors.covering(self.priors.varying):
            if entry.names not in map(tuple, self.family.layout.elements.values()):
                values[f"{entry.variable}_prior"] = entry.join(columns)
        return values

    def _finish(self, sample: Sample, graph: Graph, values: Values) -> None:
        family = self.family
        first = [*family.wanted.shapes, *family.layout.shapes]
        count = len(values[NOISE])
        rest = [*graph.simulated, *(x.name for x in graph.model.deterministics)]
        rest = [name for name in rest if count * graph.cost_of([name]) <= MOST_DERIVED]
        absent = [name for name in dict.fromkeys([*first, *rest]) if name not in values]
        if sample.sampler == "given":
            absent = [name for name in absent if name in first]
        try:
            values |= graph.evaluate(absent, values) if absent else {}
        except Impossible as error:
            raise InputError(
                "Some values from the priors give a variable an impossible distribution. Keep the "
                "priors to the values that the model allows."
            ) from error
        values |= {name: 1.0 * values[name] for name in first}
        self._variables = [k for k in dict.fromkeys([*first, *values]) if k != NOISE]
        self.sample = Sample({}, **{k: v for k, v in vars(sample).items() if k != "values"})
        self.values = values | family.layout.split(values) | family.wanted.split(values)
        self.estimands = family.wanted.stack(values).T
        scalars = [k for k in graph.sampled if k in values and values[k].ndim == 1]
        others = {name: 1.0 * values[name].reshape(self.shape) for name in scalars}
        self.concerns = diagnostics.concerns(
            sample, self.watched | others, diagnostics.REPARAMETERISE
        )

    @cached_property
    def identified(self) -> Values:
        """The draws that the estimands need besides the sensitivity parameters."""
        if not self.is_separable:
            return self.family.conditional.reference
        return {name: self.values[name] for name in (*self.family.graph.sampled, NOISE)}

    def under(self, priors: PriorSet, rng: np.random.Generator) -> Array | None:
        """Reweight the draws to other priors, or draw where those hold every parameter."""
        family = self.family
        if not priors.varying:
            point = np.array([priors.fixed[name] for name in family.parameters])
            values, weights = family.conditional.weighted(point)
            draws = family.conditional.results(values, family.conditional.held(point)).T
            return draws if weights is None else rng.choice(draws, len(draws), p=weights)
        logs = np.zeros(len(self.estimands))
        for entry in priors.covering(priors.varying):
            x = entry.join(self.values)
            old = self.priors.entries[entry.names[0]].prior
            if (entry.prior.low < old.low).any() or (entry.prior.high > old.high).any():
                return None
            logs += entry.prior.log_density(x) - old.log_density(x)
        weights = np.exp(logs - logs.max())
        is_good = weights.sum() ** 2 > 200 * (weights**2).sum() and pareto_k(logs) < MOST_PARETO_K
        return rng.choice(self.estimands, len(logs), p=weights / weights.sum()) if is_good else None

    @cached_property
    @using_pytensor()
    def prior_values(self) -> Values:
        """Draws from the prior of the estimands and the parameters, as far as it is proper."""
        family = self.family
        rng = self.rng("prior")
        names = list(dict.fromkeys([*family.wanted.shapes, *family.layout.shapes]))
        with suppress(NotImplementedError, ValueError), np.errstate(all="ignore"):
            variables = plain([self.model[name] for name in names])
            draws = pm.draw(variables, PRIOR_DRAWS, random_seed=rng, mode=UNCOMPILED)
            return dict(zip(names, draws, strict=True))
        return family.layout.join(self.priors.draw(family.parameters, rng, PRIOR_DRAWS))

    def dataset(self, values: Values, chains: int) -> xr.Dataset:
        count = len(next(iter(values.values())))
        coords = {"chain": np.arange(chains), "draw": np.arange(count // chains)}
        arrays = {
            name: values[name].reshape(chains, -1, *values[name].shape[1:])
            for name in self._variables
            if name in values
        }
        return self._labelled(arrays, coords).assign_attrs(inference_library="bayes_sens")

    def _labelled(self, arrays: Values, leading: dict[str, Array]) -> xr.Dataset:
        variables = {}
        coords = dict(leading)
        for name, array in arrays.items():
            own = axes(self.family.model, name, array.shape[len(leading) :])
            coords |= (own := {stored_name(dim): labels for dim, labels in own.items()})
            variables[stored_name(name)] = ((*leading, *own), array)
        return xr.Dataset(variables, coords)

    def observed_data(self) -> xr.Dataset:
        return self._labelled(given.observed_values(self.family.model), {})


class OwnFit(Fit):
    """A fit whose further ArviZ groups come from PyMC itself."""

    @using_pytensor()
    def _add_group(self, make: Callable[[Posterior], xr.Dataset]) -> xr.DataTree:
        if (name := make.__name__) in self.idata.children:
            return self.idata
        if not self.model.observed_RVs:
            raise InputError(
                "The model has no observed variables, and so no separate observations."
            )
        drawn = self.idata.children["posterior"].data_vars
        if absent := [rv.name for rv in self.model.free_RVs if rv.name not in drawn]:
            raise InputError(f"idata has no usable draws of {listing(absent)}. Fit without it.")
        options: dict[str, Any] = {"model": self.model, "progressbar": False}
        if name == "posterior_predictive":
            options |= {"random_seed": self._live(name).rng(name), "extend_inferencedata": True}
            pm.sample_posterior_predictive(self.idata, **options)
        elif name == "log_prior":
            pm.stats.compute_log_prior(self.idata, **options)
        else:
            pm.stats.compute_log_likelihood(self.idata, **options)
        return self.idata
