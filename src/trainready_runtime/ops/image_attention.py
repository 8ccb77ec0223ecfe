"""Attention that is not causal among the tokens of one image, as in Gemma 3 and 4.

The usual kernels attend causally over the whole batch. Only the images' own queries are then computed again.
"""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from trainready_runtime.ops.attention import MAX_FUSED_DIM, Heads


class ImageRun(NamedTuple):
    """Consecutive image tokens, by their indices in a packed batch."""

    example_start: int
    start: int
    end: int


@dataclass(frozen=True)
class ImageAttention:
    """Says where an image's tokens also see its later tokens. In layers with a window they always do."""

    in_full_layers: bool
    beyond_window: bool = False  # they also see those of its earlier tokens that the window would hide

    def applies_to(self, heads: Heads) -> bool:
        return bool(heads.window) or self.in_full_layers


@dataclass(frozen=True)
class BidirectionalImages:
    """The images of one packed batch, in a model whose image tokens see each other."""

    rule: ImageAttention
    runs: tuple[ImageRun, ...]

    def within(self, rows: slice) -> BidirectionalImages | None:
        """Returns the images of the examples that have these rows, counted from the first of them."""
        own = (run for run in self.runs if rows.start <= run.start < rows.stop)
        runs = tuple(ImageRun(*(index - rows.start for index in run)) for run in own)
        return BidirectionalImages(self.rule, runs) if runs else None

    def correct(
        self, causal: Tensor, heads: Heads, q: Tensor, k: Tensor, v: Tensor, *, fused: bool
    ) -> Tensor:
        """Replaces the images' rows in the output of causal attention. All are [tokens, heads, head_dim]."""
        if not self.rule.applies_to(heads):
            return causal
        attend = partial(self._attend, heads, fused and q.shape[2] <= MAX_FUSED_DIM)
        pieces, done = [], 0
        for example_start, start, end in self.runs:
            first_key = max(example_start, start - heads.window + 1) if heads.window else example_start
            inputs = q[start:end], k[first_key:end], v[first_key:end]
            # Checkpointed, so that no scores or masks are saved. The causal kernel saves these inputs anyway.
            own = checkpoint(attend, *inputs, use_reentrant=False, preserve_rng_state=False)
            pieces += [causal[done:start], own.to(causal.dtype)]
            done = end
        return torch.cat([*pieces, causal[done:]])

    def _attend(self, heads: Heads, fused: bool, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attends from one image's tokens, which are the last of the keys."""
        group = q.shape[1] // k.shape[1]
        visible = None
        if heads.window and len(k) > heads.window:
            keys, image_start = torch.arange(len(k), device=q.device), len(k) - len(q)
            first_keys = keys[image_start:, None] - heads.window + 1
            if self.rule.beyond_window:
                first_keys = first_keys.clamp(max=image_start)
            visible = (keys >= first_keys).repeat(group, 1)
        # The query heads that share a KV head are treated as that many more query tokens.
        grouped = q.transpose(0, 1).reshape(1, k.shape[1], group * len(q), -1)
        k, v = k.transpose(0, 1)[None], v.transpose(0, 1)[None]
        with nullcontext() if fused else sdpa_kernel(SDPBackend.MATH):
            out = scaled_dot_product_attention(grouped, k, v, visible, scale=heads.scale)
        return out.reshape(q.shape[1], len(q), -1).transpose(0, 1)
