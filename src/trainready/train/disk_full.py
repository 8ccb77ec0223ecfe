"""Detects that a full disk stopped a run. Libraries report that in many ways, or just crash."""

from __future__ import annotations

import re
import shutil
from contextlib import suppress
from pathlib import Path

from trainready.core.disk_space import existing
from trainready.core.home import Home

_FULL_BYTES = 2**20
_FULL_DISK_MESSAGES = r"No space left on device|Disk quota exceeded|not enough space on the disk"


def says_full(text: str) -> bool:
    """Returns whether an error message is about a full disk."""
    return bool(re.search(_FULL_DISK_MESSAGES, text, re.IGNORECASE))


def explain_full(home: Home, output: str, reported: str) -> tuple[str, str] | None:
    """Returns the cause and a hint, if one of the run's disks is full or the `reported` error says so."""
    places = [
        (output, "put `--output` on a larger disk"),
        (str(home.root), "set TRAINREADY_HOME, where the tokenised data goes, to a larger disk"),
    ]
    for path, alternative in places:
        with suppress(OSError):
            if path and shutil.disk_usage(existing(Path(path))).free < _FULL_BYTES:
                return f"the disk that holds {path} is full", f"free some space, or {alternative}"
    if says_full(reported):  # a quota, or another disk such as the Hub cache's
        return f"a disk is full: {reported}", "free some space, then run it again"
    return None
