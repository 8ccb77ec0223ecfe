"""Converts a row's values to messages, in the one form that chat templates take."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from trainready_runtime.data.content import (
    as_text,
    audio_or_video_error,
    is_parts,
    read_content,
    tool_call,
    tool_definition,
)
from trainready_runtime.data.image_columns import images_in
from trainready_runtime.data.image_places import place_images
from trainready_runtime.data.json_rows import parse_json
from trainready_runtime.data.records import BadRow, is_blank

Message = dict[str, Any]

_ROLES = {
    "system": "system", "developer": "system", "user": "user", "human": "user",
    "assistant": "assistant", "gpt": "assistant", "model": "assistant", "bot": "assistant",
    "chatgpt": "assistant", "bing": "assistant", "bard": "assistant", "chatbot": "assistant",
    "function_call": "assistant",
    "tool": "tool", "function": "tool", "observation": "tool", "function_response": "tool", "ipython": "tool",
}  # fmt: skip
_COPIED_KEYS = ("name", "tool_call_id")
_CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
_IMAGE_KEYS = ("image", "images")
_AUDIO_AND_VIDEO_KEYS = ("audio", "audios", "video", "videos")
_MASK_KEYS = ("weight", "loss_weight", "loss", "loss_mask", "train", "training", "trainable")
_KNOWN_KEYS = {
    "role",
    "from",
    "tool_calls",
    "function_call",
    *_COPIED_KEYS,
    *_CONTENT_KEYS,
    *_REASONING_KEYS,
    *_MASK_KEYS,
    *_IMAGE_KEYS,
}
_MESSAGES_AS_JSON = re.compile(r'\s*\[\s*\{\s*"(role|from|content|value)"\s*:')


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Any] | None = None

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any(m["role"] == "tool" or "tool_calls" in m for m in self.messages)

    @property
    def has_images(self) -> bool:
        return any("images" in message for message in self.messages)


def images_of(messages: list[Message]) -> list[Any]:
    return [image for message in messages for image in message.get("images", ())]


def is_trained(message: Message) -> bool:
    has_content = message["content"].strip() or message.keys() & {"tool_calls", "reasoning_content"}
    return bool(message["role"] == "assistant" and has_content and message.get("weight") != 0)


def is_messages(value: Any) -> bool:
    """Returns whether a value is a message or a list of them, possibly as a JSON string."""
    if isinstance(value, str):
        return bool(_MESSAGES_AS_JSON.match(value))
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and any(
        str(first.get(role)).lower() in _ROLES
        and first.keys() & {*_CONTENT_KEYS, "tool_calls", "function_call"}
        for role in ("role", "from")
    )


def turns(value: Any, role: str) -> list[Message]:
    """Returns the messages in a cell, or else its text as one turn of `role`."""
    if is_messages(value):
        return _messages(value)
    if is_parts(value):
        return _read_message({"role": role, "content": value}, 1)
    return [{"role": role, "content": as_text(value)}]


def prompt_messages(cells: dict[str, Any]) -> list[Message]:
    """Returns all the row's messages, except for an answer that has its own column."""
    if "messages" in cells:
        messages = _messages(cells["messages"])
    elif is_messages(cells.get("prompt")):
        messages = _messages(cells["prompt"])
    elif is_parts(cells.get("prompt")):
        added = (
            []
            if is_blank(cells.get("input"))
            else [{"type": "text", "text": f"\n\n{as_text(cells['input'])}"}]
        )
        messages = _history(cells["history"]) + turns(cells["prompt"] + added, "user")
    else:
        parts = [as_text(cells.get(role)) for role in ("prompt", "input")]
        content = "\n\n".join(part for part in parts if part.strip())
        messages = [*_history(cells["history"]), {"role": "user", "content": content}] if content else []
    return messages


def build_chat(messages: list[Message], cells: dict[str, Any]) -> Chat:
    """Adds the row's `system` and `tools`, and joins consecutive assistant turns with the same mask."""
    joined: list[Message] = []
    if not is_blank(cells["system"]) and not (messages and messages[0]["role"] == "system"):
        joined.append({"role": "system", "content": as_text(cells["system"])})
    for message in messages:
        if (
            joined
            and _both_from_assistant(joined[-1], message)
            and joined[-1].get("weight") == message.get("weight")
        ):
            joined[-1] = _join_answers(joined[-1], message)
        elif message["role"] != "system" or message["content"].strip():
            joined.append(message)
    tools = [] if is_blank(cells["tools"]) else _objects(cells["tools"], "`tools`")
    return Chat(joined, list(map(tool_definition, tools)) or None)


def unread_fields(value: Any) -> list[str]:
    """Returns the names of the messages' fields that are not empty and are not used."""
    names = []
    for item in _objects(value, "the conversation"):
        for key, field in item.items():
            is_read = key.lower() in _KNOWN_KEYS or (
                key.lower() in ("label", "masked") and isinstance(field, bool)
            )
            if not is_read and not is_blank(field) and field not in ([], {}):
                names.append(key)
    return names


def joined_answers(messages: list[Message]) -> list[Message]:
    """Joins all consecutive assistant turns, for a template in which the roles must alternate."""
    joined: list[Message] = []
    for message in messages:
        if joined and _both_from_assistant(joined[-1], message):
            joined[-1] = _join_answers(joined[-1], message)
        else:
            joined.append(message)
    return joined


def _both_from_assistant(first: Message, second: Message) -> bool:
    return bool(first["role"] == second["role"] == "assistant")


def _join_answers(first: Message, second: Message) -> Message:
    message = first | second
    for key in message.keys() & {"content", "reasoning_content"}:
        message[key] = "\n\n".join(filter(None, [first.get(key), second.get(key)]))
    if "tool_calls" in message:
        message["tool_calls"] = first.get("tool_calls", []) + second.get("tool_calls", [])
    return message


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    """Parses a list of objects, of which the list or each item may be a JSON string."""
    value = parse_json(value, what)
    items = [parse_json(item, what) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in items):
        raise BadRow(f"{what} is not a list of objects")
    return items


def _history(value: Any) -> list[Message]:
    if is_blank(value):
        return []
    if is_messages(value):
        return _messages(value)
    pairs = parse_json(value, "`history`")
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRow("`history` is not a list of [question, answer] pairs", "correct or rename the column")
    return [
        turn for question, answer in pairs for turn in turns(question, "user") + turns(answer, "assistant")
    ]


def _messages(value: Any) -> list[Message]:
    if is_blank(value):
        raise BadRow("the conversation is empty")
    items = enumerate(_objects(value, "the conversation"), 1)
    return [message for number, item in items for message in _read_message(item, number)]


def _read_message(item: dict[str, Any], number: int) -> list[Message]:
    """Normalizes one message. Tool results among its parts become messages of their own, before it."""
    fields = {key.lower(): value for key, value in item.items()}
    role = str(fields.get("role") or fields.get("from") or "").strip().lower()
    if role not in _ROLES:
        problem = f"has the role `{role[:40]}`" if role else "has no `role`"
        raise BadRow(f"message {number} {problem}", "use system, user, assistant or tool")
    value = next((fields[key] for key in _CONTENT_KEYS if fields.get(key) is not None), None)
    calls = fields.get("tool_calls") or fields.get("function_call")
    if role == "function_call":
        value, calls = _reasoning_and_call(value)
    if not calls and not fields.keys() & {*_CONTENT_KEYS, *_REASONING_KEYS}:
        raise BadRow(f"message {number} has no `content`")
    for key in _AUDIO_AND_VIDEO_KEYS:
        if fields.get(key):
            raise audio_or_video_error(f"message {number} has `{key}`")

    role = _ROLES[role]
    content = read_content(value, role, f"message {number}")
    message: Message = {"role": role, "content": content.text}
    message |= {key: fields[key] for key in _COPIED_KEYS if fields.get(key) is not None}
    beside = [image for key in _IMAGE_KEYS for image in images_in(fields.get(key))]  # as Ollama sends them
    if content.images and beside:
        raise BadRow(f"message {number} has images both in its content and beside it", "keep one of the two")
    if content.images:
        message["images"] = content.images
    elif beside:
        [message] = place_images([message], beside)
    if calls:
        content.calls += map(tool_call, _objects(calls, f"message {number}'s tool call"))
    if content.calls and role != "assistant":
        raise BadRow(f"message {number} has tool calls, and is not the assistant's")
    if content.calls:  # some templates ask only whether the key is there
        message["tool_calls"] = content.calls
    if role == "assistant":
        if reasoning := _reasoning(fields, number) or content.reasoning:
            message["reasoning_content"] = reasoning
        if _is_masked(fields, number):
            message["weight"] = 0
    if content.results and not content.text.strip():
        return content.results
    return [*content.results, message]


def _reasoning_and_call(value: Any) -> tuple[str | None, Any]:
    """Splits LLaMA-Factory's `function_call` turn into its `<think>` block, if any, and the call."""
    if isinstance(value, str) and value.lstrip().startswith("<think>") and "</think>" in value:
        thought, closing, call = value.partition("</think>")
        return thought + closing, call.strip()
    return None, value


def _reasoning(fields: dict[str, Any], number: int) -> str:
    for key in _REASONING_KEYS:
        if fields.get(key):
            if not isinstance(fields[key], str):
                raise BadRow(f"message {number}'s `{key}` is not text", "store the reasoning as a string")
            if fields[key].strip():
                return str(fields[key])
    return ""


def _is_masked(fields: dict[str, Any], number: int) -> bool:
    """Returns whether a field that other trainers use says not to train this turn."""
    masked = fields.get("masked") is True or fields.get("label") is False
    for key in _MASK_KEYS:
        if is_blank(fields.get(key)):
            continue
        value = str(fields[key]).strip().lower()
        if value not in ("0", "0.0", "false", "1", "1.0", "true"):
            problem = f"message {number} has `{key}: {value[:40]}`, and a turn is either trained or not"
            raise BadRow(problem, "use 1 or true to train it, and 0 or false not to")
        masked = masked or value in ("0", "0.0", "false")
    return masked
