"""The chain from the true effect, through each bias, to the published studies."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.errors import InputError, check_choice, listing
from bayes_sens._core.terms import Estimand, Point
from bayes_sens._data.frames import Frame
from bayes_sens._estimation.blocks import Block
from bayes_sens._estimation.family import Family
from bayes_sens._families.meta.complete import declare
from bayes_sens._families.meta.confounding import Confounded, Confounding
from bayes_sens._families.meta.copas import Copas, check_order
from bayes_sens._families.meta.likelihood import RandomEffects
from bayes_sens._families.meta.misclassification import Misclassification, Misclassified
from bayes_sens._families.meta.pooling import TAU_METHODS, Pooled, pool
from bayes_sens._families.meta.steps import StepSelection
from bayes_sens._families.meta.storage import as_dataset
from bayes_sens._families.meta.studies import Studies
from bayes_sens._families.meta.weight_function import WeightFunction
from bayes_sens._inference.bounds import Region
from bayes_sens._numerics.intervals import critical_value, wald_limits
from bayes_sens._numerics.search import Spans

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


@dataclass(frozen=True, kw_only=True)
class ChainPoint(Point):
    """Estimates with their parameter values and fits, from which limits at any level follow."""

    eta: Values
    found: Values


class Chain(Family):
    """Confounding shifts the effect, misclassification shrinks it, and publication selects."""

    def __init__(
        self,
        frame: Frame,
        studies: Studies,
        labels: list[str],
        biases: dict[str, Any],
        tau: str,
        ratio: bool,
    ) -> None:
        check_choice("tau", tau, TAU_METHODS)
        self._labels = labels
        self.biases = biases
        self.tau = tau
        # Misclassification is defined for log odds ratios alone.
        self._ratio = ratio = ratio or "misclassification" in biases
        self.pooled = usual = pool(studies, tau)
        confounding, misclassification, selection = map(biases.get, KINDS)
        if selection and len(studies) < 3:
            raise InputError("A model of publication bias needs at least 3 studies.")
        self.likelihood = selection._likelihood(usual) if selection else RandomEffects(usual)
        self._table = {"effect": studies.effect, "variance": studies.variance}
        self.confounded = self._misclassified = None
        if confounding:
            self._table["kappa"] = confounding._read(frame)
            self.confounded = Confounded(usual, self._table["kappa"], confounding.sigma_x)
        if misclassification:
            self._table["exposed"] = misclassification._read(frame)
            self._misclassified = Misclassified(usual, self._table["exposed"])
        self.dof = usual.dof
        parts = [self.likelihood, self.confounded, self._misclassified]
        meaning = f"the mean {'log ratio' if ratio else 'effect'} over all studies, free of bias"
        super().__init__(
            title="Random-effects meta-analysis",
            assumption=f"The published studies are free of {' and of '.join(biases) or 'bias'}.",
            facts={
                "studies": f"{len(studies):,}",
                "precision": studies.source,
                "between-study SD": f"{np.sqrt(usual.tau2):.4g}, by {TAU_METHODS[tau]}",
            },
            blocks=[self.likelihood],
            parameters=[p for part in parts if part for p in part.parameters],
            estimands=[Estimand("effect", meaning, reference=0.0, ratio=ratio)],
            rows=len(studies),
            cost=len(studies),
        )

    def _effect(self, pooled: Tensor, eta: Values) -> Tensor:
        """Undo the biases within the studies, the last to arise first."""
        for bias in (self._misclassified, self.confounded):
            pooled = bias.remove(pooled, eta) if bias else pooled
        return pooled

    def quantities(self, values: Values) -> Values:
        return {"effect": self._effect(values["pooled"], values)} | self.likelihood.derived(values)

    def estimand_values(self, values: Values) -> Array:
        # Leaves out the count of unpublished studies, which costs a pass over all the studies.
        with np.errstate(all="ignore"):
            effect = self._effect(values["pooled"], values)
        return xp.column(effect + np.zeros(self.batch_shape(values)))

    def allowed(self, values: Values) -> dict[str, tuple[Tensor, Tensor]]:
        limits = self._misclassified.allowed(values["pooled"]) if self._misclassified else {}
        if self.confounded:
            limits["efficiency"] = (self.confounded.least_efficiency, 1.0)
        return limits

    def feasible(self, values: Values) -> Tensor:
        return self.likelihood.possible(values)

    def point(self, eta: Values, exact: bool = False) -> ChainPoint:
        """Differentiate exactly, since a step near a pole of misclassification would cross it."""
        count = max(map(len, eta.values()), default=1)
        found = {
            name: np.broadcast_to(v, (count, *v.shape[1:]))
            for name, v in self.likelihood.solve(eta).found.items()
        }
        with np.errstate(all="ignore"):
            estimate = self._effect(found["pooled"], eta)
            slope = self._misclassified.slope(found["pooled"], eta) if self._misclassified else 1.0
        allowed = np.ones(count, dtype=bool)
        for name, parameter in self.parameters.items():
            allowed &= ~((eta[name] < parameter.range[0]) | (eta[name] > parameter.range[1]))
        known = allowed & np.isfinite(estimate)
        return ChainPoint(
            np.where(known, estimate, np.nan)[:, None],
            np.where(known, slope * found["se"], np.nan)[:, None],
            np.where(allowed, found["loglik"], np.nan),
            {name: found[name] for name in self.likelihood.columns},
            eta=eta,
            found=found,
        )

    def limits(self, point: Point, level: Any, interval: str) -> tuple[Array, Array]:
        """Set limits on the pooled mean, and carry each through the other biases."""
        if interval == "wald":
            return wald_limits(point.estimate, point.se, level)
        assert isinstance(point, ChainPoint)
        critical = np.broadcast_to(critical_value(level, self.dof), point.estimate.shape)[:, 0]
        pooled = self.likelihood.limits(point.eta, point.found, critical)
        with np.errstate(all="ignore"):
            ends = self._effect(pooled, point.eta)
        lower, upper = np.where(np.isnan(point.estimate), np.nan, ends[..., None])
        return lower, upper

    @property
    def has_p_values(self) -> bool:
        return not self.informed

    def implied(self, eta: Values) -> tuple[str, dict[str, Array]] | None:
        if not self.informed:
            return None

        def share(piece: Values) -> Values:
            return {"unpublished": 1 - self.rows / (self.rows + self.likelihood.unpublished(piece))}

        fitted = xp.batched(self.fitted)
        return "Share of all studies", self.in_chunks(share, fitted | eta)

    def bounding(self, spans: Spans) -> tuple[Family, Spans]:
        check_order(spans)
        return self, spans

    def reviewed(self, region: Region, level: float, interval: str) -> Region:
        """Say how much selection the ends suppose, where the likelihood has set the ranges."""
        screened = np.isfinite(region.least_loglik)
        return (
            replace(region, notes=(*region.notes, *self._unpublished_at_the_ends(region)))
            if screened
            else region
        )

    def _unpublished_at_the_ends(self, region: Region) -> list[str]:
        """Say how much selection the finite ends of some bounds suppose."""
        places = product(("ignorance", "uncertainty"), ("lower", "upper"))
        ends = np.append(region.ignorance, region.uncertainty)
        counts = [
            f"{n:,.0f}" if n < 1e6 else "over a million" for n in region.extras["unpublished"]
        ]
        parts = [
            f"{count} at the {side} end of {method}"
            for (method, side), end, count in zip(places, ends, counts, strict=True)
            if np.isfinite(end)
        ]
        note = (
            f"Beside {self.rows:,.0f} published studies, bounds() supposes this many unpublished "
            f"ones: {'; '.join(parts)}. If that is implausible, give it narrower ranges."
        )
        return [note] if parts else []

    def remarks(self) -> list[str]:
        return [*self.likelihood.remarks(), *self.pooled.studies.remarks]

    def figure_data(self) -> xr.Dataset:
        columns = self._table | {"label": np.array(self._labels, dtype=str)}
        biases = self._portable_biases()
        return as_dataset(columns, self.pooled.estimate, biases, tau=self.tau, ratio=self._ratio)

    def _portable_biases(self) -> list[Any]:
        """Return the biases, reading from the columns of ``_table``."""
        columns = {"confounding": {"kappa": "kappa"}, "misclassification": {"exposed": "exposed"}}
        return [replace(bias, **columns.get(kind, {})) for kind, bias in self.biases.items()]

    def complete(self, values: Values) -> Values:
        return self.quantities(values) | declare(self.likelihood, values)

    def kept_blocks(self) -> Sequence[Block]:
        return self.blocks

    def simulate(self, rng: np.random.Generator, values: Values, rows: int) -> tuple[Self, Array]:
        """Return the chain for new published studies like these, and the true effect."""
        studies = self.pooled.studies
        chosen = rng.integers(len(studies), size=rows)
        # The chances of publication are stated for the two extreme studies, so both stay.
        chosen[:2] = studies.variance.argmin(), studies.variance.argmax()
        table = {name: column[chosen] for name, column in self._table.items()}
        table["effect"] = self.likelihood.draw(rng, values, chosen)
        truth = Pooled(Studies(table["effect"], table["variance"]), float(values["tau"]) ** 2)
        effect = values["pooled"]
        if self._misclassified:
            effect = Misclassified(truth, table["exposed"]).remove(effect, values)
        if self.confounded:
            effect = Confounded(truth, table["kappa"], self.confounded.sigma_x).remove(
                effect, values
            )
        studies = Studies(table["effect"], table["variance"])
        labels = [str(number) for number in range(rows)]
        biases = by_kind(self._portable_biases())
        chain = type(self)(
            Frame(pd.DataFrame(table)), studies, labels, biases, self.tau, self._ratio
        )
        return chain, np.array([effect], dtype=float)
