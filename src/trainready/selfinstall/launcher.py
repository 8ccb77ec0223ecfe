"""Writes the `trainready` command, a small script or program that starts the active manager."""

from __future__ import annotations

import os
import re
import shlex
import sys
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from trainready.core import documents
from trainready.core.errors import BadInput, Damaged
from trainready.core.home import Home
from trainready.selfinstall import executable
from trainready_runtime.core.storage import replace_file

SIGNATURE = "Written by the trainready installer"
GONE = "error: the Python that trainready runs on is gone"
REINSTALL = "hint: run the trainready installer again; your environments are kept"


class Installation(Struct, frozen=True):
    """Which copy of the manager is active, and where its launcher is."""

    manager: str  # the name of its folder
    launcher: str
    previous: str | None = None


def read_installation(home: Home) -> Installation | None:
    with suppress(Damaged):
        return documents.read(home.manager, Installation, Damaged, "run the installer again")
    return None


def installed(home: Home) -> Path | None:
    """Returns the path of the installed launcher, if any."""
    installation = read_installation(home)
    return Path(installation.launcher) if installation else None


def location(home: Home) -> Path:
    """Returns where the launcher should be written."""
    name = "trainready.exe" if sys.platform == "win32" else "trainready"
    if named := os.environ.get("TRAINREADY_BIN_DIR"):
        return Path(named).expanduser().absolute() / name
    if earlier := installed(home):
        return earlier.with_name(name)
    usual = home.root / "bin" if sys.platform == "win32" else Path.home() / ".local/bin"
    return usual / name


def is_ours(path: Path) -> bool:
    if path.suffix == ".exe":
        return executable.is_ours(path)
    with suppress(OSError), path.open("rb") as file:
        return SIGNATURE.encode() in file.read(200)
    return False


def script(home: Home, python: Path) -> bytes:
    root, interpreter = shlex.quote(str(home.root)), shlex.quote(str(python))
    return os.fsencode(
        f"#!/bin/sh\n# {SIGNATURE}.\n"
        f'[ -n "${{TRAINREADY_HOME:-}}" ] || export TRAINREADY_HOME={root}\n'
        f"[ -x {interpreter} ] || {{ printf '{GONE}\\n\\n{REINSTALL}\\n' >&2; exit 1; }}\n"
        f'exec {interpreter} -I -X utf8 -m trainready "$@"\n'
    )


def write(path: Path, home: Home, python: Path) -> None:
    if os.path.lexists(path) and not is_ours(path):
        hint = "move it away, or set TRAINREADY_BIN_DIR to another folder"
        raise BadInput(f"{path} exists, and is not trainready's launcher", hint=hint)
    path.parent.mkdir(parents=True, exist_ok=True)
    if sys.platform == "win32":
        executable.write(path, python)
        batch_file = path.with_suffix(".cmd")  # the first release's launcher, which names an older manager
        if is_ours(batch_file):
            batch_file.unlink()
    else:
        replace_file(path, script(home, python), mode=0o777)


def quoted(path: Path) -> str:
    """Quotes a program's path: for PowerShell on Windows, and for sh elsewhere."""
    if sys.platform != "win32":
        return shlex.quote(str(path))
    if re.fullmatch(r"[\w:\\.-]+", str(path)):
        return str(path)
    return "& '" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", str(path)) + "'"


def serves(path: Path, home: Home) -> bool:
    """Returns whether the launcher at `path` starts this home's manager."""
    installation = read_installation(home)
    return installation is not None and installation.manager.encode() in path.read_bytes()
