"""Finds an image that a row names or embeds, checks it, and keeps it on disk."""

from __future__ import annotations

import base64
import json
import os
import re
import urllib.error
import urllib.request
from collections.abc import Callable
from functools import lru_cache
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from trainready_runtime.core.errors import Failure, describe
from trainready_runtime.core.protocol import IMAGE_FOLDERS
from trainready_runtime.data.content import audio_or_video_error
from trainready_runtime.data.image_columns import AUDIO_OR_VIDEO_FILE
from trainready_runtime.data.images import StoredImage, content_digest, store_image_file
from trainready_runtime.data.reading import Part
from trainready_runtime.data.records import BadRow, input_error

MAX_BYTES = 256 * 2**20
_TIMEOUT_SECONDS = 30
_EMBEDDED = "embedded image"
_KEYS = ("bytes", "data", "base64", "path", "url", "image", "image_url", "file_name", "src")
_BASE64_STARTS = ("iVBORw0KGgo", "/9j/", "R0lGOD", "UklGR")  # of PNG, JPEG, GIF and WebP
_URL = re.compile(r"([a-z][a-z0-9+]+)://", re.IGNORECASE)
_COLUMNS_HINT = "if the images are in another column, name it with `--columns image=NAME`"


class ImageStore:
    """Turns the images of rows into `StoredImage`s. Embedded and downloaded ones are written to `folder`."""

    def __init__(self, folder: Path, *, fetch: bool) -> None:
        self._folder, self._fetch = folder, fetch
        # Consecutive rows often ask several questions about one image.
        self._checked: Callable[[Path, str], StoredImage] = lru_cache(maxsize=256)(_checked)

    def add(self, image: Any, part: Part) -> StoredImage:
        """Raises `BadRow` if the image is missing or broken."""
        name = _EMBEDDED
        while isinstance(image, dict):
            name = _short(str(image.get("path") or name))
            image = next((image[key] for key in _KEYS if image.get(key)), None)
        if isinstance(image, bytes):
            return self._embedded(image, name)
        if not isinstance(image, str):
            raise BadRow("an image is not a path, a URL, a data URI or bytes", _COLUMNS_HINT)
        text = image.strip()
        if text[:5].lower() == "data:" or text.startswith(_BASE64_STARTS):
            return self._embedded(_decoded(text), name)
        if AUDIO_OR_VIDEO_FILE.search(text):
            raise audio_or_video_error(f"the row has `{_short(text)}`")
        scheme = found[1].lower() if (found := _URL.match(text)) else None
        if scheme in ("http", "https"):
            return self._checked(self._downloaded(text), _short(text))
        if scheme not in (None, "file"):
            raise BadRow(
                f"the image `{_short(text)}` is not a file or an HTTP URL", "download it, and give its path"
            )
        return self._checked(_located(text, part), _short(text))

    def _embedded(self, data: bytes, name: str) -> StoredImage:
        return self._checked(self._written(content_digest(data), lambda: data), name)

    def _downloaded(self, url: str) -> Path:
        if not self._fetch:
            hint = "allow it with `--fetch-images`, or download the images and give their paths"
            raise Failure(f"the image `{_short(url)}` would have to be downloaded", blame="input", hint=hint)
        return self._written("url-" + content_digest(url.encode()), lambda: _download(url))

    def _written(self, name: str, content: Callable[[], bytes]) -> Path:
        """Returns the scratch file of this name. It is written once, however often the data is read."""
        path = self._folder / name[-2:] / name
        if not path.exists():
            data = content()
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        return path


def _checked(path: Path, name: str) -> StoredImage:
    from trainready_runtime.core.image_decoding import UnreadableImage

    subject = f"the {_EMBEDDED}" if name == _EMBEDDED else f"the image `{name}`"
    try:
        if path.stat().st_size > MAX_BYTES:
            raise BadRow(f"{subject} is larger than the limit of {MAX_BYTES // 2**20} MiB", "scale it down")
        return store_image_file(path, name)
    except UnreadableImage as error:
        raise BadRow(f"{subject} {error.problem}", error.hint) from error
    except OSError as error:
        raise BadRow(f"{subject} cannot be read: {error.strerror}", "check its permissions") from error


def _located(text: str, part: Part) -> Path:
    """Returns the file that a path names, relative to the data file."""
    if part.download and not Path(text).is_absolute():  # `datasets` gives absolute paths into its cache
        return part.download(text.replace("\\", "/"))
    if text.lower().startswith("file://"):
        text = urllib.request.url2pathname(text[len("file://") :])
    # Data that was made on Windows has backslashes.
    paths = [part.folder / os.path.expanduser(each) for each in (text, text.replace("\\", "/"))]  # noqa: PTH111
    for path in paths:
        _require_allowed(path, text, part)
        if os.path.isfile(path):  # noqa: PTH113, since `Path.is_file` raises for a name that is too long
            return path.absolute()
    if Path(text).is_absolute():
        raise BadRow(f"the image `{_short(text)}` does not exist", "correct the path")
    hint = "give its path relative to the data file" if Path(text).suffix else _COLUMNS_HINT
    raise BadRow(f"the image `{_short(text)}` does not exist in {part.folder.absolute()}", hint)


def _require_allowed(path: Path, text: str, part: Part) -> None:
    """Under studio, refuses a file outside its folders, unless the dataset brought it."""
    if IMAGE_FOLDERS not in os.environ or "\0" in text:
        return
    real = Path(os.path.realpath(path))
    folders = [*json.loads(os.environ[IMAGE_FOLDERS]), *part.caches]
    if not any(real.is_relative_to(os.path.realpath(folder)) for folder in folders):
        cause = f"the image `{_short(text)}` leads outside the folders that studio was given"
        raise input_error(cause, "name its folder when you start: `trainready studio . FOLDER`")


def _decoded(text: str) -> bytes:
    """Decodes a data URI or bare base64."""
    header, _, payload = text.rpartition(",")
    if header.lower().startswith(("data:audio", "data:video")):
        raise audio_or_video_error(f"the row has `{_short(header)}`")
    try:
        return base64.b64decode("".join(payload.split()).rstrip("=") + "==", altchars=b"-_")
    except ValueError as error:
        hint = "write it as `data:image/png;base64,...`"
        raise BadRow(f"the {_EMBEDDED} is not valid base64", hint) from error


def _download(url: str) -> bytes:
    name = _short(url)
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


def _short(text: str) -> str:
    """Shortens a name for a message. A URL loses its password and its query, which may hold a key."""
    if _URL.match(text):
        text = re.sub(r"(?<=://)[^/]*@", "", text).partition("?")[0]
    return text if len(text) <= 120 else f"{text[:40]}...{text[-77:]}"
