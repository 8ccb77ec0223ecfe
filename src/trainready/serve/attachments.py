"""Reads the pictures that the user attaches in `chat`."""

from __future__ import annotations

import base64
import os
import re
import shlex
from contextlib import suppress
from pathlib import Path

from trainready.core.errors import BadInput

MAX_FILE_MIB = 64  # in base64, that stays within the limit on a request


def attached(name: str) -> str:
    """Returns a picture file as a data URL. It is decoded here, so a bad one fails before a model loads."""
    from trainready.serve.pictures import decoded  # Pillow is slow to import

    if not name:
        raise BadInput("no picture is named", hint="give its file, as in photo.jpg")
    if re.match(r"https?://", name, re.IGNORECASE):
        raise BadInput("`chat` does not download pictures", hint="save the picture, and name its file")
    try:
        with Path(os.path.expanduser(name)).open("rb") as file:  # noqa: PTH111 - this one never raises
            content = file.read(MAX_FILE_MIB * 2**20 + 1)
    except OSError as error:
        raise BadInput(f"cannot read {name[:200]}: {error.strerror}", hint="name a picture's file") from None
    if len(content) > MAX_FILE_MIB * 2**20:
        raise BadInput(f"{name} has more than {MAX_FILE_MIB} MiB", hint="save it smaller, or as a JPEG")
    decoded(content, name)
    return f"data:application/octet-stream;base64,{base64.b64encode(content).decode()}"


def typed_path(text: str) -> str:
    """Returns the path after `/image`. A terminal quotes or escapes a file that is dropped on it."""
    spellings = [text, text.strip("\"'")]
    with suppress(ValueError):
        spellings.append(" ".join(shlex.split(text)))
    return next((each for each in spellings if os.path.exists(os.path.expanduser(each))), text)  # noqa: PTH110, PTH111


def takes_no_pictures(model: str) -> BadInput:
    return BadInput(
        f"{model} takes no pictures: it is a text-only model, or its vision projector is missing",
        hint="name a vision model; a GGUF file NAME.gguf needs its projector beside it, as mmproj-NAME.gguf",
    )
