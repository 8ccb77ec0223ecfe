"""Gets the pinned release's source, for its converter and to compile where no prebuilt works."""

from __future__ import annotations

import os
import shlex
import shutil
from pathlib import Path

from trainready.core import disk_space
from trainready.core.errors import BuildFault, Command, TrainreadyError
from trainready.core.home import SCRIPTS, Home
from trainready.core.reporter import Reporter
from trainready.core.text import listed
from trainready.env.build import source_build
from trainready.env.build.context import InstallContext
from trainready.env.store import state
from trainready.hardware.detect import detect
from trainready.hardware.manifests import LlamaRecipe, LlamaRelease, Manifests, load_manifests
from trainready.hardware.probe import take_snapshot
from trainready.llamacpp import archives
from trainready.llamacpp.build import EXE, PROGRAMS
from trainready.llamacpp.store import llama_lock
from trainready.packages.sources.uv import index_variables
from trainready.resolve.llamacpp import Download, LlamaCandidate, source_of
from trainready_runtime.core.storage import rename

BUILD_BYTES = 3 * 10**9


def pinned_source(home: Home, reporter: Reporter) -> Path:
    """Returns the root of the source tree, and downloads it first if need be."""
    manifests = load_manifests(home.manifests)
    with llama_lock(home, reporter):
        context = InstallContext(home, detect(take_snapshot(), manifests), reporter)
        return _source_tree(context, source_of(manifests.llama[0]))


def _source_tree(context: InstallContext, download: Download) -> Path:
    folder = archives.unpack(context, download)
    entries = list(folder.iterdir())
    return entries[0] if len(entries) == 1 and entries[0].is_dir() else folder


def _recipe(candidate: LlamaCandidate, manifests: Manifests) -> LlamaRecipe:
    return next(recipe for recipe in manifests.llama_recipe if recipe.id == candidate.backend)


def require_tools(candidate: LlamaCandidate, manifests: Manifests) -> list[Path]:
    """Returns the paths of the compilers that the candidate needs, or raises BuildFault."""
    names = _recipe(candidate, manifests).tools
    if os.name == "nt":
        names = tuple("cl" if name == "c++" else name for name in names)
    found = {name: shutil.which(name, path=source_build.tool_path()) for name in names}
    missing = [name for name, path in found.items() if not path]
    if missing:
        needed = listed(source_build.TOOL_ADVICE.get(name, name) for name in missing)
        hint = ("install that, then run ", Command("install", "--llama-cpp", "source"))
        raise BuildFault(f"it takes {needed}", hint=hint)
    return [Path(path).resolve() for path in found.values() if path]


def folder_of(candidate: LlamaCandidate, home: Home) -> Path:
    """Returns the folder of the compiled programs, which exists only once the build is complete."""
    return archives.folder_for(home.llama, candidate.downloads, candidate.flags)


def compile_build(context: InstallContext, candidate: LlamaCandidate, manifests: Manifests) -> Path:
    """Compiles a candidate, and returns its folder. An interrupted build resumes where it stopped."""
    home, machine, recipe = context.home, context.machine, _recipe(candidate, manifests)
    folder = folder_of(candidate, home)
    root = str(require_tools(candidate, manifests)[0].parents[1])
    tree = _source_tree(context, candidate.downloads[0])
    disk_space.require_space([(home.llama, BUILD_BYTES)])
    path = os.pathsep.join([*_install_build_tools(context, manifests.llama[0]), source_build.tool_path()])
    env = {
        **os.environ,
        "PATH": path,
        **{name: text.replace("{root}", root) for name, text in recipe.env.items()},
    }
    cmake = shutil.which("cmake", path=path) or "cmake"
    jobs = source_build.job_count(recipe.job_mb, machine.memory_bytes, machine.cpu.cores)
    work, log = folder.with_suffix(".work"), home.llama / f"{candidate.id}.log"
    commands = (
        [cmake, "--fresh", "-G", "Ninja", "-S", str(tree), "-B", str(work), *candidate.flags],
        [cmake, "--build", str(work), "--parallel", str(jobs), "--target", *PROGRAMS],
    )
    log.write_text("".join(f"$ {shlex.join(command)}\n" for command in commands), encoding="utf-8")
    parallel = "1 job" if jobs == 1 else f"{jobs} jobs"
    title = f"Compiling llama.cpp with {parallel}, which can take an hour; the log is {log}"
    with context.reporter.working(title) as show:
        if not all(source_build.logged(command, env, home.llama, log, show) for command in commands):
            lines = log.read_text(encoding="utf-8").splitlines()[len(commands) :]
            first = next((line.strip()[:200] for line in lines if "error" in line.lower()), "see the log")
            raise BuildFault(
                f"it did not compile ({first})",
                details="\n".join(lines[-8:]),
                hint=f"the whole output is in {log}",
            )
    if not (work / "bin" / f"{PROGRAMS[0]}{EXE}").exists():
        raise BuildFault(f"the build left no {PROGRAMS[0]} in {work / 'bin'}", hint=f"see {log}")
    rename(work / "bin", folder)  # linked statically, so the programs are all that is needed
    shutil.rmtree(work, ignore_errors=True)
    return folder


def _install_build_tools(context: InstallContext, release: LlamaRelease) -> list[str]:
    """Installs cmake and ninja from their wheels, outside the environment. Returns folders for PATH."""
    folder, settings = context.home.llama / "tools", context.locker.reachable_settings()
    python = state.active_generation(context.home).python
    arguments = ["--python", str(python), "--target", str(folder), "--only-binary", ":all:"]
    if settings.no_index:
        arguments.append("--no-index")
    try:
        context.uv.run("pip", "install", *arguments, *release.build_packages, env=index_variables(settings))
    except TrainreadyError as error:
        message = f"cmake and ninja could not be installed: {error.message}"
        raise archives.NotFetched(message, details=error.details, hint=error.advice) from None
    return [str(folder / each) for each in ("cmake/data/bin", "bin", SCRIPTS)]
