"""Reads and writes a lock as a standard pylock.toml, with one file for each package."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tomli
import tomli_w
from msgspec import Struct

from trainready.core import documents
from trainready.core.errors import Command, Damaged
from trainready.packages.sources.files import File, filename_of, without_login


class Lock(Struct, frozen=True):
    python: str  # major.minor
    files: tuple[File, ...]

    @property
    def versions(self) -> dict[str, str]:
        return {file.name: file.version for file in self.files}

    @property
    def download_bytes(self) -> int:
        return sum(file.size or 0 for file in self.files)


def dumps(lock: Lock, folder: str | None = None) -> str:
    """Returns the lock as TOML. With `folder`, it gives paths in that relative folder in place of URLs."""

    def package(file: File) -> dict[str, object]:
        entry: dict[str, object] = {"path": f"{folder}/{file.filename}"} if folder else {"url": file.url}
        if file.saved_as:
            entry["name"] = file.saved_as
        entry["hashes"] = {"sha256": file.sha256} if file.sha256 else {}
        if file.size is not None:
            entry["size"] = file.size
        distribution = {"wheels": [entry]} if file.is_wheel else {"sdist": entry}
        return {"name": file.name, "version": file.version, **distribution}

    return tomli_w.dumps(
        {
            "lock-version": "1.0",
            "created-by": "trainready",
            "requires-python": f"=={lock.python}.*",
            "packages": [package(file) for file in sorted(lock.files, key=lambda file: file.name)],
            "tool": {"trainready": {"format": documents.FORMAT, "python": lock.python}},
        }
    )


def packages_in(document: dict[str, Any], folder: Path) -> Iterator[list[File]]:
    """Yields, for each package of a pylock.toml, the files that it can be installed from."""
    for package in document.get("packages", ()):
        entries = list(package.get("wheels", ()))
        if package.get("sdist"):
            entries.append(package["sdist"])
        yield [_file(package, entry, folder) for entry in entries]


def _file(package: dict[str, Any], entry: dict[str, Any], folder: Path) -> File:
    url = without_login(entry["url"]) if "url" in entry else (folder / entry["path"]).resolve().as_uri()
    return File(
        name=package["name"],
        version=package["version"],
        url=url,
        sha256=entry.get("hashes", {}).get("sha256"),
        size=entry.get("size"),
        saved_as=filename_of(entry["name"]) if "name" in entry else None,
    )


def read(path: Path) -> Lock:
    try:
        document = tomli.loads(path.read_text(encoding="utf-8"))
        files = tuple(files[0] for files in packages_in(document, path.parent))
        return Lock(document["tool"]["trainready"]["python"], files)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise Damaged(f"cannot read the lock {path}: {error}", hint=Command("install", "--force")) from None
