"""The mixer of causal self-attention, with grouped queries, RoPE, and optional norms on q and k."""

from __future__ import annotations

from itertools import accumulate, pairwise

import torch
from torch import Tensor

from trainready_kernels import HeadNorm
from trainready_runtime.models.blocks.base import Keepable
from trainready_runtime.models.blocks.cost import Cost, Sizing
from trainready_runtime.models.blocks.head_norms import HeadSource, normalized_heads
from trainready_runtime.models.blocks.mixer import Mixer, split_projected
from trainready_runtime.models.blocks.parts import Norm, Weight
from trainready_runtime.models.blocks.projection import Projection
from trainready_runtime.ops import sliced_attention
from trainready_runtime.ops.attention import BANDED_TOKENS, Heads, HeadShape
from trainready_runtime.ops.context import Context
from trainready_runtime.ops.slice_softmax import SliceSoftmax

DEFAULT_ROPE = "default"
# A GPU computes about so many FLOPs while it moves a score through VRAM.
_FLOPS_OF_A_STORED_SCORE, _WITH_TRITON_SOFTMAX = 4000, 2000


class SelfAttention(Mixer):
    """`in_proj` gives q, k and v, from three linear layers or from one fused layer.

    `rope` names the layer's tables in `context.rope`, and None means no RoPE. A variant overrides `attend`
    to change what follows RoPE. To change what precedes it, a variant overrides `mix` and `dims`.
    """

    chunked_by = "examples"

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
        self.head_shapes, self.window = [shape], heads.window
        self.sinks = sinks
        self.parts = [part for part in (q_norm, k_norm, sinks) if part]

    @property
    def columns(self) -> list[slice]:
        """Locates each argument of `mix` in the output of `in_proj`."""
        return [slice(*ends) for ends in pairwise([0, *accumulate(self.dims)])]

    def cost(self, sizing: Sizing) -> Cost:
        queries, keys = self.shape.query_heads * self.shape.dim, self.shape.kv_heads * self.shape.dim
        projected = self.in_proj.outputs
        saved = projected + queries
        if self.q_norm or self.k_norm:  # a norm saves its input
            saved += projected
        if sizing.image_attention and sizing.image_attention.applies_to(self.heads):
            saved += queries  # the causal output, beside the corrected one
        own = Cost(
            saved_bytes=sizing.itemsize * saved,
            cache_bytes=sizing.itemsize * 2 * keys * sizing.generated_length,
        )
        return own + self._kernel_cost(sizing)

    def keepable(self, sizing: Sizing) -> dict[Keepable, Cost]:
        shape, kernels = self.shape, sizing.attention.kernels(self.shape)
        if not kernels.can_keep_output(self.heads, shape.dim, sizing.longest, sinks=self.sinks is not None):
            return {}
        output, flops = sizing.itemsize * shape.query_heads * shape.dim, self._kernel_cost(sizing).mixer_flops
        return {"attention": Cost(saved_bytes=output, recompute_flops=flops)}

    def _kernel_cost(self, sizing: Sizing) -> Cost:
        """Returns what attention costs beyond its inputs and its output, with the kernels that will run."""
        shape, heads, itemsize = self.shape, self.heads, sizing.itemsize
        queries, keys = shape.query_heads * shape.dim, shape.kv_heads * shape.dim
        kernels = sizing.attention.kernels(shape)
        method = kernels.method(heads, shape.dim, sizing.longest, sinks=self.sinks is not None)
        window = heads.window_within(sizing.longest) or sizing.longest
        mean_keys = window - window**2 // (2 * sizing.longest)
        grad_projected = itemsize * self.in_proj.outputs
        if method == "sliced":
            scores = sliced_attention.working_bytes(shape.query_heads, itemsize, softcap=bool(heads.softcap))
            # The gradients of the output and of q, padded copies of k and v, and their fp32 gradients.
            gradients = itemsize * 2 * (queries + keys) + 4 * 3 * keys
            moving = (
                _FLOPS_OF_A_STORED_SCORE if kernels.slice_softmax is SliceSoftmax else _WITH_TRITON_SOFTMAX
            )
            return Cost(
                working_bytes=gradients + max(scores, grad_projected),  # the scores are freed first
                mixer_flops=mean_keys * shape.query_heads * (4 * shape.dim + moving),
            )
        working, band = itemsize * 5 * queries + grad_projected, 0
        if kernels.is_banded(heads, sizing.longest):
            # Two bands for a KV head, each up to two tiles wider than the window.
            band = 2 * itemsize * (window + 256) * shape.query_heads // shape.kv_heads
            working = max(working, itemsize * 2 * (queries + keys) + band)
        return Cost(
            # PyTorch's attention saves k and v repeated, and an output of its own.
            saved_bytes=itemsize * 3 * queries if method == "by example" else 0,
            working_bytes=working,
            temporary_bytes=band * BANDED_TOKENS if shape.kv_heads > 1 else 0,
            mixer_flops=6 * queries * mean_keys,  # 4 by count; attention reaches 2/3 of a matmul's rate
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
        """Does what this class's `mix` does with fewer copies, where RoPE covers whole heads."""
        tables, dim = context.rope[self.rope] if self.rope else None, self.shape.dim
        overridden = type(self).mix is not SelfAttention.mix
        if overridden or not tables or tables[0].shape[2] != dim or bool(self.q_norm) != bool(self.k_norm):
            return super().mix_projected(context, anchor, projected)
        if self.q_norm and self.k_norm:
            norms = [HeadNorm(dim, norm.eps, norm.weight, tables) for norm in (self.q_norm, self.k_norm)]
            sources = list(map(HeadSource, self.columns, [*norms, None]))
            qkv = normalized_heads(anchor, projected, sources, context.operations.passes)
        else:
            qkv = split_projected(anchor, projected, self.dims, context, tables)
        return self.attend(context, *map(self.split_heads, qkv))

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
