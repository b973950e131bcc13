"""The selection model of Copas and Shi (2000)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.errors import InputError
from bayes_sens._core.terms import CORRELATION, UNIT, Parameter
from bayes_sens._families.meta import copas_fit as _copas_fit
from bayes_sens._families.meta.copas_fit import ANGLES, MOST_RHO, Propensity
from bayes_sens._families.meta.likelihood import PUBLICATION, RandomEffects
from bayes_sens._families.meta.pooling import Pooled
from bayes_sens._families.meta.studies import direction
from bayes_sens._numerics.intervals import critical_value

CERTAIN = 1 - 1e-9  # Chances stay this far from 1, whose probit is infinite.
LEAST_CHANCE = 1e-13


@dataclass(frozen=True)
class Copas:
    """Publication that depends on a study's precision and, through a correlation, on its result.

    The probit of the chance of publication is linear in 1 / se. The sensitivity parameters are
    that chance for the least and the most precise study, ``p_least_precise`` and
    ``p_most_precise``. The correlation, ``rho_selection``, is estimated unless it is given a value
    or a prior. It is positive when results in the favoured direction are likelier to appear.

    Parameters
    ----------
    favours : {"positive", "negative"}
        The direction of the effects that are suspected of being easier to publish.
    """

    favours: str

    def __post_init__(self) -> None:
        direction(self.favours)

    def _likelihood(self, usual: Pooled) -> RandomEffects:
        return CopasLikelihood(usual, self.favours)


def check_order(values: Mapping[str, Any], continuous: bool = False) -> None:
    """Refuse values or ranges under which the least precise study is always likelier to appear.

    The ranges of ``continuous`` priors must do more than touch.
    """
    of_least = values.get("p_least_precise", 0)
    of_most = values.get("p_most_precise", 1)
    least = np.min(of_least)
    most = np.max(of_most)
    if least > most or (continuous and least == most and np.ptp(of_least) + np.ptp(of_most) > 0):
        raise InputError(
            f"p_least_precise is at least {least:g}, but cannot exceed p_most_precise, which is at "
            f"most {most:.10g}. Set both: one that is left out is 1."
        )


def _chance_parameter(which: str, suggestion: str) -> Parameter:
    meaning = f"the chance that a study like the {which} precise one is published"
    return Parameter(
        f"p_{which}_precise", meaning, 1.0, UNIT, suggestion, UNIT, poles=(0.0,), source=PUBLICATION
    )


class CopasLikelihood(RandomEffects):
    """Effects whose sampling errors are correlated with their propensity to be published."""

    fit_cost = len(ANGLES)
    columns = ("tau", "rho_fitted", "boundary", "unpublished")

    def __init__(self, usual: Pooled, favours: str) -> None:
        self.sign = direction(favours)
        self.parameters = (
            _chance_parameter("least", "pm.Uniform.dist(0.3, 0.7)"),
            _chance_parameter("most", "pm.Uniform.dist(0.8, 1)"),
            Parameter(
                "rho_selection",
                f"the correlation between how {favours} a study's error is and its propensity to "
                "be published",
                np.nan,
                CORRELATION,
                "pm.Uniform.dist(0, 1)",
                CORRELATION,
                needs=("p_least_precise",),
                source=PUBLICATION,
            ),
        )
        super().__init__(usual)

    def _probit(self, values: Values, se: Array) -> Tensor:
        """Return the probit of the chance of publication at given standard errors."""
        precision = 1 / self.studies.se
        width = np.ptp(precision)
        varied = width > 1e-9 * precision.max()
        place = (1 / se - precision.min()) / width if varied else np.full(se.shape, 0.5)
        low, high = (
            xp.column(xp.ndtri(xp.clip(values[name], LEAST_CHANCE, CERTAIN)))
            for name in self.depends_on[:2]
        )
        return low + (high - low) * place

    def _propensity(self, values: Values, se: Array) -> Propensity:
        return Propensity.at(self._probit(values, se))

    def _moments(self, values: Values, se: Array) -> tuple[Propensity, Tensor, Tensor]:
        """Return the propensity, its covariance with the favoured effect, and the variance."""
        propensity = self._propensity(values, se)
        rho = xp.column(xp.clip(values["rho_selection"], -MOST_RHO, MOST_RHO))
        moments = _copas_fit.moments(se, propensity.shrinkage, xp.column(values["tau"]), rho)
        return propensity, *moments

    def log_densities(self, effect: Tensor, values: Values) -> Tensor:
        propensity, covariance, variance = self._moments(values, self.studies.se)
        error = self.sign * (effect - xp.column(values["pooled"]))
        joint = _copas_fit.log_joint(error, propensity.probit, covariance, variance)
        return joint - propensity.log_chance

    def draw(self, rng: np.random.Generator, values: Values, rows: Array) -> Array:
        propensity, covariance, variance = self._moments(values, self.studies.se[rows])
        luck = -special.ndtri_exp(propensity.log_chance - rng.exponential(size=len(rows)))
        error = rng.normal(covariance * luck, np.sqrt(variance - covariance**2))
        return values["pooled"] + self.sign * error

    def chance(self, effect: Array, se: Array, values: Values) -> Array:
        # The model says nothing of studies more precise than any that was seen.
        se = np.maximum(se, self.studies.se.min())
        given = {"rho_selection": np.nan_to_num(values["rho_fitted"])}
        propensity, covariance, variance = self._moments(values | given, se)
        error = self.sign * (effect - values["pooled"])
        return special.ndtr(_copas_fit.given_result(error, propensity.probit, covariance, variance))

    def possible(self, eta: Values) -> Tensor:
        return eta["p_least_precise"] <= eta["p_most_precise"]

    def unpublished(self, values: Values) -> Tensor:
        return (1 / xp.ndtr(self._probit(values, self.studies.se)) - 1).sum(-1)

    def derived(self, values: Values) -> Values:
        return {"unpublished": self.unpublished(values)}

    def peaks(self) -> list[dict[str, float]]:
        return [{"rho_selection": rho} for rho in (-0.8, 0.8)]

    def _selective(self, eta: Values) -> Array:
        return eta["p_least_precise"] < 1

    def _unselected(self) -> Values:
        own = {"rho_fitted": np.nan, "boundary": False, "unpublished": 0.0}
        peaks = {"peaks": np.zeros((len(ANGLES), 3)), "heights": np.zeros(len(ANGLES))}
        return super()._unselected() | own | peaks | {"default_limits": np.full(2, np.nan)}

    def _standardised(self, eta: Values) -> tuple[Array, Array, Propensity]:
        """Return the favoured effects and their errors in a typical SD, and the propensity."""
        effect = self.sign * (self.studies.effect - self.likeliest.estimate) / self.unit
        # As the chances vanish, a given correlation drives the mean to infinity. An estimated one
        # vanishes with them, and the mean's slow approach to its limit must not pass for that.
        floor = np.where(np.isnan(eta["rho_selection"]), 1 - CERTAIN, 0)
        chances = {name: np.maximum(eta[name], floor) for name in self.depends_on[:2]}
        return effect, self.studies.se / self.unit, self._propensity(chances, self.studies.se)

    def _fit(self, eta: Values) -> Values:
        tau = np.sqrt(self.likeliest.tau2) / self.unit
        found = _copas_fit.fit(*self._standardised(eta), eta["rho_selection"], tau)
        found["pooled"] = self.likeliest.estimate + self.sign * self.unit * found["pooled"]
        found["se"] *= self.unit
        found["tau"] *= self.unit
        found["loglik"] -= len(self.studies) * np.log(self.unit)
        found["default_limits"] = np.full((len(found["se"]), 2), np.nan)
        if len(rows := np.flatnonzero(found["boundary"])):
            critical = np.full(len(rows), critical_value(0.95, self.usual.dof))
            ends = self._profile_limits(xp.take(eta, rows), xp.take(found, rows), critical)
            found["se"][rows] = np.maximum(np.ptp(ends, axis=0) / (2 * critical), self.usual.se)
            found["default_limits"][rows] = ends.T
        return found | self.derived(eta)

    def _profile_limits(self, eta: Values, found: Values, critical: Array) -> Array:
        is_default = critical == critical_value(0.95, self.usual.dof)
        ends = np.where(is_default, found["default_limits"].T, np.nan)
        if len(rows := np.flatnonzero(np.isnan(ends[0]))):
            eta = xp.take(eta, rows)
            standard = _copas_fit.limits(
                *self._standardised(eta), eta["rho_selection"], xp.take(found, rows), critical[rows]
            )
            ends[:, rows] = self.likeliest.estimate + self.sign * self.unit * standard
        return np.sort(ends, axis=0)
