"""Outcomes that are missing not at random."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bayes_sens._core.arrays import Values
from bayes_sens._core.errors import InputError, check_choice, check_number
from bayes_sens._data.formulas import MOST_COEFFICIENTS, read_frame
from bayes_sens._data.samples import SampleReader
from bayes_sens._data.survey import SurveyDesign
from bayes_sens._estimation.population import most_terms
from bayes_sens._estimation.sample import Sample
from bayes_sens._families.missing_outcome.dropouts import read_dropouts
from bayes_sens._families.missing_outcome.model import PatternMixture
from bayes_sens._families.missing_outcome.nonresponse import Nonresponse
from bayes_sens._families.study import StudyProblem
from bayes_sens._inference import arguments
from bayes_sens._results.table import Table


class MissingOutcome(StudyProblem):
    """A regression whose missing outcomes may differ from the observed ones.

    A missing outcome lies ``delta`` from an observed one with the same covariates: in the
    outcome's units, in log odds or in log rates. The estimands are the coefficients on the
    completed data and its ``mean``. With ``by`` there are also ``mean[level]``, standardised to
    everyone's covariates, and their ``difference``; then ``risk_ratio`` and ``odds_ratio`` for a
    binary outcome, or ``rate_ratio`` for a count.

    Parameters
    ----------
    formula : str
        The analysis, such as ``"y ~ arm + baseline"``.
    data : pandas or polars DataFrame
        The outcome may be missing; the covariates may not.
    family : {"gaussian", "binomial", "poisson"}
        Linear, logistic or Poisson regression.
    by : mapping, optional
        A column of the formula and its levels in order, each of which gets ``delta_<level>``.
        With more than two, each later level has a ``difference[level]`` from the first, and so on.
    nonignorable : str, optional
        A true or false column: which missing outcomes are shifted. The rest are missing at random.
    completion : str, optional
        Terms that help to predict the missing outcomes but that the analysis must not adjust for,
        such as ``"~ arm * baseline + week_4"``. They join the formula's own. With a gaussian
        outcome they may have gaps, as earlier visits do.
    outcome_range : (float, float), optional
        The least and greatest possible values of a gaussian outcome. It gives worst-case bounds,
        and confines each delta so that the missing outcomes' mean stays in the range and every
        estimate within those bounds.
    offset : str, optional
        A column that is added to the linear predictor, such as the log of the time at risk.
    weights : str, optional
        A column that counts the people whom each row stands for.
    cluster : str, optional
        A column that names groups of correlated rows.
    design : SurveyDesign, optional
        Sampling weights, strata and clusters.
    errors : {"robust", "classical"}
        Sandwich standard errors, or those of the model.

    Examples
    --------
    >>> import bayes_sens as bs
    >>> arms = {"treatment": ["TAU", "BtheB"]}
    >>> problem = bs.MissingOutcome("bdi_8m ~ treatment + bdi_pre", bs.datasets.btheb(), by=arms)
    >>> round(float(problem.estimate({"delta_BtheB": 5}).loc["difference", "estimate"]), 2)
    -1.6
    """

    _family: PatternMixture

    def __init__(
        self,
        formula: str,
        data: Any,
        family: str = "gaussian",
        by: Mapping[str, Sequence[Any]] | None = None,
        nonignorable: str | None = None,
        *,
        completion: str | None = None,
        outcome_range: tuple[float, float] | None = None,
        offset: str | None = None,
        weights: str | None = None,
        cluster: str | None = None,
        design: SurveyDesign | None = None,
        errors: str = "robust",
    ) -> None:
        frame = read_frame(data, formula, *([completion] if completion else []))
        reader = SampleReader(
            frame,
            formula,
            family,
            offset=offset,
            weights=weights,
            cluster=cluster,
            design=design,
            errors=errors,
            allow_missing=True,
        )
        linear = family == "gaussian"
        if not linear and outcome_range is not None:
            raise InputError(f"outcome_range is for a gaussian outcome, not a {family} one.")
        most = MOST_COEFFICIENTS if linear else min(most_terms(len(frame)), MOST_COEFFICIENTS)
        dropouts = read_dropouts(reader, formula, by, nonignorable, completion, most)
        self._outcomes = reader.outcomes
        super().__init__(PatternMixture(dropouts, _read_range(outcome_range, dropouts.analysis)))

    def selection_model(self, at: Mapping[str, float]) -> Table:
        """Restate values of the deltas as the selection model that they imply.

        Parameters
        ----------
        at : mapping
            Values by name. A delta left out is zero.

        Returns
        -------
        pandas.DataFrame
            For each ``delta``: ``log_odds_per_unit``, what a unit of outcome adds to the log odds
            of nonresponse; ``log_odds_per_sd``, the same for one SD of the outcome given the
            covariates; and Copas and Eguchi's ``s_mar`` within that arm.
        """
        deltas = np.array(list(arguments.held_values(self.parameters, at).values()))
        # Tilting a distribution by a slope shifts its index by that slope times its dispersion.
        slopes = deltas / self._family.fit.sigma**2
        model = self._nonresponse
        columns = {
            "delta": deltas,
            "log_odds_per_unit": slopes,
            "log_odds_per_sd": slopes * model.outcome_sd,
            "s_mar": np.abs(slopes) * model.s_mar_per_slope,
        }
        return Table(columns, index=pd.Index(self._family.data.deltas, name="parameter"))

    def benchmark(self, covariate: str | None = None, times: float = 1.0) -> Table:
        """Find the delta at which the outcome predicts nonresponse as strongly as a covariate.

        Strength is the change in the log odds of nonresponse for one SD, given the other
        covariates. It has no sign, so the delta applies in either direction.

        Parameters
        ----------
        covariate : str, optional
            A column used in the formula or in ``completion``. By default, each in turn.
        times : float
            How many times as strong the outcome is.

        Returns
        -------
        pandas.DataFrame
            By covariate: the ``delta``, repeated under each arm's name for it, with the columns of
            `selection_model` over all arms. They are infinite for a covariate that predicts
            nonresponse perfectly.
        """
        uses = self._family.data.completion.uses
        times = check_number("times", times, 0)
        if covariate is not None:
            check_choice("covariate", covariate, uses)
        if not uses or not self._family.data.shifted.any():
            raise InputError("A benchmark needs a covariate in the formula and missing outcomes.")
        names = list(uses) if covariate is None else [covariate]
        model = self._nonresponse
        strengths = times * np.array([model.strength(uses[name]) for name in names])
        slopes = strengths / model.pooled_sd
        columns = dict.fromkeys(
            ["delta", *self._family.data.deltas], slopes * self._family.fit.sigma**2
        ) | {
            "log_odds_per_unit": slopes,
            "log_odds_per_sd": strengths,
            "s_mar": slopes * model.pooled_s_mar,
        }
        return Table(columns, index=pd.Index(names, name="covariate"))

    def _imputed(self, draws: list[Values], rng: np.random.Generator) -> Iterator[Any]:
        data = self._family.data
        sample = data.completion
        rows = self._outcomes.people(sample.sampling, sample.seen)
        missing = rows[~sample.seen[rows]]
        for values in draws:
            shift = np.array([values[name] for name in data.deltas]) @ data.flags[:, missing]
            matrix = (
                data.gaps.drawn(rng, missing, data.arm) if data.gaps else sample.matrix[missing]
            )
            index = matrix @ values["beta"] + sample.offset[missing] + shift
            drawn = sample.response.draw(rng, index, np.exp(values.get("log_sigma", 0)))
            yield self._outcomes.filled(sample, rows, drawn)

    @cached_property
    def _nonresponse(self) -> Nonresponse:
        return Nonresponse(self._family)


def _read_range(limits: Any, sample: Sample) -> tuple[float, float] | None:
    if limits is None:
        return None
    if np.shape(limits) != (2,):
        raise InputError(f"outcome_range is {limits!r}; give (low, high).")
    low, high = (check_number("An end of outcome_range", end) for end in limits)
    least = np.nanmin(sample.y)
    greatest = np.nanmax(sample.y)
    if least < low or greatest > high:
        raise InputError(
            f"outcome_range is {limits!r}, but {sample.label!r} runs from {least:g} to "
            f"{greatest:g}. Give (low, high) wide enough for every value."
        )
    return low, high
