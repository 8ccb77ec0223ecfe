"""Unpacks an untrusted archive without writing outside the target folder."""

from __future__ import annotations

import posixpath
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterable
from gzip import BadGzipFile
from pathlib import Path, PureWindowsPath
from typing import Literal, NamedTuple

from trainready.core import disk_space
from trainready.core.errors import BadInput, Damaged, Hint

MAX_BYTES = 64 * 2**30  # the largest bundle is under a tenth of this
MAX_MEMBERS = 50_000


class Member(NamedTuple):
    name: str
    size: int
    kind: Literal["plain", "link", "hard link", "other"]
    target: str = ""


def stays_inside(name: str) -> bool:
    """Returns whether a path is relative and has no `..`, on any system."""
    path = PureWindowsPath(name)  # it knows both kinds of slash, and drives
    return not path.anchor and ".." not in path.parts


def extract(path: Path, folder: Path, hint: Hint, *, links: bool = False) -> None:
    """Unpacks a zip or tar archive. `links` allows links that stay inside, as shared libraries need."""
    with path.open("rb") as file:
        is_zip = file.read(4) == b"PK\x03\x04"  # a tar of wheels looks like a zip from its end
    try:
        if is_zip:
            with zipfile.ZipFile(path) as archive:
                _check_members(path, folder, map(_zip_member, archive.infolist()), hint, links)
                archive.extractall(folder)
        else:
            with tarfile.open(path) as tar:
                _check_members(path, folder, map(_tar_member, tar), hint, links)
                # Debian 12's Python 3.11.2 has no filter, so the check above cannot rely on it.
                tar.extraction_filter = getattr(tarfile, "data_filter", None)
                tar.extractall(folder)
    except (tarfile.TarError, zipfile.BadZipFile, BadGzipFile, zlib.error, EOFError, RuntimeError) as error:
        raise Damaged(f"{path} is not a whole archive", details=str(error), hint=hint) from None


def _zip_member(member: zipfile.ZipInfo) -> Member:
    plain = stat.S_IFMT(member.external_attr >> 16) in (0, stat.S_IFREG, stat.S_IFDIR)
    return Member(member.filename, member.file_size, "plain" if plain else "other")


def _tar_member(member: tarfile.TarInfo) -> Member:
    if member.issym() or member.islnk():
        return Member(member.name, 0, "link" if member.issym() else "hard link", member.linkname)
    return Member(member.name, member.size, "plain" if member.isfile() or member.isdir() else "other")


def _is_harmless(member: Member, links: set[str]) -> bool:
    """Returns whether a member stays inside the folder, and adds a link to `links`.

    No member may lie below a link, and a link's target may have `..` only at its start. So a target's text
    alone tells where it leads.
    """
    name, target = posixpath.normpath(member.name), member.target.removeprefix("./")
    parents = {str(parent).lower() for parent in PureWindowsPath(name).parents}
    if not stays_inside(member.name) or links & parents:
        return False
    if member.kind == "link":
        links.add(str(PureWindowsPath(name)).lower())
        whole = posixpath.normpath(posixpath.join(posixpath.dirname(name), target))
        return posixpath.normpath(target) == target.rstrip("/") and stays_inside(whole)
    if member.kind == "hard link":
        return stays_inside(target) and str(PureWindowsPath(target)).lower() not in links
    return member.kind == "plain"


def _check_members(path: Path, folder: Path, members: Iterable[Member], hint: Hint, links: bool) -> None:
    """Refuses an unsafe or oversized archive before anything is written."""
    total, seen_links = 0, set[str]()
    for count, member in enumerate(members, start=1):
        total += member.size
        if not _is_harmless(member, seen_links) or (member.kind != "plain" and not links):
            fault = "leads outside its folder" if links else "is a link or leads outside the bundle"
            raise BadInput(f"{path} holds {member.name}, which {fault}", hint=hint)
        if total > MAX_BYTES or count > MAX_MEMBERS:
            limits = f"{MAX_BYTES // 2**30} GiB or {MAX_MEMBERS} files"
            raise BadInput(f"{path} unpacks to more than {limits}", hint=hint)
    disk_space.require_space([(folder, total)])
