"""Installs ROCm's compiler and headers for a source build, where torch's ROCm comes as wheels.

The runtime wheels have only HIP's headers. Those of Thrust, hipBLAS and the rest are in `rocm[devel]`,
which unpacks gigabytes beside the runtime wheels, so it gets a temporary environment of its own.
"""

from __future__ import annotations

from pathlib import Path

from msgspec.structs import replace

from trainready.core import process
from trainready.core.errors import BuildFault, Command
from trainready.core.home import SCRIPTS
from trainready.env.build.context import InstallContext
from trainready.env.build.unpack import unpack
from trainready.hardware.manifests import matches
from trainready.packages.lock.lockfile import Lock
from trainready.resolve.plan import Candidate


def install(context: InstallContext, python: Path, candidate: Candidate, lock: Lock, folder: Path) -> Path:
    """Installs the SDK of the lock's ROCm version into that folder, and returns the SDK's root."""
    runtime = [file for file in lock.files if matches(file.name, ("rocm", "rocm-sdk-*"))]
    if "rocm-sdk-core" not in lock.versions:
        raise BuildFault(f"{candidate.title} came without rocm-sdk-core", hint=Command("plan", "--explain"))
    if "rocm-sdk-devel" not in lock.versions:
        devel = f"rocm-sdk-devel=={lock.versions['rocm-sdk-core']}"
        runtime.append(context.locker.vendor_file(candidate, lock.python, devel))
    context.uv.run("venv", "--no-project", "--python", python, folder)
    sdk_python = folder / SCRIPTS / python.name
    unpack(context, sdk_python, context.sized(replace(lock, files=tuple(runtime))))
    with context.reporter.working("Expanding ROCm's development files"):
        # Asking for the root expands the files.
        done = process.run([sdk_python, "-I", "-X", "utf8", "-m", "rocm_sdk", "path", "--root"])
    if not done.ok or not done.stdout.strip():
        hint = f"check that the drive of {folder} has several GB free"
        raise BuildFault("`rocm[devel]` could not be expanded", details=done.output[-2000:], hint=hint)
    return Path(done.stdout.strip().splitlines()[-1])


def variables(root: Path) -> dict[str, str]:
    """Points torch's extension builder, CMake and hipcc at this SDK, and away from a system's."""
    homes = dict.fromkeys(("ROCM_HOME", "ROCM_PATH", "HIP_PATH"), str(root))
    # With ROCM_PATH set, clang looks for the device libraries in the wrong place.
    return homes | {"HIP_DEVICE_LIB_PATH": str(root / "lib/llvm/amdgcn/bitcode")}
