"""How far an undetectable misspecification widens an interval (section 6)."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri

from bayes_sens._core.errors import InputError, check_choice, check_number
from bayes_sens._theory.checks import critical, efficiencies, numbers


def k_lambda(lam: ArrayLike) -> Any:
    """Return the widening factor that protects each confidence limit separately (65).

    Parameters
    ----------
    lam : array_like
        The efficiency λ, from 0 to 1.

    Returns
    -------
    float or ndarray
        √λ + √(1 − λ), which is at most √2.
    """
    lam = efficiencies(lam)
    return np.sqrt(lam) + np.sqrt(1 - lam)


def k_star(lam: ArrayLike, level: float = 0.95) -> Any:
    """Return the least widening factor that keeps the conditional coverage at ``level`` (70).

    The coverage is conditional on the working model passing a test on the complete data.

    Parameters
    ----------
    lam : array_like
        The efficiency λ, from 0 to 1.
    level : float
        The confidence level, which is also one minus the size of that test.

    Returns
    -------
    float or ndarray
    """
    lam = efficiencies(lam)
    c = critical(level)
    shift = c * np.sqrt((1 - lam) / np.maximum(lam, 1e-200))
    # Newton's method for the distance from the shifted mean to the nearer limit.
    near = np.maximum(ndtri(level), c - shift)
    for _ in range(50):
        far = near + 2 * shift
        density = (np.exp(-near * near / 2) + np.exp(-far * far / 2)) / np.sqrt(2 * np.pi)
        step = (ndtr(-near) + ndtr(-far) - (1 - level)) / density
        near = np.minimum(near + step, c)
        if (np.abs(step) < 1e-10).all():
            break
    return np.where(lam == 1, 1.0, np.sqrt(1 - lam) + np.sqrt(lam) * near / c)[()]


def k_min(eigenvalues: ArrayLike) -> float:
    """Return the least widening of a confidence ellipsoid that holds the whole region (73).

    Parameters
    ----------
    eigenvalues : array_like
        The eigenvalues of Λ.

    Returns
    -------
    float
        `k_lambda` at the point between the extreme eigenvalues that is nearest one half.
    """
    values = efficiencies(eigenvalues)
    if not values.size:
        raise InputError("eigenvalues is empty; give at least one.")
    return float(k_lambda(np.clip(0.5, values.min(), values.max())))


def pseudovariance(lam: ArrayLike) -> Any:
    """Return the variance that `k_lambda` implies, over the complete-data variance (67).

    Parameters
    ----------
    lam : array_like
        The efficiency λ, from 0 to 1.

    Returns
    -------
    float or ndarray
        1/λ + 2√((1 − λ)/λ): the usual variance, and the allowance for bias.
    """
    with np.errstate(divide="ignore"):
        return k_lambda(lam) ** 2 / efficiencies(lam)


def conditional_coverage(
    k: ArrayLike, lam: ArrayLike, shift: ArrayLike = 0.0, level: float = 0.95
) -> Any:
    """Return a widened interval's coverage, given that a complete-data test passes (68).

    Parameters
    ----------
    k : array_like
        The widening factor.
    lam : array_like
        The efficiency λ.
    shift : array_like
        The mean of the test statistic: ε√n in the worst direction.
    level : float
        The confidence level, which is also one minus the size of the test.

    Returns
    -------
    float or ndarray
    """
    from scipy.integrate import quad

    c = critical(level)

    def one(k: float, lam: float, shift: float) -> float:
        # The statistic piles up at the edge of the acceptance region, so measure from there.
        slope = abs(shift) - c
        peak = max(c - abs(shift), 0)
        depth = min(2 * c, 40 / max(slope, 1e-9))
        lost = np.sqrt(1 - lam)
        kept = np.sqrt(max(lam, 1e-200))

        def weight(x: float) -> float:
            return np.exp(-slope * x - (x * x + peak * peak) / 2)

        def covered(x: float) -> float:
            centre = lost * (c - x)
            return weight(x) * (ndtr((k * c - centre) / kept) - ndtr((-k * c - centre) / kept))

        return quad(covered, 0, depth, epsabs=0, epsrel=1e-9)[0] / quad(weight, 0, depth)[0]

    arguments = numbers("k", k, 0), efficiencies(lam), numbers("shift", shift)
    return np.vectorize(one, otypes=[float])(*arguments)[()]


def unconditional_coverage(
    k: ArrayLike, lam: ArrayLike, shift: ArrayLike = 0.0, level: float = 0.95
) -> Any:
    """Return a widened interval's ordinary coverage, which falls to zero as ``shift`` grows.

    Parameters
    ----------
    k, lam, shift, level
        As for `conditional_coverage`.

    Returns
    -------
    float or ndarray
    """
    limit = numbers("k", k, 0) * critical(level)
    bias = np.sqrt(1 - efficiencies(lam)) * np.abs(numbers("shift", shift))
    return ndtr(limit - bias) - ndtr(-limit - bias)


def power(epsilon: ArrayLike, n: float = 1, level: float = 0.95) -> Any:
    """Return the chance that a test on complete data would detect a misspecification (56).

    Parameters
    ----------
    epsilon : array_like
        Its size. The test knows its direction.
    n : float
        The sample size.
    level : float
        One minus the size of the test.

    Returns
    -------
    float or ndarray
    """
    shift = numbers("epsilon", epsilon) * np.sqrt(check_number("n", n, 0))
    return ndtr(-critical(level) - shift) + ndtr(-critical(level) + shift)


def epsilon_for_power(power: float, n: float = 1, level: float = 0.95) -> float:
    """Return the size of misspecification that complete data would reveal with a given power.

    Parameters
    ----------
    power : float
        The chance of detection, above ``1 - level``.
    n, level
        As for `power`.

    Returns
    -------
    float
    """
    from scipy.optimize import bisect

    c = critical(level)
    power = check_number("power", power, 1 - level, 1)
    shift: Any = bisect(lambda x: ndtr(-c - x) + ndtr(x - c) - power, 0, c + 10)
    return float(shift / np.sqrt(check_number("n", n, 0)))


def matching_sd(lam: ArrayLike, n: float = 1, target: str = "k_star", level: float = 0.95) -> Any:
    """Return the SD of the normal prior on ε whose posterior is as wide as a widened interval.

    In the worst direction a prior SD of s multiplies the variance by 1 + ns²(1 − λ).

    Parameters
    ----------
    lam : array_like
        The efficiency λ, below 1.
    n : float
        The sample size.
    target : {"k_star", "k_lambda", "double_variance"}
        The interval to match.
    level : float
        The confidence level, for ``"k_star"``.

    Returns
    -------
    float or ndarray
    """
    lam = efficiencies(lam)
    factors = {"k_star": k_star(lam, level), "k_lambda": k_lambda(lam), "double_variance": 2**0.5}
    check_choice("target", target, factors)
    if (lam == 1).any():
        raise InputError("λ is 1: nothing is lost, so no prior on epsilon widens the interval.")
    if np.any(factors[target] < 1):
        raise InputError(f"At level {level:g}, k* is below 1 and no prior matches it. Raise level.")
    return np.sqrt((factors[target] ** 2 - 1) / (1 - lam) / check_number("n", n, 0))
