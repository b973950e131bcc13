"""One replication: simulate, hide, refit, and compare with the truth."""

from dataclasses import dataclass, replace

import numpy as np

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Values
from bayes_sens._engine.bounds import Region, extremes_by_draw, robust_interval
from bayes_sens._engine.direct import draw_identified
from bayes_sens._engine.prior_set import Priors, PriorSet
from bayes_sens._engine.problem import Problem
from bayes_sens._engine.search import Spans
from bayes_sens._errors import InputError
from bayes_sens._results.posterior import Posterior

FROM_PRIOR = "from prior"


@dataclass(frozen=True)
class Outcome:
    """What one replication found, by estimand."""

    truth: Array
    intervals: dict[str, Array]
    ranks: Array | None = None
    warned: bool = False


@dataclass(frozen=True)
class Experiment:
    """What all replications share."""

    problem: Problem
    priors: Priors | None
    spans: Spans
    truths: dict[str, dict[str, float]]
    level: float
    interval: str
    draws: int
    sampler: str

    def run(
        self, truth: str, rows: int, seeds: list[np.random.SeedSequence]
    ) -> list[Outcome | str]:
        """Run a batch. A simulated data set that the family refuses gives the message instead."""
        priors = self.problem._prior_set(self.truths[truth] if self.priors is None else self.priors)
        results: list[Outcome | str] = []
        for seed in seeds:
            rng = np.random.default_rng(seed)
            try:
                if truth == FROM_PRIOR:
                    results.append(self._rank(priors, rows, rng))
                else:
                    results.append(self._cover(priors, self.truths[truth], rows, rng))
            except InputError as error:
                results.append(str(error))
        return results

    def _true_values(self, priors: PriorSet, held: dict, rng: np.random.Generator) -> Values:
        """Draw what is not held from its stated prior; what has none takes its estimate."""
        problem = self.problem
        names = [
            name
            for name, entry in priors.entries.items()
            if name not in held and (name in problem.parameters or not entry.default)
        ]
        for _ in range(1000):
            drawn = {name: v[0] for name, v in priors.draw(names, rng, 1).items()}
            values = problem._fitted | drawn | {name: np.float64(v) for name, v in held.items()}
            if held or np.all(problem._is_allowed(xp.batched(values))):
                return values
        raise InputError("The data rule out nearly all of the prior.")

    def _rank(self, priors: PriorSet, rows: int, rng: np.random.Generator) -> Outcome:
        problem, truth = self.problem._simulate(rng, self._true_values(priors, {}, rng), rows)
        own_priors = problem._prior_set(self.priors)
        posterior = Posterior(problem, own_priors, self.draws, 1, self.sampler, rng, False)
        draws = posterior.estimands
        below, tied = (draws < truth).sum(0), (draws == truth).sum(0)
        ranks = (below + rng.random(len(truth)) * (tied + 1)) / (len(draws) + 1)
        # Other definitions of a quantile would lose coverage just because the chain is short.
        tails = [(1 - self.level) / 2, (1 + self.level) / 2]
        limits = np.quantile(draws, tails, axis=0, method="weibull")
        return Outcome(truth, {"posterior": limits}, ranks, bool(posterior.concerns))

    def _cover(self, priors: PriorSet, held: dict, rows: int, rng: np.random.Generator) -> Outcome:
        problem, truth = self.problem._simulate(rng, self._true_values(priors, held, rng), rows)
        spans = {
            name: (float(max(low, allowed[0])), float(min(high, allowed[1])))
            for name, (low, high) in self.spans.items()
            for allowed in [problem.parameters[name].range]
        }
        if any(low > high for low, high in spans.values()):
            raise InputError("The simulated data rule out the whole range.")
        region = problem._region(spans, self.level, self.interval)
        intervals = {"uncertainty": region.uncertainty, "uncertainty_pointwise": region.pointwise}
        if self._has_robust_posterior:
            defaults = problem._prior_set(self._identified_priors | held)
            values = draw_identified(problem, defaults, self.draws, rng)
            ends = extremes_by_draw(self._whole_region(problem), values)
            intervals["robust_posterior"] = robust_interval(ends, self.level)
        return Outcome(truth, intervals)

    def _whole_region(self, simulated: Problem) -> Region:
        """Return where to look for each draw's extremes; the original's region spares a search."""
        if self.problem._restricted:
            return simulated._region({}, self.level, "wald")
        return replace(self.problem._region({}, self.level, "wald"), problem=simulated)

    @property
    def _identified_priors(self) -> dict:
        names = {variable.name for variable in self.problem._variables}
        return {name: prior for name, prior in (self.priors or {}).items() if name in names}

    @property
    def _has_robust_posterior(self) -> bool:
        problem = self.problem
        if problem._informed or not problem.parameters:
            return False
        return bool(np.isfinite(problem._region({}, self.level, "wald").ignorance).any())
