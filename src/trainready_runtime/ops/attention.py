"""Causal attention within each example of a packed batch. q, k and v are [tokens, heads, head_dim]."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from trainready_runtime.ops.batches import Batch

FORMULA_QUERIES = 512  # the unfused formula holds the scores of this many queries at a time


class HeadShape(NamedTuple):
    query_heads: int
    kv_heads: int
    dim: int


@dataclass(frozen=True)
class Heads:
    """How one layer attends."""

    layer: int  # keys the KV cache, so layers that share keys and values give the same number
    scale: float
    window: int | None = None  # how many tokens a token sees, itself included
    softcap: float | None = None


@dataclass(frozen=True)
class AttentionKernels:
    """Computes attention with the best of the kernels that its fields allow."""

    fused: bool = True  # PyTorch's scaled_dot_product_attention
    packed: bool = False  # FlashAttention over all examples of a batch at once
    packed_windows: bool = False  # the same, with a sliding window
    cudnn_length: int | None = None  # cuDNN compiles for each length, so it serves only the commonest

    def __call__(self, batch: Batch, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        longest = max(batch.lengths)
        window = heads.window if heads.window and heads.window < longest else None
        fused = self.fused and not heads.softcap
        stackable = fused and not window and min(batch.lengths) == longest
        if stackable and longest == self.cudnn_length:
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                return _stacked(q, k, v, longest, heads.scale, gqa=True)
        if fused and (self.packed_windows if window else self.packed):
            return _packed(q, k, v, batch, heads.scale, window)
        # On a GPU without FlashAttention, no fused kernel supports grouped-query attention.
        gqa = q.device.type == "cpu"
        if stackable:
            return _stacked(q, k, v, longest, heads.scale, gqa=gqa)

        def one_example(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            if fused and len(q) <= (window or longest):
                return _stacked(q, k, v, len(q), heads.scale, gqa=gqa)
            return formula(q, k, v, heads)

        queries, keys, values = (torch.split(x, list(batch.lengths)) for x in (q, k, v))
        return torch.cat(list(map(one_example, queries, keys, values)))


@dataclass(frozen=True)
class Attention:
    """Computes attention with the kernels that `attention_autotune` chose for each shape of heads."""

    fused: bool = True
    tuned: Mapping[tuple[int, int, int], AttentionKernels] = field(default_factory=dict)  # by `HeadShape`

    @property
    def packed(self) -> bool:
        """Whether every shape has a kernel that takes a whole packed batch."""
        return bool(self.tuned) and all(kernels.packed for kernels in self.tuned.values())

    @property
    def uses_cudnn(self) -> bool:
        return any(kernels.cudnn_length for kernels in self.tuned.values())

    def __call__(self, batch: Batch, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        kernels = self.tuned.get((q.shape[1], k.shape[1], q.shape[2])) or AttentionKernels(self.fused)
        return kernels(batch, heads, q, k, v)


def _stacked(q: Tensor, k: Tensor, v: Tensor, length: int, scale: float, *, gqa: bool) -> Tensor:
    """Attends within examples that all have one length. Without `gqa`, it repeats the KV heads."""
    if not gqa:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    q, k, v = (x.view(-1, length, *x.shape[1:]).transpose(1, 2) for x in (q, k, v))
    out = scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=gqa)
    return out.transpose(1, 2).flatten(0, 1)


def _packed(q: Tensor, k: Tensor, v: Tensor, batch: Batch, scale: float, window: int | None) -> Tensor:
    """Calls the kernel behind `torch.nn.attention.varlen`, since older releases lack that module."""
    longest, boundaries = max(batch.lengths), batch.boundaries
    sides = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    out: Tensor = torch.ops.aten._flash_attention_forward(
        q, k, v, boundaries, boundaries, longest, longest, 0.0, True, False, scale=scale, **sides
    )[0]
    return out


def formula(q: Tensor, k: Tensor, v: Tensor, heads: Heads) -> Tensor:
    """Attends within one example in plain PyTorch, a slice of queries at a time.

    Each slice is checkpointed, so the whole matrix of scores never exists.
    """
    parts = []
    for start in range(0, len(q), FORMULA_QUERIES):
        end = start + FORMULA_QUERIES
        seen = slice(max(0, start - heads.window) if heads.window else 0, end)
        inputs = q[start:end], k[seen], v[seen], heads
        parts.append(checkpoint(_last_queries, *inputs, use_reentrant=False, preserve_rng_state=False))
    return torch.cat(parts)


def _last_queries(q: Tensor, k: Tensor, v: Tensor, heads: Heads) -> Tensor:
    """Attends for queries that belong to the last `len(q)` of the keys' tokens."""
    positions = torch.arange(len(k), device=q.device)
    distance = positions[-len(q) :, None] - positions
    visible = (distance >= 0) & (distance < (heads.window or len(k)))
    grouped = q.view(len(q), k.shape[1], -1, q.shape[2]).permute(1, 2, 0, 3)
    out = masked(grouped, k.transpose(0, 1)[:, None], v.transpose(0, 1)[:, None], visible, heads)
    return out.permute(2, 0, 1, 3).flatten(1, 2)


def masked(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, heads: Heads) -> Tensor:
    """Computes attention by its definition, on [..., tokens, head_dim]."""
    scores = (q * heads.scale @ k.mT).float()
    if heads.softcap:
        scores = torch.tanh(scores / heads.softcap) * heads.softcap
    return scores.masked_fill(~visible, -torch.inf).softmax(-1).to(v.dtype) @ v
