"""Writes files and folders aside and then renames them, so that readers never see half of one.

The manager imports this module too, so it uses only the standard library. The manager's own
`core/storage.py` adds locks.
"""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

STAGING_SUFFIX = ".part"
# On Windows a virus scanner or a reader can keep either file open for a moment.
_RETRY_PAUSES = (0.05, 0.2, 0.5, 1, 2) if os.name == "nt" else ()


def rename(source: Path, target: Path) -> None:
    """Moves a file or a folder, replacing a file at `target`. On Windows a refusal is retried."""
    for pause in _RETRY_PAUSES:
        try:
            source.replace(target)
            return
        except PermissionError:
            time.sleep(pause)
    source.replace(target)


def replace_file(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Writes a file so that readers see the old content or the new, even after a crash or a power cut."""
    staging = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(staging, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        rename(staging, path)
    finally:
        staging.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    """Calls fsync on a file, or on every file under a folder."""
    for each in (path, *path.rglob("*")):
        if each.is_file() and not each.is_symlink():
            # Windows needs the file open for writing, which a read-only file refuses.
            with suppress(PermissionError), each.open("rb+") as file:
                os.fsync(file.fileno())


@contextmanager
def staged_file(target: Path) -> Iterator[Path]:
    """Yields a path to write, which replaces `target` if the block succeeds. The caller holds a lock."""
    staging = target.with_name(target.name + STAGING_SUFFIX)
    try:
        yield staging
        flush_to_disk(staging)
        rename(staging, target)
    finally:
        staging.unlink(missing_ok=True)


@contextmanager
def staged_directory(target: Path, *, concurrent: bool = False) -> Iterator[Path]:
    """Yields an empty folder, which is renamed to `target` if the block succeeds and deleted otherwise.

    By default the caller holds a lock, and the folder that a killed process left is deleted first.
    With `concurrent`, several processes may write the same content at once, and the first to finish wins.
    """
    unique = f".{os.urandom(4).hex()}" if concurrent else ""
    staging = target.with_name(target.name + unique + STAGING_SUFFIX)
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        flush_to_disk(staging)
        try:
            rename(staging, target)
        except OSError:
            if not (concurrent and target.is_dir()):
                raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)
