"""Describes the system and Python that a lock is for, as wheel tags and as uv's arguments."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache

from msgspec import Struct
from packaging import tags
from packaging.utils import parse_wheel_filename

from trainready.core.versions import numbers
from trainready.hardware.machine import System
from trainready.packages.sources.files import File

UV_GLIBCS = (28, *range(31, 41))  # the manylinux levels that uv can resolve for
LEGACY_MANYLINUX = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


class Target(Struct, frozen=True):
    system: System
    python: str

    @property
    def _glibc(self) -> int:
        """The minor version of the newest glibc that uv knows and this system satisfies."""
        version = numbers(self.system.abi_version or "")
        minor = version[1] if len(version) > 1 else 0
        return max((level for level in UV_GLIBCS if level <= minor), default=UV_GLIBCS[0])

    @property
    def _macos(self) -> int:
        """The major version of macOS, or 14 if it is unknown."""
        version = numbers(self.system.abi_version or "")
        return version[0] if version else 14

    def uv_arguments(self) -> list[str]:
        vendor = {"windows": "pc-windows-msvc", "macos": "apple-darwin"}
        platform = f"{self.system.arch}-{vendor.get(self.system.os, f'manylinux_2_{self._glibc}')}"
        return ["--python-version", self.python, "--python-platform", platform]

    def uv_variables(self) -> dict[str, str]:
        # Without it uv assumes macOS 13, and quietly picks older releases.
        return {"MACOSX_DEPLOYMENT_TARGET": f"{self._macos}.0"} if self.system.os == "macos" else {}

    def markers(self) -> dict[str, str]:
        """Returns the values for evaluating environment markers on this target, as uv does."""
        names = {"windows": ("win32", "Windows"), "macos": ("darwin", "Darwin")}
        platform, system = names.get(self.system.os, ("linux", "Linux"))
        machines = {"win32": {"x86_64": "AMD64", "aarch64": "ARM64"}, "darwin": {"aarch64": "arm64"}}
        return {
            "os_name": "nt" if platform == "win32" else "posix",
            "sys_platform": platform,
            "platform_system": system,
            "platform_machine": machines.get(platform, {}).get(self.system.arch, self.system.arch),
            "python_version": self.python,
            "python_full_version": f"{self.python}.0",
            "implementation_name": "cpython",
            "platform_python_implementation": "CPython",
        }

    def platforms(self) -> list[str]:
        arch = self.system.arch
        if self.system.os == "windows":
            return ["win_amd64" if arch == "x86_64" else "win_arm64"]
        if self.system.os == "macos":
            return list(tags.mac_platforms((self._macos, 0), "arm64"))
        levels = ((f"manylinux_2_{n}", LEGACY_MANYLINUX.get(n)) for n in range(self._glibc, 4, -1))
        return [*(f"{name}_{arch}" for names in levels for name in names if name), f"linux_{arch}"]

    def best(self, files: Iterable[File]) -> File | None:
        """Returns the wheel that suits this target best, or else a source distribution."""
        ranks = _ranks(self)
        ranked = []
        for file in files:
            wheel_tags = parse_wheel_filename(file.filename)[3] if file.is_wheel else None
            fits = [ranks[tag] for tag in wheel_tags if tag in ranks] if wheel_tags else [len(ranks)]
            if fits:
                ranked.append((min(fits), file))
        return min(ranked, key=lambda pair: pair[0])[1] if ranked else None


@cache
def _ranks(target: Target) -> dict[tags.Tag, int]:
    version, platforms = numbers(target.python), target.platforms()
    name = f"cp{version[0]}{version[1]}"
    supported = [
        *tags.cpython_tags(version, [name], platforms),
        *tags.compatible_tags(version, name, platforms),
    ]
    return {tag: rank for rank, tag in enumerate(dict.fromkeys(supported))}
