"""Where a conclusion tips, in sentences."""

from typing import Any

import numpy as np

from bayes_sens._core.arrays import Array
from bayes_sens._core.terms import CREDIBLE, Estimand
from bayes_sens._numerics.tipping import origin
from bayes_sens._results import profiles
from bayes_sens._results.reader import Reader, is_flat
from bayes_sens._results.wording import (
    MOST_NAMED,
    Scale,
    joined,
    listed,
    no_effect,
    percent,
    place,
    settings,
    sharing,
)


class TippingText:
    """Writes which parameters move one estimand, and how far they must go to reach a value."""

    def __init__(
        self, reader: Reader, estimand: Estimand, value: float | None, rows: Any, scale: Scale
    ) -> None:
        self.reader = reader
        self.estimand = estimand
        self.value = value
        self.scale = scale
        self.usual, self.lower, self.upper = rows.loc["ignorable"].iloc[:3]
        self.uncertainty = rows.loc["uncertainty", ["lower", "upper"]].to_numpy(dtype=float)
        self.worst = rows.reindex(["worst_case"])[["lower", "upper"]].to_numpy(dtype=float)[0]
        self.informed = set(reader.summary.attrs["informed"])

    def sentences(self) -> list[str]:
        """Say first why a parameter may move nothing, so that that cannot pass for robustness."""
        reader = self.reader
        movers = reader.movers(self.estimand)
        said = []
        if idle := [name for name in reader.movable if name not in movers]:
            none = "" if movers else ", so this analysis does not test how robust it is"
            said.append(f"{no_effect(idle, self.estimand)}{none}.")
        if shared := sharing([reader.parameters[name] for name in movers], self.estimand):
            said.append(shared)
        if not movers:
            return said
        if self.value is None:
            needed = f"A tipping point needs a threshold for {self.estimand.name}"
            return [*said, f"{needed}: give one as value=."]
        return said + self._tipping(movers, self.value, bool(shared))

    def _tipping(self, movers: list[str], value: float, is_shared: bool) -> list[str]:
        reader = self.reader
        target = self.scale.exactly(value)
        ends = np.array([self.lower, self.upper, *self.uncertainty])
        if ((ends > value).all() or (ends < value).all()) and self.informed.isdisjoint(movers):
            claim = f"{self.estimand.name} is {'above' if ends[0] > value else 'below'} {target}"
            if is_shared:
                return [
                    f"Shared values leave the conclusion that {claim} standing, but values that "
                    "differ between the levels may tip it."
                ]
            if self.worst[0] <= value <= self.worst[1]:
                return [
                    f"The conclusion that {claim} holds at every allowable value of "
                    f"{listed(movers)}, but other departures can tip it: the bounds with no "
                    f"assumption include {target}."
                ]
            return [
                f"The conclusion that {claim} does not tip: it holds, with sampling error, at "
                f"every allowable value of {listed(movers)}."
            ]
        is_open = self.lower <= value <= self.upper
        said = [f"The usual interval already includes {target}."] if is_open else []
        names = self._worth_naming(movers)
        said += self._rule(names)
        for name in names:
            said += [text for text in self._along(name, value, is_open) if text not in said]
        if len(reader.varying) > 1:
            said.append(self._jointly(value, is_open))
        return said

    def _worth_naming(self, movers: list[str]) -> list[str]:
        for group in (movers, self.reader.leading(self.estimand)):
            names = [name for name in group if name in self.reader.varying] or group
            if len(names) <= MOST_NAMED:
                return names
        return []

    def _rule(self, names: list[str]) -> list[str]:
        """Say how the parameters that stay still are held."""
        reader = self.reader
        if len(reader.movable) < 2 or not names or not reader.holds_by_rule:
            return []
        off_null = {other for name in names for other in reader.held_along(name)}
        off_null = [reader.parameters[name] for name in off_null - set(reader.fixed)]
        ruled_out = {origin(parameter) != parameter.null for parameter in off_null}
        rule = "Each tipping point holds the other parameters at their"
        rule += " fixed values or else their nulls" if reader.fixed else " nulls"
        if False in ruled_out:
            rule += "; one that must move before another can act goes near its prior's far end"
        if True in ruled_out:
            rule += "; one whose null the data rule out goes to the middle of its range"
        return [f"{rule}."]

    def _along(self, name: str, value: float, is_open: bool) -> list[str]:
        """Say where one parameter tips the estimate and the interval."""
        reader = self.reader
        parameter = reader.parameters[name]
        held = reader.held_along(name)
        target = self.scale.exactly(value)
        needed = [reader.parameters[other] for other in parameter.needs]
        if needed and all(held.get(p.name, p.null) == p.null for p in needed):
            fixed = settings({p.name: p.null for p in needed}, reader.parameters)
            return [f"With {fixed}, {name} has no effect."] if name in reader.varying else []
        curves = reader.curves(self.estimand, name, held)
        nearby = curves(np.linspace(*reader.span(name), 50))
        if np.isnan(nearby).all():
            return []  # The others' values leave it no room to move.
        estimate, interval = reader.tipping(curves, name, value)
        start, lower, upper = curves(np.array([origin(parameter)]))[:, 0].tolist()
        alone = " alone" * (len(reader.movable) > 1)
        others = f", with {settings(held, reader.parameters)}," if held else alone
        is_cut = reader.outline.interval == CREDIBLE and name in self.informed
        limit = f" by up to {parameter.reach:.3g}" * bool(
            is_cut and np.isinf(parameter.range).any()
        )
        subject = f"Moving {name}{limit}{others}"
        includes = lower <= value <= upper
        said = []
        moved_off = abs(start - float(self.usual)) > 0.01 * (upper - lower)
        if moved_off and (not held or includes != is_open):
            at_start = {name: origin(parameter)} | held
            where = settings(at_start, reader.parameters) if held else "the null values"
            limits = self.scale.between(lower, upper)
            said.append(f"At {where} the estimate is {self.scale(start)} ({limits}).")
        if is_flat(nearby):
            return [*said, f"{subject} has no effect on {self.estimand.name}."]
        if np.isnan([estimate, interval]).all():
            return [*said, f"{subject} never brings the {reader.outline.interval} to {target}."]
        reached = f"the estimate to {target}"
        if np.isnan(estimate).all():
            last = f"never brings {reached}"
        else:
            last = f"brings {reached} {self._at(name, estimate)}"
        if includes or np.isnan(interval).all():
            return [*said, f"{subject} {last}."]
        first = f"brings the {reader.outline.interval} to {target} {self._at(name, interval)}"
        link = "but" if np.isnan(estimate).all() else "and"
        return [*said, f"{subject} {first}, {link} {last}."]

    def _at(self, name: str, found: Array) -> str:
        """Write the crossings below and above the null, and the chance of passing one."""
        reader = self.reader
        places = dict.fromkeys(place(reader.parameters[name], x) for x in found if not np.isnan(x))
        text = f"at {name} = {joined(places, 'or')}"
        if reader.varying != [name]:
            return text

        def chance(draws: Array) -> str:
            return percent(np.mean((draws <= found[0]) | (draws >= found[1])))

        after = ""
        if name in self.informed:
            after = f"; posterior: {chance(reader.source.draws(name).values)}"
        return (
            f"{text} (prior probability of going that far: {chance(reader.quantiles(name))}{after})"
        )

    def _jointly(self, value: float, is_open: bool) -> str:
        table = self.reader.find(profiles.under_prior, **self.reader.options)
        columns = table["values"].sel(estimand=self.estimand.name).values
        estimate, lower, upper = columns[:, ~np.isnan(columns).any(0)]
        if not len(estimate):
            return "The prior lies almost wholly outside the values that the data allow."
        sign = -1 if self.usual < value else 1
        nearer = lower if sign > 0 else upper
        past = [percent(np.mean(sign * (x - value) <= 0)) for x in (nearer, estimate)]
        target = self.scale.exactly(value)
        start = "With the parameters moving together, the prior probability"
        if len(estimate) < 0.99 * columns.shape[1]:
            start += ", among values that the data allow,"
        if is_open:
            return f"{start} that the estimate reaches or passes {target} is {past[1]}."
        return (
            f"{start} that the interval reaches or passes {target} is {past[0]}; for the "
            f"estimate it is {past[1]}."
        )
