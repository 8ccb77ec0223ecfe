"""Stores the pictures and text files that are attached to messages, under the hashes of their content."""

from __future__ import annotations

import base64
import codecs
import hashlib
import json
import re
import time
from collections.abc import Set
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from trainready.core.errors import BadInput
from trainready.serve.conversation import Content
from trainready.studio.stamps import modified
from trainready_runtime.core.storage import replace_file

STORED_NAME = r"^[0-9a-f]{32}\.(png|jpeg|txt)\Z"
# The page converts every picture to one of these, which llama.cpp reads.
PICTURE_SIGNATURES = {"png": b"\x89PNG\r\n\x1a\n", "jpeg": b"\xff\xd8\xff"}
UNSENT_SECONDS = 7 * 24 * 3600  # for so long, a tab may still hold a file in an unsent message

StoredName = Annotated[str, Meta(pattern=STORED_NAME)]
FileName = Annotated[str, Meta(max_length=255)]


class Attachment(Struct, frozen=True):
    file: StoredName
    name: FileName  # as the user's file was called

    @property
    def is_picture(self) -> bool:
        return not self.file.endswith(".txt")


def decoded_text(name: str, content: bytes) -> str:
    """Returns a text file's content, with plain line ends and without a byte order mark."""
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_utf16 else "utf-8-sig", "replace")
    if "\0" in text or text.startswith("%PDF-"):
        hint = "if it is a document, save it as plain text in UTF-8, and attach that"
        raise BadInput(f"`{name}` is neither a picture nor a text file", hint=hint)
    try:
        content.decode("utf-16" if is_utf16 else "utf-8")
    except UnicodeError:
        raise BadInput(f"`{name}` is not valid UTF-8", hint="save it as UTF-8, and attach it again") from None
    if not text.strip():
        raise BadInput(f"`{name}` is empty", hint="choose another file")
    return re.sub(r"\r\n?", "\n", text)


class Attachments:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def add(self, name: str, content: bytes) -> Attachment:
        kind = next((kind for kind, start in PICTURE_SIGNATURES.items() if content.startswith(start)), "txt")
        if kind == "txt":
            content = decoded_text(name, content).encode()
        file = f"{hashlib.sha256(content).hexdigest()[:32]}.{kind}"
        self.folder.mkdir(exist_ok=True)
        replace_file(self.folder / file, content)
        return Attachment(file, name)

    def read(self, attachment: Attachment) -> str:
        """Returns a text file's text, or a picture as a data URL."""
        path = self.folder / attachment.file
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            hint = "remove it from its message, and attach it again"
            raise BadInput(f"the attachment `{attachment.name}` is no longer stored", hint=hint) from None
        if attachment.is_picture:
            return f"data:image/{path.suffix[1:]};base64,{base64.b64encode(content).decode()}"
        return content.decode(errors="replace")

    def content(self, question: str, attachments: list[Attachment], *, with_pictures: bool) -> Content:
        """Returns what the model gets: the pictures, then the text files, then the question."""
        pictures, texts = [], []
        for each in attachments:
            name = json.dumps(each.name, ensure_ascii=False)
            if not each.is_picture:
                texts.append(f"<file name={name}>\n{self.read(each).rstrip()}\n</file>")
            elif with_pictures:
                pictures.append({"type": "image_url", "image_url": {"url": self.read(each)}})
            else:
                texts.append(f"[The picture {name} is left out.]")
        text = "\n\n".join(filter(None, [*texts, question]))
        return [*pictures, {"type": "text", "text": text}] if pictures else text

    def discard(self, released: Set[str], in_use: Set[str]) -> None:
        """Deletes the `released` files and those that were never sent, unless they are `in_use`."""
        for path in self.folder.glob("*"):
            is_due = path.name in released or time.time() - modified(path) > UNSENT_SECONDS
            if is_due and path.name not in in_use and re.match(STORED_NAME, path.name):
                path.unlink(missing_ok=True)
