"""Tokenizes text, and turns its trained character spans into a loss mask."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from trainready_runtime.data.examples import Example
from trainready_runtime.data.images import StoredImage

Tokenizer: TypeAlias = Any  # one of transformers'; their signatures differ by release

_CONTEXT_CHARACTERS = 64  # how far from a boundary text can still change the tokens at it


class PlacedImage(NamedTuple):
    image: StoredImage
    start: int  # the characters that stand for it
    end: int


class MarkedText(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # the characters that are trained
    images: tuple[PlacedImage, ...] = ()


def added_bos(tokenizer: Tokenizer) -> str:
    """Returns the BOS if this tokenizer adds one to plain text, or else ""."""
    return str(tokenizer.bos_token) if tokenizer.encode("a")[:1] == [tokenizer.bos_token_id] else ""


def added_tokens(tokenizer: Tokenizer) -> re.Pattern[str]:
    """Returns a pattern for the tokens that are never split or merged, other than white space."""
    tokens = {*filter(str.strip, tokenizer.get_added_vocab()), *filter(None, [tokenizer.eos_token])}
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def token_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))


class TokenBoundaries:
    """Finds answers that would merge with their prompt's last token, as two newlines may."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._added_token = added_tokens(tokenizer)
        self._tokens = lru_cache(4096)(lambda text: token_ids(tokenizer, text))

    def merges(self, prompt: str, answer: str) -> bool:
        tail = prompt[-_CONTEXT_CHARACTERS:]
        tail = tail[max((token.start() for token in self._added_token.finditer(tail)), default=0) :]
        alone = self._tokens(tail)
        return self._tokens(tail + answer[:_CONTEXT_CHARACTERS])[: len(alone)] != alone

    def split_point(self, marked: MarkedText) -> int | None:
        """Returns where the last answer starts if it must be tokenized apart from its prompt, or None."""
        if not marked.spans:
            return None
        start = marked.spans[-1][0]
        prompt, answer = (
            marked.text[max(start - _CONTEXT_CHARACTERS, 0) : start],
            marked.text[start : start + _CONTEXT_CHARACTERS],
        )
        return start if self.merges(prompt, answer) else None


def encode(tokenizer: Tokenizer, texts: list[MarkedText]) -> Iterator[Example]:
    """Tokenizes without adding special tokens, since the template writes the BOS.

    The last answer never changes its prompt's tokens.
    """
    boundaries = list(map(TokenBoundaries(tokenizer).split_point, texts))
    batch = tokenizer(
        [marked.text[:boundary] for marked, boundary in zip(texts, boundaries, strict=True)],
        add_special_tokens=False,
        return_attention_mask=False,
        verbose=False,
    )
    for index, (marked, boundary) in enumerate(zip(texts, boundaries, strict=True)):
        ids = batch["input_ids"][index]
        encoding = batch.encodings[index] if batch.encodings else None
        trained = np.zeros(len(ids), np.bool_)
        for start, end in marked.spans[:-1] if boundary else marked.spans:
            first, last = _token_range(tokenizer, marked.text, encoding, start, end)
            trained[max(first, 1) : last] = True
        images = [placed for placed in marked.images if placed.end <= len(marked.text)]  # a huge row is cut
        image_spans = [_token_range(tokenizer, marked.text, encoding, start, end) for _, start, end in images]
        if boundary:
            end = marked.spans[-1][1]
            answer = _continuation(tokenizer, marked.text[boundary:end])
            rest = _continuation(tokenizer, marked.text[end:])
            ids = [*ids, *answer, *rest]
            trained = np.concatenate([trained, np.arange(len(answer) + len(rest)) < len(answer)])
        yield Example(
            np.array(ids, np.int64), trained, tuple(placed.image for placed in images), tuple(image_spans)
        )


def _continuation(tokenizer: Tokenizer, text: str) -> list[int]:
    """Tokenizes text that follows other text, so without the space that SentencePiece puts first."""
    for anchor in (tokenizer.eos_token, "\n", "0"):
        before, ids = token_ids(tokenizer, anchor), token_ids(tokenizer, anchor + text)
        decoded = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        if ids[: len(before)] == before and decoded.startswith(anchor + text[:1]):
            return ids[len(before) :]
    return token_ids(tokenizer, text)


def _token_range(tokenizer: Tokenizer, text: str, encoding: Any, start: int, end: int) -> tuple[int, int]:
    """Returns the range of tokens that overlap the characters from `start` to `end`."""
    if encoding is None:  # a tokenizer written in Python knows no offsets
        return len(tokenizer.tokenize(text[:start])), len(tokenizer.tokenize(text[:end]))
    tokens = range(len(encoding))
    return (
        bisect_right(tokens, start, key=lambda token: encoding.token_to_chars(token)[1]),
        bisect_left(tokens, end, key=lambda token: encoding.token_to_chars(token)[0]),
    )
