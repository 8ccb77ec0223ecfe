"""Receipts: the record of the files that an export or a model's download wrote.

A folder's receipt lies inside it, and a GGUF file's beside it. A receipt is separate from a run's record, so
that `export --overwrite` and `train --overwrite` never replace each other's output.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from trainready_runtime.core.file_record import FileRecord

IN_FOLDER = ".trainready-export.json"
_CLOCK_TICK_SECONDS = 0.02  # files that are written together may get their times in any order within it
_MAX_MODELFILE_BYTES = 2**20
_TEMPLATE_END = "{{ $begun = true }}{{ $asking = true }}{{ end }}{{ end }}{{ if $asking }}"
_GENERATED_MODELFILE = re.compile(
    r'FROM "\./(?P<file>[^"\n]+)"\n'
    rf'(TEMPLATE """[^\n]*{re.escape(_TEMPLATE_END)}[^\n]*"""\n)?'
    r'(PARAMETER stop "[^"\n]+"\n)*'
)


def beside(file: Path) -> Path:
    """Returns the path of a single file's receipt."""
    return file.with_name(f".{file.name}{IN_FOLDER}")


def write(receipt: Path, names: Iterable[str], base_fingerprint: str | None = None) -> None:
    """Records files by name. `base_fingerprint` identifies the local model that an adapter was trained on."""
    record = FileRecord(receipt)
    files = {name: receipt.parent / name for name in names}
    record.write(
        {name: [record.hash_file(path)] for name, path in files.items()},
        sizes={name: path.stat().st_size for name, path in files.items()},
        base_fingerprint=base_fingerprint,
    )


def base_fingerprint(receipt: Path) -> str | None:
    fingerprint = FileRecord(receipt).document().get("base_fingerprint")
    return fingerprint if isinstance(fingerprint, str) else None


def check(receipt: Path) -> dict[str, bool]:
    """Returns whether each listed file is unchanged. A missing or damaged receipt lists no file."""
    record = FileRecord(receipt)
    entries = record.read()
    if entries is not None:
        return {name: record.is_unchanged(name, entries) for name in entries}
    sizes = record.document().get("sizes")
    if not isinstance(sizes, dict):
        return {}
    return {name: _looks_unchanged(receipt, name, size) for name, size in sizes.items()}


def _looks_unchanged(receipt: Path, name: str, size: object) -> bool:
    """Goes by size and time, since the first release's receipts have no hashes."""
    path = receipt.parent / name
    if path.is_symlink() or not path.is_file() or path.stat().st_size != size:
        return False
    return not is_later(path, receipt.stat().st_mtime)


def is_later(path: Path, time: float) -> bool:
    """Returns whether a file was modified after `time`."""
    return path.stat().st_mtime > time + _CLOCK_TICK_SECONDS


def is_generated_modelfile(modelfile: Path, gguf: Path) -> bool:
    """Returns whether a Modelfile from the first release, which wrote no receipt for it, is unedited.

    That release wrote the Modelfile just before it renamed the GGUF file, which set that file's ctime.
    """
    with suppress(OSError, UnicodeError):
        if modelfile.is_symlink() or modelfile.stat().st_size > _MAX_MODELFILE_BYTES:
            return False
        found = _GENERATED_MODELFILE.fullmatch(modelfile.read_bytes().decode())
        published = (modelfile if os.name == "nt" else gguf).stat().st_ctime  # on Windows, its creation
        return found is not None and found["file"] == gguf.name and not is_later(modelfile, published)
    return False
