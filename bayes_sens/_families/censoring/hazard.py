"""The proportional hazards likelihood of what was observed."""

from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from scipy import linalg

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.errors import InputError, check_choice, listing
from bayes_sens._estimation.blocks import Block, Solution, standard_errors, weak_variable
from bayes_sens._families.censoring.baselines import Baseline, Piecewise, Weibull
from bayes_sens._families.censoring.followup import FollowUp
from bayes_sens._numerics.compression import distinct_rows, sum_by
from bayes_sens._numerics.newton import covariance_root, maximise
from bayes_sens._numerics.rank import check_rank

LEAST_INFORMATION = 1e-3  # In events. Less means that the likelihood rises for ever.
STEEPEST_SHAPE = 200.0
AMPLE_EVENTS = 200  # Times the variables squared: the drift is then under 4% of a standard error.


class Hazard(Block):
    """Right-censored times under proportional hazards.

    The baseline is the hazard at the covariate values ``origin``. ``theta`` stands for the
    variables laid end to end: the baseline's, then the log hazard ratios.
    """

    def __init__(self, data: FollowUp, baseline: Baseline, origin: Array) -> None:
        self.data, self.baseline, self.origin = data, baseline, origin
        self.covariates, self.split = data.covariates - origin, len(baseline.start)
        self._reduce()
        self.estimate, self.root, self.loglik = self._fit()
        labels = baseline.variables | ({"log_hazard_ratio": data.names} if data.names else {})
        dimensions = {"log_baseline": "piece", "log_hazard_ratio": "covariate"}
        self.coords = {dimensions[name]: v for name, v in labels.items() if v}
        se, variables, start = standard_errors(self.root), [], 0
        for name, elements in labels.items():
            part = slice(start, start + len(elements)) if elements else start
            dimension = dimensions[name] if elements else None
            variables.append(
                weak_variable(name, self.estimate[part], se[part], len(data.time), dimension)
            )
            start += variables[-1].size
        self.variables = tuple(variables)

    def risk(self, theta: Tensor, rows: Any = slice(None), shift: Tensor = 0.0) -> Tensor:
        """Return some people's hazards relative to the baseline, times ``exp(shift)``."""
        if self.data.names:
            shift = shift + xp.dot(theta[..., self.split :], self.covariates[rows].T)
        else:
            shift = shift + np.zeros(len(self.data.time[rows]))
        return xp.exp(xp.clip(shift, -200.0, 200.0))

    def _by_row(self, theta: Tensor) -> Tensor:
        own, time, risk = theta[..., : self.split], self.data.time, self.risk(theta)
        log_hazard = self.baseline.log_hazard(own, time) + xp.log(risk)
        return self.data.event * log_hazard - risk * self.baseline.cumulative(own, time)

    def _differentiated(self, theta: Array) -> tuple[Array, Array, Array, Array]:
        """Return by row the baseline's score, the expected events and their slope; and a Hessian.

        The slope and the Hessian are in the baseline's variables alone.
        """
        data, own, risk = self.data, theta[: self.split], self.risk(theta)
        log_hazard, slope, hessian = self.baseline.derivatives(own, risk, data.time, data.event)
        slope, expected = risk[:, None] * slope, risk * self.baseline.cumulative(own, data.time)
        return data.event[:, None] * log_hazard - slope, expected, slope, hessian

    def _slopes(self, theta: Array, curved: bool = True) -> tuple[Array, Any]:
        """Return the log likelihood's gradient and, if ``curved``, its Hessian."""
        (scores, expected, slope, own), x = self._differentiated(theta), self.covariates
        gradient = np.append(scores.sum(0), (self.data.event - expected) @ x)
        if not curved:
            return gradient, None
        mixed = -slope.T @ x
        return gradient, np.block([[own, mixed], [mixed.T, -(x.T * expected) @ x]])

    def _fit(self) -> tuple[Array, Array, float]:
        """Maximise the likelihood, in coordinates where the covariates are white."""
        count, names = len(self.data.time), self.data.names
        design = np.column_stack([np.ones(count), self.data.covariates])
        factor = check_rank(design, ["Intercept", *names], np.ones(count))[1:, 1:]
        basis = linalg.block_diag(np.eye(self.split), np.linalg.inv(factor / np.sqrt(count)))

        def objective(z: Array, _: Array) -> Array:
            return self._by_row(basis @ z[0, 0]).sum()[None, None]

        def derivatives(z: Array, problems: Array) -> tuple[Array, Array, Array]:
            gradient, hessian = self._slopes(basis @ z[0])
            height = objective(z[None], problems)[0]
            return height, gradient[None] @ basis, basis.T @ hessian[None] @ basis

        start = np.append(self.baseline.start, np.zeros(len(names)))
        z, loglik, hessian = maximise(objective, start[None], derivatives, tolerance=1e-8, most=80)
        if isinstance(self.baseline, Weibull) and z[0, 1] > np.log(STEEPEST_SHAPE):
            raise InputError(
                "The event times hardly vary, so a Weibull's shape has no finite estimate. "
                'Use family="exponential", or fewer terms.'
            )
        information, axes = np.linalg.eigh(-hessian[0])
        if information[0] < LEAST_INFORMATION:
            flat = basis[self.split :] @ axes[:, information < LEAST_INFORMATION]
            pull = np.abs(flat).max(1, initial=0) * self.covariates.std(0)
            culprits = [name for name, p in zip(names, pull, strict=True) if p >= 0.05 * pull.max()]
            raise InputError(
                f"{listing(culprits)} separates the events from the rest, as when a group has no "
                "events, so its hazard ratio has no finite estimate. Remove it, or merge levels."
            )
        root = np.linalg.qr((basis @ covariance_root(-hessian[0])).T).R.T
        return basis @ z[0], root * np.sign(np.diag(root)), float(loglik[0])

    def _reduce(self) -> None:
        """Write the likelihood as a linear term less a sum of exponentials over distinct rows."""
        time, event, baseline = self.data.time, self.data.event, self.baseline
        if isinstance(baseline, Piecewise):
            keys, exposure = self.covariates, baseline.exposure(time).T
            own = baseline.events(time[event])
            self._constant = 0.0
        else:
            assert isinstance(baseline, Weibull)
            keys = np.column_stack([baseline.log_time(time), self.covariates])
            exposure, own = np.ones((len(time), 1)), np.array([event.sum(), event.sum()])
            self._constant = -np.log(time[event]).sum()
        first, kinds = distinct_rows(keys)
        self._keys = np.ascontiguousarray(keys[first].T)
        self._exposure = sum_by(kinds, len(first), exposure)
        self._own_totals, self._key_totals = own.astype(float), event @ keys
        self.cost = len(first)

    def log_likelihood(self, values: Values) -> Tensor:
        theta = self.pack(values)
        own, slopes = theta[..., : self.split], theta[..., self.split :]
        linear, levels = self._constant + xp.dot(own, self._own_totals), xp.exp(own)
        if isinstance(self.baseline, Weibull):  # Its shape is the coefficient of log time.
            slopes, levels = xp.concatenate([levels[..., 1:], slopes], axis=-1), levels[..., :1]
        exposure = xp.dot(xp.exp(xp.dot(slopes, self._keys)), self._exposure)
        return linear + xp.dot(slopes, self._key_totals) - (levels * exposure).sum(-1)

    def influence(self) -> Array:
        """Return each row's share of the estimate's error."""
        own, expected, _, _ = self._differentiated(self.estimate)
        scores = np.hstack([own, (self.data.event - expected)[:, None] * self.covariates])
        return scores @ (self.root @ self.root.T)

    def drift(self) -> Array:
        """Return the posterior mean less the estimate, from the likelihood's third derivatives."""
        if self.data.event.sum() > AMPLE_EVENTS * len(self.estimate) ** 2:
            return np.zeros(len(self.estimate))
        # The gradient is zero at the estimate, so these add up to its second differences.
        steps = 0.1 * np.vstack([self.root.T, -self.root.T])
        bend = sum(self._slopes(self.estimate + step, curved=False)[0] for step in steps) / 0.1**2
        return self.root @ (self.root.T @ bend) / 2

    def solve(self, eta: Values) -> Solution:
        return Solution(self.estimate[None], self.root[None], np.array([self.loglik]))

    def observed(self) -> dict[str, tuple[tuple[str, ...], Array]]:
        return {"time": (("time_dim_0",), self.data.time)}

    def observe(self, values: Values) -> None:
        def log_density(time: Tensor, theta: Tensor, _: Tensor) -> Tensor:
            return self.log_likelihood(self.unpack(theta))

        def draw(theta: Array, _: Array, rng: np.random.Generator, size: Any) -> Array:
            return self._follow_up(rng, np.ravel(theta))

        pm.CustomDist(
            "time",
            self.pack(values),
            self.data.time,
            logp=log_density,
            random=draw,
            signature="(p),(n)->(n)",
            observed=self.data.time,
        )

    def replicate(self, rng: np.random.Generator, values: Values) -> dict[str, Array] | None:
        return {"time": np.array([self._follow_up(rng, theta) for theta in self.pack(values)])}

    def _follow_up(self, rng: np.random.Generator, theta: Array) -> Array:
        lifetimes = self.lifetimes(rng, theta, np.arange(len(self.data.time)))
        return np.minimum(lifetimes, self.data.censoring[0])

    def pointwise(self, values: Values) -> dict[str, Array] | None:
        return {"time": self._by_row(self.pack(values))}

    def lifetimes(
        self, rng: np.random.Generator, theta: Array, rows: Array, shift: Array | float = 0.0
    ) -> Array:
        """Draw event times, with the log hazard raised by ``shift`` after censoring."""
        own, risk = theta[: self.split], self.risk(theta, rows)
        needed = rng.exponential(size=len(rows)) / risk
        spent = self.baseline.cumulative(own, self.data.censoring[0][rows])
        needed = np.where(needed > spent, spent + (needed - spent) * np.exp(-shift), needed)
        with np.errstate(over="ignore"):
            return np.maximum(self.baseline.time_at(own, needed), 1e-12 * self.data.horizon)

    def coefficients(self, scale: str) -> pd.DataFrame:
        """Tabulate the estimates for covariates measured from zero, in the user's time units."""
        check_choice("scale", scale, ("hazard", "time"))
        if scale == "time" and "piece" in self.coords:
            raise InputError('A piecewise hazard has no log-time form. Use scale="hazard".')
        # A complex step differentiates the change of parameters exactly.
        theta = self.estimate + 1e-20j * self.root.T
        ratios, extra = theta[:, self.split :], {}
        levels = theta[:, : self.split] - (ratios @ self.origin)[:, None]
        log_shape = np.zeros((len(theta), 1))
        if isinstance(self.baseline, Weibull):
            log_shape = theta[:, 1:2]
            levels = levels[:, :1] - np.exp(log_shape) * np.log(self.baseline.reference)
            extra = {"log_shape": log_shape} if scale == "hazard" else {"log_scale": -log_shape}
        columns = np.hstack([levels, ratios])
        columns = columns if scale == "hazard" else -columns * np.exp(-log_shape)
        columns = np.hstack([columns, *extra.values()])
        pieces = [f"Intercept[{label}]" for label in self.coords.get("piece", ())]
        index = pd.Index([*(pieces or ["Intercept"]), *self.data.names, *extra], name="term")
        if index.has_duplicates:
            raise InputError(f"Rename the column {listing(extra)}: the baseline has that name.")
        se = standard_errors(1e20 * columns.imag.T)
        return pd.DataFrame({"estimate": columns[0].real, "se": se}, index=index)
