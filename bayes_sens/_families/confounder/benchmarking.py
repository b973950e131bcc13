"""Bounds on a confounder from the strength of observed covariates (Cinelli and Hazlett 2020)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
from scipy import linalg, optimize

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError, check_choice, check_number
from bayes_sens._estimation.regression import Regression
from bayes_sens._numerics.intervals import critical_value
from bayes_sens._results.table import Table


class Benchmark(Table):
    """Confounders as strong as multiples of a covariate, one a row, and what they would do."""

    @property
    def _constructor(self) -> Any:
        return Benchmark

    def _strongest(self) -> dict[str, float]:
        columns = {name: self[name].to_numpy() for name in ("rho", "rho_outcome")}
        return {name: float(v[np.abs(v).argmax()]) for name, v in columns.items()}

    def to_ranges(self, direction: str = "either") -> dict[str, tuple[float, float]]:
        """Return ranges for ``bounds``: any confounder up to the strongest in the table.

        Parameters
        ----------
        direction : {"either", "against"}
            Whether the bias may have either sign, or only works against the finding.
        """
        check_choice("direction", direction, ("either", "against"))
        rho, rho_outcome = self._strongest().values()
        other = -rho if direction == "either" else 0.0
        return {"rho": (min(rho, other), max(rho, other)), "rho_outcome": (0.0, rho_outcome)}

    def to_priors(self, shape: str = "uniform", direction: str = "either") -> dict[str, Any]:
        """Return priors for ``fit``: a confounder up to the strongest in the table.

        Parameters
        ----------
        shape : {"uniform", "normal", "fixed"}
            Each correlation is uniform up to its benchmark; or normal about zero with 95% of its
            mass within it; or exactly at it, against the finding.
        direction : {"either", "against"}
            Whether the bias may have either sign, or only works against the finding.
        """
        check_choice("shape", shape, ("uniform", "normal", "fixed"))
        ranges = self.to_ranges(direction)
        if shape == "fixed":
            return dict(self._strongest())
        return {name: _prior(shape, *span) for name, span in ranges.items()}


def _prior(shape: str, low: float, high: float) -> Any:
    if high - low < 1e-12:
        return 0.0
    if shape == "uniform":
        return pm.Uniform.dist(low, high)
    sd = max(-low, high) / critical_value(0.95)
    return pm.TruncatedNormal.dist(0, sd, lower=-float(low < 0), upper=float(high > 0))


@dataclass(frozen=True)
class Strength:
    """A covariate's partial R² with the treatment, and with the outcome given the treatment."""

    treatment: float
    outcome: float

    def multiplied(self, times: Any, times_outcome: Any) -> Array:
        """Return both partial R² of a confounder some times as strong, unrelated to covariates."""
        treatment = times * self.treatment / (1 - self.treatment)
        # Given the treatment, the confounder and the covariate become related.
        induced = treatment * self.treatment / (1 - times * self.treatment)
        gain = (np.sqrt(times_outcome) + np.sqrt(induced)) ** 2 / (1 - induced)
        return np.array([treatment, gain * self.outcome / (1 - self.outcome)])

    def check(self, name: str, times: float, times_outcome: float) -> None:
        """Refuse multiples that imply a partial R² of one or more, giving the largest possible."""

        def excess(scale: float) -> float:
            return float(self.multiplied(scale * times, scale * times_outcome).max() - 1)

        top = min(1.0, (1 - 1e-12) * (1 - self.treatment) / max(times * self.treatment, 1e-300))
        if top == 1 and excess(1) < 0:
            return
        scale: Any = optimize.brentq(excess, 0, top, xtol=1e-300) if excess(top) > 0 else top
        other = f" (times_outcome={scale * times_outcome:.4g})" * bool(times != times_outcome)
        raise InputError(
            f"A confounder {times:g} times as strong as {name} would have a partial R² above 1. "
            f"The largest possible multiple is {scale * times:.4g}{other}."
        )


def strength(fit: Regression, treatment: int, columns: list[int]) -> Strength:
    """Measure a group of columns. A discrete outcome's residual is that of its latent variable."""
    partial = fit.partial(treatment)
    unit_root = linalg.solve_triangular(fit.factor, np.eye(len(fit.beta)))
    sd = fit.sigma if fit.linear else fit.sample.response.latent_sd
    return Strength(
        _partial_r2(partial.slopes[columns], partial.unit_root[columns], partial.squares),
        _partial_r2(fit.beta[columns], unit_root[columns], fit.residual_dof * sd**2),
    )


def _partial_r2(slopes: Array, unit_root: Array, residual_squares: float) -> float:
    whitened = np.linalg.solve(np.linalg.qr(unit_root.T)[1].T, slopes)
    return float(whitened @ whitened / (whitened @ whitened + residual_squares))


def read_multiples(times: Any, times_outcome: Any) -> Array:
    """Read the multiples for the treatment and for the outcome as two rows."""
    given = {"times": times, "times_outcome": times if times_outcome is None else times_outcome}
    first, second = (
        [check_number(k, x, 0) for x in np.ravel(v).tolist()] for k, v in given.items()
    )
    if not (first and second) or (len(first) != len(second) and 1 not in (len(first), len(second))):
        raise InputError("times and times_outcome must each be a number or lists of one length.")
    return np.array(np.broadcast_arrays(first, second))


def robustness_in_sample(size: float, critical: float) -> float:
    """Return Cinelli and Hazlett's robustness value from Cohen's f and its critical value."""
    gap = size - critical
    if gap <= 0:
        return 0.0
    if size * critical > 1:  # The worst confounder then explains less of the outcome than it may.
        return (size**2 - critical**2) / (1 + size**2)
    return 2 / (1 + np.sqrt(1 + 4 / gap**2))
