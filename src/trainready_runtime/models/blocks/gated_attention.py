"""The mixer of self-attention whose output passes through a sigmoid gate."""

from __future__ import annotations

import torch
from torch import Tensor

from trainready_runtime.models.blocks.attention import SelfAttention
from trainready_runtime.models.blocks.parts import Norm
from trainready_runtime.models.blocks.projection import Projection
from trainready_runtime.ops.attention import Heads, HeadShape
from trainready_runtime.ops.context import Context


class GatedAttention(SelfAttention):
    """In the output of `in_proj`, each head of q is followed by its gate."""

    def __init__(
        self,
        in_proj: Projection,
        out_proj: Projection,
        shape: HeadShape,
        heads: Heads,
        q_norm: Norm,
        k_norm: Norm,
    ) -> None:
        super().__init__(in_proj, out_proj, shape, heads, q_norm=q_norm, k_norm=k_norm)
        self.dims[0] *= 2

    def mix(self, context: Context, *projected: Tensor) -> Tensor:
        q_and_gate, k, v = projected
        q, gate = torch.unflatten(q_and_gate, 1, (-1, 2, self.shape.dim)).unbind(2)
        # As views, q and k would keep the whole output of `in_proj` alive.
        return super().mix(context, q.contiguous(), k.contiguous(), v) * gate.sigmoid().flatten(1)
