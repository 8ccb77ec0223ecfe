"""Opens a bundle, and checks all of it before anything is changed."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from trainready.bundle.layout import AGAIN, LABEL, LLAMA, LOCK, SUMS, WHEELS, Label
from trainready.core import archives, disk_space, documents
from trainready.core.errors import BadInput, Damaged
from trainready.core.home import Home
from trainready.packages.lock import lockfile
from trainready.packages.lock.lockfile import Lock
from trainready.packages.sources.download import digest_of
from trainready.packages.sources.listing import file_at


class Bundle(Struct, frozen=True):
    folder: Path
    label: Label
    lock: Lock


@contextmanager
def opened(path: Path, home: Home) -> Iterator[Bundle]:
    """Yields the checked bundle. An archive is unpacked into a temporary folder for the block."""
    if not path.exists():
        raise BadInput(f"{path} does not exist", hint="name a folder or an archive from `trainready bundle`")
    if path.is_dir():
        yield _read(path.absolute(), path)
        return
    # On the home's drive, since /tmp may be small. A home that is not ours yet is not made for this.
    place = home.scratch if home.marker.exists() else disk_space.existing(home.root)
    place.mkdir(exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix="bundle-", dir=place, ignore_cleanup_errors=True) as name:
            archives.extract(path, Path(name), AGAIN)
            yield _read(next(Path(name).glob(f"*/{SUMS}"), Path(name, SUMS)).parent, path)
    finally:
        with suppress(OSError):
            if place == home.scratch:
                place.rmdir()


def _read(folder: Path, given: Path) -> Bundle:
    if not (folder / SUMS).is_file():
        raise BadInput(f"{given} is not a bundle: it has no {SUMS}", hint=AGAIN)
    sums = _checked_sums(folder)
    for name in (LABEL, LOCK):
        if name not in sums:
            raise Damaged(f"{name} is missing from the bundle's {SUMS}", hint=AGAIN)
    label = documents.read(folder / LABEL, Label, Damaged, AGAIN)
    try:
        lock = lockfile.read(folder / LOCK)
    except Damaged as error:
        raise Damaged(error.message, hint=AGAIN) from None
    for file in lock.files:
        name = f"{WHEELS}/{file.filename}"
        if name not in sums:
            raise Damaged(f"{name} is missing from the bundle's {SUMS}", hint=AGAIN)
        if sums[name] != file.sha256 or not file_at(file.url):
            raise Damaged(f"{name} is not the file that the bundle's {LOCK} names", hint=AGAIN)
    for inner in (WHEELS, LLAMA):  # the install may pick any file in these folders
        for path in sorted((folder / inner).glob("[!.]*")):
            if f"{inner}/{path.name}" not in sums:
                raise Damaged(f"{inner}/{path.name} is missing from the bundle's {SUMS}", hint=AGAIN)
    return Bundle(folder, label, lock)


def _checked_sums(folder: Path) -> dict[str, str]:
    """Checks every file that SHA256SUMS lists, and returns the hashes by name."""
    with (folder / SUMS).open(encoding="utf-8", errors="replace") as file:
        lines = file.read(documents.MAX_BYTES).splitlines()
    sums = {}
    for line in filter(str.strip, lines):
        row = re.fullmatch(r"([0-9a-f]{64}) [ *](?:\./)?([^\0]+)", line)
        if not row or not archives.stays_inside(row[2]):
            raise Damaged(f"{SUMS} is damaged in the bundle", hint=AGAIN)
        sha256, name = row.groups()
        if not (folder / name).is_file():
            raise Damaged(f"{name} is missing from the bundle", hint=AGAIN)
        if digest_of(folder / name).hexdigest() != sha256:
            raise Damaged(f"{name} is damaged in the bundle", hint=AGAIN)
        sums[name] = sha256
    return sums
