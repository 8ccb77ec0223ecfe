"""Deletes trainready's own files from a folder, and says what it kept. Nothing here needs free space."""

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
    path: str
    reason: str


@dataclass
class Survey:
    """What a folder holds."""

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
    """`folder` may be a link, as to another drive. No link inside it is followed."""
    found = Survey()
    _visit(folder, why_keep, found)
    return found


def why_keep_all(path: Path) -> str:
    """The reason for something that no rule of ours covers."""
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
            ours_before, folders_before, kept_before = len(found.files), len(found.folders), len(found.kept)
            _visit(path, why_keep, found)
            reasons = [each.reason for each in found.kept[kept_before:]]
            if reasons and len(found.files) == ours_before:  # none of it is ours
                del found.folders[folders_before:]
                if len(reasons) > 1 and len(set(reasons)) == 1 and reasons[0] != A_RUN:
                    found.kept[kept_before:] = [Kept(str(path), reasons[0])]
        elif entry.name != ".DS_Store" and (reason := why_keep(path)):
            found.kept.append(Kept(str(path), reason))
        else:
            found.files.append(path)
    if not folder.is_symlink():
        found.folders.append(folder)


def _is_plain_folder(entry: os.DirEntry[str]) -> bool:
    if not entry.is_dir(follow_symlinks=False):
        return False
    return not getattr(entry.stat(follow_symlinks=False), "st_reparse_tag", 0)  # a junction has one


def _is_run(folder: Path) -> bool:
    """Other programs write a `run.json` too."""
    with suppress(OSError, ValueError, TypeError, RecursionError):
        return "attempt" in json.loads((folder / "run.json").read_bytes())
    return False


def _is_record(file: Path) -> bool:
    return file.name == "RECORD" or file.name.startswith(".")
