"""From a formula and a data frame to a regression's rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError, check_choice
from bayes_sens._data.completing import Outcomes
from bayes_sens._data.formulas import Design, lacks_covariates, read_design, read_outcome
from bayes_sens._data.frames import Frame
from bayes_sens._data.survey import SurveyDesign, read_sampling
from bayes_sens._estimation.responses import RESPONSES
from bayes_sens._estimation.sample import Sample

MOST_OFFSET = 50.0  # Beyond this an offset cannot be a log.


class SampleReader:
    """Reads an outcome and how it was sampled, and then designs for the same rows.

    Attributes
    ----------
    kept : array or slice
        The frame's rows that hold people.
    """

    def __init__(
        self,
        frame: Frame,
        formula: str,
        family: str = "gaussian",
        *,
        offset: str | None = None,
        weights: str | None = None,
        cluster: str | None = None,
        design: SurveyDesign | None = None,
        errors: str = "robust",
        allow_missing: bool = False,
    ) -> None:
        check_choice("family", family, RESPONSES)
        self.frame = frame
        self._formula = formula
        self._weights = weights
        self._response = RESPONSES[family]
        self._sampling, self._counts, self.kept = read_sampling(
            frame, weights, cluster, design, errors
        )
        binary = family == "binomial"
        self._label, y = read_outcome(
            frame, formula, binary=binary, allow_missing=allow_missing, weights=self._counts
        )
        self.y = y[self.kept]
        if not self._sampling.weights @ ~np.isnan(self.y):
            raise InputError(
                f"No value of the outcome {self._label!r} is observed, so nothing can be fitted."
            )
        if family == "poisson" and (wrong := (self.y < 0) | (self.y % 1 > 0)).any():
            raise InputError(
                f"The outcome {self._label!r} must be a count, but has {self.y[wrong][0]:g}. For a "
                "rate, give the number of events, and the log of the time at risk as offset=."
            )
        self._offset = _read_offset(frame, offset, family)[self.kept]
        self._facts = {"Formula": formula} | ({} if offset is None else {"Offset": offset})

    def design(self, formula: str | None = None, **options: Any) -> Design:
        """Build the design of the formula's right side, or another's, on every row of the frame."""
        return read_design(self.frame, formula or self._formula, weights=self._counts, **options)

    @property
    def outcomes(self) -> Outcomes:
        """What is needed to put outcomes back in the frame."""
        return Outcomes(self.frame.snapshot(), self.kept, self._weights)

    def where_observed(self, formula: str, argument: str) -> tuple[Sample, bool]:
        """Return the rows with a design that is needed only where the outcome is observed.

        Also say whether the other rows have it too. If not, theirs is the observed rows' first.
        """
        lacking = lacks_covariates(self.frame, formula, argument)
        unseen = np.ones(len(self.frame), dtype=bool)
        unseen[self.kept] = np.isnan(self.y)
        if not (lacking & unseen).any():
            return self.sample(self.design(formula, argument=argument)), True
        frame = self.frame.subset(~unseen)
        design = read_design(frame, formula, weights=self._counts[~unseen], argument=argument)
        places = np.where(unseen, 0, np.cumsum(~unseen) - 1)
        return self.sample(replace(design, matrix=design.matrix[places])), False

    def sample(self, design: Design | None = None) -> Sample:
        """Return the rows, with a design."""
        design = design or self.design()
        return Sample(
            self._label,
            self.y,
            design.matrix[self.kept],
            design.names,
            self._response,
            self._sampling,
            self._offset,
            design.terms,
            design.uses,
            self._facts | self.frame.facts,
        )


def _read_offset(frame: Frame, offset: str | None, family: str) -> Array:
    if offset is None:
        return np.zeros(len(frame))
    name = frame.find(offset, "offset")
    numbers = frame.numbers(name, allow_missing=True)
    remedy = "Where the outcome is missing, give the log of the follow-up that was planned."
    frame.require(~np.isnan(numbers), name, "must be given in every row, as the offset", remedy)
    if family != "gaussian":
        remedy = f"Give its log, as in np.log(data[{name!r}])."
        frame.require(np.abs(numbers) < MOST_OFFSET, name, "must be on the log scale", remedy)
    return numbers
