"""Finds the file that an image's path means, on whichever system the path was written."""

from __future__ import annotations

import json
import os
import re
import unicodedata
import urllib.request
from collections import defaultdict
from functools import lru_cache
from itertools import islice
from pathlib import Path, PureWindowsPath
from typing import Any

from trainready_runtime.core.image_log import ImageLog
from trainready_runtime.core.protocol import IMAGE_FOLDERS
from trainready_runtime.data.reading import Part
from trainready_runtime.data.records import BadRow, input_error

URL = re.compile(r"([a-z][a-z0-9+]+)://", re.IGNORECASE)
COLUMNS_HINT = "if the images are in another column, name it with `--columns image=NAME`"
_FILE_URL = re.compile(r"file://(localhost(?=/))?", re.IGNORECASE)
_MAX_SEARCHED_FOLDERS = 32


def locate(text: str, part: Part, log: ImageLog) -> Path:
    """Returns the file that a path names, relative to the data file. Raises `BadRow` if there is none."""
    if part.download and not Path(text).is_absolute():  # `datasets` gives absolute paths into its cache
        return part.download(text.replace("\\", "/"))
    path = _meant_path(text, part)
    if not _is_allowed(path, part):
        cause = f"the image `{short_name(text)}` leads outside the folders that studio was given"
        raise input_error(cause, "name its folder when you start: `trainready studio . FOLDER`")
    log.note(path)
    if not _is_file(path):
        raise _missing_error(text, part)
    return path.absolute()


def is_local_file(text: Any, part: Part) -> bool:
    """Returns whether a value is the path of a file on this machine."""
    if not isinstance(text, str):
        return False
    path = _meant_path(text.strip(), part)
    return _is_allowed(path, part) and _is_file(path)


def short_name(text: str) -> str:
    """Shortens a name for a message. A URL loses its password and its query, which may hold a key."""
    if URL.match(text):
        text = re.sub(r"(?<=://)[^/]*@", "", text).partition("?")[0]
    return text if len(text) <= 120 else f"{text[:40]}...{text[-77:]}"


def _meant_path(text: str, part: Part) -> Path:
    """Returns the path as it is written if that file exists, and else as Windows or macOS would read it."""
    if prefix := _FILE_URL.match(text):
        text = urllib.request.url2pathname(text[prefix.end() :])
    if _is_file(part.folder / text):
        return part.folder / text
    text = text.strip('"').replace("\\", "/")  # Explorer's "Copy as path" adds quotes
    path = Path(os.path.expanduser(text))  # noqa: PTH111, since `Path` raises for an unknown user
    return _in_any_case(part.folder, path) or part.folder / path


def _in_any_case(folder: Path, path: Path) -> Path | None:
    """Follows a path from `folder`, whatever its letter case and Unicode form. Never chooses between two."""
    for name in path.parts:
        is_exact = os.path.exists(folder / name)  # noqa: PTH110, see `_is_file`
        names = [name] if is_exact else _listing(folder).get(_folded(name), [])
        if len(names) != 1:
            return None
        folder /= names[0]
    return folder


def _folded(name: str) -> str:
    return unicodedata.normalize("NFD", name).casefold()


def _listing(folder: Path) -> dict[str, list[str]]:
    """Returns a folder's entries by their folded names."""
    try:
        return _listing_at(folder.absolute(), folder.stat().st_mtime_ns)
    except OSError:
        return {}


@lru_cache(maxsize=16)
def _listing_at(folder: Path, modified: int) -> dict[str, list[str]]:
    names = defaultdict(list)
    for path in folder.iterdir():
        names[_folded(path.name)].append(path.name)
    return dict(names)


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113, since `Path.is_file` raises for a name that is too long


def _is_allowed(path: Path, part: Part) -> bool:
    """Under studio, a file must be in its folders, unless the dataset brought it."""
    if IMAGE_FOLDERS not in os.environ or "\0" in str(path):
        return True
    real = Path(os.path.realpath(path))
    folders = [*json.loads(os.environ[IMAGE_FOLDERS]), *part.caches]
    return any(real.is_relative_to(os.path.realpath(folder)) for folder in folders)


def _missing_error(text: str, part: Part) -> BadRow:
    written = PureWindowsPath(text.strip('"'))  # takes both kinds of slash
    problem = f"the image `{short_name(text)}` does not exist"
    if not written.root:
        problem += f" in {part.folder.absolute()}"
    if nearby := _nearby_file(written, part):
        return BadRow(problem, f"paths are relative to the data file, so write `{nearby}` if you mean that")
    if written.root:
        return BadRow(problem, "correct the path")
    return BadRow(problem, "give its path relative to the data file" if written.suffix else COLUMNS_HINT)


def _nearby_file(written: PureWindowsPath, part: Part) -> str | None:
    """Looks for a path's end beside the data file, and for a relative path in a folder there.

    Another machine's paths need the first, and those relative to LLaVA's `--image_folder` the second.
    """
    names = written.parts
    candidates = ["/".join(names[start:]) for start in range(1, len(names))[-_MAX_SEARCHED_FOLDERS:]]
    if not written.root:
        folders = (name for key, [name, *_] in _listing(part.folder).items() if "." not in key)
        searched = islice(folders, _MAX_SEARCHED_FOLDERS)
        candidates = [*(f"{folder}/{written.as_posix()}" for folder in searched), *candidates]
    paths = ((name, part.folder / name) for name in candidates)
    return next((name for name, path in paths if _is_file(path) and _is_allowed(path, part)), None)
