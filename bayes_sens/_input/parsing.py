"""Parsing a formula, and finding the columns that it names."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
from formulaic import Formula
from formulaic.errors import FormulaicError
from formulaic.transforms import TRANSFORMS
from formulaic.utils.variables import get_required_variables

from bayes_sens._errors import InputError
from bayes_sens._input.frames import Frame

QUOTED = re.compile(r"""\bQ\((["'])(.*?)\1\)""")  # A column named as in Q("blood pressure").
R_HABITS = {
    "Surv(": "Put the time alone on the left, and name the event's column in event=.",
    "factor(": "Write a categorical term as C(x).",
    " ^ ": "Write a power as I(x**2).",
}


@contextmanager
def reported(argument: str) -> Iterator[None]:
    """Restate formulaic's complaints as input errors."""
    try:
        with np.errstate(all="ignore"):
            yield
    except (FormulaicError, SyntaxError, ValueError) as error:
        problem = str(error).splitlines()[0]
        remedy = next(
            (advice for habit, advice in R_HABITS.items() if habit in problem),
            "Put a name that holds spaces or symbols in backticks, as in `blood pressure`.",
        )
        raise InputError(f"{argument} cannot be used: {problem} {remedy}") from None


def parse(frame: Frame, formula: str, argument: str) -> Any:
    """Return formulaic's reading of the text given as ``argument``."""
    if not isinstance(formula, str):
        raise InputError(f"{argument} is {formula!r}. Give text such as 'y ~ a + b'.")
    with reported(argument):
        return _parsed(formula, tuple(map(str, frame.columns)))


@lru_cache(maxsize=16)
def _parsed(formula: str, columns: tuple[str, ...]) -> Any:
    """Parse once for the outcome and the design. A dot in the formula stands for the columns."""
    return Formula.from_spec(formula, context={"__formulaic_variables_available__": columns})


def looked_up(terms: Any) -> list[str]:
    """Return the names that some terms look up, other than those of functions."""
    names: list[str] = []
    for factor in (factor for term in terms for factor in term.factors):
        if factor.eval_method.value == "lookup":
            names.append(factor.expr)
        elif factor.eval_method.value == "python":
            found = get_required_variables(factor.expr)
            values = [v for v in found if v.Role.VALUE in v.roles or "." in v]
            names += sorted(str(v if f"`{v}`" in factor.expr else v.root) for v in values)
            names += [quoted for _, quoted in QUOTED.findall(factor.expr)]
    return list(dict.fromkeys(names))


def named_columns(frame: Frame, terms: Any, argument: str) -> dict[str, str]:
    """Map the names in a formula to the frame's columns."""
    with reported(argument):
        names = looked_up(terms)
    own = set(frame.columns) | {f.expr for term in terms for f in term.factors}
    return {
        name: frame.find(name, argument) for name in names if name in own or name not in TRANSFORMS
    }
