"""The direct sampler: exact draws where they exist, independence Metropolis elsewhere."""

from dataclasses import dataclass, field

import numpy as np

from bayes_sens._core.arrays import Array, Values
from bayes_sens._core.errors import InputError
from bayes_sens._estimation.blocks import Block
from bayes_sens._estimation.family import Family
from bayes_sens._inference.prior_set import PriorSet
from bayes_sens._inference.proposal import Mixture, efficiency, tempered
from bayes_sens._inference.target import Target
from bayes_sens._priors.priors import LEAST_MASS, Fixed

WARM_UP = 25
MOST_RETRIES = 3
GOOD_EFFICIENCY = 0.65
LEAST_EFFICIENCY = 0.08
MOST_PARETO_K = 0.7
MOST_WEIGHT = 0.012  # The share of the posterior that one proposal may stand for.
LONGEST_RUN = 100_000  # Draws a chain in one batch, which bounds memory.


@dataclass
class Sample:
    """Posterior draws with axes (chain, draw, ...), and how they were made."""

    values: Values
    sampler: str = "direct"
    stats: Values = field(default_factory=dict)
    acceptance: float = 1.0
    """The share of Metropolis proposals accepted; 1 for exact draws."""
    pareto_k: float = np.nan
    allowed_mass: float = 1.0
    """The share of the prior that the data allow."""
    poor: bool = False


class BlockSampler:
    """Draws one block's variables, with the sensitivity parameters that it informs."""

    def __init__(self, block: Block, priors: PriorSet, rng: np.random.Generator) -> None:
        self.block = block
        self.rng = rng
        self.priors = {v.name: priors.entries[v.name].prior for v in block.variables}
        for prior in self.priors.values():
            prior.require_density("a parameter that the data inform")
        self._prior_set = priors
        self._mixture: Mixture | None = None
        self._conjugate = block.conjugate and not any(
            isinstance(prior, Fixed) for prior in self.priors.values()
        )
        self._thin = 1

    def run(self, chains: int, length: int) -> Sample:
        """Return chains of the given length."""
        exact = self.block.draw_exact(self.rng, chains * length, self.priors)
        if exact is not None:
            return Sample({k: v.reshape(chains, length, *v.shape[1:]) for k, v in exact.items()})
        if self._conjugate:
            values, reference = self.block.draw_reference(self.rng, chains * (WARM_UP + length))
            weights = sum(p.log_density(values[k]) for k, p in self.priors.items()) - reference
            if np.isfinite(weights).any() and efficiency(weights) > GOOD_EFFICIENCY:
                return self._metropolis(values, weights, chains)
            self._conjugate = False  # The user's prior pulls far from the reference posterior.
        if self._mixture is None:
            self._target = Target(self.block, self._prior_set, self.rng)
            if not self._target.size:
                return self._metropolis(
                    self._target.values(np.zeros((chains * (WARM_UP + length), 0))),
                    np.zeros(chains * (WARM_UP + length)),
                    chains,
                )
            self._mixture = self._target.laplace()
            z, weights = self._tune(self._mixture, chains * (WARM_UP + length))
        else:
            z, weights = self._propose(self._mixture, chains * (WARM_UP + length) * self._thin)
        return self._metropolis(self._target.values(z), weights, chains)

    def _propose(self, mixture: Mixture, count: int) -> tuple[Array, Array]:
        z = mixture.draw(self.rng, count)
        density = self._target.log_density(z)
        if np.isneginf(density).all():
            raise InputError("The model rules out every value that these priors allow together.")
        return z, np.maximum(density - mixture.log_density(z), -1e300)

    def _tune(self, mixture: Mixture, count: int) -> tuple[Array, Array]:
        """Refit the proposal to its weighted draws until it is good; return the final draws."""
        size = self._target.size
        # A large sample's posterior is nearly normal, so its first try is usually the last.
        pilot = int(np.clip(120 * size, 2000, 8000))
        first = count if self.block.cost > 10_000 else min(count, pilot)
        best = mixture
        best_efficiency = 0.0
        for attempt in range(7):
            z, weights = self._propose(mixture, pilot if attempt else first)
            achieved = efficiency(weights)
            if achieved > GOOD_EFFICIENCY:
                return self._run_in_full(mixture, achieved, count, (z, weights))
            if achieved > best_efficiency:
                best = mixture
                best_efficiency = achieved
            shares = tempered(weights, min(20 * size, len(z) / 4))
            components = int(np.clip(1 / (shares**2).sum() / (25 + 2 * size**2), 1, 4 + attempt))
            mixture = mixture.split(components).refitted(
                z, shares, steps=6 if components > 1 else 1
            )
            if achieved > 0.4 and attempt:
                best = mixture  # Fitted to good weights, it needs no further trial.
                break
        return self._run_in_full(best, best_efficiency, count)

    def _run_in_full(
        self,
        mixture: Mixture,
        expected: float,
        count: int,
        pilot: tuple[Array, Array] | None = None,
        failed: tuple[tuple[Array, Array], ...] = (),
    ) -> tuple[Array, Array]:
        """Propose enough for the efficiency expected; widen and repeat if a tail was missed."""
        self._mixture = mixture
        self._thin = int(np.clip(np.ceil(0.38 / expected), 1, 6))
        z, weights = pilot or (np.zeros((0, self._target.size)), np.zeros(0))
        if (wanted := count * self._thin) > len(z):
            more = self._propose(mixture, wanted - len(z))
            z = np.vstack([z, more[0]])
            weights = np.append(weights, more[1])
        z = z[:wanted]
        weights = weights[:wanted]
        if len(failed) == MOST_RETRIES or _largest_share(weights) < MOST_WEIGHT / 3:
            return z, weights
        # Every failed run is kept for the refit, or a tail that one of them found would be lost.
        heaviest = z[weights.argmax()]
        failed = (*failed, (z, weights))
        z, weights = map(np.concatenate, zip(*failed, strict=True))
        # Fitting to the squared weights as well spreads the proposal towards the heavy ones.
        least = min(20 * z.shape[1], len(z) / 4)
        shares = (tempered(weights, least) + tempered(2 * weights, least / 4)) / 2
        wider = mixture.split(2).with_component(heaviest, self._target.local_root(heaviest))
        wider = wider.refitted(z, shares, steps=4)
        return self._run_in_full(wider, 0.39 / (self._thin + 1), count, failed=failed)

    def _metropolis(self, values: Values, log_weights: Array, chains: int) -> Sample:
        """Run independence Metropolis over proposals that are already drawn and weighed."""
        # A chain moves when the proposal's weight over a uniform draw beats the current weight.
        offers = (log_weights + self.rng.exponential(size=len(log_weights))).tolist()
        weights = log_weights.tolist()
        length = len(log_weights) // chains
        states = np.empty(len(weights), dtype=int)
        for start in range(0, len(weights), length):
            current = start
            for i in range(start, start + length):
                if offers[i] > weights[current]:
                    current = i
                states[i] = current
        moved = (states == np.arange(len(states))).reshape(chains, length)
        kept = (slice(None), slice(WARM_UP * self._thin, None, self._thin))
        chosen = states.reshape(chains, length)[kept]
        achieved = efficiency(log_weights)
        tail_index = pareto_k(log_weights) if achieved < 0.9 else np.nan
        # A large k matters only if some proposal really does carry much of the weight.
        heavy = tail_index > MOST_PARETO_K and _largest_share(log_weights) > MOST_WEIGHT
        return Sample(
            {name: v[chosen] for name, v in values.items()},
            stats={"accepted": moved[kept]},
            acceptance=float(moved.mean()),
            pareto_k=tail_index,
            poor=bool(heavy or achieved < LEAST_EFFICIENCY),
        )


def _largest_share(log_weights: Array) -> float:
    """Return the heaviest proposal's share of the weight, scaled to a run of 4,000 if shorter."""
    return float(min(len(log_weights) / 4000, 1) / np.exp(log_weights - log_weights.max()).sum())


def pareto_k(log_weights: Array) -> float:
    """Return the shape of the upper tail of some importance weights."""
    from arviz_stats.base.array import array_stats

    # ArviZ negates its input.
    with np.errstate(all="ignore"):
        bounded = np.maximum(log_weights, log_weights.max() - 700)
        return float(array_stats.psislw(-bounded)[1])


def sample_directly(
    family: Family,
    priors: PriorSet,
    chains: int,
    draws: int,
    rng: np.random.Generator,
) -> Sample:
    """Draw each block and each remaining prior independently, and keep what the data allow.

    The sample also holds the estimands, and the other quantities that the family derives.
    """
    samplers = [BlockSampler(block, priors, rng) for block in family.blocks]
    longest = max(draws, min(LONGEST_RUN, int(2e7 / (chains * family.width))))
    batches: list[Values] = []
    tried = 0
    counts = np.zeros(chains, dtype=int)
    length = draws
    while True:
        parts = [sampler.run(chains, length) for sampler in samplers]
        values = {k: v.reshape(-1, *v.shape[2:]) for part in parts for k, v in part.values.items()}
        unseen = [name for name in family.parameters if name not in values]
        values |= priors.draw(unseen, rng, chains * length)
        accepted = np.ones((chains, length), dtype=bool)
        for part in parts:
            accepted = accepted & part.stats.get("accepted", True)
        rows = np.flatnonzero(np.broadcast_to(family.within_limits(values), chains * length))
        if len(rows):
            batch = family.derive({name: v[rows] for name, v in values.items()})
            batch |= {"accepted": accepted.ravel()[rows], "chain": rows // length}
            if family.may_not_exist:
                exists = ~np.isnan(family.stack(batch)[:, 0])
                batch = {name: v[exists] for name, v in batch.items()}
            batches.append(batch)
            counts += np.bincount(batch["chain"], minlength=chains)
        tried += length
        share = counts.mean() / tried
        if counts.min() >= draws:
            break
        if share < LEAST_MASS and tried * chains > 30 / LEAST_MASS:
            raise _ruled_out(family, share)
        needed = 1.1 * (draws - counts.min()) / max(share, 0.1 / tried) + 50
        length = int(min(needed, longest, 30 * tried))
    chain = np.concatenate([batch.pop("chain") for batch in batches])
    kept = np.array([np.flatnonzero(chain == number)[:draws] for number in range(chains)])
    values = {k: np.concatenate([b.pop(k) for b in batches])[kept] for k in list(batches[0])}
    shapes = [part.pareto_k for part in parts if not np.isnan(part.pareto_k)]
    return Sample(
        values,
        stats={"accepted": values.pop("accepted")},
        acceptance=min(part.acceptance for part in parts),
        pareto_k=max(shapes, default=np.nan),
        allowed_mass=float(share),
        poor=any(part.poor for part in parts),
    )


def draw_identified(
    family: Family, priors: PriorSet, count: int, rng: np.random.Generator
) -> Values:
    """Draw the identified variables alone, free of any prior on the sensitivity parameters."""
    values = {}
    for block in family.blocks:
        drawn = BlockSampler(block, priors, rng).run(1, count).values
        values |= {name: v[0] for name, v in drawn.items()}
    return family.prepare(values)


def _ruled_out(family: Family, share: float) -> InputError:
    ranges = "; ".join(
        f"{p.name} from {p.range[0]:.4g} to {p.range[1]:.4g}"
        for p in family.parameters.values()
        if p.range != p.support
    )
    return InputError(
        f"The data rule out {1 - share:.2%} of the prior. The allowable range is about: {ranges}. "
        "Give a prior with mass there."
    )
