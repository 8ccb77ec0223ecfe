"""Registers an environment as a Jupyter kernel. This is the only file of a profile outside the home."""

from __future__ import annotations

import json
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from trainready.core.home import SCRIPTS, Home, python_in
from trainready.env.store import links
from trainready_runtime.core.storage import replace_file


def kernels_folder() -> Path:
    """Returns the folder in which Jupyter looks for the user's kernels."""
    if named := os.environ.get("JUPYTER_DATA_DIR"):
        return Path(named).expanduser() / "kernels"
    if sys.platform == "darwin":
        return Path.home() / "Library/Jupyter/kernels"
    data = os.environ.get("APPDATA" if sys.platform == "win32" else "XDG_DATA_HOME")
    return Path(data or Path.home() / ".local/share", "jupyter/kernels")


def _folder(home: Home) -> Path:
    return kernels_folder() / "-".join(filter(None, ["trainready", home.name]))


def is_registered(home: Home) -> bool:
    with suppress(OSError, ValueError, LookupError, TypeError):
        spec = json.loads((_folder(home) / "kernel.json").read_bytes())
        return bool(spec["metadata"]["trainready_home"] == str(home.root))
    return False


def register(home: Home, active_venv: Path) -> Path:
    """Writes the kernel's spec, and returns its folder."""
    folder = links.or_target(home.current, active_venv)
    venv = str(folder).replace("$", "$$")  # Jupyter fills in variables
    spec = {
        "env": {"PATH": f"{Path(venv, SCRIPTS)}{os.pathsep}${{PATH}}", "VIRTUAL_ENV": venv},  # for `!pip`
        "argv": [str(python_in(folder)), "-m", "ipykernel_launcher", "-f", "{connection_file}"],
        "display_name": f"trainready ({home.name})" if home.name else "trainready",
        "language": "python",
        "metadata": {"trainready_home": str(home.root)},
    }
    _folder(home).mkdir(parents=True, exist_ok=True)
    replace_file(_folder(home) / "kernel.json", json.dumps(spec, indent=2).encode())
    return _folder(home)


def unregister(home: Home) -> None:
    if is_registered(home):
        shutil.rmtree(_folder(home), ignore_errors=True)
