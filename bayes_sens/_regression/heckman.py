"""Heckman's model of an outcome that is observed only for those who are selected."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike
from scipy import special

from bayes_sens._engine import arguments
from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Values
from bayes_sens._engine.blocks import Solution
from bayes_sens._engine.intervals import wald_limits
from bayes_sens._engine.prior_set import Priors
from bayes_sens._engine.problem import Problem
from bayes_sens._engine.terms import CORRELATION, Estimand, Parameter, Point
from bayes_sens._errors import InputError, check_choice
from bayes_sens._input.formulas import read_design, read_frame
from bayes_sens._input.grouping import read_weights
from bayes_sens._input.rank import triangular
from bayes_sens._regression.heckman_likelihood import FARTHEST, MOST_RHO, Likelihood, stretched
from bayes_sens._regression.heckman_moments import Moments
from bayes_sens._regression.heckman_shape import likelihood_remarks, posterior_warning
from bayes_sens._regression.heckman_steps import Steps, TwoStep
from bayes_sens._regression.outcomes import read_outcomes
from bayes_sens._results.fit import Fit
from bayes_sens._results.table import Table


class Heckman(Problem):
    """A linear regression whose outcome is observed by a probit with a correlated error.

    The sensitivity parameter ``rho`` is the correlation of the two errors: positive if those with
    high outcomes are likelier to be observed. The estimands are the coefficients and the ``mean``
    in the whole population, observed or not.

    Parameters
    ----------
    formula : str
        The outcome's regression, such as ``"log(wage) ~ educ + exper"``.
    data : pandas or polars DataFrame
        The outcome is missing for those not selected; the covariates are never missing.
    selection : str
        The covariates of the probit, such as ``"~ educ + age + kids"``.
    method : {"moments", "likelihood"}
        With ``"moments"``, ``rho`` shifts the observed-case regression and the data say nothing
        about it. With ``"likelihood"`` they inform it, largely through the normality of the errors.
    weights : str, optional
        A column that counts the people whom each row stands for.
    cluster : str, optional
        A column that names groups of correlated rows.

    Examples
    --------
    >>> import bayes_sens as bs
    >>> problem = bs.Heckman("lwage ~ educ + exper", bs.datasets.mroz(), "~ educ + age + kidslt6")
    >>> list(problem.estimands)
    ['Intercept', 'educ', 'exper', 'mean']
    """

    def __init__(
        self,
        formula: str,
        data: Any,
        selection: str,
        method: str = "moments",
        *,
        weights: str | None = None,
        cluster: str | None = None,
    ) -> None:
        check_choice("method", method, ("moments", "likelihood"))
        if (
            isinstance(selection, str)
            and "~" in selection
            and not selection.lstrip().startswith("~")
        ):
            raise InputError(
                f"selection is {selection!r}. Give only its right side, as in '~ a + b', and set "
                "the outcome to NaN for those who are not selected."
            )
        frame = read_frame(data, formula, selection)
        rows, _, kept = read_outcomes(frame, formula, weights, cluster)
        design = read_design(
            frame, selection, weights=read_weights(frame, weights), argument="selection"
        )
        self._build(Steps(rows, design.matrix[kept], design.names), selection, method)
        self._facts |= frame.facts

    def _build(self, steps: Steps, selection: str, method: str) -> None:
        self._steps, self._selection, self._method = steps, selection, method
        rows, allowed = steps.rows, CORRELATION
        self._estimator: Moments | Likelihood
        if method == "likelihood" and steps.probit is not None:
            self._estimator = Likelihood(steps, steps.probit)
            allowed = (-MOST_RHO, MOST_RHO)
        else:
            self._estimator = Moments(steps)
        meaning = (
            f"the correlation of the errors of {rows.label} and of selection (positive if high "
            "outcomes are likelier to be observed)"
        )
        super().__init__(
            title="Heckman selection model",
            assumption="Selection is unrelated to the outcome, given the covariates.",
            facts=rows.facts | {"Selection": selection, "Method": method},
            blocks=self._estimator.blocks,
            parameters=[
                Parameter(
                    "rho",
                    meaning,
                    0.0,
                    allowed,
                    "pm.Normal.dist(0, 0.2)",
                    CORRELATION,
                    inert=steps.probit is None,
                )
            ],
            estimands=[
                *rows.coefficients("the coefficient of {} in the whole population"),
                Estimand("mean", f"the mean of {rows.label}, observed or not"),
            ],
            rows=rows.total,
            dof=self._estimator.dof,
        )

    @property
    def kappa(self) -> float:
        """The factor that turns ``rho`` into Copas and Eguchi's misspecification, ε = κρ."""
        return self._steps.kappa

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
            standard errors count both steps. Nothing keeps this ``rho`` between -1 and 1.
        """
        arguments.check_interval(level, "wald")
        fit, names = self._two_step, [*self._steps.rows.names, "rho"]
        return _table(
            names, fit.estimate, fit.se, wald_limits(fit.estimate, fit.se, level, fit.dof)
        )

    def selection_test(self) -> pd.Series:
        """Test ``rho`` = 0 from the mean of the observed outcomes, not from their shape.

        Returns
        -------
        pandas.Series
            Copas and Eguchi's ``score`` (58) and ``rho`` (60), and the t ``statistic`` of the
            Mills ratio with its two-sided ``p_value``. Nothing keeps ``rho`` between -1 and 1.
        """
        fit, steps, linear = self._two_step, self._steps, self._steps.linear
        statistic = fit.coefficient / fit.null_se
        total = linear.weights @ (linear.residuals() * steps.mills)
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
            The profile log likelihood by ``rho``; with clusters, divided by a design effect.
        """
        modes = self._likelihood.model.modes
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
        rho = self._likelihood.model.modes
        point = self._point({"rho": rho})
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
        rho, step = self._likelihood.model.modes[0], 0.01
        point = self._point({"rho": np.tanh(stretched(rho) + np.array([0, -step, step]))})
        loglik = np.array(point.loglik)
        information = (2 * loglik[0] - loglik[1] - loglik[2]) / step**2
        spread = information**-0.5 if information > 0 else np.nan  # Of atanh(rho).
        slopes = (point.estimate[2] - point.estimate[1]) / (2 * step)
        estimate = np.append(point.estimate[0], stretched(rho))
        se = np.append(np.hypot(point.se[0], slopes * spread), spread)
        limits = np.array(wald_limits(estimate, se, level, np.min(self._dof)))
        estimate[-1], se[-1], limits[:, -1] = rho, spread * (1 - rho**2), np.tanh(limits[:, -1])
        table = _table([*self.estimands, "rho"], estimate, se, limits, loglik=loglik[0])
        return table.annotated(self._estimands, self._remarks())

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
        prior_set = self._prior_set(priors)
        if isinstance(self._estimator, Likelihood) and prior_set.varying:
            prior = prior_set.draw(["rho"], np.random.default_rng(0), 2000)["rho"]
            posterior = fit.draws("rho").to_numpy()
            if message := posterior_warning(self._steps, prior, posterior):
                warnings.warn(message, stacklevel=2)
        return fit

    @property
    def _likelihood(self) -> Likelihood:
        if self._steps.probit is None:
            raise InputError("No outcome is missing, so the likelihood does not depend on rho.")
        if not isinstance(self._estimator, Likelihood):
            raise InputError(
                'This needs the full model: build the problem with method="likelihood".'
            )
        return self._estimator

    @property
    def _two_step(self) -> TwoStep:
        if self._steps.two_step is None:
            raise InputError(
                "The Mills ratio is constant or collinear with the formula's terms, so the mean "
                "says nothing about rho. It needs missing outcomes, and a selection covariate "
                "that is continuous or is not in the formula."
            )
        return self._steps.two_step

    def _quantities(self, values: Values) -> Values:
        coef, mean, sigma = self._estimator.structural(values)
        return {"coef": coef, "mean": mean, "error_sd": sigma}

    def _limits(self, point: Point, level: Any, interval: str) -> tuple[Array, Array]:
        if isinstance(self._estimator, Likelihood) and interval != "wald":
            # Maximum likelihood divides by the number of rows, not by the degrees of freedom.
            linear = self._steps.linear
            point = replace(point, se=point.se * np.sqrt(linear.count / linear.dof))
        return super()._limits(point, level, interval)

    def _extras(self, eta: Values, solutions: list[Solution], point: Point) -> dict[str, Array]:
        values = dict(eta)
        for block, solution in zip(self._blocks, solutions, strict=True):
            values |= block.unpack(solution.centre)
        ruled_out = 0 * point.estimate[:, 0]
        sigma = self._estimator.structural(values)[2]
        return {"sigma": sigma + ruled_out, "epsilon": self.kappa * eta["rho"] + ruled_out}

    def _implied(self, eta: Values) -> tuple[str, dict[str, Array]] | None:
        rows = self._steps.rows
        if self._steps.probit is None:
            return None
        observed = self._steps.linear.weights @ self._steps.linear.outcome
        total = self._point(eta).estimate[:, -1] * rows.total
        missing = (total - observed) / rows.weights[~rows.seen].sum()
        return f"Mean {rows.label}", {"not selected": missing}

    def _local_covariances(self) -> tuple[Array, Array] | None:
        rows, linear = self._steps.rows, self._steps.linear
        if rows.clusters is not None:
            return None
        targets = np.vstack([np.eye(len(rows.names)), rows.centre])
        fitted = (rows.matrix @ linear.beta - rows.centre @ linear.beta) / rows.total
        covariances = []
        for root in (np.linalg.inv(triangular(rows.matrix, rows.weights)), linear.unit_root):
            covariances.append(linear.sigma**2 * (targets @ root) @ (targets @ root).T)
            covariances[-1][-1, -1] += rows.weights @ fitted**2
        # The model gives the efficiencies; the standard errors stay those reported elsewhere.
        scale = np.sqrt(np.diag(self._null_covariance()) / np.diag(covariances[1]))
        return covariances[0] * np.outer(scale, scale), covariances[1] * np.outer(scale, scale)

    def _remarks(self) -> list[str]:
        if self._steps.probit is None:
            return ["rho has no effect: no outcome is missing."]
        if not isinstance(self._estimator, Likelihood):
            return []
        return likelihood_remarks(self._steps, self._estimator)

    def _figure_data(self) -> xr.Dataset | None:
        if not isinstance(self._estimator, Likelihood):
            return None
        rho = np.tanh(np.linspace(-FARTHEST, FARTHEST, 401))
        loglik = self._estimator.model.rough_profile(rho) / self._estimator.design_effect
        return xr.Dataset({"profile_loglik": ("rho", loglik)}, coords={"rho": rho})

    def _simulate(
        self, rng: np.random.Generator, values: Values, rows: int
    ) -> tuple[Problem, Array]:
        steps, chosen = self._steps, self._steps.rows.resample(rng, rows)
        coef, _, sigma = self._estimator.structural(values)
        rho, (selecting, own) = values["rho"], rng.standard_normal((2, rows))
        y = steps.rows.matrix[chosen] @ coef + sigma * (rho * selecting + xp.sqrt(1 - rho**2) * own)
        if steps.probit is not None:
            psi = values.get("psi", steps.probit.coefficients)
            y[steps.selection[chosen] @ psi + selecting < 0] = np.nan
        hidden = Steps(steps.rows.redrawn(chosen, y), steps.selection[chosen], steps.names)
        problem = object.__new__(type(self))
        problem._build(hidden, self._selection, self._method)
        return problem, np.append(coef, steps.rows.centre @ coef)


def _table(names: list[str], estimate: Array, se: Array, limits: Any, **more: Any) -> Table:
    columns = {"estimate": estimate, "se": se, "lower": limits[0], "upper": limits[1]}
    return Table(columns | more, index=pd.Index(names, name="estimand"))
