"""A PyMC model of one complete observation, evaluated on cells: probabilities, scores and fit."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.initial_point import make_initial_point_expression
from pytensor.graph.replace import graph_replace, vectorize_graph
from scipy.special import logsumexp

from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.errors import InputError, check_choice, listing
from bayes_sens._families.local.cells import Cells
from bayes_sens._inference.graphs import Densities, elements, interpret, plain
from bayes_sens._numerics.newton import covariance_root, maximise
from bayes_sens._priors.interpreter import using_pytensor
from bayes_sens._theory.checks import inverse, numbers, spectrum

GRID_ERROR = 3e-3  # The most that the grid may miss, of the probability and of a score's SD.


@dataclass(frozen=True)
class Expansion:
    """The working model at one value of its unconstrained parameters, to first order."""

    mass: Array
    """Each cell's probability."""
    complete: Array
    """Each cell's score s_Z."""
    incomplete: Array
    """Each cell's score s_Y."""
    estimate: Array
    """The parameters, and functions of them, on their own scale."""
    jacobian: Array
    grid_error: float

    def information(self, scores: Array) -> Array:
        """Return the variance of scores."""
        return scores.T * self.mass @ scores

    def check_identified(self) -> None:
        """Refuse parameters about which the incomplete data say nothing."""
        full = self.information(self.complete)
        seen = self.information(self.incomplete)
        shares = spectrum(seen, full)[0]
        if len(shares) < len(full) or shares[0] < 1e-6:
            raise InputError(
                "The observed columns do not identify every parameter. Replace by a number each "
                "one that only the complete data could estimate, such as an error's variance."
            )

    def covariance(self, scores: Array) -> Array:
        """Return the covariance, times n, of the estimates that scores give."""
        variance = inverse("The information", self.information(scores))
        return self.jacobian @ variance @ self.jacobian.T


class CellModel:
    """Cell probabilities as a function of one flat vector of unconstrained parameters."""

    @using_pytensor()
    def __init__(self, densities: Densities, cells: Cells) -> None:
        model = self.model = densities.model
        self.cells = cells
        self._densities = densities
        self.parameters = [rv for rv in model.free_RVs if rv.name not in cells.points]
        hidden = set(cells.points)
        self.derived = [
            variable
            for variable in model.deterministics
            if not densities.inputs(densities.of_values([variable])[0]) & hidden
        ]
        self._density: Tensor = pt.add(
            *(pt.sum(densities.terms[name]) for name in cells.points), 0.0
        )
        reported = [*self.parameters, *self.derived]
        natural = plain(model.replace_rvs_by_values(reported))
        free = [model.rvs_to_values[rv] for rv in self.parameters]
        named = {rv.name: v for rv, v in zip(self.parameters, natural, strict=False)}
        self._log_mass = interpret(free, self.log_mass(named))
        self._natural = interpret(free, natural)
        start = self._unconstrained({})
        self.start = np.concatenate([value.ravel() for value in start])
        self._shapes = [value.shape for value in start]
        self.estimands = []
        for variable, value in zip(reported, self._natural(*start), strict=True):
            dims = model.named_vars_to_dims.get(variable.name) or [None] * value.ndim
            labels = [
                model.coords.get(d) or range(k) for d, k in zip(dims, value.shape, strict=True)
            ]
            self.estimands += elements(model, variable.name, labels)

    def log_mass(self, parameters: Values) -> Tensor:
        """Return each cell's log density plus log volume, at symbolic parameters."""
        values = self._densities.values
        grid = {values[name]: pt.constant(points) for name, points in self.cells.points.items()}
        batched = vectorize_graph(self._density, grid)
        given = {values[name]: value for name, value in parameters.items()}
        return graph_replace(batched, given, strict=False) + self.cells.log_volume

    @using_pytensor()
    def _unconstrained(self, at: Values) -> list[Array]:
        model = self.model
        starts = {rv: at.get(rv.name, model.rvs_to_initial_values[rv]) for rv in self.parameters}
        graphs = make_initial_point_expression(
            free_rvs=self.parameters,
            rvs_to_transforms=model.rvs_to_transforms,
            initval_strategies=starts,
            return_transformed=True,
        )
        with np.errstate(all="ignore"):
            return interpret([], graphs)()

    def flatten(self, at: Mapping[str, Any]) -> Array:
        """Read every parameter's value by name."""
        shapes = {name: np.shape(value) for name, value in self.name(self.start).items()}
        if not isinstance(at, Mapping) or set(shapes) - set(at):
            raise InputError(f"Give a mapping with a value for each of {listing(shapes)}.")
        given = {}
        for name, value in at.items():
            check_choice("A parameter's name", name, shapes)
            given[name] = numbers(name, value)
            if given[name].shape != shapes[name]:
                raise InputError(f"{name} has shape {given[name].shape}; it needs {shapes[name]}.")
        x = np.concatenate([value.ravel() for value in self._unconstrained(given)])
        if not np.isfinite(x).all():
            raise InputError(f"{dict(at)} is not inside the range that the priors allow.")
        return x

    def _split(self, x: Array) -> list[Array]:
        parts = np.split(x, np.cumsum([int(np.prod(shape)) for shape in self._shapes])[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def name(self, x: Array) -> Values:
        """Return the parameters by name, on their own scale."""
        pairs = zip(self.parameters, self._natural(*self._split(x)), strict=False)
        return {rv.name: value if value.ndim else float(value) for rv, value in pairs}

    def _evaluate(self, x: Array) -> tuple[Array, Array]:
        parts = self._split(x)
        return self._log_mass(*parts), np.concatenate([v.ravel() for v in self._natural(*parts)])

    @np.errstate(all="ignore")
    def expand(self, x: Array) -> Expansion:
        """Differentiate the log probabilities, with steps that suit each parameter's scale."""
        log_mass, estimate = self._evaluate(x)
        total: Any = logsumexp(log_mass)
        mass = np.exp(log_mass - total)
        steps = np.full(len(x), 1e-4)
        scores = np.empty((len(mass), len(x)))
        jacobian = np.empty((len(estimate), len(x)))
        for i, axis in enumerate(np.eye(len(x))):
            for _ in range(4):
                up, down = (self._evaluate(x + sign * steps[i] * axis) for sign in (1, -1))
                scores[:, i] = np.where(mass > 0, up[0] - down[0], 0) / (2 * steps[i])
                jacobian[:, i] = (up[1] - down[1]) / (2 * steps[i])
                change = steps[i] * np.abs(scores[:, i]).max()
                if not change > 0 or 5e-5 < change < 1e-2:
                    break
                steps[i] *= 1e-3 / change
        if not np.isfinite(scores).all() or not np.isfinite(total):
            raise InputError(
                f"The density is not finite and smooth on the grid at {self.name(x)}. Keep the "
                "grid inside a range that does not depend on the parameters."
            )
        mean = mass @ scores
        drift = np.abs(mean) / np.maximum(np.sqrt(mass @ scores**2), 1e-300)
        scores -= mean
        level_mass = np.maximum(self.cells.totals(mass), 1e-300)[:, None]
        seen = (self.cells.totals(mass[:, None] * scores) / level_mass)[self.cells.level]
        return Expansion(mass, scores, seen, estimate, jacobian, max(abs(total), drift.max()))

    def check_grid(self, x: Array, expansion: Expansion) -> None:
        """Refuse a grid that does not represent the distribution."""
        if expansion.grid_error > GRID_ERROR:
            raise InputError(
                f"At {self.name(x)} the grid misrepresents the distribution, with a relative "
                f"error of {expansion.grid_error:.2g}; the limit is {GRID_ERROR}. Make it wider "
                "or finer."
            )

    def maximise(self, counts: Array, start: Array) -> Array:
        """Maximise the likelihood of the level sets' counts, by Fisher scoring."""
        cells = self.cells
        seen = counts > 0
        shares = counts / counts.sum()
        first = self.expand(start)
        sd = np.sqrt(np.diag(first.information(first.complete)))
        basis = 1 / np.where(sd > 0, sd, 1)
        by_cell = (shares / np.bincount(cells.level))[cells.level]

        def height(z: Array) -> float:
            log_mass = self._log_mass(*self._split(start + basis * z))
            mass = cells.totals(np.exp(log_mass - logsumexp(log_mass)))
            return shares[seen] @ np.log(np.maximum(mass[seen], 1e-300))

        def derivatives(z: Array, _: Array) -> tuple[Array, Array, Array]:
            here = self.expand(start + basis * z[0])
            scores = here.incomplete * basis
            return (
                np.array([height(z[0])]),
                (by_cell @ scores)[None],
                -here.information(scores)[None],
            )

        origin = np.zeros((1, len(start)))
        z = maximise(
            lambda z, _: np.array([[height(z[0, 0])]]), origin, derivatives, tolerance=1e-10
        )
        _, slope, hessian = derivatives(z[0], origin)
        if counts.sum() * ((slope[0] @ covariance_root(-hessian[0])) ** 2).sum() > 1e-3:
            raise InputError(
                "The likelihood has no maximum inside the parameters' range near the start. Check "
                "that the data identify every parameter, or give initval= in the model."
            )
        return start + basis * z[0][0]
