"""Rows to which the chat template was applied before they came here."""

from __future__ import annotations

import re

from trainready_runtime.data.messages import Chat
from trainready_runtime.data.tokens import Marked
from trainready_runtime.data.traits import Traits
from trainready_runtime.data.turns import shared_start


class FormattedText:
    def __init__(self, traits: Traits, bos: str) -> None:
        self._traits = traits
        self._bos = bos if traits.asking.startswith(bos) else ""
        self._header = _loosely(shared_start(traits.after_question, traits.before_answer))
        self._end = re.compile("|".join(map(re.escape, traits.ends)))

        # An earlier answer may end with a token at which generation does not stop, as in gpt-oss.
        closing = traits.added_token.match(traits.before_question.lstrip())
        self._closing = closing[0] if closing else ""
        question = traits.before_question.lstrip().removeprefix(self._closing)
        self._question = _loosely(traits.before_question if self._closing and question.strip() else "")
        openings = [opening.removeprefix(self._bos) for opening in traits.openings]
        self._first_words = tuple(map(self._first_word, openings))
        if question.strip():
            self._first_words += (self._first_word(question),)

    def is_prompt(self, chat: Chat) -> bool:
        """A prompt that runs into the assistant's header. One that merely quotes it is wrapped as usual."""
        if [message["role"] for message in chat.messages] not in (["user"], ["user", "assistant"]):
            return False
        seam = len(chat.messages[0]["content"].rstrip())
        headers = self._header.finditer("".join(message["content"] for message in chat.messages))
        return any(header.start() < seam <= header.end() for header in headers)

    def is_conversation(self, text: str) -> bool:
        """Text that starts as the template does and has an assistant's turn. Prose may quote one."""
        start = text.lstrip()
        opens = (self._bos and start.startswith(self._bos)) or start.startswith(self._first_words)
        return bool(opens and self._header.search(text))

    def started(self, text: str) -> str:
        return self._bos + text.removeprefix(self._bos)

    def marked(self, text: str) -> Marked:
        """The text, with a span for each of the assistant's turns."""
        text, spans = self.started(text), []
        for header in self._header.finditer(text):
            start = header.end()
            question = self._question.search(text, start)
            stop = self._end.search(text, start, question.end() if question else len(text))
            if stop:
                said, end = stop.span()
            elif question:
                said, end = question.start(), question.start() + len(self._closing)
            else:
                said, end = len(text), len(text) + len(self._traits.ends[0])
            if text[start:said].strip():
                if end > len(text):  # without an end, the model would never learn to stop
                    text += self._traits.ends[0]
                spans.append((start, end))
        return Marked(text, spans)

    def _first_word(self, text: str) -> str:
        token = self._traits.added_token.match(text.lstrip())
        return token[0] if token else "".join(text.split()[:1])


def _loosely(text: str) -> re.Pattern[str]:
    """Matches the text with any spacing. A blank text matches nothing."""
    if not text.strip():
        return re.compile("(?!)")
    return re.compile(r"\s*".join(map(re.escape, text.split())) + (r"\s*" if text[-1].isspace() else ""))
