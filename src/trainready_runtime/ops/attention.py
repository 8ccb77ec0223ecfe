"""Causal attention within each example of a packed batch. q, k and v are [tokens, heads, width]."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from trainready_runtime.ops.batches import Batch

FORMULA_QUERIES = 512


@dataclass(frozen=True)
class Heads:
    """How one layer attends."""

    layer: int
    scale: float
    window: int | None = None  # a token sees so many, itself included
    softcap: float | None = None


@dataclass(frozen=True)
class Attention:
    """Which kernels may be used. `attention_trial` finds that out on the device."""

    fused: bool = True
    packed: bool = False  # one kernel takes examples of any lengths
    packed_windows: bool = False
    cudnn_length: int | None = None  # cuDNN compiles for each length, so it serves the commonest alone

    def __call__(self, batch: Batch, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        longest = max(batch.lengths)
        window = heads.window if heads.window and heads.window < longest else None
        fused = self.fused and not heads.softcap
        even = fused and not window and min(batch.lengths) == longest
        if even and longest == self.cudnn_length:
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                return _stacked(q, k, v, longest, heads.scale, grouped=True)
        if fused and (self.packed_windows if window else self.packed):
            return _packed(q, k, v, batch, heads.scale, window)
        # On a GPU without FlashAttention no fused kernel takes grouped heads.
        grouped = q.device.type == "cpu"
        if even:
            return _stacked(q, k, v, longest, heads.scale, grouped=grouped)

        def one(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            if fused and len(q) <= (window or longest):
                return _stacked(q, k, v, len(q), heads.scale, grouped=grouped)
            return formula(q, k, v, heads)

        return torch.cat(list(map(one, *(torch.split(x, list(batch.lengths)) for x in (q, k, v)))))


def _stacked(q: Tensor, k: Tensor, v: Tensor, length: int, scale: float, *, grouped: bool) -> Tensor:
    if not grouped:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    q, k, v = (x.view(-1, length, *x.shape[1:]).transpose(1, 2) for x in (q, k, v))
    mixed = scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=grouped)
    return mixed.transpose(1, 2).flatten(0, 1)


def _packed(q: Tensor, k: Tensor, v: Tensor, batch: Batch, scale: float, window: int | None) -> Tensor:
    """What `torch.nn.attention.varlen` calls, in the releases that have it."""
    longest, boundaries = max(batch.lengths), batch.boundaries
    sides = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
    mixed: Tensor = torch.ops.aten._flash_attention_forward(
        q, k, v, boundaries, boundaries, longest, longest, 0.0, True, False, scale=scale, **sides
    )[0]
    return mixed


def formula(q: Tensor, k: Tensor, v: Tensor, heads: Heads) -> Tensor:
    """For one example. The scores of a few queries exist at a time, and are computed again for backward."""
    parts = []
    for start in range(0, len(q), FORMULA_QUERIES):
        end = start + FORMULA_QUERIES
        seen = slice(max(0, start - heads.window) if heads.window else 0, end)
        parts.append(
            checkpoint(
                _last_queries,
                q[start:end],
                k[seen],
                v[seen],
                heads,
                use_reentrant=False,
                preserve_rng_state=False,
            )
        )
    return torch.cat(parts)


def _last_queries(q: Tensor, k: Tensor, v: Tensor, heads: Heads) -> Tensor:
    places = torch.arange(len(k), device=q.device)
    distance = places[-len(q) :, None] - places
    visible = (distance >= 0) & (distance < (heads.window or len(k)))
    grouped = q.view(len(q), k.shape[1], -1, q.shape[2]).permute(1, 2, 0, 3)
    mixed = masked(grouped, k.transpose(0, 1)[:, None], v.transpose(0, 1)[:, None], visible, heads)
    return mixed.permute(2, 0, 1, 3).flatten(1, 2)


def masked(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, heads: Heads) -> Tensor:
    """The definition, on [..., tokens, width]."""
    scores = (q * heads.scale @ k.mT).float()
    if heads.softcap:
        scores = torch.tanh(scores / heads.softcap) * heads.softcap
    return scores.masked_fill(~visible, -torch.inf).softmax(-1).to(v.dtype) @ v
