"""Tool calls and results that a row holds as text: in Hermes' tags, or as a JSON list of calls."""

from __future__ import annotations

import re
from typing import Any

from trainready_runtime.data.content import tool_call
from trainready_runtime.data.json_rows import unpacked
from trainready_runtime.data.messages import Chat, Message
from trainready_runtime.data.records import BadRow

_CALL, _RESULT = "tool_call", "tool_response"


def with_tool_text_read(*chats: Chat) -> list[Chat]:
    """Makes calls and results structured, so that the template writes them once, in the model's own form.

    A system turn that itself lists the tools in `<tools>` tags has chosen the form, and its conversation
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
    """Gives the results to the user's turn, since many templates refuse a result that follows no call."""
    written: list[Message] = []
    for index, message in enumerate(messages):
        if message["role"] != "tool":
            written.append(message)
            continue
        blocks = [f"<{_RESULT}>\n{result['content']}\n</{_RESULT}>" for result in _results(message)]
        if messages[index - 1]["role"] == "tool":
            blocks.insert(0, written.pop()["content"])
        written.append({"role": "user", "content": "\n".join(blocks)})
    return written


def _results(message: Message) -> list[Message]:
    """A turn of nothing but `<tool_response>` blocks, as one message for each."""
    outside, blocks = _split(message["content"], _RESULT)
    if outside or not blocks:
        return [message]
    return [message | {"role": "tool", "content": block} for block in blocks]


def _with_calls(message: Message, names: list[str]) -> Message:
    # Reasoning may draft a call, which is then no call.
    thought, closing, answer = message["content"].rpartition("</think>")
    said, blocks = _split(answer, _CALL)
    try:
        if blocks:
            calls = [unpacked(block, "a tool call") for block in blocks]
        else:
            said, calls = "", _listed_calls(answer, names)
        if not calls or not all(isinstance(call, dict) for call in calls):
            return message
        return message | {"content": thought + closing + said, "tool_calls": list(map(tool_call, calls))}
    except BadRow:  # the tags hold some model's own notation
        return message


def _listed_calls(answer: str, names: list[str]) -> list[Any]:
    """An answer that is only a JSON list of calls to the row's tools, as in xLAM."""
    if not re.match(r"\s*\[\s*\{", answer):
        return []
    calls = unpacked(answer, "the answer")
    are_calls = all(
        isinstance(call, dict) and call.keys() == {"name", "arguments"} and call["name"] in names
        for call in calls
    )
    return list(calls) if are_calls else []


def _split(text: str, tag: str) -> tuple[str, list[str]]:
    """The text outside the tag's blocks, and the text of each block. No blocks if one is left open."""
    first, *rest = text.split(f"<{tag}>")
    outside, blocks = [first.strip()], []
    for piece in rest:
        block, closed, after = piece.partition(f"</{tag}>")
        if not closed:
            return text, []
        blocks.append(block.strip())
        outside.append(after.strip())
    return "\n\n".join(filter(None, outside)), blocks
