"""Updates the manager as environments are updated: a new copy is made beside the old, and then activated."""

from __future__ import annotations

import shutil
import time
from pathlib import Path

from trainready.core import documents
from trainready.core.home import Home, python_in
from trainready.env.inspect import contents
from trainready.env.inspect.integrity import find_damage
from trainready.env.runtime_wheel import PACKAGES, content_hash, package_files
from trainready.env.store import state
from trainready.selfinstall import launcher
from trainready.selfinstall.launcher import Installation

ABANDONED_AFTER_SECONDS = 3600  # a younger copy may be one that another installer is still making


def fingerprint(venv: Path) -> tuple[object, ...]:
    """Returns a value that is equal for two copies with the same code, packages and Python."""
    site = contents.site_packages(venv)
    code = [content_hash(package_files(site / name)) for name in ("trainready", *PACKAGES)]
    return code, contents.installed_versions(site), find_damage(site).names, _base_python(venv)


def _base_python(venv: Path) -> object:
    python, settings = python_in(venv), venv / "pyvenv.cfg"
    if python.is_symlink() or not python.exists() or not settings.exists():
        return python.resolve()
    # On Windows it is no link, but a small program that reads this file.
    return [line for line in settings.read_bytes().splitlines() if line.startswith((b"home", b"version"))]


def adopt(home: Home, candidate: Path) -> str:
    """Activates a new copy of the manager, unless it is identical. Returns the active copy's name."""
    with state.exclusive(home):
        old = launcher.read_installation(home)
        path = launcher.location(home)
        if old and fingerprint(home.managers / old.manager) == fingerprint(candidate):
            new = Installation(old.manager, str(path), old.previous)
        else:
            new = Installation(candidate.name, str(path), old.manager if old else None)
        launcher.write(path, home, python_in(home.managers / new.manager))
        documents.write(home.manager, new)
        for copy in home.managers.glob("manager-*"):
            superseded = old is not None and copy.name == old.previous
            abandoned = time.time() - copy.stat().st_mtime > ABANDONED_AFTER_SECONDS
            if (superseded or abandoned) and copy.name not in (new.manager, new.previous, candidate.name):
                shutil.rmtree(copy, ignore_errors=True)
    return new.manager
