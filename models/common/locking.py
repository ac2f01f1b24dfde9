"""One command at a time in an output folder."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from unihead_models.errors import UserError

LOCK = ".unihead.lock"


@contextmanager
def exclusive_use(folder: Path) -> Iterator[None]:
    """Hold `folder`, or raise if another process does. The system frees a killed one's hold.

    The folder is created if need be, and removed again if nothing was written to it.
    """
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    lock = filelock.FileLock(folder / LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise UserError(
            f"Another `unihead` is writing to {folder}. Wait for it, or choose another --out."
        ) from None
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror or error}.") from error
    try:
        yield
    finally:
        with suppress(OSError):  # Removed while still held, so that nobody can win a dead file.
            (folder / LOCK).unlink()
        lock.release()
        with suppress(OSError):
            for path in created:
                path.rmdir()
