"""Parsing a formula, and finding the columns and the functions that it names."""

import ast
import builtins
import inspect
import re
from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from formulaic import Formula
from formulaic.errors import FormulaicError
from formulaic.transforms import TRANSFORMS
from formulaic.utils.layered_mapping import LayeredMapping

from bayes_sens._core.errors import InputError
from bayes_sens._data.frames import Frame

# A column named as in `blood pressure` or Q("blood pressure"), or else a string to pass over.
QUOTED = re.compile(r"""`([^`]*)`|\bQ\((?:'([^']*)'|"([^"]*)")\)|'[^']*'|"[^"]*\"""")
R_HABITS = {
    r"\bSurv\(": "Put the time alone on the left, and name the event's column in event=.",
    r"\bfactor\(": "Write a categorical term as C(x).",
    r"\bns\(": 'Write a natural spline as cr(x, df=4, constraints="center").',
    r"\boffset\(": "Give an offset in the argument offset=, as a column on the log scale.",
    r"(?<![\w)])\([^()|]*\|[^()]*\)|\bcluster\(": (
        "For people who share a site or another group, name its column in cluster=."
    ),
    r"\w\([^()]*\^": "Write a power as I(x**2).",
}


@dataclass(frozen=True)
class Source:
    """A formula as the user gave it: its text, its argument's name, and the data."""

    frame: Frame
    formula: str
    argument: str

    def parse(self) -> Any:
        """Return formulaic's reading of the text."""
        if not isinstance(self.formula, str):
            raise InputError(f"{self.argument} is {self.formula!r}. Give text such as 'y ~ a + b'.")
        with self.reported():
            return _parsed(self.formula, tuple(map(str, self.frame.columns)))

    @contextmanager
    def reported(self) -> Iterator[None]:
        """Restate formulaic's complaints as input errors."""
        try:
            with np.errstate(all="ignore"):
                yield
        except (FormulaicError, SyntaxError, TypeError, ValueError) as error:
            problem = str(error).partition("\n")[0]
            raise self.refusal(f"{self.argument} cannot be used: {problem}") from error.__cause__

    def refusal(self, problem: str) -> InputError:
        """Add to a problem the remedy for any slip that the text shows."""
        bare = QUOTED.sub("", self.formula)
        remedies = [remedy for habit, remedy in R_HABITS.items() if re.search(habit, bare)]
        remedies += [
            f"Put a name that holds spaces or symbols in backticks, as in `{name}`."
            for name in self.frame.columns
            if isinstance(name, str) and name.strip() and not name.strip().isidentifier()
            if re.search(rf"(?<!\w){re.escape(name.strip())}(?!\w)", bare, re.IGNORECASE)
        ][:1]
        return InputError(" ".join([f"{problem.rstrip('.')}.", *remedies]))

    def resolve(self, terms: Any) -> tuple[dict[str, str], dict[str, Any]]:
        """Map the names in some terms to the data's columns, or else to the caller's objects."""
        columns: dict[str, str] = {}
        objects: dict[str, Any] = {}
        for factor in (factor for term in terms for factor in term.factors):
            if factor.eval_method.value == "lookup":
                columns[factor.expr] = self._column(factor.expr)
            elif factor.eval_method.value == "python":
                with self.reported():
                    values, functions = free_names(syntax_tree(factor.expr))
                scope = _calling_scope()
                for name in functions:
                    objects |= self._function(name, scope)
                for name in values:
                    if name in TRANSFORMS and name not in self.frame.columns:
                        continue
                    try:
                        columns[name] = self._column(name)
                    except InputError:
                        if name not in scope:
                            raise
                        objects[name] = scope[name]
        return columns, objects

    def _column(self, name: str) -> str:
        try:
            return self.frame.find(name, self.argument)
        except InputError as error:
            raise self.refusal(str(error)) from None

    def _function(self, name: str, scope: ChainMap) -> dict[str, Any]:
        """Find a function. One that the caller wrote replaces formulaic's; an import does not."""
        found = scope.get(name)
        is_own = inspect.isfunction(found) and found.__module__ == scope["__name__"]
        if name in TRANSFORMS and not is_own:
            return {}
        if not callable(found):
            raise self.refusal(f"{self.argument} cannot be used: there is no function {name!r}")
        return {name: found}


@lru_cache(maxsize=16)
def _parsed(formula: str, columns: tuple[str, ...]) -> Any:
    """Parse once for the outcome and the design. A dot in the formula stands for the columns."""
    data = LayeredMapping(dict.fromkeys(columns), name="data")
    return Formula.from_spec(formula, context=LayeredMapping(data))


def syntax_tree(expression: str) -> ast.expr:
    """Parse a term's Python code. A quoted column becomes a name, however it is spelt."""
    quoted: dict[str, str] = {}

    def identifier(match: re.Match) -> str:
        if not match.lastindex:
            return match[0]
        name = f"_quoted_{len(quoted)}"
        quoted[name] = match[match.lastindex]
        return f" {name} "

    tree = ast.parse(QUOTED.sub(identifier, expression).strip(), mode="eval").body
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = quoted.get(node.id, node.id)
    return tree


def free_names(tree: ast.AST) -> tuple[list[str], list[str]]:
    """Return the names that an expression reads as values, and those that it calls."""
    nodes = list(ast.walk(tree))
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    names = [node for node in nodes if isinstance(node, ast.Name)]
    bound = {node.arg for node in nodes if isinstance(node, ast.arg)}
    bound |= {node.id for node in names if isinstance(node.ctx, ast.Store)}
    values = {node.id for node in names if node not in called}
    functions = {node.id for node in names if node in called}
    return sorted(values - bound), sorted(functions - bound)


def _calling_scope() -> ChainMap:
    """Return the names that the code which called this library can see."""
    frame: Any = inspect.currentframe()
    while frame.f_globals.get("__name__", "").partition(".")[0] in {"bayes_sens", "functools"}:
        frame = frame.f_back
    return ChainMap(frame.f_locals, frame.f_globals, builtins.__dict__)
