"""Estimands of a complete table: probabilities of conditions, and users' functions."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from math import isclose, prod
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.replace import vectorize_graph

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor
from bayes_sens._core.errors import InputError, listing
from bayes_sens._core.terms import POSITIVE, REAL, UNIT, Estimand
from bayes_sens._data.columns import places
from bayes_sens._families.tables.cells import EMPTY, FLOOR, draw_dirichlet
from bayes_sens._families.tables.counts import Counts
from bayes_sens._priors.interpreter import interpret, using_pytensor

DIFFERENCE = (-1.0, 1.0)  # The support of a difference of two probabilities.
JEFFREYS = 0.5  # The prior count of each outcome of a multinomial.
MOST_GROUPS = 4  # No estimand has more prior weight than Jeffreys gives a 2 × 2 table.


class Summary(ABC):
    """An estimand as a function of the complete table, which is flat on the last axis."""

    estimand: Estimand
    variables: list[Any]
    """The variables on which it may depend."""
    size: int
    """The number of complete cells."""
    diverges: bool = False
    """Whether emptying cells can make it infinite."""

    @abstractmethod
    def __call__(self, table: Tensor) -> Tensor:
        """Evaluate on complete tables."""

    @abstractmethod
    def gradient(self, table: Array) -> Array:
        """Differentiate with respect to each complete cell."""

    def on(self, levels: dict[Any, list]) -> Summary:
        """Return the same estimand of a margin of the table that holds all of ``variables``."""
        return self

    def limit(self, table: Array) -> tuple[Array, Array]:
        """Evaluate on tables with empty cells, and say where the value is indeterminate.

        Where the formula gives 0/0 or the like, the value is its limit as the empty cells shrink
        together. It is indeterminate if shrinking them unevenly gives another.
        """
        values = np.array(self(table))
        undefined = np.isnan(values) & ~np.isnan(table).any(-1)
        indeterminate = np.zeros(values.shape, dtype=bool)
        if undefined.any():
            uneven = np.random.default_rng(0).uniform(0.1, 1, self.size)
            fills = (FLOOR, FLOOR**2, FLOOR * uneven)
            even, further, other = (self(np.maximum(table[undefined], fill)) for fill in fills)
            grows = np.abs(further) > 1.5 * np.abs(even) + 1e-6
            values[undefined] = np.where(grows, np.copysign(np.inf, further), np.round(further, 12))
            indeterminate[undefined] = ~grows & ~np.isclose(even, other)
        return values, indeterminate

    @cached_property
    def prior_counts(self) -> Array:
        """Jeffreys' prior on the smallest table that determines the estimand, spread evenly.

        Cells that matter only through their sum have the same influence, and form one group.
        """
        table = np.random.default_rng(0).dirichlet(np.full(self.size, 20.0))
        gradient = np.nan_to_num(self.gradient(table))
        influence = gradient - gradient @ table
        influence = np.round(influence / (np.abs(influence).max() or 1.0), 8)
        distinct, group, sizes = np.unique(influence, return_inverse=True, return_counts=True)
        each = JEFFREYS * MOST_GROUPS / max(np.count_nonzero(distinct), MOST_GROUPS)
        return np.where(influence == 0, 0.0, each / sizes[group])


class Probability(Summary):
    """The probability that the answers meet some conditions."""

    def __init__(self, name: str, conditions: Mapping, levels: dict[Any, list]) -> None:
        self.conditions = conditions
        self.variables = []
        words = []
        mask = np.ones([len(own) for own in levels.values()])
        for given, wanted in conditions.items():
            if (axis := places([given], list(levels))[0]) is None:
                raise InputError(
                    f"Estimand {name!r} has a condition on {given!r}, which is not among the "
                    f"variables, {listing(levels)}."
                )
            variable, own = list(levels.items())[axis]
            answers = list(wanted) if isinstance(wanted, list | tuple | set | range) else [wanted]
            found = set(places(answers, own))
            if None in found or not found:
                raise InputError(
                    f"Estimand {name!r} asks for {wanted!r}, but the levels of {variable!r} are "
                    f"{listing(own, 30)}."
                )
            np.moveaxis(mask, axis, 0)[[i for i in range(len(own)) if i not in found]] = 0
            self.variables.append(variable)
            chosen = (str(level) for i, level in enumerate(own) if i in found)
            words.append(f"{variable} is {' or '.join(chosen)}")
        if not words:
            raise InputError(f"Estimand {name!r} has no conditions. Give at least one.")
        self.mask = mask.ravel()
        self.size = mask.size
        self.estimand = Estimand(name, f"the probability that {' and '.join(words)}", UNIT)

    def __call__(self, table: Tensor) -> Tensor:
        return table @ self.mask

    def on(self, levels: dict[Any, list]) -> Summary:
        return Probability(self.estimand.name, self.conditions, levels)

    def gradient(self, table: Array) -> Array:
        return np.broadcast_to(self.mask, table.shape)


class Function(Summary):
    """Any smooth function of the complete table, differentiated by PyTensor."""

    @using_pytensor()
    def __init__(self, name: str, function: Callable, levels: dict[Any, list]) -> None:
        self.function = function
        self.variables = list(levels)
        self._levels = levels
        self.shape = tuple(len(own) for own in levels.values())
        self.size = prod(self.shape)
        table = pt.tensor(shape=(self.size,))
        try:
            value = self(table)
        except (TypeError, ValueError, IndexError, AttributeError, NotImplementedError) as error:
            raise InputError(
                f"Estimand {name!r} fails on a table of shape {self.shape} ({error}). It is given "
                "a PyTensor array: use indexing, arithmetic, methods such as p[0].sum(), and "
                "np.log or pm.math functions."
            ) from error
        if value.ndim:
            raise InputError(f"Estimand {name!r} must return one number, not an array.")
        tables = pt.tensor(shape=(None, *table.type.shape))
        slope: Tensor = pytensor.grad(value, table, disconnected_inputs="ignore")
        self._value, self._gradient = (
            interpret([tables], vectorize_graph(output, {table: tables}))  # pyright: ignore
            for output in (value, slope)
        )
        support, self.diverges = self._range()
        self.estimand = _by_name(name, support)

    def __reduce__(self) -> tuple:
        # PyTensor's interpreted functions do not pickle; they are quick to rebuild.
        return Function, (self.estimand.name, self.function, self._levels)

    def _range(self) -> tuple[tuple[float, float], bool]:
        """Find the support, and whether the function diverges, from very uneven tables."""
        rng = np.random.default_rng(0)
        weights = (np.full(self.size, total / self.size) for total in (0.3, 3.0))
        tables = np.vstack([draw_dirichlet(rng, w, 150) for w in weights])
        values = self(tables + FLOOR)
        emptier = self(np.where(tables < 1e-4, FLOOR**2, tables))
        diverges = bool(np.nanmax(np.abs(emptier)) > 1.2 * np.nanmax(np.abs(values)))
        within_one = not diverges and (np.abs(values) <= 1 + 1e-8).all()
        if (values >= 0).all():
            return UNIT if within_one else POSITIVE, diverges
        return DIFFERENCE if within_one else REAL, diverges

    def _apply(self, function: Any, table: Array, own: tuple[int, ...]) -> Array:
        flat = np.ascontiguousarray(table.reshape(-1, table.shape[-1]))
        result = np.broadcast_to(function(flat), (len(flat), *own))
        return result.reshape((*table.shape[:-1], *own))

    def __call__(self, table: Tensor) -> Tensor:
        if xp.is_symbolic(table):
            return pt.as_tensor(self.function(table.reshape(self.shape)))
        return self._apply(self._value, table, ())

    def gradient(self, table: Array) -> Array:
        return self._apply(self._gradient, table, table.shape[-1:])


def _by_name(name: str, support: tuple[float, float]) -> Estimand:
    """Describe a user's function: one called ``..._ratio`` is a ratio, or the log of one."""
    meaning = "a function of the complete table"
    if re.search(r"(^|_)ratio(\[.*\])?$", name):
        if re.search(r"(^|_)(log|ln)_", name):
            return Estimand(name, meaning, REAL, reference=0.0, ratio=True)
        if support[0] == 0:
            return Estimand(name, meaning, POSITIVE, reference=1.0)
    return Estimand(name, meaning, support)


def prior_counts(summaries: Iterable[Summary]) -> Array:
    """Return the largest prior count that any estimand gives each complete cell."""
    return np.max([summary.prior_counts for summary in summaries], axis=0)


def read_estimands(estimands: Any, levels: dict[Any, list]) -> dict[str, Summary]:
    """Read a mapping from names to conditions or functions."""
    if not isinstance(estimands, Mapping) or not estimands:
        raise InputError('estimands must map names to conditions: {"share": {"vote": "yes"}}.')
    result: dict[str, Summary] = {}
    for name, given in estimands.items():
        if isinstance(given, Summary):
            result[name] = given
        elif isinstance(name, str) and name and isinstance(given, Mapping):
            result[name] = Probability(name, given, levels)
        elif isinstance(name, str) and name and callable(given):
            result[name] = Function(name, given, levels)
        else:
            raise InputError(
                f"Estimand {name!r} needs a name in text, and either conditions such as "
                '{"vote": "yes"} or a function of the complete table.'
            )
    return result


def worst_case(summary: Summary, table: Counts, anchor: Array) -> list[float]:
    """Find the least and the greatest value over every way of filling in the missing answers.

    Each Frank-Wolfe step moves towards putting every observed cell's people where the gradient is
    highest. One step is exact for a probability; other functions start from several tables.
    """
    gather = table.gather
    rng = np.random.default_rng(0)
    starts = gather.indptr[:-1]
    sizes = np.diff(gather.indptr)

    def vertex(preference: Array) -> Array:
        linked = np.nan_to_num(preference)[gather.indices]
        best = linked == np.repeat(np.maximum.reduceat(linked, starts), sizes)
        share = np.repeat(table.shares / np.add.reduceat(best, starts, dtype=float), sizes)
        return np.bincount(gather.indices, best * share, table.size)

    def climb(point: Array, sign: int) -> float:
        best = float(heights(point[None], sign)[0])
        for _ in range(100):
            target = vertex(sign * summary.gradient(np.maximum(point, FLOOR)))
            trials = (1 - steps[:, None]) * point + steps[:, None] * target
            values = heights(trials, sign)
            if not values.max() > best or isclose(values.max(), best, rel_tol=1e-10):
                break
            point = trials[values.argmax()]
            best = float(values.max())
        return best

    def heights(tables: Array, sign: int) -> Array:
        values, indeterminate = summary.limit(tables)
        end = summary.estimand.support[sign > 0]
        values = np.where(indeterminate & summary.diverges, end, values)
        return np.where(np.isnan(values), -np.inf, sign * values)

    if isinstance(summary, Probability):
        return [float(summary(vertex(sign * summary.mask))) for sign in (-1, 1)]
    steps = np.unique(np.concatenate([np.linspace(0, 1, 41)[1:], 0.7 ** np.arange(10, 40)]))
    anchor = np.where(anchor < EMPTY, 0.0, anchor)
    points = [anchor, *(0.1 * anchor + 0.9 * vertex(rng.random(table.size)) for _ in range(5))]
    return [sign * max(climb(point, sign) for point in points) for sign in (-1, 1)]
