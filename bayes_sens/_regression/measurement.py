"""Measurement error in linear and logistic regression."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Tensor, Values
from bayes_sens._engine.blocks import Solution
from bayes_sens._engine.bounds import Region
from bayes_sens._engine.family import STEP
from bayes_sens._engine.problem import Problem
from bayes_sens._engine.search import Spans
from bayes_sens._engine.terms import Estimand
from bayes_sens._errors import InputError, check_number, listing
from bayes_sens._input.columns import token
from bayes_sens._input.formulas import read_frame
from bayes_sens._input.frames import Frame
from bayes_sens._regression.error_models import (
    ClassicalError,
    Limits,
    LinearMisclassification,
    OutcomeError,
)
from bayes_sens._regression.misclassification import LogisticMisclassification
from bayes_sens._regression.usual import UsualRegression

NEAR_EDGE = 0.01  # As a share of the distance from the null.


class MeasurementError(Problem):
    """A regression's coefficients, had one variable been measured without error.

    The variable decides the sensitivity parameters. The outcome has ``gamma``, the slope of its
    error on the treatment. A continuous covariate has ``reliability``, the share of its variance
    that is not error. A binary covariate has ``sensitivity`` and ``specificity``. The estimands
    are the coefficients.

    Parameters
    ----------
    formula : str
        The regression that was run, such as ``"y ~ exposure + age"``.
    data : pandas.DataFrame or polars.DataFrame
        Complete rows.
    variable : str
        The mismeasured column: the outcome, or a covariate that enters one term.
    treatment : str, optional
        For error in the outcome, the column, term or coefficient on which the error depends.
    family : {"gaussian", "binomial"}
        Linear or logistic regression.
    differential : bool
        Whether a binary covariate's error differs by a binary outcome. The parameters' names then
        end in ``_controls`` and ``_cases``.
    weights : str, optional
        A column that counts how many people each row stands for.
    cluster : str, optional
        A column that names the independent units, for cluster-robust errors.
    """

    def __init__(
        self,
        formula: str,
        data: Any,
        variable: str,
        treatment: str | None = None,
        family: str = "gaussian",
        *,
        differential: bool = False,
        weights: str | None = None,
        cluster: str | None = None,
    ) -> None:
        frame = read_frame(data, formula)
        usual = UsualRegression.read(formula, frame, family, weights, cluster)
        if variable in usual.outcome_labels:
            if treatment is None:
                raise InputError(
                    f"Error in the outcome {variable!r} biases a slope only if it depends on a "
                    "covariate. Name that covariate in treatment=."
                )
            kind, column = OutcomeError, usual.column_of(treatment, "treatment")
        else:
            column = _mismeasured_column(usual, variable)
            kind = _covariate_kind(usual, frame, column, variable)
        if kind is LogisticMisclassification:
            kind = partial(kind, differential=differential)
        elif differential:
            raise InputError(
                'differential=True needs a binary covariate as variable, and family="binomial".'
            )
        watched = column if treatment is None else usual.column_of(treatment, "treatment")
        self._describe(usual, kind, column, watched)
        self._facts |= frame.facts

    def _describe(self, usual: UsualRegression, kind: Any, column: int, watched: int) -> None:
        self._usual, self._kind, self._watched = usual, kind, watched
        self._error = error = kind(usual, column)
        outcome = usual.block if usual.clusters is None else usual.block.clustered(usual.clusters)
        self._may_not_exist = isinstance(error, LogisticMisclassification)
        blocks = (outcome, *error.blocks)
        centre = {k: v for b in blocks for k, v in b.unpack(b.solve({}).centre[0]).items()}
        limits = {k: (float(low), float(high)) for k, (low, high) in error.allowed(centre).items()}
        what = "log odds ratio for" if usual.binary else "coefficient of"
        super().__init__(
            title="Measurement error",
            assumption=error.assumption,
            facts=usual.facts,
            blocks=blocks,
            parameters=[replace(p, range=limits.get(p.name, p.range)) for p in error.parameters()],
            estimands=[
                Estimand(name, "the intercept", term=j)
                if name == "Intercept"
                else Estimand(
                    name, f"the {what} {name}", reference=0.0, term=j, headline=j == watched
                )
                for j, name in enumerate(usual.names)
            ],
            rows=usual.count,
            dof=getattr(outcome, "dof", np.inf),
            cost=error.cost,
        )

    def _quantities(self, values: Values) -> Values:
        return {"coef": self._error.coefficients(values)}

    def _allowed(self, values: Values) -> Limits:
        return self._error.allowed(values)

    def _feasible(self, values: Values) -> Tensor:
        return self._error.feasible(values) if len(self.parameters) > 1 else True

    def _exists(self, values: Values) -> Array:
        """Say whether any error-free data fit these values, allowing for rounding at a limit."""
        if self._may_not_exist:
            return ~np.isnan(self._estimand_values(values)[..., 0])
        with np.errstate(all="ignore"):
            return np.broadcast_to(self._error.feasible(values), self._batch_shape(values))

    def _implied(self, eta: Values) -> tuple[str, dict[str, Array]] | None:
        return self._error.implied(self._fitted | eta)

    @property
    def _estimates(self) -> Values:
        return xp.batched(self._fitted)

    def _towards_null(self, eta: Values, share: Any) -> Values:
        nulls = {name: p.null for name, p in self.parameters.items()}
        return {name: nulls[name] + share * (v - nulls[name]) for name, v in eta.items()}

    def _confined(self, values: Values, eta: Values) -> Values:
        """Also draw back, along the line to the null, what is ruled out only jointly."""
        eta = super()._confined(values, eta)
        if len(eta) == 1:
            return eta
        share = 1.0 * self._exists(values | eta)
        for halving in range(1, 1 if self._usual.binary else 13):
            trial = np.minimum(share + 0.5**halving, 1)
            share = np.where(self._exists(values | self._towards_null(eta, trial)), trial, share)
        return self._towards_null(eta, share)

    def _linearise(self, eta: Values, solutions: list[Solution]) -> tuple[Array, Array]:
        if isinstance(self._error, LogisticMisclassification):
            errors = {name: v[0, 1:] for name, v in self._perturbed(solutions).items()}
            pieces = xp.chunks(len(next(iter(eta.values()))), self._cost * len(self.estimands))
            with np.errstate(all="ignore"):
                parts = [
                    self._error.linearise(self._estimates, xp.take(eta, piece), errors)
                    for piece in pieces
                ]
            estimate, change = (np.concatenate(part) for part in zip(*parts, strict=True))
            root = np.subtract(*np.split(change, 2, axis=-1)) / (2 * STEP)
        else:
            with np.errstate(invalid="ignore"):
                estimate, root = super()._linearise(eta, solutions)
            estimate[~self._exists(self._estimates | eta)] = np.nan
        # Beside a pole, a step of the differences can cross it.
        root = np.where(np.isnan(root), np.inf, root)
        return estimate, np.where(np.isnan(estimate)[..., None], np.nan, root)

    def _region(self, stated: Spans, level: float, interval: str) -> Region:
        """Open the ends that lie where a logistic regression's estimates cease to exist."""
        region = super()._region(stated, level, interval)
        if np.isnan(region.ignorance).all():
            raise InputError(f"The data rule out every combination in the ranges {stated}.")
        box = region.box
        if not (self._usual.binary and box.free and self._allowed(self._fitted)):
            return region
        eta, count = box.at(region.extremes.reshape(-1, len(box.free))), len(self.estimands)
        beyond, within = (
            {k: np.clip(v, *box.spans[k]) for k, v in self._towards_null(eta, share).items()}
            for share in (1 + NEAR_EDGE, 1 - NEAR_EDGE)
        )
        at_edge = ~self._exists(self._estimates | beyond).reshape(2, count)
        if not at_edge.any():
            return region
        inner = self._point(within).estimate.reshape(2, count, count).diagonal(axis1=1, axis2=2)
        moving = ~(np.abs(region.ignorance - inner) <= 1e-3 * self._point(self._nulls(1)).se)
        endless = np.repeat([[-np.inf], [np.inf]], count, axis=1)
        return replace(
            region,
            ignorance=np.where(at_edge & moving, endless, region.ignorance),
            pointwise=np.where(at_edge & moving, endless, region.pointwise),
            uncertainty=endless,
            notes=(*region.notes, "The ranges reach values at which no finite estimate exists."),
        )

    def _opened(self, values: Values, ends: Array) -> Array:
        """Let each draw of a logistic regression run to infinity in the way that it starts."""
        if not (self._usual.binary and self._allowed(self._fitted)):
            return ends
        nulls, beta = self._nulls(1), values["beta"]
        rounding = 1e-7 * beta.std(0)
        for name, (low, _) in self._allowed(values).items():
            change = self._estimand_values(values | nulls | {name: 1 - 0.2 * (1 - low)}) - beta
            ends[0][~(change >= -rounding)], ends[1][~(change <= rounding)] = -np.inf, np.inf
        return ends

    def local(self, error_sd: float | None = None) -> Any:
        """Restate error in a linear model's outcome as a local misspecification.

        Parameters
        ----------
        error_sd : float
            The error's standard deviation. λ is one less its share of the residual variance.

        Returns
        -------
        LocalMisspecification
        """
        from bayes_sens._local.family import LocalMisspecification

        if self._usual.binary or not isinstance(self._error, OutcomeError):
            return super().local()
        if error_sd is None:
            raise InputError("The efficiency λ depends on the error: give local(error_sd=...).")
        sigma, observed = self._usual.block.sigma, self._null_covariance()
        efficiency = 1 - (check_number("error_sd", error_sd, 0, sigma) / sigma) ** 2
        estimands, estimate = list(self.estimands.values()), self._usual.beta
        return LocalMisspecification._from_covariances(
            estimands, estimate, efficiency * observed, observed, self._rows
        )

    def _simulate(self, rng: np.random.Generator, values: Values, rows: int) -> tuple[Self, Array]:
        values = {name: np.asarray(v) for name, v in values.items()}
        with np.errstate(all="ignore"):
            if not self._exists(xp.batched(values))[0]:
                raise InputError("No error-free data fit these values, so none can be simulated.")
            sample, truth = (
                self._error.simulate(rng, values, rows),
                self._error.coefficients(values),
            )
        problem = type(self).__new__(type(self))
        problem._describe(sample, self._kind, self._error.column, self._watched)
        return problem, truth


def _mismeasured_column(usual: UsualRegression, variable: str) -> int:
    """Find the one column of the design that the error reaches."""
    own = usual.columns_of(variable, "variable", whole=True)
    reached = {j for columns in usual.uses.values() if set(own) & set(columns) for j in columns}
    mixed = variable in usual.uses and sum(own[0] in used for used in usual.uses.values()) > 1
    if len(reached) > 1 or mixed:
        raise InputError(
            f"variable {variable!r} reaches {listing(usual.names[j] for j in sorted(reached))}. "
            "A mismeasured covariate must be continuous or binary, and enter one term on its own."
        )
    if usual.names[0] != "Intercept":
        raise InputError("Error in a covariate needs an intercept. Put it back in the formula.")
    return own[0]


def _covariate_kind(usual: UsualRegression, frame: Frame, column: int, variable: str) -> Any:
    """Tell a continuous covariate from a binary one, whose exposed level must be clear."""
    values = usual.matrix[usual.weights > 0, column]
    ends = (values.min(), values.max())
    if not np.isin(values, ends).all():
        return ClassicalError
    clear = ends == (0, 1)
    if usual.names[column].startswith(f"{variable}[T."):
        ordered = isinstance(frame.series(variable).dtype, pd.CategoricalDtype)
        clear = ordered or token(frame.categories(variable)[1][-1]) in {"yes", "y", "t", 1.0}
    if not clear:
        raise InputError(
            f"variable {variable!r} has two values, and it matters which means exposed. "
            f"Code it as 0 and 1, or write the term as I({variable} == ...)."
        )
    return LogisticMisclassification if usual.binary else LinearMisclassification
