"""Records which files trainready downloaded into the wheelhouse, since users may put wheels there too."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from pathlib import Path

from trainready.core.errors import TrainreadyError
from trainready_runtime.core.file_record import FileRecord

NAME = ".trainready-downloads.json"
_writing = threading.Lock()  # downloads run in parallel


def read(folder: Path) -> dict[str, str] | None:
    """Returns the hashes by file name, or None if the record is missing or damaged."""
    entries = FileRecord(folder / NAME).read()
    if entries is None:
        return None
    return {name: hashes[0] for name, hashes in entries.items() if hashes}


def write(folder: Path, hashes: Mapping[str, str]) -> None:
    FileRecord(folder / NAME).write({name: [sha256] for name, sha256 in hashes.items()})


def add(folder: Path, name: str, sha256: str) -> None:
    """Records a file. Does nothing in a folder without a record, such as a temporary one."""
    with _writing:
        hashes = read(folder)
        if hashes is not None:
            write(folder, hashes | {name: sha256})


def require_replaceable(path: Path) -> None:
    """Refuses to overwrite a file that trainready did not put there."""
    hashes = read(path.parent)
    if hashes is not None and path.exists() and path.name not in hashes:
        raise TrainreadyError(
            f"{path} is not the file of that name that is needed, and trainready did not put it there",
            hint="move it out of that folder, then run this command again",
        )
