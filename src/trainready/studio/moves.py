"""Updates the paths in stored JSON after a file or a folder has moved."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from trainready_runtime.core.stages import read_object
from trainready_runtime.core.storage import replace_file


def is_within(text: object, place: Path) -> bool:
    """Returns whether a value is the path of `place`, or of something in it."""
    return isinstance(text, str) and f"{text}{os.sep}".startswith(f"{place}{os.sep}")


def relocated(value: Any, old: Path, new: Path) -> Any:
    """Returns a JSON value in which every path at or under `old` is under `new`."""
    if isinstance(value, dict):
        return {key: relocated(each, old, new) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [relocated(each, old, new) for each in value]
    return f"{new}{value.removeprefix(str(old))}" if is_within(value, old) else value


def relocate_in(file: Path, old: Path, new: Path) -> bool:
    """Updates the paths in a JSON file, and returns whether there were any.

    The file keeps its modification time, by which other files' ages are judged.
    """
    document = read_object(file)
    updated = relocated(document, old, new)
    if updated == document:
        return False
    before = file.stat()
    replace_file(file, f"{json.dumps(updated, indent=2)}\n".encode())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    return True
