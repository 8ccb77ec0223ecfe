"""Observes the parts of the user's shell and system that affect an environment."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from trainready.core import disk_space, process
from trainready.doctor.observation import Observation, Surroundings
from trainready.env import variables
from trainready.hardware.machine import GFX_OVERRIDE, Machine
from trainready.hardware.manifests import Manifests, matches
from trainready_runtime.core import compilers
from trainready_runtime.core.variables import users_own

REDIRECTING = re.compile(
    r"UV_(INDEX|EXTRA_INDEX_URL|TORCH_BACKEND|NO_BUILD|NO_BINARY)|PIP_(EXTRA_INDEX_URL|NO_BINARY)"
)
FIRMWARE_QUERIES = (
    ("dpkg-query", "-W", "-f=${Version} ", "linux-firmware", "firmware-amd-graphics"),
    ("rpm", "-q", "linux-firmware", "amd-gpu-firmware"),
    ("pacman", "-Q", "linux-firmware", "linux-firmware-amdgpu"),
)


def observe_host(
    seen: Observation, env: Mapping[str, str], machine: Machine, manifests: Manifests
) -> Surroundings:
    """Observes the host. `env` is what the environment runs with; shadowing is judged on the user's own."""
    user_site = seen.interpreter.user_site if seen.interpreter else None
    searched = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), user_site]))
    torch = seen.builds.get("torch")
    libraries = []
    if torch and not machine.system.jetson:  # JetPack's torch uses the system's libraries
        libraries = variables.shadowing_libraries(os.environ, torch.backend)
    at_risk = any(matches(gpu.arch, row.archs) for gpu in machine.gpus for row in manifests.firmware)
    remedy = None
    if machine.system.os == "windows":
        remedy = compilers.remedy(Path(seen.interpreter.site), env) if seen.interpreter else None
        has_compiler = remedy is None
    else:
        has_compiler = any(map(shutil.which, env.get("CC", "").split()[:1] or ["gcc", "clang"]))
    return Surroundings(
        module_shadows=_outside(seen, variables.shadowing_modules({"PYTHONPATH": searched})),
        library_shadows=_outside(seen, libraries),
        python_home=os.environ.get("PYTHONHOME") or None,
        installer_variables=tuple(sorted(filter(REDIRECTING.fullmatch, os.environ))),
        has_compiler=has_compiler,
        compiler_remedy=remedy,
        overrides=_overrides(seen, env),
        free_bytes=shutil.disk_usage(disk_space.existing(Path(seen.path))).free,
        stale_triton_cache=_stale_cache(seen, env),
        firmware=_firmware() if at_risk and machine.system.os == "linux" else None,
        long_paths=_long_paths(),
        has_vc_runtime=_has_vc_runtime(),
    )


def _overrides(seen: Observation, env: Mapping[str, str]) -> dict[str, str]:
    if not (seen.stored and seen.stored.record):
        return {}
    planned, theirs = seen.stored.record.candidate.env, users_own(env)
    names = [name for name in (*planned, GFX_OVERRIDE) if name in theirs and name not in variables.ALL_MASKS]
    return {name: theirs[name] for name in names if theirs[name] != planned.get(name)}


def _outside(seen: Observation, folders: list[str]) -> tuple[str, ...]:
    """Returns the folders that are outside the environment."""
    own = os.path.realpath(seen.path)
    return tuple(each for each in folders if not Path(os.path.realpath(each)).is_relative_to(own))


def _stale_cache(seen: Observation, env: Mapping[str, str]) -> str | None:
    """Returns Triton's cache if it has a launcher module for another Python, and none for this one."""
    if not seen.interpreter:
        return None
    usual = Path(seen.path, "cache/triton") if seen.stored else Path.home() / ".triton/cache"
    cache = Path(env.get("TRITON_CACHE_DIR") or usual)
    names = [path.name for path in cache.glob("*/*_utils.cp*")]
    own = "".join(seen.interpreter.version.split(".")[:2])
    return (
        str(cache) if names and not any(re.search(rf"cp(ython-)?{own}\b", name) for name in names) else None
    )


def _firmware() -> str | None:
    for query in FIRMWARE_QUERIES:
        with suppress(OSError):
            done = process.run(query, timeout=2)
            if found := re.search(r"20\d{6}", done.stdout):
                return found[0]
    return None


def _long_paths() -> bool | None:
    if sys.platform != "win32":
        return None
    import winreg

    with (
        suppress(OSError),
        winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"SYSTEM\CurrentControlSet\Control\FileSystem") as key,
    ):
        return bool(winreg.QueryValueEx(key, "LongPathsEnabled")[0])
    return False


def _has_vc_runtime() -> bool | None:
    if sys.platform != "win32":
        return None
    system = Path(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32")
    return all((system / name).exists() for name in ("vcruntime140_1.dll", "msvcp140.dll"))
