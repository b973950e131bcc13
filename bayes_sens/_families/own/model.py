"""A user's model as a family: an estimate is the posterior with the parameters held at a point."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
from pytensor.graph.traversal import ancestors
from scipy import special

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Values
from bayes_sens._core.errors import InputError, listing
from bayes_sens._core.terms import CREDIBLE, Point
from bayes_sens._estimation.family import Family
from bayes_sens._families.own import open_ends, terms
from bayes_sens._families.own.conditional import SCORES, Conditional
from bayes_sens._families.own.graph import NOISE, Graph, Impossible
from bayes_sens._families.own.priors import model_priors
from bayes_sens._families.own.reading import centred_intercepts, private_copy
from bayes_sens._inference.bounds import SIGNS, Region
from bayes_sens._numerics.intervals import critical_value, wald_limits
from bayes_sens._numerics.patches import Patches
from bayes_sens._numerics.search import Spans
from bayes_sens._priors.interpreter import using_pytensor

QUANTILES = slice(3, 3 + len(SCORES))
# An interpolation's tolerance in Monte Carlo errors, if all points share their draws, and if not.
SMOOTH = 0.2
NOISY = 2.5
REMARK = (
    "Each estimate is a posterior mean with the sensitivity parameters held fixed, se is the "
    "posterior SD, and the limits are credible. The bounds are the envelope of those."
)


def quantile_error(level: Any) -> Any:
    """Return the Monte Carlo error of a normal interval's end, over that of the mean."""
    return np.sqrt(1 - level**2) / 2 / np.exp(xp.log_normal(critical_value(level)))


def end_error(end: Array, mean: Array, sd: Array, mcse: Array, level: float) -> Array:
    """Return the Monte Carlo error of an interval's end, as if a normal had put it so far out."""
    with np.errstate(all="ignore"):
        distance = np.abs(end - mean) / critical_value(level)
        return np.nan_to_num(mcse / sd) * quantile_error(level) * distance


class Own(Family):
    """The model behind `OwnModel`."""

    interval_name = CREDIBLE

    @using_pytensor()
    def __init__(self, model: Any, sensitivity: Any, estimands: Any, ranges: Any) -> None:
        copy, starts = private_copy(model, sensitivity)
        self.layout, nulls = terms.read_nulls(copy, sensitivity)
        self.wanted = terms.read_estimands(copy, estimands)
        if both := [name for name in self.wanted.shapes if name in sensitivity]:
            raise InputError(f"{listing(both)} is in both sensitivity and estimands. Choose one.")
        self._centred = centred_intercepts(model)
        if centred := [k for k in self._centred if k in (*sensitivity, *self.wanted.shapes)]:
            raise InputError(
                f"Bambi samples {listing(centred)} at the covariates' means. To analyse it, build "
                "the model with center_predictors=False."
            )
        self.graph = Graph(copy, nulls, starts)
        self.priors = model_priors(copy, self.layout)
        parameters, self._bulks = terms.describe_parameters(
            copy, self.layout, nulls, self.priors, ranges
        )
        null, scale = np.transpose([(p.null, p.scale) for p in parameters])
        self.conditional = Conditional(self.graph, self.layout, self.wanted, null, scale)
        terms.check_effect(self.conditional)
        typical = self.graph.typical(3)
        probes = null + np.outer([0.3, -0.7, 2, -3, 30, -30], scale)
        low, high = np.transpose([p.range for p in parameters])
        probes = probes.clip(null + 0.99 * (low - null), null + 0.99 * (high - null))
        self.conditional.informed = self.conditional.find_informed(typical, probes)
        self._entangled = self._with_entangled_priors(copy)
        self._nulls_text = ", ".join(f"{p.name} = {p.null:g}" for p in parameters)
        super().__init__(
            title="Your own PyMC model",
            assumption=f"The model holds with {self._nulls_text}.",
            facts={
                "Observed": ", ".join(x.name for x in (*copy.observed_RVs, *copy.potentials)),
                "In the likelihood": ", ".join(self.conditional.informed)
                or "no sensitivity parameter",
            },
            parameters=[terms.with_limits(p, self.conditional, typical) for p in parameters],
            estimands=terms.describe_estimands(copy, self.wanted),
            rows=np.inf,
        )

    @property
    def model(self) -> pm.Model:
        """The user's model."""
        return self.graph.original

    def _with_entangled_priors(self, model: pm.Model) -> list[str]:
        """Name the parameters whose prior depends on a variable that the data inform."""
        evidence = [*self.graph.model.observed_RVs, *self.graph.model.potentials]
        learnt = {model[name] for name in self.graph.parents(x.name for x in evidence)}
        learnt &= {model[name] for name in self.graph.sampled}
        variables = [k for k in self.layout.shapes if learnt & set(ancestors([model[k]]))]
        return [name for k in variables for name in self.layout.elements[k]]

    @property
    def informed(self) -> Sequence[str]:
        return [k for k in self.parameters if k in (*self.conditional.informed, *self._entangled)]

    @property
    def has_p_values(self) -> bool:
        return False

    @property
    def width(self) -> int:
        return max(sum(np.prod(self.graph.shapes[k], dtype=int) for k in self.graph.sampled), 1)

    def remarks(self) -> list[str]:
        centred = [f"In the draws, {k} is at the covariates' means." for k in self._centred]
        return [REMARK, *centred]

    @cached_property
    def _is_noisy(self) -> bool:
        """Whether different points may have different draws, or discrete values that jump."""
        return bool(self.conditional.informed) or self.graph.jumps(self.wanted.shapes)

    def _exact(self, point: Array) -> tuple[Array, Array]:
        """Return the summary at a point, flat, and the error that interpolating it may add."""
        summary = self.conditional.summary(point)
        tolerance = np.full(summary.shape, np.inf)
        unit = (NOISY if self._is_noisy else SMOOTH) * summary[:, 2] + 1e-9 * np.abs(summary[:, 0])
        tolerance[:, :2] = unit[:, None]
        ends = np.isclose(np.abs(SCORES), critical_value(0.95))
        tolerance[:, QUANTILES][:, ends] = quantile_error(0.95) * unit[:, None]
        return summary.ravel(), tolerance.ravel()

    def _warp(self, points: Array) -> Array:
        return np.arcsinh((points - self.conditional.null) / self.conditional.scale)

    @property
    def is_costly(self) -> bool:
        """Whether a result takes so long that most are interpolated."""
        return bool(self.conditional.informed) or not self.graph.is_cheap(self.wanted.shapes)

    @cached_property
    def _patches(self) -> Patches | None:
        return Patches(self._exact, self._warp) if self.is_costly else None

    def _summaries(self, eta: Values) -> Array:
        """Return `Conditional.summary` at a batch of points; NaN outside the ranges."""
        points = np.column_stack([eta[name] for name in self.parameters]).astype(float)
        near = np.abs(points - self.conditional.null) < 1e-12 * self.conditional.scale
        points = np.where(near, self.conditional.null, points)
        self._at_null  # noqa: B018  No other point may stand in for it.
        if self._patches is None:
            return np.array([self.conditional.summary(point) for point in points])
        return self._patches(points).reshape(len(points), len(self.estimands), -1)

    @cached_property
    def _at_null(self) -> None:
        null = self.conditional.null
        found = self._patches(null[None]) if self._patches else self.conditional.summary(null)
        if np.isnan(found.flat[0]):
            raise InputError(
                f"The model gives no posterior of {next(iter(self.estimands))} at "
                f"{self._nulls_text}. Check the nulls, and that model.debug() finds no fault there."
            )

    def estimates(self, eta: Values) -> Point:
        found = self._summaries(eta)
        extras = {"mcse": np.abs(found[..., 2]), "_quantiles": found[..., QUANTILES]}
        return Point(found[..., 0], np.abs(found[..., 1]), extras=extras)

    def root(self, eta: Values, columns: Sequence[int]) -> Array:
        found = self._summaries(eta)[:, columns]
        variances, axes = np.linalg.eigh(np.nan_to_num(found[..., QUANTILES.stop :][..., columns]))
        return found[..., 1:2] * axes * np.sqrt(variances.clip(0))[:, None]

    def limits(self, point: Point, level: Any, interval: str) -> tuple[Array, Array]:
        if interval == "wald":
            return wald_limits(point.estimate, point.se, level)
        score = np.broadcast_to(special.ndtri((1 + np.asarray(level)) / 2), point.se.shape)
        places = xp.column(np.interp([-score, score], SCORES, np.arange(len(SCORES))))
        below = np.nan_to_num(places).astype(int).clip(max=len(SCORES) - 2)
        low, high = (
            np.take_along_axis(point.extras["_quantiles"][None], at, -1)
            for at in (below, below + 1)
        )
        with np.errstate(invalid="ignore"):
            lower, upper = np.where(low == high, low, low + (places - below) * (high - low))[..., 0]
        return lower, upper

    def estimand_values(self, values: Values) -> Array:
        """Evaluate (draw,) or (draw, point) values, each point with the same random numbers."""
        if values[NOISE].ndim > 1:
            count = max(values[name].shape[1] for name in self.parameters)
            points = [
                {k: v[:, min(i, v.shape[1] - 1)] for k, v in values.items()} for i in range(count)
            ]
            return np.stack([self.estimand_values(point) for point in points], axis=1)
        draws = {name: values[name] for name in (*self.graph.sampled, NOISE)}
        try:
            return self.conditional.results(draws, self.layout.join(values)).T
        except Impossible:
            return np.full((len(values[NOISE]), len(self.estimands)), np.nan)

    @cached_property
    def _searched(self) -> Spans:
        """How far each parameter that needs refits is followed, unless it is given a range."""
        spans = {}
        for name in self.conditional.informed:
            p = self.parameters[name]
            bulk = np.array([min(self._bulks[name][0], p.null), max(self._bulks[name][1], p.null)])
            ends = np.where(np.isinf(p.range), p.stand_in(p.range), bulk)
            for side, end in enumerate(p.range):
                at_end = self.nulls(1) | {name: np.array([end])}
                near = abs(ends[side] - end) < 0.02 * p.scale
                ends[side] = (
                    end if near and not np.isnan(self.point(at_end).se).all() else ends[side]
                )
            spans[name] = (float(ends[0]), float(ends[1]))
        return spans

    def bounding(self, spans: Spans) -> tuple[Family, Spans]:
        """Give every informed parameter a finite span: no likelihood-ratio test confines it."""
        spans = dict(spans)
        for name in self.informed:
            if name not in self.conditional.informed:
                spans.setdefault(name, self.parameters[name].range)
            elif name not in spans:
                spans[name] = self._searched[name]
            elif np.isinf(ends := spans[name]).any() and ends[0] < ends[1]:
                low, high = np.where(np.isinf(ends), self._searched[name], ends).tolist()
                spans[name] = (min(low, high), max(low, high))
        return self, spans

    def reviewed(self, region: Region, level: float, interval: str) -> Region:
        """Open the ends that are still moving, and state the Monte Carlo error of the others."""

        def scores(eta: Values) -> tuple[Array, Array]:
            point = self.point(eta)
            ends = [point.estimate, point.estimate, *self.limits(point, level, interval)]
            mcse = point.extras["mcse"]
            errors = [end_error(end, point.estimate, point.se, mcse, level) for end in ends[2:]]
            return SIGNS * np.stack(ends, axis=1), np.stack([mcse, mcse, *errors], axis=1)

        def drift(*etas: Values) -> Array:
            points = (np.column_stack([eta[name] for name in self.parameters]) for eta in etas)
            return np.array([*map(self.conditional.drift, *points, strict=True)])

        notes = []
        if self.conditional.informed:
            cuts = {
                name: tuple(set(span) - set(self.parameters[name].range))
                for name, span in vars(self).get("_searched", {}).items()
            }
            moving, places = open_ends.at_cut_edges(region, scores, drift, cuts)
            if places:
                found = "Ends that were still moving there are left open. Give ranges to close them"
                found = found if moving.any() else "No end was seen to move there"
                notes.append(f"The search stopped at {' and '.join(places)}. {found}.")
        else:
            moving = open_ends.at_poles(region, scores)
        supports = np.transpose([e.support for e in self.estimands.values()])
        region = open_ends.opened(region, moving, supports)
        ends = np.vstack([region.ignorance, region.uncertainty])
        errors = scores(region.box.at(region.attained))[1].reshape(4, len(ends[0]), 4, -1)
        errors = np.einsum("iaia->ia", errors)
        errors = np.fmax.reduce(np.where(np.isfinite(ends) & ~moving, errors, np.nan))
        if stated := [
            f"{e:.2g} for {k}" for k, e in zip(self.estimands, errors, strict=True) if e >= 0
        ]:
            shown = ", ".join(stated[:6]) + ", ..." * (len(stated) > 6)
            notes.append(f"The Monte Carlo error of a bound is up to {shown}.")
        cautions = [f"Caution: {concern}" for concern in self.conditional.concerns]
        return replace(region, notes=(*region.notes, *notes, *cautions))
