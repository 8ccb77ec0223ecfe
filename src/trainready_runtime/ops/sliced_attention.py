"""Attention as plain matmuls, a slice of queries at a time, so that its memory is linear in the tokens.

It runs on any device and at any head size. The backward pass recomputes each slice's probabilities. The query
heads that share a KV head become rows of one matmul, and a slice may span examples, so launches are few.
"""

from __future__ import annotations

import functools
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from trainready_kernels.matmul import add_matmul
from trainready_runtime.ops.batches import Batch

if TYPE_CHECKING:
    from trainready_kernels.softmax import CausalMask
    from trainready_runtime.ops.attention import Heads

# A slice is as long as it can be without having more scores than the shortest would have against all keys.
SHORTEST_SLICE, LONGEST_SLICE = 128, 512
_ALIGNMENT = 8  # of the number of keys; matrix units and the Triton softmax need it to load vectors


class Slice(NamedTuple):
    """Consecutive queries of a packed batch, and the keys that any of them sees."""

    queries: slice
    keys: slice
    common_start: int  # no query's example or window starts after this key


def slices(lengths: Sequence[int], window: int | None) -> Iterator[Slice]:
    """Divides a packed batch's queries into slices."""
    starts, tokens = [0, *accumulate(lengths)], sum(lengths)

    def first_key(query: int) -> int:
        example_start = starts[bisect_right(starts, query) - 1]
        return max(example_start, query - window + 1) if window else example_start

    start = 0
    while start < tokens:
        key_start = first_key(start) // _ALIGNMENT * _ALIGNMENT
        count = LONGEST_SLICE
        while count > SHORTEST_SLICE and count * (start + count - key_start) > SHORTEST_SLICE * tokens:
            count //= 2
        end = min(start + count, tokens)
        yield Slice(slice(start, end), slice(key_start, end + -end % _ALIGNMENT), first_key(end - 1))
        start = end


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
    triton: bool = False,
) -> Tensor:
    """Computes causal attention within each example. q, k and v are [tokens, heads, head_dim].

    With `triton`, a kernel does all that lies between the matmuls, unless there are sinks or a cap.
    """
    kind = _TritonSoftmaxInputs if triton and sinks is None and not heads.softcap else _Inputs
    out: Tensor = _SlicedAttention.apply(q.to(v.dtype), k.to(v.dtype), v, sinks, batch, heads, kind)  # type: ignore[no-untyped-call]
    return out


def scores_of(q: Tensor, k: Tensor, softcap: float | None) -> Tensor:
    """Returns the fp32 scores of scaled queries [batch, queries, dim] against keys [batch, keys, dim]."""
    if _multiplies_into_fp32(q.device, q.dtype):
        scores = _fp32_matmul(q, k.mT)
    else:  # scores reach dozens, where rounding to 16 bits would change a probability by a tenth
        with torch.autocast(q.device.type, enabled=False):
            scores = torch.bmm(q.float(), k.mT.float())
    return scores.div_(softcap).tanh_().mul_(softcap) if softcap else scores


def probabilities_of(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Returns the softmax of the scores. A sink is one more score, whose probability is dropped."""
    if sinks is None:
        return scores.softmax(-1)
    kept = torch.sigmoid(scores.logsumexp(-1, keepdim=True) - sinks)
    return scores.softmax(-1).mul_(kept)


class _Inputs:
    """The inputs of one pass, arranged for batched matmuls over the KV heads."""

    def __init__(self, k: Tensor, v: Tensor, sinks: Tensor | None, batch: Batch, heads: Heads) -> None:
        self.heads, self.kv_heads = heads, k.shape[1]
        padding = 0, 0, 0, 0, 0, -len(k) % _ALIGNMENT
        self.k, self.v = (pad(x, padding).transpose(0, 1) for x in (k, v))
        self.sinks = None if sinks is None else sinks.float().view(self.kv_heads, 1, -1, 1)
        self.indices = torch.arange(max(len(k), LONGEST_SLICE), device=k.device)
        reach = batch.positions.clamp(max=heads.window - 1) if heads.window else batch.positions
        self.first_keys = self.indices[: len(k)] - reach

    def by_kv_head(self, x: Tensor) -> Tensor:
        """Views [tokens, heads, dim] as [kv_heads, tokens, heads of a group, dim]."""
        return torch.unflatten(x, 1, (self.kv_heads, -1)).transpose(0, 1)

    def scaled_queries(self, q: Tensor) -> Tensor:
        rows = self.by_kv_head(q).flatten(1, 2)
        return rows if self.heads.scale == 1 else rows * self.heads.scale

    def probabilities(self, queries: Tensor, part: Slice) -> Tensor:
        """Returns the probabilities of a slice's scaled queries, in their dtype."""
        return self._softmax(self.scores(queries, part), part).to(queries.dtype)

    def softmax_backward(
        self, queries: Tensor, part: Slice, grad_out: Tensor, grad_sinks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the probabilities and the gradient of the scores. Adds to `grad_sinks`."""
        scores, softcap = self.scores(queries, part), self.heads.softcap
        cap_slope = (scores / softcap).square_().neg_().add_(1) if softcap else None
        probabilities = self._softmax(scores, part)
        del scores

        # The softmax's gradient is p·g - p·sum(p·g).
        weighted = self.grad_probabilities(grad_out, part).mul_(probabilities)
        totals = weighted.sum(2, keepdim=True)
        if grad_sinks is not None:
            per_query = (probabilities.sum(2, keepdim=True) - 1) * totals
            grad_sinks += per_query.view(self.kv_heads, -1, grad_sinks.shape[2], 1).sum(1, keepdim=True)
        grad_scores = torch.empty_like(weighted, dtype=queries.dtype)
        torch.addcmul(weighted, probabilities, totals, value=-1, out=grad_scores)
        del weighted
        if cap_slope is not None:
            grad_scores *= cap_slope
        return probabilities.to(queries.dtype), grad_scores

    def scores(self, queries: Tensor, part: Slice) -> Tensor:
        return scores_of(queries, self.k[:, part.keys], self.heads.softcap)

    def grad_probabilities(self, grad_out: Tensor, part: Slice) -> Tensor:
        return _fp32_matmul(grad_out, self.v[:, part.keys].mT)

    def _softmax(self, scores: Tensor, part: Slice) -> Tensor:
        """Masks the slice's scores in place, and returns their probabilities in fp32."""
        queries, keys = part.queries, part.keys
        count = queries.stop - queries.start
        by_query = scores.view(self.kv_heads, count, -1, scores.shape[2])
        own = by_query[..., queries.start - keys.start :]
        own.masked_fill_(self._future[:count, :, : own.shape[3]], -torch.inf)
        if part.common_start > keys.start:
            too_early = self.indices[keys.start : part.common_start] < self.first_keys[queries, None, None]
            by_query[..., : too_early.shape[2]].masked_fill_(too_early, -torch.inf)
        return probabilities_of(by_query, self.sinks).view(scores.shape)

    @functools.cached_property
    def _future(self) -> Tensor:
        return self.indices[:LONGEST_SLICE] > self.indices[:LONGEST_SLICE, None, None]


class _TritonSoftmaxInputs(_Inputs):
    """Its imports are late, because other devices have no Triton."""

    def probabilities(self, queries: Tensor, part: Slice) -> Tensor:
        from trainready_kernels.softmax import causal_softmax

        return causal_softmax(self.scores(queries, part), self._mask(part), queries.dtype)

    def softmax_backward(
        self, queries: Tensor, part: Slice, grad_out: Tensor, grad_sinks: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        from trainready_kernels.softmax import causal_softmax_backward

        scores, grad = self.scores(queries, part), self.grad_probabilities(grad_out, part)
        return causal_softmax_backward(scores, self._mask(part), grad, queries.dtype)

    def _mask(self, part: Slice) -> CausalMask:
        from trainready_kernels.softmax import CausalMask

        return CausalMask(self.first_keys, part.queries, part.keys)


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
        kind: type[_Inputs],
    ) -> Tensor:
        ctx.save_for_backward(q, k, v, sinks)
        ctx.batch, ctx.heads, ctx.kind = batch, heads, kind
        inputs, out = kind(k, v, sinks, batch, heads), q.new_empty(q.shape)
        for part in slices(batch.lengths, heads.window):
            probabilities = inputs.probabilities(inputs.scaled_queries(q[part.queries]), part)
            _matmul_into(inputs.by_kv_head(out[part.queries]), probabilities, inputs.v[:, part.keys])
            del probabilities  # before the next slice allocates its own
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks = ctx.saved_tensors
        inputs = ctx.kind(k, v, sinks, ctx.batch, ctx.heads)
        grad_q = q.new_empty(q.shape)
        grad_k, grad_v = (torch.zeros_like(x, dtype=torch.float32) for x in (inputs.k, inputs.v))
        grad_sinks = torch.zeros_like(inputs.sinks) if ctx.needs_input_grad[3] else None
        for part in slices(ctx.batch.lengths, ctx.heads.window):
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
        return grad_q, grad_k, grad_v, grad_sinks, None, None, None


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
        totals.add_(_fp32_matmul(left, right))


def _fp32_matmul(left: Tensor, right: Tensor) -> Tensor:
    """Multiplies batches of matrices into fp32. Some devices round the result to 16 bits first."""
    if _multiplies_into_fp32(left.device, left.dtype):
        return torch.bmm(left, right, out_dtype=torch.float32)
    return torch.bmm(left, right).float()


@functools.cache
def _multiplies_into_fp32(device: torch.device, dtype: torch.dtype) -> bool:
    """Tests whether a 16-bit matmul can return its fp32 sums. It depends on torch, BLAS and the GPU."""
    if dtype == torch.float32 or device.type != "cuda":
        return False
    ones = torch.ones(2, 16, 16, dtype=dtype, device=device)
    try:
        return bool((torch.bmm(ones, ones.mT, out_dtype=torch.float32) == 16).all())
    except (TypeError, RuntimeError):
        return False
