"""Parses tool calls and results that a row holds as text: in Hermes' tags, or as a JSON list of calls."""

from __future__ import annotations

import re
from typing import Any

from trainready_runtime.data.content import tool_call
from trainready_runtime.data.json_rows import parse_json
from trainready_runtime.data.messages import Chat, Message
from trainready_runtime.data.records import BadRow

_CALL, _RESULT = "tool_call", "tool_response"


def with_tool_text_read(*chats: Chat) -> list[Chat]:
    """Makes calls and results structured, so that the template writes them once, in the model's own form.

    A system turn that itself lists the tools in `<tools>` tags already fixes the format, so its conversation
    stays text. The sides of a preference pair are given together, since they must keep one prompt.
    """
    if not any(chat.uses_tools for chat in chats):
        return list(chats)
    if all(map(_has_own_tool_prompt, chats)):
        return [Chat(_with_results_as_text(chat.messages)) for chat in chats]
    return [_structured(chat) for chat in chats]


def _structured(chat: Chat) -> Chat:
    names = _tool_names(chat)
    messages: list[Message] = []
    for message in chat.messages:
        follows_call = bool(messages) and (messages[-1]["role"] == "tool" or "tool_calls" in messages[-1])
        if message["role"] == "assistant":
            messages.append(message if "tool_calls" in message else _with_calls(message, names))
        elif message["role"] == "tool" or follows_call:
            messages += _results(message)
        else:
            messages.append(message)
    return Chat(messages, chat.tools)


def _tool_names(chat: Chat) -> list[str]:
    functions = [tool["function"] for tool in chat.tools or []]
    return [str(function.get("name")) for function in functions if isinstance(function, dict)]


def _has_own_tool_prompt(chat: Chat) -> bool:
    if not chat.messages or chat.messages[0]["role"] != "system":
        return False
    system = chat.messages[0]["content"]
    is_structured = any("tool_calls" in message for message in chat.messages)
    return not is_structured and "</tools>" in system and all(name in system for name in _tool_names(chat))


def _with_results_as_text(messages: list[Message]) -> list[Message]:
    """Turns tool results into user turns, since many templates reject a result without a call."""
    converted: list[Message] = []
    for index, message in enumerate(messages):
        if message["role"] != "tool":
            converted.append(message)
            continue
        blocks = [f"<{_RESULT}>\n{result['content']}\n</{_RESULT}>" for result in _results(message)]
        if messages[index - 1]["role"] == "tool":
            blocks.insert(0, converted.pop()["content"])
        converted.append({"role": "user", "content": "\n".join(blocks)})
    return converted


def _results(message: Message) -> list[Message]:
    """Splits a turn that has only `<tool_response>` blocks into one message for each."""
    outside, blocks = _split(message["content"], _RESULT)
    if outside or not blocks:
        return [message]
    return [message | {"role": "tool", "content": block} for block in blocks]


def _with_calls(message: Message, names: list[str]) -> Message:
    # A call inside the reasoning is not a real call.
    thought, closing, answer = message["content"].rpartition("</think>")
    text, blocks = _split(answer, _CALL)
    try:
        if blocks:
            calls = [parse_json(block, "a tool call") for block in blocks]
        else:
            text, calls = "", _listed_calls(answer, names)
        if not calls or not all(isinstance(call, dict) for call in calls):
            return message
        return message | {"content": thought + closing + text, "tool_calls": list(map(tool_call, calls))}
    except BadRow:  # the tags hold some model's own notation
        return message


def _listed_calls(answer: str, names: list[str]) -> list[Any]:
    """Parses an answer that is only a JSON list of calls to the row's tools, as in xLAM."""
    if not re.match(r"\s*\[\s*\{", answer):
        return []
    calls = parse_json(answer, "the answer")
    are_calls = all(
        isinstance(call, dict) and call.keys() == {"name", "arguments"} and call["name"] in names
        for call in calls
    )
    return list(calls) if are_calls else []


def _split(text: str, tag: str) -> tuple[str, list[str]]:
    """Returns the text outside the tag's blocks, and each block's text. An unclosed tag gives no blocks."""
    first, *rest = text.split(f"<{tag}>")
    outside, blocks = [first.strip()], []
    for piece in rest:
        block, closed, after = piece.partition(f"</{tag}>")
        if not closed:
            return text, []
        blocks.append(block.strip())
        outside.append(after.strip())
    return "\n\n".join(filter(None, outside)), blocks
