"""All that this package knows of PyMC beyond its documented interface.

That is the names of its operators' classes, the order and meaning of their inputs, and their
default transforms.
"""

from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import _default_transform
from pytensor.tensor.random.op import RandomVariable

from bayes_sens._core.arrays import Tensor


def _class_name(op: Any) -> str:
    return type(op).__name__.removesuffix("RV").removeprefix("_")


def family_name(dist: Tensor, truncated: bool = False) -> str:
    """Return the name under which PyMC offers a distribution, or would offer its truncation."""
    name = _class_name(dist.owner.op)
    name = {"WeibullBeta": "Weibull", "InvGamma": "InverseGamma"}.get(name, name)
    return f"Truncated{name.removeprefix('Truncated')}" if truncated else name


def as_written(dist: Tensor, values: list[Any]) -> list[Any]:
    """Turn the values of `arguments` into those that PyMC asks of its users."""
    match family_name(dist):
        case "Interpolated":  # Then comes its distribution function.
            return values[:2]
        case "HalfNormal":  # First comes a location of zero.
            return values[1:]
        case "Exponential" | "Gamma":  # The last is a scale, not a rate.
            return [*values[:-1], 1 / values[-1]]
    return values


def is_mixture(dist: Tensor) -> bool:
    """Say whether its arguments are weights and then components."""
    return family_name(dist) in {"Mixture", "Hurdle"}


def hides_latents(op: Any) -> bool:
    """Say whether an operator has censored values or discrete labels integrated out."""
    return any(part in _class_name(op) for part in ("Censored", "Mixture", "Marginal"))


def arguments(dist: Tensor) -> list[Tensor]:
    """Return a distribution's arguments, without its size and its generators.

    Those of a truncated or a censored one are the distribution inside, and its two limits.
    """
    op = dist.owner.op
    if isinstance(op, pm.Truncated):
        *inputs, lower, upper = dist.owner.inputs
        return [dist.owner.op.base_rv_op.make_node(*inputs).default_output(), lower, upper]
    return [a for a in op.dist_params(dist.owner) if hasattr(a, "ndim")]


def component_places(dist: Tensor) -> range:
    """Say which `arguments` are distributions that it is made of, rather than parameters."""
    if is_mixture(dist):
        return range(1, len(arguments(dist)))
    return range(int(isinstance(dist.owner.op, pm.Truncated | pm.Censored)))


def core_ndims(dist: Tensor) -> list[int]:
    """Return the number of axes that each of the `arguments` has in a single draw."""
    op = dist.owner.op
    return [0, 0, 0] if isinstance(op, pm.Truncated) else list(op.ndims_params)


def apply(op: RandomVariable, inputs: list[Tensor], size: tuple | None) -> Tensor:
    """Return the distribution of a single operator with given arguments."""
    return op.make_node(pt.random.shared_rng(seed=0), size, *inputs).outputs[1]


def rebuild(dist: Tensor, new_arguments: list[Tensor], size: tuple) -> Tensor:
    """Return a distribution of the same family with other `arguments`."""
    op = dist.owner.op
    if isinstance(op, pm.Truncated):
        return pm.Truncated.dist(*new_arguments, size=size)
    if isinstance(op, RandomVariable):
        return apply(op, new_arguments, size)
    return op.rebuild_rv(*new_arguments, size=size)


def is_constrained(model: pm.Model, rv: Tensor) -> bool:
    """Say whether a transform, such as ``ordered``, may keep a variable from some of its values."""
    transform = model.rvs_to_transforms.get(rv)
    if transform is None:
        return False
    return type(transform) is not type(_default_transform(rv.owner.op, rv))
