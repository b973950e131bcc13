"""The selection model of Copas and Shi (2000)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Tensor, Values
from bayes_sens._engine.terms import CORRELATION, UNIT, Parameter
from bayes_sens._errors import InputError
from bayes_sens.meta import _copas_fit
from bayes_sens.meta._copas_fit import ANGLES, MOST_RHO, Propensity
from bayes_sens.meta._likelihood import PUBLICATION, RandomEffects
from bayes_sens.meta._pooling import Pooled
from bayes_sens.meta._studies import direction

CERTAIN = 1 - 1e-9  # Chances stay this far from 0 and 1, whose probits are infinite.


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
    of_least, of_most = values.get("p_least_precise", 0), values.get("p_most_precise", 1)
    least, most = np.min(of_least), np.max(of_most)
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
            xp.column(xp.ndtri(xp.clip(values[name], 1 - CERTAIN, CERTAIN)))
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
        propensity, covariance, variance = self._moments(values, se)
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

    def limits(self, found: Values, critical: Array) -> tuple[Array, Array]:
        """Return the limits of the likelihood's profile over the correlation."""
        least, greatest = _copas_fit.profile_limits(found["_profile"], critical)
        margin = _copas_fit.local_margin(found["_peak"], critical)
        centre = found["_pooled"]
        return np.minimum(centre - margin, least), np.maximum(centre + margin, greatest)

    def _selective(self, eta: Values) -> Array:
        return eta["p_least_precise"] < 1

    def _unselected(self) -> Values:
        profile = np.outer([self.usual.estimate, self.usual.se, 0], np.ones(len(ANGLES) + 1))
        own = {"rho_fitted": np.nan, "boundary": False, "unpublished": 0.0, "_profile": profile}
        return super()._unselected() | own | {"_peak": np.array([self.usual.se, 0, 0])}

    def _fit(self, eta: Values) -> Values:
        origin, unit = self.likeliest.estimate, self.unit
        found = _copas_fit.fit(
            self.sign * (self.studies.effect - origin) / unit,
            self.studies.se / unit,
            self._propensity(eta, self.studies.se),
            eta["rho_selection"],
            np.sqrt(self.likeliest.tau2) / unit,
            self.usual.se / unit,
        )
        found["_pooled"] = origin + self.sign * unit * found["_pooled"]
        found["_profile"][:, 0] = origin + self.sign * unit * found["_profile"][:, 0]
        found["_profile"][:, 1] *= unit
        found["_peak"][:, :2] *= unit
        found["_se"] *= unit
        found["tau"] *= unit
        found["_loglik"] -= len(self.studies) * np.log(unit)
        return found | self.derived(eta)
