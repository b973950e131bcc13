"""The sensitivity parameters and the estimands of a user's model, described for the engine."""

import re
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pymc as pm
from pytensor.compile.ops import ViewOp
from pytensor.scalar.basic import Identity

from bayes_sens._core.arrays import Array, Values
from bayes_sens._core.errors import InputError, check_choice, check_size, listing
from bayes_sens._core.terms import POSITIVE, UNIT, Estimand, Parameter
from bayes_sens._families.own.conditional import Conditional
from bayes_sens._families.own.graph import Impossible
from bayes_sens._families.own.layout import Layout
from bayes_sens._families.own.priors import support_of
from bayes_sens._families.own.reading import unobserved_names
from bayes_sens._inference.graphs import is_continuous
from bayes_sens._inference.prior_set import Entry

MOST_PARAMETERS = 30
MOST_ESTIMANDS = 100
# In scales. The least is for a parameter that is refitted.
REACHES = (1e8, 1e5, 1e3, 200, 50, 15, 6)
TAILS = np.array([0.0005, 0.16, 0.84, 0.9995])


def read_estimands(model: pm.Model, wanted: Any) -> Layout:
    """Read the names of variables, or of single elements of them."""
    wanted = [wanted] if isinstance(wanted, str) else wanted
    if not (np.iterable(wanted) and len(wanted := list(wanted))):
        raise InputError('estimands must list variables of the model, as in ["effect"].')
    known = unobserved_names(model)
    variables = [k if k in known else str(k).partition("[")[0] for k in wanted]
    for name in variables:
        check_choice("A name in estimands", name, known)
    layout = Layout(model, dict.fromkeys(variables))
    for name, variable in zip(wanted, variables, strict=True):
        check_choice("A name in estimands", name, [variable, *layout.elements[variable]])
    remedy = 'Name the elements that you want, as in "beta[age]".'
    check_size("estimands", len(layout.choose(wanted).names), MOST_ESTIMANDS, remedy)
    return layout


def describe_estimands(model: pm.Model, layout: Layout) -> list[Estimand]:
    """Describe each estimand. One called ``..._ratio`` is a ratio; a probability has no null."""
    estimands = []
    for name in layout.names:
        variable = layout.variable_of(name)
        x = model[variable]
        low, high = support_of(model, variable, layout.shapes[variable])
        support = (float(low.min()), float(high.max()))
        while x.owner and isinstance(
            getattr(x.owner.op, "scalar_op", x.owner.op), ViewOp | Identity
        ):
            x = x.owner.inputs[0]
        last = type(getattr(x.owner and x.owner.op, "scalar_op", None)).__name__
        support = {"Sigmoid": UNIT, "Exp": POSITIVE}.get(last, support)
        reference = 0.0 if support[0] < 0 < support[1] else None
        if re.fullmatch(r"(?!.*(^|_)log)(.*_)?ratio", variable):
            support = POSITIVE
            reference = 1.0
        estimands.append(Estimand(name, "a quantity of your model", support, reference))
    return estimands


def read_nulls(model: pm.Model, sensitivity: Mapping[str, Any]) -> tuple[Layout, Values]:
    """Read each sensitivity parameter's value when the assumption holds."""
    layout = Layout(model, sensitivity)
    check_size("sensitivity parameters", len(layout.names), MOST_PARAMETERS, "Let some be shared.")
    nulls = {}
    for name, given in sensitivity.items():
        if not is_continuous(model[name]):
            raise InputError(f"{name} holds whole numbers. Make it continuous, as in 0.0 for 0.")
        value = np.asarray(given)
        shape = layout.shapes[name]
        if value.dtype.kind not in "iuf" or value.shape not in {(), shape} or np.isnan(value).any():
            each = f", or an array of shape {shape}" * bool(shape)
            raise InputError(f"The null of {name} is {given!r}; give a number{each}.")
        if np.isinf(value).any():
            raise InputError(f"The null of {name} is infinite. Use its reciprocal in the model.")
        nulls[name] = np.full(shape, value, dtype=model[name].dtype)
    return layout, nulls


def describe_parameters(
    model: pm.Model, layout: Layout, nulls: Values, priors: dict, ranges: Any
) -> tuple[list[Parameter], dict[str, Array]]:
    """Describe each parameter from its prior. Also return the extremes of each prior's bulk."""
    if not isinstance(ranges := layout.spread(ranges or {}, whole=True), Mapping):
        raise InputError("ranges must be a mapping from names to (low, high).")
    for name in ranges:
        check_choice("A name in ranges", name, layout.names)
    quantiles: Values = {}
    for names, prior in priors.items():
        quantiles |= Entry(names, prior).split(prior.quantiles(TAILS))
    supports = np.hstack([support_of(model, name, shape) for name, shape in layout.shapes.items()])
    parameters = []
    bulks = {}
    for (name, null), ends in zip(layout.split(nulls).items(), supports.T, strict=True):
        null = float(null[0])
        support = (min(float(ends[0]), null), max(float(ends[1]), null))
        support = _read_range(name, ranges[name], null) if name in ranges else support
        scale = min(1.0, (support[1] - support[0]) / 5)
        if name in quantiles:
            below, above = quantiles[name][1:3]
            scale = float(max(above - below, abs(above + below - 2 * null)) / 2) or scale
        bulks[name] = np.clip(quantiles.get(name, null + 3 * scale * np.array([-1, 1])), *support)
        suggestion = f"pm.Normal.dist({null:g}, {scale:.2g})"
        meaning = "a variable of your model"
        parameters.append(Parameter(name, meaning, null, support, suggestion, support, scale))
    return parameters, {name: bulk[[0, -1]] for name, bulk in bulks.items()}


def _read_range(name: str, given: Any, null: float) -> tuple[float, float]:
    is_pair = np.shape(given) == (2,) and all(isinstance(end, Real) for end in given)
    if not (is_pair and given[0] <= null <= given[1] and given[0] < given[1]):
        raise InputError(f"The range of {name} is {given!r}; give (low, high) around {null:g}.")
    return float(given[0]), float(given[1])


def check_effect(conditional: Conditional) -> None:
    """Refuse a parameter that nothing depends on: its flat line would read as "robust"."""
    graph = conditional.graph
    used = graph.parents([*conditional.estimands.shapes, *graph.terms])
    if idle := [name for name in graph.held if name not in used]:
        raise InputError(
            f"Neither the data nor {listing(conditional.estimands.shapes)} depend on "
            f"{listing(idle)}, so varying it would test nothing. Check the model and the names."
        )


def with_limits(parameter: Parameter, conditional: Conditional, typical: Values) -> Parameter:
    """Find how far a parameter can go before the estimands overflow, and which ends are poles."""
    if parameter.name in conditional.informed:
        return replace(parameter, reach=REACHES[-1] * parameter.scale)
    axis = np.array(conditional.parameters.names) == parameter.name

    def is_finite(value: float) -> bool:
        try:
            held = conditional.held(np.where(axis, value, conditional.null))
            return bool((np.abs(conditional.results(typical, held)) < 1e100).all())
        except Impossible:
            return False

    signs = [np.sign(end) for end in parameter.range if np.isinf(end)]
    reaches = parameter.scale * np.array(REACHES)
    safe = (r for r in reaches if all(is_finite(parameter.null + 2 * s * r) for s in signs))
    reach = next(safe, reaches[-1])
    ends = [end for end in parameter.range if np.isfinite(end) and end != parameter.null]
    return replace(parameter, reach=float(reach), poles=tuple(e for e in ends if not is_finite(e)))
