"""Finds the interpreter of an external environment, as `--python` names it."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from trainready.core.errors import BadInput
from trainready.core.home import python_in


def find_interpreter(path: Path, *, may_be_missing: bool = False) -> Path:
    """Returns the interpreter for a path, a program's name or an environment's folder.

    Symlinks are not resolved, because a venv's Python is one. `may_be_missing` accepts a broken venv.
    """
    path = path.expanduser()
    for option in (python_in(path), path / "python.exe", path, Path(shutil.which(path) or path)):
        if option.is_file() and os.access(option, os.X_OK):
            return option.absolute()
    if may_be_missing and (path / "pyvenv.cfg").exists():
        return python_in(path).absolute()
    if may_be_missing and path.is_symlink():
        return path.absolute()
    raise BadInput(f"there is no Python at {path}", hint="name an environment's folder, or its `python`")
