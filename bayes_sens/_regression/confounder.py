"""An unmeasured confounder in linear or logistic regression."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from bayes_sens._engine import arguments
from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Tensor, Values
from bayes_sens._engine.blocks import Solution
from bayes_sens._engine.intervals import critical_value
from bayes_sens._engine.problem import Problem
from bayes_sens._engine.terms import CORRELATION, Estimand, Parameter, Point
from bayes_sens._engine.tipping import crossings
from bayes_sens._errors import InputError, check_number, listing
from bayes_sens._input.formulas import read_frame
from bayes_sens._regression import e_values
from bayes_sens._regression.benchmarking import (
    Benchmark,
    read_multiples,
    robustness_in_sample,
    strengths,
)
from bayes_sens._regression.confounded import Evidence, row_evidence, summary_evidence
from bayes_sens._regression.latent import Attenuation
from bayes_sens._regression.usual import UsualRegression

RARE = 0.15  # Below this share of events, an odds ratio is read as a risk ratio.
LOG_RISK_RATIO_PER_SD = 0.91  # VanderWeele and Ding's conversion of a standardised effect.


class HiddenConfounder(Problem):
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
    family : {"gaussian", "binomial"}
        Linear or logistic regression. In the second, ``effect`` is the log odds ratio given the
        confounder, and ``rho_outcome`` refers to the outcome's latent continuous variable.
    weights : str, optional
        A column that counts how many people each row stands for.
    cluster : str, optional
        A column that names the independent units, for cluster-robust errors.
    """

    def __init__(
        self,
        formula: str,
        data: Any,
        treatment: str,
        family: str = "gaussian",
        *,
        weights: str | None = None,
        cluster: str | None = None,
    ) -> None:
        frame = read_frame(data, formula)
        usual = UsualRegression.read(formula, frame, family, weights, cluster)
        column = usual.column_of(treatment, "treatment")
        self._describe(row_evidence(usual, column), usual, column)
        self._facts |= frame.facts

    @classmethod
    def from_summary(cls, estimate: float, se: float, dof: float) -> Self:
        """Analyse a published least-squares coefficient.

        Parameters
        ----------
        estimate, se : float
            The coefficient and its classical standard error, not a robust or clustered one.
        dof : float
            The residual degrees of freedom: rows less coefficients.

        Returns
        -------
        HiddenConfounder
        """
        numbers = check_number("estimate", estimate), check_number("se", se, 0)
        return cls._of(summary_evidence(*numbers, check_number("dof", dof, 1)), None, 0)

    @classmethod
    def _of(cls, evidence: Evidence, usual: UsualRegression | None, column: int) -> Self:
        problem = cls.__new__(cls)
        problem._describe(evidence, usual, column)
        return problem

    def _describe(self, evidence: Evidence, usual: UsualRegression | None, column: int) -> None:
        self._evidence, self._usual, self._column = evidence, usual, column
        self._attenuation = None
        if usual and usual.binary:
            self._attenuation = Attenuation(usual.matrix @ usual.beta, usual.weights)
        binary, name = bool(self._attenuation), usual.names[column] if usual else "the treatment"
        rho = Parameter(
            "rho",
            f"the correlation of the confounder with {name}, given the covariates",
            0.0,
            CORRELATION,
            "pm.Normal.dist(0, 0.15)",
            support=CORRELATION,
            scale=0.2,
            poles=CORRELATION,
            needs=("rho_outcome",),
        )
        rho_outcome = replace(
            rho,
            name="rho_outcome",
            meaning=f"the correlation of the confounder with the {'latent ' * binary}outcome, "
            f"given {name} and the covariates",
            poles=CORRELATION if binary else (),
            needs=() if binary else ("rho",),
        )
        meaning = f"the {'log odds ratio for' if binary else 'effect of'} {name}"
        super().__init__(
            title="Hidden confounder",
            assumption="No confounder is unmeasured.",
            facts=usual.facts if usual else {"Residual degrees of freedom": f"{evidence.dof:,g}"},
            blocks=evidence.blocks,
            parameters=[rho, rho_outcome],
            estimands=[Estimand("effect", meaning, reference=0.0, ratio=binary)],
            rows=usual.count if usual else evidence.dof + 2,
            dof=evidence.interval_dof,
        )

    def _quantities(self, values: Values) -> Values:
        rho, rho_outcome = values["rho"], values["rho_outcome"]
        bias = self._spread(values) * rho_outcome * rho / xp.sqrt((1 - rho) * (1 + rho))
        coefficient = self._evidence.coefficient(values)
        if self._attenuation is None:
            return {"effect": coefficient - bias}
        latent = self._attenuation.slope(rho_outcome**2) * coefficient - bias
        return {"effect": latent / xp.sqrt((1 - rho_outcome) * (1 + rho_outcome))}

    def _spread(self, values: Values) -> Tensor:
        return xp.exp(self._evidence.log_spread(values))

    @cached_property
    def _unadjusted(self) -> tuple[float, float]:
        point = self._point(self._nulls(1))
        return float(point.estimate[0, 0]), float(point.se[0, 0])

    def _extras(self, eta: Values, solutions: list[Solution], point: Point) -> dict[str, Array]:
        if self._attenuation is not None:
            return {}
        coefficient = self._evidence.coefficient(self._fitted)
        se = np.linalg.norm(solutions[0].root[0, self._evidence.place])
        rho, rho_outcome, dof = eta["rho"], eta["rho_outcome"], self._evidence.dof
        with np.errstate(divide="ignore", invalid="ignore"):
            widening = (1 - rho_outcome**2) / (1 - rho**2) * np.divide(dof, dof - 1)
        return {
            "se_in_sample": se * np.sqrt(widening),
            "first_order": coefficient - self._spread(self._fitted) * rho * rho_outcome,
        }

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
        estimate, se = self._unadjusted
        target = (1 - check_number("q", q, 0)) * estimate

        def curves(path: Array) -> Array:
            point = self._point({"rho": np.copysign(path, estimate), "rho_outcome": path})
            return (
                np.array([point.estimate, *self._limits(point, level, interval)])[..., 0] - target
            )

        diagonal = replace(self.parameters["rho"], range=(0.0, 1.0))
        point_value, interval_value = crossings(curves, diagonal, 0.0)[:, 1] ** 2
        result = {"rv_q": point_value}
        if self._attenuation is None:
            spread, dof = float(self._spread(self._fitted)), self._evidence.dof
            critical = self._in_sample_critical(level) * se * np.sqrt(dof / (dof - 1))
            result["rv_qa"] = robustness_in_sample(q * abs(estimate) / spread, critical / spread)
            result["r2yd_x"] = estimate**2 / (estimate**2 + spread**2)
        return pd.Series(result | {"rv_qa_population": interval_value}, name="robustness_value")

    def _in_sample_critical(self, level: float) -> float:
        return float(critical_value(level, min(self._evidence.dof - 1, self._dof)))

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
        if self._usual is None:
            raise InputError("A benchmark needs the covariates' data, which a summary lacks.")
        names = list(covariate) if isinstance(covariate, list | tuple) else [covariate]
        found = {j for name in names for j in self._usual.columns_of(name, "covariate", whole=True)}
        if not (columns := sorted(found - {self._column})):
            raise InputError(f"covariate is {covariate!r}. Name one that is not the treatment.")
        name, (first, second) = " + ".join(map(str, names)), read_multiples(times, times_outcome)
        [strength] = strengths(self._usual, self._column, [columns])
        labels = []
        for k, m in zip(first, second, strict=True):
            strength.check(name, k, m)
            labels.append(f"{k:g}x {name}" if k == m else f"{k:g}x/{m:g}x {name}")
        r2 = strength.multiplied(first, second)
        eta = {"rho": np.copysign(r2[0] ** 0.5, self._unadjusted[0]), "rho_outcome": r2[1] ** 0.5}
        results = {k: v[:, 0] for k, v in self._columns(eta, level, interval).items()}
        shown = {k: v for k, v in results.items() if k not in {"loglik", "first_order"}}
        if "se_in_sample" in shown:
            margin = critical_value(level, self._dof) * shown["se_in_sample"]
            shown["lower_in_sample"] = shown["estimate"] - margin
            shown["upper_in_sample"] = shown["estimate"] + margin
        table = Benchmark(
            {"r2_treatment": r2[0], "r2_outcome": r2[1]} | eta | shown,
            index=pd.Index(labels, name="benchmark"),
        )
        return table.annotated(self._estimands, self._remarks())

    def e_value(self, *, rare: bool | None = None, level: float = 0.95) -> pd.Series:
        """Find the risk ratio that a confounder needs with both treatment and outcome.

        A linear effect of one unit of treatment is first converted to an approximate risk ratio.

        Parameters
        ----------
        rare : bool, optional
            Whether the odds ratio may be read as a risk ratio. By default it may if under 15% of
            the rows have the outcome. Set it for a case-control study.
        level : float
            The confidence level.

        Returns
        -------
        pandas.Series
            What it takes for the ``estimate`` and for the ``interval`` to reach no effect.
        """
        if (usual := self._usual) is None:
            raise InputError("A summary has no outcome scale. For a ratio, call bs.e_value.")
        logs = self.estimate(level=level)[["estimate", "lower", "upper"]].to_numpy()[0]
        if not usual.binary:
            standardised = LOG_RISK_RATIO_PER_SD * logs / usual.block.sigma
            return e_values.e_value(*np.exp(np.clip(standardised, -300, 300)))
        rare = bool(usual.weights @ usual.outcome < RARE * usual.count if rare is None else rare)
        return e_values.e_value(*np.exp(np.clip(logs, -300, 300)), measure="odds_ratio", rare=rare)

    def local(self, rho_outcome: float | None = None) -> Any:
        """Restate the problem as a local misspecification of its usual analysis.

        Parameters
        ----------
        rho_outcome : float
            The confounder's correlation with the outcome, which sets λ = 1 minus its square.

        Returns
        -------
        LocalMisspecification
        """
        from bayes_sens._local.family import LocalMisspecification

        if rho_outcome is None:
            raise InputError(
                "The efficiency λ is 1 - rho_outcome², so give local(rho_outcome=...)."
            )
        efficiency = 1 - check_number("rho_outcome", rho_outcome, -1, 1) ** 2
        estimate, observed = np.array(self._unadjusted[:1]), self._null_covariance()
        return LocalMisspecification._from_covariances(
            list(self.estimands.values()), estimate, efficiency * observed, observed, self._rows
        )

    def _remarks(self) -> list[str]:
        if (usual := self._usual) is None:
            return []
        sources = [name for name, columns in usual.uses.items() if self._column in columns]
        others = sorted({j for name in sources for j in usual.uses[name]} - {self._column})
        if not others:
            return []
        held = listing(usual.names[j] for j in others)
        return [f"effect is the coefficient of {usual.names[self._column]!r} alone, given {held}."]

    def _figure_data(self) -> xr.Dataset:
        """Return the effect over a grid of both partial R², with the bias against the finding."""
        estimate = self._unadjusted[0]
        path = np.linspace(0, 0.995**0.25, 61) ** 2
        swept = self.sweep({"rho": np.copysign(path, estimate), "rho_outcome": path})
        dims = ("r2_treatment", "r2_outcome")
        surfaces = {k: (dims, swept[k].values[..., 0]) for k in ("estimate", "lower", "upper")}
        scale = "effect" if self._attenuation is None else "log odds ratio"
        return xr.Dataset(surfaces | {"scale": scale}, dict.fromkeys(dims, path**2))

    def _simulate(self, rng: np.random.Generator, values: Values, rows: int) -> tuple[Self, Array]:
        rho, rho_outcome, usual = values["rho"], values["rho_outcome"], self._usual
        effect = float(self._quantities(values)["effect"])
        noise, own, error = rng.standard_normal((3, rows))
        if usual is None:
            names = ["Intercept", "treatment"]
            empty = (np.ones((rows, 2)), names, np.zeros(rows), "y", False, np.ones(rows))
            sample, column = UsualRegression(*empty, None, {}, {}), 1
            beta, sigma = np.zeros(2), np.exp(values["log_sigma"])
        else:
            sample, column = usual.resampled(rng, rows), self._column
            whole = len(values["beta"]) == len(usual.beta)
            beta = np.array(values["beta"] if whole else usual.beta)
            fitted = np.log(usual.residual_squares / usual.dof) / 2
            sigma = np.exp(values.get("log_sigma", fitted))
        beta[column] = self._evidence.coefficient(values)
        expected = sample.matrix @ self._slopes
        unexplained = sigma / self._spread(values) * noise
        sample.matrix[:, column] = expected + unexplained
        confounder = rho * noise + np.sqrt(1 - rho**2) * own
        pull = sigma * rho_outcome / np.sqrt(1 - rho**2) * confounder
        baseline = sample.matrix @ beta - beta[column] * unexplained
        rest = np.sqrt(1 - rho_outcome**2)
        if (flattening := self._attenuation) is None:
            outcome = baseline + effect * unexplained + pull + sigma * rest * error
        else:
            share = rho_outcome**2
            baseline = flattening.offset(share) + flattening.slope(share) * baseline
            outcome = 1.0 * (
                (baseline + pull) / rest + effect * unexplained > rng.logistic(size=rows)
            )
        sample = replace(sample, outcome=outcome)
        problem = self._of(row_evidence(sample, column), sample, column)
        if usual is None:
            problem = self.from_summary(*problem._unadjusted, rows - 2)
        return problem, np.array([effect])

    @cached_property
    def _slopes(self) -> Array:
        return self._usual.partial(self._column).slopes if self._usual else np.zeros(2)
