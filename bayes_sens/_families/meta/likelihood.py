"""The likelihood of the published effects, which each kind of selection extends."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pymc as pm

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.terms import Parameter
from bayes_sens._estimation.blocks import PRIOR_WIDTH, Block, Solution, Variable
from bayes_sens._families.meta.pooling import Pooled, pool
from bayes_sens._priors.distribution import show_numbers
from bayes_sens._priors.priors import Prior, WeakNormal

PUBLICATION = "publication"


class HalfNormal(Prior):
    """The default prior on the between-study SD, which leaves room for zero."""

    def __init__(self, scale: float) -> None:
        self.scale = scale
        self.low = np.array(0.0)
        self.high = np.array(np.inf)

    def draw(self, rng: np.random.Generator, count: int) -> Array:
        return self.scale * np.abs(rng.standard_normal(count))

    def log_density(self, x: Array) -> Array:
        return -0.5 * (x / self.scale) ** 2

    def declare(self, name: str, **options: Any) -> Tensor:
        return pm.HalfNormal(name, self.scale, **options)

    def __str__(self) -> str:
        return f"HalfNormal({show_numbers(self.scale)})"


@dataclass(frozen=True)
class Fits(Solution):
    """A solution with all else that the fits found, by name."""

    found: Values = field(default_factory=dict)


def _distinct(table: Array) -> tuple[Array, Array]:
    """Return one place of each distinct row, and each row's number among those.

    Points that differ only in the other biases' parameters share a fit.
    """
    _, first, inverse = np.unique(
        np.nan_to_num(table, nan=np.inf), axis=0, return_index=True, return_inverse=True
    )
    return first, inverse.ravel()


class RandomEffects(Block):
    """Studies that scatter about ``pooled`` with SD ``tau``, and are all published."""

    parameters: tuple[Parameter, ...] = ()
    sign = 1.0
    """The sign of the effects that publication favours."""
    fit_cost = 1
    """Array elements in one step of one fit, as a multiple of ``cost``."""
    columns: tuple[str, ...] = ("tau",)
    """The results of a fit that tables show."""

    def __init__(self, usual: Pooled) -> None:
        self.usual = usual
        self.studies = usual.studies
        self.likeliest = pool(self.studies, "ML")
        self.unit = usual.se * np.sqrt(len(self.studies))  # A typical study's total SD.
        spread = np.sqrt(self.studies.effect.var() + self.studies.variance.mean())
        self.variables = (
            Variable("pooled", WeakNormal(usual.estimate, PRIOR_WIDTH * spread)),
            Variable("tau", HalfNormal(spread)),
        )
        self.coords = {"study": range(len(self.studies))}
        self.depends_on = tuple(parameter.name for parameter in self.parameters)
        self.cost = len(self.studies)

    def log_densities(self, effect: Tensor, values: Values) -> Tensor:
        """Return each study's log density, given that it was published."""
        sd = self.total_sd(values)
        return xp.log_normal((effect - xp.column(values["pooled"])) / sd) - xp.log(sd)

    def draw(self, rng: np.random.Generator, values: Values, rows: Array) -> Array:
        """Draw a published effect for each of the given studies."""
        return rng.normal(values["pooled"], self.total_sd(values)[rows])

    def chance(self, effect: Array, se: Array, values: Values) -> Array:
        """Return the chance of publication of any results, given a fit and its parameters."""
        return np.ones(np.broadcast_shapes(effect.shape, se.shape))

    def possible(self, eta: Values) -> Any:
        """Say where the parameters are consistent with each other."""
        return True

    def unpublished(self, values: Values) -> Tensor:
        """Return the expected number of studies that were not published."""
        return 0.0

    def derived(self, values: Values) -> Values:
        """Return further quantities for the posterior."""
        return {}

    def remarks(self) -> list[str]:
        """Return sentences that anyone reading the results should see."""
        return []

    def limits(self, eta: Values, found: Values, critical: Array) -> Array:
        """Return the default limits of ``pooled``: under selection, the profile likelihood's."""
        ends = found["pooled"] + np.outer([-1, 1], critical * found["se"])
        rows = np.flatnonzero(self._selective(eta) & ~np.isnan(found["pooled"]))
        if len(rows):
            table = np.column_stack([critical, *(eta[name] for name in self.depends_on)])
            first, inverse = _distinct(table[rows])
            profiled = np.empty((2, len(first)))
            for piece in xp.chunks(len(first), self.cost * self.fit_cost, 1e6):
                some = rows[first[piece]]
                arguments = (xp.take(eta, some), xp.take(found, some), critical[some])
                with np.errstate(all="ignore"):
                    profiled[:, piece] = self._profile_limits(*arguments)
            ends[:, rows] = profiled[:, inverse]
        return ends

    def _profile_limits(self, eta: Values, found: Values, critical: Array) -> Array:
        """Return the limits (2, fit) under selection, from what ``_fit`` found."""
        raise NotImplementedError

    def _selective(self, eta: Values) -> Array:
        """Say where publication depends on the result."""
        return np.array(False)

    def _fit(self, eta: Values) -> Values:
        """Maximise the likelihood under selection, giving the entries of ``_unselected``."""
        raise NotImplementedError

    def _unselected(self) -> Values:
        """Return what a fit finds without selection."""
        return {
            "pooled": self.usual.estimate,
            "se": self.usual.se,
            "loglik": self.likeliest.loglik,
            "tau": np.sqrt(self.usual.tau2),
        }

    def total_sd(self, values: Values) -> Tensor:
        """Return each study's SD about ``pooled``."""
        return xp.sqrt(self.studies.variance + xp.column(values["tau"]) ** 2)

    def tau_se(self, tau: Array) -> Array:
        """Return a rough standard error of tau, which stays finite at zero."""
        return np.sqrt(tau**2 + np.sqrt(2 / (self.usual.weights**2).sum())) - tau

    def solve(self, eta: Values) -> Fits:
        table = np.column_stack(np.broadcast_arrays(0.0, *(eta[name] for name in self.depends_on)))
        first, inverse = _distinct(table)
        distinct = dict(zip(self.depends_on, table[first, 1:].T, strict=True))
        found = {k: np.full((len(first), *np.shape(v)), v) for k, v in self._unselected().items()}
        possible = np.broadcast_to(self.possible(distinct), len(first))
        selective = np.flatnonzero(self._selective(distinct) & possible)
        for piece in xp.chunks(len(selective), self.cost * self.fit_cost, 1e6):
            rows = selective[piece]
            with np.errstate(all="ignore"):
                for name, result in self._fit({k: v[rows] for k, v in distinct.items()}).items():
                    found[name][rows] = result
        for result in found.values():
            result[~possible] = False if result.dtype == bool else np.nan
        found = {name: result[inverse] for name, result in found.items()}
        tau = found["tau"]
        errors = np.column_stack([found["se"], self.tau_se(tau)])
        centre = np.column_stack([found["pooled"], tau])
        return Fits(centre, errors[:, None] * np.eye(2), found["loglik"], found)

    def log_likelihood(self, values: Values) -> Tensor:
        return self.log_densities(self.studies.effect, values).sum(-1)

    def pointwise(self, values: Values) -> dict[str, Array] | None:
        return {"study_effect": self.log_densities(self.studies.effect, values)}

    def observed(self) -> dict[str, tuple[tuple[str, ...], Array]]:
        return {"study_effect": (("study",), self.studies.effect)}

    def observe(self, values: Values) -> None:
        names = ("pooled", "tau", *self.depends_on)
        rows = np.arange(len(self.studies))

        def named(arguments: tuple) -> Values:
            return {name: x.squeeze() for name, x in zip(names, arguments, strict=True)}

        def logp(effect: Tensor, *arguments: Tensor) -> Tensor:
            return self.log_densities(effect, named(arguments))

        def random(*arguments: Array, rng: np.random.Generator, size: Any) -> Array:
            return self.draw(rng, named(arguments), rows)

        pm.CustomDist(
            "study_effect",
            *(values[name] for name in names),
            logp=logp,
            random=random,
            observed=self.studies.effect,
            dims="study",
        )
