"""The estimands' posterior with the sensitivity parameters held at a point.

If the posterior of the sampled variables does not involve them, one set of draws serves every
point. Otherwise the nearest set is reweighted by the ratio of the densities, and the model is
fitted again where those weights are poor.
"""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from pytensor.graph.traversal import ancestors
from pytensor.scalar.basic import Switch
from scipy import special

from bayes_sens._core.arrays import Array, Values
from bayes_sens._core.errors import SamplingWarning
from bayes_sens._families.own.anchors import Anchors
from bayes_sens._families.own.graph import NOISE, Graph, Impossible
from bayes_sens._families.own.layout import Layout
from bayes_sens._families.own.sampling import Sampler
from bayes_sens._inference.direct import MOST_PARETO_K, Sample, pareto_k
from bayes_sens._inference.proposal import efficiency
from bayes_sens._results.diagnostics import REPARAMETERISE, concerns

LEAST_EFFICIENCY = 0.3  # Of importance weights.
COSTLY = 2e6  # Array elements in all the steps of a run that takes longer than compiling does.
MOST_KEPT = 50_000_000  # Numbers in all the sets of draws.
BATCHES = 40  # Of consecutive draws, whose means give the Monte Carlo error.
SHORT_STEP = 1e-4
NEGLIGIBLE = 1e-3  # A change in a mean, in posterior SDs.
SCORES = np.arange(-15, 16) * special.ndtri(0.975) / 8
"""The normal scores of the quantiles that are kept."""


@dataclass(frozen=True)
class Draws:
    """The sampled variables at one point, with the chains end to end."""

    values: Values
    point: Array
    log_density: Array


def flat_draws(sample: Sample, shape: tuple[int, int], rng: np.random.Generator) -> Values:
    """Lay the chains end to end, and give each draw its random numbers."""
    values = {name: v.reshape(-1, *v.shape[2:]) for name, v in sample.values.items()}
    return values | {NOISE: rng.integers(2**62, size=shape[0] * shape[1])}


class Conditional:
    """Summarises the estimands at any point.

    Attributes
    ----------
    informed : list of str
        The parameters on which the sampled variables' posterior depends.
    concerns : list of str
        What was wrong with the first run of the sampler that failed its checks.
    """

    def __init__(
        self, graph: Graph, parameters: Layout, estimands: Layout, null: Array, scale: Array
    ) -> None:
        self.graph = graph
        self.sampler = Sampler(graph)
        self.parameters = parameters
        self.estimands = estimands
        self.null = null
        self.scale = scale
        self._terms = [k for k in graph.terms if graph.parents([k]) & set(graph.held)]
        self.informed: list[str] = []
        self.shape: tuple[int, int] = (4, 1000)
        self.seed = 0
        self.concerns: list[str] = []
        self.runs = 0
        self.may_shorten = False
        """Whether costly runs of NUTS may take half the draws."""
        self._is_costly = False
        self._kept: list[Draws] = []

    def held(self, point: Array) -> Values:
        """Return the held variables at a point, as a batch of one."""
        return self.parameters.join(dict(zip(self.parameters.names, point[:, None], strict=True)))

    def find_informed(self, typical: Values, probes: Array) -> list[str]:
        """Name the parameters that the posterior's terms involve, in the graph and in fact.

        A shift that applies only where an outcome is missing is in the graph of the observed
        outcomes, but changes nothing. ``probes`` (probe, parameter) are values to try.
        """
        involved = self.graph.parents(self._terms)
        names = self.parameters.names
        suspects = [k for k in names if self.parameters.variable_of(k) in involved]
        potentials = {x.name for x in self.graph.model.potentials}
        if not self.graph.is_continuous or potentials & set(self._terms):
            return suspects

        def matters(axis: int) -> bool:
            points = np.where(np.arange(len(names)) == axis, probes, probes[0])
            tried = (typical | self.held(point) for point in points)
            first, *others = (self.graph.log_density(self._terms, values) for values in tried)
            return not (np.isfinite(first).all() and np.allclose(others, first, 1e-13, 0))

        return [name for name in suspects if matters(names.index(name))]

    @cached_property
    def _may_reweight(self) -> bool:
        """Say whether the support stays the same. Weights cannot tell that it has grown."""
        model = self.graph.model
        for name in self._terms:
            x = model[name]
            transform: Any = model.rvs_to_transforms.get(x)
            if hasattr(transform, "args_fn"):
                edges = [end for end in transform.args_fn(*x.owner.inputs) if end is not None]
            elif x in model.potentials:
                nodes = [y.owner for y in ancestors([x], model.free_RVs) if y.owner]
                switches = [n for n in nodes if isinstance(getattr(n.op, "scalar_op", 0), Switch)]
                edges = [node.inputs[0] for node in switches]
            else:
                continue
            if set(ancestors(filter(lambda e: hasattr(e, "owner"), edges))) & {
                model[held] for held in self.graph.held
            }:
                return False
        return True

    def _log_density(self, values: Values, point: Array) -> Array:
        if terms := [name for name in self._terms if name in self.graph.posterior_terms]:
            return self.graph.log_density(terms, values | self.held(point))
        return np.zeros(len(values[NOISE]))

    def results(self, values: Values, held: Values) -> Array:
        """Return the estimands (estimand, draw)."""
        return self.estimands.stack(self.graph.evaluate([*self.estimands.shapes], values | held))

    def adopt(self, values: Values) -> None:
        """Use the user's draws for every point, unless others are in use."""
        if not self._kept:
            self._kept.append(Draws(values, self.null, np.zeros(0)))

    @property
    def reference(self) -> Values:
        """The draws at the null."""
        return (self._kept[0] if self._kept else self._refit(self.null)).values

    def _refit(self, point: Array) -> Draws:
        rng = np.random.default_rng(
            [self.seed, *np.frombuffer(point.tobytes(), np.uint32).tolist()]
        )
        held = self.held(point)
        own = {name: v[0] for name, v in held.items()} if self.informed else None
        if self.may_shorten and not self.informed:
            self._is_costly = not self.sampler.is_direct
        shape = (self.shape[0], self.shape[1] // (2 if self._is_costly else 1))
        sample = self.sampler.run(own, shape, rng, "auto")
        if not self._kept and self.may_shorten:
            self._is_costly = np.sum(sample.stats.get("n_steps", 0)) * self.graph.cost > COSTLY
        self.runs += 1
        values = flat_draws(sample, shape, rng)
        draws = Draws(values, point, self._log_density(values, point) if own else np.zeros(0))
        if len(self._kept) > max(MOST_KEPT / sum(v.size for v in values.values()), 2):
            del self._kept[1]
        self._kept.append(draws)
        if not self.concerns:
            self._check(sample, self.results(values, held), point)
        return draws

    def _check(self, sample: Sample, results: Array, point: Array) -> None:
        chains = results.reshape(len(results), self.shape[0], -1)
        watched = dict(zip(self.estimands.names, chains, strict=True))
        watched = {name: v for name, v in watched.items() if np.isfinite(v).all()}
        watched |= {name: 1.0 * v for name, v in sample.values.items() if v.ndim == 2}
        named = dict(zip(self.parameters.names, point, strict=True))
        where = ", ".join(f"{name} = {named[name]:.4g}" for name in self.informed)
        for concern in concerns(sample, watched, REPARAMETERISE) if watched else ():
            self.concerns.append(f"With {where}: {concern}" if where else concern)
            warnings.warn(self.concerns[-1], SamplingWarning, stacklevel=2)

    def weighted(self, point: Array) -> tuple[Values, Array | None]:
        """Return draws that stand for a point, and their weights if those differ."""
        reference = self.reference
        if not self.informed:
            return reference, None
        axes = np.isin(self.parameters.names, self.informed)

        def distance(draws: Draws) -> float:
            return float(np.linalg.norm(((draws.point - point) / self.scale)[axes]))

        nearest = min(self._kept, key=distance)
        if not distance(nearest):
            return nearest.values, None
        if self._may_reweight:
            logs = self._log_density(nearest.values, point) - nearest.log_density
            good = efficiency(logs) if np.isfinite(logs).all() else 0
            if good > 0.9 or (good > LEAST_EFFICIENCY and pareto_k(logs) < MOST_PARETO_K):
                return nearest.values, special.softmax(logs)
        return self._refit(np.where(axes, point, self.null)).values, None

    @cached_property
    def _anchors(self) -> Anchors | None:
        if self.informed or self.graph.is_cheap(self.estimands.shapes):
            return None
        return Anchors(self.results, self.reference)

    def drift(self, point: Array, inner: Array) -> Array:
        """Return how the means change on the way to a point, judged by their slopes at that point.

        Both ends of a short step use the same draws, so this sees changes that are lost in the
        noise between two runs. It is zero where it could be noise itself, or is negligible.
        """
        nearby = point + SHORT_STEP * (inner - point)
        try:
            values, weights = self.weighted(point)
            results = np.array([self.results(values, self.held(at)) for at in (point, nearby)])
        except Impossible:
            return np.zeros(len(self.estimands.names))
        with np.errstate(all="ignore"):
            logs = np.zeros((2, 1, results.shape[2])) + (0 if weights is None else np.log(weights))
            if self._may_reweight:
                logs[1] += self._log_density(values, nearby) - self._log_density(values, point)
            shares = special.softmax(logs, axis=2)
            means = (shares * results).sum(2)
            change = means[0] - means[1]
            noise = _batch_error(np.subtract(*(shares * (results - means[..., None]))))
            least = np.maximum(5 * noise, SHORT_STEP * NEGLIGIBLE * results[0].std(1))
            return np.where(np.abs(change) > least, change / SHORT_STEP, 0)

    def summary(self, point: Array) -> Array:
        """Return (estimand, column): the mean, SD, Monte Carlo error, quantiles, correlations."""
        count = len(self.estimands.names)
        try:
            values, weights = self.weighted(point)
            held = self.held(point)
            results = self._anchors(held) if self._anchors else self.results(values, held)
        except Impossible:
            return np.full((count, 3 + len(SCORES) + count), np.nan)
        with np.errstate(all="ignore"):
            return _summarised(results, weights)


def _batch_error(terms: Array) -> Array:
    """Return the Monte Carlo error of each row's total, from its centred terms."""
    starts = np.unique(np.arange(BATCHES) * terms.shape[1] // BATCHES)
    return np.linalg.norm(np.add.reduceat(terms, starts, 1), axis=1) / np.sqrt(1 - 1 / len(starts))


def _summarised(results: Array, weights: Array | None) -> Array:
    size = results.shape[1]
    shares = np.full(size, 1 / size) if weights is None else weights
    mean = results @ shares
    centred = results - mean[:, None]
    terms = centred * shares
    covariance = terms @ centred.T
    sd = np.sqrt(covariance.diagonal())
    probabilities = special.ndtr(SCORES)
    if weights is None:
        below = np.linspace(0, 1, size)
        quantiles = [np.interp(probabilities, below, row) for row in np.sort(results)]
    else:
        quantiles = [
            np.interp(probabilities, np.cumsum(shares[order]) - shares[order] / 2, row[order])
            for row, order in zip(results, results.argsort(), strict=True)
        ]
    correlations = np.nan_to_num(covariance / sd / sd[:, None], posinf=0, neginf=0)
    return np.column_stack([mean, sd, _batch_error(terms), quantiles, correlations])
