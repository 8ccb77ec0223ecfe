"""Deletes generations that are no longer needed."""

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
    """Sorts a generation's files. In an unfinished one all are ours, though no RECORD lists them yet."""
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
    """Deletes a generation, and returns the user's files in it, which stay. `found` is its survey."""
    found = found or survey_generation(generation)
    venv, marker = generation.venv, generation.folder / DELETED
    # The record goes first, so that a half-deleted generation never looks finished.
    with suppress(OSError):
        generation.record_file.replace(marker)
    external_venv.unlink_active(venv)
    kept = found.delete()
    with suppress(OSError):
        if list(generation.folder.iterdir()) == [marker]:
            marker.unlink()
            generation.folder.rmdir()
    external_venv.remove_if_empty(venv)
    return kept


def old_generations(home: Home) -> list[Generation]:
    """Returns all generations except the active one, the previous one, a waiting one and any in use."""
    stored = state.recovered_state(home)
    kept = [numbered(home, number) for number in (stored.active, stored.previous) if number is not None]
    kept += filter(None, [state.waiting_generation(home)])
    return [each for each in generations(home) if each not in kept and not each.is_in_use()]


def tidy(home: Home) -> None:
    """Deletes the old generations and the scratch files."""
    for generation in old_generations(home):
        delete_generation(generation)
    survey(home.scratch, home_layout.rules(home)[home.scratch]).delete()


@contextmanager
def exclusive_on_any_disk(home: Home) -> Iterator[None]:
    """Takes the home's lock, or goes without if the disk is too full for anyone to create it."""
    with ExitStack() as stack:
        with unless_disk_full():
            stack.enter_context(state.exclusive(home))
        yield


@contextmanager
def unless_disk_full() -> Iterator[None]:
    """Suppresses the error of a full disk or an exceeded quota."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
