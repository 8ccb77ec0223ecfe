"""Which files of a folder are data."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from trainready_runtime.data.files import format_of

_CLUTTER = {".git", ".gitattributes", ".gitignore", ".cache", ".ds_store", "thumbs.db", "desktop.ini"}
_HIDDEN = (".", "~$", "__MACOSX", "__pycache__")  # Excel's lock files start with `~$`
_METADATA = {"config.json", "dataset_info.json", "dataset_infos.json"}
_ABOUT = re.compile(r"(readme|licen[cs]e)\.(md|te?xt)", re.IGNORECASE)


class Listing(NamedTuple):
    """Relative paths, sorted."""

    data: list[str]
    passed_over: list[str]


def list_folder(folder: Path, output: str) -> Listing:
    """`output` is this run's own folder, which may lie inside."""
    data, passed_over = [], []
    for name in _walk(folder, output):
        base = PurePosixPath(name).name
        is_data = format_of(name) and not name.endswith("/") and not base.startswith(_HIDDEN)
        if is_data and base not in _METADATA:
            data.append(name)
        else:
            passed_over.append(name)
    about = {name for name in data if _ABOUT.fullmatch(PurePosixPath(name).name)}
    formats = {PurePosixPath(name.lower()).suffix for name in data if name not in about}
    # Among Markdown pages a README is one more page. Beside other data it describes that data.
    if formats and not (".md" in formats and formats <= {".md", ".txt", ".text"}):
        data = [name for name in data if name not in about]
        passed_over += about
    return Listing(sorted(data), sorted(passed_over))


def has_card_with_configs(folder: Path) -> bool:
    """Whether the README's front matter says which files make up the dataset."""
    card = folder / "README.md"
    if not card.is_file():
        return False
    with card.open("rb") as file:
        front_matter = re.match(rb"\s*---(.*?)\n---", file.read(2**22), re.DOTALL)
    return bool(front_matter and b"\nconfigs:" in front_matter[1])


def _walk(folder: Path, output: str) -> Iterator[str]:
    """Every file, and with a slash at its end each folder that is not entered."""
    pending, entered = [folder], {folder.resolve()}
    while pending:
        for path in sorted(pending.pop().iterdir()):
            name = path.relative_to(folder).as_posix()
            if path.name.lower() in _CLUTTER or str(path) == output:
                continue
            if not path.is_dir():
                yield name
            elif path.name.startswith(_HIDDEN) or _is_output(path) or path.resolve() in entered:
                yield name + "/"
            else:
                entered.add(path.resolve())
                pending.append(path)


def _is_output(folder: Path) -> bool:
    """A run, a model or a virtual environment, whose JSON and text files are no data."""
    marks = ("train.log", "adapter_config.json", "tokenizer_config.json", "pyvenv.cfg")
    return any((folder / mark).is_file() for mark in marks)
