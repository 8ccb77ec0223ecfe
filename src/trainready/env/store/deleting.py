"""Deletes trainready's own files from a folder, and reports what it kept. It works on a full disk."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import Struct

from trainready.env.store.home_layout import NOT_OURS, Rule

A_RUN = "it is a training run"


class Kept(Struct, frozen=True, order=True):
    """A file or folder that was not deleted, and why."""

    path: str
    reason: str


@dataclass
class Survey:
    """A folder's contents, sorted into ours and the user's."""

    files: list[Path] = field(default_factory=list)  # ours
    folders: list[Path] = field(default_factory=list)  # the deepest first
    kept: list[Kept] = field(default_factory=list)

    def delete(self, unlink: Callable[[Path], None] = Path.unlink) -> list[Kept]:
        """Deletes our files and the folders that are then empty, and returns what is kept."""
        # The records go last, so that an interrupted deletion can be repeated.
        for file in sorted(self.files, key=_is_record):
            try:
                unlink(file)
            except FileNotFoundError:
                pass
            except OSError as error:
                self.kept.append(Kept(str(file), f"it cannot be deleted: {error.strerror}"))
        for folder in self.folders:
            with suppress(OSError):
                folder.rmdir()
        return self.kept


def survey(folder: Path, why_keep: Rule) -> Survey:
    """Sorts a folder's contents by a rule. `folder` may be a link; links inside are not followed."""
    found = Survey()
    _visit(folder, why_keep, found)
    return found


def why_keep_all(path: Path) -> str:
    """Returns the reason to keep a path that no rule covers."""
    return A_RUN if _is_run(path) else NOT_OURS


def _visit(folder: Path, why_keep: Rule, found: Survey) -> None:
    try:
        entries = list(os.scandir(folder))
    except OSError:
        return
    if any(entry.name == "run.json" for entry in entries) and _is_run(folder):
        found.kept.append(Kept(str(folder), A_RUN))
        return
    for entry in entries:
        path = folder / entry.name
        if _is_plain_folder(entry):
            _visit_subfolder(path, why_keep, found)
        elif entry.name != ".DS_Store" and (reason := why_keep(path)):
            found.kept.append(Kept(str(path), reason))
        else:
            found.files.append(path)
    if not folder.is_symlink():
        found.folders.append(folder)


def _visit_subfolder(folder: Path, why_keep: Rule, found: Survey) -> None:
    """Adds a subfolder's files. One that holds only the user's files is left whole, and listed once."""
    inside = survey(folder, why_keep)
    if inside.kept and not inside.files:
        inside.folders = []
        reasons = {each.reason for each in inside.kept}
        if len(inside.kept) > 1 and len(reasons) == 1 and A_RUN not in reasons:
            inside.kept = [Kept(str(folder), reasons.pop())]
    found.files += inside.files
    found.folders += inside.folders
    found.kept += inside.kept


def _is_plain_folder(entry: os.DirEntry[str]) -> bool:
    if not entry.is_dir(follow_symlinks=False):
        return False
    return not getattr(entry.stat(follow_symlinks=False), "st_reparse_tag", 0)  # a junction has one


def _is_run(folder: Path) -> bool:
    """Returns whether the folder holds a run of ours. Other programs write a `run.json` too."""
    with suppress(OSError, ValueError, TypeError, RecursionError):
        return "attempt" in json.loads((folder / "run.json").read_bytes())
    return False


def _is_record(file: Path) -> bool:
    return file.name == "RECORD" or file.name.startswith(".")
