"""Supports `--venv PATH`: generations inside a folder of the user's choice.

Links make that folder itself work as the active virtual environment.
"""

from __future__ import annotations

import os
import secrets
import sys
from contextlib import suppress
from pathlib import Path

from trainready.core.errors import BadInput, Command, Hint
from trainready.core.home import SCRIPTS
from trainready.env.store.links import leads_to, point, unlink
from trainready_runtime.core.storage import replace_file

OURS = ".trainready-environments"
LINKED_FOLDERS = (SCRIPTS, "Lib" if sys.platform == "win32" else "lib")


def require_free(place: Path) -> None:
    """Refuses a folder that holds anything that trainready did not put there."""
    if file := next((each for each in place.parents if each.is_file()), None):
        raise BadInput(f"{file} is a file, so no folder can be made in it", hint="name a new or empty folder")
    if _is_taken(place):
        hint: Hint = "name a new or empty folder"
        if (place / "pyvenv.cfg").exists() or (place / "conda-meta").exists():
            hint = (Command("doctor", "--python", str(place), "--fix"), " repairs it")
        raise BadInput(f"{place} exists, and trainready did not make it", hint=hint)


def _is_taken(place: Path) -> bool:
    if (place / OURS).is_dir():  # it is ours, unless a real folder has replaced one of our links
        paths = [place.resolve() / name for name in LINKED_FOLDERS]
        return any(path.exists() and path.resolve() == path for path in paths)
    if place.is_dir():
        return any(place.iterdir())
    return os.path.lexists(place)


def new_venv(place: Path, number: int) -> Path:
    """Returns the path for a new generation's virtual environment inside the user's folder."""
    require_free(place)
    return place / OURS / f"{number}-{secrets.token_hex(2)}"  # two homes may use the same number


def link_active(venv: Path) -> None:
    """Makes the user's folder lead to this virtual environment."""
    place = venv.parents[1]
    for name in LINKED_FOLDERS:
        point(place / name, venv / name)
    if leads_to(place / SCRIPTS, venv / SCRIPTS):  # without the links it has no Python
        replace_file(place / "pyvenv.cfg", (venv / "pyvenv.cfg").read_bytes())


def unlink_active(venv: Path) -> None:
    """Removes the links in the user's folder, if they lead to this virtual environment."""
    if venv.parent.name != OURS:
        return
    place = venv.parents[1]
    if (place / SCRIPTS).resolve().is_relative_to(venv.resolve()):
        for name in LINKED_FOLDERS:
            unlink(place / name)
        (place / "pyvenv.cfg").unlink(missing_ok=True)


def remove_if_empty(venv: Path) -> None:
    """Removes the user's folder after its last virtual environment, if nothing else is in it."""
    if venv.parent.name == OURS:
        with suppress(OSError):
            venv.parent.rmdir()
            venv.parents[1].rmdir()
