"""Finds out what trainready knows about the environment that this Python runs in, if it made it."""

from __future__ import annotations

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainready.api import libraries
from trainready.core.home import Home
from trainready_runtime.core.protocol import Feature

_GENERATIONS = ("environments/*", "named/*/environments/*")


def find_home() -> Home | None:
    """Returns the home that holds this environment, or else the user's, if there is one."""
    homes = [*map(Home, Path(sys.prefix).resolve().parents), Home.locate()]
    return next((home for home in homes if os.path.isfile(home.marker)), None)  # noqa: PTH113 (never raises)


def read_evidence() -> dict[str, Any] | None:
    """Returns the result of this environment's last verification."""
    return _read("evidence.json")


def disabled_features() -> dict[Feature, str]:
    """Returns the features that are not installed or that failed verification here, with the reasons."""
    disabled: dict[Feature, str] = {}
    if not libraries.is_installed("triton"):
        disabled["triton"] = "it is not installed"
    if not libraries.is_installed("bitsandbytes"):
        disabled["four_bit"] = "bitsandbytes is not installed"
    disabled |= (_read("environment.json") or {}).get("candidate", {}).get("disabled", {})
    disabled |= (read_evidence() or {}).get("switched_off", {})
    return disabled


def _read(name: str) -> dict[str, Any] | None:
    with suppress(OSError, ValueError):
        if folder := _generation_folder():
            document: dict[str, Any] = json.loads((folder / name).read_bytes())
            return document
    return None


def _generation_folder() -> Path | None:
    """Returns this environment's folder in the home. With `--venv`, its packages are somewhere else."""
    home = find_home()
    if not home:
        return None
    packages = Path(__file__).resolve()
    for folder in (folder for pattern in _GENERATIONS for folder in home.root.glob(pattern)):
        place = folder / "place"
        venv = Path(os.fsdecode(place.read_bytes()) or folder) if place.is_file() else folder
        if packages.is_relative_to(venv.resolve()):
            return folder
    return None
