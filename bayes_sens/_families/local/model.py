"""A small, unseen misspecification of a working model (Copas and Eguchi 2005).

The true density of one complete observation is the working model's times ``exp(epsilon u)``, for a
direction u of unit variance. To first order, the usual analysis then estimates

    truth + epsilon * slope,   |slope| <= sqrt(n * (observed variance - complete variance)).
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import xarray as xr

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.terms import REAL, Parameter, Point
from bayes_sens._estimation.blocks import Block, Noise, NormalEstimates, weak_variable
from bayes_sens._estimation.family import Family
from bayes_sens._families.local.complete import declare
from bayes_sens._families.local.geometry import Geometry, independent_rows
from bayes_sens._numerics.newton import matrix_root

USUAL = "working_limit"  # What the usual analysis estimates, right or wrong.


class Misspecified(Family):
    """Estimates that drift with ``epsilon``: along ``slope``, or each in its worst direction."""

    def __init__(
        self,
        geometry: Geometry,
        slope: Array | None = None,
        errors: Mapping[str, Array] | None = None,
        notes: Sequence[str] = (),
        dof: Any = np.inf,
    ) -> None:
        self.geometry = geometry
        self._shared_slope = slope
        self.dof = dof
        self.slope = geometry.worst_bias if slope is None else slope
        self.errors = dict(errors or {})
        self.notes = tuple(notes)
        kept, root = independent_rows(geometry.observed)
        if kept:
            self._centre = geometry.estimate[kept]
            axis = f"{USUAL}_of"
            # The default prior is flat in effect, even if the informations are totals with n = 1.
            variable = weak_variable(USUAL, self._centre, geometry.se[kept], 1e4, axis)
            coords = {axis: [geometry.names[i] for i in kept]}
            block = NormalEstimates((variable,), coords, self._centre, root[kept])
            self._loading = (root @ block.whitener).T
        else:
            self._centre = np.zeros(1)
            self._loading = np.zeros((1, len(root)))
            block = Noise(USUAL, 1)
        scale = geometry.n**-0.5
        least = geometry.efficiency.min()
        most = geometry.efficiency.max()
        epsilon = Parameter(
            "epsilon",
            "the SD of the log ratio of the true density of one complete observation to the "
            "working model's; complete data would reveal "
            f"{1.96 * scale:.2g} about half the time",
            0.0,
            REAL,
            f"pm.Normal.dist(0, {scale:.2g})",
            scale=scale,
        )
        super().__init__(
            title="Local misspecification",
            assumption="The working model for the complete data is right.",
            facts={
                "Observations": f"{geometry.n:,.10g}",
                "Efficiency λ": " to ".join(dict.fromkeys([f"{least:.3g}", f"{most:.3g}"])),
                "Direction": "each estimand's worst" if slope is None else "as given",
            },
            blocks=[block],
            parameters=[epsilon],
            estimands=geometry.estimands,
            rows=geometry.n,
        )

    def _usual(self, values: Values) -> Tensor:
        return self.geometry.estimate + xp.dot(values[USUAL] - self._centre, self._loading)

    def quantities(self, values: Values) -> Values:
        g = self.geometry
        true = xp.clip(self._usual(values) - xp.column(values["epsilon"]) * self.slope, *g.supports)
        result = {e.name: true[..., i] for i, e in enumerate(g.estimands) if e.term is None}
        if terms := [i for i, e in enumerate(g.estimands) if e.term is not None]:
            result["coef"] = true[..., terms]
        return result

    def estimates(self, eta: Values) -> Point:
        g = self.geometry
        shift = -eta["epsilon"][:, None] * self.slope
        se = np.tile(g.se, (len(shift), 1))
        return Point(np.clip(g.estimate + shift, *g.supports), se, extras={"_shift": shift})

    def limits(self, point: Point, level: Any, interval: str) -> tuple[Array, Array]:
        """Slide the usual interval: to first order ε changes its place and not its width."""
        usual = Point(np.broadcast_to(self.geometry.estimate, point.se.shape), point.se)
        limits = np.array(super().limits(usual, level, interval)) + point.extras["_shift"]
        lower, upper = limits if interval == "wald" else np.clip(limits, *self.geometry.supports)
        return lower, upper

    def local_covariances(self) -> tuple[Array, Array]:
        return self.geometry.complete, self.geometry.observed

    def remarks(self) -> list[str]:
        remarks = list(self.notes)
        if self._shared_slope is None and np.count_nonzero(self.slope) > 1:
            remarks.append(
                "Each estimand is moved in its own worst direction, so read them one at a time."
            )
        return remarks

    def figure_data(self) -> xr.Dataset:
        g = self.geometry
        square = ("estimand", "other")
        variables = {"estimate": ("estimand", g.estimate), "complete": (square, g.complete)}
        variables["observed"] = (square, g.observed)
        return xr.Dataset(variables, coords={"estimand": g.names})

    def complete(self, values: Values) -> Values:
        estimands = self.quantities(values)
        declare(self.geometry, self._usual(values), self.stack(estimands))
        return estimands

    def kept_blocks(self) -> Sequence[Block]:
        return self.blocks

    def simulate(self, rng: np.random.Generator, values: Values, rows: int) -> tuple[Self, Array]:
        """Draw the complete-data estimate, then add the bias and the error from hiding data."""
        g = self.geometry
        truth = self.stack(self.quantities(values))
        complete = g.complete * g.n / rows
        observed = g.observed * g.n / rows
        estimate = truth + values["epsilon"] * self.slope
        for root in map(matrix_root, (complete, observed - complete)):
            estimate = estimate + root @ rng.standard_normal(root.shape[1])
        new = replace(g, estimate=np.clip(estimate, *g.supports), n=rows)
        new = replace(new, complete=complete, observed=observed)
        return type(self)(new, self._shared_slope, dof=self.dof), truth
