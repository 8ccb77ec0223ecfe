"""A tokenized row, as the trainer gets it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainready_runtime.data.images import StoredImage


@dataclass(frozen=True)
class Example:
    tokens: NDArray[np.int64]
    trained: NDArray[np.bool_]  # the loss mask; never true for the first token, or for an image's
    images: tuple[StoredImage, ...] = ()
    image_spans: tuple[tuple[int, int], ...] = ()  # the tokens that the processor wrote for each image

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def image_tokens(self) -> int:
        return sum(end - start for start, end in self.image_spans)

    def cut(self, length: int) -> Example:
        """Keeps at most the first `length` tokens. An image that would be cut is left out whole."""
        whole = sum(end <= length for _, end in self.image_spans)
        if whole < len(self.images):
            length = min(length, self.image_spans[whole][0])
        return Example(
            self.tokens[:length], self.trained[:length], self.images[:whole], self.image_spans[:whole]
        )


@dataclass(frozen=True)
class Row:
    examples: tuple[Example, ...]  # one; for a pair the chosen and the rejected; for grpo the prompt alone
    fields: dict[str, Any]  # for grpo, the columns that the rewards are given; for kto, `label`
