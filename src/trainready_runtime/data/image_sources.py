"""Checks an image that a row names or embeds, and keeps it on disk."""

from __future__ import annotations

import base64
import json
import os
import threading
import urllib.error
import urllib.request
from collections.abc import Callable
from functools import lru_cache
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from trainready_runtime.core.errors import Failure, describe
from trainready_runtime.core.image_log import ImageLog
from trainready_runtime.core.storage import rename
from trainready_runtime.data.content import audio_or_video_error
from trainready_runtime.data.image_columns import AUDIO_OR_VIDEO_FILE
from trainready_runtime.data.image_paths import COLUMNS_HINT, URL, is_local_file, locate, short_name
from trainready_runtime.data.images import StoredImage, content_digest, store_image_file
from trainready_runtime.data.reading import Part
from trainready_runtime.data.records import BadRow

MAX_BYTES = 256 * 2**20
_TIMEOUT_SECONDS = 30
_EMBEDDED = "embedded image"
_KEYS = ("bytes", "data", "base64", "path", "url", "image", "image_url", "file_name", "src")
_BASE64_STARTS = ("iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR")  # of PNG, JPEG, GIF and WebP


class ImageStore:
    """Turns the images of rows into `StoredImage`s. Any thread may call it.

    `folder` keeps embedded and downloaded images and each check's result, since data may be read again.
    """

    def __init__(self, folder: Path, *, fetch: bool) -> None:
        self._folder, self._fetch = folder, fetch
        self._located = lru_cache(maxsize=256)(locate)  # which asks the Hub, for a dataset there
        self._log = ImageLog()
        self._writing = threading.Lock()

    def add(self, image: Any, part: Part) -> StoredImage:
        """Raises `BadRow` if the image is missing or broken."""
        image, name = _unwrapped(image)
        if isinstance(image, bytes):
            return self._embedded(image, name)
        if not isinstance(image, str):
            raise BadRow("an image is not a path, a URL, a data URI or bytes", COLUMNS_HINT)
        text = image.strip()
        if _is_base64(text):
            return self._embedded(_decoded(text), name)
        if AUDIO_OR_VIDEO_FILE.search(text):
            raise audio_or_video_error(f"the row has `{short_name(text)}`")
        scheme = found[1].lower() if (found := URL.match(text)) else None
        if scheme in ("http", "https"):
            return self._checked(self._downloaded(text), short_name(text))
        if scheme not in (None, "file"):
            raise BadRow(
                f"the image `{short_name(text)}` is not a file or an HTTP URL",
                "download it, and give its path",
            )
        return self._checked(self._located(text, part, self._log), short_name(text))

    def _embedded(self, data: bytes, name: str) -> StoredImage:
        return self._checked(self._written(content_digest(data), lambda: data), name)

    def _downloaded(self, url: str) -> Path:
        if not self._fetch:
            hint = "allow it with `--fetch-images`, or download the images and give their paths"
            raise Failure(
                f"the image `{short_name(url)}` would have to be downloaded", blame="input", hint=hint
            )
        return self._written("url-" + content_digest(url.encode()), lambda: _download(url))

    def _checked(self, path: Path, name: str) -> StoredImage:
        from trainready_runtime.core.image_decoding import UnreadableImage

        def check() -> bytes:
            image = store_image_file(path)
            return json.dumps([image.digest, image.width, image.height]).encode()

        subject = f"the {_EMBEDDED}" if name == _EMBEDDED else f"the image `{name}`"
        try:
            status = path.stat()
            if status.st_size > MAX_BYTES:
                raise BadRow(
                    f"{subject} is larger than the limit of {MAX_BYTES // 2**20} MiB", "scale it down"
                )
            version = os.fsencode(f"{path} {status.st_size} {status.st_mtime_ns}")
            result = self._written("checked-" + content_digest(version), check)
        except UnreadableImage as error:
            raise BadRow(f"{subject} {error.problem}", error.hint) from error
        except OSError as error:
            if error.filename != str(path):  # the fault is the scratch folder's, such as a full disk
                raise
            raise BadRow(f"{subject} cannot be read: {error.strerror}", "check its permissions") from error
        return StoredImage(name, path, *json.loads(result.read_bytes()))

    def _written(self, name: str, content: Callable[[], bytes]) -> Path:
        """Returns the scratch file of this name. It is written once, however often the data is read."""
        path = self._folder / name[-2:] / name
        if not path.exists():
            data = content()
            with self._writing:
                if not path.exists():
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.with_suffix(".part").write_bytes(data)
                    rename(path.with_suffix(".part"), path)
        return path


def is_at_hand(image: Any, part: Part) -> bool:
    """Returns whether an image is embedded in its row, or is a file on this machine."""
    image, _ = _unwrapped(image)
    is_embedded = isinstance(image, bytes) or (isinstance(image, str) and _is_base64(image.strip()))
    return is_embedded or is_local_file(image, part)


def _unwrapped(image: Any) -> tuple[Any, str]:
    """Takes an image out of the objects around it. Also returns the name that it has if it is embedded."""
    name = _EMBEDDED
    while isinstance(image, dict):
        name = short_name(str(image.get("path") or name))
        image = next((image[key] for key in _KEYS if image.get(key)), None)
    return image, name


def _is_base64(text: str) -> bool:
    return text[:5].lower() == "data:" or text.startswith(_BASE64_STARTS)


def _decoded(text: str) -> bytes:
    """Decodes a data URI or bare base64."""
    header, _, payload = text.rpartition(",")
    if header.lower().startswith(("data:audio", "data:video")):
        raise audio_or_video_error(f"the row has `{short_name(header)}`")
    try:
        return base64.b64decode("".join(payload.split()).rstrip("=") + "==", altchars=b"-_")
    except ValueError as error:
        hint = "write it as `data:image/png;base64,...`"
        raise BadRow(f"the {_EMBEDDED} is not valid base64", hint) from error


def _download(url: str) -> bytes:
    name = short_name(url)
    try:
        parts = urlsplit(url)
        escaped = parts._replace(path=quote(parts.path, "/%:@,;=+"), query=quote(parts.query, "/%:@,;=+&?"))
        request = urllib.request.Request(escaped.geturl(), headers={"User-Agent": "trainready"})
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
            is_too_large = int(response.headers.get("Content-Length") or 0) > MAX_BYTES
            data = b"" if is_too_large else bytes(response.read(MAX_BYTES + 1))
    except urllib.error.HTTPError as error:
        error.close()
        raise BadRow(
            f"the image `{name}` cannot be downloaded: HTTP {error.code}", "correct the URL"
        ) from error
    except (OSError, HTTPException, ValueError) as error:
        problem = f"the image `{name}` cannot be downloaded: {describe(error)}"
        raise BadRow(problem, "check the URL and the network") from error
    if is_too_large or len(data) > MAX_BYTES:
        raise BadRow(
            f"the image `{name}` is larger than the limit of {MAX_BYTES // 2**20} MiB", "scale it down"
        )
    return data
