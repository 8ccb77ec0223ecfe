"""Records of the files that an export or a model's download wrote, so that only those are replaced.

A folder's receipt lies in it, and a GGUF file's beside it. They are apart from a run's record of its
files, so that neither `export --overwrite` nor `train --overwrite` takes the other's output for its own.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from trainready.core import documents
from trainready.core.errors import Damaged, TrainreadyError
from trainready_runtime.core.fingerprints import file_fingerprint

IN_FOLDER = ".trainready-export.json"
_CLOCK_TICK_SECONDS = 0.02  # files that are written together may get their times in any order within it
_MAX_MODELFILE_BYTES = 2**20
_TEMPLATE_END = "{{ $begun = true }}{{ $asking = true }}{{ end }}{{ end }}{{ if $asking }}"
_GENERATED_MODELFILE = re.compile(
    r'FROM "\./(?P<file>[^"\n]+)"\n'
    rf'(TEMPLATE """[^\n]*{re.escape(_TEMPLATE_END)}[^\n]*"""\n)?'
    r'(PARAMETER stop "[^"\n]+"\n)*'
)


class Receipt(Struct, frozen=True):
    """By names relative to the receipt's folder."""

    sizes: dict[str, int]
    fingerprints: dict[str, str] = {}  # the first release stored none
    base_fingerprint: str | None = None  # of the local model that an exported adapter was trained on


def beside(file: Path) -> Path:
    """Where the receipt of a single file lies."""
    return file.with_name(f".{file.name}{IN_FOLDER}")


def write(receipt: Path, names: Iterable[str], base_fingerprint: str | None = None) -> None:
    files = {name: receipt.parent / name for name in names}
    sizes = {name: path.stat().st_size for name, path in files.items()}
    fingerprints = {name: file_fingerprint(path) for name, path in files.items()}
    documents.write(receipt, Receipt(sizes, fingerprints, base_fingerprint))


def read(receipt: Path) -> Receipt | None:
    """None where it is missing or damaged."""
    with suppress(TrainreadyError):
        return documents.read(receipt, Receipt, Damaged, "")
    return None


def check(receipt: Path) -> dict[str, bool]:
    """Whether each listed file is unchanged. A missing or damaged receipt lists none."""
    stored = read(receipt)
    if stored is None:
        return {}
    return {name: _is_unchanged(receipt, stored, name) for name in stored.sizes}


def _is_unchanged(receipt: Path, stored: Receipt, name: str) -> bool:
    path = receipt.parent / name
    if path.is_symlink() or not path.is_file() or path.stat().st_size != stored.sizes[name]:
        return False
    if name in stored.fingerprints:
        return file_fingerprint(path) == stored.fingerprints[name]
    return not is_later(path, receipt.stat().st_mtime)


def is_later(path: Path, time: float) -> bool:
    return path.stat().st_mtime > time + _CLOCK_TICK_SECONDS


def is_generated_modelfile(modelfile: Path, gguf: Path) -> bool:
    """For the first release's files, which have no receipt: whether it is as the export wrote it.

    The export wrote it just before it renamed the GGUF file, which set that file's ctime.
    """
    with suppress(OSError, UnicodeError):
        if modelfile.is_symlink() or modelfile.stat().st_size > _MAX_MODELFILE_BYTES:
            return False
        found = _GENERATED_MODELFILE.fullmatch(modelfile.read_bytes().decode())
        published = (modelfile if os.name == "nt" else gguf).stat().st_ctime  # on Windows, its creation
        return found is not None and found["file"] == gguf.name and not is_later(modelfile, published)
    return False
