"""Makes the images in in-memory rows usable from a file in another folder."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainready_runtime.data.columns import normalize_name, parse_mapping
from trainready_runtime.data.image_columns import IMAGE_FILE, images_in, is_embedded_image, may_name_images
from trainready_runtime.data.images import content_digest

FOLDER = "data-images"


class StagedImages:
    """Writes Pillow images and images' bytes to files in `folder`, and makes paths absolute."""

    def __init__(self, folder: Path, columns: Sequence[str]) -> None:
        self._folder, self._mapping = folder, parse_mapping(tuple(columns))
        self._other_columns = {
            name for role, names in self._mapping.items() if role != "image" for name in names
        }
        self.names: dict[str, None] = {}  # relative to `folder`

    def is_image_key(self, key: object) -> bool:
        """Returns whether a column, or a key of a message or a part, may hold an image's path."""
        return key == "url" or may_name_images(str(key), self._mapping)

    def with_absolute_paths(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Resolves images' paths against the current folder, which in-memory rows have as their own.

        A path elsewhere, such as in a tool call's arguments, is text to train on, and stays as it is.
        """
        return {
            column: _absolute(cell) if self._holds_images(str(column), cell) else _in_messages(cell)
            for column, cell in row.items()
        }

    def _holds_images(self, column: str, cell: Any) -> bool:
        if normalize_name(column) in self._other_columns:
            return False
        first = cell[0] if isinstance(cell, list) and cell else cell
        is_feature = isinstance(first, Mapping) and first.keys() == {"bytes", "path"}
        return is_feature or may_name_images(column, self._mapping)

    def as_json(self, value: Any) -> dict[str, str] | None:
        """Saves a Pillow image or an image's bytes, and returns what names the file. Else returns None."""
        if isinstance(value, bytes) and is_embedded_image(value):
            data = value
        elif hasattr(value, "getbands"):
            data = _as_png(value)
        else:
            return None
        name = f"{FOLDER}/{content_digest(data)}{_suffix(data)}"
        if name not in self.names:
            (self._folder / FOLDER).mkdir(exist_ok=True)
            (self._folder / name).write_bytes(data)
            self.names[name] = None
        return {"path": name}


def _in_messages(value: Any, *, in_content: bool = False) -> Any:
    """Resolves the images in messages and in content parts. In a message, a part needs no type."""
    if _is_list(value):
        return [_in_messages(item, in_content=in_content) for item in value]
    if not isinstance(value, Mapping):
        return value
    if "image" in str(value.get("type")) or (in_content and value.keys() <= {"image", "image_url", "text"}):
        return {key: item if key == "text" else _absolute(item) for key, item in value.items()}
    role, result = value.get("role") or value.get("from"), dict(value)
    if role:
        result |= {key: _absolute(value[key]) for key in ("image", "images") if key in value}
    for key in value.keys() & {"messages", "content", "value", "parts"}:
        result[key] = _in_messages(value[key], in_content=role in ("user", "human", "system"))
    return result


def _absolute(image: Any) -> Any:
    """Resolves the paths in a value that is an image, or a list of them."""
    if isinstance(image, Mapping):
        return {key: _absolute(item) for key, item in image.items()}
    if _is_list(image):
        return [_absolute(item) for item in image]
    if isinstance(image, os.PathLike):
        return str(Path(os.path.expanduser(image)).absolute())  # noqa: PTH111, since `Path` raises for `~a.png`
    if not isinstance(image, str) or "://" in image or image.startswith("data:"):
        return image
    listed = images_in(image)
    if listed and listed != [image.strip()]:  # a list, as in a table's cell
        return json.dumps(_absolute(listed))
    return _absolute(Path(image.strip())) if IMAGE_FILE.search(image) else image


def _is_list(value: Any) -> bool:
    """pandas gives a Parquet file's lists as arrays of objects."""
    return isinstance(value, list | tuple) or (getattr(value, "ndim", 0) == 1 and value.dtype == object)


def _as_png(image: Any) -> bytes:
    from trainready_runtime.core.image_decoding import as_seen

    buffer = io.BytesIO()
    try:
        as_seen(image).save(buffer, "PNG", compress_level=1)
    except OSError as error:  # Pillow reads an opened file only now
        raise ValueError(f"it holds a damaged image: {error}") from error
    return buffer.getvalue()


def _suffix(data: bytes) -> str:
    return {b"\xff": ".jpg", b"G": ".gif", b"R": ".webp", b"I": ".tif", b"M": ".tif"}.get(data[:1], ".png")
