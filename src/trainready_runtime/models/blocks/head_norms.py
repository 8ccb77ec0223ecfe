"""Turns the output of attention's `in_proj` into q, k and v, with the fused kernel for a norm and RoPE."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from trainready_kernels import HeadNorm, InplaceOps


class HeadSource(NamedTuple):
    """Where q, k or v comes from. Two of them may read the same columns."""

    columns: slice
    norm: HeadNorm | None


def normalized_heads(
    anchor: Tensor, projected: Tensor, sources: Sequence[HeadSource], passes: InplaceOps
) -> tuple[Tensor, ...]:
    """Starts a graph as `split_projected` does, with an output [tokens, heads * dim] for each source."""
    outputs: tuple[Tensor, ...] = _NormalizedHeads.apply(anchor, projected, sources, passes)  # type: ignore[no-untyped-call]
    return outputs


class _NormalizedHeads(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, projected: Tensor, sources: Sequence[HeadSource], passes: InplaceOps
    ) -> tuple[Tensor, ...]:
        ctx.shape, ctx.sources, ctx.passes = anchor.shape, sources, passes
        ctx.save_for_backward(projected)
        outputs = []
        for columns, norm in sources:
            x = out = projected[:, columns]
            if norm:
                out = x.new_empty(x.shape)
                passes.head_norm(x, norm, out)
            outputs.append(out)
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (projected,) = ctx.saved_tensors
        padded = projected.new_empty(ctx.shape)
        written: list[slice] = []
        for (columns, norm), grad in zip(ctx.sources, grads, strict=True):
            out = grad.new_empty(grad.shape) if columns in written else padded[:, columns]
            if norm:
                ctx.passes.head_norm_backward(projected[:, columns], norm, grad.contiguous(), out)
            else:
                ctx.passes.copy(grad.contiguous(), out)
            if columns in written:
                padded[:, columns].add_(out)
            written.append(columns)
        return padded, None, None, None
