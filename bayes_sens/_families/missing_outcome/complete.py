"""The pattern-mixture model, with the missing outcomes in it.

    outcome[i]          ~ F(g^-1(z[i] beta), sigma)
    missing_outcome[i]  ~ F(g^-1(z[i] beta + delta[arm[i]]), sigma)
    population_weight   ~ the Bayesian bootstrap, for the covariates and for who is missing

``coef`` is the user's regression of everyone's expected outcome, in that population. A
predictor in z that has gaps is itself a normal regression on those with fewer.
"""

from typing import TYPE_CHECKING

import numpy as np
import pymc as pm

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._core.terms import stored_name
from bayes_sens._estimation import complete_data as cd
from bayes_sens._estimation.responses import Gaussian, Response
from bayes_sens._families.missing_outcome.gaps import Gaps

if TYPE_CHECKING:
    from bayes_sens._families.missing_outcome.model import PatternMixture

NEWTON_STEPS = 5


def declare(model: PatternMixture, values: Values) -> Values:
    """Add the outcomes, observed and missing, and return the estimands."""
    data = model.data
    sample = data.completion
    response = sample.response
    rows = cd.people(sample.sampling)
    offset = sample.offset[rows]
    if data.gaps is None:
        covariates = cd.design("covariates", sample.matrix[rows], "beta_term", sample.names)
    else:
        covariates = _with_gaps(data.gaps, sample.names, rows, data.arm[rows])
    index = covariates @ values["beta"] + offset
    shift = xp.stack([values[name] for name in data.deltas]) @ (1.0 * data.flags[:, rows])
    sigma = xp.exp(values.get("log_sigma", 0.0))
    seen = np.flatnonzero(sample.seen[rows])
    respondents = cd.dimension("respondent", seen)
    cd.observe("outcome", response, index[seen], sigma, sample.y[rows][seen], respondents)
    if len(missing := np.flatnonzero(~sample.seen[rows])):
        others = cd.dimension("nonrespondent", missing)
        cd.unobserved("missing_outcome", response, (index + shift)[missing], sigma, others)

    expected = pm.Deterministic("expected_outcome", response.mean(index + shift), dims="person")
    shares = cd.population()
    designs = data.designs(rows)
    coef = _regress(response, designs[0], offset, expected, shares)
    cd.dimension("term", data.analysis.names)
    coef = pm.Deterministic("coef", coef, dims="term")
    means = model.contrasts(xp.stack([shares @ response.mean(x @ coef + offset) for x in designs]))
    names = list(model.estimands)[len(data.analysis.names) :]
    return {"coef": coef} | {name: means[i] for i, name in enumerate(names)}


def _with_gaps(gaps: Gaps, names: list[str], rows: Array, arm: Array) -> Tensor:
    """Add a normal regression for each predictor with gaps, and return the completed design."""
    matrix = gaps.matrix[rows]
    done = gaps.stages[0].earlier.tolist()
    design = cd.design("covariates", matrix[:, done], "covariate", [names[j] for j in done])
    for stage in gaps.stages:
        seen = np.flatnonzero(~stage.gaps[rows])
        missing = np.flatnonzero(stage.gaps[rows])
        first = len(done)
        for j in stage.columns:
            name = stored_name(names[j])
            y = matrix[seen, j]
            slopes = _by_arm(matrix[seen][:, done[first:]], y, arm[seen], arm.max() + 1)
            if slopes is not None:
                column = (design[:, first:] * slopes[arm]).sum(1)
            else:
                basis = np.linalg.inv(np.linalg.qr(x := matrix[seen][:, done], mode="r"))
                centre = basis @ (y @ x @ basis)
                typical = max(np.std(y - x @ centre), 1e-3 * np.std(y))
                terms = cd.dimension(f"{name}_term", [names[k] for k in done])
                mean = design @ cd.coefficients(
                    f"{name}_coef", terms, centre, typical * basis, len(y)
                )
                sd = cd.scale(f"{name}_sd", typical)
                dims = cd.dimension(f"with_{name}", seen)
                known = pm.Normal(f"observed_{name}", mean[seen], sd, observed=y, dims=dims)
                dims = cd.dimension(f"without_{name}", missing)
                # Standardised, so that NUTS meets no funnel where most of a visit is missing.
                gap = mean[missing] + sd * pm.Normal(f"{name}_error", dims=dims)
                gap = pm.Deterministic(f"missing_{name}", gap, dims=dims)
                column = xp.concatenate([known, gap])[np.argsort(np.append(seen, missing))]
            design = xp.concatenate([design, xp.column(column)], axis=1)
            done.append(j)
    return design[:, np.argsort(done)]


def _by_arm(x: Array, y: Array, arm: Array, arms: int) -> Array | None:
    """Return slopes (arm, column) that give ``y`` exactly, as they do an interaction with arm."""
    slopes = np.array([np.linalg.lstsq(x[arm == k], y[arm == k])[0] for k in range(arms)])
    return slopes if np.abs((x * slopes[arm]).sum(1) - y).max() < 1e-9 * np.abs(y).max() else None


def _regress(response: Response, x: Array, offset: Array, y: Tensor, shares: Tensor) -> Tensor:
    """Fit a weighted regression by iterated least squares, starting as R's ``glm`` does."""
    basis = np.linalg.inv(np.linalg.qr(x, mode="r"))
    columns = x @ basis
    linear = isinstance(response, Gaussian)
    index = y if linear else response.link(0.9 * y + 0.1 * shares @ y)
    theta = None
    for _ in range(1 if linear else NEWTON_STEPS):
        mean, slope = (y, 1.0) if linear else response.curve(index)
        information = (columns.T * (shares * slope)) @ columns
        theta = xp.solve(information, (shares * (slope * (index - offset) + y - mean)) @ columns)
        index = columns @ theta + offset
    return basis @ theta
