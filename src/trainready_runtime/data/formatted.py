"""Finds the answers in rows that already have the chat template applied."""

from __future__ import annotations

import re

from trainready_runtime.data.messages import Chat
from trainready_runtime.data.records import BadRow
from trainready_runtime.data.tokens import MarkedText
from trainready_runtime.data.traits import TemplateTraits
from trainready_runtime.data.turns import common_prefix


class FormattedText:
    """Recognises one chat template's role headers and end tokens in text."""

    def __init__(self, traits: TemplateTraits, bos: str) -> None:
        self._traits = traits
        self._bos = bos if traits.generation_prompt.startswith(bos) else ""
        self._header = _any_spacing(common_prefix(traits.after_question, traits.before_answer))
        self._end = re.compile("|".join(map(re.escape, traits.ends)))

        # An earlier answer may end with a token at which generation does not stop, as in gpt-oss.
        closing = traits.added_token.match(traits.before_question.lstrip())
        self._closing = closing[0] if closing else ""
        user_header = traits.before_question.lstrip().removeprefix(self._closing)
        self._user_header = _any_spacing(
            traits.before_question if self._closing and user_header.strip() else ""
        )
        openings = [opening.removeprefix(self._bos) for opening in traits.openings]
        self._first_words = tuple(map(self._first_word, openings))
        if user_header.strip():
            self._first_words += (self._first_word(user_header),)

    def is_prompt(self, chat: Chat) -> bool:
        """Returns whether the prompt ends in the assistant's header.

        A prompt that only quotes it does not count.
        """
        if [message["role"] for message in chat.messages] not in (["user"], ["user", "assistant"]):
            return False
        boundary = len(chat.messages[0]["content"].rstrip())
        headers = self._header.finditer("".join(message["content"] for message in chat.messages))
        is_formatted = any(header.start() < boundary <= header.end() for header in headers)
        if is_formatted and chat.has_images:
            raise formatted_images_error()
        return is_formatted

    def is_conversation(self, text: str) -> bool:
        """Returns whether text starts as the template does and has an assistant turn."""
        start = text.lstrip()
        starts_with_bos = self._bos and start.startswith(self._bos)
        starts_like_template = starts_with_bos or start.startswith(self._first_words)
        return bool(starts_like_template and self._header.search(text))

    def started(self, text: str) -> str:
        """Returns the text with exactly one BOS in front, if the template uses one."""
        return self._bos + text.removeprefix(self._bos)

    def marked(self, text: str) -> MarkedText:
        """Returns the text with a span for each assistant turn."""
        text, spans = self.started(text), []
        for header in self._header.finditer(text):
            start = header.end()
            user_header = self._user_header.search(text, start)
            stop = self._end.search(text, start, user_header.end() if user_header else len(text))
            if stop:
                content_end, end = stop.span()
            elif user_header:
                content_end, end = user_header.start(), user_header.start() + len(self._closing)
            else:
                content_end, end = len(text), len(text) + len(self._traits.ends[0])
            if text[start:content_end].strip():
                if end > len(text):  # without an end, the model would never learn to stop
                    text += self._traits.ends[0]
                spans.append((start, end))
        return MarkedText(text, spans)

    def _first_word(self, text: str) -> str:
        token = self._traits.added_token.match(text.lstrip())
        return token[0] if token else "".join(text.split()[:1])


def formatted_images_error() -> BadRow:
    problem = "the row has an image, and its text already has the chat template applied"
    return BadRow(problem, "give the plain question and answer, or the messages")


def _any_spacing(text: str) -> re.Pattern[str]:
    """Returns a pattern for the text with any spacing. A blank text matches nothing."""
    if not text.strip():
        return re.compile("(?!)")
    pattern = r"\s*".join(map(re.escape, text.split()))
    if text[-1].isspace():
        pattern += r"\s*"
    return re.compile(pattern)
