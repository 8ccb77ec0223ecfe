"""Which files in a folder trainready wrote. The manager imports this too, so: standard library only.

trainready deletes or replaces only files that it recorded as its own, and that are unchanged since. The
record lies in the folder, with relative names and hashes of content, so it holds for a copy of the folder.
Names are relative to the folder, with `/`. The caller sees to it that one process writes at a time.
"""

from __future__ import annotations

import errno
import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from trainready_runtime.core.fingerprints import file_fingerprint
from trainready_runtime.core.storage import rename, replace_file

FORMAT = 1
RECORD = ".trainready-files.json"
_GROWING = "growing"  # stands for any content

_Entries = dict[str, list[str]]
"""Each name's fingerprints. It has two while it is being replaced, so a crash then leaves it ours."""


def has_record(folder: Path) -> bool:
    return (folder / RECORD).is_file()


def recorded(folder: Path) -> list[str]:
    """The recorded names, whether or not their files are still there and unchanged."""
    return sorted(_read(folder))


def files_in(folder: Path) -> list[str]:
    """The names of all files and links under `folder`, but for its record. Links are not followed."""
    names = []
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        names += [Path(parent, name).relative_to(folder).as_posix() for name in (*files, *links)]
    return sorted(name for name in names if name != RECORD)


def is_ours(folder: Path, name: str) -> bool:
    """Whether the file is there, was recorded, and is unchanged."""
    return _matches(folder, name, _read(folder))


def foreign(folder: Path, names: Iterable[str]) -> list[str]:
    """Those of `names` that exist and may not be replaced: they were never recorded, or have changed."""
    entries = _read(folder)
    return [name for name in names if os.path.lexists(folder / name) and not _matches(folder, name, entries)]


def record(folder: Path, names: Iterable[str]) -> None:
    """Record these files as ours, as they are now."""
    _write(folder, _read(folder) | {name: [file_fingerprint(folder / name)] for name in names})


def record_growing(folder: Path, names: Iterable[str]) -> None:
    """Record files that we are about to append to, such as logs. They are ours until `seal`."""
    _write(folder, _read(folder) | {name: [_GROWING] for name in names})


def seal(folder: Path) -> None:
    """Record the growing files as they are now, and forget those that were never written."""
    entries = _read(folder)
    for name in [name for name, known in entries.items() if _GROWING in known]:
        if _matches(folder, name, entries):
            entries[name] = [file_fingerprint(folder / name)]
        else:
            del entries[name]
    _write(folder, entries)


def move_in(draft: Path, folder: Path, last: Sequence[str] = ()) -> None:
    """Move every file under `draft` into `folder` and record it, those named in `last` after the others.

    Raises FileExistsError, before anything moves, where that would replace a file that is not ours.
    """
    names = sorted(files_in(draft), key=lambda name: name in last)
    for name in foreign(folder, names):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(folder / name))
    before = _read(folder)
    new = {name: [file_fingerprint(draft / name)] for name in names}
    _write(folder, before | {name: before.get(name, []) + new[name] for name in names})
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        rename(draft / name, folder / name)
    _write(folder, before | new)


def remove(folder: Path, names: Iterable[str] | None = None) -> None:
    """Delete those of `names` (by default, all recorded) that are ours, and subfolders that this empties.

    The record goes with its last entry. This works on a full disk.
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


def _matches(folder: Path, name: str, entries: _Entries) -> bool:
    known, path = entries.get(name), folder / name
    try:
        # We write no links, and a record that came with a folder must not reach outside it.
        inside = path.resolve() == folder.resolve() / name and not Path(name).is_absolute()
        if not known or not inside or not path.is_file():
            return False
        return _GROWING in known or file_fingerprint(path) in known
    except (OSError, RuntimeError, ValueError):
        return False


def _document(folder: Path) -> tuple[int, _Entries]:
    """The record's format and entries. By a missing or damaged record, nothing is ours."""
    try:
        document = json.loads((folder / RECORD).read_bytes())
        if document["format"] > FORMAT:
            return document["format"], {}
        return FORMAT, {name: list(known) for name, known in document["files"].items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return FORMAT, {}


def _read(folder: Path) -> _Entries:
    return _document(folder)[1]


def _write(folder: Path, entries: _Entries) -> None:
    if _document(folder)[0] > FORMAT:
        raise PermissionError(errno.EPERM, "A newer trainready wrote it", str(folder / RECORD))
    text = json.dumps({"format": FORMAT, "files": entries}, indent=2, sort_keys=True)
    replace_file(folder / RECORD, f"{text}\n".encode())
