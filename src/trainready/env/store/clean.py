"""Deletes what no remaining generation needs, and measures the space that this frees."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from trainready.core import documents
from trainready.core.errors import Damaged
from trainready.core.home import Home
from trainready.env.store import downloads, gc, home_layout, named, state
from trainready.env.store.deleting import Kept, Survey, survey
from trainready.env.store.generation import Generation, generations
from trainready.packages.lock import lockfile
from trainready.packages.sources import inventory


@dataclass
class Cleaned:
    """The result of `clean`."""

    freed: dict[str, int] = field(default_factory=dict)  # bytes, by what held them
    kept: list[Kept] = field(default_factory=list)

    def count(self, what: str, size: int) -> None:
        if size:
            self.freed[what] = size

    def delete(self, what: str, found: Survey) -> None:
        size = _freed_bytes(found.files)
        self.kept += found.delete()
        self.count(what, size)


def clean(home: Home, *, everything: bool) -> Cleaned:
    """Deletes old generations, unused downloads and caches.

    `everything` also deletes the rollback generation, all downloads and the models. Deleting comes before
    any write, so this works on a full disk.
    """
    cleaned, rules = Cleaned(), home_layout.rules(home)
    active = {place: state.recovered_state(place).active for place in (home, *named.homes(home))}
    for place in active:
        fallbacks = _fallbacks(place) if everything else []
        for generation in sorted({*gc.old_generations(place), *fallbacks}, key=lambda each: each.number):
            found = gc.survey_generation(generation)
            size = _freed_bytes(found.files)
            cleaned.kept += gc.delete_generation(generation, found)
            of_name = f" of {place.name}" if place.name else ""
            cleaned.count(f"environment {generation.number}{of_name}", size)

    cleaned.delete("temporary files of killed runs", _left_by_killed_runs(home))

    needed = {inventory.NAME}
    if not everything:
        needed |= _locked_files(home)
    why_keep = rules[home.wheelhouse]
    found = survey(home.wheelhouse, lambda file: None if file.name in needed else why_keep(file))
    found.files = [file for file in found.files if file.name not in needed]
    cleaned.delete("downloads", found)
    downloads.update_record(home)

    caches = {"uv's cache": home.cache, "scratch files": home.scratch}
    if everything:
        caches["models for chat and serve"] = home.models
    for what, folder in caches.items():
        cleaned.delete(what, survey(folder, rules[folder]))

    for place, number in active.items():
        if everything and number is not None:
            with gc.unless_disk_full():  # a state that still names a deleted generation does no harm
                documents.write(place.state, state.State(number))
    return cleaned


def _left_by_killed_runs(home: Home) -> Survey:
    whole = Survey()
    for generation in named.all_generations(home):
        folders = list(generation.scratch.glob("run-????????"))  # first, in case a run starts meanwhile
        if not generation.is_in_use():
            for found in (survey(folder, lambda _: None) for folder in folders):
                whole.files += found.files
                whole.folders += found.folders
    return whole


def _locked_files(home: Home) -> set[str]:
    """Returns the names of the downloads that the remaining generations were built from."""
    names = set()
    for generation in named.all_generations(home):
        with suppress(Damaged):
            names |= {file.filename for file in lockfile.read(generation.lock_file).files}
    return names


def _fallbacks(home: Home) -> list[Generation]:
    """Returns the generation that `rollback` would return to, unless it is in use."""
    previous = state.recovered_state(home).previous
    return [each for each in generations(home) if each.number == previous and not each.is_in_use()]


def _freed_bytes(files: Iterable[Path]) -> int:
    """Returns the bytes that deleting these files frees. A file with a hard link elsewhere frees none."""
    sizes: dict[int, int] = {}
    links_left: dict[int, int] = {}  # both by inode
    for file in files:
        with suppress(OSError):
            status = file.lstat()
            sizes[status.st_ino] = status.st_size
            links_left[status.st_ino] = links_left.get(status.st_ino, status.st_nlink) - 1
    return sum(size for inode, size in sizes.items() if links_left[inode] <= 0)
