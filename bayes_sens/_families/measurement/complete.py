"""The regression on the true values, and the errors that turn them into the records.

With x the true covariate, w its record, and z the other covariates,

    outcome[i] ~ F(g^-1(x[i] coef[x] + z[i] coef[z]), sigma)

noise:              x[i] ~ Normal(z[i] covariate_coef, covariate_sd),   w[i] = x[i] + error[i]
                    var(error) = var(x) (1 - reliability) / reliability
misclassification:  x[i] ~ Bernoulli(expit(z[i] covariate_coef))
                    w[i] ~ Bernoulli(sensitivity if x[i] else 1 - specificity)

A misclassified outcome is recorded in the same way. ``gamma`` adds to the recorded outcome's index.
A binary true value is summed out of the likelihood, and then drawn given the data.
"""

from collections.abc import Sequence

import numpy as np
import pymc as pm

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._estimation import complete_data as cd
from bayes_sens._estimation.regression import Regression
from bayes_sens._estimation.responses import Binomial

type Rates = Sequence[Sequence[Tensor]]
"""The sensitivity and the specificity in each of two groups."""


class _Regression:
    """The coefficients, and the part of the index that does not involve one column."""

    def __init__(self, fit: Regression, column: int) -> None:
        sample = fit.sample
        rows = cd.people(sample.sampling)
        self._others = others = np.delete(np.arange(len(sample.names)), column)
        self._fit = fit
        self._column = column
        self.y = sample.y[rows]
        self.record = sample.matrix[rows, column]
        names = [sample.names[j] for j in others]
        self.covariates = cd.design(
            "covariates", sample.matrix[rows][:, others], "covariate", names
        )
        self.coef = cd.coefficients_like(fit)
        self.sigma = cd.scale("sigma", fit.sigma) if fit.linear else 1.0
        self._rest = self.covariates @ self.coef[others] + sample.offset[rows]

    def index(self, value: Tensor) -> Tensor:
        """Return the linear predictor at some values of the column."""
        return self._rest + self.coef[self._column] * value

    def of_record(self) -> tuple[Array, Array, float]:
        """Return the column's least-squares slopes on the others, their error, and its SD."""
        partial = self._fit.partial(self._column)
        sd = np.sqrt(partial.squares / self._fit.residual_dof)
        return partial.slopes[self._others], sd * partial.unit_root[self._others], sd


def noisy_covariate(fit: Regression, column: int, reliability: Tensor) -> Values:
    """Add a continuous covariate with classical error."""
    model = _Regression(fit, column)
    slopes, root, typical = model.of_record()
    coef = cd.coefficients("covariate_coef", "covariate", slopes, root, len(model.y))
    expected = model.covariates @ coef
    sd = cd.scale("covariate_sd", typical)
    variance = (expected.var() + sd**2) * (1 - reliability) / reliability
    # The error rather than x is the latent variable, so that a reliability of one is allowed.
    error = pm.Deterministic("error_sd", xp.sqrt(variance)) * pm.Normal("error", dims="person")
    record = pm.Normal("record", expected + error, sd, observed=model.record, dims="person")
    true = pm.Deterministic("true_covariate", record - error, dims="person")
    cd.observe("outcome", fit.sample.response, model.index(true), model.sigma, model.y)
    return {"coef": model.coef}


def misclassified_covariate(fit: Regression, column: int, rates: Rates) -> Values:
    """Add a binary covariate, with ``rates`` for those without and with the outcome."""
    model = _Regression(fit, column)
    response = fit.sample.response
    slopes, root, _ = model.of_record()
    share = model.record.mean()
    spread = share * (1 - share)
    centre = slopes / spread
    centre[0] += xp.logit(share) - share / spread
    coef = cd.coefficients("covariate_coef", "covariate", centre, root / spread, len(model.y))
    log_odds = model.covariates @ coef
    indices = xp.stack([model.index(0.0), model.index(1.0)])
    chances = xp.stack([xp.expit(-log_odds), xp.expit(log_odds)])
    if fit.linear:
        components = pm.Normal.dist(indices, model.sigma)
    elif isinstance(response, Binomial):
        components = pm.Bernoulli.dist(logit_p=indices)
    else:
        components = pm.Poisson.dist(xp.exp(indices))
    y = model.y if fit.linear else model.y.astype(int)
    outcome = pm.Mixture("outcome", chances, components, observed=y, dims="person")
    densities: Tensor = pm.logp(components, xp.column(outcome))
    log_odds = log_odds + densities[:, 1] - densities[:, 0]
    _classify("true_covariate", log_odds, _by_group(rates, outcome > 0), model.record)
    return {"coef": model.coef}


def misclassified_outcome(
    fit: Regression, column: int, rates: Rates, gamma: Tensor | None
) -> Values:
    """Add a binary outcome, with ``rates`` for those in whom a column is not one, and is."""
    model = _Regression(fit, column)
    index = model.index(model.record) + (0.0 if gamma is None else gamma * model.record)
    _classify("true_outcome", index, _by_group(rates, model.record == 1), model.y)
    return {"coef": model.coef}


def shifted_outcome(fit: Regression, column: int, gamma: Tensor) -> Values:
    """Add an outcome whose error has a mean that moves with the treatment."""
    model = _Regression(fit, column)
    response = fit.sample.response
    index = model.index(model.record)
    error = pm.Deterministic("error", gamma * model.record, dims="person")
    record = cd.observe("record", response, index + error, model.sigma, model.y)
    if fit.linear:
        pm.Deterministic("true_outcome", record - error, dims="person")
    else:
        pm.Deterministic("true_rate", response.mean(index), dims="person")
    return {"coef": model.coef}


def _by_group(rates: Rates, second: Tensor) -> list[Tensor]:
    return [a if a is b else xp.where(second, b, a) for a, b in zip(*rates, strict=True)]


def _classify(name: str, log_odds: Tensor, rates: Sequence[Tensor], recorded: Array) -> None:
    """Add the record of a binary variable, and then the variable given its record."""
    sensitivity, specificity = rates
    chance = sensitivity * xp.expit(log_odds) + (1 - specificity) * xp.expit(-log_odds)
    record = pm.Bernoulli("record", chance, observed=recorded.astype(int), dims="person")
    if_true = xp.where(record, sensitivity, 1 - sensitivity)
    if_false = xp.where(record, 1 - specificity, specificity)
    cd.unobserved(name, Binomial(), log_odds + xp.log(if_true) - xp.log(if_false), 1.0, "person")
