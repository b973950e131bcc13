"""The information that censoring takes from each estimand."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from bayes_sens._core.arrays import Array
from bayes_sens._estimation.estimator import STEP, stepped

if TYPE_CHECKING:
    from bayes_sens._families.censoring.model import Dropout


def complete_and_observed(problem: Dropout) -> tuple[Array, Array]:
    """Return the estimates' covariance with complete data, and as observed.

    With complete data, ``survival`` and ``rmst`` would be plain averages. They lose the variance
    of the unseen outcomes, and that of the hazard model which stands in for them.
    """
    nulls, hazard = problem.nulls(1), problem._hazard
    solutions = [block.solve(nulls) for block in problem.blocks]
    root = problem.root(nulls, range(len(problem.estimands)))[0]
    values = stepped(problem.blocks, solutions) | {name: v[:, None] for name, v in nulls.items()}
    own_rows, size = problem.stack(problem.quantities(values, noisy=False))[0], len(hazard.root)
    model = (own_rows[1 : 1 + size] - own_rows[1 + root.shape[1] :][:size]).T / (2 * STEP)
    sampling = ((root[:, :size] - model) ** 2).sum(1) + (root[:, size:] ** 2).sum(1)
    unseen = np.zeros(len(root))
    for arm, count in enumerate(problem._sizes):
        errors = np.zeros((len(problem._sizes), len(problem._measures)))
        errors[arm, :2] = np.sqrt(problem._completion.unseen_variance(arm) / count)
        with np.errstate(divide="ignore"):
            unseen += (
                problem.stack(problem._named(list(errors), problem._sizes / problem.rows)) ** 2
            )
    complete, total = sampling + unseen, sampling + 2 * unseen + (model**2).sum(1)
    if rates := [i for i, name in enumerate(problem.estimands) if name.startswith("rate")]:
        # The rate rests on the model alone, in which every complete row would be one event.
        design = np.column_stack([np.ones(len(hazard.covariates)), hazard.covariates]) @ hazard.root
        gradient = model[rates].T
        known = (gradient * np.linalg.solve(design.T @ design, gradient)).sum(0)
        complete[rates] = sampling[rates] + known
        total[rates] = sampling[rates] + (gradient**2).sum(0)
    efficiency = np.divide(complete, total, np.ones(len(root)), where=total > 0).clip(0, 1)
    shrunk = np.sqrt(efficiency)[:, None] * root
    return shrunk @ shrunk.T, root @ root.T
