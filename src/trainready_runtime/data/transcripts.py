"""Parses a conversation in one string, with a label before each turn, as in HH-RLHF and Glaive's data."""

from __future__ import annotations

import json
import re
from typing import Any

from trainready_runtime.data.json_rows import parse_json
from trainready_runtime.data.messages import Message
from trainready_runtime.data.records import BadRow, check_limits

# The first label decides the style, since a turn may quote one in another style.
_STYLES = (
    {"USER": "user", "ASSISTANT": "assistant", "FUNCTION RESPONSE": "tool"},
    {"Human": "user", "Assistant": "assistant"},
    {"User": "user", "Assistant": "assistant"},
)
_CALL = "<functioncall>"
_END = "<|endoftext|>"
_QUOTED_ARGUMENTS = re.compile(r"""("arguments":\s*)'(.*)'(\s*\})\Z""", re.DOTALL)
_SPACE = re.compile(r"\s*")


def read_transcript(value: Any) -> list[Message] | None:
    """Returns the turns, or None if the value is not a transcript."""
    if not isinstance(value, str):
        return None
    for roles in _STYLES:
        before, *labelled = re.split(rf"^({'|'.join(roles)}): ?", value.lstrip(), flags=re.MULTILINE)
        labels, texts = labelled[::2], labelled[1::2]
        if not before and {"user", "assistant"} <= {roles[label] for label in labels}:
            return [_message(roles[label], text) for label, text in zip(labels, texts, strict=True)]
    return None


def system_and_tools(text: str) -> tuple[str, list[Any]]:
    """Splits a transcript's system prompt from the JSON function definitions at its end."""
    text = text.strip().removeprefix("SYSTEM:").lstrip()
    start = text.find("\n{") + 1
    position, tools = start, []
    while start and position < len(text):
        try:
            tool, position = json.JSONDecoder().raw_decode(text, position)
        except (ValueError, RecursionError):
            return text, []
        if not isinstance(tool, dict) or not {"name", "parameters"} <= tool.keys():
            return text, []
        check_limits(tool)
        tools.append(tool)
        space = _SPACE.match(text, position)
        position = space.end() if space else position
    return (text[:start].rstrip(), tools) if tools else (text, [])


def _message(role: str, text: str) -> Message:
    text = text.strip().removesuffix(_END).rstrip()
    if role != "assistant" or _CALL not in text:
        return {"role": role, "content": text}
    content, *calls = (piece.strip() for piece in text.split(_CALL))
    return {"role": role, "content": content, "tool_calls": [_call(call) for call in calls]}


def _call(text: str) -> Any:
    """Parses one of Glaive's calls, whose arguments are in single quotes and so are not JSON."""
    call = parse_json(_QUOTED_ARGUMENTS.sub(r"\1\2\3", text), f"a `{_CALL}`")
    if not isinstance(call, dict):
        raise BadRow(f"a `{_CALL}` is not an object")
    return call
