"""Sampling the variables that the data inform, with the model compiled at most once."""

import warnings
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm

from bayes_sens._core.arrays import Values
from bayes_sens._core.errors import InputError
from bayes_sens._families.own.graph import Graph, Impossible
from bayes_sens._families.own.laplace import NearlyNormal, nearly_normal
from bayes_sens._families.own.reading import only
from bayes_sens._inference.direct import BlockSampler, Sample
from bayes_sens._inference.nuts import sample_stats
from bayes_sens._inference.prior_set import PriorSet
from bayes_sens._priors.interpreter import using_pytensor

TARGET_ACCEPT = 0.9
LEAST_ACCEPTANCE = 0.6  # Of the direct sampler, unless it is asked for.


class Sampler:
    """Draws a graph's sampled variables, wherever the others are held."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def __getstate__(self) -> dict[str, Any]:
        return {"graph": self.graph}

    @cached_property
    @using_pytensor()
    def _model(self) -> pm.Model:
        return only(self.graph.model, self.graph.posterior_terms)

    @cached_property
    def _starts(self) -> dict[str, Any]:
        return {k: start for k, start in self.graph.starts.items() if k in self.graph.sampled}

    def _used(self, held: Values) -> Values:
        return {name: v for name, v in held.items() if name in self._model.named_vars}

    @cached_property
    def _nearly_normal(self) -> NearlyNormal | None:
        return nearly_normal(self._model, self._starts, self.graph.cost)

    @property
    def is_direct(self) -> bool:
        """Whether a posterior that no held value affects is expected to need no chains."""
        return not self.graph.sampled or (self.graph.is_continuous and bool(self._nearly_normal))

    @cached_property
    @using_pytensor()
    def _compiled(self) -> Any:
        import nutpie  # It takes a second to import.

        options: dict[str, Any] = {"initial_points": self._starts, "var_names": self.graph.sampled}
        return nutpie.compile_pymc_model(self._model, **options)

    def run(
        self, held: Values | None, shape: tuple[int, int], rng: np.random.Generator, method: str
    ) -> Sample:
        """Return chains. ``held`` is None where the posterior is the same at every value."""
        if not self.graph.sampled:
            return Sample({})
        if method != "nuts" and held is None and self.is_direct and (block := self._nearly_normal):
            sample = BlockSampler(block, PriorSet({}, {}, block.variables), rng).run(*shape)
            if method == "direct" or (sample.acceptance > LEAST_ACCEPTANCE and not sample.poor):
                sample.values = block.natural(sample.values)
                return sample
        if method == "direct":
            raise InputError("This model's posterior cannot be drawn directly. Use sampler='auto'.")
        with warnings.catch_warnings():
            # The callers make their own checks.
            warnings.simplefilter("ignore", RuntimeWarning)
            trace = self._trace(self._used(held or {}), *shape, int(rng.integers(2**31)))
        values = {name: trace["posterior"][name].values for name in self.graph.sampled}
        return Sample(values, "nuts", sample_stats(trace), acceptance=np.nan)

    def _trace(self, held: Values, chains: int, draws: int, seed: int) -> Any:
        if not self.graph.is_continuous:
            return self._with_discrete_steps(held, chains, draws, seed)
        import nutpie

        compiled = self._compiled
        names = {variable.name for variable in compiled.shared_var_keys}
        compiled = compiled.with_data(**{name: v for name, v in held.items() if name in names})
        options: dict[str, Any] = {"save_warmup": False, "target_accept": TARGET_ACCEPT}
        options["tune"] = int(np.clip(0.5 * draws, 250, 1000))
        try:
            return nutpie.sample(
                compiled, draws=draws, chains=chains, seed=seed, progress_bar=False, **options
            )
        except RuntimeError as error:  # No starting point has a finite density.
            raise Impossible from error

    @using_pytensor()
    def _with_discrete_steps(self, held: Values, chains: int, draws: int, seed: int) -> Any:
        pm.set_data(held, model=self._model)
        options: dict[str, Any] = {"compute_convergence_checks": False, "initvals": self._starts}
        try:
            return pm.sample(
                draws,
                chains=chains,
                cores=1,
                model=self._model,
                random_seed=seed,
                quiet=True,
                **options,
            )
        except pm.exceptions.SamplingError as error:
            raise Impossible from error
