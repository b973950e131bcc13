"""The table of `Problem.bounds`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bayes_sens._core.arrays import Array
from bayes_sens._estimation.family import Family
from bayes_sens._inference import arguments
from bayes_sens._inference.bounds import region_over
from bayes_sens._results.table import Row, Table, method_table
from bayes_sens._theory.widening import k_star


def bounds_table(
    family: Family, ranges: Mapping, level: float, interval: str, worst: Array | None = None
) -> Table:
    """Tabulate the usual analysis and the bounds. ``worst`` replaces the family's worst case."""
    arguments.check_interval(level, interval)
    spans, notes = arguments.spans(family.parameters, ranges)
    region = region_over(family, spans, level, interval)
    usual = family.ignorable()
    estimate = usual.usual.estimate[0]
    limits = np.array(usual.limits(usual.usual, level, interval))[:, 0]
    supports = np.transpose([e.support for e in family.estimands.values()])

    def widened(factor: Any) -> Row:
        # An infinite estimate has no variance to widen.
        with np.errstate(invalid="ignore"):
            wide = estimate + factor * (limits - estimate)
        wide = wide if interval == "wald" else np.clip(wide, *supports)
        return Row(wide, estimate, np.isfinite(estimate))

    rows = {"ignorable": Row(limits, estimate)}
    worst = family.remembered(family.worst_case) if worst is None else worst
    if worst is not None:
        rows["worst_case"] = Row(worst, shown=np.isfinite(worst).any(0))
    rows["ignorance"] = Row(region.ignorance)
    rows["uncertainty"] = Row(region.uncertainty)
    rows["uncertainty_pointwise"] = Row(region.pointwise)
    if (covariances := usual.remembered(usual.local_covariances)) is not None:
        complete, observed = (np.diag(covariance) for covariance in covariances)
        efficiency = np.divide(complete, observed, np.ones(len(complete)), where=observed > 0)
        rows["working_model"] = widened(k_star(np.clip(efficiency, 1e-12, 1), level))
    rows["double_variance"] = widened(np.sqrt(2))
    table = method_table(list(family.estimands), rows)
    return table.annotated(family.estimands, [*notes, *region.notes, *family.outline.remarks])
