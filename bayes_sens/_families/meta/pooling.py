"""The usual random-effects analysis, and the classical checks for publication bias."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import optimize, special

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError
from bayes_sens._families.meta.studies import Studies

LEAST_DOF = 3  # One dominant study would otherwise leave none, and an endless interval.
TAU_METHODS = {"REML": "REML", "ML": "maximum likelihood", "DL": "DerSimonian–Laird"}


@dataclass(frozen=True)
class Pooled:
    """A weighted mean of the studies at a given between-study variance."""

    studies: Studies
    tau2: float

    @property
    def weights(self) -> Array:
        """The inverse of each study's total variance."""
        return 1 / (self.studies.variance + self.tau2)

    @property
    def estimate(self) -> float:
        """The weighted mean."""
        return float(np.average(self.studies.effect, weights=self.weights))

    @property
    def se(self) -> float:
        """Its standard error."""
        return float(self.weights.sum() ** -0.5)

    @property
    def dof(self) -> float:
        """Satterthwaite's degrees of freedom for the error: the effective studies, less one."""
        effective = self.weights.sum() ** 2 / (self.weights @ self.weights)
        return float(min(max(effective - 1, LEAST_DOF), len(self.studies) - 1))

    @property
    def q(self) -> float:
        """The weighted sum of squares about it."""
        return float(self.weights @ (self.studies.effect - self.estimate) ** 2)

    @property
    def loglik(self) -> float:
        """The log likelihood."""
        return float((np.log(self.weights / (2 * np.pi)).sum() - self.q) / 2)


def pool(studies: Studies, method: str) -> Pooled:
    """Fit the random-effects model."""
    if method != "DL":
        return Pooled(studies, _likeliest_tau2(studies, restricted=method == "REML"))
    excess = Pooled(studies, 0.0).q / (len(studies) - 1) - 1
    return Pooled(studies, max(excess, 0.0) * typical_variance(studies))


def typical_variance(studies: Studies) -> float:
    """Return the within-study variance against which I² measures heterogeneity."""
    weights = 1 / studies.variance
    return float((len(studies) - 1) / (weights.sum() - weights @ weights / weights.sum()))


def _likeliest_tau2(studies: Studies, restricted: bool) -> float:
    """Find every peak of the likelihood, which can have several, and return the highest."""

    def score(tau2: Array | float) -> Array:
        weights = 1 / (studies.variance + xp.column(tau2))
        total = weights.sum(-1)
        residuals = studies.effect - xp.column(weights @ studies.effect / total)
        return (weights**2 * (residuals**2 + xp.column(restricted / total))).sum(-1) - total

    def height(tau2: float) -> float:
        fit = Pooled(studies, tau2)
        return fit.loglik + restricted * np.log(fit.se)

    least = studies.variance.min()
    most = studies.variance.max() + np.ptp(studies.effect) ** 2
    grid = np.append(0, np.geomspace(least / 100, 4 * most, 48))
    rising = score(grid) > 0
    peaks = [
        optimize.brentq(score, grid[i], grid[i + 1], xtol=1e-14 * least)
        for i in np.flatnonzero(rising[:-1] & ~rising[1:])
    ]
    return max([0.0, *np.array(peaks).tolist()], key=height)


def egger_test(studies: Studies) -> dict[str, Any]:
    """Regress the standardised effects on precision, and test the intercept."""
    precision = 1 / studies.se
    dof = len(studies) - 2
    if dof < 1 or np.ptp(precision) <= 1e-9 * precision.max():
        raise InputError("Egger's test needs at least 3 studies, not all equally precise.")
    z = studies.effect * precision
    centred = precision - precision.mean()
    slope = centred @ z / (centred @ centred)
    intercept = z.mean() - slope * precision.mean()
    variance = ((z - intercept - slope * precision) ** 2).sum() / dof
    se = np.sqrt(variance * (1 / len(z) + precision.mean() ** 2 / (centred @ centred)))
    t = intercept / se if se > 1e-10 * np.abs(z).max() else np.nan  # Else it is rounding error.
    p = 2 * special.stdtr(dof, -abs(t))
    return {"intercept": intercept, "se": se, "t": t, "dof": dof, "p_value": p}


def filled(studies: Studies, sign: float, method: str) -> Studies:
    """Add the mirror images that trim-and-fill's L0 estimator calls for."""
    order = np.argsort(sign * studies.effect, kind="stable")
    effect = studies.effect[order]
    variance = studies.variance[order]
    count = len(studies)
    missing = 0
    tried = set()
    centre = 0.0
    while missing not in tried:
        tried.add(missing)
        centre = pool(Studies(effect[: count - missing], variance[: count - missing]), method)
        centre = centre.estimate
        ranks = np.abs(effect - centre).argsort(kind="stable").argsort() + 1
        rank_sum = ranks[sign * (effect - centre) > 0].sum()
        estimate = (4 * rank_sum - count * (count + 1)) / (2 * count - 1)
        missing = int(np.clip(round(estimate), 0, count - 2))
    trimmed = slice(count - missing, None)
    return Studies(
        np.append(effect, 2 * centre - effect[trimmed]), np.append(variance, variance[trimmed])
    )


def worst_bias(usual: Pooled, unpublished: float) -> float:
    """Return the Copas-Jackson bound on the bias that unpublished studies can cause."""
    published = len(usual.studies) / (len(usual.studies) + unpublished)
    return float(xp.mills(special.ndtri(published)) * _bias_unit(usual))


def unpublished_for(usual: Pooled, bias: float) -> float:
    """Invert `worst_bias`."""
    target = bias / _bias_unit(usual)
    if target <= xp.mills(np.float64(30)):
        return 0.0
    if target > 30:
        return np.inf  # More than 1e190 studies.
    probit = np.asarray(optimize.brentq(lambda z: xp.mills(z) - target, -31, 30))
    return float(len(usual.studies) * special.ndtr(-probit) / special.ndtr(probit))


def _bias_unit(usual: Pooled) -> float:
    return float(np.sqrt(usual.weights).sum() / usual.weights.sum())
