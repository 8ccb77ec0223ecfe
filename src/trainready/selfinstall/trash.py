"""Deletes the files of a running program. Windows refuses that, but lets them be moved and deleted later."""

from __future__ import annotations

import errno
import os
import sys
from contextlib import suppress
from pathlib import Path

from trainready.core import process

# The paths come in a variable, so that nothing in them needs quoting. Only an empty home is deleted.
SWEEP = (
    "$trash, $files = $env:TRAINREADY_TRASH.Split('|');"
    " foreach ($attempt in 1..120) { Start-Sleep -Milliseconds 500; try {"
    " foreach ($file in $files) { [IO.File]::Delete($file) };"
    " [IO.Directory]::Delete($trash, $true); break } catch {} };"
    " [IO.Directory]::Delete([IO.Path]::GetDirectoryName($trash))"
)


class Trash:
    """Deletes files, and sets aside those that are in use."""

    def __init__(self, root: Path) -> None:
        self.folder = root / f".removed-{os.getpid()}"
        self.elsewhere: list[Path] = []  # files on another drive, which were renamed where they lie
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
                try:
                    path.replace(self.folder / str(self._count))
                except OSError as error:
                    if error.errno != errno.EXDEV:
                        raise
                    self.elsewhere.append(path.replace(path.with_name(f"{self.folder.name}-{self._count}")))

    def empty_after_exit(self) -> bool:
        """Starts a hidden PowerShell that deletes the trash once we exit. Returns whether it started."""
        system = Path(os.environ.get("SYSTEMROOT", r"C:\Windows"))
        powershell = system / "System32/WindowsPowerShell/v1.0/powershell.exe"
        argv = [str(powershell), "-NoProfile", "-NonInteractive", "-Command", SWEEP]
        paths = "|".join(map(str, [self.folder, *self.elsewhere]))
        try:
            process.spawn(argv, cwd=system, env=os.environ | {"TRAINREADY_TRASH": paths}, hidden=True)
        except OSError:
            return False
        return True
