"""Error in a binary exposure, alike in cases and controls."""

from dataclasses import dataclass

import numpy as np

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Tensor, Values
from bayes_sens._engine.terms import UNIT, Parameter
from bayes_sens._errors import check_number
from bayes_sens._input.frames import Frame
from bayes_sens.meta._pooling import Pooled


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
    """The map from the recorded exposure's log odds ratio to the true exposure's."""

    def __init__(self, usual: Pooled, exposed: Array) -> None:
        self.controls, group = np.unique(exposed, return_inverse=True)
        self.shares = np.bincount(group, usual.weights) / usual.weights.sum()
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

    def _cases(self, pooled: Tensor) -> Tensor:
        """Return the share of cases who are recorded as exposed."""
        return xp.expit(xp.logit(self.controls) + xp.column(pooled))

    def allowed(self, pooled: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        """Return the limits within which no corrected count is negative."""
        cases = self._cases(pooled)
        return {
            "sensitivity": (xp.maximum(cases[..., -1], self.controls[-1]), 1.0),
            "specificity": (1 - xp.minimum(cases[..., 0], self.controls[0]), 1.0),
        }

    @staticmethod
    def _true_shares(recorded: Tensor, values: Values) -> tuple[Tensor, Tensor]:
        """Return the truly exposed and unexposed shares, up to a common factor."""
        exposed = recorded - (1 - xp.column(values["specificity"]))
        unexposed = xp.column(values["sensitivity"]) - recorded
        return xp.maximum(exposed, 0.0), xp.maximum(unexposed, 0.0)

    def remove(self, pooled: Tensor, values: Values) -> Tensor:
        """Return the true log odds ratio, which is infinite where a corrected count runs out."""
        a, b = self._true_shares(self._cases(pooled), values)
        c, d = self._true_shares(self.controls, values)
        return (xp.log(a * d / (b * c)) * self.shares).sum(-1)

    def slope(self, pooled: Array, values: Values) -> Array:
        """Return the derivative of `remove`."""
        cases = self._cases(pooled)
        exposed, unexposed = self._true_shares(cases, values)
        return (cases * (1 - cases) * (1 / exposed + 1 / unexposed)) @ self.shares
