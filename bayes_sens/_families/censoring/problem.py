"""Informative censoring: the hazard changes by an unknown factor when someone drops out."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bayes_sens._core.arrays import Values
from bayes_sens._core.errors import InputError, check_choice
from bayes_sens._data.completing import Outcomes
from bayes_sens._data.frames import Frame
from bayes_sens._data.survey import SurveyDesign, read_sampling
from bayes_sens._families.censoring.cox import Cox
from bayes_sens._families.censoring.imputation import imputed
from bayes_sens._families.censoring.model import Dropout
from bayes_sens._families.censoring.parametric import Parametric
from bayes_sens._families.censoring.reading import read_follow_up
from bayes_sens._families.study import StudyProblem
from bayes_sens._results.table import Table


class Censoring(StudyProblem):
    """Survival when those who drop out may differ from those who stay.

    After dropout a person's hazard is multiplied by ``exp(eta)``, and they are followed to the
    horizon. The estimands are ``survival`` there, the restricted mean survival time ``rmst`` and,
    with ``by``, the ``hazard_ratio``. At ``eta = 0`` that is Cox's estimate; without covariates
    the others are Kaplan and Meier's.

    Parameters
    ----------
    formula : str
        The follow-up time and the covariates, as in ``"time ~ age + sex"``.
    data : pandas.DataFrame or polars.DataFrame
        One row for each person.
    event : str
        A boolean or 0/1 column: whether follow-up ended with the event.
    horizon : float
        The time at which survival is wanted, no later than the longest follow-up.
    dropout : str, optional
        A boolean or 0/1 column: whether it ended by dropout. Other censoring stays ignorable. By
        default everyone censored before the horizon is a dropout.
    by : mapping, optional
        ``{column: levels}``. Each level gets its own ``eta_<level>`` and estimands, and the second
        is compared with the first in ``survival_difference``, ``rmst_difference`` and
        ``hazard_ratio``. With more levels, each later one has a ``hazard_ratio[level]``, and so on.
        The column joins the covariates if the formula leaves it out.
    family : {"cox", "weibull", "exponential", "piecewise"}
        The baseline hazard, which by default has no set shape. The exponential adds the estimand
        ``rate``: one over the mean lifetime.
    cuts : sequence of float, optional
        Where a piecewise hazard steps. By default the pieces hold equal numbers of events.
    strata : str, optional
        A column whose levels each have their own baseline hazard.
    entry : str, optional
        The time at which each person came under follow-up, on the same clock.
    competing : str, optional
        A boolean or 0/1 column: whether follow-up ended with an event that rules out the one of
        interest. It adds the estimand ``cumulative_incidence``.
    weights : str, optional
        A column that counts the people whom each row stands for.
    cluster : str, optional
        A column that names groups of correlated rows.
    design : SurveyDesign, optional
        Sampling weights, strata and clusters.
    errors : {"robust", "classical"}
        The infinitesimal jackknife, or the errors of the hazard model.

    Examples
    --------
    >>> import bayes_sens as bs
    >>> lung = bs.datasets.lung().assign(died=lambda d: d.status == 2)
    >>> problem = bs.Censoring("time ~ age + sex", lung, "died", 730, by={"sex": [1, 2]})
    >>> round(float(problem.estimate({"eta_2": 1}).loc["hazard_ratio", "estimate"]), 2)
    0.77
    """

    _family: Dropout

    def __init__(
        self,
        formula: str,
        data: Any,
        event: str,
        horizon: float,
        dropout: str | None = None,
        by: Mapping[str, Sequence[Any]] | None = None,
        family: str = "cox",
        *,
        cuts: Sequence[float] | None = None,
        strata: str | None = None,
        entry: str | None = None,
        competing: str | None = None,
        weights: str | None = None,
        cluster: str | None = None,
        design: SurveyDesign | None = None,
        errors: str = "robust",
    ) -> None:
        check_choice("family", family, ("cox", "exponential", "weibull", "piecewise"))
        if cuts is not None and family != "piecewise":
            raise InputError(f'cuts applies to family="piecewise", not to {family!r}.')
        columns = {"strata": strata, "entry": entry, "competing": competing}
        named = {argument: name for argument, name in columns.items() if name is not None}
        if named and family != "cox":
            raise InputError(f'{next(iter(named))} needs the default, family="cox".')
        frame = Frame(data).without_empty_rows()
        sampling, counts, _ = read_sampling(frame, weights, cluster, design, errors)
        notes = {f"{k.capitalize()} column": str(v) for k, v in named.items()} | frame.facts
        frame = frame if counts.all() else frame.subset(counts > 0)
        people, uses = read_follow_up(
            frame, formula, horizon, by, sampling, event=event, dropout=dropout, **columns
        )
        if not people.event.any():
            raise InputError(
                f"There are no events: {event!r} is never 1, so no hazard can be fitted."
            )
        model = Cox(people) if family == "cox" else Parametric(people, family, cuts)
        self._source = (
            Outcomes(frame.snapshot(), slice(None), weights),
            (event, competing, dropout),
        )
        super().__init__(Dropout(model, notes, uses))

    def coefficients(self, scale: str = "hazard") -> Table:
        """Return the hazard model of the data as observed, which ``eta`` does not affect.

        Parameters
        ----------
        scale : {"hazard", "time"}
            Log hazard ratios or, for a Weibull or exponential, the log-time coefficients that R's
            ``survreg`` reports.

        Returns
        -------
        pandas.DataFrame
            ``estimate`` and ``se`` by term.
        """
        check_choice("scale", scale, ("hazard", "time"))
        return Table(self._family.model.coefficients(scale))

    def _imputed(self, draws: list[Values], rng: np.random.Generator) -> Iterator[Any]:
        return imputed(self._family, *self._source, draws, rng)
