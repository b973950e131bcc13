"""What a family says about itself. The engine derives every call on problems and fits from it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import xarray as xr

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.errors import InputError, listing
from bayes_sens._core.progress import progress
from bayes_sens._core.terms import Estimand, Outline, Parameter, Point, stored_name
from bayes_sens._estimation.blocks import Block, Variable
from bayes_sens._estimation.estimator import DeltaMethod, Estimator
from bayes_sens._numerics.intervals import confidence_limits

MOST_REMEMBERED = 50

type Limits = dict[str, tuple[Tensor, Tensor]]


class Family:
    """A model: its sensitivity parameters, its estimands, and an estimator that links them.

    A family with a likelihood of its own may pass ``blocks`` instead, and define `quantities`.
    Every other method in the first section is optional.
    """

    dof: Any = np.inf
    """The degrees of freedom of the confidence limits, for all estimands or for each."""
    interval_name = Outline.interval
    """What `limits` gives."""
    may_not_exist = False
    """Whether the estimator solves equations, and gives NaN where no complete data fit."""
    interpolates = False
    """Whether `estimates` reads an interpolant, so that `exact_estimates` may differ a little."""
    diverges_at_limits = True
    """Whether an estimate that is infinite at a parameter's limit is so in every draw too."""

    def __init__(
        self,
        *,
        title: str,
        assumption: str,
        facts: dict[str, str],
        parameters: Sequence[Parameter],
        estimands: Sequence[Estimand],
        rows: Any,
        estimator: Estimator | None = None,
        blocks: Sequence[Block] = (),
        dims: Mapping[str, tuple[str, ...]] | None = None,
        coords: Mapping[str, Any] | None = None,
        cost: int = 1,
    ) -> None:
        self.title = title
        self.assumption = assumption
        self.facts = facts
        self.parameters = {parameter.name: parameter for parameter in parameters}
        self.estimands = {estimand.name: estimand for estimand in estimands}
        self.rows = rows
        self.estimator = estimator or DeltaMethod(blocks, self.estimand_values, cost)
        self._dims = dict(dims or {})
        self._coords = dict(coords or {})
        self._memory: dict[Any, Any] = {}
        _check_distinct([*(p.name for p in parameters), *(e.name for e in estimands)])
        if estimator is None:
            named = [*self.parameters, *(e.name for e in estimands if e.term is None), *self._dims]
            named += [*(variable.name for variable in self.variables), *self.coords]
            _check_distinct([*map(stored_name, named), "chain", "draw"])

    # What a family may say.

    def quantities(self, values: Values) -> Values:
        """Map identified variables and sensitivity parameters to estimands and complete data."""
        results = self.estimator(values)
        terms = len(self._terms)
        named = {name: results[..., i] for i, name in enumerate(self.estimands) if i >= terms}
        return ({"coef": results[..., :terms]} if terms else {}) | named

    def prepare(self, values: Values) -> Values:
        """Add costly quantities that do not depend on the sensitivity parameters."""
        return values

    def allowed(self, values: Values) -> Limits:
        """Return the limits that the identified variables set on each sensitivity parameter."""
        return {}

    def feasible(self, values: Values) -> Tensor:
        """Say whether the variables allow the parameters jointly, beyond their separate limits."""
        return True

    def confined(self, values: Values, eta: Values) -> Values:
        """Move the sensitivity parameters to the nearest values that the variables allow."""
        confined = dict(eta)
        for name, (low, high) in self.allowed(values).items():
            margin = 1e-9 * np.minimum(high - low, 1)
            confined[name] = np.clip(eta[name], low + margin, high - margin)
        return confined

    def estimates(self, eta: Values) -> Point:
        """Estimate at a batch of parameter values, with any further columns in ``extras``."""
        return self.estimator.point(eta)

    def exact_estimates(self, eta: Values) -> Point:
        """Do the same for values that the user will see, sparing no cost if they are few."""
        return self.estimates(eta)

    def root(self, eta: Values, columns: Sequence[int]) -> Array:
        """Return a root (batch, column, axis) of the covariance of some of those estimates."""
        return self.estimator.root(eta, columns)

    def limits(self, point: Point, level: Any, interval: str) -> tuple[Array, Array]:
        """Return confidence limits."""
        estimands = list(self.estimands.values())
        return confidence_limits(estimands, point, level, interval, self.dof, self.rows)

    @property
    def has_p_values(self) -> bool:
        """Whether `limits` is cheap enough to be inverted for a p-value."""
        return True

    def worst_case(self) -> Array | None:
        """Return assumption-free bounds of shape (2, estimand), infinite where there are none."""
        return None

    def local_covariances(self) -> tuple[Array, Array] | None:
        """Return the usual estimates' covariance with complete data, and as observed."""
        return None

    def ignorable(self) -> Family:
        """Return the family whose null values give the usual analysis."""
        return self

    def bounding(self, spans: dict[str, tuple[float, float]]) -> tuple[Family, dict]:
        """Return the equivalent family over which to bound, given the stated ranges."""
        return self, spans

    def reviewed(self, region: Any, level: float, interval: str) -> Any:
        """Amend a `Region`, as by making infinite the ends at which estimates cease to exist."""
        return region

    def opened_draws(self, values: Values, ends: Array) -> Array:
        """Make infinite the ends (2, draw, estimand) that a draw lacks but the estimate has."""
        return ends

    def remarks(self) -> list[str]:
        """Return sentences that anyone reading the results should see."""
        return []

    def implied(self, eta: Values) -> tuple[str, dict[str, Array]] | None:
        """Say what a batch of parameter values implies for the unobserved data, by group."""
        return None

    def figure_data(self) -> xr.Dataset | None:
        """Return the numbers behind the family's own plots, which a saved fit keeps."""
        return None

    def complete(self, values: Values) -> Values:
        """Declare the complete data, and what hides them, in the open model; return estimands.

        ``values`` holds the sensitivity parameters, and the variables of `kept_blocks`.
        """
        raise InputError(f"{self.title} has no complete-data model.")

    def kept_blocks(self) -> Sequence[Block]:
        """Return the blocks whose variables mean the same in the complete-data model."""
        return ()

    def simulate(self, rng: np.random.Generator, values: Values, rows: int) -> tuple[Self, Array]:
        """Simulate complete data and hide part. Return their family, and the true estimands."""
        raise InputError(f"{self.title} cannot simulate data.")

    # What follows from it.

    @property
    def blocks(self) -> tuple[Block, ...]:
        """The factors of the likelihood."""
        return self.estimator.blocks

    @property
    def variables(self) -> list[Variable]:
        """The parameters that the data identify."""
        return [variable for block in self.blocks for variable in block.variables]

    @property
    def informed(self) -> Sequence[str]:
        """The sensitivity parameters on which the likelihood depends."""
        return self.estimator.informed

    @property
    def width(self) -> int:
        """The number of identified parameters."""
        return sum(variable.size for variable in self.variables)

    @property
    def cost(self) -> int:
        """Array elements in one evaluation of the estimands."""
        return max(self.estimator.cost, self.width, len(self.estimands))

    @property
    def _terms(self) -> list[str]:
        return [name for name, estimand in self.estimands.items() if estimand.term is not None]

    @cached_property
    def dims(self) -> dict[str, tuple[str, ...]]:
        """The dimensions of each variable or quantity that is not a scalar."""
        own = {v.name: (v.dimension,) for v in self.variables if v.dimension}
        return self._dims | ({"coef": ("term",)} if self._terms else {}) | own

    @cached_property
    def coords(self) -> dict[str, Any]:
        """The labels along each dimension."""
        own = {name: labels for block in self.blocks for name, labels in block.coords.items()}
        return self._coords | ({"term": self._terms} if self._terms else {}) | own

    @cached_property
    def outline(self) -> Outline:
        """All that can be said without the data."""
        parts = (self.title, self.assumption, self.facts, self.parameters, self.estimands)
        return Outline(*parts, tuple(self.remarks()), self.interval_name)

    def remembered(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return a costly result, computed once for each set of arguments."""
        key = (function.__name__, repr(arguments))
        if key not in self._memory:
            if len(self._memory) > MOST_REMEMBERED:
                self._memory.clear()
            self._memory[key] = function(*arguments)
        return self._memory[key]

    def nulls(self, count: int) -> Values:
        """Return a batch of the values at which the assumption holds."""
        return {name: np.full(count, p.null) for name, p in self.parameters.items()}

    @cached_property
    def fitted(self) -> Values:
        """The identified variables' estimates at the null, without a batch axis."""
        values: Values = {}
        for block in self.blocks:
            values |= block.unpack(block.solve(self.nulls(1)).centre[0])
        return values

    @cached_property
    def usual(self) -> Point:
        """The estimates at the null."""
        return self.point(self.nulls(1))

    def null_covariance(self) -> Array:
        """Return their covariance."""
        root = self.root(self.nulls(1), range(len(self.estimands)))[0]
        return root @ root.T

    def point(self, eta: Values, exact: bool = False) -> Point:
        """Estimate at a batch of parameter values of any length; NaN where they are not allowed."""
        count = len(next(iter(eta.values()))) if eta else 1
        pieces = xp.chunks(count, self.estimator.point_cost * len(self.estimands), 2e6)
        estimates = self.exact_estimates if exact else self.estimates
        points = [
            estimates({name: v[piece] for name, v in eta.items()})
            for piece in progress(pieces, "Estimating")
        ]
        point = points[0] if len(points) == 1 else Point.joined(points)
        outside = np.zeros(count, dtype=bool)
        for name, parameter in self.parameters.items():
            outside |= (eta[name] < parameter.range[0]) | (eta[name] > parameter.range[1])
        return point.blanked(outside) if outside.any() else point

    def within_limits(self, values: Values) -> Any:
        """Say where the variables allow the parameters, without solving any equation."""
        allowed = self.feasible(values)
        for name, (low, high) in self.allowed(values).items():
            allowed = allowed & (values[name] >= low) & (values[name] <= high)
        return allowed

    def is_allowed(self, values: Values) -> Any:
        """Say whether any complete data fit a batch of prepared variables and parameters."""
        allowed = self.within_limits(values)
        if self.may_not_exist:
            return allowed & ~np.isnan(self.estimand_values(values)[..., 0])
        return allowed

    @cached_property
    def restricted(self) -> bool:
        """Whether the identified variables rule out some sensitivity parameter values."""
        return (
            self.may_not_exist
            or self.within_limits(xp.batched(self.fitted) | self.nulls(1)) is not True
        )

    def batch_shape(self, values: Values) -> tuple[int, ...]:
        """Return the leading axes that some named arrays share."""
        shapes = (v.shape[: v.ndim - len(self.dims.get(k, ()))] for k, v in values.items())
        return np.broadcast_shapes(*shapes)

    def in_chunks(self, function: Any, values: Values) -> Values:
        """Apply a function of named arrays piece by piece along the leading axis."""
        batch = self.batch_shape(values)
        results: Values = {}
        with np.errstate(all="ignore"):
            pieces = xp.chunks(batch[0], self.cost * int(np.prod(batch[1:])))
            for piece in progress(pieces, "Deriving the estimands"):
                for name, result in function(xp.take(values, piece)).items():
                    if name not in results:
                        axes = len(self.dims.get(name, ())) if name else 1
                        own = np.shape(result)[np.ndim(result) - axes :]
                        results[name] = np.empty((*batch, *own))
                    results[name][piece] = result
        return results

    def derive(self, values: Values) -> Values:
        """Add to draws of the free variables all that follows from them."""

        def quantities(piece: Values) -> Values:
            prepared = self.prepare(piece)
            derived = {name: v for name, v in prepared.items() if name not in piece}
            return derived | self.quantities(prepared)

        return values | self.in_chunks(quantities, values)

    def estimand_values(self, values: Values) -> Array:
        """Return the estimands on a last axis, from prepared variables and parameters."""
        return self.in_chunks(lambda piece: {"": self.stack(self.quantities(piece))}, values)[""]

    def stack(self, quantities: Values) -> Array:
        """Lay out the estimands among some quantities on a last axis."""
        return xp.stack(
            [
                quantities[e.name] if e.term is None else quantities["coef"][..., e.term]
                for e in self.estimands.values()
            ]
        )


def _check_distinct(names: Iterable[str]) -> None:
    seen: set[str] = set()
    if clashes := [name for name in names if name in seen or seen.add(name)]:
        raise InputError(
            f"The name {listing(clashes)} would stand for two things in this model. Rename the "
            "estimand, column or level that it comes from."
        )
