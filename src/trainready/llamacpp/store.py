"""Reads and writes `llama.json`: the user's choice of llama.cpp, and the verified build.

It belongs to the home, so it outlives each generation of the environment.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace

from trainready.core import documents
from trainready.core.errors import Command, Damaged, TrainreadyError
from trainready.core.home import Home
from trainready.core.reporter import Reporter
from trainready.core.storage import locked
from trainready.env.store import state
from trainready.env.store.generation import Generation, numbered
from trainready.llamacpp.build import PROGRAMS, LlamaCpp
from trainready.resolve.llamacpp import AUTO, NONE

REPAIR = Command("doctor", "--fix")


class VerifiedBuild(Struct, frozen=True, kw_only=True):
    """A build that passed verification, with what is needed to notice a later change."""

    build: LlamaCpp
    created: str
    tag: str | None  # the llama.cpp release; None for the user's own build
    torch: str  # the torch that it was verified with, whose GPU libraries it may load
    files: dict[str, int]  # the size of each file, by path

    @property
    def title(self) -> str:
        build = self.build
        what = f"{self.tag}, {'compiled here' if build.origin == 'source' else 'prebuilt'}"
        where = ", ".join(f"{each.name} ({each.kind})" for each in build.devices) or "the CPU"
        return f"{what if self.tag else build.folder}, on {where}"


class Stored(Struct, frozen=True):
    """The content of `llama.json`."""

    wanted: str = AUTO  # the value of `--llama-cpp`
    verified: VerifiedBuild | None = field(default=None, name="proven")  # the build in use
    settled: str | None = None  # a hash of the ranked candidates, among which nothing better works
    passed_over: tuple[str, ...] = ()  # each higher-ranked candidate, with the reason that it failed


class Condition(Struct, frozen=True):
    """The state of llama.cpp, as `doctor` sees it."""

    wanted: str
    title: str | None = None
    on_gpu: bool = False
    fault: str | None = None
    passed_over: tuple[str, ...] = ()


@contextmanager
def llama_lock(home: Home, reporter: Reporter) -> Iterator[None]:
    """Lets one process at a time download or build llama.cpp. Installs and training are not blocked."""
    home.llama.mkdir(parents=True, exist_ok=True)
    with locked(home.llama / "lock", reporter.say, "getting llama.cpp"):
        yield


def _file(home: Home) -> Path:
    return home.llama / "llama.json"


def read(home: Home) -> Stored:
    """Reads the stored state. A damaged file counts as empty, since builds can be verified again."""
    with suppress(Damaged):
        stored = documents.read(_file(home), Stored, Damaged, REPAIR)
        if stored.verified is None:
            return stored
        libraries = tuple(_in_active_generation(home, each) for each in stored.verified.build.libraries)
        build = replace(stored.verified.build, libraries=libraries)
        return replace(stored, verified=replace(stored.verified, build=build))
    return Stored()


def _in_active_generation(home: Home, folder: str) -> str:
    """Maps a library folder in any generation to the same folder in the active one.

    On a drive without links, the stored path names the generation that was active at the time.
    """
    if not Path(folder).is_relative_to(home.environments):
        return folder
    active = state.recovered_state(home).active
    if active is None:
        return folder
    _number, *inside = Path(folder).relative_to(home.environments).parts
    return str(numbered(home, active).venv.joinpath(*inside))


def write(home: Home, stored: Stored) -> None:
    home.llama.mkdir(exist_ok=True)
    documents.write(_file(home), stored)


def sizes(build: LlamaCpp) -> dict[str, int]:
    """Returns the size of each of a build's files. In the user's own build, only the programs count."""
    if build.origin in ("prebuilt", "source"):
        used = [Path(folder) for folder in (build.folder, *build.libraries)]
        ancestors = {ancestor for folder in used for ancestor in (folder, *folder.parents)}
        roots = [folder for folder in ancestors if folder.parent.match("llama.cpp/builds")]
        files = [path for root in roots for path in root.rglob("*")]
    else:
        files = [build.program(name) for name in PROGRAMS]
    return {str(path): path.stat().st_size for path in files if path.is_file()}


def damage(verified: VerifiedBuild, generation: Generation) -> str | None:
    """Returns why a verified build can no longer be trusted, without running it."""
    build = verified.build
    for name, size in verified.files.items():
        if not Path(name).is_file():
            return f"{name} is gone"
        if Path(name).stat().st_size != size:
            return f"{name} has changed since it was verified"
    server = build.program(PROGRAMS[0])
    if not os.access(server, os.X_OK):
        return f"{server} may not be run"
    for folder in build.libraries:
        if not Path(folder).is_dir():
            return f"its libraries in {folder} are gone"
    record = generation.readable_record()
    if build.libraries and record and record.candidate.version != verified.torch:
        return f"it was verified with torch {verified.torch}, and the environment has another now"
    return None


def condition(home: Home, generation: Generation, *, deep: bool) -> Condition | None:
    """Describes llama.cpp for `doctor`, or returns None if it was left out. `deep` also runs it."""
    stored = read(home)
    if stored.wanted == NONE:
        return None
    verified = stored.verified
    if not verified:
        return Condition(stored.wanted, passed_over=stored.passed_over)
    fault = damage(verified, generation)
    if deep and not fault:
        from trainready.llamacpp.smoke_test import has_smoke_gguf, verify_build

        try:
            if has_smoke_gguf(generation):
                verify_build(verified.build, generation)
        except TrainreadyError as error:
            fault = error.message
    return Condition(stored.wanted, verified.title, bool(verified.build.devices), fault, stored.passed_over)
