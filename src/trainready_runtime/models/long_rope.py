"""LongRoPE, as in Phi-3: a sequence longer than the original context uses other frequencies throughout."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from trainready_runtime.models.blocks.attention import DEFAULT_ROPE
from trainready_runtime.models.spec import Rope
from trainready_runtime.ops.context import RopeTables


@dataclass(frozen=True)
class LongRope(Rope):
    """Chooses the frequencies for each example by its own length.

    transformers chooses once for a batch, so there a short example would depend on what it is packed with.
    """

    original_length: int = field(kw_only=True)
    sequence_length: int | None = None  # if set, every example counts as this long

    def for_generation(self, length: int) -> Rope:
        """Fixes the choice by the length that may be reached, since cached keys cannot be rotated again."""
        return replace(self, sequence_length=length)

    def tables(self, positions: Tensor, like: Tensor) -> dict[str, RopeTables]:
        # The module chooses by the largest position that it is given.
        short = self.module(like, positions.clamp(max=self.original_length - 1)[None])
        long = self.module(like, torch.nn.functional.pad(positions, (0, 1), value=self.original_length)[None])
        is_long = (self._lengths(positions) > self.original_length)[None, :, None]
        cos, sin = (torch.where(is_long, a[:, :-1], b) for a, b in zip(long, short, strict=True))
        return {DEFAULT_ROPE: (cos, sin)}

    def _lengths(self, positions: Tensor) -> Tensor:
        """Returns the length of each token's example, counting the last target, which is never an input."""
        if self.sequence_length:
            return torch.full_like(positions, self.sequence_length)
        example = (positions == 0).cumsum(0) - 1
        return torch.ones_like(positions).index_add_(0, example, torch.ones_like(positions))[example]
