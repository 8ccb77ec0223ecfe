"""Marks where a message's images stand in its text.

A message's content stays one string, with `PLACE` for each image, and its `images` lists them in order.
Only the chat template gets the typed parts that it expects.
"""

from __future__ import annotations

import re
from typing import Any

from trainready_runtime.data.records import BadRow

PLACE = "\ud800"  # half of a character, which valid text cannot hold
MARKER = "<image>"  # how users and other trainers mark an image's place

# The line break in LLaVA's `<image>\nQuestion` is not part of the question: no client sends it.
_MARKER_WITH_SPACING = re.compile(rf"\A\s*{MARKER}\s*|\s*{MARKER}\s*\Z|[\r\n]*{MARKER}[\r\n]*")


def place_images(messages: list[dict[str, Any]], images: list[Any]) -> list[dict[str, Any]]:
    """Puts the images at the `<image>` markers, or without markers at the start of the first user turn."""
    counts = [
        0 if message["role"] == "assistant" else message["content"].count(MARKER) for message in messages
    ]
    if not any(counts):
        first = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
        placed = messages[first] | {
            "content": PLACE * len(images) + messages[first]["content"],
            "images": images,
        }
        return [*messages[:first], placed, *messages[first + 1 :]]
    if sum(counts) != len(images):
        raise count_error(sum(counts), len(images))
    remaining, result = iter(images), []
    for message, count in zip(messages, counts, strict=True):
        changes = {}
        if count:
            content = _MARKER_WITH_SPACING.sub(PLACE, message["content"])
            changes = {"content": content, "images": [next(remaining) for _ in range(count)]}
        result.append(message | changes)
    return result


def without_repeated_markers(text: str) -> str:
    """Removes `<image>` markers from the text of a message whose parts already give each image's place."""
    if PLACE in text and text.count(MARKER) == text.count(PLACE):
        return PLACE.join(_MARKER_WITH_SPACING.sub("", piece) for piece in text.split(PLACE))
    return text


def as_marked_text(message: dict[str, Any]) -> dict[str, Any]:
    """Returns a message as plain text, with `<image>` for each of its images."""
    fields = {key: value for key, value in message.items() if key != "images"}
    return fields | {"content": message["content"].replace(PLACE, MARKER)}


def count_error(places: int, images: int) -> BadRow:
    has = {0: "no image", 1: "1 image"}.get(images, f"{images} images")
    marked = "the place of 1 image" if places == 1 else f"the places of {places} images"
    hint = f"give one `{MARKER}` or image part for each image; `--columns image=NAME` names their column"
    return BadRow(f"the text marks {marked}, and the row has {has}", hint)


def as_parts(text: str) -> list[dict[str, str]]:
    """Returns the content parts for a text with images."""
    pieces = filter(None, re.split(f"({PLACE})", text))
    return [{"type": "image"} if piece == PLACE else {"type": "text", "text": piece} for piece in pieces]
