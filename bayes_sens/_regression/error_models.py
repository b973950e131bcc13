"""Kinds of measurement error whose correction has a closed form."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property

import numpy as np

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Tensor, Values
from bayes_sens._engine.blocks import Block, Noise
from bayes_sens._engine.terms import REAL, UNIT, Parameter
from bayes_sens._regression.usual import UsualRegression

type Limits = dict[str, tuple[Tensor, Tensor]]

ROUNDING = 1e-9


class ErrorModel(ABC):
    """How one variable is mismeasured, and the map from the usual coefficients to the true ones."""

    assumption: str
    cost: int = 1
    keeps_sign = True
    """Whether the variable's true coefficient is zero exactly when its usual one is."""

    def __init__(self, usual: UsualRegression, column: int) -> None:
        self.usual, self.column, self.name = usual, column, usual.names[column]
        self.own = np.eye(len(usual.names))[column]

    @property
    def blocks(self) -> tuple[Block, ...]:
        """Further blocks, beside the usual regression's."""
        return ()

    @abstractmethod
    def parameters(self) -> list[Parameter]:
        """Describe the sensitivity parameters, before the data narrow their ranges."""

    @abstractmethod
    def coefficients(self, values: Values) -> Tensor:
        """Return the coefficients that error-free data would give."""

    @abstractmethod
    def simulate(self, rng: np.random.Generator, values: Values, rows: int) -> UsualRegression:
        """Simulate true values with those coefficients, and return what is recorded of them."""

    def allowed(self, values: Values) -> Limits:
        """Return the limits on each parameter while the others are at their nulls."""
        return {}

    def feasible(self, values: Values) -> Tensor:
        """Say whether any error-free data fit these values."""
        return True

    def implied(self, values: Values) -> tuple[str, dict[str, Array]] | None:
        """Return what the parameters say about the true values."""
        return None

    def respond(self, rng: np.random.Generator, mean: Array, sigma: float) -> Array:
        """Draw outcomes about a linear predictor."""
        if self.usual.binary:
            return 1.0 * (mean > rng.logistic(size=len(mean)))
        return rng.normal(mean, sigma)


class OutcomeError(ErrorModel):
    """An error in the outcome whose mean moves with the treatment."""

    assumption = "The error in the outcome is unrelated to the treatment."
    keeps_sign = False

    def parameters(self) -> list[Parameter]:
        """Describe ``gamma``."""
        usual = self.usual
        spread = np.sqrt(usual.residual_squares / usual.partial(self.column).squares)
        scale, unit = float(0.1 * spread), "in log odds" if usual.binary else "in outcome units"
        meaning = (
            f"how much the error in {usual.outcome_name} rises per unit of {self.name}, {unit}"
        )
        suggestion = f"pm.Normal.dist(0, {scale:.2g})"
        return [
            Parameter("gamma", meaning, 0.0, REAL, suggestion, scale=scale, log_ratio=usual.binary)
        ]

    def coefficients(self, values: Values) -> Tensor:
        """Take the error's slope from the treatment's."""
        return values["beta"] - xp.column(values["gamma"]) * self.own

    def simulate(self, rng: np.random.Generator, values: Values, rows: int) -> UsualRegression:
        """Add the error's mean to the true outcome."""
        sample = self.usual.resampled(rng, rows)
        error = values["gamma"] * sample.matrix[:, self.column]
        mean = sample.matrix @ self.coefficients(values) + error
        return replace(sample, outcome=self.respond(rng, mean, np.exp(values.get("log_sigma", 0))))


class ClassicalError(ErrorModel):
    """Noise added to a covariate of a linear model, corrected by the method of moments.

    The covariate's regression on the others, its variance and its mean are estimates too. The
    standard normal ``covariate_noise`` carries their sampling error. Its last element carries what
    model-based errors miss: unless the true covariate is normal, error in it makes the usual
    regression curved and heteroscedastic.
    """

    def __init__(self, usual: UsualRegression, column: int) -> None:
        super().__init__(usual, column)
        self.assumption = f"{self.name} is measured without error."
        self._partial = partial = usual.partial(column)
        measured = usual.matrix[:, column]
        self._residual = measured - usual.matrix @ partial.slopes
        self._spread, mean = partial.squares / usual.count, self._mean(measured)
        self._squares = squares = usual.weights @ (measured - mean) ** 2
        logs = np.log([partial.squares / squares, squares / usual.dof])
        self._centre = np.array([*partial.slopes, *logs, mean])

    @cached_property
    def _errors(self) -> Array:
        """A root of the covariance of the covariate's moments."""
        usual, partial = self.usual, self._partial

        def influence(rows: slice) -> Array:
            residual = self._residual[rows]
            pull = usual.matrix[rows] @ partial.unit_root @ partial.unit_root.T
            deviation = usual.matrix[rows, self.column] - self._centre[-1]
            total = deviation**2 / self._squares
            logs = [residual**2 / partial.squares - total, total - 1 / usual.count]
            return np.column_stack([pull * residual[:, None], *logs, deviation / usual.count])

        errors = np.linalg.qr(usual.unit_errors(influence, len(self._centre)), mode="r")
        return errors * np.sqrt(usual.count / usual.dof)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (Noise("covariate_noise", len(self._errors) + 1),)

    def _moments(self, values: Values) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the slopes on the others, the share that they leave, the variance and the mean."""
        moments = self._centre + xp.dot(values["covariate_noise"][..., :-1], self._errors)
        share, variance = xp.exp(moments[..., -3]), xp.exp(moments[..., -2])
        return moments[..., :-3], share, variance, moments[..., -1]

    def _signal(self, values: Values) -> Tensor:
        """Return the outcome variance due to the covariate alone, over the residual variance."""
        _, share, variance, _ = self._moments(values)
        sigma = xp.exp(values["log_sigma"])
        return (values["beta"][..., self.column] / sigma) ** 2 * share * variance

    def _least_reliability(self, values: Values) -> Tensor:
        """Return the reliability at which the true covariates would leave no residual."""
        signal = self._signal(values)
        conditional = xp.maximum(signal / (1 + signal), 1e-6)
        return xp.clip(1 - (1 - conditional) * self._moments(values)[1], 1e-6, 1 - ROUNDING)

    def _reliability(self, values: Values) -> Tensor:
        return values["reliability"]

    def _conditional(self, values: Values) -> Tensor:
        """Return the reliability given the other covariates."""
        return 1 - (1 - self._reliability(values)) / self._moments(values)[1]

    def _mean(self, rows: Array) -> Array:
        return rows @ self.usual.weights / self.usual.count

    @cached_property
    def _cumulants(self) -> float:
        """The excess, for a normal error whose variance is the whole of the record's."""
        deviation = self.usual.matrix[:, self.column] - self._centre[-1]
        squares, variance = self._residual**2 / self._spread, self._mean(deviation**2)
        joint = self._mean(squares * deviation**2) / variance - 1 - 2 * self._spread / variance
        fourth, eighth = self._mean(squares**2), self._mean(squares**4)
        # Most samples understate a fourth moment, so it is raised by its standard error.
        doubt = np.sqrt(max(eighth / fourth**2 - 1, 0) / self.usual.count)
        return float((2 * joint - fourth + 3) * (1 + doubt) * (variance / self._spread) ** 2)

    def _excess(self, values: Values) -> Tensor:
        """Return the variance that one row adds to the usual slope, over the true slope squared."""
        return (1 - values["reliability"]) ** 2 * self._cumulants

    def parameters(self) -> list[Parameter]:
        """Describe ``reliability``."""
        meaning = f"the share of the variance of {self.name} that is not error"
        return [accuracy("reliability", meaning, "pm.Beta.dist(16, 4)")]

    def allowed(self, values: Values) -> Limits:
        """Keep the residual variance from turning negative."""
        return {"reliability": (self._least_reliability(values), 1.0)}

    def feasible(self, values: Values) -> Tensor:
        """Apply that limit, which a logistic regression can only approach."""
        slack = -ROUNDING if self.usual.binary else ROUNDING
        return self._reliability(values) >= self._least_reliability(values) - slack

    def coefficients(self, values: Values) -> Tensor:
        """Undo the attenuation, and take back what the other covariates absorbed."""
        beta, factor = values["beta"], 1 / self._conditional(values)
        if self.usual.clusters is None:
            sd = xp.sqrt(xp.maximum(self._excess(values), 0.0) / self.usual.count)
            factor = factor * (1 + factor * sd * values["covariate_noise"][..., -1])
        absorbed = beta[..., self.column] * (factor - 1)
        return beta + xp.column(absorbed) * (self.own - self._moments(values)[0])

    def implied(self, values: Values) -> tuple[str, dict[str, Array]]:
        """Return the error's standard deviation."""
        variance = (1 - values["reliability"]) * self._moments(values)[2]
        return "Standard deviation of the error", {self.name: np.sqrt(variance)}

    def _true_sigma(self, values: Values) -> float:
        hidden = self._signal(values) * (1 / self._conditional(values) - 1)
        return np.exp(values["log_sigma"]) * np.sqrt(max(1 - hidden, 0))

    def simulate(self, rng: np.random.Generator, values: Values, rows: int) -> UsualRegression:
        """Draw a normal covariate about its regression on the others, and add noise."""
        sample, (slopes, share, variance, mean) = (
            self.usual.resampled(rng, rows),
            self._moments(values),
        )
        # The resampled covariates are scaled to explain just the share that the values say.
        root = self.usual.factor @ slopes / np.sqrt(self.usual.count)
        explained = max(1 - share, 0) * variance if root[1:].any() else 0.0
        stretch = np.sqrt(explained / (root[1:] @ root[1:])) if explained else 0.0
        error = (1 - values["reliability"]) * (share * variance + explained)
        expected = mean + stretch * (sample.matrix @ slopes - root[0])
        sample.matrix[:, self.column] = rng.normal(expected, np.sqrt(share * variance - error))
        linear = sample.matrix @ self.coefficients(values)
        sample.matrix[:, self.column] += rng.normal(0, np.sqrt(error), rows)
        return replace(sample, outcome=self.respond(rng, linear, self._true_sigma(values)))


class LinearMisclassification(ClassicalError):
    """A misclassified 0/1 covariate in a linear model.

    The record is ``1 - specificity + (sensitivity + specificity - 1) * truth`` plus an error that
    is uncorrelated with the truth and the other covariates, so the classical correction applies.
    """

    def _prevalence(self, values: Values) -> Tensor:
        recorded = self._centre[-1]
        change = (self._moments(values)[3] - recorded) / (recorded * (1 - recorded))
        return xp.expit(xp.logit(recorded) + change)

    def _reliability(self, values: Values) -> Tensor:
        recorded = self._prevalence(values)
        above = xp.maximum(values["sensitivity"] - recorded, 0.0)
        return above * (recorded - 1 + values["specificity"]) / (recorded * (1 - recorded))

    @cached_property
    def _products(self) -> tuple[Array, Array, Array]:
        """Means of functions of the fitted chance and the residual, alone and times the record."""
        recorded, squares = self.usual.matrix[:, self.column], self._residual**2
        rest = 1 - recorded + self._residual  # The fitted chance of being recorded as 0.
        functions = np.array([np.ones(len(rest)), rest, rest**2, squares])
        return self._mean(functions), self._mean(functions * recorded), self._mean(squares**2)

    def _excess(self, values: Values) -> Tensor:
        # With U the error, R the residual and s = product + gap * record, whose mean is U's
        # variance, this is Var(s - R U) less the variance that the other terms already count.
        false, true = 1 - values["specificity"], values["sensitivity"]
        product, gap, (alone, times, fourth) = false * true, 1 - false - true, self._products
        s, s_rest, s_rest2, s_square = (product * alone[i] + gap * times[i] for i in range(4))
        skew = ((false + true) * gap + product) * (2 * times[1] - times[0])
        skew = skew - product * gap * (2 * alone[1] - 1)
        share = s / self._spread
        own = s_rest2 - skew - 2 * (product * s + gap * s_rest)
        counted = share**2 * fourth - 2 * share * s_square + s * (self._spread - s)
        return (own - counted) / self._spread**2

    def parameters(self) -> list[Parameter]:
        """Describe ``sensitivity`` and ``specificity``."""
        return classification(self.name)

    def allowed(self, values: Values) -> Limits:
        """Keep the residual variance from turning negative."""
        recorded, room = self._prevalence(values), 1 - self._least_reliability(values)
        return {
            "sensitivity": (1 - room * (1 - recorded), 1.0),
            "specificity": (1 - room * recorded, 1.0),
        }

    def coefficients(self, values: Values) -> Tensor:
        """Correct on the record's scale, then move to that of the truth."""
        scaled, false = super().coefficients(values), xp.column(1 - values["specificity"])
        shift = (
            false * np.eye(len(self.own))[0]
            - (xp.column(1 - values["sensitivity"]) + false) * self.own
        )
        return scaled + xp.column(scaled[..., self.column]) * shift

    def implied(self, values: Values) -> tuple[str, dict[str, Array]]:
        """Return the true prevalence."""
        rates = values["sensitivity"], values["specificity"]
        return "Share truly exposed", {self.name: corrected(self._prevalence(values), *rates)}

    def simulate(self, rng: np.random.Generator, values: Values, rows: int) -> UsualRegression:
        """Draw the true exposure and the outcome, then misclassify."""
        sample, rates = (
            self.usual.resampled(rng, rows),
            (values["sensitivity"], values["specificity"]),
        )
        exposed = rng.random(rows) < corrected(sample.matrix @ self._moments(values)[0], *rates)
        sample.matrix[:, self.column] = exposed
        linear = sample.matrix @ self.coefficients(values)
        sample.matrix[:, self.column] = misclassified(rng, exposed, *rates)
        return replace(sample, outcome=self.respond(rng, linear, self._true_sigma(values)))


def corrected(recorded: Tensor, sensitivity: Tensor, specificity: Tensor) -> Tensor:
    """Return the unbiased estimate of a true exposure, or prevalence, from a recorded one."""
    return (recorded + specificity - 1) / (sensitivity + specificity - 1)


def misclassified(
    rng: np.random.Generator, exposed: Array, sensitivity: Tensor, specificity: Tensor
) -> Array:
    """Draw what is recorded of true exposures."""
    return rng.random(len(exposed)) < np.where(exposed, sensitivity, 1 - specificity)


def accuracy(name: str, meaning: str, suggestion: str) -> Parameter:
    """Describe a parameter that is one when there is no error."""
    return Parameter(name, meaning, 1.0, UNIT, suggestion, support=UNIT, scale=0.2)


def classification(exposure: str, group: str = "") -> list[Parameter]:
    """Describe a sensitivity and a specificity, optionally within one group."""
    suffix, among = (f"_{group}", f", among {group}") if group else ("", "")
    return [
        accuracy(
            name + suffix,
            f"the chance that {exposure} is recorded as {value} when it truly is{among}",
            "pm.Beta.dist(38, 2)",
        )
        for name, value in (("sensitivity", 1), ("specificity", 0))
    ]
