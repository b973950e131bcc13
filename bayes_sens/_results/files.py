"""Writing a file so that a failure leaves the old one intact."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from bayes_sens._core.errors import InputError


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path, and move what was written there into place on success.

    A file that is replaced keeps its permissions, and a read-only one is refused.
    """
    target = Path(path).resolve()
    old = target.stat() if target.is_file() else None
    if (target.exists() and not old) or not target.parent.is_dir():
        raise InputError(f"Cannot write {str(path)!r}: give a file's name in a folder that exists.")
    if old and not (old.st_mode & stat.S_IWUSR and os.access(target, os.W_OK)):
        raise InputError(f"{str(path)!r} is read-only. Give another name, or make it writable.")
    with TemporaryDirectory(dir=target.parent, prefix=".") as folder:
        temporary = Path(folder) / target.name
        yield temporary
        if old:
            with suppress(AttributeError, OSError):  # Owners are kept where the system allows it.
                os.chown(temporary, -1, old.st_gid)
                os.chown(temporary, old.st_uid, -1)
            temporary.chmod(stat.S_IMODE(old.st_mode))
        temporary.replace(target)
