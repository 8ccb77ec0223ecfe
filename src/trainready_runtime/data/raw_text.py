"""From a document's tokens to examples."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from trainready_runtime.data.examples import Example
from trainready_runtime.data.tokens import Tokenizer, added_start


class Splitter:
    """Cuts a document, as its tokens arrive, into examples that between them train each token once.

    The first token needs one before it. Where the tokenizer adds no BOS, that is the EOS, which ended the
    previous document in pretraining. `legacy` leaves the first token untrained, as format 1's runs did.
    """

    def __init__(self, tokenizer: Tokenizer, max_length: int, *, legacy: bool = False) -> None:
        self._bos = np.array([tokenizer.bos_token_id] if added_start(tokenizer) else [], np.int64)
        self._eos = tokenizer.eos_token_id
        self._start = self._bos if len(self._bos) or legacy else np.array([self._eos], np.int64)
        self._max_length = max_length
        self._held = self._bos[:0]

    def feed(self, example: Example, *, last: bool) -> Iterator[Example]:
        tokens = example.tokens
        if not len(self._held) and not np.array_equal(tokens[:1], self._start):
            self._held = self._start
        held = np.concatenate([self._held, tokens])
        if last and held[-1:].tolist() != [self._eos]:
            held = np.append(held, self._eos)
        while len(held) > (1 if last else self._max_length):
            piece = held[: self._max_length].copy()
            yield Example(piece, np.arange(len(piece)) > 0)
            held = held[len(piece) - 1 :]  # the last token leads the next example, unless a BOS does
            held[: len(self._bos)] = self._bos
        self._held = held[:0] if last else held
