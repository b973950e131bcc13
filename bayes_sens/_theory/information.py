"""The information that incomplete data lose, and the bias that this lets in (sections 2 to 5)."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayes_sens._core.errors import InputError, check_number
from bayes_sens._theory.checks import (
    ROUNDING,
    Array,
    check_labels,
    covariances,
    efficiencies,
    inverse,
    numbers,
    spectrum,
    weights_of,
)


def efficiency_matrix(complete: ArrayLike, incomplete: ArrayLike) -> Array:
    """Return Λ, the incomplete-data information relative to the complete (5).

    Parameters
    ----------
    complete, incomplete : array_like
        The informations I_Z and I_Y: matrices, their diagonals, or numbers.

    Returns
    -------
    ndarray
        I_Y^½ I_Z⁻¹ I_Y^½, with symmetric roots.
    """
    full, seen = covariances(complete, incomplete)
    values, contrasts = spectrum(full, seen)
    # The contrasts are I_Y^½ times Λ's eigenvectors, which the polar decomposition recovers.
    left, _, right = np.linalg.svd(contrasts)
    vectors = left @ right
    return vectors * values @ vectors.T


def eigenvalues(complete: ArrayLike, incomplete: ArrayLike) -> Array:
    """Return the eigenvalues of Λ in ascending order. Every contrast's λ lies between the ends.

    Parameters
    ----------
    complete, incomplete : array_like
        As for `efficiency_matrix`.

    Returns
    -------
    ndarray
    """
    return np.clip(spectrum(*covariances(complete, incomplete))[0], 0, 1)


def efficiency(
    complete: ArrayLike, incomplete: ArrayLike, contrast: ArrayLike | None = None
) -> float:
    """Return λ: a contrast's variance with complete data over its variance as observed.

    Parameters
    ----------
    complete, incomplete : array_like
        As for `efficiency_matrix`.
    contrast : array_like, optional
        The weights d of the target d'θ. Not needed with one parameter.

    Returns
    -------
    float
    """
    check_labels(complete=complete, incomplete=incomplete, contrast=contrast)
    full, seen = covariances(complete, incomplete)
    d = weights_of(contrast, len(full))
    return min(float(d @ full @ d / (d @ seen @ d)), 1.0)


def worst_contrast(complete: ArrayLike, incomplete: ArrayLike) -> Array:
    """Return the contrast with the least efficiency, which is the most open to bias.

    Parameters
    ----------
    complete, incomplete : array_like
        As for `efficiency_matrix`.

    Returns
    -------
    ndarray
        Weights of unit length, the largest of them positive.
    """
    d = spectrum(*covariances(complete, incomplete))[1][:, 0]
    return d / np.linalg.norm(d) * np.sign(d[np.abs(d).argmax()])


def _influence_gap(complete: Any, incomplete: Any, weights: Any) -> tuple[Array, Array, Array]:
    """Return I_Y⁻¹s_Y − I_Z⁻¹s_Z at each point, the points' probabilities, and I_Y⁻¹."""
    check_labels(complete_scores=complete, incomplete_scores=incomplete)
    full = np.atleast_1d(numbers("complete_scores", complete))
    seen = np.atleast_1d(numbers("incomplete_scores", incomplete))
    mass = np.ones(len(full)) if weights is None else numbers("weights", weights, 0)
    if full.shape != seen.shape or full.ndim > 2 or mass.shape != (len(full),) or not mass.any():
        raise InputError(
            f"The scores have shapes {full.shape} and {seen.shape}, and the weights {mass.shape}. "
            "Give one row of each score, and one weight, for each point; not all weights zero."
        )
    mass = mass / mass.sum()
    full, seen = (s.reshape(len(s), -1) - mass @ s.reshape(len(s), -1) for s in (full, seen))
    variance = inverse("The variance of incomplete_scores", seen.T * mass @ seen)
    gap = seen @ variance - full @ inverse("The variance of complete_scores", full.T * mass @ full)
    return gap, mass, variance


def standardise(direction: Any, mass: Array) -> Array:
    """Give a direction's values mean 0 and variance 1 under the points' probabilities."""
    u = numbers("direction", direction)
    if u.shape != mass.shape or np.ptp(u[mass > 0]) == 0:
        raise InputError(f"direction needs a value at each of {len(mass)} points, not all equal.")
    u = u - mass @ u
    return u / np.sqrt(mass @ u**2)


def bias(
    direction: ArrayLike,
    complete_scores: ArrayLike,
    incomplete_scores: ArrayLike,
    epsilon: float = 1.0,
    weights: ArrayLike | None = None,
) -> Array:
    """Return the first-order bias when the truth is the working model times exp(εu) (20).

    Parameters
    ----------
    direction : array_like
        u at each point, a point being a draw or a cell of the complete data under the working
        model. It is standardised to mean 0 and variance 1.
    complete_scores, incomplete_scores : array_like
        The scores s_Z and s_Y, with a row for each point and a column for each parameter.
    epsilon : float
        The size of the misspecification.
    weights : array_like, optional
        The points' probabilities, equal unless given.

    Returns
    -------
    ndarray
        What the incomplete data estimate, minus what the complete data would.
    """
    gap, mass, _ = _influence_gap(complete_scores, incomplete_scores, weights)
    return check_number("epsilon", epsilon) * (mass * standardise(direction, mass)) @ gap


def worst_direction(
    complete_scores: ArrayLike,
    incomplete_scores: ArrayLike,
    contrast: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> Array:
    """Return the direction that biases a contrast most (27).

    Parameters
    ----------
    complete_scores, incomplete_scores, weights : array_like
        As for `bias`.
    contrast : array_like, optional
        As for `efficiency`.

    Returns
    -------
    ndarray
        u at each point: of mean 0 and variance 1, and orthogonal to the complete-data score.
    """
    if isinstance(complete_scores, pd.DataFrame):
        check_labels(complete_scores=complete_scores, contrast=contrast)
    gap, mass, variance = _influence_gap(complete_scores, incomplete_scores, weights)
    d = weights_of(contrast, gap.shape[1])
    if mass @ (gap @ d) ** 2 <= ROUNDING * d @ variance @ d:
        raise InputError("This contrast loses no information, so no direction biases it.")
    return standardise(gap @ d, mass)


def bias_bound(lam: ArrayLike, epsilon: ArrayLike, n: float = 1) -> Any:
    """Return the largest bias over all directions, in standard errors: ``|ε|√(n(1 − λ))``.

    With a contrast's λ this is the root of (25). With the least eigenvalue of Λ it bounds every
    contrast at once, and at ``n=1`` its square is the bound (23) on b'I_Y b.

    Parameters
    ----------
    lam : array_like
        The efficiency λ.
    epsilon : array_like
        The size of the misspecification.
    n : float
        The sample size.

    Returns
    -------
    float or ndarray
    """
    lost = check_number("n", n, 0) * (1 - efficiencies(lam))
    return np.abs(numbers("epsilon", epsilon)) * np.sqrt(lost)


def mcar_bound(response_rate: ArrayLike, s_mcar: ArrayLike, n: float = 1) -> Any:
    """Return the largest bias from assuming MCAR, in standard errors (29, 30).

    Parameters
    ----------
    response_rate : array_like
        The probability ψ that a value is observed.
    s_mcar : array_like
        The SD, over the values, of the log odds of being observed.
    n : float
        The sample size, counting those missing.

    Returns
    -------
    float or ndarray
    """
    psi = numbers("response_rate", response_rate, 0, 1)
    return bias_bound(psi, numbers("s_mcar", s_mcar, 0) * np.sqrt(psi * (1 - psi)), n)


def mar_bound(lam: ArrayLike, s_mar: ArrayLike, n: float = 1) -> Any:
    """Return the largest bias from assuming MAR, in standard errors (31).

    Parameters
    ----------
    lam : array_like
        The least eigenvalue of Λ, or a contrast's λ.
    s_mar : array_like
        The root of the mean variance, given what is observed, of the log ratio of a pattern's
        true probability to its probability under MAR (32).
    n : float
        The sample size.

    Returns
    -------
    float or ndarray
    """
    with np.errstate(divide="ignore"):
        return bias_bound(lam, numbers("s_mar", s_mar, 0), n) / np.sqrt(efficiencies(lam))


def confounding_bound(lam: ArrayLike, s_ran: ArrayLike, n: float = 1) -> Any:
    """Return the largest bias from assuming a randomised treatment, in standard errors (5.2).

    Parameters
    ----------
    lam : array_like
        The least eigenvalue of Λ. In a linear model, one minus the squared partial correlation
        of the outcome with the confounder.
    s_ran : array_like
        The SD of log p(confounder given treatment) / p(confounder). For normal variables it is
        their correlation, to first order.
    n : float
        The sample size.

    Returns
    -------
    float or ndarray
    """
    return bias_bound(lam, numbers("s_ran", s_ran, 0), n)
