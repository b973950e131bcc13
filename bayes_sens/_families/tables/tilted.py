"""The model of `IncompleteTable`: an exponential tilt of the fit under missing at random.

Let q(o) be the probability of the observed cell o, and p the complete table that fits q best under
missing at random. The people in o are shared over the complete cells x that they could be in:

    w(x) = p(x) exp(Σ_i δ_i(x_i)),        P(x) = Σ_{o ∋ x} q(o) w(x) / Σ_{x' ∈ o} w(x').

An answer that was given is the same throughout o, so only the δ of withheld answers act. Each δ_i
is zero at the first level, and with ``by`` there is one for each arm. At δ = 0, P is p; and no δ
changes q, so the data say nothing about it.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.terms import LOG_REACH, REAL, Parameter
from bayes_sens._estimation.blocks import Solution
from bayes_sens._families.tables.base import TableModel
from bayes_sens._families.tables.cells import FLOOR, OBSERVED, Cells
from bayes_sens._families.tables.complete import declare_tilted
from bayes_sens._families.tables.counts import Counts
from bayes_sens._families.tables.estimands import Summary, prior_counts, worst_case
from bayes_sens._families.tables.mar import MarFit, fit_mar, share_out

AT_RANDOM = "mar_probability"
LOG_RANGE = 1250.0  # The widest span of log weights that double precision can share by.


class TiltedModel(TableModel):
    """Departures from missing at random in any incomplete table."""

    def __init__(
        self, table: Counts, summaries: dict[str, Summary], ordered: Sequence = (), by: Any = None
    ) -> None:
        self._ordered = ordered
        self._by = by
        parameters, self._scores = _deltas(table, ordered, by)
        super().__init__(
            table,
            summaries,
            Cells(table, prior_counts(summaries.values()), with_root=False),
            parameters,
            "Incomplete table",
            "Answers are missing at random: given what they did say, people who withheld an "
            "answer are like those who gave it.",
            prepared=(AT_RANDOM,),
        )

    @cached_property
    def _mar(self) -> MarFit:
        return MarFit(self.table)

    def prepare(self, values: Values) -> Values:
        """Add p."""
        observed = values[OBSERVED]
        at_estimate = not xp.is_symbolic(observed) and np.array_equal(observed, self.table.shares)
        fitted = self._mar.probabilities if at_estimate else fit_mar(self.table, observed)
        return values | {AT_RANDOM: fitted}

    def _tilt(self, values: Values) -> Tensor:
        """Return Σ δ_i(x_i) in every complete cell."""
        limits = 1.5 * np.array([parameter.reach for parameter in self.parameters.values()])
        deltas = xp.clip(xp.stack([values[name] for name in self.parameters]), -limits, limits)
        return xp.dot(deltas, self._scores)

    def _weights(self, values: Values) -> Tensor:
        """Return w."""
        return values[AT_RANDOM] * xp.exp(self._tilt(values))

    def _complete(self, values: Values) -> Tensor:
        """Return P."""
        return share_out(self.table, values[OBSERVED], self._weights(values))

    def _at_estimate(self, eta: Values, empty: Array) -> Values:
        values = super()._at_estimate(eta, empty)
        if not empty.any():
            return values
        unreached = empty & self._empty_at_null
        tilt = self._tilt(eta)
        undone = np.exp(np.maximum(tilt.min(-1, keepdims=True) - tilt, -LOG_RANGE / 2))
        return values | {AT_RANDOM: np.where(unreached, FLOOR * undone, values[AT_RANDOM])}

    def _by_pattern(self, values: Values) -> Array:
        weights = self._weights(values)
        return weights * (values[OBSERVED] / (self.table.gather @ weights))[self.table.seen_as]

    def _among(self, values: Values, patterns: Array) -> Array:
        chosen = np.isin(np.arange(len(self.table.counts)), self.table.seen_as[patterns])
        return share_out(self.table, values[OBSERVED] * chosen, self._weights(values))

    def _groups(self) -> dict[str, Array]:
        if self._by is None:
            return super()._groups()
        arms = self.table.complete_answers[:, list(self.table.levels).index(self._by)]
        return {f" under {level}": arms == i for i, level in enumerate(self.table.levels[self._by])}

    def _estimate_and_root(self, eta: Values, empty: Array) -> tuple[Array, Array]:
        weights = self._weights(self._at_estimate(eta, empty))
        complete = share_out(self.table, self.table.shares, weights)
        nonzero = np.maximum(complete, FLOOR**3)
        gradients = np.stack([s.gradient(nonzero) for s in self.summaries.values()], 1)
        with np.errstate(all="ignore"):
            return complete, self._mar.error_root(weights[:, None], complete[:, None], gradients)

    def _linearise(self, eta: Values, solutions: list[Solution]) -> tuple[Array, Array]:
        complete, root = self._estimate_and_root(eta, np.zeros(self.table.size, dtype=bool))
        return np.stack([summary(complete) for summary in self.summaries.values()], 1), root

    def complete(self, values: Values) -> Values:
        return declare_tilted(self, self._tilt(values))

    def worst_case(self) -> Array:
        anchor = self._mar.probabilities
        return np.transpose([worst_case(s, self.table, anchor) for s in self.summaries.values()])

    def local_covariances(self) -> tuple[Array, Array]:
        p = self._mar.probabilities
        gradients = np.array([summary.gradient(p) for summary in self.summaries.values()])
        root = (gradients - (gradients @ p)[:, None]) * np.sqrt(p / self.rows)
        return root @ root.T, self.null_covariance()

    def remarks(self) -> list[str]:
        table = self.table
        remarks = super().remarks()
        for label, cells in self._groups().items():
            answers = table.answers[(table.gather @ cells > 0) & (table.counts > 0)]
            remarks += [
                f"Nobody{label} answered {name}. Missing at random shares them evenly, as a "
                "convention: rely on the bounds."
                for name in compress(table.levels, (answers < 0).all(0))
            ]
        return remarks

    def _like(self, table: Counts) -> TiltedModel:
        return TiltedModel(table, self.summaries, self._ordered, self._by)


def _contrasts(name: Any, levels: list, ordered: bool) -> Iterator[tuple[str, str, Array]]:
    """Yield the name and meaning of each of a variable's deltas, and its multiplier by level."""
    steps = np.arange(len(levels))
    centred = steps - steps.mean()  # A constant changes no share, and this keeps weights in range.
    if len(levels) == 2:
        yield f"delta_{name}", f"'{levels[1]}' against '{levels[0]}'", centred
    elif ordered:
        yield f"delta_{name}", "each level against the one before it", centred
    else:
        for i, level in enumerate(levels[1:], 1):
            yield f"delta_{name}_{level}", f"'{level}' against '{levels[0]}'", steps == i


def _deltas(table: Counts, ordered: Sequence, by: Any) -> tuple[list[Parameter], Array]:
    """Return the sensitivity parameters, and each one's multiplier in every complete cell."""
    names = list(table.levels)
    arms = {("", ""): (True, True)}
    if by is not None:
        axis = names.index(by)
        arms = {
            (f"_{level}", f" under {level}"): (
                table.answers[:, axis] == i,
                table.complete_answers[:, axis] == i,
            )
            for i, level in enumerate(table.levels[by])
        }
    # A variable's log weights span at most two reaches, or one for each step of an ordered one.
    spans = sum(
        len(levels) - 1 if name in ordered else min(len(levels) - 1, 2)
        for name, levels in table.levels.items()
    )
    shared_by = tuple(str(name) for name in table.fully_observed if name != by)
    parameters = []
    scores = []
    for axis, (name, levels) in enumerate(table.levels.items()):
        if name == by:
            continue
        for label, contrast, by_level in _contrasts(name, levels, name in ordered):
            for (suffix, under), (observed_cells, complete_cells) in arms.items():
                inert = not table.counts[observed_cells & (table.answers[:, axis] < 0)].any()
                parameter = Parameter(
                    label + suffix,
                    f"the log odds ratio of {contrast} among those who withheld {name}{under}, "
                    "relative to missing at random",
                    0.0,
                    REAL,
                    "pm.Normal.dist(0, 1)",
                    reach=min(LOG_REACH, LOG_RANGE / (1.5 * spans)),
                    inert=inert,
                    log_ratio=True,
                    shared_by=() if inert else shared_by,
                )
                parameters.append(parameter)
                scores.append(
                    by_level[table.complete_answers[:, axis]] * complete_cells * (not inert)
                )
    return parameters, np.array(scores, dtype=float)
