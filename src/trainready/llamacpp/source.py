"""The pinned release's source: for its converter, and to compile where no prebuilt works."""

from __future__ import annotations

import os
import shlex
import shutil
from pathlib import Path

from trainready.core import disk_space
from trainready.core.errors import BuildFault, TrainreadyError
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
from trainready.llamacpp.locking import taking_turns
from trainready.packages.sources.uv import index_variables
from trainready.resolve.llamacpp import Download, LlamaCandidate, source_of
from trainready_runtime.core.storage import rename

BUILD_BYTES = 3 * 10**9


def pinned_source(home: Home, reporter: Reporter) -> Path:
    manifests = load_manifests(home.manifests)
    with taking_turns(home, reporter):
        return _tree(
            InstallContext(home, detect(take_snapshot(), manifests), reporter), source_of(manifests.llama[0])
        )


def _tree(context: InstallContext, download: Download) -> Path:
    folder = archives.unpacked(context, download)
    entries = list(folder.iterdir())
    return entries[0] if len(entries) == 1 and entries[0].is_dir() else folder


def _recipe(rung: LlamaCandidate, manifests: Manifests) -> LlamaRecipe:
    return next(recipe for recipe in manifests.llama_recipe if recipe.id == rung.backend)


def require_tools(rung: LlamaCandidate, manifests: Manifests) -> list[Path]:
    names = [("cl" if name == "c++" and os.name == "nt" else name) for name in _recipe(rung, manifests).tools]
    found = {name: shutil.which(name, path=source_build.tool_path()) for name in names}
    if missing := [name for name, path in found.items() if not path]:
        advice = listed(source_build.TOOL_ADVICE.get(name, name) for name in missing)
        raise BuildFault(
            f"it takes {advice}", hint="install that, then run `trainready install --llama-cpp source`"
        )
    return [Path(path).resolve() for path in found.values() if path]


def folder_of(rung: LlamaCandidate, home: Home) -> Path:
    """It exists once the build is whole."""
    return archives.folder_for(home.llama, rung.downloads, rung.flags)


def compiled(context: InstallContext, rung: LlamaCandidate, manifests: Manifests) -> Path:
    """What an interrupted build has compiled is kept for the next."""
    home, machine, recipe = context.home, context.machine, _recipe(rung, manifests)
    folder = folder_of(rung, home)
    root = str(require_tools(rung, manifests)[0].parents[1])
    tree = _tree(context, rung.downloads[0])
    disk_space.require_room([(home.llama, BUILD_BYTES)])
    path = os.pathsep.join([*_build_tools(context, manifests.llama[0]), source_build.tool_path()])
    env = {
        **os.environ,
        "PATH": path,
        **{name: text.replace("{root}", root) for name, text in recipe.env.items()},
    }
    cmake = shutil.which("cmake", path=path) or "cmake"
    jobs = source_build.job_count(recipe.job_mb, machine.memory_bytes, machine.cpu.cores)
    work, log = folder.with_suffix(".work"), home.llama / f"{rung.id}.log"
    commands = (
        [cmake, "--fresh", "-G", "Ninja", "-S", str(tree), "-B", str(work), *rung.flags],
        [cmake, "--build", str(work), "--parallel", str(jobs), "--target", *PROGRAMS],
    )
    log.write_text("".join(f"$ {shlex.join(command)}\n" for command in commands), encoding="utf-8")
    doing = f"Compiling llama.cpp with {jobs} job{'s' * (jobs > 1)}, which can take an hour; the log is {log}"
    with context.reporter.working(doing) as show:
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


def _build_tools(context: InstallContext, release: LlamaRelease) -> list[str]:
    """cmake and ninja from their wheels, beside the environment and not in it."""
    folder, settings = context.home.llama / "tools", context.locker.reachable_settings()
    python = state.active_generation(context.home).python
    arguments = ["--python", str(python), "--target", str(folder), "--only-binary", ":all:"]
    try:
        context.uv.run(
            "pip", "install", *arguments, *["--no-index"] * settings.no_index, *release.build_packages,
            env=index_variables(settings),
        )  # fmt: skip
    except TrainreadyError as error:
        message = f"cmake and ninja could not be installed: {error.message}"
        raise archives.NotFetched(message, details=error.details, hint=error.hint) from None
    return [str(folder / each) for each in ("cmake/data/bin", "bin", SCRIPTS)]
