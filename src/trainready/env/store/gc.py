"""Deleting what is ours and no longer needed."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from trainready.core.home import Home
from trainready.env.store import external_venv, home_layout, state
from trainready.env.store.deleting import Kept, Survey, survey
from trainready.env.store.generation import Generation, generations, numbered

DELETED = ".deleted"  # marks a generation that was in use once, and so may hold files of the user's


def survey_generation(generation: Generation) -> Survey:
    """Finds its own files. All of an unfinished one is ours, though its packages have no RECORDs yet."""
    was_finished = generation.record_file.exists() or (generation.folder / DELETED).exists()
    folders = [generation.folder]
    if generation.venv.parent.name == external_venv.OURS:
        folders.insert(0, generation.venv)
    whole = Survey()
    for folder in folders:
        found = survey(folder, home_layout.generation_rule(folder) if was_finished else lambda _: None)
        whole.files += [file for file in found.files if file.name != DELETED]
        whole.folders += found.folders
        whole.kept += found.kept
    return whole


def delete_generation(generation: Generation, found: Survey | None = None) -> list[Kept]:
    """Returns the user's files in it, which stay. `found` saves a second survey."""
    found, venv, marker = found or survey_generation(generation), generation.venv, generation.folder / DELETED
    # The record goes first, so that a half-deleted generation never looks finished.
    with suppress(OSError):
        generation.record_file.replace(marker)
    external_venv.close_doors(venv)
    kept = found.delete()
    with suppress(OSError):
        if list(generation.folder.iterdir()) == [marker]:
            marker.unlink()
            generation.folder.rmdir()
    external_venv.remove_if_empty(venv)
    return kept


def old_generations(home: Home) -> list[Generation]:
    """All but the active one, the one before it, one that waits for verification, and any in use."""
    stored = state.recovered_state(home)
    kept = [numbered(home, number) for number in (stored.active, stored.previous) if number is not None]
    kept += filter(None, [state.waiting_generation(home)])
    return [each for each in generations(home) if each not in kept and not each.is_in_use()]


def tidy(home: Home) -> None:
    for generation in old_generations(home):
        delete_generation(generation)
    survey(home.scratch, home_layout.rules(home)[home.scratch]).delete()


@contextmanager
def exclusive_on_any_disk(home: Home) -> Iterator[None]:
    """The home's lock. Where there is no room even for its empty file, nobody else can hold it."""
    with ExitStack() as stack:
        with unless_disk_full():
            stack.enter_context(state.exclusive(home))
        yield


@contextmanager
def unless_disk_full() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
