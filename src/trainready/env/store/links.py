"""Creates links to folders. On Windows they are junctions, which need no privilege.

FAT32, exFAT and network shares support no links. There the target's own path is used instead.
"""

from __future__ import annotations

import errno
import os
import sys
from contextlib import suppress
from pathlib import Path

from trainready.core.errors import BadInput, Command


def point(link: Path, target: Path) -> None:
    """Makes `link` lead to `target`. On a drive that holds no links, it leaves nothing at `link`."""
    if leads_to(link, target):
        return
    if _is_plain_folder(link) or sys.platform == "win32":  # a junction cannot be replaced in one step
        unlink(link)
    if _is_plain_folder(link):
        hint = ("move that folder away, then run ", Command("doctor", "--fix"))
        raise BadInput(f"{link} should be a link to {target}, and is a folder with files in it", hint=hint)
    try:
        _replace(link, target)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT) or possible_in(link.parent):
            raise


def unlink(link: Path) -> None:
    """Removes a link, or the empty folder that a failed or copied junction leaves in its place."""
    if _is_plain_folder(link):
        with suppress(OSError):  # what is in it is the user's
            link.rmdir()
    else:
        link.unlink(missing_ok=True)


def leads_to(link: Path, target: Path) -> bool:
    return os.path.realpath(link) == os.path.realpath(target)


def or_target(link: Path, target: Path) -> Path:
    """Returns the link if it works, since that path stays valid across generations, or else the target."""
    return link if leads_to(link, target) else target


def possible_in(folder: Path) -> bool:
    """Tests whether a folder can hold links by making one, since a share may falsely claim so."""
    probe = folder / f".link.{os.getpid()}"
    try:
        _create(probe, folder)
    except OSError:
        return False
    unlink(probe)
    return True


def _replace(link: Path, target: Path) -> None:
    if sys.platform == "win32":
        _create(link, target)
    else:
        staging = link.with_name(f".{link.name}.{os.getpid()}")
        staging.unlink(missing_ok=True)
        _create(staging, target)
        staging.replace(link)


def _create(link: Path, target: Path) -> None:
    if sys.platform == "win32":
        import _winapi

        try:
            _winapi.CreateJunction(str(target), str(link))
        except OSError as error:
            unlink(link)  # the folder is made first, and stays when it cannot become a junction
            error.filename = str(link)
            raise
    else:
        link.symlink_to(target)


def _is_plain_folder(path: Path) -> bool:
    if path.is_symlink() or not path.is_dir():
        return False
    return not getattr(path.lstat(), "st_reparse_tag", 0)  # a junction has one
