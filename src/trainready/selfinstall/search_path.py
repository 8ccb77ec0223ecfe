"""Changes the user's PATH, in a shell's startup file or in the registry. Callers ask for consent first."""

from __future__ import annotations

import os
import sys
from pathlib import Path

if sys.platform == "win32":
    from trainready.selfinstall.registry import add, profile, remove, was_added
else:
    from trainready.selfinstall.shell_rc import add, profile, remove, was_added

__all__ = ["add", "has", "profile", "remove", "was_added"]


def has(folder: Path) -> bool:
    """Returns whether a folder is on this process's PATH."""
    return any(Path(entry) == folder for entry in os.environ.get("PATH", "").split(os.pathsep))
