"""Decides what `--overwrite` may replace: only the unchanged files of an earlier export."""

from __future__ import annotations

import os
import struct
from pathlib import Path

from trainready.core import receipts
from trainready.core.errors import BadInput
from trainready.export.request import ExportRequest
from trainready_runtime.core.ownership import files_in

ANOTHER_PLACE = "name another place with `--output`"
_MOVE_IT = f"move or delete that file, or {ANOTHER_PLACE}"
_METADATA_BYTES = 2**16  # `general.name` comes before the vocabulary
_GGUF_STRING = 8


def require_free(request: ExportRequest) -> None:
    """Refuses an output that exists, unless `--overwrite` may replace it."""
    output, parts = request.output, request.source.parts
    inputs = parts["model"], parts["adapter"], parts["origin"], parts["tokenizer"]
    if str(output) in inputs:
        raise BadInput(f"{output} is what the export is made from", hint=ANOTHER_PLACE)
    if request.is_folder and (os.path.ismount(output) or output == Path.cwd()):
        raise BadInput(f"{output} cannot be replaced in one step", hint="give `--output` a folder inside it")
    for path in filter(None, (output, request.modelfile)):
        if not path.exists():
            continue
        if path.is_dir() != request.is_folder:
            raise BadInput(f"{path} is a {'folder' if path.is_dir() else 'file'}", hint=ANOTHER_PLACE)
        if path.is_dir():
            _require_exported_folder(path)
        elif path == output:
            _require_exported_file(request)
        if not request.overwrite and (path.is_file() or any(path.iterdir())):
            outcome = "replaces it" if path == output else "exports beside it"
            raise BadInput(f"{path} exists", hint=f"`--overwrite` {outcome}; or {ANOTHER_PLACE}")


def require_projector_free(request: ExportRequest) -> None:
    """Refuses a file in the projector's place, unless it is the one of the export that is replaced."""
    file = request.projector
    if not os.path.lexists(file):
        return
    is_unchanged = receipts.check(receipts.beside(request.output)).get(file.name)
    if is_unchanged is None:
        raise BadInput(f"{file} exists, and is not known to be an earlier export", hint=_MOVE_IT)
    if not is_unchanged:
        raise BadInput(f"{file} has changed since it was exported", hint=_MOVE_IT)
    if not request.overwrite:
        raise BadInput(f"{file} exists", hint=f"`--overwrite` replaces it; or {ANOTHER_PLACE}")


def remove_earlier_projector(request: ExportRequest) -> bool:
    """Deletes the projector of the export that is replaced. Returns False if another file is in its place."""
    if request.overwrite and receipts.check(receipts.beside(request.output)).get(request.projector.name):
        request.projector.unlink()
    return not os.path.lexists(request.projector)


def may_write_modelfile(request: ExportRequest, text: bytes) -> bool:
    """Returns False if the user has edited the Modelfile, or put their own in its place."""
    modelfile = request.modelfile
    assert modelfile
    if not os.path.lexists(modelfile):
        return True
    if modelfile.is_symlink():
        return False
    if modelfile.stat().st_size == len(text) and modelfile.read_bytes() == text:
        return True
    receipt = receipts.beside(request.output)
    if receipt.exists():
        return receipts.check(receipt).get(modelfile.name, False)
    return receipts.is_generated_modelfile(modelfile, request.output)


def _require_exported_folder(folder: Path) -> None:
    unchanged = receipts.check(folder / receipts.IN_FOLDER)
    for name in files_in(folder):
        if name == receipts.IN_FOLDER or Path(name).name == ".DS_Store" or unchanged.get(name):
            continue
        why = "has changed since it was exported" if name in unchanged else "no export has written"
        raise BadInput(f"{folder} holds `{name}`, which {why}", hint=_MOVE_IT)


def _require_exported_file(request: ExportRequest) -> None:
    file, receipt = request.output, receipts.beside(request.output)
    if receipt.exists():
        if not receipts.check(receipt).get(file.name):
            raise BadInput(f"{file} has changed since it was exported", hint=_MOVE_IT)
    elif not _is_unrecorded_export(request):
        raise BadInput(f"{file} exists, and is not known to be an earlier export", hint=_MOVE_IT)


def _is_unrecorded_export(request: ExportRequest) -> bool:
    """Recognises a GGUF file from the first release, which wrote no receipt for one.

    That release wrote a Modelfile beside it, and put the run's name into its metadata.
    """
    file, modelfile = request.output, request.modelfile
    if modelfile and modelfile.is_file():
        if receipts.is_later(file, modelfile.stat().st_mtime):
            return False
        if receipts.is_generated_modelfile(modelfile, file) and b"TEMPLATE" in modelfile.read_bytes():
            return True
    name = os.fsencode(request.source.name)
    with file.open("rb") as stream:
        metadata = stream.read(_METADATA_BYTES)
    entry = b"general.name" + struct.pack("<IQ", _GGUF_STRING, len(name)) + name
    return metadata.startswith(b"GGUF") and entry in metadata
