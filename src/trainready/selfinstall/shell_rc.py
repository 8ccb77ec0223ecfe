"""Adds a folder to the user's PATH on Linux and macOS, with one line in their shell's startup file."""

from __future__ import annotations

import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path

from trainready_runtime.core.storage import replace_file

REMARK = "# added by trainready"


def _profiles() -> dict[str, Path]:
    home = Path.home()
    return {
        "bash": home / (".bash_profile" if sys.platform == "darwin" else ".bashrc"),
        "zsh": Path(os.environ.get("ZDOTDIR") or home, ".zshrc"),
        "fish": home / ".config/fish/conf.d/trainready.fish",
        "sh": home / ".profile",
    }


def profile() -> Path:
    """Returns the startup file of the user's shell."""
    profiles = _profiles()
    return profiles.get(Path(os.environ.get("SHELL", "")).name, profiles["sh"])


def _line(folder: Path, file: Path) -> bytes:
    quoted = shlex.quote(str(folder))
    command = f"set -gx PATH {quoted} $PATH" if file.suffix == ".fish" else f'export PATH={quoted}:"$PATH"'
    return os.fsencode(f"{command} {REMARK}\n")


def _content(file: Path) -> bytes:
    with suppress(FileNotFoundError):
        return file.read_bytes()
    return b""


def was_added(folder: Path) -> bool:
    return _line(folder, profile()) in _content(profile())


def add(folder: Path) -> bool:
    """Appends the line. Returns False if it was there already."""
    if was_added(folder):
        return False
    file = profile()
    file.parent.mkdir(parents=True, exist_ok=True)
    separator = b"" if _content(file)[-1:] in (b"", b"\n") else b"\n"
    with file.open("ab") as output:
        output.write(separator + _line(folder, file))
    return True


def remove(folder: Path) -> None:
    """Removes the line from every shell's startup file."""
    for file in _profiles().values():
        line, content = _line(folder, file), _content(file)
        if line in content:
            replace_file(file.resolve(), content.replace(line, b""), mode=file.stat().st_mode & 0o777)
