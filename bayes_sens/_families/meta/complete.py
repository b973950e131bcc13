"""The random-effects model, with each study's own effect and its chance of being published.

    true_effect[i]   ~ Normal(pooled, tau)
    study_effect[i]  ~ Normal(true_effect[i], sd[i])
    published[i]     ~ Bernoulli(w(study_effect[i]))

Only published studies are seen, so each term is divided by the chance that such a study would be.
Under Copas's model w = Phi((a[i] + rho e[i]) / sqrt(1 - rho^2)), where e is the study's
standardised error, and ``sd`` is the standard error before selection.
"""

import numpy as np
import pymc as pm

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Tensor, Values
from bayes_sens._estimation.complete_data import dimension
from bayes_sens._families.meta.copas import CopasLikelihood
from bayes_sens._families.meta.likelihood import RandomEffects
from bayes_sens._families.meta.weights import WeightedLikelihood, expected_weight


def declare(likelihood: RandomEffects, values: Values) -> Values:
    """Add the studies and their publication. Return the number that were not published."""
    studies = likelihood.studies
    dims = dimension("study", range(len(studies)))
    deviation = pm.Normal("study_deviation", dims=dims)
    true = pm.Deterministic("true_effect", values["pooled"] + values["tau"] * deviation, dims=dims)
    if isinstance(likelihood, CopasLikelihood):
        propensity = likelihood._propensity(values, studies.se)
        rho = values["rho_selection"]
        sd = studies.se / xp.sqrt(1 - propensity.shrinkage * rho**2)
        effect = pm.Normal("study_effect", true, sd, observed=studies.effect, dims=dims)
        error = likelihood.sign * (effect - true) / sd
        index = (propensity.probit + rho * error) / xp.sqrt(1 - rho**2)
        given_result = {"logit_p": xp.log_ndtr(index) - xp.log_ndtr(-index)}
        overall = xp.ndtr(propensity.probit)
    else:
        effect = pm.Normal("study_effect", true, studies.se, observed=studies.effect, dims=dims)
        if not isinstance(likelihood, WeightedLikelihood):
            return {}
        given_result = {"p": xp.exp(likelihood._log_weight(effect, studies.se, values))}
        overall = expected_weight(likelihood._distances(values), likelihood._cell_weights(values))
    pm.Bernoulli("published", **given_result, observed=np.ones(len(studies), int), dims=dims)
    chance: Tensor = pm.Deterministic("publication_chance", overall, dims=dims)
    pm.Potential("only_published_are_seen", -xp.log(chance), dims=dims)
    return {"unpublished": (1 / chance - 1).sum()}
