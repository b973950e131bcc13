"""A fit as one self-contained HTML file."""

from base64 import b64encode
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from html import escape
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any, cast

from matplotlib import rc_context
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from bayes_sens._core.errors import InputError
from bayes_sens._core.progress import progress, progress_shown
from bayes_sens._figures.compare import compare
from bayes_sens._figures.sweep import sweep
from bayes_sens._figures.tipping_map import tipping_map
from bayes_sens._results import display
from bayes_sens._results.explain import explain
from bayes_sens._results.files import replacing
from bayes_sens._results.reader import Reader
from bayes_sens._results.table import Table
from bayes_sens._results.wording import MOST_NAMED, level_text, sentence

STYLE = """
body{font:16px/1.5 system-ui,sans-serif;color:#1a1a1a;background:#fff;max-width:52rem;
margin:2rem auto;padding:0 1rem;overflow-wrap:break-word}
h1{font-size:1.6rem;line-height:1.25}
h2{font-size:1.2rem;margin-top:2rem;border-bottom:1px solid #ccc;break-after:avoid}
h3{font-size:1rem;margin-bottom:.3rem;break-after:avoid}
.scroll{overflow-x:auto}
table{border-collapse:collapse;font-size:.88rem;font-variant-numeric:tabular-nums}
th,td{padding:.15em .6em;text-align:right;border-bottom:1px solid #eee}
tbody th{text-align:left;font-weight:normal;vertical-align:top}
figure{margin:1.5rem 0;break-inside:avoid}
img{max-width:100%;height:auto}
figcaption,.scroll p{font-size:.88rem;color:#444}
"""
# The browser draws the letters, and a fixed salt makes the same fit give the same file.
SVG_SETTINGS: dict[Any, str] = {"svg.fonttype": "none", "svg.hashsalt": "bayes_sens"}
NOT_IN_XML = bytes(set(range(32)) - set(b"\t\n\r"))
METHODS = {
    "ignorable": "The usual analysis, in which the assumption holds.",
    "worst_case": "Bounds that need no assumption.",
    "ignorance": "The range of the estimate over the sensitivity parameters.",
    "uncertainty": "The union of the confidence intervals over that range.",
    "uncertainty_pointwise": "A shorter interval, for the true value rather than the whole range.",
    "working_model": "The usual interval, widened for a bias too small for the data to reveal.",
    "double_variance": "The usual interval with its variance doubled.",
    "posterior": "The posterior mean, or median if noted, and the equal-tailed credible interval.",
    "ignorance_over_prior": "The range of the estimate over each prior's central interval.",
    "uncertainty_over_prior": "The union of the confidence intervals over the same.",
    "robust_posterior": "An interval that is credible under every prior on the parameters.",
}


def write_report(
    reader: Reader, path: str | PathLike[str], estimand: str | None, value: float | None
) -> Path:
    """Write the report, replacing any old file only at the end."""
    if Path(path).suffix.lower() in {".pdf", ".doc", ".docx", ".md", ".tex", ".txt"}:
        raise InputError(f"A report is HTML, so it cannot be {str(path)!r}. End its name in .html.")
    with replacing(path) as temporary, progress_shown(reader.source._posterior.progressbar):
        temporary.write_text(_page(reader, estimand, value), encoding="utf-8")
    return Path(path)


def _page(reader: Reader, estimand: str | None, value: float | None) -> str:
    fit, outline = reader.source, reader.outline
    comparison = fit.compare(**reader.options)
    present = {k: v for k, v in METHODS.items() if k in comparison.index.unique("method")}
    name = reader.estimand(estimand).name
    comparison = comparison.loc[list(dict.fromkeys([name, *outline.estimands]))]
    described = display.sections(outline, fit.priors)
    parts = {
        "Findings": explain(reader, estimand, value)._repr_html_(),
        "Figures": _figures(reader, name, value),
        "Data and assumptions": f"<p>{escape(sentence(outline.assumption))}</p>"
        + "".join(f"<h3>{k}</h3>{_listing(items)}" for k, items in described.items() if items),
        f"Comparison at the {level_text(reader.level)} level": _table(comparison)
        + f"<h3>Methods</h3>{_listing(present)}",
        "Imprecision and ignorance": _table(fit.ignorance(reader.level)),
        "Diagnostics": _diagnostics(fit.diagnose(reader.level)),
        "Reproducing this report": _listing(fit._record.sampling | fit._record.versions),
    }
    body = "\n".join(f"<h2>{heading}</h2>\n{content}" for heading, content in parts.items())
    title = escape(outline.title)
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{title}</title><style>{STYLE}</style></head>\n"
        f"<body><h1>{title}</h1>\n{body}\n</body></html>\n"
    )


def _listing(items: Mapping[str, str]) -> str:
    return f'<div class="scroll"><table>{display.html_rows(items)}</table></div>'


def _table(table: Table) -> str:
    return f'<div class="scroll">{table.as_html(max_rows=None)}</div>'


def _diagnostics(table: Table) -> str:
    """Give the columns on the priors their own table, so that both fit a printed page."""
    of_priors = table.columns.str.startswith("prior_")
    moved = Table(table.loc[:, of_priors].dropna(how="all"))
    moved.attrs = {}
    heading = "<h3>How far the data moved each prior</h3>"
    return _table(table.loc[:, ~of_priors]) + (heading + _table(moved) if len(moved) else "")


def _figures(reader: Reader, estimand: str, value: float | None) -> str:
    fit, options = reader.source, {"estimand": estimand, "value": value} | reader.options
    caption = f"The usual analysis, the bounds and the posterior for {estimand}."
    wanted = [(caption, partial(compare, fit, **options), (4.0, 3.8))]
    leading = reader.leading(reader.estimand(estimand))
    if len(reader.movers(reader.estimand(estimand))) > 1:
        caption = f"The estimate of {estimand} as two sensitivity parameters move together."
        wanted.append((caption, partial(tipping_map, fit, **options), (5.6, 4.5)))
    for name in leading[:MOST_NAMED]:
        caption = f"The estimate of {estimand} as {name} moves."
        wanted.append((caption, partial(sweep, fit, name, **options), (6.0, 3.6)))
    figures = []
    for caption, draw, size in progress(wanted, "Figures"):
        # A parameter may have no effect at the others' values, and then has no figure.
        with suppress(InputError):
            figures.append(_figure(caption, draw, size))
    return "\n".join(figures)


def _figure(caption: str, draw: Callable[..., object], size: tuple[float, float]) -> str:
    """Draw on axes of a given size, and grow the picture to hold the text around them.

    That measures the text once, where a layout engine would do so three times. Without pyplot, no
    window opens and no figure is left behind.
    """
    figure, image = Figure(figsize=size, dpi=72), BytesIO()
    FigureCanvasSVG(figure)
    figure.set_layout_engine("none")
    ax = figure.add_axes((0, 0, 1, 1))
    ax.spines[["top", "right"]].set_visible(False)
    draw(ax=ax)
    with rc_context(SVG_SETTINGS):
        around = [*ax.texts, *filter(None, [ax.get_legend()])]
        points = cast(Bbox, ax.get_tightbbox(bbox_extra_artists=around))
        inches = points.transformed(figure.dpi_scale_trans.inverted()).padded(0.1)
        figure.savefig(image, format="svg", bbox_inches=inches, metadata={"Date": None})
    svg = image.getvalue().translate(None, NOT_IN_XML)
    return (
        f'<figure><img src="data:image/svg+xml;base64,{b64encode(svg).decode()}" '
        f'width="{100 * inches.width:.0f}" alt="{escape(caption)}">'
        f"<figcaption>{escape(caption)}</figcaption></figure>"
    )
