"""The mixer of causal self-attention, with grouped queries, RoPE, and optional norms on q and k."""

from __future__ import annotations

import torch
from torch import Tensor

from trainready_runtime.models.blocks.cost import Cost, Sizing
from trainready_runtime.models.blocks.mixer import Mixer, split_projected
from trainready_runtime.models.blocks.parts import Norm, Weight
from trainready_runtime.models.blocks.projection import Projection
from trainready_runtime.ops.attention import Heads, HeadShape
from trainready_runtime.ops.context import Context

DEFAULT_ROPE = "default"


class SelfAttention(Mixer):
    """`in_proj` gives q, k and v, from three linear layers or from one fused layer.

    `rope` names the layer's tables in `context.rope`, and None means no RoPE. A variant overrides `attend`
    to change what follows RoPE. To change what precedes it, a variant overrides `mix` and `dims`, and turns
    `rotates_in_place` off.
    """

    def __init__(
        self,
        in_proj: Projection,
        out_proj: Projection,
        shape: HeadShape,
        heads: Heads,
        *,
        rope: str | None = DEFAULT_ROPE,
        q_norm: Norm | None = None,
        k_norm: Norm | None = None,
        sinks: Weight | None = None,
    ) -> None:
        super().__init__(in_proj, out_proj)
        self.shape, self.heads, self.rope, self.q_norm, self.k_norm = shape, heads, rope, q_norm, k_norm
        self.dims = [count * shape.dim for count in (shape.query_heads, shape.kv_heads, shape.kv_heads)]
        self.head_shapes = [shape]
        self.sinks = sinks
        self.parts = [part for part in (q_norm, k_norm, sinks) if part]
        self.rotates_in_place = not (q_norm or k_norm)

    def cost(self, sizing: Sizing) -> Cost:
        queries, keys = self.shape.query_heads * self.shape.dim, self.shape.kv_heads * self.shape.dim
        projected = self.in_proj.outputs
        saved = projected + queries
        if self.q_norm or self.k_norm:  # a norm saves its input
            saved += projected
        if not sizing.packed_attention:  # the other kernels save k and v repeated, and an output of their own
            saved += 3 * queries
        return Cost(
            saved_bytes=sizing.itemsize * saved,
            working_bytes=sizing.itemsize * (5 * queries + projected),
            mixer_flops=3 * queries * sizing.longest,  # 2 by count; attention reaches 2/3 of a matmul's rate
            cache_bytes=sizing.itemsize * 2 * keys * sizing.generated_length,
        )

    def mix(self, context: Context, *projected: Tensor) -> Tensor:
        q, k, v = map(self.split_heads, projected)
        if self.q_norm:
            q = self.q_norm(q, context)
        if self.k_norm:
            k = self.k_norm(k, context)
        q, k = self.rotate(context, q, k)
        # As a view, v would keep the whole output of `in_proj` alive.
        return self.attend(context, q, k, v.contiguous())

    def mix_projected(self, context: Context, anchor: Tensor, projected: Tensor) -> Tensor:
        """Skips the copies of q, k and v where RoPE is the first step and covers whole heads."""
        tables = context.rope[self.rope] if self.rope and self.rotates_in_place else None
        if not tables or tables[0].shape[2] != self.shape.dim:
            return super().mix_projected(context, anchor, projected)
        q, k, v = map(self.split_heads, split_projected(anchor, projected, self.dims, context, tables))
        return self.attend(context, q, k, v)

    def split_heads(self, x: Tensor) -> Tensor:
        """Views [tokens, heads * head_dim] as [tokens, heads, head_dim]."""
        return x.view(len(x), -1, self.shape.dim)

    def rotate(self, context: Context, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """Applies RoPE. Tables that are narrower than a head rotate only its first dimensions."""
        if not self.rope:
            return q, k
        cos, sin = context.rope[self.rope]
        dim = cos.shape[2]
        if dim == self.shape.dim:
            return _rope(context, q, k, cos, sin)
        q_rotated, k_rotated = _rope(context, q[..., :dim], k[..., :dim], cos, sin)
        return torch.cat([q_rotated, q[..., dim:]], 2), torch.cat([k_rotated, k[..., dim:]], 2)

    def attend(self, context: Context, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attends with rotated q and k, and returns [tokens, heads * head_dim]."""
        sinks = self.sinks.tensor if self.sinks else None
        return context.attend(self.heads, q, k, v, sinks).flatten(1)


def _rope(context: Context, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    q, k = context.operations.rope(q[None].transpose(1, 2), k[None].transpose(1, 2), cos, sin)
    return q.transpose(1, 2).squeeze(0), k.transpose(1, 2).squeeze(0)
