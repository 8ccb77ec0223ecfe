"""An index of this home's runs, for listing them. It may name folders that are gone."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from trainready.core import documents
from trainready.core.errors import Damaged, TrainreadyError
from trainready.core.home import Home


class Entry(Struct):
    path: str


def _folder(home: Home) -> Path:
    return home.studio / "runs"


def _file(home: Home, run: Path) -> Path:
    return _folder(home) / f"{hashlib.sha256(os.fsencode(run)).hexdigest()[:16]}.json"


def note(home: Home, run: Path) -> None:
    """Adds a run to the index. Each has its own file, so no lock is needed. Errors are ignored."""
    with suppress(OSError, UnicodeError):
        _folder(home).parent.mkdir(mode=0o700, exist_ok=True)
        _folder(home).mkdir(exist_ok=True)
        documents.write(_file(home, run), Entry(str(run)))


def forget(home: Home, run: Path) -> None:
    _file(home, run).unlink(missing_ok=True)


def move(home: Home, old: Path, new: Path) -> None:
    """Follows a renamed run, if it is in the index."""
    if _file(home, old).is_file():
        note(home, new)
        forget(home, old)


def is_noted(home: Home, folder: Path) -> bool:
    return _file(home, folder).is_file() and (folder / "run.json").is_file()


def noted(home: Home) -> list[Path]:
    """Returns the folders of the indexed runs that still exist."""
    runs = []
    for file in _folder(home).glob("*.json"):
        with suppress(TrainreadyError, OSError):
            path = Path(documents.read(file, Entry, Damaged, "").path)
            if (path / "run.json").is_file():
                runs.append(path)
    return runs
