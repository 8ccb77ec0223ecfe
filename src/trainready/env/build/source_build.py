"""Compiles a recipe against an environment's torch. The environment itself is only read."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from trainready.core import process
from trainready.core.errors import BuildFault, TrainreadyError
from trainready.core.home import SCRIPTS
from trainready.core.reporter import redact
from trainready.core.text import listed
from trainready.env.build import rocm_sdk
from trainready.env.build.context import InstallContext
from trainready.env.store.generation import Generation
from trainready.packages.lock.lockfile import Lock
from trainready.packages.sources.files import File
from trainready.packages.sources.listing import file_at
from trainready.packages.sources.uv import index_variables
from trainready.resolve.plan import Candidate, SourceBuild
from trainready_runtime.core.storage import rename

TOOL_ADVICE = {
    "c++": "a C++ compiler (on Debian or Ubuntu: `sudo apt install build-essential`)",
    "nvcc": "the CUDA toolkit of torch's major version",
    "hipcc": "ROCm's HIP SDK, of torch's version",
    "cl": "Visual Studio's C++ build tools, and use their Developer prompt",
    "glslc": "the Vulkan SDK (on Debian or Ubuntu: `sudo apt install libvulkan-dev glslc spirv-headers`)",
    "icpx": "Intel's oneAPI Base Toolkit",
    "icx": "Intel's oneAPI Base Toolkit",
}
USABLE_SHARE = 0.75  # of the RAM; the rest is the desktop's


class NotCompiled(TrainreadyError):
    """For want of a tool, or by a compiler's error: another torch would not help."""

    def __init__(self, package: str, message: str, *, hint: str, details: str = "") -> None:
        super().__init__(message, hint=hint, details=details)
        self.package = package


def job_count(job_mb: int, memory_bytes: int | None, cores: int | None) -> int:
    return max(1, min(cores or 1, int((memory_bytes or 0) * USABLE_SHARE / (job_mb * 10**6))))


def tool_path() -> str:
    homes = [os.environ.get("CUDA_HOME", "/usr/local/cuda"), os.environ.get("ROCM_PATH", "/opt/rocm")]
    return os.pathsep.join([os.environ.get("PATH", os.defpath), *(str(Path(home, "bin")) for home in homes)])


def _check_tools(build: SourceBuild) -> None:
    if missing := [tool for tool in build.tools if not shutil.which(tool, path=tool_path())]:
        wanted = listed(TOOL_ADVICE.get(tool, tool) for tool in missing)
        message = f"{build.package} cannot be compiled without {listed(missing)}"
        raise NotCompiled(
            build.package, message, hint=f"install {wanted}, then run this again with `--force`"
        )


def require_tools(candidate: Candidate) -> None:
    """Before gigabytes are fetched for an install that could not be finished."""
    for build in candidate.source_builds:
        if build.requested:
            _check_tools(build)


def wheels(
    context: InstallContext, generation: Generation, candidate: Candidate, lock: Lock
) -> Iterator[File]:
    for build in (each for each in candidate.source_builds if each.package not in lock.versions):
        identity = msgspec.json.encode(
            [build.origin, build.sha256, build.env, candidate.version, lock.python]
        )
        folder = (
            context.home.wheelhouse / "built" / f"{build.package}-{hashlib.sha256(identity).hexdigest()[:12]}"
        )
        try:
            wheel = next(folder.glob("*.whl"), None) or _compile(
                context, generation, candidate, lock, build, folder
            )
        except TrainreadyError as error:
            if build.requested:
                raise
            context.reporter.warn(f"going on without {build.package}: {error.message}; {error.hint}")
        else:
            yield from filter(None, [file_at(wheel.as_uri())])


def _compile(
    context: InstallContext,
    generation: Generation,
    candidate: Candidate,
    lock: Lock,
    build: SourceBuild,
    folder: Path,
) -> Path:
    _check_tools(build)
    machine, settings = context.machine, context.locker.reachable_settings()
    jobs = os.environ.get("MAX_JOBS") or str(job_count(build.job_mb, machine.memory_bytes, machine.cpu.cores))
    folder.mkdir(parents=True, exist_ok=True)
    (log := folder / "build.log").unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(dir=context.home.scratch) as work:
        tools = Path(work, "tools")
        path, sdk_variables = [str(tools / "bin"), str(generation.venv / SCRIPTS), tool_path()], {}
        if build.rocm_sdk:
            try:
                sdk = rocm_sdk.install(context, generation.python, candidate, lock, Path(work, "rocm"))
            except BuildFault as fault:
                message = f"{build.package} cannot be compiled without ROCm's SDK: {fault.message}"
                raise NotCompiled(build.package, message, details=fault.details, hint=fault.hint) from None
            path.insert(0, str(sdk / "bin"))
            sdk_variables = rocm_sdk.variables(sdk)
        if build.build_packages:
            arguments = ["--python", str(generation.python), "--target", str(tools), *build.build_packages]
            arguments += ["--no-index"] if settings.no_index else []
            context.uv.run("pip", "install", *arguments, env=index_variables(settings))
        scheme, plus, url = build.origin.rpartition("git+")
        line = f"{scheme}{plus}{settings.mirrored(url)}" + (
            f" --hash=sha256:{build.sha256}" if build.sha256 else ""
        )
        Path(work, "source.txt").write_text(f"{line}\n", encoding="utf-8")
        env = {
            "CMAKE_BUILD_PARALLEL_LEVEL": jobs,
            **os.environ,
            **sdk_variables,
            **({"PIP_INDEX_URL": settings.default_index} if settings.default_index else {}),
            "PATH": os.pathsep.join(path),
            "PYTHONPATH": str(tools),
            "TMPDIR": work,
            "MAX_JOBS": jobs,
            **{name: value.replace("{jobs}", jobs) for name, value in build.env.items()},
        }
        # Without isolation it sees the installed torch, and without dependencies it cannot bring another.
        command = [
            str(generation.python),
            "-m",
            "pip",
            "wheel",
            "--verbose",
            "--no-deps",
            "--no-build-isolation",
        ]
        command += [
            "--no-cache-dir",
            f"--no-binary={build.package}",
            "--wheel-dir",
            "made",
            "-r",
            "source.txt",
        ]
        with context.reporter.working(
            f"Compiling {build.package} with {jobs} jobs; the log is {log}"
        ) as show:
            compiled = logged(command, env, Path(work), log, show)
        if not compiled:
            raise NotCompiled(
                build.package,
                f"{build.package} did not compile",
                details="\n".join(log.read_text(encoding="utf-8").splitlines()[-8:]),
                hint=f"the whole output is in {log}",
            )
        made = next(Path(work, "made").glob("*.whl"))
        rename(made, folder / made.name)
    return folder / made.name


def logged(
    command: list[str], env: dict[str, str], cwd: Path, log: Path, show: Callable[[str], None]
) -> bool:
    """Runs a build into its log, and returns whether it succeeded."""
    with log.open("a", encoding="utf-8", buffering=1) as file:

        def on_line(line: str) -> None:
            line = redact(line)
            file.write(line)
            show(line.strip()[:80])

        return process.stream(command, on_line, env=env, cwd=cwd, tree=True).ok
