"""Runs the manual's example of a new family, and its contract test, as they are printed."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "adding-a-family.md"

for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL):
    exec(block)
