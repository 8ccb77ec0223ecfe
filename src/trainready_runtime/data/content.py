"""Reads a message's content: text, or a list of parts as providers' APIs and other trainers store them."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any

from trainready_runtime.data.image_places import PLACE, without_repeated_markers
from trainready_runtime.data.json_rows import Number, parse_json
from trainready_runtime.data.records import BadRow

_PARTS_HINT = 'give `content` as a string, or as parts like `{"type": "text", "text": "..."}`'
_TEXT_TYPES = ("text", "input_text", "output_text")
_MEDIA_WORDS = ("image", "audio", "video", "file", "document", "inline_data", "inlinedata")
# Where the APIs and the trainers put an image in a part, and the objects that they wrap it in.
_IMAGE_KEYS = (
    "image", "image_url", "source", "inline_data", "inlineData", "file_data", "fileData", "url", "path",
    "image_path", "data", "base64", "bytes", "file_uri", "fileUri", "value",
)  # fmt: skip


@dataclass
class Content:
    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)  # as messages of the role `tool`
    images: list[Any] = field(default_factory=list)  # for each `PLACE`; None where a column has it


def audio_or_video_error(what: str) -> BadRow:
    return BadRow(f"{what}, and audio and video cannot be trained on", "keep only the text and the images")


def as_text(value: Any) -> str:
    """Converts a cell to text. Structures become JSON, and numbers keep their spelling."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, Number):
        return value.spelling
    if isinstance(value, bytes):
        raise BadRow("a cell holds bytes in place of text", "store it as a string")
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def is_parts(value: Any) -> bool:
    """Returns whether a cell is clearly a list of content parts, and not some other structure."""
    if not isinstance(value, list) or not value or not all(isinstance(part, dict) for part in value):
        return False
    for part in value:
        if part.get("type") in _TEXT_TYPES and _text_of(part) is not None:
            return True
        if _is_media(str(part.get("type"))) and part.keys() & {"source", "data", "image_url", "input_audio"}:
            return True
        if part.get("type") == "image" and part.keys() <= {"type", "text", "index", *_IMAGE_KEYS}:
            return True
    return False


def read_content(value: Any, role: str, where: str) -> Content:
    if not isinstance(value, dict | list):
        return Content(as_text(value))
    if role == "tool" and not is_parts(value):  # a tool's result is any JSON
        return Content(as_text(value))
    content = Content()
    parts = value if isinstance(value, list) else [value]
    for part in parts:
        if not isinstance(part, dict):
            raise BadRow(f"{where}'s content is a list of something other than parts", _PARTS_HINT)
        # Parquet gives each part the keys of all, with null for those that it lacks.
        _add_part(content, {key: item for key, item in part.items() if item is not None}, where)
    content.text = without_repeated_markers(content.text)
    return content


def tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """Converts a tool call to the form that chat templates take."""
    function = call.get("function") or call
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow("a tool call has no `name`")
    keys = ("arguments", "parameters", "args", "input")
    given: Any = next((function[key] for key in keys if function.get(key)), {})
    arguments = parse_json(given, "a tool call's `arguments`")
    call_id = {"id": as_text(call["id"])} if call.get("id") else {}
    return call_id | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def tool_definition(tool: dict[str, Any]) -> dict[str, Any]:
    """Converts a tool's definition to the form that chat templates take."""
    if "function" in tool:
        return tool
    # `input_schema` is Anthropic's name for `parameters`.
    function = {"parameters" if key == "input_schema" else key: value for key, value in tool.items()}
    function.pop("cache_control", None)
    if function.get("type") in ("function", "custom"):
        del function["type"]
    if _is_bare_properties(function.get("parameters")):
        function["parameters"] = {"type": "object", "properties": function["parameters"]}
    return {"type": "function", "function": function}


def _is_bare_properties(parameters: Any) -> bool:
    """Returns whether parameters lack the JSON schema around them, as in xLAM.

    Many templates would then render none.
    """
    if not isinstance(parameters, dict) or not parameters or "properties" in parameters:
        return False
    return all(isinstance(value, dict) and "type" in value for value in parameters.values())


def _add_part(content: Content, part: dict[str, Any], where: str) -> None:
    kind = str(part.get("type", ""))[:40]
    text = _text_of(part)
    names = [kind] if kind else list(part)  # a part without a type shows it by its keys
    media = [name for name in names if _is_media(name)]
    if media:
        content.images.append(_image_in(part, media[0][:40], where))
        content.text += PLACE
    elif text is not None and (kind in _TEXT_TYPES or (not kind and len(part) == 1)):
        content.text += text
    elif kind == "refusal" and isinstance(part.get(kind), str):
        content.text += part[kind]
    elif kind == "redacted_thinking":
        pass  # encrypted, so there is nothing to read
    elif kind in ("reasoning", "thinking") and isinstance(part.get(kind, text), str):
        content.reasoning += str(part.get(kind, text))
    elif kind in ("tool_call", "tool_use"):
        call = parse_json(part.get("value", part), f"{where}'s tool call")
        content.calls.append(tool_call(call if isinstance(call, dict) else {}))
    elif kind == "tool_result":
        returned = read_content(part.get("content"), "tool", where)
        result: dict[str, Any] = {"role": "tool", "content": returned.text}
        if returned.images:
            result["images"] = returned.images
        if "tool_use_id" in part:
            result["tool_call_id"] = part["tool_use_id"]
        content.results.append(result)
    elif kind:
        raise BadRow(f"{where} has a part of type `{kind}` that cannot be read as text", _PARTS_HINT)
    else:
        keys = ", ".join(f"`{key[:40]}`" for key in list(part)[:5]) or "no keys"
        raise BadRow(
            f"{where}'s content is an object with {keys}, which is neither text nor a part", _PARTS_HINT
        )


def _image_in(part: dict[str, Any], kind: str, where: str) -> Any:
    """Returns a media part's image, or None if it only marks a place. Raises for any other media."""
    value: Any = part
    described = kind.lower()
    while isinstance(value, dict):
        described += "".join(f" {value.get(key, '')}" for key in ("mime_type", "mimeType", "media_type"))
        if value.get("file_id"):
            raise BadRow(f"{where} names a file by a provider's ID", "give the image's path or a data URI")
        if isinstance(value.get("bytes"), bytes):  # as `datasets` stores it, with its name
            break
        value = next((value[key] for key in _IMAGE_KEYS if value.get(key)), None)
    if "audio" in described or "video" in described:
        raise audio_or_video_error(f"{where} has a part of type `{kind}`")
    if "image" not in described:
        problem = f"{where} has a part of type `{kind}`, and only text and images are trained"
        raise BadRow(problem, "give the file's text, or its pages as images")
    return value


def _is_media(name: str) -> bool:
    return any(word in name.lower() for word in _MEDIA_WORDS)


def _text_of(part: dict[str, Any]) -> str | None:
    return next((part[key] for key in ("text", "value", "content") if isinstance(part.get(key), str)), None)
