"""Telling when a full disk is what stopped a run. Libraries report it in many ways, or die of it."""

from __future__ import annotations

import re
import shutil
from contextlib import suppress
from pathlib import Path

from trainready.core.disk_space import existing
from trainready.core.home import Home

_FULL_BYTES = 2**20
_WORDS = r"No space left on device|Disk quota exceeded|not enough space on the disk"


def says_full(text: str) -> bool:
    return bool(re.search(_WORDS, text, re.IGNORECASE))


def explain_full(home: Home, output: str, reported: str) -> tuple[str, str] | None:
    """The cause and the next step, if a disk of the run is full or the error that was `reported` says so."""
    places = [
        (output, "put `--output` on a larger disk"),
        (str(home.root), "set TRAINREADY_HOME, where the tokenised data goes, to a larger disk"),
    ]
    for path, other_way in places:
        with suppress(OSError):
            if path and shutil.disk_usage(existing(Path(path))).free < _FULL_BYTES:
                return f"the disk that holds {path} is full", f"free some space, or {other_way}"
    if says_full(reported):  # a quota, or another disk such as the Hub cache's
        return f"a disk is full: {reported}", "free some space, then run it again"
    return None
