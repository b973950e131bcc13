"""Problems in which the data draw a curved edge around the allowable sensitivity parameters."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Tensor, Values
from bayes_sens._engine.blocks import Solution
from bayes_sens._engine.bounds import Region
from bayes_sens._engine.intervals import critical_value
from bayes_sens._engine.problem import Problem
from bayes_sens._engine.search import Spans
from bayes_sens._errors import InputError

NEAR_EDGE = 0.01  # As a share of the distance from the null.
START = 0.2  # The share of the way to the edge that shows where an estimand is heading.
HALVINGS = 12


class EdgedProblem(Problem):
    """A problem whose allowable region holds the line from each of its points to the null."""

    _diverges = False
    """Whether an estimand that is still moving at the edge runs to infinity there."""

    @abstractmethod
    def _inside(self, values: Values) -> Tensor:
        """Say where the parameters lie within the edge, if that has a closed form."""

    def _slopes(self, eta: Values, solutions: list[Solution]) -> tuple[Array, Array]:
        """Linearise with no regard for the edge."""
        return super()._linearise(eta, solutions)

    def _feasible(self, values: Values) -> Tensor:
        # A single parameter's edge is its limit in `_allowed`.
        return self._inside(values) if len(self.parameters) > 1 else True

    def _exists(self, values: Values) -> Array:
        """Say whether any complete data fit a batch of values, allowing for rounding."""
        if self._may_not_exist:
            return self._is_solvable(values)
        with np.errstate(all="ignore"):
            return np.broadcast_to(self._inside(values), self._batch_shape(values))

    @property
    def _estimates(self) -> Values:
        return xp.batched(self._fitted)

    def _towards_null(self, eta: Values, share: Any) -> Values:
        nulls = {name: p.null for name, p in self.parameters.items()}
        return {name: nulls[name] + share * (v - nulls[name]) for name, v in eta.items()}

    def _confined(self, values: Values, eta: Values) -> Values:
        """Also draw back, along the line to the null, what is ruled out only jointly."""
        eta = super()._confined(values, eta)
        if len(eta) == 1:
            return eta
        share = 1.0 * self._exists(values | eta)
        for halving in range(0 if self._diverges else HALVINGS):
            trial = np.minimum(share + 0.5 ** (halving + 1), 1)
            share = np.where(self._exists(values | self._towards_null(eta, trial)), trial, share)
        return self._towards_null(eta, share)

    def _linearise(self, eta: Values, solutions: list[Solution]) -> tuple[Array, Array]:
        with np.errstate(all="ignore"):
            estimate, root = self._slopes(eta, solutions)
        if not self._may_not_exist:
            estimate[~self._exists(self._estimates | eta)] = np.nan
        # Beside a pole, a step of the differences can cross it.
        root = np.where(np.isnan(root), np.inf, root)
        return estimate, np.where(np.isnan(estimate)[..., None], np.nan, root)

    def _region(self, stated: Spans, level: float, interval: str) -> Region:
        """Open the ends that lie where the estimates cease to exist."""
        region = super()._region(stated, level, interval)
        if np.isnan(region.ignorance).all():
            raise InputError(f"The data rule out every combination in the ranges {stated}.")
        box = region.box
        if not (self._diverges and box.free):
            return region
        eta, count = box.at(region.extremes.reshape(-1, len(box.free))), len(self.estimands)
        beyond, within = (
            {k: np.clip(v, *box.spans[k]) for k, v in self._towards_null(eta, share).items()}
            for share in (1 + NEAR_EDGE, 1 - NEAR_EDGE)
        )
        at_edge = ~self._exists(self._estimates | beyond).reshape(2, count)
        if not at_edge.any():
            return region
        inner = self._point(within).estimate.reshape(2, count, count).diagonal(axis1=1, axis2=2)
        moving = ~(np.abs(region.ignorance - inner) <= 1e-3 * self._point(self._nulls(1)).se)
        endless = np.repeat([[-np.inf], [np.inf]], count, axis=1)
        opened = at_edge & moving
        # Limits beside the edge are an artefact. An estimand that surely runs one way is limited
        # the other way at its own end of ignorance; any other has no limit.
        limits = np.array(self._limits(self._point(eta), max(2 * level - 1, 0.01), interval))
        at_ends = limits.reshape(2, 2, count, count)[[0, 1], [0, 1]].diagonal(axis1=1, axis2=2)
        sure = self._surely_moves(eta, level).reshape(2, count, count).diagonal(axis1=1, axis2=2)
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
        solutions = [block.solve({}) for block in self._blocks]
        (usual, usual_root), (moved, root) = (
            self._linearise(at, solutions)
            for at in (self._nulls(1), self._towards_null(eta, START))
        )
        error = np.linalg.norm(root - usual_root, axis=-1)
        return np.abs(moved - usual) > critical_value(level) * error

    def _opened(self, values: Values, ends: Array) -> Array:
        """Let each draw run to infinity in the way that it starts."""
        if not self._diverges:
            return ends
        nulls = self._nulls(1)
        usual = self._estimand_values(values | nulls)
        rounding = 1e-7 * np.nanstd(usual, axis=0)
        for name, (low, _) in self._allowed(values).items():
            change = self._estimand_values(values | nulls | self._towards_null({name: low}, START))
            change -= usual
            ends[0][~(change >= -rounding)], ends[1][~(change <= rounding)] = -np.inf, np.inf
        return ends
