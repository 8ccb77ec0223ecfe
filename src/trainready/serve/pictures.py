"""Turns a picture from a client into one that llama.cpp reads as training did: upright, RGB and at its size.

Pillow is slow to import, so import this module inside the function that needs it.
"""

from __future__ import annotations

import base64
import io
import re
import warnings
from functools import lru_cache

import httpx
from PIL import Image

from trainready.core.errors import BadInput
from trainready.llamacpp.gguf_metadata import read_metadata
from trainready.llamacpp.projector import Projector
from trainready.packages.sources.network import open_client
from trainready.packages.sources.settings import read_settings
from trainready.serve.image_parts import SEND_IT_INLINE, Convert
from trainready.serve.picture_sizes import resizer_of
from trainready_runtime.core.image_decoding import UnreadableImage, decode_image

MAX_DOWNLOAD_MIB = 20
REMEMBERED_PICTURES = 8  # a chat sends its earlier pictures again with every message

# Pillow warns of odd EXIF data, and of huge pictures, which we refuse. Threads rule out `catch_warnings`.
warnings.filterwarnings("ignore", module=r"PIL\.")


def converter(projector: Projector, *, fetch: bool) -> Convert:
    """Returns the function that prepares pictures for this projector. Only with `fetch` does it download."""
    resized = resizer_of(projector, read_metadata(projector.file))

    @lru_cache(maxsize=REMEMBERED_PICTURES)
    def prepared(content: bytes) -> str:
        file = io.BytesIO()
        resized(decoded(content, "a picture in the request")).save(file, "PNG", compress_level=1)
        return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"

    def convert(url: str) -> str:
        if not re.match(r"https?://", url, re.IGNORECASE):
            return prepared(_from_base64(url))
        if not fetch:
            hint = f"{SEND_IT_INLINE}, or start `trainready serve` with `--fetch-images`"
            raise BadInput("this server does not download pictures", hint=hint)
        return prepared(_downloaded(url))

    return convert


def decoded(content: bytes, name: str) -> Image.Image:
    try:
        return decode_image(content)
    except UnreadableImage as error:
        raise BadInput(f"{name} {error.problem}", hint=error.hint) from None


def _from_base64(url: str) -> bytes:
    """Reads a data URL or bare base64. The bytes decide the format, since clients often name a wrong one."""
    text = "".join(re.sub(r"^data:[^,]*,", "", url).split())
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars="-_", validate=True)
    except ValueError:
        message = "a picture in the request is not in base64, and this server reads no files"
        raise BadInput(message, hint="send it as data:image/png;base64,...") from None


def _downloaded(url: str) -> bytes:
    content = bytearray()
    try:
        # The URL is a client's, so none of the user's saved logins go with it.
        with open_client(read_settings()) as client, client.stream("GET", url, auth=None) as response:
            if not response.is_success:
                raise BadInput(f"{url[:200]} answered {response.status_code}", hint=SEND_IT_INLINE)
            for block in response.iter_bytes():
                content += block
                if len(content) > MAX_DOWNLOAD_MIB * 2**20:
                    raise BadInput(f"{url[:200]} has more than {MAX_DOWNLOAD_MIB} MiB", hint=SEND_IT_INLINE)
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise BadInput(f"cannot download {url[:200]}: {error}", hint=SEND_IT_INLINE) from None
    return bytes(content)
