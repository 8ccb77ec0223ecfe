"""Computes stamps: short texts that change whenever the inputs of a slow result change.

The page polls a stamp, which is cheap, and discards a result that was computed under another one.
"""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from trainready.core.errors import TrainreadyError
from trainready.core.home import Home
from trainready.env.store import state
from trainready_runtime.core.image_log import changed_images

MAX_FILES = 2000  # of each folder, so that polling stays quick


def stamp(paths: Iterable[Path], *values: object) -> str:
    """Returns a hash of the values, and of the names, sizes and times of the files at or under `paths`."""
    versions = [_version(file) for path in paths for file in islice(_files(path), MAX_FILES)]
    return hashlib.sha256(ascii((versions, values)).encode()).hexdigest()[:16]


class DataStamp(NamedTuple):
    """The stamp of a job that reads data. Only the job finds out which images the data names."""

    text: str
    image_log: Path  # where the job is to log those images


def data_stamp(paths: Iterable[Path], *values: object) -> DataStamp:
    """Like `stamp`, and it also changes with the images that a job on these inputs has logged."""
    without_images = stamp(paths, *values)
    log = Path(_image_logs().name, without_images)
    return DataStamp(stamp([], without_images, changed_images(log)), log)


@cache
def _image_logs() -> tempfile.TemporaryDirectory[str]:
    """Returns a folder that is removed when studio exits."""
    return tempfile.TemporaryDirectory(prefix="trainready-studio-", ignore_cleanup_errors=True)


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
