"""Bounds that let each missing binary outcome have any chance from zero to one.

The completed regression depends on the outcomes only through the totals ``sum(weight * x * y)``.
An estimand's gradient in those says which missing outcomes should be one and which zero, and
moving towards that filling until nothing is gained is the method of Frank and Wolfe (1956).
"""

import numpy as np

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array
from bayes_sens._estimation.contrasts import Contrasts
from bayes_sens._estimation.refit import Refit
from bayes_sens._estimation.rows import Rows

FEW_ROWS = 1000  # Among so few, one row can hold a search at a local extreme.
SETTLED = 1e-4  # A gain that is not worth another step, in standard errors.


def binary_worst_case(refit: Refit, contrasts: Contrasts) -> Array:
    """Return the least and the greatest value of each estimand."""
    population = refit.population
    rows = population.rows
    people = population.people[0]
    sample = refit.correction.fit.sample
    weighted = population.basis.T @ refit.correction.designs[0].T * sample.sampling.weights
    observed = weighted @ np.nan_to_num(sample.y)
    missing = weighted[:, ~sample.seen]

    def watched(theta: Array, picks: Array) -> tuple[Array, Array]:
        """Return a signed estimand at each solution, and its gradient."""
        fitted = rows.averages(theta)
        means = np.stack([own @ people for own in fitted], axis=1) / population.size
        means = means.clip(1e-14, 1 - 1e-14)
        on_coefficients = picks[:, : theta.shape[1]] @ population.basis
        of_means = picks[:, theta.shape[1] :]
        on_means = np.einsum("be,bem->mb", of_means, contrasts.jacobian(means)) / population.size
        gradient = on_coefficients + np.einsum("mb,mbi->bi", on_means, rows.slopes(fitted, people))
        return np.vecdot(on_coefficients, theta) + np.vecdot(of_means, contrasts(means)), gradient

    starts = population.solutions if len(sample.y) <= FEW_ROWS else population.solutions[:1]
    estimates = np.hstack([starts @ population.basis.T, contrasts(_means(rows, starts, people))])
    count = estimates.shape[1]
    picks = np.vstack([-np.eye(count), np.eye(count)])
    theta = starts[(picks @ estimates.T).argmax(1)]
    if len(starts) > 1:
        theta = np.vstack([theta, np.tile(starts[0], (2 * count, 1))])
        picks = np.vstack([picks, picks])
    totals, information = rows.equations.totals(theta, people)
    _, gradient = watched(theta, picks)
    # The start may be a centre that no filling gives, so the first move is always taken.
    values = np.full(len(theta), -np.inf)
    lengths = np.ones(len(theta))
    active = np.arange(len(theta))
    for _ in range(60):
        directions = xp.solve(information[active], gradient[active])
        corners = np.tile(observed, (len(active), 1))
        for piece in xp.chunks(missing.shape[1], len(active)):
            corners += (directions @ missing[:, piece] > 0) @ missing[:, piece].T
        moves = lengths[active, None] * (corners - totals[active])
        promise = np.vecdot(directions, moves) / (np.linalg.norm(gradient[active], axis=1) + 1e-300)
        worthwhile = (promise > SETTLED) | np.isinf(values[active])
        if not worthwhile.any():
            break
        active = active[worthwhile]
        trial = totals[active] + moves[worthwhile]
        found = rows.equations.solve(theta[active], people, trial, 1e-6)
        reached, slopes = watched(found.theta, picks[active])
        gains = found.converged & (reached > values[active])
        moved = active[gains]
        theta[moved] = found.theta[gains]
        totals[moved] = trial[gains]
        values[moved] = reached[gains]
        gradient[moved] = slopes[gains]
        information[moved] = rows.equations.totals(theta[moved], people)[1]
        lengths[active[~gains]] /= 3

    best = values.reshape(-1, 2 * count).argmax(0) * 2 * count + np.arange(2 * count)
    everyone = Rows(refit.correction, population.basis, slice(None))
    ends = np.empty(2 * count)
    for piece in xp.chunks(len(best), len(sample.y), 4e6):
        chosen = best[piece]
        found = everyone.equations.solve(
            theta[chosen], sample.sampling.weights, totals[chosen], 1e-8
        )
        results = refit.at_root(found, everyone, sample.sampling.weights)
        ends[piece] = results[np.arange(len(chosen)), chosen % count]
    return ends.reshape(2, count)


def _means(rows: Rows, theta: Array, people: Array) -> Array:
    return np.stack([own @ people for own in rows.averages(theta)], axis=1) / people.sum()
