"""`llama.json`: what the user wants of llama.cpp, and the build that was proven. It outlives generations."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from trainready.core import documents
from trainready.core.errors import Damaged, TrainreadyError
from trainready.core.home import Home
from trainready.env.store import state
from trainready.env.store.generation import Generation, numbered
from trainready.llamacpp.build import PROGRAMS, LlamaCpp
from trainready.resolve.llamacpp import AUTO, NONE

REPAIR = "trainready doctor --fix"


class VerifiedBuild(Struct, frozen=True, kw_only=True):
    build: LlamaCpp
    created: str
    tag: str | None  # None for the user's own
    torch: str  # of the environment that it was proven beside, whose libraries it may use
    files: dict[str, int]  # their sizes, by path

    @property
    def title(self) -> str:
        build = self.build
        what = f"{self.tag}, {'compiled here' if build.origin == 'source' else 'prebuilt'}"
        where = ", ".join(f"{each.name} ({each.kind})" for each in build.devices) or "the CPU"
        return f"{what if self.tag else build.folder}, on {where}"


class Stored(Struct, frozen=True):
    wanted: str = AUTO
    proven: VerifiedBuild | None = None
    settled: str | None = None  # names the ladder on which nothing better works
    passed_over: tuple[str, ...] = ()  # each better rung, with why


class Condition(Struct, frozen=True):
    """What `doctor` sees."""

    wanted: str
    title: str | None = None
    on_gpu: bool = False
    fault: str | None = None
    passed_over: tuple[str, ...] = ()


def _file(home: Home) -> Path:
    return home.llama / "llama.json"


def read(home: Home) -> Stored:
    """All in it can be proven again, so a damaged one counts as none."""
    with suppress(Damaged):
        stored = documents.read(_file(home), Stored, Damaged, REPAIR)
        if stored.proven is None:
            return stored
        libraries = tuple(_in_active_generation(home, each) for each in stored.proven.build.libraries)
        build = replace(stored.proven.build, libraries=libraries)
        return replace(stored, proven=replace(stored.proven, build=build))
    return Stored()


def _in_active_generation(home: Home, folder: str) -> str:
    """On a drive without links, borrowed libraries are stored under a generation that will be replaced."""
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
    """Of the user's own build only the programs are watched: the rest of its folder is not ours."""
    own = build.origin in ("prebuilt", "source")
    places = (
        at for folder in (build.folder, *build.libraries) for at in (Path(folder), *Path(folder).parents)
    )
    unpacked = {at for at in places if at.parent.match("llama.cpp/builds")}
    files = (path for at in unpacked for path in at.rglob("*")) if own else map(build.program, PROGRAMS)
    return {str(path): path.stat().st_size for path in files if path.is_file()}


def damage(proven: VerifiedBuild, generation: Generation) -> str | None:
    for name, size in proven.files.items():
        if not (path := Path(name)).is_file() or path.stat().st_size != size:
            return f"{name} {'has changed since it was proven' if path.is_file() else 'is gone'}"
    if not os.access(server := proven.build.program(PROGRAMS[0]), os.X_OK):
        return f"{server} may not be run"
    if gone := next((folder for folder in proven.build.libraries if not Path(folder).is_dir()), None):
        return f"its libraries in {gone} are gone"
    record = generation.readable_record()
    if proven.build.libraries and record and record.candidate.version != proven.torch:
        return f"it was proven beside torch {proven.torch}, and the environment has another now"
    return None


def condition(home: Home, generation: Generation, *, deep: bool) -> Condition | None:
    stored = read(home)
    if stored.wanted == NONE:
        return None
    if not (proven := stored.proven):
        return Condition(stored.wanted, passed_over=stored.passed_over)
    fault = damage(proven, generation)
    if deep and not fault:
        from trainready.llamacpp.smoke_test import has_specimen, prove

        try:
            if has_specimen(generation):
                prove(proven.build, generation)
        except TrainreadyError as error:
            fault = error.message
    return Condition(stored.wanted, proven.title, bool(proven.build.devices), fault, stored.passed_over)
