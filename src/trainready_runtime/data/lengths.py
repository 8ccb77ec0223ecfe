"""Tokenising drafts in batches, and fitting their examples into the length limit."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from trainready_runtime.data.chat import Marked
from trainready_runtime.data.examples import Example
from trainready_runtime.data.files import between_words
from trainready_runtime.data.formatting import Draft
from trainready_runtime.data.skipped_rows import Fate
from trainready_runtime.data.tokens import Tokenizer, encode

_BATCH = 2**18  # characters; a tokenizer takes a hundred bytes and more for each


def encoded(
    drafts: Iterable[Draft], tokenizer: Tokenizer, limit: int
) -> Iterator[tuple[Draft, list[Example]]]:
    enough = _enough(limit)
    for batch in _batches(drafts):
        texts = [marked._replace(text=marked.text[:enough]) for draft in batch for marked in draft.texts]
        examples = encode(tokenizer, texts)
        for draft in batch:
            yield draft, [next(examples) for _ in draft.texts]


def fit(draft: Draft, examples: list[Example], limit: int) -> tuple[list[list[Example]], Fate | None]:
    """The rows to store, and the source row's fate. That is None where it goes in whole."""
    is_huge = any(len(marked.text) > _enough(limit) for marked in draft.texts)
    if draft.kind == "prompt":
        return ([], "long prompt") if is_huge or len(examples[0]) > limit else ([examples], None)
    if not draft.texts or not all(marked.spans for marked in draft.texts):
        return [], "no answer"
    cut = [Example(example.tokens[:limit], example.trained[:limit]) for example in examples]
    if draft.kind == "pair":
        if np.array_equal(cut[0].tokens, cut[1].tokens):
            return [], "same answers" if draft.texts[0] == draft.texts[1] else "answer cut off"
        rows = [cut] if all(example.trained.any() for example in cut) else []
    else:
        rows = [[example] for example in cut if example.trained.any()]
    if not rows:
        return [], "answer cut off"
    return rows, "cut" if is_huge or any(example.trained[limit:].any() for example in examples) else None


def whole_length(draft: Draft, examples: list[Example], tokenizer: Tokenizer, limit: int) -> int:
    """The limit at which the draft's longest example would lose nothing."""
    longest = 0
    for marked, example in zip(draft.texts, examples, strict=True):
        length = len(example)
        rest = marked.text[_enough(limit) :]
        if rest:
            for text, _ in between_words([rest]):
                length += len(next(encode(tokenizer, [Marked(text, [])])))
        longest = max(longest, length)
    return longest


def _enough(limit: int) -> int:
    """Characters that fill an example. The rest of a huge row is only counted."""
    return max(_BATCH, 32 * limit)


def _batches(drafts: Iterable[Draft]) -> Iterator[list[Draft]]:
    batch, size = [], 0
    for draft in drafts:
        batch.append(draft)
        size += sum(len(marked.text) for marked in draft.texts)
        if size >= _BATCH or len(batch) >= 512:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
