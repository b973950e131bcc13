"""The edge that the data draw around the allowable sensitivity parameters.

The allowable region holds the line from each of its points to the null. In a logistic or Poisson
model no finite estimate exists at its edge, so a bound that reaches the edge may be infinite.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from bayes_sens._core.arrays import Array, Values
from bayes_sens._core.errors import InputError
from bayes_sens._estimation.family import Family
from bayes_sens._numerics.intervals import critical_value

NEAR_EDGE = 0.01  # As a share of the distance from the null.
START = 0.2  # The share of the way to the edge that shows where an estimand is heading.
HALVINGS = 12


class Edged(Family):
    """A family whose parameters the data limit jointly."""

    diverges = False
    """Whether an estimand that is still moving at the edge runs to infinity there."""

    def _towards_null(self, eta: Values, share: Any) -> Values:
        nulls = {name: p.null for name, p in self.parameters.items()}
        return {name: nulls[name] + share * (v - nulls[name]) for name, v in eta.items()}

    def _exists(self, values: Values) -> Array:
        with np.errstate(all="ignore"):
            return np.broadcast_to(self.is_allowed(values), self.batch_shape(values))

    def confined(self, values: Values, eta: Values) -> Values:
        """Also draw back, along the line to the null, what is ruled out only jointly."""
        eta = super().confined(values, eta)
        limited = {
            name: v for name, v in eta.items() if np.isfinite(self.parameters[name].range[0])
        }
        if len(limited) < 2:
            return eta
        share = 1.0 * self._exists(values | eta)
        for halving in range(0 if self.diverges else HALVINGS):
            trial = np.minimum(share + 0.5 ** (halving + 1), 1)
            share = np.where(self._exists(values | self._towards_null(eta, trial)), trial, share)
        return eta | self._towards_null(limited, share)

    def reviewed(self, region: Any, level: float, interval: str) -> Any:
        box = region.box
        if np.isnan(region.ignorance).all():
            raise InputError(f"The data rule out every combination in the ranges {box.spans}.")
        if not (self.diverges and box.free):
            return region
        count = len(self.estimands)
        eta = box.at(region.extremes.reshape(-1, len(box.free)))
        beyond, within = (
            {k: np.clip(v, *box.spans[k]) for k, v in self._towards_null(eta, share).items()}
            for share in (1 + NEAR_EDGE, 1 - NEAR_EDGE)
        )
        at_edge = np.isnan(self.point(beyond).estimate[:, 0]).reshape(2, count)
        if not at_edge.any():
            return region

        def own(results: Array) -> Array:
            """Keep each estimand's result at its own two extremes."""
            return results.reshape(2, count, count).diagonal(axis1=1, axis2=2)

        with np.errstate(invalid="ignore"):
            still = (
                np.abs(region.ignorance - own(self.point(within).estimate)) <= 1e-3 * self.usual.se
            )
        opened = at_edge & ~still & np.isfinite(region.ignorance)
        endless = np.repeat([[-np.inf], [np.inf]], count, axis=1)
        # Limits beside the edge are an artefact. An estimand that surely runs one way is limited
        # the other way at its own end of ignorance; any other has no limit.
        lower, upper = self.limits(self.point(eta), max(2 * level - 1, 0.01), interval)
        at_ends = np.array([own(lower)[0], own(upper)[1]])
        sure = own(self._surely_moves(eta, level))
        pointwise = np.where(opened[::-1], np.where(sure[::-1], at_ends, endless), region.pointwise)
        return replace(
            region,
            ignorance=np.where(opened, endless, region.ignorance),
            pointwise=np.where(opened, endless, pointwise),
            uncertainty=endless,
            notes=(*region.notes, "The ranges reach values at which no finite estimate exists."),
        )

    def _surely_moves(self, eta: Values, level: float) -> Array:
        """Say which estimates change significantly on setting out towards each point."""
        nulls = self.nulls(1)
        both = {k: np.append(nulls[k], v) for k, v in self._towards_null(eta, START).items()}
        estimate = self.estimator.point(both).estimate
        root = self.estimator.root(both, range(len(self.estimands)))
        error = np.linalg.norm(root[1:] - root[0], axis=-1)
        return np.abs(estimate[1:] - estimate[0]) > critical_value(level) * error

    def opened_draws(self, values: Values, ends: Array) -> Array:
        """Make an end infinite if a draw's estimand sets out that way as any parameter falls."""
        if not self.diverges:
            return ends
        nulls = self.nulls(1)
        usual = self.estimand_values(values | nulls)
        rounding = 1e-7 * np.nanstd(usual, axis=0)
        for name, (low, _) in self.allowed(values).items():
            moved = self.estimand_values(values | nulls | self._towards_null({name: low}, START))
            ends[0][~(moved - usual >= -rounding)] = -np.inf
            ends[1][~(moved - usual <= rounding)] = np.inf
        return ends
