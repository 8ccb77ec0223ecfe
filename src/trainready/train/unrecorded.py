"""Infers which files belong to a run that release 0.1.0 stored, since it kept no record of them.

A file counts as ours if such a run wrote one of that name, and it is no newer than `run.json`, which a run
writes last. In a copy that lost the files' times an edit cannot be seen, so the editable files are backed
up.
"""

from __future__ import annotations

import math
import shutil
from datetime import datetime
from pathlib import Path

from trainready_runtime.core import ownership, run_files

BACKUP = "backup"
_WRITTEN_LAST = ("train.log", "loss.svg")  # just after `run.json`
_LOGS = ("metrics.jsonl", "evidence.json", *_WRITTEN_LAST)
_SLACK_SECONDS = 10
# Few tokenizers write these, so the name alone says nothing.
_RARE_FILES = (
    "tokenizer.model", "special_tokens_map.json", "merges.txt", "added_tokens.json", "vocab.json",
    "vocab.txt",
)  # fmt: skip


class UnrecordedRun:
    def __init__(self, folder: Path, method: str, ended: str | None) -> None:
        self.folder = folder
        self.weight_files = run_files.MODEL_FILES if method == "full" else run_files.ADAPTER_FILES
        self.has_times = _has_own_times(folder, ended)
        self.last_write = (folder / "run.json").stat().st_mtime if self.has_times else math.inf

    def files(self, folder: Path) -> list[str]:
        """Returns the names of the run's own files in its folder, or in a checkpoint's."""
        if folder == self.folder:
            return self._untouched(folder, [*_LOGS, *self._result()])
        if not (folder / run_files.CHECKPOINT_RECORD).is_file():
            return []
        return self._untouched(folder, run_files.matching(folder, run_files.CHECKPOINT_FILES))

    def adopt(self) -> Path | None:
        """Records the run's files as ours. Returns the backup's folder, if one was made."""
        backup = None if self.has_times else self._back_up()
        for folder in (*run_files.step_folders(self.folder).values(), self.folder):
            if not ownership.has_record(folder) and (names := self.files(folder)):
                ownership.record(folder, names)
        return backup

    def _result(self) -> list[str]:
        """Returns the names of the saved weights and the files that go with them."""
        main = run_files.matching(self.folder, self.weight_files)
        weights = [self.folder / name for name in main if name.endswith(".safetensors")]
        if not weights:
            return []
        names = [*main, *run_files.USUAL_SIDE_FILES]
        names += run_files.matching(self.folder, ["additional_chat_templates/*.jinja"])
        if self.has_times:  # the tokenizer was saved right after the weights
            saved = weights[0].stat().st_mtime
            rare = run_files.matching(self.folder, _RARE_FILES)
            names += [name for name in rare if (self.folder / name).lstat().st_mtime >= saved]
        return names

    def _untouched(self, folder: Path, names: list[str]) -> list[str]:
        """Returns the names whose files were not modified after the run."""
        found = []
        for name in names:
            path = folder / name
            latest = self.last_write + (_SLACK_SECONDS if name in _WRITTEN_LAST else 0)
            if path.is_file() and not path.is_symlink() and path.stat().st_mtime <= latest:
                found.append(name)
        return found

    def _back_up(self) -> Path | None:
        names = [
            name for name in self._untouched(self.folder, self._result()) if not name.endswith(".safetensors")
        ]
        if not names:
            return None
        backup, number = self.folder / BACKUP, 1
        while backup.exists():
            number += 1
            backup = self.folder / f"{BACKUP}-{number}"
        for name in names:
            (backup / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.folder / name, backup / name)
        return backup


def _has_own_times(folder: Path, ended: str | None) -> bool:
    """Returns whether the files still have the run's modification times. False for a killed run."""
    try:
        end = datetime.strptime(ended or "", "%Y-%m-%dT%H:%M:%S%z").timestamp()
        first, last = ((folder / name).stat().st_mtime for name in ("evidence.json", "run.json"))
    except (OSError, ValueError):
        return False
    return first < end and abs(last - end) < _SLACK_SECONDS
