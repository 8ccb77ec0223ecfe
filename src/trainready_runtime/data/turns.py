"""Renders one assistant turn: the text that prompts it at inference, and what the model must then write."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainready_runtime.data.messages import Message, joined_answers
from trainready_runtime.data.reasoning import with_reasoning_apart, without_reasoning
from trainready_runtime.data.records import BadRow
from trainready_runtime.data.templates import TEMPLATE_HINT, Template
from trainready_runtime.data.traits import PROBE_QUESTION, TemplateTraits

_TAG_OR_CHARACTER = re.compile(r"<[^<>\s]*>|.", re.DOTALL)
_OTHER_TEMPLATE = "or give a template that can with `--chat-template`"


class Turn(NamedTuple):
    prompt: str
    answer: str  # up to and including the stop token
    rest: str  # what the template writes after that token


@dataclass(frozen=True)
class TurnRenderer:
    """Renders the turns of one conversation."""

    template: Template
    traits: TemplateTraits
    tools: list[Any] | None

    def prompt(self, messages: list[Message]) -> str:
        if not self.traits.repeats_assistant:
            messages = joined_answers(messages)
        return self.template.render(messages, self.tools, prompt=True)

    def can_prompt(self, messages: list[Message]) -> bool:
        """Returns False for a greeting, if the template requires a user message first."""
        if any(message["role"] == "user" for message in messages):
            return True
        try:
            self._require_inputs(messages, self.prompt(messages))
        except BadRow:
            return False
        return True

    def last_turn(self, messages: list[Message]) -> Turn:
        """Renders the last message, which is the assistant's, after its real generation prompt."""
        if not self.traits.repeats_assistant:
            if messages[-2]["role"] == "assistant":
                return self._continued_turn(messages)
            messages = joined_answers(messages)
        message = messages[-1]
        prompt = self.template.render(messages[:-1], self.tools, prompt=True)
        self._require_inputs(messages[:-1], prompt)
        rendered = self._rendered_in_context(messages, prompt) or self._rendered_alone(message, prompt)

        stop = self.traits.call_stop if "tool_calls" in message else self.traits.answer_stop
        if stop.to_append or stop.token not in rendered:
            return Turn(prompt, rendered + (stop.to_append or stop.token), "")
        end = rendered.rindex(stop.token) + len(stop.token)
        return Turn(prompt, rendered[:end], rendered[end:])

    def require_calls(self, message: Message) -> None:
        """Rejects a turn if the template would drop one of its calls, or the text beside them."""
        count = len(message.get("tool_calls", []))
        if count > 1 and not self.traits.writes_parallel_calls:
            problem = f"a turn makes {count} tool calls, and the chat template can write only one call a turn"
            raise BadRow(problem, f"give each call a turn of its own, {_OTHER_TEMPLATE}")
        if count and self.traits.text_beside_calls == "dropped":
            text = with_reasoning_apart(message, opened=self.traits.opens_reasoning)["content"]
            if text.strip():
                problem = "a turn has text beside a tool call, which the chat template cannot write"
                raise BadRow(problem, f"remove the text, {_OTHER_TEMPLATE}")

    def _rendered_in_context(self, messages: list[Message], prompt: str) -> str | None:
        """Returns the last turn's text if the template writes all of it right after its prompt."""
        message, tags = messages[-1], self.traits.tags
        if "reasoning_content" in message and not self.traits.writes_reasoning(message):
            return None
        if self._text_is_missing(message):
            return None
        full_text = self.template.render(messages, self.tools)
        if not full_text.startswith(prompt):
            return None
        rendered = full_text[len(prompt) :]
        reopens = rendered.lstrip().startswith(tags.opening)
        if tags.left_open(prompt) and (reopens or tags.closing not in rendered):
            return None
        return None if _missing_part(message, rendered) else rendered

    def _rendered_alone(self, message: Message, prompt: str) -> str:
        """Renders the turn after a placeholder question, and adapts its reasoning tags to the real prompt."""
        tags = self.traits.tags
        message = with_reasoning_apart(message, opened=self.traits.opens_reasoning)
        reasoning = message.get("reasoning_content", "").strip()
        template_writes_reasoning = self.traits.reads_reasoning and self.traits.writes_reasoning(message)
        body = self._body(message if template_writes_reasoning else without_reasoning(message))
        if body.startswith(tags.opening) and tags.closing not in body:  # it repeats the prompt's open tag
            body = body.removeprefix(tags.opening)
        bare = tags.without_empty_block(body)
        if self._text_is_missing(message):
            bare = body = message["content"].strip() + bare

        if reasoning and template_writes_reasoning:
            rendered = body
            if tags.left_open(prompt):
                rendered = body.lstrip().removeprefix(tags.opening).lstrip()
        elif tags.left_open(prompt):
            if not reasoning and bare != body:
                rendered = body[body.index(tags.closing) :]
            else:
                rendered = f"{reasoning}\n{tags.closing}{tags.gap}{bare.lstrip()}"
        elif reasoning:
            rendered = tags.around(reasoning) + bare
        else:
            rendered = bare if tags.left_closed(prompt) else body

        if part := _missing_part(message, rendered):
            raise BadRow(f"the chat template leaves out {part}", TEMPLATE_HINT)
        return rendered

    def _body(self, message: Message) -> str:
        """Returns the text after the assistant's header, when the message answers a placeholder question."""
        generation_prompt = self.prompt([PROBE_QUESTION]).rpartition(PROBE_QUESTION["content"])[2]
        header = self.traits.tags.without_ending(generation_prompt)
        exchange = self.template.render([PROBE_QUESTION, message], self.tools)
        _, _, turn = exchange.partition(PROBE_QUESTION["content"])
        return turn[len(common_prefix(header, turn)) :]

    def _text_is_missing(self, message: Message) -> bool:
        """Returns whether the template drops the text beside tool calls in a last turn."""
        has_both = "tool_calls" in message and message["content"].strip()
        return bool(has_both) and self.traits.text_beside_calls != "in the turn"

    def _continued_turn(self, messages: list[Message]) -> Turn:
        """Renders a turn that follows a masked one, where roles must alternate.

        The two become one turn, of which only the end is trained.
        """
        *before, joined = joined_answers(messages)
        masked = joined_answers(messages[:-1])[-1]
        turn = self.last_turn([*before, joined])
        masked_text = masked["content"].strip()
        start = turn.answer.find(masked_text)
        if start < 0 or "tool_calls" in masked or "reasoning_content" in messages[-1]:
            problem = "the chat template cannot keep a masked assistant turn apart from the next one"
            raise BadRow(problem, f"put a user turn between them, {_OTHER_TEMPLATE}")
        answer = turn.answer[start + len(masked_text) :].lstrip()
        return Turn(turn.prompt + turn.answer.removesuffix(answer), answer, turn.rest)

    def _require_inputs(self, messages: list[Message], prompt: str) -> None:
        """Rejects a prompt that lacks one of the messages since the last answer."""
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


def common_prefix(one: str, other: str) -> str:
    """Returns the common prefix of two texts, never ending inside a tag."""
    length = 0
    for left, right in zip(_TAG_OR_CHARACTER.finditer(one), _TAG_OR_CHARACTER.finditer(other), strict=False):
        if left[0] != right[0]:
            break
        length = left.end()
    return one[:length]


def _missing_part(message: Message, rendered: str) -> str | None:
    """Names a part of an assistant's message that is not in its rendered text."""
    if not _contains(rendered, message["content"]):
        return "part of an answer"
    if not _contains(rendered, message.get("reasoning_content", "")):
        return "an answer's reasoning"
    if not all(_contains(rendered, call["function"]["name"]) for call in message.get("tool_calls", [])):
        return "a tool call"
    return None


def _contains(rendered: str, text: str) -> bool:
    """Returns whether `rendered` has the text, or all its words in order.

    A template may change spacing and tags.
    """
    if text.strip() in rendered:
        return True
    position = 0
    words = re.findall(r"\w+", re.sub("</?think>", " ", text))
    for word in words:
        position = rendered.find(word, position)
        if position < 0:
            return False
        position += len(word)
    return bool(words)
