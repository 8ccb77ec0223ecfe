"""Runs whenever an environment's Python starts, also from an editor or Jupyter, through a .pth file."""

from __future__ import annotations

import os
import sys

from trainready_runtime.core.variables import settle

LEASE = "in-use"
VARIABLES = "variables"  # NAME=value lines, and a bare NAME for one to remove
SEEN, MASK = "?", "*"  # a line that starts with one of these gives `settle` its `seen` or its `masks`
PREPARED = "TRAINREADY_ENVIRONMENT"


def hold(venv: str) -> int:
    """Marks the environment as in use until the descriptor is closed, however the process ends."""
    descriptor = os.open(os.path.join(venv, LEASE), os.O_RDONLY | os.O_CREAT, 0o666)  # noqa: PTH118 (pathlib is slow to import)
    if sys.platform != "win32":  # on Windows, an open file already blocks renames
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    return descriptor


def prepare(site_packages: str) -> None:
    """Marks the environment as in use, and sets its variables unless the manager already has."""
    if any(name.lower().endswith("_proxy") for name in os.environ):
        from trainready_runtime.core.proxies import mend_environment

        mend_environment()
    # Resolve the `current` link, or later imports could come from a generation that is activated meanwhile.
    real = os.path.realpath(site_packages)
    sys.path[:] = [real if entry == site_packages else entry for entry in sys.path]
    venv = os.path.normpath(real + ("/../.." if sys.platform == "win32" else "/../../.."))
    try:
        hold(venv)
        with open(os.path.join(venv, VARIABLES), encoding="utf-8") as file:  # noqa: PTH118, PTH123
            lines = file.read().splitlines()
    except OSError:
        return  # a half-made environment must still start, so that it can be finished or diagnosed
    if os.environ.get(PREPARED) != venv:
        _apply(lines, real)


def _apply(lines: list[str], site_packages: str) -> None:
    planned: dict[str, str | None] = {}
    seen, masks = {}, []
    for name, equals, value in (line.partition("=") for line in lines):
        if name.startswith(SEEN):
            seen[name.removeprefix(SEEN)] = value
        elif name.startswith(MASK):
            masks.append(name.removeprefix(MASK))
        else:
            planned[name] = value if equals else None
    for name, wanted in planned.items():
        if wanted is None and name in os.environ:  # with no value on record, any is removed
            seen.setdefault(name, os.environ[name])
    if sys.platform == "win32" and os.path.isdir(site_packages + "/_rocm_sdk_core"):  # noqa: PTH112
        from pathlib import Path

        from trainready_runtime.core.compilers import triton_variables

        planned |= triton_variables(Path(site_packages), os.environ)
    for name, change in settle(planned, seen, masks, os.environ).items():
        if change is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = change
