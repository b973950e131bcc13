"""Learning a formula's statistics from the people in the data.

In ``I(t - t.mean())`` the mean must count each row as often as its weight says, and must not move
when everyone is put in one arm. So known statistics are replaced by their values.
"""

import ast
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError, check_size
from bayes_sens._data.counted import FUNCTIONS, LEARNERS, STATISTICS
from bayes_sens._data.expressions import Columns, Expression, take_rows
from bayes_sens._data.parsing import free_names, syntax_tree

MOST_REPEATED = 2_000_000  # People, where the rows must be repeated to evaluate a term.
LOGICAL: dict[type, tuple] = {
    ast.BitAnd: (bool, int),
    ast.BitOr: (bool, int),
    ast.Invert: (bool,),
    ast.BitXor: (bool,),
}


def learn(
    label: str,
    data: Columns,
    types: Mapping[str, tuple],
    objects: Mapping[str, Any],
    counts: Array,
) -> Expression:
    """Read a factor's code, given the columns' stored types and the caller's objects."""
    learnt = _Learner(label, data, types, objects, counts).expression()
    if (counts == 1).all() or learnt.acts_by_row(data):
        return learnt
    remedy = (
        f"With weights, {label} can be evaluated only by repeating each row. Write it with "
        "center(), scale(), a spline, or statistics such as x.mean() and x.quantile(0.9)."
    )
    check_size("repeated rows", counts.sum(), MOST_REPEATED, remedy)
    repeats = counts.astype(int)
    used = {name: data[name] for name in free_names(syntax_tree(label))[0] if name in data}
    people = take_rows(used, np.repeat(np.arange(len(counts)), repeats))
    learnt = _Learner(label, people, types, objects, np.ones(repeats.sum())).expression()
    return replace(learnt, repeats=repeats)


class _Learner(ast.NodeTransformer):
    """Rewrites an expression from the inside out, putting values in place of its statistics."""

    def __init__(
        self,
        label: str,
        data: Columns,
        types: Mapping[str, tuple],
        objects: Mapping[str, Any],
        counts: Array,
    ) -> None:
        self.label = label
        self.data = data
        self.types = types
        self.objects = dict(objects)
        self.counts = counts
        self.is_weighted = bool((counts != 1).any())
        self.inputs: dict[str, tuple[str, tuple]] = {}
        self.unweighted: list[ast.Call] = []
        """Transforms that would learn from the rows without their counts."""

    def expression(self) -> Expression:
        """Return the whole expression."""
        tree = ast.Expression(syntax_tree(self.label))
        self._name_columns(tree)
        return self._part(self.visit(tree).body)

    def _name_columns(self, parent: ast.AST) -> None:
        """Give each column numbers for arithmetic, and elsewhere the type that it was stored as."""
        for node in ast.iter_child_nodes(parent):
            is_called = isinstance(parent, ast.Call) and node is parent.func
            if not isinstance(node, ast.Name) or node.id not in self.data or is_called:
                self._name_columns(node)
                continue
            to = self.types[node.id]
            is_number = isinstance(self.data[node.id], np.ndarray)
            if is_number and isinstance(parent, ast.BinOp | ast.UnaryOp):
                to = LOGICAL.get(type(parent.op), ())
            elif isinstance(parent, ast.Call) and self._is_known(parent.func):
                to = ()
            name = f"_column_{len(self.inputs)}"
            self.inputs[name] = (node.id, to)
            node.id = name

    def _part(self, node: ast.expr) -> Expression:
        names = _names(node)
        return Expression(
            self.label,
            ast.unparse(node),
            {name: v for name, v in self.inputs.items() if name in names},
            {name: v for name, v in self.objects.items() if name in names},
            by_row=self._is_by_row(node),
        )

    def _value(self, node: ast.expr) -> Any:
        return self._part(node).evaluate(self.data)

    def _constant(self, value: Any) -> ast.Name:
        name = f"_learnt_{len(self.objects)}"
        self.objects[name] = value
        return ast.Name(name)

    def _is_known(self, function: ast.expr) -> bool:
        """Say whether a function acts on each row alone, once it has learnt from the data."""
        if isinstance(function, ast.Name):
            return function.id in FUNCTIONS and function.id not in {*self.objects, "lag"}
        return isinstance(getattr(np, _numpy_name(function), None), np.ufunc)

    def _is_by_row(self, node: ast.AST) -> bool:
        if self._is_constant(node):
            return True
        if isinstance(node, ast.Call):
            is_settled = self._is_known(node.func) and node not in self.unweighted
            return is_settled and all(map(self._is_by_row, [*node.args, *node.keywords]))
        is_simple = isinstance(node, ast.Name | ast.BinOp | ast.UnaryOp | ast.Compare | ast.keyword)
        is_simple &= not isinstance(getattr(node, "op", None), ast.MatMult)
        return is_simple and all(map(self._is_by_row, ast.iter_child_nodes(node)))

    def _is_constant(self, node: ast.AST) -> bool:
        return _names(node).isdisjoint(self.inputs)

    def visit(self, node: ast.AST) -> Any:
        if not isinstance(node, ast.expr) or not self._is_constant(node):
            return super().visit(node)
        shape = None
        if _names(node) & set(self.objects):
            with suppress(InputError):
                shape = getattr(self._value(node), "shape", None)
        if isinstance(shape, tuple) and shape[:1] == self.counts.shape:
            raise InputError(
                f"{ast.unparse(node)} has a value for each row, but nothing ties those to the "
                "rows. Put it in the data, and use the column's name."
            )
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        if isinstance(node.op, ast.BitXor) and self._is_constant(node.right):
            raise InputError(f"in {self.label}, ^ would mean exclusive or.")
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if self._is_constant(node):
            return node
        name = ast.unparse(node.func)
        # Whatever cannot be learnt here is left as it is, to be tested by what it does.
        with suppress(TypeError, ValueError):
            if isinstance(node.func, ast.Attribute) and node.func.attr in STATISTICS:
                return self._statistic(node, node.func)
            if name in LEARNERS and name not in self.objects and self.is_weighted:
                self.unweighted.append(node)
                x, args, options = self._arguments(node.args, node.keywords)
                name, options = LEARNERS[name](self._numbers(x), self.counts, *args, **options)
                learnt = ast.keyword(value=self._constant(options))
                return ast.Call(ast.Name(name), [x], [learnt])
        return node

    def _statistic(self, node: ast.Call, function: ast.Attribute) -> ast.Name:
        """Evaluate ``x.mean()``, ``np.mean(x)``, ``x[t == 0].mean()`` and the like."""
        is_method = not _numpy_name(function)
        given = [function.value] * is_method + node.args
        x, args, options = self._arguments(given, node.keywords)
        whole = x.value if isinstance(x, ast.Subscript) else x
        values = self._numbers(whole)
        chosen = self._mask(x.slice) if isinstance(x, ast.Subscript) else slice(None)
        if not self.is_weighted:
            return self._constant(self._value(node))
        if is_method and function.attr in {"std", "var"} and isinstance(self._value(x), pd.Series):
            options = {"ddof": 1} | options
        statistic = STATISTICS[function.attr]
        return self._constant(statistic(values[chosen], self.counts[chosen], *args, **options))

    def _arguments(
        self, args: list[ast.expr], keywords: list[ast.keyword]
    ) -> tuple[ast.expr, list[Any], dict[Any, Any]]:
        """Split a call's arguments into the code for its data, and the values of its options."""
        first, *rest = args
        if not all(map(self._is_constant, [*rest, *keywords])):
            raise ValueError("An option depends on the rows.")
        return first, list(map(self._value, rest)), {k.arg: self._value(k.value) for k in keywords}

    def _numbers(self, node: ast.expr) -> Array:
        """Evaluate code that gives each row a finite number of its own."""
        part = self._part(node)
        values = np.asarray(part.evaluate(self.data))
        if self._is_constant(node) or values.ndim != 1 or not part.acts_by_row(self.data):
            raise ValueError("This is not one number for each row.")
        return np.asarray_chkfinite(values.astype(float))

    def _mask(self, node: ast.expr) -> Array:
        chosen = self._numbers(node) == 1
        if np.asarray(self._value(node)).dtype != bool or not chosen.any():
            raise ValueError("This chooses no rows.")
        return chosen


def _names(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def _numpy_name(function: ast.expr) -> str:
    """Return the name in ``np.name``, or nothing for any other function."""
    match function:
        case ast.Attribute(ast.Name("np"), name):
            return name
    return ""
