"""An export is made beside its place, and renamed once it is proven. What stood there goes last."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from trainready.core import documents
from trainready.core.errors import BadInput
from trainready.export.replacing import ANOTHER_PLACE


@contextmanager
def drafting(output: Path) -> Iterator[Path]:
    """An empty folder on the output's volume. What a killed export left there is removed."""
    place = output.with_name(f".{output.name}.partial")
    with ExitStack() as stack:
        for folder in reversed([each for each in place.parents if not each.exists()]):
            stack.callback(_remove_if_empty, folder)
        try:
            place.mkdir(parents=True, exist_ok=True)
            held = filelock.FileLock(place / "lock").acquire(timeout=0)
        except filelock.Timeout:
            raise BadInput(f"another export is writing {output}", hint="let it finish") from None
        except OSError as error:
            raise BadInput(f"cannot write to {output.parent}: {error.strerror}", hint=ANOTHER_PLACE) from None
        stack.callback(shutil.rmtree, place, ignore_errors=True)
        stack.enter_context(held)
        _put_back(place / "old", output)
        for name in "old", "work":
            shutil.rmtree(place / name, ignore_errors=True)
        (place / "work").mkdir()
        stack.callback(_put_back, place / "old", output)
        yield place / "work"


def publish(made: Path, output: Path) -> None:
    """`made` lies in the folder that `drafting` gave."""
    for path in filter(Path.is_file, (made, *made.rglob("*"))):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
        with suppress(OSError):  # safetensors makes its files private; the folder has followed the umask
            path.chmod(made.parent.stat().st_mode & 0o666)
    if output.is_dir():
        documents.rename(output, made.parents[1] / "old")
    documents.rename(made, output)


def _put_back(old: Path, output: Path) -> None:
    if old.exists() and not output.exists():  # it was stopped between the two renames
        documents.rename(old, output)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
