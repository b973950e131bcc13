"""A small model's posterior as a block for the direct sampler, so that nothing is compiled."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.initial_point import make_initial_point_fn
from pytensor.gradient import NullTypeGradError
from pytensor.graph.replace import graph_replace
from scipy import optimize

from bayes_sens._core import arrays as xp
from bayes_sens._core.arrays import Array, Tensor, Values
from bayes_sens._estimation.blocks import NormalEstimates, standard_errors, weak_variable
from bayes_sens._families.own.graph import CHUNK, Batched, batched
from bayes_sens._inference.graphs import plain
from bayes_sens._inference.proposal import Mixture, efficiency
from bayes_sens._priors.interpreter import using_pytensor

MOST_PARAMETERS = 30
STARTS = 3  # Pairs of them, either side of the centre, so that a mode's mirror image is noticed.
PILOT = 400
LEAST_EFFICIENCY = 0.3
POINT = "unconstrained"


class NearlyNormal(NormalEstimates):
    """A posterior on the unconstrained scale, with its mode and its curvature there."""

    conjugate = False

    def __init__(
        self,
        density: Batched,
        natural: Batched,
        names: list[str],
        mode: Array,
        root: Array,
        cost: int,
    ) -> None:
        # The density holds the user's priors, so this one is flat in effect.
        flat = weak_variable(POINT, mode, standard_errors(root), 1e12, "axis")
        super().__init__((flat,), {}, mode, root)
        self._density = density
        self._natural = natural
        self._names = names
        self.cost = max(cost, len(mode))

    def log_likelihood(self, values: Values) -> Tensor:
        pieces = (values[POINT][piece] for piece in xp.chunks(len(values[POINT]), self.cost, CHUNK))
        return np.concatenate([self._density({POINT: x}, len(x))[0] for x in pieces])

    def natural(self, values: Values) -> Values:
        """Turn draws (chain, draw, axis) into those of the model's variables."""
        chains, draws, size = values[POINT].shape
        results = self._natural({POINT: values[POINT].reshape(-1, size)}, chains * draws)
        pairs = zip(self._names, results, strict=True)
        return {name: x.reshape(chains, draws, *x.shape[1:]) for name, x in pairs}


@using_pytensor()
def nearly_normal(model: pm.Model, starts: dict[Any, Any], cost: int) -> NearlyNormal | None:
    """Return the block, unless the posterior is large, has several modes or is far from normal."""
    start = make_initial_point_fn(model=model, overrides=starts)(0)
    centre = [start[v.name] for v in model.value_vars]
    cuts = np.cumsum([0, *(x.size for x in centre)])
    labelled = any(hasattr(v.type, "dims") for v in model.value_vars)
    if cuts[-1] > MOST_PARAMETERS or labelled:
        return None
    flat: Tensor = pt.tensor(shape=(int(cuts[-1]),))
    parts = {
        v: pt.cast(pt.specify_shape(flat[low:high].reshape(x.shape), x.shape), v.dtype)
        for v, x, low, high in zip(model.value_vars, centre, cuts, cuts[1:], strict=False)
    }
    outputs = plain([model.logp(), *model.replace_rvs_by_values(model.free_RVs)])
    logp, *natural = graph_replace(outputs, parts, strict=False)  # pyright: ignore
    try:
        slopes = batched({POINT: flat}, [logp, pt.grad(logp, flat)])  # pyright: ignore
    except NotImplementedError, NullTypeGradError:
        return None
    jitter = np.random.default_rng(0).uniform(-1, 1, (STARTS, cuts[-1]))
    found = _only_mode(
        slopes, np.hstack([x.ravel() for x in centre]) + np.vstack([jitter, -jitter])
    )
    if found is None:
        return None
    density, values = (batched({POINT: flat}, own) for own in ([logp], natural))
    block = NearlyNormal(density, values, [rv.name for rv in model.free_RVs], *found, cost)
    proposal = Mixture(np.ones(1), block.centre[None], block.root[None])
    pilot = proposal.draw(np.random.default_rng(0), PILOT)
    weights = block.log_likelihood({POINT: pilot}) - proposal.log_density(pilot)
    weights = np.where(np.isfinite(weights), weights, -1e300)
    return block if efficiency(weights) > LEAST_EFFICIENCY else None


def _only_mode(slopes: Batched, starts: Array) -> tuple[Array, Array] | None:
    """Return the mode and a root of the covariance, if every start leads there."""

    def depth(x: Array) -> tuple[float, Array]:
        height, slope = (part[0] for part in slopes({POINT: x[None]}, 1))
        usable = np.isfinite(height) and np.isfinite(slope).all()
        return (-height, -slope) if usable else (np.inf, np.zeros_like(x))

    with np.errstate(all="ignore"):
        searches = [optimize.minimize(depth, x, jac=True, options={"gtol": 1e-3}) for x in starts]
        best = min(searches, key=lambda search: search.fun)
        steps = np.diag(1e-2 * np.sqrt(np.abs(best.hess_inv.diagonal())))
        around = slopes({POINT: best.x + np.vstack([steps, -steps])}, 2 * len(steps))[1]
        hessian = np.subtract(*np.split(around, 2)) / (2 * steps.diagonal()[:, None])
    if not (np.isfinite(best.fun) and np.isfinite(hessian).all()):
        return None
    try:
        factor = np.linalg.cholesky(-(hessian + hessian.T) / 2)
    except np.linalg.LinAlgError:
        return None
    apart = max(np.linalg.norm((search.x - best.x) @ factor) for search in searches)
    return (best.x, np.linalg.inv(factor).T) if apart < 0.5 else None
