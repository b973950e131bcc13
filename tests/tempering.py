"""A second sampler, which tempers from the prior and so needs neither modes nor curvature."""

import numpy as np
from scipy import optimize, special

from bayes_sens._inference.target import Target

PARTICLES, MOVES = 500, 12


def tempered_block(block, priors, rng):
    """Sequential Monte Carlo, moving the particles by differential evolution."""
    if (exact := block.draw_exact(rng, PARTICLES, stated(block, priors))) is not None:
        return exact
    target = Target(block, priors, rng)
    start = target._flatten(priors.draw(target._free_names, rng, PARTICLES))
    x = target.supports.unconstrain(start, np.full(target.size, 1e-12))

    def densities(x):
        with np.errstate(all="ignore"):
            both = np.array([target.log_prior(x), target.log_likelihood(x)])
        return np.where(np.isfinite(both), both, -1e300)

    def surplus(log_step):
        return 1 / (special.softmax(np.exp(log_step) * now[1]) ** 2).sum() - 0.6 * PARTICLES

    now, heat = densities(x), 0.0
    while heat < 1:
        step = 1 - heat
        if surplus(np.log(step)) < 0:
            step = np.exp(optimize.brentq(surplus, -750, np.log(step), xtol=0.01))
        heat += step
        chosen = rng.choice(PARTICLES, PARTICLES, p=special.softmax(step * now[1]))
        x, now = x[chosen], now[:, chosen]
        for _ in range(MOVES * (4 if heat >= 1 else 1)):
            sizes = rng.choice([0.1, 0.3, 0.5, 1.0], (PARTICLES, 1))
            trial = x + sizes * (rng.permutation(x) - rng.permutation(x))
            new = densities(trial)
            moved = [1, heat] @ (new - now) > -rng.exponential(size=PARTICLES)
            x[moved], now[:, moved] = trial[moved], new[:, moved]
    return target.values(x)


def stated(block, priors):
    return {variable.name: priors.entries[variable.name].prior for variable in block.variables}


def tempered(problem, priors, seed):
    """Return one independent run's draws of the estimands and the sensitivity parameters."""
    rng, priors = np.random.default_rng(seed), problem._prior_set(priors)
    values = priors.draw(problem.parameters, rng, PARTICLES)
    for block in problem._family.blocks:
        values |= tempered_block(block, priors, rng)
    values = problem._family.derive(values)
    estimands = problem._family.stack(values)
    allowed = problem._family.within_limits(values) & np.isfinite(estimands).all(1)
    named = dict(zip(problem.estimands, estimands.T, strict=True)) | values
    return {name: named[name][allowed] for name in [*problem.estimands, *problem.parameters]}
