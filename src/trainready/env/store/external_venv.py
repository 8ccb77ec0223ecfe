"""`--venv PATH`: generations in a folder of the user's choice, which itself looks like the active one."""

from __future__ import annotations

import os
import secrets
import shlex
import sys
from contextlib import suppress
from pathlib import Path

from trainready.core.errors import BadInput
from trainready.core.home import SCRIPTS
from trainready.env.store.links import leads_to, point, unlink
from trainready_runtime.core.storage import replace_file

OURS = ".trainready-environments"
DOORS = (SCRIPTS, "Lib" if sys.platform == "win32" else "lib")


def require_free(place: Path) -> None:
    if file := next((each for each in place.parents if each.is_file()), None):
        raise BadInput(f"{file} is a file, so no folder can be made in it", hint="name a new or empty folder")
    if (place / OURS).is_dir():
        taken = [
            name
            for name in DOORS
            if (place / name).exists() and (place / name).resolve() == place.resolve() / name
        ]
    else:
        taken = (
            [path.name for path in place.iterdir()]
            if place.is_dir()
            else [place.name] * os.path.lexists(place)
        )
    if taken:
        is_venv = (place / "pyvenv.cfg").exists() or (place / "conda-meta").exists()
        hint = (
            f"`trainready doctor --python {shlex.quote(str(place))} --fix` mends it"
            if is_venv
            else "name a new or empty folder"
        )
        raise BadInput(f"{place} exists, and trainready did not make it", hint=hint)


def new_venv(place: Path, number: int) -> Path:
    require_free(place)
    return place / OURS / f"{number}-{secrets.token_hex(2)}"  # two homes may count alike


def link_active(venv: Path) -> None:
    place = venv.parents[1]
    for name in DOORS:
        point(place / name, venv / name)
    if leads_to(place / SCRIPTS, venv / SCRIPTS):  # or it would pose as an environment, with no Python
        replace_file(place / "pyvenv.cfg", (venv / "pyvenv.cfg").read_bytes())


def close_doors(venv: Path) -> None:
    """Removes the links in the user's folder, if they lead to this virtual environment."""
    if venv.parent.name != OURS:
        return
    place = venv.parents[1]
    if (place / SCRIPTS).resolve().is_relative_to(venv.resolve()):
        for name in DOORS:
            unlink(place / name)
        (place / "pyvenv.cfg").unlink(missing_ok=True)


def remove_if_empty(venv: Path) -> None:
    """After the last virtual environment, the user's folder goes if nothing else is in it."""
    if venv.parent.name == OURS:
        with suppress(OSError):
            venv.parent.rmdir()
            venv.parents[1].rmdir()
