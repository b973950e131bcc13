"""Which variables of a PyMC model are missing data, and the ways that can be wrong unnoticed."""

from collections.abc import Sequence

import numpy as np
import pymc as pm
from pymc.distributions.distribution import support_point
from pytensor.graph.traversal import ancestors

from bayes_sens._core.arrays import Values
from bayes_sens._core.errors import InputError, listing
from bayes_sens._inference.graphs import Densities, interpret, is_continuous
from bayes_sens._priors.pymc_internals import hides_latents

CENTRE = (
    'Make the missing value itself the free variable, as in t = pm.Normal("t", mu, sigma) in '
    "place of mu + sigma * e, and fit again."
)
AUGMENT = (
    "Give each missing value a latent variable and fit again: NaN in observed= for a missing "
    "value; for a censored time, pm.Truncated beside a potential for its survival."
)


def imputed(model: pm.Model) -> list[str]:
    """Name the free variables that PyMC made for NaN in observed data."""
    twins = {f"{rv.name.removesuffix('_observed')}_unobserved" for rv in model.observed_RVs}
    return [rv.name for rv in model.free_RVs if rv.name in twins]


def find_latents(model: pm.Model, missing: str | Sequence[str] | None) -> list[str]:
    """Name the free variables that hold missing data."""
    automatic = imputed(model)
    free = [rv.name for rv in model.free_RVs]
    names = automatic if missing is None else [missing] if isinstance(missing, str) else missing
    names = [f"{name}_unobserved" if f"{name}_unobserved" in automatic else name for name in names]
    if not names:
        raise InputError(
            "PyMC imputed nothing in this model. If the missing data are among its free variables "
            f"({listing(free)}), name them in missing=. If the likelihood has them integrated out "
            f"or left out, it shows no loss of information. {AUGMENT}"
        )
    for name in names:
        if name not in free:
            derived = name in [variable.name for variable in model.deterministics]
            raise InputError(
                f"missing names {name!r}, which is not among the free variables, {listing(free)}."
                + (f" If it is non-centred, λ would be wrong. {CENTRE}" if derived else "")
            )
    return list(dict.fromkeys(names))


def check_latents(
    densities: Densities, latents: list[str], wanted: list[str], draws: Values
) -> None:
    """Refuse a model whose latent variables do not seem to be all, and only, the missing data."""
    model = densities.model
    for rv in model.observed_RVs:
        # NaN in the data, or named dimensions, wrap the distribution in other operators.
        others = set(model.basic_RVs) - {rv}
        own = ancestors([rv], blockers=others)
        if any(x.owner and hides_latents(x.owner.op) for x in set(own) - others):
            raise _doubt(
                f"The likelihood of {rv.name!r} has censored values or mixture labels integrated "
                f"out, and λ would not count what they hide. {AUGMENT}"
            )
    for name in (name for name in latents if name not in imputed(model)):
        if _is_shared(densities, name, draws):
            raise _doubt(
                f"One element of {name!r} enters several observations, as a random effect does. "
                "Counted as missing data it would make λ too small. Leave it out of missing=, "
                "and it is treated as a parameter."
            )
        if _is_non_centred(densities, name, draws):
            raise _doubt(
                f"The distribution of {name!r} does not move with the parameters, as if it were "
                f"the noise in a non-centred variable, for which λ would be wrong. {CENTRE}"
            )
    linked = _linked(densities, latents)
    for name, expression in zip(
        wanted, densities.of_values([model[v] for v in wanted]), strict=True
    ):
        if not densities.inputs(expression) & linked:
            raise _doubt(
                f"Nothing in the model links {name!r} to {listing(latents)}, so its λ would be 1 "
                f"by construction. If its data are complete, leave it out of var_names. {AUGMENT}"
            )


def _doubt(reason: str) -> InputError:
    return InputError(
        f"{reason} If the latent values are exactly the data you lack, pass as_written=True."
    )


def _is_shared(densities: Densities, name: str, draws: Values) -> bool:
    """Change single elements of a latent variable, and count the observations that notice."""
    others = [t for k, t in densities.terms.items() if k != name and name in densities.inputs(t)]
    if not others:
        return False
    terms = interpret(densities.values.values(), others)
    point = {key: draws[key][0] for key in densities.values}
    before = terms(*point.values())
    first = draws[name][0]
    last = draws[name][-1]
    movable = np.flatnonzero(first != last)
    for i in movable[:: len(movable) // 4 + 1]:
        changed = np.array(first)
        changed.flat[i] = np.ravel(last)[i]
        after = terms(*(point | {name: changed}).values())
        if any(np.count_nonzero(a != b) > 1 for a, b in zip(after, before, strict=True)):
            return True
    return False


def _is_non_centred(densities: Densities, name: str, draws: Values) -> bool:
    """Say whether a latent variable has a fixed centre, and is either fixed or built upon."""
    model = densities.model
    if not is_continuous(model[name]):
        return False
    if densities.inputs(densities.terms[name]) == {name}:
        return True
    uses = [t for k, t in densities.terms.items() if k != name]
    uses += densities.of_values(model.deterministics)
    if not any(densities.inputs(use) > {name} for use in uses):
        return False
    centre = interpret(densities.values.values(), densities.of_values([support_point(model[name])]))
    return np.array_equal(*(centre(*(draws[k][i] for k in densities.values)) for i in (0, -1)))


def _linked(densities: Densities, latents: list[str]) -> set[str]:
    """Name the free variables that a chain of terms joins to the missing data."""
    groups = [densities.inputs(term) for term in densities.terms.values()]
    linked = set(latents)
    while reached := [group for group in groups if group & linked and group - linked]:
        linked = linked.union(*reached)
    return linked
