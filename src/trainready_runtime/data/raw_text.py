"""Splits a document's tokens into examples."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from trainready_runtime.data.examples import Example
from trainready_runtime.data.tokens import Tokenizer, added_bos


class Splitter:
    """Cuts a document, as its tokens arrive, into examples that together train each token once.

    The first token needs one before it. Where the tokenizer adds no BOS, that is the EOS, which ended the
    previous document in pretraining. `legacy` leaves the first token untrained, as format 1's runs did.
    """

    def __init__(self, tokenizer: Tokenizer, max_length: int, *, legacy: bool = False) -> None:
        self._bos = np.array([tokenizer.bos_token_id] if added_bos(tokenizer) else [], np.int64)
        self._eos = tokenizer.eos_token_id
        self._start = self._bos if len(self._bos) or legacy else np.array([self._eos], np.int64)
        self._max_length = max_length
        self._pending = self._bos[:0]

    def feed(self, example: Example, *, last: bool) -> Iterator[Example]:
        """Adds the document's next tokens, and yields the examples that are now complete."""
        tokens = example.tokens
        if not len(self._pending) and not np.array_equal(tokens[:1], self._start):
            self._pending = self._start
        pending = np.concatenate([self._pending, tokens])
        if last and pending[-1:].tolist() != [self._eos]:
            pending = np.append(pending, self._eos)
        while len(pending) > (1 if last else self._max_length):
            piece = pending[: self._max_length].copy()
            yield Example(piece, np.arange(len(piece)) > 0)
            pending = pending[len(piece) - 1 :]  # the last token leads the next example, unless a BOS does
            pending[: len(self._bos)] = self._bos
        self._pending = pending[:0] if last else pending
