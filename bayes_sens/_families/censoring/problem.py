"""Informative censoring: the hazard changes by an unknown factor when someone drops out."""

from collections.abc import Mapping, Sequence
from typing import Any

from bayes_sens._data.frames import Frame
from bayes_sens._families.censoring.baselines import choose_baseline
from bayes_sens._families.censoring.followup import read_follow_up
from bayes_sens._families.censoring.hazard import Hazard
from bayes_sens._families.censoring.model import Dropout
from bayes_sens._families.study import StudyProblem
from bayes_sens._results.table import Table


class Censoring(StudyProblem):
    """Survival when those who drop out may differ from those who stay.

    Hazards are proportional. After dropout a person's hazard is multiplied by ``exp(eta)``. The
    estimands are averages over the completed data: what was observed counts as observed, and only
    the time after censoring is modelled. They are ``survival`` at the horizon, the restricted mean
    survival time ``rmst`` and, for the exponential family, ``rate``: one over the mean lifetime.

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
        less the first gives ``survival_difference`` and ``rmst_difference``. The column joins the
        covariates if the formula leaves it out.
    family : {"weibull", "exponential", "piecewise"}
        The baseline hazard.
    cuts : sequence of float, optional
        Where a piecewise hazard steps. By default the pieces hold equal numbers of events.

    Examples
    --------
    >>> lung = bs.datasets.lung().assign(died=lambda d: d.status == 2)
    >>> problem = bs.Censoring("time ~ age + sex", lung, event="died", horizon=365)
    >>> problem.bounds({"eta": (-1, 1)})  # doctest: +SKIP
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
        family: str = "weibull",
        *,
        cuts: Sequence[float] | None = None,
    ) -> None:
        frame = Frame(data).without_empty_rows()
        people = read_follow_up(frame, formula, event, horizon, dropout, by)
        baseline = choose_baseline(family, cuts, people.time, people.event)
        hazard = Hazard(people, baseline, people.covariates[people.event].mean(0))
        super().__init__(Dropout(hazard, family == "exponential", frame.facts))

    def coefficients(self, scale: str = "hazard") -> Table:
        """Return the fitted hazard model, which ``eta`` does not affect.

        Parameters
        ----------
        scale : {"hazard", "time"}
            Log hazard ratios, or the log-time coefficients that R's ``survreg`` reports.

        Returns
        -------
        pandas.DataFrame
            ``estimate`` and ``se`` by term.
        """
        return Table(self._family._hazard.coefficients(scale))
