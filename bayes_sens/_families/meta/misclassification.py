"""Error in a binary exposure, alike in cases and controls."""

from dataclasses import dataclass

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.errors import check_number
from bayes_sens._core.terms import UNIT, Parameter
from bayes_sens._data.frames import Frame
from bayes_sens._families.meta.pooling import Pooled


@dataclass(frozen=True)
class Misclassification:
    """Non-differential misclassification of a binary exposure, for log odds ratios.

    The sensitivity parameters are ``sensitivity`` and ``specificity``: the chances that an
    exposed and an unexposed person are recorded as such.

    Parameters
    ----------
    exposed : float or str
        The share of controls who are recorded as exposed, or the column that holds each study's.
    """

    exposed: float | str

    def __post_init__(self) -> None:
        if not isinstance(self.exposed, str):
            object.__setattr__(self, "exposed", check_number("exposed", self.exposed, 0, 1))

    def _read(self, frame: Frame) -> Array:
        if not isinstance(self.exposed, str):
            return np.full(len(frame), self.exposed)
        name = frame.find(self.exposed, "exposed")
        shares = frame.numbers(name)
        frame.require((shares > 0) & (shares < 1), name, "must lie between 0 and 1")
        return shares


class Misclassified:
    """The map from the recorded exposure's pooled log odds ratio to the true exposure's.

    A common true ratio is recorded as a different one in each study, by its share exposed. The map
    finds the true ratio whose recorded ones have the pooled mean.
    """

    def __init__(self, usual: Pooled, exposed: Array) -> None:
        self.controls, group = np.unique(exposed, return_inverse=True)
        self.shares = np.bincount(group, usual.weights) / usual.weights.sum()
        self._typical = float(self.shares @ xp.logit(self.controls))
        limits = self.allowed(np.float64(usual.estimate))
        self.parameters = tuple(
            Parameter(
                name,
                f"the chance that an {who} person is recorded as {who}",
                1.0,
                (float(limits[name][0]), 1.0),
                f"pm.Uniform.dist({(3 + limits[name][0]) / 4:.3g}, 1)",
                UNIT,
                poles=(float(limits[name][0]),),
                source="misclassification",
            )
            for name, who in (("sensitivity", "exposed"), ("specificity", "unexposed"))
        )

    def allowed(self, pooled: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        """Return the limits within which no corrected count is negative."""
        cases = xp.expit(self._typical + pooled)
        return {
            "sensitivity": (xp.maximum(cases, self.controls[-1]), 1.0),
            "specificity": (1 - xp.minimum(cases, self.controls[0]), 1.0),
        }

    def _recorded(self, true: Tensor, sensitivity: Tensor, specificity: Tensor) -> tuple:
        """Return the cases' mean recorded log odds and its slope, keeping a last axis of one."""
        odds = xp.exp(true + _true_log_odds(self.controls, sensitivity, specificity))
        exposed = sensitivity * odds + (1 - specificity)
        unexposed = (1 - sensitivity) * odds + specificity
        slopes = (sensitivity + specificity - 1) * odds / (exposed * unexposed)
        return tuple(xp.dot(x, self.shares[:, None]) for x in (xp.log(exposed / unexposed), slopes))

    def remove(self, pooled: Tensor, values: Values) -> Tensor:
        """Return the true log odds ratio, which is infinite where a corrected count runs out."""
        rates = _rates(values)
        cases = xp.column(self._typical + pooled)
        controls = xp.expit(np.array([self._typical]))
        start = _true_log_odds(xp.expit(cases), *rates) - _true_log_odds(controls, *rates)
        if len(self.controls) == 1:
            return start[..., 0]

        def newton(true: Tensor, cases: Tensor, *rates: Tensor) -> tuple[Tensor, Tensor]:
            recorded, slope = self._recorded(true, *rates)
            step = xp.clip((cases - recorded) / slope, -1.0, 1.0)
            return true + step, ~(abs(step[..., 0]) > 1e-7)

        solved = xp.iterate(newton, start, [cases, *rates], 60)
        return xp.where(abs(start) < np.inf, solved, start)[..., 0]

    def slope(self, pooled: Array, values: Values) -> Array:
        """Return the derivative of `remove`."""
        return (
            1 / self._recorded(xp.column(self.remove(pooled, values)), *_rates(values))[1][..., 0]
        )


def _rates(values: Values) -> list[Tensor]:
    return [xp.column(values[name]) for name in ("sensitivity", "specificity")]


def _true_log_odds(recorded: Tensor, sensitivity: Tensor, specificity: Tensor) -> Tensor:
    exposed = recorded - (1 - specificity)
    unexposed = sensitivity - recorded
    return xp.log(xp.maximum(exposed, 0.0) / xp.maximum(unexposed, 0.0))
