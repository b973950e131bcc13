"""What a family must say, and the array calculations that follow from it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Tensor, Values
from bayes_sens._engine.blocks import Block, Solution, Variable
from bayes_sens._engine.intervals import default_limits, recentred, wald_limits
from bayes_sens._engine.terms import Estimand, Outline, Parameter, Point, stored_name
from bayes_sens._errors import InputError, listing
from bayes_sens._results.progress import progress

if TYPE_CHECKING:
    from bayes_sens._engine.problem import Problem
    from bayes_sens._engine.search import Spans

STEP = 1e-3  # Of the central differences behind standard errors, in standard errors.


class Family(ABC):
    """The contract between a family and the engine.

    A family passes its likelihood blocks, sensitivity parameters and estimands to ``__init__``
    and implements ``_quantities``. Every other hook is optional.
    """

    _may_not_exist = False
    """Whether ``_quantities`` solves equations, and gives NaN where no complete data fit."""

    def __init__(
        self,
        *,
        title: str,
        assumption: str,
        facts: dict[str, str],
        blocks: Sequence[Block],
        parameters: Sequence[Parameter],
        estimands: Sequence[Estimand],
        rows: float,
        dof: Any = np.inf,
        dims: Mapping[str, tuple[str, ...]] | None = None,
        coords: Mapping[str, Any] | None = None,
        cost: int = 1,
    ) -> None:
        self._title, self._assumption, self._facts = title, assumption, facts
        self._blocks, self._rows, self._dof = tuple(blocks), rows, dof
        self._parameters = {parameter.name: parameter for parameter in parameters}
        self._estimands = {estimand.name: estimand for estimand in estimands}
        self._dims, self._all_coords = dict(dims or {}), dict(coords or {})
        derived = list(self._dims)
        if terms := [e.name for e in estimands if e.term is not None]:
            self._dims["coef"], self._all_coords["term"] = ("term",), terms
        for block in blocks:
            self._all_coords |= block.coords
            self._dims |= {v.name: (v.dimension,) for v in block.variables if v.dimension}
        self._width = sum(variable.size for variable in self._variables)
        self._cost = max(cost, self._width, len(estimands))
        named = [p.name for p in parameters]
        _check_distinct([*named, *(e.name for e in estimands)])
        named += [e.name for e in estimands if e.term is None] + ["coef"] * bool(terms)
        named += [*derived, *(v.name for v in self._variables), *self._all_coords]
        _check_distinct([*map(stored_name, named), "chain", "draw"])

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        """Each sensitivity parameter's ``meaning``, ``null`` value and allowable ``range``."""
        return MappingProxyType(self._parameters)

    @property
    def estimands(self) -> Mapping[str, Estimand]:
        """Each estimand's ``meaning`` and ``support``."""
        return MappingProxyType(self._estimands)

    # What a family says.

    @abstractmethod
    def _quantities(self, values: Values) -> Values:
        """Map identified variables and sensitivity parameters to estimands and complete data."""

    def _prepare(self, values: Values) -> Values:
        """Add costly quantities that do not depend on the sensitivity parameters."""
        return values

    def _allowed(self, values: Values) -> dict[str, tuple[Tensor, Tensor]]:
        """Return the limits that the identified variables set on sensitivity parameters."""
        return {}

    def _feasible(self, values: Values) -> Tensor:
        """Say whether the variables allow the parameters jointly, beyond their separate limits."""
        return True

    def _worst_case(self) -> Array | None:
        """Return assumption-free bounds of shape (2, estimand), infinite where there are none."""
        return None

    def _opened(self, values: Values, ends: Array) -> Array:
        """Make infinite the ends (2, draw, estimand) that a draw lacks but the estimate has."""
        return ends

    def _local_covariances(self) -> tuple[Array, Array] | None:
        """Return the ignorable estimates' covariance with complete data and as observed."""
        return None

    def _ignorable(self) -> Family:
        """Return the problem whose null values give the usual analysis."""
        return self

    def _bounding(self, spans: Spans) -> tuple[Family, Spans]:
        """Return the equivalent problem over which to bound, given the stated ranges."""
        return self, spans

    def _extras(self, eta: Values, solutions: list[Solution], point: Point) -> dict[str, Array]:
        """Return further columns for ``estimate`` and ``sweep``."""
        return {}

    def _remarks(self) -> list[str]:
        """Return sentences that anyone reading the results should see."""
        return []

    def _implied(self, eta: Values) -> tuple[str, dict[str, Array]] | None:
        """Say what a batch of parameter values implies for the unobserved data, by group."""
        return None

    def _figure_data(self) -> xr.Dataset | None:
        """Return the numbers behind the family's own plots, which a saved fit keeps."""
        return None

    def _simulate(
        self, rng: np.random.Generator, values: Values, rows: int
    ) -> tuple[Problem, Array]:
        """Simulate complete data, hide part, and return the new problem and the true estimands."""
        raise InputError(f"{type(self).__name__} cannot simulate data.")

    def _limits(self, point: Point, level: Any, interval: str) -> tuple[Array, Array]:
        """Return confidence limits."""
        if interval == "wald":
            return wald_limits(point.estimate, point.se, level)
        estimands = list(self._estimands.values())
        limits = default_limits(estimands, point.estimate, point.se, level, self._dof, self._rows)
        return limits if point.bias is None else recentred(estimands, point, limits)

    # What follows from it.

    @property
    def _variables(self) -> list[Variable]:
        return [variable for block in self._blocks for variable in block.variables]

    @property
    def _informed(self) -> list[str]:
        return [name for block in self._blocks for name in block.depends_on]

    @property
    def _outline(self) -> Outline:
        return Outline(
            self._title,
            self._assumption,
            self._facts,
            self._parameters,
            self._estimands,
            tuple(self._remarks()),
        )

    def _nulls(self, count: int) -> Values:
        return {name: np.full(count, p.null) for name, p in self._parameters.items()}

    @cached_property
    def _fitted(self) -> Values:
        """The identified variables' estimates at the null, without a batch axis."""
        values: Values = {}
        for block in self._blocks:
            values |= block.unpack(block.solve(self._nulls(1)).centre[0])
        return values

    def _within_limits(self, values: Values) -> Any:
        allowed = self._feasible(values)
        for name, (low, high) in self._allowed(values).items():
            allowed = allowed & (values[name] >= low) & (values[name] <= high)
        return allowed

    def _is_allowed(self, values: Values) -> Any:
        """Say whether any complete data fit a batch of prepared variables and parameters."""
        if self._may_not_exist:
            return self._within_limits(values) & self._is_solvable(values)
        return self._within_limits(values)

    def _is_solvable(self, values: Values) -> Array:
        return ~np.isnan(self._estimand_values(values)[..., 0])

    @cached_property
    def _restricted(self) -> bool:
        """Whether the identified variables rule out some sensitivity parameter values."""
        return self._within_limits(xp.batched(self._fitted) | self._nulls(1)) is not True

    def _confined(self, values: Values, eta: Values) -> Values:
        """Move each sensitivity parameter to the nearest value that the variables allow."""
        confined = dict(eta)
        for name, (low, high) in self._allowed(values).items():
            margin = 1e-9 * np.minimum(high - low, 1)
            confined[name] = np.clip(eta[name], low + margin, high - margin)
        return confined

    def _batch_shape(self, values: Values) -> tuple[int, ...]:
        shapes = (v.shape[: v.ndim - len(self._dims.get(k, ()))] for k, v in values.items())
        return np.broadcast_shapes(*shapes)

    def _in_chunks(self, function: Any, values: Values, show_progress: bool = False) -> Values:
        """Apply a function of named arrays piece by piece along the leading axis."""
        batch = self._batch_shape(values)
        results: Values = {}
        with np.errstate(all="ignore"):
            pieces = xp.chunks(batch[0], self._cost * int(np.prod(batch[1:])))
            for piece in progress(pieces, "Deriving the estimands", show_progress):
                for name, result in function(xp.take(values, piece)).items():
                    if name not in results:
                        axes = len(self._dims.get(name, ())) if name else 1
                        own = np.shape(result)[np.ndim(result) - axes :]
                        results[name] = np.empty((*batch, *own))
                    results[name][piece] = result
        return results

    def _derive(self, values: Values, show_progress: bool = False) -> Values:
        """Add to draws of the free variables all that follows from them."""

        def quantities(piece: Values) -> Values:
            prepared = self._prepare(piece)
            derived = {name: v for name, v in prepared.items() if name not in piece}
            return derived | self._quantities(prepared)

        return values | self._in_chunks(quantities, values, show_progress)

    def _stack(self, quantities: Values) -> Array:
        return xp.stack(
            [
                quantities[e.name] if e.term is None else quantities["coef"][..., e.term]
                for e in self._estimands.values()
            ]
        )

    def _estimand_values(self, values: Values) -> Array:
        """Return the estimands on a last axis, from prepared variables and parameters."""
        return self._in_chunks(lambda v: {"": self._stack(self._quantities(v))}, values)[""]

    def _perturbed(self, solutions: list[Solution]) -> Values:
        """Lay out each block's estimate, and a step either way along each axis of its error."""
        rank = sum(solution.root.shape[2] for solution in solutions)
        values: Values = {}
        start = 1
        for block, solution in zip(self._blocks, solutions, strict=True):
            flat = np.repeat(solution.centre[:, None], 1 + 2 * rank, axis=1)
            steps = STEP * solution.root.swapaxes(1, 2)
            flat[:, start : start + steps.shape[1]] += steps
            flat[:, rank + start : rank + start + steps.shape[1]] -= steps
            values |= block.unpack(flat)
            start += steps.shape[1]
        return self._prepare(values)

    def _linearise(self, eta: Values, solutions: list[Solution]) -> tuple[Array, Array]:
        """Return the estimates, and a root (batch, estimand, rank) of their covariance."""
        values = self._perturbed(solutions) | {name: v[:, None] for name, v in eta.items()}
        estimands = self._estimand_values(values)
        rank = estimands.shape[1] // 2
        slopes = (estimands[:, 1 : 1 + rank] - estimands[:, 1 + rank :]) / (2 * STEP)
        return estimands[:, 0], slopes.swapaxes(1, 2)

    def _point(self, eta: Values) -> Point:
        """Estimate at a batch of sensitivity parameter values; NaN where they are not allowed."""
        count = len(next(iter(eta.values()))) if eta else 1
        pieces = xp.chunks(count, self._width * len(self._estimands), 2e6)
        points = [
            self._point_batch({name: v[piece] for name, v in eta.items()})
            for piece in progress(pieces, "Estimating", show=len(pieces) > 1)
        ]
        if len(points) == 1:
            return points[0]
        join = np.concatenate
        return Point(
            join([p.estimate for p in points]),
            join([p.se for p in points]),
            None if points[0].loglik is None else join([np.array(p.loglik) for p in points]),
            {name: join([p.extras[name] for p in points]) for name in points[0].extras},
            None if points[0].bias is None else join([np.array(p.bias) for p in points]),
        )

    def _point_batch(self, eta: Values) -> Point:
        solutions = [block.solve(eta) for block in self._blocks]
        estimate, root = self._linearise(eta, solutions)
        se = np.sqrt(np.einsum("ber,ber->be", root, root))
        logliks = [s.loglik for s in solutions if s.loglik is not None]
        loglik = np.zeros(len(estimate)) + sum(logliks) if logliks else None
        for name, parameter in self._parameters.items():
            outside = (eta[name] < parameter.range[0]) | (eta[name] > parameter.range[1])
            for result in (estimate, se, *(() if loglik is None else (loglik,))):
                result[outside] = np.nan
        point = Point(estimate, se, loglik, bias=_carried_bias(root, solutions))
        return replace(point, extras=self._extras(eta, solutions, point))

    def _null_covariance(self) -> Array:
        """Return the covariance of the estimates when the assumption holds."""
        nulls = self._nulls(1)
        root = self._linearise(nulls, [block.solve(nulls) for block in self._blocks])[1][0]
        return root @ root.T


def _carried_bias(root: Array, solutions: list[Solution]) -> Array | None:
    """Return the estimands' bias, from the blocks' along the same axes of error."""
    carried, start = [], 0
    for solution in solutions:
        own = slice(start, start := start + solution.root.shape[2])
        if solution.bias is not None:
            carried.append(np.einsum("...er,...r->...e", root[..., own], solution.bias))
    return np.nan_to_num(np.sum(carried, axis=0), posinf=0, neginf=0) if carried else None


def _check_distinct(names: Iterable[str]) -> None:
    seen: set[str] = set()
    if clashes := [name for name in names if name in seen or seen.add(name)]:
        raise InputError(
            f"The name {listing(clashes)} would stand for two things in this model. Rename the "
            "estimand, column or level that it comes from."
        )
