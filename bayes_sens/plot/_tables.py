"""The number line of estimates from an incomplete table."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from bayes_sens._core.arrays import Array
from bayes_sens._core.errors import InputError, check_choice
from bayes_sens._families.tables.brd import BRDTable
from bayes_sens._families.tables.incomplete import IncompleteTable
from bayes_sens._figures.common import COLOURS, axes, plain

_SIMPLE = {
    "complete_cases": "Complete cases",
    "available_cases": "Available cases",
    "mar_used_variables": "Missing at random, fewer variables",
    "mar": "Missing at random",
    "own_answer": "Depends on own answer",
}
_WIDTHS = {"ignorance": 6, "uncertainty": 1.5}


def number_line(
    problems: IncompleteTable | BRDTable | list[IncompleteTable | BRDTable],
    estimand: str,
    marks: Mapping[str, float] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Place each model's estimate between the pessimistic and the optimistic bound.

    These are Figs 1 to 4 of Molenberghs, Kenward and Goetghebeur (2001), with a line per model.
    An arrow marks an infinite value.

    Parameters
    ----------
    problems : IncompleteTable, BRDTable, or a list of them
        An `IncompleteTable` adds its simple estimates. A `BRDTable` adds models 1 to 9, and the
        intervals of ignorance and uncertainty of models 10 to 12.
    estimand : str
        The estimand to show.
    marks : mapping, optional
        Further values by label, such as a result that became known later.
    ax : matplotlib.axes.Axes, optional
        Where to draw.

    Returns
    -------
    matplotlib.axes.Axes
    """
    problems = problems if isinstance(problems, list) else [problems]
    if not problems or not all(isinstance(p, IncompleteTable | BRDTable) for p in problems):
        raise InputError("number_line takes an IncompleteTable, a BRDTable, or a list of them.")
    points = {}
    spans = {}
    worst: list[Any] = []
    for problem in problems:
        check_choice("estimand", estimand, problem.estimands)
        if isinstance(problem, IncompleteTable):
            simple = problem.simple_estimates()[estimand]
            points |= {label: simple[row] for row, label in _SIMPLE.items() if row in simple}
            worst = worst or [simple["least"], simple["greatest"]]
            continue
        for model in range(1, 10):
            fitted = problem.with_model(model).estimate(interval="wald")
            points[f"BRD{model}"] = fitted.loc[estimand, "estimate"]
        for model in (10, 11, 12):
            bounds = problem.with_model(model).bounds().loc[estimand]
            spans[f"Model {model}"] = bounds[["lower", "upper"]]
        worst = worst or list(spans["Model 12"].reindex(["worst_case"]).to_numpy()[0])

    shown = [span.loc[list(_WIDTHS)].to_numpy().ravel() for span in spans.values()]
    edges = _edges(np.hstack([*points.values(), *shown, worst, *(marks or {}).values()]))
    ax = axes(ax, (6.8, 1.5 + 0.25 * (len(points) + len(spans))))
    ax.plot(list(points.values()), range(len(points)), "o", color=COLOURS["ignorable"], ms=5)
    for row, value in enumerate(points.values()):
        _mark_infinite(ax, [value], row, edges, COLOURS["ignorable"])
    for row, (label, bounds) in enumerate(spans.items(), len(points)):
        for method, width in _WIDTHS.items():
            legend = f"Interval of {method}" if label == "Model 10" else ""
            ends = bounds.loc[method].to_numpy()
            lower, upper = np.clip(ends, *edges)
            ax.hlines(row, lower, upper, COLOURS["bounds"], lw=width, label=legend)
            _mark_infinite(ax, ends, row, edges, COLOURS["bounds"])
    for i, end in enumerate(filter(np.isfinite, worst)):
        ax.axvline(end, color="0.4", ls="--", lw=1, label=None if i else "Worst-case bounds")
    for i, (label, value) in enumerate((marks or {}).items()):
        style = ("-", ":", "-.")[i % 3]
        ax.axvline(value, color=COLOURS["posterior"], ls=style, lw=1.2, label=plain(label))
    ax.set_yticks(range(len(points) + len(spans)), [*points, *spans])
    ax.set_ylim(len(points) + len(spans) - 0.3, -0.7)
    ax.grid(axis="y", color="0.92")
    ax.set_axisbelow(True)
    ax.set_xlabel(plain(estimand))
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False, fontsize="small")
    return ax


def _edges(values: Array) -> tuple[float, float]:
    """Return where to draw minus and plus infinity: a little beyond every finite value."""
    finite = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
    room = 0.15 * (np.ptp(finite) or 1.0)
    return finite.min() - room, finite.max() + room


def _mark_infinite(
    ax: Axes, values: Iterable[float], row: int, edges: tuple[float, float], colour: str
) -> None:
    for value in filter(np.isinf, values):
        ax.plot(np.clip(value, *edges), row, ">" if value > 0 else "<", color=colour, ms=9)
