"""A small, unseen misspecification of any working model."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

from bayes_sens._api.problem import Problem
from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError, check_choice, check_number, check_size, listing
from bayes_sens._core.terms import Estimand
from bayes_sens._families.local.geometry import (
    MOST_ESTIMANDS,
    Contrast,
    Geometry,
    aligned,
    read_weights,
)
from bayes_sens._families.local.latent import measure_latent_model
from bayes_sens._families.local.model import Misspecified
from bayes_sens._results.table import Table
from bayes_sens._theory import region as _region
from bayes_sens._theory import widening as _widening
from bayes_sens._theory.checks import covariances, spectrum


class LocalMisspecification(Problem):
    """A working model that is wrong by a factor exp(εu), after Copas and Eguchi (2005).

    The observed data cannot reveal the worst such departures, and these bias an estimate by
    ε√(n(1 − λ)) standard errors, where λ is its efficiency. A positive ``epsilon`` means that the
    usual estimate is too high. All results are to first order in ε.

    Parameters
    ----------
    estimate : mapping
        The usual estimates, by name.
    complete, incomplete : array_like
        The information in one complete and in one incomplete observation: matrices in the order
        of ``estimate`` (or labelled data frames), their diagonals, or numbers.
    n : float
        The sample size.
    contrasts : mapping, optional
        Further estimands: from a name to weights on the estimates, as in
        ``{"gap": {"a": 1, "b": -1}}``.
    direction : str or mapping, optional
        An estimand, or weights on the estimands, whose worst direction they all share. Unless it
        is given, each is moved in its own worst direction.
    bias : mapping, optional
        In place of ``direction``, the bias of each estimate at ε = 1, as from `local.bias`.

    Examples
    --------
    >>> problem = LocalMisspecification({"mean": 0.4}, complete=1.0, incomplete=0.6, n=300)
    >>> table = problem.bounds({"epsilon": (-0.1, 0.1)})
    >>> fit = problem.fit({"epsilon": problem.matching_prior("k_star")})
    """

    _family: Misspecified

    def __init__(
        self,
        estimate: Mapping[str, float] | pd.Series | Misspecified,
        complete: Any = None,
        incomplete: Any = None,
        n: float | None = None,
        *,
        contrasts: Mapping[str, Mapping[str, float]] | None = None,
        direction: Contrast | None = None,
        bias: Mapping[str, float] | None = None,
    ) -> None:
        if isinstance(estimate, Misspecified):
            super().__init__(estimate)
            return
        if complete is None or incomplete is None:
            raise InputError("Give the information in complete and in incomplete data, and n.")
        given = dict(estimate) if isinstance(estimate, Mapping | pd.Series) else {}
        names = list(given)
        contrasts = dict(contrasts or {})
        n = check_number("n", n, 0)
        if not names or not all(isinstance(name, str) and name for name in [*names, *contrasts]):
            raise InputError('Name each estimate and contrast with text, as in {"mean": 0.4}.')
        check_size("estimands", len(names) + len(contrasts), MOST_ESTIMANDS, "Give fewer.")
        full, seen = covariances(
            aligned("complete", complete, names), aligned("incomplete", incomplete, names)
        )
        if len(full) != len(names):
            raise InputError(
                f"There are {len(names)} estimates but {len(full)} rows of information."
            )
        rows = np.array(
            [read_weights("contrasts", c, names) for c in [*names, *contrasts.values()]]
        )
        estimands = [Estimand(name, "a parameter", reference=0.0) for name in names]
        estimands += [Estimand(name, "a contrast", reference=0.0) for name in contrasts]
        centre = rows @ read_weights("estimate", given, names)
        full, seen = (rows @ covariance @ rows.T / n for covariance in (full, seen))
        geometry = Geometry(tuple(estimands), centre, full, seen, n)
        slope = None if direction is None else geometry.bias_along(direction)
        if bias is not None:
            if direction is not None:
                raise InputError("Give direction or bias, not both.")
            slope = rows @ read_weights("bias", bias, names)
            if (excess := np.abs(slope) > 1.001 * geometry.worst_bias + 1e-6 * geometry.se).any():
                raise InputError(
                    f"The bias of {listing(np.array(geometry.names)[excess])} exceeds the worst "
                    "case. Give the bias at epsilon = 1 in a direction of unit variance."
                )
        super().__init__(Misspecified(geometry, slope))

    @classmethod
    def from_pymc(
        cls,
        model: Any,
        idata: xr.DataTree,
        var_names: str | Sequence[str],
        n: float,
        missing: str | Sequence[str] | None = None,
        *,
        direction: Contrast | None = None,
        as_written: bool = False,
    ) -> Self:
        """Measure a fitted PyMC model whose missing values are latent variables.

        λ is the share of a parameter's posterior variance that would remain if the missing values
        were revealed. Nothing is sampled again. `summary` gives the Monte Carlo errors. Chains that
        have not mixed raise a `SamplingWarning`.

        Parameters
        ----------
        model : pymc.Model or bambi.Model
            The model, holding the data that it was fitted to. The missing data of a Bambi model
            are the outcomes that ``dropna=True`` left out.
        idata : xarray.DataTree
            Its posterior, with every free variable.
        var_names : str or list of str
            The parameters or deterministic variables of interest, taken on their own scale.
        n : float
            The number of independent observations, counting incomplete ones. It sets ε's scale.
        missing : str or list of str, optional
            The free variables that are missing data. By default, those that PyMC imputed.
        direction : str or mapping, optional
            As for the class.
        as_written : bool
            Whether to vouch that ``missing`` is exactly the data that you lack. Otherwise models
            that look non-centred or marginalised, or that list random effects, are refused.

        Returns
        -------
        LocalMisspecification
        """
        geometry, errors, notes = measure_latent_model(
            model, idata, var_names, n, missing, as_written
        )
        slope = None if direction is None else geometry.bias_along(direction)
        return cls(Misspecified(geometry, slope, errors, notes))

    def efficiency(self) -> pd.Series:
        """Return each estimand's λ: its variance with complete data over that as observed."""
        index = pd.Index(self._family.geometry.names, name="estimand")
        return pd.Series(self._family.geometry.efficiency, index, name="efficiency", copy=True)

    def eigenvalues(self) -> Array:
        """Return the eigenvalues of Λ for these estimands, in ascending order."""
        return np.clip(
            spectrum(self._family.geometry.complete, self._family.geometry.observed)[0], 0, 1
        )

    def summary(self, epsilon: float = 1.0) -> Table:
        """Tabulate how much information each estimand has lost, and the bias that this allows.

        Parameters
        ----------
        epsilon : float
            The size of misspecification at which to give the bias, which is proportional to it.

        Returns
        -------
        pandas.DataFrame
            ``estimate``, ``se``, ``efficiency`` and ``bias`` by estimand. After `from_pymc`, the
            Monte Carlo standard error of each too, as ``efficiency_mcse`` and so on; in a given
            direction, that of the worst-case bias stands in for the bias's own.
        """
        g = self._family.geometry
        epsilon = check_number("epsilon", epsilon)
        columns = {"estimate": g.estimate, "se": g.se, "efficiency": g.efficiency}
        columns["bias"] = epsilon * self._family.slope
        for name, error in self._family.errors.items():
            columns[f"{name}_mcse"] = error * (abs(epsilon) if name == "bias" else 1)
        return Table(columns, index=pd.Index(g.names, name="estimand"))

    def along(self, direction: Contrast) -> Self:
        """Return the problem with every estimand moved in the worst direction for one contrast.

        Parameters
        ----------
        direction : str or mapping
            An estimand's name, or weights by name.
        """
        slope = self._family.geometry.bias_along(direction)
        own = self._family
        return type(self)(Misspecified(own.geometry, slope, own.errors, own.notes, own.dof))

    def epsilon_for_power(self, power: float = 0.5, level: float = 0.95) -> float:
        """Return the ε that a test on the complete data would detect with a given power.

        Parameters
        ----------
        power : float
            The chance of detection, by a test that knows the direction.
        level : float
            One minus the size of the test.
        """
        return _widening.epsilon_for_power(power, self._family.rows, level)

    def matching_prior(
        self, target: str = "k_star", estimand: str | None = None, level: float = 0.95
    ) -> Any:
        """Return the normal prior on ε whose posterior is as wide as one of the paper's intervals.

        Such a prior shrinks as the sample grows. It matches a width; it does not state a belief.

        Parameters
        ----------
        target : {"k_star", "k_lambda", "double_variance"}
            The interval to match; ``"k_star"`` is the row ``working_model`` of `bounds`.
        estimand : str, optional
            The estimand to match it for, if there are several.
        level : float
            The confidence level, for ``"k_star"``.
        """
        names = self._family.geometry.names
        estimand = names[0] if estimand is None and len(names) == 1 else estimand
        check_choice("estimand", estimand, names)
        i = names.index(str(estimand))
        sd = _widening.matching_sd(
            self._family.geometry.efficiency[i], self._family.rows, target, level
        )
        if self._family.slope[i] == 0:
            raise InputError(f"This direction does not bias {estimand!r}, so no prior widens it.")
        return pm.Normal.dist(
            0, sd * self._family.geometry.worst_bias[i] / abs(self._family.slope[i])
        )

    def region(
        self, estimands: Sequence[str] | None = None, level: float = 0.95
    ) -> _region.ConfidenceRegion:
        """Return the joint confidence region that allows for every undetectable bias.

        Parameters
        ----------
        estimands : list of str, optional
            Its axes. By default, all the estimands.
        level : float
            The confidence level.
        """
        return self._family.geometry.region(estimands, level)
