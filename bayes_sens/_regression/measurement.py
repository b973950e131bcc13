"""Measurement error in linear and logistic regression."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Tensor, Values
from bayes_sens._engine.blocks import Solution
from bayes_sens._engine.bounds import Region
from bayes_sens._engine.edges import EdgedProblem
from bayes_sens._engine.intervals import proportional_limits
from bayes_sens._engine.search import Spans
from bayes_sens._engine.terms import Estimand, Point
from bayes_sens._errors import InputError, check_number, listing
from bayes_sens._input.columns import token
from bayes_sens._input.formulas import read_frame
from bayes_sens._input.frames import Frame
from bayes_sens._regression.conditional_score import LogisticClassicalError
from bayes_sens._regression.error_models import (
    ClassicalError,
    Limits,
    LinearMisclassification,
    OutcomeError,
)
from bayes_sens._regression.misclassification import LogisticMisclassification
from bayes_sens._regression.usual import UsualRegression


class MeasurementError(EdgedProblem):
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
        outcome, dof = usual.block, getattr(usual.block, "dof", np.inf)
        if usual.clusters is not None:
            each = np.eye(len(usual.names))
            outcome = outcome.clustered(usual.clusters, each[[watched]])
            dof = outcome.leverage.dof(each)
        self._may_not_exist = isinstance(error, LogisticMisclassification)
        self._diverges = usual.binary and not isinstance(error, OutcomeError)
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
                    name,
                    f"the {what} {name}",
                    reference=0.0,
                    term=j,
                    headline=j == watched,
                    ratio=usual.binary,
                )
                for j, name in enumerate(usual.names)
            ],
            rows=usual.count,
            dof=dof,
            cost=error.cost,
        )

    def _quantities(self, values: Values) -> Values:
        return {"coef": self._error.coefficients(values)}

    def _allowed(self, values: Values) -> Limits:
        return self._error.allowed(values)

    def _inside(self, values: Values) -> Tensor:
        return self._error.feasible(values)

    def _implied(self, eta: Values) -> tuple[str, dict[str, Array]] | None:
        return self._error.implied(self._fitted | eta)

    def _slopes(self, eta: Values, solutions: list[Solution]) -> tuple[Array, Array]:
        if not isinstance(self._error, LogisticMisclassification):
            return super()._slopes(eta, solutions)
        error, errors = self._error, self._count_errors
        pieces = xp.chunks(len(next(iter(eta.values()))), self._cost, 3e5)
        parts = [error.linearise(self._estimates | xp.take(eta, p), errors) for p in pieces]
        estimate, root = (np.concatenate(part) for part in zip(*parts, strict=True))
        return estimate, root

    @cached_property
    def _count_errors(self) -> Array:
        stepped = self._perturbed([block.solve({}) for block in self._blocks])
        return self._error.count_errors({name: v[0, 1:] for name, v in stepped.items()})

    def _limits(self, point: Point, level: Any, interval: str) -> tuple[Array, Array]:
        limits = super()._limits(point, level, interval)
        if interval == "wald" or not self._error.keeps_sign:
            return limits
        at, usual = (..., self._error.column), self._usual_point
        z = abs(usual.estimate[at] / usual.se[at])
        own = proportional_limits(point.estimate[at], point.se[at], z, [x[at] for x in limits])
        limits[0][at], limits[1][at] = own
        lower, upper = self._on_usual_side(np.array(limits), level)
        return lower, upper

    def _on_usual_side(self, limits: Array, level: Any) -> Array:
        """Keep the variable's limits from crossing zero if the usual ones exclude it."""
        own = np.arange(len(self.estimands)) == self._error.column
        lower, upper = (x[0] for x in super()._limits(self._usual_point, level, "auto"))
        least, greatest = np.where(own & [lower > 0, upper < 0], 0, [[-np.inf], [np.inf]])
        return limits.clip(least, greatest)

    def _region(self, stated: Spans, level: float, interval: str) -> Region:
        region = super()._region(stated, level, interval)
        if interval == "wald" or not self._error.keeps_sign:
            return region
        both = (region.uncertainty, region.pointwise)
        union, point = (self._on_usual_side(limits, level) for limits in both)
        return replace(region, uncertainty=union, pointwise=point)

    @cached_property
    def _usual_point(self) -> Point:
        return self._point(self._nulls(1))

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
        return LogisticClassicalError if usual.binary else ClassicalError
    clear = ends == (0, 1)
    if level := re.search(r"\[T\.(.*)\]$", usual.names[column]):
        sources = [name for name, columns in usual.uses.items() if column in columns]
        ordered = all(frame.column(name).is_categorical for name in sources)
        chosen = "base=" in usual.names[column] or "levels=" in usual.names[column]
        clear = ordered or chosen or token(level[1]) in {"yes", "y", "t", 1.0}
    if not clear:
        raise InputError(
            f"variable {variable!r} has two values, and it matters which means exposed. "
            f"Code it as 0 and 1, or write the term as I({variable} == ...)."
        )
    return LogisticMisclassification if usual.binary else LinearMisclassification
