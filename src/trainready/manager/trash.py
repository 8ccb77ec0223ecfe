"""Deleting a running program's own files. Windows refuses that, but lets them be moved."""

from __future__ import annotations

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

NO_WINDOW = 0x08000000  # CREATE_NO_WINDOW
# The path comes in a variable, so that nothing in it needs quoting. Only an empty home is deleted.
SWEEP = (
    "$trash = $env:TRAINREADY_TRASH; foreach ($attempt in 1..120) { Start-Sleep -Milliseconds 500;"
    " try { [IO.Directory]::Delete($trash, $true); break } catch {} };"
    " [IO.Directory]::Delete([IO.Path]::GetDirectoryName($trash))"
)


class Trash:
    def __init__(self, root: Path) -> None:
        self.folder = root / f".removed-{os.getpid()}"
        self._count = 0

    def remove(self, path: Path) -> None:
        """Deletes a file, a link or a junction, and never what a link points to."""
        try:
            path.unlink(missing_ok=True)
        except OSError:
            if sys.platform == "win32":
                self._set_aside(path)

    def _set_aside(self, path: Path) -> None:
        with suppress(OSError):
            if path.is_file() and not path.is_symlink():
                path.chmod(0o666)  # git's objects, in uv's cache, are read-only
                self.folder.mkdir(exist_ok=True)
                self._count += 1
                path.replace(self.folder / str(self._count))

    def empty_after_exit(self) -> bool:
        """Whether a process was left to do it."""
        system = Path(os.environ.get("SYSTEMROOT", r"C:\Windows"))
        powershell = system / "System32/WindowsPowerShell/v1.0/powershell.exe"
        try:
            subprocess.Popen(
                [powershell, "-NoProfile", "-NonInteractive", "-Command", SWEEP],
                cwd=system,
                env=os.environ | {"TRAINREADY_TRASH": str(self.folder)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                creationflags=NO_WINDOW if os.name == "nt" else 0,
            )
        except OSError:
            return False
        return True
