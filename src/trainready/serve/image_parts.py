"""Rewrites the pictures in a request to the OpenAI or Anthropic API, and refuses audio and video."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from trainready.core.errors import BadInput

# The keys under which a request keeps messages and their parts. Tools' schemas and arguments are elsewhere.
TOP_KEYS = ("messages", "input", "content", "prompt")
NESTED_KEYS = ("content", "output")
AUDIO_AND_VIDEO = ("input_audio", "audio_url", "input_video", "video_url")
SEND_IT_INLINE = "send the picture itself, in base64"

Convert = Callable[[str], str]
"""Takes a picture's URL or its bare base64, and returns the data URL that llama-server gets."""


def rewrite_pictures(request: dict[str, Any], convert: Convert) -> None:
    """Replaces each picture in the request, in place."""
    for key in TOP_KEYS:
        for part in _objects_in(request.get(key)):
            _rewrite(part, convert)


def _objects_in(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, list):
        for item in value:
            yield from _objects_in(item)
    elif isinstance(value, dict):
        yield value
        for key in NESTED_KEYS:
            yield from _objects_in(value.get(key))


def _rewrite(part: dict[str, Any], convert: Convert) -> None:
    kind = part.get("type")
    if kind == "image_url":  # Chat Completions. Some clients give the URL without its object
        given = part.get("image_url")
        part["image_url"] = {"url": convert(_text(given.get("url") if isinstance(given, dict) else given))}
    elif kind == "input_image":  # Responses
        part["image_url"] = convert(_text(part.get("image_url")))
    elif kind == "image":  # Messages
        part["source"] = _anthropic_source(convert(_text(_anthropic_picture(part.get("source")))))
    elif kind in AUDIO_AND_VIDEO:
        raise BadInput("audio and video are not supported", hint="send text and pictures only")
    if isinstance(pictures := part.get("multimodal_data"), list):  # llama-server's own `/completion`
        part["multimodal_data"] = [convert(_text(each)).rpartition(",")[2] for each in pictures]


def _anthropic_picture(source: Any) -> Any:
    if not isinstance(source, dict):
        return None
    return source.get("url" if source.get("type") == "url" else "data")


def _anthropic_source(url: str) -> dict[str, str]:
    media_type, _, data = url.removeprefix("data:").partition(";base64,")
    return {"type": "base64", "media_type": media_type, "data": data}


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise BadInput("an image part has no picture, and file ids are not supported", hint=SEND_IT_INLINE)
    return value
