"""The first-order model, with the estimate that complete data would have given.

With C and V the covariances of the estimates from complete and from incomplete data,

    complete_estimate  ~ Normal(truth, C)
    estimate           ~ Normal(complete_estimate + epsilon slope, V - C).

Either may be singular, so the model states ``estimate`` first and ``complete_estimate`` given it.
"""

import numpy as np
import pymc as pm

from bayes_sens._core.arrays import Tensor
from bayes_sens._estimation.complete_data import dimension
from bayes_sens._families.local.geometry import Geometry, independent_rows
from bayes_sens._numerics.newton import matrix_root


def declare(geometry: Geometry, usual: Tensor, truth: Tensor) -> None:
    """Add both estimates, given what each of them estimates."""
    kept, root = independent_rows(geometry.observed)
    if kept:
        dims = dimension("estimated", [geometry.names[i] for i in kept])
        observed = geometry.estimate[kept]
        estimate = pm.MvNormal(
            "estimate", usual[kept], chol=root[kept], observed=observed, dims=dims
        )
        shared = np.linalg.solve(root[kept], geometry.complete[kept])
        truth = truth + (estimate - usual[kept]) @ np.linalg.solve(root[kept].T, shared)
        if (rest := matrix_root(geometry.complete - shared.T @ shared)).size:
            axes = dimension("lost_direction", range(rest.shape[1]))
            truth = truth + rest @ pm.Normal("lost_information", dims=axes)
    pm.Deterministic("complete_estimate", truth, dims=dimension("estimand", geometry.names))
