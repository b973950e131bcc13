"""A fit's findings in sentences."""

import re
from html import escape
from textwrap import fill
from typing import Any

import numpy as np

from bayes_sens._core.terms import CREDIBLE
from bayes_sens._results.reader import Reader
from bayes_sens._results.tipping_text import TippingText
from bayes_sens._results.wording import (
    MOST_NAMED,
    Scale,
    clause,
    joined,
    level_text,
    listed,
    percent,
    settings,
)


class Text(str):
    """A string that a notebook or a prompt shows as paragraphs."""

    def __repr__(self) -> str:
        return "\n\n".join(fill(part, 96, break_on_hyphens=False) for part in self.split("\n\n"))

    def _repr_html_(self) -> str:
        return "".join(f"<p>{escape(part)}</p>" for part in self.split("\n\n"))


class Explanation:
    """Writes what a fit says about one estimand."""

    def __init__(self, reader: Reader, estimand: str | None, value: float | None) -> None:
        self.reader = reader
        self.fit = reader.source
        self.estimand = reader.estimand(estimand)
        self.name = self.estimand.name
        self.value = reader.threshold(self.estimand, value)
        table = self.fit.compare(**reader.options)
        self.rows: Any = table.loc[self.name]
        self.is_median = self.name in table.attrs.get("medians", ())
        self.level = level_text(reader.level)
        self.usual = float(self.rows["estimate"]["ignorable"])
        self.scale = Scale.of(self.estimand, *self._ends("ignorable"), self.value)
        self.informed = [k for k in reader.varying if k in reader.summary.attrs["informed"]]
        self.screened = bool(set(reader.movable) & set(reader.summary.attrs["informed"]))
        # In a user's own model no test screens the values, and the data may well identify them.
        self.is_own = reader.outline.interval == CREDIBLE
        self.screened &= not self.is_own
        self.given = {k: v for k, v in self.fit.priors.items() if not v.endswith("(default)")}

    def paragraphs(self) -> list[str]:
        """Return the answer without the prior, the answer with it, and where it tips."""
        tipping = TippingText(self.reader, self.estimand, self.value, self.rows, self.scale)
        parts = [
            [self._usual(), *self._bounds()],
            [*self._posterior(), *self._ignorance()],
            tipping.sentences(),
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
        subject = f"{self.name} ({meaning})"
        found = f"puts {subject} at {self.scale(self.usual)}"
        found = f"gives no estimate of {subject}" if np.isnan(self.usual) else found
        interval = f"a {self.level} {self.reader.outline.interval} of {self._between('ignorable')}"
        interval = "no interval" if np.isnan(self._ends("ignorable")).all() else interval
        return (
            f"The usual analysis {found}, with {interval}. The assumption in question: "
            f"{clause(self.reader.outline.assumption)}."
        )

    def _bounds(self) -> list[str]:
        low, high = self._ends("ignorance")
        names = [name for name, p in self.reader.parameters.items() if not p.optional]
        names = [name for name in names if not self.reader.parameters[name].inert] or names
        kept = f" that the data {'do not reject' if self.screened else 'allow'}" * (not self.is_own)
        over = f"Over all values of {listed(names)}{kept}" if names else ""
        with_error = f"({self._between('uncertainty')} with sampling error)"
        if not names:
            said = [
                f"This model has no sensitivity parameter; it gives {self.scale(low)} {with_error}."
            ]
        elif np.isnan([low, high]).any():
            said = [f"{over}, there is no finite estimate {with_error}."]
        elif low == -np.inf and high == np.inf:
            said = [f"{over}, the estimate has no bound: any limit comes from outside the data."]
        elif self.scale(low) == self.scale(high):
            said = [f"{over}, the estimate stays at {self.scale(low)} {with_error}."]
        elif np.isinf(low):
            said = [f"{over}, the estimate is at most {self.scale(high)} and has no lower bound."]
        elif np.isinf(high):
            said = [f"{over}, the estimate is at least {self.scale(low)} and has no upper bound."]
        else:
            said = [f"{over}, the estimate runs from {self._between('ignorance')} {with_error}."]
        if "worst_case" in self.rows.index:
            worst = self._between("worst_case")
            if worst != self._between("ignorance"):
                said.append(f"With no assumption at all, the bounds are {worst}.")
        return said

    def _priors(self) -> list[str]:
        """Name every prior that the user gave."""
        reader = self.reader
        stated = []
        for label, text in self.given.items():
            names = self._covered(label)
            if names and set(names) <= set(reader.fixed):
                stated += [settings({k: reader.fixed[k]}, reader.parameters) for k in names]
            elif text.startswith("fixed"):
                stated.append(f"{label} {text}")
            else:
                stated.append(f"{f'({label})' if len(names) > 1 else label} ~ {_short_prior(text)}")
        return stated

    def _covered(self, label: str) -> list[str]:
        """Return the sensitivity parameters in a prior's label."""
        names = self.reader.parameters
        return [label] if label in names else [k for k in names if f", {k}, " in f", {label}, "]

    def _posterior(self) -> list[str]:
        stated = self._priors()
        given = f"With {joined(stated)}, the" if stated else "The"
        if len(stated) > MOST_NAMED:
            given = f"The priors are {joined(stated)}. Under them, the"
        # The exponential of a mean log is not the ratio's mean.
        mean = "geometric mean" if self.estimand.ratio else "mean"
        centre = self.rows["estimate"]["posterior"]
        own = Scale.of(self.estimand, *self._ends("posterior"), self.value)
        too_coarse = len({self.scale(x) for x in (centre, *self._ends("posterior"))}) < 3
        scale = own if too_coarse else self.scale
        said = [
            f"{given} posterior {'median' if self.is_median else mean} is {scale(centre)}, with a "
            f"{self.level} credible interval of {scale.between(*self._ends('posterior'))}."
        ]
        draws = self.fit.draws(self.name).values
        with np.errstate(all="ignore"):
            is_heavy = not draws.std() <= 2 * np.ptp(
                np.quantile(draws, [0.05, 0.95])
            ) + 1e-12 * abs(centre)
        if is_heavy or self.is_median:
            said.append("Its tails are so heavy that the mean and the variance are unreliable.")
        if self.value is not None:
            side = (
                "below"
                if (centre if np.isnan(self.usual) else self.usual) < self.value
                else "above"
            )
            chance = np.mean(draws > self.value if side == "above" else draws < self.value)
            said.append(
                f"The posterior probability that {self.name} is {side} "
                f"{self.scale.exactly(self.value)} is {percent(chance)}."
            )
        return said

    def _ignorance(self) -> list[str]:
        if not self.reader.varying:
            others = [label for label in self.given if not self._covered(label)]
            rest = f"and the prior on {joined(others)}" if others else "alone"
            fixed = f"The sensitivity parameters are fixed, so this reflects sampling error {rest}."
            return [fixed] if self.reader.fixed else []
        share = self.fit.ignorance(self.reader.level)["ignorance_share"][self.name]
        if np.isnan(share):
            return []
        said = (
            f"Not knowing {listed(self.reader.varying)} accounts for {percent(share)} of the "
            "posterior variance"
        )
        if self.informed and self.is_own:
            return [f"{said}. In this model the data bear on {listed(self.informed)} too."]
        if not self.informed:
            return [f"{said}; more data of the same kind would not remove that part."]
        return [
            f"{said}. The data bear on {listed(self.informed)} only through the model's "
            "distributional form, so more data would shrink that part only if the form is right."
        ]


def _short_prior(text: str) -> str:
    distribution, truncated, _ = text.partition(", truncated")
    lost = re.search(r"\(([\d.]+)% of its mass lost\)", text)
    # Losing half is how a half-normal is written; losing more suggests the wrong scale.
    warning = f" {lost[0]}" if lost and float(lost[1]) > 55 else ""
    return f"truncated {distribution}{warning}" if truncated else distribution


def explain(reader: Reader, estimand: str | None, value: float | None) -> Text:
    """Explain one estimand, and add what anyone who reads the results should know."""
    fit = reader.source
    notes = fit.compare(**reader.options).attrs["notes"]
    cautions = [*notes, *(f"Caution: {text}" for text in fit._record.concerns)]
    paragraphs = [*Explanation(reader, estimand, value).paragraphs(), " ".join(cautions)]
    return Text("\n\n".join(filter(None, paragraphs)))
