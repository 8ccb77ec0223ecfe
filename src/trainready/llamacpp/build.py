"""One build of llama.cpp on this machine."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from msgspec import Struct

from trainready.env.variables import ALL_MASKS, applied
from trainready.hardware.machine import GFX_OVERRIDE
from trainready.resolve.llamacpp import Origin

PROGRAMS = ("llama-server", "llama-quantize")
EXE = ".exe" if sys.platform == "win32" else ""
LIBRARY_PATH = {"win32": "PATH", "darwin": "DYLD_LIBRARY_PATH"}.get(sys.platform, "LD_LIBRARY_PATH")


class Device(Struct, frozen=True):
    """A device as `llama-server --list-devices` names it."""

    id: str  # such as `ROCm0` or `Vulkan1`
    name: str
    memory_bytes: int
    free_bytes: int

    @property
    def kind(self) -> str:
        return self.id.rstrip("0123456789")


class LlamaCpp(Struct, frozen=True, kw_only=True):
    """Where a build's programs are, and what they need to run."""

    folder: str  # holds its programs
    origin: Origin
    devices: tuple[Device, ...] = ()  # the planned GPUs that it was verified on; none for the CPU
    libraries: tuple[str, ...] = ()  # folders whose libraries it loads
    env: dict[str, str | None] = {}  # None removes a variable

    def program(self, name: str) -> Path:
        return Path(self.folder, name + EXE)

    def variables(self) -> dict[str, str]:
        """Returns the environment variables to run its programs with."""
        # The user's values win, except for those that chose the devices on which this build was verified.
        fixed = {name: value for name, value in self.env.items() if name in (*ALL_MASKS, GFX_OVERRIDE)}
        env = applied({}, {**self.env, **os.environ, **fixed})
        if self.libraries:
            env[LIBRARY_PATH] = os.pathsep.join(filter(None, [*self.libraries, env.get(LIBRARY_PATH)]))
        return env
