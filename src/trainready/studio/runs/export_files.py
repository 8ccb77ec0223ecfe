"""Lists, renames and deletes the files of one export, going by its receipt."""

from __future__ import annotations

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from trainready.core import receipts
from trainready_runtime.core import ownership
from trainready_runtime.core.file_record import FileRecord
from trainready_runtime.core.storage import rename, replace_file


def in_folder(output: Path) -> list[Path]:
    """Returns the plain files under a folder. Links are left out, since they could lead anywhere."""
    return [path for name in ownership.files_in(output) if not (path := output / name).is_symlink()]


def _receipt(output: Path) -> Path:
    return output / receipts.IN_FOLDER if output.is_dir() else receipts.beside(output)


def _companions(gguf: Path) -> list[Path]:
    """Returns the files that were exported with a GGUF file: its Modelfile, and a projector for images."""
    names = [name for name in FileRecord(_receipt(gguf)).read() or () if Path(name).name == name]
    paths = [gguf.parent / name for name in names if name != gguf.name]
    return [path for path in paths if path.is_file() and not path.is_symlink()]


def downloads(output: Path) -> list[dict[str, Any]]:
    """Describes what there is to download, starting with the output itself."""
    if output.is_dir():
        size = sum(file.stat().st_size for file in in_folder(output))
        return [{"path": str(output), "role": "folder", "bytes": size}]
    roles = {output: "model"}
    roles |= {path: "projector" if path.suffix == ".gguf" else "modelfile" for path in _companions(output)}
    return [{"path": str(path), "role": role, "bytes": path.stat().st_size} for path, role in roles.items()]


def own_files(output: Path) -> list[Path]:
    """Returns the files that are as the export wrote them, and last its receipt."""
    receipt = _receipt(output)
    unchanged = [receipt.parent / name for name, is_same in receipts.check(receipt).items() if is_same]
    return [*unchanged, receipt] if unchanged else []


def all_files(output: Path) -> list[Path]:
    if output.is_dir():
        return [output / name for name in ownership.files_in(output)]
    return [output, *_companions(output)]


def renames(output: Path, old: str, new: str) -> dict[Path, Path]:
    """Returns the new paths of an export whose run gets the name `new`.

    There are none if a name is taken, or if the user has edited a file, which may name the others.
    """
    if not output.name.startswith(f"{old}-"):
        return {}
    target = output.with_name(new + output.name.removeprefix(old))
    moves = {output: target}
    if output.is_file():
        companions = _companions(output)
        if not {output, *companions} <= set(own_files(output)):
            return {}
        moves |= {path: path.with_name(_renamed(path.name, output.stem, target.stem)) for path in companions}
    return {} if any(map(os.path.lexists, moves.values())) else moves


def _renamed(name: str, old_stem: str, new_stem: str) -> str:
    return new_stem.join(name.rsplit(old_stem, 1))


def move(old: Path, moves: dict[Path, Path]) -> None:
    """Carries out `renames`, and brings a GGUF file's Modelfile and receipt up to date."""
    with ExitStack() as undo:  # a model must not be parted from its projector
        for source, target in moves.items():
            rename(source, target)
            undo.callback(rename, target, source)
        undo.pop_all()
    new = moves[old]
    if new.is_dir():
        return
    for modelfile in (path for path in moves.values() if path.suffix == ".Modelfile"):
        text = modelfile.read_bytes()
        for source, target in moves.items():
            text = text.replace(os.fsencode(f'"./{source.name}"'), os.fsencode(f'"./{target.name}"'))
        replace_file(modelfile, text)
    receipts.write(receipts.beside(new), [path.name for path in moves.values()])
    receipts.beside(old).unlink()
