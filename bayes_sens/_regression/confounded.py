"""What the data say about a treatment's coefficient, and about the scale of its possible bias."""

from dataclasses import dataclass

import numpy as np

from bayes_sens._engine.arrays import Array, Tensor, Values
from bayes_sens._engine.averages.clusters import cluster_totals
from bayes_sens._engine.blocks import Block, NormalEstimates, weak_variable
from bayes_sens._errors import InputError
from bayes_sens._regression.linear import LinearSummary, ResidualSpread
from bayes_sens._regression.usual import LOGISTIC_SD, UsualRegression

MOST_KEPT_COEFFICIENTS = 30  # With more, a linear model's covariates are integrated out.


@dataclass(frozen=True)
class Evidence:
    """The likelihood of the treatment's coefficient and of the two residual spreads."""

    blocks: tuple[Block, ...]
    place: int
    """The treatment's place in the variable ``beta``."""
    dof: float
    """The regression's residual degrees of freedom."""
    interval_dof: float

    def coefficient(self, values: Values) -> Tensor:
        """Return the treatment's coefficient in the usual regression."""
        return values["beta"][..., self.place]

    def log_spread(self, values: Values) -> Tensor:
        """Return the log of the outcome's residual standard deviation over the treatment's."""
        if "log_spread" in values:
            return values["log_spread"]
        return values.get("log_sigma", np.log(LOGISTIC_SD)) - values["log_treatment_sd"]


def summary_evidence(estimate: float, se: float, dof: float) -> Evidence:
    """Rebuild a linear regression from its published numbers, in units of the treatment's SD."""
    root = np.sqrt(dof)
    outcome = LinearSummary(["treatment"], np.array([estimate]), np.array([[root]]), se * root, dof)
    return Evidence((outcome, ResidualSpread("log_treatment_sd", 1.0, dof)), 0, dof, dof)


def row_evidence(usual: UsualRegression, column: int) -> Evidence:
    """Fit the outcome, and the treatment on the covariates."""
    outcome, partial, dof = usual.block, usual.partial(column), usual.dof
    treatment_sd = np.sqrt(partial.squares / dof)
    if not usual.binary and usual.clusters is None:
        spread = ResidualSpread("log_treatment_sd", treatment_sd, dof)
        if len(usual.names) > MOST_KEPT_COEFFICIENTS:
            return Evidence((outcome.marginal(column), spread), 0, dof, dof)
        return Evidence((outcome, spread), column, dof, dof)

    unexplained = usual.matrix[:, column] - usual.matrix @ partial.slopes
    shares = unexplained**2 / partial.squares

    def influence(rows: slice) -> Array:
        own = (1 / usual.count - shares[rows, None]) / 2
        return own if usual.binary else own + outcome.influence(rows)[:, -1:]

    spread_se = np.linalg.norm(usual.unit_errors(influence, 1))
    log_spread = np.log(usual.residual_squares / partial.squares) / 2
    variable = weak_variable("log_spread", log_spread, 1.0, 1.0)
    spread = NormalEstimates(
        (variable,), {}, np.array([log_spread]), np.array([[spread_se + 1e-9]])
    )
    if usual.clusters is None:
        return Evidence((outcome, spread), column, dof, np.inf)

    leverage, own = outcome.leverage(usual.clusters), np.eye(1, len(usual.names), column)
    size = sum(variable.size for variable in outcome.variables)
    totals = cluster_totals(outcome.influence, usual.weights, usual.clusters, size)
    factor = np.sqrt(len(totals) / (len(totals) - 1))
    plain_se = factor * np.linalg.norm(totals[:, column])
    if len(totals) < 3 or plain_se < 1e-6 * np.linalg.norm(outcome.solve({}).root[0, column]):
        raise InputError(
            f"The {len(totals)} clusters cannot determine a standard error for "
            f"{usual.names[column]!r}. It must vary in or between at least three."
        )
    se = factor * np.linalg.norm(leverage.restored(totals)[:, column])
    cluster_dof = float(leverage.dof(own)[0])
    centre, label = usual.beta[[column]], {"beta_term": [usual.names[column]]}
    variable = weak_variable("beta", centre, se, usual.count, "beta_term")
    coefficient = NormalEstimates((variable,), label, centre, np.array([[se]]), cluster_dof)
    return Evidence((coefficient, spread), 0, dof, cluster_dof)
