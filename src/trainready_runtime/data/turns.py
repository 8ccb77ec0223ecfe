"""Rendering one assistant turn: the text that prompts it at inference, and what the model must then write."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainready_runtime.data.messages import Message, joined_answers
from trainready_runtime.data.reasoning import with_reasoning_apart, without_reasoning
from trainready_runtime.data.records import BadRow
from trainready_runtime.data.templates import TEMPLATE_HINT, Template
from trainready_runtime.data.traits import ASK, Traits

_TAG_OR_CHARACTER = re.compile(r"<[^<>\s]*>|.", re.DOTALL)
_OTHER_TEMPLATE = "or give a template that can with `--chat-template`"


class Turn(NamedTuple):
    prompt: str
    answer: str  # up to and with the token at which the model stops
    rest: str  # what the template writes after that token


@dataclass(frozen=True)
class TurnRenderer:
    """Renders the turns of one conversation."""

    template: Template
    traits: Traits
    tools: list[Any] | None

    def prompt(self, messages: list[Message]) -> str:
        if not self.traits.repeats_assistant:
            messages = joined_answers(messages)
        return self.template.render(messages, self.tools, prompt=True)

    def can_prompt(self, messages: list[Message]) -> bool:
        """False before a greeting, if the template insists on a message from the user."""
        if any(message["role"] == "user" for message in messages):
            return True
        try:
            self._require_inputs(messages, self.prompt(messages))
        except BadRow:
            return False
        return True

    def last_turn(self, messages: list[Message]) -> Turn:
        if not self.traits.repeats_assistant:
            if messages[-2]["role"] == "assistant":
                return self._continued_turn(messages)
            messages = joined_answers(messages)
        message = messages[-1]
        prompt = self.template.render(messages[:-1], self.tools, prompt=True)
        self._require_inputs(messages[:-1], prompt)
        written = self._as_written(messages, prompt) or self._on_its_own(message, prompt)

        stop = self.traits.call_stop if "tool_calls" in message else self.traits.answer_stop
        if stop.to_append or stop.token not in written:
            return Turn(prompt, written + (stop.to_append or stop.token), "")
        end = written.rindex(stop.token) + len(stop.token)
        return Turn(prompt, written[:end], written[end:])

    def require_calls(self, message: Message) -> None:
        """Refuses a turn of which the template would drop a call, or the text beside one."""
        count = len(message.get("tool_calls", []))
        if count > 1 and not self.traits.writes_parallel_calls:
            problem = f"a turn makes {count} tool calls, and the chat template can write only one call a turn"
            raise BadRow(problem, f"give each call a turn of its own, {_OTHER_TEMPLATE}")
        if count and self.traits.text_beside_calls == "dropped":
            text = with_reasoning_apart(message, opened=self.traits.opens_reasoning)["content"]
            if text.strip():
                problem = "a turn has text beside a tool call, which the chat template cannot write"
                raise BadRow(problem, f"remove the text, {_OTHER_TEMPLATE}")

    def _as_written(self, messages: list[Message], prompt: str) -> str | None:
        """The last turn, if the template writes all of it straight after its prompt."""
        message, tags = messages[-1], self.traits.tags
        if "reasoning_content" in message and not self.traits.writes_reasoning(message):
            return None
        if self._text_is_missing(message):
            return None
        whole = self.template.render(messages, self.tools)
        if not whole.startswith(prompt):
            return None
        written = whole[len(prompt) :]
        reopens = written.lstrip().startswith(tags.opening)
        if tags.left_open(prompt) and (reopens or tags.closing not in written):
            return None
        return None if _left_out(message, written) else written

    def _on_its_own(self, message: Message, prompt: str) -> str:
        """The turn as the template writes it after a stand-in question, fitted to the real prompt."""
        tags = self.traits.tags
        message = with_reasoning_apart(message, opened=self.traits.opens_reasoning)
        reasoning = message.get("reasoning_content", "").strip()
        by_template = self.traits.reads_reasoning and self.traits.writes_reasoning(message)
        body = self._body(message if by_template else without_reasoning(message))
        if body.startswith(tags.opening) and tags.closing not in body:  # it repeats the prompt's open tag
            body = body.removeprefix(tags.opening)
        bare = tags.without_empty_block(body)
        if self._text_is_missing(message):
            bare = body = message["content"].strip() + bare

        if reasoning and by_template:
            written = body
            if tags.left_open(prompt):
                written = body.lstrip().removeprefix(tags.opening).lstrip()
        elif tags.left_open(prompt):
            if not reasoning and bare != body:
                written = body[body.index(tags.closing) :]
            else:
                written = f"{reasoning}\n{tags.closing}{tags.gap}{bare.lstrip()}"
        elif reasoning:
            written = tags.around(reasoning) + bare
        else:
            written = bare if tags.left_closed(prompt) else body

        if part := _left_out(message, written):
            raise BadRow(f"the chat template leaves out {part}", TEMPLATE_HINT)
        return written

    def _body(self, message: Message) -> str:
        """What follows the assistant's header, when the message answers a stand-in question."""
        cue = self.prompt([ASK]).rpartition(ASK["content"])[2]
        header = self.traits.tags.without_ending(cue)
        turn = self.template.render([ASK, message], self.tools).partition(ASK["content"])[2]
        return turn[len(shared_start(header, turn)) :]

    def _text_is_missing(self, message: Message) -> bool:
        """Whether the template leaves out the text beside the calls, when theirs is the last turn."""
        has_both = "tool_calls" in message and message["content"].strip()
        return bool(has_both) and self.traits.text_beside_calls != "in the turn"

    def _continued_turn(self, messages: list[Message]) -> Turn:
        """A turn after a masked one, where roles must alternate: one turn, of which the end is trained."""
        *before, joined = joined_answers(messages)
        masked = joined_answers(messages[:-1])[-1]
        turn = self.last_turn([*before, joined])
        said = masked["content"].strip()
        start = turn.answer.find(said)
        if start < 0 or "tool_calls" in masked or "reasoning_content" in messages[-1]:
            problem = "the chat template cannot keep a masked assistant turn apart from the next one"
            raise BadRow(problem, f"put a user turn between them, {_OTHER_TEMPLATE}")
        answer = turn.answer[start + len(said) :].lstrip()
        return Turn(turn.prompt + turn.answer.removesuffix(answer), answer, turn.rest)

    def _require_inputs(self, messages: list[Message], prompt: str) -> None:
        """Refuses a prompt that lacks one of the messages since the last answer."""
        for index in reversed(range(len(messages))):
            message = messages[index]
            if message["role"] == "assistant":
                return
            if message["content"].strip() in prompt:
                continue
            # The template may have escaped or edited the text.
            probed = [*messages[:index], message | {"content": "probe_input"}, *messages[index + 1 :]]
            if "probe_input" not in self.prompt(probed):
                raise BadRow(f"the chat template leaves out a `{message['role']}` turn", TEMPLATE_HINT)


def shared_start(one: str, other: str) -> str:
    """The start that both texts have, which never ends inside a tag."""
    length = 0
    for ours, theirs in zip(_TAG_OR_CHARACTER.finditer(one), _TAG_OR_CHARACTER.finditer(other), strict=False):
        if ours[0] != theirs[0]:
            break
        length = ours.end()
    return one[:length]


def _left_out(message: Message, written: str) -> str | None:
    """Names a part of an assistant's message that is not in its rendered text."""
    if not _holds(written, message["content"]):
        return "part of an answer"
    if not _holds(written, message.get("reasoning_content", "")):
        return "an answer's reasoning"
    if not all(_holds(written, call["function"]["name"]) for call in message.get("tool_calls", [])):
        return "a tool call"
    return None


def _holds(written: str, text: str) -> bool:
    """Whether the text is there, or all its words in order: a template may change spacing and tags."""
    if text.strip() in written:
        return True
    position = 0
    words = re.findall(r"\w+", re.sub("</?think>", " ", text))
    for word in words:
        position = written.find(word, position)
        if position < 0:
            return False
        position += len(word)
    return bool(words)
