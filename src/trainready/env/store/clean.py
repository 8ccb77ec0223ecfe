"""`clean`: frees what no kept generation needs, and measures what that really gives back."""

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
    freed: dict[str, int] = field(default_factory=dict)  # bytes, by what held them
    kept: list[Kept] = field(default_factory=list)

    def count(self, what: str, size: int) -> None:
        if size:
            self.freed[what] = size

    def delete(self, what: str, found: Survey) -> None:
        size = _own_bytes(found.files)
        self.kept += found.delete()
        self.count(what, size)


def clean(home: Home, *, everything: bool) -> Cleaned:
    """`everything` also gives up the rollback and offline repairs. On a full disk, deleting comes first."""
    cleaned, rules = Cleaned(), home_layout.rules(home)
    active = {place: state.recovered_state(place).active for place in (home, *named.homes(home))}
    for place in active:
        given_up = _fallbacks(place) if everything else []
        for generation in sorted({*gc.old_generations(place), *given_up}, key=lambda g: g.number):
            found = gc.survey_generation(generation)
            size = _own_bytes(found.files)
            cleaned.kept += gc.delete_generation(generation, found)
            cleaned.count(
                f"environment {generation.number}" + (f" of {place.name}" if place.name else ""), size
            )

    needed = {inventory.NAME}
    for generation in () if everything else named.all_generations(home):
        with suppress(Damaged):
            needed |= {file.filename for file in lockfile.read(generation.lock_file).files}
    why_keep = rules[home.wheelhouse]
    found = survey(home.wheelhouse, lambda file: None if file.name in needed else why_keep(file))
    found.files = [file for file in found.files if file.name not in needed]
    cleaned.delete("downloads", found)
    downloads.update_record(home)

    spare = {"uv's cache": home.cache, "scratch files": home.scratch}
    if everything:
        spare["models for chat and serve"] = home.models
    for what, folder in spare.items():
        cleaned.delete(what, survey(folder, rules[folder]))

    for place, number in active.items():
        if everything and number is not None:
            with gc.unless_disk_full():  # a state that still names a deleted generation does no harm
                documents.write(place.state, state.State(number))
    return cleaned


def _fallbacks(home: Home) -> list[Generation]:
    """The generation that `rollback` would return to, if it can be deleted."""
    previous = state.recovered_state(home).previous
    return [each for each in generations(home) if each.number == previous and not each.is_in_use()]


def _own_bytes(files: Iterable[Path]) -> int:
    """A file that has a link elsewhere too takes its room there."""
    seen: dict[int, tuple[int, int]] = {}
    for file in files:
        with suppress(OSError):
            status = file.lstat()
            seen[status.st_ino] = (seen.get(status.st_ino, (status.st_nlink, 0))[0] - 1, status.st_size)
    return sum(size for links_elsewhere, size in seen.values() if links_elsewhere <= 0)
