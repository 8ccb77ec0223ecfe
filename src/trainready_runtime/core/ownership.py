"""Tracks which files in a run's folder trainready wrote, so that the user's own are never replaced.

See `file_record` for the format. The manager imports this module too, so it uses only the standard library.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from trainready_runtime.core.file_record import GROWING, Entries, FileRecord
from trainready_runtime.core.fingerprints import file_fingerprint
from trainready_runtime.core.storage import rename

RECORD = ".trainready-files.json"


def has_record(folder: Path) -> bool:
    return (folder / RECORD).is_file()


def recorded(folder: Path) -> list[str]:
    """Returns the recorded names, whether or not their files are still there and unchanged."""
    return sorted(_read(folder))


def files_in(folder: Path) -> list[str]:
    """Lists all files and links under `folder`, except its record. Links are not followed."""
    names = []
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        names += [Path(parent, name).relative_to(folder).as_posix() for name in (*files, *links)]
    return sorted(name for name in names if name != RECORD)


def is_ours(folder: Path, name: str) -> bool:
    """Returns whether the file exists, was recorded, and is unchanged."""
    return _matches(folder, name, _read(folder))


def external(folder: Path, names: Iterable[str]) -> list[str]:
    """Returns the `names` that exist and must not be replaced, because they are unrecorded or changed."""
    entries = _read(folder)
    return [name for name in names if os.path.lexists(folder / name) and not _matches(folder, name, entries)]


def record(folder: Path, names: Iterable[str]) -> None:
    """Records these files as ours, as they are now."""
    _write(folder, _read(folder) | {name: [file_fingerprint(folder / name)] for name in names})


def record_growing(folder: Path, names: Iterable[str]) -> None:
    """Records files that we are about to append to, such as logs. They are ours until `seal`."""
    _write(folder, _read(folder) | {name: [GROWING] for name in names})


def seal(folder: Path) -> None:
    """Records the growing files as they are now, and forgets those that were never written."""
    entries = _read(folder)
    for name in [name for name, known in entries.items() if GROWING in known]:
        if _matches(folder, name, entries):
            entries[name] = [file_fingerprint(folder / name)]
        else:
            del entries[name]
    _write(folder, entries)


def move_in(staging: Path, folder: Path, last: Sequence[str] = ()) -> None:
    """Moves every file under `staging` into `folder` and records it. The names in `last` move last.

    Raises FileExistsError, before anything moves, where that would replace a file that is not ours.
    """
    names = sorted(files_in(staging), key=lambda name: name in last)
    for name in external(folder, names):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(folder / name))
    before = _read(folder)
    new = {name: [file_fingerprint(staging / name)] for name in names}
    _write(folder, before | {name: before.get(name, []) + new[name] for name in names})
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        rename(staging / name, folder / name)
    _write(folder, before | new)


def remove(folder: Path, names: Iterable[str] | None = None) -> None:
    """Deletes our files among `names` (by default, all recorded), and the subfolders that become empty.

    The record is deleted with its last entry. This works on a full disk.
    """
    entries = _read(folder)
    if not entries:
        return
    for name in list(entries if names is None else names):
        if _matches(folder, name, entries):
            (folder / name).unlink()
            with suppress(OSError):
                for parent in Path(name).parents[:-1]:
                    (folder / parent).rmdir()
        entries.pop(name, None)
    with suppress(OSError):  # an entry without its file does no harm
        if entries:
            _write(folder, entries)
        else:
            (folder / RECORD).unlink()


def _matches(folder: Path, name: str, entries: Entries) -> bool:
    return FileRecord(folder / RECORD).is_unchanged(name, entries)


def _read(folder: Path) -> Entries:
    return FileRecord(folder / RECORD).read() or {}


def _write(folder: Path, entries: Entries) -> None:
    FileRecord(folder / RECORD).write(entries)
