"""What a chat template can express and where its turns end, found by rendering small conversations."""

from __future__ import annotations

import re
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from trainready_runtime.core.errors import Failure
from trainready_runtime.data.messages import Chat, Message
from trainready_runtime.data.reasoning import THINK, THOUGHT_CHANNEL, Tags
from trainready_runtime.data.records import BadRow, refusal
from trainready_runtime.data.template_compat import Fallback, with_short_ids
from trainready_runtime.data.templates import TEMPLATE_HINT, Template
from trainready_runtime.data.tokens import Tokenizer, added_tokens

ASK: Message = {"role": "user", "content": "probe_ask"}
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


class Traits:
    def __init__(self, template: Template, tokenizer: Tokenizer) -> None:
        self._eos: str = tokenizer.eos_token or ""
        self.added_token = added_tokens(tokenizer)
        self.template = template
        exchanges = [ASK, _ANSWER, ASK, _ANSWER]
        if "probe_answer" not in self._probe(exchanges):
            with_parts = template.with_fallbacks(["content as parts"])
            if "probe_answer" in self._probe(exchanges, template=with_parts):
                self.template = with_parts
        try:
            self.asking = self.template.render([ASK], prompt=True)
            answered = self.template.render(exchanges)
        except BadRow as bad:
            raise refusal(bad.problem.replace("the row", "a plain conversation"), TEMPLATE_HINT) from bad
        if "probe_ask" not in self.asking or answered.count("probe_answer") != 2:
            raise refusal("the chat template leaves out the messages' content", TEMPLATE_HINT)
        first, midway, self._after_last_answer = answered.split("probe_answer")
        self.before_question = midway.partition("probe_ask")[0]
        self.before_answer = first.rpartition("probe_ask")[2]
        self.after_question = self.asking.rpartition("probe_ask")[2]

    def fallbacks_for(self, chat: Chat) -> set[Fallback]:
        """What must be added to the template for this conversation."""
        roles = [message["role"] for message in chat.messages]
        needed: set[Fallback] = set()
        if chat.uses_tools:  # with the calls' fallback even where none is made, as a server needs both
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
        return "probe_system" in self._probe([_SYSTEM, ASK], prompt=True)

    @cached_property
    def _has_later_system(self) -> bool:
        return self._probe([_SYSTEM, ASK, _ANSWER, _SYSTEM, ASK], prompt=True).count("probe_system") >= 2

    @cached_property
    def _repeats_user(self) -> bool:
        return self._probe([ASK, ASK], prompt=True).count("probe_ask") == 2

    @cached_property
    def repeats_assistant(self) -> bool:
        return self._probe([ASK, _ANSWER, _ANSWER, ASK], prompt=True).count("probe_answer") == 2

    @cached_property
    def openings(self) -> list[str]:
        """The texts with which a conversation may start, up to its first message."""
        with_system = self._probe([_SYSTEM, ASK], prompt=True) or self.asking
        return [re.split("probe_ask|probe_system", text)[0] for text in (self.asking, with_system)]

    # Tools

    @cached_property
    def _lists_tools(self) -> bool:
        return "probe_tool" in self._probe([ASK], _TOOLS, prompt=True)

    @cached_property
    def _call_fallbacks(self) -> frozenset[Fallback]:
        choices: list[frozenset[Fallback]] = [frozenset(), frozenset(["arguments as text"])]
        for fallbacks in choices:
            template = self.template.with_fallbacks(fallbacks)
            text = self._probe([ASK, _CALLING, _RESULT], _TOOLS, template=template)
            if "probe_value" in text and "probe_result" in text:
                return fallbacks
            if text:  # it does not fail on the arguments, but leaves calls out
                break
        return frozenset(["calls as text"])

    @property
    def spells_out_tools(self) -> bool:
        return "calls as text" in self._call_fallbacks or not self._lists_tools

    def _probe_calls(self, messages: list[Message], options: dict[str, Any] | None = None) -> str:
        template = self.template.with_fallbacks(self._call_fallbacks).with_options(options or {})
        return self._probe(messages, _TOOLS, template=template)

    def with_accepted_ids(self, chat: Chat) -> Chat:
        if not chat.uses_tools:
            return chat
        lacks_ids = any(m["role"] == "tool" and "tool_call_id" not in m for m in chat.messages)
        return with_short_ids(chat) if self._needs_short_ids or (lacks_ids and self._needs_ids) else chat

    @cached_property
    def _needs_ids(self) -> bool:
        """Whether results without ids fail, or get the wrong function's name, as in Gemma 4's template."""
        result = {"role": "tool", "content": "probe_result"}
        if not self._probe_calls([ASK, _CALLING, result]):
            return True
        calls = [{"type": "function", "function": {"name": n, "arguments": {}}} for n in ("probe_first", "g")]
        bare = Chat([ASK, _CALLING | {"tool_calls": calls}, result, result])
        without_ids, with_ids = (self._probe_calls(chat.messages) for chat in (bare, with_short_ids(bare)))
        return without_ids.count("probe_first") < with_ids.count("probe_first")

    @cached_property
    def _needs_short_ids(self) -> bool:
        calling = _CALLING | {"tool_calls": [_CALL | {"id": "call_1"}]}
        return not self._probe_calls([ASK, calling, _RESULT | {"tool_call_id": "call_1"}])

    @cached_property
    def writes_parallel_calls(self) -> bool:
        calling = _CALLING | {"tool_calls": [_CALL, _CALL | {"id": "othercall"}]}
        return self._probe_calls([ASK, calling]).count("probe_value") >= 2

    @cached_property
    def text_beside_calls(self) -> Literal["in the turn", "after the results", "dropped"]:
        calling = _CALLING | {"content": "probe_text"}
        if "probe_text" in self._probe_calls([ASK, calling]):
            return "in the turn"
        return (
            "after the results" if "probe_text" in self._probe_calls([ASK, calling, _RESULT]) else "dropped"
        )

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
                self._probe([ASK], prompt=True, template=self.template.with_options({option.name: value}))
                for value in (option.off, option.on)
            )
            if on and off == self.asking != on:
                return option
        return None

    @cached_property
    def thinking_on(self) -> dict[str, Any]:
        """The options under which reasoning is rendered."""
        option = self.disabled_thinking
        return {option.name: option.on} if option else {}

    @cached_property
    def opens_reasoning(self) -> bool:
        template = self.template.with_options(self.thinking_on)
        return self.tags.left_open(self._probe([ASK], prompt=True, template=template))

    @cached_property
    def _reasoned_answer(self) -> str:
        template = self.template.with_options(self.thinking_on)
        return self._probe([ASK, _ANSWER | _REASONING], template=template)

    @cached_property
    def _reasoned_call(self) -> str:
        return self._probe_calls([ASK, _CALLING | _REASONING], self.thinking_on)

    def writes_reasoning(self, message: Message) -> bool:
        """Whether the reasoning of such a message is written, when it is the last."""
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
        return not self.reads_reasoning and "probe_reasoning" in self._probe([ASK, inline])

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
        turn = self._probe([ASK, _ANSWER]).rpartition("probe_ask")[2].partition("probe_answer")[0]
        return turn.removeprefix(self.after_question) if turn.startswith(self.after_question) else ""

    # The ends of turns

    @cached_property
    def answer_stop(self) -> Stop:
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
        always_prompts = self._probe([ASK]) == self.asking
        if self._eos in shared:
            return Stop(self._eos)
        return Stop(shared[-1] if shared and not always_prompts else last[0])

    @cached_property
    def call_stop(self) -> Stop:
        usual = self.answer_stop
        if self._call_fallbacks == {"calls as text"}:
            return usual
        ending = self._probe_calls([ASK, _CALLING]).rpartition("probe_value")[2]
        if usual.token in ending:
            return Stop(usual.token)
        if usual.to_append:
            answered = self._probe_calls([ASK, _CALLING, _RESULT]).rpartition("probe_value")[2]
            following = self.added_token.match(answered.removeprefix(ending).lstrip())
            if following and usual.token != self._eos:
                return Stop(following[0], answered[len(ending) :].partition(following[0])[0] + following[0])
            return usual
        tokens = self.added_token.findall(ending)
        if tokens and ending.rstrip().endswith(tokens[-1]):
            return Stop(tokens[-1])
        return Stop(usual.token, usual.token)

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
        """The rendered text, which is empty if the template refuses the conversation."""
        try:
            return (template or self.template).render(messages, tools, prompt=prompt)
        except BadRow:
            return ""


def thinking_is_off(tokenizer: Tokenizer) -> bool:
    """Whether the template takes `enable_thinking` as false when it is not given."""
    try:
        option = Traits(Template.of(tokenizer), tokenizer).disabled_thinking
    except Failure:
        return False
    return option is not None and option.name == "enable_thinking"
