"""The full likelihood of the Heckman model, with its profile over ``rho``."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
from scipy import interpolate, linalg, optimize, special

from bayes_sens._engine import arrays as xp
from bayes_sens._engine.arrays import Array, Tensor, Values
from bayes_sens._engine.averages.clusters import cluster_root
from bayes_sens._engine.averages.companions import covariance_of
from bayes_sens._engine.blocks import Block, Noise, Solution
from bayes_sens._regression.curve import Curve
from bayes_sens._regression.glm import BinaryRegression, probit_density, probit_slopes
from bayes_sens._regression.heckman_steps import Steps
from bayes_sens._regression.rows import RowLikelihood, Rows, Slopes, Unknown

MOST_RHO = 0.9999  # Beyond it the likelihood is a set of hard constraints.
FARTHEST = float(np.arctanh(MOST_RHO))
PATH = np.array([0.25, 0.5, 0.75, 1.0, 1.3, 1.6, 2.0, 2.4, 2.9, 3.5, 4.2, FARTHEST])  # atanh(rho)
LATTICE = np.sinh(np.linspace(-1, 1, 61) * np.arcsinh(FARTHEST))
SMOOTH_ABOVE = 5000  # Rows beyond which a long sweep is read off the lattice.
BIAS_FACTOR = 1.5  # With 50 rows, simulated t ratios lean this much more than first order says.


def stretched(rho: Tensor) -> Tensor:
    """Return atanh(rho), the scale on which the profile is smooth."""
    rho = xp.clip(rho, -MOST_RHO, MOST_RHO)
    return (xp.log1p(rho) - xp.log1p(-rho)) / 2


def observed_density(
    mean: Tensor, log_sigma: Tensor, index: Tensor, y: Array, rho: Tensor
) -> Tensor:
    """Return the log density of an outcome and of its being observed."""
    error, secant = (y - mean) * xp.exp(-log_sigma), 1 / xp.sqrt(1 - rho**2)
    selected = xp.log_ndtr(index * secant + error * (rho * secant))
    return selected - 0.5 * error * error - (log_sigma + xp.LOG_ROOT_TWO_PI)


def observed_slopes(mean: Array, log_sigma: Array, index: Array, y: Array, rho: Array) -> Slopes:
    """Return `observed_density` and its derivatives in the mean, log sigma and the index."""
    precision, secant = np.exp(-log_sigma), 1 / np.sqrt(1 - rho**2)
    error, tangent = (y - mean) * precision, rho * secant
    selected, (ratio,), ((bend,),) = probit_slopes(index * secant + error * tangent, np.ones(1))
    slope, curve, mixed = ratio * tangent - error, bend * tangent**2 - 1, bend * (tangent * secant)
    scaled = curve * error + slope
    first = [-slope * precision, -slope * error - 1, ratio * secant]
    second = [
        [curve * precision**2],
        [scaled * precision, scaled * error],
        [-mixed * precision, -mixed * error, bend * secant**2],
    ]
    return selected + xp.log_normal(error) - log_sigma, first, second


def draw_observed(
    rng: np.random.Generator, mean: Array, log_sigma: Array, index: Array, rho: Array
) -> Array:
    """Draw outcomes, given that they are observed."""
    selecting = -special.ndtri_exp(xp.log_ndtr(index) - rng.exponential(size=index.shape))
    errors = rho * selecting + np.sqrt(1 - rho**2) * rng.standard_normal(index.shape)
    return mean + np.exp(log_sigma) * errors


def unobserved_density(index: Tensor, rho: Tensor) -> Tensor:
    """Return the log probability that an outcome is missing."""
    return probit_density(index, 0.0)


def unobserved_slopes(index: Array, rho: Array) -> Slopes:
    """Return `unobserved_density` and its derivatives."""
    return probit_slopes(index, np.zeros(1))


class Selection(RowLikelihood):
    """The likelihood of a normal outcome that is observed by a correlated probit.

    At a fixed ``rho`` it has one maximum, being concave in beta/sigma, 1/sigma and psi. Every
    mode of the whole likelihood therefore shows in the profile over ``rho``.
    """

    def __init__(self, steps: Steps, probit: BinaryRegression) -> None:
        rows, linear, seen = steps.rows, steps.linear, steps.rows.seen
        log_sigma = np.log(linear.sigma * np.sqrt(linear.dof / linear.count))
        unknowns = [
            Unknown("beta", rows.names, linear.beta, linear.sigma),
            Unknown("log_sigma", start=log_sigma),
            Unknown("psi", steps.names, probit.coefficients),
        ]
        indices = [("beta", linear.matrix), ("log_sigma", None), ("psi", steps.selection[seen])]
        missing = [("psi", steps.selection[~seen])]
        parts = [
            Rows(
                "outcome",
                observed_density,
                indices,
                [linear.outcome],
                linear.weights,
                observed_slopes,
            ),
            Rows(
                "missing", unobserved_density, missing, [], rows.weights[~seen], unobserved_slopes
            ),
        ]
        super().__init__(unknowns, parts, {"rho": 0.0})
        # Maximum likelihood finds the errors too narrow, and selection too predictable.
        narrowing = np.log(linear.dof / (linear.count + 1)) / 2
        self._biases = BIAS_FACTOR * np.append(narrowing, probit.fitted.root[0] @ probit.bias)

    def observed(self) -> dict[str, tuple[tuple[str, ...], Array]]:
        """Return the outcomes that are not missing."""
        return {"outcome": (("outcome_dim_0",), self.parts[0].data[0])}

    def observe(self, values: Values) -> None:
        """Observe the outcomes, and add the probability of the rest being missing."""
        seen, missing = self.parts

        def log_density(
            y: Tensor, mean: Tensor, log_sigma: Tensor, index: Tensor, rho: Tensor
        ) -> Tensor:
            return seen.weights * observed_density(mean, log_sigma, index, y, rho)

        def random(*arguments: Array, rng: np.random.Generator, size: Any) -> Array:
            return draw_observed(rng, *arguments)

        arguments = (*seen.at(values), values["rho"])
        pm.CustomDist("outcome", *arguments, logp=log_density, random=random, observed=seen.data[0])
        pm.Potential(
            "missing", missing.log_likelihoods(values, ["rho"], slice(None)) @ missing.weights
        )

    def replicate(self, rng: np.random.Generator, values: Values) -> dict[str, Array]:
        """Draw outcomes for the observed rows, given that they are selected."""
        mean, log_sigma, index = self.parts[0].at(values)
        return {"outcome": draw_observed(rng, mean, log_sigma, index, xp.column(values["rho"]))}

    @cached_property
    def _path(self) -> tuple[interpolate.CubicSpline, interpolate.CubicSpline]:
        """The estimates and the profile along atanh(rho), followed outwards from zero."""
        points, centres, heights = [0.0], [np.repeat(self.fitted.centre, 2, axis=0)], []
        for point in PATH:
            known = points[-3:]  # Extrapolate the polynomial through the last few solutions.
            shares = [np.prod([(point - b) / (a - b) for b in known if b != a]) for a in known]
            start = np.tensordot(shares, centres[-3:], 1)
            found = self.climb({"rho": np.tanh([-point, point])}, start, tolerance=1e-7)
            points.append(point)
            centres.append(found.centre)
            heights.append(found.loglik)
        grid, sides, profile = np.r_[-PATH[::-1], 0, PATH], np.array(centres), np.array(heights)
        return (
            interpolate.CubicSpline(grid, np.vstack([sides[:0:-1, 0], sides[:, 1]])),
            interpolate.CubicSpline(
                grid, np.r_[profile[::-1, 0], self.fitted.loglik, profile[:, 1]]
            ),
        )

    def starts(self, eta: Values) -> Array:
        return self._path[0](stretched(eta["rho"]))

    def solve_exactly(self, rho: Array) -> Solution:
        """Maximise at each value."""
        if not rho.any():
            parts = (self.fitted.centre, self.fitted.root, np.array(self.fitted.loglik))
            return Solution(*(np.repeat(part, len(rho), 0) for part in parts))
        return super().solve({"rho": np.clip(rho, -MOST_RHO, MOST_RHO)})

    def solve(self, eta: Values) -> Solution:
        smooth = self.cost > SMOOTH_ABOVE and len(eta["rho"]) > 3
        found = self._table.solve(eta["rho"]) if smooth else self.solve_exactly(eta["rho"])
        # The coefficients inherit the other estimates' biases through their covariance with them.
        axes, triangle = np.linalg.qr(found.root[:, -len(self._biases) :].swapaxes(1, 2))
        along = np.linalg.solve(triangle.swapaxes(1, 2), self._biases[:, None])
        return replace(found, bias=(axes @ along)[..., 0])

    @cached_property
    def lattice(self) -> Solution:
        """The solutions at `LATTICE`."""
        return self.solve_exactly(np.tanh(LATTICE))

    @cached_property
    def _table(self) -> "Interpolated":
        return Interpolated(self.lattice)

    def rough_profile(self, rho: Array) -> Array:
        """Interpolate the profile log likelihood, well enough to draw it."""
        return self._path[1](stretched(rho))

    @cached_property
    def _summits(self) -> Array:
        """Roughly where the profile has its maxima, in atanh(rho), highest first.

        An end of the range counts only if it is the highest point of all.
        """
        grid = np.linspace(-FARTHEST, FARTHEST, 1001)
        heights = self._path[1](grid)
        if np.ptp(heights) < 1e-6:
            return np.zeros(1)
        padded = np.r_[-np.inf, heights, -np.inf]
        tops = np.flatnonzero((heights > padded[:-2]) & (heights >= padded[2:]))
        summits = grid[tops[np.argsort(-heights[tops])]]
        return summits[(np.abs(summits) < FARTHEST) | (summits == summits[0])]

    def peaks(self) -> list[dict[str, float]]:
        return [{"rho": float(rho)} for rho in np.tanh(self._summits)]

    @cached_property
    def modes(self) -> Array:
        """The values of ``rho`` at which the likelihood has its maxima, highest first."""

        def depth(point: float) -> float:
            return -np.array(self.solve_exactly(np.tanh([point])).loglik)[0]

        found: dict[float, float] = {}
        for summit in self._summits:
            span = np.clip([summit - 0.3, summit + 0.3], -FARTHEST, FARTHEST)
            best = optimize.minimize_scalar(depth, bounds=span, options={"xatol": 1e-6})
            point, value = float(best.x), float(best.fun)  # pyright: ignore
            # A ripple of the interpolation leads to the end of the span, or to another's mode.
            inside = abs(point - summit) < 0.299 or not found
            if inside and all(abs(point - other) > 0.01 for other in found):
                found[point] = value
        return np.tanh(sorted(found, key=found.__getitem__))


class Interpolated:
    """Solutions at `LATTICE`, interpolated to any ``rho``."""

    def __init__(self, solution: Solution) -> None:
        roots = np.linalg.qr(solution.root.swapaxes(1, 2), mode="r").swapaxes(1, 2)
        # The triangular root with a positive diagonal is the one that varies smoothly.
        roots = roots * np.sign(np.einsum("bii->bi", roots))[:, None]
        self.size = roots.shape[1]
        self.centre, self.loglik = Curve(LATTICE, solution.centre), Curve(LATTICE, solution.loglik)
        self.root = Curve(LATTICE, roots.reshape(len(roots), -1))

    def parts(self, rho: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the estimates, a triangular root of their covariance, and the profile."""
        point = stretched(rho)
        root = xp.split_last(self.root(point), (self.size, self.size))
        return self.centre(point), root, self.loglik(point)[..., 0]

    def solve(self, rho: Array) -> Solution:
        """Return `parts` as a solution."""
        return Solution(*self.parts(rho))


class ClusteredSelection(Block):
    """The selection likelihood adjusted for clusters.

    Given ``rho``, the other estimates have Student's distribution with their sandwich covariance.
    The profile over ``rho`` is divided by the design effect of its score.
    """

    depends_on = ("rho",)

    def __init__(self, model: Selection, steps: Steps, clusters: Array) -> None:
        self.model, self.variables, self.coords = model, model.variables, model.coords
        seen, lattice = steps.rows.seen, model.lattice
        self._codes, self.dof = (clusters[seen], clusters[~seen]), steps.clustered.dof
        # The outcome's parameters are corrected for leverage as in the observed-case regression.
        stretch, roots = linalg.block_diag(steps.clustered.stretch, np.eye(len(steps.names))), []
        for k, rho in enumerate(np.tanh(LATTICE)):
            solution = Solution(lattice.centre[[k]], lattice.root[[k]])
            totals = model.cluster_influence(self._codes, {"rho": np.array([rho])}, solution)
            roots.append(stretch @ cluster_root(totals))
        self.design_effect = self._design_effect()
        profile = np.array(lattice.loglik) / self.design_effect
        self._table = Interpolated(Solution(lattice.centre, np.array(roots), profile))
        self.cost = self._table.size**2

    def _design_effect(self) -> float:
        """Compare the variance of the profile's score over clusters with that over people."""
        model = self.model
        rho = np.tanh(np.clip(stretched(model.modes[0]), -3, 3) + np.array([-0.02, 0.02]))
        values = model.unpack(model.solve_exactly(rho).centre) | {"rho": rho}
        terms = np.hstack(
            [part.log_likelihoods(values, ["rho"], slice(None)) for part in model.parts]
        )
        weights = np.concatenate([part.weights for part in model.parts])
        scores = terms[1] - terms[0]
        scores = (scores - weights @ scores / model.total)[:, None]
        by_cluster, by_person = (
            covariance_of(scores.__getitem__, weights, codes).item()
            for codes in (np.concatenate(self._codes), None)
        )
        return max(by_cluster / by_person, 1.0) if by_person > 0 else 1.0

    def solve(self, eta: Values) -> Solution:
        return self._table.solve(eta["rho"])

    def peaks(self) -> list[dict[str, float]]:
        return self.model.peaks()

    def _factors(self, values: Values) -> tuple[Tensor, Tensor]:
        """Return the whitened errors, and the rest of the log likelihood."""
        centre, root, profile = self._table.parts(values["rho"])
        volume = xp.log((root * np.eye(self._table.size)).sum(-1)).sum(-1)
        return xp.solve(root, self.pack(values) - centre), profile - volume

    def log_likelihood(self, values: Values) -> Tensor:
        errors, rest = self._factors(values)
        return rest - (self.dof + self._table.size) / 2 * xp.log1p((errors**2).sum(-1) / self.dof)

    def observed(self) -> dict[str, tuple[tuple[str, ...], Array]]:
        return {"beta_error": (("beta_error_dim_0",), np.zeros(self._table.size))}

    def observe(self, values: Values) -> None:
        (errors, rest), zeros = self._factors(values), np.zeros(self._table.size)
        pm.MvStudentT("beta_error", self.dof, mu=errors, scale=np.eye(len(zeros)), observed=zeros)
        pm.Potential("profile", rest)

    def pointwise(self, values: Values) -> dict[str, Array] | None:
        return {}  # Estimates are not observations that could be left out one at a time.


class Likelihood:
    """The blocks of the full model, and the map from them to the estimands."""

    def __init__(self, steps: Steps, probit: BinaryRegression) -> None:
        rows, linear = steps.rows, steps.linear
        self.model, self._centre = Selection(steps, probit), rows.centre
        self.dof, self.design_effect = linear.dof, 1.0
        self.blocks: list[Block] = [self.model, Noise("sampling_noise", 1)]
        if rows.clusters is not None:
            self.blocks[0] = adjusted = ClusteredSelection(self.model, steps, rows.clusters)
            self.dof, self.design_effect = steps.cluster_dof, adjusted.design_effect

        def on_centre(some: slice) -> Array:
            return (rows.matrix[some] - rows.centre) / rows.total

        self._centre_covariance = covariance_of(on_centre, rows.weights, rows.clusters)

    def structural(self, values: Values) -> tuple[Tensor, Tensor, Tensor]:
        """Return the coefficients, the mean and the errors' SD in the whole population."""
        beta = values["beta"]
        variance = (xp.dot(beta, self._centre_covariance) * beta).sum(-1)
        error = xp.sqrt(xp.maximum(variance, 0.0)) * values["sampling_noise"][..., 0]
        return beta, beta @ self._centre + error, xp.exp(values["log_sigma"])
