"""Makes the images in in-memory rows usable from a file in another folder."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trainready_runtime.data.columns import parse_mapping
from trainready_runtime.data.image_columns import IMAGE_FILE, is_embedded_image, may_name_images
from trainready_runtime.data.images import content_digest

FOLDER = "data-images"


class StagedImages:
    """Writes Pillow images and images' bytes to files in `folder`, and makes paths absolute."""

    def __init__(self, folder: Path, columns: Sequence[str]) -> None:
        self._folder, self._mapping = folder, parse_mapping(tuple(columns))
        self.names: dict[str, None] = {}  # relative to `folder`

    def is_image_key(self, key: object) -> bool:
        """Returns whether a column, or a key of a message or a part, may hold an image's path."""
        return key == "url" or may_name_images(str(key), self._mapping)

    def with_absolute_paths(self, value: Any, *, is_image: bool = False) -> Any:
        """Resolves images' paths against the current folder, which in-memory rows have as their own."""
        if isinstance(value, Mapping):
            return {
                key: self.with_absolute_paths(item, is_image=self.is_image_key(key))
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.with_absolute_paths(item, is_image=is_image) for item in value]
        if is_image and isinstance(value, str | os.PathLike) and _is_image_path(os.fsdecode(value)):
            return str(Path(value).expanduser().absolute())
        return value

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


def _is_image_path(text: str) -> bool:
    return bool(IMAGE_FILE.search(text)) and "://" not in text and not text.startswith("data:")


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
