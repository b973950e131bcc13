"""From a formula and a data frame to checked outcome and design arrays."""

import re
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
import pandas as pd
from formulaic import ModelSpec, SimpleFormula
from formulaic.parser.types import Factor, Term
from formulaic.utils.variables import get_required_variables

from bayes_sens._engine.arrays import Array
from bayes_sens._errors import InputError, check_size, listing
from bayes_sens._input.columns import token
from bayes_sens._input.frames import Frame
from bayes_sens._input.grouping import Groups, distinct_levels, occupied_levels
from bayes_sens._input.parsing import looked_up, named_columns, parse, reported

MOST_COEFFICIENTS = 2_000
MOST_DESIGN_CELLS = 200_000_000
LABELLED = re.compile(r"C\((?:`([^`]+)`|([\w.]+))[,)]")  # A column marked as in C(stage).
BASIS = re.compile(r"(?:bs|cc|cr|cs|poly)\(.*?, (?:df=|degree=)?(\d+)[,)]")  # As in bs(x, df=4).

type Columns = dict[str, Any]  # Arrays of numbers, or categoricals.


@dataclass(frozen=True)
class Design:
    """A design matrix, with what is needed to rebuild it from changed data."""

    matrix: Array
    names: list[str]
    terms: dict[str, list[int]]
    """The matrix columns of each term of the formula."""
    uses: dict[str, list[int]]
    """The matrix columns that depend on each data column; ``by`` goes under its heading."""
    data: Columns
    """The cleaned data columns."""
    spec: SimpleFormula | ModelSpec

    def at(self, column: str, value: Any) -> Array:
        """Return the matrix that the rows would have with one data column set to a value."""
        if column not in self.uses:
            return self.matrix
        alias = list(self.data)[list(self.uses).index(column)]
        old, rows = self.data[alias], len(self.matrix)
        if isinstance(old, pd.Categorical):
            codes = np.full(rows, old.categories.get_loc(value))
            new = pd.Categorical.from_codes(codes, dtype=old.dtype)
        else:
            new = np.full(rows, float(token(value)))
        return _materialise(self.spec, self.data | {alias: new}, rows, "formula").matrix


def read_frame(data: Any, *formulas: str) -> Frame:
    """Skip blank rows, unless no formula has a covariate: then one is a missing outcome."""
    frame = Frame(data)
    bare = all(str(formula).rpartition("~")[2].strip() == "1" for formula in formulas)
    return frame if bare else frame.without_empty_rows()


def read_outcome(
    frame: Frame, formula: str, *, binary: bool = False, allow_missing: bool = False
) -> tuple[str, Array]:
    """Return the name and the values of a formula's left side, NaN where it is missing."""
    left = getattr(parse(frame, formula, "formula"), "lhs", None)
    if not isinstance(left, SimpleFormula) or len(left) != 1 or str(left).startswith("C("):
        raise InputError(f"formula is {formula!r}. It needs one outcome, as in 'y ~ a + b'.")
    columns = named_columns(frame, left, "formula")
    if [factor.eval_method.value for factor in left[0].factors] == ["lookup"]:
        [name] = columns.values()
        if not binary and not frame.column(name).is_quantity:
            _refuse_yes_or_no(frame, name)
        read = frame.flags if binary else frame.numbers
        return name, read(name, allow_missing=allow_missing)
    label, blank = str(left[0]), np.zeros(len(frame), dtype=bool)
    for name in columns.values():
        blank |= frame.column(name).blank
        frame.require(allow_missing | ~blank, name, "must not be missing")
    outcome = np.full(len(frame), np.nan)
    if blank.all():
        return label, outcome
    seen = {alias: _clean(frame, name, None, False)[~blank] for alias, name in columns.items()}
    values = _materialise(left, seen, int((~blank).sum()), "formula").matrix
    if values.shape[1] != 1:
        raise InputError(f"The outcome {label!r} must be one column of numbers.")
    outcome[~blank] = values[:, 0]
    valid = np.isin(outcome, (0, 1)) if binary else np.isfinite(outcome)
    _require(valid | blank, label, "0 or 1" if binary else "finite")
    return label, outcome


def _refuse_yes_or_no(frame: Frame, name: str) -> None:
    """Refuse a yes-or-no outcome where numbers are wanted."""
    _, answers, tokens = frame.column(name).distinct
    if set(tokens) == {"yes", "no"}:
        raise InputError(
            f"The outcome {name!r} holds {listing(answers)}, not numbers. Pass "
            'family="binomial" where it is offered, or recode it as 0 and 1.'
        )


def outcome_columns(frame: Frame, formula: str) -> list[str]:
    """Return the names on the left side of a formula that `read_outcome` has accepted."""
    return list(named_columns(frame, parse(frame, formula, "formula").lhs, "formula"))


def read_design(
    frame: Frame,
    formula: str,
    *,
    weights: Array | None = None,
    groups: Groups | None = None,
    argument: str = "formula",
    most: int = MOST_COEFFICIENTS,
) -> Design:
    """Build the design of a formula's right side. `check_rank` checks the rows to be fitted."""
    parsed = parse(frame, formula, argument)
    right = getattr(parsed, "rhs", parsed)
    if not isinstance(right, SimpleFormula) or not len(right):
        raise InputError(f"{argument} is {formula!r}. It needs one set of terms after '~'.")
    wrapped = [f.expr for term in right for f in term.factors if f.expr.startswith("C(")]
    coded = {str(v) for expression in wrapped for v in get_required_variables(expression)}
    labels = {match[1] or match[2] for match in map(LABELLED.match, wrapped) if match}
    data, sizes, headings = {}, {}, {}
    for alias, name in named_columns(frame, right, argument).items():
        column = frame.column(name)
        if groups and name == groups.column:
            headings = {alias: name}
        frame.require(~column.blank, name, "must not be missing, as it is a covariate")
        if groups and alias in headings and (column.has_labels or not column.is_quantity):
            data[alias] = pd.Categorical.from_codes(groups.codes, pd.Index(groups.levels))
        else:
            data[alias] = _clean(frame, name, weights, alias in labels)
        values = data[alias]
        if alias in coded and isinstance(values, np.ndarray) and (values % 1 == 0).all():
            data[alias] = values.astype(int)  # So that a level is named 2, not 2.0.
        if isinstance(values, pd.Categorical) or alias in labels:
            sizes[alias] = len(pd.unique(getattr(values, "codes", values)))
            if sizes[alias] == 1:
                raise InputError(f"The column {name!r} is constant. Remove it from {argument}.")
    width = sum(prod(_width(f, data, sizes, argument) for f in term.factors) for term in right)
    remedy = f"Use fewer terms{f', or merge levels of {listing(sizes)}' if sizes else ''}."
    check_size("coefficients", width, most, remedy)
    check_size("cells in the design matrix", width * len(frame), MOST_DESIGN_CELLS, remedy)
    design = _materialise(right, data, len(frame), argument)
    finite = np.isfinite(design.matrix)
    for j in np.flatnonzero(~finite.all(0)):
        _require(finite[:, j], design.names[j], "finite")
    return replace(design, uses={headings.get(a, a): own for a, own in design.uses.items()})


def _clean(frame: Frame, name: str, weights: Array | None, label: bool) -> Any:
    """Return a column as numbers, or as categories with one spelling each."""
    column = frame.column(name)
    if (column.is_quantity or column.time_type) and not (label and column.has_labels):
        remedy = f"Correct the values or, if they are categories, write C({name}) in the formula."
        return frame.numbers(name, allow_missing=True, remedy=remedy)
    if weights is None or weights.all():
        # Sorting the levels of a column of identifiers would only delay its refusal.
        remedy = f"Leave out {name!r}, or merge its levels."
        check_size("coefficients", len(set(column.distinct[2])) - 1, MOST_COEFFICIENTS, remedy)
    codes, levels = distinct_levels(column)
    occupied, kept = occupied_levels(codes, np.ones(len(codes)) if weights is None else weights)
    index = pd.Index([levels[k] for k in kept])
    return pd.Categorical.from_codes(np.where(codes < 0, -1, occupied), index)


def _width(factor: Factor, data: Columns, sizes: dict[str, int], argument: str) -> int:
    """Count the columns that a factor will make, without making them."""
    if basis := BASIS.match(factor.expr):
        return int(basis[1])
    if factor.expr.startswith("C(") and not LABELLED.match(factor.expr):
        as_codes = {"C": lambda values, *_, **__: pd.factorize(np.asarray(values))[0]}
        term: Any = SimpleFormula([Term([factor])])
        frame = pd.DataFrame(data, copy=False)
        with reported(argument):
            return int(np.max(term.get_model_matrix(frame, context=as_codes, output="numpy")))
    return max((sizes.get(name, 2) for name in looked_up([Term([factor])])), default=2) - 1


def _materialise(spec: Any, data: Columns, rows: int, argument: str) -> Design:
    if isinstance(spec, SimpleFormula) and _is_sum_of_columns(spec):
        return _side_by_side(spec, data, rows)
    frame = pd.DataFrame(data, index=range(rows), copy=False)
    with reported(argument):
        built = spec.get_model_matrix(frame, context={}, na_action="ignore", output="numpy")
        matrix, spec = np.asarray(built, dtype=float), built.model_spec
    terms = {str(term): list(places) for term, places in spec.term_indices.items()}
    uses: dict[str, list[int]] = {alias: [] for alias in data}
    for term, places in spec.term_indices.items():
        for alias in looked_up([term]):
            uses.get(alias, []).extend(places)
    return Design(matrix, [str(name) for name in spec.column_names], terms, uses, data, spec)


def _is_sum_of_columns(terms: SimpleFormula) -> bool:
    kinds = [[factor.eval_method.value for factor in term.factors] for term in terms]
    return kinds == [["literal"]] + [["lookup"]] * (len(kinds) - 1) and str(terms[0]) == "1"


def _side_by_side(terms: SimpleFormula, data: Columns, rows: int) -> Design:
    """Build the commonest design as formulaic does, without its slow setting up."""
    parts, names, uses = [np.ones(rows)], ["Intercept"], {}
    for alias, values in data.items():
        first = len(names)
        if isinstance(values, pd.Categorical):
            parts.append(values.codes[:, None] == np.arange(1, len(values.categories)))
            names += [f"{alias}[T.{level}]" for level in values.categories.tolist()[1:]]
        else:
            parts.append(values)
            names.append(alias)
        uses[alias] = list(range(first, len(names)))
    places = dict(zip(map(str, terms), [[0], *uses.values()], strict=True))
    return Design(np.column_stack(parts), names, places, uses, data, terms)


def _require(valid: Array, label: str, what: str) -> None:
    if not valid.all():
        raise InputError(
            f"{label!r} must be {what}, but is not in rows {listing(np.flatnonzero(~valid))} "
            "(counting from 0). Correct the data or the formula."
        )
