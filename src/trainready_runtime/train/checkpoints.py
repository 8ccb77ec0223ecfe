"""Writes checkpoints and the result safely: into a staging folder, flushed to disk, then renamed."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path

from trainready_runtime.core import ownership, run_files
from trainready_runtime.core.errors import Failure
from trainready_runtime.core.protocol import Stage
from trainready_runtime.core.storage import flush_to_disk, rename

FORMAT = 1
KEPT = 2  # the newest may turn out to have diverged


@dataclass(frozen=True)
class Checkpoint:
    """The contents of `checkpoint.json`."""

    step: int
    fingerprint: str  # of the data
    model_revision: str | None
    micro_batch_tokens: int  # another size would round the sums differently
    loss_scale: float
    precision: str  # as in the plan; a resumed run may have another
    max_length: int | None = None  # None in 0.1.0's checkpoints, as are the next two
    model_fingerprint: str | None = None  # of a local base model
    columns: dict[str, str] | None = None  # the fingerprints of the columns that GRPO's rewards can read
    tokenisation: int = 1  # the version of tokenization that `fingerprint` comes from
    stages: list[Stage] | None = None  # the runs before this one
    end_tokens: list[int] | None = None  # of this stage and those before it
    linears_only: bool = True  # QLoRA quantises as in 0.1.0: all linear layers but the head, and no experts

    def folder(self, output: Path) -> Path:
        return run_files.checkpoint_folder(output, self.step)


def newest(output: Path) -> Checkpoint | None:
    """Reads the record of the run's latest checkpoint, or returns None if it has none."""
    steps = run_files.saved_steps(output)
    if not steps:
        return None
    folder = run_files.checkpoint_folder(output, steps[-1])
    try:
        values = json.loads((folder / run_files.CHECKPOINT_RECORD).read_bytes())
        if values.pop("format") > FORMAT:
            hint = "update trainready with its installer"
            raise Failure(f"a newer trainready wrote {folder}", blame="input", hint=hint)
        return Checkpoint(
            **{each.name: values[each.name] for each in fields(Checkpoint) if each.name in values}
        )
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise damaged(folder, error) from error


def damaged(folder: Path, error: Exception) -> Failure:
    """Returns the error for a checkpoint that cannot be loaded."""
    hint = "restore it from a copy, or start a new run with `--overwrite` or in another folder"
    if len(run_files.saved_steps(folder.parent.parent)) > 1:
        hint = "delete that folder, and `--resume` continues from the checkpoint before it"
    return Failure(f"the checkpoint {folder} is damaged: {str(error)[:200]}", blame="input", hint=hint)


def write(output: Path, checkpoint: Checkpoint, fill: Callable[[Path], None]) -> None:
    """Writes a checkpoint, whose files `fill` creates in the folder it is given, and prunes older ones."""
    target = checkpoint.folder(output)

    def complete(staging: Path) -> None:
        fill(staging)
        text = json.dumps({"format": FORMAT, **asdict(checkpoint)}, indent=2)
        (staging / run_files.CHECKPOINT_RECORD).write_text(f"{text}\n")
        ownership.record(staging, ownership.files_in(staging))

    staging = _staged(target.parent, complete)
    if target.exists():  # an earlier checkpoint of this step, to which the user added files
        _move_in(staging, target, last=[run_files.CHECKPOINT_RECORD])
    else:
        rename(staging, target)
    prune(output, KEPT)


def publish(output: Path, fill: Callable[[Path], None]) -> None:
    """Writes the result. The config file is moved in last, so a folder that loads is complete."""
    staging = _staged(output, fill)
    stale = set(run_files.matching(output, run_files.MODEL_WEIGHTS)) - set(ownership.files_in(staging))
    _move_in(staging, output, last=["config.json", "adapter_config.json"])
    ownership.remove(output, stale)


def require_replaceable(folder: Path, names: Iterable[str]) -> None:
    """Raises if writing `names` would replace a file that the user added or changed."""
    for name in ownership.external(folder, names):
        cause = f"{folder / name} would be replaced, and is not as trainready wrote it"
        raise Failure(cause, blame="input", hint=run_files.IN_THE_WAY_HINT)


def prune(output: Path, keep: int) -> None:
    """Deletes the checkpoints that are older than the newest `keep`."""
    kept = run_files.saved_steps(output)[-keep:]
    for step, folder in run_files.step_folders(output).items():
        if kept and step < kept[0]:
            discard(folder)


def discard(folder: Path) -> None:
    """Deletes our files of a checkpoint. One that the user has changed or symlinked is left alone."""
    names = ownership.recorded(folder)
    if folder.is_symlink() or not names or ownership.external(folder, names):
        return
    with suppress(PermissionError):  # Windows cannot delete a file that is open elsewhere
        ownership.remove(folder, [run_files.CHECKPOINT_RECORD])  # first: half a checkpoint must not load
        ownership.remove(folder)
    with suppress(OSError):  # the user may have added files
        folder.rmdir()


def _move_in(staging: Path, folder: Path, last: list[str]) -> None:
    try:
        require_replaceable(folder, ownership.files_in(staging))
        ownership.move_in(staging, folder, last)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _staged(parent: Path, fill: Callable[[Path], None]) -> Path:
    """Returns a staging folder in `parent` that `fill` has written and that is flushed to disk."""
    staging = parent / run_files.STAGING
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        fill(staging)
        for path in filter(Path.is_file, staging.rglob("*")):
            with suppress(OSError):  # safetensors makes its files private; the folder has followed the umask
                path.chmod(staging.stat().st_mode & 0o666)
        flush_to_disk(staging)
    except Exception as error:
        free = shutil.disk_usage(parent).free
        shutil.rmtree(staging, ignore_errors=True)
        if free < 2**24:  # torch and safetensors do not raise ENOSPC
            hint = "free some space"
            raise Failure(f"the disk that holds {parent} is full", blame="machine", hint=hint) from error
        raise
    return staging
