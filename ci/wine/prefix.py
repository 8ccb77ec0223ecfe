"""A Wine prefix, and the ways to run a Windows program in it."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

USER = "José Müller (R&D)"  # so that the home and TEMP have spaces, accents and characters special to cmd
PYTHON_VERSION = "3.12"
PYTHON_FOLDER = PureWindowsPath(r"C:\Python")
POWERSHELL_FOLDER = PureWindowsPath(r"C:\PowerShell")
TIMEOUT_SECONDS = 900
MODULE_OVERRIDES = (
    "mscoree,mshtml=",  # off: they would download Mono and Gecko
    "winemenubuilder.exe=",  # off: it writes desktop menus
    "mountmgr.sys=",  # off: each `stat` would ask it for the volume's serial, and take three times as long
    "ucrtbase=n,b",  # Microsoft's before Wine's
    "powershell.exe=b",  # Wine's stub, which does nothing: a real one would add seconds to every probe
)
# Without mountmgr.sys no drive is listed, and PowerShell needs that. The 1 is DDD_RAW_TARGET_PATH.
LIST_DRIVE_C = r"import ctypes; assert ctypes.windll.kernel32.DefineDosDeviceW(1, 'C:', r'\Device\Harddisk0')"


@dataclass(frozen=True)
class Prefix:
    folder: Path

    @property
    def drive_c(self) -> Path:
        return self.folder / "drive_c"

    def host_path(self, path: str | PureWindowsPath) -> Path:
        """Returns the host's path for a path on drive C."""
        return self.drive_c.joinpath(*PureWindowsPath(path).parts[1:])

    def variables(self) -> dict[str, str]:
        """Returns all variables for a Windows program. None of the caller's settings are among them."""
        return {
            "PATH": os.environ["PATH"],
            "HOME": str(self.folder),
            "USER": USER,
            "LANG": "C.UTF-8",
            "WINEPREFIX": str(self.folder),
            "WINEPATH": f"{PYTHON_FOLDER};{POWERSHELL_FOLDER}",
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": ";".join(MODULE_OVERRIDES),
            "OMP_NUM_THREADS": "1",  # the other tests have the other cores
            "KMP_AFFINITY": "disabled",  # torch's OpenMP aborts without GetNumaNodeProcessorMaskEx
            "POWERSHELL_TELEMETRY_OPTOUT": "1",
            "POWERSHELL_UPDATECHECK": "Off",
        }

    def run(
        self, *command: object, cwd: Path | None = None, env: Mapping[str, str] | None = None
    ) -> subprocess.CompletedProcess[str]:
        """Runs a program with pipes for its output, and no console."""
        return subprocess.run(
            ["wine", *map(str, command)],
            cwd=cwd or self.drive_c,
            env=self.variables() | dict(env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=TIMEOUT_SECONDS,
            check=False,
        )

    def version(self) -> str:
        """Returns a name such as `Wine 8.0`."""
        output = self.run("--version").stdout
        return "Wine " + output.split()[0].removeprefix("wine-")

    @contextmanager
    def booted(self) -> Iterator[None]:
        """Keeps this prefix's wineserver up, and afterwards ends it with all its programs."""
        self._shut_down()  # one that an interrupted run left
        try:
            self._without_pipes("wineserver", "--persistent").check_returncode()
            self._without_pipes("wine", "wineboot").check_returncode()
            self.run("python", "-c", LIST_DRIVE_C).check_returncode()
            yield
        finally:
            self._shut_down()

    def _shut_down(self) -> None:
        self._without_pipes("wineserver", "--kill")
        self._without_pipes("wineserver", "--wait")

    def _without_pipes(self, *command: str) -> subprocess.CompletedProcess[bytes]:
        """Runs a command with no pipes, which the Wine services that it starts would hold open."""
        return subprocess.run(
            command,
            env=self.variables(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=TIMEOUT_SECONDS,
            check=False,
        )
