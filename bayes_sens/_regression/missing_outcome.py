"""Outcomes that are missing not at random: a pattern-mixture model with a shift per arm."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bayes_sens._engine import arguments
from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Tensor, Values
from bayes_sens._engine.blocks import Solution
from bayes_sens._engine.intervals import wald_limits
from bayes_sens._engine.problem import Problem
from bayes_sens._engine.terms import REAL, UNIT, Estimand, Parameter, Point
from bayes_sens._errors import InputError, check_choice, check_number
from bayes_sens._input.formulas import MOST_COEFFICIENTS, read_frame
from bayes_sens._regression.binary_completion import FEW_ROWS, BinaryCompletion, most_terms
from bayes_sens._regression.completion import LinearCompletion, Room
from bayes_sens._regression.dropouts import Dropouts, read_dropouts
from bayes_sens._regression.nonresponse import Nonresponse
from bayes_sens._results.table import Table


class MissingOutcome(Problem):
    """A regression whose missing outcomes may differ from the observed ones.

    A missing outcome lies ``delta`` from an observed one with the same covariates: in the
    outcome's units, or in log odds if it is binary. The estimands are the coefficients on the
    completed data and its ``mean``. With ``by`` there are also ``mean[level]``, standardised to
    everyone's covariates, and their ``difference``.

    Parameters
    ----------
    formula : str
        Such as ``"y ~ arm + baseline"``.
    data : pandas or polars DataFrame
        The outcome may be missing; the covariates may not.
    family : {"gaussian", "binomial"}
        Linear or logistic regression.
    by : mapping, optional
        A column of the formula and its levels in order, each of which gets ``delta_<level>``.
        With more than two, each later level has a ``difference[level]`` from the first.
    nonignorable : str, optional
        A true or false column: which missing outcomes are shifted. The rest are missing at random.
    outcome_range : (float, float), optional
        The least and greatest possible values of a gaussian outcome. It gives worst-case bounds,
        and confines each delta so that the missing outcomes' mean stays in the range and every
        estimate within those bounds.
    weights : str, optional
        A column that counts the people whom each row stands for.
    cluster : str, optional
        A column that names groups of correlated rows.

    Examples
    --------
    >>> import bayes_sens as bs
    >>> arms = {"treatment": ["TAU", "BtheB"]}
    >>> problem = bs.MissingOutcome("bdi_8m ~ treatment + bdi_pre", bs.datasets.btheb(), by=arms)
    >>> round(float(problem.estimate({"delta_BtheB": 5}).loc["difference", "estimate"]), 2)
    -1.6
    """

    def __init__(
        self,
        formula: str,
        data: Any,
        family: str = "gaussian",
        by: Mapping[str, Sequence[Any]] | None = None,
        nonignorable: str | None = None,
        *,
        outcome_range: tuple[float, float] | None = None,
        weights: str | None = None,
        cluster: str | None = None,
    ) -> None:
        check_choice("family", family, ("gaussian", "binomial"))
        binary = family == "binomial"
        if binary and outcome_range is not None:
            raise InputError("outcome_range is for a gaussian outcome. A binary one needs none.")
        frame = read_frame(data, formula)
        most = most_terms(len(frame)) if binary else MOST_COEFFICIENTS
        dropouts = read_dropouts(frame, formula, binary, by, nonignorable, weights, cluster, most)
        self._build(dropouts, binary, _read_range(outcome_range, dropouts))
        self._facts |= frame.facts

    def _build(self, data: Dropouts, binary: bool, limits: tuple[float, float] | None) -> None:
        self._data, self._binary, self._outcome_range = data, binary, limits
        self._completion = BinaryCompletion(data) if binary else LinearCompletion(data)
        completion, rows = self._completion, data.rows
        self._deltas = [f"delta_{level}" for level in data.levels] or ["delta"]
        means = np.eye(1 + len(data.levels))
        self._contrasts = np.vstack([means, means[2:] - means[1:2]])
        self._room = Room(completion, self._contrasts, *limits) if limits else None
        estimands = rows.coefficients("the coefficient of {} in the completed data", binary)
        estimands += self._mean_estimands()
        self._means = [e.name for e in estimands[len(rows.names) :]]
        dof = np.full(len(estimands), rows.weights[rows.seen].sum() - len(rows.names))
        if binary:
            dof[: len(rows.names)] = np.inf  # Wald limits for log odds are already cautious.
        if completion.clustered is not None:
            contrasts = np.vstack([np.eye(len(rows.names)), self._contrasts @ completion.centres])
            dof = completion.clustered.leverage.dof(contrasts)
        facts = rows.facts | {"Family": "binomial" if binary else "gaussian"}
        if (data.shifted != ~rows.seen).any():
            facts["Shifted outcomes"] = f"{rows.weights @ data.shifted:,.0f}"
        super().__init__(
            title="Outcomes missing not at random",
            assumption="The outcomes are missing at random, given the covariates.",
            facts=facts,
            blocks=[completion.block, completion.noise],
            parameters=[self._parameter(arm) for arm in range(data.arms)],
            estimands=estimands,
            rows=rows.total,
            dof=dof,
            cost=completion.cost,
        )

    def _mean_estimands(self) -> list[Estimand]:
        levels, label = self._data.levels, self._data.rows.label
        support, spread = (UNIT, (-1.0, 1.0)) if self._binary else (REAL, REAL)
        estimands = [Estimand("mean", f"the mean of {label}, observed or not", support)]
        for level in levels:
            meaning = f"the mean of {label} under {level}, over everyone's covariates"
            estimands.append(Estimand(f"mean[{level}]", meaning, support))
        for level in levels[1:]:
            name = "difference" if len(levels) == 2 else f"difference[{level}]"
            meaning = f"the mean of {label} under {level} minus that under {levels[0]}"
            estimands.append(Estimand(name, meaning, spread, reference=0.0))
        return estimands

    def _parameter(self, arm: int) -> Parameter:
        data, completion, name = self._data, self._completion, self._deltas[arm]
        where = f" under {data.levels[arm]}" if data.levels else ""
        if isinstance(completion, LinearCompletion):
            scale, reach = completion.sigma, 1e8 * completion.sigma
            meaning = (
                f"how far a missing {data.rows.label}{where} lies above an observed one like it "
                f"(each unit of outcome then adds {name} / {scale**2:.3g} to the log odds of "
                "nonresponse)"
            )
        else:
            scale, reach = 1.0, 50 + float(np.abs(data.rows.matrix @ completion.beta).max())
            meaning = (
                f"the log odds ratio of {data.rows.label}{where}, missing against observed (also "
                "the log odds ratio of nonresponse, with the outcome against without)"
            )
        low, high = self._allowed({"beta": completion.beta}).get(name, REAL)
        suggestion = f"pm.Normal.dist(0, {scale / 2:.2g})"
        return Parameter(
            name,
            meaning,
            0.0,
            (float(low), float(high)),
            suggestion,
            scale=scale,
            reach=reach,
            inert=not data.shifted[data.arm == arm].any(),
            log_ratio=self._binary,
        )

    def selection_model(self, at: Mapping[str, float]) -> Table:
        """Restate values of the deltas as the selection model that they imply.

        Parameters
        ----------
        at : mapping
            Values by name. A delta left out is zero.

        Returns
        -------
        pandas.DataFrame
            For each ``delta``: ``log_odds_per_unit``, what a unit of outcome adds to the log odds
            of nonresponse; ``log_odds_per_sd``, the same for one SD of the outcome given the
            covariates; and Copas and Eguchi's ``s_mar`` within that arm.
        """
        deltas = np.array(list(arguments.held_values(self.parameters, at).values()))
        slopes, model = deltas / self._delta_per_slope, self._nonresponse
        columns = {
            "delta": deltas,
            "log_odds_per_unit": slopes,
            "log_odds_per_sd": slopes * model.outcome_sd,
            "s_mar": np.abs(slopes) * model.s_mar_per_slope,
        }
        return Table(columns, index=pd.Index(self._deltas, name="parameter"))

    def benchmark(self, covariate: str | None = None, times: float = 1.0) -> Table:
        """Find the delta at which the outcome predicts nonresponse as strongly as a covariate.

        Strength is the change in the log odds of nonresponse for one SD, given the other
        covariates. It has no sign, so the delta applies in either direction.

        Parameters
        ----------
        covariate : str, optional
            A column used in the formula. By default, each in turn.
        times : float
            How many times as strong the outcome is.

        Returns
        -------
        pandas.DataFrame
            By covariate: the ``delta``, repeated under each arm's name for it, with the columns of
            `selection_model` over all arms. They are infinite for a covariate that predicts
            nonresponse perfectly.
        """
        uses, times = self._data.uses, check_number("times", times, 0)
        if covariate is not None:
            check_choice("covariate", covariate, uses)
        if not uses or not self._data.shifted.any():
            raise InputError("A benchmark needs a covariate in the formula and missing outcomes.")
        names, model = list(uses) if covariate is None else [covariate], self._nonresponse
        strengths = times * np.array([model.strength(uses[name]) for name in names])
        slopes = strengths / model.pooled_sd
        columns = dict.fromkeys(["delta", *self._deltas], slopes * self._delta_per_slope) | {
            "log_odds_per_unit": slopes,
            "log_odds_per_sd": strengths,
            "s_mar": slopes * model.pooled_s_mar,
        }
        return Table(columns, index=pd.Index(names, name="covariate"))

    @cached_property
    def _nonresponse(self) -> Nonresponse:
        return Nonresponse(self._completion)

    @property
    def _delta_per_slope(self) -> float:
        """Tilting a normal by a slope shifts it by slope times variance; log odds, by the slope."""
        completion = self._completion
        return completion.sigma**2 if isinstance(completion, LinearCompletion) else 1.0

    def _named(self, values: Values, scores: Tensor) -> Values:
        deltas = xp.stack([values[name] for name in self._deltas])
        coef, means = self._completion.complete(values["beta"], deltas, scores)
        means += [mean - means[1] for mean in means[2:]]
        return {"coef": coef} | dict(zip(self._means, means, strict=True))

    def _quantities(self, values: Values) -> Values:
        return self._named(values, self._completion.noise.scores(values))

    def _linearise(self, eta: Values, solutions: list[Solution]) -> tuple[Array, Array]:
        completion, size = self._completion, len(self._completion.beta)
        if not isinstance(completion, BinaryCompletion):
            return super()._linearise(eta, solutions)
        # Differences would repeat the logistic fit twice for every source of error.
        deltas = xp.stack([eta[name] for name in self._deltas])
        pieces = xp.chunks(len(deltas), completion.cost)
        parts = [completion.linearise(deltas[piece], solutions[0].root[0]) for piece in pieces]
        values, roots = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        return (
            np.hstack([values[:, :size], values[:, size:] @ self._contrasts.T]),
            np.hstack([roots[:, :size], self._contrasts @ roots[:, size:]]),
        )

    def _limits(self, point: Point, level: Any, interval: str) -> tuple[Array, Array]:
        lower, upper = super()._limits(point, level, interval)
        if self._binary and interval != "wald" and self._data.levels:
            # Fisher's z for a difference of risks, whose variance is estimated a little low.
            at, rows = (..., slice(1 - self._data.arms, None)), self._data.rows
            people, estimate = rows.weights @ rows.seen, np.clip(point.estimate, -0.9999, 0.9999)
            se = point.se * np.sqrt(people / (people - len(rows.names))) / (1 - estimate**2)
            limits = np.tanh(wald_limits(np.arctanh(estimate), se, level, self._dof))
            lower[at], upper[at] = limits[0][at], limits[1][at]
        return lower, upper

    def _allowed(self, values: Values) -> dict[str, tuple[Tensor, Tensor]]:
        limits = self._room.at(values["beta"]) if self._room else {}
        return {self._deltas[arm]: ends for arm, ends in limits.items()}

    def _worst_case(self) -> Array | None:
        limits = UNIT if self._binary else self._outcome_range
        if limits is None:
            return None
        ends = self._completion.worst_case(self._contrasts, *limits)
        if not self._binary or len(self._data.rows.y) > FEW_ROWS:
            return ends
        # Among few rows, filling in chances can move a coefficient further than zeros and ones.
        least, greatest = self._region({}, 0.95, "auto").ignorance
        return np.array([np.fmin(ends[0], least), np.fmax(ends[1], greatest)])

    def _local_covariances(self) -> tuple[Array, Array] | None:
        completion = self._completion
        if completion.clustered is not None:
            return None
        observed, noise = (block.solve({}) for block in self._blocks)
        complete = Solution(observed.centre, completion.complete_root()[None])
        root = self._linearise(self._nulls(1), [complete, noise])[1][0]
        return root @ root.T, self._null_covariance()

    def _implied(self, eta: Values) -> tuple[str, dict[str, Array]] | None:
        data, rows, means = self._data, self._data.rows, {}
        index = rows.matrix @ self._completion.beta
        for arm, name in enumerate(self._deltas):
            if (own := data.shifted & (data.arm == arm)).any():
                # Bins of the index make the cost independent of the number of rows.
                bins = np.digitize(index[own], np.histogram_bin_edges(index[own], 200))
                people, totals = (np.bincount(bins, rows.weights[own] * x) for x in (1, index[own]))
                shifted = totals[people > 0] / people[people > 0] + eta[name][:, None]
                outcomes = xp.expit(shifted) if self._binary else shifted
                label = str(data.levels[arm]) if data.levels else "missing"
                means[label] = outcomes @ people[people > 0] / people.sum()
        return (f"Mean {rows.label} among the missing", means) if means else None

    def _remarks(self) -> list[str]:
        idle = [name for name, parameter in self.parameters.items() if parameter.inert]
        return [f"{name} has no effect: it applies to no missing outcome." for name in idle]

    def _simulate(
        self, rng: np.random.Generator, values: Values, rows: int
    ) -> tuple[Problem, Array]:
        data, chosen = self._data, self._data.rows.resample(rng, rows)
        deltas = np.array([values[name] for name in self._deltas])
        index = data.rows.matrix[chosen] @ values["beta"] + data.flags(chosen) @ deltas
        if self._binary:
            y = 1.0 * (rng.random(rows) < xp.expit(index))
        else:
            y = index + np.exp(values["log_sigma"]) * rng.standard_normal(rows)
        problem = object.__new__(type(self))
        hidden = data.redrawn(chosen, np.where(data.rows.seen[chosen], y, np.nan))
        problem._build(hidden, self._binary, self._outcome_range)
        # The user's rows are the population, so its averages have no error.
        truth = self._named(values, np.zeros(self._completion.noise.root.shape[1]))
        return problem, self._stack(truth)


def _read_range(limits: Any, data: Dropouts) -> tuple[float, float] | None:
    if limits is None:
        return None
    if np.shape(limits) != (2,):
        raise InputError(f"outcome_range is {limits!r}; give (low, high).")
    low, high = (check_number("An end of outcome_range", end) for end in limits)
    least, greatest = np.nanmin(data.rows.y), np.nanmax(data.rows.y)
    if least < low or greatest > high:
        raise InputError(
            f"outcome_range is {limits!r}, but {data.rows.label!r} runs from {least:g} to "
            f"{greatest:g}. Give (low, high) wide enough for every value."
        )
    return low, high
