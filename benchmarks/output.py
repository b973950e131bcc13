"""Markdown tables, printed a row at a time."""


def row(*cells):
    print("| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |", flush=True)


def header(*titles):
    row(*titles)
    row(*["---"] * len(titles))


def number(value):
    """Show three significant figures; text stays as it is, and a missing value is blank."""
    if value is None or isinstance(value, str):
        return value or ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
