"""Computes stamps: short texts that change whenever the inputs of a slow result change.

The page polls a stamp, which is cheap, and discards a result that was computed under another one.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from trainready.core.errors import TrainreadyError
from trainready.core.home import Home
from trainready.env.store import state

MAX_FILES = 2000  # of each folder, so that polling stays quick


def stamp(paths: Iterable[Path], *values: object) -> str:
    """Returns a hash of the values, and of the names, sizes and times of the files at or under `paths`."""
    versions = [_version(file) for path in paths for file in islice(_files(path), MAX_FILES)]
    return hashlib.sha256(ascii((versions, values)).encode()).hexdigest()[:16]


def environment_stamp(home: Home) -> str:
    """Returns a stamp of the active environment: its records, its Python and which packages it has."""
    try:
        generation = state.active_generation(home)
    except TrainreadyError as error:
        return stamp([home.state], error.message)
    patterns = ("lib/python*/site-packages/*", "Lib/site-packages/*")
    names = {entry.name for pattern in patterns for entry in generation.venv.glob(pattern)}
    files = [home.state, generation.record_file, generation.evidence_file, generation.python]
    return stamp(files, sorted(names - {"__pycache__"}))


def modified(path: Path) -> float:
    """Returns when a file was last written, or 0 if it is missing."""
    with suppress(OSError):
        return path.stat().st_mtime
    return 0


def _version(file: Path) -> tuple[object, ...]:
    with suppress(OSError):
        status = file.stat()
        return str(file), status.st_size, status.st_mtime_ns, status.st_ino
    return (str(file),)


def _files(path: Path) -> Iterator[Path]:
    """Yields a file, or a folder's files. It skips hidden folders and nested runs, which keep changing."""
    if not path.is_dir():
        yield path
    for parent, folders, names in os.walk(path):
        visible = (name for name in folders if not name.startswith("."))
        folders[:] = sorted(name for name in visible if not os.path.lexists(Path(parent, name, "run.json")))
        yield from (Path(parent, name) for name in sorted(names))
