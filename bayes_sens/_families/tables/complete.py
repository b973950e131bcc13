"""The table of everyone's full answers by what they withheld, of which only sums are seen.

    observed_count ~ Multinomial(n, the sums of full_table over the answers withheld)

`BRDTable` and the own-answer model give ``full_table`` directly. `IncompleteTable` starts from the
general selection model under missing at random, in which people with answers x are seen as the
observed cell o with a chance g(o) that depends on o alone:

    mar_probability          p ~ Dirichlet
    nonresponse_probability  g(o) ~ Beta for an incomplete o; the rest answer everything
    full_table(o, x)         = g(o) p(x) exp(delta x) / E_p[exp(delta x) | o].
"""

from typing import TYPE_CHECKING

import numpy as np
import pymc as pm

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Tensor, Values
from bayes_sens._core.errors import InputError
from bayes_sens._estimation.complete_data import dimension
from bayes_sens._families.tables.cells import DefaultDirichlet
from bayes_sens._families.tables.estimands import prior_counts
from bayes_sens._inference.model import require

if TYPE_CHECKING:
    from bayes_sens._families.tables.base import TableModel


def declare_tilted(model: TableModel, tilt: Tensor) -> Values:
    """Add a table that is missing at random, and tilt the answers that were withheld."""
    table = model.table
    if not table.has_complete_cases:
        raise InputError(
            "Nobody gave every answer, so no model of nonresponse can be written around those who "
            "did. Use model(), which starts from the observed cells."
        )
    weak = DefaultDirichlet(table, prior_counts(model.summaries.values())).concentration
    cells = dimension("cell", model.coords["cell"])
    at_random = pm.Dirichlet("mar_probability", 2 * weak[: table.size], dims=cells)
    joint = at_random[None]
    if len(table.patterns) > 1:
        incomplete = dimension("incomplete_cell", table.labels(table.answers[table.size :]))
        # The prior's mean leaves everyone some chance of answering in full.
        shape = weak[table.size :]
        chance = pm.Beta(
            "nonresponse_probability", shape, shape * len(table.patterns), dims=incomplete
        )
        seen_as = table.seen_as[1:]
        chances = chance[seen_as - table.size]
        answered = 1 - chances.sum(0)
        require("possible_chances", (answered > 0).all())
        weights = at_random * xp.exp(tilt - tilt.max())
        means = xp.sparse_dot(table.gather, weights) / xp.sparse_dot(table.gather, at_random)
        parts = [(at_random * xp.maximum(answered, 0))[None], chances * weights / means[seen_as]]
        joint = xp.concatenate(parts, axis=0)
        joint = joint / joint.sum()  # It changes only prior draws, which ignore `require`.
    return declare_observed(model, joint)


def declare_observed(model: TableModel, joint: Tensor) -> Values:
    """Add the full table (pattern, cell) and the counts that are seen; return the estimands."""
    table = model.table
    dims = (dimension("withheld", table.pattern_labels), dimension("cell", model.coords["cell"]))
    joint = pm.Deterministic("full_table", joint, dims=dims)
    seen = xp.sparse_dot(table.collapse, joint.ravel())
    cells = dimension("observed_cell", table.labels(table.answers))
    counts = table.counts.astype(np.int64)
    observed = pm.Multinomial("observed_count", counts.sum(), seen, observed=counts, dims=cells)
    pm.Deterministic("expected_full_count", joint * (observed / seen)[table.seen_as], dims=dims)
    complete: Tensor = pm.Deterministic(
        "complete_table",
        joint.sum(0).reshape(table.shape),
        dims=[dimension(name, model.coords[name]) for name in model.dims["complete_table"]],
    )
    flat = complete.ravel()
    return {name: summary(flat) for name, summary in model.summaries.items()}
