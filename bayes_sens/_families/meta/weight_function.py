"""Selection by any weight function, and the bias that it causes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.errors import InputError, check_number, listing
from bayes_sens._families.meta.likelihood import RandomEffects
from bayes_sens._families.meta.pooling import Pooled
from bayes_sens._families.meta.weight_table import (
    CUTS,
    Weight,
    evaluate,
    plain_steps,
    relative_log,
    tabulate,
)
from bayes_sens._families.meta.weights import (
    STRENGTH,
    WeightedLikelihood,
    expected_shift,
    expected_weight,
)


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
    effect = check_number("effect", effect)
    x = np.ravel(sd)
    if x.dtype.kind not in "iuf" or not x.size or not (np.isfinite(x) & (x > 0)).all():
        raise InputError(f"sd holds {listing(x)}; give positive numbers.")
    cuts, weights = plain_steps(weight, x, effect, x, 8 * CUTS)
    z = (effect - cuts) / x[:, None]
    chance = expected_weight(z, weights)
    shift = expected_shift(z, weights)
    if not (chance > 0).all():
        raise InputError(f"weight is zero for every likely result at sd {listing(x[chance <= 0])}.")
    copies = 1 / chance if published else 1.0
    return float((copies * shift / x).sum() / (copies * chance / x**2).sum())


class FunctionLikelihood(WeightedLikelihood):
    """Effects whose chance of publication is a power of the user's function."""

    parameters = (STRENGTH,)

    def __init__(self, usual: Pooled, weight: Weight) -> None:
        studies = usual.studies
        self.weight = weight
        own = evaluate(weight, studies.effect, studies.se)
        if (own == 0).any():
            raise InputError(
                f"weight(t, x) is zero for the published studies in rows "
                f"{listing(np.flatnonzero(own == 0))}. Give them a positive weight."
            )
        sd = usual.weights**-0.5
        self.table, self.top = tabulate(weight, studies.se, usual.estimate, sd, own.max())
        # Sums that start from the smaller end keep their precision.
        first, last = np.exp(self.table.logs[:, [0, -1]]).sum(0)
        if first < last:
            self.sign = -1.0
            self.table = self.table.mirrored()
        self.own = relative_log(own, self.top)
        super().__init__(usual, self.table.cuts)

    def _cell_log_weights(self, values: Values) -> Tensor:
        return self.table.log_weights(values[STRENGTH.name])

    def _log_weight(self, effect: Tensor, se: Array, values: Values) -> Tensor:
        if xp.is_symbolic(effect) or effect is self.studies.effect:
            stated = self.own  # A PyMC model cannot call the function; it sees only these data.
        else:
            stated = relative_log(evaluate(self.weight, effect, se), self.top)
        return xp.column(values[STRENGTH.name]) * stated
