"""Separates a model's reasoning from its answer."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from trainready_runtime.data.messages import Message


class Tags(NamedTuple):
    """The markers before and after the reasoning."""

    opening: str
    closing: str
    gap: str = ""  # between the closing tag and the answer

    def around(self, reasoning: str) -> str:
        return f"{self.opening}\n{reasoning}\n{self.closing}{self.gap}"

    def left_open(self, prompt: str) -> bool:
        """Returns whether the prompt ends with the opening tag."""
        return prompt.rstrip().endswith(self.opening)

    def left_closed(self, prompt: str) -> bool:
        """Returns whether the prompt ends with the closing tag, which tells the model to answer at once."""
        return prompt.rstrip().endswith(self.closing)

    def without_ending(self, prompt: str) -> str:
        """Returns the prompt without any tags at its end."""
        for tag in (self.closing, self.opening):
            if prompt.rstrip().endswith(tag):
                prompt = prompt.rstrip().removesuffix(tag)
        return prompt

    def without_empty_block(self, answer: str) -> str:
        empty = rf"\A\s*(?:{re.escape(self.opening)}\s*)?{re.escape(self.closing)}\s*"
        return re.sub(empty, "", answer)


THINK = Tags("<think>", "</think>", "\n\n")
THOUGHT_CHANNEL = Tags("<|channel>thought", "<channel|>")  # Gemma 4


class Reply(NamedTuple):
    reasoning: str
    answer: str


def split_reply(text: str, known: Sequence[Tags] = (THINK,)) -> Reply:
    """Splits generated text. Reasoning that is never closed leaves no answer."""
    for tags in known:
        before, closed, answer = text.partition(tags.closing)
        if before.lstrip().startswith(tags.opening):
            return Reply(before.lstrip().removeprefix(tags.opening).strip(), answer.strip())
        if closed and tags.opening not in before:
            return Reply("", answer.strip())
    return Reply("", text)


def with_reasoning_apart(message: Message, *, opened: bool) -> Message:
    """Moves inline `<think>` reasoning to `reasoning_content`.

    A model whose prompt has `opened` the reasoning writes only the closing tag, and so does its data.
    """
    tags = THOUGHT_CHANNEL if message["content"].lstrip().startswith(THOUGHT_CHANNEL.opening) else THINK
    before, closed, answer = message["content"].partition(tags.closing)
    before = before.lstrip()
    if message["role"] != "assistant" or not closed:
        return message
    if not before.startswith(tags.opening) and (not opened or tags.opening in before):
        return message
    thoughts = [message.get("reasoning_content", "").strip(), before.removeprefix(tags.opening).strip()]
    reasoning = "\n\n".join(dict.fromkeys(filter(None, thoughts)))
    message = without_reasoning(message) | {"content": answer.lstrip()}
    return message | {"reasoning_content": reasoning} if reasoning else message


def without_reasoning(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "reasoning_content"}
