"""Writing a file so that a failure leaves the old one intact."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

from bayes_sens._errors import InputError


@contextmanager
def replacing(path: str | PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path, and move what was written there into place on success."""
    target = Path(path).resolve()
    if target.is_dir() or not target.parent.is_dir():
        raise InputError(f"Cannot write {str(path)!r}: give a file's name in a folder that exists.")
    with TemporaryDirectory(dir=target.parent, prefix=".") as folder:
        temporary = Path(folder) / target.name
        yield temporary
        temporary.replace(target)
