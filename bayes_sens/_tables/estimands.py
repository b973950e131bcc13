"""Estimands of a complete table: probabilities of conditions, and users' functions."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.replace import vectorize_graph

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Tensor
from bayes_sens._engine.terms import POSITIVE, REAL, UNIT, Estimand
from bayes_sens._errors import InputError, listing
from bayes_sens._input.columns import places
from bayes_sens._tables.cells import FLOOR, draw_dirichlet
from bayes_sens._tables.counts import Counts


class Probability:
    """The probability that the answers meet some conditions."""

    def __init__(self, name: str, conditions: Mapping, levels: dict[Any, list]) -> None:
        self.conditions, self.variables, words = conditions, [], []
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
        self.estimand = Estimand(name, f"the probability that {' and '.join(words)}", UNIT)

    def __call__(self, table: Tensor) -> Tensor:
        """Evaluate on flat complete tables."""
        return table @ self.mask

    def gradient(self, table: Array) -> Array:
        """Differentiate with respect to each complete cell."""
        return np.broadcast_to(self.mask, table.shape)


class Function:
    """Any smooth function of the complete table, differentiated by PyTensor."""

    def __init__(self, name: str, function: Callable, levels: dict[Any, list]) -> None:
        self.function, self.variables, self._levels = function, list(levels), levels
        self.shape = tuple(len(own) for own in levels.values())
        table = pt.tensor(shape=(int(np.prod(self.shape)),))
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
            pytensor.function(
                [tables],
                vectorize_graph(output, {table: tables}),  # pyright: ignore
                mode=xp.INTERPRETED,
                on_unused_input="ignore",
            )
            for output in (value, slope)
        )
        self.estimand = Estimand(name, "a function of the complete table", self._support())

    def __reduce__(self) -> tuple:
        # PyTensor's interpreted functions do not pickle; they are quick to rebuild.
        return Function, (self.estimand.name, self.function, self._levels)

    def _support(self) -> tuple[float, float]:
        """Tell a probability or a positive quantity from its values on very uneven tables."""
        rng, size = np.random.default_rng(0), int(np.prod(self.shape))
        weights = (np.full(size, total / size) for total in (0.3, 3.0))
        values = self(np.vstack([draw_dirichlet(rng, w, 150) for w in weights]) + FLOOR)
        if not (values >= 0).all():
            return REAL
        return UNIT if (values <= 1 + 1e-8).all() else POSITIVE

    def _apply(self, function: Any, table: Array, own: tuple[int, ...]) -> Array:
        flat = np.ascontiguousarray(table.reshape(-1, table.shape[-1]))
        with np.errstate(all="ignore"):
            result = np.broadcast_to(function(flat), (len(flat), *own))
        return result.reshape((*table.shape[:-1], *own))

    def __call__(self, table: Tensor) -> Tensor:
        """Evaluate on flat complete tables."""
        if xp.is_symbolic(table):
            return pt.as_tensor(self.function(table.reshape(self.shape)))
        return self._apply(self._value, table, ())

    def gradient(self, table: Array) -> Array:
        """Differentiate with respect to each complete cell."""
        return self._apply(self._gradient, table, table.shape[-1:])


type Summary = Probability | Function


def read_estimands(estimands: Any, levels: dict[Any, list]) -> dict[str, Summary]:
    """Read a mapping from names to conditions or functions."""
    if not isinstance(estimands, Mapping) or not estimands:
        raise InputError('estimands must map names to conditions: {"share": {"vote": "yes"}}.')
    result: dict[str, Summary] = {}
    for name, given in estimands.items():
        if isinstance(given, Probability | Function):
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
    gather, rng = table.gather, np.random.default_rng(0)
    starts, sizes = gather.indptr[:-1], np.diff(gather.indptr)

    def vertex(preference: Array) -> Array:
        linked = np.nan_to_num(preference)[gather.indices]
        best = linked == np.repeat(np.maximum.reduceat(linked, starts), sizes)
        share = np.repeat(table.shares / np.add.reduceat(best, starts, dtype=float), sizes)
        return np.bincount(gather.indices, best * share, table.size)

    def climb(point: Array, sign: int) -> float:
        best = sign * float(summary(point))
        steps = np.unique(np.concatenate([np.linspace(0, 1, 41)[1:], 0.7 ** np.arange(10, 40)]))
        for _ in range(100):
            target = vertex(sign * summary.gradient(point))
            trials = (1 - steps[:, None]) * point + steps[:, None] * target
            values = sign * summary(trials)
            values = np.where(np.isnan(values), -np.inf, values)
            if not values.max() > best + 1e-10 * abs(best):
                break
            point, best = trials[values.argmax()], values.max()
        return best

    if isinstance(summary, Probability):
        return [float(summary(vertex(sign * summary.mask))) for sign in (-1, 1)]
    points = [anchor, *(0.1 * anchor + 0.9 * vertex(rng.random(table.size)) for _ in range(5))]
    with np.errstate(invalid="ignore"):
        return [sign * max(climb(point, sign) for point in points) for sign in (-1, 1)]
