"""Priors on sensitivity parameters, from what an expert can say.

Each function returns ordinary PyMC distributions, which ``fit`` and ``model`` take as they are.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike
from scipy import optimize, special

from bayes_sens._core.arrays import Array, Tensor
from bayes_sens._core.errors import InputError, check_number
from bayes_sens._core.terms import POSITIVE, REAL, UNIT
from bayes_sens._priors.distribution import Distribution
from bayes_sens._priors.interpreter import using_pytensor
from bayes_sens._priors.priors import Stated, as_prior
from bayes_sens._priors.ratios import log_ratios, marked

__all__ = ["between", "correlated", "from_benchmark", "ratio"]


def between(
    low: float, high: float, probability: float = 0.95, *, within: tuple[float, float] = REAL
) -> Tensor:
    """Return a prior that puts a given probability between two values.

    Parameters
    ----------
    low, high : float
        The ends of the interval. The rest of the probability is split equally on either side,
        unless one end is a limit of ``within``: then the density peaks there.
    probability : float
        How sure the expert is.
    within : (float, float)
        The values that are possible, such as ``(-1, 1)`` for a correlation.

    Returns
    -------
    TensorVariable
        A normal distribution; a log-normal within ``(0, inf)``, a beta within ``(0, 1)``, and
        otherwise a truncated normal.

    Examples
    --------
    "Those who dropped out score between 0 and 8 points higher, 95% sure":

    >>> delta = between(0, 8)
    """
    low = check_number("low", low)
    high = check_number("high", high)
    probability = check_number("probability", probability, 0, 1)
    if np.shape(within) != (2,) or np.asarray(within).dtype.kind not in "iuf":
        raise InputError(f'within is {within!r}; give two numbers, with float("inf") for no limit.')
    if not within[0] <= low < high <= within[1]:
        raise InputError(f"Give low < high, both within {within}; they are {low:g} and {high:g}.")
    within = (within[0], within[1])
    z = special.ndtri((1 + probability) / 2)
    if (low, high) == within:
        raise InputError("That interval holds every possible value. Use pm.Uniform.dist for it.")
    if low == within[0] or high == within[1]:
        return _from_limit(low if low == within[0] else high, high - low, probability, within)
    if within == REAL:
        return pm.Normal.dist((low + high) / 2, (high - low) / (2 * z))
    if within == POSITIVE:
        return pm.LogNormal.dist(np.log(low * high) / 2, np.log(high / low) / (2 * z))
    ends = np.array([low, high])
    width = (high - low) / (2 * z)
    if within == UNIT:
        size = ends.mean() * (1 - ends.mean()) / width**2
        start = np.log([size * ends.mean(), size * (1 - ends.mean())])
        shapes = _match(lambda x: special.betainc(*np.exp(x), ends), start, z)
        return pm.Beta.dist(*np.exp(shapes))

    def moments(x: Array) -> tuple[float, float]:
        return ends.mean() + width * x[0], width * np.exp(x[1])

    found = _match(lambda x: _truncated_cdf(ends, *moments(x), within), np.zeros(2), z)
    return _truncated(*moments(found), within)


def ratio(low: float, high: float, probability: float = 0.95) -> Tensor:
    """Return a prior that is normal on a ratio's log, from limits on the ratio.

    It suits a log odds ratio or a log hazard ratio. Given to a parameter that is itself a ratio,
    such as ``selection_ratio``, it becomes the log-normal with the same limits. Any other
    parameter, such as a shift in the outcome's units or a correlation, refuses it.

    Parameters
    ----------
    low, high : float
        The limits of the ratio itself.
    probability : float
        How sure the expert is.

    Examples
    --------
    "Non-responders' odds are between half and three times responders', 95% sure":

    >>> delta = ratio(0.5, 3)
    """
    low = check_number("low", low, 0)
    high = check_number("high", high, low)
    mean, sd = Distribution(between(np.log(low), np.log(high), probability)).arguments
    return pm.Normal.dist(marked(mean, log_ratio=True), sd)


@using_pytensor()
def correlated(priors: Mapping[str, Any], correlation: ArrayLike) -> dict[tuple[str, ...], Tensor]:
    """Join normal priors into one with a correlation, such as between a trial's arms.

    Parameters
    ----------
    priors : mapping
        A normal prior for each parameter. Each keeps its mean and its spread.
    correlation : float or matrix
        One correlation for every pair, or a matrix in the order of ``priors``.

    Returns
    -------
    dict
        One entry, from the tuple of names to a multivariate normal. Pass it to ``fit``, joined
        with ``|`` to any other priors.
    """
    if not isinstance(priors, Mapping) or (size := len(priors)) < 2:
        raise InputError("Give a mapping with a normal prior for each of two or more parameters.")
    mean, sd = np.transpose([_normal(name, prior) for name, prior in priors.items()])
    matrix = np.asarray(correlation)
    if not matrix.ndim:
        matrix = np.where(np.eye(size), 1, check_number("correlation", matrix.item(), -1, 1))
    if not (
        matrix.shape == (size, size)
        and matrix.dtype.kind in "iuf"
        and np.allclose(matrix, matrix.T)
        and np.allclose(np.diag(matrix), 1)
        and np.linalg.eigvalsh(matrix)[0] > 1e-10
    ):
        raise InputError(
            f"No {size} parameters can have the correlation {correlation!r}. Give a number above "
            f"{-1 / (size - 1):.3g}, or a positive definite matrix with ones on its diagonal."
        )
    mean = marked(mean, log_ratio=[log_ratios(prior) for prior in priors.values()])
    return {tuple(priors): pm.MvNormal.dist(mean, cov=matrix * np.outer(sd, sd))}


def from_benchmark(
    problem: Any, covariate: str, times: float = 1.0, probability: float = 0.95
) -> dict[str, Tensor]:
    """Return priors that say the bias is probably no stronger than an observed covariate.

    Each parameter's prior is symmetric about its null, and puts ``probability`` on departures
    no larger than the benchmark's. The parameters are independent.

    Parameters
    ----------
    problem : Problem
        One with a ``benchmark`` method.
    covariate : str
        The covariate to compare with.
    times : float
        How many times as strong as that covariate.
    probability : float
        How sure the expert is, for each parameter.

    Returns
    -------
    dict
        A prior for each benchmarked parameter, ready for ``fit``.
    """
    if not hasattr(problem, "benchmark"):
        raise InputError(f"A {type(problem).__name__} has no benchmark. Use bs.prior.between.")
    benchmark = problem.benchmark(covariate, times)
    priors = {}
    for name, parameter in problem.parameters.items():
        if name in benchmark:
            reach = float(np.abs(np.asarray(benchmark[name]) - parameter.null).max())
            if reach < 1e-9 * parameter.scale:
                raise InputError(f"{covariate!r} implies no departure in {name}. Choose another.")
            ends = parameter.null - reach, parameter.null + reach
            priors[name] = between(*ends, probability, within=parameter.support)
    return priors


def _normal(name: str, given: Any) -> list[float]:
    prior = as_prior(name, given, (), REAL)
    if not (
        isinstance(prior, Stated)
        and isinstance(prior.distribution.op, pm.Normal)
        and prior.distribution.is_plain
    ):
        raise InputError(f"The prior on {name} is {prior}; only normal priors can be correlated.")
    return [x.item() for x in prior.distribution.arguments]


def _truncated(mean: float, sd: float, within: tuple[float, float]) -> Tensor:
    lower, upper = (end if np.isfinite(end) else None for end in within)
    return pm.TruncatedNormal.dist(mean, sd, lower=lower, upper=upper)


def _truncated_cdf(x: Any, mean: float, sd: float, within: tuple[float, float]) -> Array:
    first, last = special.ndtr((np.array(within) - mean) / sd)
    return (special.ndtr((x - mean) / sd) - first) / (last - first)


def _from_limit(limit: float, reach: float, mass: float, within: tuple[float, float]) -> Tensor:
    """Return a half-normal from one limit, with the given mass within reach of it."""
    room = (within[1] - within[0]) / reach

    def excess(z: float) -> float:
        return special.erf(z / np.sqrt(2)) / special.erf(room * z / np.sqrt(2)) - mass

    if excess(1e-6) >= 0:
        raise _too_wide()
    z: Any = optimize.brentq(excess, 1e-6, 40)
    return _truncated(limit, reach / z, within)


def _match(cdf: Any, start: Array, z: float) -> Array:
    """Find the two arguments at which a distribution function gives the scores -z and z."""
    with np.errstate(all="ignore"):
        found = optimize.root(lambda x: special.ndtri(cdf(x)) - [-z, z], start, method="lm")
    if not np.abs(found.fun).max() < 1e-6:
        raise _too_wide()
    return found.x


def _too_wide() -> InputError:
    return InputError(
        "No bell-shaped prior within those limits puts that probability on that interval. Narrow "
        "the interval, raise the probability, or give a PyMC distribution of your own."
    )
