"""From a formula and a data frame to checked outcome and design arrays."""

import re
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np
import pandas as pd
from formulaic import ModelSpec, SimpleFormula
from formulaic.parser.types import Factor, Term

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError, check_size, listing
from bayes_sens._data.columns import Column, places, token
from bayes_sens._data.expressions import Columns, Expression, as_table, take_rows
from bayes_sens._data.frames import Frame
from bayes_sens._data.grouping import Groups, distinct_levels, occupied_levels
from bayes_sens._data.learning import learn
from bayes_sens._data.parsing import Source, free_names, syntax_tree

MOST_COEFFICIENTS = 2_000
MOST_DESIGN_CELLS = 200_000_000
LABELLED = re.compile(r"C\((?:`([^`]+)`|([\w.]+))[,)]")  # A column marked as in C(stage).
BASIS = re.compile(r"(?:bs|cc|cr|cs|poly)\(.*?, (?:df=|degree=)?(\d+)[,)]")  # As in bs(x, df=4).
FILL_IN = (
    "Fill in or impute the values or, in a category, give them a level such as 'unknown'. An "
    "earlier visit of a missing outcome belongs in completion=, where it may have gaps."
)
STORED_TYPES: dict[str, tuple] = {"boolean": (bool,), "integer": (int,)}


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
    expressions: dict[str, Expression] = field(default_factory=dict)
    """The factors that are code. They pickle only if the caller's own functions do."""

    def at(self, column: str, value: Any) -> Array:
        """Return the matrix that the rows would have with one data column set to a value.

        Means, knots and all else that the formula takes from the data stay as they were.
        """
        if column not in self.uses:
            return self.matrix
        alias = list(self.data)[list(self.uses).index(column)]
        old = self.data[alias]
        if isinstance(old, pd.Categorical):
            codes = np.full(len(old), old.categories.get_loc(value))
            new = pd.Categorical.from_codes(codes, dtype=old.dtype)
        else:
            new = np.full(len(old), float(token(value)))
        if isinstance(self.spec, SimpleFormula):
            return _side_by_side(self.spec, self.data | {alias: new}, len(old)).matrix
        with np.errstate(all="ignore"):
            values = {k: e.values_at(self.data, alias, new) for k, e in self.expressions.items()}
        matrix = _encode(self.spec, self.data | {alias: new}, values, len(old))[0]
        _require_finite(matrix, [f"{name} at {column} = {value}" for name in self.names])
        return matrix


def read_frame(data: Any, *formulas: str) -> Frame:
    """Skip blank rows, unless no formula has a covariate: then one is a missing outcome."""
    frame = Frame(data)
    bare = all(str(formula).rpartition("~")[2].strip() == "1" for formula in formulas)
    return frame if bare else frame.without_empty_rows()


def read_outcome(
    frame: Frame,
    formula: str,
    *,
    binary: bool = False,
    allow_missing: bool = False,
    weights: Array | None = None,
) -> tuple[str, Array]:
    """Return the name and the values of a formula's left side, NaN where it is missing.

    ``weights`` are counts of people, which a left side such as ``scale(y)`` needs.
    """
    source = Source(frame, formula, "formula")
    left = getattr(source.parse(), "lhs", None)
    if not isinstance(left, SimpleFormula) or len(left) != 1 or str(left).startswith("C("):
        raise source.refusal(f"formula is {formula!r}. It needs one outcome, as in 'y ~ a + b'.")
    columns = source.resolve(left)[0]
    blank = np.zeros(len(frame), dtype=bool)
    for name in columns.values():
        blank |= frame.column(name).blank
        remedy = "Fill in the values, or model the missing ones with bs.MissingOutcome."
        frame.require(allow_missing | ~blank, name, "cannot have missing values here", remedy)
    if [factor.eval_method.value for factor in left[0].factors] == ["lookup"]:
        [name] = columns.values()
        if not binary and not frame.column(name).is_quantity:
            _refuse_yes_or_no(frame, name)
        read = frame.flags if binary else frame.numbers
        return name, read(name, allow_missing=allow_missing)
    label = str(left[0])
    outcome = np.full(len(frame), np.nan)
    if blank.all():
        return label, outcome
    seen = {alias: _clean(frame, name, None, False)[~blank] for alias, name in columns.items()}
    counts = np.ones(len(frame)) if weights is None or not weights[~blank].any() else weights
    values = _materialise(source, left, seen, counts[~blank], MOST_COEFFICIENTS).matrix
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
    source = Source(frame, formula, "formula")
    return list(source.resolve(source.parse().lhs)[0])


def lacks_covariates(frame: Frame, formula: str, argument: str) -> Array:
    """Mark the rows in which a column on a formula's right side is blank."""
    source = Source(frame, formula, argument)
    parsed = source.parse()
    right = getattr(parsed, "rhs", parsed)
    names = source.resolve(right)[0] if isinstance(right, SimpleFormula) else {}
    blanks = [frame.column(name).blank for name in names.values()]
    return np.any([np.zeros(len(frame), dtype=bool), *blanks], axis=0)


def read_design(
    frame: Frame,
    formula: str,
    *,
    weights: Array | None = None,
    groups: Groups | None = None,
    argument: str = "formula",
    most: int = MOST_COEFFICIENTS,
    allow_missing: bool = False,
) -> Design:
    """Build the design of a formula's right side. `check_rank` checks the rows to be fitted.

    ``weights`` are counts of people: the design is that of the repeated rows. A blank, if allowed,
    gives NaN in every column that uses it.
    """
    source = Source(frame, formula, argument)
    parsed = source.parse()
    right = getattr(parsed, "rhs", parsed)
    if not isinstance(right, SimpleFormula) or not len(right):
        raise source.refusal(f"{argument} is {formula!r}. It needs one set of terms after '~'.")
    columns = source.resolve(right)[0]
    wrapped = [code for code in _code(right) if code.startswith("C(")]
    coded = {name for code in wrapped for name in free_names(syntax_tree(code))[0]}
    labels = {match[1] or match[2] for match in map(LABELLED.match, wrapped) if match}
    data = {}
    headings = {}
    blanks = {}
    for alias, name in columns.items():
        column = frame.column(name)
        if groups and name == groups.column:
            headings = {alias: name}
        allowed = ~column.blank | (allow_missing and not column.blank.all())
        frame.require(allowed, name, "must not be missing, as it is a covariate", FILL_IN)
        if groups and alias in headings and (column.has_labels or not column.is_quantity):
            data[alias] = pd.Categorical.from_codes(groups.codes, pd.Index(groups.levels))
        else:
            data[alias] = _clean(frame, name, weights, alias in labels)
        if column.blank.any():  # Observed values stand in while the design is built.
            blanks[alias] = column.blank
            rows = np.arange(len(frame))
            rows[column.blank] = np.resize(rows[~column.blank], column.blank.sum())
            data[alias] = data[alias][rows]
        values = data[alias]
        if alias in coded and isinstance(values, np.ndarray) and (values % 1 == 0).all():
            data[alias] = values.astype(int)  # So that a level is named 2, not 2.0.
        is_labels = isinstance(values, pd.Categorical) or alias in labels
        if is_labels and np.ptp(getattr(values, "codes", values)) == 0:
            raise InputError(f"The column {name!r} is constant. Remove its term from {argument}.")
    counts = np.ones(len(frame)) if weights is None else weights
    design = _materialise(source, right, data, counts, most)
    _require_finite(design.matrix, design.names)
    for alias, blank in blanks.items():
        design.matrix[np.ix_(blank, design.uses.get(alias, []))] = np.nan
    return replace(design, uses={headings.get(a, a): own for a, own in design.uses.items()})


def _clean(frame: Frame, name: str, weights: Array | None, label: bool) -> Any:
    """Return a column as numbers, or as categories with one spelling each."""
    column = frame.column(name)
    if (column.is_quantity or column.time_type) and not (label and column.has_labels):
        remedy = f"Correct the values or, if they are categories, write C({name}) in the formula."
        return frame.numbers(name, allow_missing=True, remedy=remedy)
    if weights is None or weights.all():
        # Sorting the levels of a column of identifiers would only delay its refusal.
        remedy = f"If {name!r} identifies people or sites, name it in cluster=, not in the formula."
        check_size("coefficients", len(set(column.distinct[2])) - 1, MOST_COEFFICIENTS, remedy)
    codes, levels = distinct_levels(column)
    occupied, kept = occupied_levels(codes, np.ones(len(codes)) if weights is None else weights)
    index = pd.Index([levels[k] for k in kept])
    return pd.Categorical.from_codes(np.where(codes < 0, -1, occupied), index)


def _stored_types(column: Column, values: Any) -> tuple:
    """Return the type in which the user's own code expects a cleaned column."""
    if not isinstance(values, pd.Categorical):
        return STORED_TYPES.get(pd.api.types.infer_dtype(column.series), ())
    if not column.is_categorical:
        return (object,)
    declared = column.series.cat.categories.tolist()
    levels = values.categories.tolist()
    found = zip(declared, places(declared, levels), strict=True)
    order = [level if place is None else levels[place] for level, place in found]
    return (pd.CategoricalDtype(list(dict.fromkeys(order + levels)), column.series.cat.ordered),)


def _code(terms: SimpleFormula) -> list[str]:
    factors = (factor for term in terms for factor in term.factors)
    return list(dict.fromkeys(f.expr for f in factors if f.eval_method.value == "python"))


def _materialise(
    source: Source, terms: SimpleFormula, data: Columns, counts: Array, most: int
) -> Design:
    rows = len(counts)
    widths = {name: _width(v, False) for name, v in data.items() if isinstance(v, pd.Categorical)}
    widths |= {code: int(basis[1]) for code in _code(terms) if (basis := BASIS.match(code))}
    _check_width(terms, widths, rows, most)
    if _is_sum_of_columns(terms):
        return _side_by_side(terms, data, rows)
    if not counts.all():  # A row that holds nobody copies the last that does, and adds no value.
        people = np.flatnonzero(counts)
        data = take_rows(data, people[np.maximum(np.cumsum(counts > 0) - 1, 0)])
    columns, objects = source.resolve(terms)
    types = {k: _stored_types(source.frame.column(name), data[k]) for k, name in columns.items()}
    with source.reported():
        expressions = {code: learn(code, data, types, objects, counts) for code in _code(terms)}
        values = {code: expression.values(data) for code, expression in expressions.items()}
        for code, own in values.items():
            if len(as_table(own)) != rows:
                raise InputError(f"{code} does not give one value for each row.")
            widths[code] = _width(own, code.startswith("C("))
    _check_width(terms, widths, rows, most)
    # formulaic is handed the values of the code, and makes the contrasts and the products.
    looked_up: Any = [
        Term(Factor(f.expr, eval_method="lookup") if f.expr in values else f for f in term.factors)
        for term in terms
    ]
    with source.reported():
        matrix, spec = _encode(SimpleFormula(looked_up, _ordering="none"), data, values, rows)
    spans = dict(zip(terms, map(list, spec.term_indices.values()), strict=True))
    uses: dict[str, list[int]] = {alias: [] for alias in data}
    for term, span in spans.items():
        read = [expressions[f.expr].columns if f.expr in values else [f.expr] for f in term.factors]
        for alias in set().union(*read) & set(data):
            uses[alias] += span
    uses = {alias: own for alias, own in uses.items() if own}
    return Design(
        matrix,
        [str(name) for name in spec.column_names],
        {str(term): span for term, span in spans.items()},
        uses,
        {alias: data[alias] for alias in uses},
        spec,
        expressions,
    )


def _encode(spec: Any, data: Columns, values: Columns, rows: int) -> tuple[Array, ModelSpec]:
    frame = pd.DataFrame(data, index=range(rows), copy=False)
    built = spec.get_model_matrix(frame, context=values, na_action="ignore", output="numpy")
    return np.asarray(built, dtype=float), built.model_spec


def _width(values: Any, is_coded: bool) -> int:
    """Count the columns that a factor will make, without making them."""
    if isinstance(values, pd.Categorical):
        return len(values.categories) - 1
    table = as_table(values)
    is_labels = is_coded or table.dtype.kind not in "biuf"
    return len(pd.unique(table[:, 0])) - 1 if is_labels else table.shape[1]


def _check_width(terms: SimpleFormula, widths: dict[str, int], rows: int, most: int) -> None:
    width = sum(prod(widths.get(factor.expr, 1) for factor in term.factors) for term in terms)
    widest = f" The widest is {max(widths, key=widths.__getitem__)}." if widths else ""
    remedy = f"Use fewer or simpler terms.{widest}"
    check_size("coefficients", width, most, remedy)
    check_size("cells in the design matrix", width * rows, MOST_DESIGN_CELLS, remedy)


def _is_sum_of_columns(terms: SimpleFormula) -> bool:
    kinds = [[factor.eval_method.value for factor in term.factors] for term in terms]
    return kinds == [["literal"]] + [["lookup"]] * (len(kinds) - 1) and str(terms[0]) == "1"


def _side_by_side(terms: SimpleFormula, data: Columns, rows: int) -> Design:
    """Build the commonest design as formulaic does, which would double a small problem's cost."""
    parts = [np.ones(rows)]
    names = ["Intercept"]
    uses = {}
    for alias, values in data.items():
        first = len(names)
        if isinstance(values, pd.Categorical):
            parts.append(values.codes[:, None] == np.arange(1, len(values.categories)))
            names += [f"{alias}[T.{level}]" for level in values.categories.tolist()[1:]]
        else:
            parts.append(values)
            names.append(alias)
        uses[alias] = list(range(first, len(names)))
    spans = dict(zip(map(str, terms), [[0], *uses.values()], strict=True))
    return Design(np.column_stack(parts), names, spans, uses, data, terms)


def _require_finite(matrix: Array, names: list[str]) -> None:
    finite = np.isfinite(matrix)
    for j in np.flatnonzero(~finite.all(0)):
        _require(finite[:, j], names[j], "finite")


def _require(valid: Array, label: str, what: str) -> None:
    if not valid.all():
        raise InputError(
            f"{label!r} must be {what}, but is not in rows {listing(np.flatnonzero(~valid))} "
            "(counting from 0). Correct the data or the formula."
        )
