"""Heckman's model of an outcome that is observed only for those who are selected."""

import warnings
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from bayes_sens._api.fit import Fit
from bayes_sens._core.arrays import Array, Values
from bayes_sens._core.errors import InputError, check_choice
from bayes_sens._data.formulas import read_frame
from bayes_sens._data.samples import SampleReader
from bayes_sens._data.survey import SurveyDesign
from bayes_sens._families.heckman.checks import posterior_warning
from bayes_sens._families.heckman.likelihood import FARTHEST, Selection, draw_observed, stretched
from bayes_sens._families.heckman.model import SelectionModel
from bayes_sens._families.heckman.steps import Steps
from bayes_sens._families.heckman.two_step import TwoStep, two_step
from bayes_sens._families.study import StudyProblem
from bayes_sens._inference import arguments
from bayes_sens._inference.prior_set import Priors
from bayes_sens._numerics.intervals import wald_limits
from bayes_sens._results.table import Table


class Heckman(StudyProblem):
    """A linear regression whose outcome is observed by a probit with a correlated error.

    The sensitivity parameter ``rho`` is the correlation of the two errors: positive if those with
    high outcomes are likelier to be observed. The estimands are the coefficients and the ``mean``
    in the whole population, observed or not.

    Parameters
    ----------
    formula : str
        The outcome's regression, such as ``"log(wage) ~ educ + exper"``.
    data : pandas or polars DataFrame
        The outcome is missing for those not selected; so may be a covariate that only the formula
        uses. There is then no ``mean``.
    selection : str
        The covariates of the probit, such as ``"~ educ + age + kids"``.
    method : {"moments", "likelihood"}
        With ``"moments"``, ``rho`` shifts the observed-case regression and the data say nothing
        about it. With ``"likelihood"`` they inform it, largely through the normality of the errors.
    sd : str, optional
        The covariates of the outcome error's log SD, such as ``"~ educ"``, if that varies.
    weights, cluster, design, errors
        As in `MissingOutcome`.

    Examples
    --------
    >>> import bayes_sens as bs
    >>> problem = bs.Heckman("lwage ~ educ + exper", bs.datasets.mroz(), "~ educ + age + kidslt6")
    >>> list(problem.estimands)
    ['Intercept', 'educ', 'exper', 'mean']
    """

    _family: SelectionModel

    def __init__(
        self,
        formula: str,
        data: Any,
        selection: str,
        method: str = "moments",
        *,
        sd: str | None = None,
        weights: str | None = None,
        cluster: str | None = None,
        design: SurveyDesign | None = None,
        errors: str = "robust",
    ) -> None:
        check_choice("method", method, ("moments", "likelihood"))
        for argument, terms in {"selection": selection, "sd": sd}.items():
            if isinstance(terms, str) and terms.partition("~")[0].strip() not in {
                "",
                terms.strip(),
            }:
                raise InputError(
                    f"{argument} is {terms!r}. Give only its right side, as in '~ a + b', and set "
                    "the outcome to NaN for those who are not selected."
                )
        frame = read_frame(data, formula, selection)
        reader = SampleReader(
            frame,
            formula,
            weights=weights,
            cluster=cluster,
            design=design,
            errors=errors,
            allow_missing=True,
        )
        outcome, covers_all = reader.where_observed(formula, "formula")
        outcome.facts["Selection"] = selection
        probit = reader.sample(reader.design(selection, argument="selection"))
        spread = None
        if sd is not None:
            spread, covered = reader.where_observed(sd, "sd")
            covers_all &= covered
            outcome.facts["Log SD"] = sd
        self._outcomes = reader.outcomes
        super().__init__(SelectionModel(Steps(outcome, probit, spread, covers_all), method))

    @property
    def kappa(self) -> float:
        """The factor that turns ``rho`` into Copas and Eguchi's misspecification, ε = κρ."""
        return self._family.steps.kappa

    def two_step(self, *, level: float = 0.95) -> Table:
        """Estimate ``rho`` by adding the Mills ratio to the regression (Heckman 1979).

        Parameters
        ----------
        level : float
            The confidence level.

        Returns
        -------
        pandas.DataFrame
            ``estimate``, ``se``, ``lower`` and ``upper`` for the coefficients and ``rho``. The
            standard errors count both steps. The limits of ``rho`` invert a test, and lie
            between -1 and 1.
        """
        arguments.check_interval(level, "wald")
        fit = self._two_step
        names = [*self._family.steps.outcome.names, "rho"]
        table = _table(names, fit.estimate, fit.se, fit.limits(level))
        beyond = f"The estimate of rho is {fit.coefficient / fit.sigma:.3g} before it is cut off."
        return table.annotated({}, [beyond] if abs(fit.coefficient) > fit.sigma else [])

    def selection_test(self) -> pd.Series:
        """Test ``rho`` = 0 from the mean of the observed outcomes, not from their shape.

        Returns
        -------
        pandas.Series
            Copas and Eguchi's ``score`` (58) and ``rho`` (60), and the t ``statistic`` of the
            Mills ratio with its two-sided ``p_value``. Nothing keeps ``rho`` between -1 and 1.
        """
        fit = self._two_step
        steps = self._family.steps
        linear = steps.linear
        statistic = fit.coefficient / fit.null_se
        total = linear.weights @ (linear.residuals * steps.mills)
        return pd.Series(
            {
                "score": total / (steps.kappa * linear.sigma),
                "rho": fit.coefficient / linear.sigma,
                "statistic": statistic,
                "p_value": 2 * special.stdtr(fit.dof, -abs(statistic)),
            }
        )

    def profile(self, rho: ArrayLike | None = None) -> pd.Series:
        """Maximise the likelihood at each value of ``rho``. Needs ``method="likelihood"``.

        Parameters
        ----------
        rho : array-like, optional
            By default a grid over the whole range that includes every mode.

        Returns
        -------
        pandas.Series
            The profile log likelihood by ``rho``; with clusters or a survey design, divided
            by a design effect.
        """
        modes = self._likelihood.modes
        if rho is None:
            rho = np.union1d(np.tanh(np.linspace(-1, 1, 99) * (FARTHEST - 1e-9)), modes)
        return self.sweep({"rho": rho})["loglik"].isel(estimand=0).to_series()

    def modes(self) -> Table:
        """List every maximum of the likelihood, highest first. Needs ``method="likelihood"``.

        Returns
        -------
        pandas.DataFrame
            ``rho``, ``loglik`` and the estimands at each mode.
        """
        rho = self._likelihood.modes
        point = self._family.point({"rho": rho})
        columns = {"rho": rho, "loglik": point.loglik}
        columns |= dict(zip(self.estimands, point.estimate.T, strict=True))
        return Table(columns, index=pd.RangeIndex(len(rho), name="mode"))

    def maximum_likelihood(self, *, level: float = 0.95) -> Table:
        """Estimate everything, ``rho`` included, at the global mode. Needs ``method="likelihood"``.

        Parameters
        ----------
        level : float
            The confidence level.

        Returns
        -------
        pandas.DataFrame
            ``estimate``, ``se``, ``lower``, ``upper`` and ``loglik`` for the estimands and
            ``rho``. If the mode is at an end of the range, it has no standard errors.
        """
        arguments.check_interval(level, "wald")
        rho = self._likelihood.modes[0]
        step = 0.01
        point = self._family.point({"rho": np.tanh(stretched(rho) + np.array([0, -step, step]))})
        loglik = np.array(point.loglik)
        information = (2 * loglik[0] - loglik[1] - loglik[2]) / step**2
        spread = information**-0.5 if information > 0 else np.nan  # Of atanh(rho).
        slopes = (point.estimate[2] - point.estimate[1]) / (2 * step)
        estimate = np.append(point.estimate[0], stretched(rho))
        se = np.append(np.hypot(point.se[0], slopes * spread), spread)
        limits = np.array(wald_limits(estimate, se, level, np.min(self._family.dof)))
        estimate[-1] = rho
        se[-1] = spread * (1 - rho**2)
        limits[:, -1] = np.tanh(limits[:, -1])
        table = _table([*self.estimands, "rho"], estimate, se, limits, loglik=loglik[0])
        return table.annotated(self.estimands, self._family.outline.remarks)

    def fit(
        self,
        priors: Priors | None = None,
        draws: int = 1000,
        chains: int = 4,
        sampler: str = "auto",
        random_seed: int | np.random.Generator | None = None,
        *,
        progressbar: bool = True,
    ) -> Fit:
        """Sample the posterior, as `Problem.fit` does.

        Under ``method="likelihood"`` it warns if the shape of the errors, rather than the prior
        or the mean of the observed outcomes, has decided ``rho``.
        """
        fit = super().fit(priors, draws, chains, sampler, random_seed, progressbar=progressbar)
        if self._family.likelihood is not None:
            prior = self._prior_set(priors).draw(["rho"], np.random.default_rng(0), 2000)["rho"]
            posterior = fit.draws("rho").to_numpy()
            if np.ptp(prior) and (
                message := posterior_warning(self._family.steps, prior, posterior)
            ):
                warnings.warn(message, stacklevel=2)
        return fit

    def _imputed(self, draws: list[Values], rng: np.random.Generator) -> Iterator[Any]:
        steps = self._family.steps
        sample = steps.outcome
        if not steps.covers_all:
            raise InputError("Imputing needs every covariate of those who are not selected.")
        rows = self._outcomes.people(sample.sampling, sample.seen)
        missing = rows[~sample.seen[rows]]
        for values in draws:
            index = steps.selection.matrix @ values["psi"] if "psi" in values else steps.index
            mean = sample.matrix[missing] @ values["coef"]
            log_sigma = np.log(self._family.method.row_sigmas(values)[missing])
            # Not being selected is being selected by the opposite index and error.
            drawn = draw_observed(rng, mean, log_sigma, -index[missing], -values["rho"])
            yield self._outcomes.filled(sample, rows, drawn)

    @property
    def _likelihood(self) -> Selection:
        if self._family.steps.probit is None:
            raise InputError("No outcome is missing, so the likelihood does not depend on rho.")
        if self._family.likelihood is None:
            raise InputError(
                'This needs the full model: build the problem with method="likelihood".'
            )
        return self._family.likelihood.model

    @cached_property
    def _two_step(self) -> TwoStep:
        if (fit := two_step(self._family.steps)) is None:
            raise InputError(
                "The Mills ratio is constant or collinear with the formula's terms, so the mean "
                "says nothing about rho. It needs missing outcomes, and a selection covariate "
                "that is continuous or is not in the formula."
            )
        return fit


def _table(names: list[str], estimate: Array, se: Array, limits: Any, **more: Any) -> Table:
    columns = {"estimate": estimate, "se": se, "lower": limits[0], "upper": limits[1]}
    return Table(columns | more, index=pd.Index(names, name="estimand"))
