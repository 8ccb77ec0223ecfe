"""Checks for the libraries that the API needs, which a plain `pip install` of trainready does not bring."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path

from trainready.core.errors import Command, Hint, TrainreadyError
from trainready_runtime import startup

# Each import name, and what to install.
TRAINING = {"torch": "torch", "transformers": "transformers>=5.17,<6", "peft": "peft>=0.21,<1"}
MANAGER = {
    "msgspec": "msgspec",
    "platformdirs": "platformdirs",
}  # which an older bundle lacks


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def require(libraries: dict[str, str], purpose: str) -> None:
    """Raises an error with the command that installs whichever of the libraries are missing."""
    missing = {module: wanted for module, wanted in libraries.items() if not is_installed(module)}
    if missing:
        raise error(f"{purpose} needs {', '.join(missing)}, which this Python lacks", list(missing.values()))


def require_supported_versions() -> None:
    """Raises if the user's own transformers or PEFT is outside the range that trainready supports."""
    from importlib.metadata import version

    from packaging.requirements import Requirement

    for wanted in map(Requirement, TRAINING.values()):
        found = version(wanted.name)
        if not wanted.specifier.contains(found, prereleases=True):
            raise error(f"trainready needs {wanted}, and this Python has {found}", [str(wanted)])


def error(message: str, requirements: list[str]) -> TrainreadyError:
    hint: Hint = " ".join([sys.executable, "-m pip install", *(f'"{each}"' for each in requirements)])
    if Path(sys.prefix, startup.VARIABLES).is_file():  # trainready made this environment
        hint = Command("add", *requirements)
    elif "torch" in requirements:
        hint = (Command("install"), f" makes an environment with the right torch; or run: {hint}")
    return TrainreadyError(message, hint=hint).with_hint_in_text()
