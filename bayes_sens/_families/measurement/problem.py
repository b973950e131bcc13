"""Measurement error in a linear, logistic or Poisson regression."""

import re
from typing import Any

import numpy as np

from bayes_sens._core.errors import InputError, check_number, listing
from bayes_sens._data.columns import token
from bayes_sens._data.formulas import outcome_columns, read_frame
from bayes_sens._data.frames import Frame
from bayes_sens._data.samples import SampleReader
from bayes_sens._data.survey import SurveyDesign
from bayes_sens._estimation.sample import Sample
from bayes_sens._families.local.problem import LocalMisspecification
from bayes_sens._families.measurement.classical import ClassicalError, LinearMisclassification
from bayes_sens._families.measurement.conditional_score import ConditionalScore
from bayes_sens._families.measurement.misclassification import (
    MisclassifiedExposure,
    MisclassifiedOutcome,
)
from bayes_sens._families.measurement.model import Mismeasured, OutcomeError
from bayes_sens._families.study import StudyProblem
from bayes_sens._numerics.rank import check_rank


class MeasurementError(StudyProblem):
    """A regression's coefficients, had one variable been measured without error.

    The variable decides the sensitivity parameters. A continuous covariate has ``reliability``,
    the share of its variance that is not error. A binary covariate, or the outcome of a logistic
    regression, has ``sensitivity`` and ``specificity``. Given a treatment, an outcome has
    ``gamma``, the slope of its error on that. The estimands are the coefficients.

    Parameters
    ----------
    formula : str
        The regression that was run, such as ``"y ~ exposure + age"``.
    data : pandas.DataFrame or polars.DataFrame
        Complete rows.
    variable : str
        The mismeasured column: the outcome, or a covariate that enters one term.
    treatment : str, optional
        The column, term or coefficient of most interest, on which error in the outcome may depend.
    family : {"gaussian", "binomial", "poisson"}
        Linear, logistic or Poisson regression.
    differential : bool
        In a logistic regression, whether misclassification differs between two groups. A
        covariate's parameters then end in ``_controls`` and ``_cases``, and the outcome's in
        ``_unexposed`` and ``_exposed``, by a binary ``treatment``.
    offset, weights, cluster, design, errors
        As in `MissingOutcome`.
    """

    _family: Mismeasured

    def __init__(
        self,
        formula: str,
        data: Any,
        variable: str,
        treatment: str | None = None,
        family: str = "gaussian",
        *,
        differential: bool = False,
        offset: str | None = None,
        weights: str | None = None,
        cluster: str | None = None,
        design: SurveyDesign | None = None,
        errors: str = "robust",
    ) -> None:
        frame = read_frame(data, formula)
        sample = SampleReader(
            frame,
            formula,
            family,
            offset=offset,
            weights=weights,
            cluster=cluster,
            design=design,
            errors=errors,
        ).sample()
        watched = None if treatment is None else sample.column_of(treatment, "treatment")
        if variable in (sample.label, *outcome_columns(frame, formula)):
            kind = _outcome_kind(sample, variable, watched, differential)
            column = watched or 0
        else:
            column = _mismeasured_column(sample, variable)
            kind = _covariate_kind(sample, frame, column, variable)
            watched = column if watched is None else watched
        if not differential:
            super().__init__(kind(sample, column, watched))
        elif family == "binomial" and kind is not ConditionalScore:
            super().__init__(kind(sample, column, watched, differential=True))
        else:
            raise InputError('differential=True needs a binary variable, and family="binomial".')

    def local(self, error_sd: float | None = None) -> LocalMisspecification:
        """Restate error in a linear model's outcome as a local misspecification.

        Parameters
        ----------
        error_sd : float
            The error's standard deviation. λ is one less its share of the residual variance.

        Returns
        -------
        LocalMisspecification
        """
        fit = self._family.fit
        if not (fit.linear and isinstance(self._family, OutcomeError)):
            return super().local()
        if error_sd is None:
            raise InputError("The efficiency λ depends on the error: give local(error_sd=...).")
        efficiency = 1 - (check_number("error_sd", error_sd, 0, fit.sigma) / fit.sigma) ** 2
        observed = self._family.null_covariance()
        return self._local(efficiency * observed, observed)


def _outcome_kind(
    sample: Sample, variable: str, treatment: int | None, differential: bool
) -> type[Mismeasured]:
    if sample.response.name == "binomial":
        coded = treatment is not None and np.isin(sample.matrix[:, treatment], (0, 1)).all()
        if differential and not coded:
            raise InputError("An outcome's differential=True needs a treatment coded as 0 and 1.")
        return MisclassifiedOutcome
    if treatment is not None:
        return OutcomeError
    if np.isin(sample.y, (0, 1)).all():
        raise InputError(
            f'The outcome {variable!r} is binary. Pass family="binomial" for its sensitivity and '
            "specificity."
        )
    raise InputError(
        f"Error in the outcome {variable!r} biases a slope only if it depends on a covariate. "
        "Name that covariate in treatment=."
    )


def _mismeasured_column(sample: Sample, variable: str) -> int:
    """Find the one column of the design that the error reaches."""
    own = sample.columns_of(variable, "variable", whole=True)
    reached = {j for columns in sample.uses.values() if set(own) & set(columns) for j in columns}
    mixed = variable in sample.uses and sum(own[0] in used for used in sample.uses.values()) > 1
    if len(reached) > 1 or mixed:
        raise InputError(
            f"variable {variable!r} reaches {listing(sample.names[j] for j in sorted(reached))}. "
            "A mismeasured covariate must be continuous or binary, and enter one term on its own."
        )
    if sample.names[0] != "Intercept":
        raise InputError("Error in a covariate needs an intercept. Put it back in the formula.")
    return own[0]


def _covariate_kind(sample: Sample, frame: Frame, column: int, variable: str) -> type[Mismeasured]:
    """Tell a continuous covariate from a binary one, whose exposed level must be clear."""
    linear = sample.response.name == "gaussian"
    values = sample.matrix[:, column]
    ends = (values.min(), values.max())
    if not ((values == ends[0]) | (values == ends[1])).all():
        return ClassicalError if linear else ConditionalScore
    clear = ends == (0, 1)
    if level := re.search(r"\[T\.(.*)\]$", sample.names[column]):
        sources = [name for name, columns in sample.uses.items() if column in columns]
        ordered = all(frame.column(name).is_categorical for name in sources)
        chosen = "base=" in sample.names[column] or "levels=" in sample.names[column]
        clear = ordered or chosen or token(level[1]) in {"yes", "y", "t", 1.0}
    if not clear:
        check_rank(sample.matrix, sample.names, sample.sampling.weights)  # The graver fault.
        raise InputError(
            f"variable {variable!r} has two values, and it matters which means exposed. "
            f"Code it as 0 and 1, or write the term as I({variable} == ...)."
        )
    return LinearMisclassification if linear else MisclassifiedExposure
