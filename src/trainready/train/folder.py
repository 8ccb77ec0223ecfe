"""A run's output folder: its record, its lock, and which of its files belong to the run."""

from __future__ import annotations

import errno
import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from trainready.core import documents
from trainready.core.errors import BadInput
from trainready.core.storage import LockBusy, try_lock
from trainready.train.unrecorded import UnrecordedRun
from trainready_runtime.core import ownership, run_files
from trainready_runtime.core.settings import Settings
from trainready_runtime.core.storage import replace_file
from trainready_runtime.train import checkpoints

Status = Literal["running", "finished", "interrupted", "failed"]

LOCK = ".trainready.lock"
ANOTHER_FOLDER = "name another folder with `--output`"


class RunRecord(Struct, frozen=True, kw_only=True):
    """The content of `run.json`."""

    status: Status
    step: int
    saved_step: int = 0  # of the newest checkpoint
    attempt: str  # a random id; the runtime writes nothing until it finds its own id here
    settings: Settings
    plan: dict[str, Any]
    cause: str = ""  # of a failure
    created: str
    started: str  # of the last attempt
    ended: str | None = None
    command: str
    version: str


class Folder(Struct, frozen=True):
    """The folder that `--output` names."""

    path: Path

    @property
    def record_file(self) -> Path:
        return self.path / "run.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def log(self) -> Path:
        return self.path / "train.log"

    @property
    def plot(self) -> Path:
        return self.path / "loss.svg"

    @property
    def evidence(self) -> Path:
        return self.path / "evidence.json"

    def record(self) -> RunRecord | None:
        if not self.record_file.is_file():
            return None
        return documents.read(self.record_file, RunRecord, BadInput, ANOTHER_FOLDER)

    def is_empty(self) -> bool:
        return not self.path.exists() or all(each.name == LOCK for each in self.path.iterdir())

    def saved_step(self) -> int:
        """Returns the step of the newest checkpoint, or 0."""
        return max(run_files.saved_steps(self.path), default=0)

    def has_result(self) -> bool:
        return bool(run_files.matching(self.path, (*run_files.ADAPTER_FILES, *run_files.MODEL_WEIGHTS)))

    def holds_work(self, record: RunRecord) -> bool:
        """Returns whether any step was trained. It checks the files too, since a killed run's record lags."""
        has_metrics = self.metrics.is_file() and self.metrics.stat().st_size > 0
        return record.step > 0 or has_metrics or self.saved_step() > 0

    def conflicting_files(self, earlier: RunRecord, method: str, *, continues: bool) -> list[Path]:
        """Returns the files that a run of `method` would replace, and that the user wrote or changed."""
        # transformers would load a stray adapter on top of a whole model.
        patterns = [*run_files.ADAPTER_FILES, *run_files.USUAL_SIDE_FILES, self.plot.name, self.evidence.name]
        if method == "full":
            patterns += [*run_files.MODEL_FILES, "*processor_config.json"]
        if not continues:  # a resumed run appends to it, as every run does to `train.log`
            patterns.append(self.metrics.name)
        found = self._external_files(earlier, self.path, patterns)
        after = self.saved_step() if continues else 0
        for step, folder in run_files.step_folders(self.path).items():
            if step <= after:
                continue
            if folder.is_symlink():
                found.append(folder)
            else:
                found += self._external_files(earlier, folder, run_files.CHECKPOINT_FILES)
                found += [folder / name for name in ownership.external(folder, ownership.recorded(folder))]
        return list(dict.fromkeys(found))

    def _external_files(self, earlier: RunRecord, folder: Path, patterns: Sequence[str]) -> list[Path]:
        names = ownership.external(folder, run_files.matching(folder, patterns))
        if not ownership.has_record(self.path) and not ownership.has_record(folder):
            ours = self._unrecorded(earlier).files(folder)
            names = [name for name in names if name not in ours]
        return [folder / name for name in names]

    def _unrecorded(self, earlier: RunRecord) -> UnrecordedRun:
        return UnrecordedRun(self.path, earlier.settings.method, earlier.ended)

    def adopt(self, earlier: RunRecord) -> Path | None:
        """Records the files of a run that has no record of them. Returns a backup's folder, if any."""
        return None if ownership.has_record(self.path) else self._unrecorded(earlier).adopt()

    def clear(self, record: RunRecord) -> None:
        """Deletes the run's own, unchanged files."""
        # First, so that a half-cleared run never looks finished.
        documents.write(self.record_file, replace(record, status="interrupted"))
        for folder in run_files.step_folders(self.path).values():
            checkpoints.discard(folder)
        for parent in (self.path, self.path / "checkpoints"):
            shutil.rmtree(parent / run_files.STAGING, ignore_errors=True)
        ownership.remove(self.path)

    def open_logs(self) -> None:
        """Records the files that the run appends to. One that the user has changed stays theirs."""
        names = [path.name for path in (self.metrics, self.log)]
        changed_by_user = ownership.external(self.path, names)
        ownership.record_growing(self.path, [name for name in names if name not in changed_by_user])

    def write_own(self, path: Path, content: bytes) -> None:
        """Writes a file and records it as ours, unless a file of the user's has that name."""
        if ownership.external(self.path, [path.name]):
            return
        ownership.record_growing(self.path, [path.name])  # so that the file stays ours if this is interrupted
        replace_file(path, content)
        ownership.record(self.path, [path.name])

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Creates and locks the folder. Afterwards removes it again if no run was recorded in it."""
        created = [path for path in (self.path, *self.path.parents) if not path.exists()]
        try:
            with self._lock():
                try:
                    yield
                finally:
                    if not self.record_file.exists():
                        with suppress(OSError):
                            (self.path / LOCK).unlink()
        finally:
            for path in created:
                with suppress(OSError):
                    path.rmdir()

    def _lock(self) -> AbstractContextManager[object]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            return try_lock(self.path / LOCK)
        except LockBusy:
            raise self.busy() from None
        except OSError as error:
            if error.errno == errno.ENOSPC:
                raise
            raise BadInput(f"cannot write to {self.path}: {error.strerror}", hint=ANOTHER_FOLDER) from None

    def busy(self) -> BadInput:
        return BadInput(f"another run is at work in {self.path}", hint=f"let it finish, or {ANOTHER_FOLDER}")
