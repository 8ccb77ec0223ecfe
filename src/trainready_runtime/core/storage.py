"""Renaming and replacing files in one step. The manager imports this too, so: standard library only."""

from __future__ import annotations

import os
import time
from pathlib import Path

# On Windows a virus scanner or a reader holds either file for a moment.
_RETRY_PAUSES = (0.05, 0.2, 0.5, 1, 2) if os.name == "nt" else ()


def rename(source: Path, target: Path) -> None:
    """Move a file or a folder, replacing a file at `target`. On Windows a refusal is retried."""
    for pause in _RETRY_PAUSES:
        try:
            source.replace(target)
            return
        except PermissionError:
            time.sleep(pause)
    source.replace(target)


def replace_file(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Write a file so that readers see the old content or the new, whenever the process or power stops."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        rename(draft, path)
    finally:
        draft.unlink(missing_ok=True)
