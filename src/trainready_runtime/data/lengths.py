"""Tokenizes formatted rows in batches, and truncates their examples to the length limit."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from trainready_runtime.data.examples import Example
from trainready_runtime.data.files import split_at_spaces
from trainready_runtime.data.formatting import FormattedRow
from trainready_runtime.data.skipped_rows import RowIssue
from trainready_runtime.data.tokens import MarkedText, Tokenizer, encode

_BATCH_CHARACTERS = 2**18  # a tokenizer needs over 100 bytes of RAM for each


def tokenize_rows(
    formatted_rows: Iterable[FormattedRow], tokenizer: Tokenizer, limit: int
) -> Iterator[tuple[FormattedRow, list[Example]]]:
    """Yields each row with its tokenized examples."""
    max_characters = _max_characters(limit)
    for batch in _batches(formatted_rows):
        texts = [
            marked._replace(text=marked.text[:max_characters])
            for formatted_row in batch
            for marked in formatted_row.texts
        ]
        examples = encode(tokenizer, texts)
        for formatted_row in batch:
            yield formatted_row, [next(examples) for _ in formatted_row.texts]


def truncate(
    formatted_row: FormattedRow, examples: list[Example], limit: int
) -> tuple[list[list[Example]], RowIssue | None]:
    """Truncates a row's examples. Returns the rows to store, and what was lost, or None if nothing was."""
    is_huge = any(len(marked.text) > _max_characters(limit) for marked in formatted_row.texts)
    if formatted_row.kind == "prompt":
        if is_huge or len(examples[0]) > limit:
            return [], "long prompt"
        return [examples], None
    if not formatted_row.texts or not all(marked.spans for marked in formatted_row.texts):
        return [], "no answer"
    truncated = [_truncated(example, limit) for example in examples]
    if formatted_row.kind == "pair":
        if np.array_equal(truncated[0].tokens, truncated[1].tokens):
            chosen, rejected = formatted_row.texts
            return [], "same answers" if chosen == rejected else "answer cut off"
        rows = [truncated] if all(example.trained.any() for example in truncated) else []
    else:
        rows = [[example] for example in truncated if example.trained.any()]
    if not rows:
        return [], "answer cut off"
    loses_trained_tokens = is_huge or any(example.trained[limit:].any() for example in examples)
    return rows, "cut" if loses_trained_tokens else None


def _truncated(example: Example, limit: int) -> Example:
    """Cuts an example. One with images ends with an answer, so that no part of an image is left over."""
    if example.images and len(example) > limit:
        limit = int(np.flatnonzero(example.trained[:limit]).max(initial=-1)) + 1
    return example.cut(limit)


def whole_length(
    formatted_row: FormattedRow, examples: list[Example], tokenizer: Tokenizer, limit: int
) -> int:
    """Returns the length in tokens of the row's longest example, before truncation."""
    longest = 0
    for marked, example in zip(formatted_row.texts, examples, strict=True):
        length = len(example)
        rest = marked.text[_max_characters(limit) :]
        if rest:
            for text, _ in split_at_spaces([rest]):
                length += len(next(encode(tokenizer, [MarkedText(text, [])])))
        longest = max(longest, length)
    return longest


def _max_characters(limit: int) -> int:
    """Returns how many characters surely fill an example. The rest of a huge row is only counted."""
    return max(_BATCH_CHARACTERS, 32 * limit)


def _batches(formatted_rows: Iterable[FormattedRow]) -> Iterator[list[FormattedRow]]:
    batch, size = [], 0
    for formatted_row in formatted_rows:
        batch.append(formatted_row)
        size += sum(len(marked.text) for marked in formatted_row.texts)
        if size >= _BATCH_CHARACTERS or len(batch) >= 512:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
