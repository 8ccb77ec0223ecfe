"""Detects drives that are mounted `noexec`, as the homes and scratch drives of clusters often are."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from trainready.core.errors import TrainreadyError


def is_noexec(path: Path) -> bool:
    """Returns whether a path, which need not exist yet, is on such a drive."""
    if sys.platform == "linux":
        existing = next(each for each in (path, *path.absolute().parents) if os.path.exists(each))  # noqa: PTH110
        return bool(os.statvfs(existing).f_flag & os.ST_NOEXEC)
    return False


def require_exec(path: Path) -> None:
    if is_noexec(path):
        raise TrainreadyError(
            f"{path} is on a drive that is mounted `noexec`, so no program or library there can run",
            hint="install on another drive: set TRAINREADY_HOME, or `--venv` if you gave that",
        )
