"""One way for explanations and plots to question a problem, a fit or a loaded fit."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
import xarray as xr

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError, check_choice, listing
from bayes_sens._core.terms import Estimand, Outline, Parameter
from bayes_sens._core.thresholds import check_threshold
from bayes_sens._inference import arguments
from bayes_sens._numerics.tipping import Curves, crossings, origin
from bayes_sens._results import profiles, scaling
from bayes_sens._results.archive import Archive

if TYPE_CHECKING:
    from bayes_sens._api.fit import Fit
    from bayes_sens._api.problem import Problem

NO_EFFECT = 1e-5  # In standard errors: less movement than this is rounding error.
MINOR = 0.1  # The share of the greatest movement below which a parameter is shown only if asked.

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


def _short_of_poles(parameter: Parameter) -> list[float]:
    """Return the range, less the ends where estimates soar and would flatten a picture."""
    centre = origin(parameter)
    return [x + 0.08 * (centre - x) if x in parameter.poles else x for x in parameter.range]


def _departed(parameter: Parameter, departure: float) -> float:
    """Return a value whose departure from the origin is a round number."""
    value = origin(parameter) + float(f"{departure:.2g}")
    low, high = _short_of_poles(parameter)
    return min(max(value, low), high)


def is_flat(values: Array) -> bool:
    """Say whether an estimate and its limits (rows) stay still along the last axis."""
    with np.errstate(invalid="ignore"):
        change = np.fmax.reduce(values, axis=-1) - np.fmin.reduce(values, axis=-1)
        width = np.fmin.reduce(values[2] - values[1], axis=None)
        return bool(np.isfinite(width) and np.fmax.reduce(change, axis=None) <= NO_EFFECT * width)


def bulk(draws: Array) -> Span:
    """Return the central 99% of some draws, less any heavy tails that would dwarf the rest."""
    least, low, high, greatest = np.quantile(draws, [0.005, 0.1, 0.9, 0.995])
    return float(max(least, 2 * low - high)), float(min(greatest, 2 * high - low))


def is_fit(source: object) -> TypeGuard[Fit]:
    """Say whether something is a fit, live or loaded."""
    return hasattr(source, "_finding")


class Reader:
    """Fetches findings, and makes the default choices that all displays share."""

    def __init__(self, source: Problem | Fit, level: float = 0.95, interval: str = "auto") -> None:
        if not hasattr(source, "_outline"):
            raise InputError(f"Give a problem or a fit, not a {type(source).__name__}.")
        arguments.check_interval(level, interval)
        self.source: Any = source
        self.outline: Outline = source._outline
        self.parameters = self.outline.parameters
        self.fitted = is_fit(source)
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
        return function(profiles.Unfitted(self.source._family), **options)

    def _saved(self, function: Callable[..., Any]) -> list[dict[str, Any]] | None:
        """Return the requests for a finding that a loaded fit can meet; None if it is live."""
        store = self.source._posterior if self.fitted else None
        return store.requests(function) if isinstance(store, Archive) else None

    def _saved_alike(self, function: Callable[..., Any], **wanted: Any) -> list[dict[str, Any]]:
        """Return a loaded fit's requests with some arguments, and these options."""
        wanted |= self.options
        return [r for r in self._saved(function) or () if all(r[k] == wanted[k] for k in wanted)]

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

    @cached_property
    def movable(self) -> list[str]:
        """The parameters worth varying, those with a distribution first."""
        names = [
            k for k, p in self.parameters.items() if not p.optional and p.range[0] < p.range[1]
        ]
        names = [k for k in names if k in self.varying or not self.parameters[k].inert] or names
        return sorted(names, key=lambda name: name not in self.varying)

    @cached_property
    def _movement(self) -> dict[str, dict[str, float]]:
        """How far each movable parameter moves each estimand; infinitely, for all that is known."""
        values = np.full((len(self.parameters), len(self.outline.estimands)), np.nan)
        if self.holds_by_rule:
            values = self.find(profiles.movement)["values"].values
        rows = {
            name: np.where(np.isnan(row), 0 if p.inert else np.inf, row)
            for (name, p), row in zip(self.parameters.items(), values, strict=True)
        }
        return {
            e: {k: rows[k][i] for k in self.movable} for i, e in enumerate(self.outline.estimands)
        }

    def movers(self, estimand: Estimand) -> list[str]:
        """Return the movable parameters that have any effect on an estimand."""
        return [name for name, size in self._movement[estimand.name].items() if size > NO_EFFECT]

    def leading(self, estimand: Estimand) -> list[str]:
        """Return the movers, less those whose effect is slight beside another's."""
        sizes = self._movement[estimand.name]
        greatest = max((size for size in sizes.values() if size < np.inf), default=0)
        return [name for name in self.movers(estimand) if sizes[name] >= MINOR * greatest]

    def axes(
        self, estimand: Estimand, given: Collection[str] = (), at: Collection[str] = ()
    ) -> list[str]:
        """Choose a map's parameters: any given, then those that move the estimand most."""
        sizes = self._movement[estimand.name]
        strongest = sorted(self.leading(estimand), key=lambda name: -sizes[name])
        wanted = dict.fromkeys([*given, *strongest, *self.movers(estimand), *sizes])
        chosen = [name for name in wanted if name not in at][:2]
        return [name for name in dict.fromkeys([*given, *sizes]) if name in chosen]

    def quantiles(self, name: str) -> Array:
        """Return a prior's quantiles at evenly spaced probabilities from 0 to 1."""
        return self._quantiles[name]

    def central(self, name: str, mass: float) -> Span:
        """Return a prior's central interval: that of `Fit.compare`, unless a file lacks it."""
        saved = self._saved(profiles.central)
        if saved is None or {"level": mass} in saved:
            table = self.find(profiles.central, level=mass)
            low, high = table["ends"].values[table["parameter"].values.tolist().index(name)]
        else:
            tails = [(1 - mass) / 2, (1 + mass) / 2]
            low, high = np.interp(tails, profiles.PROBABILITIES, self.quantiles(name))
        return float(low), float(high)

    def span(self, name: str, given: Any = None) -> Span:
        """Return the part of a parameter's range to draw: its null and the bulk of its prior."""
        parameter = self.parameters[name]
        centre = origin(self.parameters[name])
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
        low, high = _short_of_poles(parameter)
        return float(max(min(ends), low)), float(min(max(ends), high))

    def held(self, varied: Collection[str], at: Mapping[str, float] | None) -> dict[str, float]:
        """Return values for the parameters that stay still, where they are not at their nulls.

        A fixed parameter keeps its value. A null is left only if it must be: for the far end of
        the prior's central 95% if a varied parameter would have no effect, and for the middle of
        the allowable range if the data rule it out.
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
                held[other] = self._far_end(other)
        for name, parameter in self.parameters.items():
            low, high = parameter.range
            if name not in {*held, *varied} and (parameter.null < low or parameter.null > high):
                width = high - low if np.isfinite(high - low) else 2 * parameter.scale
                held[name] = _departed(
                    parameter, np.sign(origin(parameter) - parameter.null) * width / 2
                )
        return held

    def _far_end(self, name: str) -> float:
        ends = self.central(name, 0.95)
        below, above = (float(f"{end - origin(self.parameters[name]):.5g}") for end in ends)
        # The margin keeps a symmetric prior on the upper side, whatever its quantiles' error.
        return _departed(self.parameters[name], below if -below > 1.1 * above else above)

    def held_along(self, parameter: str, at: Mapping[str, float] | None = None) -> dict[str, float]:
        """Return `held`, with the same bias's others moved too if their nulls leave no room."""
        held = self.held([parameter], at)
        if not self.holds_by_rule:
            return self._as_saved(profiles.curve, held, at, parameter=parameter)
        moved = self.parameters[parameter]
        others = [k for k in self.varying if k != parameter and k not in held]
        others = [k for k in others if self.parameters[k].source == moved.source]
        if others and not moved.needs:
            table = self.find(profiles.curve, parameter=parameter, at=held, **self.options)
            is_away = np.abs(table["point"].values - origin(moved)) > 1e-6 * moved.scale
            if np.isnan(table["values"].values[0, is_away]).all():
                held |= {name: self._far_end(name) for name in others}
        return held

    @cached_property
    def holds_by_rule(self) -> bool:
        """Whether the findings follow `held`. A file without `movement` has its own defaults."""
        return self._saved(profiles.movement) != []

    def _as_saved(
        self, function: Callable[..., Any], held: dict, at: Mapping | None, **wanted: Any
    ) -> dict[str, float]:
        """Return the held values or, for a file that chose others by default, the file's own."""
        if self.holds_by_rule:
            return held
        saved = [request["at"] for request in self._saved_alike(function, **wanted)]
        saved = [own for own in saved if (at or {}).items() <= own.items()]
        if not saved or held in saved:
            return held
        return {name: saved[-1][name] for name in self.parameters if name in saved[-1]}

    def curves(self, estimand: Estimand, parameter: str, held: dict[str, float]) -> Curves:
        """Return the estimate and its limits as a function of one parameter."""
        from scipy.interpolate import PchipInterpolator

        nulls = {name: p.null for name, p in self.parameters.items()}
        arguments.check_effective(self.parameters, [parameter], nulls | held)
        table = self.find(profiles.curve, parameter=parameter, at=held, **self.options)
        path = table["point"].values
        columns = table["values"].sel(estimand=estimand.name).values
        known = np.isfinite(columns)
        known &= known.sum(1, keepdims=True) > 1
        splines = [
            PchipInterpolator(path[k], column[k]) if k.any() else np.zeros_like
            for column, k in zip(columns, known, strict=True)
        ]

        def curves(x: Array) -> Array:
            def share(marked: Array) -> Array:
                return np.array([np.interp(x, path, row) for row in marked.astype(float)])

            values = np.where(share(known) > 1 - 1e-9, [spline(x) for spline in splines], np.nan)
            for end in (-np.inf, np.inf) if np.isinf(columns).any() else ():
                values[(share(columns == end) > 1e-9) & (share(np.isnan(columns)) == 0)] = end
            return values

        return curves

    def tipping(self, curves: Curves, parameter: str, value: float) -> Array:
        """Return where the estimate and the interval (rows) reach a value, on each side."""
        moved = self.parameters[parameter]
        return crossings(lambda x: curves(x) - value, moved, origin(moved))

    def surface(
        self,
        estimand: Estimand,
        parameters: Sequence[str] | None = None,
        ranges: Mapping[str, Span] | None = None,
        at: Mapping[str, float] | None = None,
    ) -> tuple[list[str], dict[str, float], xr.Dataset]:
        """Return two parameters, the values of the others, and the estimates over the two."""
        ranges = ranges or {}
        arguments.spans(self.parameters, ranges)
        names = self.axes(estimand, ranges, at or ()) if parameters is None else list(parameters)
        if len(set(names)) != 2 or len(names) != 2:
            raise InputError(
                f"A map needs two sensitivity parameters, and has {listing(names)}. For one, use "
                "bs.plot.sweep."
            )
        for name in names:
            check_choice("parameter", name, self.parameters)
        spans = [[name, *self.span(name, ranges.get(name))] for name in names]
        held = self._as_saved(profiles.surface, self.held(names, at), at, spans=spans)
        request = {"spans": spans, "at": held, **self.options}
        # A file keeps every estimand's default map, so those share the points of one.
        if parameters is None and not ranges and not at and len(self._maps) > 1:
            request["maps"] = len(self._maps)
        saved = self._saved_alike(profiles.surface, spans=spans, at=held)
        request = saved[0] if saved and request not in saved else request
        return names, held, self.find(profiles.surface, **request)

    @cached_property
    def _maps(self) -> dict[tuple[str, ...], Estimand]:
        """An estimand for each pair of default axes."""
        return {tuple(self.axes(e)): e for e in self.outline.estimands.values()}

    def joint(
        self, estimands: Sequence[str] | None = None, ranges: Mapping[str, Any] | None = None
    ) -> tuple[xr.Dataset, bool]:
        """Return two estimates over the ranges, and whether the priors had to set those."""
        default = [estimand.name for estimand in ranked(self.outline.estimands.values())[:2]]
        names = [self.estimand(name).name for name in (default if estimands is None else estimands)]
        if len(set(names)) != 2 or len(names) != 2:
            raise InputError(f"A joint region needs two estimands, and has {listing(names)}.")
        spans = arguments.spans(self.parameters, ranges or {})[0]
        narrowed = False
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
        requests: list[Callable[[], Any]] = [self.joint, self.by_prior_scale]
        requests += [partial(self.surface, estimand) for estimand in self._maps.values()]
        requests += [lambda k=k: self.curves(main, k, self.held_along(k)) for k in self.movable]
        if len(self.varying) > 1:
            requests.append(partial(self.find, profiles.under_prior, **self.options))
        return [*requests, partial(self.find, profiles.implied)]
