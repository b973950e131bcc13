"""A pattern-mixture model, in which missing outcomes are shifted by a delta for each arm.

With link g, and z the covariates of the completion model,

    observed:  g(E[y | z]) = z beta
    missing:   g(E[y | z]) = z beta + delta[arm].

The estimand ``theta`` is the user's regression on x in the completed population:

    E[x (E[y | z, observed or not] - g^-1(x theta))] = 0.

Unless ``completion`` adds terms, z is x, and ``theta`` is ``beta`` at delta = 0. An arm's mean is
the average of ``g^-1(x theta)`` with everyone put in that arm.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Values
from bayes_sens._core.terms import LOG_REACH, POSITIVE, REAL, UNIT, Estimand, Parameter
from bayes_sens._estimation.blocks import Block
from bayes_sens._estimation.contrasts import Contrasts
from bayes_sens._estimation.evidence import evidence
from bayes_sens._estimation.family import Family, Limits
from bayes_sens._estimation.refit import Refit
from bayes_sens._estimation.regression import Regression
from bayes_sens._families.missing_outcome.checks import model_remarks
from bayes_sens._families.missing_outcome.complete import declare
from bayes_sens._families.missing_outcome.dropouts import Dropouts
from bayes_sens._families.missing_outcome.linear import LinearCompletion, Room
from bayes_sens._families.missing_outcome.shift import RATE_REACH, Shift
from bayes_sens._families.missing_outcome.worst_case import binary_worst_case
from bayes_sens._numerics.rank import triangular

COMPARISONS = {
    "gaussian": ("difference",),
    "binomial": ("difference", "risk_ratio", "odds_ratio"),
    "poisson": ("difference", "rate_ratio"),
}


class PatternMixture(Family):
    """The model behind `MissingOutcome`."""

    def __init__(self, data: Dropouts, outcome_range: tuple[float, float] | None = None) -> None:
        self.data = data
        self.fit = fit = Regression(data.completion)
        self._outcome_range = outcome_range
        sample = data.analysis
        arms = len(data.levels)
        self.contrasts = Contrasts(COMPARISONS[sample.response.name], range(2, 1 + arms), 1)
        if not all(np.nanvar(sample.y[data.arm == k]) == 0 for k in range(arms)) or not arms:
            fit.require_finite([])
        if arms and sample.sampling.clusters is not None:
            fit.require_replication(self._gradients[len(sample.names) + 1 + arms :], "the arms")
        self.evidence = evidence(fit, main=data.completion.uses[data.by][0] if arms else None)
        self._room = None
        if fit.linear:
            self._linear = LinearCompletion(data, self.evidence, self.contrasts)
            self._room = Room(self._linear, *outcome_range) if outcome_range else None
            estimator = self._linear.estimator
        else:
            estimator = Refit(Shift(data, fit), self.evidence, self.contrasts)
        facts = sample.description
        if (data.shifted != ~sample.seen).any():
            facts["Shifted outcomes"] = f"{sample.sampling.counts @ data.shifted:,.0f}"
        super().__init__(
            title="Outcomes missing not at random",
            assumption="The outcomes are missing at random, given the covariates.",
            facts=facts,
            parameters=[self._parameter(arm) for arm in range(len(data.deltas))],
            estimands=[*sample.coefficients(" in the completed data"), *self._mean_estimands()],
            rows=sample.sampling.people,
            estimator=estimator,
        )

    def _mean_estimands(self) -> list[Estimand]:
        levels = self.data.levels
        label = self.data.analysis.label
        support = self.data.analysis.response.support
        estimands = [Estimand("mean", f"the mean of {label}, observed or not", support)]
        for level in levels:
            meaning = f"the mean of {label} under {level}, over everyone's covariates"
            estimands.append(Estimand(f"mean[{level}]", meaning, support))
        for kind in self.contrasts.kinds:
            for level in levels[1:]:
                name = kind if len(levels) == 2 else f"{kind}[{level}]"
                own = f"the {'odds' if kind == 'odds_ratio' else 'mean'} of {label} under {level}"
                if kind != "difference":
                    meaning = f"{own} over that under {levels[0]}"
                    estimands.append(Estimand(name, meaning, POSITIVE, reference=1.0))
                    continue
                meaning = f"{own} minus that under {levels[0]}"
                pair = (f"mean[{level}]", f"mean[{levels[0]}]") if support == UNIT else ()
                spread = (-1.0, 1.0) if pair else REAL
                estimands.append(Estimand(name, meaning, spread, reference=0.0, compares=pair))
        return estimands

    def _parameter(self, arm: int) -> Parameter:
        data = self.data
        fit = self.fit
        name = data.deltas[arm]
        outcome = data.analysis.label + (f" under {data.levels[arm]}" if data.levels else "")
        if fit.linear:
            reach = np.nan
            meaning = (
                f"how far a missing {outcome} lies above an observed one like it (each unit of "
                f"outcome then adds {name} / {fit.sigma**2:.3g} to the log odds of nonresponse)"
            )
        else:
            beta = fit.beta if fit.separation is None else fit.separation.limit
            reach = LOG_REACH + float(np.abs(fit.sample.matrix @ beta + fit.sample.offset).max())
            reach = reach if fit.sample.response.support == UNIT else RATE_REACH
            meaning = (
                f"the log {fit.sample.response.ratio} of {outcome}, missing against observed (also "
                "what each unit of outcome adds to the log odds of nonresponse)"
            )
        low, high = self.allowed({"beta": fit.beta}).get(name, REAL)
        return Parameter(
            name,
            meaning,
            0.0,
            (float(low), float(high)),
            f"pm.Normal.dist(0, {fit.sigma / 2:.2g})",
            scale=fit.sigma,
            reach=reach,
            inert=not data.flags[arm].any(),
            log_ratio=not fit.linear,
            shared_by=() if data.levels else _groupings(data),
        )

    @cached_property
    def _projection(self) -> Array:
        """The derivative of ``theta`` in ``beta`` at the null."""
        data = self.data
        if not data.enriched:
            return np.eye(len(self.fit.beta))
        weighted = data.analysis.matrix.T * data.analysis.sampling.weights * self.variances
        basis = np.linalg.inv(triangular(data.analysis.matrix, self._information_weights))
        return basis @ (basis.T @ weighted @ data.completion.matrix)

    @cached_property
    def variances(self) -> Array:
        """The variance of each row's outcome under the completion model, less ``sigma**2``."""
        return self.fit.sample.response.curve(self.fit.index)[1]

    @property
    def _information_weights(self) -> Array:
        return self.fit.sampling.weights * self.variances

    @cached_property
    def _null_means(self) -> tuple[Array, Array]:
        return self.data.fitted_means(self._projection @ self.fit.beta)

    @cached_property
    def _gradients(self) -> Array:
        """The derivative of every estimand in ``beta`` at the null."""
        means, slopes = self._null_means
        of_means = self.contrasts.jacobian(means[None])[0] @ slopes
        return np.vstack([self._projection, of_means @ self._projection])

    @cached_property
    def dof(self) -> Array:  # pyright: ignore[reportIncompatibleVariableOverride]
        dof = self.fit.dof(self._gradients)
        if self.fit.sampling.survey is not None:
            first = len(self.data.analysis.names)
            dof[first : first + 1 + len(self.data.levels)] = max(self.fit.sampling.dof(), 1)
        return dof

    def allowed(self, values: Values) -> Limits:
        return self._room.at(values["beta"]) if self._room else {}

    def worst_case(self) -> Array | None:
        if self._outcome_range is not None:
            return self._linear.worst_case(*self._outcome_range)
        if isinstance(self.estimator, Refit) and self.fit.sample.response.support == UNIT:
            return binary_worst_case(self.estimator, self.contrasts)
        return None

    def local_covariances(self) -> tuple[Array, Array] | None:
        """Take the efficiencies from the model, and the standard errors from the sample."""
        fit = self.fit
        data = self.data
        if not fit.sampling.independent or data.enriched or fit.separation is not None:
            return None
        sample = data.analysis
        means = self._null_means[0]

        def on_means(rows: Any) -> Array:
            indices = np.array([x @ fit.beta for x in data.designs(rows)]) + sample.offset[rows]
            return (sample.response.mean(indices) - means[:, None]) / fit.sampling.people

        jacobian = np.pad(self.contrasts.jacobian(means[None])[0], [(len(fit.beta), 0), (0, 0)])
        of_covariates = jacobian @ fit.sampling.covariance(on_means) @ jacobian.T
        complete_root = np.linalg.inv(triangular(sample.matrix, self._information_weights))
        roots = [fit.sigma * self._gradients @ root for root in (complete_root, fit.unit_root)]
        complete, observed = (root @ root.T + of_covariates for root in roots)
        scale = self.usual.se[0] / np.sqrt(observed.diagonal())
        return complete * np.outer(scale, scale), observed * np.outer(scale, scale)

    def implied(self, eta: Values) -> tuple[str, dict[str, Array]] | None:
        data = self.data
        means = {}
        for arm, name in enumerate(data.deltas):
            if (own := data.flags[arm] & (self.fit.sampling.weights > 0)).any():
                # Bins of the index make the cost independent of the number of rows.
                index = self.fit.index[own]
                bins = np.digitize(index, np.histogram_bin_edges(index, 200))
                weights = self.fit.sampling.weights[own]
                people = np.bincount(bins, weights)
                centres = np.bincount(bins, weights * index)[people > 0] / people[people > 0]
                outcomes = data.analysis.response.mean(centres + eta[name][:, None])
                label = str(data.levels[arm]) if data.levels else "missing"
                means[label] = outcomes @ people[people > 0] / people.sum()
        return (f"Mean {data.analysis.label} among the missing", means) if means else None

    def remarks(self) -> list[str]:
        idle = [name for name, parameter in self.parameters.items() if parameter.inert]
        remarks = [f"{name} has no effect: it applies to no missing outcome." for name in idle]
        return remarks + model_remarks(self.data, self.fit)

    def complete(self, values: Values) -> Values:
        return declare(self, values)

    def kept_blocks(self) -> Sequence[Block]:
        return [self.evidence]

    def simulate(self, rng: np.random.Generator, values: Values, rows: int) -> tuple[Self, Array]:
        data = self.data
        sample = data.completion
        chosen = sample.choose(rng, rows)
        deltas = np.array([values[name] for name in data.deltas])
        index = sample.matrix[chosen] @ values["beta"] + sample.offset[chosen]
        sigma = np.exp(values.get("log_sigma", 0))
        y = sample.response.draw(rng, index + deltas @ data.flags[:, chosen], sigma)
        hidden = data.redrawn(chosen, np.where(sample.seen[chosen], y, np.nan))
        # The user's rows are the population, so its averages have no error.
        exact = values | {"sampling_noise": self.fitted["sampling_noise"]}
        return type(self)(hidden, self._outcome_range), self.estimator(xp.batched(exact))[0]


def _groupings(data: Dropouts) -> tuple[str, ...]:
    """Return the covariates that sort people into groups."""
    first = data.analysis.matrix[:1000]
    coded = ((first == first.min(0)) | (first == first.max(0))).all(0)
    return tuple(name for name, own in data.analysis.uses.items() if coded[own].any())
