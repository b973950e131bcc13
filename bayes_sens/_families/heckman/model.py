"""Heckman's selection model.

    y = x theta + sigma * e1,   observed if z psi + e2 > 0,

where e1 and e2 are standard normal with correlation ``rho``. With a = z psi and the Mills ratio
M = phi(a) / Phi(a), the observed outcomes have

    mean      x theta + rho * sigma * M
    variance  sigma^2 * (1 - rho^2 * M * (M + a)).

`moments` solves these two at a given ``rho``; `likelihood` uses the whole distribution. ``sigma``
is constant unless its log is given a linear model.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import xarray as xr

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Values
from bayes_sens._core.errors import InputError
from bayes_sens._core.terms import CORRELATION, Estimand, Parameter, Point
from bayes_sens._estimation.family import Family
from bayes_sens._families.heckman.checks import likelihood_remarks, spread_remarks
from bayes_sens._families.heckman.complete import declare
from bayes_sens._families.heckman.likelihood import FARTHEST, MOST_RHO
from bayes_sens._families.heckman.maximum import MaximumLikelihood
from bayes_sens._families.heckman.moments import ConstantSpread, VaryingSpread
from bayes_sens._families.heckman.steps import Steps
from bayes_sens._numerics.rank import triangular


class SelectionModel(Family):
    """The model behind `Heckman`."""

    def __init__(self, steps: Steps, method: str) -> None:
        self.steps = steps
        self._method = method
        sample = steps.outcome
        self._targets = np.eye(len(sample.names))
        estimands = sample.coefficients(" in the whole population")
        if steps.covers_all:
            self._targets = np.vstack([self._targets, sample.centre])
            estimands.append(Estimand("mean", f"the mean of {sample.label}, observed or not"))
        self.likelihood = None
        if method == "likelihood" and steps.probit is not None:
            self.method = self.likelihood = MaximumLikelihood(steps, self._targets)
        elif steps.spread is None or steps.probit is None:
            self.method = ConstantSpread(steps, self._targets)
        else:
            self.method = VaryingSpread(steps, self._targets)
        rho = Parameter(
            "rho",
            f"the correlation of the errors of {sample.label} and of selection (positive if high "
            "outcomes are likelier to be observed)",
            0.0,
            CORRELATION if self.likelihood is None else (-MOST_RHO, MOST_RHO),
            "pm.Normal.dist(0, 0.2)",
            CORRELATION,
            inert=steps.probit is None,
        )
        super().__init__(
            title="Heckman selection model",
            assumption="Selection is unrelated to the outcome, given the covariates.",
            facts=sample.description | {"Method": method},
            parameters=[rho],
            estimands=estimands,
            rows=sample.sampling.people,
            estimator=self.method.estimator,
        )

    @cached_property
    def dof(self) -> Array:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.steps.linear.dof(self._targets)

    def quantities(self, values: Values) -> Values:
        return super().quantities(values) | {"error_sd": self.method.sigma(values)}

    def estimates(self, eta: Values) -> Point:
        point = self.estimator.point(eta)
        values = dict(eta)
        solutions = point.solutions or [block.solve(eta) for block in self.blocks]
        for block, solution in zip(self.blocks, solutions, strict=True):
            values |= block.unpack(solution.centre)
        sigma = self.method.sigma(values) + 0 * eta["rho"]
        return replace(point, extras={"sigma": sigma, "epsilon": self.steps.kappa * eta["rho"]})

    def limits(self, point: Point, level: Any, interval: str) -> tuple[Array, Array]:
        linear = self.steps.linear
        if self.likelihood is not None and linear.sampling.classical and interval != "wald":
            # Maximum likelihood divides by the number of rows, not by the degrees of freedom.
            point = replace(point, se=point.se * np.sqrt(linear.people / linear.residual_dof))
        return super().limits(point, level, interval)

    def implied(self, eta: Values) -> tuple[str, dict[str, Array]] | None:
        sample = self.steps.outcome
        if self.steps.probit is None or not self.steps.covers_all:
            return None
        observed = sample.sampling.shares @ np.nan_to_num(sample.y)
        missing = (self.point(eta).estimate[:, -1] - observed) / (
            sample.sampling.shares @ ~sample.seen
        )
        return f"Mean {sample.label}", {"not selected": missing}

    def local_covariances(self) -> tuple[Array, Array] | None:
        linear = self.steps.linear
        sample = linear.sample
        if not (sample.sampling.independent and self.steps.covers_all):
            return None
        fitted = (sample.matrix - sample.centre) @ linear.beta / sample.sampling.people
        covariances = []
        for root in (
            np.linalg.inv(triangular(sample.matrix, sample.sampling.weights)),
            linear.unit_root,
        ):
            scaled = linear.sigma * self._targets @ root
            covariances.append(scaled @ scaled.T)
            covariances[-1][-1, -1] += sample.sampling.weights @ fitted**2
        # The model gives the efficiencies; the standard errors stay those reported elsewhere.
        scale = self.usual.se[0] / np.sqrt(covariances[1].diagonal())
        return covariances[0] * np.outer(scale, scale), covariances[1] * np.outer(scale, scale)

    def remarks(self) -> list[str]:
        steps = self.steps
        if steps.probit is None:
            return ["rho has no effect: no outcome is missing."]
        remarks = spread_remarks(steps)
        if not steps.covers_all:
            remarks.append("There is no mean: that needs every covariate of those not selected.")
        return remarks + (likelihood_remarks(steps, self.likelihood) if self.likelihood else [])

    def figure_data(self) -> xr.Dataset | None:
        if self.likelihood is None:
            return None
        rho = np.tanh(np.linspace(-FARTHEST, FARTHEST, 401))
        loglik = self.likelihood.model.rough_profile(rho) / self.likelihood.design_effect
        return xr.Dataset({"profile_loglik": ("rho", loglik)}, coords={"rho": rho})

    def complete(self, values: Values) -> Values:
        return declare(self.steps, values["rho"])

    def simulate(self, rng: np.random.Generator, values: Values, rows: int) -> tuple[Self, Array]:
        steps = self.steps
        if not steps.covers_all:
            raise InputError("Simulating needs every covariate of those who are not selected.")
        chosen = steps.outcome.choose(rng, rows)
        theta = self.estimator(xp.batched(values))[0, :-1]
        rho = values["rho"]
        selecting, own = rng.standard_normal((2, rows))
        errors = self.method.row_sigmas(values)[chosen] * (
            rho * selecting + np.sqrt(1 - rho**2) * own
        )
        y = steps.outcome.matrix[chosen] @ theta + errors
        if steps.probit is not None:
            psi = values.get("psi", steps.probit.beta)
            y[steps.selection.matrix[chosen] @ psi + selecting < 0] = np.nan
        spread = steps.spread and steps.spread.redrawn(chosen)
        hidden = Steps(
            steps.outcome.redrawn(chosen, y), steps.selection.redrawn(chosen), spread, True
        )
        return type(self)(hidden, self._method), self._targets @ theta
