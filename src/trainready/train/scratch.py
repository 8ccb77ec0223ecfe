"""A run's temporary folder. It lies in the generation, whose lease protects it from `clean` and `install`."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from trainready.core.storage import is_locked, locked, try_lock
from trainready.env.store.generation import Generation


@contextmanager
def scratch_folder(generation: Generation, say: Callable[[str], None]) -> Iterator[Path]:
    """Yields a new locked folder, after deleting those that killed runs left behind."""
    root = generation.scratch
    root.mkdir(exist_ok=True)
    with ExitStack() as stack:
        # Without this lock, a folder that is not yet locked would look stale.
        with locked(root / "lock", say, "removing the temporary files of earlier runs"):
            for other in root.glob("run-*"):
                _remove_if_stale(other)
            folder = Path(tempfile.mkdtemp(prefix="run-", dir=root))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            stack.enter_context(try_lock(folder / "lock"))
        yield folder


def _remove_if_stale(folder: Path) -> None:
    with suppress(OSError):
        if not is_locked(folder / "lock"):
            shutil.rmtree(folder)
