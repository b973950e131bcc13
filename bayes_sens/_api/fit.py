"""The result of sampling a problem."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from bayes_sens._core.errors import (
    InputError,
    SamplingWarning,
    check_choice,
    check_count,
    check_size,
)
from bayes_sens._core.terms import element_names, stored_name
from bayes_sens._core.thresholds import check_threshold
from bayes_sens._results import display, findings, predictive, storage
from bayes_sens._results.archive import Archive, Record
from bayes_sens._results.explain import Text, explain
from bayes_sens._results.posterior import Posterior
from bayes_sens._results.reader import Reader
from bayes_sens._results.table import Table

if TYPE_CHECKING:
    from bayes_sens._api.problem import Problem


class Fit:
    """A posterior, and its comparison with the bounds. Made by `Problem.fit`.

    Attributes
    ----------
    sampler : str
        The sampler that ran: ``"direct"`` or ``"nuts"``.
    random_seed : int
        The seed that reproduces the draws, chosen at random if none was given.
    """

    def __init__(self, posterior: Posterior | Archive, problem: Problem | None = None) -> None:
        self._problem = problem
        self._posterior = posterior
        if isinstance(posterior, Posterior):
            self._outline = posterior.family.outline
            self.sampler, self.random_seed = posterior.sample.sampler, posterior.seed
            for concern in posterior.concerns:
                warnings.warn(concern, SamplingWarning, stacklevel=3)
        else:
            self._record = posterior.record
            self._outline = self._record.outline
            self.sampler, self.random_seed = self._record.sampler, self._record.random_seed

    @cached_property
    def _record(self) -> Record:
        return Record.of(self._live("A record"))

    def _live(self, wanted: str) -> Posterior:
        if isinstance(self._posterior, Archive):
            raise self._posterior.lacks(wanted)
        return self._posterior

    @property
    def priors(self) -> dict[str, str]:
        """Every prior in words, defaults included."""
        return dict(self._record.priors)

    @property
    def problem(self) -> Problem:
        """The problem that was fitted. A loaded fit has none."""
        self._live("The problem")
        return cast("Problem", self._problem)

    @property
    def model(self) -> pm.Model:
        """The PyMC model whose posterior this is. A loaded fit has none."""
        return self._live("The PyMC model").model

    @cached_property
    def idata(self) -> xr.DataTree:
        """The draws, as ArviZ takes them."""
        return self._posterior.tree()

    @cached_property
    def _draws(self) -> xr.Dataset:
        """The posterior group alone, which spares drawing from the prior."""
        source = self._posterior
        if isinstance(source, Archive):
            return source.groups["posterior"].to_dataset()
        return source.dataset(source.values, source.shape[0])

    def _finding(self, function: Callable[..., Any], **arguments: Any) -> Any:
        return self._posterior.finding(function, **arguments)

    def draws(self, name: str) -> xr.DataArray:
        """Return the draws of an estimand or a sensitivity parameter, by chain and draw."""
        estimands = self._outline.estimands
        check_choice("name", name, [*estimands, *self._outline.parameters])
        posterior = self._draws
        if name in estimands and estimands[name].term is not None:
            return posterior["coef"].isel(term=estimands[name].term, drop=True).rename(name)
        if stored_name(name) not in posterior:
            return _element(posterior, name)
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
            Where the tails are too heavy for a mean, ``posterior`` gives the median, and
            ``attrs["medians"]`` lists the estimand.
        """
        table = self._finding(findings.compare, level=level, interval=interval).copy()
        table.attrs = {"medians": []} | table.attrs | {"level": level}
        return table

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
            approximate, and span the values that the bounds cover or that this posterior favours.
        """
        check_choice("estimand", estimand, self._outline.estimands)
        if (above is None) == (below is None):
            raise InputError("Give exactly one of above= and below=.")
        sign, argument, value = (1, "above", above) if below is None else (-1, "below", below)
        threshold = sign * check_threshold(self._outline.estimands[estimand], value, argument)
        posterior = float((sign * self.draws(estimand).values > threshold).mean())
        ends = self._finding(findings.extremes)["ends"].sel(estimand=estimand).values
        limits = (sign * ends > threshold).mean(1)
        values = [posterior, limits.min(), limits.max()]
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

    def explain(
        self,
        estimand: str | None = None,
        value: float | None = None,
        *,
        level: float = 0.95,
        interval: str = "auto",
    ) -> Text:
        """Say in a few sentences what the fit shows.

        Parameters
        ----------
        estimand : str, optional
            The estimand to explain, if not the main one.
        value : float, optional
            The value at which the conclusion changes, on the log scale for a ratio. An effect
            defaults to "no effect"; a probability or a mean has no tipping point without it.
        level, interval
            As for `compare`.

        Returns
        -------
        str
            The usual answer, the bounds, the posterior, the share of its variance that more data
            would not remove, and the tipping points with their prior probability.
        """
        return explain(Reader(self, level, interval), estimand, value)

    def report(
        self,
        path: str | PathLike[str],
        estimand: str | None = None,
        value: float | None = None,
        *,
        level: float = 0.95,
        interval: str = "auto",
    ) -> Path:
        """Write the findings, figures and diagnostics as one self-contained HTML file.

        Parameters
        ----------
        path : path
            The file to write. An existing one is replaced only when the new one is complete.
        estimand, value, level, interval
            As for `explain`. The tables cover every estimand.

        Returns
        -------
        pathlib.Path
        """
        from bayes_sens._api.report import write_report  # Loads matplotlib.

        return write_report(Reader(self, level, interval), path, estimand, value)

    def save(self, path: str | PathLike[str]) -> Path:
        """Write one netCDF file that `bayes_sens.load` and ArviZ both open.

        The file holds `idata`, what the tables, explanations and plots need at their default
        settings, and any other result that this fit has been asked for so far.

        Parameters
        ----------
        path : path
            The file to write. An existing one is replaced only when the new one is complete.

        Returns
        -------
        pathlib.Path
        """
        return storage.save(self, path)

    def add_log_likelihood(self) -> xr.DataTree:
        """Add the group ``log_likelihood`` to `idata`, for ``az.loo``, and return `idata`."""
        return self._add_group(predictive.log_likelihood)

    def add_log_prior(self) -> xr.DataTree:
        """Add ``log_prior`` and ``log_likelihood``, for ``az.psense_summary``; return `idata`."""
        self.add_log_likelihood()
        return self._add_group(predictive.log_prior)

    def add_auxiliary(self) -> xr.DataTree:
        """Copy the group ``auxiliary`` into the posterior, and return `idata`.

        Its variables carry the sampling error of averages over rows. PyMC's own functions, such as
        ``pm.stats.compute_log_prior``, need them beside the other free variables of `model`.
        """
        if (group := self.idata.children.get("auxiliary")) is not None:
            self.idata.children["posterior"].update(group.to_dataset())
        return self.idata

    def imputations(self, m: int = 20) -> list[Any]:
        """Fill in the missing values of the data frame, once for each of some posterior draws.

        Parameters
        ----------
        m : int
            The number of copies. Analyse each, and combine the results by Rubin's rules.

        Returns
        -------
        list of DataFrame
            Of the kind that was given. A row that counts several people with something missing is
            split. An outcome such as ``log(wage)`` gets a new column of that name.
        """
        posterior = self._live("The data frame")
        count = len(posterior.estimands)
        check_size("posterior draws", check_count("m", m), count, "Fit with more draws.")
        rows = np.arange(m) * count // m
        draws = [{name: v[row] for name, v in posterior.values.items()} for row in rows]
        return list(self.problem._imputed(draws, posterior.rng("imputations")))

    def add_posterior_predictive(self) -> xr.DataTree:
        """Add replicates of the observed data to `idata`, and return `idata`."""
        return self._add_group(predictive.posterior_predictive)

    def _add_group(self, make: Callable[[Posterior], xr.Dataset]) -> xr.DataTree:
        if (name := make.__name__) not in self.idata.children:
            self.idata[name] = xr.DataTree(make(self._live(f"The group {name}")))
        return self.idata

    def __repr__(self) -> str:
        return display.as_text(self._outline, self.priors, {"Sampling": self._record.sampling})

    def _repr_html_(self) -> str:
        return display.as_html(self._outline, self.priors, {"Sampling": self._record.sampling})


def _element(posterior: xr.Dataset, name: str) -> xr.DataArray:
    """Find an element of a vector by its name, as in ``"beta[age]"``."""
    stored = stored_name(name)
    variable = max((k for k in map(str, posterior) if stored.startswith(f"{k}[")), key=len)
    x = posterior[variable]
    labels = [x[dim].values for dim in x.dims[2:]]
    names = [stored_name(k) for k in element_names(variable, labels)]
    at = np.unravel_index(names.index(stored), x.shape[2:])
    return x.isel(dict(zip(x.dims[2:], at, strict=True)), drop=True).rename(name)


def load(path: str | PathLike[str]) -> Fit:
    """Read a fit that `Fit.save` wrote. Nothing in the file is run as code.

    Parameters
    ----------
    path : path
        The netCDF file.

    Returns
    -------
    Fit
        It compares, explains, plots and reports without the original data, and has no
        ``problem`` or ``model``.
    """
    return Fit(storage.read(path))
