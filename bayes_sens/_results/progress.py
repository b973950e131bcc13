"""Progress bars that appear only when the work is long."""

from collections.abc import Iterable

from tqdm import tqdm

DELAY = 2.0  # Seconds.


def progress[T](items: Iterable[T], label: str, show: bool = True) -> Iterable[T]:
    """Iterate, with a bar on standard error once the work has taken a while."""
    return tqdm(items, desc=label, delay=DELAY, leave=False) if show else items
