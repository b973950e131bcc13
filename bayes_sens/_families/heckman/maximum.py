"""Maximum likelihood in the Heckman model, with model-based or sandwich errors."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._estimation.blocks import Block, Noise, Solution, weak_variable
from bayes_sens._estimation.estimator import DeltaMethod
from bayes_sens._estimation.sampling import Sampling
from bayes_sens._families.heckman.likelihood import LATTICE, Interpolated, Selection, stretched
from bayes_sens._families.heckman.steps import Steps

FLOOR = 1e-10  # Of the model's covariance, which makes a sandwich from few clusters invertible.


class RobustSelection(Block):
    """Given ``rho``, the estimates have Student's distribution with their sandwich covariance.

    So has ``sampling_noise``, the standardised error that the covariates add to the mean.
    The profile over ``rho`` is the likelihood's, divided by the design effect of its score.
    """

    depends_on = ("rho",)

    def __init__(self, model: Selection, steps: Steps, of_centre: Array) -> None:
        self.model = model
        noise = weak_variable("sampling_noise", [0.0], 1.0, model.total, "sampling_noise_axis")
        noise = replace(noise, auxiliary=True)
        self.variables = (*model.variables, noise)
        self.coords = model.coords | {"sampling_noise_axis": [0]}
        self._steps = steps
        self._of_centre = of_centre
        self._size = model.fitted.centre.shape[1] + 1
        self.cost = self._size**2
        seen = steps.outcome.seen
        self._places = np.where(seen, np.cumsum(seen), np.cumsum(~seen)) - 1

    @cached_property
    def _dof(self) -> float:
        linear = self._steps.linear
        return float(np.median(linear.dof(np.eye(len(linear.beta)))))

    def _by_row(self, of_part: Any, rows: Any) -> Array:
        """Gather something (size, row) that the observed and the missing rows each have."""
        seen = self._steps.outcome.seen[rows]
        places = self._places[rows]
        observed = of_part(0, places[seen])
        whole = np.empty((len(observed), len(seen)))
        whole[:, seen] = observed
        whole[:, ~seen] = of_part(1, places[~seen])
        return whole

    def _sandwich(self, rho: float, centre: Array, root: Array) -> Array:
        """Return a root of the covariance of the whitened scores, and last of the noise."""
        linear = self._steps.linear
        size = len(linear.beta)
        values = self.model.unpack(centre) | {"rho": rho}
        # The coefficients' scores get back what leverage took, as in the observed-case regression.
        restored = (linear.restored - linear.residuals) * linear.people / linear.residual_dof
        unwhiten = root[:size].T @ linear.factor.T / linear.sigma**2

        sample = linear.sample
        spread = sample.sampling.people * np.sqrt(values["beta"] @ self._of_centre @ values["beta"])
        direction = values["beta"] / (spread or np.inf)

        def influence(rows: Any) -> Array:
            scores = self._by_row(lambda part, own: self.model.scores(part, own, values), rows)
            whitened = root.T @ scores + unwhiten @ (linear.columns[:, rows] * restored[rows])
            return np.vstack([whitened, (sample.matrix[rows] - sample.centre) @ direction])

        covariance = linear.sampling.covariance(influence) + FLOOR * np.eye(self._size)
        covariance[:-1, :-1] += unwhiten @ linear.unseen @ unwhiten.T
        covariance[-1, -1] = 1 + FLOOR
        return np.linalg.cholesky(covariance)

    def _adjusted(self, rho: Array, solution: Solution) -> Solution:
        points = zip(rho, solution.centre, solution.root, strict=True)
        lower = np.array([self._sandwich(*point) for point in points])
        roots = np.concatenate([solution.root @ lower[:, :-1], lower[:, -1:]], axis=1)
        centre = np.pad(solution.centre, [(0, 0), (0, 1)])
        return Solution(centre, roots, np.array(solution.loglik) / self.design_effect)

    @cached_property
    def _table(self) -> Interpolated:
        rho = np.tanh(LATTICE)
        return Interpolated(self._adjusted(rho, self.model.table.solve(rho)))

    @cached_property
    def design_effect(self) -> float:
        """The variance of the profile's score under the design, over that in a simple sample."""
        model = self.model
        sampling = self._steps.linear.sampling
        if sampling.independent:
            return 1.0
        rho = np.tanh(np.clip(stretched(model.modes[0]), -3, 3) + np.array([-0.02, 0.02]))
        values = model.unpack(model.solve_exactly(rho).centre) | {"rho": rho}
        terms = self._by_row(
            lambda k, own: model.parts[k].log_likelihoods(values, ["rho"], own), slice(None)
        )
        scores = np.diff(terms, axis=0)
        scores -= scores @ sampling.shares
        designed, simple = (
            own.covariance(lambda rows: scores[:, rows]).item()
            for own in (sampling, Sampling(sampling.weights))
        )
        return max(designed / simple, 1.0) if simple > 0 else 1.0

    def solve(self, eta: Values) -> Solution:
        rho = eta["rho"]
        if len(rho) > 3:
            return self._table.solve(rho)
        return self._adjusted(rho, self.model.solve_exactly(rho))

    def peaks(self) -> list[dict[str, float]]:
        return self.model.peaks()

    def _factors(self, values: Values) -> tuple[Tensor, Tensor]:
        """Return the whitened errors, and the rest of the log likelihood."""
        centre, root, profile = self._table.parts(values["rho"])
        volume = xp.log((root * np.eye(self._size)).sum(-1)).sum(-1)
        return xp.solve(root, self.pack(values) - centre), profile - volume

    def log_likelihood(self, values: Values) -> Tensor:
        errors, rest = self._factors(values)
        return rest - (self._dof + self._size) / 2 * xp.log1p((errors**2).sum(-1) / self._dof)

    def observed(self) -> dict[str, tuple[tuple[str, ...], Array]]:
        outcomes = self.model.observed() if self._steps.linear.sampling.independent else {}
        return outcomes or {"beta_error": (("beta_error_dim_0",), np.zeros(self._size))}

    def observe(self, values: Values) -> None:
        errors, rest = self._factors(values)
        zeros = np.zeros(self._size)
        pm.MvStudentT("beta_error", self._dof, mu=errors, scale=np.eye(self._size), observed=zeros)
        pm.Potential("profile", rest)

    def pointwise(self, values: Values) -> dict[str, Array] | None:
        return self.model.pointwise(values) if self._steps.linear.sampling.independent else {}

    def replicate(self, rng: np.random.Generator, values: Values) -> dict[str, Array] | None:
        return self.model.replicate(rng, values)


class MaximumLikelihood:
    """The blocks of the full model, and the map from them to the estimands."""

    def __init__(self, steps: Steps, targets: Array) -> None:
        sample = steps.outcome
        sampling = sample.sampling
        self._steps = steps
        self._targets = targets
        self._has_mean = np.arange(len(targets)) >= targets.shape[1]
        self.model = Selection(steps)
        self._of_centre = sampling.covariance(
            lambda rows: (sample.matrix[rows] - sample.centre).T / sampling.people
        )
        blocks: list[Block] = [self.model, Noise("sampling_noise", 1)]
        if not sampling.classical:
            blocks = [RobustSelection(self.model, steps, self._of_centre)]
        self._block = blocks[0]
        self.estimator = DeltaMethod(blocks, self._estimands)

    @property
    def design_effect(self) -> float:
        """What the profile is divided by."""
        return self._block.design_effect if isinstance(self._block, RobustSelection) else 1.0

    def _estimands(self, values: Values) -> Tensor:
        beta = values["beta"]
        variance = xp.column((xp.dot(beta, self._of_centre) * beta).sum(-1))
        error = xp.sqrt(xp.maximum(variance, 0.0)) * values["sampling_noise"] * self._has_mean
        return xp.dot(beta, self._targets.T) + error + 0 * xp.column(values["rho"])

    def sigma(self, values: Values) -> Tensor:
        """Return the errors' SD or, if that varies, its geometric mean."""
        spread = self._steps.spread
        if spread is None:
            return xp.exp(values["log_sigma"])
        weights = spread.sampling.weights if self._steps.covers_all else self._steps.linear.weights
        return xp.exp(xp.dot(values["log_sigma"], weights @ spread.matrix / weights.sum()))

    def row_sigmas(self, values: Values) -> Array:
        """Return each row's, at one draw."""
        spread = self._steps.spread
        design = np.ones((len(self._steps.index), 1)) if spread is None else spread.matrix
        return np.exp(design @ np.ravel(values["log_sigma"]))
