"""Informative censoring: the hazard changes by an unknown factor when someone drops out."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import xarray as xr

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.terms import LOG_REACH, POSITIVE, REAL, UNIT, Estimand, Parameter, Point
from bayes_sens._estimation.blocks import Noise
from bayes_sens._estimation.family import Family
from bayes_sens._families.censoring.completion import Completion
from bayes_sens._families.censoring.curves import survival_curves
from bayes_sens._families.censoring.efficiency import complete_and_observed
from bayes_sens._families.censoring.followup import FollowUp
from bayes_sens._families.censoring.hazard import Hazard
from bayes_sens._families.censoring.limits import least_dof, survival_limits


class Dropout(Family):
    """The model behind `Censoring`."""

    def __init__(self, hazard: Hazard, has_rate: bool, notes: dict[str, str]) -> None:
        people = self._people = hazard.data
        self._hazard, self._completion = hazard, Completion(hazard, has_rate)
        self._sizes = np.bincount(people.arm)
        self._measures = ["survival", "rmst", "rate"][: 2 + has_rate]
        shares = [Noise("share_noise", len(people.levels))] if people.levels else []
        self.dof = least_dof(self._sizes)
        other = ~people.event & ~people.dropout
        facts = {
            "People": f"{len(people.time):,}: {people.event.sum():,} events, "
            f"{people.dropout.sum():,} dropouts, {other.sum():,} otherwise censored",
            "Hazard": hazard.baseline.description
            + (f", proportional in {', '.join(people.names)}" if people.names else ""),
            "Horizon": f"{people.horizon:g}",
        }
        super().__init__(
            title="Informative censoring",
            assumption="Those who drop out go on at the same hazard as similar people who stay.",
            facts=facts | notes,
            blocks=[hazard, *self._completion.blocks, *shares],
            parameters=_parameters(people),
            estimands=_estimands(people, self._measures),
            rows=len(people.time),
            cost=self._completion.cost,
        )

    def quantities(self, values: Values, noisy: bool = True) -> Values:
        arms = self._completion.means(values, self._by_arm(values), noisy)
        return self._pooled(arms, values)

    def estimand_values(self, values: Values) -> Array:
        # An arm depends on its own eta alone, so a grid over several repeats most of its work.
        variables = {name: values[name] for name in self.fitted}
        batch, arms = self.batch_shape(values), []
        crossed = [axis for axis, size in enumerate(self.batch_shape(variables)) if size == 1]
        if not crossed:
            return super().estimand_values(values)
        axis = max(crossed, key=lambda axis: batch[axis])
        for arm, name in enumerate(self.parameters):

            def means(piece: Values, arm: int = arm) -> Values:
                return {"": xp.stack(self._completion.arm_means(piece, piece["eta"], arm))}

            eta, places = np.unique(values[name], axis=axis, return_inverse=True)
            distinct = self.in_chunks(means, variables | {"eta": eta})[""]
            arms.append(np.moveaxis(distinct.take(places.ravel(), axis), -1, 0))
        return self.stack(self._pooled(arms, values))

    def _pooled(self, arms: Sequence[Tensor], values: Values) -> Values:
        noise = values["share_noise"] if self._people.levels else np.zeros(1)
        return self._named(
            arms, xp.softmax(np.log(self._sizes) + noise / self._sizes**0.5, axis=-1)
        )

    def _by_arm(self, values: Values) -> Tensor:
        return xp.stack([values[name] for name in self.parameters])

    def _named(self, arms: Sequence[Tensor], shares: Tensor) -> Values:
        """Form the estimands from each arm's averages and its share of the population."""
        named, levels = {}, self._people.levels
        for i, measure in enumerate(self._measures):
            means = {measure: sum(shares[..., g] * arm[i] for g, arm in enumerate(arms))}
            means |= {f"{measure}[{level}]": arms[g][i] for g, level in enumerate(levels)}
            named |= {k: 1 / v for k, v in means.items()} if measure == "rate" else means
            if levels and measure != "rate":
                named[f"{measure}_difference"] = arms[1][i] - arms[0][i]
        return named

    def limits(self, point: Point, level: Any, interval: str) -> tuple[Array, Array]:
        if interval == "wald":
            return super().limits(point, level, interval)
        return survival_limits(self.estimands, self._people.levels, self._sizes, point, level)

    def worst_case(self) -> Array | None:
        eta = {
            name: parameter.stand_in(np.inf * np.array([1, -1, *([-1, 1] if arm else [1, -1])]))
            for arm, (name, parameter) in enumerate(self.parameters.items())
        }
        corners = self.point(eta).estimate
        return np.array([corners.min(0), corners.max(0)])

    def local_covariances(self) -> tuple[Array, Array] | None:
        return complete_and_observed(self)

    def remarks(self) -> list[str]:
        people, remarks = self._people, []
        places = [f" with {people.by} = {level}" for level in people.levels] or [""]
        for name, place, rows in zip(self.parameters, places, people.members, strict=True):
            unfinished, last = people.unfinished[rows], people.time[rows].max()
            if not people.dropout[rows].any():
                remarks.append(f"Nobody{place} dropped out, so {name} has no effect.")
            if unfinished.any() and last < people.horizon:
                remarks.append(
                    f"Follow-up{place} ends at {last:g}, before the horizon: from then on "
                    "survival rests on the hazard model alone."
                )
        if people.unfinished.any() and people.is_coarse:
            remarks.append(
                "The events fall at only a few times, but the hazard model takes times as exact. "
                "If they are visits, compare with the Kaplan-Meier curve in bs.plot.survival."
            )
        if (people.unfinished & ~people.dropout).any():
            remarks.append(
                "Censoring other than dropout is taken as ignorable, even in worst_case."
            )
        elif "rate" in self._measures and (~people.event & ~people.dropout).any():
            remarks.append(
                "rate runs past the horizon. Censoring there is taken as ignorable, even in "
                "worst_case, unless it is marked in dropout."
            )
        return remarks

    def implied(self, eta: Values) -> tuple[str, dict[str, Array]] | None:
        people, rows, given = self._people, {}, self._by_arm(eta)
        # With a huge eta no dropout survives, so the rest of the average is theirs.
        arms, without = (
            self._completion.means(self.fitted, shift, noisy=False)
            for shift in (given, np.full(given.shape, 50.0))
        )
        labels = [f"{people.by} = {level}" for level in people.levels] or ["dropouts"]
        for arm, members in enumerate(people.members):
            if share := (people.dropout & people.unfinished)[members].mean():
                rows[labels[arm]] = ((arms[arm][0] - without[arm][0]) / share).clip(0, 1)
        return (f"Survival to {people.horizon:g} among dropouts", rows) if rows else None

    def figure_data(self) -> xr.Dataset | None:
        return survival_curves(self._hazard, list(self.parameters))

    def simulate(self, rng: np.random.Generator, values: Values, rows: int) -> tuple[Self, Array]:
        people, hazard = self._people, self._hazard
        theta, (end, dropout) = hazard.pack(values), people.censoring
        eta = self._by_arm(values).clip(-50, 50)[people.arm]
        terms = self._completion.population_means(theta, eta)
        arms = [[term[members].mean() for term in terms] for members in people.members]
        truth = self.stack(self._named(arms, self._sizes / self.rows))

        drawn = rng.integers(len(people.time), size=rows)
        lifetime = hazard.lifetimes(rng, theta, drawn, (eta * dropout)[drawn])
        event = lifetime < end[drawn]
        sample = replace(
            people,
            time=np.minimum(lifetime, end[drawn]),
            event=event,
            dropout=dropout[drawn] & ~event,
            arm=people.arm[drawn],
            covariates=people.covariates[drawn],
        )
        refitted = Hazard(sample, hazard.baseline, hazard.origin)
        return type(self)(refitted, "rate" in self._measures, {}), truth


def parameters(people: FollowUp) -> list[Parameter]:
    meaning = "the log of the factor on the hazard after dropout"
    meanings = {f"eta_{level}": f"{meaning}, with {people.by} = {level}" for level in people.levels}
    arms = zip((meanings or {"eta": meaning}).items(), people.members, strict=True)
    return [
        Parameter(
            name,
            words,
            0.0,
            REAL,
            "pm.Normal.dist(0, 0.5)",
            reach=LOG_REACH,
            inert=not people.dropout[rows].any(),
            log_ratio=True,
        )
        for (name, words), rows in arms
    ]


def estimands(people: FollowUp, measures: list[str]) -> list[Estimand]:
    horizon, levels, estimands = people.horizon, people.levels, []
    described = {
        "survival": (f"the share free of the event at {horizon:g}", UNIT),
        "rmst": (f"the mean time free of the event up to {horizon:g}", (0.0, horizon)),
        "rate": ("events per unit of time, had everyone been followed to the event", POSITIVE),
    }
    for measure in measures:
        meaning, support = described[measure]
        estimands.append(Estimand(measure, meaning, support))
        for level in levels:
            within = f"{meaning}, with {people.by} = {level}"
            estimands.append(Estimand(f"{measure}[{level}]", within, support))
        if levels and measure != "rate":
            contrast, span = (
                f"{meaning}, with {people.by} = {levels[1]} minus {levels[0]}",
                (-support[1], support[1]),
            )
            estimands.append(Estimand(f"{measure}_difference", contrast, span, reference=0.0))
    return estimands


def _parameters(people: FollowUp) -> list[Parameter]:
    meaning = "the log of the factor on the hazard after dropout"
    meanings = {f"eta_{level}": f"{meaning}, with {people.by} = {level}" for level in people.levels}
    arms = zip((meanings or {"eta": meaning}).items(), people.members, strict=True)
    return [
        Parameter(
            name,
            words,
            0.0,
            REAL,
            "pm.Normal.dist(0, 0.5)",
            reach=LOG_REACH,
            inert=not people.dropout[rows].any(),
            log_ratio=True,
        )
        for (name, words), rows in arms
    ]


def _estimands(people: FollowUp, measures: list[str]) -> list[Estimand]:
    horizon, levels, estimands = people.horizon, people.levels, []
    described = {
        "survival": (f"the share free of the event at {horizon:g}", UNIT),
        "rmst": (f"the mean time free of the event up to {horizon:g}", (0.0, horizon)),
        "rate": ("events per unit of time, had everyone been followed to the event", POSITIVE),
    }
    for measure in measures:
        meaning, support = described[measure]
        estimands.append(Estimand(measure, meaning, support))
        for level in levels:
            within = f"{meaning}, with {people.by} = {level}"
            estimands.append(Estimand(f"{measure}[{level}]", within, support))
        if levels and measure != "rate":
            contrast, span = (
                f"{meaning}, with {people.by} = {levels[1]} minus {levels[0]}",
                (-support[1], support[1]),
            )
            estimands.append(Estimand(f"{measure}_difference", contrast, span, reference=0.0))
    return estimands
