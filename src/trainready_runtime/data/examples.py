"""A tokenized row, as the trainer gets it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Example:
    tokens: NDArray[np.int64]
    trained: NDArray[np.bool_]  # the loss mask; never true for the first token

    def __len__(self) -> int:
        return len(self.tokens)


@dataclass(frozen=True)
class Row:
    examples: tuple[Example, ...]  # one; for a pair the chosen and the rejected; for grpo the prompt alone
    fields: dict[str, Any]  # for grpo, the columns that the rewards are given; for kto, `label`
