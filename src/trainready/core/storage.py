"""File locks between trainready's processes. The system releases a lock when its holder dies.

Writing aside and renaming needs only the standard library, so that half of storage is shared with the
runtime: see `trainready_runtime.core.storage`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

QUIET_SECONDS = 1  # a shorter wait is not worth a message


class LockBusy(Exception):
    """Another process holds the lock."""


def try_lock(path: Path, *, wait: float = 0) -> AbstractContextManager[object]:
    """Takes a lock now, for a `with` block to release. Raises LockBusy after `wait` seconds."""
    import filelock  # slow to import, and most commands take no lock

    try:
        return filelock.FileLock(path).acquire(timeout=wait)
    except filelock.Timeout:
        raise LockBusy(str(path)) from None


@contextmanager
def locked(path: Path, say: Callable[[str], None], doing: str) -> Iterator[None]:
    """Holds a lock for the block, and waits for it as long as it takes.

    If there is a wait, the user is told through `say` what the lock's holder is `doing`.
    """
    try:
        lock = try_lock(path, wait=QUIET_SECONDS)
    except LockBusy:
        say(f"Waiting for another trainready, which is {doing}")
        lock = try_lock(path, wait=-1)  # filelock's value for no limit
    with lock:
        yield


def is_locked(path: Path) -> bool:
    """Returns whether a running process holds the lock."""
    if not path.exists():
        return False
    try:
        with try_lock(path):
            return False
    except LockBusy:
        return True
