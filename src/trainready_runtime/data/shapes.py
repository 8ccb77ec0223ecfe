"""What each method makes of a row."""

from __future__ import annotations

from typing import Any

from trainready_runtime.data.messages import Chat, Message, as_text, chat_of, is_messages, opening, turns
from trainready_runtime.data.records import BadRow


def conversation(cells: dict[str, Any]) -> Chat:
    messages = _with_additions(opening(cells), cells)
    if "completion" in cells:
        messages = _asked(messages) + turns(cells["completion"], "assistant")
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if cells.get("reasoning") and answers:
        messages[answers[-1]] = messages[answers[-1]] | {"reasoning_content": cells["reasoning"]}
    return chat_of(messages, cells)


def pair(cells: dict[str, Any]) -> tuple[Chat, Chat]:
    """The chosen and the rejected. Either may be the answer alone, or the whole conversation."""
    prompt, _ = _without_answer(opening(cells))
    sides = []
    for side in ("chosen", "rejected"):
        messages = turns(cells[side], "assistant")
        if messages[0]["role"] == "assistant":
            messages = _asked(prompt) + messages
        if messages[-1]["role"] != "assistant":
            raise BadRow(f"`{side}` does not end with the assistant's answer")
        sides.append(chat_of(_with_additions(messages, cells), cells))
    chosen, rejected = sides
    if chosen.messages[:-1] != rejected.messages[:-1]:
        raise BadRow("`chosen` and `rejected` differ before their last answers")
    return chosen, rejected


def prompt(cells: dict[str, Any], row: dict[str, Any]) -> tuple[Chat, dict[str, Any]]:
    """What the model is asked, and what the reward functions are given."""
    messages, answer = _without_answer(_with_additions(opening(cells), cells))
    chat = chat_of(_asked(messages), cells)
    if (completion := cells.get("completion")) is not None:
        answer = turns(completion, "assistant")[-1]["content"] if is_messages(completion) else completion
    as_string = "prompt" in cells and not is_messages(cells["prompt"])
    given = as_text(row.get("prompt", messages[-1]["content"])) if as_string else messages
    return chat, ({} if answer is None else {"answer": answer}) | row | {"prompt": given}


def _with_additions(messages: list[Message], cells: dict[str, Any]) -> list[Message]:
    """Puts the input and the history that `--columns` adds to a conversation at its first user turn."""
    text, history = cells.get("added_input"), cells.get("added_history")
    if not (text or history):
        return messages
    first = next((index for index, message in enumerate(messages) if message["role"] == "user"), None)
    if first is None:
        raise BadRow("the conversation has no user turn")
    *earlier, asked = _asked(
        opening({"prompt": messages[first]["content"], "input": text, "history": history})
    )
    return [*messages[:first], *earlier, messages[first] | asked, *messages[first + 1 :]]


def _asked(messages: list[Message]) -> list[Message]:
    if not messages:
        raise BadRow("the row has no prompt")
    return messages


def _without_answer(messages: list[Message]) -> tuple[list[Message], Any]:
    answer = None
    while messages and messages[-1]["role"] == "assistant":
        messages, answer = messages[:-1], answer or messages[-1]["content"]
    return messages, answer
