"""Checks installed files against their packages' RECORD files."""

from __future__ import annotations

import csv
import hashlib
import os
import sys
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from trainready.core.wheels import record_hash
from trainready.env.inspect.contents import identity, info_folders

Row = tuple[str, str, str]  # path, hash, size


class Damage(Struct, frozen=True):
    """The missing and the changed paths, by package."""

    missing: dict[str, list[str]] = {}
    changed: dict[str, list[str]] = {}
    triton_owners: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        return sorted({*self.missing, *self.changed})


def recorded_files(info: Path) -> list[Row] | None:
    """Returns the rows of a package's RECORD without its bytecode, or None if it cannot be read."""
    with (
        suppress(OSError, csv.Error),
        (info / "RECORD").open(encoding="utf-8", errors="replace", newline="") as file,
    ):
        return [
            (row[0], row[1], row[2])
            for row in csv.reader(file)
            if len(row) == 3 and not row[0].endswith(".pyc")
        ]
    return None


def _long_path(path: str) -> str:
    """Returns the extended form of a path that is too long for Windows without long paths enabled."""
    if sys.platform != "win32" or len(path) < 260:
        return path
    path = os.path.normpath(path)
    return rf"\\?\UNC{path[1:]}" if path.startswith("\\\\") else rf"\\?\{path}"


def _has_hash(path: str, expected: str) -> bool:
    digest = hashlib.sha256()
    with suppress(OSError), open(_long_path(path), "rb") as file:  # noqa: PTH123
        while block := file.read(2**20):
            digest.update(block)
    return record_hash(digest.digest()) == expected


def find_damage(site: Path, hashed: Collection[str] = ()) -> Damage:
    """Compares every file's size, and the hashes of those in the `hashed` packages."""
    prefix = f"{site}{os.sep}"  # strings, since this runs for some 20,000 files
    missing: dict[str, list[str]] = {}
    suspects, to_hash, intact, owners = [], [], set(), []
    for info in info_folders(site):
        name, _ = identity(info)
        rows = recorded_files(info)
        if not rows:
            missing[name] = [f"{info.name}/RECORD"]
        for path, digest, size in rows or ():
            if path == "triton/__init__.py":
                owners.append(name)
            try:
                actual = os.stat(_long_path(prefix + path)).st_size  # noqa: PTH116
            except (OSError, ValueError):
                missing.setdefault(name, []).append(path)
                continue
            if not size or path.startswith("../"):  # a script names its environment's path
                continue
            if size != str(actual):
                suspects.append((name, path))
            elif name in hashed and digest.startswith("sha256="):
                to_hash.append((name, path, digest))
            else:
                intact.add(path)
    with ThreadPoolExecutor() as pool:
        results = pool.map(lambda row: _has_hash(prefix + row[1], row[2]), to_hash)
        for (name, path, _), is_intact in zip(to_hash, results, strict=True):
            if is_intact:
                intact.add(path)
            else:
                suspects.append((name, path))
    changed: dict[str, list[str]] = {}
    for name, path in suspects:
        if path not in intact:  # two packages may ship one file, such as a namespace's `__init__.py`
            changed.setdefault(name, []).append(path)
    return Damage(missing, changed, tuple(owners))
