"""Works out which files in the home's wheelhouse are trainready's own downloads."""

from __future__ import annotations

import errno
import re
from contextlib import suppress

from trainready.core.errors import Damaged
from trainready.core.home import Home
from trainready.env.store.generation import generations
from trainready.packages.lock import lockfile
from trainready.packages.sources import inventory
from trainready.packages.sources.download import digest_of
from trainready.packages.sources.network import local_path

# The pinned releases of llama.cpp and Python, which no lock lists.
_ARCHIVES = r"((cudart-)?llama-(b\d+-)?bin-.+|b\d+|cpython-3\..+)\.(zip|tar\.gz)"


def recorded(home: Home) -> dict[str, str]:
    """Returns the SHA-256 of each download, by file name."""
    hashes = inventory.read(home.wheelhouse)
    return _inferred(home) if hashes is None else hashes


def update_record(home: Home) -> None:
    """Creates the record, or removes the files that are gone from it. The caller holds the home's lock."""
    hashes = {name: sha256 for name, sha256 in recorded(home).items() if (home.wheelhouse / name).exists()}
    if hashes == inventory.read(home.wheelhouse):
        return
    try:
        home.wheelhouse.mkdir(exist_ok=True)
        inventory.write(home.wheelhouse, hashes)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # `clean` must work on a full disk
            raise


def _inferred(home: Home) -> dict[str, str]:
    """Infers the downloads from the generations' locks, since the first release kept no record."""
    places = [home.under(None), *(home.under(folder.name) for folder in home.named.glob("*"))]
    hashes = {}
    for generation in (each for place in places for each in generations(place)):
        with suppress(Damaged):
            for file in lockfile.read(generation.lock_file).files:
                if file.sha256 and not local_path(file.url):
                    hashes[file.filename] = file.sha256
    for path in home.wheelhouse.glob("*"):
        if re.fullmatch(_ARCHIVES, path.name) and path.is_file():
            hashes[path.name] = digest_of(path).hexdigest()
    return hashes
