"""Random-effects meta-analysis under publication bias, confounding and misclassification."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayes_sens._core.arrays import Array, Values
from bayes_sens._core.errors import InputError, check_choice, check_size
from bayes_sens._core.thresholds import tipping_value
from bayes_sens._data.frames import Frame
from bayes_sens._families.meta import pooling as _pooling
from bayes_sens._families.meta.confounding import balanced_quantiles
from bayes_sens._families.meta.copas import CERTAIN, check_order
from bayes_sens._families.meta.model import Bias, Chain, by_kind
from bayes_sens._families.meta.studies import (
    direction,
    named_as_variance,
    read_labels,
    read_studies,
)
from bayes_sens._families.study import StudyProblem
from bayes_sens._inference import arguments
from bayes_sens._inference.prior_set import Priors, PriorSet
from bayes_sens._numerics.intervals import critical_value
from bayes_sens._results.bounds_table import bounds_table
from bayes_sens._results.table import Table, ordered_index

MOST_CORRELATIONS = 10_000


class MetaAnalysis(StudyProblem):
    """A random-effects meta-analysis, with any of three biases.

    The estimand is ``effect``; the sensitivity parameters are those of the biases. However they
    are listed, the biases act in the order in which they arise: confounding, misclassification,
    publication.

    Parameters
    ----------
    data : pandas.DataFrame or polars.DataFrame
        One row for each study.
    effect : str
        The column of estimates.
    variance, se, lower, upper : str, optional
        The column of variances, or of standard errors, or the two of confidence limits.
    spread : str, optional
        The column of variances without its keyword, if its name says so, as ``"vi"`` does.
    ratio : bool
        Whether the measure is a ratio, which is analysed as its log and shown as a ratio. With
        ``lower`` and ``upper``, all three columns hold ratios. A ``variance`` or an ``se`` belongs
        to the log ratio, so with either of them ``effect`` holds the log too.
    biases : sequence
        At most one of `bs.meta.Copas`, `bs.meta.StepSelection` and `bs.meta.WeightFunction`, with
        `bs.meta.Confounding` and `bs.meta.Misclassification` if wanted.
    tau : {"REML", "DL", "ML"}
        The estimator of the between-study variance. Under selection it is always estimated with
        the mean, by maximum likelihood.
    label : str, optional
        The column that names the studies in plots. No name may repeat.
    limits_level : float
        The confidence level of ``lower`` and ``upper``.

    Examples
    --------
    >>> import bayes_sens as bs
    >>> studies, biases = bs.datasets.hackshaw1998(), [bs.meta.Copas("positive")]
    >>> problem = bs.MetaAnalysis(studies, "yi", variance="vi", ratio=True, biases=biases)
    >>> table = problem.estimate({"p_least_precise": 0.5, "p_most_precise": 0.9})
    """

    _family: Chain

    def __init__(
        self,
        data: Any,
        effect: str,
        spread: str | None = None,
        se: str | None = None,
        lower: str | None = None,
        upper: str | None = None,
        ratio: bool = False,
        biases: Bias | Sequence[Bias] = (),
        tau: str = "REML",
        *,
        variance: str | None = None,
        label: str | None = None,
        limits_level: float = 0.95,
    ) -> None:
        check_choice("ratio", ratio, (False, True))
        frame = Frame(data).without_empty_rows()
        if spread is not None:
            if variance is not None:
                raise InputError(f"Give the variances once, not as {spread!r} and {variance!r}.")
            variance = named_as_variance(spread)
        columns = {"variance": variance, "se": se, "lower": lower, "upper": upper}
        studies = read_studies(frame, effect, columns, ratio, limits_level)
        labels = read_labels(frame, label)
        super().__init__(Chain(frame, studies, labels, by_kind(biases), tau, bool(ratio)))

    def bounds(
        self,
        ranges: Mapping[str, tuple[float, float] | float] | None = None,
        *,
        unpublished: float | None = None,
        level: float = 0.95,
        interval: str = "auto",
    ) -> Table:
        """Bound the effect, with no prior.

        Parameters
        ----------
        ranges, level, interval
            As for `Problem.bounds`.
        unpublished : float, optional
            A number of unpublished studies. It adds ``worst_case``: the Copas-Jackson bound on
            publication bias alone, under any selection that does not favour less precise studies.

        Returns
        -------
        pandas.DataFrame
            ``estimate``, ``lower`` and ``upper`` by estimand and method.
        """
        worst = None
        if unpublished is not None:
            if not isinstance(unpublished, Real) or not 0 <= float(unpublished) < np.inf:
                raise InputError(f"unpublished is {unpublished!r}; give a number, 0 or more.")
            bias = _pooling.worst_bias(self._family.pooled, unpublished) if unpublished else 0.0
            worst = self._family.pooled.estimate + np.array([[-bias], [bias]])
        return bounds_table(self._family, ranges or {}, level, interval, worst)

    def tipping_point(
        self,
        estimand: str,
        parameter: str,
        value: float | None = None,
        at: Mapping[str, float] | None = None,
        *,
        level: float = 0.95,
        interval: str = "auto",
    ) -> pd.Series:
        """Find how far a sensitivity parameter must move for the effect to reach a value.

        As `Problem.tipping_point`. ``parameter`` may also be ``"unpublished"``, for the number of
        unpublished studies at which the Copas-Jackson bound carries the estimate, and the nearer
        confidence limit, to ``value``. Round it up for a whole number of studies.
        """
        check_choice("estimand", estimand, self.estimands)
        check_choice("parameter", parameter, [*self.parameters, "unpublished"])
        value = tipping_value(self.estimands[estimand], value)
        if parameter != "unpublished":
            if parameter in self._family.informed:
                held = arguments.held_values(self.parameters, at or {}, varied=[parameter])
                check_order(held | {parameter: (0, CERTAIN)})
            return super().tipping_point(
                estimand, parameter, value, at, level=level, interval=interval
            )
        if at:
            raise InputError("The bound for unpublished studies holds no parameters: leave out at.")
        distance = abs(self._family.pooled.estimate - value)
        biases = [distance, distance - self._margin(level, interval)]
        counts = [_pooling.unpublished_for(self._family.pooled, bias) for bias in biases]
        return pd.Series(counts, index=["estimate", "interval"], name=parameter)

    def publication_chance(
        self, effect: ArrayLike, se: ArrayLike, at: Mapping[str, float] | None = None
    ) -> Array:
        """Return the fitted chance that a study with a given result is published.

        Parameters
        ----------
        effect, se : array_like
            Estimates (logs, for ratios) and their standard errors, which broadcast together.
        at : mapping, optional
            As for `estimate`.

        Returns
        -------
        numpy.ndarray
            Under steps or a weight function, it is relative to the most favoured result's.
        """
        held = arguments.held_values(self.parameters, at or {})
        check_order(held)
        try:
            effect, se = np.broadcast_arrays(np.asarray(effect, float), np.asarray(se, float))
        except (TypeError, ValueError) as error:
            raise InputError("effect and se must be numbers whose shapes broadcast.") from error
        if not (np.isfinite(effect) & np.isfinite(se) & (se > 0)).all():
            raise InputError("effect must be finite, and se finite and positive.")
        eta = {name: self.parameters[name].stand_in([value]) for name, value in held.items()}
        values = {name: v[0] for name, v in (eta | self._family.point(eta).found).items()}
        return self._family.likelihood.chance(effect.ravel(), se.ravel(), values).reshape(
            effect.shape
        )

    def heterogeneity(self) -> pd.Series:
        """Describe the spread between the published studies.

        Returns
        -------
        pandas.Series
            The variance ``tau2``, its root ``tau``, its share ``I2`` of a typical study's total
            variance, and Cochran's ``Q``.
        """
        studies = self._family.pooled.studies
        tau2 = self._family.pooled.tau2
        share = tau2 / (tau2 + _pooling.typical_variance(studies))
        q = _pooling.Pooled(studies, 0.0).q
        return pd.Series({"tau2": tau2, "tau": np.sqrt(tau2), "I2": share, "Q": q})

    def egger(self) -> pd.Series:
        """Test the funnel plot for asymmetry, by Egger's regression.

        Returns
        -------
        pandas.Series
            The ``intercept``, its ``se``, ``t``, ``dof`` and the two-sided ``p_value``.
        """
        return pd.Series(_pooling.egger_test(self._family.pooled.studies), name="egger")

    def trim_and_fill(
        self, favours: str | None = None, *, level: float = 0.95, interval: str = "auto"
    ) -> Table:
        """Pool the studies with the mirror images that trim-and-fill (L0) adds.

        Parameters
        ----------
        favours : {"positive", "negative"}, optional
            The side that is over-represented. By default it is that of the model of publication
            bias or, if that names none, the side to which Egger's regression points.
        level, interval
            The confidence level, and ``"auto"`` or ``"wald"``.

        Returns
        -------
        pandas.DataFrame
            ``estimate``, ``se``, ``lower``, ``upper`` and the number of studies ``filled``.
        """
        favours = favours or getattr(self._family.biases.get("publication bias"), "favours", None)
        sign = direction(favours) if favours else np.copysign(1, self.egger()["intercept"])
        studies = _pooling.filled(self._family.pooled.studies, float(sign), self._family.tau)
        fit = _pooling.pool(studies, self._family.tau)
        margin = self._margin(level, interval) * fit.se / self._family.pooled.se
        row = {"estimate": fit.estimate, "se": fit.se}
        row |= {"lower": fit.estimate - margin, "upper": fit.estimate + margin}
        row |= {"filled": len(studies) - len(self._family.pooled.studies)}
        return Table(row, index=pd.Index(["effect"], name="estimand")).annotated(self.estimands, [])

    def confounding_intervals(
        self, rho: ArrayLike, efficiency: float = 0.5, *, level: float = 0.95
    ) -> Table:
        """Return the three intervals of Copas and Eguchi's section 7, for confounding alone.

        ``C1`` is right if ``rho`` is the true correlation. ``C2`` is right if, besides, a test
        would have found the confounder balanced. ``C*``, the usual interval with its variance
        doubled, holds ``C2`` at every ``rho``. All use normal quantiles, as in the paper.

        Parameters
        ----------
        rho : array_like
            Correlations between the exposure and the confounder.
        efficiency : float
            The paper's λ.
        level : float
            The confidence level, which is also that of the test.

        Returns
        -------
        pandas.DataFrame
            ``estimate``, ``lower`` and ``upper`` by ``interval`` and ``rho``.
        """
        if self._family.confounded is None:
            raise InputError("These intervals need bs.meta.Confounding among the biases.")
        arguments.held_values(self.parameters, {"efficiency": efficiency})
        values = np.unique(arguments.grid_axes(self.parameters, {"rho": rho})["rho"])
        check_size("correlations", len(values), MOST_CORRELATIONS, "Use a coarser grid.")
        margin = self._margin(level, "wald")
        usual = self._family.pooled
        eta = {"rho": self.parameters["rho"].stand_in(values), "efficiency": efficiency}
        shifted = self._family.confounded.remove(usual.estimate, eta)
        if efficiency < 1:
            shifted = np.where(np.abs(values) == 1, np.copysign(np.inf, -values), shifted)
        pivots = balanced_quantiles(
            self._family.confounded.imbalance(eta["rho"]), efficiency, level
        )
        around = np.outer(np.ones(len(values)), [0, -margin, margin])
        rows = {
            "C1": shifted[:, None] + around,
            "C2": usual.estimate - usual.se * np.column_stack([shifted * np.nan, *pivots[::-1]]),
            "C*": usual.estimate + np.sqrt(2) * around,
        }
        index = ordered_index([(name, r) for name in rows for r in values], ["interval", "rho"])
        table = Table(np.vstack(list(rows.values())), index, ["estimate", "lower", "upper"])
        return table.annotated(self.estimands, [])

    def _margin(self, level: float, interval: str) -> float:
        """Return half the width of the usual confidence interval."""
        arguments.check_interval(level, interval)
        return self._family.pooled.se * critical_value(
            level, np.inf if interval == "wald" else self._family.dof
        )

    def _columns(self, eta: Values, level: float, interval: str) -> dict[str, Array]:
        check_order(eta)
        return super()._columns(eta, level, interval)

    def _prior_set(self, priors: Priors | None) -> PriorSet:
        prior_set = super()._prior_set(priors)
        supports: Values = {}
        for entry in prior_set.covering(self._family.informed):
            supports |= entry.split(np.array([entry.prior.low, entry.prior.high]))
        check_order(supports, continuous=True)
        return prior_set
