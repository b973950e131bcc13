"""Text and HTML displays of problems and fits."""

from html import escape

from bayes_sens._engine.terms import Outline


def _sections(outline: Outline, priors: dict[str, str]) -> dict[str, dict[str, str]]:
    return {
        "Data": outline.facts,
        "Estimands": {name: e.meaning for name, e in outline.estimands.items()},
        "Sensitivity parameters": {name: p.meaning for name, p in outline.parameters.items()},
        "Priors": priors,
    }


def as_text(outline: Outline, priors: dict[str, str]) -> str:
    """Describe a problem in plain text."""
    lines = [outline.title, f"Assumption: {outline.assumption}"]
    for heading, items in _sections(outline, priors).items():
        lines += [heading, *(f"  {name}: {text}" for name, text in items.items())]
    return "\n".join([*lines, *outline.remarks])


def as_html(outline: Outline, priors: dict[str, str]) -> str:
    """Describe a problem in HTML."""
    return f"<pre>{escape(as_text(outline, priors))}</pre>"
