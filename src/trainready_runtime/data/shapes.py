"""Builds the conversation that each method needs from a row: for SFT, DPO or GRPO."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from trainready_runtime.data.columns import Layout
from trainready_runtime.data.content import as_text
from trainready_runtime.data.image_places import as_marked_text
from trainready_runtime.data.messages import Chat, Message, build_chat, is_messages, prompt_messages, turns
from trainready_runtime.data.reasoning import THINK
from trainready_runtime.data.records import BadRow, is_blank
from trainready_runtime.data.tokens import MarkedText


def conversations(
    layout: Layout, cells: dict[str, Any], row: dict[str, Any]
) -> tuple[list[Chat], dict[str, Any]]:
    """Returns a row's conversation, or for a pair both, and the fields that its method needs."""
    if layout.shape == "prompts":
        chat, fields = prompt(cells, row)
        return [chat], fields
    if layout.shape == "pairs":
        return list(pair(cells)), {}
    return [conversation(cells)], {"label": cells["label"]} if layout.needs_label else {}


def lacks_prompt(cells: dict[str, Any]) -> bool:
    return "messages" not in cells and is_blank(cells.get("prompt")) and is_blank(cells["input"])


def conversation(cells: dict[str, Any]) -> Chat:
    """Returns the conversation for SFT."""
    messages = _with_additions(prompt_messages(cells), cells)
    if "completion" in cells:
        completion = turns(cells["completion"], "assistant")
        if "replaced_answer" in cells and completion[0]["role"] == "assistant":
            messages, _ = _without_answer(messages)
        messages = _require_prompt(messages) + completion
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if cells.get("reasoning") and answers:
        messages[answers[-1]] = messages[answers[-1]] | {"reasoning_content": cells["reasoning"]}
    return build_chat(messages, cells)


def pair(cells: dict[str, Any]) -> tuple[Chat, Chat]:
    """Returns DPO's chosen and rejected conversation.

    Each cell may hold an answer or a whole conversation.
    """
    prompt, _ = _without_answer(prompt_messages(cells))
    sides = []
    for side in ("chosen", "rejected"):
        messages = turns(cells[side], "assistant")
        if messages[0]["role"] == "assistant":
            messages = _require_prompt(prompt) + messages
        if messages[-1]["role"] != "assistant":
            raise BadRow(f"`{side}` does not end with the assistant's answer")
        sides.append(build_chat(_with_additions(messages, cells), cells))
    chosen, rejected = sides
    if chosen.messages[:-1] != rejected.messages[:-1]:
        raise BadRow("`chosen` and `rejected` differ before their last answers")
    return chosen, rejected


def prompt(cells: dict[str, Any], row: dict[str, Any]) -> tuple[Chat, dict[str, Any]]:
    """Returns GRPO's prompt, and the columns that the reward functions get."""
    messages, answer = _without_answer(_with_additions(prompt_messages(cells), cells))
    chat = build_chat(_require_prompt(messages), cells)
    if (completion := cells.get("completion")) is not None:
        answer = turns(completion, "assistant")[-1]["content"] if is_messages(completion) else completion
    messages = [as_marked_text(message) for message in messages]
    as_string = "prompt" in cells and not is_messages(cells["prompt"])
    reward_prompt = as_text(row.get("prompt", messages[-1]["content"])) if as_string else messages
    fields = {} if answer is None else {"answer": answer}
    fields |= row | {"prompt": reward_prompt}
    if letter := cells.get("answer_letter"):  # the prompt letters the choices, and `answer` is a position
        fields["answer_letter"] = letter
    return chat, fields


def require_closed_reasoning(chat: Chat) -> None:
    """Rejects reasoning that was cut off, which would be trained as if it were the answer."""
    for message in chat.messages:
        text = message["content"].lstrip()
        is_trained = message["role"] == "assistant" and message.get("weight") != 0
        if is_trained and text.startswith(THINK.opening) and THINK.closing not in text:
            raise BadRow(f"an answer opens `{THINK.opening}` and never closes it", "complete the answer")


def has_inner_end(examples: list[MarkedText], ends: Sequence[str]) -> bool:
    """Returns whether a trained answer continues after a stop token."""
    for example in examples:
        for start, stop in example.spans:
            answer = example.text[start:stop].rstrip()
            while last := next(filter(answer.endswith, ends), None):
                answer = answer.removesuffix(last).rstrip()
            if any(end in answer for end in ends):
                return True
    return False


def _with_additions(messages: list[Message], cells: dict[str, Any]) -> list[Message]:
    """Adds the input and the history that `--columns` names at the conversation's first user turn."""
    text, history = cells.get("added_input"), cells.get("added_history")
    if not (text or history):
        return messages
    first = next((index for index, message in enumerate(messages) if message["role"] == "user"), None)
    if first is None:
        raise BadRow("the conversation has no user turn")
    *earlier, question = _require_prompt(
        prompt_messages({"prompt": messages[first]["content"], "input": text, "history": history})
    )
    return [*messages[:first], *earlier, messages[first] | question, *messages[first + 1 :]]


def _require_prompt(messages: list[Message]) -> list[Message]:
    if not messages:
        raise BadRow("the row has no prompt")
    return messages


def _without_answer(messages: list[Message]) -> tuple[list[Message], Any]:
    """Removes the trailing assistant turns. Returns the other messages, and the last answer's text."""
    answer = None
    while messages and messages[-1]["role"] == "assistant":
        messages, answer = messages[:-1], answer or messages[-1]["content"]
    return messages, answer
