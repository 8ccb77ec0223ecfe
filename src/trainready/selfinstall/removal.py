"""Removes what trainready installed, and nothing else."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from trainready.core.errors import TrainreadyError
from trainready.core.home import Home
from trainready.core.storage import is_locked
from trainready.env.store import home_layout, links, named, notebooks
from trainready.env.store.deleting import Kept, survey, why_keep_all
from trainready.env.store.gc import delete_generation, exclusive_on_any_disk
from trainready.selfinstall import executable, launcher, search_path
from trainready.selfinstall.trash import Trash

IN_USE = "it was in use, and can be deleted now"


def uninstall(home: Home) -> list[Kept]:
    """Removes the home's contents and the launcher. Returns what is left, such as the user's own files."""
    trash, rules = Trash(home.root), home_layout.rules(home)
    running_on = (home.managers, home.pythons)  # this very process runs on them, so they go last
    with exclusive_on_any_disk(home):
        named.require_idle(home, named.all_generations(home))
        _require_no_server(home)
        kept = _remove_environments(home, trash)
        for folder, rule in rules.items():
            if folder not in running_on:
                kept += survey(folder, rule).delete(trash.remove)
        kept += _remove_launcher(home, trash)
        for path in (home.log, home.studio / "mcp.log", home.manager):
            trash.remove(path)
        for folder in running_on:
            kept += survey(folder, rules[folder]).delete(trash.remove)
    trash.remove(home.lock)
    # Without the marker, the next install would refuse our folders that still hold the user's files.
    if not any(os.path.lexists(path) for path in home.contents):
        trash.remove(home.marker)
    for folder in (*home.studio.glob("*"), home.studio, home.root / "bin", home.root):
        with suppress(OSError):
            folder.rmdir()

    expected = [home.studio, home.marker]
    if trash.folder.exists() and trash.empty_after_exit():
        expected.append(trash.folder)
    else:
        kept += [Kept(str(path), IN_USE) for path in trash.elsewhere]
    for path in (*home.root.glob("*"), *home.studio.glob("*")):
        is_listed = any(Path(each.path).is_relative_to(path) for each in kept)
        if not is_listed and path not in expected:
            kept.append(Kept(str(path), _why_left(path, home, trash)))
    return sorted(kept)


def _remove_environments(home: Home, trash: Trash) -> list[Kept]:
    generations = named.all_generations(home)
    for place in (home, *named.homes(home)):
        # First, so that an interrupted removal never leaves half of an active environment.
        trash.remove(place.state)
        links.unlink(place.current)
        notebooks.unregister(place)
    kept: list[Kept] = []
    for generation in generations:
        is_external = generation.venv != generation.folder
        left = delete_generation(generation)
        if is_external:
            kept += [each for each in left if not Path(each.path).is_relative_to(home.root)]
    return kept + named.left_in(home.environments) + named.left_in(home.named)


def _remove_launcher(home: Home, trash: Trash) -> list[Kept]:
    """Removes the launcher and its entry in PATH, unless it now belongs to another home."""
    command = launcher.installed(home)
    if not command or not launcher.is_ours(command) or not launcher.serves(command, home):
        return []
    search_path.remove(command.parent)
    paths = (command, *executable.retired(command))
    for path in paths:
        trash.remove(path)
    return [Kept(str(path), "it cannot be deleted") for path in paths if path.exists()]


def _require_no_server(home: Home) -> None:
    """Refuses while a server runs. It uses no environment, but needs the manager's and llama.cpp's files."""
    if any(is_locked(lock) for lock in home.serving.glob("servers/*.lock")):
        raise TrainreadyError("`trainready serve` is running", hint="stop it, then run this command again")


def _why_left(path: Path, home: Home, trash: Trash) -> str:
    if path == trash.folder:
        return IN_USE
    if path.parent == home.studio and path.name in ("conversations", "uploads", "mcp.json"):
        return "it is yours, from studio"
    return why_keep_all(path)
