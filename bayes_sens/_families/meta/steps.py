"""Selection on the p-value."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.errors import InputError, check_size
from bayes_sens._core.terms import Parameter
from bayes_sens._families.meta.likelihood import PUBLICATION, RandomEffects
from bayes_sens._families.meta.pooling import Pooled
from bayes_sens._families.meta.studies import direction
from bayes_sens._families.meta.weights import STRENGTH, WeightedLikelihood

MOST_STEPS = 50


@dataclass(frozen=True)
class StepSelection:
    """Publication that depends on a study's one-sided p-value.

    With one step, the sensitivity parameter is ``selection_ratio``: how much likelier a
    significant result is to be published. With several, each has its own ratio,
    ``selection_ratio_1`` and so on, unless ``weights`` gives the whole shape.

    Parameters
    ----------
    favours : {"positive", "negative"}
        The direction in which the p-values are one-sided.
    steps : sequence of float
        Rising p-values at which the chance of publication changes. The default is significance
        at the two-sided 5% level. A closing 1 may be included.
    weights : sequence of float, optional
        The relative chance of publication below each step, and above the last. The sensitivity
        parameter is then ``selection_strength``: 0 is no selection, and 1 is these weights.
    """

    favours: str
    steps: Sequence[float] = (0.025,)
    weights: Sequence[float] | None = None

    def __post_init__(self) -> None:
        direction(self.favours)
        steps = _numbers("steps", self.steps)
        steps = steps[:-1] if steps[-1] == 1 else steps
        check_size("steps", len(steps), MOST_STEPS, "Use bs.meta.WeightFunction.")
        if not len(steps) or (np.diff([0, *steps, 1]) <= 0).any():
            raise InputError(f"steps is {self.steps!r}; give rising p-values between 0 and 1.")
        object.__setattr__(self, "steps", tuple(steps.tolist()))
        if self.weights is not None:
            weights = _numbers("weights", self.weights)
            if len(weights) != len(steps) + 1 or weights.min() <= 0 or not np.ptp(weights):
                raise InputError(
                    f"weights is {self.weights!r}; give {len(steps) + 1} positive numbers, not "
                    "all equal: one for each interval of p-values."
                )
            object.__setattr__(self, "weights", tuple(weights.tolist()))

    def _likelihood(self, usual: Pooled) -> RandomEffects:
        return StepLikelihood(usual, self)


def _numbers(argument: str, given: Any) -> Array:
    values = np.atleast_1d(given)
    if values.dtype.kind not in "iuf" or values.shape != (max(values.size, 1),):
        raise InputError(f"{argument} is {given!r}; give a list of numbers.")
    if not np.isfinite(values).all():
        raise InputError(f"{argument} is {given!r}; give finite numbers.")
    return values.astype(float)


def _ratio_parameter(name: str, step: float, favours: str) -> Parameter:
    meaning = (
        f"how much likelier a {favours} result is to be published with a one-sided p-value just "
        f"below {step:g} than just above"
    )
    span = (1.0, np.inf)
    suggestion = "pm.Uniform.dist(1, 5)"
    return Parameter(name, meaning, 1.0, span, suggestion, span, source=PUBLICATION)


class StepLikelihood(WeightedLikelihood):
    """Effects whose chance of publication is a step function of the p-value."""

    def __init__(self, usual: Pooled, selection: StepSelection) -> None:
        self.sign = direction(selection.favours)
        steps = selection.steps
        self.thresholds = -special.ndtri(steps)
        self.shape = None
        if selection.weights is None:
            suffixes = [f"_{i + 1}" for i in range(len(steps))] if len(steps) > 1 else [""]
            self.parameters = tuple(
                _ratio_parameter(f"selection_ratio{suffix}", step, selection.favours)
                for suffix, step in zip(suffixes, steps, strict=True)
            )
        else:
            self.parameters = (STRENGTH,)
            self.shape = np.log(selection.weights) - np.log(max(selection.weights))
        super().__init__(usual, np.outer(usual.studies.se, self.thresholds))

    def _cell_log_weights(self, values: Values) -> Tensor:
        if self.shape is not None:
            return (xp.column(values[STRENGTH.name]) * self.shape)[..., None, :]
        ratios = xp.log(xp.stack([values[name] for name in self.depends_on]))
        passed = np.triu(np.ones((len(self.thresholds), len(self.thresholds) + 1)), 1)
        return -(ratios @ passed)[..., None, :]

    def _cells(self, effect: Tensor, se: Array) -> Tensor:
        return (xp.column(self.sign * effect / se) < self.thresholds).sum(-1)

    def _log_weight(self, effect: Tensor, se: Array, values: Values) -> Tensor:
        return self._cell_log_weights(values)[..., 0, :][..., self._cells(effect, se)]

    def remarks(self) -> list[str]:
        cells = self._cells(self.studies.effect, self.studies.se)
        if self.shape is not None:
            one_sided = [STRENGTH.name] if (self.shape[cells] == 0).all() else []
        else:
            one_sided = self.depends_on[cells.max() :]
        return [
            f"No study has a p-value in the range that {name} suppresses, so the data set no upper "
            "limit on it: the prior alone decides the selection ratio."
            for name in one_sided
        ]
