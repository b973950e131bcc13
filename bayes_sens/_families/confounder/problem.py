"""An unmeasured confounder in a linear, logistic or Poisson regression."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError, check_number
from bayes_sens._data.formulas import read_frame
from bayes_sens._data.samples import SampleReader
from bayes_sens._data.survey import SurveyDesign
from bayes_sens._families.confounder import benchmarking, e_values
from bayes_sens._families.confounder.benchmarking import Benchmark
from bayes_sens._families.confounder.model import Confounded, Observed, Published
from bayes_sens._families.local.problem import LocalMisspecification
from bayes_sens._families.study import StudyProblem
from bayes_sens._inference import arguments
from bayes_sens._inference.columns import result_columns
from bayes_sens._numerics.intervals import critical_value
from bayes_sens._numerics.tipping import crossings

RARE = 0.15  # Below this share of events, an odds ratio is read as a risk ratio.
LOG_RISK_RATIO_PER_SD = 0.91  # VanderWeele and Ding's conversion of a standardised effect.


class ConfounderProblem(StudyProblem):
    """The calls on a hidden confounder, from rows or from a published coefficient."""

    _family: Confounded

    def robustness_value(
        self, q: float = 1.0, *, level: float = 0.95, interval: str = "auto"
    ) -> pd.Series:
        """Find the least partial R², with both treatment and outcome, that overturns the result.

        Parameters
        ----------
        q : float
            The share of the estimate to be explained away.
        level, interval
            The confidence level, and ``"auto"`` or ``"wald"``.

        Returns
        -------
        pandas.Series
            ``rv_q`` removes that share of the estimate, and ``rv_qa_population`` brings the
            interval to the reduced value. A linear model also has sensemakr's ``rv_qa``, which uses
            ``se_in_sample``, and ``r2yd_x``: the treatment's partial R², which is what a confounder
            that explained all of the outcome would need with the treatment to remove the effect.
        """
        arguments.check_interval(level, interval)
        model = self._family
        estimate = float(model.usual.estimate[0, 0])
        target = (1 - check_number("q", q, 0)) * estimate

        def curves(path: Array) -> Array:
            point = model.point({"rho": np.copysign(path, estimate), "rho_outcome": path})
            return (
                np.array([point.estimate, *model.limits(point, level, interval)])[..., 0] - target
            )

        diagonal = replace(self.parameters["rho"], range=(0.0, 1.0))
        point_value, interval_value = crossings(curves, diagonal, 0.0)[:, 1] ** 2
        result = {"rv_q": point_value}
        if not model.response.ratio:
            dof = model.residual_dof
            critical = critical_value(level, min(dof - 1, np.min(model.dof)))
            critical *= model.usual.se[0, 0] * np.sqrt(dof / (dof - 1)) / model.spread
            size = q * abs(estimate) / model.spread
            result["rv_qa"] = benchmarking.robustness_in_sample(size, float(critical))
            result["r2yd_x"] = estimate**2 / (estimate**2 + model.spread**2)
        return pd.Series(result | {"rv_qa_population": interval_value}, name="robustness_value")

    def benchmark(
        self,
        covariate: str | Sequence[str],
        times: float | Sequence[float] = 1,
        times_outcome: float | Sequence[float] | None = None,
        *,
        level: float = 0.95,
        interval: str = "auto",
    ) -> Benchmark:
        """Adjust for a confounder some times as strong as an observed covariate.

        Parameters
        ----------
        covariate : str or list of str
            A column, term or coefficient. A list is taken as one group.
        times : float or list of float
            How many times as much of the treatment's variance the confounder explains.
        times_outcome : float or list of float, optional
            The same for the outcome, if it differs.
        level, interval
            The confidence level, and ``"auto"`` or ``"wald"``.

        Returns
        -------
        Benchmark
            A data frame with a row for each multiple: the partial R² values, the correlations,
            signed to work against the finding, and the columns of `estimate`. Its ``to_priors()``
            and ``to_ranges()`` give arguments for `fit` and `bounds`.
        """
        model = self._family
        if not isinstance(model, Observed):
            raise InputError("A benchmark needs the covariates' data, which a summary lacks.")
        sample = model.fit.sample
        names = list(covariate) if isinstance(covariate, list | tuple) else [covariate]
        found = {j for name in names for j in sample.columns_of(name, "covariate", whole=True)}
        if not (columns := sorted(found - {model.column})):
            raise InputError(f"covariate is {covariate!r}. Name one that is not the treatment.")
        model.fit.require_finite(columns)
        name = " + ".join(map(str, names))
        first, second = benchmarking.read_multiples(times, times_outcome)
        strength = benchmarking.strength(model.fit, model.column, columns)
        labels = []
        for k, m in zip(first, second, strict=True):
            strength.check(name, k, m)
            labels.append(f"{k:g}x {name}" if k == m else f"{k:g}x/{m:g}x {name}")
        r2 = strength.multiplied(first, second)
        against = np.copysign(np.sqrt(r2[0]), model.usual.estimate[0, 0])
        eta = {"rho": against, "rho_outcome": np.sqrt(r2[1])}
        results = result_columns(model, eta, level, interval)
        shown = {k: v[:, 0] for k, v in results.items() if k not in {"loglik", "first_order"}}
        if "se_in_sample" in shown:
            margin = critical_value(level, model.dof) * shown["se_in_sample"]
            shown["lower_in_sample"] = shown["estimate"] - margin
            shown["upper_in_sample"] = shown["estimate"] + margin
        table = Benchmark(
            {"r2_treatment": r2[0], "r2_outcome": r2[1]} | eta | shown,
            index=pd.Index(labels, name="benchmark"),
        )
        return table.annotated(model.estimands, model.outline.remarks)

    def e_value(self, *, rare: bool | None = None, level: float = 0.95) -> pd.Series:
        """Find the risk ratio that a confounder needs with both treatment and outcome.

        A linear effect of one unit of treatment is first converted to an approximate risk ratio.

        Parameters
        ----------
        rare : bool, optional
            Whether the odds ratio may be read as a risk ratio. By default it may if under 15% of
            the rows have the outcome. Set it for a case-control study. The result's name says
            which was used.
        level : float
            The confidence level.

        Returns
        -------
        pandas.Series
            What it takes for the ``estimate`` and for the ``interval`` to reach no effect.
        """
        if not isinstance(self._family, Observed):
            raise InputError("A summary has no outcome scale. For a ratio, call bs.e_value.")
        fit = self._family.fit
        logs = self.estimate(level=level)[["estimate", "lower", "upper"]].to_numpy()[0]
        logs = LOG_RISK_RATIO_PER_SD * logs / fit.sigma if fit.linear else logs
        ratios = np.exp(logs.clip(-300, 300))
        if fit.sample.response.name != "binomial":
            return e_values.e_value(*ratios)
        if rare is not None:
            return e_values.e_value(*ratios, measure="odds_ratio", rare=rare)
        share = float(fit.sampling.shares @ fit.sample.y)
        result = e_values.e_value(*ratios, measure="odds_ratio", rare=share < RARE)
        because = f", since {share:.0%} of the rows have it; set rare= in a case-control study)"
        return result.rename(str(result.name).removesuffix(")") + because)

    def local(self, rho_outcome: float | None = None) -> LocalMisspecification:
        """Restate the problem as a local misspecification of its usual analysis.

        Parameters
        ----------
        rho_outcome : float
            The confounder's correlation with the outcome, which sets λ = 1 minus its square.

        Returns
        -------
        LocalMisspecification
        """
        if rho_outcome is None:
            raise InputError(
                "The efficiency λ is 1 - rho_outcome², so give local(rho_outcome=...)."
            )
        efficiency = 1 - check_number("rho_outcome", rho_outcome, -1, 1) ** 2
        observed = self._family.null_covariance()
        return self._local(efficiency * observed, observed)


class HiddenConfounder(ConfounderProblem):
    """A treatment's coefficient, had an unmeasured confounder been in the regression.

    The sensitivity parameters are ``rho``, the correlation of the confounder with the treatment
    given the covariates, and ``rho_outcome``, its correlation with the outcome given the treatment
    and the covariates. The estimand is ``effect``.

    Parameters
    ----------
    formula : str
        The regression that was run, such as ``"y ~ treated + age + site"``.
    data : pandas.DataFrame or polars.DataFrame
        Complete rows.
    treatment : str
        The column, term or coefficient whose effect is wanted.
    family : {"gaussian", "binomial", "poisson"}
        Linear, logistic or Poisson regression. In the last two, ``effect`` is a log ratio given the
        confounder, and ``rho_outcome`` refers to the outcome's latent continuous variable.
    offset, weights, cluster, design, errors
        As in `MissingOutcome`. With ``errors="classical"`` the results are sensemakr's.
    """

    def __init__(
        self,
        formula: str,
        data: Any,
        treatment: str,
        family: str = "gaussian",
        *,
        offset: str | None = None,
        weights: str | None = None,
        cluster: str | None = None,
        design: SurveyDesign | None = None,
        errors: str = "robust",
    ) -> None:
        sample = SampleReader(
            read_frame(data, formula),
            formula,
            family,
            offset=offset,
            weights=weights,
            cluster=cluster,
            design=design,
            errors=errors,
        ).sample()
        super().__init__(Observed(sample, sample.column_of(treatment, "treatment")))

    @staticmethod
    def from_summary(estimate: float, se: float, dof: float) -> ConfounderProblem:
        """Analyse a published least-squares coefficient.

        Parameters
        ----------
        estimate, se : float
            The coefficient and its classical standard error, not a robust or clustered one.
        dof : float
            The residual degrees of freedom: rows less coefficients.

        Returns
        -------
        Problem
            With the same calls, except those that need the rows.
        """
        numbers = check_number("estimate", estimate), check_number("se", se, 0)
        return ConfounderProblem(Published(*numbers, check_number("dof", dof, 1)))
