"""Packs a bundle into one archive."""

from __future__ import annotations

import tarfile
import zipfile
from collections.abc import Mapping
from pathlib import Path

SUFFIXES = (".tar.gz", ".tar", ".zip")


def suffix_of(path: Path) -> str | None:
    return next((suffix for suffix in SUFFIXES if path.name.lower().endswith(suffix)), None)


def pack(files: Mapping[str, Path], path: Path) -> None:
    """Writes the files under one top folder, named after the archive. Wheels need no more compression."""
    suffix = suffix_of(path) or ""
    top = path.name[: -len(suffix)].strip(".") or "bundle"
    if suffix == ".zip":
        with zipfile.ZipFile(path, "w", strict_timestamps=False) as archive:
            for name, source in files.items():
                archive.write(source, f"{top}/{name}")
        return
    with (
        tarfile.open(path, "w:gz", compresslevel=1, dereference=True)
        if suffix == ".tar.gz"
        else tarfile.open(path, "w", dereference=True)
    ) as tar:
        for name, source in files.items():
            tar.add(source, f"{top}/{name}", filter=_anonymous)


def _anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """Removes the owner from a member, and makes it readable by all."""
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    member.mode |= 0o644
    return member
