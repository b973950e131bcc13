"""The chain from the true effect, through each bias, to the published studies."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Tensor, Values
from bayes_sens._engine.blocks import Solution
from bayes_sens._engine.family import Family
from bayes_sens._engine.intervals import critical_value, wald_limits
from bayes_sens._engine.terms import Estimand, Point
from bayes_sens._errors import InputError, check_choice, listing
from bayes_sens._input.frames import Frame
from bayes_sens.meta._confounding import Confounded, Confounding
from bayes_sens.meta._copas import Copas
from bayes_sens.meta._likelihood import RandomEffects
from bayes_sens.meta._misclassification import Misclassification, Misclassified
from bayes_sens.meta._pooling import TAU_METHODS, Pooled, pool
from bayes_sens.meta._steps import StepSelection
from bayes_sens.meta._studies import Studies
from bayes_sens.meta._weight_function import WeightFunction

type Selection = Copas | StepSelection | WeightFunction
type Bias = Confounding | Misclassification | Selection

# In the order in which they arise.
KINDS: dict[str, Any] = {
    "confounding": Confounding,
    "misclassification": Misclassification,
    "publication bias": Copas | StepSelection | WeightFunction,
}


def by_kind(biases: Bias | Sequence[Bias]) -> dict[str, Any]:
    """Sort biases into the order in which they arise, at most one of each kind."""
    given = (
        list(biases) if isinstance(biases, Iterable) and not isinstance(biases, str) else [biases]
    )
    if unknown := [b for b in given if not isinstance(b, tuple(KINDS.values()))]:
        raise InputError(
            f"biases holds {listing(unknown)}. Give objects from bs.meta, such as "
            'bs.meta.Copas("positive").'
        )
    found = {kind: [b for b in given if isinstance(b, cls)] for kind, cls in KINDS.items()}
    for kind, alike in found.items():
        if len(alike) > 1:
            raise InputError(f"biases holds {len(alike)} models of {kind}. Give one at a time.")
    return {kind: alike[0] for kind, alike in found.items() if alike}


class Chain(Family):
    """Confounding shifts the effect, misclassification shrinks it, and publication selects."""

    def __init__(
        self, frame: Frame, studies: Studies, biases: dict[str, Any], tau: str, ratio: bool
    ) -> None:
        check_choice("tau", tau, TAU_METHODS)
        self._biases, self._tau, self._ratio = biases, tau, ratio
        self._usual = usual = pool(studies, tau)
        confounding, misclassification, selection = map(biases.get, KINDS)
        if selection and len(studies) < 3:
            raise InputError("A model of publication bias needs at least 3 studies.")
        self._likelihood = selection._likelihood(usual) if selection else RandomEffects(usual)
        self._table = {"effect": studies.effect, "variance": studies.variance}
        self._confounded = self._misclassified = None
        if confounding:
            self._table["kappa"] = confounding._read(frame)
            self._confounded = Confounded(usual, self._table["kappa"], confounding.sigma_x)
        if misclassification:
            self._table["exposed"] = misclassification._read(frame)
            self._misclassified = Misclassified(usual, self._table["exposed"])
        parts = [self._likelihood, self._confounded, self._misclassified]
        meaning = f"the mean {'log ratio' if ratio else 'effect'} over all studies, free of bias"
        super().__init__(
            title="Random-effects meta-analysis",
            assumption=f"The published studies are free of {' and of '.join(biases) or 'bias'}.",
            facts={
                "studies": f"{len(studies):,}",
                "between-study SD": f"{np.sqrt(usual.tau2):.4g}, by {TAU_METHODS[tau]}",
            },
            blocks=[self._likelihood],
            parameters=[p for part in parts if part for p in part.parameters],
            estimands=[Estimand("effect", meaning, reference=0.0, ratio=ratio)],
            rows=len(studies),
            dof=usual.dof,
            cost=len(studies),
        )

    def _effect(self, pooled: Tensor, eta: Values) -> Tensor:
        """Undo the biases within the studies, the last to arise first."""
        for bias in (self._misclassified, self._confounded):
            pooled = bias.remove(pooled, eta) if bias else pooled
        return pooled

    def _quantities(self, values: Values) -> Values:
        return {"effect": self._effect(values["pooled"], values)} | self._likelihood.derived(values)

    def _estimand_values(self, values: Values) -> Array:
        # Leaves out the count of unpublished studies, which costs a pass over all the studies.
        with np.errstate(all="ignore"):
            effect = self._effect(values["pooled"], values)
        return xp.column(effect + np.zeros(self._batch_shape(values)))

    def _allowed(self, values: Values) -> dict[str, tuple[Tensor, Tensor]]:
        limits = self._misclassified.allowed(values["pooled"]) if self._misclassified else {}
        if self._confounded:
            limits["efficiency"] = (self._confounded.least_efficiency, 1.0)
        return limits

    def _feasible(self, values: Values) -> Tensor:
        return self._likelihood.possible(values)

    def _linearise(self, eta: Values, solutions: list[Solution]) -> tuple[Array, Array]:
        """Differentiate exactly, since a step near a pole of misclassification would cross it."""
        pooled, error = solutions[0].centre[:, 0], solutions[0].root[:, 0, 0]
        with np.errstate(all="ignore"):
            slope = self._misclassified.slope(pooled, eta) if self._misclassified else 1.0
            estimate, se = np.broadcast_arrays(self._effect(pooled, eta), slope * error)
        known = np.isfinite(estimate)
        return np.where(known, estimate, np.nan)[:, None], np.where(known, se, np.nan)[
            :, None, None
        ]

    def _extras(self, eta: Values, solutions: list[Any], point: Point) -> dict[str, Array]:
        found = solutions[0].found | {f"_at_{name}": v for name, v in eta.items()}
        count = len(point.estimate)
        return {name: np.broadcast_to(v, (count, *v.shape[1:])) for name, v in found.items()}

    def _limits(self, point: Point, level: Any, interval: str) -> tuple[Array, Array]:
        """Set limits on the pooled mean, and carry each through the other biases."""
        if interval == "wald":
            return wald_limits(point.estimate, point.se, level)
        critical = np.broadcast_to(critical_value(level, self._dof), point.estimate.shape)[:, 0]
        eta = {name: point.extras[f"_at_{name}"] for name in self._parameters}
        with np.errstate(all="ignore"):
            ends = self._effect(np.array(self._likelihood.limits(point.extras, critical)), eta)
        lower, upper = np.where(np.isnan(point.estimate), np.nan, ends[..., None])
        return lower, upper

    def _implied(self, eta: Values) -> tuple[str, dict[str, Array]] | None:
        if not self._informed:
            return None

        def share(piece: Values) -> Values:
            return {
                "unpublished": 1 - self._rows / (self._rows + self._likelihood.unpublished(piece))
            }

        fitted = xp.batched(self._fitted)
        return "Share of all studies", self._in_chunks(share, fitted | eta)

    def _portable_biases(self) -> list[Any]:
        """Return the biases, reading from the columns of ``_table``."""
        columns = {"confounding": {"kappa": "kappa"}, "misclassification": {"exposed": "exposed"}}
        return [replace(bias, **columns.get(kind, {})) for kind, bias in self._biases.items()]

    def _replicate(self, rng: np.random.Generator, values: Values, rows: int) -> tuple[Any, Array]:
        """Return new published studies like these, and the true effect."""
        studies = self._usual.studies
        chosen = rng.integers(len(studies), size=rows)
        # The chances of publication are stated for the two extreme studies, so both stay.
        chosen[:2] = studies.variance.argmin(), studies.variance.argmax()
        table = {name: column[chosen] for name, column in self._table.items()}
        table["effect"] = self._likelihood.draw(rng, values, chosen)
        truth = Pooled(Studies(table["effect"], table["variance"]), float(values["tau"]) ** 2)
        effect = values["pooled"]
        if self._misclassified:
            effect = Misclassified(truth, table["exposed"]).remove(effect, values)
        if self._confounded:
            effect = Confounded(truth, table["kappa"], self._confounded.sigma_x).remove(
                effect, values
            )
        return pd.DataFrame(table), np.array([effect], dtype=float)
