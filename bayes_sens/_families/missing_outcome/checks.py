"""Checks against the data of what the formula assumes about the missing outcomes."""

import numpy as np

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import listing
from bayes_sens._estimation.regression import Regression
from bayes_sens._families.missing_outcome.dropouts import Dropouts

LEVEL = 0.01
MOST_COVARIATES = 50  # With more, as with a term for each site, only continuous ones are checked.


def model_remarks(data: Dropouts, fit: Regression) -> list[str]:
    """Say when a comparison of arms needs ``completion=``, or a coefficient is infinite."""
    remarks = []
    if fit.separation is not None:
        remarks.append(
            "In some groups every observed outcome is the same, so some log ratios are infinite, "
            "and an estimate with an infinite standard error is arbitrary. Other standard errors "
            "and the posterior add half an event and half a non-event to each such group."
        )
    if not data.levels or data.analysis.seen.all():
        return remarks
    sample = data.analysis
    own = set(data.changing)
    columns = [j for j, name in enumerate(sample.names) if j not in own and name != "Intercept"]
    first = sample.matrix[:1000]
    measured = [j for j in columns if len(np.unique(first[:, j])) > 2]
    by = data.by
    checked = columns if len(columns) <= MOST_COVARIATES else measured
    if checked and (p_value := fit.score_test(_extrapolation(data, fit, checked))) < LEVEL:
        remarks.append(
            f"The covariates' slopes differ by {by} (p = {p_value:.1g}), in a way that biases the "
            "outcomes predicted for the missing. Give each arm its own slopes in the prediction, "
            f'as in completion="~ {by} * {_source(data, checked[0])}".'
        )
    if imbalanced := _imbalanced(data, fit, measured):
        remarks.append(
            f"{listing(imbalanced)} differs by {by}, and adjusting for it moves the comparison by "
            "over a standard error. If it was measured after the arms were assigned, as an earlier "
            "visit is, it holds part of the effect: move it from the formula to completion=."
        )
    return remarks


def _source(data: Dropouts, column: int) -> str:
    return next(name for name, used in data.analysis.uses.items() if column in used)


def _extrapolation(data: Dropouts, fit: Regression, columns: list[int]) -> Array:
    """Return the one further term (1, row) whose slope is the bias in comparing the arms.

    Within an arm, it weights the observed residuals so that they stand for the missing rows.
    """
    sample = data.analysis
    weights = sample.sampling.weights
    added = np.zeros((len(data.levels), len(weights)))
    for arm, term in enumerate(added):
        members = np.flatnonzero(data.arm == arm)
        x = sample.matrix[members][:, columns]
        observed = fit.weights[members] * fit.variances[members]
        if observed.any():
            x = x - observed @ x / observed.sum()
            missing = weights[members] * ~sample.seen[members]
            scale = np.sqrt(observed @ x**2)
            x /= np.where(scale > 1e-9 * np.abs(x).max(0), scale, np.inf)
            slopes = np.linalg.lstsq(x.T * observed @ x, missing @ x, rcond=1e-9)[0]
            term[members] = x @ slopes / weights[members].sum()
    return added[1:] - added[0]


def _imbalanced(data: Dropouts, fit: Regression, columns: list[int]) -> list[str]:
    """Name covariates that differ between arms by more than chance, and by enough to matter."""
    sample = data.analysis
    names = [sample.names[j] for j in columns if sample.names[j] in data.completion.names]
    places = [data.completion.names.index(name) for name in names]
    if not places:
        return []
    members = (data.arm == np.arange(len(data.levels))[:, None]) * sample.sampling.weights
    people = members.sum(1, keepdims=True)
    x = data.completion.matrix[:, places] - data.completion.centre[places]
    means = members @ x / people
    variances = (members @ x**2 / people - means**2) / people
    gaps = np.abs(means[1:] - means[0])
    information = np.bincount(data.arm, fit.weights * fit.variances)[:, None] + 1e-9
    se = fit.sigma * np.sqrt(1 / information[1:] + 1 / information[0])
    found = (gaps**2 > 4 * (variances[1:] + variances[0])) & (gaps * np.abs(fit.beta[places]) > se)
    return [name for name, flagged in zip(names, found.any(0), strict=True) if flagged]
