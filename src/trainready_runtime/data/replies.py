"""Decodes a generated completion into its reasoning and its answer."""

from __future__ import annotations

import re
from contextlib import suppress

from trainready_runtime.core.errors import Failure
from trainready_runtime.data.reasoning import THINK, Reply, split_reply
from trainready_runtime.data.templates import Template
from trainready_runtime.data.tokens import Tokenizer
from trainready_runtime.data.traits import TemplateTraits

_PROMPT_TAIL_TOKENS = 32  # enough for any opening tag


class ReplyReader:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._tags, self._answer_opening, ends = [THINK], "", []
        with suppress(Failure):  # without a template that works, only `<think>` is known
            traits = TemplateTraits(Template.of(tokenizer), tokenizer)
            self._tags = [tags for tags in (traits.own_tags, traits.tags, THINK) if tags]
            self._answer_opening, ends = traits.answer_opening.strip(), list(traits.ends)
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, sorted(special + ends, key=len, reverse=True))))

    def read(self, prompt: list[int], generated: list[int]) -> Reply:
        # Special tokens are kept at first, because the tags around reasoning often are such tokens.
        prompt_tail, text = (
            self._tokenizer.decode(prompt[-_PROMPT_TAIL_TOKENS:]),
            self._tokenizer.decode(generated),
        )
        for tags in self._tags:
            if tags.left_open(prompt_tail) and not text.lstrip().startswith(tags.opening):
                text = tags.opening + text
                break
        reasoning, answer = split_reply(text, self._tags)
        answer = answer.strip().removeprefix(self._answer_opening)
        return Reply(self._special.sub("", reasoning).strip(), self._special.sub("", answer).strip())
