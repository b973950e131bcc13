"""One replication: simulate, hide, refit, and compare with the truth."""

from dataclasses import dataclass, replace

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Values
from bayes_sens._core.errors import InputError
from bayes_sens._core.progress import progress_shown
from bayes_sens._estimation.family import Family
from bayes_sens._inference.bounds import Region, region_over
from bayes_sens._inference.direct import draw_identified
from bayes_sens._inference.fixed_limits import read_priors
from bayes_sens._inference.prior_set import Priors, PriorSet
from bayes_sens._inference.robust_posterior import extremes_by_draw, robust_interval
from bayes_sens._numerics.search import Spans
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

    family: Family
    priors: Priors | None
    spans: Spans
    truths: dict[str, dict[str, float]]
    level: float
    interval: str
    draws: int
    sampler: str

    @progress_shown(False)
    def run(
        self, truth: str, rows: int, seeds: list[np.random.SeedSequence]
    ) -> list[Outcome | str]:
        """Run a batch. A simulated data set that the family refuses gives the message instead."""
        priors = read_priors(
            self.family, self.truths[truth] if self.priors is None else self.priors
        )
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
        family = self.family
        names = [
            name
            for name, entry in priors.entries.items()
            if name not in held and (name in family.parameters or not entry.default)
        ]
        for _ in range(1000):
            drawn = {name: v[0] for name, v in priors.draw(names, rng, 1).items()}
            values = family.fitted | drawn | {name: np.float64(v) for name, v in held.items()}
            if held or np.all(family.is_allowed(xp.batched(values))):
                return values
        raise InputError("The data rule out nearly all of the prior.")

    def _rank(self, priors: PriorSet, rows: int, rng: np.random.Generator) -> Outcome:
        family, truth = self.family.simulate(rng, self._true_values(priors, {}, rng), rows)
        own_priors = read_priors(family, self.priors)
        posterior = Posterior(family, own_priors, self.draws, 1, self.sampler, rng, False)
        draws = posterior.estimands
        below = (draws < truth).sum(0)
        tied = (draws == truth).sum(0)
        ranks = (below + rng.random(len(truth)) * (tied + 1)) / (len(draws) + 1)
        # Other definitions of a quantile would lose coverage just because the chain is short.
        tails = [(1 - self.level) / 2, (1 + self.level) / 2]
        limits = np.quantile(draws, tails, axis=0, method="weibull")
        return Outcome(truth, {"posterior": limits}, ranks, bool(posterior.concerns))

    def _cover(self, priors: PriorSet, held: dict, rows: int, rng: np.random.Generator) -> Outcome:
        family, truth = self.family.simulate(rng, self._true_values(priors, held, rng), rows)
        spans = {
            name: (float(max(low, allowed[0])), float(min(high, allowed[1])))
            for name, (low, high) in self.spans.items()
            for allowed in [family.parameters[name].range]
        }
        if any(low > high for low, high in spans.values()):
            raise InputError("The simulated data rule out the whole range.")
        region = region_over(family, spans, self.level, self.interval)
        intervals = {"uncertainty": region.uncertainty, "uncertainty_pointwise": region.pointwise}
        if self._has_robust_posterior:
            defaults = read_priors(family, self._identified_priors | held)
            values = draw_identified(family, defaults, self.draws, rng)
            ends = extremes_by_draw(self._whole_region(family), values)
            intervals["robust_posterior"] = robust_interval(ends, self.level)
        return Outcome(truth, intervals)

    def _whole_region(self, simulated: Family) -> Region:
        """Return where to look for each draw's extremes; the original's region spares a search."""
        if self.family.restricted:
            return region_over(simulated, {}, self.level, "wald")
        return replace(region_over(self.family, {}, self.level, "wald"), family=simulated)

    @property
    def _identified_priors(self) -> dict:
        names = {variable.name for variable in self.family.variables}
        return {name: prior for name, prior in (self.priors or {}).items() if name in names}

    @property
    def _has_robust_posterior(self) -> bool:
        family = self.family
        if family.informed or not family.parameters:
            return False
        return bool(np.isfinite(region_over(family, {}, self.level, "wald").ignorance).any())
