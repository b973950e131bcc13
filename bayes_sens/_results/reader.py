"""One way for explanations and plots to question a problem, a fit or a loaded fit."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from bayes_sens._engine import arguments
from bayes_sens._engine.arrays import Array
from bayes_sens._engine.family import Family
from bayes_sens._engine.terms import Estimand, Outline, Parameter
from bayes_sens._engine.tipping import Curves, crossings
from bayes_sens._errors import InputError, check_choice, listing
from bayes_sens._input.thresholds import check_threshold
from bayes_sens._results import profiles, scaling

if TYPE_CHECKING:
    from bayes_sens._engine.problem import Problem
    from bayes_sens._results.fit import Fit

type Span = tuple[float, float]


def ranked(estimands: Iterable[Estimand]) -> list[Estimand]:
    """Order the estimands by how likely each is to be the one that the user came for."""

    def rank(e: Estimand) -> tuple[bool, ...]:
        return (
            not e.headline,
            e.term is not None,
            e.name == "Intercept",
            e.reference is None,
        )

    return sorted(estimands, key=rank)


def origin(parameter: Parameter) -> float:
    """Return the value from which a parameter's departures are measured."""
    return float(np.clip(np.nan_to_num(parameter.null), *parameter.range))


def bulk(draws: Array) -> Span:
    """Return the central 99% of some draws, less any heavy tails that would dwarf the rest."""
    least, low, high, greatest = np.quantile(draws, [0.005, 0.1, 0.9, 0.995])
    return float(max(least, 2 * low - high)), float(min(greatest, 2 * high - low))


class Reader:
    """Fetches findings, and makes the default choices that all displays share."""

    def __init__(self, source: Problem | Fit, level: float = 0.95, interval: str = "auto") -> None:
        if not hasattr(source, "_outline"):
            raise InputError(f"Give a problem or a fit, not a {type(source).__name__}.")
        arguments.check_interval(level, interval)
        self.source: Any = source
        self.outline: Outline = source._outline
        self.parameters = self.outline.parameters
        self.fitted = not isinstance(source, Family)
        self.options: dict[str, Any] = {"level": level, "interval": interval}
        self.level = level
        self.summary = self.find(profiles.prior_summary) if self.fitted else xr.Dataset()
        self.varying: list[str] = list(self.summary.attrs.get("varying", ()))
        """The parameters that were given a distribution."""
        stated = self.summary["parameter"].values.tolist() if self.fitted else []
        self._quantiles = {k: self.summary["quantiles"].values[i] for i, k in enumerate(stated)}
        self.fixed = {k: float(self.quantiles(k)[0]) for k in stated if k not in self.varying}

    def find(self, function: Callable[..., Any], **options: Any) -> Any:
        """Return a finding, from the fit's store if there is one."""
        if self.fitted:
            return self.source._finding(function, **options)
        return function(profiles.Unfitted(self.source), **options)

    def estimand(self, name: str | None) -> Estimand:
        """Return the named estimand, or the main one."""
        if name is None:
            return ranked(self.outline.estimands.values())[0]
        check_choice("estimand", name, self.outline.estimands)
        return self.outline.estimands[name]

    @staticmethod
    def threshold(estimand: Estimand, value: float | None) -> float | None:
        """Return the value at which the conclusion changes, if one is given or implied."""
        return estimand.reference if value is None else check_threshold(estimand, value)

    @property
    def movable(self) -> list[str]:
        """The parameters worth varying, those with a distribution first."""
        names = [
            k for k, p in self.parameters.items() if not p.optional and p.range[0] < p.range[1]
        ]
        names = [k for k in names if k in self.varying or not self.parameters[k].inert] or names
        return sorted(names, key=lambda name: name not in self.varying)

    def quantiles(self, name: str) -> Array:
        """Return a prior's quantiles at evenly spaced probabilities from 0 to 1."""
        return self._quantiles[name]

    def central(self, name: str, mass: float) -> Span:
        """Return a prior's central interval."""
        tails = [(1 - mass) / 2, (1 + mass) / 2]
        low, high = np.interp(tails, profiles.PROBABILITIES, self.quantiles(name))
        return float(low), float(high)

    def span(self, name: str, given: Any = None) -> Span:
        """Return the part of a parameter's range to draw: its null and the bulk of its prior."""
        parameter, centre = self.parameters[name], origin(self.parameters[name])
        if given is not None:
            low, high = arguments.spans(self.parameters, {name: given})[0][name]
            if not -np.inf < low < high < np.inf:
                raise InputError(f"The range of {name} is {given!r}; give a finite (low, high).")
            return low, high
        reach, part = (1, 0.5) if name in self.varying else (3, 1)
        room = np.minimum(
            reach * parameter.scale, part * np.abs(np.subtract(parameter.range, centre))
        )
        ends = [centre - room[0], centre + room[1]]
        ends += bulk(self.quantiles(name)) if name in self.varying else []
        if abs(self.fixed.get(name, np.inf) - centre) < parameter.reach:
            ends.append(centre + 1.2 * (self.fixed[name] - centre))
        # Estimates soar near a pole, and would flatten the rest of the picture.
        limits = [
            end + 0.08 * (centre - end) if end in parameter.poles else end
            for end in parameter.range
        ]
        return float(max(min(ends), limits[0])), float(min(max(ends), limits[1]))

    def held(self, varied: Collection[str], at: Mapping[str, float] | None) -> dict[str, float]:
        """Return values for the parameters that stay still, where they are not at their nulls.

        A fixed parameter keeps its value. One that a varied parameter needs, if it is to have any
        effect, goes to the far end of its prior's central 95%. One whose null lies outside that
        interval goes to its prior's median. None leaves its allowable range.
        """
        held = {
            name: float(np.clip(value, *self.parameters[name].range))
            for name, value in self.fixed.items()
            if name not in varied
        }
        held |= arguments.given_values(self.parameters, at or {}, varied)
        for name in varied:
            needs = self.parameters[name].needs
            if any(k in varied or held.get(k, n := self.parameters[k].null) != n for k in needs):
                continue
            for other in [k for k in needs if k in self.varying and k not in held][:1]:
                centre, (low, high) = origin(self.parameters[other]), self.central(other, 0.95)
                held[other] = self._rounded(
                    other, low if centre - low > 1.1 * (high - centre) else high
                )
        for name in self.varying:
            low, high = self.central(name, 0.95)
            if name not in {*held, *varied} and not low <= origin(self.parameters[name]) <= high:
                held[name] = self._rounded(name, self.central(name, 0)[0])
        for name, parameter in self.parameters.items():
            low, high = parameter.range
            if name not in {*held, *varied} and (parameter.null < low or parameter.null > high):
                held[name] = self._rounded(name, (low + high) / 2)
        return held

    def _rounded(self, name: str, value: float) -> float:
        centre = origin(self.parameters[name])
        return float(np.clip(centre + float(f"{value - centre:.2g}"), *self.span(name)))

    def curves(self, estimand: Estimand, parameter: str, held: dict[str, float]) -> Curves:
        """Return the estimate and its limits as a function of one parameter."""
        from scipy.interpolate import PchipInterpolator

        nulls = {name: p.null for name, p in self.parameters.items()}
        arguments.check_effective(self.parameters, [parameter], nulls | held)
        table = self.find(profiles.curve, parameter=parameter, at=held, **self.options)
        path, columns = table["point"].values, table["values"].sel(estimand=estimand.name).values
        known = np.isfinite(columns)
        known &= known.sum(1, keepdims=True) > 1
        splines = [
            PchipInterpolator(path[k], column[k]) if k.any() else np.zeros_like
            for column, k in zip(columns, known, strict=True)
        ]

        def curves(x: Array) -> Array:
            inside = [np.interp(x, path, k.astype(float)) > 1 - 1e-9 for k in known]
            return np.where(inside, [spline(x) for spline in splines], np.nan)

        return curves

    def tipping(self, curves: Curves, parameter: str, value: float) -> Array:
        """Return where the estimate and the interval (rows) reach a value, on each side."""
        moved = self.parameters[parameter]
        return crossings(lambda x: curves(x) - value, moved, origin(moved))

    def surface(
        self,
        parameters: Sequence[str] | None = None,
        ranges: Mapping[str, Span] | None = None,
        at: Mapping[str, float] | None = None,
    ) -> tuple[list[str], dict[str, float], xr.Dataset]:
        """Return two parameters, the values of the others, and the estimates over the two."""
        ranges = ranges or {}
        arguments.spans(self.parameters, ranges)
        default = [
            name for name in dict.fromkeys([*ranges, *self.movable]) if name not in (at or {})
        ]
        names = default[:2] if parameters is None else list(parameters)
        if len(set(names)) != 2 or len(names) != 2:
            raise InputError(
                f"A map needs two sensitivity parameters, and has {listing(names)}. For one, use "
                "bs.plot.sweep."
            )
        for name in names:
            check_choice("parameter", name, self.parameters)
        spans = [[name, *self.span(name, ranges.get(name))] for name in names]
        held = self.held(names, at)
        return names, held, self.find(profiles.surface, spans=spans, at=held, **self.options)

    def joint(
        self, estimands: Sequence[str] | None = None, ranges: Mapping[str, Any] | None = None
    ) -> tuple[xr.Dataset, bool]:
        """Return two estimates over the ranges, and whether the priors had to set those."""
        default = [estimand.name for estimand in ranked(self.outline.estimands.values())[:2]]
        names = [self.estimand(name).name for name in (default if estimands is None else estimands)]
        if len(set(names)) != 2 or len(names) != 2:
            raise InputError(f"A joint region needs two estimands, and has {listing(names)}.")
        spans, narrowed = arguments.spans(self.parameters, ranges or {})[0], False
        if self.fitted and ranges is None:
            rows = self.source.compare(self.level).xs("ignorance", level="method").loc[names]
            if narrowed := bool(np.isinf(rows).any(axis=None)):
                spans = {name: self.central(name, self.level) for name in self.varying} | self.fixed
        table = self.find(profiles.joint, estimands=sorted(names), ranges=spans, level=self.level)
        if np.isinf(table["ignorance"]).any():
            raise InputError(
                f"The region of {listing(names)} is unbounded. Limit the sensitivity parameters "
                "with ranges={name: (low, high)}."
            )
        order = [sorted(names).index(name) for name in names]
        return table.isel(estimand=order, other=order), narrowed

    def by_prior_scale(self, scales: list[float] | None = None) -> xr.Dataset:
        """Return the posterior interval at multiples of the prior's scale."""
        if not self.varying:
            raise InputError("This needs a fit with a distribution on a sensitivity parameter.")
        return self.find(scaling.by_prior_scale, scales=scales, level=self.level)

    def default_requests(self) -> list[Callable[[], Any]]:
        """List the calls that fetch what explanations and plots read unless told otherwise."""
        main = self.estimand(None)
        requests: list[Callable[[], Any]] = [self.surface, self.joint, self.by_prior_scale]
        requests += [partial(self.curves, main, k, self.held([k], None)) for k in self.movable]
        if len(self.varying) > 1:
            requests.append(partial(self.find, profiles.under_prior, **self.options))
        return [*requests, partial(self.find, profiles.implied)]
