"""Finds what a chat template supports and where its turns end, by rendering small probe conversations."""

from __future__ import annotations

import re
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from trainready_runtime.core.errors import Failure
from trainready_runtime.data.messages import Chat, Message
from trainready_runtime.data.reasoning import THINK, THOUGHT_CHANNEL, Tags
from trainready_runtime.data.records import BadRow, input_error
from trainready_runtime.data.template_compat import Fallback, with_short_ids
from trainready_runtime.data.templates import TEMPLATE_HINT, Template
from trainready_runtime.data.tokens import Tokenizer, added_tokens

PROBE_QUESTION: Message = {"role": "user", "content": "probe_ask"}
_ANSWER: Message = {"role": "assistant", "content": "probe_answer"}
_SYSTEM: Message = {"role": "system", "content": "probe_system"}
_REASONING = {"reasoning_content": "probe_reasoning"}
_PARAMETERS = {
    "type": "object",
    "properties": {"x": {"type": "string", "description": "x"}},
    "required": ["x"],
}
_TOOLS = [
    {"type": "function", "function": {"name": "probe_tool", "description": "x", "parameters": _PARAMETERS}}
]
_CALL = {"id": "probecall", "type": "function", "function": {"name": "f", "arguments": {"x": "probe_value"}}}
_CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT: Message = {"role": "tool", "name": "f", "tool_call_id": "probecall", "content": "probe_result"}


class ThinkingOption(NamedTuple):
    name: str
    off: Any
    on: Any


_THINKING_OPTIONS = (
    ThinkingOption("enable_thinking", False, True),
    ThinkingOption("thinking", False, True),
    ThinkingOption("thinking_mode", "chat", "thinking"),
    ThinkingOption("reasoning_effort", "none", "high"),
)


class Stop(NamedTuple):
    """The token at which the model must stop."""

    token: str
    to_append: str = ""  # where the template does not write the token after a last turn


class TemplateTraits:
    """The probed properties of one chat template."""

    def __init__(self, template: Template, tokenizer: Tokenizer) -> None:
        self._eos: str = tokenizer.eos_token or ""
        self.added_token = added_tokens(tokenizer)
        self.template = template
        exchanges = [PROBE_QUESTION, _ANSWER, PROBE_QUESTION, _ANSWER]
        if "probe_answer" not in self._probe(exchanges):
            with_parts = template.with_fallbacks(["content as parts"])
            if "probe_answer" in self._probe(exchanges, template=with_parts):
                self.template = with_parts
        try:
            self.generation_prompt = self.template.render([PROBE_QUESTION], prompt=True)
            answered = self.template.render(exchanges)
        except BadRow as bad:
            raise input_error(bad.problem.replace("the row", "a plain conversation"), TEMPLATE_HINT) from bad
        if "probe_ask" not in self.generation_prompt or answered.count("probe_answer") != 2:
            raise input_error("the chat template leaves out the messages' content", TEMPLATE_HINT)
        # The text that the template writes around the messages.
        first, midway, self._after_last_answer = answered.split("probe_answer")
        self.before_question = midway.partition("probe_ask")[0]
        self.before_answer = first.rpartition("probe_ask")[2]
        self.after_question = self.generation_prompt.rpartition("probe_ask")[2]

    def fallbacks_for(self, chat: Chat) -> set[Fallback]:
        """Returns the fallbacks that the template needs for this conversation."""
        roles = [message["role"] for message in chat.messages]
        needed: set[Fallback] = set()
        if chat.uses_tools:  # even without a call: a served model will make some
            needed |= self._call_fallbacks
            if not self._lists_tools:
                needed.add("tools as text")
        if ("system" in roles or "tools as text" in needed) and not self._has_system:
            needed.add("system as user")
        elif "system" in roles[1:] and not self._has_later_system:
            needed.add("later system as user")
        if ("user", "user") in pairwise(roles) and not self._repeats_user:
            needed.add("joined user turns")
        if any("reasoning_content" in message for message in chat.messages) and self.takes_think_tags:
            needed.add("think tags")
        return needed

    # Roles

    @cached_property
    def _has_system(self) -> bool:
        return "probe_system" in self._probe([_SYSTEM, PROBE_QUESTION], prompt=True)

    @cached_property
    def _has_later_system(self) -> bool:
        return (
            self._probe([_SYSTEM, PROBE_QUESTION, _ANSWER, _SYSTEM, PROBE_QUESTION], prompt=True).count(
                "probe_system"
            )
            >= 2
        )

    @cached_property
    def _repeats_user(self) -> bool:
        return self._probe([PROBE_QUESTION, PROBE_QUESTION], prompt=True).count("probe_ask") == 2

    @cached_property
    def repeats_assistant(self) -> bool:
        return (
            self._probe([PROBE_QUESTION, _ANSWER, _ANSWER, PROBE_QUESTION], prompt=True).count("probe_answer")
            == 2
        )

    @cached_property
    def openings(self) -> list[str]:
        """The texts with which a conversation may start, up to its first message."""
        with_system = self._probe([_SYSTEM, PROBE_QUESTION], prompt=True) or self.generation_prompt
        return [re.split("probe_ask|probe_system", text)[0] for text in (self.generation_prompt, with_system)]

    # Tools

    @cached_property
    def _lists_tools(self) -> bool:
        return "probe_tool" in self._probe([PROBE_QUESTION], _TOOLS, prompt=True)

    @cached_property
    def _call_fallbacks(self) -> frozenset[Fallback]:
        choices: list[frozenset[Fallback]] = [frozenset(), frozenset(["arguments as text"])]
        for fallbacks in choices:
            template = self.template.with_fallbacks(fallbacks)
            text = self._probe([PROBE_QUESTION, _CALLING, _RESULT], _TOOLS, template=template)
            if "probe_value" in text and "probe_result" in text:
                return fallbacks
            if text:  # it does not fail on the arguments, but leaves calls out
                break
        return frozenset(["calls as text"])

    @property
    def spells_out_tools(self) -> bool:
        """Whether a fallback has to write tools or calls as text."""
        return "calls as text" in self._call_fallbacks or not self._lists_tools

    def _probe_calls(self, messages: list[Message], options: dict[str, Any] | None = None) -> str:
        template = self.template.with_fallbacks(self._call_fallbacks).with_options(options or {})
        return self._probe(messages, _TOOLS, template=template)

    def with_accepted_ids(self, chat: Chat) -> Chat:
        """Replaces the tool calls' IDs if the template would reject the row's own."""
        if not chat.uses_tools:
            return chat
        lacks_ids = any(m["role"] == "tool" and "tool_call_id" not in m for m in chat.messages)
        return with_short_ids(chat) if self._needs_short_ids or (lacks_ids and self._needs_ids) else chat

    @cached_property
    def _needs_ids(self) -> bool:
        """Whether results without IDs fail, or get the wrong function's name, as in Gemma 4's template."""
        result = {"role": "tool", "content": "probe_result"}
        if not self._probe_calls([PROBE_QUESTION, _CALLING, result]):
            return True
        calls = [{"type": "function", "function": {"name": n, "arguments": {}}} for n in ("probe_first", "g")]
        bare = Chat([PROBE_QUESTION, _CALLING | {"tool_calls": calls}, result, result])
        without_ids, with_ids = (self._probe_calls(chat.messages) for chat in (bare, with_short_ids(bare)))
        return without_ids.count("probe_first") < with_ids.count("probe_first")

    @cached_property
    def _needs_short_ids(self) -> bool:
        calling = _CALLING | {"tool_calls": [_CALL | {"id": "call_1"}]}
        return not self._probe_calls([PROBE_QUESTION, calling, _RESULT | {"tool_call_id": "call_1"}])

    @cached_property
    def writes_parallel_calls(self) -> bool:
        calling = _CALLING | {"tool_calls": [_CALL, _CALL | {"id": "othercall"}]}
        return self._probe_calls([PROBE_QUESTION, calling]).count("probe_value") >= 2

    @cached_property
    def text_beside_calls(self) -> Literal["in the turn", "after the results", "dropped"]:
        calling = _CALLING | {"content": "probe_text"}
        if "probe_text" in self._probe_calls([PROBE_QUESTION, calling]):
            return "in the turn"
        if "probe_text" in self._probe_calls([PROBE_QUESTION, calling, _RESULT]):
            return "after the results"
        return "dropped"

    # Reasoning

    @cached_property
    def tags(self) -> Tags:
        """The tags in which we write reasoning where the template does not."""
        return THOUGHT_CHANNEL if THOUGHT_CHANNEL.closing in self.template.sources["default"] else THINK

    @cached_property
    def disabled_thinking(self) -> ThinkingOption | None:
        """The option that would let the model think, if the prompt now tells it not to."""
        for option in _THINKING_OPTIONS:
            source = self.template.sources["default"]
            knows_off = option.off is False or re.search(f"[\"']{option.off}[\"']", source)
            if option.name not in source or not knows_off:
                continue
            off, on = (
                self._probe(
                    [PROBE_QUESTION], prompt=True, template=self.template.with_options({option.name: value})
                )
                for value in (option.off, option.on)
            )
            if off == self.generation_prompt and on and on != off:
                return option
        return None

    @cached_property
    def thinking_on(self) -> dict[str, Any]:
        """The options under which reasoning is rendered."""
        option = self.disabled_thinking
        return {option.name: option.on} if option else {}

    @cached_property
    def opens_reasoning(self) -> bool:
        """Whether the generation prompt ends with the opening tag of the reasoning."""
        template = self.template.with_options(self.thinking_on)
        return self.tags.left_open(self._probe([PROBE_QUESTION], prompt=True, template=template))

    @cached_property
    def _reasoned_answer(self) -> str:
        template = self.template.with_options(self.thinking_on)
        return self._probe([PROBE_QUESTION, _ANSWER | _REASONING], template=template)

    @cached_property
    def _reasoned_call(self) -> str:
        return self._probe_calls([PROBE_QUESTION, _CALLING | _REASONING], self.thinking_on)

    def writes_reasoning(self, message: Message) -> bool:
        """Returns whether the template renders this message's reasoning when it is the last message."""
        probed = self._reasoned_call if "tool_calls" in message else self._reasoned_answer
        return "probe_reasoning" in probed or self.takes_think_tags

    @cached_property
    def reads_reasoning(self) -> bool:
        """Whether the template has a form of its own for reasoning, other than `<think>` in the content."""
        return "probe_reasoning" in self._reasoned_answer or self.tags != THINK

    @cached_property
    def takes_think_tags(self) -> bool:
        """Whether reasoning belongs in the content, and survives there."""
        inline = _ANSWER | {"content": THINK.around("probe_reasoning") + "probe_answer"}
        return not self.reads_reasoning and "probe_reasoning" in self._probe([PROBE_QUESTION, inline])

    @cached_property
    def own_tags(self) -> Tags | None:
        """What the template itself writes around reasoning, such as gpt-oss's channels."""
        turn = self._reasoned_answer.rpartition("probe_ask")[2]
        turn = turn.removeprefix(self.tags.without_ending(self.after_question))
        found = re.match(r"\s*(\S.*?)\s*probe_reasoning\s*(\S.*?)\s*probe_answer", turn, re.DOTALL)
        return Tags(found[1], found[2]) if found else None

    @cached_property
    def answer_opening(self) -> str:
        """What the model writes before an answer without reasoning, such as gpt-oss's final channel."""
        turn = self._probe([PROBE_QUESTION, _ANSWER]).rpartition("probe_ask")[2].partition("probe_answer")[0]
        return turn.removeprefix(self.after_question) if turn.startswith(self.after_question) else ""

    # The ends of turns

    @cached_property
    def answer_stop(self) -> Stop:
        """The token that ends an ordinary answer."""
        last = self.added_token.findall(self._after_last_answer)
        if not last:
            following = self.added_token.match(self.before_question.lstrip())
            if following and not self._after_last_answer.strip():
                # The next role's token ends the turn, as in GLM.
                space = self.before_question.partition(following[0])[0]
                return Stop(following[0], space.removeprefix(self._after_last_answer) + following[0])
            return Stop(self._eos, self._eos)
        # Only what every turn ends with counts: Phi-3 adds an EOS after the whole conversation.
        shared = []
        for token, midway in zip(last, self.added_token.findall(self.before_question), strict=False):
            if token != midway:
                break
            shared.append(token)
        always_prompts = self._probe([PROBE_QUESTION]) == self.generation_prompt
        if self._eos in shared:
            return Stop(self._eos)
        return Stop(shared[-1] if shared and not always_prompts else last[0])

    @cached_property
    def call_stop(self) -> Stop:
        """The token that ends a turn with tool calls."""
        default = self.answer_stop
        if self._call_fallbacks == {"calls as text"}:
            return default
        ending = self._probe_calls([PROBE_QUESTION, _CALLING]).rpartition("probe_value")[2]
        if default.token in ending:
            return Stop(default.token)
        if default.to_append:
            answered = self._probe_calls([PROBE_QUESTION, _CALLING, _RESULT]).rpartition("probe_value")[2]
            following = self.added_token.match(answered.removeprefix(ending).lstrip())
            if following and default.token != self._eos:
                return Stop(following[0], answered[len(ending) :].partition(following[0])[0] + following[0])
            return default
        tokens = self.added_token.findall(ending)
        if tokens and ending.rstrip().endswith(tokens[-1]):
            return Stop(tokens[-1])
        return Stop(default.token, default.token)

    @cached_property
    def ends(self) -> tuple[str, ...]:
        """Every token at which generation stops."""
        return tuple(dict.fromkeys(filter(None, [self.answer_stop.token, self._eos, self.call_stop.token])))

    def _probe(
        self,
        messages: list[Message],
        tools: list[Any] | None = None,
        *,
        prompt: bool = False,
        template: Template | None = None,
    ) -> str:
        """Returns the rendered text, or "" if the template rejects the conversation."""
        try:
            return (template or self.template).render(messages, tools, prompt=prompt)
        except BadRow:
            return ""


def thinking_is_off(tokenizer: Tokenizer) -> bool:
    """Returns whether the template defaults to `enable_thinking=false`."""
    try:
        option = TemplateTraits(Template.of(tokenizer), tokenizer).disabled_thinking
    except Failure:
        return False
    return option is not None and option.name == "enable_thinking"
