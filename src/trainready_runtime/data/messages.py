"""A row's values as a conversation, in the one form that chat templates take."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from trainready_runtime.data.content import (
    MEDIA_HINT,
    as_text,
    is_parts,
    read_content,
    tool_call,
    tool_definition,
)
from trainready_runtime.data.json_rows import unpacked
from trainready_runtime.data.records import BadRow, is_blank

__all__ = [
    "Chat",
    "Message",
    "as_text",
    "chat_of",
    "is_messages",
    "joined_answers",
    "opening",
    "turns",
    "unread_fields",
]

Message = dict[str, Any]

_ROLES = {
    "system": "system", "developer": "system", "user": "user", "human": "user",
    "assistant": "assistant", "gpt": "assistant", "model": "assistant", "bot": "assistant",
    "chatgpt": "assistant", "bing": "assistant", "bard": "assistant", "chatbot": "assistant",
    "function_call": "assistant",
    "tool": "tool", "function": "tool", "observation": "tool", "function_response": "tool", "ipython": "tool",
}  # fmt: skip
_KEPT = ("name", "tool_call_id")
_CONTENT = ("content", "value", "text", "parts", "refusal")
_REASONING = ("reasoning_content", "reasoning", "thinking", "thought")
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_MASKS = ("weight", "loss_weight", "loss", "loss_mask", "train", "training", "trainable")
_READ = {"role", "from", "tool_calls", "function_call", *_KEPT, *_CONTENT, *_REASONING, *_MASKS}
_MESSAGES_AS_JSON = re.compile(r'\s*\[\s*\{\s*"(role|from|content|value)"\s*:')


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Any] | None = None

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any(m["role"] == "tool" or "tool_calls" in m for m in self.messages)


def is_messages(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_MESSAGES_AS_JSON.match(value))
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and any(
        str(first.get(role)).lower() in _ROLES and first.keys() & {*_CONTENT, "tool_calls", "function_call"}
        for role in ("role", "from")
    )


def turns(value: Any, role: str) -> list[Message]:
    """The messages that a cell holds, or else its text as one turn of this role."""
    if is_messages(value):
        return _messages(value)
    if is_parts(value):
        return _read_message({"role": role, "content": value}, 1)
    return [{"role": role, "content": as_text(value)}]


def opening(cells: dict[str, Any]) -> list[Message]:
    """All that the row holds, except an answer that has a column of its own."""
    if "messages" in cells:
        messages = _messages(cells["messages"])
    elif is_messages(cells.get("prompt")):
        messages = _messages(cells["prompt"])
    elif is_parts(cells.get("prompt")) and is_blank(cells.get("input")):
        messages = _history(cells["history"]) + turns(cells["prompt"], "user")
    else:
        parts = [as_text(cells.get(role)) for role in ("prompt", "input")]
        content = "\n\n".join(part for part in parts if part.strip())
        messages = [*_history(cells["history"]), {"role": "user", "content": content}] if content else []
    return messages


def chat_of(messages: list[Message], cells: dict[str, Any]) -> Chat:
    """Adds the row's `system` and `tools`, and joins consecutive assistant turns that are masked alike."""
    joined: list[Message] = []
    if not is_blank(cells["system"]) and not (messages and messages[0]["role"] == "system"):
        joined.append({"role": "system", "content": as_text(cells["system"])})
    for message in messages:
        if joined and _are_answers(joined[-1], message) and joined[-1].get("weight") == message.get("weight"):
            joined[-1] = _one_answer(joined[-1], message)
        elif message["role"] != "system" or message["content"].strip():
            joined.append(message)
    tools = [] if is_blank(cells["tools"]) else _objects(cells["tools"], "`tools`")
    return Chat(joined, list(map(tool_definition, tools)) or None)


def unread_fields(value: Any) -> list[str]:
    """The names of the fields that hold something in these messages, and that nothing reads."""
    names = []
    for item in _objects(value, "the conversation"):
        for key, field in item.items():
            is_read = key.lower() in _READ or (key.lower() in ("label", "masked") and isinstance(field, bool))
            if not is_read and not is_blank(field) and field not in ([], {}):
                names.append(key)
    return names


def joined_answers(messages: list[Message]) -> list[Message]:
    """Joins all consecutive assistant turns, for a template in which the roles must alternate."""
    joined: list[Message] = []
    for message in messages:
        if joined and _are_answers(joined[-1], message):
            joined[-1] = _one_answer(joined[-1], message)
        else:
            joined.append(message)
    return joined


def _are_answers(first: Message, second: Message) -> bool:
    return bool(first["role"] == second["role"] == "assistant")


def _one_answer(first: Message, second: Message) -> Message:
    message = first | second
    for key in message.keys() & {"content", "reasoning_content"}:
        message[key] = "\n\n".join(filter(None, [first.get(key), second.get(key)]))
    if "tool_calls" in message:
        message["tool_calls"] = first.get("tool_calls", []) + second.get("tool_calls", [])
    return message


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    value = unpacked(value, what)
    items = [unpacked(item, what) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in items):
        raise BadRow(f"{what} is no list of objects")
    return items


def _history(value: Any) -> list[Message]:
    if is_blank(value) or is_messages(value):
        return [] if is_blank(value) else _messages(value)
    pairs = unpacked(value, "`history`")
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRow("`history` is no list of [question, answer] pairs", "correct or rename the column")
    return [turn for asked, answer in pairs for turn in turns(asked, "user") + turns(answer, "assistant")]


def _messages(value: Any) -> list[Message]:
    if is_blank(value):
        raise BadRow("the conversation is empty")
    items = enumerate(_objects(value, "the conversation"), 1)
    return [message for number, item in items for message in _read_message(item, number)]


def _read_message(item: dict[str, Any], number: int) -> list[Message]:
    """The message, after any tool results that it holds as parts."""
    given = {key.lower(): value for key, value in item.items()}
    role = str(given.get("role") or given.get("from") or "").strip().lower()
    if role not in _ROLES:
        problem = f"has the role `{role[:40]}`" if role else "has no `role`"
        raise BadRow(f"message {number} {problem}", "use system, user, assistant or tool")
    value = next((given[key] for key in _CONTENT if given.get(key) is not None), None)
    calls = given.get("tool_calls") or given.get("function_call")
    if role == "function_call":
        value, calls = _reasoning_and_call(value)
    if not calls and not given.keys() & {*_CONTENT, *_REASONING}:
        raise BadRow(f"message {number} has no `content`")
    for key in _MEDIA:
        if given.get(key):
            raise BadRow(f"message {number} has `{key}`, and only text is trained", MEDIA_HINT)

    role = _ROLES[role]
    content = read_content(value, role, f"message {number}")
    message: Message = {"role": role, "content": content.text}
    message |= {key: given[key] for key in _KEPT if given.get(key) is not None}
    if calls:
        content.calls += map(tool_call, _objects(calls, f"message {number}'s tool call"))
    if content.calls and role != "assistant":
        raise BadRow(f"message {number} has tool calls, and is not the assistant's")
    if content.calls:  # some templates ask only whether the key is there
        message["tool_calls"] = content.calls
    if role == "assistant":
        if reasoning := _reasoning(given, number) or content.reasoning:
            message["reasoning_content"] = reasoning
        if _is_masked(given, number):
            message["weight"] = 0
    if content.results and not content.text.strip():
        return content.results
    return [*content.results, message]


def _reasoning_and_call(value: Any) -> tuple[str | None, Any]:
    """LLaMA-Factory's `function_call` turn may open with reasoning."""
    if isinstance(value, str) and value.lstrip().startswith("<think>") and "</think>" in value:
        thought, closing, call = value.partition("</think>")
        return thought + closing, call.strip()
    return None, value


def _reasoning(given: dict[str, Any], number: int) -> str:
    for key in _REASONING:
        if given.get(key):
            if not isinstance(given[key], str):
                raise BadRow(f"message {number}'s `{key}` is not text", "store the reasoning as a string")
            if given[key].strip():
                return str(given[key])
    return ""


def _is_masked(given: dict[str, Any], number: int) -> bool:
    """Whether any of the fields that other trainers use says not to train this turn."""
    masked = given.get("masked") is True or given.get("label") is False
    for key in _MASKS:
        if is_blank(given.get(key)):
            continue
        value = str(given[key]).strip().lower()
        if value not in ("0", "0.0", "false", "1", "1.0", "true"):
            problem = f"message {number} has `{key}: {value[:40]}`, and a turn is either trained or not"
            raise BadRow(problem, "use 1 or true to train it, and 0 or false not to")
        masked = masked or value in ("0", "0.0", "false")
    return masked
