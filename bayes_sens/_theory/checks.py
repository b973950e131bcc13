"""Checks on the arguments of the plain functions."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import ndtri

from bayes_sens._core.errors import InputError, check_number, listing

type Array = NDArray[Any]

ROUNDING = 1e-6  # An efficiency this close to 1 is 1.


def numbers(argument: str, value: Any, low: float = -np.inf, high: float = np.inf) -> Array:
    """Return finite numbers that lie between two limits, ends included."""
    try:
        array = np.array(value, dtype=float)
    except TypeError, ValueError:
        raise InputError(f"{argument} is {value!r:.80}; give numbers.") from None
    if (bad := ~(np.isfinite(array) & (array >= low) & (array <= high))).any():
        raise InputError(
            f"{argument} holds {listing(array[bad])}; give finite numbers from {low:g} to {high:g}."
        )
    return array


def check_labels(**arguments: Any) -> None:
    """Refuse pandas objects that name the parameters in different orders."""
    axes = {
        name: value.keys()
        for name, value in arguments.items()
        if isinstance(value, pd.Series | pd.DataFrame)
    }
    labels = {name: tuple(axis) for name, axis in axes.items() if axis.dtype.kind not in "iu"}
    if len(set(labels.values())) > 1:
        orders = "; ".join(f"{name} has {listing(own)}" for name, own in labels.items())
        raise InputError(f"The labels disagree: {orders}. Put them in one order.")


def efficiencies(lam: Any) -> Array:
    """Return values of λ, forgiving rounding error above 1."""
    return np.minimum(numbers("lam", lam, 0, 1 + ROUNDING), 1)


def critical(level: float) -> float:
    """Return the two-sided normal critical value."""
    return float(ndtri((1 + check_number("level", level, 0, 1)) / 2))


def inverse(argument: str, information: Any) -> Array:
    """Invert an information given as a matrix, its diagonal or one number."""
    matrix = np.atleast_1d(numbers(argument, information))
    matrix = np.diag(matrix) if matrix.ndim == 1 else matrix
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.size:
        raise InputError(f"{argument} has shape {matrix.shape}; give a square matrix.")
    if (np.diag(matrix) > 0).all():
        scale = np.outer(*2 * [np.sqrt(np.diag(matrix))])
        unit = matrix / scale
        if np.abs(unit - unit.T).max() > 1e-6:
            raise InputError(f"{argument} is not symmetric, as an information matrix must be.")
        if np.linalg.eigvalsh(unit)[0] > 1e-14:
            return np.linalg.inv((unit + unit.T) / 2) / scale
    raise InputError(
        f"{argument} is not positive definite, so some parameter is not identified. Fix that "
        "parameter at a value and leave it out."
    )


def covariances(complete: Any, incomplete: Any) -> tuple[Array, Array]:
    """Invert both informations, and refuse a pair in which hiding data adds information."""
    check_labels(complete=complete, incomplete=incomplete)
    full = inverse("complete", complete)
    seen = inverse("incomplete", incomplete)
    if full.shape != seen.shape:
        raise InputError(f"complete has shape {full.shape} but incomplete has {seen.shape}.")
    if (largest := spectrum(full, seen)[0][-1]) > 1 + ROUNDING:
        raise InputError(
            f"incomplete holds more information than complete (λ = {largest:.6g}), which is "
            "impossible. Give informations, not variances, with the complete one first."
        )
    return full, seen


def spectrum(complete: Array, observed: Array) -> tuple[Array, Array]:
    """Return the ascending eigenvalues of Λ, and their contrasts as columns, from covariances.

    Each contrast has unit observed variance. Those with none are left out.
    """
    sd = np.sqrt(np.diag(observed))
    sd = np.where(sd > 0, sd, 1.0)
    variance, axes = np.linalg.eigh(observed / np.outer(sd, sd))
    kept = variance > 1e-13 * variance[-1]
    whitener = axes[:, kept] / np.sqrt(variance[kept]) / sd[:, None]
    values, rotation = np.linalg.eigh(whitener.T @ complete @ whitener)
    return values, whitener @ rotation


def weights_of(contrast: Any, size: int) -> Array:
    """Return a contrast's weights. With one parameter it may be left out."""
    if contrast is None and size == 1:
        return np.ones(1)
    weights = np.zeros(0) if contrast is None else np.atleast_1d(numbers("contrast", contrast))
    if weights.shape != (size,) or not weights.any():
        raise InputError(f"contrast is {contrast!r}; give {size} weights, not all zero.")
    return weights
