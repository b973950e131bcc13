"""The result of sampling a problem."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from bayes_sens._engine.terms import stored_name
from bayes_sens._errors import InputError, SamplingWarning, check_choice, check_number
from bayes_sens._results import display, findings
from bayes_sens._results.posterior import Posterior
from bayes_sens._results.table import Table

if TYPE_CHECKING:
    from bayes_sens._engine.problem import Problem


class Fit:
    """A posterior, and its comparison with the bounds. Made by `Problem.fit`.

    Attributes
    ----------
    sampler : str
        The sampler that ran: ``"direct"`` or ``"nuts"``.
    random_seed : int
        The seed that reproduces the draws, chosen at random if none was given.
    priors : dict
        Every prior in words, defaults included.
    """

    def __init__(self, posterior: Posterior) -> None:
        self._posterior = posterior
        self._outline = posterior.problem._outline
        self.sampler, self.random_seed = posterior.sample.sampler, posterior.seed
        for concern in posterior.concerns:
            warnings.warn(concern, SamplingWarning, stacklevel=3)

    @cached_property
    def priors(self) -> dict[str, str]:
        """Every prior in words, defaults included."""
        return self._posterior.priors.describe()

    @property
    def problem(self) -> Problem:
        """The problem that was fitted."""
        return self._posterior.problem

    @property
    def model(self) -> pm.Model:
        """The PyMC model whose posterior this is."""
        return self._posterior.model

    @cached_property
    def idata(self) -> xr.DataTree:
        """The draws, as ArviZ takes them."""
        return self._posterior.tree()

    def _finding(self, function: Callable[..., Any], **arguments: Any) -> Any:
        return self._posterior.finding(function, **arguments)

    def draws(self, name: str) -> xr.DataArray:
        """Return the draws of an estimand or a sensitivity parameter, by chain and draw."""
        estimands = self._outline.estimands
        check_choice("name", name, [*estimands, *self._outline.parameters])
        posterior = self.idata["posterior"].to_dataset()
        if name in estimands and estimands[name].term is not None:
            return posterior["coef"].isel(term=estimands[name].term, drop=True).rename(name)
        return posterior[stored_name(name)].rename(name)

    def compare(self, level: float = 0.95, *, interval: str = "auto") -> Table:
        """Set the posterior beside the bounds.

        Parameters
        ----------
        level : float
            The level of every interval.
        interval : {"auto", "wald"}
            The kind of confidence limits.

        Returns
        -------
        pandas.DataFrame
            `Problem.bounds`, and the methods ``posterior`` (mean and equal-tailed interval),
            ``ignorance_over_prior`` and ``uncertainty_over_prior`` (over each prior's central
            interval), and ``robust_posterior`` (credible under every prior) where it exists.
        """
        return self._finding(findings.compare, level=level, interval=interval).copy()

    def ignorance(self, level: float = 0.95) -> Table:
        """Split each estimand's posterior variance into imprecision and ignorance.

        Returns
        -------
        pandas.DataFrame
            ``imprecision_sd``, which more data would shrink; ``ignorance_sd``, which they would
            not; ``ignorance_share`` of the variance; and ``ignorance_covered``, the part of the
            interval of ignorance inside the posterior interval. With several biases, each also
            has a ``share_`` column: the variance that its parameters explain on their own.
        """
        return self._finding(findings.ignorance, level=level).copy()

    def probability(
        self, estimand: str, *, above: float | None = None, below: float | None = None
    ) -> pd.Series:
        """Return the probability that an estimand is above or below a value.

        Parameters
        ----------
        estimand : str
            Its name.
        above, below : float
            The threshold, on the log scale for a ratio. Give one.

        Returns
        -------
        pandas.Series
            The ``posterior`` probability, and its ``lower`` and ``upper`` limits over all priors
            on the sensitivity parameters. Where the likelihood depends on those, the limits are
            a normal approximation over the values that it does not reject.
        """
        check_choice("estimand", estimand, self._outline.estimands)
        if (above is None) == (below is None):
            raise InputError("Give exactly one of above= and below=.")
        sign = 1 if below is None else -1
        threshold = sign * check_number("The threshold", above if below is None else below)
        posterior = float((sign * self.draws(estimand).values > threshold).mean())
        ends = self._finding(findings.extremes)["ends"].sel(estimand=estimand).values
        limits = [posterior, *(sign * ends > threshold).mean(1)]
        values = [posterior, np.min(limits), np.max(limits)]
        return pd.Series(values, index=["posterior", "lower", "upper"], name=estimand)

    def diagnose(self, level: float = 0.95) -> Table:
        """Check the draws of each estimand and sensitivity parameter.

        Returns
        -------
        pandas.DataFrame
            R-hat, effective sample sizes, the Monte Carlo errors of the interval's ends, and
            divergences. For a sensitivity parameter, also how far the data moved its mean
            (``prior_shift``, in prior SDs) and shrank its SD (``prior_sd_ratio``), the prior's
            mass outside its support (``prior_mass_lost``), and the share of the rest that the
            data allow (``prior_mass_allowed``).
        """
        return self._finding(findings.diagnose, level=level).copy()

    def __repr__(self) -> str:
        return display.as_text(self._outline, self.priors)

    def _repr_html_(self) -> str:
        return display.as_html(self._outline, self.priors)
