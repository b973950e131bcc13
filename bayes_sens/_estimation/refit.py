"""The M-estimator of a `Correction`: its solution, its sampling error and its posterior draws.

With score ``psi``, information ``H`` and ``J`` the score's derivative in ``beta``, the error is

    theta - truth = H^-1 (J (beta - truth) + sum(weight * psi)).

The second term is the error of an average over rows. A `Population` turns it into a few standard
normal scores, and holds few enough rows that a draw costs the same at any sample size.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.errors import ConvergenceError
from bayes_sens._core.terms import Point
from bayes_sens._estimation.blocks import Block
from bayes_sens._estimation.contrasts import Contrasts
from bayes_sens._estimation.correction import Correction
from bayes_sens._estimation.estimator import Estimator, total_loglik
from bayes_sens._estimation.evidence import Evidence
from bayes_sens._estimation.population import Population
from bayes_sens._estimation.rows import Rows
from bayes_sens._estimation.scores import EXACT, Root
from bayes_sens._estimation.separation import infinite_signs

ROUGH = 0.1  # A draw's last Newton step may be this long, squared, in standard errors.
# With more rows and typical points, the usual analysis does not wait for the whole population.
MANY_ROWS = 5000
MANY_POINTS = 10


class Refit(Estimator):
    """Gives the corrected coefficients, then ``contrasts`` of the correction's averages."""

    def __init__(
        self, correction: Correction, evidence: Evidence, contrasts: Contrasts | None = None
    ) -> None:
        self.correction = correction
        self.evidence = evidence
        self._contrasts = contrasts
        self._response = correction.fit.sample.response

    @cached_property
    def population(self) -> Population:
        """The rows on which equations are solved."""
        return Population(self.correction, self.evidence, self.correction.typical)

    @cached_property
    def _at_null(self) -> Population:
        return Population(self.correction, self.evidence, xp.take(self.correction.typical, [0]))

    def _population_for(self, eta: Values) -> Population:
        null = all((eta[name] == v[0]).all() for name, v in self.correction.typical.items())
        points = len(next(iter(self.correction.typical.values())))
        slow = len(self.correction.fit.outcome) > MANY_ROWS and points > MANY_POINTS
        return self._at_null if null and slow else self.population

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.evidence, self.population.moments

    @property
    def cost(self) -> int:  # pyright: ignore[reportIncompatibleVariableOverride]
        # Capped, since a product with a large matrix is quick only for a long batch.
        columns = self.population.rows.equations.columns
        return min(columns.shape[1], 1500) + len(columns) ** 2

    def counts(self, values: Values) -> tuple[Tensor, Tensor]:
        """Return the population's people and observed cases in each of its rows, at a draw."""
        people, residuals = self.population.at(values)
        return people, people * self.population.rows.expected(values["beta"]) + residuals

    def __call__(self, values: Values) -> Tensor:
        if self.correction.may_fail:
            return self._solved_anew(values)
        # Weights with noise can be negative, so the noise enters through a last Newton step.
        population = self.population
        rows = population.rows
        shares = population.people[0]
        expected = rows.expected(values["beta"], values)
        root, converged = rows.solve(values, shares, shares * expected, ROUGH)
        theta = xp.where(xp.column(converged), root.theta, np.nan)
        people = population.at(values)[0]
        exposure, events = self.correction.rewrite(values, people, people * expected, rows.data)
        mean, slope = rows.equations.fitted(theta)
        score = xp.dot(events - exposure * mean, rows.equations.columns.T)
        theta = theta + xp.solve(rows.equations.information(slope * shares), score)
        return self._estimands(theta, people)

    def _solved_anew(self, values: Values) -> Tensor:
        people, cases = self.counts(values)
        root, exists = self.population.rows.solve(values, people, cases, ROUGH / 10)
        return xp.where(xp.column(exists), self._estimands(root.theta, people), np.nan)

    def _estimands(self, theta: Tensor, people: Tensor) -> Tensor:
        """Average on the link's scale, so that noise takes no mean out of its support."""
        population = self.population
        response = self._response
        coefficients = xp.dot(theta, population.basis.T)
        if self._contrasts is None:
            return coefficients
        means = []
        for fitted in population.rows.averages(theta):
            usual = fitted @ population.people[0]
            mean = xp.clip(usual / population.size, 1e-14, response.support[1] - 1e-14)
            error = (xp.row_dots(fitted, people) - usual) / population.size
            shift = xp.clip(error / response.variance(mean), -30.0, 30.0)
            means.append(response.mean(response.link(mean) + shift))
        return xp.concatenate([coefficients, self._contrasts(xp.stack(means))], axis=-1)

    def point(self, eta: Values) -> Point:
        population = self._population_for(eta)
        count = len(next(iter(eta.values())))
        if count > 1 and not any(np.ptp(v) for v in eta.values()):
            return Point.joined([self.point(xp.take(eta, slice(1)))] * count)
        parts = [
            self._point(population, xp.take(eta, piece))
            for piece in xp.chunks(count, population.rows.equations.columns.shape[1])
        ]
        estimate, se, centre = (np.concatenate(part) for part in zip(*parts, strict=True))
        loglik = total_loglik([self.evidence.solve({})], count)
        separated = self.correction.fit.separation is not None
        return Point(estimate, se, loglik, centre=centre if separated else None)

    def root(self, eta: Values, columns: Sequence[int]) -> Array:
        return self._linearise(self._population_for(eta), eta)[1][:, columns]

    def _point(self, population: Population, eta: Values) -> tuple[Array, Array, Array]:
        centre, root = self._linearise(population, eta)
        se = np.sqrt(np.vecdot(root, root))
        separation = self.correction.fit.separation
        if separation is None or self.correction.may_fail:
            return centre, se, centre
        found = self._solve(population, separation.limit, eta)[0]
        estimate = self.at_root(found, population.rows, population.people[0])
        # Nothing limits a ratio of two zeros, or a slope among rows that are all separated.
        undefined = np.isnan(estimate)
        coefficients = estimate[:, : len(population.basis)]
        if len(separation.directions) == len(population.basis):
            separated = np.isinf(coefficients).any(1, keepdims=True) & separation.directions.any(1)
            undefined[:, : len(population.basis)] = separated & np.isfinite(coefficients)
        return np.where(undefined, centre, estimate), np.where(undefined, np.inf, se), centre

    def at_root(self, found: Root, rows: Rows, people: Array) -> Array:
        """Return the estimands at a batch of solutions, which may lie on a boundary."""
        estimate = found.theta @ rows.basis.T
        separated = self.correction.fit.separation is not None
        if separated:
            signs = infinite_signs(found.step @ rows.basis.T, self.correction.designs[0])
            estimate[signs != 0] = signs[signs != 0] * np.inf
        if self._contrasts is None:
            return estimate
        means = np.stack([own @ people for own in rows.averages(found.theta)], 1) / people.sum()
        if separated:
            means = np.where(np.abs(means - means.round()) < 1e-8, means.round(), means)
        return np.hstack([estimate, self._contrasts(means)])

    @np.errstate(all="ignore")
    def _solve(self, population: Population, beta: Array, eta: Values) -> tuple[Root, Array, Array]:
        rows = population.rows
        expected = rows.expected(beta, eta)
        cases = population.people[0] * expected + population.residuals[0]
        values = eta | {"beta": self.correction.fit.beta}
        found, exists = rows.solve(values, population.people[0], cases, 100 * EXACT)
        if not self.correction.may_fail and not exists.all():
            at = {name: float(v[np.argmin(exists)]) for name, v in eta.items()}
            raise ConvergenceError(
                f"The regression on the corrected data did not converge at {at}. Give values "
                "nearer to the nulls."
            )
        return found, exists, expected

    @np.errstate(all="ignore")
    def _linearise(self, population: Population, eta: Values) -> tuple[Array, Array]:
        """Return the estimates (batch, estimand), and a root of their covariance."""
        found, exists, expected = self._solve(population, self.correction.fit.beta, eta)
        theta = np.where(exists[:, None], found.theta, population.solutions[0])
        errors = population.errors(theta, expected, eta)
        estimate = theta @ population.basis.T
        root = population.basis @ errors
        if self._contrasts is not None:
            fitted = population.rows.averages(theta)
            totals = np.stack([own @ population.people.T for own in fitted], axis=1)
            means = totals[..., 0] / population.size
            slopes = population.rows.slopes(fitted, population.people[0]).swapaxes(0, 1)
            by_means = (slopes @ errors + totals[..., 1:]) / population.size
            estimate = np.hstack([estimate, self._contrasts(means)])
            root = np.hstack([root, self._contrasts.jacobian(means) @ by_means])
        estimate[~exists] = np.nan
        root[~exists] = np.nan
        return estimate, root
