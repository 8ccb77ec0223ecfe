"""Decides which files in a folder are data."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from trainready_runtime.data.files import format_of
from trainready_runtime.data.image_columns import IMAGE_FILE

_CLUTTER = {".git", ".gitattributes", ".gitignore", ".cache", ".ds_store", "thumbs.db", "desktop.ini"}
_HIDDEN = (".", "~$", "__MACOSX", "__pycache__")  # Excel's lock files start with `~$`
_METADATA = {"config.json", "dataset_info.json", "dataset_infos.json"}
_README_OR_LICENSE = re.compile(r"(readme|licen[cs]e)\.(md|te?xt)", re.IGNORECASE)


class Listing(NamedTuple):
    """Relative paths, sorted."""

    data: list[str]
    skipped: list[str]


def list_folder(folder: Path, output: str) -> Listing:
    """Lists a folder's files recursively. `output` is this run's own folder, which may be inside it."""
    data, skipped = [], []
    for name in _walk(folder, output):
        base = PurePosixPath(name).name
        is_data = format_of(name) and not name.endswith("/") and not base.startswith(_HIDDEN)
        if is_data and base not in _METADATA:
            data.append(name)
        else:
            skipped.append(name)
    readmes = {name for name in data if _README_OR_LICENSE.fullmatch(PurePosixPath(name).name)}
    formats = {PurePosixPath(name.lower()).suffix for name in data if name not in readmes}
    # Among Markdown pages a README is one more page. Beside other data it describes that data.
    is_markdown_pages = ".md" in formats and formats <= {".md", ".txt", ".text"}
    if formats and not is_markdown_pages:
        data = [name for name in data if name not in readmes]
        skipped += readmes
    if any(format_of(name) != "text" for name in data) and any(map(IMAGE_FILE.search, skipped)):
        skipped = [name for name in skipped if not IMAGE_FILE.search(name)]  # the rows name those they use
        if tables := [name for name in data if is_metadata_file(name) and _names_images(folder / name)]:
            skipped += [name for name in data if name not in tables]
            data = tables
    return Listing(sorted(data), sorted(skipped))


def is_metadata_file(name: str) -> bool:
    """Returns whether a file is the table that describes a folder of images, as `datasets` names it."""
    return PurePosixPath(name.lower()).name.partition(".")[0] == "metadata"


def _names_images(path: Path) -> bool:
    """Returns whether a table seems to name images. Other data has a `metadata.json` too."""
    try:
        with path.open("rb") as file:
            start = file.read(2**16).replace(b"\0", b"")  # it may be UTF-16
    except OSError:  # reading it will say why
        return True
    is_text = path.suffix.lower() in (".csv", ".tsv", ".json", ".jsonl")
    return not is_text or bool(re.search(rb"file.?name|image", start, re.IGNORECASE))


def has_caption_files(listing: Listing) -> bool:
    """Returns whether each data file is a `.txt` file beside an image of the same name."""
    images = {PurePosixPath(name).with_suffix(".txt") for name in listing.skipped if IMAGE_FILE.search(name)}
    return all(PurePosixPath(name) in images for name in listing.data)


def has_card_with_configs(folder: Path) -> bool:
    """Returns whether the README's front matter lists the dataset's files."""
    card = folder / "README.md"
    if not card.is_file():
        return False
    with card.open("rb") as file:
        front_matter = re.match(rb"\s*---(.*?)\n---", file.read(2**22), re.DOTALL)
    return bool(front_matter and b"\nconfigs:" in front_matter[1])


def _walk(folder: Path, output: str) -> Iterator[str]:
    """Yields every file, and each skipped folder with a trailing slash."""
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
    """Returns whether a folder is a run, a model or a venv, whose JSON and text files are not data."""
    marker_files = ("train.log", "adapter_config.json", "tokenizer_config.json", "pyvenv.cfg")
    return any((folder / name).is_file() for name in marker_files)
