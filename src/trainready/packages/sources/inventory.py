"""The record of the files that trainready put into the home's wheelhouse, where users may put wheels too."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from trainready.core import documents
from trainready.core.errors import Damaged, TrainreadyError

NAME = ".trainready-downloads.json"
_writing = threading.Lock()  # downloads end side by side


class Inventory(Struct, frozen=True):
    sha256: dict[str, str]  # by file name


def read(folder: Path) -> dict[str, str] | None:
    """The hashes by file name. None where the record is missing or damaged."""
    with suppress(Damaged):
        return documents.read(folder / NAME, Inventory, Damaged, "").sha256
    return None


def write(folder: Path, hashes: Mapping[str, str]) -> None:
    documents.write(folder / NAME, Inventory(dict(hashes)))


def add(folder: Path, name: str, sha256: str) -> None:
    """Records a file, unless the folder keeps no record, as a temporary one does not."""
    with _writing:
        hashes = read(folder)
        if hashes is not None:
            write(folder, hashes | {name: sha256})


def require_replaceable(path: Path) -> None:
    """Refuses to write over a file that trainready did not put there."""
    hashes = read(path.parent)
    if hashes is not None and path.exists() and path.name not in hashes:
        raise TrainreadyError(
            f"{path} is not the file of that name that is needed, and trainready did not put it there",
            hint="move it out of that folder, then run this command again",
        )
