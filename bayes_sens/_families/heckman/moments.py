"""The Heckman model by moments: ``rho`` shifts the observed-case regression by a known bias.

    theta = beta - rho * (the regression of sigma * M on x)

With a constant ``sigma``, and s the observed residual SD (Copas and Eguchi 2005, (40) to (42)),

    sigma^2 = s^2 / (1 - rho^2 k),   k = sum(a M + (M's fitted value)^2) / (n - p).
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._estimation.closed_form import ClosedForm
from bayes_sens._estimation.evidence import evidence
from bayes_sens._estimation.moments import Moments
from bayes_sens._estimation.stacked import Stacked
from bayes_sens._families.heckman.steps import Steps

MOST_TRUNCATION = 0.99  # The population's k is below 1; a tiny sample's may not be.
NODES = np.cos((np.arange(10) + 0.5) * np.pi / 10)  # Values of rho, where sigma varies.
TO_POWERS = np.linalg.inv(np.vander(NODES, increasing=True))


class ByMoments:
    """What the two cases share. ``targets`` maps coefficients to estimands."""

    _influences: list[Callable[[Any], Array]]

    def __init__(self, steps: Steps, targets: Array, pull: Array, exogenous: bool) -> None:
        self._steps = steps
        self._targets = targets
        self._has_mean = np.arange(len(targets)) >= targets.shape[1]
        self._directions = np.array([steps.linear.beta / steps.linear.sigma, steps.basis @ pull])
        usual = evidence(steps.linear)
        self._moments = Moments(usual, self._influence, exogenous, 1e-9 if exogenous else 1e-4)
        self.estimator = ClosedForm([usual, self._moments], self._statistics, self._theta, ["rho"])

    def _statistics(self, values: Values) -> Values:
        raise NotImplementedError

    def _theta(self, statistics: Values, eta: Values) -> Tensor:
        raise NotImplementedError

    def _influence(self, rows: Any) -> Array:
        """Add the covariates' influence on the mean of ``x beta`` and on that of the bias."""
        sample = self._steps.outcome
        centred = self._directions @ (sample.matrix[rows] - sample.centre).T
        own = [influence(rows) for influence in self._influences]
        return np.vstack([*own, centred / sample.sampling.people])

    def _usual(self, values: Values, errors: Tensor) -> Tensor:
        noise = self._steps.linear.sigma * errors[..., -2:-1] * self._has_mean
        return xp.dot(values["beta"], self._targets.T) + noise

    def _estimands(self, whitened: Tensor) -> Tensor:
        return xp.dot(whitened, (self._targets @ self._steps.basis).T)


class ConstantSpread(ByMoments):
    """The closed form."""

    def __init__(self, steps: Steps, targets: Array) -> None:
        linear = steps.linear
        seen = linear.variances
        self._pull = steps.projected(steps.mills)
        self._inflation = linear.people / linear.residual_dof

        def residuals(fitted: Array, k: Array, change: Array) -> list[Array]:
            index, mills, selection = steps.selected(change)
            return [seen * (mills - fitted), seen * (index * mills + fitted**2 - k), selection]

        removed = steps.index * steps.mills + (self._pull @ steps.columns) ** 2
        self._k = np.array([linear.weights @ removed / linear.weights.sum()])
        designs = [steps.columns, np.ones((1, len(seen))), steps.probit_columns()]
        equations = Stacked(designs, linear.sampling.weights, residuals)
        self._influences = [
            equations.influence([self._pull, self._k, np.zeros(len(designs[2]))], 2)
        ]
        super().__init__(steps, targets, self._pull, exogenous=True)

    def _statistics(self, values: Values) -> Values:
        errors = self._moments.errors(values)
        k = self._inflation * (self._k + errors[..., -3:-2])
        return {
            "usual": self._usual(values, errors),
            "pull": self._estimands(self._pull + errors[..., :-3])
            + errors[..., -1:] * self._has_mean,
            "k": xp.minimum(k, MOST_TRUNCATION),
            "log s": xp.column(values["log_sigma"]),
        }

    def _theta(self, statistics: Values, eta: Values) -> Tensor:
        rho = eta["rho"]
        return statistics["usual"] - rho * _sigma(statistics, rho) * statistics["pull"]

    def sigma(self, values: Values) -> Tensor:
        """Return the errors' SD in the whole population."""
        return _sigma(self._statistics(values), xp.column(values["rho"]))[..., 0]

    def row_sigmas(self, values: Values) -> Array:
        """Return each row's, at one draw."""
        return np.full(len(self._steps.index), self.sigma(values))


def _sigma(statistics: Values, rho: Tensor) -> Tensor:
    return xp.exp(statistics["log s"]) / xp.sqrt(1 - rho**2 * statistics["k"])


class VaryingSpread(ByMoments):
    """Solves the mean and the variance at a few values of ``rho``, and interpolates the bias."""

    def __init__(self, steps: Steps, targets: Array) -> None:
        linear = steps.linear
        seen = linear.variances
        usual = linear.residuals / linear.sigma
        designs = [steps.columns, steps.spread_columns, steps.columns, steps.probit_columns()]
        theta = [steps.projected(steps.mills), *(np.zeros(len(design)) for design in designs[1:])]
        solutions = []
        self._influences = []
        for rho in NODES:

            def residuals(
                bias: Array, log_sd: Array, beta: Array, change: Array, rho: float = rho
            ) -> list[Array]:
                index, mills, selection = steps.selected(change)
                # Rows without an outcome may lie anywhere.
                sd = np.exp(log_sd * seen)
                errors = (usual - beta - rho * (sd * mills - bias)) / sd
                expected = 1 - rho**2 * mills * (mills + index)
                excess = errors**2 * linear.people / linear.residual_dof - expected
                return [seen * (sd * mills - bias), seen * excess, seen * (usual - beta), selection]

            equations = Stacked(designs, linear.sampling.weights, residuals)
            theta = equations.solve(theta, "The model for the errors' SD")
            solutions.append(theta)
            self._influences.append(equations.influence(theta, 1))
        self._pulls = np.array([theta[0] for theta in solutions])
        self._log_sds = TO_POWERS @ np.array([theta[1] for theta in solutions])
        shares = (
            linear.sampling.shares if steps.covers_all else linear.weights / linear.weights.sum()
        )
        variances = [shares @ np.exp(2 * theta[1] @ designs[1]) for theta in solutions]
        self._sds = TO_POWERS @ np.sqrt(variances)
        super().__init__(steps, targets, TO_POWERS[0] @ self._pulls, exogenous=False)

    def _statistics(self, values: Values) -> Values:
        errors = self._moments.errors(values)
        size = self._pulls.shape[1]
        to_powers = np.kron(TO_POWERS, np.eye(size))
        powers = xp.dot(self._pulls.ravel() + errors[..., :-2], to_powers.T)
        statistics = {"usual": self._usual(values, errors)}
        for k in range(len(NODES)):
            pull = self._estimands(powers[..., k * size : (k + 1) * size])
            pull = pull if k else pull + errors[..., -1:] * self._has_mean
            statistics[f"power {k}"] = self._steps.linear.sigma * pull
        return statistics

    def _theta(self, statistics: Values, eta: Values) -> Tensor:
        powers = [statistics[f"power {k}"] for k in range(len(NODES))]
        return statistics["usual"] - eta["rho"] * xp.polynomial(powers, eta["rho"])

    def sigma(self, values: Values) -> Tensor:
        """Return the root of the errors' mean variance."""
        return xp.exp(values["log_sigma"]) * xp.polynomial(self._sds, values["rho"])

    def row_sigmas(self, values: Values) -> Array:
        """Return each row's SD, at one draw."""
        relative = xp.polynomial(self._log_sds, values["rho"]) @ self._steps.spread_columns
        return np.exp(values["log_sigma"] + relative)
