"""File locks between trainready's processes. A command that has to wait for one says so."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

QUIET_SECONDS = 1  # a shorter wait is not worth a message


@contextmanager
def locked(path: Path, say: Callable[[str], None], doing: str) -> Iterator[None]:
    """Holds the lock, after waiting as long as it takes. `doing` is what its other holders do."""
    lock = filelock.FileLock(path)
    try:
        held = lock.acquire(timeout=QUIET_SECONDS)
    except filelock.Timeout:
        say(f"Waiting for another trainready, which is {doing}")
        held = lock.acquire()
    with held:
        yield


def is_locked(path: Path) -> bool:
    """Whether a running process holds the lock."""
    if not path.exists():
        return False
    try:
        with filelock.FileLock(path, timeout=0):
            return False
    except filelock.Timeout:
        return True
