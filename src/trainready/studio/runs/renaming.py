"""Renames a run's folder. Its exports, its chats and the later stages that name it follow."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from trainready.core.errors import BadInput
from trainready.core.text import some
from trainready.export import cache
from trainready.studio.chat.chats import Chats
from trainready.studio.moves import relocate_in, relocated
from trainready.studio.runs import dependents, export_files
from trainready.studio.runs.exports import Exports
from trainready.studio.runs.history import History, Run
from trainready.train import index
from trainready.train.folder import Folder
from trainready_runtime.core import ownership, run_files
from trainready_runtime.core.storage import rename

MAX_NAME_BYTES = 150  # an export's name is longer, and a file system allows 255
FORBIDDEN_CHARACTERS = re.compile(r'[\x00-\x1f\x7f\ud800-\udfff/\\<>:"|?*]')
WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


def checked_name(typed: str) -> str:
    """Returns a folder's name that is valid on every system, since runs get copied between them."""
    name = typed.strip()
    if not name:
        fault = "cannot be empty"
    elif found := FORBIDDEN_CHARACTERS.search(name):
        fault = f"cannot contain `{found[0] if found[0].isprintable() else ascii(found[0])[1:-1]}`"
    elif name.startswith(".") or name.endswith("."):
        fault = "cannot start or end with a dot"
    elif len(name.encode()) > MAX_NAME_BYTES:
        fault = f"cannot be longer than {MAX_NAME_BYTES} bytes"
    elif WINDOWS_DEVICE.fullmatch(name):
        fault = f"cannot be `{name}`, which Windows reserves"
    else:
        return name
    raise BadInput(f"a run's name {fault}", hint="type another name")


class Renaming:
    def __init__(self, history: History, exports: Exports, chats: Chats) -> None:
        self.history, self.exports, self.chats = history, exports, chats
        self.places, self.jobs = history.places, history.jobs

    def rename(self, text: str, name: str) -> Path:
        """Gives a run another name in the same parent folder, and returns its new path."""
        with self.jobs.lock:  # no job starts meanwhile
            run = self.history.find(text)
            run.require_record()
            old, new = run.path, run.path.parent / checked_name(name)
            if new.name == old.name:
                return old
            runs = self.history.all()
            later = dependents.naming(old, runs)
            self._require_movable(old, new, runs, later)
            # An export that a run was trained on keeps its name.
            outputs = [output for output in self.exports.outputs(run) if not dependents.naming(output, runs)]
            for job in self.jobs.all(subject=str(new)):  # of an earlier run of that name
                self.jobs.forget(job)
            with self.chats.following({old: new}):
                rename(old, new)
            self.jobs.follow_move(old, new)
            for output in (Path(relocated(str(each), old, new)) for each in outputs):  # it may lie in the run
                with suppress(BadInput, OSError):  # it is in use, and works as well under its old name
                    dependents.require_idle(output, runs, self.jobs, self.places)
                    self._rename_export(output, old.name, new.name)
            for each in (run, *later):
                self._update_records(each.path, old, new)
        self.history.catalog.found(anew=True)
        cache.forget(old, self.places.home)
        return new

    def _require_movable(self, old: Path, new: Path, runs: list[Run], later: list[Run]) -> None:
        if any(folder.is_relative_to(old) for folder in self.places.folders):
            hint = "start studio in the folder above it"
            raise BadInput(f"studio was started on {old}, so it cannot rename that folder", hint=hint)
        dependents.require_idle(old, runs, self.jobs, self.places)
        if adapters := [run.path.name for run in later if dependents.is_adapter_on(run, old)]:
            raise BadInput(
                f"{old.name} is the base model of {some(adapters)}",
                details="An adapter finds its base model by its path, and so does every copy of the adapter.",
                hint="keep this name, or delete what was trained on it first",
            )
        # On a file system that ignores case, the new name may be the same folder's.
        is_taken = os.path.lexists(new) and (new.is_symlink() or not new.samefile(old))
        if is_taken or any(run.path == new and run.is_live for run in runs):
            raise BadInput(f"{new.parent} already has a `{new.name}`", hint="type another name")

    def _rename_export(self, output: Path, old_name: str, new_name: str) -> None:
        if renames := export_files.renames(output, old_name, new_name):
            with self.chats.following({output: renames[output]}):
                export_files.move(output, renames)
            self.jobs.follow_move(output, renames[output])

    def _update_records(self, former_path: Path, old: Path, new: Path) -> None:
        """Updates the paths that a run and its checkpoints have stored."""
        path, home = Path(relocated(str(former_path), old, new)), self.places.home
        if entry := index.read(home, former_path):
            index.forget(home, former_path)
            index.write(home, replace(entry, path=str(path), inputs=relocated(entry.inputs, old, new)))
        relocate_in(Folder(path).record_file, old, new)
        name = run_files.CHECKPOINT_RECORD
        for folder in run_files.step_folders(path).values():
            is_ours = not folder.is_symlink() and ownership.is_ours(folder, name)
            if is_ours and relocate_in(folder / name, old, new):
                ownership.record(folder, [name])
