"""A treatment's coefficient, had an unmeasured confounder been in the regression.

``rho`` is the confounder's correlation with the treatment given the covariates, and ``rho_outcome``
its correlation with the outcome given both. With ``spread`` the outcome's residual SD over the
treatment's (Cinelli and Hazlett 2020),

    bias = spread * rho_outcome * rho / sqrt(1 - rho^2)
    linear:    effect = beta - bias
    logistic:  effect = (theta - bias) / sqrt(1 - rho_outcome^2)
    Poisson:   effect = beta - bias / sqrt(1 - rho_outcome^2).

In the last two the confounder is normal, and the outcome's residual is that of its latent variable.
``theta`` is the logistic coefficient once the confounder is integrated out: see `latent`.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import xarray as xr

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.errors import listing
from bayes_sens._core.terms import CORRELATION, Estimand, Parameter, Point
from bayes_sens._estimation.blocks import Block
from bayes_sens._estimation.closed_form import ClosedForm
from bayes_sens._estimation.evidence import evidence
from bayes_sens._estimation.family import Family
from bayes_sens._estimation.moments import Moments
from bayes_sens._estimation.normal_theory import LeastSquares, ResidualSpread
from bayes_sens._estimation.regression import Regression
from bayes_sens._estimation.responses import GAUSSIAN, Binomial, Poisson, Response
from bayes_sens._estimation.sample import Sample
from bayes_sens._estimation.sampling import Sampling
from bayes_sens._families.confounder.complete import declare, declare_summary
from bayes_sens._families.confounder.latent import NODES, Flattening

MOST_KEPT_COEFFICIENTS = 30  # With more, a linear model's covariates are integrated out.


class Confounded(Family):
    """The equations, whichever way their statistics are estimated."""

    residual_dof: float
    estimator: ClosedForm

    def __init__(
        self, blocks: Sequence[Block], response: Response, name: str, facts: dict, rows: float
    ) -> None:
        self.response = response
        latent = bool(response.ratio)
        rho = Parameter(
            "rho",
            f"the correlation of the confounder with {name}, given the covariates",
            0.0,
            CORRELATION,
            "pm.Normal.dist(0, 0.15)",
            support=CORRELATION,
            scale=0.2,
            poles=CORRELATION,
            needs=("rho_outcome",),
        )
        rho_outcome = replace(
            rho,
            name="rho_outcome",
            meaning=f"the correlation of the confounder with the {'latent ' * latent}outcome, "
            f"given {name} and the covariates",
            poles=CORRELATION if latent else (),
            needs=() if isinstance(response, Binomial) else ("rho",),
        )
        meaning = f"the log {response.ratio} for {name}" if latent else f"the effect of {name}"
        super().__init__(
            title="Hidden confounder",
            assumption="No confounder is unmeasured.",
            facts=facts,
            parameters=[rho, rho_outcome],
            estimands=[Estimand("effect", meaning, reference=0.0, ratio=latent)],
            rows=rows,
            estimator=ClosedForm(blocks, self._statistics, self._effect, ["rho", "rho_outcome"]),
        )

    def _statistics(self, values: Values) -> Values:
        spread = values["log_sigma"] - values["log_treatment_sd"]
        return {"beta": values["beta"], "log_spread": xp.column(spread)}

    def _effect(self, statistics: Values, eta: Values) -> Tensor:
        rho = eta["rho"]
        rho_outcome = eta["rho_outcome"]
        bias = xp.exp(statistics["log_spread"]) * rho_outcome * rho / _cosine(rho)
        if isinstance(self.response, Binomial):
            powers = [statistics[f"power {k}"] for k in range(1, len(NODES))]
            theta = xp.polynomial([statistics["beta"], *powers], rho_outcome**2)
            return (theta - bias) / _cosine(rho_outcome)
        if isinstance(self.response, Poisson):
            return statistics["beta"] - bias / _cosine(rho_outcome)
        return statistics["beta"] - bias

    @property
    def spread(self) -> float:
        """The outcome's residual SD over the treatment's."""
        return float(np.exp(self.estimator.estimates["log_spread"][0]))

    def estimates(self, eta: Values) -> Point:
        point = self.estimator.point(eta)
        if self.response.ratio:
            return point
        rho = eta["rho"]
        rho_outcome = eta["rho_outcome"]
        se = np.linalg.norm(self.estimator.roots["beta"])
        with np.errstate(divide="ignore", invalid="ignore"):
            widening = (1 - rho_outcome**2) / (1 - rho**2) / (1 - 1 / self.residual_dof)
        first_order = self.estimator.estimates["beta"] - self.spread * rho * rho_outcome
        extras = {"se_in_sample": se * np.sqrt(widening), "first_order": first_order}
        return replace(point, extras=extras)

    def figure_data(self) -> xr.Dataset:
        """Return the effect over a grid of both partial R², with the bias against the finding."""
        path = np.linspace(0, 0.995**0.25, 61) ** 2
        rho, rho_outcome = np.meshgrid(path, path, indexing="ij")
        against = np.copysign(rho.ravel(), self.usual.estimate[0, 0])
        point = self.point({"rho": against, "rho_outcome": rho_outcome.ravel()})
        columns = [point.estimate, *self.limits(point, 0.95, "auto")]
        dims = ("r2_treatment", "r2_outcome")
        names = ("estimate", "lower", "upper")
        surfaces = {k: (dims, v.reshape(rho.shape)) for k, v in zip(names, columns, strict=True)}
        scale = f"log {self.response.ratio}" if self.response.ratio else "effect"
        return xr.Dataset(surfaces | {"scale": scale}, dict.fromkeys(dims, path**2))

    def _hidden(
        self, rng: np.random.Generator, values: Values, sample: Sample, column: int, beta: Array
    ) -> tuple[Sample, Array]:
        """Add a normal residual to the expected treatment, then a confounder and an outcome."""
        rho = values["rho"]
        rho_outcome = values["rho_outcome"]
        effect = self.estimator(xp.batched(values))[0]
        spread = np.exp(self._statistics(values)["log_spread"][0])
        sigma = np.exp(values["log_sigma"]) if "log_sigma" in values else self.response.latent_sd
        noise, own = rng.standard_normal((2, len(sample.y)))
        baseline = sample.matrix @ beta + sample.offset
        unexplained = sigma / spread * noise
        sample.matrix[:, column] += unexplained
        confounder = rho * noise + _cosine(rho) * own
        pull = sigma * rho_outcome / _cosine(rho) * confounder
        rest = _cosine(rho_outcome)
        if isinstance(self.response, Binomial):
            index = (baseline + pull) / rest
        elif isinstance(self.response, Poisson):
            index = baseline + pull / rest - (sigma * rho_outcome / rest) ** 2 / 2
        else:
            index = baseline + pull
        y = self.response.draw(rng, index + effect * unexplained, sigma * rest)
        return replace(sample, y=y), effect


class Published(Confounded):
    """A least-squares coefficient with its classical error, in units of the treatment's SD."""

    def __init__(self, estimate: float, se: float, dof: float) -> None:
        self.dof = self.residual_dof = dof
        root = np.sqrt(dof)
        outcome = LeastSquares(
            ["treatment"], np.array([estimate]), np.array([[root]]), se * root, dof
        )
        blocks = [outcome, ResidualSpread("log_treatment_sd", 1.0, dof)]
        facts = {"Residual degrees of freedom": f"{dof:,g}"}
        super().__init__(blocks, GAUSSIAN, "the treatment", facts, dof + 2)

    def complete(self, values: Values) -> Values:
        return declare_summary(self.blocks, values)

    def kept_blocks(self) -> Sequence[Block]:
        return self.blocks

    def simulate(self, rng: np.random.Generator, values: Values, rows: int) -> tuple[Self, Array]:
        zeros = np.zeros(rows)
        matrix = np.column_stack([zeros + 1, zeros])
        empty = Sample("y", zeros, matrix, ["Intercept", "t"], GAUSSIAN, Sampling(zeros + 1), zeros)
        sample, effect = self._hidden(rng, values, empty, 1, np.zeros(2))
        fit = Regression(sample)
        se = fit.sigma * np.linalg.norm(fit.unit_root[1])
        return type(self)(fit.beta[1], float(se), fit.residual_dof), effect


class Observed(Confounded):
    """The regression on the rows, and that of the treatment on the covariates."""

    def __init__(self, sample: Sample, column: int) -> None:
        self.fit = fit = Regression(sample)
        self.column = column
        name = sample.names[column]
        self._own = np.eye(1, len(sample.names), column)
        fit.require_finite([column])
        fit.require_replication(self._own, repr(name))
        self.residual_dof = fit.residual_dof
        self._partial = fit.partial(column)
        wide = fit.linear and len(sample.names) > MOST_KEPT_COEFFICIENTS
        outcome = evidence(fit, 0 if wide else column, column if wide else None)
        self._place = 0 if wide else column
        self._treatment_sd = np.sqrt(self._partial.squares / fit.residual_dof)
        self._flattening = (
            Flattening(fit, column) if isinstance(sample.response, Binomial) else None
        )
        self._moments = None
        if fit.linear and sample.sampling.classical:
            second = ResidualSpread("log_treatment_sd", self._treatment_sd, fit.residual_dof)
        else:
            second = self._moments = Moments(
                outcome, self._influence, neglected=1e-4, yardstick=None
            )
        super().__init__([outcome, second], sample.response, name, sample.description, fit.people)
        self.dof = fit.dof(self._own)

    def _influence(self, rows: Any) -> Array:
        """Return the influence on the log of the treatment's residual SD, and on ``theta``."""
        residuals = self.fit.sample.matrix[rows] @ (self._own[0] - self._partial.slopes)
        on_sd = (residuals[None] ** 2 / self._partial.squares - 1 / self.fit.people) / 2
        if self._flattening is None:
            return on_sd
        return np.vstack([on_sd, self._flattening.influence(rows)])

    def _statistics(self, values: Values) -> Values:
        beta = values["beta"][..., self._place : self._place + 1]
        if self._moments is None:
            return super()._statistics(values) | {"beta": beta}
        errors = self._moments.errors(values)
        log_sigma = values.get("log_sigma", np.log(self.response.latent_sd))
        log_spread = log_sigma - np.log(self._treatment_sd) - errors[..., 0]
        statistics = {"beta": beta, "log_spread": xp.column(log_spread)}
        if self._flattening is not None:
            powers = self._flattening.powers(values["beta"], errors[..., 1:])
            statistics |= {f"power {k}": powers[..., k - 1 : k] for k in range(1, len(NODES))}
        return statistics

    def complete(self, values: Values) -> Values:
        return declare(self.fit, self.column, values)

    def remarks(self) -> list[str]:
        sample = self.fit.sample
        shared = [own for own in sample.uses.values() if self.column in own]
        if not (others := sorted({j for own in shared for j in own} - {self.column})):
            return []
        held = listing(sample.names[j] for j in others)
        return [f"effect is the coefficient of {sample.names[self.column]!r} alone, given {held}."]

    def simulate(self, rng: np.random.Generator, values: Values, rows: int) -> tuple[Self, Array]:
        sample = self.fit.sample.redrawn(self.fit.sample.choose(rng, rows))
        sample.matrix[:, self.column] = sample.matrix @ self._partial.slopes
        beta = np.array(values["beta"] if len(values["beta"]) > 1 else self.fit.beta)
        beta[self.column] = values["beta"][self._place]
        if self._flattening is not None:
            beta += self._flattening.change(values["rho_outcome"] ** 2)
        sample, effect = self._hidden(rng, values, sample, self.column, beta)
        return type(self)(sample, self.column), effect


def _cosine(correlation: Tensor) -> Tensor:
    """Return ``sqrt(1 - correlation**2)``, accurately near the ends."""
    return xp.sqrt((1 - correlation) * (1 + correlation))
