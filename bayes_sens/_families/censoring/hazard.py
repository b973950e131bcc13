"""What the Cox and the parametric models share: their covariates, their errors and their block."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import pymc as pm

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._estimation.blocks import NormalEstimates, standard_errors, weak_variable
from bayes_sens._families.censoring.followup import FollowUp
from bayes_sens._families.censoring.guesses import Totals
from bayes_sens._families.censoring.risk_sets import totals_by
from bayes_sens._numerics.newton import covariance_root, maximise

FAR_INDEX = 30.0  # A log relative hazard that is as good as infinite.
FAR_VALUE = 20.0  # In multiples of a covariate's usual spread.
FLAT = 1e-5  # Less information than this, in events, means that a likelihood rises for ever.
ROUGH = 0.01  # A squared Newton step, in standard errors, whose own error is negligible.

type Result = tuple[Array, Any]
"""Some estimates and, if it was asked for, each row's influence on them: (estimate, row)."""


class Covariates:
    """The terms that vary within strata, centred there and whitened.

    Far values are drawn in while the centre and scale are chosen, so that one cannot set them.

    Attributes
    ----------
    kept : list of int
        Which terms these are.
    white, basis : array
        The whitened terms (axis, row), and the map from their coefficients to the terms'.
    """

    def __init__(self, data: FollowUp, strata: Array) -> None:
        some = np.sort(data.covariates[:, :: 1 + len(data.time) // 1000])
        middle = some[:, some.shape[1] // 2, None]
        gaps = data.covariates - middle
        usual = np.sort(np.abs(some - middle))[:, 4 * some.shape[1] // 5, None]
        scale = np.where(usual > 0, usual, np.abs(gaps).max(1, keepdims=True) + 1e-300)
        tame = (gaps / scale).clip(-FAR_VALUE, FAR_VALUE)
        weights = data.weights * (data.event + 1e-12) + 1e-300
        sums = totals_by(strata, np.vstack([weights, tame * weights]), 0)
        centres = sums[1:] / np.maximum(sums[0], 1e-300)
        own = centres.take(strata, axis=1)
        tame -= own
        left = gram = tame * data.sampling.shares @ tame.T
        self.kept = []
        for j in range(len(gram)):
            if left[j, j] > 1e-13 * (1 + gram[j, j]):
                left = left - np.outer(left[j], left[j] / left[j, j])
                self.kept.append(j)
        whitener = np.linalg.inv(np.linalg.cholesky(gram[self.kept][:, self.kept]))
        self.origin = (middle + scale * centres[:, :1])[self.kept, 0]
        self.centred = (gaps - scale * own)[self.kept]
        self.basis = whitener.T / scale[self.kept]
        self.white = self.basis.T @ self.centred

    def index(self, coefficients: Array) -> tuple[Array, Array]:
        """Return the log relative hazards, kept from overflowing, and their slopes."""
        index = coefficients @ self.white
        if (far := np.abs(index) > FAR_INDEX).any():
            return index.clip(-FAR_INDEX, FAR_INDEX), self.white * ~far
        return index, self.white


class Height(NamedTuple):
    """A log likelihood at one point, with whatever else was found on the way."""

    value: float
    gradient: Array
    information: Array
    details: Any = None


def summit(
    height: Callable[[Array], Height], start: Array, rough: bool = False
) -> tuple[Array, Height]:
    """Maximise a likelihood in whitened coordinates, evaluating it once at each point.

    If ``rough``, the last step is not checked, and the `Height` is that before it.
    """
    at = lru_cache(1)(lambda point: height(np.array(point)))
    reached = [tuple(start)]

    def derivatives(points: Array, _: Array) -> tuple[Array, Array, Array]:
        reached.append(tuple(points.flat))
        found = at(reached[-1])
        return np.array([found.value]), found.gradient[None], -found.information[None]

    def objective(points: Array, _: Array) -> Array:
        return np.array([[at(tuple(points.flat)).value]])

    if len(start):
        options: dict[str, Any] = {
            "tolerance": ROUGH if rough else 1e-10,
            "what": "The hazard model",
        }
        start = maximise(objective, start[None], derivatives, **options)[0][0]
    if not rough:
        return start, at(tuple(start))
    top = at(reached[-1])
    root = covariance_root(top.information, FLAT)
    return reached[-1] + root @ (top.gradient @ root), top


class HazardModel(ABC):
    """A model for the hazard under follow-up, and the results once the censored are completed.

    ``theta`` stands for its variables laid end to end: the baseline's, then ``beta``. ``scores``
    (axis, row) are in the coordinates in which the model's own covariance, ``root``, is white.
    """

    description: str
    measures: list[str]
    """What `arm` estimates. The restricted mean is a share of the horizon."""
    contrasts: Array
    """Maps the whitened coefficients to the log hazard ratios."""
    infinite: Any = 0
    """The sign of each log hazard ratio that is infinite; `ratios` then gives a finite centre."""

    def __init__(
        self,
        data: FollowUp,
        labels: dict[str, Any],
        theta: Array,
        root: Array,
        scores: Array,
        loglik: float,
        classical: bool,
    ) -> None:
        self.data = data
        self.labels = {name: own for name, own in labels.items() if own != []}
        self.theta = theta
        self.loglik = loglik
        variances, axes = np.linalg.eigh(data.sampling.covariance(lambda rows: scores[:, rows]))
        # Where the rows can show no variance, as with few clusters, the model's own stands in.
        shown = variances > 1e-8
        spreads = np.sqrt(np.where(shown, variances, 1))
        self.white_influence = axes * (shown / spreads) @ axes.T @ scores
        self.root = root if classical else root @ (axes * spreads) @ axes.T
        self.influence = self.root @ self.white_influence

    @abstractmethod
    def arm(self, arm: int, eta: float, errors: bool) -> Result:
        """Estimate one arm's `measures`."""

    @abstractmethod
    def curve(self, arm: int, eta: float, times: Array, errors: bool) -> Result:
        """Estimate the chance of the event by each of some times."""

    @abstractmethod
    def ratios(self, eta: Array, guess: Array | None = None) -> Result:
        """Estimate the log hazard ratios, with the dropouts followed to the horizon.

        From a ``guess`` at how far the whitened coefficients move, a rough fit will do.
        """

    @abstractmethod
    def totals(self, eta: Array) -> tuple[Totals, Array, Totals]:
        """Return the first three arguments of `guessed_moves`, with all arms at each ``eta``."""

    @abstractmethod
    def by_row(self, theta: Tensor) -> Tensor:
        """Return each person's log likelihood."""

    @abstractmethod
    def lifetimes(self, rng: np.random.Generator, theta: Array) -> Array:
        """Draw an event time for each row."""

    @abstractmethod
    def coefficients(self, scale: str) -> pd.DataFrame:
        """Tabulate the estimates."""

    @abstractmethod
    def refitted(self, data: FollowUp) -> Self:
        """Return the same model of other data."""

    def extremes(self, arm: int) -> Array:
        """Return the `measures` if no dropout has the event, and if all have it at once."""
        return np.array([self.arm(arm, eta, False)[0] for eta in (-100, 100)])

    def mean_lifetimes(self) -> Result:
        """Return what the others, and then the dropouts at eta = 0, add to each arm's mean life."""
        return np.zeros(0), np.zeros((0, len(self.data.time)))

    def coarse(self) -> Self:
        """Return a cheaper model whose results move with eta as this one's do."""
        return self

    def remarks(self) -> list[str]:
        """Return what a reader should know about the fit."""
        return []

    @cached_property
    def block(self) -> HazardEstimates:
        """What the data say about ``theta`` in the PyMC model."""
        return HazardEstimates(self)


class HazardEstimates(NormalEstimates):
    """A Student likelihood for the estimates of ``theta``, with their covariance."""

    def __init__(self, model: HazardModel) -> None:
        self.model = model
        self.fit = model.data  # Where `Moments` looks for the sampling.
        se = standard_errors(model.root)
        dimensions = {"log_baseline": "piece", "beta": "beta_term"}
        variables = []
        start = 0
        for name, labels in model.labels.items():
            part = slice(start, start + len(labels)) if labels else start
            dimension = dimensions[name] if labels else None
            people = self.fit.sampling.people
            variables.append(weak_variable(name, model.theta[part], se[part], people, dimension))
            start += variables[-1].size
        coords = {dimensions[name]: labels for name, labels in model.labels.items() if labels}
        dof = np.inf if self.fit.sampling.classical else max(self.fit.sampling.dof(), 1)
        super().__init__(tuple(variables), coords, model.theta, model.root, dof)

    def errors(self, values: Values) -> Tensor:
        """Return the variables' distances from their estimates, as uncorrelated unit errors."""
        return self._errors(values)

    def influence(self, rows: Any) -> Array:
        """Return the influence on `errors`."""
        return self.model.white_influence[:, rows]

    def observed(self) -> dict[str, tuple[tuple[str, ...], Array]]:
        errors = {"hazard_error": (("hazard_error_dim_0",), 0 * self.centre)}
        return errors | {"time": (("time_dim_0",), self.fit.time)}

    def observe(self, values: Values) -> None:
        errors = self.errors(values)
        zeros = 0 * self.centre
        if np.isinf(self.dof):
            pm.Normal("hazard_error", errors, 1, observed=zeros)
        else:
            scale = np.eye(len(zeros))
            pm.MvStudentT("hazard_error", self.dof, mu=errors, scale=scale, observed=zeros)

    def pointwise(self, values: Values) -> dict[str, Array] | None:
        if not self.fit.sampling.independent:
            return {}
        return {"time": self.model.by_row(self.pack(values)) * self.fit.weights}

    def replicate(self, rng: np.random.Generator, values: Values) -> dict[str, Array] | None:
        return {"time": np.array([self._follow_up(rng, theta) for theta in self.pack(values)])}

    def _follow_up(self, rng: np.random.Generator, theta: Array) -> Array:
        return self.fit.with_lifetimes(self.model.lifetimes(rng, theta)).time


class HazardLikelihood(HazardEstimates):
    """A parametric model's own likelihood, for classical errors."""

    conjugate = False

    def __init__(self, model: HazardModel) -> None:
        super().__init__(model)
        self.cost = len(self.fit.time)

    def log_likelihood(self, values: Values) -> Tensor:
        return xp.dot(self.model.by_row(self.pack(values)), self.fit.weights)

    def observed(self) -> dict[str, tuple[tuple[str, ...], Array]]:
        return {"time": super().observed()["time"]}

    def observe(self, values: Values) -> None:
        def log_density(time: Tensor, theta: Tensor, _: Tensor) -> Tensor:
            return self.log_likelihood(self.unpack(theta))

        def draw(theta: Array, _: Array, rng: np.random.Generator, size: Any) -> Array:
            return self._follow_up(rng, np.ravel(theta))

        time = self.fit.time
        options = {"logp": log_density, "random": draw, "signature": "(p),(n)->(n)"}
        pm.CustomDist("time", self.pack(values), time, observed=time, **options)
