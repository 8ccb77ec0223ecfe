"""Stages an export beside its output, and swaps it in. The old output is deleted last."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from trainready.core.errors import BadInput
from trainready.core.storage import LockBusy, try_lock
from trainready.export.replacing import ANOTHER_PLACE
from trainready_runtime.core.storage import flush_to_disk, rename


@contextmanager
def staging_folder(output: Path) -> Iterator[Path]:
    """Yields an empty, locked folder on the output's volume. First cleans up after a killed export."""
    root = output.with_name(f".{output.name}.partial")
    old, work = root / "old", root / "work"
    with ExitStack() as stack:
        for folder in reversed([parent for parent in root.parents if not parent.exists()]):
            stack.callback(_remove_if_empty, folder)
        try:
            root.mkdir(parents=True, exist_ok=True)
            lock = try_lock(root / "lock")
        except LockBusy:
            raise BadInput(f"another export is writing {output}", hint="let it finish") from None
        except OSError as error:
            raise BadInput(f"cannot write to {output.parent}: {error.strerror}", hint=ANOTHER_PLACE) from None
        stack.callback(shutil.rmtree, root, ignore_errors=True)
        stack.enter_context(lock)
        _restore(old, output)
        shutil.rmtree(old, ignore_errors=True)
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir()
        stack.callback(_restore, old, output)
        yield work


def publish(staged: Path, output: Path) -> None:
    """Moves a file or folder from the `staging_folder` to `output`, replacing what is there."""
    flush_to_disk(staged)
    file_mode = staged.parent.stat().st_mode & 0o666  # the folder follows the umask; safetensors does not
    for path in filter(Path.is_file, (staged, *staged.rglob("*"))):
        with suppress(OSError):
            path.chmod(file_mode)
    if output.is_dir():
        rename(output, staged.parents[1] / "old")
    rename(staged, output)


def _restore(old: Path, output: Path) -> None:
    """Moves the old output back, if an export was stopped between the two renames of `publish`."""
    if old.exists() and not output.exists():
        rename(old, output)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
