"""Attention as plain matmuls, a slice of queries at a time, so that its memory is linear in the tokens.

It runs on any device and at any head size. The backward pass recomputes each slice's probabilities. The query
heads that share a KV head become rows of one matmul, and a slice may span examples, so launches are few.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from trainready_kernels.matmul import add_matmul
from trainready_runtime.ops.batches import Batch
from trainready_runtime.ops.kept_output import KeptOutput, kept_or_computed
from trainready_runtime.ops.slice_softmax import SliceSoftmax, fp32_matmul
from trainready_runtime.ops.slices import SHORTEST_SLICE

if TYPE_CHECKING:
    from trainready_runtime.ops.attention import Heads


def working_bytes(query_heads: int, itemsize: int, *, softcap: bool) -> int:
    """Returns the bytes of scores that the backward pass holds at its peak, for each token of the batch."""
    bytes_of_a_score = 3 * 4 + itemsize if softcap else 2 * 4 + 2 * itemsize
    return SHORTEST_SLICE * query_heads * bytes_of_a_score


def sliced_attention(
    batch: Batch,
    heads: Heads,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None = None,
    *,
    softmax: type[SliceSoftmax] = SliceSoftmax,
    kept: KeptOutput | None = None,
) -> Tensor:
    """Computes causal attention within each example. q, k and v are [tokens, heads, head_dim].

    Sinks and capped scores are left to PyTorch, whatever `softmax` is.
    """
    kind = softmax if sinks is None and not heads.softcap else SliceSoftmax
    out: Tensor = _SlicedAttention.apply(q.to(v.dtype), k.to(v.dtype), v, sinks, batch, heads, kind, kept)  # type: ignore[no-untyped-call]
    return out


class _SlicedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        batch: Batch,
        heads: Heads,
        kind: type[SliceSoftmax],
        kept: KeptOutput | None,
    ) -> Tensor:
        out, log_sums = kept_or_computed(kept, partial(_attend, q, k, v, sinks, batch, heads, kind))
        ctx.save_for_backward(q, k, v, sinks, out, log_sums)
        ctx.batch, ctx.heads, ctx.kind = batch, heads, kind
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, log_sums = ctx.saved_tensors
        inputs = ctx.kind(k, v, sinks, ctx.batch, ctx.heads, log_sums)
        inputs.start_backward(out, grad)
        grad_q = q.new_empty(q.shape)
        grad_k, grad_v = (torch.zeros_like(x, dtype=torch.float32) for x in (inputs.k, inputs.v))
        grad_sinks = torch.zeros_like(inputs.sinks) if ctx.needs_input_grad[3] else None
        for part in inputs.slices():
            queries = inputs.scaled_queries(q[part.queries])
            grad_out = inputs.by_kv_head(grad[part.queries]).flatten(1, 2)
            probabilities, grad_scores = inputs.softmax_backward(queries, part, grad_out, grad_sinks)
            _add_matmuls(grad_v[:, part.keys], probabilities.mT, grad_out)
            _add_matmuls(grad_k[:, part.keys], grad_scores.mT, queries)
            _matmul_into(inputs.by_kv_head(grad_q[part.queries]), grad_scores, inputs.k[:, part.keys])
            del probabilities, grad_scores
        if ctx.heads.scale != 1:
            grad_q *= ctx.heads.scale
        grad_k, grad_v = (x.transpose(0, 1)[: len(k)].to(v.dtype) for x in (grad_k, grad_v))
        if grad_sinks is not None:
            grad_sinks = grad_sinks.flatten().to(sinks.dtype)
        return grad_q, grad_k, grad_v, grad_sinks, None, None, None, None


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    batch: Batch,
    heads: Heads,
    kind: type[SliceSoftmax],
) -> list[Tensor]:
    """Returns the output, and each query's log-sum-exp if `kind` writes that."""
    out, log_sums = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
    inputs = kind(k, v, sinks, batch, heads, log_sums)
    for part in inputs.slices():
        probabilities = inputs.probabilities(inputs.scaled_queries(q[part.queries]), part)
        _matmul_into(inputs.by_kv_head(out[part.queries]), probabilities, inputs.v[:, part.keys])
        del probabilities  # before the next slice allocates its own
    return [out, log_sums]


def _matmul_into(target: Tensor, left: Tensor, right: Tensor) -> None:
    """Writes a product into [kv_heads, queries, heads of a group, dim]. With one KV head it needs no copy."""
    if target.is_contiguous():
        torch.bmm(left, right, out=target.flatten(1, 2))
    else:
        target.copy_(torch.bmm(left, right).view(target.shape))


def _add_matmuls(totals: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds a batch of products to fp32 totals. With one KV head, the matmul itself adds."""
    if len(totals) == 1:
        add_matmul(totals[0], left[0], right[0])
    else:
        totals.add_(fp32_matmul(left, right))
