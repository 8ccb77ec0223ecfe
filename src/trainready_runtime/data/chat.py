"""Applying the chat template, and finding the assistant's turns in what it wrote.

Templates move and rewrite turns, so a shorter conversation is no prefix of a longer one. Instead each message
gets a mark at its end, which is taken out again. An answer starts after the mark before it and the text that
would prompt it, and ends with the first end token after its own mark.
"""

from __future__ import annotations

import re
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from transformers.utils.chat_template_utils import _compile_jinja_template

from trainready_runtime.data import fallbacks
from trainready_runtime.data.messages import Chat, Message
from trainready_runtime.data.records import BadRow, refusal
from trainready_runtime.failures import describe

if TYPE_CHECKING:
    from trainready_runtime.data.tokens import Tokenizer

_BUILT_IN = (
    "{% for message in messages %}"
    "{{ '### ' + message.role | capitalize + ':\\n' + message.content | trim }}"
    "{{ eos_token + '\\n' if message.role == 'assistant' else '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '### Assistant:\\n' }}{% endif %}"
)
_MARK = re.compile(r"TRAINREADYMARK(\d+)X")  # letters and digits, which no filter escapes
_TEMPLATE_HINT = "give a Jinja chat template that works with `--chat-template`"
# Some templates write today's date, and a run that is resumed tomorrow needs the same tokens.
_TODAY = date(2025, 1, 1)

_ASK, _ANSWER = {"role": "user", "content": "probe_ask"}, {"role": "assistant", "content": "probe_answer"}
_SYSTEM = {"role": "system", "content": "probe_system"}
_PARAMETERS = {
    "type": "object",
    "properties": {"x": {"type": "string", "description": "x"}},
    "required": ["x"],
}
_TOOLS = [
    {"type": "function", "function": {"name": "probe_tool", "description": "x", "parameters": _PARAMETERS}}
]
_CALL = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": {"x": "probe_argument"}}}
_CALLING: list[Message] = [
    _ASK,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "name": "f", "tool_call_id": "call_1", "content": "probe_result"},
]


class Marked(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # the characters that are trained


def added_start(tokenizer: Tokenizer) -> str:
    """The BOS, if this tokenizer puts one before plain text."""
    return str(tokenizer.bos_token) if tokenizer.encode("a")[:1] == [tokenizer.bos_token_id] else ""


def ensure_template(tokenizer: Tokenizer, template_file: str | None) -> str:
    """Sets the tokenizer's template, and says whose it is."""
    if template_file:
        path = Path(template_file).expanduser()
        try:
            tokenizer.chat_template = path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise refusal(f"{path.name} cannot be read: {describe(error)}", _TEMPLATE_HINT) from error
        return path.name
    if not tokenizer.chat_template:
        tokenizer.chat_template = ("{{ bos_token }}" if added_start(tokenizer) else "") + _BUILT_IN
    return "built-in" if str(tokenizer.chat_template).endswith(_BUILT_IN) else "the model's"


class ChatFormat:
    """What a few probes show of the tokenizer's template."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        try:
            asking = self._apply(Chat([_ASK]), prompt=True)
            answered = self._apply(Chat([_ASK, _ANSWER, _ASK, _ANSWER]))
        except BadRow as bad:
            raise refusal(bad.problem.replace("the row", "a plain conversation"), _TEMPLATE_HINT) from bad
        if "probe_ask" not in asking or answered.count("probe_answer") != 2:
            raise refusal("the chat template leaves out the messages' content", _TEMPLATE_HINT)
        self._after_user = asking.rpartition("probe_ask")[2]
        bos = tokenizer.bos_token or ""
        self._start = bos if asking.startswith(bos) else ""

        self._has_system = "probe_system" in self._probe(Chat([_SYSTEM, _ASK]))
        self._lists_tools = "probe_tool" in self._probe(Chat([_ASK], _TOOLS))
        calling = Chat(_CALLING, _TOOLS)
        self._needs_short_ids = not self._probe(calling)
        calling = fallbacks.with_short_ids(calling)
        self._writes_calls = all(word in self._probe(calling) for word in ("probe_argument", "probe_result"))

        added = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        _, midway, at_end = answered.split("probe_answer")
        ends = [next((t for t in added if after.lstrip().startswith(t)), "") for after in (at_end, midway)]
        ends.append(tokenizer.eos_token)
        if self._writes_calls:
            called = self._probe(Chat(calling.messages[:2], _TOOLS)).rstrip()
            ends.append(next((token for token in added if called.endswith(token)), ""))
        self.ends: tuple[str, ...] = tuple(dict.fromkeys(filter(None, ends)))
        self._end = re.compile("|".join(map(re.escape, self.ends)))

        header = _shared_start(self._after_user, answered.split("probe_ask")[1])
        pattern = r"\s*".join(map(re.escape, header.split())) + (r"\s*" if header[-1:].isspace() else "")
        self._header = re.compile(pattern if header.strip() else "(?!)")

    def spells_out_tools(self, chat: Chat) -> bool:
        """Whether the template would drop this row's tools or calls, so that they are written as text."""
        return bool(chat.tools and not self._lists_tools) or (not self._writes_calls and _has_calls(chat))

    def prompt(self, chat: Chat) -> Marked:
        if self._is_formatted(chat):
            return Marked(self._started(chat.messages[0]["content"]), [])
        return Marked(self._apply(self._adapted(chat), prompt=True), [])

    def answers(self, chat: Chat) -> Marked:
        """The conversation up to its last answer, with a span for each answer that is to be learnt."""
        if self._is_formatted(chat):
            return self.formatted("".join(message["content"] for message in chat.messages)) or Marked("", [])
        learnt = [i for i, message in enumerate(chat.messages) if i and _is_learnt(message)]
        if not learnt:
            return Marked("", [])
        chat = self._adapted(Chat(chat.messages[: learnt[-1] + 1], chat.tools))
        messages = [self._with_mark(message, index) for index, message in enumerate(chat.messages)]
        text, marks = _without_marks(self._apply(Chat(messages, chat.tools)))
        spans = []
        for index, message in enumerate(chat.messages):
            if index not in marks and message["content"].strip() and "tool_calls" not in message:
                raise BadRow(f"the chat template leaves out a `{message['role']}` turn", _TEMPLATE_HINT)
            if index and _is_learnt(message) and index - 1 in marks:
                cue = self._cue(Chat(messages[:index], chat.tools))
                start = marks[index - 1]
                start += len(_shared_start(cue, text[start : start + len(cue)]))
                said = max(start, marks.get(index, start))
                if end := self._end.search(text, said, marks.get(index + 1, len(text))):
                    said = end.end()
                elif index == len(messages) - 1:  # without an end, the model would never learn to stop
                    text += self.ends[0]
                    said = len(text)
                spans.append((start, said))
        return Marked(text, spans)

    def last_answer(self, chat: Chat) -> Marked:
        text, spans = self.answers(chat)
        return Marked(text, spans[-1:] if _is_learnt(chat.messages[-1]) else [])

    def formatted(self, text: str) -> Marked | None:
        """Text to which the template was applied before it came here; None for any other."""
        if not self._header.search(text):
            return None
        text, spans = self._started(text), []
        for header in self._header.finditer(text):
            end = self._end.search(text, header.end())
            if text[header.end() : end.start() if end else None].strip():
                text += "" if end else self.ends[0]
                spans.append((header.end(), end.end() if end else len(text)))
        return Marked(text, spans)

    def _is_formatted(self, chat: Chat) -> bool:
        """A prompt that runs into the assistant's header. One that merely quotes it is wrapped as usual."""
        if [message["role"] for message in chat.messages] not in (["user"], ["user", "assistant"]):
            return False
        seam = len(chat.messages[0]["content"].rstrip())
        headers = self._header.finditer("".join(message["content"] for message in chat.messages))
        return any(header.start() < seam <= header.end() for header in headers)

    def _started(self, text: str) -> str:
        return self._start + text.removeprefix(self._start)

    def _adapted(self, chat: Chat) -> Chat:
        if _has_calls(chat):
            if not self._writes_calls:
                chat = fallbacks.calls_as_text(chat)
            elif self._needs_short_ids:
                chat = fallbacks.with_short_ids(chat)
        if chat.tools and not self._lists_tools:
            chat = fallbacks.tools_as_text(chat)
        return chat if self._has_system else fallbacks.system_as_user(chat)

    def _with_mark(self, message: Message, index: int) -> Message:
        content = message["content"]
        body = content.rstrip()
        space = content[len(body) :]  # stays last, for the template to trim
        if message["role"] == "assistant":
            if not body:
                return message
            for end in self.ends:  # the template adds its own
                body = body.removesuffix(end).rstrip()
        return message | {"content": f"{body}TRAINREADYMARK{index}X{space}"}

    def _cue(self, before: Chat) -> str:
        """What follows the last mark when the model is prompted at this point."""
        last = before.messages[-1]
        if last["role"] == "user" and not last["content"][-1].isspace():
            return self._after_user
        text, marks = _without_marks(self._apply(before, prompt=True))
        return text[marks.get(len(before.messages) - 1, len(text)) :]

    def _probe(self, chat: Chat) -> str:
        try:
            return self._apply(chat)
        except BadRow:
            return ""

    def _apply(self, chat: Chat, *, prompt: bool = False) -> str:
        # `apply_chat_template` takes only plain data, so it cannot be given a fixed date.
        variables: dict[str, Any] = {"messages": chat.messages, "tools": chat.tools, "documents": None}
        variables |= self._tokenizer.special_tokens_map | {"strftime_now": _TODAY.strftime}
        try:
            template = _compile_jinja_template(self._tokenizer.get_chat_template(None, chat.tools))
            return str(template.render(add_generation_prompt=prompt, **variables))
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRow(f"the chat template fails on the row: {describe(error)}") from error


def _shared_start(one: str, other: str) -> str:
    return next(one[:length] for length in range(len(one), -1, -1) if other.startswith(one[:length]))


def _has_calls(chat: Chat) -> bool:
    return any(message["role"] == "tool" or "tool_calls" in message for message in chat.messages)


def _is_learnt(message: Message) -> bool:
    says_something = message["content"].strip() or "tool_calls" in message
    return bool(message["role"] == "assistant" and says_something and message.get("weight") != 0)


def _without_marks(text: str) -> tuple[str, dict[int, int]]:
    """The text, and where in it each message ends."""
    parts = _MARK.split(text)
    marks, position = {}, 0
    for part, index in zip(parts[::2], parts[1::2], strict=False):
        position += len(part)
        marks[int(index)] = position
    return "".join(parts[::2]), marks
