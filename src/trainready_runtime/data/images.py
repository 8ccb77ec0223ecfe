"""A reference to an image on disk. Rows hold these, so that RAM use does not grow with the images."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from trainready_runtime.core.errors import Failure

if TYPE_CHECKING:  # Pillow is imported late, since an environment that an earlier release built lacks it
    from PIL.Image import Image


@dataclass(frozen=True)
class StoredImage:
    name: str  # for messages: its path or URL as the data gives it, or else `embedded image`
    path: Path  # the user's own file, or a copy in the run's scratch folder
    digest: str  # of the file's bytes
    width: int  # upright, before any scaling
    height: int

    def open(self) -> Image:
        """Returns the upright RGB image, at its own size."""
        from trainready_runtime.core.image_decoding import decode_image

        try:
            data = self.path.read_bytes()
        except OSError as error:
            raise self._changed_error(f"can no longer be read ({error.strerror})") from error
        if content_digest(data) != self.digest:
            raise self._changed_error("has changed since the data was read")
        return decode_image(data)

    def _changed_error(self, problem: str) -> Failure:
        hint = "restore the file, and go on with `--resume`"
        return Failure(f"the image {self.path} {problem}", blame="input", hint=hint)


def content_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def store_image_file(path: Path, name: str | None = None) -> StoredImage:
    """Checks an image file, and returns its reference. Raises `UnreadableImage` or `OSError`."""
    from trainready_runtime.core.image_decoding import check_image

    data = path.read_bytes()
    return StoredImage(name or path.name, path, content_digest(data), *check_image(data))
