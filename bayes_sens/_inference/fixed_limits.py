"""A family's priors, with a check that the values which they fix leave a posterior."""

from itertools import compress

import numpy as np

from bayes_sens._core.errors import InputError, listing
from bayes_sens._estimation.family import Family
from bayes_sens._inference import arguments
from bayes_sens._inference.columns import result_columns
from bayes_sens._inference.prior_set import Priors, PriorSet


def read_priors(family: Family, priors: Priors | None) -> PriorSet:
    """Read the priors, and refuse a parameter fixed where an estimand's draws would be infinite."""
    parameters = family.parameters
    prior_set = PriorSet({} if priors is None else priors, parameters, family.variables)
    fixed = prior_set.fixed
    arguments.given_values(parameters, {k: fixed[k] for k in family.informed if k in fixed})
    limits = {name: v for name, v in fixed.items() if parameters[name].stand_in(v) != v}
    if limits and family.diverges_at_limits:
        eta = prior_set.draw(parameters, np.random.default_rng(0), 5)
        eta |= {name: np.full(5, value) for name, value in limits.items()}
        endless = np.isinf(result_columns(family, eta, 0.95, "wald")["estimate"]).any(0)
        if names := list(
            compress(family.estimands, endless & np.isfinite(family.usual.estimate[0]))
        ):
            raise InputError(
                f"With {limits} fixed, {listing(names)} is infinite and has no posterior. "
                "Give a value short of that limit."
            )
    return prior_set
