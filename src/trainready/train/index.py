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
from trainready.train.paths import local_inputs
from trainready_runtime.core.protocol import IMAGE_FOLDERS
from trainready_runtime.core.settings import Settings


class Entry(Struct):
    """A run's folder, and what the last command that trained it was allowed to read and run.

    `run.json` cannot vouch for that, since it may have been copied from elsewhere or edited.
    """

    path: str
    inputs: list[str] | None = None  # real paths; None if studio confined the command to its folders
    remote_code: str | None = None  # the model that had `--trust-remote-code`

    def allows_inputs(self, settings: Settings) -> bool:
        return self.inputs is not None and set(_real_inputs(settings)) <= set(self.inputs)

    def allows_code(self, settings: Settings) -> bool:
        return not settings.trust_remote_code or settings.model == self.remote_code


def _real_inputs(settings: Settings) -> list[str]:
    return [os.path.realpath(path) for path in local_inputs(settings)]


def _folder(home: Home) -> Path:
    return home.studio / "runs"


def _file(home: Home, run: Path) -> Path:
    return _folder(home) / f"{hashlib.sha256(os.fsencode(run)).hexdigest()[:16]}.json"


def note(home: Home, run: Path, settings: Settings) -> None:
    """Adds a run to the index, with the settings of the command that trains it."""
    entry = Entry(str(run))
    if IMAGE_FOLDERS not in os.environ:
        entry.inputs = _real_inputs(settings)
    if settings.trust_remote_code:
        entry.remote_code = settings.model
    write(home, entry)


def write(home: Home, entry: Entry) -> None:
    """Each run has its own file, so no lock is needed. Errors are ignored."""
    with suppress(OSError, UnicodeError):
        _folder(home).parent.mkdir(mode=0o700, exist_ok=True)
        _folder(home).mkdir(exist_ok=True)
        documents.write(_file(home, Path(entry.path)), entry)


def read(home: Home, run: Path) -> Entry | None:
    with suppress(TrainreadyError):
        return documents.read(_file(home, run), Entry, Damaged, "")
    return None


def forget(home: Home, run: Path) -> None:
    _file(home, run).unlink(missing_ok=True)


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
