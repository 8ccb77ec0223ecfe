"""What generation remembers of earlier tokens: keys and values, and any state that a mixer asks for."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from trainready_runtime.ops.attention import MAX_FUSED_DIM, Heads
from trainready_runtime.ops.slice_softmax import probabilities_of, scores_of

_MASK_ALIGNMENT = 16


@dataclass(frozen=True)
class Prefill:
    """Maps a packed batch of prompts to the cache's rows. Rows with the same prompt share an example."""

    rows: Tensor  # row `rows[i]` continues example `examples[i]`
    examples: Tensor
    token_rows: Tensor  # row `token_rows[i]` has the batch's token `tokens[i]` at `token_positions[i]`
    token_positions: Tensor
    tokens: Tensor


class Cache:
    """One row for each completion. Its tensors are updated in place, so that a CUDA graph can hold a step."""

    def __init__(self, positions: Sequence[int], length: int, device: torch.device) -> None:
        self.length = -(-length // _MASK_ALIGNMENT) * _MASK_ALIGNMENT
        self.rows = torch.arange(len(positions), device=device)
        self.all_positions = torch.arange(self.length, device=device)
        self.positions = torch.tensor(positions, device=device)  # of each row's current token
        self.prefill: Prefill | None = None  # set while prompts are read; None while decoding
        self._states: dict[Hashable, Tensor] = {}
        self._masks: dict[int | None, Tensor] = {}

    def state(self, key: Hashable, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Returns the tensor [rows, *shape] that is kept under `key`. It starts as zeros."""
        if key not in self._states:
            self._states[key] = torch.zeros(len(self.rows), *shape, dtype=dtype, device=self.rows.device)
        return self._states[key]

    def advance(self) -> None:
        """Moves every row on to its next token."""
        self.positions += 1
        self._masks = {}

    def store(self, heads: Heads, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Adds the current tokens' keys and values. Returns all of them, as [rows, heads, length, dim]."""
        shape = k.shape[1], self.length, k.shape[2]
        keys, values = (self.state((heads.layer, name), shape, k.dtype) for name in ("keys", "values"))
        rows, positions = self.rows, self.positions
        if self.prefill:
            rows, positions = self.prefill.token_rows, self.prefill.token_positions
            k, v = k[self.prefill.tokens], v[self.prefill.tokens]
        keys[rows, :, positions], values[rows, :, positions] = k, v
        return keys, values

    def attend(
        self, heads: Heads, q: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None, *, fused: bool
    ) -> Tensor:
        """Attends from each row's current token to what `store` returned."""
        if heads.window not in self._masks:
            distance = self.positions[:, None, None, None] - self.all_positions
            self._masks[heads.window] = (distance >= 0) & (distance < (heads.window or self.length))
        visible = self._masks[heads.window]
        # The query heads that share a KV head are treated as that many query tokens.
        grouped = q.reshape(len(q), keys.shape[1], -1, q.shape[2])
        if fused and not heads.softcap and sinks is None and q.shape[2] <= MAX_FUSED_DIM:
            out = scaled_dot_product_attention(grouped, keys, values, visible, scale=heads.scale)
            return out.flatten(1, 2)
        scores = scores_of(grouped.flatten(0, 1) * heads.scale, keys.flatten(0, 1), heads.softcap)
        scores = scores.view(*grouped.shape[:3], -1).masked_fill_(~visible, -torch.inf)
        if sinks is not None:
            sinks = sinks.view(keys.shape[1], -1, 1)
        return (probabilities_of(scores, sinks).to(values.dtype) @ values).flatten(1, 2)
