"""Deletes a run, and if the user asks, its exports and chats. Only trainready's own, unchanged files go."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainready.core.errors import BadInput
from trainready.core.text import some
from trainready.export import cache
from trainready.studio import stamps
from trainready.studio.chat.chats import Chats
from trainready.studio.runs import dependents, export_files
from trainready.studio.runs.exports import Exports
from trainready.studio.runs.history import History, Run
from trainready.train import index
from trainready.train.folder import LOCK, Folder
from trainready.train.unrecorded import UnrecordedRun
from trainready_runtime.core import ownership, run_files


@dataclass(frozen=True)
class Contents:
    """The files of a run or of an export, sorted into ours and the user's."""

    path: Path
    ours: list[Path]  # the records come last, so that an interrupted deletion can be repeated
    kept: list[Path]

    @classmethod
    def of_run(cls, run: Run) -> Contents:
        record, path = run.require_record(), run.path
        files = [path / name for name in ownership.files_in(path)]
        ours = [file for file in files if run_files.STAGING in file.relative_to(path).parts]
        checkpoints = [each for each in run_files.step_folders(path).values() if each.resolve() == each]
        for folder in (*checkpoints, path):
            if ownership.has_record(folder):
                names = [name for name in ownership.recorded(folder) if ownership.is_ours(folder, name)]
                names.append(ownership.RECORD)
            elif not ownership.has_record(path):
                names = UnrecordedRun(path, record.settings.method, record.ended).files(folder)
            else:
                names = []
            ours += [folder / name for name in names]
        ours.append(Folder(path).record_file)
        return cls(path, ours, sorted(set(files) - {*ours, path / LOCK}))

    @classmethod
    def of_export(cls, output: Path) -> Contents:
        ours = export_files.own_files(output)
        return cls(output, ours, sorted(set(export_files.all_files(output)) - set(ours)))

    def size(self) -> int:
        return sum(file.lstat().st_size for file in self.ours)

    def delete(self) -> None:
        for file in self.ours:
            file.unlink(missing_ok=True)

    def remove_emptied_folders(self) -> None:
        """Removes the folders that held only our files, but never the one that studio works in."""
        parents = {
            parent for file in self.ours for parent in file.parents if parent.is_relative_to(self.path)
        }
        for folder in sorted(parents - {Path.cwd()}, reverse=True):
            with suppress(OSError):
                folder.rmdir()


class Deleting:
    def __init__(self, history: History, exports: Exports, chats: Chats) -> None:
        self.history, self.exports, self.chats = history, exports, chats
        self.places, self.jobs = history.places, history.jobs

    def preview(self, text: str) -> dict[str, Any]:
        """Says what deleting the run would remove and keep. Raises if it cannot be deleted now."""
        run, runs = self.history.find(text), self.history.all()
        self._require_deletable(run, runs)
        outputs = self.exports.outputs(run)
        contents, exports = Contents.of_run(run), self._unused(outputs, runs)
        exported = {file for output in outputs for file in export_files.all_files(output)}
        exported.update(file for each in exports for file in each.ours)
        return {
            "stamp": self._stamp(run, outputs),
            "bytes": contents.size(),
            "kept": [os.path.relpath(file, run.path) for file in contents.kept if file not in exported],
            "exports": [self.places.short(each.path) for each in exports],
            "export_bytes": sum(each.size() for each in exports),
            "kept_exports": [
                self.places.short(path)
                for path in (
                    *(output for output in outputs if dependents.naming(output, runs)),
                    *(file for each in exports for file in each.kept),
                )
            ],
            "chats": len(self.chats.of_models([run.path])),
            "export_chats": len(self.chats.of_models([each.path for each in exports])),
            "later": [each.path.name for each in dependents.naming(run.path, runs)],
        }

    def delete(self, text: str, stamp: str, *, with_exports: bool, with_chats: bool) -> None:
        """Deletes the run, if it is still as the preview with that stamp described it."""
        with self.jobs.lock:  # no job starts meanwhile
            run, runs = self.history.find(text), self.history.all()
            self._require_deletable(run, runs)
            outputs = self.exports.outputs(run)
            if self._stamp(run, outputs) != stamp:
                raise BadInput(
                    f"{run.path.name} has new weights, exports or chats, so nothing was deleted",
                    hint="check the list above, and delete it again",
                )
            exports = self._unused(outputs, runs) if with_exports else []
            for export in exports:
                dependents.require_idle(export.path, runs, self.jobs, self.places)
            models = [run.path, *(export.path for export in exports)]
            chats = self.chats.of_models(models) if with_chats else []
            with self.chats.following(dict.fromkeys(models)):
                self._delete_files(run, exports)
            for job in self.jobs.all(subject=str(run.path)):
                self.jobs.forget(job)
        for name in chats:
            self.chats.delete(name)
        index.forget(self.places.home, run.path)
        cache.forget(run.path, self.places.home)

    def _stamp(self, run: Run, outputs: list[Path]) -> str:
        chats = sorted(self.chats.of_models([run.path, *outputs]))
        return stamps.stamp([], run.require_record().attempt, outputs, chats)

    def _require_deletable(self, run: Run, runs: list[Run]) -> None:
        dependents.require_idle(run.path, runs, self.jobs, self.places)
        later = dependents.naming(run.path, runs)
        if needy := [each.path.name for each in later if dependents.needs_weights_in(each, run.path)]:
            raise BadInput(
                f"{some(needy)} cannot be loaded or resumed without the weights of {run.path.name}",
                hint="keep this run, or delete what was trained on it first",
            )

    def _unused(self, outputs: list[Path], runs: list[Run]) -> list[Contents]:
        """Returns the exports that no run was trained on."""
        return [Contents.of_export(output) for output in outputs if not dependents.naming(output, runs)]

    def _delete_files(self, run: Run, exports: list[Contents]) -> None:
        """Deletes the run last, so that it is still listed if anything fails."""
        with Folder(run.path).locked():  # keeps out a `train` in a terminal
            everything = [*exports, Contents.of_run(run)]
            for contents in everything:
                contents.delete()
        (run.path / LOCK).unlink(missing_ok=True)  # Windows cannot delete it while it is held
        for contents in everything:
            contents.remove_emptied_folders()
