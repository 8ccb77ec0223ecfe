"""Writes trainready.exe, the launcher on Windows. It is the same small program that pip makes for a script.

uv's launcher cannot pass `-I`, so with it the user's PYTHONPATH would reach the manager.
"""

from __future__ import annotations

import secrets
import sysconfig
from contextlib import suppress
from pathlib import Path, PurePath

from trainready_runtime.core.storage import rename, replace_file

MODULE = "trainready.cli.launch"
MAX_BYTES = 2**20  # a launcher has under 200 KB


def content(python: PurePath) -> bytes:
    from installer.scripts import Script

    script = Script("trainready", MODULE, "main", "console")
    command = f'"{python}" -I -X utf8'
    is_arm = sysconfig.get_platform() == "win-arm64"
    return script.generate(command, "win-arm64" if is_arm else "win-amd64")[1]


def is_ours(path: Path) -> bool:
    """Returns whether we wrote this launcher. That of a plain `pip install` starts another module."""
    with suppress(OSError), path.open("rb") as file:
        return f"from {MODULE} import".encode() in file.read(MAX_BYTES)
    return False


def write(path: Path, python: Path) -> None:
    """Replaces the launcher, even while it runs: Windows lets a running program be renamed."""
    for old in retired(path):
        with suppress(OSError):  # it is still running
            old.unlink()
    try:
        replace_file(path, content(python))
    except PermissionError:
        if not path.exists():
            raise
        aside = path.with_name(f".{path.name}.{secrets.token_hex(4)}.old")
        rename(path, aside)
        try:
            replace_file(path, content(python))
        except BaseException:
            rename(aside, path)
            raise


def retired(path: Path) -> list[Path]:
    """Returns the earlier launchers that were renamed because they were running."""
    return [each for each in path.parent.glob(f".{path.name}.*.old") if is_ours(each)]
