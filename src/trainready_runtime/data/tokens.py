"""From marked text to examples."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from trainready_runtime.data.examples import Example

Tokenizer: TypeAlias = Any  # one of transformers'; their signatures differ by release

_REACH = 64  # characters on each side of a seam that can change the tokens at it


class Marked(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # the characters that are trained


def added_start(tokenizer: Tokenizer) -> str:
    """The BOS, if this tokenizer puts one before plain text."""
    return str(tokenizer.bos_token) if tokenizer.encode("a")[:1] == [tokenizer.bos_token_id] else ""


def added_tokens(tokenizer: Tokenizer) -> re.Pattern[str]:
    """Matches any token that is never split or merged, other than white space."""
    tokens = {*filter(str.strip, tokenizer.get_added_vocab()), *filter(None, [tokenizer.eos_token])}
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def token_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))


class Seams:
    """Finds answers that would change the last tokens of their prompt, as two newlines that merge do."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._added_token = added_tokens(tokenizer)
        self._tokens = lru_cache(4096)(lambda text: token_ids(tokenizer, text))

    def merges(self, prompt: str, answer: str) -> bool:
        tail = prompt[-_REACH:]
        tail = tail[max((token.start() for token in self._added_token.finditer(tail)), default=0) :]
        alone = self._tokens(tail)
        return self._tokens(tail + answer[:_REACH])[: len(alone)] != alone

    def of(self, marked: Marked) -> int | None:
        """Where the last answer starts, if it must be tokenised apart from its prompt."""
        if not marked.spans:
            return None
        start = marked.spans[-1][0]
        prompt, answer = marked.text[max(start - _REACH, 0) : start], marked.text[start : start + _REACH]
        return start if self.merges(prompt, answer) else None


def encode(tokenizer: Tokenizer, texts: list[Marked]) -> Iterator[Example]:
    """Adds no token: a BOS is the template's business. The last answer leaves its prompt's tokens whole."""
    seams = list(map(Seams(tokenizer).of, texts))
    batch = tokenizer(
        [marked.text[:seam] for marked, seam in zip(texts, seams, strict=True)],
        add_special_tokens=False,
        return_attention_mask=False,
        verbose=False,
    )
    for index, (marked, seam) in enumerate(zip(texts, seams, strict=True)):
        ids = batch["input_ids"][index]
        trained = np.zeros(len(ids), np.bool_)
        for start, end in marked.spans[:-1] if seam else marked.spans:
            if batch.encodings:
                first, last = _overlapping(batch.encodings[index], start, end)
            else:  # a tokenizer written in Python knows no offsets
                first, last = (len(tokenizer.tokenize(marked.text[:at])) for at in (start, end))
            trained[max(first, 1) : last] = True
        if seam:
            end = marked.spans[-1][1]
            answer = _continuation(tokenizer, marked.text[seam:end])
            rest = _continuation(tokenizer, marked.text[end:])
            ids = [*ids, *answer, *rest]
            trained = np.concatenate([trained, np.arange(len(answer) + len(rest)) < len(answer)])
        yield Example(np.array(ids, np.int64), trained)


def _continuation(tokenizer: Tokenizer, text: str) -> list[int]:
    """The tokens of text that follows other text, so without the space that SentencePiece puts first."""
    for anchor in (tokenizer.eos_token, "\n", "0"):
        before, ids = token_ids(tokenizer, anchor), token_ids(tokenizer, anchor + text)
        decoded = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        if ids[: len(before)] == before and decoded.startswith(anchor + text[:1]):
            return ids[len(before) :]
    return token_ids(tokenizer, text)


def _overlapping(encoding: Any, start: int, end: int) -> tuple[int, int]:
    tokens = range(len(encoding))
    return (
        bisect_right(tokens, start, key=lambda token: encoding.token_to_chars(token)[1]),
        bisect_left(tokens, end, key=lambda token: encoding.token_to_chars(token)[0]),
    )
