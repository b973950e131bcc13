"""Selection by any weight function, and the bias that it causes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Tensor, Values
from bayes_sens._errors import InputError, check_number, check_size, listing
from bayes_sens.meta._likelihood import RandomEffects
from bayes_sens.meta._pooling import Pooled
from bayes_sens.meta._weights import (
    LEAST_LOG_WEIGHT,
    STRENGTH,
    WeightedLikelihood,
    expected_shift,
    expected_weight,
)

type Weight = Callable[[Array, Array], Any]

CUTS, MOST_STUDIES = 128, 5000


@dataclass(frozen=True)
class WeightFunction:
    """Publication with a chance proportional to any function of a study's result.

    The sensitivity parameter is ``selection_strength``, the power to which the function is
    raised: 0 is no selection, and 1 is the function as written.

    Parameters
    ----------
    weight : callable
        ``weight(t, x)`` takes NumPy arrays of effects (logs, for ratios) and their reported
        standard errors, and returns bounded weights that are not negative. It may jump.
    """

    weight: Weight

    def __post_init__(self) -> None:
        if not callable(self.weight):
            raise InputError(f"weight is {self.weight!r}; give a function w(t, x).")

    def _likelihood(self, usual: Pooled) -> RandomEffects:
        return FunctionLikelihood(usual, self.weight)


def selection_bias(weight: Weight, effect: float, sd: ArrayLike, published: bool = True) -> float:
    """Return the bias of the weighted mean under selection: (51) of Copas and Eguchi (2005).

    Parameters
    ----------
    weight : callable
        ``weight(t, x)``, the chance that a study with estimate ``t`` and SD ``x`` is published.
    effect : float
        The true effect.
    sd : array_like
        Each study's total SD, within and between studies.
    published : bool
        Whether ``sd`` describes the published studies, or all that were done.

    Returns
    -------
    float
    """
    effect, x = check_number("effect", effect), np.ravel(sd)
    if x.dtype.kind not in "iuf" or not x.size or not (np.isfinite(x) & (x > 0)).all():
        raise InputError(f"sd holds {listing(x)}; give positive numbers.")
    cuts, weights = _tabulate(weight, x, effect, x, 8 * CUTS)
    z = (effect - cuts) / x[:, None]
    chance, shift = expected_weight(z, weights), expected_shift(z, weights)
    if not (chance > 0).all():
        raise InputError(f"weight is zero for every likely result at sd {listing(x[chance <= 0])}.")
    copies = 1 / chance if published else 1.0
    return float((copies * shift / x).sum() / (copies * chance / x**2).sum())


def evaluate(weight: Weight, effect: Array, se: Array) -> Array:
    """Call a user's weight function, and check what it returns."""
    effect, se = (np.array(a, dtype=float) for a in np.broadcast_arrays(effect, se))
    try:
        with np.errstate(all="ignore"):
            values = np.broadcast_to(np.asarray(weight(effect, se), dtype=float), effect.shape)
    except (TypeError, ValueError) as error:
        raise InputError(
            "weight(t, x) must take two NumPy arrays and return one of the same shape; use "
            f"np.where in place of if. It failed with: {error}"
        ) from error
    if (bad := ~(np.isfinite(values) & (values >= 0))).any():
        raise InputError(
            f"weight(t, x) is {values[bad][0]:g} at t = {effect[bad][0]:g}, x = {se[bad][0]:g}. "
            "It must be finite and not negative."
        )
    return values


def _tabulate(
    weight: Weight, se: Array, centre: float, sd: Array, count: int
) -> tuple[Array, Array]:
    """Return falling cuts for each study, and the weights between and beyond them.

    The cuts gather where the weight changes, so that they close in on any jump.
    """
    check_size("studies under a weight function", len(se), MOST_STUDIES, "Use StepSelection.")
    cuts, weights = np.empty((len(se), count)), np.empty((len(se), count + 1))
    reach, parts = np.arcsinh(30.0), np.arange(8) / 8
    for j in range(len(se)):
        places = np.linspace(reach, -reach, count)
        for _ in range(5):
            fine = np.append(places[:-1, None] + np.diff(places)[:, None] * parts, places[-1])
            values = evaluate(weight, centre + sd[j] * np.sinh(fine), se[j])
            change = np.abs(np.diff(np.sqrt(values)))
            # Changes count for most near the centre, where the results are likely to fall.
            change /= np.cosh(fine[1:])
            length = change / (change.sum() or 1) - np.diff(fine) / (4 * reach)
            travelled = np.append(0, np.cumsum(length))
            places = np.interp(np.linspace(0, travelled[-1], count), travelled, fine)
        cuts[j] = centre + sd[j] * np.sinh(places)
        middles = np.concatenate([cuts[j, :1], (cuts[j, 1:] + cuts[j, :-1]) / 2, cuts[j, -1:]])
        weights[j] = evaluate(weight, middles, se[j])
    return cuts, weights


class FunctionLikelihood(WeightedLikelihood):
    """Effects whose chance of publication is a power of the user's function."""

    parameters = (STRENGTH,)

    def __init__(self, usual: Pooled, weight: Weight) -> None:
        studies, self.weight = usual.studies, weight
        own = evaluate(weight, studies.effect, studies.se)
        if (own == 0).any():
            raise InputError(
                f"weight(t, x) is zero for the published studies in rows "
                f"{listing(np.flatnonzero(own == 0))}. Give them a positive weight."
            )
        cuts, weights = _tabulate(weight, studies.se, usual.estimate, usual.weights**-0.5, CUTS)
        self.top = max(weights.max(), own.max())
        # Sums that start from the smaller end keep their precision.
        if weights[:, 0].sum() < weights[:, -1].sum():
            self.sign, cuts, weights = -1.0, -cuts[:, ::-1], weights[:, ::-1]
        self.cells, self.own = self._relative_log(weights), self._relative_log(own)
        super().__init__(usual, cuts)

    def _relative_log(self, weights: Array) -> Array:
        return np.log(np.maximum(weights / self.top, np.exp(LEAST_LOG_WEIGHT)))

    def _cell_log_weights(self, values: Values) -> Tensor:
        return xp.column(xp.column(values[STRENGTH.name])) * self.cells

    def _log_weight(self, effect: Tensor, se: Array, values: Values) -> Tensor:
        if xp.is_symbolic(effect) or effect is self.studies.effect:
            stated = self.own  # A PyMC model cannot call the function; it sees only these data.
        else:
            stated = self._relative_log(evaluate(self.weight, effect, se))
        return xp.column(values[STRENGTH.name]) * stated
