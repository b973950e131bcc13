"""Progress bars that appear only when the work is long."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm import tqdm

DELAY = 2.0  # Seconds.

_shown = ContextVar("progress", default=True)


@contextmanager
def progress_shown(shown: bool) -> Iterator[None]:
    """Silence every bar within, unless ``shown``."""
    token = _shown.set(shown and _shown.get())
    try:
        yield
    finally:
        _shown.reset(token)


def progress[T](items: list[T], label: str) -> Iterable[T]:
    """Iterate, with a bar on standard error once the work has taken a while."""
    shown = _shown.get() and len(items) > 1
    return tqdm(items, desc=label, delay=DELAY, leave=False) if shown else items
