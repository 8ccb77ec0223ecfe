"""Finds the columns that hold a row's images, and lists the images in a cell."""

from __future__ import annotations

import ast
import json
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from trainready_runtime.data.columns import Names, normalize_name
from trainready_runtime.data.records import is_blank

IMAGE_FILE = re.compile(r"\.(png|jpe?g|jfif|gif|webp|bmp|tiff?|avif|heic|heif|jp2|p[pg]m)\s*$", re.IGNORECASE)
AUDIO_OR_VIDEO_FILE = re.compile(r"\.(wav|mp3|flac|ogg|opus|m4a|mp4|webm|mov|avi|mkv)\s*$", re.IGNORECASE)

_WORD = r"(?:image|img|picture|photo|screenshot)s?"
_PLAIN = re.compile(_WORD)
_NUMBERED = re.compile(rf"{_WORD}(?:_?(?:path|file|file_?name|url))?_?(\d+)(?:_file_name)?")
# These say where an image is. A dataset often has several for the same image, the most useful first here.
_LOCATORS = (
    re.compile(rf"{_WORD}_?(bytes|base64|b64)"),
    re.compile(rf"{_WORD}_?(path|file|file_?name|file_?path)s?"),
    re.compile(r"(file_?)?(name|path)s?|files?"),
    re.compile(rf"{_WORD}_?(url|uri|link)s?"),
)
_ANY_FILE = _LOCATORS[2]
_ROLES = ("user", "assistant")
_NO_IMAGE = {"", "[]", "{}", "none", "null", "nan", "n/a"}  # as a table's cell spells it
_FLAGS = {"true", "false", "yes", "no", "0", "1"}  # a column may only say whether there is an image
_IMAGE_SIGNATURE = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8|II\*\0|MM\0\*|RIFF....WEBP", re.DOTALL)
_AUDIO_OR_VIDEO_SIGNATURE = re.compile(
    rb"RIFF....(WAVE|AVI )|ID3|\xff[\xf2\xf3\xfb]|fLaC|OggS|\x1aE\xdf\xa3|....ftyp(?!avi|hei|mif)", re.DOTALL
)


class RowImages(NamedTuple):
    listed: list[Any]  # each image as the data gives it: a path, a URL, a data URI, bytes, or an object
    columns: list[str]  # those that gave the images
    rest: dict[str, Any]  # the row without any column that is about images
    spare: tuple[str, ...] = ()  # other columns that say where an image is
    has_empty_column: bool = False  # a column for images is there, and this row leaves it empty


def split_images(row: dict[str, Any], mapping: Names, *, is_metadata: bool = False) -> RowImages:
    """Takes the images out of a row. In a metadata file, `file_name` is an image even without a suffix."""
    taken = {name for role, names in mapping.items() if role != "image" for name in names}
    names = {name: column for column in row if (name := normalize_name(column)) not in taken}
    found = {
        name: row[column]
        for name, column in names.items()
        if _is_about_images(name, row[column], is_metadata)
    }
    filled = {name: value for name, value in found.items() if images_in(value)}
    chosen = [name for name in mapping.get("image") or _chosen(filled) if name in names]
    columns = [names[name] for name in chosen]
    listed = [image for column in columns for image in images_in(row[column])]
    empty = [names[name] for name in found if name not in filled]
    # Any other column with an image stays in the row, where it stops the run as unused.
    spare = tuple(names[name] for name in filled if name not in chosen and _is_locator(name))
    rest = {column: value for column, value in row.items() if column not in {*columns, *empty, *spare}}
    if (columns or empty) and _is_exchanges(rest.get("texts")):
        rest["texts"] = [{"role": role, "content": each[role]} for each in rest["texts"] for role in _ROLES]
    return RowImages(listed, columns, rest, spare, has_empty_column=bool(columns or empty) and not listed)


def may_name_images(column: str, mapping: Names) -> bool:
    """Returns whether a column could hold images, going by its name alone."""
    name = normalize_name(column)
    # These are also the keys of wrappers, as in `{"name": ..., "description": ..., "data": []}`.
    is_too_common = name in ("name", "names", "files")
    return name in mapping.get("image", ()) or (_is_image_name(name) and not is_too_common)


def is_named_image(column: str) -> bool:
    """Returns whether a column's name says that it is the image, as `image` does and `image_url` does not."""
    return bool(_PLAIN.fullmatch(normalize_name(column)))


def images_in(cell: Any) -> list[Any]:
    """Lists a cell's images. In a table, several are a JSON or Python list, or names with separators."""
    if isinstance(cell, str):
        cell = _parsed(cell.strip())
    items = cell if isinstance(cell, list) else [cell]
    return [item for item in items if not _is_absent(item)]


def is_embedded_image(value: Any) -> bool:
    """Returns whether a value is an image's bytes or data URI, or an image as `datasets` stores it."""
    if isinstance(value, str):
        return value.startswith("data:image/")
    if not isinstance(value, dict):
        return isinstance(value, bytes) and bool(_IMAGE_SIGNATURE.match(value))
    path, data = str(value.get("path")), value.get("bytes")
    if not value.keys() <= {"bytes", "path"} or AUDIO_OR_VIDEO_FILE.search(path):
        return False
    if isinstance(data, dict):  # the Python API has moved the bytes to a file
        return is_embedded_image(data)
    if isinstance(data, bytes):  # it may be damaged, which decoding then reports
        return not _AUDIO_OR_VIDEO_SIGNATURE.match(data)
    return bool(IMAGE_FILE.search(path))


def _chosen(filled: dict[str, Any]) -> list[str]:
    if plain := [name for name in filled if _PLAIN.fullmatch(name)]:
        return plain[:1]
    if numbers := {name: int(found[1]) for name in filled if (found := _NUMBERED.fullmatch(name))}:
        return sorted(numbers, key=numbers.__getitem__)
    embedded = [name for name, value in filled.items() if is_embedded_image(images_in(value)[0])]
    if len(embedded) == 1:
        return embedded
    return [name for pattern in _LOCATORS for name in filled if pattern.fullmatch(name)][:1]


def _is_exchanges(value: Any) -> bool:
    """Returns whether a cell lists questions with their answers, as in The Cauldron and FineVision."""
    items = value if isinstance(value, list) else []
    return bool(items) and all(isinstance(item, dict) and item.keys() >= set(_ROLES) for item in items)


def _is_locator(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in _LOCATORS)


@lru_cache(maxsize=1024)
def _is_image_name(name: str) -> bool:
    return bool(_PLAIN.fullmatch(name) or _NUMBERED.fullmatch(name)) or _is_locator(name)


def _is_about_images(name: str, value: Any, is_metadata: bool) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    if not _is_image_name(name):
        return not isinstance(first, str) and is_embedded_image(first)
    if isinstance(first, int | float) or (isinstance(first, str) and first.strip().lower() in _FLAGS):
        return False
    if not _ANY_FILE.fullmatch(name):
        return True
    if is_metadata and name in ("file_name", "file_names") and "." not in str(first or ""):
        return True
    files = images_in(value)
    return bool(files) and all(isinstance(file, str) and IMAGE_FILE.search(file) for file in files)


def _is_absent(item: Any) -> bool:
    if isinstance(item, dict):
        return all(map(is_blank, item.values()))
    return item is None or (isinstance(item, str) and len(item) < 16 and item.strip().lower() in _NO_IMAGE)


def _parsed(text: str) -> Any:
    if text[:1] in ("[", "{"):
        # NumPy prints its arrays without commas, and Python would join such strings into one.
        for parse in (json.loads, lambda text: ast.literal_eval(re.sub(r"'\s+'", "', '", text))):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(text)
    if len(text) < 2**16 and not text.startswith("data:"):
        names = [name.strip() for name in re.split(r"[,;|\n]", text) if name.strip()]
        if len(names) > 1 and all(map(IMAGE_FILE.search, names)):
            return names
    return text
