"""Text and HTML displays of problems and fits."""

from collections.abc import Mapping
from html import escape
from textwrap import fill

from bayes_sens._core.terms import Estimand, Outline, Parameter
from bayes_sens._priors.distribution import show_numbers
from bayes_sens._results.wording import sentence

type Sections = Mapping[str, Mapping[str, str]]

MOST_ITEMS = 30  # In one section of a display; a report lists all.
_CELL = "text-align:left;vertical-align:top;padding:0.15em 0.6em"


def _parameter(parameter: Parameter) -> str:
    null = (
        "Estimated unless given" if parameter.optional else f"Null {show_numbers(parameter.null)}"
    )
    low, high = (show_numbers(end) for end in parameter.range)
    return f"{parameter.meaning.rstrip('.')}. {null}; range {low} to {high}."


def _estimand(estimand: Estimand) -> str:
    return estimand.meaning + " (held as a log, and shown as a ratio)" * estimand.ratio


def sections(outline: Outline, priors: Mapping[str, str]) -> dict[str, Mapping[str, str]]:
    """Describe a problem, under headings."""
    return {
        "Data": outline.facts,
        "Estimands": {name: _estimand(e) for name, e in outline.estimands.items()},
        "Sensitivity parameters": {k: _parameter(p) for k, p in outline.parameters.items()},
        "Priors": priors,
    }


def _shortened(parts: Sections) -> Sections:
    def shorten(items: Mapping[str, str]) -> dict[str, str]:
        more = {"...": f"and {len(items) - MOST_ITEMS} more"} if len(items) > MOST_ITEMS else {}
        return dict(list(items.items())[:MOST_ITEMS]) | more

    return {k: items if k == "Priors" else shorten(items) for k, items in parts.items() if items}


def as_text(outline: Outline, priors: Mapping[str, str], further: Sections | None = None) -> str:
    """Describe a problem or a fit in plain text."""

    def wrap(text: str, indent: str = "") -> str:
        return fill(text, 100, initial_indent=indent, subsequent_indent=indent + "    ")

    lines = [outline.title, wrap(f"Assumption: {sentence(outline.assumption)}")]
    for heading, items in _shortened({**sections(outline, priors), **(further or {})}).items():
        lines += [heading, *(wrap(f"{name}: {text}", "  ") for name, text in items.items())]
    return "\n".join([*lines, *map(wrap, outline.remarks)])


def html_rows(items: Mapping[str, str]) -> str:
    """Write names and their descriptions as the rows of a table."""
    return "".join(
        f'<tr><td style="{_CELL}"><code>{escape(str(name))}</code></td>'
        f'<td style="{_CELL}">{escape(str(text))}</td></tr>'
        for name, text in items.items()
    )


def as_html(outline: Outline, priors: Mapping[str, str], further: Sections | None = None) -> str:
    """Describe a problem or a fit in HTML."""
    rows = "".join(
        f'<tr><th colspan="2" style="{_CELL}">{heading}</th></tr>{html_rows(items)}'
        for heading, items in _shortened({**sections(outline, priors), **(further or {})}).items()
    )
    remarks = "".join(f"<p>{escape(remark)}</p>" for remark in outline.remarks)
    return (
        f"<div><p><strong>{escape(outline.title)}</strong></p>"
        f"<p>Assumption: {escape(sentence(outline.assumption))}</p>"
        f"<table>{rows}</table>{remarks}</div>"
    )
