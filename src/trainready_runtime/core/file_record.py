"""A JSON file that lists the files that trainready wrote in a folder, each with a hash of its content.

trainready deletes or replaces only files that are recorded and unchanged. Runs, exports and the wheelhouse
each keep such a record. Names are relative to the record's folder, with `/`, so a record stays valid in a
copy of the folder. The caller makes sure that only one process writes at a time.

The manager imports this module too, so it uses only the standard library.
"""

from __future__ import annotations

import errno
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainready_runtime.core.fingerprints import file_fingerprint
from trainready_runtime.core.storage import replace_file

FORMAT = 1
GROWING = "growing"  # in place of a hash, it matches any content

Entries = dict[str, list[str]]
"""The hashes of each file. A file has two while it is being replaced, so it stays ours after a crash."""


@dataclass(frozen=True)
class FileRecord:
    path: Path
    hash_file: Callable[[Path], str] = file_fingerprint

    def document(self) -> dict[str, Any]:
        """Returns the whole record, or nothing if it is missing, damaged or from a newer release."""
        document = self._load()
        return document if document.get("format") == FORMAT else {}

    def read(self) -> Entries | None:
        """Returns the entries, or None if there are none to read. A newer release's record lists no file."""
        if self._is_newer():
            return {}
        try:
            return {name: list(hashes) for name, hashes in self.document()["files"].items()}
        except (KeyError, TypeError, AttributeError):
            return None

    def write(self, entries: Entries, **other_fields: object) -> None:
        if self._is_newer():
            raise PermissionError(errno.EPERM, "A newer trainready wrote it", str(self.path))
        text = json.dumps({"format": FORMAT, "files": entries, **other_fields}, indent=2, sort_keys=True)
        replace_file(self.path, f"{text}\n".encode())

    def is_unchanged(self, name: str, entries: Entries) -> bool:
        """Returns whether a file is among the entries, and still has one of its hashes."""
        folder = self.path.parent
        path, hashes = folder / name, entries.get(name)
        try:
            # We write no links, and a record that came with a folder must not reach outside it.
            is_inside = path.resolve() == folder.resolve() / name and not Path(name).is_absolute()
            if not hashes or not is_inside or not path.is_file():
                return False
            return GROWING in hashes or self.hash_file(path) in hashes
        except (OSError, RuntimeError, ValueError):
            return False

    def _is_newer(self) -> bool:
        number = self._load().get("format")
        return isinstance(number, int) and number > FORMAT

    def _load(self) -> dict[str, Any]:
        try:
            document = json.loads(self.path.read_bytes())
        except (OSError, ValueError, RecursionError):
            return {}
        return document if isinstance(document, dict) else {}
