"""Informative censoring: the hazard changes by an unknown factor when someone drops out."""

from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import xarray as xr

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.errors import InputError
from bayes_sens._core.terms import LOG_REACH, POSITIVE, REAL, UNIT, Estimand, Parameter, Point
from bayes_sens._estimation.family import Family
from bayes_sens._families.censoring.complete import declare
from bayes_sens._families.censoring.cox import Cox
from bayes_sens._families.censoring.curves import arm_variances, survival_curves
from bayes_sens._families.censoring.followup import CENSORED, COMPETING, FollowUp, drawn_from
from bayes_sens._families.censoring.hazard import HazardModel
from bayes_sens._families.censoring.surface import Surface
from bayes_sens._numerics.intervals import confidence_limits

POPULATION = 5000  # The fewest people simulated to stand for a population.


class Dropout(Family):
    """The model behind `Censoring`. ``uses`` gives the covariates that each data column enters."""

    interpolates = True

    def __init__(
        self, model: HazardModel, notes: dict[str, str], uses: dict[str, list[int]]
    ) -> None:
        self.model = model
        self.data = data = model.data
        self._uses = uses
        self._has_rate = model.description == "exponential"
        self._places = [f" with {data.by} = {level}" for level in data.levels] or [""]
        parameters = self._parameters()
        self.surface = Surface(model, [p.name for p in parameters], self._combined)
        described = self._estimands()
        self._compared = np.array(
            [[a in own for a in range(len(parameters))] for _, own in described]
        )
        super().__init__(
            title="Informative censoring",
            assumption="Those who drop out go on at the same hazard as similar people who stay.",
            facts=self._facts() | notes,
            parameters=parameters,
            estimands=[estimand for estimand, _ in described],
            rows=data.sampling.people,
            estimator=self.surface,
        )
        self._ratios = slice(len(described) - len(data.contrasts), None)

    def _facts(self) -> dict[str, str]:
        data = self.data
        censored = data.ending == CENSORED
        kinds = {"events": data.event}
        kinds |= {"competing events": data.ending == COMPETING} if data.has_competing else {}
        kinds |= {
            "dropouts": data.unfinished & data.dropout,
            "administratively censored before the horizon": data.unfinished & ~data.dropout,
            "censored at or after it": censored & ~data.unfinished,
        }
        counts = np.transpose([data.count(marked) for marked in kinds.values()])
        facts = {
            f"People{place}": f"{own.sum():,.0f}, with "
            + ", ".join(f"{count:,.0f} {kind}" for count, kind in zip(own, kinds, strict=True))
            for place, own in zip(self._places, counts, strict=True)
        }
        terms = ", ".join(self.model.labels.get("beta", ()))
        facts["Hazard"] = self.model.description + f", proportional in {terms}" * bool(terms)
        facts["Horizon"] = f"{data.horizon:g}"
        sampling = {name: v for name, v in data.sampling.facts.items() if name != "Rows"}
        if data.sampling.survey is None and not data.sampling.classical:
            sampling["Errors"] = "robust (infinitesimal jackknife)"
        return facts | sampling

    def _parameters(self) -> list[Parameter]:
        data = self.data
        some = data.covariates[:, :1000]
        coded = ((some == some.min(1)[:, None]) | (some == some.max(1)[:, None])).all(1)
        groupings = tuple(name for name, own in self._uses.items() if coded[own].any())
        dropouts = data.count(data.dropout & (data.unfinished | self._has_rate))
        names = [f"eta_{level}" for level in data.levels] or ["eta"]
        return [
            Parameter(
                name,
                f"the log of the factor on the hazard after dropout{',' * bool(place)}{place}",
                0.0,
                REAL,
                "pm.Normal.dist(0, 0.5)",
                reach=LOG_REACH,
                inert=not count,
                log_ratio=True,
                shared_by=() if data.levels else groupings,
            )
            for name, place, count in zip(names, self._places, dropouts, strict=True)
        ]

    def _estimands(self) -> list[tuple[Estimand, Any]]:
        """Return the estimands in the order of `_combined`, each with the arms that it concerns."""
        data = self.data
        levels = data.levels
        horizon = data.horizon
        event = "either event" if data.has_competing else "the event"
        meanings = {
            "survival": (f"the share free of {event} at {horizon:g}", UNIT),
            "rmst": (f"the mean time free of {event} up to {horizon:g}", (0.0, horizon)),
            "cumulative_incidence": (f"the share who have had the event by {horizon:g}", UNIT),
            "rate": ("events per unit of time, had everyone been followed to the event", POSITIVE),
        }
        later = [
            (arm, level, f"[{level}]" * (len(levels) > 2))
            for arm, level in enumerate(levels)
            if arm
        ]
        found: list[tuple[Estimand, Any]] = []
        for measure in [*self.model.measures, *["rate"] * self._has_rate]:
            meaning, support = meanings[measure]
            found.append((Estimand(measure, meaning, support), range(len(self._places))))
            for arm, level in enumerate(levels):
                within = f"{meaning},{self._places[arm]}"
                found.append((Estimand(f"{measure}[{level}]", within, support), [arm]))
            for arm, level, suffix in later if measure != "rate" else ():
                difference = Estimand(
                    f"{measure}_difference{suffix}",
                    f"{meaning},{self._places[arm]} minus {levels[0]}",
                    (-support[1], support[1]),
                    reference=0.0,
                    compares=(f"{measure}[{level}]", f"{measure}[{levels[0]}]"),
                )
                found.append((difference, [0, arm]))
        for arm, _, suffix in later[: len(data.contrasts)]:
            kind = "cause-specific hazard" if data.has_competing else "hazard"
            ratio = Estimand(
                f"hazard_ratio{suffix}",
                f"the {kind}{self._places[arm]} over that with {levels[0]}",
                POSITIVE,
                reference=1.0,
                headline=arm == 1 and isinstance(self.model, Cox),
            )
            found.append((ratio, [0, arm]))
        return found

    def _combined(self, results: list[Tensor], eta: list[Tensor]) -> Tensor:
        """Form the estimands from each arm's measures, the amounts and the log hazard ratios."""
        data = self.data
        count = len(eta)
        amounts = results[count]
        shares = [amounts[..., arm] / amounts[..., :count].sum(-1) for arm in range(count)]

        def pooled(arms: list[Tensor]) -> list[Tensor]:
            mean = sum(share * own for share, own in zip(shares, arms, strict=True))
            return [mean, *arms[: len(data.levels)]]

        estimands = []
        for place, measure in enumerate(self.model.measures):
            unit = data.horizon if measure == "rmst" else 1.0
            arms = [unit * own[..., place] for own in results[:count]]
            estimands += [*pooled(arms), *(own - arms[0] for own in arms[1:])]
        if self._has_rate:
            lives = [
                amounts[..., count + 2 * arm] + amounts[..., count + 2 * arm + 1] * xp.exp(-own)
                for arm, own in enumerate(eta)
            ]
            estimands += [1 / (data.horizon * life) for life in pooled(lives)]
        estimands += [xp.exp(results[-1][..., arm]) for arm in range(len(data.contrasts))]
        return xp.stack(estimands)

    def estimates(self, eta: Values) -> Point:
        return self._with_infinite_ratios(self.surface.point(eta))

    def exact_estimates(self, eta: Values) -> Point:
        return self._with_infinite_ratios(self.surface.point(eta, exact=True))

    def _with_infinite_ratios(self, point: Point) -> Point:
        if not np.any(signs := self.model.infinite):
            return point
        estimate = point.estimate.copy()
        own = estimate[:, self._ratios]
        own[:] = np.select([signs < 0, signs > 0], [0, np.inf], own)
        return replace(point, estimate=estimate, centre=point.estimate)

    @cached_property
    def dof(self) -> Array:  # pyright: ignore[reportIncompatibleVariableOverride]
        sampling = self.data.sampling
        arms = np.array([sampling.dof(self.data.arm == arm) for arm in range(len(self._places))])
        dof = np.where(self._compared, arms, np.inf).min(1)
        if sampling.survey is not None:
            dof[:] = sampling.dof()
        elif sampling.independent:
            dof[self._ratios] = np.inf if sampling.classical else sampling.dof()
        return np.maximum(dof, 1)

    def limits(self, point: Point, level: Any, interval: str) -> tuple[Array, Array]:
        known = self._compared @ self.surface.known
        estimands = list(self.estimands.values())
        return confidence_limits(estimands, point, level, interval, self.dof, known)

    @cached_property
    def _extremes(self) -> Array:
        """Each arm's measures if no dropout has the event, and if all do: (arm, 2, measure)."""
        return np.array([self.model.extremes(arm) for arm in range(len(self._places))]).clip(0, 1)

    def worst_case(self) -> Array | None:
        count = len(self._places)
        ends = [np.array([0, 1, *([1, 0] if arm else [0, 1])]) for arm in range(count)]
        results = [own[end] for own, end in zip(self._extremes, ends, strict=True)]
        results += [self.surface.usual[count][0], np.zeros(count)]
        corners = self._combined(results, [LOG_REACH * (2 * end - 1) for end in ends])
        bounds = np.array([corners.min(0), corners.max(0)])
        bounds[:, self._ratios] = [[-np.inf], [np.inf]]
        return bounds

    def local_covariances(self) -> tuple[Array, Array] | None:
        """Take the efficiencies of Kaplan and Meier's estimates, and count events for the rest."""
        data = self.data
        unusual = data.has_competing or np.isfinite(data.entry).any() or np.any(self.model.infinite)
        if unusual or not data.sampling.independent:
            return None
        people = data.count(data.weights > 0)
        events = data.count(data.event)
        added = data.count(data.dropout & data.unfinished) * (
            1 - self._among_dropouts(self.nulls(1))[:, 0]
        )
        variances = arm_variances(data)
        by_measure = {"survival": variances[..., 0], "rmst": variances[..., 1]}
        by_measure |= {"rate": 1 / np.maximum([people, events], 0.5)}
        by_measure |= {"hazard": 1 / np.maximum([events + added, events], 0.5)}
        efficiency = []
        for estimand, arms in zip(self.estimands.values(), self._compared, strict=True):
            weights = arms * (people**2 if estimand.reference is None else 1)
            complete, observed = by_measure[estimand.name.split("[")[0].split("_")[0]] @ weights
            efficiency.append(min(complete / observed, 1) if observed > 1e-20 else 1)
        covariance = self.null_covariance()
        return covariance * np.sqrt(np.outer(efficiency, efficiency)), covariance

    def _among_dropouts(self, eta: Values) -> Array:
        """Return the dropouts' chance of not having the event by the horizon: (arm, batch)."""
        place = 2 * self.data.has_competing
        chances = []
        for own, (never, always) in zip(
            self.surface.interpolated(eta), self._extremes[..., place], strict=False
        ):
            chance = (own[0][..., place] - always) / (never - always or 1)
            chances.append(np.broadcast_to(chance.clip(0, 1), next(iter(eta.values())).shape))
        return np.array(chances)

    def implied(self, eta: Values) -> tuple[str, dict[str, Array]] | None:
        data = self.data
        labels = [f"{data.by} = {level}" for level in data.levels] or ["dropouts"]
        counts = data.count(data.dropout & data.unfinished)
        chances = self._among_dropouts(eta)
        rows = {label: chances[arm] for arm, label in enumerate(labels) if counts[arm]}
        what = "Share without the event by" if data.has_competing else "Survival to"
        return (f"{what} {data.horizon:g} among dropouts", rows) if rows else None

    def remarks(self) -> list[str]:
        data = self.data
        shapeless = isinstance(self.model, Cox)
        remarks = []
        arms = zip(self.parameters.values(), self._places, data.members, strict=True)
        for parameter, place, rows in arms:
            time = data.time[rows]
            first = time[data.dropout[rows]].min(initial=np.inf)
            if parameter.inert:
                remarks.append(
                    f"Nobody{place} dropped out before the horizon, so {parameter.name} has no "
                    "effect."
                )
            elif (
                shapeless and not (data.event[rows] & (time > first) & (time <= data.horizon)).any()
            ):
                remarks.append(
                    f"No event{place} falls between a dropout and the horizon, so {parameter.name} "
                    "has no hazard to multiply and cannot move survival. That is not robustness: "
                    "see worst_case."
                )
            if data.unfinished[rows][time == time.max()].any():
                rest = "is taken as flat" if shapeless else "rests on the hazard model alone"
                remarks.append(
                    f"Follow-up{place} ends at {time.max():g}, before the horizon: from then on "
                    f"survival {rest}."
                )
        others = (data.ending == CENSORED) & ~data.dropout
        if (others & data.unfinished).any() or data.has_competing:
            what = "Censoring other than dropout is taken as ignorable"
            what += ", and the competing hazard as unchanged by dropout" * data.has_competing
            remarks.append(f"{what}, even in worst_case.")
        elif self._has_rate and others.any():
            remarks.append(
                "rate runs past the horizon. Censoring there is taken as ignorable, even in "
                "worst_case, unless it is marked in dropout."
            )
        if len(data.contrasts) and not data.contrasts[:, self._uses.get(data.by, [])].any(0).all():
            remarks.append(
                f"{data.by} is in an interaction, so hazard_ratio is that where the terms with "
                "which it interacts are zero. Centre them."
            )
        elif data.levels and not len(data.contrasts):
            remarks.append(
                f"No term of the formula is {data.by} alone, so there is no hazard_ratio."
            )
        return remarks + self.model.remarks()

    def figure_data(self) -> xr.Dataset | None:
        return survival_curves(self.model, list(self.parameters))

    def complete(self, values: Values) -> Values:
        eta = [values[name] for name in self.parameters]
        estimands = self._combined(declare(self.model, eta), eta)
        return {name: estimands[i] for i, name in enumerate(self.estimands)}

    def _refitted(self, data: FollowUp) -> Self:
        if not data.event.any() or not all(map(len, data.members)):
            raise InputError("The simulated data have no events, or an empty arm.")
        return type(self)(self.model.refitted(data), {}, self._uses)

    def simulate(self, rng: np.random.Generator, values: Values, rows: int) -> tuple[Self, Array]:
        """Draw from the user's rows, whose own results are then the truth at every eta.

        Where a prior has moved the hazard model, it first gives those people new lifetimes.
        """
        population = self
        theta = self.model.block.pack(values)
        if not np.array_equal(theta, self.model.theta):
            copies = range(-(-max(POPULATION, rows) // len(self.data.time)))
            lives = [self.data.with_lifetimes(self.model.lifetimes(rng, theta)) for _ in copies]
            population = self._refitted(drawn_from(lives, rng, max(POPULATION, rows)))
        eta = {name: np.reshape(values[name], 1) for name in self.parameters}
        truth = population.point(eta, exact=True)
        return self._refitted(drawn_from([population.data], rng, rows)), truth.estimate[0]
