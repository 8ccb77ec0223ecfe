"""Compiles a package against an environment's torch, without changing the environment."""

from __future__ import annotations

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from trainready.core import process
from trainready.core.errors import BuildFault, Hint, TrainreadyError
from trainready.core.home import SCRIPTS
from trainready.core.reporter import redact
from trainready.core.text import listed
from trainready.env.build import rocm_sdk
from trainready.env.build.context import InstallContext
from trainready.env.store.generation import Generation
from trainready.packages.lock.lockfile import Lock
from trainready.packages.sources.files import File
from trainready.packages.sources.listing import file_at
from trainready.packages.sources.settings import IndexSettings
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
USABLE_SHARE = 0.75  # of the RAM; the rest is left to other programs


class NotCompiled(TrainreadyError):
    """A tool is missing or the compiler failed, so another torch would not help."""

    def __init__(self, package: str, message: str, *, hint: Hint, details: str = "") -> None:
        super().__init__(message, hint=hint, details=details)
        self.package = package


def job_count(job_mb: int, memory_bytes: int | None, cores: int | None) -> int:
    """Returns how many compiler jobs of `job_mb` each fit in the RAM and the cores."""
    fit_in_memory = int((memory_bytes or 0) * USABLE_SHARE / (job_mb * 10**6))
    return max(1, min(cores or 1, fit_in_memory))


def tool_path() -> str:
    """Returns PATH, followed by the usual folders of CUDA's and ROCm's compilers."""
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
    """Refuses a requested build whose compiler is missing, before gigabytes are downloaded."""
    for build in candidate.source_builds:
        if build.requested:
            _check_tools(build)


def wheels(
    context: InstallContext, generation: Generation, candidate: Candidate, lock: Lock
) -> Iterator[File]:
    """Yields a wheel for each source build, from the wheelhouse or newly compiled.

    A failed build is only a warning, unless the user asked for that package.
    """
    for build in candidate.source_builds:
        if build.package in lock.versions:
            continue
        identity = msgspec.json.encode(
            [build.origin, build.sha256, build.env, candidate.version, lock.python]
        )
        digest = hashlib.sha256(identity).hexdigest()[:12]
        folder = context.home.wheelhouse / "built" / f"{build.package}-{digest}"
        wheel = next(folder.glob("*.whl"), None)
        try:
            wheel = wheel or _compile(context, generation, candidate, lock, build, folder)
        except TrainreadyError as error:
            if build.requested:
                raise
            context.reporter.warn(f"going on without {build.package}: {error.message}; {error.hint}")
            continue
        if file := file_at(wheel.as_uri()):
            yield file


def _compile(
    context: InstallContext,
    generation: Generation,
    candidate: Candidate,
    lock: Lock,
    build: SourceBuild,
    folder: Path,
) -> Path:
    """Builds a wheel with pip, moves it into `folder`, and returns its path."""
    _check_tools(build)
    settings = context.locker.reachable_settings()
    folder.mkdir(parents=True, exist_ok=True)
    log = folder / "build.log"
    log.unlink(missing_ok=True)
    machine = context.machine
    jobs = os.environ.get("MAX_JOBS") or str(job_count(build.job_mb, machine.memory_bytes, machine.cpu.cores))
    with tempfile.TemporaryDirectory(dir=context.home.scratch) as temporary:
        work = Path(temporary)
        sdk = _install_rocm_sdk(context, generation, candidate, lock, build, work) if build.rocm_sdk else None
        if build.build_packages:
            arguments = ["--python", str(generation.python), "--target", str(work / "tools")]
            if settings.no_index:
                arguments.append("--no-index")
            context.uv.run("pip", "install", *arguments, *build.build_packages, env=index_variables(settings))
        (work / "source.txt").write_text(_requirement_line(build, settings), encoding="utf-8")
        env = _build_variables(generation, build, settings, work, sdk, jobs)
        # Without isolation it sees the installed torch, and without dependencies it cannot get another.
        argv = [
            str(generation.python),
            "-m",
            "pip",
            "wheel",
            "--verbose",
            "--no-deps",
            "--no-build-isolation",
        ]
        argv += ["--no-cache-dir", f"--no-binary={build.package}", "--wheel-dir", "made", "-r", "source.txt"]
        with context.reporter.working(
            f"Compiling {build.package} with {jobs} jobs; the log is {log}"
        ) as show:
            compiled = logged(argv, env, work, log, show)
        if not compiled:
            raise NotCompiled(
                build.package,
                f"{build.package} did not compile",
                details="\n".join(log.read_text(encoding="utf-8").splitlines()[-8:]),
                hint=f"the whole output is in {log}",
            )
        wheel = next((work / "made").glob("*.whl"))
        rename(wheel, folder / wheel.name)
    return folder / wheel.name


def _install_rocm_sdk(
    context: InstallContext,
    generation: Generation,
    candidate: Candidate,
    lock: Lock,
    build: SourceBuild,
    work: Path,
) -> Path:
    try:
        return rocm_sdk.install(context, generation.python, candidate, lock, work / "rocm")
    except BuildFault as fault:
        message = f"{build.package} cannot be compiled without ROCm's SDK: {fault.message}"
        raise NotCompiled(build.package, message, details=fault.details, hint=fault.advice) from None


def _requirement_line(build: SourceBuild, settings: IndexSettings) -> str:
    """Returns the line for pip that names the source, at its mirror if there is one."""
    before, git_prefix, url = build.origin.rpartition("git+")
    hash_option = f" --hash=sha256:{build.sha256}" if build.sha256 else ""
    return f"{before}{git_prefix}{settings.mirrored(url)}{hash_option}\n"


def _build_variables(
    generation: Generation,
    build: SourceBuild,
    settings: IndexSettings,
    work: Path,
    sdk: Path | None,
    jobs: str,
) -> dict[str, str]:
    env = {"CMAKE_BUILD_PARALLEL_LEVEL": jobs, **os.environ}
    path = [str(work / "tools/bin"), str(generation.venv / SCRIPTS), tool_path()]
    if sdk:
        path.insert(0, str(sdk / "bin"))
        env |= rocm_sdk.variables(sdk)
    if settings.default_index:
        env["PIP_INDEX_URL"] = settings.default_index
    env |= {
        "PATH": os.pathsep.join(path),
        "PYTHONPATH": str(work / "tools"),
        "TMPDIR": str(work),
        "MAX_JOBS": jobs,
    }
    return env | {name: value.replace("{jobs}", jobs) for name, value in build.env.items()}


def logged(
    command: list[str], env: dict[str, str], cwd: Path, log: Path, show: Callable[[str], None]
) -> bool:
    """Runs a build, appends its output to `log`, and returns whether it succeeded."""
    with log.open("a", encoding="utf-8", buffering=1) as file:

        def on_line(line: str) -> None:
            line = redact(line)
            file.write(line)
            show(line.strip()[:80])

        return process.stream(command, on_line, env=env, cwd=cwd, tree=True).ok
