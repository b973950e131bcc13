"""A fit's findings in sentences."""

import re
from html import escape
from textwrap import fill
from typing import Any

import numpy as np

from bayes_sens._engine.arrays import Array
from bayes_sens._results import profiles
from bayes_sens._results.reader import Reader, origin
from bayes_sens._results.wording import (
    Scale,
    brief,
    clause,
    joined,
    level_text,
    percent,
    settings,
)

MOST_NAMED = 4  # Parameters that one sentence lists.


class Text(str):
    """A string that a notebook or a prompt shows as paragraphs."""

    def __repr__(self) -> str:
        return "\n\n".join(fill(part, 96, break_on_hyphens=False) for part in self.split("\n\n"))

    def _repr_html_(self) -> str:
        return "".join(f"<p>{escape(part)}</p>" for part in self.split("\n\n"))


class Explanation:
    """Writes what a fit says about one estimand."""

    def __init__(self, reader: Reader, estimand: str | None, value: float | None) -> None:
        self.reader, self.fit = reader, reader.source
        self.estimand = reader.estimand(estimand)
        self.name, self.value = self.estimand.name, reader.threshold(self.estimand, value)
        self.rows: Any = self.fit.compare(**reader.options).loc[self.name]
        self.level = level_text(reader.level)
        self.usual = float(self.rows["estimate"]["ignorable"])
        self.scale = Scale.of(self.estimand.ratio, *self._ends("ignorable"))
        self.informed = [k for k in reader.varying if k in reader.summary.attrs["informed"]]
        self.screened = bool(set(reader.movable) & set(reader.summary.attrs["informed"]))

    def paragraphs(self) -> list[str]:
        """Return the answer without the prior, the answer with it, and where it tips."""
        parts = [
            [self._usual(), *self._bounds()],
            [*self._posterior(), *self._ignorance()],
            self._tipping(),
        ]
        return [" ".join(part) for part in parts if part]

    def _ends(self, method: str) -> tuple[float, float]:
        return self.rows["lower"][method], self.rows["upper"][method]

    def _between(self, method: str) -> str:
        return self.scale.between(*self._ends(method))

    def _usual(self) -> str:
        meaning = self.estimand.meaning.rstrip(".")
        if self.estimand.ratio:
            meaning += ", shown as a ratio"
        return (
            f"The usual analysis puts {self.name} ({meaning}) at {self.scale(self.usual)}, with a "
            f"{self.level} confidence interval of {self._between('ignorable')}. The assumption "
            f"in question: {clause(self.reader.outline.assumption)}."
        )

    def _bounds(self) -> list[str]:
        low, high = self._ends("ignorance")
        names = [name for name, p in self.reader.parameters.items() if not p.optional]
        names = [name for name in names if not self.reader.parameters[name].inert] or names
        kept = "do not reject" if self.screened else "allow"
        over = f"Over all values of {_listed(names)} that the data {kept}" if names else ""
        with_error = f"({self._between('uncertainty')} with sampling error)"
        if not names:
            said = [
                f"This model has no sensitivity parameter; it gives {self.scale(low)} {with_error}."
            ]
        elif np.isinf([low, high]).all():
            said = [f"{over}, the estimate has no bound: any limit comes from outside the data."]
        elif np.isinf(low):
            said = [f"{over}, the estimate is at most {self.scale(high)} and has no lower bound."]
        elif np.isinf(high):
            said = [f"{over}, the estimate is at least {self.scale(low)} and has no upper bound."]
        elif self.scale(low) == self.scale(high):
            said = [f"{over}, the estimate stays at {self.scale(low)} {with_error}."]
        else:
            said = [f"{over}, the estimate runs from {self._between('ignorance')} {with_error}."]
        if "worst_case" in self.rows.index:
            worst = self._between("worst_case")
            if worst != self._between("ignorance"):
                said.append(f"With no assumption at all, the bounds are {worst}.")
        return said

    def _posterior(self) -> list[str]:
        reader, priors = self.reader, self.fit.priors
        stated = [
            f"{label if label in reader.varying else f'({label})'} ~ {_short_prior(text)}"
            for label, text in priors.items()
            if any(label == name or name in label.split(", ") for name in reader.varying)
        ]
        stated += [
            settings({name: value}, reader.parameters) for name, value in reader.fixed.items()
        ]
        given = f"With {joined(stated)}, the" if stated else "The"
        given = "Under the stated priors, the" if len(stated) > MOST_NAMED else given
        draws = self.fit.draws(self.name).values
        # The exponential of a mean log is not the ratio's mean.
        mean = "geometric mean" if self.estimand.ratio else "mean"
        said = [
            f"{given} posterior {mean} is {self.scale(draws.mean())}, with a {self.level} credible "
            f"interval of {self._between('posterior')}."
        ]
        if draws.std() > 2 * np.subtract(*np.quantile(draws, [0.95, 0.05])):
            said.append("Its tails are so heavy that the mean and the variance are unreliable.")
        if self.value is not None:
            side = "above" if self.usual >= self.value else "below"
            chance = np.mean(draws > self.value if side == "above" else draws < self.value)
            said.append(
                f"The posterior probability that {self.name} is {side} "
                f"{self.scale.exactly(self.value)} is {percent(chance)}."
            )
        return said

    def _ignorance(self) -> list[str]:
        if not self.reader.varying:
            fixed = "The sensitivity parameters are fixed, so this reflects sampling error alone."
            return [fixed] if self.reader.fixed else []
        share = self.fit.ignorance(self.reader.level)["ignorance_share"][self.name]
        said = (
            f"Not knowing {_listed(self.reader.varying)} accounts for {percent(share)} of the "
            "posterior variance"
        )
        if not self.informed:
            return [f"{said}; more data of the same kind would not remove that part."]
        return [
            f"{said}. The data bear on {_listed(self.informed)} only through the model's "
            "distributional form, so more data would shrink that part only if the form is right."
        ]

    def _tipping(self) -> list[str]:
        reader, value = self.reader, self.value
        if not reader.movable:
            return []
        if value is None:
            return [f"A tipping point needs a threshold for {self.name}: give one as value=."]
        lower, upper = self._ends("ignorable")
        target, open_question = self.scale.exactly(value), lower <= value <= upper
        least, greatest = self._ends("uncertainty")
        side = "above" if self.usual > value else "below"
        if (value < min(least, lower) or value > max(greatest, upper)) and not self.screened:
            return [
                f"The conclusion that {self.name} is {side} {target} does not tip: it holds, with "
                f"sampling error, at every allowable value of {_listed(reader.movable)}."
            ]
        said = [f"The usual interval already includes {target}."] if open_question else []
        names = [name for name in reader.movable if name in reader.varying] or reader.movable
        for name in names if len(names) <= MOST_NAMED else ():
            said += [text for text in self._along(name, value, open_question) if text not in said]
        if len(reader.varying) > 1:
            said.append(self._jointly(value, open_question))
        return said

    def _along(self, name: str, value: float, open_question: bool) -> list[str]:
        """Say where one parameter tips the estimate and the interval."""
        reader, parameter = self.reader, self.reader.parameters[name]
        held, target = reader.held([name], None), self.scale.exactly(value)
        needed = [reader.parameters[other] for other in parameter.needs]
        if needed and all(held.get(p.name, p.null) == p.null for p in needed):
            fixed = settings({p.name: p.null for p in needed}, reader.parameters)
            return [f"With {fixed}, {name} has no effect."] if name in reader.varying else []
        curves = reader.curves(self.estimand, name, held)
        if np.isnan(curves(np.linspace(*reader.span(name), 50))).all():
            return []  # The others' values leave it no room to move.
        estimate, interval = reader.tipping(curves, name, value)
        start, opening = curves(np.array([origin(parameter)]))[:, 0], []
        alone = " alone" * (len(reader.movable) > 1)
        others = f", with {settings(held, reader.parameters)}," if held else alone
        includes = start[1] <= value <= start[2]
        moved_off = abs(start[0] - self.usual) > 0.01 * (start[2] - start[1])
        if moved_off and (not held or includes != open_question):
            at_start = {name: origin(parameter)} | held
            place = settings(at_start, reader.parameters) if held else "the null values"
            opening.append(
                f"At {place} the estimate is {self.scale(start[0])} "
                f"({self.scale.between(*start[1:])})."
            )
        subject = f"Moving {name}{others}"
        if np.isnan(interval).all():
            return [*opening, f"{subject} never brings the confidence interval to {target}."]
        reached = f"the estimate to {target}"
        if np.isnan(estimate).all():
            last = f"never brings {reached}"
        else:
            last = f"brings {reached} {self._at(name, estimate)}"
        if includes:
            return [*opening, f"{subject} {last}."]
        first = f"brings the confidence interval to {target} {self._at(name, interval)}"
        link = "but" if np.isnan(estimate).all() else "and"
        return [*opening, f"{subject} {first}, {link} {last}."]

    def _at(self, name: str, found: Array) -> str:
        """Write the crossings below and above the null, and the chance of passing one."""
        places = dict.fromkeys(brief(x) for x in found if not np.isnan(x))
        text = f"at {name} = {joined(places, 'or')}"
        if self.reader.varying != [name]:
            return text
        samples = {"prior": self.reader.quantiles(name)}
        if self.informed:
            samples["posterior"] = self.fit.draws(name).values
        chances = [percent(np.mean((x <= found[0]) | (x >= found[1]))) for x in samples.values()]
        after = f"; posterior: {chances[1]}" if self.informed else ""
        return f"{text} (prior probability of going that far: {chances[0]}{after})"

    def _jointly(self, value: float, open_question: bool) -> str:
        table = self.reader.find(profiles.under_prior, **self.reader.options)
        columns = table["values"].sel(estimand=self.name).values
        estimate, lower, upper = columns[:, ~np.isnan(columns).any(0)]
        if not len(estimate):
            return "The prior lies almost wholly outside the values that the data allow."
        sign, nearer = (1, lower) if self.usual >= value else (-1, upper)
        past = [percent(np.mean(sign * (x - value) <= 0)) for x in (nearer, estimate)]
        target = self.scale.exactly(value)
        start = "With the parameters moving together, the prior probability"
        if len(estimate) < 0.99 * columns.shape[1]:
            start += ", among values that the data allow,"
        if open_question:
            return f"{start} that the estimate reaches or passes {target} is {past[1]}."
        return (
            f"{start} that the interval reaches or passes {target} is {past[0]}; for the "
            f"estimate it is {past[1]}."
        )


def _short_prior(text: str) -> str:
    distribution, truncated, _ = text.partition(", truncated")
    lost = re.search(r"\(([\d.]+)% of its mass lost\)", text)
    # Losing half is how a half-normal is written; losing more suggests the wrong scale.
    warning = f" {lost[0]}" if lost and float(lost[1]) > 55 else ""
    return f"truncated {distribution}{warning}" if truncated else distribution


def _listed(names: list[str]) -> str:
    return joined(names) if len(names) <= MOST_NAMED else f"the {len(names)} sensitivity parameters"


def explain(reader: Reader, estimand: str | None, value: float | None) -> Text:
    """Explain one estimand, and add what anyone who reads the results should know."""
    fit = reader.source
    notes = fit.compare(**reader.options).attrs["notes"]
    cautions = [*notes, *(f"Caution: {text}" for text in fit._record.concerns)]
    paragraphs = [*Explanation(reader, estimand, value).paragraphs(), " ".join(cautions)]
    return Text("\n\n".join(filter(None, paragraphs)))
